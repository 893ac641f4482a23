"""Starts the recording of a rank, and hears how its process ends."""

import atexit
import functools
import multiprocessing.util
import os
import sys
from pathlib import Path
from typing import Any

from rankbook._features.recording.on_rank.recorder import Recorder
from rankbook._features.recording.on_rank.writer import Writer
from rankbook._features.recording.start import complain
from rankbook._rank.compat import dispatcher
from rankbook._rank.compat.patches import patch
from rankbook._rank.compat.probes import supports

_recorder = Recorder()
_writer: Writer | None = None


def begin(folder: str) -> None:
    global _writer
    if _writer and _writer.pid == os.getpid():
        return
    if dispatcher.is_installed() and not _writer:
        complain("a lab's watcher already has this rank's calls")
        return
    if not supports("watch"):
        complain("this torch lacks the hooks that it needs")
        return
    try:
        path = Path(folder.strip()).expanduser().absolute()
        path.mkdir(parents=True, exist_ok=True)
        first, _writer = _writer is None, Writer(_recorder, path)
        if first:
            _recorder.install()
            _hear_of_exit()
        _recorder.start()
        _writer.start(first)
        # A process of multiprocessing's may leave without running atexit's functions.
        multiprocessing.util.Finalize(None, end, exitpriority=0)
    except Exception:
        _recorder.on = False
        raise


def end(error: BaseException | None = None) -> None:
    """The program is over, through `error` or else through the exception that is on its way out."""
    if _writer:
        _writer.finish(error or sys.exception())


def raised(error: BaseException) -> None:
    """The main thread has failed, though other threads may keep the process alive."""
    if _writer:
        _writer.note(error)


def _hear_of_exit() -> None:
    leave = os._exit

    @functools.wraps(leave)
    def leaving(*args: Any, **kwargs: Any) -> None:
        if _writer:
            _writer.finish(sys.exception(), *[*args, *kwargs.values()][:1])
        leave(*args, **kwargs)

    patch("os", "_exit", leaving)
    atexit.register(end)
    os.register_at_fork(after_in_child=_forked)


def _forked() -> None:
    if _writer:
        _writer.forked()
