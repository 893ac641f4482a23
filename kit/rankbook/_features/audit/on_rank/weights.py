"""Follows a program's parameters and buffers: their first values, gradients and changes.

A tensor is numbered when it is first used, which is the same in every reference run. Its first
value is taken at the backward pass that follows, so after any loading or broadcasting.
"""

import sys
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from rankbook._features.audit.on_rank import reading
from rankbook._features.audit.records import (
    BUFFER,
    PARAMETER,
    Axes,
    LocalTensor,
    Log,
    Sketch,
    StepLog,
)
from rankbook._features.audit.records import length as length_of
from rankbook._rank import stacks
from rankbook._rank.compat import tensors
from rankbook._rank.compat.models import fsdp2
from rankbook._rank.watch import modules


@dataclass(eq=False)
class Tracked:
    local_tensor: LocalTensor
    holder: Any
    # For a buffer, which its module may replace: the module holds it under this name.
    attribute: str = ""
    # An operator of the user's met it outside any module, so it may be no weight at all.
    loose: bool = False
    had_gradient: bool = False
    # By view, as it stood after the last step.
    last: dict[int, Sketch] = field(default_factory=dict)
    mark: bytes = b""

    @property
    def tensor(self) -> Any:
        return getattr(self.holder, self.attribute, None) if self.attribute else self.holder


class Weights:
    """As a rank follows them. The reference's subclass also gives them values."""

    # Whether DTensors are gathered.
    whole = False

    def __init__(self, log: Log) -> None:
        self.log = log
        self.tracked: dict[object, Tracked] = {}
        self.waiting: list[Tracked] = []
        self.has_optimizer = False

    def views(self, number: int) -> dict[int, Axes]:
        return {number: ()}

    def prepare(self, each: Tracked) -> bool:
        """It is about to be used. Returns whether its values were changed."""
        return False

    def before_update(self, optimizer: Any, each: Tracked, first: bool) -> None:
        """Its gradient is about to be read."""

    def meet_model(self, root: torch.nn.Module) -> dict[torch.nn.Module, tuple[int, ...]]:
        """Returns the numbers of the parameters in each of its modules."""
        for module in root.modules():
            # After a forward pass alone, FSDP2 leaves copies in the place of its parameters.
            if fsdp2.is_sharded(module):
                module.reshard()  # type: ignore[operator]
        start = modules.name_of(root) or modules.Name("", type(root).__name__)
        for prefix, module in modules.named(root, start.module):
            for name, tensor in module.named_parameters(prefix, recurse=False):
                each = self._track(id(tensor), tensor, PARAMETER, name, f"{start.model}.{name}")
                each.loose, each.local_tensor.used = False, True
                if not each.local_tensor.digest:
                    each.local_tensor.name, each.local_tensor.label = name, f"{start.model}.{name}"
                    self.prepare(each)
            for name, _ in module.named_buffers(prefix, recurse=False):
                attribute = name.rpartition(".")[2]
                key = id(module), attribute
                each = self._track(key, module, BUFFER, name, f"{start.model}.{name}")
                if not each.local_tensor.used:
                    each.attribute, each.local_tensor.used = attribute, True
                    self.prepare(each)
                    self._take(each)
        return {
            module: tuple(self.tracked[id(p)].local_tensor.number for p in module.parameters())
            for module in root.modules()
        }

    def meet_leaf(self, tensor: torch.Tensor) -> bool:
        """An operator has used it. Returns whether that is to be done again, with new values."""
        if (each := self.tracked.get(id(tensor))) is None:
            if len(self.log.steps) > 1 and not isinstance(tensor, torch.nn.Parameter):
                return False
            each = self._track(id(tensor), tensor, PARAMETER, *_names(tensor))
            each.loose = each.local_tensor.used = True
        return not each.local_tensor.digest and self.prepare(each)

    def _track(self, key: object, holder: Any, kind: str, name: str, label: str) -> Tracked:
        if key not in self.tracked:
            self.tracked[key] = Tracked(LocalTensor(len(self.tracked), kind, name, label), holder)
            self.waiting.append(self.tracked[key])
        return self.tracked[key]

    def take_first_values(self) -> None:
        waiting, self.waiting = self.waiting, []
        for each in waiting:
            if not each.local_tensor.digest:
                self._take(each)

    def _take(self, each: Tracked) -> None:
        if (values := self.describe(each.local_tensor, each.tensor)) is not None:
            each.local_tensor.step = len(self.log.steps) - 1
            each.last = self._sketches(each, values)

    def describe(self, local_tensor: LocalTensor, tensor: Any) -> torch.Tensor | None:
        if (values := reading.readable(tensor, self.whole)) is None:
            return None
        if reading.is_dtensor(tensor) and not self.whole:
            local_tensor.whole, local_tensor.axes = tuple(tensor.shape), reading.shard_axes(tensor)
        with tensors.unobserved():
            local_tensor.shape, local_tensor.eps = tuple(values.shape), reading.spacing(values)
            local_tensor.digest = reading.keep_values(values)
            flat = values.reshape(-1)
            local_tensor.constant = len(flat) != 1 and bool((flat == flat[:1]).all())
        return values

    def _sketches(self, each: Tracked, values: torch.Tensor | None) -> dict[int, Sketch]:
        if values is None or values.shape != each.local_tensor.shape:
            return {}
        views = self.views(each.local_tensor.number)
        return {view: reading.sketch(values, axes) for view, axes in views.items()}

    def read_optimizer(self, optimizer: Any, step: StepLog) -> None:
        self.has_optimizer = True
        for group in optimizer.param_groups:
            settings = {key: _plain(value) for key, value in group.items() if key != "params"}
            settings = {key: value for key, value in settings.items() if value is not None}
            for tensor in group["params"]:
                known = self.tracked.get(id(tensor))
                if known is None and tensor.grad is None:
                    continue
                each = known or self._track(id(tensor), tensor, PARAMETER, *_names(tensor))
                first, each.local_tensor.optimized = not each.local_tensor.optimized, True
                if not each.local_tensor.digest:
                    self.prepare(each)
                    self._take(each)
                self.before_update(optimizer, each, first)
                if first:
                    each.local_tensor.state = _state(
                        optimizer.state.get(tensor, {}), tensor, self.whole
                    )
                step.settings[each.local_tensor.number] = settings
                self._read_gradient(each, step)

    def read_gradients(self, step: StepLog) -> None:
        """Where no optimizer says when they are complete."""
        for each in self._parameters():
            self._read_gradient(each, step)

    def _read_gradient(self, each: Tracked, step: StepLog) -> None:
        tensor, gradient = each.tensor, each.tensor.grad
        if gradient is None:
            step.gradients |= {view: np.zeros_like(last) for view, last in each.last.items()}
            return
        each.had_gradient = True
        if reading.is_dtensor(gradient) and not self.whole:
            pending = [placement.is_partial() for placement in gradient.placements]
            pairs = zip(gradient.placements, tensor.placements, strict=True)
            if any(a != b and not (a.is_partial() and b.is_replicate()) for a, b in pairs):
                return
            if any(pending):
                ranks = reading.peers(gradient, pending)
                averaged = any(p.is_partial("avg") for p in gradient.placements)
                step.partial[each.local_tensor.number] = ranks, 1 / len(ranks) if averaged else 1
        step.gradients |= self._sketches(each, reading.readable(gradient, self.whole))

    def _parameters(self) -> list[Tracked]:
        return [each for each in self.tracked.values() if each.local_tensor.kind == PARAMETER]

    def note_gradients(self) -> None:
        """After a backward pass, since a program that updates by hand may soon clear them."""
        with tensors.no_functions():
            for each in self._parameters():
                each.had_gradient |= each.tensor.grad is not None

    def have_moved(self) -> bool:
        """Whether the program has updated them by hand since this was last asked."""
        moved = False
        for each in self._parameters():
            if (values := reading.readable(each.tensor)) is not None:
                before, each.mark = each.mark, reading.sketch(values).tobytes()
                moved |= bool(before) and before != each.mark
        return moved

    def read_changes(self, step: StepLog) -> None:
        for each in self.tracked.values():
            if each.local_tensor.digest:
                now = self._sketches(each, reading.readable(each.tensor, self.whole))
                for view, sketch in now.items():
                    step.changes[view] = sketch - each.last[view]
                    step.lengths[view] = length_of(sketch)
                each.last |= now

    def finish(self) -> None:
        """Leave in the log only what is a weight."""
        self.take_first_values()
        self.note_gradients()
        found = self._parameters()
        declared = self.has_optimizer or any(
            isinstance(each.tensor, torch.nn.Parameter) and each.had_gradient for each in found
        )
        for each in self.tracked.values():
            is_parameter = isinstance(each.tensor, torch.nn.Parameter)
            trained = each.local_tensor.optimized or (
                each.had_gradient and (is_parameter or not declared)
            )
            if each.local_tensor.digest and (trained or not each.loose):
                self.log.local_tensors[each.local_tensor.number] = each.local_tensor
        self.tracked.clear()


