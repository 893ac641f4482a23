"""Barriers in the store, which ranks pass before they enter native code that no stop could end.

That is gloo's rendezvous for a new group, NCCL's first use of a connection, and any blocking call
of a backend that cannot abort. Either all ranks pass such a barrier, or it is cancelled for all.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from rankbook._core.protocol import Group
from rankbook._core.records import Call
from rankbook._rank import clock
from rankbook._rank.watch import templates
from rankbook._rank.watch.pending_call import PendingCall, Stopped

if TYPE_CHECKING:
    from rankbook._rank.watch.watcher import Watcher


class StoreBarriers:
    def __init__(self, watcher: "Watcher") -> None:
        self.watcher = watcher
        # The last group that this rank created, which ranks outside it may still have to create.
        self.last: Call | None = None

    @contextlib.contextmanager
    def passing(self, pending_calls: Sequence[PendingCall]) -> Iterator[list[PendingCall]]:
        """Wait for the peers of these calls. Yields the calls whose barrier a stop cancelled.

        The other calls must still be made, since their peers have already passed.
        """
        watcher, thread = self.watcher, threading.get_ident()
        watcher.waits.committed.add(thread)
        try:
            missed = [pending for pending in pending_calls if not self.attend(pending.call, 1)]
            with contextlib.suppress(Stopped):
                while missed:
                    self._await(missed[0], missed)
            yield [pending for pending in missed if not self.attend(pending.call, -1)]
        finally:
            watcher.waits.committed.discard(thread)
        if watcher.stopping.is_set():
            raise Stopped

    def _await(self, first: PendingCall, missed: list[PendingCall]) -> None:
        watcher = self.watcher
        watcher.block(first, None, watcher.waits.until, lambda: self.attend(first.call, 0))
        missed.remove(first)

    def attend(self, call: Call, step: int) -> bool:
        """Arrive (1), check (0) or cancel (-1). Returns whether all have arrived."""
        return self.watcher.guard.barrier(call, len(call._parties), step)

    @contextlib.contextmanager
    def creating(self, group: Group, local: bool, parent: Group | None) -> Iterator[None]:
        watcher = self.watcher
        if watcher.exempt or group.backend == "fake":
            yield
            return
        watcher.check_sound()
        terms = f"{list(group.members)} {group.backend}"
        template = templates.of_creation(group, watcher.rank, local, parent, terms)
        pending = watcher.start(template, [], [])
        watcher.hold(pending)
        call = pending.call
        if not parent:
            self._count(call, 1)
        own = [pending] * (watcher.rank in (parent or group).members)
        with self.passing(own) as cancelled:
            if cancelled:
                raise Stopped
            call.end = clock.now()
            if not local:
                self.last = call
            # A member may yet die before it has connected, and the others then wait forever.
            thread = threading.get_ident()
            if own:
                watcher.waiting[thread] = own[0]
            try:
                yield
            finally:
                watcher.waiting.pop(thread, None)
                watcher.progress += 1

    def await_outsiders(self, world_size: int) -> None:
        """A rank that skips the creation of a group it is not in will misname every later group."""
        call, self.last = self.last, None
        if call:
            call._awaits = tuple(range(world_size))
            until, pending = self.watcher.waits.until, PendingCall(call, [], [])
            self.watcher.block(pending, None, until, lambda: self._count(call, 0) >= world_size)

    def _count(self, call: Call, add: int) -> int:
        guard, (channel, number) = self.watcher.guard, call._sequence
        return guard.store.add(f"{guard.epoch}/{channel.group}/{number}", add)
