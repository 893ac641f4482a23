"""Records every call, checks it against the peers', and knows what each thread is waiting for."""

import os
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from rankbook._core import totals
from rankbook._core.protocol import Group
from rankbook._core.records import Call, Channel, SequenceNumber
from rankbook._rank import clock, errors
from rankbook._rank.compat import dispatcher, tensors
from rankbook._rank.compat.dispatcher import Request
from rankbook._rank.observer import STAGES, Observer
from rankbook._rank.recovery.groups import Groups, Known
from rankbook._rank.recovery.waits import Waits
from rankbook._rank.watch import batches, context, forms, threads
from rankbook._rank.watch.device_clock import DeviceClock
from rankbook._rank.watch.guard import Guard
from rankbook._rank.watch.host_calls import HostCalls
from rankbook._rank.watch.meeting import Meetings
from rankbook._rank.watch.pending_call import MAX_CALLS, PendingCall, PendingCalls, Stopped
from rankbook._rank.watch.queued_calls import Deferred, QueuedCalls

Result = TypeVar("Result")

# A wait with a timeout this short will end by itself, and the program may have plans for that.
SHORT_TIMEOUT = 10.0


def in_child(op: str) -> str:
    where = "a DataLoader worker" if torch.utils.data.get_worker_info() else "a forked process"
    return (
        f"{op} was called in {where}, which has a copy of the rank's group but not its threads, "
        "so the call could never end. Make it in the rank itself, and hand the result over."
    )


@cache
def _stages(kind: type) -> list[str]:
    return [stage for stage in STAGES if getattr(kind, stage) is not getattr(Observer, stage)]


