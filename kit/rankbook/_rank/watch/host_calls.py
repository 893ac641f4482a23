"""Hands calls to a backend that runs them on the host's own threads, which is gloo."""

import contextlib
import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from rankbook._core.records import Call, SequenceNumber
from rankbook._rank import clock
from rankbook._rank.compat import dispatcher, tensors
from rankbook._rank.compat.dispatcher import Request
from rankbook._rank.compat.models import parallel
from rankbook._rank.recovery.groups import Known
from rankbook._rank.watch import callbacks
from rankbook._rank.watch.forms import Form
from rankbook._rank.watch.pending_call import PendingCall

if TYPE_CHECKING:
    from rankbook._rank.watch.watcher import Watcher


class HostCalls:
    def __init__(self, watcher: "Watcher") -> None:
        self.watcher, self.waits = watcher, watcher.waits

    def launch(self, request: Request, pending: PendingCall, known: Known, form: Form) -> None:
        watcher, call = self.watcher, pending.call
        if call.op == "recv" and call.peer is None and pending.awaited:
            self._screen(pending)
        held = [*pending.inputs, *pending.outputs] if watcher.prompt_release else None
        uses = tensors.uses(held) if held else 0
        if request.operator.monitored:
            forward = partial(request.forward, known.actual or request.group)
            seconds = request.get("timeout") / 1000
            work = watcher.block(pending, seconds, self.waits.on_spare_thread, forward)
        else:
            work = watcher.forward(request, pending, known)
        watcher.tell("issued", pending)
        if pending.from_python and not pending.blocking:
            call._blocks_from = math.inf
        if work is not None and form.has_future is None:
            form.has_future = call.op not in ("send", "recv") and bool(dispatcher.future_of(work))
        if work is None or pending.blocking:
            if work is not None:
                known.busy[work] = None
                if form.has_future:
                    watcher.block(pending, None, self.waits.for_collective, work)
                    del known.busy[work]
                else:
                    self._wait_aside(pending, work, known)
                if held:
                    del work
                    request.forget_work()
                    tensors.await_release(held, uses)
            watcher.end(pending)
            watcher.tell("released", pending)
        elif call.op in ("send", "recv"):
            watcher.pending_calls.add(work, pending)
        elif not (future := form.has_future and dispatcher.future_of(work)):
            known.busy[work], pending.notes["group"] = None, known
            watcher.pending_calls.add(work, pending)
        else:
            known.busy[work] = None
            pending.future, pending.transport_work = future, work
            on_done = partial(self._on_done, pending, known, work)
            if not pending.from_python and parallel.takes_python_futures():
                work = request.substitute(self.future(pending))
            watcher.pending_calls.add(work, pending)
            dispatcher.when_done(future, on_done)

    def _wait_aside(self, pending: PendingCall, work: dist.Work, known: Known) -> Any:
        """gloo's reduce_scatter ignores a timeout, and copies its result on the waiting thread."""
        inference, on_device = torch.is_inference_mode_enabled(), pending.on_device
        stream = torch.accelerator.current_stream(pending.call.device) if on_device else None

        def wait() -> Any:
            try:
                if not (stream or inference):
                    return dispatcher.plain_wait(work)
                with stream or contextlib.nullcontext(), torch.inference_mode(inference):
                    torch.set_grad_enabled(False)
                    return dispatcher.plain_wait(work)
            finally:
                known.busy.pop(work, None)

        return self.watcher.block(pending, None, self.waits.on_spare_thread, wait)

    def future(self, pending: PendingCall) -> Any:
        devices = {tensor.device for tensor in pending.outputs if not tensor.is_cpu}
        future = pending.future
        return future and self.waits.relay(future, list(devices))

    def _on_done(
        self, pending: PendingCall, known: Known, work: dist.Work, error: RuntimeError | None
    ) -> None:
        """The cell may be over by now, and `pending` have let go of its work."""
        watcher = self.watcher
        callbacks.keep_thread_state()
        known.busy.pop(work, None)
        if pending not in watcher.pending_calls:
            return
        if error:
            watcher.broken = True
            if not pending.from_python:
                # C++ that waits for the work which it was given in exchange hears of no error.
                watcher.failure = str(error)
            return
        with tensors.plain_functions():
            watcher.end(pending)
        if not pending.notes.get("guarded"):
            watcher.land(pending)

    def notice_end(self, pending: PendingCall) -> None:
        """A callback waits for the GIL, and could date an end after the start of the next call."""
        if not pending.seen_done and (future := pending.future) and future.done():
            pending.seen_done = clock.now()

    def date_ends(self) -> None:
        """DDP's C++ may see a call end, and the cell with it, before the kit's callback has run."""
        for pending in self.watcher.pending_calls:
            self.notice_end(pending)
            if not pending.call._queued:
                pending.call.end = pending.call.end or pending.seen_done

    def wait(self, pending: PendingCall, timeout: float | None, wait: Callable[[], Any]) -> Any:
        watcher, call = self.watcher, pending.call
        call._blocks_from = clock.now()
        if work := pending.transport_work:
            return watcher.block(pending, timeout, self.waits.for_collective, work, timeout)
        if pending.work and (known := pending.notes.get("group")):
            return self._wait_aside(pending, pending.work, known)
        if call.op not in ("send", "recv"):
            return wait()  # It has ended this very moment.
        result = watcher.block(pending, timeout, self.waits.on_spare_thread, wait)
        if call.op == "recv" and call.peer is None:
            assert isinstance(pending.work, dist.Work)
            watcher.counts[call._sequence.channel] -= 1
            call.peer = call.members[dispatcher.source_rank(pending.work)]
            channel = call._sequence.channel._replace(src=call.peer)
            call._sequence = SequenceNumber(channel, watcher.counts[channel])
            watcher.counts[channel] += 1
        return result

    def _screen(self, pending: PendingCall) -> None:
        """Keep a blocking receive from any source away from a message that would abort gloo."""
        watcher, call = self.watcher, pending.call
        channel = call._sequence.channel
        if watcher.counts[channel] > 1:
            return
        offers = watcher.block(pending, None, self.waits.until, partial(self._offers, call), 0.005)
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
            channel = call._sequence.channel._replace(src=member)
            sequence = SequenceNumber(channel, self.watcher.counts.get(channel, 0))
            if (signature := self.watcher.guard.peek(sequence)) is not None:
                offers[member] = signature
        return offers
