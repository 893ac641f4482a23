"""Hears of Python's file calls and the usual checkpoint calls, and may send them to a view.

This is a convenience, and no protection: a call that is not listed here meets the system's refusal.
"""

import contextlib
import functools
import os
import pkgutil
import re
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from rankbook._confine import imports
from rankbook._confine.view import Use, View

Arguments = dict[int | str, Any]
Path = tuple[int, str, Use | Callable[[Arguments], Use]]


def _by_mode(given: Arguments) -> Use:
    mode = {*str(given.get(1, given.get("mode", "r")))}
    if mode & {*"wx"}:
        return Use.WRITE if "w" in mode else Use.CREATE
    return Use.UPDATE if mode & {*"a+"} else Use.READ


def _by_flags(given: Arguments) -> Use:
    flags: Any = given.get(1, given.get("flags", 0))
    if flags & (os.O_EXCL | os.O_TRUNC):
        return Use.CREATE if flags & os.O_EXCL else Use.WRITE
    return Use.UPDATE if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT) else Use.READ


def _by_following(given: Arguments) -> Use:
    return Use.LOOK if given.get("follow_symlinks", True) else Use.INSPECT


# By function: the position, the name and the use of each argument that is a path.
_LOOKING: dict[str, list[Path]] = {
    "os:stat": [(0, "path", _by_following)],
    "os:access os:listdir os:scandir os:statvfs": [(0, "path", Use.LOOK)],
    "os:lstat os:readlink": [(0, "path", Use.INSPECT)],
    "os:chdir": [(0, "path", Use.ENTER)],
}
_CHANGING: dict[str, list[Path]] = {
    "builtins:open io:open": [(0, "file", _by_mode)],
    "os:open": [(0, "path", _by_flags)],
    "os:chmod os:utime os:truncate": [(0, "path", Use.UPDATE)],
    "os:mkdir os:mkfifo": [(0, "path", Use.CREATE)],
    "os:remove os:unlink os:rmdir": [(0, "path", Use.REMOVE)],
    "os:rename os:replace": [(0, "src", Use.MOVE), (1, "dst", Use.REMOVE)],
    "os:link": [(0, "src", Use.UPDATE), (1, "dst", Use.CREATE)],
    "os:symlink": [(1, "dst", Use.CREATE)],
    "shutil:rmtree": [(0, "path", Use.REMOVE)],
}
# These open their files in native code.
_LIBRARIES: dict[str, list[Path]] = {
    "sqlite3:connect sqlite3.dbapi2:connect": [(0, "database", Use.UPDATE)],
    "torch:save torch.jit:save": [(1, "f", Use.WRITE)],
    "torch:load torch.jit:load": [(0, "f", Use.READ)],
    "torch.jit:ScriptModule.save torch.jit:RecursiveScriptModule.save": [(1, "f", Use.WRITE)],
    "torch.profiler:profile.export_chrome_trace": [(1, "path", Use.WRITE)],
    "safetensors:safe_open safetensors.torch:safe_open": [(0, "filename", Use.READ)],
    # datasets writes its cache from Python, and reads it back with this.
    "pyarrow:memory_map": [(0, "path", _by_mode)],
    "safetensors:serialize_file safetensors.torch:serialize_file": [(1, "filename", Use.WRITE)],
}
# A cell's `open` is IPython's, which has kept the function that it found at its import.
_IPYTHON = {"IPython.core.interactiveshell:io_open": _CHANGING["builtins:open io:open"]}
# The calls that open a file.
_OPENING = {
    "builtins:open io:open": _CHANGING["builtins:open io:open"],
    **{
        name: paths for name, paths in _LIBRARIES.items() if re.search("safe_open|torch:save", name)
    },
    **_IPYTHON,
}
_NOTED = {name for names in _OPENING for name in names.split()}
# A confined process can make these only through a descriptor.
_NEED_A_DESCRIPTOR = {"os:chmod", "os:utime", "os:truncate"}
# With one of these arguments, a path is not what it seems.
_INDIRECT = ("dir_fd", "src_dir_fd", "dst_dir_fd", "opener")

# In a confined process, where the calls go.
view: View | None = None
# It hears of each absolute path, as the program knows it, before the call is made.
listener: Callable[[str, Use], None] | None = None
# It hears the same, for the rest of the process's life.
_noter: Callable[[str, Use], None] | None = None
_local = threading.local()


@contextlib.contextmanager
def unheard() -> Iterator[None]:
    before, _local.busy = getattr(_local, "busy", False), True
    try:
        yield
    finally:
        _local.busy = before


