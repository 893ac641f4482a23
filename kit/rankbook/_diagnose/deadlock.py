"""Who waits for whom, and which waits can never end."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from rankbook._core.protocol import State
from rankbook._core.records import Call, Channel, SequenceNumber, along_dimension

States = Mapping[int, State]

# Seconds for which a rank must make no progress before its state counts as settled.
STILL = 0.5
# Some calls can end before every member has made them. A rank in one gets this long per byte.
_SECONDS_PER_BYTE = 2e-8


class Settled(dict[int, State]):
    """States whose counts will not change, so that a thousand ranks in one call cost one count."""

    def __init__(self, states: States) -> None:
        super().__init__(states)
        self.missing: dict[object, set[int]] = {}


def blocked_in(state: State) -> list[Call]:
    return [state.held] if state.held else state.waits + state.maybe


def has_failed(call: Call, state: State) -> bool:
    """On a device, such a call raises nothing. Its kernel goes on waiting."""
    return call._queued and any(call._sequence == each._sequence for each, _ in state.failed)


def as_on_devices(states: States) -> dict[int, State]:
    """A call that disagrees only with one that a peer's device has not reached is just waiting."""
    ahead = {sequence for state in states.values() for sequence in state.ahead}

    def adjusted(state: State) -> State:
        if (held := state.held) is None or held._sequence not in ahead:
            return state
        arrived = filter(None, (other.found.get(held._sequence) for other in states.values()))
        if any(call._signature != held._signature or call._unit != held._unit for call in arrived):
            return state
        return replace(state, held=None, waits=[*state.waits, held])

    return {rank: adjusted(state) for rank, state in states.items()}


def patience(state: State) -> float:
    unsure = [call for call in state.waits if call.root is not None] + state.maybe
    return STILL + _SECONDS_PER_BYTE * sum(call.nbytes for call in unsure)


def questions(states: States) -> tuple[set[Channel], set[SequenceNumber]]:
    """What to ask every rank next, to learn whether the present waits can end."""
    channels, sequences = set(), set()
    for state in states.values():
        for call in blocked_in(state):
            channel = call._sequence.channel
            channels.add(channel)
            sequences.add(call._sequence)
            sequences.update(
                filter(None, [along_dimension(call, state.counts_at_start.get(channel, 0))])
            )
            if call.op == "send":
                channels.add(channel._replace(src=None))
            elif call.op == "recv" and call.peer is None:
                channels.update(channel._replace(src=member) for member in call.members)
    return channels, sequences


def absent(call: Call, states: States, dead: Collection[int] = ()) -> set[int]:
    """The ranks whose side of a call is known to be missing.

    A receive from any source needs one of them. Every other call needs them all.
    """
    channel, number = call._sequence

    def count(rank: int, channel: Channel) -> float:
        if rank in dead:
            return 0
        state = states.get(rank)
        if state is None or channel not in state.counts:
            return float("inf")
        made = state.counts[channel] - bool(state.held and state.held._sequence.channel == channel)
        # A rank's side of a call that has failed there will never be complete.
        failed = (c._sequence.number for c, _ in state.failed if c._sequence.channel == channel)
        return min([made, *failed])

    if isinstance(states, Settled) and call.op not in ("send", "recv"):
        parties = call._parties
        key = call._sequence, len(parties), parties[0], parties[-1], frozenset(dead)
        if key not in states.missing:
            states.missing[key] = {rank for rank in parties if count(rank, channel) <= number}
        return states.missing[key] - {call.rank}
    others = [rank for rank in call._parties if rank != call.rank]
    if call.op == "send":
        open_to_any = channel._replace(src=None)
        return {r for r in others if count(r, channel) + count(r, open_to_any) <= number}
    if call.op == "recv" and call.peer is None:
        mine = states[call.rank].counts
        from_each = {rank: channel._replace(src=rank) for rank in others}
        silent = all(c in mine and count(r, c) <= mine[c] for r, c in from_each.items())
        return set(others) if silent else set()
    return {rank for rank in others if count(rank, channel) <= number}


def needed(call: Call, states: States, dead: Collection[int] = ()) -> set[int]:
    """As `absent`. Only its members wait in new_group, but every rank has to call it."""
    everyone = tuple(states) if call._sequence.channel.group.startswith("new group") else ()
    return absent(replace(call, _awaits=everyone), states, dead)


def unmet(state: State, states: States, dead: Collection[int] = ()) -> list[Call]:
    """The calls in which a rank waits for a missing peer, the earliest first."""
    calls = [
        call
        for call in blocked_in(state)
        if state.held or has_failed(call, state) or absent(call, states, dead)
    ]
    return sorted(calls, key=lambda call: call.start)


def stuck(states: States, still: Collection[int], dead: Collection[int]) -> dict[int, Call]:
    """The ranks that wait for something that can no longer come, each with its call.

    `still` are the ranks that have made no progress for long enough, whether blocked or idle. This
    reduces a wait-for graph: it starts from all of them, and removes each that another rank could
    still unblock. The rest are deadlocked, since a rank that is merely slow is never in `still`.
    """
    lost = {*still, *dead}
    waking = {rank for rank in still if rank not in dead and states[rank].may_wake}

    def can_end(call: Call) -> bool:
        missing = absent(call, states, dead)
        gone = missing & lost if call._queued else (missing & lost) - waking
        if call.op == "recv" and call.peer is None:
            return not missing or missing != gone
        return not gone

    def can_go_on(state: State) -> bool:
        if any(has_failed(call, state) for call in blocked_in(state)):
            return False
        unsure = [call for call in state.maybe if absent(call, states, dead)]
        if state.maybe and not unsure and not all(call._queued for call in state.maybe):
            return True
        if state.maybe and not (unsure or state.waits):
            return True
        return any(can_end(call) for call in state.waits + unsure)

    while freed := {r for r in lost - {*dead} if not states[r].held and can_go_on(states[r])}:
        lost -= freed
    return {
        rank: unmet(states[rank], states, dead)[0]
        for rank in sorted(lost - {*dead})
        if blocked_in(states[rank])
    }
