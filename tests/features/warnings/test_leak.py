import random

import pytest

from rankbook._core.records import LiveTensor, MemorySample
from rankbook._diagnose.leaks import find_leaks

KIB, MIB, GIB = 2**10, 2**20, 2**30


def loop(allocated, *, reserved=None, free=None, iterations=80, calls=1, every=1, end=None):
    """A loop's samples, from functions of the iteration, with `calls` calls at line 5 in each."""

    def sample(time, i, visit=0):
        held, cached = int(allocated(i)), reserved(i) if reserved else 0
        site = (
            {"_op": "all_reduce", "_file": "<cell>", "_line": 5, "_visit": visit} if visit else {}
        )
        left = free(i) if free else None
        return MemorySample(time, held, held, cached, cached, left, int(time), **site)

    visits = range(1, iterations * calls + 1, every)
    samples = [sample(0, 0), *(sample(v, (v - 1) // calls, v) for v in visits)]
    samples.append(sample(iterations * calls + 1, iterations - 1))
    if end is not None:
        samples[-1].allocated = end
    return samples


def leaks(*ranks, capacity=None, largest=None, exact=True, device="cpu"):
    return find_leaks(
        dict(enumerate(ranks)),
        capacity=capacity,
        largest=largest or {},
        cell="<cell>",
        exact=exact,
        device=device,
    )


def flat(i):
    return 64 * MIB


def growing(i):
    return (64 + i) * MIB


@pytest.mark.parametrize(
    "samples",
    [
        pytest.param(loop(flat), id="flat"),
        pytest.param(loop(lambda i: min(i, 10) * 50 * MIB), id="warm-up"),
        pytest.param(loop(lambda i: min(i, 55) * 50 * MIB), id="bounded queue"),
        pytest.param(loop(lambda i: (i > 40) * GIB), id="one step"),
        pytest.param(loop(lambda i: (i // 30) * GIB), id="two steps"),
        pytest.param(loop(growing, end=64 * MIB), id="released at the end"),
        pytest.param(loop(lambda i: 512 * i, iterations=20_000, every=8), id="list of losses"),
        pytest.param(loop(lambda i: 20 * KIB * i), id="small history"),
        pytest.param(loop(lambda i: 20 * MIB * i, iterations=10), id="short loop"),
        pytest.param(loop(lambda i: 2**i, iterations=30), id="sweep of sizes"),
        pytest.param(loop(flat, reserved=lambda i: i * GIB), id="resident size of a CPU rank"),
        pytest.param([], id="no samples"),
    ],
)
def test_no_leak(samples):
    assert leaks(samples) == []


def test_a_plateau_is_no_leak_when_few_samples_lie_on_it():
    samples = loop(lambda i: min(i, 200) * MIB, iterations=320)
    assert leaks([s for s in samples if s._visit < 200 or s._visit % 8 == 0]) == []


def test_noise_is_no_leak():
    rng = random.Random(0)
    for iterations in [16, 20, 40, 80] * 100:
        assert leaks(loop(lambda i: rng.randrange(GIB), iterations=iterations)) == []


def test_rankbooks_own_records_are_no_leak():
    samples = loop(lambda i: 40 * 2 * KIB * i, iterations=250, calls=40, every=4)
    assert leaks(samples, exact=False) == []


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize(("calls", "every"), [(1, 1), (4, 1), (30, 1), (1, 7)])
def test_growth_is_per_iteration(exact, calls, every):
    leaky = loop(growing, calls=calls, every=every)
    (finding,) = leaks(loop(flat), leaky, capacity=GIB, exact=exact)
    assert (finding.kind, finding.ranks, finding.line) == ("leak", (1,), 5)
    assert "1.0 MiB per iteration" in finding.message
    assert "about 1,000 more iterations" in finding.message
    assert "--memory" in finding.message


def test_tensors_released_late_do_not_change_the_count():
    for seed in range(50):
        late = random.Random(seed).choices([0, MIB], [3, 1], k=80)
        (finding,) = leaks(loop(lambda i, late=late: growing(i) + late[i]))
        assert "over 80 iterations" in finding.message


def test_garbage_collected_midway_does_not_hide_a_leak():
    (finding,) = leaks(loop(lambda i: growing(i) - (i > 41) * 12 * MIB))
    assert "1.0 MiB per iteration" in finding.message


@pytest.mark.parametrize("period", range(2, 70))
def test_no_sawtooth_is_a_leak(period):
    assert leaks(loop(lambda i: i % period * 10 * MIB)) == []


def test_cpu_ranks_fill_one_machine_together():
    (finding,) = leaks(loop(growing), loop(growing), capacity=GIB)
    assert finding.ranks == (0, 1)
    assert "about 510 more" in finding.message


def test_the_allocating_line_is_named():
    weights = LiveTensor("weights", GIB, 1, "", "<cell>", 1)
    kept = LiveTensor("history", 80 * MIB, 80, "", "<cell>", 3)
    (finding,) = leaks(loop(growing), largest={0: [weights, kept]})
    assert finding.line == 3
    assert "80 live tensors (80.0 MiB) in `history` allocated at line 3" in finding.message


@pytest.mark.parametrize(
    ("samples", "words"),
    [
        (loop(flat, reserved=lambda i: i // 3 * 60 * MIB), "reserved memory grows by 20.0 MiB"),
        (loop(flat, reserved=flat, free=lambda i: 9 * GIB - i * 8 * MIB), "falls by 8.0 MiB"),
        (loop(lambda i: i * 9 * MIB, reserved=lambda i: i * 9 * MIB), "allocated memory grows"),
    ],
)
def test_the_three_shapes_are_told_apart(samples, words):
    (finding,) = leaks(samples, device="cuda")
    assert words in finding.message


def test_a_cache_left_by_released_tensors_is_no_leak():
    samples = loop(lambda i: i * 9 * MIB, reserved=lambda i: i * 9 * MIB, end=0)
    assert leaks(samples, device="cuda") == []


def test_a_rank_is_not_blamed_for_its_neighbour_on_the_device():
    def free(i):
        return 9 * GIB - i * 8 * MIB

    (finding,) = leaks(loop(growing, free=free), loop(flat, free=free), device="cuda")
    assert finding.ranks == (0,)
