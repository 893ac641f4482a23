"""What an audit records on the ranks and on the reference, and what the reference is told."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# A tensor's elements if they are few, and otherwise sums of them under fixed random weights. It is
# linear, and keeps lengths and angles, so sketches can be added, scaled and compared as tensors.
Sketch = NDArray[np.float64]
# Where a part lies in a whole: its indices along each dimension, or None for all of them.
Axes = tuple[NDArray[np.int64] | None, ...]
Place = tuple[str, int]

INPUT, OUTPUT, DRAW, REPLICA = "input", "output", "draw", "replica"
GRADIENT, PARAMETER, BUFFER, VALUE = "gradient", "parameter", "buffer", "value"
# The two uses of a pass over data.
TRAINING, EVALUATION = "training", "evaluation"


@dataclass(eq=False)
class LocalTensor:
    """A parameter or a buffer as one process holds it, with its value before training."""

    number: int
    kind: str
    # Its name within its model, and what findings call it.
    name: str
    label: str
    shape: tuple[int, ...] = ()
    # For a DTensor's shard.
    whole: tuple[int, ...] | None = None
    axes: Axes = ()
    # Names the value in the process's stash.
    digest: str = ""
    constant: bool = False
    eps: float = 0.0
    # A forward pass used it, and an optimizer holds it.
    used: bool = False
    optimized: bool = False
    # What the optimizer had for it from earlier cells: the digests of tensors, or plain numbers.
    state: dict[str, str | float] = field(default_factory=dict)
    # The steps before its value was taken.
    step: int = 0


@dataclass
class Observation:
    """An input, an output or a random draw, added up over the calls of one step."""

    kind: str
    label: str
    place: Place
    shape: tuple[int, ...]
    sketch: Sketch
    # The sums of its elements, of their sizes and of their squares. They do not depend on how the
    # elements are ordered, or shared among ranks and microbatches.
    moments: NDArray[np.float64]
    count: int
    floating: bool
    # Autograd was on, and the cell's first forward pass had begun.
    training: bool
    begun: bool
    # For an input: it enters with the step's first call, or goes to a loss; a number for each row.
    first: bool = False
    target: bool = False
    rows: list[float] = field(default_factory=list)
    # For an output: the numbers of the module's parameters, and its class unless they are its own.
    module: tuple[tuple[int, ...], str] = ((), "")
    # For a draw: "dropout" and "batch norm" are outputs that depend on the split of the batch,
    # and "noise" is what a random function returned. The program went on to slice it.
    source: str = ""
    sliced: bool = False
    # For a replica: the ranks that DTensor takes to hold the same.
    members: tuple[int, ...] = ()


@dataclass
class StepLog:
    """From a forward pass to the first one after an update.

    The ranks key their tensors by a local tensor's number, and the reference by a view's.
    """

    seen: dict[tuple[Any, ...], Observation] = field(default_factory=dict)
    gradients: dict[int, Sketch] = field(default_factory=dict)
    # For a gradient that DTensor has yet to reduce: the ranks, and the weight of each.
    partial: dict[int, tuple[tuple[int, ...], float]] = field(default_factory=dict)
    # How far the step moved each parameter and buffer, and their lengths.
    changes: dict[int, Sketch] = field(default_factory=dict)
    lengths: dict[int, float] = field(default_factory=dict)
    # By local tensor, its optimizer's settings that are numbers.
    settings: dict[int, dict[str, Any]] = field(default_factory=dict)
    loss: float | None = None
    # The user's last line for "loss", "backward", "clip" and "update".
    places: dict[str, Place] = field(default_factory=dict)
    # The optimizer made calls of its own, so its gradients need not have been reduced yet.
    reduces_late: bool = False
    fetched: int = 0


@dataclass
class LoaderPass:
    """One pass over a DataLoader."""

    place: Place
    length: int | None
    batches: list[str] = field(default_factory=list)
    ended: bool = False
    trained: bool = False


@dataclass
class Epoch:
    """One pass over a DistributedSampler."""

    place: Place
    # Equal for two passes that give one model the same order.
    order: tuple[int, ...] | None
    number: int
    samples: int
    padded: int
    # The optimizer's steps before it.
    updates: int
    use: str = ""
    ended: bool = False
    # The small results of the reductions that followed, and whether the program masked anything.
    totals: list[float] = field(default_factory=list)
    masks: bool = False


class Value(NamedTuple):
    """A number or a tensor within a value that the user named."""

    local_tensor: LocalTensor
    # What is no number, as text.
    text: str = ""


@dataclass
class Log:
    local_tensors: dict[int, LocalTensor] = field(default_factory=dict)
    steps: list[StepLog] = field(default_factory=list)
    rounds: list[LoaderPass] = field(default_factory=list)
    epochs: list[Epoch] = field(default_factory=list)
    values: dict[str, Value] = field(default_factory=dict)
    # For a named value that could not be evaluated, the reason.
    missing: dict[str, str] = field(default_factory=dict)
    # Gathers that cut a graph on the way to the loss, and those that end in NaN.
    cuts: list[tuple[Place, str]] = field(default_factory=list)
    tails: list[tuple[Place, str]] = field(default_factory=list)
    # The spacing of the coarsest floating-point type that the program computed in.
    eps: float = 0.0
    # The cell went on past the last step that was recorded.
    went_on: bool = False
    generator: bytes = b""
    # For the reference: it was given joined batches, or other settings for its optimizer.
    joined: bool = False
    given_settings: bool = False
    # By optimizer group, the ranks' learning rate and its own at each step with joined batches.
    rates: dict[int, list[tuple[float, float]]] = field(default_factory=dict)
    # The step, from 1, at which it ran out of joined batches.
    starved: int = 0
    # The error with which it stopped after some training and before its end.
    stopped: str = ""
    # Why its results cannot be held against the ranks'.
    doubt: str = ""


class StartValues(NamedTuple):
    """What a tensor of the reference's starts from: parts, each with the digest of its values."""

    parts: list[tuple[Axes, str]]
    state: dict[str, list[tuple[Axes, str]] | float]


