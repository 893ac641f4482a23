"""Where the time of a training step goes on each rank."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from statistics import fmean, median
from typing import NamedTuple

from rankbook._core.records import Call, Pass
from rankbook._core.totals import site_of

DATA, OTHER, WAITING, TRANSFER = "data", "other", "waiting", "transfer"
PHASES = ("forward", "backward", "optimizer")
PARTS = (DATA, *PHASES, WAITING, TRANSFER, OTHER)
# An early step that takes this many times the later ones' median is still warming up.
_COLD = 1.3
# The key of the ranks' profiles among a result's records.
PROFILES = "Timeline"
Interval = tuple[float, float]


class Spot(NamedTuple):
    """The user's innermost line on a sampled stack."""

    file: str
    line: int
    function: str
    loads_data: bool


class RankProfile(NamedTuple):
    """What a rank noted of its main thread during a cell."""

    passes: list[Pass]
    # The ends of the optimizer steps, after `skipped` that are no longer on record.
    steps: list[float]
    skipped: int
    # The time for which all of this is on record.
    began: float
    ended: float
    # The stack is sampled only under --timeline.
    times: list[float] | None
    spots: list[Spot]


class Steps(NamedTuple):
    """The same steps on every rank, with the warm-up left out."""

    windows: dict[int, list[Interval]]
    # "step" for an optimizer's, "round" for a loop without one, and "" for the whole cell.
    unit: str
    warm_up: int

    @property
    def durations(self) -> list[float]:
        return [fmean(b - a for a, b in step) for step in zip(*self.windows.values(), strict=True)]


class TimeUse(NamedTuple):
    """One rank's seconds in one step."""

    parts: dict[str, float]
    # By line, and by the phase or `OTHER`. Time in which a call blocks the rank is on no line.
    lines: dict[tuple[Spot, str], float]


def find_steps(
    calls: Mapping[int, list[Call]], profiles: Mapping[int, RankProfile]
) -> Steps | None:
    """None unless the ranks repeat something, and have a step left after the first."""
    marks, unit = {r: dict(enumerate(p.steps, p.skipped + 1)) for r, p in profiles.items()}, "step"
    if not any(marks.values()):
        marks = {r: {c._step: c.start for c in own[::-1] if c._step} for r, own in calls.items()}
    if not any(marks.values()):
        made = [call for own in calls.values() for call in own]
        # A pipeline's microbatches overlap, and are no steps.
        if any(call.op == "recv" for call in made) and (
            any(call.phase for call in made) or any(each.passes for each in profiles.values())
        ):
            return None
        marks, unit = {rank: _rounds(own) for rank, own in calls.items()}, "round"
    # A rank with no optimizer, such as one that only serves data, has no steps to compare.
    if not (marks := {rank: own for rank, own in marks.items() if len(own) > 1}):
        return None
    since = {rank: profiles[rank].began if rank in profiles else 0.0 for rank in marks}
    numbers = sorted(
        set.intersection(
            *({n for n in own if own.get(n - 1, -1) >= since[rank]} for rank, own in marks.items())
        )
    )
    if not numbers:
        return None
    windows = {rank: [(own[n - 1], own[n]) for n in numbers] for rank, own in marks.items()}
    durations = Steps(windows, unit, 0).durations
    half = len(durations) // 2
    usual = median(durations[half:])
    cold = next((n for n in range(half) if durations[n] <= _COLD * usual), half)
    steady = {rank: own[cold:] for rank, own in windows.items()}
    if numbers[0] > 2:
        return Steps(windows, unit, 0)
    return Steps(steady, unit, cold + 1)


def _rounds(calls: list[Call]) -> dict[int, float]:
    """The ends of a call that a loop makes once each time round, as it does most of its calls."""
    sites: dict[object, list[float]] = defaultdict(list)
    for call in calls:
        if call.end is not None:
            sites[site_of(call), call.peer, call.parameters].append(call.end)
    repeated = sorted((ends for ends in sites.values() if len(ends) > 2), key=len)
    if not repeated:
        return {}
    ((count, _),) = Counter(map(len, repeated)).most_common(1)
    ends = max((ends for ends in repeated if len(ends) == count), key=lambda ends: ends[0])
    return dict(enumerate(sorted(ends), 1))


