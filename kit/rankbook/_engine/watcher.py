"""Records every call, checks it against the peers', and knows what each thread is waiting for."""

import sys
import threading
from collections import Counter, deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from rankbook._devices import Backend
from rankbook._engine import any_source, clock, errors, stacks
from rankbook._engine.describe import describe
from rankbook._engine.flight import Flight, Observer, Stopped
from rankbook._engine.groups import Groups, Known
from rankbook._engine.guard import Guard
from rankbook._engine.internals import dispatcher, shortcut, supports, tensors
from rankbook._engine.internals.dispatcher import Request
from rankbook._protocol import Group
from rankbook._records import Call, Channel, Slot

Result = TypeVar("Result")

MAX_CALLS = 10_000
# A wait with a timeout this short will end by itself, and the program may have plans for that.
SHORT_TIMEOUT = 10.0


class Watcher:
    def __init__(self, rank: int, groups: Groups) -> None:
        self.rank, self.groups = rank, groups
        # The guard has a connection of its own, since a client serves one thread at a time.
        store = dist.PrefixStore("guard", groups.connect_store())
        alone = not (groups.spec["shared"] or groups.spec["remote"])
        self.guard = Guard(store, Path(groups.spec["folder"], "board") if alone else None)
        self.observers = []
        self.calls: deque[Call] = deque(maxlen=MAX_CALLS)
        self.seq = self.progress = self.step = 0
        self.counts: Counter[Channel] = Counter()
        self.counts_at_start: dict[Channel, int] = {}
        self.flights: dict[Any, Flight] = {}
        # By thread. A wait with a short timeout is None.
        self.waiting: dict[int, Flight | None] = {}
        self.held: Call | None = None
        self.stopping = threading.Event()
        self.broken = self.exempt = False
        # Whether a blocking call must have let go of its tensors by the time it returns.
        self.prompt_release = False
        self._backends: dict[tuple[str, str], Backend | None] = {}

    @property
    def observers(self) -> list[Observer]:
        return list(self._observers)

    @observers.setter
    def observers(self, observers: list[Observer]) -> None:
        self._observers = observers
        self._listeners = {
            stage: [
                getattr(observer, stage)
                for observer in observers
                if getattr(type(observer), stage) is not getattr(Observer, stage)
            ]
            for stage in ("starting", "issued", "ended", "released")
        }

    def install(self) -> None:
        dispatcher.install(self._on_call, self._on_wait, self._on_known)
        if supports("shortcut"):
            shortcut.install(self._on_call)

    def start_job(self) -> None:
        self.calls.clear()
        self.seq = self.step = 0
        self.counts_at_start = dict(self.counts)

    def reset(self, epoch: int) -> None:
        """Forget every call: the groups are about to be built anew."""
        flights, self.flights = self.flights, {}
        for flight in flights.values():
            self._tell("released", flight)
        self.guard.epoch = epoch
        self.counts.clear()
        self.waiting.clear()
        self.held = None
        self.broken = False

    def _tell(self, stage: str, flight: Flight) -> None:
        for listener in self._listeners[stage]:
            listener(flight)

    def record(self, op: str, group: Group) -> tuple[Call, stacks.Origin]:
        if self.stopping.is_set():
            raise Stopped
        origin = shown = stacks.origin(sys._getframe(2).f_back)
        if not origin.file and threading.current_thread() is not threading.main_thread():
            # An accelerator's backward runs on a thread of torch's, with no line of the user's.
            with stacks.main_thread() as main:
                shown = stacks.origin(main)
        call = Call(self.rank, 0, op, group.name, group.members)
        call.file, call.line = shown.file, shown.line
        call._via, call._step = origin.via or shown.via, self.step
        if (error := sys.exception()) is not None:
            call._handling = errors.explain(error)
        return call, origin

    def enter(self, call: Call, channel: Channel, layout: str = "", check: bool = True) -> bool:
        """Take the channel's next slot. If a peer's call there disagrees, stay until stopped.

        Returns whether the peer's tensor has another layout.
        """
        if self.flights:
            self._notice_ends()
        call.start = clock.now()
        number = self.counts[channel]
        call._slot, self.counts[channel] = Slot(channel, number), number + 1
        self.seq = call.seq = self.seq + 1
        self.progress += 1
        self.calls.append(call)
        while (differs := check and self.guard.claim(call, layout)) is None:
            self.held = call
            if self.stopping.wait(0.05):
                raise Stopped
        if self.held is call:
            self.held = None
        return differs

    def _on_call(self, request: Request) -> None:
        known = self.groups.known.get(request.group)
        with tensors.plain_functions():
            sample = request.inputs or request.outputs
            if known is None or self.exempt or (sample and sample[0].is_meta):
                request.forward(self.groups.actual(request.group))
                return
            call, origin = self.record(request.operator.op, known.group)
            describe(request, call)
            backend = self._backend(known, call.device if sample else self.groups.spec["device"])
            if backend is None:
                request.forward(self.groups.actual(request.group))
                return
            flight = Flight(call, request.inputs, request.outputs, backend, origin.direct)
            flight.listed = request.operator.listed
            flight.blocking = not request.get("async_op", not request.operator.monitored)
            flight.awaited = origin.awaited
            flight.left_open = origin.direct and not (flight.blocking or origin.awaited)
            self._fly(request, flight, known)

    def _backend(self, known: Known, device: str) -> Backend | None:
        key = known.group.backend, device
        if key not in self._backends:
            self._backends[key] = known.backend(device.partition(":")[0])
        return self._backends[key]

    def _fly(self, request: Request, flight: Flight, known: Known) -> None:
        call, channel, check = flight.call, known.channel, True
        assert flight.backend
        if call.op in ("send", "recv"):
            tag = request.get("tag") if flight.backend.tags else 0
            src, dst = (self.rank, call.peer) if call.op == "send" else (call.peer, self.rank)
            channel = Channel(call.group, src, dst, tag)
            # While a receive from any source is open, nobody knows which message is next.
            check = call.op == "send" or not (
                call.peer is None or self.counts.get(channel._replace(src=None))
            )
        self._tell("starting", flight)
        flight.layouts_differ = self.enter(call, channel, flight.layout, check)
        if channel.dst is not None and channel.src is None and flight.awaited:
            self._screen(flight)
        held = [*flight.inputs, *flight.outputs] if self.prompt_release else None
        uses = tensors.uses(held) if held else 0
        actual = known.actual or request.group
        if request.operator.monitored:
            work = self.block(flight, request.get("timeout") / 1000, request.forward, actual)
        else:
            try:
                work = request.forward(actual)
            except Exception as error:
                self._refused(call, error)
                raise
        self._tell("issued", flight)
        if work is None or flight.blocking:
            if work is not None:
                self.block(flight, None, dispatcher.plain_wait, work)
                request.over = True
                if held and not flight.backend.queued:
                    del work
                    request.forget_work()
                    tensors.await_release(held, uses)
            self._end(flight)
            self._tell("released", flight)
            return
        # While this reference lives, torch hands the caller the very same object.
        flight.work = work
        self.flights[work] = flight
        if call.op not in ("send", "recv") and (future := dispatcher.future_of(work)):
            flight.future = future
            dispatcher.when_done(future, partial(self._on_done, flight))

    def _screen(self, flight: Flight) -> None:
        """Keep a blocking receive from any source away from a message that would abort gloo."""
        call = flight.call
        channel = call._slot.channel
        if self.counts[channel] > 1:
            return
        args = call, self.guard, self.counts, self.stopping
        if (sender := self.block(flight, None, any_source.await_sender, *args)) is not None:
            self._unrecord(call)
            call.peer = sender
            self.enter(call, channel._replace(src=sender))

    def _refused(self, call: Call, error: Exception) -> None:
        """The call never started: its arguments were wrong, or a peer is gone."""
        self.broken = self.broken or errors.is_transport_error(error)
        self.guard.withdraw(call)
        self._unrecord(call)

    def _unrecord(self, call: Call) -> None:
        self.counts[call._slot.channel] -= 1
        if self.calls and self.calls[-1] is call:
            self.calls.pop()
            self.seq -= 1

    def _notice_ends(self) -> None:
        """A callback waits for the GIL, and could date an end after the start of the next call."""
        for flight in list(self.flights.values())[-4:]:
            if not flight.seen_done and (future := flight.future) and future.done():
                flight.seen_done = clock.now()

    def _on_done(self, flight: Flight, succeeded: bool) -> None:
        if self.flights.get(flight.work) is not flight:
            return
        if succeeded:
            with tensors.plain_functions():
                self._end(flight)
        else:
            self.broken = True
        if succeeded and not flight.notes.get("guarded"):
            self.land(flight)

    def _end(self, flight: Flight) -> None:
        if flight.call.end is None:
            flight.call.end = flight.seen_done or clock.now()
            self.progress += 1
            self._tell("ended", flight)

    def land(self, flight: Flight) -> None:
        """Stop tracking a call, and let go of its work."""
        if self.flights.pop(flight.work, None):
            self._tell("released", flight)
            flight.work = flight.future = None

    def block(
        self, flight: Flight, timeout: float | None, wait: Callable[..., Result], *args: Any
    ) -> Result:
        """Call `wait`, with this thread known to be waiting for `flight` meanwhile."""
        thread = threading.get_ident()
        self.waiting[thread] = None if timeout and timeout <= SHORT_TIMEOUT else flight
        try:
            return wait(*args)
        except BaseException:
            self.broken = True
            raise
        finally:
            self.waiting.pop(thread, None)
            self.progress += 1

    def _on_wait(self, awaited: Any, timeout: float | None, wait: Callable[[], Any]) -> Any:
        flight = self._flight_of(awaited) if self.flights else None
        if flight is None:
            return wait()
        call = flight.call
        from_any = call.op == "recv" and call.peer is None
        result = self.block(
            flight, timeout, partial(any_source.on_spare_thread, wait) if from_any else wait
        )
        if from_any:
            self.counts[call._slot.channel] -= 1
            call.peer = call.members[dispatcher.source_rank(awaited)]
            channel = call._slot.channel._replace(src=call.peer)
            call._slot = Slot(channel, self.counts[channel])
            self.counts[channel] += 1
        with tensors.plain_functions():
            self._end(flight)
        self.land(flight)
        return result

    def _flight_of(self, awaited: Any) -> Flight | None:
        if not isinstance(awaited, torch.Tensor):
            return self.flights.get(awaited)
        with tensors.plain_functions():
            storage = awaited.untyped_storage()
            for flight in list(self.flights.values()):
                if any(not t.is_sparse and t.untyped_storage() is storage for t in flight.outputs):
                    return flight
        return None

    def _on_known(self, work: dist.Work) -> None:
        if flight := self.flights.get(work):
            self._tell("released", flight)
            if flight.call.end is not None:
                self.land(flight)
