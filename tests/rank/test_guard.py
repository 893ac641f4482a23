"""The guard, with a `Guard` for each imagined rank, on torch's store and on the shared file."""

import itertools
import os
from functools import cache

import pytest
import torch.distributed as dist
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rankbook._core.records import Call, Channel, SequenceNumber
from rankbook._rank.watch import shared_table
from rankbook._rank.watch.guard import RING, Guard
from rankbook._rank.watch.shared_table import SharedTable

HELD = None
# Examples share the guards, and keep apart by taking a new channel each.
shared = settings(max_examples=50, suppress_health_check=[HealthCheck.function_scoped_fixture])
names = (f"group {number}" for number in itertools.count())
LONG = "all_gather of " + "float32[1024, 1024] " * 20
signatures = st.sampled_from(["sum", "max", f"{LONG}a", f"{LONG}b"])


def close(table):
    table.table.close()
    os.close(table.file)


@pytest.fixture(params=["store", "file"])
def guards(request, tmp_path):
    store, file = dist.HashStore(), tmp_path / "board" if request.param == "file" else None
    made = [Guard(store, file) for _ in range(3)]
    yield made
    for guard in made if file else ():
        close(guard.swap.__self__)


def call(rank, signature="sum", number=0, group="default", splits=None, ends=()):
    sequence = SequenceNumber(Channel(group, *ends), number)
    return Call(
        rank, 1, "op", group, (0, 1, 2), _sequence=sequence, _signature=signature, _splits=splits
    )


def orders(calls):
    """Which of three ranks makes its next call, until each has made `calls`."""
    return st.permutations([0, 1, 2] * calls)


@shared
@given(st.lists(signatures, min_size=4, max_size=4), orders(4))
def test_agreeing_calls_pass_in_any_order(guards, program, order):
    group, numbers = next(names), [itertools.count() for _ in guards]
    for rank in order:
        number = next(numbers[rank])
        assert guards[rank].claim(call(rank, program[number], number, group)) is False


@shared
@given(st.lists(signatures, min_size=9, max_size=9), orders(3))
def test_a_call_is_held_exactly_if_it_differs_from_the_first_with_its_number(guards, drawn, order):
    group, numbers, first = next(names), [itertools.count() for _ in guards], {}
    for rank, signature in zip(order, drawn, strict=True):
        number = next(numbers[rank])
        expected = False if first.setdefault(number, signature) == signature else HELD
        # A held rank keeps asking.
        for _ in range(2):
            assert guards[rank].claim(call(rank, signature, number, group)) is expected


def test_channels_do_not_meet(guards):
    ends = [(), (0, 1, 0), (1, 0, 0), (0, 1, 1), (None, 1, 0)]
    for group, each in itertools.product(["a", "b", "a/0"], ends):
        assert guards[0].claim(call(0, f"{group} {each}", group=group, ends=each)) is False


@pytest.mark.parametrize(
    ("first", "second", "differs"),
    [("", "", False), (LONG, LONG, False), ("", "transposed", True), (LONG, f"{LONG}b", True)],
    ids=["none", "equal", "one", "unequal"],
)
def test_another_layout_passes_and_is_pointed_out(guards, first, second, differs):
    assert guards[0].claim(call(0, LONG), first) is False
    assert guards[1].claim(call(1, LONG), second) is differs


def splits(sent, awaited, rank):
    """Both tables are by sender and then receiver."""
    return tuple(sent[rank]), tuple(row[rank] for row in awaited)


# Ranks whose splits all have one size are checked in another way, also against those of the rest.
tables = st.one_of(
    st.lists(st.lists(sizes, min_size=3, max_size=3), min_size=3, max_size=3)
    for sizes in (st.integers(0, 10**9), st.just(2), st.sampled_from([2, 2, 2, 2, 2, 1]))
)


@shared
@given(tables, orders(1), st.none() | st.permutations(range(3)))
def test_of_two_ranks_whose_splits_disagree_the_later_is_held(guards, sent, order, wrong):
    group, awaited = next(names), [list(row) for row in sent]
    if wrong:
        awaited[wrong[0]][wrong[1]] += 1
    calls = [call(rank, group=group, splits=splits(sent, awaited, rank)) for rank in order]
    for _ in range(2):
        held = [each.rank for each in calls if guards[each.rank].claim(each) is HELD]
        assert held == ([max(wrong[:2], key=order.index)] if wrong else [])


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_a_rank_with_even_splits_is_checked_against_one_without(guards, order):
    even = (2, 2, 2), (2, 2, 2)
    given = even, ((2, 2, 5), (2, 2, 2)), even
    held = [r for r in order if guards[r].claim(call(r, splits=given[r])) is HELD]
    assert held == [max(1, 2, key=order.index)]


def test_a_withdrawn_call_frees_its_number_for_a_held_peer(guards):
    guards[0].claim(call(0, "bad"))
    assert guards[1].claim(call(1)) is HELD
    guards[0].withdraw(call(0, "bad"))
    assert guards[1].claim(call(1)) is False
    assert guards[0].claim(call(0)) is False
    assert guards[2].claim(call(2, "max")) is HELD


