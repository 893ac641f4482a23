"""Describes a call once for all the calls that differ from it only in their numbers and times."""

import itertools
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch.distributed as dist

from rankbook._core.devices import Backend
from rankbook._core.protocol import Group, Raised
from rankbook._core.records import BATCHED, Call, Channel, SequenceNumber, call_values
from rankbook._rank import errors, stacks
from rankbook._rank.compat import dispatcher, world
from rankbook._rank.compat.dispatcher import Request
from rankbook._rank.watch import context, threads
from rankbook._rank.watch.describe import describe

_numbers = itertools.count()
# Told of each call that is unlike those before it, and not of its repeats.
listeners: list[Callable[[], None]] = []


class CallFlags(NamedTuple):
    """The fields of a `PendingCall` that follow from its template."""

    backend: Backend | None = None
    direct: bool = False
    listed: bool = False
    blocking: bool = False
    awaited: bool = False
    left_open: bool = False
    from_python: bool = False
    on_device: bool = False
    pair: int | None = None


class CallTemplate:
    def __init__(self, call: Call, flags: CallFlags, device: str = "cpu") -> None:
        self.call, self.flags, self.device = call, flags, device
        self.fields = flags._asdict()
        self.values, self.channel = call_values(call), call._sequence.channel
        # For a receive: the channel of those from any source, which compete for its message.
        self.any_source = self.channel._replace(src=None) if call.op == "recv" else None
        self.number = next(_numbers)
        # None until a work has been asked.
        self.has_future: bool | None = False if call.op in ("send", "recv") else None

    def ask_for_future(self, work: dist.Work) -> None:
        """Only once: a work that has none raises in C++, which takes longer than a call."""
        self.has_future = bool(dispatcher.future_of(work))


class RecordedGroup(Protocol):
    """What the recorder needs to know of a process group."""

    group: Group
    pairs_apart: bool
    templates: dict[object, Any]

    def backend(self, device: str) -> Backend | None: ...


def caller(origin: stacks.Origin) -> tuple[stacks.Origin, str, Raised | None]:
    """The line to show for a call, its thread, and the exception that is being handled."""
    thread = "MainThread"
    if threading.get_ident() != threads.MAIN:
        thread, shown = threads.behind(origin)
        origin = origin._replace(file=shown.file, line=shown.line, via=origin.via or shown.via)
    error = sys.exception()
    return origin, thread, None if error is None else errors.explain(error)


def new_call(
    op: str, group: Group, rank: int, origin: stacks.Origin, thread: str, handling: Raised | None
) -> Call:
    call = Call(rank, 0, op, group.name, group.members, thread=thread, _handling=handling)
    call.file, call.line, call._via = origin.file, origin.line, origin.via
    return call


def of_request(
    call: Call,
    request: Request,
    known: RecordedGroup,
    origin: stacks.Origin,
    place: context.Place,
    batched: bool,
    home: str,
) -> CallTemplate:
    """Completes a `new_call`. `home` is the device of a call that has no tensor."""
    for listener in listeners:
        listener()
    describe(request, call)
    context.apply(call, known.group, place)
    device = call.device if request.inputs or request.outputs else home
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
    flags = CallFlags(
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
    return CallTemplate(call, flags, device)


def of_creation(
    group: Group, rank: int, local: bool, parent: Group | None, terms: str, suffix: str = ""
) -> CallTemplate:
    """For the creation of a group, which passes no dispatcher.

    With `local` only the members create it, and with a `parent` all of the parent's do. They must
    agree on `terms`. `suffix` is added to the name of its channel.
    """
    op = "init_process_group" if group.name == world.DEFAULT else "new_group"
    call = new_call(op, group, rank, *caller(stacks.origin(sys._getframe())))
    if parent:
        call.op = call._signature = "split_group"
        call._awaits, channel = parent.members, f"split {parent.name}"
    else:
        call._signature = f"{op} {terms}"
        channel = f"new {group.name if local else 'group'}"
    call._sequence = SequenceNumber(Channel(channel + suffix), 0)
    return CallTemplate(call, CallFlags())
