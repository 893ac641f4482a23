"""Makes a model raise when it is used, once a rank that held a part of it has been replaced."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from rankbook._core.text import ranks_label
from rankbook._rank.compat.models import fsdp1, fsdp2, pipelines
from rankbook._rank.recovery import inventory, refusals
from rankbook._rank.recovery.groups import Groups

# In the store: the rank of every process that has joined the lab, in order.
_JOINED = "joined"
_WRAP = (
    "Its `.module` still has this rank's parameters. Build the module on the new rank, and wrap it "
    "in DistributedDataParallel again on all ranks, which copies rank 0's parameters to the "
    "others. If rank 0 is the new one, first send it another rank's state_dict."
)
_SHARD = "Its shards there are lost. Build the model again on all ranks, and load a checkpoint."
_STAGE = "Its stage there is lost. Build the stages and the schedule again on all ranks."


class Orphans:
    def __init__(self, groups: Groups) -> None:
        self.groups = groups
        self._announced = False
        # How many processes had joined when this rank last looked.
        self._seen: int | None = None

    def announce(self) -> None:
        """Before the groups are built, so that every peer knows of this process afterwards."""
        if not self._announced:
            store: Any = self.groups.store
            store.append(_JOINED, f"{self.groups.spec['rank']} ")
            self._announced = True

    def refuse(self, namespace: dict[str, Any]) -> list[str]:
        """After the groups were built. Returns a remark if any model has lost a rank."""
        joined = [*map(int, self.groups.store.get(_JOINED).split())]
        new = set() if self._seen is None else {*joined[self._seen :]}
        self._seen = len(joined)
        if not new:
            return []
        found, lost = inventory.take(namespace), list[Any]()

        def message(owner: Any, members: Callable[[Any], set[int]], advice: str) -> str:
            # Its group may have been destroyed, and then torch raises.
            with contextlib.suppress(AttributeError, KeyError, RuntimeError, ValueError):
                if gone := members(owner) & new:
                    lost.append(owner)
                    return (
                        f"This model cannot be used any more, because it was built with a process "
                        f"that has been replaced since ({ranks_label(gone)}). {advice}"
                    )
            return ""

        for model in found.ddp:
            if text := message(model, _ddp_members, _WRAP):
                refusals.refuse(model, text)
                refusals.refuse_old_graphs(model, refusals.accumulators(_trainable(model)))
        for module in found.modules:
            if text := message(module, _shard_holders, _SHARD):
                refusals.refuse(module, text)
        for schedule in found.schedules:
            if text := message(schedule, pipelines.members, _STAGE):
                refusals.refuse(schedule, text)
        remark = (
            f"A model that included {ranks_label(new)} now raises when it is used. "
            "Build it again on all ranks."
        )
        return [remark] if any(map(found.name, lost)) else []


def _trainable(model: Any) -> list[Any]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _ddp_members(model: Any) -> set[int]:
    return {*dist.get_process_group_ranks(model.process_group)}


def _shard_holders(module: Any) -> set[int]:
    for library in (fsdp1, fsdp2):
        if library.is_sharded(module):
            return {*library.members(module)}
    own = [getattr(each, "device_mesh", None) for each in module.parameters(recurse=False)]
    return {rank for mesh in own if mesh is not None for rank in mesh.mesh.flatten().tolist()}
