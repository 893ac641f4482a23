"""Keeps a recording out of its job's way, by replacing a few functions of `os` and `pathlib`.

To the job, a folder that only rankbook has made does not exist yet, and one that holds only
recordings is empty. Waiting to make the folder would not do: a job may make it at its first
checkpoint, hours after the recording had to be on disk.
"""

import contextlib
import errno
import functools
import os
import posix
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

from rankbook._features.recording import folder as disk

Function = Callable[..., Any]
# The recording's folder and those above it, by their names.
_folders: dict[str, set[Path]] = {}


def conceal(folder: Path, *, from_checks: bool) -> None:
    """Without `from_checks` the job sees the files, but can still make and delete the folder."""
    if _folders:
        return
    for spelling in (folder, folder.resolve()):
        for path in (spelling, *spelling.parents):
            _folders.setdefault(path.name, set()).add(path)
    replacements: dict[str, Function] = {"mkdir": _mkdir, "rmdir": _rmdir}
    replacements |= dict.fromkeys(("rename", "replace", "symlink"), _put_in_place)
    if from_checks:
        replacements |= {"listdir": _listdir, "scandir": _scandir, "access": _exists}
        for name in ("exists", "lexists", "isdir"):
            setattr(os.path, name, _Replacement(getattr(os.path, name), _exists, "posixpath"))
        for name in ("exists", "is_dir"):
            setattr(Path, name, _method(getattr(Path, name)))
    for name, replacement in replacements.items():
        plain = getattr(os, name)
        setattr(os, name, _Replacement(plain, replacement, "os"))
        for able in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
            if plain in able:
                able.add(getattr(os, name))


class _Replacement:
    """Like a built-in function, it pickles by name, binds to no object and adds to no traceback."""

    def __init__(self, plain: Function, replacement: Function, module: str) -> None:
        functools.update_wrapper(self, plain)
        self.plain, self.replacement, self.__module__ = plain, replacement, module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.replacement(self.plain, *args, **kwargs)
        except OSError as error:
            error.__traceback__ = None
            raise

    def __reduce__(self) -> str:
        return self.plain.__name__


def _method(plain: Function) -> Function:
    return functools.wraps(plain)(lambda *args, **kwargs: _exists(plain, *args, **kwargs))


def _known(path: Any, dir_fd: int | None = None) -> Path | None:
    """Which of the recording's folders this is. Most paths are told by their name alone."""
    with contextlib.suppress(OSError, TypeError, ValueError):
        name = "." if isinstance(path, int) else os.fsdecode(path).rstrip("/").rpartition("/")[2]
        like = set().union(*_folders.values()) if name in (".", "..") else _folders.get(name, ())
        for folder in like:
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(posix.stat(path, dir_fd=dir_fd), folder.stat()):
                    return folder
    return None


def _exists(plain: Function, *args: Any, **kwargs: Any) -> bool:
    if not plain(*args, **kwargs):
        return False
    folder = _known([*args, *kwargs.values()][0], kwargs.get("dir_fd"))
    return not (folder and disk.is_ours(folder))


def _listdir(plain: Function, path: Any = None) -> list[Any]:
    names: list[Any] = plain(path)
    if folder := _known("." if path is None else path):
        return [name for name in names if not disk.is_ours(folder / os.fsdecode(name))]
    return names


def _scandir(plain: Function, path: Any = None) -> Any:
    entries, folder = plain(path), _known("." if path is None else path)
    return _FilteredScandir(entries, folder) if folder else entries


class _FilteredScandir:
    def __init__(self, entries: Any, folder: Path) -> None:
        self.entries, self.folder, self.close = entries, folder, entries.close

    def __next__(self) -> Any:
        while True:
            entry = next(self.entries)
            if not disk.is_ours(self.folder / os.fsdecode(entry.name)):
                return entry

    def __iter__(self) -> Iterator[Any]:
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _mkdir(plain: Function, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
    try:
        plain(path, mode, dir_fd=dir_fd)
    except FileExistsError:
        folder = _known(path, dir_fd)
        if not (folder and disk.is_marked(folder)):
            raise
        _claim(folder, mode)
        parent: Path | None = folder.parent
    else:
        parent = _known(Path(os.fsdecode(path)).parent, dir_fd)
    # The job would have had to make these first.
    for above in (parent, *parent.parents) if parent else ():
        if disk.is_marked(above):
            _claim(above, 0o777)


def _claim(folder: Path, mode: int) -> None:
    """It gets the permissions that a new folder gets there, by the umask or an inherited ACL."""
    sample = folder / f".{disk.file_name(0, os.getpid(), threading.get_ident())}.new"
    posix.mkdir(sample, mode)
    given = sample.stat().st_mode
    posix.rmdir(sample)
    folder.chmod(given)


def _rmdir(plain: Function, path: Any, *, dir_fd: int | None = None) -> None:
    """The recordings stay, since a rank that has ended could not write its own again."""
    try:
        plain(path, dir_fd=dir_fd)
    except OSError as error:
        folder = _known(path, dir_fd) if error.errno == errno.ENOTEMPTY else None
        if not (folder and disk.holds_only_ours(folder)):
            raise
        disk.mark(folder)


def _put_in_place(plain: Function, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
    """The job puts another folder, or a link to one, where the recording's is."""
    try:
        plain(src, dst, *args, **kwargs)
    except OSError as error:
        in_the_way = error.errno in (errno.EEXIST, errno.ENOTEMPTY, errno.EISDIR)
        folder = _known(dst, kwargs.get("dst_dir_fd", kwargs.get("dir_fd"))) if in_the_way else None
        # Only a rename may take the place of an empty folder of the job's own.
        vacant = disk.holds_only_ours if error.errno == errno.ENOTEMPTY else disk.is_ours
        if not (folder and vacant(folder)):
            raise
    else:
        return
    aside = folder.with_name(f".{folder.name}-{os.urandom(6).hex()}")
    posix.rename(folder, aside)
    try:
        plain(src, dst, *args, **kwargs)
    except OSError:
        posix.rename(aside, folder)
        raise
    _move_back(aside, folder)


def _move_back(aside: Path, folder: Path) -> None:
    """By copying, since a link may lead to another file system. What cannot be moved stays."""
    with contextlib.suppress(OSError):
        for name in posix.listdir(aside):
            if disk.is_marked(source := aside / name):
                _move_back(source, folder / name)
                continue
            with os.fdopen(disk.create(folder / name), "wb") as file:
                file.write(source.read_bytes())
            source.unlink()
        posix.rmdir(aside)
