"""What `lab.show` draws of a variable: tensors, numbers, a mesh, or a DTensor's shard."""

from __future__ import annotations

import math
import numbers
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh

from rankbook._core.records import Snapshot
from rankbook._rank.snapshots import dtype_name, snapshots
from rankbook._rank.values import Missing, evaluate

if TYPE_CHECKING:
    from rankbook._features.show.shards import MeshView, ShardView

# Elements drawn, over all copies of the tensor.
MAX_CELLS = 1024
# Rows and columns of a tensor that is drawn whole, and of the excerpt of a larger one.
WHOLE, EXCERPT = (32, 32), (16, 8)

MAX_POINTS = 2000


def mesh_view(mesh: Any) -> MeshView:
    return {
        "device": mesh.device_type,
        "names": tuple(mesh.mesh_dim_names or (f"dim {dim}" for dim in range(mesh.ndim))),
        "sizes": tuple(mesh.mesh.shape),
        "ranks": tuple(mesh.mesh.flatten().tolist()),
    }


def shard_view(tensor: Any) -> ShardView:
    mesh, shape = mesh_view(tensor.device_mesh), tuple(tensor.shape)
    placements = list(zip(tensor.placements, mesh["sizes"], strict=True))
    copies = math.prod(size for placement, size in placements if not hasattr(placement, "dim"))
    counts = _counts(shape, MAX_CELLS // copies)
    view: ShardView = {
        "mesh": mesh,
        "shape": shape,
        "dtype": dtype_name(tensor),
        "placements": tuple(_describe(placement, len(shape)) for placement, _ in placements),
        "drawn": tuple(_drawn(shape, dim, count, placements) for dim, count in enumerate(counts)),
        "held": None,
        "values": None,
    }
    coordinate = tensor.device_mesh.get_coordinate()
    if coordinate is None:
        return view
    view["held"] = held = [_held(shape, dim, placements, coordinate) for dim in range(len(shape))]
    with torch.no_grad():
        local = tensor.to_local()
        local = local.trigger_wait() if hasattr(local, "trigger_wait") else local
    expected = [sum(map(len, runs)) for runs in held]
    if list(local.shape) != expected and (local.numel() or math.prod(expected)):
        raise ValueError(
            f"A DTensor of shape {list(shape)} with these placements has a shard of shape "
            f"{expected} here, but this rank holds {list(local.shape)}. If the shards are uneven, "
            "give DTensor.from_local the whole tensor's `shape` and `stride`."
        )
    if local.numel() and not local.is_meta:
        picks = [
            torch.tensor(_positions(runs, drawn), dtype=torch.long).view(-1, *[1] * later)
            for runs, drawn, later in zip(held, view["drawn"], range(len(shape))[::-1], strict=True)
        ]
        view["values"] = snapshots([local.detach()[tuple(picks)]])[0].values
    return view


def _describe(placement: Any, ndim: int) -> tuple[str, str]:
    """A placement's kind, and how users write it."""
    if hasattr(placement, "split_factor"):
        return "shard", f"strided Shard({placement.dim % ndim})"
    if hasattr(placement, "dim"):
        return "shard", f"Shard({placement.dim % ndim})"
    if placement.is_replicate():
        return "copy", "Replicate()"
    # Subclasses of Partial, such as that for norms, do more than their reduce op.
    plain = type(placement).__name__ == "Partial"
    return placement.reduce_op if plain else "other", repr(placement).lstrip("_")


def _counts(shape: tuple[int, ...], budget: int) -> list[int]:
    """How many indices of each dim to draw. The leading dims share the rows."""
    counts = list(shape)
    rows, columns = WHOLE
    while counts:
        height = math.prod(counts[:-1])
        if counts[-1] > columns:
            counts[-1] = EXCERPT[1]
        elif height > rows or math.prod(counts) > max(budget, 1):
            dim = counts.index(max(counts[:-1] if height > rows else counts))
            counts[dim] = 1 << (counts[dim] - 1).bit_length() - 1
        else:
            break
        rows, columns = EXCERPT
    return counts


def _held(shape: tuple[int, ...], dim: int, placements: Any, coordinate: Any) -> list[range]:
    """The runs of indices along `dim` that belong to the rank at `coordinate`."""
    runs = [range(shape[dim])]
    for (placement, parts), part in zip(placements, coordinate, strict=True):
        if _splits(placement, dim, len(shape)):
            # A strided shard takes its chunk from each of `split_factor` stretches.
            factor, whole = getattr(placement, "split_factor", 1), range(sum(map(len, runs)))
            chunks = [_chunk(_chunk(whole, factor, k), parts, part) for k in range(factor)]
            runs = [run for chunk in chunks for run in _take(runs, chunk)]
    return runs


def _splits(placement: Any, dim: int, ndim: int) -> bool:
    return getattr(placement, "dim", None) in (dim, dim - ndim)


def _chunk(whole: range, parts: int, part: int) -> range:
    """As `torch.chunk` cuts: equal parts, rounded up, until nothing is left."""
    size = -(-len(whole) // parts)
    return whole[part * size : (part + 1) * size]


def _take(runs: list[range], positions: range) -> list[range]:
    taken, offset = [], 0
    for run in runs:
        taken.append(run[max(positions.start - offset, 0) : max(positions.stop - offset, 0)])
        offset += len(run)
    return [run for run in taken if run]


def _drawn(shape: tuple[int, ...], dim: int, count: int, placements: Any) -> tuple[int, ...]:
    """About `count` indices along `dim`: the start of each run, so that every shard shows."""
    if count == shape[dim]:
        return tuple(range(count))
    choices = [range(n if _splits(p, dim, len(shape)) else 1) for p, n in placements]
    shards = [_held(shape, dim, placements, coordinate) for coordinate in product(*choices)]
    runs = sorted((run for shard in shards for run in shard), key=lambda run: run.start)
    runs = runs[: max(count, len(shards))]
    return tuple(index for run in runs for index in run[: max(1, count // len(runs))])


def _positions(runs: list[range], drawn: tuple[int, ...]) -> list[int]:
    """Where in the local tensor the drawn indices are."""
    positions, offset = [], 0
    for run in runs:
        positions += [offset + run.index(index) for index in drawn if index in run]
        offset += len(run)
    return positions


def view(
    namespace: dict[str, Any], expression: str
) -> list[Snapshot] | tuple[list[int], list[float]] | MeshView | ShardView | str | None:
    """Snapshots of tensors, the points of a list of numbers, a mesh, or a DTensor's shard.

    Words for a value that holds nothing, and None where the name is not defined.
    """
    value = evaluate(namespace, expression)
    if value is Missing:
        return None
    if value is None or (isinstance(value, list | tuple) and not value):
        return "None" if value is None else "empty"
    if isinstance(value, DeviceMesh):
        return mesh_view(value)
    # Asked of the object, because importing DTensor takes a second.
    if isinstance(value, torch.Tensor) and hasattr(value, "placements"):
        return shard_view(value)
    items = list(value) if isinstance(value, list | tuple) else [value]
    if isinstance(value, list | tuple) and all(map(_is_number, items)):
        return _points([float(item.detach() if torch.is_tensor(item) else item) for item in items])
    tensors = []
    for item in (torch.empty(0) if item is None else item for item in items):
        if not isinstance(item, torch.Tensor | np.ndarray | numbers.Number | list | tuple):
            raise TypeError(
                f"`{expression}` holds a {type(item).__name__}. "
                "lab.show draws a tensor, a list of tensors, a list of numbers or a DeviceMesh."
            )
        tensor = item if isinstance(item, torch.Tensor) else torch.as_tensor(item)
        for unwrap in ("to_local", "trigger_wait"):
            tensor = getattr(tensor, unwrap)() if hasattr(tensor, unwrap) else tensor
        tensors.append(tensor)
    kept = snapshots(tensors)
    for snapshot, item in zip(kept, items, strict=False):
        snapshot.dtype = "None" if item is None else snapshot.dtype
    return kept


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
