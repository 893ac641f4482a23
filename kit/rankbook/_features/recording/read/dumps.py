"""Reads a dump of torch's flight recorder.

The fields are those of `FlightRecorderDetail.hpp`, and the names of ops those that the backends and
`FlightRecorderHook.cpp` give. A pickle can hold only lists, dicts, strings and numbers.
"""

import io
import json
import math
import pickle
import re
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from rankbook._core.records import Call, Channel, SequenceNumber, Via
from rankbook._features.recording.format import MALFORMED, MAX_RANKS, Json, Status, each, typed
from rankbook._features.recording.read.journals import is_program
from rankbook._features.recording.read.trace import Last, Rows, Trace, UnreadableError

MAX_BYTES = 512 << 20
# By how a name begins, in lower case and with no underscores. The first match wins.
_OPS = {
    "allreducebarrier": "barrier",
    "allreduce": "all_reduce",
    "sparseallreduce": "all_reduce",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    "reducescatter": "reduce_scatter",
    **{op: op for op in ("reduce", "broadcast", "gather", "scatter", "barrier", "send", "recv")},
}
_DTYPES = {
    "Float": ("float32", 4),
    "Double": ("float64", 8),
    "Half": ("float16", 2),
    "Long": ("int64", 8),
    "Int": ("int32", 4),
    "Short": ("int16", 2),
    "Char": ("int8", 1),
    "Byte": ("uint8", 1),
    "BFloat16": ("bfloat16", 2),
    "UInt16": ("uint16", 2),
    "ComplexFloat": ("complex64", 8),
    "ComplexDouble": ("complex128", 16),
    "UInt32": ("uint32", 4),
    "UInt64": ("uint64", 8),
}
_PEER = re.compile(r" \d+ ?(?:->|<-) ?(\d+)$")
# The last two close the parts of an uneven call.
_ENDS_OF_BATCHES = ":coalesced", ":ALLGATHER_coalesced", ":REDUCE_SCATTER_coalesced"
_NOWHERE = "", 0, False


class RefusedError(UnreadableError):
    """Unlike a damaged file, such a one is not passed over."""


