"""Starts the recording of a rank, and notes how its process ends."""

import atexit
import functools
import multiprocessing
import multiprocessing.util
import os
import sys
from pathlib import Path
from typing import Any

from rankbook._features.recording.conceal import conceal
from rankbook._features.recording.on_rank.exits import Exits
from rankbook._features.recording.on_rank.recorder import JobRecorder
from rankbook._features.recording.on_rank.writer import Writer
from rankbook._features.recording.start import complain
from rankbook._rank.compat import dispatcher
from rankbook._rank.compat.patches import patch
from rankbook._rank.compat.probes import supports

_recorder = JobRecorder()
_writer: Writer | None = None
_exits: Exits | None = None


def begin(folder: Path, launched: bool) -> None:
    global _writer, _exits  # noqa: PLW0603
    if _writer and _writer.pid == os.getpid():
        return
    if dispatcher.is_installed() and not _writer:
        complain("a lab's watcher already has this rank's calls")
        return
    if not supports("watch"):
        complain("this torch lacks the hooks that it needs")
        return
    try:
        conceal(folder, from_checks=False)
        first, _writer = _writer is None, Writer(_recorder, folder)
        if first:
            _recorder.install()
            _watch_exit()
            _exits = None if launched else Exits()
        _recorder.begin(_writer.tail)
        _writer.start(first)
        # A process of multiprocessing's may leave without running atexit's functions.
        multiprocessing.util.Finalize(None, end, exitpriority=0)
    except Exception:
        _recorder.on = False
        raise


def end() -> None:
    """The program is over, perhaps through an exception that is on its way out."""
    if not _writer:
        return
    # In a process of multiprocessing's, this is called while the outermost frame still runs.
    if _exits and not multiprocessing.parent_process():
        error, unknown = _exits.ending()
        _writer.finish(error, unknown=unknown)
    else:
        _writer.finish(sys.exception())


def raised(error: BaseException) -> None:
    """The main thread has failed, though other threads may keep the process alive."""
    if _writer:
        _writer.note(error)


def _watch_exit() -> None:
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
