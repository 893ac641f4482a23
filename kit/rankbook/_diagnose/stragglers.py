"""Where the time in calls went: waiting for other ranks, or transfer."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from rankbook._core.records import Call, Pass, SequenceNumber

# Ranks start a cell, and are scheduled, some tens of milliseconds apart.
_NOTICEABLE = 0.1
Busy = dict[int, float]


class Span(NamedTuple):
    """A call waits from its start until `ready`, and transfers from then until `end`.

    Calls that overlap on a rank have different rows. One that never ended is drawn out to the
    last time on record.
    """

    call: Call
    ready: float
    end: float
    row: int


class Straggler(NamedTuple):
    """A rank that came last to `late` of its `calls`; it worked `seconds` longer than any other."""

    rank: int
    seconds: float
    late: int
    calls: int


class TimeSplit(NamedTuple):
    """The calls of one op at one line. All figures are sums over `ranks`."""

    op: str
    file: str
    line: int
    ranks: int
    calls: int
    nbytes: int
    waiting: float
    transfer: float


def _by_sequence(calls: Iterable[Call]) -> dict[SequenceNumber, list[Call]]:
    matching: dict[SequenceNumber, list[Call]] = defaultdict(list)
    for call in sorted(calls, key=lambda call: call.start):
        matching[call._sequence].append(call)
    return matching


def spans(calls: Sequence[Call], until: float = 0.0) -> list[Span]:
    """The calls in order of their start. The ranks were watched at least `until` then."""
    arrivals = {
        sequence: [call.start for call in each] for sequence, each in _by_sequence(calls).items()
    }
    horizon = max([until, *(call.end or call.start for call in calls)])
    busy_until: dict[int, list[float]] = defaultdict(list)
    result = []
    for call in sorted(calls, key=lambda call: call.start):
        if call.end is None:
            ready = end = horizon
        else:
            # A broadcast's root may be done before the last rank comes, and so never waited for it.
            starts, end = arrivals[call._sequence], max(call.end, call.start)
            ready = starts[bisect_right(starts, end) - 1]
        rows = busy_until[call.rank]
        row = next((row for row, until in enumerate(rows) if until <= call.start), len(rows))
        rows[row : row + 1] = [end]
        result.append(Span(call, ready, end, row))
    return result


def busy_times(calls: Sequence[Call], passes: Mapping[int, Sequence[Pass]]) -> tuple[Busy, float]:
    """The time that each rank spent outside calls, up to its last event; and the time in all."""
    own: dict[int, list[Call]] = defaultdict(list)
    for call in calls:
        own[call.rank].append(call)
    events: list[Call | Pass] = [*calls, *(one for each in passes.values() for one in each)]
    origin = min(event.start for event in events)
    horizon = max(event.end or event.start for event in events)
    busy = {}
    for rank, made in own.items():
        blocked = [(call._blocks_from or call.start, call.end or horizon) for call in made]
        blocked = [(start, end) for start, end in blocked if start <= end]
        ends = [end for _, end in blocked] + [one.end for one in passes.get(rank, ())]
        busy[rank] = max(*ends, made[-1].start, origin) - origin - _covered(blocked)
    return busy, horizon - origin


def find_straggler(calls: Sequence[Call]) -> Straggler | None:
    """The source of the waiting: the one rank that works for clearly longer than any other.

    A rank that is late because it has waited itself is thus not blamed.
    """
    if len({call.rank for call in calls}) < 2:
        return None
    busy, elapsed = busy_times(calls, {})
    rank, second = sorted(busy, key=busy.__getitem__, reverse=True)[:2]
    late = sum(
        last.rank == rank and any(call.end and call.end >= last.start for call in others)
        for *others, last in _by_sequence(calls).values()
    )
    seconds = busy[rank] - busy[second]
    if not late or seconds < max(_NOTICEABLE, 0.2 * elapsed):
        return None
    return Straggler(rank, seconds, late, sum(call.rank == rank for call in calls))


def _covered(intervals: list[tuple[float, float]]) -> float:
    """The length of their union: async calls wait at the same time."""
    total, reached = 0.0, float("-inf")
    for start, end in sorted(intervals):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def totals(timed: Iterable[Span]) -> list[TimeSplit]:
    """By op and line, the slowest first."""
    sites: dict[tuple[str, str, int], list[Span]] = defaultdict(list)
    for span in timed:
        sites[span.call.op, span.call.file, span.call.line].append(span)
    rows = [
        TimeSplit(
            *site,
            ranks=len({span.call.rank for span in group}),
            calls=len(group),
            nbytes=sum(span.call.nbytes for span in group),
            waiting=sum(span.ready - span.call.start for span in group),
            transfer=sum(span.end - span.ready for span in group),
        )
        for site, group in sites.items()
    ]
    return sorted(rows, key=lambda row: -(row.waiting + row.transfer))
