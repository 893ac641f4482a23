"""Which dimension of a device mesh a process group is."""

import functools
import weakref
from typing import Any

from torch.distributed.device_mesh import DeviceMesh

from rankbook._core.protocol import Group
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

    hide_from_dynamo(noting)
    patch("torch.distributed.device_mesh.DeviceMesh", "__init__", noting)


def exist() -> bool:
    return bool(_meshes)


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


def dimension(group_name: str, mesh: DeviceMesh | None = None) -> str | None:
    """In `mesh`, or else in the newest mesh that has the group and names it."""
    for each in [mesh] if mesh else reversed(list(_meshes.values())):
        names = getattr(each, "_dim_group_names", ())
        if each.mesh_dim_names and group_name in names:
            return each.mesh_dim_names[names.index(group_name)]
    return None
