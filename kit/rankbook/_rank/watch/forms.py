"""Works out what a call is, once for all the calls that are alike.

The arguments and the stack are read at every call, so a form never stands for one that differs.
"""

import itertools
import sys
import threading
from types import FrameType
from typing import Any, NamedTuple, Protocol

from rankbook._core.devices import Backend
from rankbook._core.protocol import Group, Raised
from rankbook._core.records import BATCHED, Call, Channel, SequenceNumber, call_values
from rankbook._rank import errors, stacks
from rankbook._rank.compat import tensors
from rankbook._rank.compat.dispatcher import Request, Tensors
from rankbook._rank.watch import context, threads
from rankbook._rank.watch.describe import describe
from rankbook._rank.watch.pending_call import PendingCall

# For each group.
MAX_FORMS = 2048
_numbers = itertools.count()


class Manner(NamedTuple):
    """The fields of a `PendingCall` that its form settles, in their order."""

    backend: Backend | None = None
    direct: bool = False
    listed: bool = False
    blocking: bool = False
    awaited: bool = False
    left_open: bool = False
    from_python: bool = False
    on_device: bool = False
    pair: int | None = None


class Form:
    """What calls have in common that differ only in their numbers and times."""

    __slots__ = ("call", "channel", "device", "has_future", "manner", "number", "values")

    def __init__(self, call: Call, manner: Manner, device: str = "cpu") -> None:
        self.call, self.manner, self.device = call, manner, device
        self.values, self.channel = call_values(call), call._sequence.channel
        self.number = next(_numbers)
        # Asking a work that has none costs an exception of C++'s, which takes longer than a call.
        self.has_future: bool | None = None

    def start(self, inputs: Tensors, outputs: Tensors) -> PendingCall:
        return PendingCall(Call(*self.values), inputs, outputs, *self.manner)


class Followed(Protocol):
    """A process group, as the watcher or a job's recorder knows it."""

    group: Group
    pairs_apart: bool
    forms: dict[object, Any]

    def backend(self, device: str) -> Backend | None: ...


def form_of(request: Request, known: Followed, rank: int, batched: bool, home: str) -> Form:
    """`home` is the device of a call that has no tensor."""
    inputs, outputs, frame = request.inputs, request.outputs, request.caller
    given = inputs if inputs is outputs else inputs + outputs
    origin, stack, kept = stacks.read(frame)
    origin, thread, handling = _maker(origin)
    operator, first = request.operator, given[0] if given else None
    place = context.locate(
        operator.op, origin.via, frame, stack, kept, request.group, known.group, first
    )
    key = (
        (operator, origin, thread, place, batched, home, request.settings(), len(inputs)),
        # An exception's time orders the findings, so its form is kept only for a moment.
        handling and (handling.text, int(handling.time)),
        *map(tensors.traits, given),
    )
    form: Form | None = known.forms.get(key)
    if form is None:
        call = _placed(operator.op, known.group, rank, origin, thread, handling)
        describe(request, call)
        context.apply(call, place)
        form = _settle(call, request, known, origin, batched, call.device if given else home)
        if not any(map(tensors.may_be_complex, given)):
            if len(known.forms) >= MAX_FORMS:
                known.forms.clear()
            known.forms[key] = form
    return form


def placed(op: str, group: Group, rank: int, frame: FrameType | None) -> Call:
    """For what is no call of the dispatcher's, such as the making of a group."""
    return _placed(op, group, rank, *_maker(stacks.origin(frame)))


def _maker(origin: stacks.Origin) -> tuple[stacks.Origin, str, Raised | None]:
    thread = "MainThread"
    if threading.get_ident() != threads.MAIN:
        thread, shown = threads.behind(origin)
        origin = origin._replace(file=shown.file, line=shown.line, via=origin.via or shown.via)
    error = sys.exception()
    return origin, thread, None if error is None else errors.explain(error)


def _placed(
    op: str, group: Group, rank: int, origin: stacks.Origin, thread: str, handling: Raised | None
) -> Call:
    call = Call(rank, 0, op, group.name, group.members, thread=thread, _handling=handling)
    call.file, call.line, call._via = origin.file, origin.line, origin.via
    return call


def _settle(
    call: Call, request: Request, known: Followed, origin: stacks.Origin, batched: bool, device: str
) -> Form:
    backend, channel, pair = known.backend(device), Channel(call.group), None
    call._queued = bool(backend and backend.queued)
    if backend and call.op in ("send", "recv"):
        tag = request.get("tag") if backend.tags else 0
        if known.pairs_apart and backend.queued:
            tag, pair = (BATCHED, None) if batched else (0, call.peer)
        src, dst = (call.rank, call.peer) if call.op == "send" else (call.peer, call.rank)
        channel = Channel(call.group, src, dst, tag)
    call._sequence = SequenceNumber(channel, 0)
    blocking = not request.get("async_op", not request.operator.monitored)
    manner = Manner(
        backend,
        direct=origin.direct,
        listed=request.operator.listed,
        blocking=blocking,
        awaited=origin.awaited,
        left_open=origin.direct and not (blocking or origin.awaited),
        from_python=origin.in_python,
        on_device=call._queued or call.device != "cpu",
        pair=pair,
    )
    return Form(call, manner, device)
