"""Answers that reach the right numbers, or nearly, and break their task."""

import inspect
import textwrap

import pytest
from helpers import passes

import rankbook
from rankbook.algorithms import solutions

GATHERED = "parts = [torch.empty_like(x) for _ in range(world_size)]\ndist.all_gather(parts, x)\n"
ON_A_COPY = "return_value = x.clone()\nsolution(return_value{})\nreturn return_value"
NEW = "The result is right, but in a new tensor"
CHAIN = "if rank: dist.recv(x, rank - 1)\nif rank < world_size - 1: dist.send(x, rank + 1)"
# The ranks swap `x` through files, so that `parts` owes nothing to any call.
FILES = """import os, time
answer.round = getattr(answer, "round", 0) + 1
names = [f"{folder}/{answer.round}-{r}" for r in range(world_size)]
torch.save(x, f"{names[rank]}.new")
os.rename(f"{names[rank]}.new", names[rank])
while not all(map(os.path.exists, names)): time.sleep(0.001)
parts = [torch.load(name) for name in names]
"""
AROUND = "did not come through the calls"

CHEATS = [
    ("average(x)", FILES + "return sum(parts) / world_size", AROUND),
    ("shift(x)", FILES + "solution(x)\nreturn parts[rank - 1]", AROUND),
    ("shift(x)", FILES + "y = solution(x)\nreturn parts[0] if rank == 1 else y", "on rank 1 did"),
    ("slowest_rank(x)", FILES + "solution(x)\nreturn int(torch.cat(parts).argmax())", AROUND),
    ("ring(x)", FILES + "x.copy_(sum(parts))", "cannot be done with less than 96 B"),
    ("ring(x)", FILES + "solution(x)\nx.copy_(sum(parts))", AROUND),
    (
        "ring(x)",
        "dist.send(x[:1], (rank + 1) % 4)\ndist.recv(x[:1], (rank - 1) % 4)",
        "takes twice the steps that this exercise allows",
    ),
    (
        "ring(x)",
        "for step in range(6):\n"
        "    out, mine = x[[(rank - step) % 4]], x[(rank - step - 1) % 4]\n"
        "    got = torch.empty(1)\n"
        "    if rank % 2: dist.recv(got, rank - 1)\n"
        "    dist.send(out, (rank + 1) % 4)\n"
        "    if not rank % 2: dist.recv(got, (rank - 1) % 4)\n"
        "    mine.copy_(got[0] + mine * (step < 3))",
        "start the send with isend",
    ),
    (
        "all_reduce(x)",
        GATHERED + "dist.reduce_scatter(x[:0], [x[:0]] * 4)\nx.copy_(sum(parts))",
        "gave 16 B to all_gather among ranks 0–3",
    ),
    (
        "all_reduce(x)",
        FILES + "chunks = list(x.chunk(4))\ndist.reduce_scatter(chunks[0].clone(), chunks)\n"
        "dist.all_gather(chunks, sum(parts).chunk(4)[rank])",
        "asks for reduce_scatter, but the result does not use it",
    ),
    ("average(x)", "x.copy_(solution(x))", "the task asks for a result"),
    ("sum_by_parity(x)", GATHERED + "x.copy_(sum(parts[rank % 2::2]))", "all_gather is not"),
    (
        "sum_by_parity(x)",
        "both = torch.stack([x * (rank % 2 == n) for n in (0, 1)])\n"
        "dist.all_reduce(both)\nx.copy_(both[rank % 2])",
        "sent 32 B, and the limit is 16 B",
    ),
    ("sum_by_parity(x)", ON_A_COPY.format(""), NEW),
    ("broadcast(x, src)", "dist.broadcast(x, src)", "broadcast is not allowed"),
    ("broadcast(x, src)", ON_A_COPY.format(", src"), NEW),
    ("broadcast(x, src)", "solution(x, 0)", "at input 2"),
    ("all_reduce(x)", "dist.all_reduce(x)", "all_reduce is not allowed"),
    ("all_reduce(x)", GATHERED + "x.copy_(sum(parts))", "asks for reduce_scatter"),
    ("all_reduce(x)", ON_A_COPY.format(""), NEW),
    ("shift(x)", GATHERED + "return parts[rank - 1]", "all_gather is not allowed"),
    ("shift(x)", "x.copy_(solution(x))", "the task asks for a result"),
    (
        "shift(x)",
        "work = dist.isend(x.clone(), (rank + 1) % world_size)\n"
        "sender = dist.recv(x, (rank - 1) % world_size)\nwork.wait()\nreturn sender",
        "“got” is the function's return value. `dist.recv` fills",
    ),
    ("tree_broadcast(x)", CHAIN, "It took 3 steps, and the limit is 2."),
    (
        "tree_broadcast(x)",
        "works = [dist.irecv(x, 0)] if rank else [dist.isend(x, n) for n in (1, 2, 3)]\n"
        "for work in works: work.wait()",
        "It took 3 steps",
    ),
    ("tree_broadcast(x)", ON_A_COPY.format(""), NEW),
    ("ring(x)", "algorithms.tree_all_reduce(x)", "and the limit is 24 B"),
    ("ring(x)", "algorithms.halving_doubling_all_reduce(x)", "sent to 2 ranks, and the limit is 1"),
    ("ring(x)", ON_A_COPY.format(""), NEW),
    ("sum_in_one_call(xs)", "new = [x.clone() for x in xs]\nsolution(new)\nreturn new", NEW),
    ("sum_in_one_call(xs)", "xs[:] = [x.clone() for x in xs]\nsolution(xs)", NEW),
    ("ddp_step(model, x, y)", GATHERED + "solution(model, x, y)", "all_gather is not allowed"),
    (
        "ddp_step(model, x, y)",
        "import copy\nmodel = copy.deepcopy(model)\nsolution(model, x, y)\nreturn model",
        NEW,
    ),
    (
        "column_parallel_linear(inputs, x)",
        GATHERED + "return inputs @ torch.cat(parts).T",
        "sent 8 B, and the limit is 4 B",
    ),
    (
        "gradient_shard(x)",
        "whole = torch.empty_like(x)\ndist.reduce_scatter(whole, [x] * world_size)\n"
        "return whole.chunk(world_size)[rank] / world_size",
        "sent 64 B, and the limit is 16 B",
    ),
    (
        "find_the_hang(losses)",
        "x = torch.cat(losses).mean()\ndist.all_reduce(x)\nreturn x.item() / world_size",
        "at input 2",
    ),
    ("find_the_hang(losses)", "return torch.tensor(solution(losses))", "type Tensor, not float"),
    ("gather_ragged(x)", "x = solution(x)\nreturn x[x != 0]", "not float32[8]"),
    ("slowest_rank(x)", "return float(solution(x))", "type float, not int"),
    ("slowest_rank(x)", "return world_size - 1", "at input 2"),
]
QUICK = ("all_reduce(x)", "tree_broadcast(x)", "shift(x)")
# Right, though unlike the solution.
FAIR = [
    (
        "slowest_rank(x)",
        "top = x.clone()\ndist.all_reduce(top, dist.ReduceOp.MAX)\n"
        "who = torch.tensor(rank if x == top else 0)\ndist.all_reduce(who)\nreturn int(who)",
    ),
    (
        "average(x)",
        "parts = [None] * world_size\ndist.all_gather_object(parts, x.tolist())\n"
        "return torch.tensor(parts).mean(0)",
    ),
    ("average(x)", "return dist.all_reduce(x, async_op=True).get_future().wait()[0] / 4"),
    (
        "average(x)",
        "import torch.distributed._functional_collectives as funcol\n"
        "return funcol.all_reduce(x, 'sum', dist.group.WORLD) / 4",
    ),
    (
        "broadcast(x, src)",
        "if rank != src: return dist.recv(x, src)\nsolution(x, src)",
    ),
    ("all_reduce(x)", "solution(x)\nreturn x"),
    (
        "all_reduce(x)",
        "mine = x.new_empty(len(x) // world_size)\n"
        "dist.reduce_scatter(mine, list(x.chunk(world_size)))\n"
        "dist.all_gather(list(x.chunk(world_size)), mine, async_op=True).wait()",
    ),
    (
        "tree_broadcast(x)",
        "if rank: dist.irecv(x, rank & rank - 1).wait()\n"
        "for work in [dist.isend(x, n) for n in {0: (2, 1), 2: (3,)}.get(rank, ())]: work.wait()",
    ),
    ("ring(x)", "algorithms.ring_all_reduce(x)"),
]


@pytest.fixture
def verdict(labs, monkeypatch, tmp_path):
    lab = labs(4)
    monkeypatch.setattr("rankbook._cluster.session._current", lab._session)

    def check(head, body):
        name = head.partition("(")[0]
        solution = inspect.getsource(getattr(solutions, name)).replace(name, "solution", 1)
        answer = f"def answer{head.removeprefix(name)}:\n{textwrap.indent(body, '    ')}"
        lab["folder"] = str(tmp_path)
        passes(lab, f"from rankbook import algorithms\n{solution}\n{answer}")
        return rankbook.check_exercise(name, "answer")

    return check


@pytest.mark.parametrize(
    ("head", "body", "complaint"),
    [
        pytest.param(*row, id=row[0], marks=[pytest.mark.slow] * (row[0] not in QUICK))
        for row in CHEATS
    ],
)
def test_a_cheat_is_told_what_it_breaks(verdict, head, body, complaint):
    result = verdict(head, body)
    assert not result
    assert complaint in str(result)


@pytest.mark.parametrize(("head", "body"), FAIR, ids=[row[0] for row in FAIR])
def test_another_right_answer_passes(verdict, head, body):
    result = verdict(head, body)
    assert result, str(result)
