"""What sampling has shown of one machine's ranks. docs/recording-format.md specifies its file."""

import json
import os
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path

from rankbook._core.protocol import Frame
from rankbook._features.recording import format as stored
from rankbook._features.recording.folder import create
from rankbook._features.recording.format import Json, each, typed
from rankbook._features.recording.read.trace import UnreadableError

FORMAT, MARK = 1, "rankbook_snapshot"
MAX_BYTES = 64 << 20


class Motion(StrEnum):
    # Its lines or its locals changed.
    MOVING = "moving"
    # It was always seen at one place, but its main thread woke, and may have been elsewhere.
    WAKING = "waking"
    # Its main thread ran all the time, at one place.
    BUSY = "busy"
    # Its main thread never ran.
    ASLEEP = "asleep"
    SUSPENDED = "suspended"
    ENDED = "ended"
    UNREAD = "unread"


@dataclass
class SampledRank:
    rank: int
    motion: Motion
    # The user's frames, outermost first, and the library's function that the last of them called.
    stack: list[Frame] = field(default_factory=list)
    # The function of torch.distributed that it waits in, or another wait for peers, in words.
    call: str = ""
    # The call's `src`, `dst` and `tag`.
    arguments: dict[str, int] = field(default_factory=dict)
    # What else is known: a wait for the device or on another thread, or why it was not read.
    remark: str = ""
    # Simple locals, by "name in function".
    values: dict[str, str] = field(default_factory=dict)
    # The share of the samples in which it was in a call, and of a core that its process used.
    waiting: float = 0.0
    cpu: float = 0.0
    # Where the user's other threads are.
    threads: list[Frame] = field(default_factory=list)


@dataclass
class JobSnapshot:
    job: str
    world_size: int
    script: str
    host: str
    began: float
    seconds: float
    ranks: list[SampledRank]
    # Rows of file, line and text.
    source: list[tuple[str, int, str]]

    def write(self, folder: Path) -> Path:
        first = min(rank.rank for rank in self.ranks)
        path = folder / f"snapshot-{first}.{stored.machine()[:6]}-{self.began:.3f}.json"
        folder.mkdir(parents=True, exist_ok=True)
        with os.fdopen(create(path), "w", encoding="utf-8") as file:
            json.dump({MARK: FORMAT} | asdict(self), file)
        return path


def read_snapshot(path: Path) -> JobSnapshot | None:
    """None for a file of another kind."""
    with path.open("rb") as file:
        if MARK.encode() not in (start := file.read(40)):
            return None
        text = start + file.read(MAX_BYTES)
    try:
        data = json.loads(text)
        if (number := typed(int, data[MARK])) == FORMAT:
            return _snapshot(data)
    except stored.MALFORMED:
        raise UnreadableError("it is damaged or cut short") from None
    raise UnreadableError(f"it has format {number}, and this rankbook reads {FORMAT}; upgrade it")


def _snapshot(data: Json) -> JobSnapshot:
    job, script, host = each(str, (data[key] for key in ("job", "script", "host")))
    size, ranks = typed(int, data["world_size"]), [*map(_rank, data["ranks"])]
    if not (ranks and all(0 <= one.rank < size <= stored.MAX_RANKS for one in ranks)):
        raise ValueError("a rank is outside the job")
    source = [(typed(str, f), typed(int, n), typed(str, text)) for f, n, text in data["source"]]
    times = float(data["began"]), float(data["seconds"])
    return JobSnapshot(job, size, script, host, *times, ranks, source)


def _rank(data: Json) -> SampledRank:
    return SampledRank(
        typed(int, data["rank"]),
        Motion(data["motion"]),
        stored.load_frames(data["stack"]),
        typed(str, data["call"]),
        {name: typed(int, value) for name, value in data["arguments"].items()},
        typed(str, data["remark"]),
        {name: typed(str, value) for name, value in data["values"].items()},
        float(data["waiting"]),
        float(data["cpu"]),
        stored.load_frames(data["threads"]),
    )
