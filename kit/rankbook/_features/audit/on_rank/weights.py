"""Follows a program's parameters and buffers: their first values, gradients and changes.

A tensor is numbered when it is first used, which is the same in every reference run. Its first
value is taken at the backward pass that follows, so after any loading or broadcasting.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from rankbook._features.audit.on_rank import reading
from rankbook._features.audit.on_rank.origins import WeightOrigins
from rankbook._features.audit.on_rank.tracked import Tracked
from rankbook._features.audit.records import (
    BUFFER,
    FINAL,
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
from rankbook._rank.compat.models import fsdp1, fsdp2
from rankbook._rank.compat.probes import supports
from rankbook._rank.watch import modules


class Weights:
    """As a rank follows them. The reference's subclass also gives them values."""

    # Whether shards are gathered.
    whole = False

    def __init__(self, log: Log) -> None:
        self.log, self.origins = log, WeightOrigins()
        self.tracked: dict[object, Tracked] = {}
        # By the id of the tensor that an optimizer would hold.
        self.by_held: dict[int, list[Tracked]] = defaultdict(list)
        self.waiting: list[Tracked] = []
        self.has_optimizer = False

    def views(self, number: int) -> dict[int, Axes]:
        return {number: ()}

    def prepare(self, each: Tracked) -> bool:
        """It is about to be used. Returns whether its values were changed."""
        return False

    def before_update(self, optimizer: Any, each: Tracked, first: bool) -> None:
        """Its gradient is about to be read."""

    def meet_model(
        self, root: torch.nn.Module
    ) -> dict[torch.nn.Module, tuple[tuple[int, ...], str]]:
        """Returns what identifies each module: its parameters, and its class unless it has some."""
        flattened: dict[torch.nn.Module, list[fsdp1.Original]] = defaultdict(list)
        for module in root.modules():
            # After a forward pass alone, FSDP2 leaves copies in the place of its parameters.
            if fsdp2.is_sharded(module):
                module.reshard()  # type: ignore[operator]
            if fsdp1.is_sharded(module) and supports("FSDP1 shards"):
                for original in fsdp1.originals(module):
                    flattened[original.module].append(original)
        flat = {id(each.held) for found in flattened.values() for each in found}
        start = modules.name_of(root) or modules.Name("", type(root).__name__)
        own: dict[torch.nn.Module, list[int]] = {}
        for prefix, module in modules.named(root, start.module):
            found: list[tuple[str, Any]] = [(each.name, each) for each in flattened[module]]
            found += [
                pair for pair in module.named_parameters(recurse=False) if id(pair[1]) not in flat
            ]
            own[module] = [
                self._meet(holder, f"{prefix}.{name}".lstrip("."), start.model)
                for name, holder in found
            ]
            self._meet_buffers(module, prefix, start.model)
        wrappers = (m for m in own if isinstance(m, torch.nn.parallel.DistributedDataParallel))
        wrapped = {n for m in wrappers for part in m.modules() for n in own.get(part, ())}
        for each in self.tracked.values() if wrapped else ():
            each.local_tensor.in_ddp |= each.local_tensor.number in wrapped
        return {
            module: (
                tuple(dict.fromkeys(n for part in module.modules() for n in own.get(part, ()))),
                "" if numbers else type(module).__name__.removeprefix("FSDP"),
            )
            for module, numbers in own.items()
        }

    def _meet(self, holder: Any, name: str, model: str) -> int:
        flat = isinstance(holder, fsdp1.Original)
        key = (id(holder.handle), holder.position) if flat else id(holder)
        each = self._track(key, holder, PARAMETER, name, f"{model}.{name}")
        each.loose, each.local_tensor.used = False, True
        if not each.local_tensor.digest:
            each.local_tensor.name, each.local_tensor.label = name, f"{model}.{name}"
            self.prepare(each)
        return each.local_tensor.number

    def _meet_buffers(self, module: torch.nn.Module, prefix: str, model: str) -> None:
        for name, _ in module.named_buffers(prefix, recurse=False):
            attribute = name.rpartition(".")[2]
            each = self._track((id(module), attribute), module, BUFFER, name, f"{model}.{name}")
            if not each.local_tensor.used:
                each.attribute, each.local_tensor.used = attribute, True
                each.local_tensor.statistic = hasattr(module, "track_running_stats")
                self.prepare(each)
                self._take(each)

    def meet_leaf(self, tensor: torch.Tensor) -> bool:
        """An operator has used it. Returns whether that is to be done again, with new values."""
        if (each := self.tracked.get(id(tensor))) is None:
            late = len(self.log.steps) > 1 and not isinstance(tensor, torch.nn.Parameter)
            if late or id(tensor) in self.by_held:
                return False
            each = self._track(id(tensor), tensor, PARAMETER, *_names(tensor))
            each.loose = each.local_tensor.used = True
        return not each.local_tensor.digest and self.prepare(each)

    def _track(self, key: object, holder: Any, kind: str, name: str, label: str) -> Tracked:
        if key not in self.tracked:
            each = Tracked(LocalTensor(len(self.tracked), kind, name, label), holder)
            self.tracked[key] = each
            self.waiting.append(each)
            if kind == PARAMETER:
                self.by_held[id(each.held)].append(each)
        return self.tracked[key]

    def take_first_values(self) -> None:
        waiting, self.waiting = self.waiting, []
        for each in waiting:
            if not each.local_tensor.digest:
                self._take(each)

    def _take(self, each: Tracked) -> None:
        if (values := self.describe(each)) is not None:
            each.local_tensor.step = len(self.log.steps) - 1
            each.local_tensor.origin = self.origins.of(
                each.original.values() if each.original else each.held
            )
            each.last = self._sketches(each, values)
            self.log.starts |= each.last

    def describe(self, each: Tracked) -> torch.Tensor | None:
        if (values := each.values(self.whole)) is None:
            return None
        local_tensor = each.local_tensor
        if not self.whole and (placement := each.placement()):
            local_tensor.whole, local_tensor.axes = placement
        with tensors.unobserved():
            local_tensor.shape, local_tensor.eps = tuple(values.shape), reading.spacing(values)
            local_tensor.digest = self.keep(each, values)
            flat = values.reshape(-1)
            local_tensor.constant = len(flat) != 1 and bool((flat == flat[:1]).all())
        return values

    def keep(self, each: Tracked, values: torch.Tensor) -> str:
        return reading.keep_values(values)

    def _sketches(self, each: Tracked, values: torch.Tensor | None) -> dict[int, Sketch]:
        if values is None or values.shape != each.local_tensor.shape:
            return {}
        views = self.views(each.local_tensor.number)
        return {view: reading.sketch(values, axes) for view, axes in views.items()}

    def held_by(self, optimizer: Any) -> Iterator[tuple[dict[str, Any], Tracked]]:
        """Each tensor that it holds, with its group's settings."""
        for group in optimizer.param_groups:
            settings = {key: _plain(value) for key, value in group.items() if key != "params"}
            settings = {key: value for key, value in settings.items() if value is not None}
            for tensor in group["params"]:
                yield from ((settings, each) for each in self.by_held.get(id(tensor), ()))

    def read_optimizer(self, optimizer: Any, step: StepLog) -> None:
        self.has_optimizer = True
        for tensor in (tensor for group in optimizer.param_groups for tensor in group["params"]):
            if id(tensor) not in self.by_held and tensor.grad is not None:
                self._track(id(tensor), tensor, PARAMETER, *_names(tensor))
        for _, each in self.held_by(optimizer):
            first, each.local_tensor.optimized = not each.local_tensor.optimized, True
            if not each.local_tensor.digest:
                self.prepare(each)
                self._take(each)
            self.before_update(optimizer, each, first)
            if first:
                each.local_tensor.state = self._state(each, optimizer.state.get(each.held, {}))
            self._read_gradient(each, step, FINAL)

    def _state(self, each: Tracked, state: dict[str, Any]) -> dict[str, str | float]:
        found: dict[str, str | float] = {}
        for key, value in state.items():
            if isinstance(value, torch.Tensor) and value.shape == each.held.shape and key != "step":
                if (values := each.part_of(value, self.whole)) is not None:
                    with tensors.unobserved():
                        found[key] = reading.keep_values(values)
            elif isinstance(number := _plain(value), int | float):
                found[key] = number
        return found

    def read_gradients(self, step: StepLog, stage: str) -> None:
        for each in self.parameters():
            self._read_gradient(each, step, stage)

    def _read_gradient(self, each: Tracked, step: StepLog, stage: str) -> None:
        tensor, found = each.held, step.stages.setdefault(stage, {})
        gradient = tensor.grad
        each.had_gradient |= gradient is not None
        if gradient is None and not each.original:
            found |= {view: np.zeros_like(last) for view, last in each.last.items()}
            return
        if reading.is_dtensor(gradient) and not self.whole:
            pending = [placement.is_partial() for placement in gradient.placements]
            pairs = zip(gradient.placements, tensor.placements, strict=True)
            if any(a != b and not (a.is_partial() and b.is_replicate()) for a, b in pairs):
                return
            if any(pending):
                ranks = reading.peers(gradient, pending)
                averaged = any(p.is_partial("avg") for p in gradient.placements)
                weight = 1 / len(ranks) if averaged else 1
                step.partial[stage, each.local_tensor.number] = ranks, weight
        found |= self._sketches(each, each.part_of(gradient, self.whole))

    def parameters(self) -> list[Tracked]:
        return [each for each in self.tracked.values() if each.local_tensor.kind == PARAMETER]

    def have_moved(self) -> bool:
        """Whether the program has updated them by hand since this was last asked."""
        moved = False
        for each in self.parameters():
            if (values := each.values()) is not None:
                before, each.mark = each.mark, reading.sketch(values).tobytes()
                moved |= bool(before) and before != each.mark
        return moved

    def read_changes(self, step: StepLog) -> None:
        for each in self.tracked.values():
            if each.local_tensor.digest:
                now = self._sketches(each, each.values(self.whole))
                for view, sketch in now.items():
                    step.changes[view] = sketch - each.last[view]
                    step.lengths[view] = length_of(sketch)
                each.last |= now

    def finish(self) -> None:
        """Leave in the log only what is a weight."""
        self.take_first_values()
        declared = self.has_optimizer or any(
            isinstance(each.held, torch.nn.Parameter) and each.had_gradient
            for each in self.parameters()
        )
        for each in self.tracked.values():
            is_parameter = isinstance(each.held, torch.nn.Parameter)
            trained = each.local_tensor.optimized or (
                each.had_gradient and (is_parameter or not declared)
            )
            if each.local_tensor.digest and (trained or not each.loose):
                self.log.local_tensors[each.local_tensor.number] = each.local_tensor
        self.tracked.clear()
        self.by_held.clear()


def _plain(value: Any) -> Any:
    if isinstance(value, tuple) and all(isinstance(item, float) for item in value):
        return value
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value.item()
    return value if isinstance(value, float) or type(value) is int else None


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
