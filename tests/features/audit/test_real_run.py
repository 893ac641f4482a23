"""The checks on the real run, on logs that are built here."""

import numpy as np
import pytest

from rankbook._features.audit.checks import replicas, samples, schedules, sums
from rankbook._features.audit.records import (
    Batch,
    LoaderPass,
    Log,
    Probe,
    Reduction,
    Schedule,
    StepLog,
    Update,
)

LINE = "train.py", 7


def reduced(contributions, running):
    """Rank 0's log of one all_reduce for each row of `contributions`, by call, rank and element."""
    log, total = Log(), 0
    for own in np.asarray(contributions, float):
        given = own + total * running
        total, members = given.sum(0), tuple(range(len(own)))
        log.reductions.append(Reduction(LINE, "SUM", members, [*given[0]], [*total], 0))
    return [log]


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("elements", [1, 2])
def test_a_running_total_that_is_summed_again(ranks, elements):
    losses = np.random.default_rng(0).uniform(1, 2, (6, ranks, elements))
    (fault,) = sums.faults(reduced(losses, running=True))
    assert (fault.place, f"by {ranks}" in fault.why) == (LINE, True)
    assert not [*sums.faults(reduced(losses, running=False))]


@pytest.mark.parametrize("seed", range(20))
def test_noise_counts_and_local_totals_are_not_taken_for_one(seed):
    random = np.random.default_rng(seed)
    for numbers in (
        random.normal(size=(200, 2, 1)),
        random.normal(size=(40, 2, 32)),
        random.integers(5, size=(200, 2, 1)),
        random.uniform(1, 2, (50, 2, 2)).cumsum(0),
    ):
        assert not [*sums.faults(reduced(numbers, running=False))]


def epoch(shards, repeats=False):
    def one(own):
        batches = [Batch("", tuple(own[at : at + 4])) for at in range(0, len(own), 4)]
        taken = LoaderPass(LINE, len(batches), 4, 0, repeats, batches, ended=True, trained=True)
        return Log(steps=[StepLog()], rounds=[taken])

    return [one(list(own)) for own in shards]


def test_shards_that_overlap():
    orders = [np.random.default_rng(rank).permutation(128) for rank in (0, 1)]
    apart = [order[rank::2] for rank, order in enumerate(orders)]
    (fault,) = samples.faults(epoch(apart))
    assert "overlap" in fault.headline
    assert not [*samples.faults(epoch(apart, repeats=True))]
    assert not [*samples.faults(epoch([orders[0][::2], orders[0][1::2]]))]
    # Tensor-parallel ranks share their batches, and a dataset may hold duplicates.
    assert not [*samples.faults(epoch([orders[0], orders[0]]))]
    assert not [*samples.faults(epoch([orders[0][::2] % 20, orders[0][1::2] % 20]))]


@pytest.mark.parametrize(
    ("length", "pace", "says"),
    [
        (40, 4, "stepped 4 times"),
        (10, 1, "divided by the world size twice"),
        (40, 1, ""),
        (30, 1, ""),
    ],
)
def test_a_schedule_that_ends_early(length, pace, says):
    updates = [Update(LINE, step, 0, (0.1,), step * pace) for step in range(40)]
    log = Log(updates=updates, schedules=[Schedule(LINE, 0, 0, 40 * pace, length)])
    assert [says in fault.why for fault in schedules.faults([log] * 4)] == [True] * bool(says)


def trained(rates=(0.1, 0.1), state=1.0, last=3.0, gradient=1.0):
    def probe(weight):
        return Probe(*(np.full((1, 8), each, np.float32) for each in (weight, state, gradient)))

    first = Update(LINE, 0, 0, rates[:1], 0, ("model.weight",), probe(1), probe(2))
    return Log(updates=[first, Update(LINE, 1, 0, rates[1:], 1, after=probe(last))])


@pytest.mark.parametrize(
    ("other", "says"),
    [
        ({"rates": (0.1, 0.05)}, "At step 2, the learning rate is 0.1 on rank 0 and 0.05"),
        ({"state": 0.0}, "At step 1, the optimizer's state for model.weight differs"),
        ({"last": 2.0}, "After step 2, the copies of model.weight differ"),
        ({}, ""),
        # Shards and stages have gradients of their own.
        ({"gradient": 2.0, "state": 2.0, "last": 5.0}, ""),
    ],
)
def test_what_replicas_share(other, says):
    faults = replicas.faults([trained(), trained(**other)], trained_before=False)
    assert [says in fault.headline for fault in faults] == [True] * bool(says)
