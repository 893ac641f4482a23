"""What a cell leaves behind. Fields that start with an underscore are private."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from rankbook._core.findings import FAILURES, Finding, wrapped

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from rankbook._core.totals import Totals


MATCH, DIFFER, INCOMPLETE = "match", "differ", "incomplete"


# Stands for the tag of a message in a batch, on a backend where it matches only another such.
BATCHED = -1
# Begins the name of the channel that the groups of a mesh dimension have in common.
MESH = "mesh "


class Channel(NamedTuple):
    """A sequence of calls that pair up in order.

    A group's collectives are one channel. Its messages from `src` to `dst` with one tag are
    another; `src` is None for a receive from any source.
    """

    group: str
    src: int | None = None
    dst: int | None = None
    tag: int = 0


class SequenceNumber(NamedTuple):
    """A place in a channel. Calls on different ranks belong together when these are equal."""

    channel: Channel
    number: int


class Via(NamedTuple):
    """Who made a call for the user. False if they made it themselves."""

    # A part of torch, such as "DDP", "FSDP" or "join()".
    library: str = ""
    # For DDP: "wrapping", "forward" or "gradient".
    stage: str = ""
    # A collective of Python objects, such as "all_gather_object".
    function: str = ""
    backward: bool = False

    def __bool__(self) -> bool:
        return any(self)


class Unit(NamedTuple):
    """The part of a model that a call of FSDP2's is for."""

    # Either may differ between ranks for a good reason, but not both: its name, and how many
    # modules were sharded after it.
    name: str
    age: int
    # The parameters that bring no gradient to a reduction.
    idle: tuple[str, ...]


@dataclass(eq=False)
class Snapshot:
    """A tensor as `--show` copied it.

    Attributes:
        values: A NumPy array.
        shape, dtype: Those of the whole tensor.
        truncated: Whether `values` is only the leading corner, `tensor[:a, :b, ...]`.
    """

    values: NDArray[Any]
    shape: tuple[int, ...]
    dtype: str
    truncated: bool
    # For the last that was kept of a long list, how many tensors came after it.
    _more: int = field(default=0, repr=False)


class Buffer(NamedTuple):
    """A variable that holds a tensor or a list of them, read as one row of `size` elements."""

    label: str
    size: int
    nbytes: int
    # The elements that were kept, and for each whether the call's message lies over it.
    positions: list[int]
    values: list[complex]
    in_message: list[bool]


class Shown(NamedTuple):
    """What `--show` keeps of a call, beside its tensors before and after."""

    # The outputs as they stood when a call that the user made with async_op=True returned.
    in_flight: Sequence[Snapshot] = ()
    # For a send or recv, the buffers by name: as it began, and at the next call, wait for an irecv
    # or the cell's end. For an irecv, those are the next after its own wait.
    buffers: dict[str, Buffer] | None = None
    buffers_later: dict[str, Buffer] | None = None


