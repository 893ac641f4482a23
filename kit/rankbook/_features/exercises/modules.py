"""Keeps a teacher's modules up to date in the notebook, where an exercise's rules are read."""

import contextlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from rankbook._core.protocol import is_users

# By name, the source that each module was last run from. A module comes after those that it uses.
_sources: dict[str, bytes] = {}


def follow(names: Iterable[str]) -> None:
    """From now on, reload these modules before any cell that follows an edit of one."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None:
        return
    if _before_cell not in shell.events.callbacks["pre_run_cell"]:
        shell.events.register("pre_run_cell", _before_cell)
    seen: set[str] = set()
    for name in names:
        _note(name, seen)
    if edited := _reload(shell.user_ns):
        raise RuntimeError(
            f"{edited[0]} was edited after the notebook had imported it, so this call has the old "
            "exercise. It has now been reloaded. Run the cell again."
        )


def _before_cell(*_: object) -> None:
    try:
        _reload(sys.modules["IPython"].get_ipython().user_ns)
    except Exception as error:
        print(f"An exercise's module could not be reloaded: {error!r}", file=sys.stderr)


def _local(name: str) -> ModuleType | None:
    module = sys.modules.get(name)
    loader = getattr(module, "__dict__", {}).get("__loader__")
    own = type(loader) is SourceFileLoader and is_users(loader.path) and name != "__main__"
    return module if own else None


def _note(name: str, seen: set[str]) -> None:
    if name in seen or not (module := _local(name)):
        return
    seen.add(name)
    path = Path(str(module.__file__))
    with contextlib.suppress(OSError, SyntaxError):
        source = path.read_bytes()
        codes = {*_codes(compile(source, path, "exec", dont_inherit=True))}
        used = [v.__name__ for v in vars(module).values() if isinstance(v, ModuleType)]
        # What it has imported by `from helpers import LIMIT` is named only in its code.
        for other in sorted({*used, *(n for code in codes for n in code.co_names)}):
            _note(other, seen)
        functions = (v.__code__ for v in vars(module).values() if inspect.isfunction(v))
        current = all(code in codes for code in functions if code.co_filename == str(path))
        _sources.setdefault(name, source if current else b"")


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _reload(namespace: dict[str, Any]) -> list[str]:
    """Runs the edited modules again, and those that may use them. Returns the edited files."""
    edited: list[str] = []
    for name, known in _sources.items():
        if not (module := _local(name)) or not (path := Path(str(module.__file__))).is_file():
            continue
        source = path.read_bytes()
        edited += [path.name] * (source != known)
        if edited:
            old = dict(vars(module))
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
            _sources[name] = source
            # What the notebook took with `from module import name`.
            for key, value in old.items():
                aliases = [n for n, v in namespace.items() if v is value and not n.startswith("_")]
                for alias in aliases:
                    if alias == key or callable(value) or isinstance(value, dict):
                        namespace[alias] = vars(module).get(key, value)
    return edited
