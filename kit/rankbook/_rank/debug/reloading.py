"""Makes the next `import` of a local module see the file as it is now."""

import ast
import contextlib
import copyreg
import importlib.util
import pkgutil
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from rankbook._rank import stacks

Stamp = tuple[int, int] | None


@dataclass
class _Loaded:
    module: ModuleType
    path: Path
    stamp: Stamp
    # Every reload gives a module a new one, whoever makes it.
    spec: object
    # The cell in which it was loaded. It is out of date if a module that it imports is younger.
    cell: int

    @property
    def edited(self) -> bool:
        return _stamp(self.path) not in (self.stamp, None)


class LocalModules:
    """A module stays in `sys.modules` between cells, as reload, %autoreload and pickle need."""

    def __init__(self) -> None:
        self.loaded: dict[str, _Loaded] = {}
        self.seen: set[str] = set()
        self.cell = 0

    def note(self) -> None:
        """After a cell: remember the files of the modules that it has imported or reloaded."""
        names = {n for n, known in self.loaded.items() if _spec(n) is not known.spec}
        if len(sys.modules) != len(self.seen):
            names |= sys.modules.keys() - self.seen
            self.seen = set(sys.modules)
        for name in names:
            self.loaded.pop(name, None)
            file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
            if not isinstance(file, str) or not file.endswith(".py") or name.startswith("__"):
                continue
            if stacks.owner(file) == "user" and (path := Path(file)).is_absolute():
                module = sys.modules[name]
                self.loaded[name] = _Loaded(module, path, _stamp(path), _spec(name), self.cell)
        self.cell += 1

    def prepare(self) -> None:
        """Before a cell, which may reload the modules that have been edited."""
        for known in self.loaded.values():
            if known.edited:
                _keep_picklable(known.module)
                # Cached bytecode misses an edit of the same length within the same second.
                with contextlib.suppress(OSError):
                    Path(importlib.util.cache_from_source(str(known.path))).unlink()

    def update(self, code: str, tree: ast.AST) -> None:
        """Reload what a cell is about to import, if it is out of date and the cell does not."""
        if self.loaded and not re.search(r"\breload\(", code):
            visited: set[str] = set()
            for name in _imports(tree, ""):
                self._update(name, visited)

    def refresh(self, names: Iterable[str]) -> None:
        """Outside a cell: import these modules, or reload those that are out of date."""
        self.prepare()
        visited: set[str] = set()
        try:
            for name in names:
                self._update(name, visited)
                # What was pickled by value needs no module.
                with contextlib.suppress(ImportError):
                    importlib.import_module(name)
        finally:
            self.note()

    def _update(self, name: str, visited: set[str]) -> None:
        if name in visited or not (known := self.loaded.get(name)):
            return
        visited.add(name)
        needs: list[str] = []
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            needs += _imports(stacks.parse(known.path.read_bytes()), known.module.__package__ or "")
        # A package that imports from its own modules must come after them.
        needs = [n for n in needs if n in self.loaded and not f"{name}.".startswith(f"{n}.")]
        for needed in needs:
            self._update(needed, visited)
        stale = known.edited or any(self.loaded[needed].cell > known.cell for needed in needs)
        # %autoreload may have been first.
        if stale and known.spec and _spec(name) is known.spec:
            _keep_picklable(known.module)
            # Unlike importlib.reload, this needs no search: a script's folder has left the path.
            loader: Any = known.module.__loader__
            loader.exec_module(known.module)
            known.stamp, known.cell = _stamp(known.path), self.cell

    def stamps(self, folder: Path) -> dict[Path, Stamp]:
        paths = (known.path for known in self.loaded.values())
        return {path: _stamp(path) for path in paths if path.is_relative_to(folder)}

    @contextlib.contextmanager
    def afresh(self, folder: Path, namespace: dict[str, Any]) -> Iterator[None]:
        """For a script: it imports anew the modules in its folder, whose state must not carry over,
        and all local modules if any has changed, as they import from each other."""
        edited = any(known.edited for known in self.loaded.values())
        aside = {
            name: known.module
            for name, known in self.loaded.items()
            if edited or known.path.is_relative_to(folder) or _is_hidden(name, folder)
        }
        for name in aside:
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
        try:
            yield
        finally:
            for name, old in aside.items():
                if (new := sys.modules.setdefault(name, old)) is not old:
                    _keep_picklable(old)
                    namespace.update({key: new for key, value in namespace.items() if value is old})
                parent, _, child = name.rpartition(".")
                if package := sys.modules.get(parent):
                    vars(package).setdefault(child, new)


def _is_hidden(name: str, folder: Path) -> bool:
    """By a module of the same name, as when two projects each have a `model.py`."""
    top = name.partition(".")[0]
    return (folder / f"{top}.py").is_file() or (folder / top / "__init__.py").is_file()


def _spec(name: str) -> object:
    return getattr(sys.modules.get(name), "__dict__", {}).get("__spec__")


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    """Every name that may be a module which the code imports, a package after its modules."""
    for node in ast.walk(tree):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names = [f"{base}.{alias.name}" for alias in node.names]
        for name in names:
            yield from (name.rsplit(".", cut)[0] for cut in range(name.count(".") + 1))


def _keep_picklable(module: ModuleType) -> None:
    """pickle refuses an object whose class has been defined again. Have it name the new class."""
    for kind in list(vars(module).values()):
        own = isinstance(kind, type) and kind.__module__ == module.__name__
        if own and kind.__reduce_ex__ is object.__reduce_ex__:
            with contextlib.suppress(TypeError, AttributeError):
                kind.__reduce_ex__ = _reduce


def _reduce(self: object, protocol: int) -> Any:
    reduced, old = object.__reduce_ex__(self, protocol), type(self)
    try:
        new = pkgutil.resolve_name(f"{old.__module__}:{old.__qualname__}")
    except (ImportError, AttributeError, ValueError):
        return reduced
    if new is old or isinstance(reduced, str):
        return reduced
    make, arguments, *state = reduced
    # pickle checks that the class given to this one is the object's own.
    if make is vars(copyreg)["__newobj__"]:
        make = new.__new__
    return new if make is old else make, tuple(new if a is old else a for a in arguments), *state


def _stamp(path: Path) -> Stamp:
    with contextlib.suppress(OSError):
        status = path.stat()
        return status.st_mtime_ns, status.st_size
    return None
