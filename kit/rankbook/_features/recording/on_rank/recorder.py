"""Notes a rank's calls through the watcher's hooks, and passes each on exactly as it came.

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
from torch.optim.optimizer import register_optimizer_step_post_hook

from rankbook._core.protocol import Group, Raised
from rankbook._core.records import Call, Channel, SequenceNumber
from rankbook._features.recording.format import Status
from rankbook._features.recording.on_rank.groups import Groups
from rankbook._features.recording.on_rank.queues import Queues
from rankbook._features.recording.on_rank.samples import Samples
from rankbook._features.recording.on_rank.tail import Tail
from rankbook._features.recording.start import complain
from rankbook._rank import clock, errors
from rankbook._rank.compat import autograd, dispatcher, tensors, world
from rankbook._rank.compat.dispatcher import Request
from rankbook._rank.compat.probes import supports
from rankbook._rank.watch import context, threads
from rankbook._rank.watch.forms import Form, Manner, form_of, placed
from rankbook._rank.watch.pending_call import PendingCall, PendingCalls
from rankbook._rank.watch.watcher import SHORT_TIMEOUT

# Calls that may wait for the writer, which a hung file system can hold up for good.
MAX_BACKLOG = 200_000
MOST_HASTE = 50.0


class Entry:
    """A call in the log. It holds no tensor."""

    __slots__ = ("call", "form", "status")

    def __init__(self, form: Form, call: Call) -> None:
        self.form, self.call, self.status = form, call, Status.OPEN


class Recorder:
    """It has what `thread_state.locate` reads of a watcher."""

    held: Call | None = None

    def __init__(self) -> None:
        self.on = False
        # In a forked child: told of a call on a group of its parent's.
        self.on_inherited: Callable[[Request], None] | None = None

    def start(self, tail: Tail | None) -> None:
        self.tail = tail
        self.groups, self.samples = Groups(), Samples(torch.device("cpu"))
        self.queues: Queues | None = None
        self.log: deque[Entry] = deque()
        self.counts: dict[Channel, int] = {}
        self.pending_calls = PendingCalls()
        self.waiting: dict[int, PendingCall | None] = {}
        # By thread and group, the calls of a batch that is open.
        self.batches: dict[tuple[int, int], list[PendingCall]] = {}
        self.seq = self.progress = self.step = 0
        self.steps: Counter[int] = Counter()
        self.backward, self.token = -1, ""
        # It wakes the writer, as often as `haste` allows.
        self.wake, self.newest, self.haste = threading.Event(), -1, MOST_HASTE
        # The rank has begun to destroy its groups, with this exception on its way, if any.
        self.left = False
        self.leaving_with: Raised | None = None
        # Its number and the job's size.
        self.seat: tuple[int, int] | None = None
        self.on, self.on_inherited = True, None
        if dist.is_initialized():
            self._joined(dist.get_rank(), dist.get_world_size(), world.default_store())

    def install(self) -> None:
        dispatcher.install(self._on_call, self._on_wait, lambda *_: None)
        world.overhear_creation(self._making, self._joined)
        world.on_coalescing(self._open_batch, self._close_batch)
        world.on_destruction(self._leave)
        context.install()
        threads.install()

        def stepped(optimizer: Any, *_: Any) -> None:
            if not torch.compiler.is_compiling() and self.on:
                self.steps[id(optimizer)] += 1
                self.step = max(self.step, self.steps[id(optimizer)])

        register_optimizer_step_post_hook(stepped)

    def fail(self, error: BaseException) -> None:
        if self.on:
            self.on = False
            complain(error)
            self.log.clear()
            self.pending_calls, self.queues = PendingCalls(), None

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fail(error)

    def _on_call(self, request: Request) -> None:
        pending = None
        try:
            if self.on:
                with tensors.plain_functions():
                    pending = self._begin(request)
            elif self.on_inherited:
                self.on_inherited(request)
        except Exception as error:
            self.fail(error)
        if pending is None:
            request.forward(request.group)
            return
        # A backend may block here: for a connection, or in a barrier.
        thread = threading.get_ident()
        timed = request.operator.monitored and 0 < request.get("timeout") <= 1000 * SHORT_TIMEOUT
        self.waiting[thread] = None if timed else pending
        try:
            work = request.forward(request.group)
        except Exception as error:
            made = request.operator.monitored or errors.is_transport_error(error)
            self._settle(pending, Status.FAILED if made else Status.REFUSED)
            raise
        finally:
            self.waiting.pop(thread, None)
        try:
            if pending.batch is None:
                self._issued(pending, work)
        except Exception as error:
            self.fail(error)

    def _begin(self, request: Request) -> PendingCall | None:
        if self.queues and self.queues.clock.captures:
            return None  # A graph's calls run when it is replayed, where no hook sees them.
        batch = self.batches.get(_batch_key(request.group)) if self.batches else None
        known, sample = self.groups.of(request.group), request.inputs or request.outputs
        if not known or (sample and (sample[0].is_meta or tensors.is_fake(sample[0]))):
            return None
        # A barrier has a tensor only to name its device.
        home = "cpu" if sample or request.operator.monitored else str(request.args[0].device)
        try:
            form = form_of(request, known, known.rank, batch is not None, home)
        except ValueError:
            return None  # It is for torch to answer a wrong argument.
        if self.seat is None:
            self._joined(dist.get_rank(), dist.get_world_size(), world.default_store())
        if self.pending_calls:
            self.notice_ends(4)
        pending = self._enter(form)
        self.samples = self.samples.at(form.call)
        pending.inputs, pending.outputs = request.inputs, request.outputs
        if form.call._queued:
            self.queues = self.queues or Queues(form.device, self.pending_calls)
            if batch is not None:
                pending.batch = batch[0].batch if batch else object()
                batch.append(pending)
            self.queues.starting(pending)
        elif pending.from_python and not form.call._via.backward:
            pending.call._blocks_from = math.inf
        return pending

    def _enter(self, form: Form) -> PendingCall:
        pending, channel = form.start([], []), form.channel
        call, number = pending.call, self.counts.get(channel, 0)
        self.counts[channel] = number + 1
        self.seq = call.seq = self.seq + 1
        call._sequence, call._step, call.start = (
            SequenceNumber(channel, number),
            self.step,
            clock.now(),
        )
        pending.on_device = call._queued
        self.log.append(pending.notes.setdefault("entry", Entry(form, call)))
        if self.tail:
            self.tail.add(form, call, Status.OPEN)
        self.progress += 1
        # A call of a new form is the likeliest to be the rank's last, so it is written at once.
        if form.number > self.newest and self.haste > 0:
            self.newest, self.haste = form.number, self.haste - 1
            self.wake.set()
        if len(self.log) > MAX_BACKLOG:
            raise OSError("the file system has stopped answering")
        return pending

    def _issued(self, pending: PendingCall, work: dist.Work | None) -> None:
        like = pending.call
        if like._queued and self.queues:
            self.queues.issued(pending, work)
        elif work is None:
            self._settle(pending, Status.ENDED)
        else:
            pending.transport_work = None if like.op in ("send", "recv") else work
            self.pending_calls.add(work, pending)
            if like._via.library == "DDP":
                self._follow_ddp(pending, work)

    def _follow_ddp(self, pending: PendingCall, work: dist.Work) -> None:
        """No hook sees DDP's C++ wait, but it has done so by the end of a backward pass."""
        if (backward := tensors.backward_pass()) >= 0:
            # DDP waits for the future, which gloo completes before the work.
            pending.future = dispatcher.future_of(work)
            if backward != self.backward and supports("memory"):
                self.backward = backward
                autograd.after_backward(self._after_backward)
        elif not pending.from_python and (future := dispatcher.future_of(work)):
            dispatcher.when_done(future, functools.partial(self._on_done, pending))

    def _after_backward(self) -> None:
        try:
            self.notice_ends(MAX_BACKLOG)
        except Exception as error:
            self.fail(error)

    def _on_done(self, pending: PendingCall, error: RuntimeError | None) -> None:
        self._settle(pending, Status.FAILED if error else Status.ENDED)

    def notice_ends(self, most: int) -> None:
        """Let go of the oldest calls that have ended with no wait that a hook saw."""
        for pending in list(self.pending_calls)[:most]:
            if (work := pending.work) is None:
                continue
            future = None if pending.on_device else pending.future
            if not (future.done() if future else dispatcher.plain_completed(work)):
                del work
                # gloo's messages end only in a wait, and nobody can wait for a dropped work.
                message = not (pending.on_device or pending.transport_work)
                if message and _has_returned(pending) and self.pending_calls.is_dropped(pending):
                    self.pending_calls.remove(pending)
            elif pending.on_device and self.queues:
                self.queues.completed(pending)
            elif pending.transport_work:
                self._settle(pending, Status.FAILED if dispatcher.failed(work) else Status.ENDED)

    def _settle(self, pending: PendingCall, status: Status) -> None:
        entry, call = pending.notes["entry"], pending.call
        if entry.status is Status.OPEN:
            if status is Status.ENDED:
                call.end = clock.now()
            elif status is Status.REFUSED:
                self.counts[call._sequence.channel] -= 1
            entry.status = status
            if self.tail:
                self.tail.add(entry.form, call, status)
            self.progress += 1
        if pending.on_device and self.queues:
            self.queues.streams.refused(pending)
        self.pending_calls.remove(pending)

    def _on_wait(self, awaited: Any, timeout: float | None, wait: Callable[[], Any]) -> Any:
        mates: list[PendingCall] = []
        try:
            if self.on:
                mates = self.pending_calls.of(awaited)
        except Exception as error:
            self.fail(error)
        if not mates:
            return wait()
        thread, first = threading.get_ident(), mates[0]
        self.waiting[thread] = None if timeout and timeout <= SHORT_TIMEOUT else first
        if not first.on_device:
            first.call._blocks_from = clock.now()
        try:
            result = wait()
        except Exception as error:
            for pending in mates if errors.is_transport_error(error) else ():
                self._settle(pending, Status.FAILED)
            raise
        finally:
            self.waiting.pop(thread, None)
            self.progress += 1
        try:
            for pending in mates:
                self._waited(pending)
        except Exception as error:
            self.fail(error)
        return result

    def _waited(self, pending: PendingCall) -> None:
        if pending.on_device and self.queues:
            self.queues.waited(pending)
            return
        call = pending.call
        channel = call._sequence.channel
        if channel.src is None and channel.dst is not None and pending.work:
            entry, peer = pending.notes["entry"], call.members[dispatcher.source_rank(pending.work)]
            self.counts[channel] -= 1
            channel = channel._replace(src=peer)
            number = self.counts.get(channel, 0)
            self.counts[channel] = number + 1
            entry.form, call._sequence = (
                _received(entry.form, peer),
                SequenceNumber(channel, number),
            )
        self._settle(pending, Status.ENDED)

    def _open_batch(self, group: dist.ProcessGroup, _: Any, plain: Callable[[], None]) -> None:
        plain()
        if self.on:
            self.batches[_batch_key(group)] = []

    def _close_batch(self, group: dist.ProcessGroup, _: Any, plain: Callable[[], Any]) -> Any:
        if not (batch := self.batches.pop(_batch_key(group), None) if self.on else None):
            return plain()
        self.waiting[threading.get_ident()] = batch[0]
        try:
            work = plain()
        finally:
            self.waiting.pop(threading.get_ident(), None)
        with self.guarded():
            for pending in batch:
                self._issued(pending, work)
        return work

    @contextlib.contextmanager
    def _making(self, group: Group, local: bool, parent: Any) -> Iterator[list[Any]]:
        pending, thread = None, threading.get_ident()
        with self.guarded():
            if self.on and group.backend != "fake":
                pending = self.waiting[thread] = self._enter(self._creation(group, local, parent))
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

    def _creation(self, group: Group, local: bool, parent: Any) -> Form:
        op = "init_process_group" if group.name == world.DEFAULT else "new_group"
        if op == "init_process_group":
            self.groups.generation += self.left
            self.left, self.leaving_with = False, None
        call = placed(op, group, 0, sys._getframe())
        call._signature, channel = f"{op} {hash(group.members)}", f"new {group.name}"
        if parent is not None:
            call.op = call._signature = "split_group"
            call._awaits = tuple(dist.get_process_group_ranks(parent))
            channel = f"split {parent.group_name}"
        elif not local:
            channel = "new group"
        call._sequence = SequenceNumber(Channel(self.groups.name(channel)), 0)
        return Form(call, Manner())

    def _joined(self, rank: int, size: int, store: dist.Store) -> None:
        """One key in the job's own store tells this run's files from those of any other."""
        if self.on and not self.seat:
            self.seat = rank, size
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
def _received(form: Form, peer: int) -> Form:
    """That of a receive from any source, once its sender is known."""
    sequence = SequenceNumber(form.channel._replace(src=peer), 0)
    # Its buffer may rightly be larger than the message.
    return Form(replace(form.call, peer=peer, _sequence=sequence, _signature=""), form.manner)


def _batch_key(group: dist.ProcessGroup) -> tuple[int, int]:
    return threading.get_ident(), id(group)


def _has_returned(pending: PendingCall) -> bool:
    """On its way from the hook to the caller, only C++ holds a work, which then looks dropped."""
    call = pending.call
    # `current_thread` would enter the writer among the threads that the job can list.
    own = (thread.name for thread in threading.enumerate() if thread.ident == threading.get_ident())
    return call.thread in own or clock.now() - call.start > 5
