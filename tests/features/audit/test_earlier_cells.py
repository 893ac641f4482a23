"""What the cells before an audited one have done is not put down to it, nor repeated needlessly."""

import textwrap

import pytest
import torch

from rankbook._cluster.history.entry import Entry
from rankbook._features.audit.runs import earlier

broad = pytest.mark.broad
SETUP = """
torch.manual_seed(0)
model = DDP(nn.Linear(4, 2))
opt = torch.optim.Adam(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.ExponentialLR(opt, 0.99)
done, losses = 0, []
def step(x, net=model):
    net(x).square().mean().backward()
    opt.step()
    schedule.step()
    opt.zero_grad()
"""
LOOP = "for x in torch.randn(3, 8, 4):\n    step(mine(x))\n    done += 1\n    losses.append(x)"
OWN = "net = nn.Linear(4, 2)\nfor x in torch.randn(3, 4):\n    net(x).sum().backward()"


def replayed(cells, code, named=()):
    entries = [Entry(textwrap.dedent(each)) for each in cells]
    replay = earlier.needed(entries, code, named, {"done"})
    return [kept.strip() for _, kept in replay.cells], replay.counters


@pytest.mark.parametrize(
    ("cells", "code", "kept"),
    [
        ([SETUP, LOOP, LOOP], LOOP, [SETUP.strip(), "", ""]),
        ([OWN, OWN], OWN, ["", ""]),
        ([OWN], "net(torch.ones(4))", ["net = nn.Linear(4, 2)"]),
        ([OWN], "print(x)", [OWN]),
        (
            [f"import os\ntorch.set_default_dtype(torch.float64)\n{OWN}"],
            OWN,
            ["import os\ntorch.set_default_dtype(torch.float64)"],
        ),
        (
            [SETUP, f"model.requires_grad_(False)\n{LOOP}"],
            LOOP,
            [SETUP.strip(), "model.requires_grad_(False)"],
        ),
        (
            ["state = {}", f"{OWN}\n    state['n'] = 1"],
            "state['n']",
            ["state = {}", f"{OWN}\n    state['n'] = 1"],
        ),
        (["def show(): print(x)", OWN], "show()", ["def show(): print(x)", OWN]),
        (["x = 1", "print(x)"], "x", ["x = 1", "print(x)"]),
    ],
)
def test_training_is_left_out_unless_the_cell_reads_what_it_set(cells, code, kept):
    assert replayed(cells, code)[0] == kept


def test_a_counter_comes_from_the_ranks_and_a_named_list_is_filled_again():
    assert replayed([SETUP, LOOP], LOOP)[1] == {"done"}
    assert replayed([SETUP, LOOP], LOOP, ["losses"])[0][1] == LOOP


@pytest.mark.slow
def test_training_goes_on_from_a_cell_that_was_stopped(fresh):
    lab = fresh()
    lab.run(SETUP)
    forever = (
        "import time\nwhile True:\n    step(torch.randn(3, 4))\n    done += 1\n    "
        "time.sleep(done // 5 * 60)"
    )
    assert not lab.run(forever, timeout=2, check=False).ok
    lab["data"] = torch.arange(4e6).view(-1, 8, 4).sin()
    result = lab.run("for x in data[done : done + 3]: step(mine(x) * done)", audit=True)
    assert (result.audit_outcome, result.findings) == ("match", []), result.audit
    assert "optimizer state, learning rates and values of done" in result.audit


def test_a_new_model_from_different_seeds_is_not_put_down_to_an_earlier_cell(fresh):
    lab = fresh()
    code = """
torch.manual_seed(rank)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for x in torch.arange(3 * 8 * 4.0).view(3, 8, 4).sin():
    model(mine(x)).square().mean().backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad, dist.ReduceOp.AVG)
    optimizer.step()
    optimizer.zero_grad()
"""
    lab.run(SETUP + LOOP)
    for program in (code, f"assert world_size > 1{code}"):
        first = lab.run(program, audit=True).findings[0].message
        assert "seed" in first
        assert "earlier cell" not in first


@broad
def test_replicas_that_an_earlier_cell_moved_apart_are_not_put_down_to_seeds(fresh):
    lab = fresh()
    lab.run(SETUP)
    lab.run("for x in torch.randn(9, 8, 4): step(mine(x), model.module)")
    first = lab.run(LOOP, audit=True).findings[0].message
    assert "An earlier cell has trained them" in first
    assert "seed" not in first
