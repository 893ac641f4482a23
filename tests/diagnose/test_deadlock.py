"""The deadlock proof, on states that are written down or simulated. No rank runs."""

from collections import Counter
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rankbook._core.protocol import State
from rankbook._core.records import Call, Channel, SequenceNumber
from rankbook._diagnose.deadlock import (
    STILL,
    absent,
    as_on_devices,
    patience,
    questions,
    stuck,
    unmet,
)

ALL = (0, 1, 2)


def collective(rank, members=ALL, number=0, group=None, **fields):
    group = group or str(members)
    return Call(
        rank,
        1,
        "all_reduce",
        group,
        members,
        _sequence=SequenceNumber(Channel(group), number),
        **fields,
    )


def send(rank, peer, tag=0, number=0, members=ALL, **fields):
    sequence = SequenceNumber(Channel(str(members), rank, peer, tag), number)
    return Call(rank, 1, "send", str(members), members, peer=peer, _sequence=sequence, **fields)


def recv(rank, peer, tag=0, number=0, members=ALL, **fields):
    sequence = SequenceNumber(Channel(str(members), peer, rank, tag), number)
    return Call(rank, 1, "recv", str(members), members, peer=peer, _sequence=sequence, **fields)


def waits(*calls):
    return State(waits=list(calls))


def after(*calls):
    """A rank that has made these calls, and waits in none of them."""
    return State(recent=list(calls))


def failed(state, call):
    return replace(state, failed=((call, "Connection reset by peer"),))


def polled(ranks):
    """Each rank's state, with its answers to what the proof asks. None gives no answer."""
    states = {rank: state for rank, state in enumerate(ranks) if state}
    channels, _ = questions(states)

    def answered(state):
        made = [*state.recent, *state.waits, *state.maybe, *filter(None, [state.held])]
        counts = {call._sequence.channel: call._sequence.number + 1 for call in made}
        return replace(state, counts={channel: counts.get(channel, 0) for channel in channels})

    return {rank: answered(state) for rank, state in states.items()}


IDLE, BUSY, DEAD, SILENT = State(), State(active=True), "dead", None
PAIR, OTHER_PAIR = (0, 1), (1, 2)
ON_DEVICE = collective(1, OTHER_PAIR, _queued=True)

