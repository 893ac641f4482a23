"""Follows the buffers of calls under way, and looks at how they lie in memory."""

import itertools
import sys
import threading
from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from rankbook._core.protocol import Raised
from rankbook._core.records import Call
from rankbook._core.text import screen_line
from rankbook._diagnose.remedies import Advice
from rankbook._features.warnings.hazard import Notice
from rankbook._rank import stacks
from rankbook._rank.compat import tensors
from rankbook._rank.compat.dispatcher import Tensors
from rankbook._rank.memory import buffers
from rankbook._rank.observer import Observer
from rankbook._rank.watch.pending_call import PendingCall
from rankbook._rank.watch.watcher import Watcher

# A sent buffer up to this size is also compared, which catches writes through any alias.
MAX_COMPARED = 1 << 16
MAX_DROPPED = 1000
# gloo copies the memory of these ops' tensors as it lies, without looking at strides.
_RAW = {"broadcast", "reduce", "all_reduce", "scatter"}
_LOOKS = {
    *("__get__", "__len__", "__hash__", "data_ptr", "dim", "element_size", "get_device"),
    *("is_complex", "is_contiguous", "is_floating_point", "is_inference", "ndimension"),
    *("nelement", "numel", "record_stream", "size", "storage_offset", "stride", "untyped_storage"),
    *("new_empty", "new_full", "new_ones", "new_zeros", "new_tensor", "result_type"),
}


class InFlight(torch.Tensor):
    """The class of a buffer from the user's async call until they wait for it.

    A torch function mode would leave the class alone, but would have to be pushed in the middle
    of the user's own modes, and slows every tensor down.
    """

    hazards: ClassVar["Hazards"]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return cls.hazards.used(func, args, kwargs or {})


# A subclass of the user's or of torch's keeps its class.
_WATCHED = torch.Tensor, InFlight


