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
from rankbook._rank.watch.pending_call import PendingCall
from rankbook._rank.watch.templates import CallTemplate

if TYPE_CHECKING:
    from rankbook._rank.watch.watcher import Watcher


class HostCalls:
    def __init__(self, watcher: "Watcher") -> None:
        self.watcher, self.waits = watcher, watcher.waits

    def launch(
        self, request: Request, pending: PendingCall, known: Known, template: CallTemplate
    ) -> None:
        watcher, call = self.watcher, pending.call
        if pending.awaited and call.op == "recv" and call.peer is None:
            self._screen(pending)
        if pending.blocking:
            self._run(request, pending, known, template)
            return
        try:
            work = request.forward(known.actual or request.group)
        except Exception as error:
            watcher.refuse(pending, error)
            raise
        for listener in watcher.listeners["issued"]:
            listener(pending)
        if pending.from_python:
            call._blocks_from = math.inf
        if work is None:
            watcher.end(pending)
            watcher.tell("released", pending)
            return
        if template.has_future is None:
            template.ask_for_future(work)
        future = None
        if call.op not in ("send", "recv"):
            known.busy[work] = None
            if template.has_future:
                pending.transport_work = work
                future = pending.future = dispatcher.plain_future(work)
                on_done = partial(self._on_done, pending, known, work)
                if not pending.from_python and parallel.takes_python_futures():
                    work = request.substitute(self.future(pending))
            else:
                pending.notes["group"] = known
        pending.work, watcher.pending_calls[work] = work, [pending]
        if future is not None:
            future.add_done_callback(on_done)

    def _run(
        self, request: Request, pending: PendingCall, known: Known, template: CallTemplate
    ) -> None:
        """Make a blocking call, and wait for it in a way that a stop can end."""
        watcher = self.watcher
        held = [*pending.inputs, *pending.outputs] if watcher.prompt_release else None
        uses = tensors.uses(held) if held else 0
        if request.operator.monitored:
            forward = partial(request.forward, known.actual or request.group)
            seconds = request.get("timeout") / 1000
            work = watcher.block(pending, seconds, self.waits.on_spare_thread, forward)
        else:
            work = watcher.forward(request, pending, known)
        for listener in watcher.listeners["issued"]:
            listener(pending)
        if work is not None:
            known.busy[work] = None
            if template.has_future is None:
                template.ask_for_future(work)
            if template.has_future:
                watcher.block(pending, None, self.waits.for_collective, work)
                del known.busy[work]
            else:
                self.wait_aside(pending, work, known)
            if held:
                del work
                request.forget_work()
                tensors.await_release(held, uses)
        watcher.end(pending)
        for listener in watcher.listeners["released"]:
            listener(pending)

    def wait_aside(self, pending: PendingCall, work: dist.Work, known: Known) -> Any:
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

    def _on_done(self, pending: PendingCall, known: Known, work: dist.Work, future: Any) -> None:
        """The cell may be over by now, and `pending` may have let go of its work."""
        watcher = self.watcher
        callbacks.keep_thread_state()
        known.busy.pop(work, None)
        if pending.work not in watcher.pending_calls:
            return
        try:
            future.value()
        except RuntimeError as error:
            watcher.note_error(pending.call, error)
            if not pending.from_python:
                # C++ that waits for the substituted work does not see the error.
                watcher.failure = str(error)
            return
        with tensors.plain_functions():
            watcher.end(pending)
        if not pending.guarded:
            watcher.retire(pending)

    def notice_end(self, pending: PendingCall) -> None:
        """A callback waits for the GIL, and could date an end after the start of the next call."""
        if not pending.seen_done and (future := pending.future) and future.done():
            pending.seen_done = clock.now()

    def date_ends(self) -> None:
        """DDP's C++ may see a call end, and the cell with it, before our callback has run."""
        for pending in self.watcher.all_pending():
            self.notice_end(pending)
            if not pending.call._queued:
                pending.call.end = pending.call.end or pending.seen_done

    def wait_for_message(
        self, pending: PendingCall, timeout: float | None, wait: Callable[[], Any]
    ) -> Any:
        watcher, call = self.watcher, pending.call
        result = watcher.block(pending, timeout, self.waits.on_spare_thread, wait)
        if call.op == "recv" and call.peer is None:
            assert isinstance(pending.work, dist.Work)
            watcher.set_sender(call, call.members[dispatcher.source_rank(pending.work)])
        return result

    def _screen(self, pending: PendingCall) -> None:
        """Keep a blocking receive from any source away from a message that would abort gloo."""
        watcher, call = self.watcher, pending.call
        if watcher.counts[call._sequence.channel] > 1:
            return
        offers = watcher.block(pending, None, self.waits.until, partial(self._offers, call), 0.005)
        for sender, signature in offers.items():
            # A larger buffer is fine here: the receiver cannot know which message will come.
            count, dtype, *_ = (signature or call._signature).split()
            if int(count) > call._count or dtype != call.dtype:
                watcher.set_sender(call, sender)
                watcher.hold(pending)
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
