"""What an audit records on the ranks, and in the runs that it makes itself."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# A tensor's elements if they are few, and otherwise sums of them under fixed random weights. It is
# linear, and keeps lengths and angles, so sketches can be added, scaled and compared as tensors.
Sketch = NDArray[np.float64]
# Where a part lies in a whole: its indices along each dimension, or None for all of them. A single
# axis for a tensor of several dimensions indexes the flattened tensor, as FSDP1 shards it.
Axes = tuple[NDArray[np.int64] | None, ...]
Place = tuple[str, int]
NOWHERE: Place = "", 0

INPUT, OUTPUT, DRAW, REPLICA = "input", "output", "draw", "replica"
GRADIENT, PARAMETER, BUFFER, VALUE = "gradient", "parameter", "buffer", "value"
# The two uses of a pass over data.
TRAINING, EVALUATION = "training", "evaluation"
# When gradients are read: after backward, before they are clipped, and at the optimizer's step.
RAW, UNCLIPPED, FINAL = "raw", "unclipped", "final"
# What a statement does to the gradients.
REDUCE, CLIP, SCALE, WRITE = "reduce", "clip", "scale", "write"
# How a weight got its first values. It is "" if the audited cell did not make them.
# It is EMPTY after `to_empty`, until something is written to it.
DRAWN, LOADED, WRITTEN, EMPTY = "drawn", "loaded", "written", "empty"
# Where data comes from, besides a DRAW: a DataLoader, one whose batches the reference run is given,
# a function such as `zeros` or `arange`, or anything else.
LOADER, JOINED, FACTORY, OTHER = "loader", "joined", "factory", "other"


class WeightOrigin(NamedTuple):
    how: str = ""
    # The seed of the generator that its values go back to.
    seed: int | None = None
    # Where it was made, if it is EMPTY.
    place: Place = NOWHERE


@dataclass(eq=False)
class LocalTensor:
    """A parameter or a buffer as one process holds it, with its value before training."""

    number: int
    kind: str
    # Its name within its model, and what findings call it.
    name: str
    label: str
    shape: tuple[int, ...] = ()
    # For a shard of DTensor's or FSDP1's.
    whole: tuple[int, ...] | None = None
    axes: Axes = ()
    # Names the value in the process's stash.
    digest: str = ""
    constant: bool = False
    eps: float = 0.0
    origin: WeightOrigin = field(default_factory=WeightOrigin)
    # A forward pass used it, and an optimizer holds it.
    used: bool = False
    optimized: bool = False
    # That forward pass was DDP's.
    in_ddp: bool = False
    # It is one of a BatchNorm's buffers, which follow each rank's own batches.
    statistic: bool = False
    # What the optimizer had for it before its first step: digests of tensors, or plain numbers.
    state: dict[str, str | float] = field(default_factory=dict)
    # The steps before its value was taken.
    step: int = 0


class TensorSummary(NamedTuple):
    sketch: Sketch
    # The sums of its elements, of their sizes and of their squares. They do not depend on how the
    # elements are ordered, or shared among ranks and microbatches.
    moments: NDArray[np.float64]
    size: int


@dataclass
class Observation:
    """An input, an output or a random draw, added up over the calls of one step."""

    kind: str
    label: str
    place: Place
    shape: tuple[int, ...]
    total: TensorSummary
    floating: bool
    # Autograd was on, and the cell's first forward pass had begun.
    training: bool
    begun: bool
    # The first calls one by one, until something has been trained.
    calls: list[TensorSummary] = field(default_factory=list)
    # For an input: it enters with the step's first call, or goes to a loss; a number for each row.
    first: bool = False
    target: bool = False
    rows: list[float] = field(default_factory=list)
    # For an output: the numbers of the module's parameters, and its class unless they are its own.
    module: tuple[tuple[int, ...], str] = ((), "")
    # For a draw: the program went on to slice it, and it may act on the result other than as data.
    sliced: bool = False
    direct: bool = False
    # For a replica: the ranks that DTensor takes to hold the same.
    members: tuple[int, ...] = ()


class Edit(NamedTuple):
    """A statement that changed gradients between backward and the optimizer's step."""

    place: Place
    role: str
    numbers: set[int]


class Factor(NamedTuple):
    """A plain number that a loss or a gradient was multiplied or divided by."""

    place: Place
    number: float
    divides: bool
    after_backward: bool


