import importlib
import inspect
import random
import re
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import assert_healthy, passes, run
from IPython import InteractiveShell
from nbconvert.filters import clean_html

import rankbook
from rankbook._features.exercises.on_rank.compare import compare
from rankbook._features.exercises.on_rank.course import EXERCISES
from rankbook.algorithms import solutions

SUM = {
    "inputs": lambda rank, world_size: [torch.arange(n) + rank for n in (2, 5)],
    "expected": lambda given, rank: sum(given),
}

check = rankbook.check_exercise


@pytest.fixture
def ranks():
    return 2


@pytest.fixture(autouse=True)
def lab(labs, ranks, monkeypatch):
    monkeypatch.setattr("rankbook._cluster.session._current", labs(ranks)._session)
    return labs(ranks)


@pytest.mark.parametrize("name", EXERCISES)
@pytest.mark.parametrize(
    "ranks", [4, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 3, 5))]
)
def test_the_solution_solves_it_when_pasted_into_a_cell(lab, name):
    passes(lab, inspect.getsource(getattr(solutions, name)))
    verdict = check(name)
    passes(lab, f"del {name}")
    assert verdict, str(verdict)


@pytest.mark.parametrize("name", EXERCISES)
@pytest.mark.parametrize("ranks", [4])
def test_the_starter_does_not_and_raises_nothing(lab, name):
    passes(lab, EXERCISES[name].starter)
    verdict = check(name)
    passes(lab, f"del {name}")
    assert not verdict
    assert "Error" not in str(verdict)


def test_with_no_function_it_gives_the_task_and_the_starter():
    text = str(check("Find the hang"))
    assert "no function called `find_the_hang` on ranks 0, 1" in text
    assert EXERCISES["find_the_hang"].starter in text


def test_got_is_shown_beside_expected():
    lines = [" ".join(line.split()) for line in str(check("average", lambda x: x)).splitlines()]
    assert lines[0] == "✗ average: not solved yet, at input 1 of 4."
    assert "rank 1 [10 11 12 13] [10 11 12 13] [5 6 7 8] ✗ 4 of 4 wrong; [0] is 10, not 5" in lines


def test_a_forgotten_return_is_pointed_out():
    assert "The function returned None" in str(check("average", lambda x: None))


def test_a_hang_is_diagnosed_and_the_user_s_things_are_left_alone(lab):
    passes(lab, EXERCISES["find_the_hang"].starter)
    passes(lab, "inputs = 'mine'; state = torch.get_rng_state(); names = set(globals())")
    text = str(check("find_the_hang"))
    assert "✓  input 1" in text
    assert "Hang at" in text
    assert "partial data" not in text
    assert "attempt" not in text
    assert "line 4: dist.all_reduce(loss)" in text
    check("average", lambda x: x + torch.rand(1))
    passes(lab, "assert inputs == 'mine' and torch.equal(state, torch.get_rng_state())")
    passes(lab, "assert set(globals()) == names | {'names'}; del find_the_hang")
    assert_healthy(lab)


@pytest.mark.parametrize(
    ("rules", "complaint"),
    [
        ({}, "✓ total: solved, on 2 inputs"),
        ({"forbid": "broadcast, send", "max_bytes": 40, "max_calls": 1}, "✓ total"),
        ({"forbid": "AllReduce"}, "all_reduce is not allowed"),
        ({"forbid": [dist.all_reduce]}, "all_reduce is not allowed"),
        ({"forbid": dist.all_reduce}, "all_reduce is not allowed"),
        ({"forbid": "collectives"}, "dist.all_reduce(x)"),
        ({"max_bytes": 39}, "sent 40 B, and the limit is 39 B"),
        ({"max_bytes": lambda given: given[0].nbytes / 2}, "sent 16 B, and the limit is 8 B"),
        ({"max_calls": 0}, "and the limit is 0."),
        ({"max_group_bytes": lambda given, op, ranks: 8 * len(ranks)}, "gave 40 B to all_reduce"),
        ({"forbid": ["isend", dist.all_gather_object], "require": "all_reduce"}, "✓ total"),
        ({"require": [dist.reduce, "All-Gather"]}, "asks for reduce and all_gather, which no rank"),
        ({"max_steps": 1, "max_peers": 0, "in_place": True}, "✓ total"),
        ({"max_steps": lambda given: 0}, "It took 1 step, and the limit is 0."),
        ({"in_place": False}, "the task asks for a result"),
    ],
)
def test_a_teacher_s_own_exercise(rules, complaint):
    def total(x):
        dist.all_reduce(x)

    assert complaint in str(check(total, **SUM, **rules))


