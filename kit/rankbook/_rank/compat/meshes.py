"""Which dimension of a device mesh a process group is."""

import functools
import weakref
from typing import Any

from torch.distributed.device_mesh import DeviceMesh

from rankbook._core.protocol import Group
from rankbook._rank import events
from rankbook._rank.compat.patches import patch
from rankbook._rank.compat.tensors import hide_from_dynamo

# Oldest first. Meshes compare by value, so no weak set can hold them.
_meshes: weakref.WeakValueDictionary[int, DeviceMesh] = weakref.WeakValueDictionary()
_ddp_was_given = False


def watch() -> None:
    construct = DeviceMesh.__init__

    @functools.wraps(construct)
    def noting(mesh: DeviceMesh, *args: Any, **kwargs: Any) -> None:
        construct(mesh, *args, **kwargs)
        _meshes[id(mesh)] = mesh
        names.cache_clear()
        weakref.finalize(mesh, names.cache_clear).atexit = False

    hide_from_dynamo(noting)
    patch("torch.distributed.device_mesh.DeviceMesh", "__init__", noting)
    events.ddp_init.subscribe(
        lambda _, given: note_ddp(bool(given.get("process_group") or given.get("device_mesh")))
    )


@functools.cache
def names(group: str) -> tuple[str | None, ...]:
    """What the meshes that have a group call it, from the newest on, and each name once."""
    having = [m for m in list(_meshes.values()) if group in getattr(m, "_dim_group_names", ())]
    return (*dict.fromkeys(dimension(group, mesh) for mesh in having[::-1]),)


def serves_ddp() -> bool:
    """Whether the newest DDP model was given its group or its mesh, and so did not just take it."""
    return _ddp_was_given


def note_ddp(given: bool) -> None:
    global _ddp_was_given  # noqa: PLW0603
    _ddp_was_given = given


def made_for(group: Group) -> str | None:
    """torch describes a group that it makes for a mesh. A dimension of every rank gets none."""
    text = group.description
    return text[5:] if text.startswith("mesh_") and text != "mesh_default" else None


def dimension(group: str, mesh: DeviceMesh | None = None) -> str | None:
    """In `mesh`, or else in the newest mesh that has the group and names it."""
    if mesh is None:
        return next(filter(None, names(group)), None)
    groups, own = getattr(mesh, "_dim_group_names", ()), mesh.mesh_dim_names
    return own[groups.index(group)] if own and group in groups else None
