"""What the notebook and the ranks say to each other."""

import os
import re
import shlex
import sysconfig
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict

from rankbook._core.options import PLAIN, CellOptions
from rankbook._core.records import Call, Channel, SequenceNumber
from rankbook._core.text import Screen
from rankbook._core.totals import Totals

REQUEST = "rankbook_request"
REPLY = "rankbook_reply"
CELL_PREFIX, PLAN_PREFIX = "<px cell", "<plan cell"
MAX_CHARACTERS = 1_000_000
MAX_DISPLAYS = 100
BOARD_BYTES = 8 << 20

PACKAGE = f"{Path(__file__).parents[1]}/"
_STDLIB = sysconfig.get_path("stdlib") + "/"
_INSTALLED = ("/site-packages/", "/dist-packages/", "/torchinductor_")
# A file of inductor's, wherever its cache is.
GENERATED = re.compile(r"/(\w\w)/c\1[a-z2-7]{49}\.py$")

# In the ranks' environment, this keeps a breakpoint from waiting for a keyboard.
NO_DEBUGGER = {"PYTHONBREAKPOINT": "0"}
# A variable for a run with fewer ranks than its lab. Its machine still has as many GPUs.
IMITATED_GPUS = "RANKBOOK_IMITATED_GPUS"

# The variables that every rank starts with.
RANK_NAMES = frozenset({"torch", "dist", "rank", "world_size", "local_rank", "device"})

Output = tuple[str, Any]


class ServerSpec(TypedDict):
    """What a machine's fork server is told, and tells every process that it starts."""

    folder: str
    path: list[str]
    # The user's modules to import before the fork, and rankbook's.
    preload: Sequence[str]
    modules: Sequence[str]
    # Where it serves the controller and the store. None on a machine that has joined a lab.
    address: str | None
    # Other machines take part, so messages are encrypted.
    shared: bool
    fork: bool
    # Its own, and then those for which it starts another fork server at once.
    hash_seeds: Sequence[int]
    # The user has not set OMP_NUM_THREADS.
    own_threads: bool
    # What the user types to reach pip.
    pip: str


class RankPlacement(TypedDict):
    """A rank's place in the lab, and its settings."""

    rank: int
    local_rank: int
    world_size: int
    remote: bool
    device: str
    # Which of the machine's devices the rank is to see, if not all. `device` counts among these.
    visible: Sequence[int]
    backend: str
    seed: int
    hash_seed: int | None
    watch: bool
    store: tuple[str, int]
    # Variables that are always set, and those that give way to the user's.
    env: dict[str, str]
    defaults: dict[str, str]


class RankSpec(ServerSpec, RankPlacement):
    name: str
    # ipyparallel's connection file for engines.
    connection: dict[str, Any]
    # Descriptors from the fork server: the rank's own files, and the one that all ranks share.
    files: Sequence[int]
    board: int


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    user: bool


# In the lab's folder: the modules and files that its ranks have read.
READS = "reads.jsonl"


def is_users(file: str) -> bool:
    """Whether a frame's file is a cell, a script or a local module."""
    if file.startswith("<"):
        return file.startswith((CELL_PREFIX, PLAN_PREFIX, "<ipython-input", "<stdin"))
    installed = file.startswith((PACKAGE, _STDLIB)) or any(part in file for part in _INSTALLED)
    return not (installed or GENERATED.search(file))


def working_directory() -> str:
    """'' if it has been deleted."""
    try:
        return os.getcwd()  # noqa: PTH109
    except OSError:
        return ""


def check_directory(path: Path) -> None:
    if not (path.is_absolute() or working_directory()):
        raise ValueError(
            f"{path} cannot be found, because the working directory has been deleted. "
            "Change to another with %cd, or give a full path."
        )


class Job(NamedTuple):
    """A call of `function(agent, outcome, *args)` on a rank's main thread."""

    id: int
    function: Callable[..., Any]
    args: tuple[Any, ...]
    # The notebook's working directory and sys.path.
    place: tuple[str, list[str]]