def test_zeros_do_not_pass_for_small_numbers():
    small = {
        "inputs": lambda rank, _: [torch.tensor([1e-7, 3e-7]) * (rank + 1)],
        "expected": lambda given, _: sum(given),
    }
    assert check("total", lambda x: dist.all_reduce(x) or x, **small)
    assert not check("total", torch.zeros_like, **small)


def test_rounding_is_allowed_where_large_inputs_cancel():
    assert check(
        "nothing",
        lambda x: x + 0.7 - 0.7 - x,
        inputs=lambda *_: [torch.linspace(0, 1, 50)],
        expected=lambda *_: torch.zeros(50),
    )


@pytest.mark.parametrize("ranks", [4])
@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.bfloat16, 1), (torch.float16, 100), (torch.float32, 1e6)]
)
def test_the_tolerance_follows_the_terms_of_a_sum(dtype, size):
    exercise = {
        "inputs": lambda *_: [(size * torch.randn(5000)).to(dtype)],
        "expected": lambda given, _: sum(given),
    }

    def total(x, weight=1):
        x *= weight if dist.get_rank() == 3 else 1
        dist.all_reduce(x)

    assert check(total, **exercise)
    assert not check(lambda x: total(x, 0.9), **exercise)
    assert not check(total, **exercise, rtol=0)
    assert check(lambda x: total(x, 0.9), **exercise, atol=size)


def test_a_large_element_excuses_no_error_in_a_small_one():
    mixed = SUM | {"inputs": lambda *_: [torch.tensor([1e8, 1.0, 2.0])]}
    assert not check(lambda x: dist.all_reduce(x) or x + 0.01, **mixed)


def test_a_teacher_chooses_whether_the_result_must_come_through_the_calls():
    def formula(x):
        dist.barrier()
        return 2 * (x - dist.get_rank()) + 1

    assert check(formula, **SUM, require="barrier")
    assert "did not come through the calls" in str(check(formula, **SUM, forbid="all_reduce"))
    assert not check(formula, **SUM, through_calls=True)
    assert check(formula, **SUM, forbid="all_reduce", through_calls=False)
    local = SUM | {"expected": lambda given, rank: 2 * given[rank]}
    assert check(lambda x: 2 * x, **local, forbid="collectives")


def test_a_result_that_ddp_reduces_has_come_through_the_calls():
    def gradient(x):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1, bias=False))
        model(x).sum().backward()
        return model.module.weight.grad[0]

    mean = {"inputs": lambda *_: [torch.randn(2)], "expected": lambda given, _: sum(given) / 2}
    assert check(gradient, **mean, require="all_reduce")


def test_every_argument_is_shown_and_no_number_is_cut():
    long = [torch.full((9,), 12345678.0)] * 3
    verdict = check(
        lambda *_: 0, inputs=lambda *_: [(long, long[0], 424242)], expected=lambda *_: 1
    )
    table = str(verdict).partition("given")[2]
    assert set(re.findall(r"\d{2,}", table)) == {"12345678", "424242"}
    assert re.findall("&lt;([a-z]+)", clean_html(verdict._bundle()["text/html"])) == ["lambda"]


