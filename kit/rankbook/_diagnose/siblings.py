"""Finds the rank at fault by comparing with the other groups of a mesh dimension.

They run the same program, so a call that they made is one that this group should have made.
"""

from collections.abc import Callable, Mapping

from rankbook._core.records import Call, along_dimension
from rankbook._diagnose.deadlock import States

# From the strictest. A root, a size or a stage's module can differ between correct groups.
_CRITERIA: tuple[Callable[[Call], object], ...] = (
    lambda call: (call._signature, call.file, call.line, call.module),
    lambda call: (call.op, call.file, call.line, call.module),
    lambda call: (call.op, call.file, call.line),
)


def counterparts(states: States, call: Call) -> list[Call]:
    """What ranks outside the call's group made in its place, each on its own group."""
    start = states[call.rank].counts_at_start.get(call._sequence.channel, 0)
    sequence = along_dimension(call, start)
    found = (state.found.get(sequence) for state in states.values() if sequence)
    inside = {*call.members}
    return [other for other in found if other and inside.isdisjoint(other.members)]


def _confirming(others: list[Call], call: Call, criterion: Callable[[Call], object]) -> list[Call]:
    """The counterparts that are like the call, if they are a majority and include a whole group."""
    like = [other for other in others if criterion(other) == criterion(call)]
    whole = any({*other.members} <= {each.rank for each in like} for other in like)
    return like if whole and 2 * len(like) > len(others) else []


def first_missed(states: States, stuck: Mapping[int, Call]) -> tuple[Call, list[Call]] | None:
    """The earliest of the awaited calls that sibling groups have made, and theirs."""
    distinct = {(c._sequence, _CRITERIA[-1](c)): c for c in reversed([*stuck.values()])}
    made = [
        (call, like)
        for call in reversed(distinct.values())
        if (like := _confirming(counterparts(states, call), call, _CRITERIA[-1]))
    ]
    return min(made, key=lambda pair: max(other.seq for other in pair[1]), default=None)


def outliers(states: States, calls: Mapping[int, Call]) -> tuple[int, ...]:
    """Of calls that disagree, those unlike the sibling groups'. Empty if that tells nothing."""
    others = counterparts(states, next(iter(calls.values())))
    for criterion in _CRITERIA:
        right = {rank for rank, call in calls.items() if _confirming(others, call, criterion)}
        if right:
            return tuple(sorted({*calls} - right))
    return ()
