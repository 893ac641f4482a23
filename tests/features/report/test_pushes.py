import argparse
import collections
import functools
import math
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from rankbook._cluster.history.pushes import MAX_ITEMS, assignment
from rankbook._core.findings import Finding, Kind, Parts, Reader


def rebuilt(value, name="value"):
    code, missing = assignment(name, value)
    assert missing == ""
    assert "pickle" not in code
    names = {"torch": torch, "dist": dist, "device": "cpu", "rank": 5, "__name__": __name__}
    exec(code, names)
    return names[name]


plain = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text()
    | st.binary(),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.text(), inner),
)


@given(plain)
def test_plain_data(value):
    assert rebuilt(value) == value


@pytest.mark.parametrize(
    "value",
    [
        {1, 2},
        1j,
        range(3),
        Path("a/b"),
        argparse.Namespace(lr=0.1),
        collections.OrderedDict(a=1),
        collections.defaultdict(list, a=[1]),
        torch.Size([2, 3]),
        torch.bfloat16,
        torch.device("cpu"),
        torch.relu,
        torch.nn.Linear,
        dist.ReduceOp.MAX,
        np.float32(0.1),
        math,
        len,
    ],
    ids=lambda value: repr(value).partition(" at 0x")[0],
)
def test_other_values(value):
    again = rebuilt(value)
    assert (type(again), again) == (type(value), value)


@pytest.mark.parametrize(
    "value",
    [
        torch.linspace(-1, 1, 12).reshape(3, 4).T,
        torch.tensor([math.nan, -math.inf]),
        torch.tensor(0.1, dtype=torch.bfloat16),
        torch.tensor([2**60 + 1]),
        torch.tensor([1j]),
        torch.empty(0, 3, dtype=torch.bool),
        np.arange(6, dtype=np.int16).reshape(2, 3),
    ],
    ids=lambda value: repr(value).partition(" at 0x")[0],
)
def test_arrays_come_back_exactly(value):
    torch.testing.assert_close(rebuilt(value), value, rtol=0, atol=0, equal_nan=True)


def test_a_finding_keeps_its_parts():
    parts = Parts("Leak.", ["a row"], tips=[(Reader.SHELL, "A tip.")])
    finding = Finding._of(Kind.LEAK, [0], "train.py", 3, parts)
    assert rebuilt(finding) == finding


def test_one_tensor_twice_is_still_one_tensor():
    first, second = rebuilt([torch.zeros(1)] * 2)
    assert first is second


def test_a_model_keeps_its_class_weights_and_mode():
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))

        def forward(self, x):
            return self.layers(x) * math.pi

    model, x = Net().eval(), torch.ones(4, 2)
    assert torch.equal(rebuilt(model)(x), model(x))
    Net().load_state_dict(rebuilt(model.state_dict()))


def test_a_function_brings_what_it_reads_but_sees_the_rank():
    scale, rank = 3, 0

    def inner(x):
        return x * scale

    @torch.no_grad()
    def outer(x):
        text = """a
        b"""
        return inner(x) + rank, text, torch.is_grad_enabled()

    assert rebuilt(outer)(2) == (11, "a\n        b", False)
    assert rebuilt(functools.partial(inner, x=1))() == 3
    assert [f(1) for f in rebuilt([lambda x: x + 1, lambda x: x * scale])] == [2, 3]


def test_zeros_stand_in_for_a_large_tensor():
    code, missing = assignment("w", torch.ones(MAX_ITEMS, 2))
    assert "torch.zeros((20000, 2)" in code
    assert "`w` is too large" in missing


def cycle():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    "value", [threading.Lock(), "x" * 10**6, list(range(10**5)), cycle()], ids=type
)
def test_what_cannot_be_included_is_said(value):
    code, missing = assignment("v", value)
    assert "`v` was pushed, but is not included" in missing
    assert all(line.startswith("#") for line in code.splitlines())
