"""How tensors lie in memory, and which of them share it."""

import ctypes
from typing import Any

import torch

from rankbook._rank.compat import tensors


def contents(tensor: torch.Tensor) -> bytes:
    with tensors.plain_functions():
        if tensor.is_cpu and tensor.is_contiguous() and (start := tensor.data_ptr()):
            return ctypes.string_at(start, tensor.nbytes)
    with tensors.unobserved():
        return tensor.detach().reshape(-1).view(torch.uint8).numpy().tobytes()


def views(result: Any, tensor: torch.Tensor) -> list[torch.Tensor]:
    with tensors.plain_functions():
        return [
            leaf
            for leaf in tensors.leaves(result)
            if isinstance(leaf, torch.Tensor) and tensors.has_storage(leaf)
            if tensors.has_storage(tensor) and leaf.untyped_storage() is tensor.untyped_storage()
        ]


def layout(tensor: torch.Tensor) -> str | None:
    """'' if contiguous, the order of dimensions if merely permuted, None if there are gaps."""
    if tensor.layout != torch.strided or tensor.is_contiguous():
        return ""
    dims = [dim for dim in range(tensor.dim()) if tensor.size(dim) > 1]
    order, expected = sorted(dims, key=tensor.stride), 1
    for dim in order:
        if tensor.stride(dim) != expected:
            return None
        expected *= tensor.size(dim)
    return str(order)


def overlap(outputs: list[torch.Tensor]) -> bool:
    # Views with gaps may interleave without touching, so only their first elements count.
    spans = []
    for tensor in outputs:
        if tensor.layout is torch.strided and (size := tensor.nbytes):
            start = tensor.data_ptr()
            spans.append((start, start + (size if tensor.is_contiguous() or layout(tensor) else 1)))
    reached = 0
    for start, end in sorted(spans):
        if start < reached:
            return True
        reached = end
    return False
