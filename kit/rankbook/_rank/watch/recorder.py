"""The call recorder: it describes and numbers every call, and knows what each thread waits for.

A subclass decides how a call is passed on. In a lab, the `Watcher` first checks it against the
peers' calls. A recorded job passes it on unchanged, and a plan sends nothing.

`template` and `start` run for every call, and a test limits the Python calls on that path.
"""

import sys
import threading
from collections import Counter, deque
from collections.abc import Callable
from itertools import chain, repeat
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from rankbook._core import totals
from rankbook._core.records import Call, Channel, SequenceNumber
from rankbook._rank import clock, stacks
from rankbook._rank.compat import dispatcher, tensors
from rankbook._rank.compat.dispatcher import Request, Tensors
from rankbook._rank.observer import STAGES, Observer
from rankbook._rank.watch import context, templates, threads
from rankbook._rank.watch.device_clock import DeviceClock
from rankbook._rank.watch.pending_call import PendingCall
from rankbook._rank.watch.templates import CallTemplate, RecordedGroup

Result = TypeVar("Result")

# For each group.
MAX_TEMPLATES = 2048
# A wait with a timeout this short will end by itself, and the program may have plans for that.
SHORT_TIMEOUT = 10.0
_DTYPE, _NONE = repeat("dtype"), repeat(None)


def batch_key(group: dist.ProcessGroup) -> tuple[int, int]:
    return threading.get_ident(), id(group)


