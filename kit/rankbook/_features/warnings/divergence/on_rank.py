"""Takes checksums of each DDP or DTensor model's parameters when a cell ends."""

import contextlib
import sys
import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import Module

from rankbook._core.protocol import Raised
from rankbook._features.warnings.divergence import Replica
from rankbook._rank import checksums, stacks
from rankbook._rank.agent import Agent
from rankbook._rank.compat import tensors
from rankbook._rank.compat.models import parallel
from rankbook._rank.observer import Observer
from rankbook._rank.watch import modules

Parameters = dict[str, torch.Tensor]


@dataclass
class _MeshModel:
    place: tuple[str, int]
    before: Parameters
    dimensions: dict[Any, str]
    # A model may be found among the variables, in a cell that leaves it alone.
    idle: bool
    version: int = -1
    last: dict[str, int] = field(default_factory=dict)
    routed: set[str] = field(default_factory=set)


class Replicas(Observer):
    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        # By model: the sum of its parameters' versions, and their checksums.
        self.last: weakref.WeakKeyDictionary[Any, tuple[int, dict[str, int]]] = (
            weakref.WeakKeyDictionary()
        )
        self.meshed: weakref.WeakKeyDictionary[Module, _MeshModel] = weakref.WeakKeyDictionary()
        modules.listeners.append(self._found)

    def rebuilt(self) -> None:
        # If the failed cell could not read them, the next must not be blamed for its changes.
        self.record(None, readable=bool(self.agent.streams))

    def record(self, raised: Raised | None, readable: bool) -> list[Replica]:
        agent, found = self.agent, []
        if not (readable and (agent.models.ddp or self.meshed)):
            return []
        for model, tracked in list(agent.models.ddp.items()):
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
                sums = checksums.read(parameters)
            self.last[model] = version, sums
            name = next((name for name, value in agent.namespace.items() if value is model), "")
            found.append(
                Replica(tracked.key, tracked.members, name, *tracked.place, sums != before, sums)
            )
        return found + self._along_meshes()

    def _found(self, model: Module) -> None:
        """A model is first seen in its first forward pass, which is before it is trained."""
        if "torch.distributed.tensor" not in sys.modules or model in self.meshed:
            return
        parameters = dict(modules.named_parameters(model))
        if dimensions := _dimensions(parameters):
            place = stacks.outermost_place(sys._getframe())
            idle = {*model.modules()}.isdisjoint(modules._running(sys._getframe()))
            self.meshed[model] = _MeshModel(
                place, checksums.queue(_locals(parameters)), dimensions, idle
            )

    def _along_meshes(self) -> list[Replica]:
        agent, found = self.agent, []
        # An all_to_all of the user's own routes tokens to experts, which start equal and diverge.
        routed = (
            {
                c.group
                for c in agent.watcher.calls
                if c.op == "all_to_all" and c._via.library != "DTensor"
            }
            if self.meshed
            else set()
        )
        for model, met in list(self.meshed.items()):
            parameters = dict(modules.named_parameters(model))
            version = sum(map(tensors.version, parameters.values()))
            if version == met.version and not agent.watcher.seq:
                continue
            if _dimensions(parameters) != met.dimensions:
                # Its groups were destroyed, or it was sharded again.
                del self.meshed[model]
                continue
            sums = checksums.read(_locals(parameters))
            if met.idle and not met.last:
                met.last = {name: int(total) for name, total in met.before.items()}
            changed, met.version, met.last = sums != met.last, version, sums
            met.routed |= routed
            name = next((name for name, value in agent.namespace.items() if value is model), "")
            for handle, dimension in met.dimensions.items():
                if known := agent.groups.known.get(handle):
                    group = known.group
                    declared, implied = _copies(parameters, handle, group.members, met.before)
                    implied = {} if group.name in met.routed else implied
                    own = {key: sums[key] for key in sums if key in declared or key in implied}
                    key = group.name, group.members, name, met.place, tuple(own)
                    where = group.members, name, *met.place
                    found.append(Replica(key, *where, changed, own, dimension, implied))
        return found


def _locals(parameters: Parameters) -> Parameters:
    parts = {name: tensors.local_part(parameter) for name, parameter in parameters.items()}
    return {name: part for name, part in parts.items() if tensors.has_storage(part)}


def _placements(parameter: Any) -> dict[Any, Any]:
    """By process group. A plain tensor has none."""
    if (mesh := getattr(parameter, "device_mesh", None)) is None or not mesh.get_coordinate():
        return {}
    return dict(zip(mesh.get_all_groups(), parameter.placements, strict=True))


def _dimensions(parameters: Parameters) -> dict[Any, str]:
    used: dict[Any, None] = dict.fromkeys(
        getattr(p, "device_mesh", None) for p in parameters.values()
    )
    with contextlib.suppress(RuntimeError):  # A group has been destroyed.
        return {
            handle: mesh.mesh_dim_names[at] if mesh.mesh_dim_names else f"mesh dimension {at}"
            for mesh in used
            if mesh is not None and mesh.get_coordinate()
            for at, handle in enumerate(mesh.get_all_groups())
            if handle.size() > 1
        }
    return {}


def _copies(
    parameters: Parameters, handle: Any, members: tuple[int, ...], before: Parameters
) -> tuple[set[str], dict[str, int]]:
    """The parameters that are declared to be equal in a group, and those implied to be.

    The zero bias of a layer that was sharded by hand starts equal too. So a parameter counts only
    if all started equal in the largest module around it that has no DTensor over the group.
    """
    placed = {name: _placements(parameter) for name, parameter in parameters.items()}
    over = [name for name, own in placed.items() if handle in own]
    declared = {name for name in over if placed[name][handle].is_replicate()}
    mixed = {".".join(name.split(".")[:n]) for name in over for n in range(name.count(".") + 1)}
    parts: dict[str, list[str]] = defaultdict(list)
    for name, own in placed.items():
        shared = {rank for group in own for rank in dist.get_process_group_ranks(group)}
        if name in before and len(shared & {*members}) < 2:
            prefixes = [".".join(name.split(".")[: n + 1]) for n in range(name.count(".") + 1)]
            parts[next(prefix for prefix in prefixes if prefix not in mixed)].append(name)
    totals = {part: hash(tuple(int(before[n]) for n in names)) for part, names in parts.items()}
    return declared, {name: totals[part] for part, names in parts.items() for name in names}
