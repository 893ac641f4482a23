"""Random correct programs give no finding and the same values unwatched; one fault is caught."""

import random

import pytest
from helpers import assert_healthy, passes, run
from random_programs import program

pytestmark = pytest.mark.broad

SIZE = 3


def seeds(count):
    return [pytest.param(seed, marks=[pytest.mark.slow] * (seed > 6)) for seed in range(count)]


@pytest.mark.parametrize("seed", seeds(15))
def test_a_correct_program_is_left_alone(labs, seed):
    values = []
    for lab in (labs(SIZE), labs(SIZE, watch=False)):
        passes(lab, program(random.Random(seed), SIZE).code)
        values.append(lab["[out.tolist() for out in outs]"])
    assert values[0] == values[1]


@pytest.mark.parametrize("seed", seeds(12))
def test_one_fault_is_caught(labs, seed):
    faulty = program(random.Random(seed), SIZE, ["skip", "shape", "dtype", "raise"][seed % 4])
    result = run(labs(SIZE), faulty.code)
    assert result.findings[0].kind in faulty.kinds
    assert "timeout" not in result.findings[0].message
    assert_healthy(labs(SIZE))