class Recorder:
    def __init__(self, rank: int, kept: int | None) -> None:
        """`calls` holds the newest `kept` calls, and `earlier` the sums over those before."""
        self.rank = rank
        self.observers = []
        self.calls: deque[Call] = deque(maxlen=kept)
        self.earlier: totals.Totals = {}
        self.seq = self.progress = self.step = 0
        self.counts: Counter[Channel] = Counter()
        # The async calls that are being tracked, oldest first. Those of a batch share one work.
        self.pending_calls: dict[dist.Work | None, list[PendingCall]] = {}
        # By `batch_key`, the queued calls of each batch that is open.
        self.batches: dict[tuple[int, int], list[PendingCall]] = {}
        # By thread. A wait with a short timeout is None.
        self.waiting: dict[int, PendingCall | None] = {}
        # The call that the guard is holding back.
        self.held: Call | None = None
        # A wait has failed, so the groups can no longer be used.
        self.broken = False
        # A call has been made off the main thread.
        self.threaded = False
        self.clock: DeviceClock | None = None

    @property
    def observers(self) -> list[Observer]:
        return list(self._observers)

    @observers.setter
    def observers(self, observers: list[Observer]) -> None:
        self._observers = observers
        self.listeners: dict[str, list[Callable[[PendingCall], None]]] = {
            stage: [
                getattr(observer, stage)
                for observer in observers
                if getattr(type(observer), stage) is not getattr(Observer, stage)
            ]
            for stage in STAGES
        }

    def install(self) -> None:
        dispatcher.install(self.on_call, self.on_wait, self.on_known)
        context.install()
        threads.install()

    def on_call(self, request: Request) -> None:
        """Must forward the request, or give it a result."""
        raise NotImplementedError

    def on_wait(self, awaited: Any, timeout: float | None, wait: Callable[[], Any]) -> Any:
        """The program waits for a work, or for the result of a functional collective."""
        return wait()

    def on_known(self, work: dist.Work, wants_future: bool) -> Any:
        """The program learns of a work's end in another way. May return a future to give it."""

    def template(self, request: Request, known: RecordedGroup, home: str) -> CallTemplate | None:
        """None for a call that sends nothing now. `home` is the device of one with no tensor.

        The arguments and the stack are read on every call, so the cache never answers for a call
        that differs.
        """
        inputs, outputs, operator = request.inputs, request.outputs, request.operator
        given = inputs if inputs is outputs else inputs + outputs
        first = given[0] if given else None
        if first is not None and (
            first.is_meta or (type(first) is not torch.Tensor and tensors.is_fake(first))
        ):
            return None
        # A graph's calls run when it is replayed, where no hook sees them.
        if self.clock and self.clock.captures:
            return None
        origin, stack, frames = stacks.read(request.caller)
        thread, handling = "MainThread", None
        if threading.get_ident() != threads.MAIN or sys.exception():
            origin, thread, handling = templates.caller(origin)
        place = context.locate(request, origin.via, stack, frames, known.group, first)
        batched = bool(self.batches) and batch_key(request.group) in self.batches
        key = (
            *(operator, request.settings, origin, thread, place, batched, home, len(inputs)),
            # An exception's time orders the findings, so its template is kept only for a moment.
            handling and (handling.text, int(handling.time)),
            *map(tensors.traits, given),
            *map(getattr, map(tensors.base, given), _DTYPE, _NONE),
        )
        template: CallTemplate | None = known.templates.get(key)
        if template is None:
            call = templates.new_call(operator.op, known.group, self.rank, origin, thread, handling)
            template = templates.of_request(call, request, known, origin, place, batched, home)
            if not any(map(tensors.may_be_complex, given)):
                if len(known.templates) >= MAX_TEMPLATES:
                    known.templates.clear()
                known.templates[key] = template
        return template

    def start(
        self,
        template: CallTemplate,
        inputs: Tensors,
        outputs: Tensors,
        group: dist.ProcessGroup | None = None,
    ) -> PendingCall:
        """Record a call with its channel's next sequence number. A group's creation has no `group`,
        and the observers are not told of it."""
        call, channel, calls = Call(*template.values), template.channel, self.calls
        pending = object.__new__(PendingCall)
        pending.__dict__ = dict(
            template.fields, call=call, inputs=inputs, outputs=outputs, notes={}
        )
        if group is not None:
            if self.batches and call._queued:
                self._join_batch(pending, group)
            for listener in self.listeners["starting"]:
                listener(pending)
        call.start, call._step = clock.now(), self.step
        number = self.counts.get(channel, 0)
        self.counts[channel] = number + 1
        # A named tuple's own constructor is written in Python.
        call._sequence = tuple.__new__(SequenceNumber, (channel, number))
        self.seq = call.seq = self.seq + 1
        self.progress += 1
        if call.thread != "MainThread":
            self.threaded = True
        if calls and len(calls) == calls.maxlen:
            totals.add(self.earlier, calls[0])
        calls.append(call)
        return pending

    def _join_batch(self, pending: PendingCall, group: dist.ProcessGroup) -> None:
        if (batch := self.batches.get(batch_key(group))) is not None:
            pending.batch = batch[0].batch if batch else object()
            batch.append(pending)

    def refuse(self, pending: PendingCall) -> None:
        """The backend did not take the call, so it gives its sequence number back."""
        self.counts[pending.call._sequence.channel] -= 1
        if self.calls and self.calls[-1] is pending.call:
            self.calls.pop()
            self.seq -= 1
        self.tell("refused", pending)

    def set_sender(self, call: Call, sender: int) -> None:
        """Move a receive from any source to the channel of its sender."""
        self.counts[call._sequence.channel] -= 1
        channel = call._sequence.channel._replace(src=sender)
        call.peer, call._sequence = sender, SequenceNumber(channel, self.counts[channel])
        self.counts[channel] += 1

    def tell(self, stage: str, pending: PendingCall) -> None:
        for listener in self.listeners[stage]:
            listener(pending)

    def track(self, pending: PendingCall, work: dist.Work) -> None:
        # While this reference lives, torch hands the caller the very same object.
        pending.work = work
        self.pending_calls.setdefault(work, []).append(pending)

    def queued(self, pending: PendingCall, work: dist.Work | None) -> None:
        """A backend has queued the call. With no work, the current stream follows it already."""
        if work is not None:
            self.track(pending, work)
        self.tell("issued", pending)
        if work is None:
            pending.ordered = True
            self.end(pending)
            self.tell("released", pending)

    def follow_future(self, pending: PendingCall, work: dist.Work) -> None:
        """A queued call's future is done at once, and a wait for it holds up only a stream."""
        if pending.call.op not in ("send", "recv") and (future := dispatcher.future_of(work)):
            pending.future = future
            if self.clock and future.done():
                with tensors.plain_functions(), self.clock.following(pending.call.group, future):
                    self.end(pending, over=False)

    def end(self, pending: PendingCall, over: bool = True) -> None:
        """The outputs hold the result: for the host too if `over`, else for the current stream."""
        if over and pending.call.end is None:
            pending.call.end = pending.seen_done or clock.now()
            self.progress += 1
        if not pending.ended:
            pending.ended = True
            for listener in self.listeners["ended"]:
                listener(pending)

    def retire(self, pending: PendingCall) -> None:
        """Stop tracking a call, and let go of its work. Of two threads, only one gets to do so."""
        mates = self.pending_calls.get(work := pending.work, [])
        try:
            mates.remove(pending)
        except ValueError:
            return
        if not mates:
            self.pending_calls.pop(work, None)
        for listener in self.listeners["released"]:
            listener(pending)
        pending.work = pending.future = pending.transport_work = None

    def block(
        self, pending: PendingCall, timeout: float | None, wait: Callable[..., Result], *args: Any
    ) -> Result:
        """Call `wait`, with this thread known to be waiting for `pending` meanwhile."""
        thread = threading.get_ident()
        self.waiting[thread] = None if timeout and timeout <= SHORT_TIMEOUT else pending
        try:
            return wait(*args)
        except BaseException as error:
            self.note_error(pending.call, error)
            raise
        finally:
            self.waiting.pop(thread, None)
            self.progress += 1

    def note_error(self, call: Call, error: BaseException) -> None:
        """A call that had started, or a wait for it, has ended in an exception."""
        self.broken = True

    def all_pending(self) -> list[PendingCall]:
        return list(chain.from_iterable(list(self.pending_calls.values())))

    def writing(self, tensor: torch.Tensor) -> list[PendingCall]:
        """The oldest tracked call that writes a tensor, if there is one."""
        with tensors.plain_functions():
            for pending in self.all_pending():
                for output in pending.outputs:
                    if (
                        not output.is_sparse
                        and output.untyped_storage() is tensor.untyped_storage()
                    ):
                        return [pending]
        return []

    def is_dropped(self, pending: PendingCall) -> bool:
        """Whether only its calls, `pending_calls` and getrefcount's argument hold the work."""
        calls = len(self.pending_calls.get(pending.work, ()))
        return sys.getrefcount(pending.work) <= calls + 2 + (pending.transport_work is pending.work)
