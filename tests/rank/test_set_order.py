"""Forked ranks agree on the order of a set, where ranks under torchrun would not."""

import pytest
from helpers import passes, run

import rankbook
from rankbook._rank.debug.set_order import loop_over_a_set

NAMES = {"words": {"a", "b"}, "numbers": {1, 2}, "peers": [0, 1], "metrics": {"a": 1, "b": 2}}
BY_SET = "for name in set('abcdefgh'):\n    dist.all_reduce(torch.ones(ord(name)))"


@pytest.mark.parametrize(
    ("over", "unordered"),
    [
        *((over, True) for over in ("words", "{'a', 'b'}", "enumerate(set(metrics))", "local")),
        *((over, True) for over in ("metrics.keys() & other", "words.union(other)")),
        *((over, False) for over in ("sorted(words)", "numbers", "{0, 1}", "{'a'}", "metrics")),
        *((over, False) for over in ("set(peers)", "set(range(4)) - {rank}", "mended")),
    ],
)
def test_which_loops_count(over, unordered):
    head = "local = list(set(x)); mended = set(x); mended = sorted(mended)\n"
    for source in (f"{head}for k in {over}: call()", f"{head}[call() for k in {over}]"):
        assert loop_over_a_set(f"{source}\ncall()", {2}, NAMES) == 2 * unordered
        assert loop_over_a_set(f"{source}\ncall()", {3}, NAMES) == 0


def test_it_is_said_once_and_is_no_finding(labs, capsys):
    for times in (1, 0):
        passes(labs(2), BY_SET)
        assert capsys.readouterr().err.count("PYTHONHASHSEED") == times


@pytest.mark.slow
def test_hash_seeds_of_their_own_expose_the_bug():
    with rankbook.Lab(2, device="cpu", seed=5, env={"PYTHONHASHSEED": " Random"}) as lab:
        assert run(lab, BY_SET).findings[0].kind == "mismatch"
        assert lab["__import__('os').environ['PYTHONHASHSEED']"] == ["5", "6"]