class _Plain(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise RefusedError(
            f"it asks for {f'{module}.{name}'[:80]!r}, and a dump holds no class or function, "
            "so it is refused and nothing in it was run"
        )


def read_dump(path: Path, rank: int) -> Trace:
    if path.stat().st_size > MAX_BYTES:
        raise UnreadableError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
    data = path.read_bytes()
    try:
        is_json = data.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{")
        # From a file that it cannot peek into, pickle reads each opcode by a call of its own.
        dump = json.loads(data) if is_json else _Plain(io.BufferedReader(io.BytesIO(data))).load()
    except RefusedError:
        raise
    except (*MALFORMED, pickle.UnpicklingError, EOFError, MemoryError):
        raise UnreadableError(
            "it is cut short, or is neither a pickle nor JSON. If it is compressed, unpack it first"
        ) from None
    if not (isinstance(dump, dict) and "version" in dump and {"entries", "pg_config"} & {*dump}):
        raise UnreadableError("it is neither a recording nor a flight-recorder dump")
    try:
        if (major := typed(str, dump["version"]).partition(".")[0]) != "2":
            raise UnreadableError(f"it has version {major[:9]}, and this rankbook reads version 2")
        return _Reader(rank, dump.get("pg_config") or {}).read(dump.get("entries") or [])
    except UnreadableError:
        raise
    except MALFORMED as error:
        raise UnreadableError(f"it is damaged ({type(error).__name__}: {error})") from None


@lru_cache(maxsize=4096)
def _members(text: str) -> tuple[int, ...]:
    members = tuple(map(int, re.findall(r"\d+", text)))
    if max(members, default=0) >= MAX_RANKS:
        raise ValueError("a rank's number is impossible")
    return members


_is_program = lru_cache(maxsize=4096)(is_program)


def _place(frames: list[Json]) -> tuple[str, int, bool]:
    """The user's innermost line, and whether a backward pass lies between it and the call."""
    backward = False
    for frame in frames:
        file = frame["filename"]
        if _is_program(file) and file.endswith(".py"):
            return file, frame["line"], backward
        backward = backward or "/torch/autograd/" in file
    return "", 0, backward


class _Reader:
    def __init__(self, rank: int, config: Json) -> None:
        self.rank = rank
        self.groups = {
            name: _members(ranks if isinstance(ranks, str) else str(each(int, ranks)))
            for name, ranks in ((name, group["ranks"]) for name, group in config.items())
        }
        self.templates: list[Call] = []
        # The default group's size, where a call's sizes give it away.
        self.size = 0

    def read(self, entries: list[Json]) -> Trace:
        known: dict[object, int] = {}
        rows: list[list[Any]] = []
        # The rows of a batch, whose progress is told by an entry that follows them.
        batch: list[list[Any]] = []
        batch_key = None
        for entry in entries:
            name, group = entry["profiling_name"], entry["process_group"]
            seq, state = entry["collective_seq_id"], entry.get("state")
            start = entry["time_created_ns"]
            # gloo's state is always "scheduled", and it retires a call that has failed too.
            over = state == "completed" or (entry.get("retired") and name[:5] in ("gloo:", "c10d:"))
            end = (entry.get("time_discovered_completed_ns") or start) if over else math.nan
            key = group[0], seq, entry.get("p2p_seq_id")
            if key != batch_key:
                batch, batch_key = [], key
            if name.endswith(_ENDS_OF_BATCHES):
                for row in batch:
                    row[4] = end
                continue
            # NCCL's scatter records its inputs and outputs swapped.
            by_output = "scatter" in name.lower() and name != "nccl:scatter"
            sizes = entry["output_sizes" if by_output else "input_sizes"]
            sizes = sizes or (entry["output_sizes"] if ":recv" in name else ())
            dtypes = entry.get("input_dtypes") or entry.get("output_dtypes") or ("",)
            frames = entry.get("frames")
            like = (name, *group, dtypes[0], _place(frames) if frames else _NOWHERE)
            like += (*map(tuple, sizes),)
            if (template := known.get(like)) is None:
                template = known[like] = self._add_form(*like)
                if template >= 0 and self.templates[template].group == "default":
                    self.size = max(self.size, _group_size(self.templates[template].op, entry))
            if template >= 0 and not (batch and self.templates[template].peer is None):
                batch.append([len(rows) + 1, template, seq - 1, start, end])
                rows.append(batch[-1])
        listed = max((max(members, default=-1) for members in self.groups.values()), default=-1) + 1
        size = listed or self.size
        trace = Trace(self.rank, max(size, self.rank + 1), self.templates, _rows(rows), Last())
        trace.size_known = bool(size)
        trace.dropped = typed(int, entries[0].get("record_id", 0)) if entries else 0
        _number_messages(trace)
        return trace

    def _add_form(
        self, name: str, group: str, about: str, dtype: str, place: Any, *sizes: Any
    ) -> int:
        """Its index, or -1 for a message whose peer is not known."""
        title = name.partition(":")[2] or name
        letters = title.lower().replace("_", "")
        op = next((op for start, op in _OPS.items() if letters.startswith(start)), title)
        members = self.groups.get(typed(str, group), ())
        # Groups that were split from one parent may share a name.
        label = "default" if about == "default_pg" else f"{group} {members[:1]}"
        call = Call(self.rank, 0, op, label, members, file=place[0], line=typed(int, place[1]))
        call._via, call.phase = Via(backward=place[2]), "backward" if place[2] else None
        call.mesh_dim = about[5:] if about.startswith("mesh_") and about != "mesh_default" else None
        call.device = "cpu" if name.startswith("gloo:") else "device"
        if sizes and op != "barrier":
            call.dtype, width = _DTYPES.get(dtype, (dtype.lower(), 1))
            call.shape = each(int, sizes[0])
            call._count = sum(math.prod(each(int, size)) for size in sizes)
            call.nbytes = call._count * width
        # Sizes are expected to differ in these, and the second kind are parts of an uneven call.
        free = op == "all_to_all" or "oop" in letters or "sparse" in letters or title.endswith("_v")
        call._signature = op if free else f"{op} of {call._count} {call.dtype}"
        if op not in _OPS.values():
            call._signature = ""
        channel = Channel(label)
        if op in ("send", "recv"):
            if not (peer := _PEER.search(title)) or (members and int(peer[1]) >= len(members)):
                return -1
            call.peer, call._signature = members[int(peer[1])] if members else int(peer[1]), ""
            ends = (self.rank, call.peer) if op == "send" else (call.peer, self.rank)
            channel = Channel(label, *ends)
        call._sequence = SequenceNumber(channel, 0)
        self.templates.append(call)
        return len(self.templates) - 1


def _group_size(op: str, entry: Json) -> int:
    """From an op that joins or splits equal chunks, or else 0."""
    sides = entry.get("input_sizes") or (), entry.get("output_sizes") or ()
    chunk, whole = sorted(sum(math.prod(each(int, size)) for size in side) for side in sides)
    if op not in ("all_gather", "gather", "scatter", "reduce_scatter") or chunk <= 0:
        return 0
    return whole // chunk if whole % chunk == 0 and 1 < whole // chunk <= MAX_RANKS else 0


def _rows(given: list[list[Any]]) -> Rows:
    table = np.array(given, np.float64).reshape(len(given), 5).T
    seq, template, number = table[:3].astype(np.int64)
    start, end = table[3:] / 1e9
    status = np.where(np.isnan(end), Status.OPEN, Status.ENDED).astype(np.int8)
    return Rows(
        seq, template, number, np.zeros(len(seq), np.int8), status, start, start.copy(), end
    )


def _number_messages(trace: Trace) -> None:
    """A dump does not count a pair's messages, so the first that has not ended is number 0."""
    for channel, indices in trace.channels.items():
        if channel.dst is not None:
            ended = int((trace.rows.status[indices] == Status.ENDED).sum())
            trace.rows.number[indices] = np.arange(len(indices)) - ended


def complete_groups(traces: dict[int, Trace]) -> None:
    """gloo does not list a group's members, so they are taken to be those that have used it."""
    size = max(trace.world_size for trace in traces.values())
    known = any(trace.size_known for trace in traces.values())
    users: dict[str, set[int]] = {}
    # The groups in which some call has ended, or may have.
    working = {"default"}
    for rank, trace in traces.items():
        trace.world_size, trace.size_known = size, known
        for template in trace.templates:
            if not template.members:
                users.setdefault(template.group, set()).add(rank)
        ended = np.unique(trace.rows.template[trace.rows.status != Status.OPEN])
        working.update(trace.templates[index].group for index in ended)
    members = {group: tuple(sorted(ranks)) for group, ranks in users.items()}
    users.pop("default", None)
    for group in users.keys() - working:
        # All its users wait in its first call, so it may well have a member that never used it.
        siblings = [ranks for ranks in users.values() if ranks.isdisjoint(users[group])]
        members[group] = tuple(sorted({*traces}.difference(*siblings)))
    members["default"] = tuple(range(size))
    for trace in traces.values():
        for template in trace.templates:
            template.members = template.members or members[template.group]
