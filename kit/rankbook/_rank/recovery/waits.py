"""Waiting in ways that a stop can end.

Nothing is sure to wake a thread that waits inside gloo: not a signal, not abort(), and on a Mac not
a closed socket. So no thread of the user's waits there for long. What it was waiting for is
abandoned with its group.
"""

import queue
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from rankbook._rank.compat import dispatcher
from rankbook._rank.watch.pending_call import Stopped

Result = TypeVar("Result")

_TURN = 0.05
_TURN_DELTA = timedelta(seconds=_TURN)


class Waits:
    def __init__(self, stopping: threading.Event) -> None:
        self.stopping = stopping
        # The threads that a stop's signal must leave alone, because peers count on them.
        self.committed: set[int] = set()
        self._gates: dict[Any, None] = {}
        self._spare: list[queue.SimpleQueue[Any]] = []

    def until(self, condition: Callable[[], Result | None], longest: float = 0.01) -> Result:
        pause = 1e-4
        while not (result := condition()):
            if self.stopping.wait(pause):
                raise Stopped
            pause = min(2 * pause, longest)
        return result

    def for_collective(self, work: dist.Work, timeout: float | None = None) -> Any:
        """A timeout only ends the wait, and leaves the call as it is."""
        deadline = timeout and time.monotonic() + timeout
        while True:
            try:
                return dispatcher.plain_wait(work, _TURN_DELTA)
            except RuntimeError:
                over = dispatcher.plain_completed(work)
                if not over and deadline and time.monotonic() > deadline:
                    raise
            if over:
                return dispatcher.plain_wait(work)
            if self.stopping.is_set():
                raise Stopped

    def on_spare_thread(self, wait: Callable[[], Result], *, new: bool = False) -> Result:
        """For a message or a monitored barrier, where a timeout would close every connection.

        Creating a group needs a `new` thread, since the group's threads inherit its settings.
        """
        try:
            tasks = ([] if new else self._spare).pop()
        except IndexError:
            tasks = queue.SimpleQueue()
            threading.Thread(target=self._serve, args=(tasks, new), daemon=True).start()
        # A `concurrent.futures.Future` would take as long again.
        done = threading.Lock()
        done.acquire()
        outcome: dict[str, Any] = {}
        tasks.put((wait, outcome, done))
        while not done.acquire(True, _TURN):
            if self.stopping.is_set():
                raise Stopped
        if "error" in outcome:
            raise outcome.pop("error")
        value: Result = outcome["value"]
        return value

    def _serve(self, tasks: queue.SimpleQueue[Any], once: bool) -> None:
        # gloo's reduce_scatter copies its result in the wait, perhaps into a parameter.
        torch.set_grad_enabled(False)
        stays = True
        while stays:
            wait, outcome, done = tasks.get()
            try:
                outcome["value"] = wait()
            except (Exception, Stopped) as error:
                # Its frames would keep a half-made group until the next garbage collection.
                outcome["error"] = error.with_traceback(None) if once else error
            # The caller may count on the message's tensor being released.
            del wait, outcome
            if stays := not once and len(self._spare) < 2:
                self._spare.append(tasks)
            done.release()

    def relay(self, future: Any, devices: list[torch.device]) -> Any:
        """A future that ends as `future` does, or at `cancel`: DDP waits for those in C++."""
        gate = dispatcher.new_future(devices)
        self._gates[gate] = None
        future.add_done_callback(lambda done: self._open(gate, done))
        # Only an exception in a callback gives a future an error that C++ sees.
        return gate.then(_passed_on)

    def _open(self, gate: Any, done: Any) -> None:
        if self._gates.pop(gate, True) is None:
            try:
                value = done.value() if done else RuntimeError("The cell was stopped.")
            except RuntimeError as error:
                value = RuntimeError(str(error))
            gate.set_result(value)

    def cancel(self) -> None:
        for gate in list(self._gates):
            self._open(gate, None)


def _passed_on(gate: Any) -> Any:
    if isinstance(value := gate.value(), RuntimeError):
        raise RuntimeError(*value.args)
    return value
