"""The recorder of a job: it logs a rank's calls, and passes each on exactly as it came.

Its own work is always inside a `try`, and the call itself outside, so that a fault of its own ends
the recording and nothing else.
"""

import contextlib
import functools
import math
import os
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from rankbook._core.protocol import Group, Raised
from rankbook._core.records import Call, SequenceNumber
from rankbook._features.recording.format import Status
from rankbook._features.recording.on_rank.tail import Tail
from rankbook._features.recording.start import complain
from rankbook._rank import clock, errors, events
from rankbook._rank.compat import autograd, dispatcher, tensors, world
from rankbook._rank.compat.dispatcher import Request
from rankbook._rank.compat.probes import supports
from rankbook._rank.memory.sampler import Sampler, count_parameters
from rankbook._rank.watch import templates
from rankbook._rank.watch.device_clock import DeviceClock
from rankbook._rank.watch.pending_call import PendingCall
from rankbook._rank.watch.plain_groups import PlainGroups
from rankbook._rank.watch.recorder import Recorder, batch_key
from rankbook._rank.watch.streams import Streams
from rankbook._rank.watch.templates import CallTemplate

# Calls that may wait for the writer, which a hung file system can block forever.
MAX_BACKLOG = 200_000
# How often in a row the writer may be woken before its time.
MAX_EARLY_WRITES = 50.0


class LogEntry:
    """A call in the log. It holds no tensor."""

    __slots__ = ("call", "status", "template")

    def __init__(self, template: CallTemplate, call: Call) -> None:
        self.template, self.call, self.status = template, call, Status.OPEN


class JobSampler(Sampler):
    """Takes fewer samples than a cell's, since a job may run for weeks."""

    budget, most = 0.002, 400


