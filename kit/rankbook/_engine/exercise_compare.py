"""Sets an answer's result beside the expected one."""

import numbers
from typing import Any

import torch

from rankbook._engine.snapshots import dtype_name
from rankbook._figures.captions import shorten
from rankbook._figures.numbers import short_number
from rankbook._text import plural, tensor_label

_SHOWN = 8
# An answer may add in any order, which the defaults of torch.testing do not allow for.
_TOLERANCE = {torch.float16: 1e-2, torch.bfloat16: 5e-2, torch.float64: 1e-9}


def describe(given: Any) -> str:
    """An input, without its values: 'float32[8], 2'."""
    if isinstance(given, tuple):
        return ", ".join(map(describe, given))
    if isinstance(given, torch.Tensor):
        return tensor_label(dtype_name(given), given.shape)
    if isinstance(given, list):
        return f"a list of {len(given)}"
    return f"a {type(given).__name__}" if isinstance(given, torch.nn.Module) else _text(given)


def compare(got: Any, expected: Any) -> tuple[str, str, str]:
    """Both as text, and how they differ; nothing if they do not. None expects nothing."""
    got, expected = _plain(got), _plain(expected)
    if expected is None:
        return _text(got), "anything", ""
    return _text(got), _text(expected), _difference(got, expected)


def _plain(value: Any) -> Any:
    if isinstance(value, torch.nn.Module):
        return list(value.state_dict().values())
    return list(value) if isinstance(value, tuple) else value


def _text(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        head = value.detach().reshape(-1)[:_SHOWN].tolist()
        numbers = " ".join(map(short_number, head)) + " …" * (value.numel() > _SHOWN)
        return f"[{numbers}]" if value.dim() else numbers
    if isinstance(value, list | tuple):
        return shorten(f"[{', '.join(map(_text, value[:_SHOWN]))}]", 44)
    return shorten(" ".join(repr(value).split()), 44)


def _difference(got: Any, expected: Any) -> str:
    got, expected = _plain(got), _plain(expected)
    if isinstance(expected, list):
        if not isinstance(got, list):
            return f"a {type(got).__name__}, not a list"
        if len(got) != len(expected):
            return f"{plural(len(got), 'item')}, not {len(expected)}"
        each = enumerate(map(_difference, got, expected))
        return next((f"item {n}: {text}" for n, text in each if text), "")
    if isinstance(expected, torch.Tensor):
        if not isinstance(got, torch.Tensor):
            return f"a {type(got).__name__}, not a tensor"
        if (got.shape, got.dtype) != (expected.shape, expected.dtype):
            return f"{describe(got)}, not {describe(expected)}"
        return _elements(got.detach().cpu(), expected.detach().cpu())
    if isinstance(expected, numbers.Real):
        if not isinstance(got, numbers.Real):
            return f"a {type(got).__name__}, not a Python number"
        slack = 1e-4 * abs(float(expected)) + 1e-7 if isinstance(expected, float) else 0
        return "" if got == expected or abs(float(got) - float(expected)) <= slack else "differs"
    return "" if type(got) is type(expected) and got == expected else "differs"


def _elements(got: torch.Tensor, expected: torch.Tensor) -> str:
    if expected.is_floating_point() or expected.is_complex():
        tolerance = _TOLERANCE.get(expected.dtype, 1e-4)
        wrong = ~torch.isclose(got, expected, tolerance, tolerance / 10, equal_nan=True)
    else:
        wrong = got != expected
    if not wrong.any():
        return ""
    index = tuple(wrong.nonzero()[0].tolist())
    count = f"{int(wrong.sum()):,} of {wrong.numel():,} wrong"
    return f"{count}; {list(index)} is {got[index].item():.6g}, not {expected[index].item():.6g}"
