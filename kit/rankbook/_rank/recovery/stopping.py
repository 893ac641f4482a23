"""Stops the job that a rank is running."""

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Iterator

from rankbook._rank.compat import loaders
from rankbook._rank.recovery.steps import StepCounts
from rankbook._rank.watch.pending_call import Stopped
from rankbook._rank.watch.streams import Streams
from rankbook._rank.watch.watcher import Watcher

# Seconds for which a stop lets an optimizer finish its step, since half a step cannot be undone.
STEP_GRACE = 3.0


class Stopper:
    def __init__(self, watcher: Watcher, aborting: Streams | None, steps: StepCounts) -> None:
        """`aborting` are the device's streams, if a stop will abort the calls on them."""
        self.watcher, self.aborting, self.steps = watcher, aborting, steps
        self.armed = self._aborted = False
        self._next_signal = self._unwound = self._step_deadline = 0.0
        self._until_resumed = contextlib.ExitStack()

    def note_losses(self) -> bool:
        if self.aborting:
            self.aborting.note_losses()
        return bool(self.aborting and self.aborting.lost)

    def prepare_abort(self) -> None:
        """From now on every call raises, and so does every wait in Python."""
        self._next_signal, self._unwound = 0.0, time.monotonic() + 1
        self._step_deadline = time.monotonic() + STEP_GRACE
        self._until_resumed.enter_context(loaders.short_worker_timeout())
        self.watcher.stopping.set()

    def stop(self, running: bool, abort: bool) -> None:
        watcher, now = self.watcher, time.monotonic()
        # A blocked rank is given the time to raise by itself: a signal that arrived during the
        # unwinding could raise in the `__exit__` of one of the user's contexts.
        self._next_signal = self._next_signal or now + 0.15
        on_stream = self.note_losses()
        if on_stream and not self._aborted:
            # The signal goes first, so that a blocked item() raises before its value is used.
            self._next_signal = now
        if running and now >= self._next_signal:
            self._next_signal = now + 1
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        unfinished = on_stream or any(each.call.end is None for each in watcher.all_pending())
        if abort or watcher.waiting or (running and (unfinished or watcher.exempt)):
            watcher.broken = self._aborted = True
            watcher.groups.abort()
            watcher.waits.cancel()

    def _lets_step_end(self) -> bool:
        """Not on a device whose calls are being aborted, where the step would use wrong values."""
        lost = self.aborting and self.aborting.lost
        return not lost and time.monotonic() < self._step_deadline and self.steps.stop_after_step()

    def resume(self) -> None:
        self._aborted = False
        self._until_resumed.close()
        if self.aborting:
            self.aborting.lost = {}
        self.watcher.stopping.clear()

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Only inside may a stop raise: elsewhere it would interrupt rankbook's own bookkeeping."""

        def on_signal(*_: object) -> None:
            # A stop that is already unwinding must not be interrupted by another.
            unwinding = isinstance(sys.exception(), Stopped) and time.monotonic() < self._unwound
            committed = threading.get_ident() in self.watcher.waits.committed
            if self.armed and not (committed or unwinding or self._lets_step_end()):
                raise Stopped

        signal.signal(signal.SIGINT, on_signal)
        self.armed = True
        try:
            if self.watcher.stopping.is_set():
                raise Stopped
            yield
        finally:
            self.armed = False
