"""The process groups of a recorded job, which the kit has had no part in making."""

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from rankbook._core.devices import BACKENDS, Backend
from rankbook._core.protocol import Group
from rankbook._rank.compat import world


@dataclass(slots=True, eq=False)
class Known:
    group: Group
    rank: int
    backends: dict[str, str]
    pairs_apart: bool
    forms: dict[object, Any] = field(default_factory=dict)

    def backend(self, device: str) -> Backend:
        """One that the kit does not know is taken to work as the usual one on its device."""
        kind = device.partition(":")[0]
        like = BACKENDS["gloo" if kind == "cpu" else "nccl"]
        return BACKENDS.get(self.backends.get(kind, ""), like)


class Groups:
    def __init__(self) -> None:
        # A reference would put off a group's destruction, and move it to another thread.
        self.known: weakref.WeakKeyDictionary[Any, Known | None] = weakref.WeakKeyDictionary()
        # How often the default group has been destroyed, after which torch uses names again.
        self.generation = 0

    def name(self, name: str) -> str:
        return f"{name} ({self.generation + 1})" if self.generation else name

    def of(self, handle: dist.ProcessGroup) -> Known | None:
        """None for a group whose calls are not recorded."""
        try:
            return self.known[handle]
        except KeyError:
            return self.known.setdefault(handle, self._learn(handle))

    def _learn(self, handle: dist.ProcessGroup) -> Known | None:
        if handle not in world.registered():
            return None
        config = dist.get_backend_config(handle)
        name = world.DEFAULT if handle is dist.group.WORLD else handle.group_name
        members = tuple(dist.get_process_group_ranks(handle))
        group = Group(self.name(name), members, config, None, handle.group_desc)
        backends = dict(part.split(":") for part in config.split(","))
        together = {kind for row in BACKENDS.values() for kind in row.one_communicator}
        classes = {type(backend).__name__ for backend in world.backends(handle)}
        apart = not (handle.bound_device_id or classes & together)
        return Known(group, dist.get_rank(), backends, apart)