def test_an_edited_exercise_is_reloaded_in_the_notebook(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    # A shell puts its own module there.
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    shell = InteractiveShell()
    monkeypatch.setattr("IPython.get_ipython", lambda: shell)
    monkeypatch.setattr("rankbook._features.exercises.modules._sources", {})
    monkeypatch.syspath_prepend(tmp_path)

    def write(factor, limit):
        (tmp_path / "week_limits.py").write_text(f"LIMIT = {limit}")
        (tmp_path / "week.py").write_text(
            "import rankbook, torch\nfrom week_limits import LIMIT\n"
            "def mark(answer): return rankbook.check_exercise(answer, max_calls=LIMIT, inputs="
            f"lambda *_: [torch.ones(2)], expected=lambda given, _: {factor} * sum(given))"
        )

    def mark():
        return shell.run_cell("verdict = mark(total)").error_in_exec or shell.user_ns["verdict"]

    shell.user_ns["total"] = lambda x: dist.all_reduce(x)  # noqa: PLW0108
    write(3, 1)
    shell.run_cell("from week import mark")
    write(2, 1)
    assert "Run the cell again" in str(mark())
    assert "is 2, not 4" in str(mark())
    write(1, 1)
    assert "solved, on 1 input" in str(mark())
    write(1, 0)
    assert "the limit is 0" in str(mark())


def test_a_rule_tells_isend_from_send():
    def swap(start):
        def answer(x):
            other = torch.empty_like(x)
            for send in (rank_zero := dist.get_rank() == 0, not rank_zero):
                peer = 1 - dist.get_rank()
                start(x, peer) if send else dist.recv(other, peer)
            return x + other

        return answer

    waited = swap(lambda x, peer: dist.isend(x, peer).wait())
    assert check(swap(dist.send), **SUM, forbid=["isend", "irecv"])
    assert "isend is not allowed" in str(check(waited, **SUM, forbid=["isend"]))
    assert "asks for isend" in str(check(swap(dist.send), **SUM, require=dist.isend))
    assert check(waited, **SUM, require="dist.isend")


@pytest.mark.parametrize(
    "stray",
    [
        "dist.isend(x, 1 - rank)",
        "dist.irecv(x)",
        "dist.all_reduce(x, async_op=True) if rank else None",
    ],
)
def test_a_stray_call_fails_its_answer_and_not_the_next(lab, stray):
    passes(lab, f"kept = []\ndef lone(x): kept.append({stray}); return torch.ones(1)")
    assert "No rank answered the" in str(check("shift", "lone"))
    assert check("shift", solutions.shift)
    run(lab, "lone(torch.ones(4))")
    verdict = check("shift", solutions.shift)
    assert verdict
    assert "It was dropped" in str(verdict)
    assert "It was dropped" not in str(check("average", solutions.average))


@pytest.mark.parametrize(
    "draw",
    [
        lambda: np.random.rand(),  # noqa: PLW0108
        lambda: random.random(),  # noqa: PLW0108
        lambda: np.random.default_rng().random(),
    ],
)
def test_inputs_may_come_from_any_random_numbers(lab, draw):
    states = "random.getstate(), numpy.random.get_state()[1].tolist()"
    passes(lab, f"import numpy, random; states = {states}")
    inputs = lambda rank, p: [torch.tensor([draw()])]  # noqa: E731
    assert check(lambda x: dist.all_reduce(x), inputs=inputs, expected=SUM["expected"])  # noqa: PLW0108
    passes(lab, f"assert states == ({states})")


def test_a_mended_module_is_checked_as_it_is_now(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "homework.py").write_text(
        "import marking\ndef expected(given, rank): return marking.total(given)"
    )

    def attempt(body):
        (tmp_path / "marking.py").write_text(f"def total(given): return {body}")
        importlib.invalidate_caches()
        importlib.reload(importlib.import_module("marking"))
        expected = importlib.import_module("homework").expected
        return check(lambda x: dist.all_reduce(x), inputs=SUM["inputs"], expected=expected)  # noqa: PLW0108

    with pytest.raises(rankbook.CellError, match="ZeroDivisionError"):
        attempt("1 / 0")
    assert not attempt("sum(given) * 2")
    assert attempt("sum(given) * 1")


def test_a_solution_can_be_read_in_a_px_cell(lab):
    result = passes(lab, "from rankbook.algorithms import solutions\nsolutions.average??")
    assert "get_world_size" in str(result._outputs[0])


def test_a_function_from_an_ordinary_cell_sees_the_rank_s_names(lab, monkeypatch):
    main = vars(sys.modules["__main__"])
    monkeypatch.setitem(main, "average", None)
    exec("def average(x):\n    dist.all_reduce(x)\n    return x / world_size", main)
    assert check("average")
    passes(lab, "def average(x): return x")
    assert "For the notebook's own, use answer=average" in str(check("average"))
    passes(lab, "del average")


def test_an_error_and_a_print_are_shown_as_text():
    def average(x):
        print("<i>hello</i>")
        raise ValueError("<b>no</b>")

    shown = check(average)._bundle()["text/html"]
    assert "ValueError: &lt;b&gt;no" in shown
    assert "attempt" not in shown
    assert "[ranks 0, 1] &lt;i&gt;hello" in shown


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        (["rnig"], {}, "no exercise called 'rnig'. Choose from average"),
        (["ring", 3], {}, "a function or its name, not 3"),
        (["ring"], {"forbid": "send"}, "needs two functions"),
        ([abs], SUM | {"expected": lambda given: 0}, r"expected\(given, rank\)"),
        ([abs], SUM | {"forbid": "reduce_all"}, "no op called 'reduce_all'"),
        ([abs], SUM | {"expected": lambda given, rank: None}, "any answer would pass"),
        ([abs], SUM | {"forbid": "send", "require": "recv"}, "both required and forbidden"),
        ([abs], SUM | {"in_place": "yes"}, "in_place is True, False or None"),
        ([abs], SUM | {"rtol": "1%"}, "rtol is a number"),
        ([abs], SUM | {"max_bytes": "1 KB"}, "max_bytes is a number"),
        ([abs], SUM | {"inputs": lambda rank, p: torch.ones(2)}, "put it in a list"),
        ([abs], SUM | {"inputs": lambda rank, p: [1] * rank}, "the same number of items"),
    ],
)
def test_a_mistake_in_the_call_raises(args, options, message):
    with pytest.raises((ValueError, TypeError, rankbook.CellError), match=message):
        check(*args, **options)


