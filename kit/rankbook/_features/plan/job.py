"""What the notebook asks of a plan's process, and what comes back."""

from dataclasses import dataclass, field
from typing import NamedTuple

from rankbook._core.protocol import Cell, Frame
from rankbook._core.records import Breakdown, Call

# A plan stops at this many calls of one rank, and at this many backward passes with no optimizer.
MAX_CALLS, MAX_PASSES = 50_000, 16
# The processes of one plan.
MOST_RANKS = 128


@dataclass(frozen=True)
class PlanJob:
    cell: Cell
    world_size: int
    on: tuple[int, ...]
    per_machine: int
    steps: int
    folder: str
    path: list[str]


class Failure(NamedTuple):
    # The type of the exception, or "" where the plan stopped the code.
    kind: str
    text: str
    frames: list[Frame]
    advice: str = ""
    # It only follows from another rank's end.
    follows: bool = False


@dataclass
class PlanOutcome:
    calls: list[Call] = field(default_factory=list)
    breakdown: Breakdown | None = None
    stdout: str = ""
    steps: int = 0
    notes: list[str] = field(default_factory=list)
    failure: Failure | None = None


class PlanMessage(NamedTuple):
    """A few real bytes between two planned ranks. With no `content`, it asks for them."""

    sender: int
    key: tuple[object, ...]
    content: list[bytes] | None
