"""Keeps track of DDP models and optimizer steps as they are made: scanning the heap is slow."""

import functools
import sys
import weakref
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

from rankbook._rank import stacks
from rankbook._rank.compat import meshes, parallel
from rankbook._rank.compat.patches import patch
from rankbook._rank.watch.watcher import Watcher


@dataclass
class _Tracked:
    key: tuple[Any, ...]
    members: tuple[int, ...]
    place: tuple[str, int]
    settled: bool = False


class Models:
    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher
        self.ddp: weakref.WeakKeyDictionary[Any, _Tracked] = weakref.WeakKeyDictionary()
        self.steps: Counter[int] = Counter()

    def install(self) -> None:
        watcher, construct = self.watcher, DistributedDataParallel.__init__

        @functools.wraps(construct)
        def tracked(model: Any, *args: Any, **kwargs: Any) -> None:
            meshes.note_ddp(bool(kwargs.get("process_group") or kwargs.get("device_mesh")))
            construct(model, *args, **kwargs)
            if known := watcher.groups.known.get(model.process_group):
                # Members wrap a model at the same point of their group's sequence of calls.
                key = (watcher.guard.epoch, known.group.name, watcher.counts[known.channel])
                self.ddp[model] = _Tracked(key, known.group.members, stacks.place(sys._getframe()))

        def stepped(optimizer: Any, *_: Any) -> None:
            if not torch.compiler.is_compiling():
                self.steps[id(optimizer)] += 1
                watcher.step = max(watcher.step, self.steps[id(optimizer)])

        patch("torch.nn.parallel.DistributedDataParallel", "__init__", tracked)
        register_optimizer_step_post_hook(stepped)
        parallel.watch_builtin_hooks()

    def reset(self) -> list[str]:
        """Bring every model back from the middle of an iteration. Returns remarks on any left."""
        for model in list(self.ddp):
            if model.process_group in self.watcher.groups.known:
                parallel.reset_ddp(model)
        remarks = []
        if not parallel.reset_fsdp():
            remarks.append("Shard any FSDP2 model again: this torch cannot reset one.")
        doubtful = [
            tracked
            for model, tracked in list(self.ddp.items())
            if model.static_graph and not tracked.settled and parallel.has_run_backward(model)
        ]
        for tracked in doubtful:
            tracked.settled = True
        text = "If the static_graph DDP model was stopped in its first iteration, wrap it again."
        return [*remarks, text] if doubtful else remarks

    def settle(self) -> None:
        """A cell has run to its end, so no model is in the middle of its first iteration."""
        for model, tracked in list(self.ddp.items()):
            tracked.settled = tracked.settled or parallel.has_run_backward(model)