CASES = {
    "nobody waits": ([IDLE, IDLE, IDLE], []),
    "a member has left": ([waits(collective(0)), waits(collective(1)), IDLE], [0, 1]),
    "a member is slow": ([waits(collective(0)), waits(collective(1)), BUSY], []),
    "a member does not answer": ([waits(collective(0)), waits(collective(1)), SILENT], []),
    "one has left and one is slow": ([waits(collective(0)), IDLE, BUSY], [0]),
    "all have come": ([waits(collective(rank)) for rank in ALL], []),
    "a member's side has failed": (
        [waits(collective(0, PAIR)), failed(after(collective(1, PAIR)), collective(1, PAIR))],
        [0],
    ),
    "a member's call on another group has failed": (
        [waits(collective(0, PAIR)), failed(after(collective(1, PAIR)), collective(1))],
        [],
    ),
    "a member's later call has failed": (
        [
            waits(collective(0, PAIR)),
            failed(after(collective(1, PAIR, number=1)), collective(1, PAIR, number=1)),
        ],
        [],
    ),
    "a member has come and gone": ([waits(collective(0, PAIR)), after(collective(1, PAIR))], []),
    "a member made one call fewer": (
        [waits(collective(0, PAIR, number=1)), after(collective(1, PAIR))],
        [0],
    ),
    "a slow outsider cannot help": ([waits(collective(0, PAIR)), IDLE, BUSY], [0]),
    "two groups in opposite orders": (
        [waits(collective(0, PAIR, group="a")), waits(collective(1, PAIR, group="b"))],
        [0, 1],
    ),
    "an outsider is awaited": (
        [waits(collective(0, PAIR, _awaits=ALL)), after(collective(1, PAIR)), IDLE],
        [0],
    ),
    "a ring of sends": ([waits(send(rank, (rank + 1) % 3)) for rank in ALL], [0, 1, 2]),
    "a chain to a slow rank": ([waits(recv(0, 1)), waits(recv(1, 2)), BUSY], []),
    "a chain to an idle rank": ([waits(recv(0, 1)), waits(recv(1, 2)), IDLE], [0, 1]),
    "a chain to a pair that has met": (
        [waits(recv(0, 1)), waits(recv(1, 2)), waits(send(2, 1))],
        [],
    ),
    "tags differ": ([waits(send(0, 1, tag=1)), waits(recv(1, 0, tag=2)), BUSY], [0, 1]),
    "one of two threads can go on": ([waits(recv(0, 1), recv(0, 2)), IDLE, BUSY], []),
    "neither thread can go on": ([waits(recv(0, 1), recv(0, 2)), IDLE, IDLE], [0]),
    "any source, all idle": ([waits(recv(0, None)), IDLE, IDLE], [0]),
    "any source, one slow": ([waits(recv(0, None)), IDLE, BUSY], []),
    "any source, one silent": ([waits(recv(0, None)), IDLE, SILENT], []),
    "any source, one sending": ([waits(recv(0, None)), IDLE, waits(send(2, 0))], []),
    "any source, posted by a rank that has left": ([after(recv(0, None)), waits(send(1, 0))], []),
    "any source, another tag": ([waits(recv(0, None)), IDLE, waits(send(2, 0, tag=1))], [0, 2]),
    "any source, the message was taken before": (
        [State(waits=[recv(0, None)], recent=[recv(0, 1)]), after(send(1, 0)), IDLE],
        [0],
    ),
    "any source, one dead and one slow": ([waits(recv(0, None)), DEAD, BUSY], []),
    "any source, one dead and one idle": ([waits(recv(0, None)), DEAD, IDLE], [0]),
    "a member is dead": ([waits(collective(0)), DEAD, BUSY], [0]),
    "a chain to a dead rank": ([waits(recv(0, 1)), waits(send(1, 2)), DEAD], [0, 1]),
    "a dead outsider": ([waits(collective(0, PAIR)), BUSY, DEAD], []),
    "a held call never reaches its peer": (
        [waits(collective(0, PAIR)), State(held=collective(1, PAIR))],
        [0, 1],
    ),
    "a held call beside slow ranks": ([State(held=collective(0)), BUSY, BUSY], [0]),
    "native code, its call unanswered": ([State(maybe=[collective(0)]), IDLE, IDLE], [0]),
    "native code, its peer slow": ([State(maybe=[collective(0, PAIR)]), BUSY], []),
    "native code, its call answered": (
        [State(maybe=[collective(0, PAIR)]), after(collective(1, PAIR))],
        [],
    ),
    "native code, one of two calls answered": (
        [State(maybe=[send(0, 1), send(0, 2)]), after(recv(1, 0)), IDLE],
        [0],
    ),
    "a thread in answered native code may free another": (
        [State(maybe=[send(0, 1)], waits=[recv(0, 2)]), after(recv(1, 0)), IDLE],
        [],
    ),
    "a device that goes on does not free its host": (
        [State(maybe=[send(0, 1, _queued=True)], waits=[recv(0, 2)]), after(recv(1, 0)), IDLE],
        [0],
    ),
    "a device's call is answered": (
        [State(maybe=[send(0, 1, _queued=True)]), after(recv(1, 0))],
        [],
    ),
    "a host behind a stuck device": ([waits(recv(0, 1)), State(maybe=[ON_DEVICE]), IDLE], [0, 1]),
    "a host that may wake can answer a host": (
        [waits(recv(0, 1)), State(maybe=[ON_DEVICE], may_wake=True), IDLE],
        [1],
    ),
    "a host that may wake can answer any source": (
        [waits(recv(0, None)), State(maybe=[ON_DEVICE], may_wake=True), IDLE],
        [1],
    ),
    "a host that may wake cannot answer a device": (
        [waits(recv(0, 1, _queued=True)), State(maybe=[ON_DEVICE], may_wake=True), IDLE],
        [0, 1],
    ),
}


@pytest.mark.parametrize(("ranks", "expected"), CASES.values(), ids=CASES)
def test_who_is_stuck(ranks, expected):
    dead = {rank for rank, state in enumerate(ranks) if state is DEAD}
    states = polled([None if state is DEAD else state for state in ranks])
    still = {rank for rank, state in states.items() if not state.active}
    assert list(stuck(states, still, dead)) == expected


