"""Gives the diagnosis what it would have asked of live ranks."""

from collections.abc import Iterable, Mapping

import numpy as np

from rankbook._core.paths import CallSite, Trail
from rankbook._core.protocol import State
from rankbook._core.records import Call, Channel, SequenceNumber, along_dimension
from rankbook._diagnose import deadlock
from rankbook._diagnose.paths import forks
from rankbook._features.recording.format import Status
from rankbook._features.recording.read.trace import Trace

_RECENT = 12
# Of a larger job, only the stacks are compared.
_MOST_TRAILS = 128


class _Counts(dict[Channel, int]):
    """A rank has made no call on a channel of which its whole record says nothing."""

    def __contains__(self, channel: object) -> bool:
        return True

    def __missing__(self, channel: Channel) -> int:
        return 0


def is_disconnected(trace: Trace) -> bool:
    """Whether it raised only because a call failed, through a peer's end or a timeout."""
    return bool(trace.last.raised and trace.last.raised.transport)


def has_finished(trace: Trace) -> bool:
    last = trace.last
    if last.raised:
        return last.left_in_order and last.raised.kind == "KeyboardInterrupt"
    return last.exit == 0 or last.left


def states_of(traces: Mapping[int, Trace], held: Call | None) -> deadlock.Settled:
    states = {rank: _state(trace) for rank, trace in traces.items()}
    for rank, trace in traces.items():
        if has_finished(trace):
            # Its host may have run ahead of its device, which never got through these.
            left = [call for call in trace.calls(trace.having(Status.OPEN)) if call._queued]
            states[rank].maybe = left
    settled = deadlock.Settled(states)
    for rank, trace in traces.items():
        if has_finished(trace):
            states[rank].maybe = [c for c in states[rank].maybe if deadlock.absent(c, settled)]
    calls = [call for state in states.values() for call in deadlock.blocked_in(state)[:_RECENT]]
    _look_up(traces, states, [*calls, *filter(None, [held])])
    return settled


def trails_of(
    traces: Mapping[int, Trace], states: Mapping[int, State], held: Call | None
) -> dict[int, Trail]:
    """The stacks, and where the calls were made. A recording has no values of variables."""
    calls = [call for state in states.values() for call in deadlock.blocked_in(state)[:_RECENT]]
    channels = {call._sequence.channel for call in filter(None, [*calls, held])}
    if len(traces) > _MOST_TRAILS or not channels:
        return {}
    trails = {}
    for rank, trace in traces.items():
        known = [CallSite(each.file, each.line, each.op) for each in trace.templates]
        sites = {}
        for channel in channels & trace.channels.keys():
            numbers, templates = (
                column[trace.channels[channel]].tolist()
                for column in (trace.rows.number, trace.rows.template)
            )
            sites[channel] = dict(zip(numbers, map(known.__getitem__, templates), strict=True))
        stack = [frame for frame in states[rank].stack if frame.user and not has_finished(trace)]
        whole = not (trace.dropped or trace.last.lacks_calls)
        trails[rank] = Trail(forks.flattened(stack), sites, whole)
    return trails


def _state(trace: Trace) -> State:
    last, counts = trace.last, trace.counts()
    state = State(stack=last.stack, threads=last.threads, step=last.step, parked=last.parked)
    state.recent, state.may_wake = trace.calls(slice(-_RECENT, None)), last.may_wake
    undone = trace.numbered(last.behind)
    if is_disconnected(trace):
        # It stood in the calls that failed. What it did about that came too late to help.
        late = np.flatnonzero(
            trace.column([_cleans_up(template) for template in trace.templates], bool)
        )
        undone = trace.calls(late[late >= len(trace.rows.seq) - len(late)])
        before = len(trace.rows.seq) - len(undone)
        failed, unended = (trace.having(status) for status in (Status.FAILED, Status.OPEN))
        failed = failed[(failed < before) & (failed >= before - 200)]
        state.maybe = trace.calls(failed if len(failed) else unended[unended < before][-200:])
    else:
        state.waits, state.maybe = trace.numbered(last.waits), trace.numbered(last.maybe)
    for channel, number in (call._sequence for call in undone):
        counts[channel] = min(counts[channel], number)
    state.counts = _Counts(counts) if trace.all_counts else counts
    for call in {(call._sequence.channel, call.thread): call for call in state.recent}.values():
        state.sharing.setdefault(call._sequence.channel, []).append(call)
    return state


def _cleans_up(template: Call) -> bool:
    return bool(template._handling and template._handling.transport)


def _look_up(
    traces: Mapping[int, Trace], states: Mapping[int, State], calls: Iterable[Call]
) -> None:
    """Each rank's calls with these sequence numbers, in all groups of their mesh dimension."""
    numbers: dict[Channel, set[int]] = {}
    for call in calls:
        for channel, number in filter(None, [call._sequence, along_dimension(call, 0)]):
            numbers.setdefault(channel, set()).add(number)
    for rank, trace in traces.items():
        for channel, indices in trace.channels.items():
            like = trace.templates[trace.rows.template[indices[-1]]]
            across = along_dimension(like, 0)
            for name in filter(None, [channel, across and across.channel]):
                for number in numbers.get(name, ()):
                    if found := trace.find(SequenceNumber(channel, number)):
                        states[rank].found[SequenceNumber(name, number)] = found
