"""What each rank reports for `lab.diff`."""

from dataclasses import dataclass, field

# A tensor's differences are located to within this many equal stretches of its elements.
STRETCHES = 64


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
class Difference:
    """One rank's side of a value that is not the same on all ranks.

    `reference` are the ranks that hold its most common version.
    """

    path: str
    reference: tuple[int, ...]
    description: str
    gap: Gap | None = None


@dataclass
class Comparison:
    """Ranks without an `error` list the same paths in `differences`, in the same order."""

    rank: int
    error: str = ""
    compared: int = 0
    differences: list[Difference] = field(default_factory=list)
    # Path to reason, for values that cannot be compared.
    skipped: dict[str, str] = field(default_factory=dict)