@pytest.mark.parametrize("bad", ["bad", LONG], ids=["short", "long"])
def test_a_late_peer_may_make_the_withdrawn_call_and_fail_too(guards, bad):
    guards[0].claim(call(0, bad))
    guards[0].withdraw(call(0, bad))
    guards[0].claim(call(0))
    assert guards[1].claim(call(1, bad)) is False
    guards[1].withdraw(call(1, bad))
    assert guards[2].claim(call(2, "max")) is HELD
    assert guards[1].claim(call(1)) is False


@pytest.mark.parametrize(("epoch", "number"), [(0, RING), (1, 0)])
def test_a_withdrawal_excuses_no_later_call_under_the_same_key(guards, epoch, number):
    guards[0].claim(call(0, "bad"))
    guards[0].withdraw(call(0, "bad"))
    guards[0].epoch = guards[1].epoch = epoch
    guards[0].claim(call(0, number=number))
    assert guards[1].claim(call(1, "bad", number)) is HELD


def test_a_rank_that_disagrees_with_itself_is_held_even_as_the_first(guards):
    assert guards[1].claim(call(1, splits=((2, 1, 3), (2, 2, 2)))) is HELD


def test_withdrawn_splits_are_forgotten(guards):
    ones, twos = ((1, 1, 1),) * 2, ((2, 2, 2),) * 2
    guards[0].claim(call(0, splits=twos))
    assert guards[1].claim(call(1, splits=ones)) is HELD
    guards[0].withdraw(call(0, splits=twos))
    assert [guards[rank].claim(call(rank, splits=ones)) for rank in (1, 0, 2)] == [False] * 3


def test_a_long_loop_is_checked_to_its_end_and_takes_no_more_keys(guards):
    for number in range(2 * RING + 3):
        first, second = (0, 1) if number % 3 else (1, 0)
        assert guards[first].claim(call(first, f"call {number}", number)) is False
        assert guards[second].claim(call(second, f"call {number}", number)) is False
    assert guards[2].claim(call(2, f"call {number - RING}", number)) is HELD
    assert guards[0].store.num_keys() <= RING
    assert len(guards[0].seen) == RING


def test_a_rank_that_uses_ever_new_tags_forgets_old_keys_and_is_still_checked(guards):
    guards[0].claim(call(0))
    for tag in range(17 * RING):
        guards[0].claim(call(0, ends=(0, 1, tag)))
    assert len(guards[0].seen) <= RING
    assert guards[0].claim(call(0, "max", RING)) is False
    assert guards[1].claim(call(1, "sum", RING)) is HELD


@pytest.mark.parametrize(("lead", "expected"), [(RING - 1, HELD), (RING, False)])
def test_a_rank_a_whole_ring_behind_goes_unchecked_and_overwrites_nothing(guards, lead, expected):
    guards[0].claim(call(0))
    guards[0].claim(call(0, number=lead))
    assert guards[1].claim(call(1, "max")) is expected
    assert guards[2].claim(call(2, "max", lead)) is HELD


@pytest.mark.parametrize(("old", "new"), [(0, 1), (9, 10)])
def test_a_new_epoch_starts_afresh_and_a_straggler_cannot_disturb_it(guards, old, new):
    for guard in guards:
        guard.epoch = old
    guards[0].claim(call(0, "old", 3 * RING))
    guards[0].epoch = guards[1].epoch = new
    assert guards[1].claim(call(1)) is False
    assert guards[2].claim(call(2, "old", 3 * RING)) is False
    assert guards[0].claim(call(0, "old")) is HELD
    assert guards[0].claim(call(0)) is False


def test_a_peek_claims_nothing(guards):
    sequence = call(0)._sequence
    assert guards[1].peek(sequence) is None
    assert guards[0].claim(call(0, "4 float32 values")) is False
    assert guards[1].peek(sequence) == "4 float32 values"
    assert guards[1].peek(sequence._replace(number=RING)) is None
    guards[0].claim(call(0, number=RING))
    assert guards[1].peek(sequence) == ""


ARRIVE, CHECK, CANCEL = 1, 0, -1


@pytest.mark.parametrize(
    "steps",
    [
        [(0, ARRIVE, False), (0, CHECK, False), (1, ARRIVE, True), (0, CHECK, True)],
        [(0, ARRIVE, False), (1, ARRIVE, True), (0, CANCEL, True), (1, CHECK, True)],
        [(0, ARRIVE, False), (0, CANCEL, False), (1, ARRIVE, False), (1, CHECK, False)],
        [(0, CHECK, False), (1, CHECK, False), (0, ARRIVE, False), (1, CHECK, False)],
    ],
    ids=["both arrive", "too late to cancel", "cancelled", "checking is not arriving"],
)
@pytest.mark.parametrize("before", [[], [ARRIVE], [ARRIVE, ARRIVE], [ARRIVE, CANCEL]], ids=str)
@pytest.mark.parametrize(("epoch", "number"), [(0, RING), (1, 0)])
def test_a_barrier_owes_nothing_to_the_last_under_its_key(guards, steps, before, epoch, number):
    for rank, step in enumerate(before):
        guards[rank].barrier(call(rank), 2, step)
    guards[0].epoch = guards[1].epoch = epoch
    assert [(r, s, guards[r].barrier(call(r, number=number), 2, s)) for r, s, _ in steps] == steps


