"""Starting a tree of processes, and ending all of it however the process that owns it ends."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any

# Its input ends when its owner does, even by SIGKILL. Its arguments are a group's leader, the
# tenths of a second that the leader gets to end its children, and a folder. Dying processes may
# go on writing to the folder for a moment.
_SWEEP = """
read _
if [ -n "$1" ]; then
    kill -s TERM "$1"
    left=$2
    while [ $((left -= 1)) -ge 0 ] && kill -0 "$1"; do sleep 0.1; done
    kill -s KILL -- "-$1"
    sleep 0.2
fi
[ -z "$3" ] || for _ in 1 2 3 4 5 6 7 8 9 10; do rm -rf -- "$3" && break; sleep 1; done
"""
_sweepers: "weakref.WeakSet[Sweeper]" = weakref.WeakSet()


def python_command(code: str) -> list[str]:
    """Runs `code` with this copy of rankbook. With -P, the user's random.py shadows nothing."""
    root = str(Path(__file__).parents[2])
    return [sys.executable, "-P", "-c", f"import sys; sys.path.append({root!r}); {code}"]


class Sweeper:
    """A small shell process that ends a process group and removes a folder after this one dies."""

    def __init__(self, folder: Path | None, leader: int | None = None, grace: float = 0) -> None:
        self.folder, self.owner = folder, os.getpid()
        arguments = [str(leader or ""), str(round(10 * grace)), folder or ""]
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", _SWEEP, "rankbook-sweeper", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
        )
        self._ends_group = leader is not None
        _sweepers.add(self)

    def finish(self) -> None:
        """Remove the folder now, and end the shell. The caller sees to the process group."""
        if os.getpid() != self.owner:
            return
        if self.folder:
            shutil.rmtree(self.folder, ignore_errors=True)
        if self._ends_group:
            self._shell.kill()
        self._shell.communicate()


def _disown() -> None:
    """A forked child must not keep its parent's sweepers waiting."""
    for sweeper in list(_sweepers):
        if sweeper._shell.stdin:
            sweeper._shell.stdin.close()


os.register_at_fork(after_in_child=_disown)


class ProcessTree:
    """A process and all that it starts. They end with `stop`, or else with this object or process.

    The first process gets `grace` seconds from SIGTERM to end its children. `folder` is removed
    afterwards. Output goes to a log, unless `options` for `Popen` say otherwise.
    """

    def __init__(
        self,
        command: Sequence[str],
        *,
        grace: float = 0,
        folder: Path | None = None,
        **options: Any,
    ) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        streams: Any = {"stdin": subprocess.DEVNULL, "stdout": self._log, "stderr": self._log}
        # A session of its own, since Jupyter interrupts the kernel's whole process group.
        self.process: subprocess.Popen[bytes] = subprocess.Popen(
            command, bufsize=0, start_new_session=True, **(streams | options)
        )
        sweeper = Sweeper(folder, self.process.pid, grace)
        # The first call returns the log.
        self.stop: Callable[[], str | None] = weakref.finalize(
            self, _stop, self.process, grace, sweeper, self._log
        )

    def log(self) -> str:
        return _read(self._log)


def _stop(
    process: "subprocess.Popen[bytes]", grace: float, sweeper: Sweeper, log: IO[bytes]
) -> str:
    if os.getpid() != sweeper.owner:
        return ""
    try:
        if grace:
            process.terminate()
            _wait(process, grace)
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    # A process that is stuck in a driver cannot even be killed.
    _wait(process, 5)
    sweeper.finish()
    for pipe in filter(None, (process.stdin, process.stdout)):
        pipe.close()
    with log:
        return _read(log)


def _wait(process: "subprocess.Popen[bytes]", seconds: float) -> None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(seconds)


def _read(log: IO[bytes]) -> str:
    """It leaves the file's position alone, which the writers share."""
    return os.pread(log.fileno(), os.fstat(log.fileno()).st_size, 0).decode(errors="replace")