@dataclass(slots=True, eq=False)
class Call:
    """One rank's part in a collective or a message.

    Attributes:
        rank, seq: The rank, and the call's number among that rank's calls in the cell, from 1.
        op: "broadcast", "reduce", "all_reduce", "gather", "all_gather", "scatter",
            "reduce_scatter", "all_to_all", "send", "recv", "barrier", "new_group" or
            "init_process_group".
        group: "default", or torch's name for the group.
        members, root, peer: The ranks that take part, as global ranks.
        shape, dtype, nbytes: The rank's input or, for scatter and recv, what it receives.
        reduce_op, device, stream, thread: How and where the call ran.
        file, line: Where the call was made. A cell's lines count from the one below `%%px`.
        start, end: Unix times. `end` is None if the call did not finish.
        before, after: With `--show`, the tensors as `Snapshot` records.
        module: The module that made the call, such as "layers.1.attn.wo", without the prefixes of
            wrappers. It is "" for the model itself, and None outside one. A backward call belongs
            to the module whose gradient it carries or, under `torch.compile`, to the whole compiled
            module. A call in a future's callback may have no module or phase.
        phase: "forward", "backward", "optimizer" or None. Clipping counts as "optimizer".
        mesh_dim: The name of the group's mesh dimension, such as "tp", or None.
        splits: For all_to_all, the rows sent to each member, and those expected from each.
        parameters: For a DDP bucket, the names of its parameters. `module` then holds them all.
    """

    rank: int
    seq: int
    op: str
    group: str
    members: tuple[int, ...]
    shape: tuple[int, ...] = ()
    dtype: str = ""
    nbytes: int = 0
    reduce_op: str | None = None
    root: int | None = None
    peer: int | None = None
    device: str = "cpu"
    stream: int | None = None
    file: str = ""
    line: int = 0
    start: float = 0.0
    end: float | None = None
    before: list[Snapshot] = field(default_factory=list, repr=False)
    after: list[Snapshot] = field(default_factory=list, repr=False)
    module: str | None = None
    phase: str | None = None
    mesh_dim: str | None = None
    splits: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    thread: str = "MainThread"
    parameters: tuple[str, ...] = ()
    # The variable or the class of the model that `module` is in.
    _model: str = field(default="", repr=False)
    _unit: Unit | None = field(default=None, repr=False)
    _microbatch: int | None = field(default=None, repr=False)
    # From when it held its thread up, if not from its start. Infinity if it never did.
    _blocks_from: float | None = field(default=None, repr=False)
    _shown: Shown = field(default=Shown(), repr=False)
    _sequence: SequenceNumber = field(default=SequenceNumber(Channel(""), 0), repr=False)
    # Elements in the call: `shape` is that of one tensor, and a call may carry several.
    _count: int = field(default=0, repr=False)
    # For all_to_all, the elements sent to each member and those expected from each.
    _splits: tuple[tuple[int, ...], tuple[int, ...]] | None = field(default=None, repr=False)
    # What members must agree on, beside the splits.
    _signature: str = field(default="", repr=False)
    _via: Via = field(default=Via(), repr=False)
    # Optimizer steps that the rank had completed in the cell, once it has completed any.
    _step: int = field(default=0, repr=False)
    # The exception, as a `Raised`, in whose `finally` or `except` block the call was made.
    _handling: Any = field(default=None, repr=False)
    # The ranks that must make the call, when those are not its members.
    _awaits: tuple[int, ...] = field(default=(), repr=False)
    # It is queued on a device's stream.
    _queued: bool = field(default=False, repr=False)

    @property
    def _parties(self) -> tuple[int, ...]:
        """The ranks that have a part in it."""
        return self._awaits or self.members if self.peer is None else (self.rank, self.peer)


# As `Call` takes them.
call_values = attrgetter(*(each.name for each in fields(Call)))


def along_dimension(call: Call, start: int) -> SequenceNumber | None:
    """The sequence number that a collective shares with its counterparts in the other groups of
    its mesh dimension. `start` is how many its group had made before the cell."""
    if call.mesh_dim is None or call._sequence.channel != Channel(call.group):
        return None
    return SequenceNumber(Channel(f"{MESH}{call.mesh_dim}"), call._sequence.number - start)


class Pass(NamedTuple):
    """A forward pass, a backward pass or an optimizer's step on one rank."""

    phase: str
    start: float
    end: float
    microbatch: int | None


@dataclass(slots=True)
class MemorySample:
    """One rank's memory at one moment.

    Attributes:
        time: A Unix time or, in a log, the iteration.
        allocated, max_allocated, reserved, max_reserved: Bytes, as in the memory curves.
        free: The bytes that the device has left, if it reports them.
    """

    time: float
    allocated: int
    max_allocated: int
    reserved: int
    max_reserved: int
    free: int | None = None
    # Calls that the rank had made in the cell so far.
    _seq: int = field(default=0, repr=False)
    # How many times the call's line had been reached, this time included.
    _visit: int = field(default=0, repr=False)
    # Whether reaching the call again means that a loop of the user's has gone round.
    _loops: bool = field(default=True, repr=False)
    # The op, when the sample was taken at a call, and the user's line.
    _op: str = field(default="", repr=False)
    _file: str = field(default="", repr=False)
    _line: int = field(default=0, repr=False)


