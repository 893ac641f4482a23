"""Jobs that move the user's values between a rank and the notebook."""

from __future__ import annotations

import numbers
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh

from rankbook._core import wire
from rankbook._core.records import Snapshot
from rankbook._features.show.on_rank.variables import mesh_view, shard_view
from rankbook._rank.snapshots import snapshots

if TYPE_CHECKING:
    from rankbook._features.show.shards import MeshView, ShardView

MAX_POINTS = 2000
_OF_THE_RANK = ("torch", "dist", "rank", "world_size", "local_rank", "device")


class _Missing:
    """The expression's name is not defined on this rank."""


def _evaluate(namespace: dict[str, Any], expression: str) -> Any:
    try:
        return eval(expression.strip(), namespace)
    except NameError:
        return _Missing


def pull(namespace: dict[str, Any], expression: str) -> wire.Packed | None:
    value = _evaluate(namespace, expression)
    if isinstance(value, torch.nn.parallel.DistributedDataParallel):
        raise TypeError(
            f"A DDP model belongs to its process group. Pull `{expression}.module` instead."
        )
    return None if value is _Missing else wire.dumps(value)


def push(namespace: dict[str, Any], name: str, data: wire.Packed) -> None:
    names = {key: namespace[key] for key in _OF_THE_RANK if key in namespace}
    namespace[name] = wire.loads(data, {"device": "cpu"} | names)


def view(
    namespace: dict[str, Any], expression: str
) -> list[Snapshot] | tuple[list[int], list[float]] | MeshView | ShardView | None:
    """Snapshots of tensors, the points of a list of numbers, a mesh, or a DTensor's shard."""
    value = _evaluate(namespace, expression)
    if value is _Missing:
        return None
    if isinstance(value, DeviceMesh):
        return mesh_view(value)
    # Asked of the object, because importing DTensor takes a second.
    if isinstance(value, torch.Tensor) and hasattr(value, "placements"):
        return shard_view(value)
    items = list(value) if isinstance(value, list | tuple) else [value]
    if isinstance(value, list | tuple) and all(map(_is_number, items)):
        return _points([float(item.detach() if torch.is_tensor(item) else item) for item in items])
    tensors = []
    for item in items:
        if not isinstance(item, torch.Tensor | np.ndarray | numbers.Number | list | tuple):
            raise TypeError(
                f"`{expression}` holds a {type(item).__name__}. "
                "lab.show draws a tensor, a list of tensors, a list of numbers or a DeviceMesh."
            )
        tensor = item if isinstance(item, torch.Tensor) else torch.as_tensor(item)
        for unwrap in ("to_local", "trigger_wait"):
            tensor = getattr(tensor, unwrap)() if hasattr(tensor, unwrap) else tensor
        tensors.append(tensor)
    return snapshots(tensors)


def _is_number(item: Any) -> bool:
    if isinstance(item, torch.Tensor):
        return item.dim() == 0 and not item.is_complex()
    return isinstance(item, numbers.Real)


def _points(values: list[float]) -> tuple[list[int], list[float]]:
    """Thinned to each stretch's lowest and highest value, so that spikes stay."""
    if len(values) <= MAX_POINTS:
        return list(range(len(values))), values
    array, kept = np.array(values), {0, len(values) - 1}
    for stretch in np.array_split(np.arange(len(values)), MAX_POINTS // 2):
        kept |= {int(stretch[array[stretch].argmin()]), int(stretch[array[stretch].argmax()])}
    return sorted(kept), [values[index] for index in sorted(kept)]
