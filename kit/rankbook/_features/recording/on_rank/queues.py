"""Follows calls on a backend that queues them, such as NCCL, with the watcher's events."""

import torch
import torch.distributed as dist

from rankbook._rank import clock
from rankbook._rank.compat import dispatcher
from rankbook._rank.watch.device_clock import DeviceClock
from rankbook._rank.watch.pending_call import PendingCall, PendingCalls
from rankbook._rank.watch.streams import Streams


class Queues:
    def __init__(self, device: str, pending_calls: PendingCalls) -> None:
        self.pending_calls = pending_calls
        self.device = torch.device(device)
        self.clock = DeviceClock(self.device)
        self.clock.watch_captures()
        self.streams = Streams(self.clock)
        # The other streams of the ordinary priority may be following some call.
        self.aside = self.clock.module.Stream(self.device, priority=-1)

    def starting(self, pending: PendingCall) -> None:
        self.clock.starting(pending)
        self.streams.starting(pending)

    def issued(self, pending: PendingCall, work: dist.Work | None) -> None:
        if work is None:
            self.waited(pending)
            return
        self.pending_calls.add(work, pending)
        self.streams.issued(pending)
        if pending.call.op not in ("send", "recv") and (future := dispatcher.future_of(work)):
            pending.future = future
            # The callback comes at once, on a stream that follows the call.
            if future.done():
                dispatcher.when_done(future, lambda _: self._mark_end(pending))

    def _mark_end(self, pending: PendingCall) -> None:
        if not pending.ended:
            pending.ended = True
            self.clock.ended(pending)

    def waited(self, pending: PendingCall) -> None:
        """The current stream now follows the call."""
        pending.ordered = True
        self._mark_end(pending)
        self.streams.released(pending)
        self.pending_calls.remove(pending)

    def completed(self, pending: PendingCall) -> None:
        if not pending.ended:
            pending.ended, pending.call.end = True, clock.now()
        # This may be the writer's thread, which must not change the size of `entries`.
        if entry := self.streams.entries.get(pending.call):
            entry.end = entry.start
        self.pending_calls.remove(pending)

    def date(self) -> None:
        """Give the calls that the device has run their true times. It waits for none of them."""
        events = self.clock.events
        if not events:
            return
        anchor = self.clock.module.Event(enable_timing=True)
        with self.clock.outside_capture() as allowed:
            if not allowed:
                return
            anchor.record(self.aside)
        if not clock.holds_within(0.05, lambda: self.clock.has_passed(anchor)):
            return
        now = clock.now()
        for _ in range(len(events)):
            call, start, end = entry = events.popleft()
            with self.clock.outside_capture() as allowed:
                if allowed and end.query():
                    call.start = now - start.elapsed_time(anchor) / 1000
                    call.end = now - end.elapsed_time(anchor) / 1000
                else:
                    events.append(entry)
