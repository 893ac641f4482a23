"""The process groups of a recorded job or a plan, which torch creates without rankbook."""

import weakref
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from rankbook._core.devices import BACKENDS, Backend
from rankbook._core.protocol import Group
from rankbook._rank.compat import world


@dataclass(slots=True, eq=False)
class PlainGroup:
    group: Group
    rank: int
    backends: dict[str, str]
    pairs_apart: bool
    templates: dict[object, Any] = field(default_factory=dict)

    def backend(self, device: str) -> Backend:
        """An unknown backend is assumed to work like the usual one for its device."""
        kind = device.partition(":")[0]
        like = BACKENDS["gloo" if kind == "cpu" else "nccl"]
        return BACKENDS.get(self.backends.get(kind, ""), like)


class PlainGroups:
    def __init__(self) -> None:
        # A reference would put off a group's destruction, and move it to another thread.
        self.known: weakref.WeakKeyDictionary[Any, PlainGroup | None] = weakref.WeakKeyDictionary()
        # How often the default group has been destroyed, after which torch uses names again.
        self.generation = 0

    @property
    def suffix(self) -> str:
        return f" ({self.generation + 1})" if self.generation else ""

    def of(self, handle: dist.ProcessGroup) -> PlainGroup | None:
        """None for a group whose calls are not recorded."""
        try:
            return self.known[handle]
        except KeyError:
            return self.known.setdefault(handle, self._learn(handle))

    def _learn(self, handle: dist.ProcessGroup) -> PlainGroup | None:
        if handle not in world.registered():
            return None
        config = dist.get_backend_config(handle)
        name = world.DEFAULT if handle is dist.group.WORLD else handle.group_name
        members = tuple(dist.get_process_group_ranks(handle))
        group = Group(name + self.suffix, members, config, None, handle.group_desc)
        backends = dict(part.split(":") for part in config.split(","))
        together = {kind for row in BACKENDS.values() for kind in row.one_communicator}
        classes = {type(backend).__name__ for backend in world.backends(handle)}
        apart = not (handle.bound_device_id or classes & together)
        return PlainGroup(group, dist.get_rank(), backends, apart)