def _plain(value: Any) -> Any:
    if isinstance(value, tuple) and all(isinstance(item, float) for item in value):
        return value
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value.item()
    return value if type(value) in (int, float) else None


def _state(state: dict[str, Any], like: torch.Tensor, whole: bool) -> dict[str, str | float]:
    found: dict[str, str | float] = {}
    for key, value in state.items():
        values = reading.readable(value, whole)
        if values is not None and value.shape == like.shape and key != "step":
            with tensors.unobserved():
                found[key] = reading.keep_values(values)
        elif isinstance(number := _plain(value), int | float):
            found[key] = number
    return found


def _names(tensor: torch.Tensor) -> tuple[str, str]:
    """By a module or a variable of the user's that holds it."""
    if owner := modules.owners([tensor])[0]:
        return owner[1], f"{owner[0].model}.{owner[1]}"
    frames = stacks.user_frames(sys._getframe())
    for scope in [*(f.f_globals for f in frames), *(f.f_locals for f in reversed(frames))]:
        for name, value in list(scope.items()):
            items: Any = value.items() if type(value) is dict else ()
            items = enumerate(value) if type(value) in (list, tuple) else items
            inside = (f"{name}[{key!r}]" for key, item in items if item is tensor)
            if found := name if value is tensor else next(inside, ""):
                return found, found
    return "", f"a tensor of shape {list(tensor.shape)}"
