"""Puts what a rank has measured into a cell's result."""

from bisect import bisect_right
from dataclasses import replace
from itertools import pairwise

from rankbook._core.memory_ledger import thinned
from rankbook._core.records import (
    MAX_SAMPLES,
    MEMORY_KINDS,
    Breakdown,
    CellResult,
    MemorySample,
    Moment,
)


def add_rank(
    result: CellResult, rank: int, samples: list[MemorySample], breakdown: Breakdown | None
) -> None:
    """A peak lies between two samples more often than not, and the curve must reach it."""
    if breakdown and result._device == "cpu":
        room = min(MAX_SAMPLES - len(samples), 300)
        samples = _with_moments(samples, thinned(breakdown.moments, room))
    elif result._device != "heap":
        samples = _with_peak(samples)
    result.memory[rank] = samples
    if breakdown:
        # An allocator rounds sizes up, and serves workspaces that are no tensors.
        if (unseen := samples[-1].max_allocated - breakdown.top.allocated) > 0:
            breakdown.top.sizes[MEMORY_KINDS.index("other")] += unseen
            rest = breakdown.modules.setdefault("", {})
            rest["other"] = rest.get("other", 0) + unseen
        result._breakdowns[rank] = breakdown
        result.peak[rank] = dict(zip(MEMORY_KINDS, breakdown.top.sizes, strict=True))


def _with_moments(samples: list[MemorySample], moments: list[Moment]) -> list[MemorySample]:
    """A moment knows only of tensors. Its other figures are those of the sample before it."""
    times, added, highest = [sample.time for sample in samples], [], 0
    for moment in moments:
        highest = max(highest, moment.allocated)
        if times[0] < moment.time < times[-1]:
            before = samples[bisect_right(times, moment.time) - 1]
            sizes = moment.allocated, max(highest, before.max_allocated)
            sample = MemorySample(moment.time, *sizes, before.reserved, before.max_reserved)
            added.append(replace(sample, _seq=before._seq, _file=moment.file, _line=moment.line))
    return sorted([*samples, *added], key=lambda sample: sample.time)


def _with_peak(samples: list[MemorySample]) -> list[MemorySample]:
    """An allocator tells how high the peak was, but only by which sample it had passed."""
    rises = [
        n for n, (a, b) in enumerate(pairwise(samples), 1) if b.max_allocated > a.max_allocated
    ]
    if not rises or (after := samples[rises[-1]]).allocated == after.max_allocated:
        return samples
    peak = replace(after, allocated=after.max_allocated, _op="", _file="", _line=0)
    return [*samples[: rises[-1]], peak, *samples[rises[-1] :]]
