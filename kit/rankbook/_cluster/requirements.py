"""Compares the installed packages with the requirements in rankbook's metadata.

An install with --no-deps, as on Colab, checks nothing, and a later one may downgrade a package.
"""

import contextlib
import shlex
import sys
from pathlib import Path

# Only `rankbook lab` needs JupyterLab, and a hosted notebook has a server of its own. Only
# `explain --pid` needs py-spy. Without the other two, a hang in which a thread waits for a bare
# lock is not proved.
_OPTIONAL = {"jupyterlab", "py-spy", "executing", "pure-eval", "pure_eval"}


def pip() -> str:
    """What the user types to reach this environment's pip."""
    in_ipython = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    return "%pip" if in_ipython else f"{shlex.quote(sys.executable)} -m pip"


def _in_checkout() -> list[str]:
    """For a checkout that was put on sys.path and not installed."""
    import tomllib

    with contextlib.suppress(OSError, KeyError):
        project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text("utf-8"))
        if project["project"]["name"] == "rankbook":
            return list(project["project"]["dependencies"])
    return []


def unmet() -> str:
    """Which packages are missing or too old, and what to do. None of them is imported."""
    # These imports are slow, so they wait until the fork server is starting.
    from importlib import metadata, util

    from packaging.requirements import Requirement
    from packaging.version import InvalidVersion, Version

    try:
        declared = metadata.requires("rankbook") or []
    except metadata.PackageNotFoundError:
        declared = _in_checkout()
    faults = {}
    for needed in map(Requirement, declared):
        if needed.name in _OPTIONAL or (needed.marker and not needed.marker.evaluate()):
            continue
        try:
            found = metadata.version(needed.name)
        except metadata.PackageNotFoundError:
            if util.find_spec(needed.name) is None:
                faults[needed] = "which is not installed"
            continue
        # A vendor's build, such as torch 2.10.0a0+git, counts as its release.
        with contextlib.suppress(InvalidVersion):
            if Version(found).base_version not in needed.specifier:
                faults[needed] = f"but {found} is installed"
    if not faults:
        return ""
    lines = [f"rankbook needs {needed}, {fault}." for needed, fault in faults.items()]
    quoted = " ".join(f'"{needed}"' for needed in faults)
    lines += ["Run this:", f"  {pip()} install {quoted}"]
    if pip() == "%pip":
        imported = {name.lower() for name in list(sys.modules)}
        loaded = [needed.name for needed in faults if needed.name in imported]
        lines.append(
            f"Then restart the kernel, which has already imported {', '.join(loaded)}."
            if loaded
            else "Then start the lab again. The kernel needs no restart."
        )
    return "\n".join(lines)