class Watcher:
    def __init__(self, rank: int, groups: Groups) -> None:
        self.rank, self.groups = rank, groups
        # The guard has a connection of its own, since a client serves one thread at a time.
        store = dist.PrefixStore("guard", groups.connect_store())
        alone = not (groups.spec["shared"] or groups.spec["remote"])
        self.guard = Guard(store, Path(f"/dev/fd/{groups.spec['board']}") if alone else None)
        self.observers = []
        self.calls: deque[Call] = deque(maxlen=MAX_CALLS)
        self.earlier: totals.Totals = {}
        self.seq = self.progress = self.step = 0
        self.counts: Counter[Channel] = Counter()
        self.counts_at_start: dict[Channel, int] = {}
        self.pending_calls = PendingCalls()
        # By thread. A wait with a short timeout is None.
        self.waiting: dict[int, PendingCall | None] = {}
        self.held: Call | None = None
        self.stopping = threading.Event()
        self.broken = self.exempt = False
        # The job has made a call off its main thread.
        self.threaded = False
        # The error of a call whose maker cannot hear of it.
        self.failure = ""
        # Whether a blocking call must have let go of its tensors by the time it returns.
        self.prompt_release = False
        # In a forked child, the groups that it has from the rank.
        self.inherited: set[dist.ProcessGroup] = set()
        self.clock: DeviceClock | None = None
        self.waits = Waits(self.stopping)
        self.meetings = Meetings(self)
        self.on_host, self.on_stream = HostCalls(self), QueuedCalls(self)

    @property
    def observers(self) -> list[Observer]:
        return list(self._observers)

    @observers.setter
    def observers(self, observers: list[Observer]) -> None:
        self._observers = observers
        listeners: dict[str, list[Callable[[PendingCall], None]]] = {s: [] for s in STAGES}
        for observer in observers:
            kind: type = type(observer)
            for stage in _stages(kind):
                listeners[stage].append(getattr(observer, stage))
        self._listeners = listeners

    def install(self) -> None:
        dispatcher.install(self._on_call, self._on_wait, self._on_known)
        self.groups.watch(self.meetings.making, partial(batches.watch_backend, self), self.waits)
        batches.install(self)
        context.install()
        threads.install()
        os.register_at_fork(after_in_child=lambda: self.inherited.update(self.groups.known))

    def start_job(self) -> None:
        self.calls.clear()
        self.earlier = {}
        self.seq, self.step, self.threaded = 0, 0, False
        self.counts_at_start = dict(self.counts)
        self.on_stream.batches.clear()
        context.forget()

    def reset(self, epoch: int) -> None:
        """Forget every call: the groups are about to be built anew."""
        pending_calls, self.pending_calls = self.pending_calls, PendingCalls()
        self.waits.cancel()
        for pending in pending_calls:
            self.tell("released", pending)
        self.guard.epoch = epoch
        self.counts.clear()
        self.waiting.clear()
        self.held = self.meetings.last = None
        self.broken, self.failure = False, ""

    def tell(self, stage: str, pending: PendingCall) -> None:
        for listener in self._listeners[stage]:
            listener(pending)

    def check_sound(self) -> None:
        if self.stopping.is_set():
            raise Stopped
        if self.failure:
            raise dist.DistBackendError(self.failure)

    def record(self, op: str, group: Group) -> Call:
        self.check_sound()
        return forms.placed(op, group, self.rank, sys._getframe())

    def enter(self, call: Call, channel: Channel, layout: str = "", check: bool = True) -> bool:
        """Take the channel's next slot. If a peer's call there disagrees, stay until stopped.

        Returns whether the peer's tensor has another layout.
        """
        call.start, call._step = clock.now(), self.step
        number = self.counts.get(channel, 0)
        call._sequence, self.counts[channel] = SequenceNumber(channel, number), number + 1
        self.seq = call.seq = self.seq + 1
        self.progress += 1
        if call.thread != "MainThread":
            self.threaded = True
        if len(self.calls) == MAX_CALLS:
            totals.add(self.earlier, self.calls[0])
        self.calls.append(call)
        while (differs := check and self.guard.claim(call, layout)) is None:
            self.held = call
            if self.stopping.wait(0.05):
                raise Stopped
        if self.held is call:
            self.held = None
        return differs

    def watched(self, group: dist.ProcessGroup) -> Known | None:
        """None for a group whose calls are passed on as they are, for now or for good."""
        # A graph's calls run when it is replayed, where no hook sees them.
        if self.exempt or (self.clock and self.clock.captures):
            return None
        return self.groups.known.get(group)

    def _on_call(self, request: Request) -> None:
        group = request.group
        known = self.watched(group)
        with tensors.plain_functions():
            sample = request.inputs or request.outputs
            if known and not (sample and sample[0].is_meta):
                if self.inherited and group in self.inherited:
                    raise RuntimeError(in_child(request.operator.op))
                self.check_sound()
                batch, home = self.on_stream.batch(group), self.groups.spec["device"]
                form = forms.form_of(request, known, self.rank, batch is not None, home)
                if form.manner.backend:
                    self._launch(request, form, known, batch)
                    return
            request.forward(self.groups.actual(group))

    def _launch(
        self, request: Request, form: forms.Form, known: Known, batch: list[Deferred] | None
    ) -> None:
        pending = form.start(request.inputs, request.outputs)
        call, channel = pending.call, form.channel
        if batch is not None and call._queued:
            pending.batch = batch[0].pending.batch if batch else object()
        # While a receive from any source is open, nobody knows which message is next.
        check = call.op != "recv" or not (
            call.peer is None or self.counts.get(Channel(call.group, None, *channel[2:]))
        )
        if self.pending_calls:
            self.notice_ends(4)
        self.tell("starting", pending)
        pending.layouts_differ = self.enter(call, channel, pending.layout, check)
        if call._queued:
            self.on_stream.launch(request, pending, known)
        else:
            self.on_host.launch(request, pending, known, form)

    def forward(self, request: Request, pending: PendingCall, known: Known) -> dist.Work | None:
        try:
            return request.forward(known.actual or request.group)
        except Exception as error:
            self.broken = self.broken or errors.is_transport_error(error)
            self.refuse(pending)
            raise

    def refuse(self, pending: PendingCall) -> None:
        """The call never started: its arguments were wrong, or a peer is gone."""
        self.guard.withdraw(pending.call)
        self.unrecord(pending.call)
        self.tell("refused", pending)

    def unrecord(self, call: Call) -> None:
        self.counts[call._sequence.channel] -= 1
        if self.calls and self.calls[-1] is call:
            self.calls.pop()
            self.seq -= 1

    def notice_ends(self, most: int) -> None:
        pending_calls = list(self.pending_calls)
        for pending in pending_calls[-most:]:
            if not pending.call._queued:
                self.on_host.notice_end(pending)
        for pending in pending_calls[:most]:
            if pending.call._queued:
                self.on_stream.notice_end(pending)

    def end(self, pending: PendingCall, over: bool = True) -> None:
        """The outputs hold the result: for the host too if `over`, else for the current stream."""
        if over and pending.call.end is None:
            pending.call.end = pending.seen_done or clock.now()
            self.progress += 1
        if not pending.ended:
            pending.ended = True
            self.tell("ended", pending)

    def land(self, pending: PendingCall) -> None:
        """Stop tracking a call, and let go of its work."""
        if self.pending_calls.remove(pending):
            self.tell("released", pending)
            pending.work = pending.future = pending.transport_work = None

    def block(
        self, pending: PendingCall, timeout: float | None, wait: Callable[..., Result], *args: Any
    ) -> Result:
        """Call `wait`, with this thread known to be waiting for `pending` meanwhile."""
        thread = threading.get_ident()
        self.waiting[thread] = None if timeout and timeout <= SHORT_TIMEOUT else pending
        try:
            return wait(*args)
        except BaseException:
            self.broken = True
            raise
        finally:
            self.waiting.pop(thread, None)
            self.progress += 1

    def _on_wait(self, awaited: Any, timeout: float | None, wait: Callable[[], Any]) -> Any:
        is_tensor = isinstance(awaited, torch.Tensor)
        if not (pending_calls := self.pending_calls.of(awaited)):
            # The kit's own jobs go unwatched, but a stop must end their waits too.
            if self.exempt and not (is_tensor or self.clock) and dispatcher.future_of(awaited):
                return self.waits.for_collective(awaited, timeout)
            return wait()
        queued = pending_calls[0].call._queued
        result = (self.on_stream if queued else self.on_host).wait(pending_calls[0], timeout, wait)
        for pending in pending_calls:
            with tensors.plain_functions():
                self.end(pending)
            self.land(pending)
        return wait() if is_tensor and not queued else result

    def _on_known(self, work: dist.Work, wants_future: bool) -> Any:
        """Returns the future to give in place of the work's own, if any."""
        future = None
        for pending in self.pending_calls.of(work):
            if wants_future and not pending.call._queued:
                future = self.on_host.future(pending)
            self.tell("released", pending)
            if pending.call.end is not None:
                self.land(pending)
        return future
