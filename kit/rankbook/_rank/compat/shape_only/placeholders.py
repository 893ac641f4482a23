"""Ordinary values for tensors that have none, and balanced choices where the data would choose.

A number is 1 unless more is known. Tests of it are worked out, so a loss is finite and below 3.
"""

import contextlib
import math
from typing import Any

import torch

from rankbook._rank.compat.shape_only.storage import (
    INTEGERS,
    Placeholder,
    Shape,
    allocate,
    guess,
    is_known,
    mapped,
    storages,
)

_FILLS = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "zero_": 0}
_FILLS |= {"ones": 1, "ones_like": 1, "new_ones": 1}
_FILLS_WITH_ARGUMENT = {"full": 1, "full_like": 1, "fill_": 1, "new_full": 2}
_REDUCTIONS = {"any", "all", "max", "min", "amax", "amin", "mean"}
_COPIES = {"_to_copy", "clone", "cat", "stack", "repeat", "index", "index_select", "gather"}
# Each gives positions along a dimension. By name: which argument that is, and its default.
_CHOICES = {"argmax": (1, None), "argmin": (1, None), "max": (1, None), "min": (1, None)}
_CHOICES |= {"topk": (2, -1), "sort": (1, -1), "multinomial": (9, -1)}  # type: ignore[dict-item]
# Their results' shapes, or the sizes that code takes from them, depend on how the data is routed.
ROUTING = {"nonzero", "masked_select", "bincount", "histc", "_grouped_mm"}


def is_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def explicit(tensor: torch.Tensor) -> Placeholder | None:
    """None for a tensor that has values, or the default placeholder."""
    return next((getattr(each, "shape_only", None) for each in storages(tensor)), None)


def placeholder(tensor: torch.Tensor) -> Placeholder:
    """For a tensor with values, its first."""
    if is_known(tensor):
        return Placeholder(tensor[(0,) * tensor.dim()].item() if tensor.numel() else 0)
    return explicit(tensor) or Placeholder(tensor.dtype != torch.bool, tensor.dim() > 0)


def filled(tensor: torch.Tensor, size: tuple[int, ...]) -> torch.Tensor:
    """It takes the memory of one element."""
    return torch.tensor(placeholder(tensor).value, device="cpu").to(tensor.dtype).expand(size)


def of_result(
    func: Any, args: Any, kwargs: dict[str, Any], given: list[torch.Tensor], result: torch.Tensor
) -> Placeholder | None:
    """None leaves the default, as for all floats that come from weights or data."""
    name, floats = func.overloadpacket.__name__, is_float(result.dtype)
    if name in _FILLS or name in _FILLS_WITH_ARGUMENT:
        value = _FILLS[name] if name in _FILLS else args[_FILLS_WITH_ARGUMENT[name]]
        if floats and result.numel() > 1:
            return None
        return placeholder(value) if isinstance(value, torch.Tensor) else Placeholder(value)
    given = given[1:] if name == "copy_" else given
    held = (each for tensor in given for each in storages(tensor))
    unknown = (each.shape_only for each in held if hasattr(each, "shape_only"))
    if not given or (floats and not (next(unknown, None) and all(unknown))):
        return None
    if name in _COPIES or name == "copy_":
        return placeholder(given[0])
    if name in _REDUCTIONS and len(given) == 1:
        return Placeholder(placeholder(given[0]).value)
    if name in ("sum", "count_nonzero"):
        return Placeholder(placeholder(given[0]).value * given[0].numel() / (result.numel() or 1))
    if name in ("scatter", "scatter_") and not floats:
        # As in one_hot.
        return Placeholder(min(given[1].numel() / (result.numel() or 1), 1))
    if torch.Tag.pointwise in func.tags:

        def small(value: Any) -> Any:
            is_tensor = isinstance(value, torch.Tensor)
            return filled(value, (1,) * value.dim()).clone() if is_tensor else value

        with contextlib.suppress(RuntimeError, AttributeError):
            value = func(*mapped(small, args), **{k: small(v) for k, v in kwargs.items()}).item()
            if not isinstance(value, complex) and math.isfinite(value):
                return Placeholder(value, any(placeholder(tensor).mixed for tensor in given))
    return None


def with_balanced_choices(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
    """Where scores would choose, as a router's do, the rows choose each position in turn."""
    if (name := func.overloadpacket.__name__) not in _CHOICES or not is_float(args[0].dtype):
        return result
    chosen = result[1] if isinstance(result, tuple) else result
    place, default = _CHOICES[name]
    dim = args[place] if place < len(args) else kwargs.get("dim", default)
    if is_float(chosen.dtype) or not isinstance(dim, int) or not 0 < chosen.nbytes <= INTEGERS:
        return result
    if "out" in func._overloadname or not (scores := args[0]).dim():
        return result
    options, each = scores.size(dim), chosen.size(dim) if chosen.dim() == scores.dim() else 1
    rows = torch.arange(chosen.numel() // each, device="cpu")[:, None]
    turns = (rows * (each if each < options else 1) + torch.arange(each, device="cpu")) % options
    if chosen.dim() == scores.dim():
        turns = turns.view(chosen.movedim(dim, -1).shape).movedim(-1, dim).contiguous()
    turns = guess(turns.view(chosen.shape))
    return (result[0], turns) if isinstance(result, tuple) else turns


def positions(mask: torch.Tensor) -> torch.Tensor:
    """As `nonzero`. A test of real data is taken to hold for every second element."""
    if is_known(mask):
        return mask.nonzero()
    value, mixed = placeholder(mask)
    count = math.ceil(mask.numel() * (value if 0 < value < 1 else 0.5 if mixed else bool(value)))
    shape = Shape((count, mask.dim()), (mask.dim(), 1), torch.int64)
    if shape.nbytes > INTEGERS or not mask.dim():
        return allocate(shape)
    flat = torch.arange(count, device="cpu") * mask.numel() // max(count, 1)
    return guess(torch.stack(torch.unravel_index(flat, mask.shape), 1))


def read(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """For an operator whose result, or its shape, needs values. None if they cannot be made up."""
    name, first = func.overloadpacket.__name__, args[0]
    if name in ("_local_scalar_dense", "equal", "allclose"):
        sizes = {arg.shape for arg in args if isinstance(arg, torch.Tensor)}
        small = [filled(arg, ()) if isinstance(arg, torch.Tensor) else arg for arg in args]
        return func(*small, **kwargs) if name != "equal" or len(sizes) == 1 else False
    if name == "nonzero" and not kwargs:
        return positions(first)
    if name == "masked_select":
        mask = args[1].expand(torch.broadcast_shapes(first.shape, args[1].shape))
        return allocate(Shape((len(positions(mask)),), (1,), first.dtype))
    if name == "bincount":
        bins = max(args[2] if len(args) > 2 else 0, 1)
        if is_known(first):
            bins = len(first.bincount(minlength=bins))
        if len(args) > 1 and args[1] is not None:
            return allocate(Shape((bins,), (1,), args[1].dtype))
        return guess((torch.arange(bins, 0, -1, device="cpu") + first.numel() - 1) // bins)
    if name == "repeat_interleave" and first.nbytes <= INTEGERS:
        return guess(func(filled(first, tuple(first.shape)).contiguous(), **kwargs))
    return None
