"""Take a value apart into tensors and plain values that ranks can compare one by one."""

import enum
import inspect
import random
import re
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from rankbook._rank.values import is_dtensor

MOST_LEAVES = 20_000
_STANDARD = sys.stdlib_module_names
_PLAIN = (type(None), bool, int, float, complex, str, bytes)


class Skipped(NamedTuple):
    reason: str


class Shard(NamedTuple):
    """A part of a DTensor, and the ranks that hold the same part."""

    tensor: torch.Tensor
    copies: list[int]


SHARDED = Skipped("sharded, so meant to differ")
# A plain value other than a float is its `repr`.
Leaf = torch.Tensor | Shard | float | str | Skipped


def leaves(value: Any) -> dict[str, Leaf]:
    """By path, such as "0.weight" or "state[0].exp_avg". The path of the value itself is ""."""
    found: dict[str, Leaf] = {}
    for count, (path, leaf) in enumerate(_walk(value, "", ())):
        if count == MOST_LEAVES:
            raise ValueError(f"it holds more than {MOST_LEAVES:,} values; compare a part of it")
        # The keys "a.b" and "a" then "b" spell the same path.
        name = path.removeprefix(".")
        while name in found:
            name += "'"
        found[name] = leaf
    return found


def _walk(value: Any, path: str, parents: tuple[int, ...]) -> Iterator[tuple[str, Leaf]]:
    if id(value) in parents:
        return
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        yield path, _dense(value)
    elif type(value) is float:
        yield path, value
    elif isinstance(value, (*_PLAIN, enum.Enum)) or inspect.isclass(value):
        yield path, repr(value)
    elif isinstance(value, set | frozenset):
        yield path, "{" + ", ".join(sorted(map(repr, value))) + "}"
    elif (numbers := _numbers(value)) is not None:
        yield path, numbers
    elif parts := _parts(value):
        for step, part in parts:
            yield from _walk(part, path + step, (*parents, id(value)))
    elif re.search(r" at 0x[0-9a-fA-F]+", text := repr(value)):
        yield path, Skipped(f"a {type(value).__name__} has no contents to compare")
    else:
        yield path, text


def _dense(tensor: torch.Tensor) -> Leaf:
    if is_dtensor(tensor):
        return _distributed(tensor)
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        return Skipped("it has no data yet")
    return tensor.dequantize() if tensor.is_quantized else tensor.detach()


def _distributed(tensor: Any) -> Leaf:
    local = _dense(tensor.detach().to_local())
    replicated = [placement.is_replicate() for placement in tensor.placements]
    if all(replicated) or not isinstance(local, torch.Tensor):
        return local
    if (place := tensor.device_mesh.get_coordinate()) is None:
        return SHARDED
    along = tuple(slice(None) if whole else n for whole, n in zip(replicated, place, strict=True))
    copies = sorted(tensor.device_mesh.mesh[along].flatten().tolist())
    return Shard(local, copies) if len(copies) > 1 else SHARDED


def _numbers(value: Any) -> torch.Tensor | None:
    """An array or a list of numbers as one tensor."""
    if isinstance(value, list | tuple | deque):
        if {type(item) for item in value} not in ({int}, {float}, {int, float}):
            return None
    elif isinstance(value, torch.Tensor) or not hasattr(value, "__array__"):
        return None
    array = np.asarray(value)
    if array.dtype.kind not in "biufc":
        return None
    # torch takes neither read-only memory nor negative strides.
    usable = array.flags.writeable and min(array.strides, default=0) >= 0
    return torch.from_numpy(array if usable else array.copy())


def _parts(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, torch.Tensor):
        sparse = value.detach().to_sparse_coo().coalesce()
        value = {"shape": str(value.shape), "indices": sparse.indices(), "values": sparse.values()}
    elif isinstance(value, torch.Generator):
        value = {"state": value.get_state()}
    elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        value = {"state": value.getstate()}
    elif inspect.ismodule(value) or inspect.isroutine(value):
        return []
    elif callable(getattr(value, "state_dict", None)):
        value = _state_of(value)
    elif hasattr(value, "__array__"):
        return [("", np.asarray(value).tolist())]
    if isinstance(value, list | tuple | deque):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    items = value if isinstance(value, Mapping) else _attributes(value)
    return [(f".{key}" if isinstance(key, str) else f"[{key!r}]", items[key]) for key in items]


def _state_of(value: Any) -> Any:
    """A module's `state_dict` leaves out the buffers that are not persistent."""
    state = value.state_dict()
    if not isinstance(value, torch.nn.Module):
        return state
    # A wrapper may take its own name out of the keys.
    saved = {key.rpartition(".")[2] for key in state}
    return {**state, **{k: b for k, b in value.named_buffers() if k.split(".")[-1] not in saved}}


def _attributes(value: Any) -> dict[str, Any]:
    """Also those in `__slots__`, except in the standard library, which keeps caches there."""
    own = (c for c in type(value).__mro__ if c.__module__.split(".")[0] not in _STANDARD)
    slots = [n for c in own for n, each in vars(c).items() if inspect.ismemberdescriptor(each)]
    filled = {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return {**getattr(value, "__dict__", {}), **(filled if hasattr(value, "__slots__") else {})}