class JobRecorder(Recorder):
    def __init__(self) -> None:
        self.on = False
        # In a forked child: told of a call on a group of its parent's.
        self.on_inherited: Callable[[Request], None] | None = None

    def begin(self, tail: Tail | None) -> None:
        # The writer takes the calls from `log`, so `calls` keeps none.
        super().__init__(0, 0)
        self.log: deque[LogEntry] = deque()
        self.tail, self.groups = tail, PlainGroups()
        self.sampler = JobSampler(torch.device("cpu"), None)
        self.streams: Streams | None = None
        self.steps: Counter[int] = Counter()
        self.backward, self.token = -1, ""
        # It wakes the writer, as often as `early_writes` allows.
        self.wake, self.newest, self.early_writes = threading.Event(), -1, MAX_EARLY_WRITES
        # The rank has begun to destroy its groups, with this exception on its way, if any.
        self.left = False
        self.leaving_with: Raised | None = None
        self.rank_and_size: tuple[int, int] | None = None
        self.on, self.on_inherited = True, None
        if dist.is_initialized():
            self._joined(dist.get_rank(), dist.get_world_size(), world.default_store())

    def install(self) -> None:
        super().install()
        world.overhear_creation(self._creating, self._joined)
        world.on_coalescing(self._open_batch, self._close_batch)
        world.on_destruction(self._leave)
        events.after_step.subscribe(self._stepped)
        count_parameters()

    def _stepped(self, optimizer: Any, *_: Any) -> None:
        if self.on:
            self.steps[id(optimizer)] += 1
            self.step = max(self.step, self.steps[id(optimizer)])

    def fail(self, error: BaseException) -> None:
        if isinstance(error, torch.AcceleratorError) and self.clock and self.clock.has_failed():
            # The fault is the job's, and what follows it is still worth recording.
            self.pending_calls, self.observers = {}, []
        elif self.on:
            self.on = False
            complain(error)
            self.log.clear()
            self.pending_calls, self.observers, self.clock, self.streams = {}, [], None, None

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fail(error)

    def on_call(self, request: Request) -> None:
        pending, group, monitored = None, request.group, request.operator.monitored
        try:
            if self.on:
                with tensors.plain_functions():
                    pending = self._record(request)
            elif self.on_inherited:
                self.on_inherited(request)
        except Exception as error:
            self.fail(error)
        if pending is None:
            request.forward(group)
            return
        timeout = max(request.get("timeout"), 0) / 1000 if monitored else None
        try:
            # A backend may block here: for a connection, or in a barrier.
            work = self.block(pending, timeout, request.forward, group)
        except Exception as error:
            made = monitored or errors.is_transport_error(error)
            self._settle(pending, Status.FAILED if made else Status.REFUSED)
            raise
        try:
            if pending.batch is None:
                self._issued(pending, work)
        except Exception as error:
            self.fail(error)

    def _record(self, request: Request) -> PendingCall | None:
        if not (known := self.groups.of(request.group)):
            return None
        inputs, outputs, self.rank = request.inputs, request.outputs, known.rank
        # A barrier has a tensor only to name its device.
        named = not (inputs or outputs or request.operator.monitored)
        try:
            template = self.template(
                request, known, str(request.args[0].device) if named else "cpu"
            )
        except ValueError:
            return None  # It is for torch to answer a wrong argument.
        if template is None:
            return None
        if self.rank_and_size is None:
            self._joined(dist.get_rank(), dist.get_world_size(), world.default_store())
        if self.pending_calls:
            self.notice_ends(4)
        like = template.call
        if like._queued and not self.clock:
            self.clock = DeviceClock(torch.device(template.device))
            self.clock.watch_captures()
            self.streams = Streams(self.clock)
            self.observers = [self.clock, self.streams]
        if like.device != "cpu" and self.sampler.module is None:
            self.sampler = JobSampler(torch.device(like.device), None)
        pending = self.start(template, inputs, outputs, request.group)
        self._log(template, pending)
        self.sampler.starting(pending)
        if pending.from_python and not (like._queued or like._via.backward):
            pending.call._blocks_from = math.inf
        return pending

    def _log(self, template: CallTemplate, pending: PendingCall) -> None:
        entry = pending.notes["entry"] = LogEntry(template, pending.call)
        self.log.append(entry)
        if self.tail:
            self.tail.add(template, pending.call, entry.status)
        # A call with a new template is the likeliest to be the last, so it is written at once.
        if template.number > self.newest and self.early_writes > 0:
            self.newest, self.early_writes = template.number, self.early_writes - 1
            self.wake.set()
        if len(self.log) > MAX_BACKLOG:
            raise OSError("the file system has stopped answering")

    def _issued(self, pending: PendingCall, work: dist.Work | None) -> None:
        call = pending.call
        if call._queued:
            self.queued(pending, work)
            if work is not None:
                self.follow_future(pending, work)
        elif work is None:
            self._settle(pending, Status.ENDED)
        else:
            pending.transport_work = None if call.op in ("send", "recv") else work
            self.track(pending, work)
            if call._via.library == "DDP":
                self._follow_ddp(pending, work)

    def end(self, pending: PendingCall, over: bool = True) -> None:
        """A queued call stays open in the file until the device's events show its end."""
        super().end(pending, over=False)

    def _follow_ddp(self, pending: PendingCall, work: dist.Work) -> None:
        """No hook sees DDP's C++ wait, but it has done so by the end of a backward pass."""
        if (backward := tensors.backward_pass()) >= 0:
            # DDP waits for the future, which gloo completes before the work.
            pending.future = dispatcher.future_of(work)
            if backward != self.backward and supports("memory"):
                self.backward = backward
                autograd.after_backward(self._after_backward)
        elif not pending.from_python and (future := dispatcher.future_of(work)):
            future.add_done_callback(functools.partial(self._on_done, pending))

    def _after_backward(self) -> None:
        try:
            self.notice_ends(MAX_BACKLOG)
        except Exception as error:
            self.fail(error)

    def _on_done(self, pending: PendingCall, future: Any) -> None:
        self._settle(pending, Status.FAILED if dispatcher.failed(future) else Status.ENDED)

    def catch_up(self) -> None:
        """On the writer's thread: note the ends of calls, and the device's times for them."""
        if not self.clock:
            self.notice_ends(MAX_BACKLOG)
            return
        with self.clock.until_failure():
            self.clock.date_finished()
            with self.clock.querying() as allowed:
                if allowed:
                    self.notice_ends(MAX_BACKLOG)

    def notice_ends(self, most: int) -> None:
        """Let go of the oldest calls that have ended with no wait that a hook saw."""
        for pending in self.all_pending()[:most]:
            if (work := pending.work) is None:
                continue
            queued = pending.call._queued
            future = None if queued else pending.future
            is_over = dispatcher.has_run if queued else dispatcher.plain_completed
            if not (future.done() if future else is_over(work)):
                del work
                # gloo's messages end only in a wait, and nobody can wait for a dropped work.
                message = not (queued or pending.transport_work)
                if message and _has_returned(pending) and self.is_dropped(pending):
                    self.retire(pending)
            elif queued:
                self._completed(pending)
            elif pending.transport_work:
                self._on_done(pending, future or dispatcher.future_of(work))

    def _completed(self, pending: PendingCall) -> None:
        if not pending.ended:
            pending.ended, pending.call.end = True, clock.now()
        self.retire(pending)
        # This may be the writer's thread, which must not change the size of `entries`.
        if self.streams and (entry := self.streams.entries.get(pending.call)):
            entry.end = entry.start

    def _settle(self, pending: PendingCall, status: Status) -> None:
        entry, call = pending.notes["entry"], pending.call
        if entry.status is Status.OPEN:
            if status is Status.ENDED:
                call.end = clock.now()
            elif status is Status.REFUSED:
                self.refuse(pending)
            entry.status = status
            if self.tail:
                self.tail.add(entry.template, call, status)
            self.progress += 1
        if call._queued and self.streams:
            self.streams.refused(pending)
        self.retire(pending)

    def on_wait(self, awaited: Any, timeout: float | None, wait: Callable[[], Any]) -> Any:
        mates: list[PendingCall] = []
        try:
            if self.on and isinstance(awaited, torch.Tensor):
                mates = self.writing(awaited)
            elif self.on:
                mates = [*self.pending_calls.get(awaited, ())]
        except Exception as error:
            self.fail(error)
        if not mates:
            return wait()
        if not mates[0].call._queued:
            mates[0].call._blocks_from = clock.now()
        try:
            result = self.block(mates[0], timeout, wait)
        except Exception as error:
            for pending in mates if errors.is_transport_error(error) else ():
                self._settle(pending, Status.FAILED)
            raise
        try:
            for pending in mates:
                self._waited(pending)
        except Exception as error:
            self.fail(error)
        return result

    def _waited(self, pending: PendingCall) -> None:
        call = pending.call
        if call._queued:
            pending.ordered = True
            self.end(pending)
            self.retire(pending)
            return
        if call.op == "recv" and call.peer is None and pending.work:
            entry, peer = pending.notes["entry"], call.members[dispatcher.source_rank(pending.work)]
            self.set_sender(call, peer)
            entry.template = _received(entry.template, peer)
        self._settle(pending, Status.ENDED)

    def _open_batch(self, group: dist.ProcessGroup, _: Any, plain: Callable[[], None]) -> None:
        plain()
        if self.on:
            self.batches[batch_key(group)] = []

    def _close_batch(self, group: dist.ProcessGroup, _: Any, plain: Callable[[], Any]) -> Any:
        if not (batch := self.batches.pop(batch_key(group), None) if self.on else None):
            return plain()
        work = self.block(batch[0], None, plain)
        with self.guarded():
            for pending in batch:
                self._issued(pending, work)
        return work

    @contextlib.contextmanager
    def _creating(self, group: Group, local: bool, parent: Any) -> Iterator[list[Any]]:
        pending, thread = None, threading.get_ident()
        with self.guarded():
            if self.on and group.backend != "fake":
                pending = self.waiting[thread] = self._record_creation(group, local, parent)
        status = Status.FAILED
        try:
            yield []
            status = Status.ENDED
        except (TypeError, ValueError, AssertionError):
            status = Status.REFUSED
            raise
        finally:
            if pending:
                self.waiting.pop(thread, None)
                self._settle(pending, status)

    def _record_creation(self, group: Group, local: bool, parent: Any) -> PendingCall:
        if group.name == world.DEFAULT:
            self.groups.generation += self.left
            self.left, self.leaving_with = False, None
        known = None if parent is None else self.groups.of(parent)
        split_from, terms = known.group if known else None, str(hash(group.members))
        template = templates.of_creation(group, 0, local, split_from, terms, self.groups.suffix)
        pending = self.start(template, [], [])
        self._log(template, pending)
        return pending

    def _joined(self, rank: int, size: int, store: dist.Store) -> None:
        """One key in the job's own store tells this run's files from those of any other."""
        if self.on and not self.rank_and_size:
            self.rank_and_size = rank, size
            with contextlib.suppress(Exception):
                self.token = store.compare_set("rankbook/run", "", os.urandom(6).hex()).decode()

    def _leave(self) -> None:
        with self.guarded():
            if self.on and not self.left:
                error = sys.exception()
                self.left = True
                self.leaving_with = errors.explain(error) if isinstance(error, Exception) else None
                self.progress += 1


@functools.lru_cache(maxsize=1024)
def _received(template: CallTemplate, peer: int) -> CallTemplate:
    """The template of a receive from any source, once its sender is known."""
    sequence = SequenceNumber(template.channel._replace(src=peer), 0)
    # Its buffer is allowed to be larger than the message.
    call = replace(template.call, peer=peer, _sequence=sequence, _signature="")
    return CallTemplate(call, template.flags)


def _has_returned(pending: PendingCall) -> bool:
    """On its way from the hook to the caller, only C++ holds a work, which then looks dropped."""
    call = pending.call
    # `current_thread` would enter the writer among the threads that the job can list.
    own = (thread.name for thread in threading.enumerate() if thread.ident == threading.get_ident())
    return call.thread in own or clock.now() - call.start > 5
