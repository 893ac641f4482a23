"""A copy-on-write view of the whole file system, kept in a folder.

The view of /a/b is at <root>/a/b. A folder that has been *expanded* is a real one there, with a
link to the original for each entry. Changing an entry replaces its link by a copy, and removing it
removes the link. Native code and child processes can therefore read the view as it is.
"""

import contextlib
import enum
import fcntl
import os
import shutil
import stat
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator
from os.path import dirname, isdir, isfile, islink, join, lexists, realpath

# How much of a working directory is copied in advance, for writers that cannot be redirected.
MAX_ENTRIES, MAX_BYTES = 2000, 1 << 26
# In a description of an entry: a folder, and a view's root, by a name that no path can hold.
_FOLDER, _ROOT = (-1,), "\0"
_LIBRARIES = {sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")}
# An environment may also use the packages of the user, the system or another one.
_LIBRARIES |= {path for path in sys.path if path.endswith(("/site-packages", "/dist-packages"))}


class Use(enum.Enum):
    """What a call does with a path."""

    # These follow a link at the path's end.
    READ = enum.auto()
    LOOK = enum.auto()
    ENTER = enum.auto()
    UPDATE = enum.auto()
    WRITE = enum.auto()
    # These are about the entry itself.
    INSPECT = enum.auto()
    CREATE = enum.auto()
    REMOVE = enum.auto()
    MOVE = enum.auto()


CHANGES = frozenset({Use.UPDATE, Use.WRITE, Use.CREATE, Use.REMOVE, Use.MOVE})
_OF_THE_ENTRY = frozenset({Use.INSPECT, Use.CREATE, Use.REMOVE, Use.MOVE})


def within(path: str, *folders: str) -> bool:
    return f"{path}/".startswith(tuple(f"{folder}/" for folder in folders))


def _is_special(path: str) -> bool:
    return within(path, "/dev", "/proc", "/sys") and not within(path, "/dev/shm")


def _is_of_a_library(path: str, use: Use) -> bool:
    """`inspect` resolves the path of every module, which would double the time of an import."""
    if use is Use.INSPECT and any(within(folder, path) for folder in _LIBRARIES):
        return True
    asks = use is Use.INSPECT or (use not in CHANGES and path.endswith(".py"))
    return asks and within(path, *_LIBRARIES) and lexists(path)


class View:
    """Paths are plain strings here, since each file call of a confined program passes through."""

    def __init__(self, folder: str) -> None:
        self.folder, self.root = folder, f"{folder}/files"

    def original(self, path: str) -> str:
        """What a path inside the view stands for."""
        return (path.removeprefix(self.root) or "/") if within(path, self.root) else path

    def reset(self, source: "View | None" = None) -> None:
        """Forget all changes, and show what `source` shows, or else the real files."""
        if source:
            self._mirror(source, "")
        else:
            shutil.rmtree(self.root, ignore_errors=True)
            self._expand("")

    def locate(self, path: str, use: Use) -> str:
        """Where a call finds this absolute path. For a change, that is inside the view."""
        if _is_special(path) or _is_of_a_library(path, use):
            return path
        with self._locked():
            place = self._resolve(path, use not in _OF_THE_ENTRY)
            if _is_special(real := self.original(place)):
                return real
            if within(real, self.folder):
                return place
            if use not in CHANGES and use is not Use.ENTER:
                return real if self._is_stand_in(place) else place
            if place == real and not isdir(dirname(real)):
                return real
            self._expand_down_to(dirname(real))
            self._own(self.root + real, use)
            return self.root + real

    def copy_ahead(self, path: str) -> str:
        """Copy a file, or a folder's files from the top down, as far as the limits go."""
        top = self.locate(path, Use.ENTER)
        places, entries, room = deque([top]), 0, MAX_BYTES
        while places:
            real = self.original(place := places.popleft())
            with contextlib.suppress(OSError):
                if isfile(real) and (size := os.path.getsize(real)) <= room:
                    room -= size
                    self._own(place, Use.UPDATE)
                elif isdir(real) and not within(real, self.folder) and not _is_special(real):
                    names = sorted(os.listdir(real))
                    if place == top or entries + len(names) <= MAX_ENTRIES:
                        entries += len(names)
                        self._own(place, Use.ENTER)
                        inside = (join(place, n) for n in names[:MAX_ENTRIES] if n[0] != ".")
                        places += filter(self._is_stand_in, inside)
        return top

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Ranks share a view, and a link is replaced in two steps."""
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            # Closing is not enough, if another thread has forked meanwhile.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)

    def _resolve(self, path: str, follow: bool) -> str:
        head, name = os.path.split(path.rstrip("/"))
        if not follow and name not in ("", ".", ".."):
            return join(self._resolve(head, True), name)
        place = realpath(path if within(path, self.folder) else self.root + path)
        # A link of the user's may lead from the real files to a part that the view has changed.
        if not within(place, self.folder):
            place = realpath(self.root + place)
        return place if lexists(place) or not self._add_unlisted(place) else realpath(place)

    def _add_unlisted(self, place: str) -> bool:
        """A folder may hold more than it lists: /home is often unreadable, or mounted on demand."""
        while not lexists(dirname(place)):
            place = dirname(place)
        real = self.original(place)
        unlisted = os.path.ismount(real) or not os.access(dirname(real), os.R_OK)
        if found := real != place and unlisted and lexists(real):
            self._link(real)
        return found

    def _is_stand_in(self, place: str) -> bool:
        return islink(place) and os.readlink(place) == self.original(place) != place

    def _link(self, real: str) -> None:
        """A link of the user's stays one, and leads into the view."""
        target = os.readlink(real) if islink(real) else real
        inside = target != real and target.startswith("/")
        os.symlink(self.root + target if inside else target, self.root + real)

    def _expand(self, real: str) -> None:
        os.mkdir(self.root + real)
        with contextlib.suppress(PermissionError):
            for name in os.listdir(real or "/"):
                self._link(f"{real}/{name}")

    def _expand_down_to(self, real: str) -> None:
        if real != "/":
            self._expand_down_to(dirname(real))
            self._own(self.root + real, Use.ENTER)

    def _own(self, place: str, use: Use) -> None:
        """Replace a link to the original by as much of a copy as the call needs."""
        real = self.original(place)
        if use is not Use.CREATE and self._is_stand_in(place):
            if isdir(real):
                with _same_times(dirname(place), dirname(place)), _same_times(real, place):
                    os.unlink(place)
                    self._expand(real)
            elif isfile(real) and use not in (Use.ENTER, Use.REMOVE):
                self._copy(real, place, empty=use is Use.WRITE)
        if use is Use.MOVE and isdir(place) and not islink(place):
            for name in os.listdir(place):
                self._own(join(place, name), use)

    def _copy(self, source: str, place: str, empty: bool = False) -> None:
        draft = f"{self.folder}/draft"
        if not empty and 2 * os.path.getsize(source) > shutil.disk_usage(self.folder).free:
            raise OSError(f"{self.folder} has no room for a copy of {source}.")
        with _same_times(source, draft):
            os.close(os.open(draft, os.O_CREAT | os.O_WRONLY, os.stat(source).st_mode | 0o600))
            shutil.copyfile(os.devnull if empty else source, draft)
        with _same_times(dirname(place), dirname(place)):
            os.replace(draft, place)

    def _mirror(self, source: "View", real: str) -> None:
        """An audit does this before each of its runs, so only what differs is copied."""
        theirs, ours = source.root + real, self.root + real
        wanted, found = source._describe(real), self._describe(real)
        if wanted != found and found:
            shutil.rmtree(ours) if found == _FOLDER else os.unlink(ours)
        if wanted == _FOLDER:
            with _same_times(theirs, ours):
                os.makedirs(ours, exist_ok=True)
                for name in {*os.listdir(theirs), *os.listdir(ours)}:
                    self._mirror(source, f"{real}/{name}")
        elif wanted != found and isinstance(wanted, str):
            os.symlink(wanted.replace(_ROOT, self.root), ours)
        elif wanted != found and wanted:
            self._copy(theirs, ours)

    def _describe(self, real: str) -> str | tuple[int, ...] | None:
        """A link's target, or a file's size and time, in terms that are equal in two views."""
        try:
            status = os.lstat(self.root + real)
        except FileNotFoundError:
            return None
        if stat.S_ISLNK(status.st_mode):
            return os.readlink(self.root + real).replace(self.root, _ROOT)
        return _FOLDER if stat.S_ISDIR(status.st_mode) else (status.st_size, status.st_mtime_ns)


@contextlib.contextmanager
def _same_times(source: str, target: str) -> Iterator[None]:
    """A script may look for its newest checkpoint."""
    before = os.stat(source)
    yield
    descriptor = os.open(target, os.O_RDONLY)
    os.utime(descriptor, ns=(before.st_atime_ns, before.st_mtime_ns))
    os.close(descriptor)
