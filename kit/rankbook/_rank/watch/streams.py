"""Tracks how far a device has got through the calls that the host has queued.

The host runs ahead, so a call that it has made may lie behind one that will never end. For
deadlock detection, the rank is where its device is, and has not yet arrived at the later calls.
"""

import time
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from rankbook._core.records import Call
from rankbook._rank.compat import dispatcher, tensors
from rankbook._rank.observer import Observer
from rankbook._rank.recovery.waits import Waits
from rankbook._rank.watch.device_clock import DeviceClock
from rankbook._rank.watch.pending_call import PendingCall


@dataclass(slots=True, eq=False)
class StreamEntry:
    call: Call
    number: int
    # A communicator runs one kernel at a time. The calls of a batch are one kernel.
    communicator: Hashable
    kernel: object
    # Recorded on the call's stream just before it.
    start: Any
    # The storages that it writes.
    written: set[int]
    # Whatever tells its end: an event, or a boxed work. None until the backend has the call.
    end: Any = None
    # For a work that has been waited for: an event behind that wait.
    after: Any = None
    awaited: bool = False
    # The stream that waits for it, and the number of the last call that was queued before that.
    holds: tuple[int, int] | None = None

    def is_over(self) -> bool:
        if isinstance(end := self.end, torch.ScriptObject):
            if dispatcher.has_run(dist.Work.unbox(end)):
                return True
            # A call that has timed out may still end.
            end = self.after
        return end is not None and end.query()

    def has_error(self) -> bool:
        end = self.end
        return isinstance(end, torch.ScriptObject) and dispatcher.has_error(dist.Work.unbox(end))


class Position(NamedTuple):
    # The calls that the device is in, and that the program needs.
    blockers: list[Call]
    behind: list[Call]


class Streams(Observer):
    def __init__(self, clock: DeviceClock) -> None:
        self.clock = clock
        self.entries: dict[Call, StreamEntry] = {}
        self.count = 0
        self.draining = False
        # The calls that were unfinished when a stop came. An abort makes them look finished.
        self.lost: dict[Call, StreamEntry] = {}

    def starting(self, pending: PendingCall) -> None:
        if not (pending.backend and pending.backend.queued):
            return
        while (oldest := next(iter(self.entries.values()), None)) and oldest.is_over():
            self.entries.pop(oldest.call, None)
        call = pending.call
        self.count += 1
        communicator = call.group, pending.pair
        written = {tensors.storage_address(tensor) for tensor in pending.outputs}
        kernel = pending.batch or self.count
        entry = StreamEntry(call, self.count, communicator, kernel, pending.notes["start"], written)
        # No hook sees C++ wait for a future.
        entry.awaited = not pending.from_python
        self.entries[call] = entry

    def refused(self, pending: PendingCall) -> None:
        self.entries.pop(pending.call, None)

    def issued(self, pending: PendingCall) -> None:
        if pending.work and (entry := self.entries.get(pending.call)):
            entry.end = pending.work.boxed()

    def released(self, pending: PendingCall) -> None:
        if entry := self.entries.get(pending.call):
            entry.awaited = True
            if pending.ordered:
                entry.holds = self.clock.stream(), self.count
            # Unlike the work, the event keeps no tensor alive.
            if "end" in pending.notes and (
                entry.end is None or (pending.future and pending.outputs)
            ):
                entry.end = pending.notes["end"]
            elif pending.ordered and not self.clock.captures:
                entry.after = self.clock.event()

    def unfinished(self) -> list[StreamEntry]:
        """Where the device has failed or is silent, these are all that were not seen to end."""
        entries = list(self.entries.values())
        with self.clock.until_failure(), self.clock.querying() as allowed:
            if allowed:
                return [entry for entry in entries if not entry.is_over()]
            return entries if self.clock.silent and not self.clock.captures else []
        return entries

    def position(self, host_waits: Collection[Call]) -> Position:
        entries = self.unfinished()
        if self.clock.error:
            # The device will never arrive at them, so the peers that wait there are stuck.
            return Position([], [entry.call for entry in entries if entry.call not in host_waits])
        if self.clock.silent:
            # Any of them may have ended, but none of these without its peers.
            calls = (entry.call for entry in entries if entry.awaited and entry.end is not None)
            return Position([call for call in calls if call.root is None and call.op != "send"], [])
        wanted = {e.communicator for e in entries if e.awaited or e.call in host_waits}
        running: dict[Hashable, object] = {}
        held: dict[int | None, int] = {}
        position = Position([], [])
        for entry in entries:
            call = entry.call
            if (
                running.get(entry.communicator, entry.kernel) != entry.kernel
                or held.get(call.stream, entry.number) < entry.number
            ):
                position.behind.append(call)
            elif entry.end is None or not self.clock.has_passed(entry.start):
                # It follows other work on its stream, which may just take long.
                continue
            elif entry.communicator in wanted:
                position.blockers.append(call)
            running.setdefault(entry.communicator, entry.kernel)
            if entry.holds:
                stream, number = entry.holds
                held[stream] = min(number, held.get(stream, number))
        return position

    def drain(self, waits: Waits) -> None:
        """A cell has not ended until the device has run the calls that it waited for."""
        for entry in list(self.entries.values()):
            if entry.end is None:  # An exception has left its batch open.
                del self.entries[entry.call]
        if self.entries:
            with self.clock.until_failure():
                self._drain(waits)

    def _drain(self, waits: Waits) -> None:
        # The current stream may follow calls through futures, which no entry shows.
        here = self.clock.event()

        def is_drained() -> bool:
            entries = self.unfinished()
            if not entries or self.clock.error:
                return True
            return bool(here.query()) and not any(entry.holds for entry in entries)

        self.draining = True
        try:
            waits.until(is_drained, 0.002)
        finally:
            self.draining = False
        self.entries = {entry.call: entry for entry in self.unfinished()}

    def note_losses(self) -> None:
        self.lost |= {entry.call: entry for entry in self.unfinished() if entry.end is not None}

    def settles(self, seconds: float) -> bool:
        """Whether the device comes to the end of every call that it was given, in that time.

        A work with an error never shows its end, so only the abort's return tells of that.
        """
        deadline = time.monotonic() + seconds
        while not self.clock.has_failed() and any(
            entry.end is not None and not entry.has_error() for entry in self.unfinished()
        ):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.002)
        return True

    def forget(self) -> None:
        self.entries, self.lost = {}, {}