class Script(NamedTuple):
    """How %pxrun runs a file. The cell's `code` is its source, and its `file` its absolute path."""

    # The path as typed, then the arguments.
    argv: tuple[str, ...]
    # For a spawn-style script, such as "worker(rank, world_size)".
    call: str = ""
    # What the user typed to run it, for messages that suggest another way.
    command: str = "%pxrun"
    # With -m, the module's full name. `argv` then begins with the name as typed.
    module: str = ""
    # Its source shows that it cannot do without a GPU.
    needs_gpu: bool = False

    def root(self, file: str) -> Path:
        """The folder from which it imports its own modules."""
        return Path(file).parents[self.module.count(".")]

    def __str__(self) -> str:
        """As it is typed after %pxrun."""
        path, *arguments = map(shlex.quote, self.argv)
        target = f"{path}:{self.call}" if self.call else path
        return " ".join([*["-m"] * bool(self.module), target, *arguments])


class Cell(NamedTuple):
    code: str
    file: str
    options: CellOptions = PLAIN
    # Run in a throwaway namespace.
    scratch: bool = False
    script: Script | None = None
    screen: Screen | None = None


class Group(NamedTuple):
    """Enough to build a process group again."""

    name: str
    members: tuple[int, ...]
    backend: str
    timeout: float | None
    description: str


class Registry(NamedTuple):
    """The groups that a rank has, and how many were ever made."""

    groups: list[Group]
    made: int


class DeviceStuckError(RuntimeError):
    """A call is on the device for good, so no variable there can be read again."""


class Clue(NamedTuple):
    """What the state of a model says about an error. `_diagnose/models.py` has the kinds."""

    kind: str
    facts: dict[str, str]


@dataclass
class Raised:
    kind: str
    text: str
    frames: list[Frame]
    time: float
    step: int = 0
    # The name that a NameError missed.
    name: str | None = None
    # A collective failed in the transport, as it does when a peer dies.
    transport: bool = False
    out_of_memory: bool = False
    # The exception that this one was raised from, or while handling.
    cause: "Raised | None" = None
    clue: Clue | None = None


class Prompt(NamedTuple):
    """A debugger's request for a line, and what it has printed since the last."""

    number: int
    text: str
    # Python's own prompt, after `interact`.
    label: str = ""


class Connected(NamedTuple):
    watching: bool
    # Sentences on the features that are off, and on what this rebuilding has left undone.
    lacking: list[str]
    remarks: list[str]


class ModelState(NamedTuple):
    """A DDP model, an FSDP model or a pipeline on one rank, after a failure."""

    # The same on every member. Sharded models of one shape have one key.
    key: tuple[Any, ...]
    # An expression for it in a cell, or "".
    name: str
    # Where it is between its passes, which must be the same on every member.
    phase: tuple[Any, ...]
    # The failure happened inside one of its passes.
    midway: bool
    # What the members must agree on again: a hook's iteration, or a pipeline's shape exchanges.
    iteration: int = 0
    has_gradients: bool = False
    optimizers: tuple[str, ...] = ()
    # The failed cell's steps on it, by named optimizers or others. None if the rank did not run it.
    steps: int | None = None
    # For a DDP model that the failed cell used: the ranks that should hold equal parameters.
    replicas: tuple[int, ...] = ()
    used: bool = False
    checksum: int | None = None
    # Its ranks may make different numbers of steps.
    uneven: bool = False


class OptimizerState(NamedTuple):
    """An optimizer on one rank, after a failure."""

    # The steps that it completed in the failed cell. None if the rank did not run that cell.
    steps: int | None
    # The failure happened inside a step.
    torn: bool
    # The device made a step after a call of the model's that was then aborted.
    tainted: bool
    # The rank made a call on the way to its last step.
    communicated: bool
    # "none", "stepped" if a step has used them, "whole", or "partial".
    gradients: str
    # The failed cell changed them, or made a step.
    used: bool
    # Each scheduler's name and `last_epoch`.
    schedulers: dict[str, int]
    # Its state and its parameters are the same on every member of a DDP model's group.
    copyable: bool
    # Its parameters are DTensors, or belong to a DDP model, an FSDP model or a pipeline.
    distributed: bool


class Survey(NamedTuple):
    models: list[ModelState]
    optimizers: dict[str, OptimizerState]
    # The names of the gradient scalers.
    scalers: list[str]


class Repair(NamedTuple):
    # By key: the models to reset, and the `iteration` that their members agree on.
    resets: dict[tuple[Any, ...], int]
    # By optimizer: why its parameters must not be used until they are loaded again.
    spoiled: dict[str, str]


class Vitals(NamedTuple):
    machine: str
    pid: int
    busy: bool
    # Allocated on an accelerator, and the process's own pages on a CPU.
    memory: int
    groups: list[Group]


