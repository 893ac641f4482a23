"""Memory that grows with every iteration of a loop and is still held when the cell ends."""

import textwrap
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

from rankbook._core.findings import Finding, Kind, Parts, Reader
from rankbook._core.records import LiveTensor, MemorySample
from rankbook._core.text import bytes_label, line_label, plural, ranks_label
from rankbook._diagnose.remedies import Advice

KIB, MIB, GIB = 2**10, 2**20, 2**30
# An upper bound on what rankbook's own record of a call adds to the heap.
_RECORD_BYTES = 4 * KIB


class _Meter(NamedTuple):
    """One quantity that can grow, the least growth worth a warning, and how to say it."""

    read: Callable[[MemorySample], int]
    least_total: int
    least_step: int
    what: str
    advice: str
    while_flat: tuple[str, ...] = ()


_TO_TRACE = [
    (reader, f"Run {how} to see which line allocates them.")
    for reader, how in [
        (Reader.NOTEBOOK, "the cell with %%px --memory"),
        (Reader.SHELL, "it with --memory"),
        (Reader.RECORDING, "the script with `rankbook run --memory`"),
    ]
]
_TENSORS = _Meter(
    lambda s: s.allocated, 4 * MIB, 4 * KIB, "allocated memory grows by {}", Advice.DETACH
)
_HEAP = _Meter(
    lambda s: s.allocated - _RECORD_BYTES * min(s._seq, 10_000),
    16 * MIB,
    16 * KIB,
    "memory in use grows by {}",
    Advice.DETACH,
)
_RESERVED = _Meter(
    lambda s: s.reserved,
    128 * MIB,
    0,
    "reserved memory grows by {} while allocated stays flat",
    Advice.ALLOCATOR,
    ("allocated", "max_allocated"),
)
_FREE = _Meter(
    lambda s: -(s.free or 0),
    256 * MIB,
    0,
    "the device's free memory falls by {} while allocated and reserved stay flat",
    "The memory goes outside torch's allocator: to the driver, the communication library or "
    "another process on the device.",
    ("allocated", "max_allocated", "reserved"),
)


class _Growth(NamedTuple):
    site: MemorySample
    step: float
    iterations: int
    calls_per_iteration: int


def find_leaks(
    samples: dict[int, list[MemorySample]],
    *,
    capacity: int | None,
    largest: dict[int, list[LiveTensor]],
    cell: str,
    exact: bool,
    device: str = "cpu",
) -> list[Finding]:
    """One finding for each way in which memory grows. A rank's last sample is the cell's end.

    `capacity` is the bytes left on the device. Without `exact`, `allocated` is the whole heap.
    On a CPU `reserved` is the resident size, which grows for too many harmless reasons.
    """
    on_cpu = device == "cpu" or not exact
    meters = [_TENSORS if exact else _HEAP] + ([] if on_cpu else [_RESERVED, _FREE])
    leaks: dict[_Meter, dict[int, _Growth]] = defaultdict(dict)
    for rank, series in sorted(samples.items()):
        for meter in meters:
            growth = _growth(series, meter)
            if growth and all(_is_flat(series, name, growth) for name in meter.while_flat):
                leaks[meter][rank] = growth
                break
    if len(leaks) > 1:
        # Ranks may share a device, and then one's leak lowers what is free for the others.
        leaks.pop(_FREE, None)
    return [
        _finding(meter, growths, capacity, largest, cell, shared=on_cpu)
        for meter, growths in leaks.items()
    ]


def _growth(series: list[MemorySample], meter: _Meter) -> _Growth | None:
    sites: dict[tuple[str, int, str], list[MemorySample]] = defaultdict(list)
    for sample in series:
        if sample._op and sample._loops:
            sites[sample._file, sample._line, sample._op].append(sample)
    # The site that is visited least belongs to the outermost loop.
    for visits in sorted(sites.values(), key=lambda visits: visits[-1]._visit):
        slope = _steady_slope(series, visits, meter)
        if slope is None:
            continue
        period, step = 1, slope
        # An allocator reserves in steps of its own, which say nothing about the loop.
        if not meter.while_flat and visits[0]._line:
            period, step = _rhythm(visits, _steady_slope(series, visits, _TENSORS) or slope)
        iterations = (visits[-1]._visit - visits[0]._visit + 1) // period
        total = slope * period * iterations
        if (
            iterations >= (8 if total >= GIB else 16)
            and total >= meter.least_total
            and (step >= meter.least_step or total >= 256 * MIB)
        ):
            return _Growth(visits[-1], step, iterations, period)
    return None