# Of one rank in one cell.
MAX_SAMPLES = 2000
MEMORY_KINDS = ("parameters", "gradients", "optimizer", "activations", "communication", "other")


@dataclass(slots=True)
class Moment:
    """A rank's bytes in tensors, in the order of `MEMORY_KINDS`, after an allocation or a free."""

    number: int
    time: float
    sizes: list[int]
    # The training steps before it in the cell.
    step: int = 0
    phase: str | None = None
    file: str = ""
    line: int = 0

    @property
    def allocated(self) -> int:
        return sum(self.sizes)


class Breakdown(NamedTuple):
    """What filled a rank's memory during a cell."""

    moments: list[Moment]
    # The one of them that is the peak, and its bytes by module and kind. "" is no module.
    top: Moment
    modules: dict[str, dict[str, int]]


class LiveTensor(NamedTuple):
    """Memory held under one variable's name or, with no name, allocated by one line."""

    name: str
    nbytes: int
    tensors: int
    description: str
    file: str
    line: int


class Usage(NamedTuple):
    """What one rank measured of its memory during a cell."""

    samples: list[MemorySample]
    # Whether `allocated` counts tensors, rather than the whole heap.
    exact: bool
    capacity: int | None
    largest: list[LiveTensor]
    breakdown: Breakdown | None = None


@dataclass(eq=False, repr=False)
class CellResult:
    """The outcome of one cell.

    Attributes:
        ok: Whether the cell succeeded.
        findings: The failures and warnings, each a `Finding`, with the cause first.
        calls: Every recorded `Call`, ordered by rank and then by `seq`.
        dropped: The number of older calls that were left out.
        stdout, memory: The printed text and the `MemorySample` records, by rank.
        peak: With `--memory`, each rank's bytes by kind at its peak.
        audit: With `--audit`, the table of what was checked, as text.
        audit_outcome: With `--audit`, "match", "differ" or "incomplete", and otherwise None.
    """

    ok: bool = False
    findings: list[Finding] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    stdout: dict[int, str] = field(default_factory=dict)
    memory: dict[int, list[MemorySample]] = field(default_factory=dict)
    dropped: int = 0
    peak: dict[int, dict[str, int]] = field(default_factory=dict)
    audit: str = ""
    audit_outcome: str | None = None
    _code: str = ""
    _seconds: float = 0.0
    # By the name of a feature: what only that feature reads, such as the data of its figure.
    _records: dict[str, Any] = field(default_factory=dict)
    _file: str = ""
    _ranks: tuple[int, ...] = ()
    # What `memory` measures: a device type, "heap" for a CPU without --memory, or "log".
    _device: str = "cpu"
    # False if the watcher was off, so that `calls` says nothing.
    _watched: bool = True
    # Ranks share an accelerator, so that the times of calls mean nothing.
    _shared: bool = False
    # It stands for a recorded job, which has no lab.
    _recorded: bool = False
    # Everything each rank wrote, in order, as `Transcript` keeps it.
    _outputs: dict[int, list[tuple[str, Any]]] = field(default_factory=dict)
    _largest: dict[int, list[LiveTensor]] = field(default_factory=dict)
    _breakdowns: dict[int, Breakdown] = field(default_factory=dict)
    _out_of_memory: bool = False
    # The sums over each rank's dropped calls.
    _earlier: dict[int, Totals] = field(default_factory=dict)
    _passes: dict[int, list[Pass]] = field(default_factory=dict)
    # The calls at which the ranks diverge, when the cell failed.
    _marked: list[Call] = field(default_factory=list)
    # How each rank's part ended, when the cell failed: "finished", "raised", "died" and so on.
    _endings: dict[int, str] = field(default_factory=dict)

    def __repr__(self) -> str:
        kinds = [str(finding.kind) for finding in self.findings]
        return f"<CellResult ok={self.ok}, {len(self.calls)} calls, findings={kinds}>"


class CellError(RuntimeError):
    """A cell did not run to its end on every rank. `result` is its `CellResult`."""

    def __init__(self, result: CellResult) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return "\n\n".join(f.message for f in self.result.findings if f.kind in FAILURES)

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of rankbook's own frames."""
        return wrapped(str(self)).splitlines()
