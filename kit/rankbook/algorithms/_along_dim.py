"""all_gather and reduce_scatter along any dim.

torch's own work along dim 0. So move `dim` to the front, make the call, and move it back. Moving it
back makes a view, not a copy, which is why it may be done before the data has arrived.
"""

import torch.distributed as dist
from torch import Tensor

from rankbook.algorithms._peers import Group, place

# torch 2.13 renamed these two, and warns at the old names.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def all_gather(
    tensor: Tensor, dim: int = 0, *, group: Group = None, async_op: bool = True
) -> tuple[Tensor, dist.Work | None]:
    """Join every rank's tensor along `dim`, in rank order.

    Returns the new tensor and the work handle. The tensor's contents are undefined until
    `work.wait()`; with `async_op=False` they are ready and the handle is None.
    """
    _, ranks = place("all_gather", group)
    mine = _dim_first("all_gather", tensor, dim)
    joined = mine.new_empty(len(mine) * ranks, *mine.shape[1:])
    work = _all_gather(joined, mine, group=group, async_op=async_op)
    return joined.movedim(0, dim), work


def reduce_scatter(
    tensor: Tensor,
    dim: int = 0,
    *,
    op: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM,
    group: Group = None,
    async_op: bool = True,
) -> tuple[Tensor, dist.Work | None]:
    """Reduce the ranks' tensors, split the result along `dim`, and give the i-th rank chunk i.

    Returns the new tensor and the work handle, as `all_gather` does.
    """
    _, ranks = place("reduce_scatter", group)
    mine = _dim_first("reduce_scatter", tensor, dim)
    size, spare = divmod(len(mine), ranks)
    if spare:
        nearest = " or ".join(str(n * ranks) for n in (size, size + 1) if n)
        raise ValueError(
            f"reduce_scatter splits dim {dim} among {ranks} ranks, but its size is {len(mine)}. "
            f"Try {nearest}."
        )
    chunk = mine.new_empty(size, *mine.shape[1:])
    work = _reduce_scatter(chunk, mine, op=op, group=group, async_op=async_op)
    return chunk.movedim(0, dim), work


def _dim_first(name: str, tensor: Tensor, dim: int) -> Tensor:
    if not tensor.ndim:
        raise ValueError(f"{name} works along a dim, but this tensor has none. Try .reshape(1).")
    if not -tensor.ndim <= dim < tensor.ndim:
        raise ValueError(
            f"{name} got dim {dim} for a tensor of shape {list(tensor.shape)}. "
            f"Try a dim from {-tensor.ndim} to {tensor.ndim - 1}."
        )
    return tensor.detach().movedim(dim, 0).contiguous()
