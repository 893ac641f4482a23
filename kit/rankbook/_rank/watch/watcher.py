"""The recorder of a lab: it checks each call against the peers', and lets a stop end every wait."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from rankbook._core.records import Call, Channel
from rankbook._rank import clock, errors
from rankbook._rank.compat import dispatcher, tensors
from rankbook._rank.compat.dispatcher import Request
from rankbook._rank.recovery.groups import Groups, Known
from rankbook._rank.recovery.waits import Waits
from rankbook._rank.watch import batches, context
from rankbook._rank.watch.guard import Guard
from rankbook._rank.watch.host_calls import HostCalls
from rankbook._rank.watch.pending_call import MAX_CALLS, PendingCall, StopEvent, Stopped
from rankbook._rank.watch.queued_calls import QueuedCalls
from rankbook._rank.watch.recorder import Recorder
from rankbook._rank.watch.store_barriers import StoreBarriers


def in_child(op: str) -> str:
    where = "a DataLoader worker" if torch.utils.data.get_worker_info() else "a forked process"
    return (
        f"{op} was called in {where}, which has a copy of the rank's group but not its threads, "
        "so the call could never end. Make it in the rank itself, and hand the result over."
    )


class Watcher(Recorder):
    def __init__(self, rank: int, groups: Groups) -> None:
        super().__init__(rank, MAX_CALLS)
        self.groups, self.device = groups, groups.spec["device"]
        # The guard has a connection of its own, since a client serves one thread at a time.
        store = dist.PrefixStore("guard", groups.connect_store())
        alone = not (groups.spec["shared"] or groups.spec["remote"])
        self.guard = Guard(store, Path(f"/dev/fd/{groups.spec['board']}") if alone else None)
        self.counts_at_start: dict[Channel, int] = {}
        self.stopping = StopEvent()
        # Calls are passed on unwatched, as during rankbook's own jobs.
        self.exempt = False
        # The error of a call that was made from C++, which does not see it.
        self.failure = ""
        # The first call of each channel that has failed in the transport, with its error.
        self.failed: dict[Channel, tuple[Call, str]] = {}
        # Whether a blocking call must have let go of its tensors by the time it returns.
        self.prompt_release = False
        # In a forked child, the groups that it has from the rank.
        self.inherited: set[dist.ProcessGroup] = set()
        self.waits = Waits(self.stopping)
        self.barriers = StoreBarriers(self)
        self.on_host, self.on_stream = HostCalls(self), QueuedCalls(self)

    def install(self) -> None:
        super().install()
        self.groups.watch(self.barriers.creating, partial(batches.watch_backend, self), self.waits)
        batches.install(self)
        os.register_at_fork(after_in_child=lambda: self.inherited.update(self.groups.known))

    def start_job(self) -> None:
        self.calls.clear()
        self.earlier = {}
        self.seq, self.step, self.threaded = 0, 0, False
        self.counts_at_start = dict(self.counts)
        self.batches.clear()
        context.forget()

    def reset(self, epoch: int) -> None:
        """Forget every call: the groups are about to be rebuilt."""
        pending_calls, self.pending_calls = self.all_pending(), {}
        self.waits.cancel()
        for pending in pending_calls:
            self.tell("released", pending)
        self.guard.epoch = epoch
        self.counts.clear()
        self.waiting.clear()
        self.held = self.barriers.last = None
        self.broken, self.failure, self.failed = False, "", {}

    def note_error(self, call: Call, error: BaseException) -> None:
        super().note_error(call, error)
        if errors.is_transport_error(error) and not self.stopping.is_set():
            self.failed.setdefault(call._sequence.channel, (call, str(error).partition("\n")[0]))

    def check_sound(self) -> None:
        if self.stopping.is_set():
            raise Stopped
        if self.failure:
            raise dist.DistBackendError(self.failure)

    def watched(self, group: dist.ProcessGroup) -> Known | None:
        """None for a group whose calls are passed on as they are, for now or always."""
        if self.exempt or (self.clock and self.clock.captures):
            return None
        return self.groups.known.get(group)

    def on_call(self, request: Request) -> None:
        group = request.group
        known = None if self.exempt else self.groups.known.get(group)
        with tensors.plain_functions():
            template = known and self.template(request, known, self.device)
            if not (known and template and template.flags.backend):
                request.forward(self.groups.actual(group))
                return
            if self.inherited and group in self.inherited:
                raise RuntimeError(in_child(request.operator.op))
            if self.failure or self.stopping.requested:
                self.check_sound()
            if self.pending_calls:
                self.notice_ends(4)
            pending = self.start(template, request.inputs, request.outputs, group)
            call = pending.call
            # While a receive from any source is open, nobody knows which message is next.
            if not (template.any_source and self.counts.get(template.any_source)):
                differs = self.guard.claim(call, pending.layout)
                pending.layouts_differ = self.hold(pending) if differs is None else differs
            if call._queued:
                self.on_stream.launch(request, pending, known)
            else:
                self.on_host.launch(request, pending, known, template)

    def hold(self, pending: PendingCall) -> bool:
        """Stay here while a peer's call with the same number differs, or until a stop.

        Returns whether the peer's tensor has another layout.
        """
        call = pending.call
        while (differs := self.guard.claim(call, pending.layout)) is None:
            self.held = call
            if self.stopping.wait(0.05):
                raise Stopped
        if self.held is call:
            self.held = None
        return differs

    def forward(self, request: Request, pending: PendingCall, known: Known) -> dist.Work | None:
        try:
            return request.forward(known.actual or request.group)
        except Exception as error:
            self.refuse(pending, error)
            raise

    def refuse(self, pending: PendingCall, error: Exception | None = None) -> None:
        """The call never started: its arguments were wrong, or a peer is gone."""
        self.broken = self.broken or bool(error and errors.is_transport_error(error))
        self.guard.withdraw(pending.call)
        super().refuse(pending)

    def notice_ends(self, most: int) -> None:
        pending_calls = self.all_pending()
        for pending in pending_calls[-most:]:
            if not pending.call._queued:
                self.on_host.notice_end(pending)
        for pending in pending_calls[:most]:
            if pending.call._queued:
                self.on_stream.notice_end(pending)

    def on_wait(self, awaited: Any, timeout: float | None, wait: Callable[[], Any]) -> Any:
        is_tensor = isinstance(awaited, torch.Tensor)
        mates = self.writing(awaited) if is_tensor else [*self.pending_calls.get(awaited, ())]
        if not mates:
            # rankbook's own jobs go unwatched, but a stop must end their waits too.
            if self.exempt and not (is_tensor or self.clock) and dispatcher.future_of(awaited):
                return self.waits.for_collective(awaited, timeout)
            return wait()
        first = mates[0]
        if first.call._queued:
            result = self.on_stream.wait(first, timeout, wait)
        else:
            first.call._blocks_from = clock.now()
            if work := first.transport_work:
                result = self.block(first, timeout, self.waits.for_collective, work, timeout)
            elif (work := first.work) and (known := first.notes.get("group")):
                result = self.on_host.wait_aside(first, work, known)
            elif first.call.op in ("send", "recv"):
                result = self.on_host.wait_for_message(first, timeout, wait)
            else:
                result = wait()  # It has ended this very moment.
        for pending in mates:
            if not pending.ended or pending.call.end is None:
                with tensors.plain_functions():
                    self.end(pending)
            self.retire(pending)
        return wait() if is_tensor and not first.call._queued else result

    def on_known(self, work: dist.Work, wants_future: bool) -> Any:
        future = None
        for pending in [*self.pending_calls.get(work, ())]:
            if wants_future and not pending.call._queued:
                future = self.on_host.future(pending)
            self.tell("released", pending)
            if pending.call.end is not None:
                self.retire(pending)
        return future
