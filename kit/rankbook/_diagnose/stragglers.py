"""Where the time in calls went: waiting for other ranks, or transfer."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from statistics import fmean, median
from typing import NamedTuple

from rankbook._core.records import Call, Pass, SequenceNumber
from rankbook._diagnose.step_time import Cover, RankProfile, Steps, blocked_in, find_steps

# Ranks start a cell, and are scheduled, some tens of milliseconds apart.
_NOTICEABLE, _LARGE_SHARE = 0.1, 0.2
# A lead is steady in this share of at least so many steps.
_STEADY, _FEWEST_STEPS = 0.75, 4
# A steady lead makes a straggler from this share of a step on, and from this many seconds.
_SHARE, _LEAST = 0.05, 0.001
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


class Straggling(NamedTuple):
    """How much longer the slowest ranks work, outside their calls, than any other rank does."""

    ranks: tuple[int, ...]
    # In a usual step if `steady`, and otherwise in the mean of all steps.
    seconds: float
    share: float
    # They were the slowest in `slowest` of `steps`.
    slowest: int
    steps: int
    # The share of a usual step by which its slowest rank leads, whichever that is.
    turns: float
    steady: bool
    holds_up: bool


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


def by_rank(calls: Iterable[Call]) -> dict[int, list[Call]]:
    own: dict[int, list[Call]] = defaultdict(list)
    for call in calls:
        own[call.rank].append(call)
    return dict(own)


def busy_times(calls: Sequence[Call], passes: Mapping[int, Sequence[Pass]]) -> tuple[Busy, float]:
    """The time that each rank spent outside calls, up to its last event; and the time in all."""
    events: list[Call | Pass] = [*calls, *(one for each in passes.values() for one in each)]
    origin = min(event.start for event in events)
    horizon = max(event.end or event.start for event in events)
    busy = {}
    for rank, made in by_rank(calls).items():
        blocked = Cover(blocked_in(made, passes.get(rank, ()), horizon))
        ends = [*blocked.ends[-1:], *(one.end for one in passes.get(rank, ()))]
        busy[rank] = max(*ends, made[-1].start, origin) - origin - blocked.seconds(origin, horizon)
    return busy, horizon - origin


def find_lead(
    calls: Sequence[Call], steps: Steps | None, profiles: Mapping[int, RankProfile]
) -> Straggling | None:
    """Work is compared, and not arrivals, so a rank that has itself been waiting is not blamed."""
    own = by_rank(calls)
    if len(own) < 2:
        return None
    if steps and steps.unit and len(steps.durations) > 1 and steps.windows.keys() == own.keys():
        horizon, work = max(call.end or call.start for call in calls), {}
        for rank, windows in steps.windows.items():
            passes = profiles[rank].passes if rank in profiles else ()
            blocked = Cover(blocked_in(own[rank], passes, horizon))
            work[rank] = [end - start - blocked.seconds(start, end) for start, end in windows]
        lead = _lead(work, steps.durations)
    else:
        busy, elapsed = busy_times(calls, {})
        lead = _lead({rank: [seconds] for rank, seconds in busy.items()}, [elapsed])
    return lead._replace(holds_up=lead.holds_up and _late(calls, lead.ranks) > 0)


def _lead(work: Mapping[int, list[float]], durations: list[float]) -> Straggling:
    count, usual = len(durations), median(durations) or 1
    order = sorted(work, key=lambda rank: -median(work[rank]))
    turns = median(top[-1] - top[-2] for top in map(sorted, zip(*work.values(), strict=True)))

    def ahead(slow: Collection[int], rest: Collection[int]) -> list[float]:
        return [min(work[r][n] for r in slow) - max(work[r][n] for r in rest) for n in range(count)]

    steady = None
    for size in range(1, len(order) if count >= _FEWEST_STEPS else 0):
        slow, rest = order[:size], order[size:]
        if seconds := min(_steady_gap(ahead(slow, [rank])) for rank in rest):
            large = seconds >= max(_LEAST, _SHARE * usual)
            wins = sum(gap > 0 for gap in ahead(slow, rest))
            lead = Straggling(
                tuple(sorted(slow)), seconds, seconds / usual, wins, count, 0, True, large
            )
            if large:
                return lead
            steady = lead if size == 1 else steady
    # A rank that is slow only now and then, as when it alone saves checkpoints.
    rank, *rest = sorted(work, key=lambda rank: -sum(work[rank]))
    gaps, seconds = ahead([rank], rest), fmean(work[rank]) - fmean(work[rest[0]])
    share, wins = seconds / (fmean(durations) or 1), sum(gap > 0 for gap in gaps)
    # Where ranks take turns, one of them may by chance have had more turns.
    alone = sum(gap for gap in gaps if gap > 0) >= 4 * -sum(gap for gap in gaps if gap < 0)
    large = alone and seconds * count >= _NOTICEABLE and share >= _LARGE_SHARE
    if steady and not large:
        return steady
    return Straggling((rank,), seconds, share, wins, count, turns / usual, False, large)


def _steady_gap(gaps: list[float]) -> float:
    """Their median, if it stands clear of their scatter and most are positive. Otherwise 0."""
    middle = median(gaps)
    noise = 4 * median(abs(gap - middle) for gap in gaps) / len(gaps) ** 0.5
    return middle * (middle > noise and sum(gap > 0 for gap in gaps) >= _STEADY * len(gaps))


def _late(calls: Sequence[Call], ranks: Sequence[int]) -> int:
    """The calls at which one of these ranks came last, and some other rank was waiting."""
    return sum(
        last.rank in ranks
        and any(c.end and c.end >= last.start and c.rank not in ranks for c in others)
        for *others, last in _by_sequence(calls).values()
    )


def find_straggler(calls: Sequence[Call]) -> Straggler | None:
    """The one rank that holds the others up, going by the calls alone."""
    lead = find_lead(calls, find_steps(by_rank(calls), {}), {})
    if not (lead and lead.holds_up and len(lead.ranks) == 1):
        return None
    (rank,), seconds = lead.ranks, lead.seconds * lead.steps
    return Straggler(rank, seconds, _late(calls, [rank]), sum(call.rank == rank for call in calls))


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
