"""Small copies of tensors, for drawing."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from rankbook._core.records import Snapshot
from rankbook._rank.compat.tensors import as_given, unobserved

MAX_ELEMENTS = 2048
MAX_TENSORS = 64
_WIDER = {"bfloat16": torch.float32, "complex32": torch.complex64}


def dtype_name(tensor: torch.Tensor) -> str:
    return _name(tensor.dtype)


@cache
def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def snapshots(tensors: list[torch.Tensor]) -> list[Snapshot]:
    return copies(tensors, wait=True)()


def copies(tensors: list[torch.Tensor], wait: bool = False) -> Callable[[], list[Snapshot]]:
    """Copy now, and read on the call. Unless told to `wait`, a device's copy is only queued."""
    with unobserved():
        parts = [_copy(as_given(tensor), wait) for tensor in tensors[:MAX_TENSORS]]

    more = len(tensors) - len(parts)

    def read() -> list[Snapshot]:
        with unobserved():
            kept = [Snapshot(part.numpy().copy(), *about) for part, about in parts]
        if more:
            kept[-1]._more = more
        return kept

    return read


def _copy(tensor: torch.Tensor, wait: bool) -> tuple[torch.Tensor, tuple[Any, ...]]:
    shape, dtype = tuple(tensor.shape), dtype_name(tensor)
    corner = list(shape)
    while math.prod(corner) > MAX_ELEMENTS:
        longest = corner.index(max(corner))
        corner[longest] = 1 << (corner[longest] - 1).bit_length() - 1
    part = tensor.detach()
    if part.layout != torch.strided:
        part = part.to_sparse()
        for dim, size in enumerate(corner):
            part = part.narrow_copy(dim, 0, size)
        part = part.to_dense()
    part = part[tuple(slice(size) for size in corner)]
    if part.is_quantized:
        part = part.dequantize()
    if dtype in _WIDER or dtype.startswith("float8"):
        part = part.to(_WIDER.get(dtype, torch.float32))
    # `numpy(force=True)` would wait for the device with the GIL held.
    part = part.resolve_conj().resolve_neg().to("cpu", non_blocking=not wait, copy=True)
    return part, (shape, dtype, tuple(corner) != shape)
