"""Reads what a cell leaves in its variables: the values that the user named, and any numbers."""

import enum
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from rankbook._features.audit.on_rank import reading
from rankbook._features.audit.on_rank.tracked import Tracked
from rankbook._features.audit.on_rank.weights import Weights
from rankbook._features.audit.records import VALUE, LocalTensor, Log, Value

MAX_VALUES = 20_000
# Of the numbers in one variable that nobody named.
FEW = 16


def counters(namespace: dict[str, Any]) -> dict[str, int | float]:
    return {name: value for name, value in list(namespace.items()) if type(value) in (int, float)}


def numbers(namespace: dict[str, Any], assigned: set[str]) -> dict[str, tuple[float, ...]]:
    """In the order in which the variables were first set."""
    own = ((name, value) for name, value in list(namespace.items()) if name in assigned)
    return {label: found for name, value in own for label, found in _numbers(name, value, 2)}


def _numbers(name: str, value: Any, depth: int) -> Iterator[tuple[str, tuple[float, ...]]]:
    if type(value) is torch.Tensor and 0 < value.numel() <= FEW and not value.is_complex():
        if (values := reading.readable(value)) is not None:
            # Gathered results come in an order that depends on the ranks.
            yield name, tuple(sorted(reading.sketch(values).tolist()))
    elif type(value) is float or issubclass(type(value), np.floating | np.integer):
        yield name, (float(value),)
    elif type(value) is int and abs(value) < 2**53:
        yield name, (value,)
    elif depth and type(value) in (dict, list, tuple) and len(value) <= FEW:
        for key, item in value.items() if type(value) is dict else enumerate(value):
            if type(key) in (str, int):
                yield from _numbers(f"{name}[{key!r}]", item, depth - 1)


def read_named(log: Log, weights: Weights, name: str, value: Any) -> None:
    if len(log.values) == MAX_VALUES:
        raise ValueError(f"it has more than {MAX_VALUES:,} items")
    value, local_tensor = _contents(value), LocalTensor(0, VALUE, name, name)
    listed = isinstance(value, list | tuple) and all(type(v) in (int, float) for v in value)
    plain = listed or isinstance(value, int | float | complex)
    if plain or isinstance(value, np.number | np.bool_ | np.ndarray):
        value = torch.from_numpy(np.array(value))
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            read_named(log, weights, f"{name}[{key!r}]", item)
    elif weights.describe(Tracked(local_tensor, value)) is not None:
        # A Python float has usually come from a float32 tensor.
        if plain and local_tensor.eps:
            local_tensor.eps = torch.finfo(torch.float32).eps
        log.values[name] = Value(local_tensor)
    elif isinstance(value, torch.Tensor) or repr(value) == object.__repr__(value):
        raise TypeError(f"the values of this {type(value).__name__} cannot be read")
    elif value is not None:
        log.values[name] = Value(local_tensor, repr(value))


def _contents(value: Any) -> Any:
    """What stands for an object in a comparison."""
    if isinstance(value, torch.nn.Module):
        return {key.removeprefix("module."): each for key, each in value.state_dict().items()}
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if callable(value) or isinstance(value, torch.Tensor | Mapping | list | tuple | enum.Enum):
        return value
    if hasattr(value, "state_dict"):
        return value.state_dict()
    return getattr(value, "__dict__", None) or value
