"""Small copies of tensors, for drawing."""

import math
from functools import cache

import torch

from rankbook._engine.internals.tensors import as_given, unobserved
from rankbook._records import Snapshot

MAX_ELEMENTS = 2048
MAX_TENSORS = 64
_WIDER = {"bfloat16": torch.float32, "complex32": torch.complex64}


def dtype_name(tensor: torch.Tensor) -> str:
    return _name(tensor.dtype)


@cache
def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def snapshots(tensors: list[torch.Tensor]) -> list[Snapshot]:
    with unobserved():
        return [_snapshot(as_given(tensor)) for tensor in tensors[:MAX_TENSORS]]


def _snapshot(tensor: torch.Tensor) -> Snapshot:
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
    return Snapshot(part.numpy(force=True).copy(), shape, dtype, tuple(corner) != shape)