class DataSite(NamedTuple):
    """Where a tensor first appeared, and how many had appeared there before it."""

    place: Place
    name: str
    number: int


class Stream(NamedTuple):
    """One argument by which data enters a model or a loss."""

    training: bool
    line: int
    name: str
    position: int
    # Which of the tensors that it was computed from, or -1 for the argument itself.
    source: int


class Datum(NamedTuple):
    site: DataSite
    kind: str
    shape: tuple[int, ...]
    dtype: str
    # Empty if its values were not kept.
    digest: str


@dataclass
class StepLog:
    """From a forward pass to the first one after an update.

    The ranks key their tensors by a local tensor's number, and the reference by a view's. Steps
    after the compared ones hold only their data and their optimizer's settings.
    """

    seen: dict[tuple[Any, ...], Observation] = field(default_factory=dict)
    # By RAW, UNCLIPPED and FINAL.
    stages: dict[str, dict[int, Sketch]] = field(default_factory=dict)
    # By stage and tensor, for a gradient that DTensor has yet to reduce: the ranks, and the weight
    # of each.
    partial: dict[tuple[str, int], tuple[tuple[int, ...], float]] = field(default_factory=dict)
    edits: list[Edit] = field(default_factory=list)
    factors: list[Factor] = field(default_factory=list)
    # How far the step moved each parameter and buffer, and their lengths.
    changes: dict[int, Sketch] = field(default_factory=dict)
    lengths: dict[int, float] = field(default_factory=dict)
    # By local tensor, its optimizer's settings that are numbers.
    settings: dict[int, dict[str, Any]] = field(default_factory=dict)
    loss: float | None = None
    # The user's last line for "loss", "backward", "clip", "dropout" and "update".
    places: dict[str, Place] = field(default_factory=dict)
    # The optimizer made calls of its own, so its gradients need not have been reduced yet.
    reduces_late: bool = False
    fetched: int = 0
    backwards: int = 0
    # The targets of its classification losses, less those that they ignore.
    targets: int = 0
    data: dict[Stream, list[Datum]] = field(default_factory=dict)
    # A number for each row that a model was trained on, equal for equal rows.
    rows: list[float] = field(default_factory=list)
    # For each call that drew dropout masks, a checksum of the generator before it.
    masks: list[int] = field(default_factory=list)

    @property
    def gradients(self) -> dict[int, Sketch]:
        return self.stages.get(FINAL, {})


@dataclass(eq=False)
class Aggregate:
    """A mean, a norm, a softmax or the like, before the first backward pass."""

    place: Place
    name: str
    # How many elements go into each of its results.
    over: int
    # How many inputs and outputs had been observed before it.
    order: int
    # Its result went on into the model or the loss, and it went to other ranks.
    used: bool = False
    sent: bool = False


class Batch(NamedTuple):
    # Names its samples in the stash. It is empty if they could not be kept.
    digest: str
    # A checksum of each sample.
    samples: tuple[int, ...]


@dataclass
class LoaderPass:
    """One pass over a DataLoader."""

    place: Place
    length: int | None
    batch_size: int | None
    workers: int
    # Its sampler may draw a sample more than once.
    repeats: bool
    batches: list[Batch] = field(default_factory=list)
    ended: bool = False
    trained: bool = False
    evaluated: bool = False
    # In the reference run: how many samples its own pass has, if that is known.
    own_samples: int | None = None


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
    # The sampler's own `seed`, `rank` and `num_replicas`.
    seed: int
    shard: tuple[int, int]
    use: str = ""
    ended: bool = False
    # The program masked something afterwards.
    masks: bool = False


class Reduction(NamedTuple):
    """A reduction of a few numbers that the program made itself."""

    place: Place
    op: str
    members: tuple[int, ...]
    given: list[float]
    result: list[float]
    # How many passes over a DistributedSampler had begun.
    epochs: int


class Probe(NamedTuple):
    """A few elements of some of an optimizer's tensors, a row for each."""

    weights: NDArray[np.float32]
    states: NDArray[np.float32]
    gradients: NDArray[np.float32]