class JoinedPass(NamedTuple):
    """A round of the ranks: the digests of the batches that make up each global one."""

    batches: list[list[str]]
    length: int | None
    ended: bool


@dataclass
class RunConfig:
    """For one run of one process of the reference."""

    # Where the ranks' values lie, in files named by their digests.
    folder: str
    steps: int
    generator: bytes
    # Whether to run on after the last step.
    finish: bool = False
    # By local tensor: the parts to sketch, by the number of each view.
    views: dict[int, dict[int, Axes]] = field(default_factory=dict)
    given: dict[int, StartValues] = field(default_factory=dict)
    joints: dict[int, JoinedPass] = field(default_factory=dict)
    # For a loader whose batches will be joined: the ranks' length, by its own.
    lengths: dict[int, int] = field(default_factory=dict)
    # For each step, by local tensor, the settings of the ranks' optimizer.
    settings: list[dict[int, dict[str, Any]]] = field(default_factory=list)
    # The relative size of the noise that stands for rounding, with a sign, and its seed.
    noise: float = 0.0
    seed: int = 0
    # The program trains nothing, so the noise goes into its sums.
    in_sums: bool = False


def indexer(axes: Axes, shape: tuple[int, ...]) -> tuple[Any, ...]:
    """Picks the part out of an array of that shape."""
    if all(axis is None for axis in axes):
        return (...,)
    return np.ix_(*(np.arange(n) if a is None else a for a, n in zip(axes, shape, strict=True)))


def length(sketch: Sketch) -> float:
    return float(np.linalg.norm(sketch))


class Deviation(NamedTuple):
    """How far one tensor was from the reference at one step, relative to its length."""

    step: int
    kind: str
    name: str
    error: float
    tolerance: float
    off: bool