def test_the_last_answer_of_a_dead_rank_counts_for_nothing():
    states = polled([waits(collective(0, PAIR)), State(waits=[collective(1, PAIR)], may_wake=True)])
    assert list(stuck(states, {0, 1}, dead={1})) == [0]


def test_a_rank_that_was_not_asked_about_a_channel_is_not_absent_from_it():
    call = collective(0, PAIR)
    assert absent(call, {0: waits(call), 1: IDLE}) == set()
    assert absent(call, polled([waits(call), IDLE])) == {1}


def test_the_call_named_is_the_earliest_that_lacks_a_peer():
    answered, early, late = send(0, 1, start=1), recv(0, 2, start=2), recv(0, 1, start=3)
    states = polled([State(maybe=[late, answered, early]), after(recv(1, 0)), IDLE])
    assert unmet(states[0], states) == [early, late]
    assert stuck(states, ALL, ()) == {0: early}


@pytest.mark.parametrize(
    ("call", "channels"),
    [
        (collective(0), {(None, None)}),
        (send(0, 1), {(0, 1), (None, 1)}),
        (recv(0, 1), {(1, 0)}),
        (recv(0, None), {(None, 0), (0, 0), (1, 0), (2, 0)}),
    ],
)
def test_what_is_asked_next(call, channels):
    expected = {Channel(call.group, *ends) for ends in channels}
    assert questions({0: waits(call)}) == (expected, {call._sequence})


@pytest.mark.parametrize(
    ("state", "longer"),
    [
        (IDLE, False),
        (waits(collective(0, nbytes=2**30)), False),
        (waits(collective(0, nbytes=2**30, root=0)), True),
        (State(maybe=[collective(0, nbytes=2**30)]), True),
    ],
)
def test_a_large_call_that_may_end_without_every_member_gets_longer(state, longer):
    assert patience(state) > STILL if longer else patience(state) == STILL


@pytest.mark.parametrize(
    ("ahead", "third", "held"),
    [(False, None, True), (True, None, False), (True, "mine", False), (True, "other", True)],
    ids=["the peer is there", "its device is not", "a third agrees", "a third disagrees"],
)
def test_a_disagreement_counts_once_a_device_has_reached_it(ahead, third, held):
    call, earlier = collective(0, _signature="mine"), recv(0, 2)
    states = {
        0: State(held=call, waits=[earlier], found={call._sequence: call}),
        1: State(ahead={call._sequence} if ahead else set()),
        2: State(found={call._sequence: collective(2, _signature=third)} if third else {}),
    }
    adjusted = as_on_devices(states)
    expected = (call, [earlier]) if held else (None, [earlier, call])
    assert (adjusted[0].held, adjusted[0].waits) == expected
    assert (adjusted[1], adjusted[2]) == (states[1], states[2])
    assert (states[0].held, states[0].waits) == (call, [earlier])


# The reference scheduler knows nothing of sequence numbers or counts. A call ends when all of its
# parties are in it at once, and each of them then wakes in its own time.


class Step(NamedTuple):
    op: str
    members: tuple[int, ...] = ()
    peer: int | None = None
    tag: int = 0


class Rank(NamedTuple):
    todo: tuple[Step, ...]
    done: tuple[Step, ...] = ()
    phase: str = "running"
    # While it is waking, the rank whose message it took.
    sender: int | None = None


def matches(world):
    """The sets of ranks whose calls can end together, each with the sender if it has one."""
    blocked = {rank: each.todo[0] for rank, each in enumerate(world) if each.phase == "blocked"}
    for rank, step in blocked.items():
        if step.op == "collective" and all(blocked.get(r) == step for r in step.members):
            yield step.members, None
        if step.op == "send" and blocked.get(step.peer) in (
            step._replace(op="recv", peer=source) for source in (rank, None)
        ):
            yield (rank, step.peer), rank


