"""How far a float may lie from the expected one, given that an answer may add in any order."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_RELATIVE = {torch.float16: 1e-2, torch.bfloat16: 5e-2, torch.float64: 1e-9}

# The keys and indices that lead to a tensor or a float inside a result.
Path = tuple[Any, ...]


class ErrorBound(NamedTuple):
    # The largest input. Among small numbers the tolerance shrinks, or zeros would pass for any.
    size: float = 1.0
    # For each rank, the expected result if that rank's inputs were halved. Twice the change is the
    # size of that rank's term, however the terms cancel.
    halved: tuple[Any, ...] = ()
    # A teacher's own, which replace all the rest.
    rtol: float | None = None
    atol: float | None = None

    def allowed(self, expected: Tensor, dtype: torch.dtype, path: Path) -> Tensor:
        """For each element of `expected`, which is `dtype` in the result."""
        sizes = expected.abs().nan_to_num(0, 0)
        if self.rtol is not None or self.atol is not None:
            return (self.atol or 0) + (self.rtol or 0) * sizes
        terms = torch.zeros_like(sizes)
        for result in self.halved:
            if (other := _at(result, path)) is not None and other.shape == expected.shape:
                terms += 2 * (expected - other).abs().nan_to_num(0, 0)
        relative = _RELATIVE.get(dtype, 1e-4)
        rounding = max(torch.finfo(dtype).eps * (1 + math.sqrt(len(self.halved))), relative / 10)
        # Terms also cancel inside one rank's part, as in a matrix product.
        typical = max(min(self.size, 1.0), float(sizes.median()) if sizes.numel() else 0.0)
        return torch.maximum(relative * sizes, rounding * terms) + relative / 10 * typical


def widened(value: Tensor | complex) -> Tensor:
    if isinstance(value, Tensor):
        return value.to_dense().to(torch.complex128)
    return torch.tensor(value, dtype=torch.complex128)


def _at(result: Any, path: Path) -> Tensor | None:
    try:
        for key in path:
            result = result[key]
        return widened(result)
    except (LookupError, TypeError):
        return None


def halve(value: Any) -> Any:
    """The same inputs with each float halved, which is exact in every dtype."""
    if type(value) in (list, tuple):
        return type(value)(map(halve, value))
    if isinstance(value, dict):
        return {key: halve(item) for key, item in value.items()}
    if isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex()):
        return (value.detach() / 2).requires_grad_(value.requires_grad)
    if isinstance(value, np.ndarray | np.inexact):
        return value / 2 if value.dtype.kind in "fc" else value
    return value / 2 if isinstance(value, float | complex) else value


def each_halved(given: list[Any], expect: Callable[[list[Any]], Any]) -> tuple[Any, ...]:
    return tuple(
        expect([halve(own) if r == rank else own for r, own in enumerate(given)])
        for rank in range(len(given))
    )