class _Wrapper:
    """No function, since a built-in one that is stored in a class does not become a method."""

    def __init__(self, name: str, function: Any, paths: list[Path]) -> None:
        self._name, self._function, self._paths = name, function, paths
        functools.update_wrapper(self, function, updated=())

    def __get__(self, instance: object, _: object = None) -> Any:
        binds = instance is not None and hasattr(type(self._function), "__get__")
        return functools.partial(self, instance) if binds else self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._name,)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        indirect = kwargs and any(kwargs.get(name) is not None for name in _INDIRECT)
        if indirect or not (view or listener or _noter) or getattr(_local, "busy", False):
            return self._function(*args, **kwargs)
        given: Arguments = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
        if self._name == "os:scandir" and not given:
            given["path"] = "."
        with unheard():
            typed = self._move(given)
        if not view:
            return self._function(*args, **kwargs)
        args = tuple(given.pop(position) for position in range(len(args)))
        try:
            return self._call(args, given, typed)
        except OSError as error:
            # Assigning None would show in the error's text.
            for name in ("filename", "filename2"):
                if getattr(error, name) in typed:
                    setattr(error, name, typed[getattr(error, name)])
            raise

    def _move(self, given: Arguments) -> dict[Any, Any]:
        """Replace the paths in `given`. Returns each as it was typed, by its replacement."""
        typed = {}
        for position, name, use in self._paths:
            key = position if position in given else name
            path = given.get(key)
            if not isinstance(path, str | bytes | os.PathLike):
                continue
            text = os.fsdecode(path)
            if text in ("", ":memory:") or given.get("uri"):
                continue
            how = use if isinstance(use, Use) else use(given)
            text = text if text.startswith("/") else f"{os.getcwd()}/{text}"
            moved = view.locate(text, how) if view else text
            for hear in filter(None, (listener, _noter if self._name in _NOTED else None)):
                hear(view.original(moved) if view else text, how)
            if moved != text:
                given[key] = os.fsencode(moved) if isinstance(path, bytes) else moved
                typed[given[key]] = os.fspath(path)
        return typed

    def _call(self, args: tuple[Any, ...], kwargs: Any, typed: dict[Any, Any]) -> Any:
        if self._name == "os:scandir" and isinstance(path := [*args, *kwargs.values()][0], str):
            # The view's own links must not show, or a walk would leave out their folders.
            return _Entries(typed.get(path, path), os.listdir(path))
        if self._name == "shutil:rmtree":
            with unheard():
                return self._function(*args, **kwargs)
        if self._name in _NEED_A_DESCRIPTOR and args and not isinstance(args[0], int):
            kwargs.pop("follow_symlinks", None)
            with unheard():
                flags = os.O_WRONLY if self._name == "os:truncate" else os.O_RDONLY
                descriptor = os.open(args[0], flags | os.O_NONBLOCK)
            try:
                return self._function(descriptor, *args[1:], **kwargs)
            finally:
                os.close(descriptor)
        result = self._function(*args, **kwargs)
        if self._name == "os:readlink" and view and isinstance(result, str):
            return view.original(result)
        if self._name.endswith(":open") and typed and hasattr(result, "name"):
            raw = getattr(result, "buffer", result)
            getattr(raw, "raw", raw).name = next(iter(typed.values()))
        return result


class _DirEntry:
    """As `os.DirEntry`, but it asks through the calls above."""

    def __init__(self, folder: str, name: str) -> None:
        self.name, self.path = name, os.path.join(folder, name)

    def __fspath__(self) -> str:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self.path).st_ino

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_IFDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_IFREG, follow_symlinks)

    def _is(self, kind: int, follow_symlinks: bool) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return stat.S_IFMT(self.stat(follow_symlinks=follow_symlinks).st_mode) == kind
        return False


class _Entries(contextlib.AbstractContextManager["_Entries"], Iterator[_DirEntry]):
    def __init__(self, folder: str, names: list[str]) -> None:
        self._entries = (_DirEntry(folder, name) for name in names)
        self.close = self._entries.close

    def __next__(self) -> _DirEntry:
        return next(self._entries)

    def __exit__(self, *_: object) -> None:
        self.close()


def _by_module(table: dict[str, list[Path]]) -> dict[str, dict[str, list[Path]]]:
    found: dict[str, dict[str, list[Path]]] = {}
    for names, paths in table.items():
        for name in names.split():
            found.setdefault(name.partition(":")[0], {})[name] = paths
    return found


def _wrap(functions: dict[str, list[Path]]) -> list[tuple[object, str, _Wrapper]]:
    wrapped: list[tuple[object, str, _Wrapper]] = []
    for name, paths in functions.items():
        module, _, inside = name.partition(":")
        *holders, attribute = inside.split(".")
        owner = functools.reduce(getattr, holders, sys.modules[module])
        if callable(function := getattr(owner, attribute, None)) and type(function) is not _Wrapper:
            setattr(owner, attribute, wrapper := _Wrapper(name, function, paths))
            wrapped.append((owner, attribute, wrapper))
    return wrapped


class _Wrapping:
    """Wraps the functions of the modules that are there, and of others as they are imported."""

    def __init__(self, table: dict[str, list[Path]]) -> None:
        self.modules = _by_module(table)
        self.wrapped = [
            w for m in self.modules.keys() & sys.modules for w in _wrap(self.modules[m])
        ]
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        def wrap(_: ModuleType) -> None:
            # Only the first finder is asked, so it acts for all, the oldest first.
            for finder in reversed(sys.meta_path):
                if isinstance(finder, _Wrapping):
                    finder.wrapped += _wrap(finder.modules.get(name, {}))

        return imports.find_spec(name, path, wrap) if name in self.modules else None

    def undo(self) -> None:
        sys.meta_path.remove(self)
        for owner, attribute, wrapper in self.wrapped:
            if getattr(owner, attribute) is wrapper:
                setattr(owner, attribute, wrapper._function)


def redirect(to: View) -> None:
    """For the rest of the process's life."""
    global view  # noqa: PLW0603
    _Wrapping(_LOOKING | _CHANGING | _LIBRARIES)
    view = to


def note_opened(function: Callable[[str, Use], None]) -> None:
    """For the rest of the process's life."""
    global _noter  # noqa: PLW0603
    _Wrapping(_OPENING)
    _noter = function


@contextlib.contextmanager
def listening(function: Callable[[str, Use], None]) -> Iterator[None]:
    """In a process that is not confined, where the calls go on as they are."""
    global listener  # noqa: PLW0603
    wrapping, listener = _Wrapping(_CHANGING | _LIBRARIES | _IPYTHON), function
    try:
        yield
    finally:
        listener = None
        wrapping.undo()
