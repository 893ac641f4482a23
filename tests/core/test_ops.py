"""Every row of the op table, on real ranks, against a result worked out one element at a time."""

import math
import operator
from functools import reduce

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankbook._core.ops import OPS, Given, find_op
from rankbook._features.explorer.choice import DTYPES, INEXACT
from rankbook._plot.sheet import UNKNOWN
from rankbook._views.tensors.collective import collective_figure

COMBINE = {
    "SUM": operator.add,
    "AVG": operator.add,
    "PRODUCT": operator.mul,
    "MIN": min,
    "MAX": max,
    "BAND": operator.and_,
    "BOR": operator.or_,
    "BXOR": operator.xor,
}


def specification(op, xs, rank, root, dim, how):
    """What `rank` must end with, or None."""
    ranks, shape = len(xs), list(xs[0].shape)
    if op in ("reduce", "gather") and rank != root:
        return None
    if op == "send/recv" and rank != (root + 1) % ranks:
        return None
    if op in ("scatter", "reduce_scatter", "all_to_all"):
        shape[dim] //= ranks
    part = shape[dim] if shape else 1
    if op in ("gather", "all_gather", "all_to_all"):
        shape[dim] *= ranks

    result = np.empty(shape, xs[0].dtype)
    for index in np.ndindex(*shape):
        at, sender = list(index), root
        if op in ("gather", "all_gather", "all_to_all"):
            sender, at[dim] = divmod(at[dim], part)
        if op in ("scatter", "reduce_scatter", "all_to_all"):
            at[dim] += rank * part
        if "reduce" in op:
            total = reduce(COMBINE[how], [x[tuple(at)] for x in xs])
            result[index] = total / ranks if how == "AVG" else total
        else:
            result[index] = xs[sender][tuple(at)]
    return result


@pytest.fixture(scope="module", params=[1, 2, 3, 4, 5])
def ranks(request, labs):
    return labs(request.param)


def draw_inputs(data, op, count):
    shape = data.draw(st.lists(st.integers(1, 3), min_size="dim" in op.controls, max_size=3))
    dim = data.draw(st.integers(-len(shape), len(shape) - 1)) if shape else 0
    if op.splits:
        shape[dim] *= count
    dtype = data.draw(st.sampled_from([d for d in DTYPES if op.takes_complex or d != "complex64"]))
    if dtype == "complex64":
        hows = ["SUM", "AVG"]
    elif dtype in INEXACT:
        hows = ["SUM", "AVG", "PRODUCT", "MIN", "MAX"]
    else:
        hows = [how for how in COMBINE if how != "AVG"]
    # Products of these fit every dtype exactly; other ops get values that tell elements apart.
    how = data.draw(st.sampled_from(hows)) if op.reduces else "SUM"
    high = 3 if how == "PRODUCT" else 25 if op.reduces else 128
    rng = np.random.default_rng(data.draw(st.integers(0, 2**16)))
    xs = rng.integers(0, 2 if dtype == "bool" else high, (count, *shape))
    if dtype == "complex64":
        xs = xs + 1j * xs[::-1]
    xs = xs.astype("float32" if dtype == "bfloat16" else dtype)
    return xs, dtype, data.draw(st.integers(0, count - 1)), dim, how


@pytest.mark.parametrize("op", [op for op in OPS.values() if op.has_data], ids=lambda op: op.name)
@settings(max_examples=8)
@given(data=st.data(), async_op=st.booleans())
def test_op_on_real_ranks(ranks, op, data, async_op):
    count = ranks.world_size
    if count < op.min_ranks:
        pytest.skip(f"{op.name} needs {op.min_ranks} ranks")
    xs, dtype, root, dim, how = draw_inputs(data, op, count)
    code = op.along(dim).code(count, root=root, dim=dim, reduce_op=how, async_op=async_op)
    result = ranks.run(
        f"x = torch.tensor({xs.tolist()}[rank], dtype=torch.{dtype})\n{code}", show=True
    )

    rounding = 0.01 if how == "AVG" else 0
    for rank, actual in enumerate(ranks[op.result]):
        wanted = specification(op.name, xs, rank, root, dim, how)
        listed = op.expected(Given(list(xs), root, dim, how), rank)
        if wanted is None:
            assert listed is None
            continue
        assert (actual.shape, str(actual.dtype)) == (wanted.shape, f"torch.{dtype}")
        assert listed.shape == wanted.shape
        np.testing.assert_allclose(actual.tolist(), wanted.tolist(), rtol=rounding)
        np.testing.assert_allclose(listed.tolist(), wanted.tolist(), rtol=rounding)

    # The figure checks each origin against the sender's recorded input, and greys a wrong one.
    cells = collective_figure(result.calls, dim=dim).data[0]
    pairs = zip(cells.marker.color, cells.hovertext, strict=True)
    outputs = [(colour, hover) for colour, hover in pairs if hover.startswith("output")]
    assert outputs
    assert UNKNOWN not in dict(outputs)
    if op.reduces and how == "SUM" and dtype != "bool":
        for _, hover in outputs:
            value, _, terms = hover.partition(" = ")[2].split("<br>")
            assert complex(value) == sum(map(complex, terms.split(" + ")))


@pytest.mark.parametrize("async_op", [False, True])
def test_barrier_on_real_ranks(ranks, async_op):
    code = OPS["barrier"].code(ranks.world_size, async_op=async_op)
    result = ranks.run(f"import time\ncame = time.time()\n{code}\nleft = time.time()", show=True)
    assert max(ranks["came"]) <= min(ranks["left"])
    assert "arrived" in collective_figure(result.calls).to_json()


@pytest.mark.parametrize(
    ("typed", "name"),
    [(" AllReduce ", "all_reduce"), ("reduce-scatter", "reduce_scatter"), ("recv", "send/recv")],
)
def test_names_as_people_type_them(typed, name):
    assert find_op(typed).name == name


def test_an_unknown_name_lists_the_ops():
    with pytest.raises(ValueError, match=r"'allsum'\. Choose from broadcast, reduce, "):
        find_op("allsum")


@pytest.mark.parametrize(("name", "factor"), [("all_reduce", 1.5), ("gather", 0.75), ("reduce", 1)])
def test_bus_factors_at_four_ranks(name, factor):
    assert math.isclose(OPS[name].bus_factor(4), factor)
