"""The parts of a recording's lines, to JSON and back. docs/recording-format.md specifies them.

Reading checks each type, and raises one of `MALFORMED` for what is not as specified.
"""

import hashlib
import socket
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from functools import cache, lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from rankbook._core.protocol import Clue, Frame, Raised
from rankbook._core.records import Call, Channel, SequenceNumber, Unit, Via

FORMAT, MARK = 1, "rankbook_recording"
MAX_RANKS = 1 << 20
MALFORMED = (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError)
Json = dict[str, Any]
T = TypeVar("T")


class Status(IntEnum):
    OPEN = 0
    ENDED = 1
    # In the transport, as when a peer has gone or a timeout has run out.
    FAILED = 2
    # The backend did not take it, so it has no place in its channel.
    REFUSED = 3


def typed(kind: type[T], value: Any) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"{kind.__name__} expected, not {type(value).__name__}")
    return value


def optional(kind: type[T], value: Any) -> T | None:
    return None if value is None else typed(kind, value)


def each(kind: type[T], values: Iterable[Any]) -> tuple[T, ...]:
    return tuple([typed(kind, value) for value in values])


@cache
def machine() -> str:
    """The same in processes that share their process ids, and in no others."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        identity = f"{boot}{Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        identity = socket.gethostname()
    return hashlib.blake2b(identity.encode(), digest_size=6).hexdigest()


def dump_members(members: Sequence[int]) -> list[list[int]]:
    """As runs of [first, count, stride]."""
    runs: list[list[int]] = []
    for rank in members:
        first, count, stride = runs[-1] if runs else (0, 0, 0)
        if count == 1 or (count and rank == first + count * stride):
            runs[-1] = [first, count + 1, rank - first if count == 1 else stride]
        else:
            runs.append([rank, 1, 1])
    return runs


def load_members(runs: Any) -> tuple[int, ...]:
    return _members(tuple([each(int, run) for run in runs]))


@lru_cache(maxsize=4096)
def _members(runs: tuple[tuple[int, ...], ...]) -> tuple[int, ...]:
    """Cached, so that a thousand ranks share one tuple."""
    if not 0 < sum(abs(count) for _, count, _ in runs) <= MAX_RANKS:
        raise ValueError("a group's size is impossible")
    return tuple(chain(*(range(first, first + n * stride, stride) for first, n, stride in runs)))


_BLANK = Call(0, 0, "", "", ())
# The fields of a call that are stored as they are, with their types.
_PLAIN: dict[str, type] = {
    **dict.fromkeys(("op", "group", "dtype", "reduce_op", "device", "file", "module"), str),
    **dict.fromkeys(("phase", "mesh_dim", "thread", "_model", "_signature"), str),
    **dict.fromkeys(("nbytes", "root", "peer", "line", "_microbatch", "_count"), int),
    "_queued": bool,
}
_KEYS = {name: name.lstrip("_") for name in _PLAIN} | {"_count": "elements"}
_NAMES = {key: name for name, key in _KEYS.items()}


def dump_template(call: Call) -> Json:
    """All of a call but its rank, its numbers and its times, less what has its default."""
    data = {k: value for n, k in _KEYS.items() if (value := getattr(call, n)) != getattr(_BLANK, n)}
    rest = {
        "members": dump_members(call.members),
        "awaits": dump_members(call._awaits),
        "channel": call._sequence.channel,
        "shape": call.shape,
        "parameters": call.parameters[:64],
        "split_rows": call.splits,
        "split_elements": call._splits,
        "via": call._via,
        "unit": call._unit and call._unit._replace(idle=call._unit.idle[:64]),
        "handling": call._handling and dump_raised(call._handling),
    }
    return data | {key: value for key, value in rest.items() if value}


def load_template(data: Json, rank: int) -> Call:
    call = Call(rank, 0, data["op"], data["group"], load_members(data["members"]))
    for key in data.keys() & _NAMES:
        setattr(call, _NAMES[key], typed(_PLAIN[_NAMES[key]], data[key]))
    call._sequence = SequenceNumber(load_channel(data["channel"]), 0)
    call.shape = each(int, data.get("shape", ()))
    call.parameters = each(str, data.get("parameters", ()))
    if "awaits" in data:
        call._awaits = load_members(data["awaits"])
    if "split_rows" in data:
        call.splits = _splits(data["split_rows"], call)
        call._splits = _splits(data["split_elements"], call)
    if "via" in data:
        *words, backward = data["via"]
        library, stage, function = each(str, words)
        call._via = Via(library, stage, function, bool(backward))
    if "unit" in data:
        name, age, idle = data["unit"]
        call._unit = Unit(typed(str, name), typed(int, age), each(str, idle))
    if "handling" in data:
        call._handling = load_raised(data["handling"])
    return call


def _splits(sides: Any, call: Call) -> tuple[tuple[int, ...], tuple[int, ...]]:
    sent, awaited = (each(int, side) for side in sides)
    if not len(sent) == len(awaited) == len(call.members) or call.rank not in call.members:
        raise ValueError("the splits do not fit the group")
    return sent, awaited


def load_channel(data: Any) -> Channel:
    group, src, dst, tag = data
    return Channel(typed(str, group), optional(int, src), optional(int, dst), typed(int, tag))


def load_frames(data: Any) -> list[Frame]:
    return [
        Frame(typed(str, file), typed(int, line), typed(str, function), bool(user))
        for file, line, function, user in data
    ]


def dump_raised(raised: Raised) -> Json:
    return {
        "type": raised.kind,
        "text": raised.text,
        "frames": raised.frames,
        "time": raised.time,
        "transport": raised.transport,
        "cause": raised.cause and dump_raised(raised.cause),
    } | ({"clue": raised.clue} if raised.clue else {})


def load_raised(data: Mapping[str, Any]) -> Raised:
    kind = typed(str, data["type"])
    return Raised(
        kind,
        typed(str, data["text"]).strip() or kind or "?",
        load_frames(data["frames"]),
        float(data["time"]),
        transport=bool(data["transport"]),
        cause=load_raised(data["cause"]) if data.get("cause") else None,
        clue=Clue(typed(str, clue[0]), typed(dict, clue[1]))
        if (clue := data.get("clue"))
        else None,
    )
