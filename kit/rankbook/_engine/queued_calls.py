"""Hands calls to a backend that queues them on a device's streams, such as NCCL.

Such a call returns before it has run, and an abort can end it. What would block the host where no
abort may reach waits for its peers in a meeting first.
"""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch.distributed as dist

from rankbook._engine import buffers
from rankbook._engine.flight import Flight, Stopped
from rankbook._engine.groups import Known
from rankbook._engine.internals import dispatcher, tensors
from rankbook._engine.internals.dispatcher import Request

if TYPE_CHECKING:
    from rankbook._engine.watcher import Watcher

# Built of messages between pairs of ranks, which are connected at their first use.
_PAIRWISE = ("send", "recv", "gather", "scatter", "all_to_all")


class Deferred(NamedTuple):
    request: Request
    flight: Flight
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
        flights = [deferred.flight for deferred in batch]
        with self._admitted(batch) as admitted:
            work = launch(admitted) if admitted or not batch else None
            self._issued([deferred.flight for deferred in admitted], work)
        if work is None and not all(flight.blocking for flight in flights):
            # A caller that asked for async calls waits for whatever it gets.
            return dispatcher.finished_work()
        return work

    def launch(self, request: Request, flight: Flight, known: Known) -> None:
        watcher, deferred = self.watcher, Deferred(request, flight, known)
        if (batch := self.batch(request.group)) is not None:
            batch.append(deferred)
            request.forget_work()
            return
        with self._admitted([deferred]) as admitted:
            if not admitted:
                raise Stopped
            if flight.call.op == "barrier" and flight.blocking:
                work = watcher.block(flight, None, watcher.forward, request, flight, known)
            else:
                work = watcher.forward(request, flight, known)
            self._issued([flight], work)
        if work is not None and flight.blocking:
            work.wait()
        elif work is not None and flight.call.peer is None:
            flight.future = dispatcher.future_of(work)
            if flight.future:
                # The callback comes at once, on a stream that follows the call.
                dispatcher.when_done(flight.future, lambda _: self._follow(flight))

    def _follow(self, flight: Flight) -> None:
        with tensors.plain_functions():
            self.watcher.end(flight, over=False)

    def _issued(self, flights: list[Flight], work: dist.Work | None) -> None:
        watcher = self.watcher
        for flight in flights:
            if work is not None:
                watcher.flights.add(work, flight)
            watcher.tell("issued", flight)
            if work is None:
                flight.ordered = True
                watcher.end(flight)
                watcher.tell("released", flight)

    @contextlib.contextmanager
    def _admitted(self, calls: list[Deferred]) -> Iterator[list[Deferred]]:
        """Yields the calls to make: all of them, unless a stop has called some meeting off."""
        meetings, awaited = self.watcher.meetings, []
        for _, flight, known in calls:
            assert flight.backend
            link = _connection(flight)
            if link and link not in known.connected:
                self._check_arguments(flight)
                awaited.append(flight)
            elif flight.backend.recovery == "restart":
                if flight.blocking or flight.awaited or "DDP" in flight.call._via:
                    awaited.append(flight)
                else:
                    meetings.attend(flight.call, 1)
        if not awaited:
            yield calls
            return
        # Later messages of a pair, in the same batch, ride on the first one's connection.
        known = calls[0].known
        first = {_connection(flight) or flight: flight for flight in reversed(awaited)}
        for flight in {*awaited} - {*first.values()}:
            meetings.attend(flight.call, 1)
        with known.entered, meetings.held([*first.values()]) as missed:
            off = {_connection(flight) or flight for flight in missed}
            yield [call for call in calls if (_connection(call.flight) or call.flight) not in off]
            known.connected.update(filter(None, map(_connection, awaited)))

    def _check_arguments(self, flight: Flight) -> None:
        """A call that the backend refused after the meeting would leave its peers connecting."""
        call, problem = flight.call, ""
        given = flight.inputs, flight.outputs
        if any(t.is_sparse or buffers.layout(t) is None for side in given for t in side):
            problem = f"{call.op} needs contiguous tensors. Pass `t.contiguous()`."
        elif call.op == "all_to_all":
            sizes = [sum(tensors.as_given(t).numel() for t in side) for side in given]
            if call._splits is None or sizes != [sum(side) for side in call._splits]:
                problem = "The splits of all_to_all must be one a rank, and add up to dim 0."
        if problem:
            self.watcher.refuse(flight)
            raise ValueError(problem)

    def notice_end(self, flight: Flight) -> bool:
        """Let go of a call that the device has run and that nobody has waited for."""
        work = flight.work
        if flight.call.end is None and not (work and dispatcher.plain_completed(work)):
            return False
        with tensors.plain_functions():
            self.watcher.end(flight)
        if not flight.notes.get("guarded"):
            self.watcher.land(flight)
        return True

    def wait(self, flight: Flight, timeout: float | None, wait: Callable[[], Any]) -> Any:
        """It is the stream that waits. The host does too for a barrier, or with a timeout."""
        result = self.watcher.block(flight, timeout, wait)
        for mate in self.watcher.flights.of(flight.work):
            mate.ordered = True
        return result


def _connection(flight: Flight) -> Hashable:
    """What a call needs beyond its group's communicator, which is made with the group."""
    call = flight.call
    if call.op not in _PAIRWISE or len(call.members) == 1 or call.peer == call.rank:
        return None
    return call._slot.channel if call.peer is not None else (call.op, call.root)
