"""A device's events: they time calls, and tell when a value can be read without waiting."""

import contextlib
import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch

from rankbook._core.devices import DEVICE_TYPES
from rankbook._core.records import Call
from rankbook._rank import clock
from rankbook._rank.compat.patches import patch
from rankbook._rank.observer import Observer
from rankbook._rank.watch.pending_call import MAX_CALLS, PendingCall

# Seconds that a cell's end waits for rankbook's own small copies.
_COPY_TIMEOUT = 2.0
# torch hands out 32 streams of each priority in turn, so a stream may be somebody else's too. NCCL
# and callbacks take those of 0, FSDP those of -1, and NCCL's "high priority" is -3. A device with
# fewer priorities gives the nearest, which on ROCm is FSDP's.
_PRIORITY = -2
# Seconds for which the driver's answer is awaited, and for which it then counts.
_ANSWER_TIMEOUT, _ANSWER_LASTS = 0.25, 0.005


@functools.cache
def idle_stream(module: Any, device: torch.device) -> Any:
    """A stream that waits for no call."""
    return module.Stream(device, priority=_PRIORITY)


class DeviceClock(Observer):
    """It always names the device, since GPU 0 is the current one on any new thread."""

    def __init__(self, device: torch.device) -> None:
        self.module = torch.get_device_module(device.type)
        self.device = device
        self.events: deque[tuple[Call, Any, Any]] = deque(maxlen=MAX_CALLS)
        self.readings: list[tuple[Call, Any, Callable[[], None]]] = []
        self.captures = 0
        # Once `has_failed` has found it.
        self.error: BaseException | None = None
        self._probe = self.module.Event(enable_timing=True)
        # By group, the stream that waits for its async calls.
        self._followers: dict[str, Any] = {}
        self._lock = threading.RLock()
        # The driver did not answer when it was last asked.
        self.silent = False
        # The event before the first call, which no call can hold up.
        self._earliest: Any = None
        self._asking: threading.Thread | None = None
        self._answered = 0.0

    def watch_captures(self) -> None:
        """While a graph is being captured, a query of an event from any thread would spoil it."""
        graph: Any = getattr(self.module, DEVICE_TYPES[self.device.type].graph, None)
        if graph is None:
            return
        begin, end = graph.capture_begin, graph.capture_end

        @functools.wraps(begin)
        def capture_begin(*args: Any, **kwargs: Any) -> None:
            with self._lock:
                begin(*args, **kwargs)
                self.captures += 1

        @functools.wraps(end)
        def capture_end(*args: Any, **kwargs: Any) -> None:
            try:
                end(*args, **kwargs)
            finally:
                self.captures = max(self.captures - 1, 0)

        patch("graph", "capture_begin", capture_begin, graph)
        patch("graph", "capture_end", capture_end, graph)

    @contextlib.contextmanager
    def querying(self) -> Iterator[bool]:
        """Yields whether events may be queried. No capture begins meanwhile."""
        on_main = threading.current_thread() is threading.main_thread()
        if not self._lock.acquire(timeout=-1 if on_main else 0.05):
            yield False
            return
        try:
            allowed = not self.captures and (on_main or self._answers())
            with self.module.device(self.device) if allowed else contextlib.nullcontext():
                yield allowed
        finally:
            self._lock.release()

    def _answers(self) -> bool:
        """A query can block while the main thread is inside the driver, and it keeps the GIL.

        A wait for an event releases the GIL, so a spare thread tries that first.
        """
        if self._earliest is None or time.monotonic() < self._answered + _ANSWER_LASTS:
            return True
        if not (self._asking and self._asking.is_alive()):
            self._asking = threading.Thread(target=self._await_earliest, daemon=True)
            self._asking.start()
            self._asking.join(_ANSWER_TIMEOUT)
        self.silent = self._asking.is_alive()
        if not self.silent:
            self._answered = time.monotonic()
        return not self.silent

    def _await_earliest(self) -> None:
        # An error is an answer too, and the query will meet it.
        with contextlib.suppress(RuntimeError), self.module.device(self.device):
            self._earliest.synchronize()

    def has_failed(self) -> bool:
        """Whether every call on the device now raises, as it does after a device-side assert."""
        try:
            with self.querying() as allowed:
                if allowed and not self.error:
                    self._probe.record(idle_stream(self.module, self.device))
                    self._probe.query()
        except torch.AcceleratorError as error:
            self.error = self.error or error
        return self.error is not None

    @contextlib.contextmanager
    def until_failure(self) -> Iterator[None]:
        """Leaves the block quietly if the device has failed."""
        try:
            yield
        except RuntimeError:
            if not self.has_failed():
                raise

    def has_passed(self, event: Any) -> bool:
        passed = False
        with self.until_failure(), self.querying() as allowed:
            passed = allowed and bool(event.query())
        return passed  # noqa: RET504

    def event(self, stream: Any = None) -> Any:
        event = self.module.Event(enable_timing=True)
        event.record(self.module.current_stream(self.device) if stream is None else stream)
        return event

    def stream(self) -> int:
        return int(self.module.current_stream(self.device).stream_id)

    @contextlib.contextmanager
    def following(self, group: str, future: Any) -> Iterator[None]:
        """In here, the current stream follows a queued call's future, and no other group's call.

        A callback would make one of the program's streams wait for the call, or one of NCCL's.
        """
        followers = self._followers
        # Without the device's context, the stream's would end by selecting GPU 0.
        with self.module.device(self.device), contextlib.ExitStack() as stack:
            with self._lock:
                if group not in followers:
                    idle = next((name for name, each in followers.items() if each.query()), None)
                    followers[group] = (
                        self.module.Stream(self.device, priority=_PRIORITY)
                        if idle is None
                        else followers.pop(idle)
                    )
                stack.enter_context(self.module.stream(followers[group]))
                future.wait()
            yield

    def starting(self, pending: PendingCall) -> None:
        if pending.on_device:
            stream = self.module.current_stream(self.device)
            pending.call.stream, pending.notes["start"] = int(stream.stream_id), self.event(stream)
            if self._earliest is None:
                self._earliest = pending.notes["start"]

    def ended(self, pending: PendingCall) -> None:
        if "start" in pending.notes:
            pending.notes["end"] = self.event()
            self.events.append((pending.call, pending.notes["start"], pending.notes["end"]))

    def later(self, call: Call, read: Callable[[], None]) -> None:
        """Call `read` at the cell's end, if the device has then run what is queued now."""
        self.readings.append((call, self.event(), read))

    def _anchor(self) -> Any:
        """An event that passes at once."""
        return self.event(idle_stream(self.module, self.device))

    def date_finished(self) -> None:
        """Give the calls that the device has run their true times. It waits for none of them."""
        with self.querying() as allowed:
            anchor = self._anchor() if allowed and self.events else None
        if anchor is None or not clock.holds_within(0.05, lambda: self.has_passed(anchor)):
            return
        now = clock.now()
        for _ in range(len(self.events)):
            call, start, end = entry = self.events.popleft()
            with self.querying() as allowed:
                if allowed and end.query():
                    _date(call, start, end, anchor, now)
                else:
                    self.events.append(entry)

    def finish_cell(self, unfinished: Container[Call], stuck: bool) -> None:
        """Take the readings of the calls that the device has run, and their true times."""
        readings, self.readings = self.readings, []
        events = [entry for entry in self.events if entry[0] not in unfinished]
        self.events.clear()
        deadline = time.monotonic() + (0.05 if stuck else _COPY_TIMEOUT)

        def arrives(event: Any) -> bool:
            return clock.holds_within(deadline - time.monotonic(), lambda: self.has_passed(event))

        if events and arrives(anchor := self._anchor()):
            now = clock.now()
            for call, start, end in events:
                if arrives(end):
                    _date(call, start, end, anchor, now)
        for call, event, read in readings:
            if call not in unfinished and arrives(event):
                read()


def _date(call: Call, start: Any, end: Any, anchor: Any, now: float) -> None:
    call.start = now - start.elapsed_time(anchor) / 1000
    call.end = now - end.elapsed_time(anchor) / 1000
