"""Times calls on an accelerator, where the host only sees them being queued."""

from collections import deque
from typing import Any

import torch

from rankbook._engine import clock
from rankbook._engine.flight import Flight, Observer, Stopped
from rankbook._engine.watcher import MAX_CALLS, Watcher
from rankbook._records import Call, Channel


class DeviceClock(Observer):
    def __init__(self, device: torch.device) -> None:
        self.module = torch.get_device_module(device.type)
        self.device = device
        self.events: deque[tuple[Call, Any, Any]] = deque(maxlen=MAX_CALLS)
        # The last call on each channel that the rank's stream is ordered after.
        self.queued: dict[Channel, tuple[Call, Any]] = {}

    def _event(self) -> Any:
        event = self.module.Event(enable_timing=True)
        event.record()
        return event

    def starting(self, flight: Flight) -> None:
        if flight.call.device != "cpu" or (flight.backend and flight.backend.queued):
            flight.call.stream = self.module.current_stream().stream_id
            flight.notes["start"] = self._event()

    def ended(self, flight: Flight) -> None:
        # A future's callback runs on a stream that is ordered after the call.
        if "start" in flight.notes:
            flight.notes["end"] = self._event()
            self.events.append((flight.call, flight.notes["start"], flight.notes["end"]))

    def released(self, flight: Flight) -> None:
        if "end" in flight.notes:
            self.queued[flight.call._slot.channel] = flight.call, flight.notes["end"]

    def forget(self) -> None:
        self.events.clear()
        self.queued.clear()

    def unfinished(self) -> list[Call]:
        return [call for call, event in list(self.queued.values()) if not event.query()]

    def drain(self, watcher: Watcher) -> None:
        """A cell has not ended until the device has run the calls that it waited for."""
        while self.unfinished():
            if watcher.stopping.wait(0.002):
                watcher.broken = True
                raise Stopped
        self.queued.clear()
        if not self.events:
            return
        with self.module.stream(self.module.Stream()):
            anchor = self._event()
        anchor.synchronize()
        now = clock.now()
        for call, start, end in self.events:
            if end.query():
                call.start = now - start.elapsed_time(anchor) / 1000
                call.end = now - end.elapsed_time(anchor) / 1000
        self.events.clear()
