"""Takes checksums of each DDP model's parameters when a cell ends."""

import weakref
from typing import Any

import torch

from rankbook._core.feature import Observer
from rankbook._core.protocol import Raised
from rankbook._features.warnings.divergence import Replica
from rankbook._rank.agent import Agent
from rankbook._rank.compat import parallel, tensors

# Elements of each parameter that go into its checksum, evenly spaced.
SAMPLED = 1 << 14
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Replicas(Observer):
    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        # By model: the sum of its parameters' versions, and their checksums.
        self.last: weakref.WeakKeyDictionary[Any, tuple[int, dict[str, int]]] = (
            weakref.WeakKeyDictionary()
        )

    def rebuilt(self) -> None:
        # If the failed cell could not read them, the next must not be blamed for its changes.
        self.record(None, readable=bool(self.agent.streams))

    def record(self, raised: Raised | None, readable: bool) -> list[Replica]:
        agent, found = self.agent, []
        for model, tracked in list(agent.models.ddp.items()) if readable else ():
            if parallel.averages_elsewhere(model):
                continue
            parameters = {
                name: parameter
                for name, parameter in model.module.named_parameters()
                if name not in model.parameters_to_ignore and tensors.has_storage(parameter)
            }
            version = sum(map(tensors.version, parameters.values()))
            old_version, before = self.last.get(model, (-1, {}))
            sums = before
            # A write through `.data` leaves the version alone, so small models are always read.
            if version != old_version or agent.watcher.seq or len(parameters) <= 64:
                sums = _checksums(parameters)
            self.last[model] = version, sums
            name = next((name for name, value in agent.namespace.items() if value is model), "")
            found.append(
                Replica(tracked.key, tracked.members, name, *tracked.place, sums != before, sums)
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
