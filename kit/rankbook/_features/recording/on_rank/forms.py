"""Works out what a call is, once for all the calls that are alike."""

import itertools
import sys
import threading
import weakref
from dataclasses import dataclass, field, replace
from operator import attrgetter
from types import FrameType
from typing import Any

import torch.distributed as dist

from rankbook._core.devices import BACKENDS, Backend
from rankbook._core.protocol import Group
from rankbook._core.records import BATCHED, Call, Channel, Slot
from rankbook._rank import errors, stacks
from rankbook._rank.compat import tensors, world
from rankbook._rank.compat.dispatcher import Request
from rankbook._rank.watch import context, threads
from rankbook._rank.watch.describe import describe

MAX_FORMS = 4096
_identity = attrgetter(
    *("op", "_slot", "_signature", "shape", "nbytes", "device", "peer", "_splits", "splits"),
    *("file", "line", "module", "_model", "phase", "mesh_dim", "thread", "parameters"),
    *("_unit", "_microbatch", "_via"),
)
_numbers = itertools.count()


@dataclass(slots=True, eq=False)
class Form:
    """What calls have in common that differ only in their numbers and times."""

    call: Call
    backend: Backend | None = None
    # The rest is as in `PendingCall`.
    from_python: bool = False
    pair: int | None = None
    number: int = field(default_factory=_numbers.__next__)


@dataclass(slots=True, eq=False)
class _Known:
    group: Group
    rank: int
    backends: dict[str, str]
    pairs_apart: bool


class Forms:
    def __init__(self) -> None:
        # A reference would put off a group's destruction, and move it to another thread.
        self.known: weakref.WeakKeyDictionary[Any, _Known | None] = weakref.WeakKeyDictionary()
        # How often the default group has been destroyed, after which torch uses names again.
        self.generation = 0
        self.all: dict[object, Form] = {}
        # By a call's arguments and stack. It is emptied often, so nothing in it gets stale.
        self.recent: dict[object, Form] = {}

    def name(self, name: str) -> str:
        return f"{name} ({self.generation + 1})" if self.generation else name

    def of(self, request: Request, frame: FrameType, batched: bool) -> Form | None:
        """None for a call that is not recorded."""
        try:
            known = self.known[request.group]
        except KeyError:
            known = self.known[request.group] = self._learn(request.group)
        if known is None:
            return None
        key = _key(request, known, frame)
        if form := self.recent.get(key):
            return form
        form = self._make(request, known, frame, batched)
        # The stack's code does not tell which module runs, but a bucket's address does.
        if key and form and (form.call.parameters or form.call.phase in (None, "optimizer")):
            self.recent[key] = form
        return form

    def _learn(self, handle: dist.ProcessGroup) -> _Known | None:
        if handle not in world.registered():
            return None
        config = dist.get_backend_config(handle)
        name = world.DEFAULT if handle is dist.group.WORLD else handle.group_name
        members = tuple(dist.get_process_group_ranks(handle))
        group = Group(self.name(name), members, config, None, handle.group_desc)
        backends = dict(part.split(":") for part in config.split(","))
        together = {kind for row in BACKENDS.values() for kind in row.one_communicator}
        classes = {type(backend).__name__ for backend in world.backends(handle)}
        apart = not (handle.bound_device_id or classes & together)
        return _Known(group, dist.get_rank(), backends, apart)

    def _make(
        self, request: Request, known: _Known, frame: FrameType, batched: bool
    ) -> Form | None:
        sample = request.inputs or request.outputs
        if sample and (sample[0].is_meta or tensors.is_fake(sample[0])):
            return None
        call, origin = placed(request.operator.op, known.group, known.rank, frame)
        try:
            describe(request, call)
        except ValueError:
            return None  # It is for torch to answer a wrong argument.
        context.place(call, frame, request.group, known.group, sample[0] if sample else None)
        if not sample and not request.operator.monitored:
            call.device = str(request.args[0].device)
        device = call.device.partition(":")[0]
        like = BACKENDS["gloo" if device == "cpu" else "nccl"]
        backend = BACKENDS.get(known.backends.get(device, ""), like)
        call._queued, channel, pair = backend.queued, Channel(call.group), None
        if call.op in ("send", "recv"):
            tag = request.get("tag") if backend.tags else 0
            if known.pairs_apart and backend.queued:
                tag, pair = (BATCHED, None) if batched else (0, call.peer)
            src, dst = (call.rank, call.peer) if call.op == "send" else (call.peer, call.rank)
            channel = Channel(call.group, src, dst, tag)
        call._slot = Slot(channel, 0)
        return self.share(call, backend, origin.in_python, pair)

    def share(self, call: Call, backend: Backend | None, *rest: Any) -> Form:
        key = _identity(call), call._handling and call._handling.text, rest
        if not (form := self.all.get(key)):
            if len(self.all) >= MAX_FORMS:
                self.all.clear()
            form = self.all[key] = Form(call, backend, *rest)
        return form

    def received(self, form: Form, peer: int) -> Form:
        """That of a receive from any source, once its sender is known."""
        slot = Slot(form.call._slot.channel._replace(src=peer), 0)
        # Its buffer may rightly be larger than the message.
        call = replace(form.call, peer=peer, _slot=slot, _signature="")
        return self.share(call, form.backend, form.from_python, form.pair)


def placed(op: str, group: Group, rank: int, frame: FrameType) -> tuple[Call, stacks.Origin]:
    origin = shown = stacks.origin(frame)
    call = Call(rank, 0, op, group.name, group.members)
    if threading.get_ident() != threads.MAIN:
        call.thread, shown = threads.behind(origin)
    call.file, call.line, call._via = shown.file, shown.line, origin.via or shown.via
    if (error := sys.exception()) is not None:
        call._handling = errors.explain(error)
    return call, origin


def _key(request: Request, known: _Known, frame: FrameType | None) -> tuple[object, ...] | None:
    """For a call in place on one tensor, which is what a loop of small calls and DDP make."""
    operator = request.operator
    if operator.inputs != operator.outputs or len(request.inputs) != 1 or sys.exception():
        return None
    if threading.get_ident() != threads.MAIN or (tensor := request.inputs[0]).is_sparse:
        return None
    key = [known, operator, request.reduce_op(), request.get("root_rank")]
    key += tensor.shape, tensor.dtype, tensor.device, type(tensor), tensors.is_view(tensor)
    if tensors.backward_pass() >= 0:
        if not tensors.has_storage(tensor):
            return None
        key.append(tensor.data_ptr())
    while frame is not None:
        # A code object's own hash goes through all its constants.
        key += id(frame.f_code), frame.f_lasti
        frame = frame.f_back
    return tuple(key)