def test_a_barrier_that_a_peer_has_left_a_ring_behind_was_passed(guards):
    guards[0].barrier(call(0), 2, ARRIVE)
    guards[1].barrier(call(1), 2, ARRIVE)
    guards[1].barrier(call(1, number=RING), 2, ARRIVE)
    assert guards[0].barrier(call(0), 2, CHECK)
    assert guards[0].barrier(call(0, number=RING), 2, ARRIVE)


def test_a_barrier_leaves_the_signature_in_place(guards):
    guards[0].claim(call(0))
    guards[0].barrier(call(0), 2, ARRIVE)
    assert guards[1].claim(call(1, "max")) is HELD


class Paused(BaseException):
    """A rank has come to a `compare_set` that has no answer yet."""


class Replay:
    """A store that gives a rank the answers that it had before, and then pauses it."""

    def __init__(self, answers):
        self.answers = list(answers)

    def compare_set(self, *request):
        if not self.answers:
            raise Paused(*request)
        return self.answers.pop(0).encode()

    def check(self, _keys):
        return False


def endings(swap, scripts):
    """What the scripts return, over every order in which their `compare_set`s can arrive."""

    @cache
    def landed(value, expected, wanted):
        key = f"{next(names)}/0"
        if value:
            swap(key, "", value)
        return swap(key, expected, wanted).decode()

    @cache
    def advance(rank, answers):
        try:
            return scripts[rank](Guard(Replay(answers), None)), None
        except Paused as pause:
            return None, pause.args

    @cache
    def explore(entries, answers):
        results, requests = zip(*itertools.starmap(advance, enumerate(answers)), strict=True)
        table, found = dict(entries), set()
        for rank, request in enumerate(requests):
            if request:
                key, *rest = request
                value = landed(table.get(key, ""), *rest)
                longer = (*answers[:rank], (*answers[rank], value), *answers[rank + 1 :])
                found |= explore(frozenset((table | {key: value}).items()), longer)
        return found or {results}

    return explore(frozenset(), ((),) * len(scripts))


@pytest.mark.parametrize(("parties", "coming"), [(2, 1), (2, 2), (3, 2), (3, 3)])
def test_in_every_interleaving_a_barrier_is_passed_by_all_or_by_none(guards, parties, coming):
    def stopped_on_arrival(rank):
        return lambda guard: any(
            guard.barrier(call(rank), parties, step) for step in (ARRIVE, CANCEL)
        )

    found = endings(guards[0].swap, [stopped_on_arrival(rank) for rank in range(coming)])
    assert found == {(False,) * coming, (coming == parties,) * coming}


def test_in_every_interleaving_the_last_to_arrive_knows_it(guards):
    scripts = [lambda guard, rank=rank: guard.barrier(call(rank), 3, ARRIVE) for rank in range(3)]
    assert endings(guards[0].swap, scripts) == {*itertools.permutations([True, False, False])}


def claims(calls):
    return [lambda guard, each=each: guard.claim(each) for each in calls]


def test_in_every_interleaving_only_one_signature_passes(guards):
    found = endings(guards[0].swap, claims([call(0), call(1), call(2, "max")]))
    assert found == {(False, False, HELD), (HELD, HELD, False)}


@pytest.mark.parametrize(
    ("awaited", "expected"),
    [(1, {(False, False, False)}), (2, {(HELD, False, False), (False, False, HELD)})],
)
def test_in_every_interleaving_splits_are_compared(guards, awaited, expected):
    rows = [(1, 1, 1), (1, 1, 1), (awaited, 1, 1)]
    calls = [call(rank, splits=((1, 1, 1), row)) for rank, row in enumerate(rows)]
    assert endings(guards[0].swap, claims(calls)) == expected


@pytest.fixture
def boards(tmp_path, monkeypatch):
    """Two views of one file with room for 8 keys."""
    monkeypatch.setattr(shared_table, "_CELLS", 8)
    store = dist.HashStore()
    made = [SharedTable(tmp_path / "board", store) for _ in range(2)]
    yield made
    for each in made:
        close(each)


values = st.sampled_from(["a", "b", "x" * 111])


@shared
@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 3), values, values), min_size=5))
def test_the_file_answers_as_the_store_does(boards, requests):
    row, reference, written = next(names), dist.HashStore(), set()
    for view, number, expected, value in requests:
        request = f"{row}/{number}", expected if number in written else "", value
        written.add(number)
        assert boards[view].compare_set(*request) == reference.compare_set(*request)


def test_keys_that_find_no_room_in_the_file_live_in_the_store(boards):
    keys = [f"row {row}/{number}" for row in range(4) for number in range(5)]
    for key in keys:
        boards[0].compare_set(key, "", key)
    assert [boards[1].compare_set(key, "", "late").decode() for key in keys] == keys
    assert [boards[1].compare_set(key, key, "next") for key in keys] == [b"next"] * 20
    assert boards[0].store.num_keys() == 20 - 8
