"""Finds calls that share a slot and disagree, as the guard would have in a lab."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankbook._core.records import Call, Channel, SequenceNumber
from rankbook._diagnose import stalls
from rankbook._features.recording.read.trace import Trace

# How many calls with splits are compared in full on a channel, of those that fail a quick sum.
_DOUBTS = 8


def first_mismatch(traces: Mapping[int, Trace]) -> Call | None:
    """The call that a lab would have held back: the first to differ from one before it."""
    names: dict[object, int] = {None: 0, "": 0}
    parts: dict[Channel, list[NDArray[Any]]] = {}
    for trace in traces.values():
        marks = [_marks(form, names) for form in trace.forms]
        table = np.column_stack([trace.rows.number, trace.column(marks).reshape(-1, 4)])
        # While a receive from any source is open, nobody knows which message is next.
        unordered = any(form.op == "recv" and form.peer is None for form in trace.forms)
        for channel, indices in trace.channels.items():
            if not (unordered and channel.dst == trace.rank):
                parts.setdefault(channel, []).append(table[indices])
    found = []
    for channel, own in parts.items():
        sequences = (SequenceNumber(channel, number) for number in _doubtful(np.concatenate(own)))
        found.append(next(filter(None, (_held(traces, sequence) for sequence in sequences)), None))
    return min(filter(None, found), key=lambda call: call.start, default=None)


def _marks(form: Call, names: dict[object, int]) -> tuple[int, int, int, int]:
    """Numbers for its signature, its unit's name and its unit's age, where 0 is none, and a sum."""
    unit = form._unit
    words = form._signature, unit and unit.name, unit and (unit.age,)
    signature, name, age = (names.setdefault(word, len(names)) for word in words)
    if not form._splits:
        return signature, name, age, 0
    # Over a call's members, these add up to 0 if each expects what the other sends.
    sent, awaited = np.array(form._splits, np.float64).astype(np.int64)
    places, me = np.arange(len(sent)) + 1, form.members.index(form.rank)
    source, target = places * places * 7919 + 1, places * places * places * 104_729 + places
    return (
        signature,
        name,
        age,
        int((source[me] * sent * target - source * awaited * target[me]).sum()),
    )


def _doubtful(table: NDArray[Any]) -> Iterator[int]:
    table = table[table[:, 1] != 0]
    if not len(table):
        return
    number, signature, name, age, sums = table[np.argsort(table[:, 0], kind="stable")].T
    same = number[1:] == number[:-1]
    units = (np.diff(name) != 0) & (np.diff(age) != 0) & (name[1:] != 0) & (name[:-1] != 0)
    differing = number[1:][same & ((np.diff(signature) != 0) | units)][:1]
    starts = np.flatnonzero(np.concatenate([[True], ~same]))
    # A call that is not on record for all its members fails the sum as well.
    failing = np.add.reduceat(sums, starts) != 0
    sizes = np.diff(starts, append=len(number))
    whole = number[starts[failing & (sizes == sizes.max())]][:_DOUBTS]
    yield from sorted(
        {*differing.tolist(), *whole.tolist(), *number[starts[failing]][-2:].tolist()}
    )


def _held(traces: Mapping[int, Trace], sequence: SequenceNumber) -> Call | None:
    calls = filter(None, (trace.find(sequence) for trace in traces.values()))
    first, *rest = sorted((call for call in calls if call._signature), key=lambda call: call.start)
    for call in rest:
        mine, theirs = call._unit, first._unit
        other_unit = mine and theirs and mine.name != theirs.name and mine.age != theirs.age
        if call._signature != first._signature or other_unit:
            return call
    by_rank = {call.rank: call for call in (first, *rest)}
    if len({len(call.members) for call in by_rank.values()}) > 1:
        return None
    pairs = stalls.split_disagreements(by_rank)
    later = [max(by_rank[a], by_rank[b], key=lambda call: call.start) for a, b in pairs]
    return min(later, key=lambda call: call.start, default=None)
