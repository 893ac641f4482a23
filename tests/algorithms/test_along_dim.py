import pytest
import torch

from rankbook import CellError

SETUP = """
import warnings
from rankbook.algorithms import all_gather, reduce_scatter
"""


@pytest.fixture
def lab(labs):
    lab = labs(4)
    lab.run(SETUP)
    return lab


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("y, work = all_gather(x, 0)", lambda r: list(range(32))),
        ("y, work = reduce_scatter(x, 0)", lambda r: [48 + 8 * r, 52 + 8 * r]),
        ("y, work = x, dist.all_reduce(x, async_op=True)", lambda r: list(range(48, 80, 4))),
    ],
)
def test_eight_integers_a_rank(lab, call, expected):
    result = lab.run(f"x = torch.arange(8, device=device) + 8 * rank\n{call}\nwork.wait()")
    assert [y.tolist() for y in lab["y"]] == [expected(r) for r in range(4)]
    assert [call.rank for call in result.calls] == [0, 1, 2, 3]
    assert result.findings == []


@pytest.mark.parametrize("async_op", [True, False])
@pytest.mark.parametrize("dim", range(-3, 3))
def test_any_dim_of_a_strided_tensor(lab, dim, async_op):
    result = lab.run(f"""
x = torch.randint(99, (4, 16, 12), device=device)[:, ::2]
with warnings.catch_warnings(action="error"):
    joined, first = all_gather(x, {dim}, async_op={async_op})
    piece, second = reduce_scatter(x, {dim}, async_op={async_op})
if {async_op}:
    first.wait(), second.wait()
else:
    assert first is second is None
""")
    inputs = lab["x"]
    torch.testing.assert_close(lab["joined"], [torch.cat(inputs, dim)] * 4)
    torch.testing.assert_close(lab["piece"], list(sum(inputs).chunk(4, dim)))
    assert [call.op for call in result.calls] == ["all_gather", "reduce_scatter"] * 4
    assert result.findings == []


def test_a_subgroup_with_another_reduce_op(lab):
    lab.run("""
pair = dist.new_group([1, 3])
x = torch.tensor([[rank, -rank]], dtype=torch.float32, device=device, requires_grad=True)
got = None
if rank in (1, 3):
    joined, _ = all_gather(x, 1, group=pair, async_op=False)
    piece, _ = reduce_scatter(x, 1, op=dist.ReduceOp.MAX, group=pair, async_op=False)
    got = joined.tolist(), piece.tolist()
""")
    assert lab["got"] == [None, ([[1, -1, 3, -3]], [[3]]), None, ([[1, -1, 3, -3]], [[-1]])]
    with pytest.raises(CellError, match="Rank 0 called all_gather on a group that it is not in"):
        lab.run("all_gather(x, group=pair)", on=[0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("reduce_scatter(torch.ones(6))", "dim 0 among 4 ranks, but its size is 6. Try 4 or 8."),
        ("reduce_scatter(torch.ones(4, 3), -1)", "dim -1 among 4 ranks, but its size is 3. Try 4."),
        ("all_gather(torch.ones(2, 3), 2)", "shape [2, 3]. Try a dim from -2 to 1."),
        ("all_gather(torch.tensor(1))", "this tensor has none. Try .reshape(1)."),
    ],
)
def test_errors_say_what_to_try(lab, call, message):
    result = lab.run(call, check=False)
    assert message in result.findings[0].message
    assert result.calls == []
