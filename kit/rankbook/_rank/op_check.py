"""Makes one op of the table, and checks its result."""

import math
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from rankbook._core.ops import Array, Given, Op

# Inputs repeat a pattern of this many elements, so the expected result is never computed in full.
_PERIOD = 61


def count_wrong(op: Op, scope: dict[str, Any], dtype: Any, count: int, device: torch.device) -> int:
    """Make the call once and compare with the table. The buffers stay in `scope`."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    scope.update(torch=torch, dist=dist, rank=rank, world_size=ranks)

    def tiled(pattern: Array) -> torch.Tensor:
        rows = torch.from_numpy(pattern).to(device, dtype)
        return rows.repeat(1, math.ceil(count / _PERIOD))[:, :count].contiguous().view(-1)

    # Sums stay below 128, so that every dtype holds them exactly.
    shape = ranks, ranks if op.splits else 1, _PERIOD
    patterns = np.random.default_rng(0).integers(max(127 // ranks, 1) + 1, size=shape)
    x = scope["x"] = tiled(patterns[rank])
    exec(op.code(ranks), scope)
    wrong = 0
    if (pattern := op.expected(Given(list(patterns)), rank)) is not None:
        expected, result = tiled(pattern), scope[op.result].reshape(-1)
        same_size = result.shape == expected.shape
        wrong = int(torch.count_nonzero(result != expected)) if same_size else len(expected)
    # Sums in place would otherwise grow with every call.
    x.zero_()
    return wrong
