"""Has torch take a GPU's paths in a plan, where those differ from the CPU's in memory or calls."""

import importlib
import math
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.backends import cuda

from rankbook._rank.compat.patches import FOREACH, patch

_aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)
# The widest head that flash attention takes.
_FLASH_WIDTH = 256
# The DTensors that one call of a foreach operator is given.
_BATCH = 4


def use_fake_backend() -> None:
    """For every process group, whichever backend the code names."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")
    make = torch.distributed.distributed_c10d._new_process_group_helper

    def helper(size: int, rank: int, ranks: Any, _: Any, *args: Any, **kwargs: Any) -> Any:
        kwargs |= {"backend_options": None, "device_id": None}
        return make(size, rank, ranks, torch.distributed.Backend("fake"), *args, **kwargs)

    patch("torch.distributed.distributed_c10d", "_new_process_group_helper", helper)


@cache
def follow_gpus() -> torch.library.Library:
    """The kernels last as long as the result, which the cache keeps."""
    for module in ("optim.optimizer", "distributed.tensor"):
        importlib.import_module(f"torch.{module}")
    optimizers = importlib.import_module("torch.optim.optimizer")
    patch("optimizers", "_get_foreach_kernels_supported_devices", lambda: ["cpu"], optimizers)
    for module in ("_collective_utils", "placement_types"):
        patch(f"torch.distributed.tensor.{module}", "shard_dim_alltoall", _all_to_all)
    for name in FOREACH.split():
        patch("torch", name, _in_batches(getattr(torch, name)))
    library = torch.library.Library("aten", "IMPL")
    for operator, kernel in COMPOSITES.items():
        library.impl(operator, kernel, "AutogradCPU")
    return library


def _in_batches(operator: Callable[..., Any]) -> Callable[..., Any]:
    """DTensor's first call of an operator takes time with the square of the list's length.

    Short lists of one shape are answered from its cache. All results are still alive together.
    """

    def batched(*args: Any, **kwargs: Any) -> Any:
        first = args[0] if args and isinstance(args[0], list | tuple) else ()
        # A tensor among the arguments may hold a scalar for each.
        scalars = any(torch.is_tensor(arg) and arg.dim() for arg in args)
        if len(first) <= 8 * _BATCH or not hasattr(first[0], "placements") or scalars:
            return operator(*args, **kwargs)
        alike: dict[object, list[int]] = defaultdict(list)
        for number, tensor in enumerate(first):
            alike[tensor.shape, getattr(tensor, "placements", None)].append(number)
        results: dict[int, Any] = {}
        for numbers in alike.values():
            for batch in (numbers[n : n + _BATCH] for n in range(0, len(numbers), _BATCH)):
                given = ([a[n] for n in batch] if isinstance(a, list | tuple) else a for a in args)
                results.update(zip(batch, operator(*given, **kwargs) or (), strict=False))
        return tuple(results[number] for number in sorted(results)) or None

    return batched


def _all_to_all(tensor: torch.Tensor, gathered: int, sharded: int, mesh: Any, dim: int) -> Any:
    """On a CPU mesh, DTensor would gather the whole tensor."""
    name = mesh.get_group(dim).group_name
    return torch.ops._dtensor.shard_dim_alltoall(tensor, gathered, sharded, name)


def _dropout(tensor: torch.Tensor, p: float, train: bool) -> Any:
    """A GPU keeps a mask of one byte an element, and the CPU one of floats."""
    if not 0 <= p <= 1:
        raise RuntimeError(f"dropout probability has to be between 0 and 1, but got {p}")
    if not (train and p and tensor.numel()):
        return tensor
    return tensor * 0 if p == 1 else _aten.native_dropout(tensor, p, train)[0]


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """The first fused kernel that takes these inputs and that `sdpa_kernel` allows."""
    mask, inputs = attn_mask, (query, key, value)
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -math.inf)
    dense = all(t.dim() == 4 and len(t) == len(query) and t.stride(-1) == 1 for t in inputs)
    same_heads = dense and query.size(1) == key.size(1) == value.size(1)
    half = dense and query.dtype in _HALVES and (same_heads or enable_gqa)
    narrow = query.size(-1) == value.size(-1) <= _FLASH_WIDTH
    if half and narrow and mask is None and cuda.flash_sdp_enabled():
        flash = _aten._scaled_dot_product_flash_attention
        return flash(*inputs, dropout_p, is_causal, scale=scale)[0]
    if same_heads and query.dtype != torch.float64 and cuda.mem_efficient_sdp_enabled():
        kernel = _aten._scaled_dot_product_efficient_attention
    elif half and cuda.cudnn_sdp_enabled():
        kernel = _aten._scaled_dot_product_cudnn_attention
    else:
        options = {"scale": scale, "enable_gqa": enable_gqa}
        plain = _aten._scaled_dot_product_attention_math
        return plain(*inputs, mask, dropout_p, is_causal, **options)[0]
    bias = None if mask is None else mask.expand(*query.shape[:3], key.size(2))
    trains = torch.is_grad_enabled() and any(t.requires_grad for t in inputs)
    return kernel(*inputs, bias, trains, dropout_p, is_causal, scale=scale)[0]


# torch chooses these operators' kernels by the device, in C++, before any mode sees them.
COMPOSITES: dict[Any, Any] = {
    _aten.scaled_dot_product_attention.default: _attention,
    _aten.dropout.default: _dropout,
}
