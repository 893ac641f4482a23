"""Which variables the step slider draws, and what they held around each step."""

from __future__ import annotations

from typing import NamedTuple

from rankbook._core.records import Buffer, Call, Snapshot
from rankbook._core.text import tensor_label
from rankbook._diagnose.schedule import Message

# In place of a name: the message itself, where no variable holds it.
MESSAGE = ""
_MESSAGE_ELEMENTS = 16


class Names(NamedTuple):
    before: str
    after: str


class BufferRow(NamedTuple):
    """One rank in one step."""

    before: Buffer | None
    after: Buffer | None
    calls: list[Call]


def sizes(calls: list[Call]) -> dict[str, int]:
    """Every variable in view of a message, the largest first."""
    found: dict[str, int] = {}
    for call in calls:
        for name, buffer in [
            *(call._shown.buffers or {}).items(),
            *(call._shown.buffers_later or {}).items(),
        ]:
            found[name] = max(found.get(name, 0), buffer.size)
    return dict(sorted(found.items(), key=lambda item: -item[1]))


def likeliest(calls: list[Call]) -> Names:
    """What the messages are taken from and, unless that changes too, what they land in."""
    first: dict[tuple[int, str], str] = {}
    changed, under = set[str](), {"send": set[str](), "recv": set[str]()}
    copied: dict[str, bool] = {}
    for call in calls:
        for name, buffer in [
            *(call._shown.buffers or {}).items(),
            *(call._shown.buffers_later or {}).items(),
        ]:
            # As text, so that a NaN equals itself.
            if first.setdefault((call.rank, name), str(buffer.values)) != str(buffer.values):
                changed.add(name)
        for name, buffer in (call._shown.buffers or {}).items():
            if any(buffer.in_message):
                under[call.op].add(name)
            if call.op == "send" and call.before:
                copied[name] = copied.get(name, True) and _holds(buffer, call.before[0])
    names = list(sizes(calls))
    sources = [name for name in names if name in under["send"] or copied.get(name)]
    if working := next((name for name in sources if name in changed), None):
        return Names(working, working)
    sources.sort(key=lambda name: name not in under["send"])
    sinks = [name for name in names if name in under["recv"]]
    return Names(next(iter(sources), MESSAGE), next(iter(sinks), MESSAGE))


def _holds(buffer: Buffer, message: Snapshot) -> bool:
    """Whether the message could be a copy of a part of the buffer, as far as the samples show."""
    sent = message.values.ravel().tolist()
    among = set(map(str, sent))
    share = len(buffer.values) * len(sent) // max(buffer.size, 1)
    return not sent or sum(str(value) in among for value in buffer.values) >= max(share, 1)


def pages(steps: list[list[Message]], ranks: list[int], names: Names) -> list[dict[int, BufferRow]]:
    """For as many steps as tensors were kept, or for all if none were."""
    calls = [[call for message in step for call in message.calls] for step in steps]
    kept = [all(call._shown.buffers is not None for call in step) for step in calls]
    count = kept.index(False) if kept[0] and not all(kept) else len(calls)
    rows = {rank: _rows([[c for c in s if c.rank == rank] for s in calls], names) for rank in ranks}
    return [{rank: rows[rank][n] for rank in ranks} for n in range(count)]


def _rows(steps: list[list[Call]], names: Names) -> list[BufferRow]:
    """One rank's. A moment is a time, and the variables as they were soon after it."""
    made = sorted((call for step in steps for call in step), key=lambda call: call.seq)
    now = (made[0].start, made[0]._shown.buffers or {}) if made else (0.0, {})
    ahead, rows = [call for call in made if call.op == "recv"], []
    for step in steps:
        now = max([now, *((c.start, c._shown.buffers or {}) for c in step)], key=lambda m: m[0])
        before = _without(ahead, *now, names.before)
        ahead = [call for call in ahead if call not in step]
        ends = [
            (call.end or call.start if call.op == "recv" else call.start, call._shown.buffers_later)
            for call in step
            if call._shown.buffers_later is not None
        ]
        now = max([*ends, now], key=lambda moment: moment[0])
        after = _without(ahead, *now, names.after)
        for call in step:
            if call.op == "send" and names.before == MESSAGE:
                before = _whole(call, call.before)
            if call.op == "recv" and names.after == MESSAGE:
                after = _whole(call, call.after)
        rows.append(BufferRow(before, after, step))
    return rows


def _without(ahead: list[Call], time: float, held: dict[str, Buffer], name: str) -> Buffer | None:
    """A receive that was posted early may have its data early, but that belongs to its own step."""
    if (buffer := held.get(name)) is None:
        return None
    for call in reversed(ahead):
        posted = (call._shown.buffers or {}).get(name)
        if call.start <= time and posted and posted.positions == buffer.positions:
            triples = zip(posted.in_message, posted.values, buffer.values, strict=True)
            buffer = buffer._replace(values=[old if due else new for due, old, new in triples])
    return buffer


def _whole(call: Call, tensors: list[Snapshot]) -> Buffer | None:
    if not tensors:
        return None
    values = tensors[0].values.ravel()[:_MESSAGE_ELEMENTS].tolist()
    label, count = tensor_label(call.dtype, call.shape), len(values)
    return Buffer(label, call._count, call.nbytes, list(range(count)), values, [True] * count)
