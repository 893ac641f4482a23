"""What a rank tells, after a failure, about the path that it took through the program."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rankbook._core.protocol import Frame
from rankbook._core.records import Channel

# Expressions as the source has them, each with a short text for its value.
Values = tuple[tuple[str, str], ...]
# For each of some nested loops, its line and the number of an iteration.
Iterations = tuple[tuple[int, int], ...]
# How many iterations a fork is worked out for.
MOST_DECISIONS = 400


class CallSite(NamedTuple):
    file: str
    line: int
    op: str


class Iteration(NamedTuple):
    """Where a rank is in a loop."""

    file: str
    line: int
    # From 0. None if the loop's variables do not tell.
    number: int | None
    values: Values


class Caught(NamedTuple):
    """The first exception that an `except` clause caught in a cell."""

    text: str
    # The innermost line of the user's that it passed, and the clause.
    source: Frame | None
    handler: Frame
    # The loops around the clause, outermost first.
    iterations: tuple[Iteration, ...]
    step: int
    times: int


@dataclass
class Trail:
    """Where a rank is, and what it did on the way."""

    # Outermost first, and empty once it has finished. Libraries other than torch are included,
    # and every frame has its file's path.
    stack: Sequence[Frame] = ()
    # By channel and number, where it made its latest calls.
    sites: Mapping[Channel, Mapping[int, CallSite]] = field(default_factory=dict)
    # It made no other calls on those channels.
    whole: bool = False
    iterations: Sequence[Iteration] = ()
    caught: Sequence[Caught] = ()
    # The files in which `caught` misses nothing.
    noted: frozenset[str] = frozenset()
    # By file, function and parameter: the class of its value.
    classes: Mapping[tuple[str, str, str], str] = field(default_factory=dict)
    # The parameters of its DDP model that have no gradient, although others have one.
    idle: Sequence[str] = ()
    # The lines that have made calls on more than one group.
    shared: frozenset[CallSite] = frozenset()


class Route(NamedTuple):
    """The chain of lines, outermost first, by which the program reaches a call."""

    frames: tuple[Frame, ...]
    op: str


class Decision(NamedTuple):
    """How a condition or a loop comes out on one rank."""

    # For a condition, whether it leads to the call. For a loop, its length. None if unknown.
    outcome: bool | int | None
    values: Values = ()


class Reading(NamedTuple):
    """What one rank's variables say about a condition or a loop."""

    # From the values at the stop.
    now: Decision
    # From values that cannot have changed. A key has the loops that the outcome depends on.
    firm: Mapping[Iterations, Decision]
    # Where those tell nothing: for each iteration of the innermost loop, from values at the stop.
    loose: Sequence[Decision] = ()
    # For a loop over names or parameters: "set", "dict" or "list", and its first items.
    container: str = ""
    items: tuple[str, ...] = ()
