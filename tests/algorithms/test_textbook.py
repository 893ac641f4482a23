import pytest
import torch
from helpers import passes, run

ANY_COUNT = ["ring_all_reduce", "tree_all_reduce"]
POWER_OF_TWO = ["recursive_doubling_all_reduce", "halving_doubling_all_reduce"]
INPUTS = """
from rankbook import algorithms
xs = [torch.randint(99, (n,), device=device) for n in (0, 1, 2, 7, 8, 1001)]
xs += [torch.tensor(rank + 0.5, device=device), torch.rand(3, 5, device=device).requires_grad_()]
xs += [torch.rand(4, 6, device=device).t(), torch.rand(9, device=device)[::2]]
given = [x.detach().clone() for x in xs]
"""


def by_input(lab, name):
    return list(zip(*lab[name], strict=True))


@pytest.mark.parametrize(
    ("name", "ranks"),
    [(name, ranks) for name in ANY_COUNT for ranks in (1, 2, 3, 4, 5)]
    + [(name, ranks) for name in POWER_OF_TWO for ranks in (1, 2, 4)],
)
def test_all_reduce_of_any_length_and_layout(labs, name, ranks):
    lab = labs(ranks)
    result = passes(lab, f"{INPUTS}for x in xs: algorithms.{name}(x)")
    assert {call.op for call in result.calls} <= {"send", "recv"}
    for got, given in zip(by_input(lab, "xs"), by_input(lab, "given"), strict=True):
        torch.testing.assert_close(got, [sum(given)] * ranks)


@pytest.mark.parametrize("ranks", [1, 3, 4])
def test_the_ring_s_two_halves(labs, ranks):
    lab = labs(ranks)
    passes(lab, f"{INPUTS}joined = [algorithms.ring_all_gather(x) for x in xs]")
    passes(lab, "pieces = [algorithms.ring_reduce_scatter(x) for x in xs]")
    torch.testing.assert_close(lab["xs"], lab["given"])
    given = [[torch.atleast_1d(x) for x in xs] for xs in by_input(lab, "given")]
    torch.testing.assert_close(by_input(lab, "joined"), [[torch.cat(xs)] * ranks for xs in given])
    pieces = [sum(xs).tensor_split(ranks) for xs in given]
    torch.testing.assert_close(by_input(lab, "pieces"), pieces)


@pytest.mark.parametrize("name", ANY_COUNT + POWER_OF_TWO)
def test_a_subgroup(labs, name):
    lab = labs(4)
    code = f"""
        from rankbook import algorithms
        pair = dist.new_group([1, 3])
        x = torch.full((3,), rank, device=device)
        if rank in (1, 3):
            algorithms.{name}(x, group=pair)
    """
    passes(lab, code)
    assert lab["x.tolist()"] == [[0] * 3, [4] * 3, [2] * 3, [4] * 3]
    outsider = run(lab, f"algorithms.{name}(x, group=pair)", on=[0])
    assert f"Rank 0 called {name} on a group that it is not in" in outsider.findings[0].message


@pytest.mark.parametrize("name", POWER_OF_TWO)
def test_a_power_of_two_is_asked_for(labs, name):
    result = run(labs(3), f"from rankbook import algorithms; algorithms.{name}(torch.ones(4))")
    assert "but the group has 3. Try 2 or 4 ranks" in result.findings[0].message
    assert result.calls == []
