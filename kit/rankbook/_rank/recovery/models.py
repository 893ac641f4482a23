"""Keeps track of what each cell does with models and optimizers, in case it fails."""

import functools
import sys
import traceback
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from rankbook._core.protocol import Outcome
from rankbook._rank import events, stacks
from rankbook._rank.compat import functions, tensors
from rankbook._rank.compat.models import parallel, reducers
from rankbook._rank.recovery import steps
from rankbook._rank.recovery.suspects import state_of
from rankbook._rank.watch.watcher import Watcher

# The functions of torch's in which a model or a pipeline's schedule is `self`.
_PASSES = {functions.MODULE_CALL, "forward", "step", "eval"}
_SHARDING = ("torch.distributed.fsdp", "torch.distributed.pipelining")


@dataclass
class _Tracked:
    key: tuple[Any, ...]
    members: tuple[int, ...]
    place: tuple[str, int]


class Models:
    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher
        self.ddp: weakref.WeakKeyDictionary[Any, _Tracked] = weakref.WeakKeyDictionary()
        self.steps = steps.StepCounts(watcher)
        # The job of the last cell, and the marks of the DDP models and optimizers before it.
        self.job = 0
        self._marks: weakref.WeakKeyDictionary[Any, object] = weakref.WeakKeyDictionary()
        # Until the next repair: the ids of the modules and schedules inside which a cell failed.
        self.midway: set[int] = set()
        # The last cell failed while gradients were being computed or sent.
        self.in_backward = False
        # In the last cell, the device made a step after a model's call that was then aborted.
        self.tainted = False
        # The libraries that made calls in the last cell.
        self.libraries: set[str] = set()

    def install(self) -> None:
        events.ddp_init.subscribe(lambda args, _: functools.partial(self._track, args[0]))
        self.steps.install()
        parallel.watch_builtin_hooks()

    def _track(self, model: Any, result: object) -> None:
        watcher = self.watcher
        if result is not events.RAISED and (known := watcher.groups.known.get(model.process_group)):
            # Members wrap a model at the same point of their group's sequence of calls.
            key = (watcher.guard.epoch, known.group.name, watcher.counts[known.channel])
            self.ddp[model] = _Tracked(key, known.group.members, stacks.place(sys._getframe()))

    def begin_cell(self, job: int, namespace: dict[str, Any]) -> None:
        self.job, self.in_backward, self.tainted = job, False, False
        self.steps.begin_cell()
        kinds = torch.optim.Optimizer, DistributedDataParallel
        named = [value for value in list(namespace.values()) if issubclass(type(value), kinds)]
        owners = {*self.ddp, *self.steps.tallies, *named}
        self._marks = weakref.WeakKeyDictionary({owner: _mark(owner) for owner in owners})

    def used(self, owner: Any) -> bool:
        """Whether the last cell made or used this DDP model or optimizer."""
        tally = self.steps.tallies.get(owner)
        return bool(tally and tally.steps) or self._marks.get(owner) != _mark(owner)

    def note_failure(self, error: BaseException) -> None:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            code = frame.f_code
            if code.co_name == functions.BACKWARD:
                self.in_backward = True
            elif code.co_name in _PASSES and stacks.owner(code.co_filename) != "user":
                self.midway.add(id(frame.f_locals.get("self")))

    def end_cell(self, outcome: Outcome) -> bool:
        """Whether a failure of the cell, on any rank, calls for a look at this rank's models."""
        owners = {*self.ddp, *self._marks}
        if outcome.raised or self.watcher.broken:
            lost = [call for call in outcome.calls if call.end is None]
            self.tainted = outcome.suspects is not None and any(
                call._via.library and call._step < self.watcher.step for call in lost
            )
            # DDP's C++ does not notice that a broadcast has failed, and goes on.
            if self.in_backward or any(call._via.library == "DDP" for call in lost):
                self.midway |= {id(owner) for owner in owners if self.used(owner)}
        shards = any(name in sys.modules for name in _SHARDING)
        self.libraries = {call._via.library for call in outcome.calls if call._via.library}
        return bool(
            self.watcher.step
            # A lab that does not watch knows no groups, and tracks no models.
            or (self.in_backward and (shards or not self.watcher.groups.known))
            or (shards and (self.midway or self.libraries))
            or any(id(owner) in self.midway or self.used(owner) for owner in owners)
        )


def _mark(owner: Any) -> object:
    """What changes when a DDP model makes a pass, or the gradients of either kind are written."""
    is_model = isinstance(owner, DistributedDataParallel)
    held = owner.parameters() if is_model else steps.parameters(owner)
    with tensors.plain_functions():
        gradients = [state_of(parameter.grad) for parameter in held]
    return gradients, is_model and reducers.progress(owner)
