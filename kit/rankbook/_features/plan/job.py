"""What the notebook asks of a plan's process, and what comes back."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from rankbook._core.protocol import Cell, Frame
from rankbook._core.records import Breakdown, Call, Moment

# A plan stops at this many calls of one rank, and at this many backward passes with no optimizer.
MAX_CALLS, MAX_PASSES = 50_000, 16
# The outcome of a `Branch` that is no condition.
SIZE = "size"
# The processes of one plan.
MOST_RANKS = 128


@dataclass(frozen=True)
class PlanJob:
    cell: Cell
    world_size: int
    on: tuple[int, ...]
    per_machine: int
    steps: int
    capacity: int | None
    # The ranks run one after another, so that a plan takes the memory of one.
    in_turn: bool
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


class Branch(NamedTuple):
    """A line at which a placeholder decided something."""

    file: str
    line: int
    # "true", "false" or "true and false" for a condition, "" if that was not seen, or `SIZE`.
    outcome: str


@dataclass
class StepWork:
    """What one rank did from one optimizer step to the next."""

    # By the precision of `work.Work`.
    flops: Counter[str] = field(default_factory=Counter)
    # What the first layer was given: "tokens" or "samples", and how many.
    unit: str = ""
    rows: int = 0
    backward_passes: int = 0
    # Of torch's own pipeline: its ranks, its stages and the microbatches.
    pipeline: tuple[int, int, int] | None = None


@dataclass
class PlanOutcome:
    calls: list[Call] = field(default_factory=list)
    breakdown: Breakdown | None = None
    stdout: str = ""
    steps: int = 0
    notes: list[str] = field(default_factory=list)
    failure: Failure | None = None
    branches: list[Branch] = field(default_factory=list)
    work: StepWork = field(default_factory=StepWork)
    # After only one step: the peak that a second would have, if that is higher.
    steady: Moment | None = None


class Content(NamedTuple):
    # Empty if the tensors have no values.
    parts: list[bytes]
    guessed: bool


class PlanMessage(NamedTuple):
    """A few real bytes between two planned ranks. With no `content`, it asks for them."""

    sender: int
    key: tuple[object, ...]
    content: Content | None
