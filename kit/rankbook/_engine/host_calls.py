"""Hands calls to a backend that runs them on the host's own threads, which is gloo."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from rankbook._engine import clock
from rankbook._engine.flight import Flight
from rankbook._engine.groups import Known
from rankbook._engine.internals import dispatcher, parallel, tensors
from rankbook._engine.internals.dispatcher import Request
from rankbook._records import Call, Slot

if TYPE_CHECKING:
    from rankbook._engine.watcher import Watcher


class HostCalls:
    def __init__(self, watcher: "Watcher") -> None:
        self.watcher, self.waits = watcher, watcher.waits

    def launch(self, request: Request, flight: Flight, known: Known) -> None:
        watcher, call = self.watcher, flight.call
        if call.op == "recv" and call.peer is None and flight.awaited:
            self._screen(flight)
        held = [*flight.inputs, *flight.outputs] if watcher.prompt_release else None
        uses = tensors.uses(held) if held else 0
        if request.operator.monitored:
            forward = partial(request.forward, known.actual or request.group)
            seconds = request.get("timeout") / 1000
            work = watcher.block(flight, seconds, self.waits.on_spare_thread, forward)
        else:
            work = watcher.forward(request, flight, known)
        watcher.tell("issued", flight)
        if work is None or flight.blocking:
            if work is not None:
                known.busy[work] = None
                watcher.block(flight, None, self.waits.for_collective, work)
                del known.busy[work]
                request.over = True
                if held:
                    del work
                    request.forget_work()
                    tensors.await_release(held, uses)
            watcher.end(flight)
            watcher.tell("released", flight)
        elif call.op in ("send", "recv") or not (future := dispatcher.future_of(work)):
            watcher.flights.add(work, flight)
        else:
            known.busy[work] = None
            flight.future, flight.transport_work = future, work
            if not flight.from_python and parallel.takes_python_futures():
                work = request.substitute(self.future(flight))
            watcher.flights.add(work, flight)
            dispatcher.when_done(future, partial(self._on_done, flight, known))

    def future(self, flight: Flight) -> Any:
        devices = {tensor.device for tensor in flight.outputs if not tensor.is_cpu}
        future = flight.future
        return future and self.waits.relay(future, list(devices))

    def _on_done(self, flight: Flight, known: Known, error: RuntimeError | None) -> None:
        watcher = self.watcher
        known.busy.pop(flight.transport_work, None)
        if flight not in watcher.flights:
            return
        if error:
            watcher.broken = True
            if not flight.from_python:
                # C++ that waits for the work which it was given in exchange hears of no error.
                watcher.failure = str(error)
            return
        with tensors.plain_functions():
            watcher.end(flight)
        if not flight.notes.get("guarded"):
            watcher.land(flight)

    def notice_end(self, flight: Flight) -> None:
        """A callback waits for the GIL, and could date an end after the start of the next call."""
        if not flight.seen_done and (future := flight.future) and future.done():
            flight.seen_done = clock.now()

    def wait(self, flight: Flight, timeout: float | None, wait: Callable[[], Any]) -> Any:
        watcher, call = self.watcher, flight.call
        if work := flight.transport_work:
            return watcher.block(flight, timeout, self.waits.for_collective, work, timeout)
        if call.op not in ("send", "recv"):
            return wait()  # It has ended this very moment.
        result = watcher.block(flight, timeout, self.waits.on_spare_thread, wait)
        if call.op == "recv" and call.peer is None:
            assert isinstance(flight.work, dist.Work)
            watcher.counts[call._slot.channel] -= 1
            call.peer = call.members[dispatcher.source_rank(flight.work)]
            channel = call._slot.channel._replace(src=call.peer)
            call._slot = Slot(channel, watcher.counts[channel])
            watcher.counts[channel] += 1
        return result

    def _screen(self, flight: Flight) -> None:
        """Keep a blocking receive from any source away from a message that would abort gloo."""
        watcher, call = self.watcher, flight.call
        channel = call._slot.channel
        if watcher.counts[channel] > 1:
            return
        offers = watcher.block(flight, None, self.waits.until, partial(self._offers, call), 0.005)
        for sender, signature in offers.items():
            # A larger buffer is fine here: the receiver cannot know which message will come.
            count, dtype, *_ = (signature or call._signature).split()
            if int(count) > call._count or dtype != call.dtype:
                watcher.unrecord(call)
                call.peer = sender
                watcher.enter(call, channel._replace(src=sender))
                return

    def _offers(self, call: Call) -> dict[int, str]:
        """The signature of each member's next message for a receive from any source."""
        offers = {}
        for member in call.members:
            channel = call._slot.channel._replace(src=member)
            slot = Slot(channel, self.watcher.counts.get(channel, 0))
            if (signature := self.watcher.guard.peek(slot)) is not None:
                offers[member] = signature
        return offers
