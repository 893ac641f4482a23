"""How tensors lie in memory, and which of them share it."""

import ctypes
import inspect
import itertools
from types import FrameType
from typing import Any

import torch

from rankbook._rank import stacks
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


def with_views(
    frame: FrameType,
    inputs: list[torch.Tensor],
    outputs: list[torch.Tensor],
    kinds: tuple[type, ...],
) -> list[tuple[torch.Tensor, bool]]:
    """A call's tensors and the views inside them, each with whether it belongs to the outputs.

    Views of these `kinds` are looked for among the tensors that the user's innermost frame names,
    and their gradients.
    """
    named = []
    if (user := stacks.user_frame(frame)) is not None:
        scope = user.f_globals
        values = [*map(scope.get, user.f_code.co_names)]
        if (own := user.f_locals) is not scope:
            values += own.values()
            if type(own) is dict and user.f_code.co_flags & inspect.CO_OPTIMIZED:
                # Before Python 3.13 this is a copy, which would keep the function's tensors alive.
                own.clear()
        for value in values:
            if isinstance(value, torch.Tensor):
                named.append(value)
                try:
                    if value.is_leaf and (gradient := value.grad) is not None:
                        named.append(gradient)
                except RuntimeError:  # See `tensors.is_leaf`.
                    continue
    found: list[tuple[torch.Tensor, bool]] = []
    for wholes, written in ((inputs, False), (outputs, True)):
        given = {*map(id, wholes)}
        found += zip(wholes, itertools.repeat(written))
        for part in named if wholes else ():
            if type(part) in kinds and id(part) not in given and _lies_within(part, wholes):
                found += [(part, written)]
    return found


def _lies_within(part: torch.Tensor, wholes: list[torch.Tensor]) -> bool:
    try:
        start = part.data_ptr()
        for whole in wholes if start else ():
            offset = start - whole.data_ptr()
            if 0 <= offset <= whole.nbytes - part.nbytes and whole.is_contiguous():
                return part.is_contiguous()
    except RuntimeError:  # It has no storage.
        pass
    return False
