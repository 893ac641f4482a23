"""Limits the Python calls that watching adds to a repeated call. Unlike a time, they have no noise.

A feature that needs more must work its result out later, or only in the cells that ask for it.
"""

from dataclasses import replace

import pytest
from helpers import passes

from rankbook._core.ops import OPS

MOST_CALLS = 30
# The least of many leaves out a memory sample, and a callback that runs on the calling thread
# because the call has ended already.
COUNT = """
import sys
def count(function):
    events = []
    sys.setprofile(lambda frame, event, _: events.append(event))
    function()
    sys.setprofile(None)
    return events.count("call")
def least(function):
    return min(count(function) for _ in range(50))
"""
COLLECTIVES = [op.along(0) for op in OPS.values() if "send" not in op.name]


@pytest.fixture(scope="module", autouse=True)
def without_meshes(labs):
    """A device mesh on the default group adds two calls, and another test may have left one."""
    labs(2).restart()


@pytest.mark.parametrize("async_op", [False, True], ids=["blocking", "async"])
@pytest.mark.parametrize("op", COLLECTIVES, ids=lambda op: op.name)
def test_watching_adds_few_python_calls(labs, op, async_op):
    prepare = replace(op, call="", finish="").code(2)
    call = replace(op, prepare="", finish="").code(2, async_op=async_op).replace("\n", "\n    ")
    code = f"{COUNT}\nx = torch.zeros(4)\n{prepare}\ndef call():\n    {call}\ncalls = least(call)"
    watched, unwatched = labs(2), labs(2, watch=False)
    assert len(passes(watched, code).calls) == 2 * 50
    passes(unwatched, code)
    added = [a - b for a, b in zip(watched["calls"], unwatched["calls"], strict=True)]
    assert 0 < min(added) <= MOST_CALLS