def blocked_in(calls: Sequence[Call], passes: Sequence[Pass], horizon: float) -> list[Interval]:
    """For each of a rank's calls, when it held the rank up. That may be an empty interval."""
    starts = [call._blocks_from or call.start for call in calls]
    ends = [call.end or horizon for call in calls]
    backward = [one for one in passes if one.phase == "backward"]
    # DDP waits for its buckets, in C++, only once it has started the last of them.
    seen: set[object] = set()
    last, step = 0.0, -1
    for index in reversed(range(len(calls))):
        call = calls[index]
        if call._via.stage == "gradient":
            if (bucket := call.parameters or call.shape) in seen or call._step != step:
                seen, last, step = set(), call.start, call._step
            seen.add(bucket)
            starts[index] = last
            # Its end is noted by a callback, which may have had to wait for the GIL.
            inside = bisect_right(backward, call.start, key=lambda one: one.start) - 1
            if inside >= 0 and backward[inside].end > call.start and not call._queued:
                ends[index] = min(ends[index], backward[inside].end)
        elif call.thread != "MainThread" or (
            call._via.library == "functional" and not (call._blocks_from or call._queued)
        ):
            starts[index] = ends[index]
    return [(min(start, end), end) for start, end in zip(starts, ends, strict=True)]


class Cover:
    """The union of some intervals."""

    def __init__(self, intervals: Iterable[Interval]) -> None:
        self.starts: list[float] = []
        self.ends: list[float] = []
        for start, end in sorted(intervals):
            if self.ends and start <= self.ends[-1]:
                self.ends[-1] = max(end, self.ends[-1])
            elif end > start:
                self.starts.append(start)
                self.ends.append(end)

    def within(self, start: float, end: float) -> list[Interval]:
        touched = range(bisect_right(self.ends, start), bisect_left(self.starts, end))
        return [(max(self.starts[n], start), min(self.ends[n], end)) for n in touched]

    def seconds(self, start: float, end: float) -> float:
        return sum(b - a for a, b in self.within(start, end))


def usages(
    windows: list[Interval], covers: Mapping[str, Cover], profile: RankProfile | None
) -> list[TimeUse]:
    """A moment counts for the first of `covers` that has it, and otherwise for `OTHER`.

    The parts are thus measured. Samples only share a stretch of time out among its lines.
    """
    times, spots = (profile.times or [], profile.spots) if profile else ([], [])
    found = []
    for window in windows:
        usage = TimeUse(dict.fromkeys(PARTS, 0.0), defaultdict(float))
        free = [window]
        stretches: dict[str, list[Interval]] = {}
        for part, cover in covers.items():
            taken = [cover.within(*gap) for gap in free]
            stretches[part] = [piece for pieces in taken for piece in pieces]
            free = [
                (left[1], right[0])
                for (start, end), pieces in zip(free, taken, strict=True)
                for left, right in pairwise([(start, start), *pieces, (end, end)])
                if right[0] > left[1]
            ]
        for part, pieces in (stretches | {OTHER: free}).items():
            usage.parts[part] = sum(end - start for start, end in pieces)
            for start, end in () if part in (WAITING, TRANSFER) else pieces:
                first, stop = bisect_left(times, start), bisect_left(times, end)
                # Each sample stands for the time that is nearer to it than to any other.
                edges = [start, *((a + b) / 2 for a, b in pairwise(times[first:stop])), end]
                for spot, (a, b) in zip(spots[first:stop], pairwise(edges), strict=False):
                    usage.lines[spot, part] += b - a
        data = sum(
            s for (spot, part), s in usage.lines.items() if part == OTHER and spot.loads_data
        )
        usage.parts[DATA], usage.parts[OTHER] = data, max(usage.parts[OTHER] - data, 0)
        found.append(usage)
    return found


def average(some: Sequence[TimeUse], scale: float = 1) -> TimeUse:
    mean = TimeUse(dict.fromkeys(PARTS, 0.0), defaultdict(float))
    for usage in some:
        for part, seconds in usage.parts.items():
            mean.parts[part] += scale * seconds / len(some)
        for line, seconds in usage.lines.items():
            mean.lines[line] += scale * seconds / len(some)
    return mean


def median_step(own: Sequence[TimeUse], durations: Sequence[float]) -> TimeUse:
    """The mean of the middle half of the steps, scaled to the median, so that the parts add up."""
    order = sorted(range(len(own)), key=durations.__getitem__)
    cut = (len(order) + 1) // 4
    middle = order[cut : len(order) - cut]
    return average(
        [own[n] for n in middle], median(durations) / fmean(durations[n] for n in middle)
    )
