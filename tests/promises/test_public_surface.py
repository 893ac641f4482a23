"""What commit 6f94550 made public may gain things, and never loses or changes one.

released_surface.json is what surface.py wrote with that commit's code on the path.
"""

import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "released_surface.json").read_text())


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    """From another process, since the magics need an IPython shell and the current lab."""
    folder = tmp_path_factory.mktemp("surface")
    done = subprocess.run(
        [sys.executable, HERE / "surface.py", "surface.json"],
        cwd=folder,
        env=os.environ | {"IPYTHONDIR": str(folder)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "surface.json").read_text())


def parameters(signature):
    function = eval(f"lambda {signature[1:-1]}: None")
    return list(inspect.signature(function).parameters.values())


def takes_the_same_calls(released, now):
    old, new = parameters(released), parameters(now)
    names = {each.name for each in old}
    positional = [each for each in old if each.kind <= each.VAR_POSITIONAL]
    kept = [each for each in new if each.name in names]
    added = [each for each in new if each.name not in names]
    return (
        [each.name for each in kept] == [each.name for each in old]
        and [each.name for each in new[: len(positional)]] == [each.name for each in positional]
        and all(
            a.kind == b.kind and (a.default is a.empty or repr(a.default) == repr(b.default))
            for a, b in zip(old, kept, strict=True)
        )
        and all(
            each.default is not each.empty or each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
            for each in added
        )
    )


def keeps(name, released, now):
    if now is None:
        return False
    if name.endswith(" fields"):
        return now[: len(released)] == released
    if isinstance(released, list):
        return {*released} <= {*now}
    if released.startswith("(") and now.startswith("("):
        return takes_the_same_calls(released, now)
    return now == released


@pytest.mark.broad
def test_everything_released_is_still_there(today):
    broken = [
        f"{name}: was {released}, is {today.get(name, 'gone')}"
        for name, released in RELEASED.items()
        if not keeps(name, released, today.get(name))
    ]
    assert not broken, "\n".join(broken)


@pytest.mark.broad
@pytest.mark.parametrize("magic", ["%px", "%%px", "%pxrun"])
def test_a_magic_refuses_an_unknown_flag_so_that_taking_one_means_something(today, magic):
    assert "--no-such-flag" not in today[f"{magic} flags"]


@pytest.mark.parametrize(
    ("now", "kept"),
    [
        ("(a, b=1, *, c=2, d=3)", True),
        ("(a, b=1, new=0, *, c=2, d=3)", True),
        ("(a, b=1, *, c=2, new=0, d=3, **more)", True),
        ("(a=0, b=1, *, c=2, d=3)", True),
        ("(a, b=1, *, c=2)", False),
        ("(renamed, b=1, *, c=2, d=3)", False),
        ("(a, new=0, b=1, *, c=2, d=3)", False),
        ("(a, b=1, *, d=3, c=2)", False),
        ("(a, b, *, c=2, d=3)", False),
        ("(a, b=True, *, c=2, d=3)", False),
        ("(a, b=1, *, c=2, d=3, new)", False),
        ("(a, *, b=1, c=2, d=3)", False),
        ("(a, /, b=1, *, c=2, d=3)", False),
        ("attribute", False),
        (None, False),
    ],
)
def test_a_signature_may_only_gain_what_is_optional(now, kept):
    assert keeps("f", "(a, b=1, *, c=2, d=3)", now) == kept


@pytest.mark.parametrize(
    ("name", "now", "kept"),
    [
        ("Call fields", ["a", "b", "new"], True),
        ("Call fields", ["a", "new", "b"], False),
        ("Call fields", ["b", "a"], False),
        ("%px flags", ["new", "b", "a"], True),
        ("%px flags", ["a"], False),
    ],
)
def test_fields_keep_their_places_and_flags_need_not(name, now, kept):
    assert keeps(name, ["a", "b"], now) == kept
