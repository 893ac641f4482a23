"""Counts each optimizer's steps in a cell."""

import weakref
from dataclasses import dataclass
from typing import Any

import torch

from rankbook._rank import events
from rankbook._rank.compat import tensors
from rankbook._rank.recovery.suspects import state_of
from rankbook._rank.watch.pending_call import Stopped
from rankbook._rank.watch.watcher import Watcher


@dataclass
class Tally:
    steps: int = 0
    # The watcher's progress at the last step, and whether that had grown since the step before.
    progress: int = 0
    communicated: bool = False
    # The `last_gradient` that the last step used.
    gradient: object = None


def parameters(optimizer: Any) -> list[torch.Tensor]:
    groups = vars(optimizer).get("param_groups", ())
    return [parameter for group in groups for parameter in group["params"]]


def last_gradient(optimizer: Any) -> object:
    """The state of the gradient that a backward pass is likely to write first."""
    for group in reversed(vars(optimizer).get("param_groups", ())):
        for parameter in reversed(group["params"]):
            if parameter.grad is not None:
                return state_of(parameter.grad)
    return None


class StepCounts:
    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher
        self.tallies: weakref.WeakKeyDictionary[Any, Tally] = weakref.WeakKeyDictionary()
        # The ids of the optimizers that are in a step. One may call another.
        self.under_way: set[int] = set()
        # The cell's steps by the id of each group's first parameter, which outlives an optimizer.
        self.by_parameter: dict[int, int] = {}
        self._stop_after = False

    def install(self) -> None:
        events.before_step.subscribe(self._before)
        events.after_step.subscribe(self._after)

    def begin_cell(self) -> None:
        self.under_way, self.by_parameter, self._stop_after = set(), {}, False
        for tally in self.tallies.values():
            tally.steps = 0

    def stop_after_step(self) -> bool:
        """False if no step is under way."""
        self._stop_after = bool(self.under_way)
        return self._stop_after

    def _before(self, optimizer: Any, *_: Any) -> None:
        self.under_way.add(id(optimizer))

    def _after(self, optimizer: Any, *_: Any) -> None:
        watcher, tally = self.watcher, self.tallies.setdefault(optimizer, Tally())
        tally.steps += 1
        for group in vars(optimizer).get("param_groups", ()):
            self.by_parameter |= dict.fromkeys(map(id, group["params"][:1]), tally.steps)
        tally.communicated, tally.progress = watcher.progress > tally.progress, watcher.progress
        with tensors.plain_functions():
            tally.gradient = last_gradient(optimizer)
        watcher.step = max(watcher.step, tally.steps)
        self.under_way.discard(id(optimizer))
        if self._stop_after and not self.under_way:
            self._stop_after = False
            raise Stopped
