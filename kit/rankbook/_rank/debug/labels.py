"""Short texts for values, made without calling any of the program's code."""

import enum
import re
from typing import Any

import numpy as np
import torch

from rankbook._core.text import plural, tensor_label
from rankbook._rank.compat import tensors
from rankbook._rank.debug.pure import DICTS, SCALARS, SEQUENCES, SETS, VIEWS, Limits

WIDEST = 40
_SECRET = re.compile(r"token|secret|passw|credential|api_?key|access_?key", re.IGNORECASE)


def label(value: Any, limits: Limits, expression: str = "") -> str:
    """A long string is not cut, because a part of a secret would get past a report's scrubbing."""
    kind = type(value)
    if kind in (str, bytes) and (len(value) > WIDEST or (value and _SECRET.search(expression))):
        return f"a string of {plural(len(value), 'character')}"
    if issubclass(kind, np.number | np.bool_):
        return label(value.item(), limits)
    if kind is float:
        return repr(float(f"{value:.6g}"))
    if kind in SCALARS:
        return "a large number" if kind is int and value.bit_length() > 128 else repr(value)
    if issubclass(kind, enum.Enum):
        return f"{kind.__name__}.{value.name}"
    if issubclass(kind, torch.Tensor) or kind is np.ndarray:
        return _array(value, limits)
    if kind in (*SEQUENCES, *SETS, *DICTS, *VIEWS):
        return _container(value, limits, expression)
    return f"<{kind.__name__}>"


def _array(value: Any, limits: Limits) -> str:
    with tensors.unobserved():
        size = int(np.prod(value.shape))
        if limits.is_plain(value) and 0 < size <= 4 and value.ndim < 2:
            return label(value.tolist(), limits)
        return tensor_label(str(value.dtype).removeprefix("torch."), value.shape)


def _container(value: Any, limits: Limits, expression: str) -> str:
    kind = type(value)
    whole = f"a {'dict' if kind in DICTS else kind.__name__} of {plural(len(value), 'item')}"
    if len(value) > 6 or any(type(item) in (*SEQUENCES, *DICTS) for item in value):
        return whole
    parts = [label(item, limits, expression) for item in value]
    if kind in DICTS:
        text = "{" + ", ".join(f"{key}: …" for key in parts) + "}"
    elif kind in SETS:
        text = "{" + ", ".join(sorted(parts)) + "}" if parts else "set()"
    else:
        text = f"[{', '.join(parts)}]"
    return text if len(text) <= WIDEST else whole
