"""What a process is told before it runs the audited cell in the sandbox."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rankbook._features.audit.records import Axes, DataSite, Stream

# The steps in which the output of every module is read, and not only the model's.
DETAILED_STEPS = 2


class StartValues(NamedTuple):
    """What a tensor of the reference's starts from: parts, each with the digest of its values."""

    parts: list[tuple[Axes, str]]
    state: dict[str, list[tuple[Axes, str]] | float]


class Portion(NamedTuple):
    """A rank's batch, or one of its equal pieces."""

    digest: str
    piece: int = 0
    pieces: int = 1


class JoinedPass(NamedTuple):
    """A pass of the ranks over a DataLoader, as the reference's batches."""

    batches: list[list[Portion]]
    length: int | None
    ended: bool


class Replacement(NamedTuple):
    portions: list[Portion]
    # Its rows are samples, so it takes all the ranks' rows whatever shape the reference gave it.
    grows: bool


@dataclass
class RunConfig:
    """For one run of one process."""

    # Where the ranks' values lie, in files named by their digests.
    folder: str
    generators: bytes
    counters: dict[str, int | float]
    # The steps to record in full, and those after which to stop, or None to run to the end.
    steps: int
    last: int | None
    detailed: int = DETAILED_STEPS
    # The optimizer steps to take first, with nothing recorded or controlled.
    skip: int = 0
    # It repeats a rank of the lab, and is no reference run.
    as_rank: bool = False
    no_dropout: bool = False
    # By local tensor: the parts to sketch, by the number of each view.
    views: dict[int, dict[int, Axes]] = field(default_factory=dict)
    given: dict[int, StartValues] = field(default_factory=dict)
    joints: dict[int, JoinedPass] = field(default_factory=dict)
    # For a loader whose batches will be joined: the ranks' length, by its own.
    lengths: dict[int, int] = field(default_factory=dict)
    # Other data: replaced where it first appears, or by step where it enters the model.
    sources: dict[DataSite, Replacement] = field(default_factory=dict)
    arguments: dict[tuple[int, Stream], list[Replacement]] = field(default_factory=dict)
    # The classes of the modules that must normalize each rank's rows apart, and for each step the
    # ranks that had each row.
    batch_norms: set[str] = field(default_factory=set)
    owners: list[dict[float, list[int]]] = field(default_factory=list)
    # For each step, by local tensor, the settings of the ranks' optimizer, and whether to use them.
    settings: list[dict[int, dict[str, Any]]] = field(default_factory=list)
    use_settings: bool = False
    # The loss is a sum over more rows than a rank has, so its gradient is scaled back.
    loss_scale: float = 1.0
    # The relative size of the noise that stands for rounding, with a sign, and its seed.
    noise: float = 0.0
    seed: int = 0
    # The program trains nothing, so the noise goes into its sums.
    in_sums: bool = False
    # To see which numbers depend on an evaluation: how many calls of each get scrambled outputs.
    scrambled: list[int] = field(default_factory=list)
