"""Notes what passes through a step's forward passes: inputs, outputs and random draws."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from rankbook._features.audit.on_rank import reading
from rankbook._features.audit.records import DRAW, INPUT, REPLICA, Log, Observation
from rankbook._rank import stacks
from rankbook._rank.compat import tensors

MAX_SEEN = 4096
_BUILDERS = {"__init__", "reset_parameters", "_init_weights", "init_weights"}


def tensors_in(value: Any, depth: int = 3) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if not depth or not isinstance(value, tuple | list | Mapping):
        return []
    items = value.values() if isinstance(value, Mapping) else value
    return [tensor for item in items for tensor in tensors_in(item, depth - 1)]


def _mark(storages: Any, found: list[torch.Tensor]) -> None:
    for tensor in filter(tensors.has_storage, found):
        storages[tensor.untyped_storage()] = True


def _has(storages: Any, tensor: torch.Tensor) -> bool:
    return tensors.has_storage(tensor) and tensor.untyped_storage() in storages


class Observing:
    def __init__(self, log: Log, device: torch.device, whole: bool) -> None:
        self.log, self.device, self.whole = log, device, whole
        self.begun = False
        self.draws: Any = WeakIdKeyDictionary()
        self.generators = self._generators()
        # The storages of what is no data: other ranks sent it, or the model computed it.
        self.received: Any = WeakIdKeyDictionary()
        self.computed: Any = WeakIdKeyDictionary()
        # An input has come in this step.
        self.entered = False

    def receive(self, found: list[torch.Tensor]) -> None:
        _mark(self.received, found)

    def follow(self, name: str, given: list[torch.Tensor], made: list[torch.Tensor]) -> None:
        """An operator has run outside the model."""
        if not (given and made) or name.endswith(("_like", "_as")) or name.startswith("new_"):
            return
        if self.received and any(_has(self.received, each) for each in given):
            _mark(self.received, made)
        elif all(not tensors.is_leaf(each) or _has(self.computed, each) for each in given):
            _mark(self.computed, [each for each in made if not each.requires_grad])

    def note(self, kind: str, key: tuple[Any, ...], label: str, tensor: Any, **more: Any) -> Any:
        """Returns its record, if the tensor can be read."""
        seen, training = self.log.steps[-1].seen, torch.is_grad_enabled()
        key = kind, training, *key
        values = reading.readable(tensor, self.whole and kind != REPLICA)
        if values is None or (key not in seen and len(seen) == MAX_SEEN):
            return None
        sketch, moments = reading.sketch(values), reading.moments(values)
        if kind != DRAW:
            self.log.eps = max(self.log.eps, reading.spacing(values))
        if (known := seen.get(key)) is None:
            where = stacks.place(sys._getframe()), tuple(values.shape)
            traits = values.is_floating_point(), training, self.begun
            known = Observation(
                kind, label, *where, sketch, moments, values.numel(), *traits, **more
            )
            seen[key] = known
        else:
            known.moments, known.count = known.moments + moments, known.count + values.numel()
            if sketch.shape == known.sketch.shape:
                known.sketch = known.sketch + sketch
        if kind == INPUT and values.numel() and len(known.rows) < reading.MAX_ROWS:
            known.rows += reading.rows(values)
        return known

    def inputs(self, name: str, given: list[torch.Tensor], target: bool = False) -> None:
        """Data that meets the model here. What came from another stage or expert is none."""
        place, training = stacks.place(sys._getframe()), torch.is_grad_enabled()
        first = training and not self.entered
        for number, tensor in enumerate(given):
            is_data = not (_has(self.received, tensor) or _has(self.computed, tensor))
            if tensor.dim() and tensor.numel() > (not first) and is_data:
                self.note(INPUT, (place, name, number), name, tensor, first=first, target=target)
                self.entered |= training

    def drawn(self, name: str, tensor: Any) -> None:
        """By a random function of torch's."""
        frames = [frame.f_code.co_name for frame in stacks.walk(sys._getframe())]
        if isinstance(tensor, torch.Tensor) and not (tensor.requires_grad or _BUILDERS & {*frames}):
            key = stacks.place(sys._getframe()), name, tensor.dim(), self.begun
            if seen := self.note(DRAW, key, name, tensor, source="noise"):
                self.draws[tensor] = seen
        self.has_drawn()

    def sliced(self, tensor: torch.Tensor) -> None:
        if seen := self.draws.get(tensor):
            seen.sliced = True

    def reshaped(self, tensor: torch.Tensor, result: torch.Tensor) -> None:
        if seen := self.draws.get(tensor):
            self.draws[result] = seen

    def has_drawn(self) -> bool:
        """Since this was last asked."""
        before, self.generators = self.generators, self._generators()
        return before != self.generators

    def _generators(self) -> bytes:
        state = torch.get_rng_state().numpy().tobytes()
        if self.device.type == "cpu":
            return state
        module = torch.get_device_module(self.device.type)
        return state + bytes(module.get_rng_state(self.device).numpy())

    def replica(self, tensor: Any, label: str) -> None:
        """DTensor has just been told that the ranks along some dimensions hold the same."""
        along = [placement.is_replicate() for placement in tensor.placements]
        inside = tensor.device_mesh.get_coordinate() is not None
        if inside and len(members := reading.peers(tensor, along)) > 1:
            key = stacks.place(sys._getframe()), label, tuple(tensor.shape)
            self.note(REPLICA, key, label, tensor, members=members)