class Hazards(Observer):
    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher
        self.notices: dict[Notice, None] = {}
        # By a tensor's id: the tensor, and for each call that has it, whether the call writes it.
        self.buffers: dict[int, tuple[torch.Tensor, dict[PendingCall, bool]]] = {}
        self.guarded: dict[PendingCall, list[torch.Tensor]] = {}
        self.lock = threading.RLock()
        InFlight.hazards = self
        tensors.hide_from_dynamo(InFlight.__torch_function__, Hazards.used)

    def _warn(
        self, call: Call, what: str, advice: Advice, place: tuple[str, int] = ("", 0)
    ) -> None:
        file, line = place if place[0] else (call.file, call.line)
        if len(self.notices) < 20:
            self.notices[Notice(file, line, what, advice.value, call.op)] = None

    def starting(self, pending: PendingCall) -> None:
        call = pending.call
        if len(pending.outputs) > 1 and buffers.overlap(pending.outputs):
            self._warn(
                call,
                f"The outputs of {call.op} share memory, so the results overwrite each other.",
                Advice.OWN_OUTPUTS,
            )
        if not pending.on_device:
            in_place = pending.inputs is pending.outputs
            for tensor in pending.inputs if in_place else pending.inputs + pending.outputs:
                if tensor.layout is torch.strided and not tensor.is_contiguous():
                    self._check_layout(pending)
                    break

    def _check_layout(self, pending: PendingCall) -> None:
        op = pending.call.op
        raw = [*pending.inputs, *pending.outputs] if op in _RAW else []
        if op == ("reduce_scatter" if pending.listed else "all_to_all"):
            raw = pending.outputs + [t for t in pending.inputs if buffers.layout(t) is not None]
        layouts = {buffers.layout(tensor) for tensor in raw}
        if None in layouts or len(layouts) > 1:
            self._warn(
                pending.call,
                f"{op} was given a non-contiguous view, and gloo ignores strides: it reads or "
                "writes the wrong elements.",
                Advice.COPY_BACK,
            )
        pending.layout = next(iter(layouts), "") or ""

    def issued(self, pending: PendingCall) -> None:
        call = pending.call
        if pending.layouts_differ:
            self._warn(
                call,
                f"The tensor of {call.op} is transposed or permuted on some ranks only, and gloo "
                "ignores strides: it pairs the wrong elements.",
                Advice.ONE_LAYOUT,
            )
        if not pending.left_open:
            return
        # A loop that starts calls and forgets them must not have its tensors kept alive here.
        for other in list(self.guarded)[:-4]:
            if other.call.end is not None and self.watcher.is_dropped(other):
                self._unwatch(other)
        outputs = [] if call.op == "broadcast" and call.root == call.rank else pending.outputs
        inputs = [] if outputs is pending.inputs else pending.inputs
        named = stacks.named_tensors(sys._getframe(1))
        with self.lock:
            pending.guarded, self.guarded[pending] = True, []
            self._watch(pending, {False: inputs, True: outputs}, named)
        if call.op == "send" and not pending.on_device and call.nbytes <= MAX_COMPARED:
            pending.notes["sent"] = buffers.contents(pending.inputs[0])

    def _watch(
        self, pending: PendingCall, sides: dict[bool, Tensors], named: Sequence[torch.Tensor] = ()
    ) -> None:
        """`sides` are by whether the call writes them. Those of `named` inside them count too."""
        for written, wholes in sides.items():
            found = dict(zip(map(id, wholes), wholes, strict=True))
            for part, whole in itertools.product(named, wholes):
                if type(part) not in _WATCHED or id(part) in found:
                    continue
                try:
                    start = part.data_ptr()
                    inside = start and 0 <= start - whole.data_ptr() <= whole.nbytes - part.nbytes
                except RuntimeError:  # It has no storage.
                    continue
                if inside and whole.is_contiguous() and part.is_contiguous():
                    found[id(part)] = part
            for key, tensor in found.items():
                if type(tensor) in _WATCHED:
                    self.buffers.setdefault(key, (tensor, {}))[1][pending] = written
                    self.guarded[pending].append(tensor)
                    tensor.__class__ = InFlight

    def released(self, pending: PendingCall) -> None:
        if not self.guarded:
            return
        sent = pending.notes.pop("sent", None)
        if (
            sent is not None
            and pending in self.guarded
            and sent != buffers.contents(pending.inputs[0])
        ):
            self._warn(pending.call, _written(pending.call), Advice.WAIT_OR_CLONE)
        self._unwatch(pending)
        call = pending.call
        if call.end is None or not (pending.blocking or call.op == "recv"):
            return
        # A message from a peer may be how the program knows that an earlier call is over.
        peers = (call.peer,) if call.op == "recv" else call.members
        for other in list(self.guarded):
            over = other.ended or other.call.peer in peers
            if over and other.call.seq < call.seq and (pending.blocking or other.call.op != "recv"):
                self._unwatch(other)

    def _unwatch(self, pending: PendingCall) -> None:
        with self.lock:
            pending.guarded = False
            for tensor in self.guarded.pop(pending, ()):
                if entry := self.buffers.get(id(tensor)):
                    entry[1].pop(pending, None)
                    if not entry[1]:
                        del self.buffers[id(tensor)]
                        tensor.__class__ = torch.Tensor
        if pending.call.end is not None and pending.work in self.watcher.pending_calls:
            self.watcher.retire(pending)

    def used(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run `func`, and warn if it read a buffer being written or wrote one in flight."""
        given: list[Any] = [
            leaf for leaf in tensors.leaves((args, kwargs)) if type(leaf) is InFlight
        ]
        uses = [(t, dict(self.buffers.get(id(t), (t, {}))[1])) for t in given]
        for tensor, _ in uses:
            tensor.__class__ = torch.Tensor
        try:
            versions = [tensors.version(tensor) for tensor in given]
            result = func(*args, **kwargs)
            name = getattr(func, "__name__", "")
            for (tensor, pending_calls), version in zip(uses, versions, strict=True):
                wrote = tensors.version(tensor) != version and (
                    _in_place(name, kwargs) or not self._being_filled(tensor)
                )
                views = [] if wrote else buffers.views(result, tensor)
                looked = views or name in _LOOKS or name.endswith("_like")
                for pending, written in pending_calls.items():
                    self._judge(pending, wrote, written and not looked, func, views, written)
            return result
        finally:
            with self.lock:
                for tensor in given:
                    if id(tensor) in self.buffers:
                        tensor.__class__ = InFlight

    def _being_filled(self, tensor: torch.Tensor) -> bool:
        """If so, gloo's own thread may be what has raised its version."""
        with self.lock:
            filled = [each for each, calls in self.buffers.values() if any(calls.values())]
        return bool(buffers.views(filled, tensor))

    def _judge(
        self,
        pending: PendingCall,
        wrote: bool,
        read: bool,
        func: Any,
        views: list[Any],
        written: bool,
    ) -> None:
        call = pending.call
        with self.lock:
            if pending not in self.guarded:
                return
            if len(self.guarded[pending]) < 1000:
                self._watch(pending, {written: views})
        collective = getattr(func, "__module__", "") == "torch.distributed.distributed_c10d"
        if collective and pending.backend and pending.backend.queued:
            return  # A stream keeps its calls in order.
        if wrote and not written:
            what, advice = _written(call), Advice.WAIT_OR_CLONE
        elif wrote or read:
            line, advice = screen_line(call.file, call.line), Advice.WAIT
            what = (
                f"The result of the async {call.op} from line {line} is used before "
                "`wait()`, while its contents are undefined."
            )
        else:
            return
        self._warn(call, what, advice, stacks.place(sys._getframe()))
        self._unwatch(pending)

    def record(self, raised: Raised | None, readable: bool) -> list[Notice]:
        """A cell that has raised may just not have come to its waits."""
        dropped = []
        for pending in self.watcher.all_pending():
            call = pending.call
            if call.end is not None:
                self._unwatch(pending)
            elif not (pending.future or call._queued) and self.watcher.is_dropped(pending):
                dropped.append(pending)
        for pending in dropped:
            message = pending.call.op in ("send", "recv") and pending.left_open
            if message and not raised and not pending.notes.get("told"):
                pending.notes["told"] = True
                self._warn(
                    pending.call,
                    f"The handle of i{pending.call.op} was dropped without `wait()`. "
                    "rankbook keeps it alive, but under torchrun the message can be lost.",
                    Advice.KEEP_HANDLE,
                )
            self._unwatch(pending)
        for pending in dropped[:-MAX_DROPPED]:
            self.watcher.retire(pending)
        notices, self.notices = list(self.notices), {}
        return notices


def _in_place(name: str, kwargs: dict[str, Any]) -> bool:
    if kwargs.get("inplace") or kwargs.get("out") is not None:
        return True
    if name.startswith("__"):
        return name.startswith(("__i", "__set"))
    return name.partition(".")[0].endswith("_")  # An operator's name ends in its overload.


def _written(call: Call) -> str:
    name = "isend" if call.op == "send" else f"async {call.op}"
    line = screen_line(call.file, call.line)
    return (
        f"The buffer of the {name} from line {line} is written before `wait()`, so peers may "
        "get the old values or the new."
    )
