"""Hands calls to a backend that queues them on a device's streams, such as NCCL.

Such a call returns before it has run, and an abort can end it. What would block the host where no
abort may reach waits for its peers in a meeting first.
"""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch.distributed as dist

from rankbook._rank.compat import dispatcher, tensors
from rankbook._rank.compat.dispatcher import Request
from rankbook._rank.recovery.groups import Known
from rankbook._rank.watch import buffers
from rankbook._rank.watch.pending_call import PendingCall, Stopped

if TYPE_CHECKING:
    from rankbook._rank.watch.watcher import Watcher

# Built of messages between pairs of ranks, which are connected at their first use.
_PAIRWISE = ("send", "recv", "gather", "scatter", "all_to_all")


class Deferred(NamedTuple):
    request: Request
    pending: PendingCall
    known: Known


Launch = Callable[[Sequence[Deferred]], dist.Work | None]


class QueuedCalls:
    def __init__(self, watcher: "Watcher") -> None:
        self.watcher = watcher
        # By thread and group. The backend hears of a batch only at its end, since NCCL has no way
        # to drop one that an exception left open.
        self.batches: dict[tuple[int, dist.ProcessGroup], list[Deferred]] = {}

    def open_batch(self, group: dist.ProcessGroup) -> None:
        self.batches[threading.get_ident(), group] = []

    def batch(self, group: dist.ProcessGroup) -> list[Deferred] | None:
        return self.batches.get((threading.get_ident(), group)) if self.batches else None

    def close_batch(self, group: dist.ProcessGroup, launch: Launch) -> dist.Work | None:
        """`launch` must hand the backend the calls that it is given, as one."""
        batch = self.batches.pop((threading.get_ident(), group))
        pending_calls = [deferred.pending for deferred in batch]
        with self._admitted(batch) as admitted:
            work = launch(admitted) if admitted or not batch else None
            self._issued([deferred.pending for deferred in admitted], work)
        if work is None and not all(pending.blocking for pending in pending_calls):
            # A caller that asked for async calls waits for whatever it gets.
            return dispatcher.finished_work()
        return work

    def launch(self, request: Request, pending: PendingCall, known: Known) -> None:
        watcher, deferred = self.watcher, Deferred(request, pending, known)
        if (batch := self.batch(request.group)) is not None:
            batch.append(deferred)
            request.forget_work()
            return
        with self._admitted([deferred]) as admitted:
            if not admitted:
                raise Stopped
            if pending.call.op == "barrier" and pending.blocking:
                work = watcher.block(pending, None, watcher.forward, request, pending, known)
            else:
                work = watcher.forward(request, pending, known)
            self._issued([pending], work)
        if work is not None and pending.blocking:
            work.wait()
        elif work is not None and pending.call.peer is None:
            pending.future = dispatcher.future_of(work)
            if pending.future:
                # The callback comes at once, on a stream that follows the call.
                dispatcher.when_done(pending.future, lambda _: self._follow(pending))

    def _follow(self, pending: PendingCall) -> None:
        with tensors.plain_functions():
            self.watcher.end(pending, over=False)

    def _issued(self, pending_calls: list[PendingCall], work: dist.Work | None) -> None:
        watcher = self.watcher
        for pending in pending_calls:
            if work is not None:
                watcher.pending_calls.add(work, pending)
            watcher.tell("issued", pending)
            if work is None:
                pending.ordered = True
                watcher.end(pending)
                watcher.tell("released", pending)

    @contextlib.contextmanager
    def _admitted(self, calls: list[Deferred]) -> Iterator[list[Deferred]]:
        """Yields the calls to make: all of them, unless a stop has called some meeting off."""
        meetings, awaited = self.watcher.meetings, []
        for _, pending, known in calls:
            assert pending.backend
            link = _connection(pending)
            if link and link not in known.connected:
                self._check_arguments(pending)
                awaited.append(pending)
            elif pending.backend.recovery == "restart":
                if pending.blocking or pending.awaited or pending.call._via.library == "DDP":
                    awaited.append(pending)
                else:
                    meetings.attend(pending.call, 1)
        if not awaited:
            yield calls
            return
        # Later messages of a pair, in the same batch, ride on the first one's connection.
        known = calls[0].known
        first = {_connection(pending) or pending: pending for pending in reversed(awaited)}
        for pending in {*awaited} - {*first.values()}:
            meetings.attend(pending.call, 1)
        with known.entered, meetings.held([*first.values()]) as missed:
            off = {_connection(pending) or pending for pending in missed}
            yield [call for call in calls if (_connection(call.pending) or call.pending) not in off]
            known.connected.update(filter(None, map(_connection, awaited)))

    def _check_arguments(self, pending: PendingCall) -> None:
        """A call that the backend refused after the meeting would leave its peers connecting."""
        call, problem = pending.call, ""
        given = pending.inputs, pending.outputs
        if any(t.is_sparse or buffers.layout(t) is None for side in given for t in side):
            problem = f"{call.op} needs contiguous tensors. Pass `t.contiguous()`."
        elif call.op == "all_to_all":
            sizes = [sum(tensors.as_given(t).numel() for t in side) for side in given]
            if call._splits is None or sizes != [sum(side) for side in call._splits]:
                problem = "The splits of all_to_all must be one a rank, and add up to dim 0."
        if problem:
            self.watcher.refuse(pending)
            raise ValueError(problem)

    def notice_end(self, pending: PendingCall) -> bool:
        """Let go of a call that the device has run and that nobody has waited for."""
        work = pending.work
        if pending.call.end is None and not (work and dispatcher.plain_completed(work)):
            return False
        with tensors.plain_functions():
            self.watcher.end(pending)
        if not pending.notes.get("guarded"):
            self.watcher.land(pending)
        return True

    def wait(self, pending: PendingCall, timeout: float | None, wait: Callable[[], Any]) -> Any:
        """It is the stream that waits. The host does too for a barrier, or with a timeout."""
        result = self.watcher.block(pending, timeout, wait)
        for mate in self.watcher.pending_calls.of(pending.work):
            mate.ordered = True
        return result


def _connection(pending: PendingCall) -> Hashable:
    """What a call needs beyond its group's communicator, which is made with the group."""
    call = pending.call
    if call.op not in _PAIRWISE or len(call.members) == 1 or call.peer == call.rank:
        return None
    return call._sequence.channel if call.peer is not None else (call.op, call.root)