@pytest.mark.parametrize(
    ("got", "expected", "difference"),
    [
        (torch.tensor([1.00001]), torch.tensor([1.0]), ""),
        (torch.tensor([torch.nan]), torch.tensor([1.0]), "1 of 1 wrong; [0] is nan, not 1"),
        (torch.ones(2, 1), torch.ones(2), "float32[2, 1], not float32[2]"),
        (torch.ones(2).long(), torch.ones(2), "int64[2], not float32[2]"),
        (None, torch.ones(2), "type NoneType, not Tensor"),
        ((torch.ones(1), 2), [torch.ones(1), 3], "item 1: differs"),
        ([1], [1, 2], "1 item, not 2"),
        (torch.tensor(1.0), 1.0, "type Tensor, not float"),
        (torch.ones(2).long(), np.ones(2, np.int64), ""),
        ({"a": torch.ones(2)}, {"a": torch.ones(2)}, ""),
        ({"a": 1}, {"b": 1}, "keys ['a'], not ['b']"),
        ({"a": [1.0]}, {"a": [1.1]}, "item 'a': item 0: differs"),
        ("whatever", None, ""),
        ([torch.nan, np.float32("nan"), torch.inf], [torch.nan, torch.nan, torch.inf], ""),
        (torch.tensor([torch.nan, -torch.inf]), torch.tensor([torch.nan, -torch.inf]), ""),
        (1.0, torch.nan, "differs"),
        (1e30, torch.inf, "differs"),
        (
            torch.tensor([10**9]),
            torch.tensor([10**9 + 1]),
            "1 of 1 wrong; [0] is 1000000000, not 1000000001",
        ),
    ],
)
def test_differences(got, expected, difference):
    assert compare(got, expected)[2] == difference
