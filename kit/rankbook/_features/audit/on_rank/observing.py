"""Notes what passes through a step's forward passes: inputs, outputs and random draws."""

import sys
import weakref
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from rankbook._features.audit.on_rank import reading
from rankbook._features.audit.records import DRAW, INPUT, REPLICA, Log, Observation, TensorSummary
from rankbook._rank import stacks
from rankbook._rank.compat import tensors

MAX_SEEN, MAX_CALLS = 4096, 16
_BUILDERS = {"__init__", "reset_parameters", "_init_weights", "init_weights"}


class Observing:
    def __init__(self, log: Log, whole: bool) -> None:
        self.log, self.whole = log, whole
        self.begun = False
        self.draws: Any = WeakIdKeyDictionary()
        # An input has come in this step.
        self.entered = False
        # The tensor that was read last, with its version. A module often returns its last child's.
        self.last: tuple[weakref.ref[torch.Tensor], int, TensorSummary] | None = None
        # A collective of the program's own may write to a tensor at any time, and keep its version.
        self.trusts_versions = True

    def _read(self, tensor: torch.Tensor, values: torch.Tensor) -> TensorSummary:
        if not (self.trusts_versions and tensor.requires_grad and tensors.has_storage(tensor)):
            return reading.read(values)
        version = tensors.version(tensor)
        if not (self.last and self.last[0]() is tensor and self.last[1] == version):
            self.last = weakref.ref(tensor), version, reading.read(values)
        return self.last[2]

    def note(self, kind: str, key: tuple[Any, ...], label: str, tensor: Any, **more: Any) -> Any:
        """Returns its record, if the tensor can be read."""
        seen, training = self.log.steps[-1].seen, torch.is_grad_enabled()
        key = kind, training, *key
        values = reading.readable(tensor, self.whole and kind != REPLICA)
        if values is None or (key not in seen and len(seen) == MAX_SEEN):
            return None
        new = self._read(tensor, values)
        if kind != DRAW:
            self.log.eps = max(self.log.eps, reading.spacing(values))
        if (known := seen.get(key)) is None:
            where = stacks.place(sys._getframe()), tuple(values.shape)
            traits = values.is_floating_point(), training, self.begun
            known = seen[key] = Observation(kind, label, *where, new, *traits, **more)
        else:
            old = known.total
            sketch = old.sketch + new.sketch if old.sketch.shape == new.sketch.shape else old.sketch
            known.total = TensorSummary(sketch, old.moments + new.moments, old.size + new.size)
        if not self.log.updates and len(known.calls) < MAX_CALLS:
            known.calls.append(new)
        if kind == INPUT and values.numel() and len(known.rows) < reading.MAX_ROWS:
            known.rows += reading.rows(values)
        return known

    def inputs(self, name: str, data: list[torch.Tensor], target: bool = False) -> None:
        """Data that meets the model here."""
        place, training = stacks.place(sys._getframe()), torch.is_grad_enabled()
        first = training and not self.entered
        for number, tensor in enumerate(data):
            if tensor.numel() > (not first):
                self.note(INPUT, (place, name, number), name, tensor, first=first, target=target)
                self.entered |= training

    def drawn(self, name: str, tensor: Any, in_model: bool, after_backward: bool) -> None:
        """By a random function of torch's."""
        frames = [frame.f_code.co_name for frame in stacks.walk(sys._getframe())]
        if isinstance(tensor, torch.Tensor) and not (tensor.requires_grad or _BUILDERS & {*frames}):
            key = stacks.place(sys._getframe()), name, tensor.dim(), self.begun
            # Other draws choose or make data, which is compared where it enters the model.
            noise = tensor.is_floating_point() and (after_backward or tensor.numel() == 1)
            direct = in_model or (noise and self.begun)
            if seen := self.note(DRAW, key, name, tensor, direct=direct):
                self.draws[tensor] = seen

    def sliced(self, tensor: torch.Tensor) -> None:
        if seen := self.draws.get(tensor):
            seen.sliced = True

    def reshaped(self, tensor: torch.Tensor, result: torch.Tensor) -> None:
        if seen := self.draws.get(tensor):
            self.draws[result] = seen

    def replica(self, tensor: Any, label: str) -> None:
        """DTensor has just been told that the ranks along some dimensions hold the same."""
        along = [placement.is_replicate() for placement in tensor.placements]
        inside = tensor.device_mesh.get_coordinate() is not None
        if inside and len(members := reading.peers(tensor, along)) > 1:
            key = stacks.place(sys._getframe()), label, tuple(tensor.shape)
            self.note(REPLICA, key, label, tensor, members=members)