@dataclass
class Update:
    """One step of an optimizer. All of a cell's are kept, up to a limit."""

    place: Place
    step: int
    # The optimizers are numbered as they first step.
    optimizer: int
    rates: tuple[float, ...]
    # How often its scheduler had stepped.
    scheduled: int
    # What the probes' rows are of.
    names: tuple[str, ...] = ()
    # Before its first step, and before one that follows a load.
    before: Probe | None = None
    after: Probe | None = None
    # By row of `before`: a checksum of which shard it is, where a library has sharded the tensor.
    shards: dict[int, int] = field(default_factory=dict)
    # The rows whose gradient is constant along a dimension, as the last layer's is if the loss is
    # the sum of its output, or has only one slice along it. Different shards of such a tensor may
    # get equal gradients.
    uniform: tuple[int, ...] = ()


class Schedule(NamedTuple):
    """A scheduler at the end of the cell."""

    place: Place
    optimizer: int
    # Its count at the start of the cell and at the end, and that at which its decay ends.
    first: int
    last: int
    length: int | None


class Load(NamedTuple):
    """A call that loaded the state of a "model", an "optimizer" or a "random" generator."""

    what: str
    place: Place
    # The optimizers' steps before it.
    updates: int
    # For a model none of whose keys matched: one of the model's, and one of the dict's.
    unmatched: tuple[str, str] | None = None
    # For random state: checksums of the generator before and after.
    generators: tuple[int, int] = (0, 0)
    # The program had chosen that earlier state, by seeding or by training with it.
    seeded: bool = False


class Value(NamedTuple):
    """A number or a tensor within a value that the user named."""

    local_tensor: LocalTensor
    # What is no number, as text.
    text: str = ""


@dataclass
class Log:
    local_tensors: dict[int, LocalTensor] = field(default_factory=dict)
    # The first values, keyed as in a step.
    starts: dict[int, Sketch] = field(default_factory=dict)
    steps: list[StepLog] = field(default_factory=list)
    # How many of the steps are recorded in full.
    recorded: int = 0
    # The cell went on past those, and past the last of `steps`.
    went_on: bool = False
    outran: bool = False
    aggregates: list[Aggregate] = field(default_factory=list)
    rounds: list[LoaderPass] = field(default_factory=list)
    epochs: list[Epoch] = field(default_factory=list)
    updates: list[Update] = field(default_factory=list)
    schedules: list[Schedule] = field(default_factory=list)
    reductions: list[Reduction] = field(default_factory=list)
    loads: list[Load] = field(default_factory=list)
    # The program asked an optimizer for its state, as it does to save it.
    saved_optimizer: bool = False
    # The length of each run of model calls without gradients.
    evaluations: list[int] = field(default_factory=list)
    # The classes of the modules that normalized by this process's batch.
    batch_norms: set[str] = field(default_factory=set)
    values: dict[str, Value] = field(default_factory=dict)
    # For a named value that could not be evaluated, the reason.
    missing: dict[str, str] = field(default_factory=dict)
    # The variables that were plain numbers as the cell began, and the numbers that it left in any.
    counters: dict[str, int | float] = field(default_factory=dict)
    numbers: dict[str, tuple[float, ...]] = field(default_factory=dict)
    printed: str = ""
    # Gathers that cut a graph on the way to the loss, and those that end in NaN.
    cuts: list[tuple[Place, str]] = field(default_factory=list)
    tails: list[tuple[Place, str]] = field(default_factory=list)
    # The spacing of the coarsest floating-point type that the program computed in.
    eps: float = 0.0
    # The states of torch's, NumPy's and Python's generators as the cell began.
    generators: bytes = b""
    # NumPy's or Python's generator was used during training.
    other_draws: bool = False
    # Hugging Face's Trainer runs the loop.
    in_trainer: bool = False

    # The rest is for the reference run.
    # A batch that it was given was padded to another length than on some rank.
    ragged: bool = False
    # By optimizer group: the step, the ranks' learning rate and its own.
    rates: dict[int, list[tuple[int, float, float]]] = field(default_factory=dict)
    # By step, why it could not be given what the ranks had.
    uncontrolled: dict[int, str] = field(default_factory=dict)
    # The error with which it stopped after some training and before its end.
    stopped: str = ""
    # Why its results cannot be held against the ranks'.
    doubt: str = ""


def indexer(axes: Axes, shape: tuple[int, ...]) -> tuple[Any, ...]:
    """Picks the part out of an array of that shape."""
    if all(axis is None for axis in axes):
        return (...,)
    if len(axes) < len(shape):
        return np.unravel_index(np.asarray(axes[0]), shape)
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
