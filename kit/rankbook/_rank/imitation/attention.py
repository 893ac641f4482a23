"""Attention on DTensors, for which torch has sharding rules only with a GPU's kernels."""

from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

ATTENTION = torch.nn.functional.scaled_dot_product_attention


def attend(query: Any, key: Any, value: Any, *args: Any, **options: Any) -> Any:
    if not hasattr(query, "placements"):
        return ATTENTION(query, key, value, *args, **options)
    mask = args[0] if args else options.get("attn_mask")
    if mask is None and all(_is_local(each, query.placements) for each in (query, key, value)):
        # As on a GPU, each rank attends with its own heads, and nothing is sent.
        local = ATTENTION(query.to_local(), key.to_local(), value.to_local(), *args, **options)
        return type(query).from_local(local, query.device_mesh, query.placements)
    with sdpa_kernel(SDPBackend.MATH):
        return ATTENTION(query, key, value, *args, **options)


def _is_local(tensor: Any, placements: Any) -> bool:
    """Whether it is sharded only in its batch or its heads, and evenly."""
    return getattr(tensor, "placements", None) == placements and all(
        each.is_replicate()
        or (each.is_shard() and each.dim < tensor.ndim - 2 and tensor.size(each.dim) % size == 0)
        for each, size in zip(placements, tensor.device_mesh.shape, strict=True)
    )
