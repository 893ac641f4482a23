"""Sets an answer's result beside the expected one."""

import math
import numbers
from typing import Any

import numpy as np
import torch

from rankbook._core.text import plural, tensor_label
from rankbook._plot.captions import shorten
from rankbook._plot.numbers import short_number
from rankbook._rank.snapshots import dtype_name

# So that what was given, got and expected fit on one line.
_SHOWN, _WIDTH = 5, 32
# An answer may add in any order, which the defaults of torch.testing do not allow for.
_TOLERANCE = {torch.float16: 1e-2, torch.bfloat16: 5e-2, torch.float64: 1e-9}


def describe(value: Any) -> str:
    """A value without its elements: 'float32[8]'."""
    if isinstance(value, torch.Tensor):
        return tensor_label(dtype_name(value), value.shape)
    if isinstance(value, list | tuple | dict):
        return f"a {type(value).__name__} of {len(value)}"
    return show(value)


def show(value: Any) -> str:
    """A value's first elements: '[0 1 2 3]'."""
    if isinstance(value, torch.Tensor):
        head = value.detach().reshape(-1)[:_SHOWN].tolist()
        text = " ".join(map(short_number, head)) + " …" * (value.numel() > _SHOWN)
        return f"[{text}]" if value.dim() else text
    if isinstance(value, torch.nn.Module):
        return type(value).__name__
    if isinstance(value, list | tuple):
        text = "[" + ", ".join(map(show, value[:_SHOWN])) + ", …" * (len(value) > _SHOWN) + "]"
    elif isinstance(value, dict):
        text = "{" + ", ".join(f"{key!r}: {show(item)}" for key, item in value.items()) + "}"
    else:
        text = " ".join(repr(value).split())
    return shorten(text, _WIDTH)


def show_arguments(arguments: tuple[Any, ...]) -> str:
    return shorten(", ".join(map(show, arguments)), _WIDTH)


def compare(got: Any, expected: Any, given: float = 1.0) -> tuple[str, str, str]:
    """Both as text, and how they differ; nothing if they do not. None expects nothing.

    `given` is the `magnitude` of the inputs. Among small numbers the absolute tolerance shrinks, or
    zeros would pass for any of them.
    """
    got, expected = _plain(got), _plain(expected)
    if expected is None:
        return show(got), "anything", ""
    scale = min(max(given, magnitude(expected)) or 1.0, 1.0)
    return show(got), show(expected), _difference(got, expected, scale)


def magnitude(value: Any) -> float:
    """The largest finite float in a value, without its sign."""
    if isinstance(value, torch.nn.Module):
        value = value.state_dict()
    if isinstance(value, list | tuple | dict):
        return max(map(magnitude, value.values() if isinstance(value, dict) else value), default=0)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "fc":
        return 0.0
    value = _plain(value)
    if isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex()):
        sizes = value.to_dense().to(torch.complex128).abs().nan_to_num(0, 0)
        return float(sizes.max()) if sizes.numel() else 0.0
    return abs(value) if isinstance(value, float) and math.isfinite(value) else 0.0


def _plain(value: Any) -> Any:
    """The same value, made of lists, dicts, CPU tensors and Python's own."""
    if isinstance(value, torch.nn.Module):
        value = list(value.state_dict().values())
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.copy())
    if isinstance(value, torch.Tensor):
        # A DTensor stands for this rank's shard.
        return (value.to_local() if hasattr(value, "to_local") else value).detach().cpu()
    return value


def _difference(got: Any, expected: Any, scale: float) -> str:
    kinds: list[Any] = [torch.Tensor, numbers.Real, type(expected)]
    if not isinstance(got, next(kind for kind in kinds if isinstance(expected, kind))):
        return f"type {type(got).__name__}, not {type(expected).__name__}"
    if isinstance(expected, list):
        if len(got) != len(expected):
            return f"{plural(len(got), 'item')}, not {len(expected)}"
        got, expected = dict(enumerate(got)), dict(enumerate(expected))
    if isinstance(expected, dict):
        if got.keys() != expected.keys():
            return f"keys {show(list(got))}, not {show(list(expected))}"
        each = ((key, _difference(got[key], item, scale)) for key, item in expected.items())
        return next((f"item {key!r}: {text}" for key, text in each if text), "")
    if isinstance(expected, torch.Tensor):
        if (got.shape, got.dtype) != (expected.shape, expected.dtype):
            return f"{describe(got)}, not {describe(expected)}"
        return _elements(got, expected, scale)
    if isinstance(expected, float):
        return "" if math.isclose(got, expected, rel_tol=1e-4, abs_tol=1e-5 * scale) else "differs"
    return "" if got == expected else "differs"


def _elements(got: torch.Tensor, expected: torch.Tensor, scale: float) -> str:
    if expected.is_floating_point() or expected.is_complex():
        tolerance = _TOLERANCE.get(expected.dtype, 1e-4)
        wrong = ~torch.isclose(got, expected, tolerance, tolerance / 10 * scale, equal_nan=True)
    else:
        wrong = got != expected
    if not wrong.any():
        return ""
    index = tuple(wrong.nonzero()[0].tolist())
    count = f"{int(wrong.sum()):,} of {wrong.numel():,} wrong"
    return f"{count}; {list(index)} is {got[index].item():.6g}, not {expected[index].item():.6g}"