def _steady_slope(
    series: list[MemorySample], visits: list[MemorySample], meter: _Meter
) -> float | None:
    """Bytes gained per visit, if they are gained all through the loop and never given back.

    After the warm-up the loop is divided into five stretches, and both their lowest and their
    middle points must keep rising. A single step, a plateau and a sawtooth all fail that.
    """
    # Divided by visit, since samples are not evenly spread.
    numbers = [sample._visit for sample in visits]
    span = numbers[-1] - numbers[0] + 1
    edges = [bisect_left(numbers, numbers[0] + span * (5 + 4 * part) // 25) for part in range(6)]
    if len({*edges}) < 6:
        return None
    stretches = [sorted(visits[start:stop], key=meter.read) for start, stop in pairwise(edges)]
    floors = [stretch[0] for stretch in stretches]
    slope = _even_rise(floors, meter)
    if slope is None or not _even_rise([part[len(part) // 2] for part in stretches], meter):
        return None
    # A sample at a call includes the iteration's temporaries, which the cell's end does not.
    first, last = visits[edges[0]].time, floors[1].time
    base = min(meter.read(sample) for sample in series if first <= sample.time <= last)
    held = min(meter.read(sample) for sample in series if sample.time >= visits[-1].time)
    gained = meter.read(floors[-1]) - meter.read(floors[0])
    return slope if held - base >= gained / 2 else None


def _even_rise(points: list[MemorySample], meter: _Meter) -> float | None:
    def slope(a: MemorySample, b: MemorySample) -> float:
        return (meter.read(b) - meter.read(a)) / max(b._visit - a._visit, 1)

    slopes, overall = [slope(a, b) for a, b in pairwise(points)], slope(points[0], points[-1])
    if overall <= 0:
        return None
    if min(slopes) >= overall / 3:
        return overall
    # One early dip in a straight line is forgiven: Python collected an earlier cell's garbage.
    dip, low, usual, high = sorted(slopes)
    straight = high <= 1.25 * low and overall >= 0.6 * usual
    return usual if straight and dip != slopes[-1] else None


def _rhythm(visits: list[MemorySample], slope: float) -> tuple[int, float]:
    """Visits per iteration and the growth in one: the fewest visits with a steady gain.

    Only the middle of the gains is judged, since a backend lets go of a tensor a little late.
    """
    levels = {sample._visit: sample.allocated for sample in visits}
    late = list(levels)[len(levels) // 5 :][:400]
    for distance in range(1, len(late) // 3 + 1):
        gains = sorted(levels[v + distance] - levels[v] for v in late if v + distance in levels)
        if len(gains) < 5:
            break  # In thinned samples the distance found would be the thinning's.
        low, high = gains[len(gains) * 2 // 5], gains[len(gains) * 3 // 5]
        if 0.8 * slope * distance <= low and high <= 1.25 * slope * distance:
            return round(low / slope), low
    return 1, slope


def _is_flat(series: list[MemorySample], name: str, growth: _Growth) -> bool:
    """Whether this quantity moved too little to explain `growth`."""
    levels: list[int] = [getattr(s, name) for s in series[len(series) // 5 :] if s._op]
    third = len(levels) // 3 + 1
    rise = max(levels[-third:], default=0) - max(levels[:third], default=0)
    return rise < growth.step * growth.iterations / 10


def _culprit(tensors: list[LiveTensor], growth: _Growth) -> LiveTensor | None:
    """The holder that looks like one tensor or more from each iteration."""
    total = growth.step * growth.iterations
    many = [t for t in tensors if t.tensors >= growth.iterations / 2 and t.nbytes >= total / 5]
    return min(many, key=lambda tensor: abs(tensor.nbytes - total), default=None)


def _finding(
    meter: _Meter,
    growths: dict[int, _Growth],
    capacity: int | None,
    largest: dict[int, list[LiveTensor]],
    cell: str,
    *,
    shared: bool,
) -> Finding:
    rank = max(growths, key=lambda rank: growths[rank].step)
    worst, steps = growths[rank], [growth.step for growth in growths.values()]
    rate = bytes_label(worst.step)
    if min(steps) < 0.9 * worst.step:
        rate = f"{bytes_label(min(steps))} to {rate}"
    headline = f"Leak on {ranks_label(growths)}: {meter.what.format(f'{rate} per iteration')}."

    file, line = worst.site._file, worst.site._line
    seen = f"{bytes_label(worst.step * worst.iterations)} over {worst.iterations:,} iterations"
    if line:
        calls = plural(worst.calls_per_iteration, f"{worst.site._op} call")
        seen += f", each with {calls} at {line_label(file, line, cell)}"
    rows, notes = [seen], []
    keeps_tensors = not meter.while_flat
    if keeps_tensors and (culprit := _culprit(largest.get(rank, []), worst)):
        held = f"{plural(culprit.tensors, 'live tensor')} ({bytes_label(culprit.nbytes)})"
        if culprit.name:
            held += f" in `{culprit.name}`"
        if culprit.line:
            file, line = culprit.file, culprit.line
            held += f" allocated at {line_label(file, line, cell)}"
        rows.append(held)
    if capacity is not None:
        left = int(max(capacity, 0) / (sum(steps) if shared else worst.step))
        notes.append(
            f"At this rate the {bytes_label(max(capacity, 0))} left on the "
            f"{'machine' if shared else 'device'} would be full in about "
            f"{plural(int(float(f'{left:.2g}')), 'more iteration')}."
        )
    untraced = keeps_tensors and line and not largest.get(rank)
    parts = Parts(
        headline, rows, notes, textwrap.wrap(meter.advice, 100), _TO_TRACE if untraced else ()
    )
    return Finding._of(Kind.LEAK, growths, file, line, parts, _op=worst.site._op if line else "")
