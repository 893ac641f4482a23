"""Keeps track of DDP models and optimizer steps as they are made: scanning the heap is slow."""

import functools
import sys
import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

from rankbook._core.protocol import Replica
from rankbook._rank import stacks
from rankbook._rank.compat import parallel, tensors
from rankbook._rank.watch.watcher import Watcher

# Elements of each parameter that go into its checksum, evenly spaced.
SAMPLED = 1 << 14
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass
class _Tracked:
    key: tuple[Any, ...]
    members: tuple[int, ...]
    place: tuple[str, int]
    checksums: dict[str, int] = field(default_factory=dict)
    version: int = -1
    settled: bool = False


class Models:
    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher
        self.ddp: weakref.WeakKeyDictionary[Any, _Tracked] = weakref.WeakKeyDictionary()
        self.steps: Counter[int] = Counter()
        construct = DistributedDataParallel.__init__

        @functools.wraps(construct)
        def tracked(model: Any, *args: Any, **kwargs: Any) -> None:
            construct(model, *args, **kwargs)
            if known := watcher.groups.known.get(model.process_group):
                # Members wrap a model at the same point of their group's sequence of calls.
                key = (watcher.guard.epoch, known.group.name, watcher.counts[known.channel])
                self.ddp[model] = _Tracked(key, known.group.members, stacks.place(sys._getframe()))

        def stepped(optimizer: Any, *_: Any) -> None:
            if not torch.compiler.is_compiling():
                self.steps[id(optimizer)] += 1
                watcher.step = max(watcher.step, self.steps[id(optimizer)])

        DistributedDataParallel.__init__ = tracked  # type: ignore[method-assign, assignment]
        register_optimizer_step_post_hook(stepped)
        parallel.watch_builtin_hooks()

    def reset(self) -> None:
        """Bring every model back from the middle of an iteration."""
        for model in list(self.ddp):
            if model.process_group in self.watcher.groups.known:
                parallel.reset_ddp(model)
        parallel.reset_fsdp()

    def warning(self) -> str:
        doubtful = [
            tracked
            for model, tracked in list(self.ddp.items())
            if model.static_graph and not tracked.settled and parallel.has_run_backward(model)
        ]
        for tracked in doubtful:
            tracked.settled = True
        text = "If the static_graph DDP model was stopped in its first iteration, wrap it again."
        return text if doubtful else ""

    def settle(self) -> None:
        """A cell has run to its end, so no model is in the middle of its first iteration."""
        for model, tracked in list(self.ddp.items()):
            tracked.settled = tracked.settled or parallel.has_run_backward(model)

    def replicas(self, namespace: dict[str, Any]) -> list[Replica]:
        found = []
        for model, tracked in list(self.ddp.items()):
            if parallel.averages_elsewhere(model):
                continue
            parameters = {
                name: parameter
                for name, parameter in model.module.named_parameters()
                if name not in model.parameters_to_ignore and tensors.has_storage(parameter)
            }
            version = sum(map(tensors.version, parameters.values()))
            before = tracked.checksums
            # A write through `.data` leaves the version alone, so small models are always read.
            if version != tracked.version or self.watcher.seq or len(parameters) <= 64:
                tracked.checksums, tracked.version = _checksums(parameters), version
            name = next((name for name, value in namespace.items() if value is model), "")
            changed = tracked.checksums != before
            found.append(
                Replica(
                    tracked.key, tracked.members, name, *tracked.place, changed, tracked.checksums
                )
            )
        return found


def _checksums(parameters: dict[str, torch.Tensor]) -> dict[str, int]:
    """Sums of bit patterns: exact, and the same in any order of addition."""
    sums = []
    with tensors.unobserved():
        for parameter in parameters.values():
            values = torch.view_as_real(parameter) if parameter.is_complex() else parameter
            # An odd stride does not fall into step with the rows.
            values = values.detach().reshape(-1)[:: values.numel() // SAMPLED | 1]
            sums.append(values.view(_INTEGERS[values.element_size()]).sum())
        return {name: int(total) for name, total in zip(parameters, sums, strict=True)}
