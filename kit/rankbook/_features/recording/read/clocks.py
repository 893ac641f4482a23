"""Puts all ranks on one clock, by the calls that they made together."""

from collections import deque
from collections.abc import Mapping

import numpy as np

from rankbook._core.records import Channel
from rankbook._core.text import duration_label, ranks_label
from rankbook._features.recording.read.trace import Trace

# The newest calls on a channel that are compared.
_CALLS = 200


def align(traces: Mapping[int, Trace], slack: float) -> list[str]:
    """A clock is moved only where its times are impossible by more than `slack`. Returns notes."""
    users = _users(traces)
    first = traces[min(traces)]
    offsets, waiting = {first.rank: 0.0}, deque([first])
    # Collectives that need every member tell the time best, so the rest only joins what is left.
    for strict in (True, False):
        left = dict(users)
        while waiting:
            known = waiting.popleft()
            for channel in known.channels:
                if strict and not known.synchronizing[known.channels[channel]].any():
                    continue
                for trace in left.pop(channel, ()):
                    if trace.rank in offsets:
                        continue
                    if (offset := _offset(known, trace, channel, strict, slack)) is not None:
                        offsets[trace.rank] = offset
                        trace.shift(offset)
                        waiting.append(trace)
        waiting.extend(traces[rank] for rank in offsets)
    by_host = {traces[rank].host: offset for rank, offset in offsets.items() if traces[rank].host}
    for rank in traces.keys() - offsets.keys():
        offsets[rank] = by_host.get(traces[rank].host, 0.0)
        traces[rank].shift(offsets[rank])
    if not (moved := [rank for rank, offset in offsets.items() if abs(offset) > 1]):
        return []
    most = duration_label(max(map(abs, offsets.values())))
    return [f"The times of {ranks_label(moved)} were moved by up to {most} to fit the others'."]


def _users(traces: Mapping[int, Trace]) -> dict[Channel, list[Trace]]:
    users: dict[Channel, list[Trace]] = {}
    for trace in traces.values():
        for channel, indices in trace.channels.items():
            if not np.isnan(trace.rows.end[indices]).all():
                users.setdefault(channel, []).append(trace)
    return users


def _offset(
    known: Trace, other: Trace, channel: Channel, strict: bool, slack: float
) -> float | None:
    sides = []
    for trace in (known, other):
        indices = trace.channels[channel]
        usable = trace.synchronizing[indices] if strict else ~np.isnan(trace.rows.end[indices])
        sides.append(indices[usable])
    _, *shared = np.intersect1d(
        known.rows.number[sides[0]], other.rows.number[sides[1]], return_indices=True
    )
    mine, theirs = (side[at[-_CALLS:]] for side, at in zip(sides, shared, strict=True))
    if not len(mine):
        return None
    a, b = known.rows, other.rows
    # How long after one's end the other began, which for the same call cannot be.
    gap = max(np.median(a.start[mine] - b.end[theirs]), np.median(b.start[theirs] - a.end[mine]))
    if gap <= (slack if strict else max(slack, 10.0)):
        return 0.0
    if not strict and known.host and known.host == other.host:
        return 0.0
    return float(np.median(a.end[mine] - b.end[theirs]))
