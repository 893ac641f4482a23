"""How tensors lie in memory, and which of them share it."""

import ctypes
import inspect
from types import FrameType
from typing import Any

import torch

from rankbook._rank import stacks
from rankbook._rank.compat import tensors


def contents(tensor: torch.Tensor) -> bytes:
    with tensors.plain_functions():
        if tensor.is_cpu and layout(tensor) == "" and (start := tensor.data_ptr()):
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
            spans.append((start, start + (1 if layout(tensor) is None else size)))
    reached = 0
    for start, end in sorted(spans):
        if start < reached:
            return True
        reached = end
    return False


def in_scope(frame: FrameType) -> list[torch.Tensor]:
    """The tensors that the user's innermost frame names, and their gradients."""
    if (user := stacks.user_frame(frame)) is None:
        return []
    scope = user.f_globals
    values = [scope[name] for name in user.f_code.co_names if name in scope]
    if (own := user.f_locals) is not scope:
        values += own.values()
        if type(own) is dict and user.f_code.co_flags & inspect.CO_OPTIMIZED:
            # Before Python 3.13 this is a copy, which would keep the function's tensors alive.
            own.clear()
    named = []
    for value in values:
        if isinstance(value, torch.Tensor):
            named.append(value)
            if tensors.is_leaf(value) and (gradient := value.grad) is not None:
                named.append(gradient)
    return named


def within(candidates: list[torch.Tensor], wholes: list[torch.Tensor]) -> list[torch.Tensor]:
    """The other candidates that lie entirely inside one of `wholes`."""
    given = {*map(id, wholes)}
    parts = [part for part in candidates if id(part) not in given and tensors.has_storage(part)]
    spans = [
        (whole.data_ptr(), whole.data_ptr() + whole.nbytes)
        for whole in (wholes if parts else ())
        if tensors.has_storage(whole) and whole.is_contiguous()
    ]
    return [
        part
        for part in parts
        if part.numel() and part.is_contiguous()
        if any(start <= part.data_ptr() <= end - part.nbytes for start, end in spans)
    ]
