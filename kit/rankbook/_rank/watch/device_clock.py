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


class DeviceClock(Observer):
    def __init__(self, device: torch.device) -> None:
        self.module = torch.get_device_module(device.type)
        self.device = device
        self.events: deque[tuple[Call, Any, Any]] = deque(maxlen=MAX_CALLS)
        self.readings: list[tuple[Call, Any, Callable[[], None]]] = []
        self.captures = 0
        self._idle_stream: Any = None
        self._lock = threading.RLock()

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
    def outside_capture(self) -> Iterator[bool]:
        """Yields whether events may be queried. No capture begins meanwhile."""
        if not self._lock.acquire(timeout=0.05):
            yield False
            return
        try:
            yield not self.captures
        finally:
            self._lock.release()

    def has_passed(self, event: Any) -> bool:
        with self.outside_capture() as allowed:
            return allowed and bool(event.query())

    def event(self, stream: Any = None) -> Any:
        event = self.module.Event(enable_timing=True)
        event.record(stream)
        return event

    def stream(self) -> int:
        return int(self.module.current_stream().stream_id)

    def starting(self, pending: PendingCall) -> None:
        if pending.on_device:
            stream = self.module.current_stream()
            pending.call.stream, pending.notes["start"] = int(stream.stream_id), self.event(stream)

    def ended(self, pending: PendingCall) -> None:
        if "start" in pending.notes:
            pending.notes["end"] = self.event()
            self.events.append((pending.call, pending.notes["start"], pending.notes["end"]))

    def later(self, call: Call, read: Callable[[], None]) -> None:
        """Call `read` at the cell's end, if the device has then run what is queued now."""
        self.readings.append((call, self.event(), read))

    def _anchor(self) -> Any:
        """An event that passes at once. A stream of ordinary priority may be waiting for a call."""
        if self._idle_stream is None:
            self._idle_stream = self.module.Stream(self.device, priority=-1)
        return self.event(self._idle_stream)

    def date_finished(self) -> None:
        """Give the calls that the device has run their true times. It waits for none of them."""
        with self.outside_capture() as allowed:
            anchor = self._anchor() if allowed and self.events else None
        if anchor is None or not clock.holds_within(0.05, lambda: self.has_passed(anchor)):
            return
        now = clock.now()
        for _ in range(len(self.events)):
            call, start, end = entry = self.events.popleft()
            with self.outside_capture() as allowed:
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
