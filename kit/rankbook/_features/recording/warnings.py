"""The straggler and the leak, by the rules that a lab's timeline and memory use."""

from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankbook._core.findings import Finding, Kind, Parts
from rankbook._core.records import Call
from rankbook._core.text import call_label, duration_label, line_label, plural
from rankbook._diagnose.leaks import find_leaks
from rankbook._diagnose.stalls import at_call
from rankbook._diagnose.stragglers import find_straggler
from rankbook._features.recording.gaps import MAKING
from rankbook._features.recording.read.trace import Trace

# The most ranks whose calls are compared one by one, or drawn.
FEW = 16


def leaks(traces: Mapping[int, Trace]) -> list[Finding]:
    samples = {rank: trace.memory for rank, trace in traces.items() if trace.memory}
    device = device_of(traces)
    return find_leaks(
        samples, capacity=None, largest={}, cell="", exact=device != "heap", device=device
    )


def device_of(traces: Mapping[int, Trace]) -> str:
    """What the samples measure, as `CellResult` names it."""
    return next((trace.device for trace in traces.values() if trace.device != "cpu"), "heap")


def stragglers(traces: Mapping[int, Trace]) -> list[Finding]:
    """One slow start or one checkpoint makes no straggler, so it must be one in both halves."""
    usable = {rank: own for rank, trace in traces.items() if (own := _ended(trace)).any()}
    if len(usable) < 2:
        return []
    first = max(traces[rank].rows.end[usable[rank]][0] for rank in usable)
    last = min(traces[rank].rows.end[usable[rank]][-1] for rank in usable)

    def between(rank: int, start: float, stop: float) -> NDArray[Any]:
        ends = traces[rank].rows.end
        return np.flatnonzero(usable[rank] & (ends >= start) & (ends <= stop))

    busy = {rank: -_blocked(traces[rank], between(rank, first, last)) for rank in usable}
    busiest = sorted(busy, key=busy.__getitem__, reverse=True)
    chosen = with_peers(traces, busiest[:1], busiest[1 : FEW // 2])
    calls = {r: traces[r].calls(between(r, first, last)) for r in chosen if r in usable}
    # The first call only marks the start: ranks come to it from their imports.
    begun = [call for made in calls.values() for call in made]
    for call in begun:
        call.start = max(call.start, first)
        call._blocks_from = max(call._blocks_from or first, first)
    middle = (first + last) / 2
    halves = [[call for call in begun if ((call.end or 0) > middle) == late] for late in (0, 1)]
    found = [find_straggler(part) for part in (begun, *halves)]
    whole = found[0]
    if not whole or whole.late < 4 or any(not one or one.rank != whole.rank for one in found):
        return []
    if whole.seconds < max(0.1, (last - first) / 10):
        return []
    call = _after_longest_work(calls[whole.rank])
    before = ", ".join(filter(None, [call_label(call), line_label(call.file, call.line)]))
    parts = Parts(
        f"Rank {whole.rank} is the straggler: it came last to {whole.late:,} of "
        f"{plural(whole.calls, 'call')}, and kept others waiting for "
        f"{duration_label(whole.seconds)} of {duration_label(last - first)}.",
        [f"it works longest before {before}"],
        advice=["Look at its batches, its device, and any work that only this rank does."],
    )
    return [at_call(Kind.STRAGGLER, [whole.rank], call, parts)]


def after_start_up(calls: list[Call]) -> list[Call]:
    """Ranks take their own time to start, until the first transfer brings them together."""
    transfers = [call for call in calls if call.op not in MAKING]
    first = {call.rank: call.seq for call in reversed(transfers)}
    return [call for call in transfers if call.seq > first[call.rank] or call.end is None]


def _ended(trace: Trace) -> NDArray[Any]:
    transfers = trace.column([template.op not in MAKING for template in trace.templates], bool)
    found: NDArray[Any] = transfers & ~np.isnan(trace.rows.end)
    return found


def _blocked(trace: Trace, indices: NDArray[Any]) -> float:
    """Seconds in which some call held the rank up."""
    start, end = trace.rows.blocks[indices], trace.rows.end[indices]
    start, end = start[start <= end], end[start <= end]
    reached = np.maximum.accumulate(np.concatenate([[-np.inf], end]))[:-1]
    return float((end - np.maximum(start, reached)).clip(0).sum())


def _after_longest_work(calls: list[Call]) -> Call:
    work: dict[object, float] = {}
    for before, call in pairwise(calls):
        site = call.op, call.file, call.line
        work[site] = work.get(site, 0) + call.start - (before.end or call.start)
    return max(calls, key=lambda call: work.get((call.op, call.file, call.line), 0))


def with_peers(
    traces: Mapping[int, Trace], ranks: Iterable[int], more: Iterable[int] = ()
) -> list[int]:
    """At most `FEW` ranks: these, some from each of their groups, and a spread of the rest."""
    own = [rank for rank in ranks if rank in traces][: FEW // 2]
    groups = {
        template._parties
        for rank in own
        for template in traces[rank].templates
        if template.op not in MAKING
    }
    peers = [rank for group in sorted(groups, key=len) for rank in group[:3]]
    everyone = sorted(traces)
    spread = everyone[:: max(len(everyone) // FEW, 1)]
    chosen = dict.fromkeys(rank for rank in (*own, *more, *peers, *spread) if rank in traces)
    return sorted([*chosen][:FEW])
