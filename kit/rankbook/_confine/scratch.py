"""A temporary folder that is removed however its process ends, also by SIGKILL."""

import os
import shutil
import subprocess
import tempfile
import weakref
from pathlib import Path

# Its input ends when the owner does. The owner's children may go on writing for a moment.
_SWEEP = 'read _; for _ in 1 2 3 4 5 6 7 8 9 10; do rm -rf -- "$0" && break; sleep 1; done'
_folders: "weakref.WeakSet[Scratch]" = weakref.WeakSet()


class Scratch:
    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="rankbook-")).resolve()
        self._sweeper = subprocess.Popen(
            ["/bin/sh", "-c", _SWEEP, self.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
        )
        self._finalizer = weakref.finalize(self, _remove, self.path, self._sweeper)
        _folders.add(self)

    def remove(self) -> None:
        self._finalizer()


def _remove(path: Path, sweeper: "subprocess.Popen[bytes]") -> None:
    shutil.rmtree(path, ignore_errors=True)
    sweeper.communicate()


def _disown() -> None:
    """A forked child must neither remove a folder nor keep its sweeper waiting."""
    for folder in list(_folders):
        if folder._finalizer.detach() and folder._sweeper.stdin:
            folder._sweeper.stdin.close()


os.register_at_fork(after_in_child=_disown)