@dataclass
class State:
    """A rank's answer to 'where are you?'."""

    job: int | None = None
    # Changes whenever the rank does something that could free a peer.
    progress: tuple[Any, ...] = ()
    # Some thread can go on without help from another rank.
    active: bool = False
    # Calls that a thread is known to be blocked in.
    waits: list[Call] = field(default_factory=list)
    # A thread is blocked in native code, on one of these calls or one that already has its peers.
    maybe: list[Call] = field(default_factory=list)
    # A call kept from the transport because it disagrees with a peer's.
    held: Call | None = None
    # Calls that have failed in the transport since the groups were built, each with its error.
    failed: tuple[tuple[Call, str], ...] = ()
    # Its device is stuck in `maybe`, but the host may yet go on to calls that need no device.
    may_wake: bool = False
    # For the channels and sequence numbers that were asked about. The host has reached those in
    # `ahead` but its device has not, so they are left out of the other fields.
    ahead: set[SequenceNumber] = field(default_factory=set)
    counts: dict[Channel, int] = field(default_factory=dict)
    counts_at_start: dict[Channel, int] = field(default_factory=dict)
    found: dict[SequenceNumber, Call] = field(default_factory=dict)
    stack: list[Frame] = field(default_factory=list)
    # Where other threads are in the user's code.
    threads: list[Frame] = field(default_factory=list)
    # Where the main thread waits for a lock, event or queue that no running thread could release.
    parked: Frame | None = None
    # For the channels that were asked about, the last call of each living thread.
    sharing: dict[Channel, list[Call]] = field(default_factory=dict)
    recent: list[Call] = field(default_factory=list)
    step: int = 0
    outputs: list[Output] = field(default_factory=list)
    # What the features' observers have so far, by the feature's name.
    records: dict[str, Any] = field(default_factory=dict)
    prompt: Prompt | None = None


@dataclass
class Outcome:
    """How a job ended on one rank."""

    job: int
    value: Any = None
    # Locals of stopped frames have been lent to the namespace.
    lent: bool = False
    raised: Raised | None = None
    stopped: bool = False
    # The groups can no longer be trusted, or are gone.
    broken: bool = False
    # What every call on the rank's device now raises. Only a new process can use the device.
    device_error: Raised | None = None
    # Calls made in this job are still waiting for peers.
    unfinished: bool = False
    # The job was a cell that used a model or an optimizer, which a failure may leave out of step.
    trained: bool = False
    # What the device computed after a call that is being aborted, if it has such a call.
    suspects: list[str] | None = None
    calls: list[Call] = field(default_factory=list)
    dropped: int = 0
    earlier: Totals = field(default_factory=dict)
    outputs: list[Output] = field(default_factory=list)
    # What the features' observers recorded, by the feature's name.
    records: dict[str, Any] = field(default_factory=dict)


class Death(NamedTuple):
    # As in subprocess: negative for a signal.
    code: int
    stack: list[Frame]
    # The stack is the last that was seen, not one dumped at the moment of death.
    stale: bool = False
    # The name of the machine, if that is what was lost.
    machine: str = ""
    # What shows a death in a recording that has no exit code. "silent" is no proof.
    sign: Literal["", "vanished", "silent"] = ""


class Transcript:
    """A rank's output in order, within the limits; the newest is kept."""

    def __init__(self) -> None:
        self._items: deque[Output] = deque()
        self._characters = self._displays = self._skipped = 0

    def add(self, kind: str, value: Any) -> None:
        """`kind` is 'stdout', 'stderr', 'display', 'update', 'clear' or 'skipped' (a count)."""
        if kind == "skipped":
            self._skipped += value
            return
        self._items.append((kind, value))
        self._count(kind, value, 1)
        while self._characters > MAX_CHARACTERS or self._displays > MAX_DISPLAYS:
            kind, value = self._items.popleft()
            self._count(kind, value, -1)
            if isinstance(value, str):
                room = MAX_CHARACTERS - self._characters if self._displays <= MAX_DISPLAYS else 0
                kept = value[-room:] if room > 0 else ""
                self._skipped += len(value) - len(kept)
                if kept:
                    self._items.appendleft((kind, kept))
                    self._count(kind, kept, 1)
            elif kind == "display":
                self._skipped += len(value["data"].get("text/plain", " "))

    def _count(self, kind: str, value: Any, sign: int) -> None:
        if isinstance(value, str):
            self._characters += sign * len(value)
        elif kind in ("display", "update"):
            self._displays += sign

    def items(self) -> list[Output]:
        return [("skipped", self._skipped)] * bool(self._skipped) + list(self._items)
