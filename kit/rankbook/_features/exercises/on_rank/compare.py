"""Sets an answer's result beside the expected one."""

import math
import numbers
import textwrap
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from rankbook._core.text import plural, tensor_label
from rankbook._features.exercises.on_rank.tolerance import ErrorBound, Path, widened
from rankbook._plot.numbers import short_number
from rankbook._rank.snapshots import dtype_name

# So that what was given, got and expected fit on one line.
_SHOWN, _WIDTH = 5, 20


def describe(value: Any) -> str:
    """A value without its elements: 'float32[8]'."""
    if isinstance(value, torch.Tensor):
        return tensor_label(dtype_name(value), value.shape)
    if isinstance(value, list | tuple | dict):
        return f"a {type(value).__name__} of {len(value)}"
    return show(value)


def show(value: Any) -> str:
    """A value's first elements, each of them whole: '[0 1 2 3 …]'."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        value = plain(value)
    if isinstance(value, torch.Tensor):
        head = map(short_number, value.detach().to_dense().reshape(-1)[:_SHOWN].tolist())
        return f"[{_leading(head, value.numel(), ' ')}]" if value.dim() else next(head)
    if isinstance(value, torch.nn.Module):
        return type(value).__name__
    if isinstance(value, list | tuple):
        return f"[{_leading(map(show, value), len(value), ', ')}]"
    if isinstance(value, dict):
        items = (f"{key!r}: {show(item)}" for key, item in value.items())
        return f"{{{_leading(items, len(value), ', ')}}}"
    if isinstance(value, numbers.Number):
        return f"{value:.7}" if isinstance(value, float) else repr(value)
    text = textwrap.shorten(repr(value), _WIDTH, placeholder=" …")
    return repr(value)[: _WIDTH - 1] + "…" if text == "…" else text


def _leading(texts: Iterable[str], count: int, comma: str) -> str:
    kept: list[str] = []
    for text in texts:
        if len(kept) == _SHOWN or (kept and len(comma.join([*kept, text])) > _WIDTH):
            break
        kept.append(text)
    return comma.join(kept + ["…"] * (len(kept) < count))


def show_arguments(arguments: tuple[Any, ...]) -> str:
    """A line for each."""
    return "\n".join(map(show, arguments))


def compare(got: Any, expected: Any, tolerance: ErrorBound | None = None) -> tuple[str, str, str]:
    """Both as text, and how they differ; nothing if they do not. None expects nothing."""
    got, expected, tolerance = plain(got), plain(expected), tolerance or ErrorBound()
    if expected is None:
        return show(got), "anything", ""
    tolerance = tolerance._replace(size=max(tolerance.size, magnitude(expected)) or 1.0)
    return show(got), show(expected), _difference(got, expected, tolerance, ())


def magnitude(value: Any) -> float:
    """The largest finite float in a value, without its sign."""
    if isinstance(value, torch.nn.Module):
        value = value.state_dict()
    if isinstance(value, list | tuple | dict):
        return max(map(magnitude, value.values() if isinstance(value, dict) else value), default=0)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "fc":
        return 0.0
    value = plain(value)
    if isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex()):
        sizes = value.to_dense().to(torch.complex128).abs().nan_to_num(0, 0)
        return float(sizes.max()) if sizes.numel() else 0.0
    return abs(value) if isinstance(value, float) and math.isfinite(value) else 0.0


def plain(value: Any) -> Any:
    """The same value, made of lists, dicts, CPU tensors and Python's own."""
    if isinstance(value, torch.nn.Module):
        value = list(value.state_dict().values())
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.copy())
    if isinstance(value, torch.Tensor):
        # A DTensor stands for this rank's shard.
        return (value.to_local() if hasattr(value, "to_local") else value).detach().cpu()
    return value


def _difference(got: Any, expected: Any, tolerance: ErrorBound, path: Path) -> str:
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
        each = (
            (k, _difference(got[k], item, tolerance, (*path, k))) for k, item in expected.items()
        )
        return next((f"item {key!r}: {text}" for key, text in each if text), "")
    if isinstance(expected, torch.Tensor):
        if (got.shape, got.dtype) != (expected.shape, expected.dtype):
            return f"{describe(got)}, not {describe(expected)}"
        return _elements(got.to_dense(), expected.to_dense(), tolerance, path)
    if isinstance(expected, float | complex):
        # A Python number has usually come out of a float32 tensor.
        return "differs" * bool(_apart(got, expected, torch.float32, tolerance, path))
    return "" if got == expected else "differs"


def _apart(
    got: Any, expected: Any, dtype: torch.dtype, tolerance: ErrorBound, path: Path
) -> torch.Tensor:
    got, expected = widened(got), widened(expected)
    close = (got - expected).abs() <= tolerance.allowed(expected, dtype, path)
    return torch.logical_not(close | (got == expected) | (got.isnan() & expected.isnan()))


def _elements(got: torch.Tensor, expected: torch.Tensor, tolerance: ErrorBound, path: Path) -> str:
    if expected.is_floating_point() or expected.is_complex():
        wrong = _apart(got, expected, expected.dtype, tolerance, path)
    else:
        wrong = got != expected
    if not wrong.any():
        return ""
    index = tuple(wrong.nonzero()[0].tolist())
    count = f"{int(wrong.sum()):,} of {wrong.numel():,} wrong"
    pair = got[index].item(), expected[index].item()
    texts = [f"{number:.6g}" if isinstance(number, float) else str(number) for number in pair]
    has, wanted = map(str, pair) if texts[0] == texts[1] else texts
    return f"{count}; {list(index)} is {has}, not {wanted}"
