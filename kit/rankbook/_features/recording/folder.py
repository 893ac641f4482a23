"""The folder that a job is recorded in, which the job may want to make, check or delete itself.

A folder that rankbook makes has the sticky bit until the job makes it too. The mark is on disk
because the rank that made the folder is seldom the one that asks for it.
"""

import contextlib
import os
import posix  # Its functions are those of `os`, before `conceal` has replaced any.
import re
import stat
from pathlib import Path

from rankbook._features.recording.format import machine

_UNCLAIMED = stat.S_ISVTX | 0o700
_FILE = re.compile(r"\.?rank-\d+\.[0-9a-f]{6}-\d+-\d+\.jsonl(\.new)?")


def locate(typed: str) -> Path:
    """Absolute, since the job may change its directory."""
    return Path(typed.strip()).expanduser().absolute()


def file_name(rank: int, pid: int, began: float) -> str:
    return f"rank-{rank}.{machine()[:6]}-{pid}-{began:.0f}.jsonl"


def create(path: Path) -> int:
    """A new, empty file that only its owner can read, in folders of which the same holds."""
    for folder in reversed(path.parents):
        if not posix.access(folder, os.F_OK):
            with contextlib.suppress(FileExistsError):
                posix.mkdir(folder, _UNCLAIMED)
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o600)


def is_marked(path: Path) -> bool:
    with contextlib.suppress(OSError):
        mode = path.lstat().st_mode
        return stat.S_ISDIR(mode) and stat.S_IMODE(mode) & ~stat.S_ISGID == _UNCLAIMED
    return False


def mark(folder: Path) -> None:
    folder.chmod(_UNCLAIMED | folder.stat().st_mode & stat.S_ISGID)


def is_ours(path: Path) -> bool:
    """Whether this file or folder would not exist without rankbook."""
    return bool(_FILE.fullmatch(path.name)) or (is_marked(path) and holds_only_ours(path))


def holds_only_ours(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        return all(is_ours(folder / name) for name in posix.listdir(folder))
    return False
