"""Under torchrun, each rank iterates over a set of strings in an order of its own."""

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


def test_a_loop_on_whose_order_both_seeds_agree_is_remarked_on_once(labs, capsys):
    for times in (1, 0):
        passes(labs(4), BY_SET.replace("ord(name)", "1"))
        assert capsys.readouterr().err.count("PYTHONHASHSEED") == times


def test_a_lab_has_two_hash_seeds_which_expose_the_bug_and_outlast_a_crash(labs):
    lab = labs(4)
    assert run(lab, BY_SET).findings[0].kind == "mismatch"
    first, second, *_ = hashes = lab["hash('a')"]
    assert first != second
    assert hashes == [first, second] * 2
    assert lab["__import__('os').environ.get('PYTHONHASHSEED')"] == [None] * 4
    run(lab, "if rank in (1, 2): __import__('os')._exit(1)")
    assert lab["hash('a')"] == hashes


@pytest.mark.slow
@pytest.mark.parametrize(("value", "seeds"), [(" Random", ["5", "6", "7"]), (3, ["3"] * 3)])
def test_the_user_can_ask_for_a_hash_seed_each_or_one_for_all(value, seeds):
    with rankbook.Lab(3, device="cpu", seed=5, env={"PYTHONHASHSEED": value}) as lab:
        assert lab["__import__('os').environ['PYTHONHASHSEED']"] == seeds
        assert len(set(lab["hash('a')"])) == len(set(seeds))