def moves(world):
    def changed(ranks, **fields):
        return tuple(
            each._replace(**fields) if r in ranks else each for r, each in enumerate(world)
        )

    for ranks, sender in matches(world):
        yield changed(ranks, phase="waking", sender=sender)
    for rank, (todo, done, phase, sender) in enumerate(world):
        if phase == "waking":
            step = todo[0]._replace(peer=sender) if todo[0].op == "recv" else todo[0]
            yield changed([rank], todo=todo[1:], done=(*done, step), phase="running", sender=None)
        elif phase == "running" and todo and todo[0].op != "die":
            yield changed([rank], phase="blocked")
        # The proof takes any call with a dead party as lost, so a death lets its peers wake first.
        elif phase == "running" and todo and all(each.phase != "waking" for each in world):
            yield changed([rank], phase="dead")


def call_of(rank, step, number=0):
    if step.op == "collective":
        return collective(rank, step.members, number)
    return (send if step.op == "send" else recv)(rank, step.peer, step.tag, number, step.members)


def observed(world):
    """What the living ranks would answer. A finished receive counts under its real source."""
    ranks = []
    for rank, (todo, done, phase, _) in enumerate(world):
        made = Counter(done)
        state = after(*(call_of(rank, step, count - 1) for step, count in made.items()))
        if phase in ("blocked", "waking"):
            state.waits = [call_of(rank, todo[0], made[todo[0]])]
        state.active = phase == "running" and bool(todo)
        ranks.append(None if phase == "dead" else state)
    return polled(ranks)


@st.composite
def programs(draw):
    """A correct program, in which a few calls are then moved, dropped or turned into a death."""
    ranks = range(draw(st.integers(2, 4)))
    subsets = st.sets(st.sampled_from(ranks), min_size=2).map(lambda some: tuple(sorted(some)))
    groups = [tuple(ranks), *draw(st.lists(subsets, max_size=2))]
    steps = [[] for _ in ranks]
    for _ in range(draw(st.integers(2, 5))):
        members = draw(st.sampled_from(groups))
        kind = draw(st.sampled_from(["message", "any source", "collective"]))
        if kind == "collective":
            for rank in members:
                steps[rank].append(Step("collective", members))
        else:
            (src, dst, *_), tag = draw(st.permutations(members)), draw(st.integers(0, 1))
            steps[src].append(Step("send", members, dst, tag))
            steps[dst].append(Step("recv", members, src if kind == "message" else None, tag))
    for fault in draw(st.lists(st.sampled_from(["move", "drop", "die"]), max_size=2)):
        own = steps[draw(st.sampled_from([rank for rank in ranks if steps[rank]]))]
        step = own.pop(draw(st.integers(0, len(own) - 1)))
        if fault != "drop":
            own.insert(draw(st.integers(0, len(own))), step if fault == "move" else Step("die"))
    return steps


TO_0, FROM_ANY = Step("send", ALL, 0), Step("recv", ALL)


@settings(max_examples=150)
@given(programs(), st.sets(st.integers(0, 3)))
@example([[FROM_ANY], [TO_0], [TO_0]], set())
@example([[FROM_ANY, Step("recv", ALL, 1)], [TO_0], [TO_0]], set())
@example([[FROM_ANY, FROM_ANY], [TO_0, Step("die")], [Step("collective", ALL), TO_0]], {2})
def test_in_every_interleaving_the_stuck_never_go_on_and_at_the_end_all_are_named(steps, recent):
    """The ranks in `recent` have not stood still for long, which can only let ranks off."""

    @cache
    def can_go_on(world):
        """Checks this moment and every later one. Returns who wakes from a call in any of them."""
        following = set(moves(world))
        able = {rank for rank, each in enumerate(world) if each.phase == "waking"}
        able = able.union(*map(can_go_on, following))

        states = observed(world)
        dead = {rank for rank, each in enumerate(world) if each.phase == "dead"}
        still = {rank for rank, state in states.items() if not state.active}
        named = stuck(states, still, dead)
        assert not able & {*named}, world
        assert all([call] == states[rank].waits for rank, call in named.items()), world
        assert {*stuck(states, still - recent, dead)} <= {*named} - recent, world
        if not following:
            assert {*named} == {r for r, each in enumerate(world) if each.phase == "blocked"}, world
        return able

    can_go_on(tuple(Rank(tuple(own)) for own in steps))
