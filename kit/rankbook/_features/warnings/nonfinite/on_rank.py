"""Notes where NaN or infinity enters a call, or comes out of one."""

import cmath
import math
from typing import Any

import torch

from rankbook._core.protocol import Raised
from rankbook._core.records import Call
from rankbook._features.warnings.nonfinite import NonfiniteCall
from rankbook._rank.compat import tensors
from rankbook._rank.compat.patches import patch
from rankbook._rank.observer import Observer
from rankbook._rank.padding import is_padded
from rankbook._rank.watch.device_clock import DeviceClock
from rankbook._rank.watch.pending_call import PendingCall

# Small tensors are always checked. Larger ones are until a channel has carried BUDGET bytes in
# the cell, and then at every STRIDE-th call. Every member decides alike, as no clock is involved.
SMALL = 1 << 16
BUDGET = 1 << 26
STRIDE = 13
# An accelerator's answers are read when the cell ends, so that no loop is made to synchronise.
MAX_DEFERRED = 4096
# An operator costs as much as reading this many numbers into Python.
FEW = 128
_BOUNDED_OPS = ("SUM", "AVG", "MIN", "MAX")
# No number of ranks can add up values below this to more than these dtypes hold.
_SAFE, _WIDE = 1e18, (torch.float32, torch.float64, torch.bfloat16)

Extremes = list[tuple[Any, Any]]


class Nonfinites(Observer):
    def __init__(self, clock: DeviceClock | None) -> None:
        self.clock, self.checks = clock, 0
        # By group: the bytes and the number of its large calls.
        self.spent: dict[str, tuple[int, int]] = {}
        self.first: dict[tuple[str, int], NonfiniteCall] = {}
        self.deferred: list[tuple[Call, Extremes, Extremes]] = []
        self.scaling = self.scaled = False
        scaler: Any = torch.amp.GradScaler
        scale, update = scaler.scale, scaler.update

        def noting_scale(scaler: Any, *args: Any, **kwargs: Any) -> Any:
            self.scaling = self.scaled = self.scaled or scaler.is_enabled()
            return scale(scaler, *args, **kwargs)

        def noting_update(*args: Any, **kwargs: Any) -> Any:
            self.scaling = False
            return update(*args, **kwargs)

        patch("torch.amp.GradScaler", "scale", noting_scale)
        patch("torch.amp.GradScaler", "update", noting_update)

    def starting(self, pending: PendingCall) -> None:
        call = pending.call
        if self.scaled or not call.dtype.startswith(("float", "bfloat", "complex")):
            return
        # Libraries move uninitialised padding about, and a broadcast only reads the root's tensor.
        if not call.reduce_op and not pending.direct:
            return
        if call.op == "broadcast" and call.root != call.rank:
            return
        if call.nbytes > SMALL:
            spent, calls = self.spent.get(call.group, (0, 0))
            self.spent[call.group] = spent + call.nbytes, calls + 1
            if spent + call.nbytes > BUDGET and calls % STRIDE:
                return
        if self.checks < MAX_DEFERRED and len(self.first) < 100:
            # A sum can overflow only if some member has huge inputs. That one reads the result.
            by_own = not call.reduce_op or (
                call.op == "all_reduce" and call.reduce_op in _BOUNDED_OPS
            )
            if by_own and not pending.on_device and _are_far_from_overflow(pending.inputs):
                return
            brought = _extremes(pending.inputs, not pending.on_device)
            if (
                brought
                and "gather" in call.op
                and not pending.on_device
                and is_padded(pending.inputs[0])
            ):
                return
            pending.notes["brought"] = brought

    def ended(self, pending: PendingCall) -> None:
        if (brought := pending.notes.pop("brought", None)) is None:
            return
        call = pending.call
        has_result = call.reduce_op and call.root in (None, call.rank)
        received = _extremes(pending.outputs, not pending.on_device) if has_result else []
        if self.clock and pending.on_device:
            self.checks += 1
            self.clock.later(call, lambda: self.deferred.append((call, brought, received)))
        elif brought or received:
            self._judge(call, brought, received)

    def _judge(self, call: Call, brought: Extremes, received: Extremes) -> None:
        verdicts = _verdict(call, brought), _verdict(call, received)
        if any(verdicts):
            self.first.setdefault((call.file, call.line), NonfiniteCall(call, *verdicts))

    def record(self, raised: Raised | None, readable: bool) -> list[NonfiniteCall]:
        for entry in self.deferred if readable else ():
            self._judge(*entry)
        found = list(self.first.values())
        self.first, self.deferred, self.checks = {}, [], 0
        self.spent.clear()
        # A GradScaler expects overflow: it looks for it itself, and skips the step.
        self.scaled = self.scaling
        return found


def _are_far_from_overflow(group: list[torch.Tensor]) -> bool:
    """True only if one quick pass shows every element to be finite and far from overflow."""
    for tensor in group:
        if tensor.dtype not in _WIDE or tensor.layout is not torch.strided:
            return False
        if tensor.numel() <= FEW and (dims := tensor.dim()) < 2:
            norm = math.hypot(*tensor.tolist()) if dims else abs(tensor.item())
        elif tensor.dtype is torch.bfloat16 or not tensor.is_contiguous():
            return False
        else:
            with tensors.unobserved():
                flat = tensor.view(-1)
                norm = math.sqrt(torch.dot(flat, flat).item())
        if not norm < _SAFE:
            return False
    return True


def _extremes(group: list[torch.Tensor], readable: bool) -> Extremes:
    """The least and greatest element of each tensor that may not be finite; NaN if any is."""
    found: Extremes = []
    for tensor in group:
        if tensor.layout is not torch.strided or tensor.element_size() < 2:
            continue
        few = readable and tensor.dim() < 2 and tensor.numel() <= FEW
        if few and cmath.isfinite(sum(tensor.tolist()) if tensor.dim() else tensor.item()):
            continue
        with tensors.unobserved():
            # A sum is the quickest pass, but it can overflow by itself.
            if tensor.numel() and not (readable and cmath.isfinite(tensor.sum().item())):
                real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
                found.append(torch.aminmax(real))
    return found


def _verdict(call: Call, extremes: Extremes) -> str:
    verdict = ""
    for least, greatest in extremes:
        low, high = least.item(), greatest.item()
        if math.isnan(high):
            return "NaN"
        # Masks and running minima move infinities on purpose, and -inf is the identity of MAX.
        if call.reduce_op and (
            (high == math.inf and call.reduce_op != "MIN")
            or (low == -math.inf and call.reduce_op != "MAX")
        ):
            verdict = "inf"
    return verdict
