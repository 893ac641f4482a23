"""Finds calls that have the same sequence number and differ, as the guard would have in a lab."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankbook._core.records import Call, Channel, SequenceNumber
from rankbook._diagnose import mismatch
from rankbook._features.recording.read.trace import Trace

# How many calls with splits are compared in full on a channel, of those that fail a quick sum.
_DOUBTS = 8


def first_mismatch(traces: Mapping[int, Trace]) -> Call | None:
    """The call that a lab would have held back: the first to differ from one before it."""
    numbers: dict[tuple[str, ...], int] = {(): 0}
    parts: dict[Channel, list[NDArray[Any]]] = {}
    for trace in traces.values():
        marks = [_marks(template, numbers) for template in trace.templates]
        table = np.column_stack([trace.rows.number, trace.column(marks).reshape(-1, 2)])
        # While a receive from any source is open, nobody knows which message is next.
        unordered = any(
            template.op == "recv" and template.peer is None for template in trace.templates
        )
        for channel, indices in trace.channels.items():
            if not (unordered and channel.dst == trace.rank):
                parts.setdefault(channel, []).append(table[indices])
    found, terms = [], list(numbers)
    for channel, own in parts.items():
        doubtful = _doubtful(np.concatenate(own), terms)
        sequences = (SequenceNumber(channel, number) for number in doubtful)
        found.append(next(filter(None, (_held(traces, sequence) for sequence in sequences)), None))
    return min(filter(None, found), key=lambda call: call.start, default=None)


def _marks(template: Call, numbers: dict[tuple[str, ...], int]) -> tuple[int, int]:
    """A number for its terms, which is 0 if they are unknown, and a checksum of its splits."""
    number = (
        numbers.setdefault(mismatch.terms(template), len(numbers)) if template._signature else 0
    )
    if not template._splits:
        return number, 0
    # Over a call's members, these add up to 0 if each expects what the other sends.
    sent, awaited = np.array(template._splits, np.float64).astype(np.int64)
    places, me = np.arange(len(sent)) + 1, template.members.index(template.rank)
    source, target = places * places * 7919 + 1, places * places * places * 104_729 + places
    return number, int((source[me] * sent * target - source * awaited * target[me]).sum())


def _doubtful(table: NDArray[Any], terms: list[tuple[str, ...]]) -> Iterator[int]:
    """The sequence numbers of a channel that are worth comparing in full."""
    table = table[table[:, 1] != 0]
    if not len(table):
        return
    number, kind, sums = table[np.argsort(table[:, 0], kind="stable")].T
    same = number[1:] == number[:-1]
    unlike = np.flatnonzero(same & (np.diff(kind) != 0))
    _, firsts = np.unique(kind[unlike] * len(terms) + kind[unlike + 1], return_index=True)
    differing = [
        int(number[at])
        for at in unlike[firsts]
        if mismatch.terms_differ(terms[kind[at]], terms[kind[at + 1]])
    ]
    starts = np.flatnonzero(np.concatenate([[True], ~same]))
    # A call that is not on record for all its members fails the sum as well.
    failing = np.add.reduceat(sums, starts) != 0
    sizes = np.diff(starts, append=len(number))
    whole = number[starts[failing & (sizes == sizes.max())]][:_DOUBTS]
    yield from sorted(
        {*sorted(differing)[:1], *whole.tolist(), *number[starts[failing]][-2:].tolist()}
    )


def _held(traces: Mapping[int, Trace], sequence: SequenceNumber) -> Call | None:
    calls = filter(None, (trace.find(sequence) for trace in traces.values()))
    first, *rest = sorted((call for call in calls if call._signature), key=lambda call: call.start)
    for call in rest:
        if mismatch.terms_differ(mismatch.terms(call), mismatch.terms(first)):
            return call
    if len({len(call.members) for call in (first, *rest)}) > 1:
        return None
    arrived: dict[int, mismatch.Splits] = {}
    for call in (first, *rest):
        if splits := call._splits:
            arrived[me := call.members.index(call.rank)] = splits
            if any(mismatch.splits_differ(me, splits, *other) for other in arrived.items()):
                return call
    return None
