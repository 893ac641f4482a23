"""Follows what happens to the gradients between backward and the optimizer's step."""

import sys
from typing import Any

import torch

from rankbook._features.audit.on_rank.weights import Weights
from rankbook._features.audit.records import CLIP, RAW, SCALE, UNCLIPPED, WRITE, Edit, Factor, Log
from rankbook._rank import stacks
from rankbook._rank.compat import functions, tensors

_DIVISIONS, _PRODUCTS = ("div", "truediv", "true_divide"), ("mul", "rmul", "multiply")
MAX_EDITS = 64


class Gradients:
    def __init__(self, log: Log, weights: Weights) -> None:
        self.log, self.weights = log, weights
        # By the address of its storage, from backward until the step: the tensors with a gradient.
        self.storages: dict[int, set[int]] = {}
        self.clipping = False

    def computed(self) -> None:
        """A backward pass has ended."""
        step = self.log.steps[-1]
        self.weights.read_gradients(step, RAW)
        self.storages, self.clipping = {}, False
        for each in self.weights.parameters():
            self._hold(each.held.grad, {each.local_tensor.number})

    def _hold(self, gradient: Any, numbers: set[int]) -> None:
        if gradient is not None and (address := _address(gradient)):
            self.storages.setdefault(address, set()).update(numbers)

    def numbers(self, given: list[torch.Tensor]) -> set[int]:
        return {n for tensor in given for n in self.storages.get(_address(tensor), ())}

    def before(self, name: str, given: list[torch.Tensor], written: list[torch.Tensor]) -> None:
        if "norm" in name and not self.clipping and self.numbers(given):
            self.clipping, step = True, self.log.steps[-1]
            step.places["clip"] = stacks.place(sys._getframe())
            # A program may take a norm on one rank alone, where nothing can be gathered.
            if stacks.enclosing(sys._getframe(), functions.CLIPPING):
                self.weights.read_gradients(step, UNCLIPPED)
        if written and "zero" not in name:
            scales = any(word in name for word in (*_DIVISIONS, *_PRODUCTS))
            in_clip = stacks.enclosing(sys._getframe(), functions.CLIPPING)
            by_norm = self.clipping and len(given) > len(written)
            role = CLIP if in_clip or (scales and by_norm) else SCALE if scales else WRITE
            self.edit(role, self.numbers(written))

    def scaling(self, name: str, args: Any, in_graph: bool) -> None:
        """An operator is about to work on a loss or a gradient."""
        plain = name.strip("_").removeprefix("foreach_").removeprefix("i")
        factors = self.log.steps[-1].factors
        by_number = len(args) == 2 and type(args[1]) in (int, float)
        if by_number and plain in (*_DIVISIONS, *_PRODUCTS) and len(factors) < MAX_EDITS:
            place = stacks.place(sys._getframe())
            if (new := Factor(place, args[1], plain in _DIVISIONS, not in_graph)) not in factors:
                factors.append(new)

    def assigned(self, tensor: torch.Tensor, gradient: Any) -> None:
        """`p.grad /= 2` assigns the tensor that it has just changed."""
        if gradient is not None and not self.numbers([gradient]):
            numbers = {
                each.local_tensor.number for each in self.weights.by_held.get(id(tensor), ())
            }
            self._hold(gradient, numbers)
            self.edit(WRITE, numbers)

    def edit(self, role: str, numbers: set[int]) -> None:
        edits, place = self.log.steps[-1].edits, stacks.place(sys._getframe())
        if known := [each for each in edits if each[:2] == (place, role)]:
            known[0].numbers.update(numbers)
        elif numbers and len(edits) < MAX_EDITS:
            edits.append(Edit(place, role, numbers))


def _address(tensor: torch.Tensor) -> int:
    return tensors.storage_address(tensors.local_part(tensor))
