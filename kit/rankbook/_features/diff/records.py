"""What each rank reports for `lab.diff`."""

import contextlib
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# A tensor's differences are located to within this many equal stretches of its elements.
STRETCHES = 64


class Tolerance(NamedTuple):
    """As in `torch.isclose`. False if there is none."""

    rtol: float = 0.0
    atol: float = 0.0

    @classmethod
    def checked(cls, rtol: Any, atol: Any) -> "Tolerance":
        return cls(_bound("rtol", rtol), _bound("atol", atol))

    def __bool__(self) -> bool:
        return any(self)

    def __str__(self) -> str:
        return " and ".join(f"{name}={bound:g}" for name, bound in self._asdict().items() if bound)


def _bound(name: str, given: Any) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if 0 <= (bound := float(given or 0)) < math.inf:
            return bound
    raise ValueError(f"{name} must be a number from 0, such as 1e-6, not {given!r}.")


EXACT = Tolerance()


@dataclass
class Gap:
    """How a tensor differs from the reference rank's. A NaN against a number is infinitely far."""

    shape: tuple[int, ...]
    count: int = 0
    largest: float = 0.0
    # The element with the largest difference: its index, and its value here and on the reference.
    index: tuple[int, ...] = ()
    values: tuple[str, str] = ("", "")
    # The largest difference in each stretch, in row-major order.
    profile: list[float] = field(default_factory=list)


@dataclass
class TensorDifference:
    """One rank's side of a value that is not the same on all ranks.

    `copies` are the ranks that should hold what this one does: all, or for a DTensor's shard those
    along its replicated dimensions. `reference` are those of them with the most common version.
    """

    path: str
    reference: tuple[int, ...]
    copies: tuple[int, ...]
    description: str
    gap: Gap | None = None


@dataclass
class RankComparison:
    """Ranks without an `error` list the same paths in `differences`, in the same order."""

    rank: int
    error: str = ""
    compared: int = 0
    differences: list[TensorDifference] = field(default_factory=list)
    # How many of them were shards, each compared with its own copies.
    shards: int = 0
    # Path to reason, for values that cannot be compared.
    skipped: dict[str, str] = field(default_factory=dict)
