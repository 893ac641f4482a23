"""Silent bugs beyond those of cases/, and their innocent look-alikes."""

import pytest
from helpers import passes, run

START = "x = torch.ones(2, 2); peer = 1 - rank\n"
DDP = "torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))"
WARNED = {
    "read through a view made afterwards": (
        "w = dist.all_reduce(x, async_op=True); first = x[0]\nfirst.sum(); w.wait()",
        ("hazard", (0, 1), 3),
    ),
    "irecv read early": (
        "if rank: dist.send(x, 0)\nelse: w = dist.irecv(x, 1); print(x); w.wait()",
        ("hazard", (0,), 3),
    ),
    "result overwritten through out=": (
        "w = dist.all_reduce(x, async_op=True)\ntorch.zeros(2, 2, out=x); w.wait()",
        ("hazard", (0, 1), 3),
    ),
    "input written in flight": (
        "w = dist.all_gather([x.clone(), x.clone()], x, async_op=True)\nx += 1; w.wait()",
        ("hazard", (0, 1), 3),
    ),
    "sent buffer written through its base": (
        "if rank: dist.recv(x[0], 0)\nelse: w = dist.isend(x[0], 1); x.zero_(); w.wait()",
        ("hazard", (0,), 3),
    ),
    "a gradient averaged through .data": (
        "p = torch.nn.Parameter(x); p.grad = x.clone()\n"
        "w = dist.all_reduce(p.grad.data, async_op=True); p.grad.data /= 2; w.wait()",
        ("hazard", (0, 1), 3),
    ),
    "a view made beforehand": (
        "def f(row): w = dist.all_reduce(x, async_op=True); row.sum(); w.wait()\nf(x[0])",
        ("hazard", (0, 1), 2),
    ),
    "dropped handle": (
        "dist.recv(x, 0) if rank else dist.isend(x, 1);\ndist.barrier()",
        ("hazard", (0,), 2),
    ),
    "overlapping outputs": (
        "flat = torch.zeros(3)\ndist.all_gather([flat[:2], flat[1:]], x[0])",
        ("hazard", (0, 1), 3),
    ),
    "transposed on one rank": ("dist.all_reduce(x.t() if rank else x)", ("hazard", None, 2)),
    "infinity brought in": ("dist.all_reduce(x / rank)", ("nonfinite", (0,), 2)),
    "the first NaN, not its spread": (
        "for i in range(5):\n    x /= 1 if i * rank != 2 else torch.nan\n    dist.all_reduce(x)",
        ("nonfinite", (1,), 4),
    ),
    "NaN in an async gather": (
        "dist.all_gather([x.clone(), x.clone()], (x * rank) / rank, async_op=True).wait()",
        ("nonfinite", (0,), 2),
    ),
    "outputs kept in a DDP loop": (
        f"m, kept = {DDP}, []\nfor _ in range(40):\n"
        "    kept.append(m(torch.ones(300_000, 2))); kept[-1].mean().backward()",
        ("leak", (0, 1), 4),
    ),
    "a learning rate per rank": (
        f"m = {DDP}\nm(x).sum().backward()\nfor p in m.parameters(): p.data -= rank * p.grad",
        ("divergence", (0, 1), 2),
    ),
}
INNOCENT = {
    "a stale view in scope": "f = torch.ones(8, requires_grad=True); a, b = f.split(4)\n"
    "f.detach().add_(1); dist.all_reduce(x, async_op=True).wait()",
    "metadata in flight": "w = dist.all_reduce(x, async_op=True)\n"
    "x.shape, x.dtype, len(x), x.view(-1), torch.zeros_like(x); w.wait(); x.sum()",
    "views made while gloo fills the buffer": "import time\nfor _ in range(15):\n"
    "    dist.barrier(); time.sleep(0.01 * rank); until = time.monotonic() + 0.02\n"
    "    w = dist.all_gather(rows := list(x), torch.ones(2), async_op=True)\n"
    "    while time.monotonic() < until: rows[0].view(1, 2), rows[1].shape, rows[1].contiguous()\n"
    "    w.wait()",
    "a sibling view in flight": "w = dist.all_reduce(x[0], async_op=True); x[1] += 1; w.wait()",
    "reading what is being sent": "w = dist.broadcast(x, 0, async_op=True)\n"
    "rank or x.sum(); w.wait()",
    "a barrier in place of wait": "dist.all_reduce(x, async_op=True); dist.barrier(); x.sum()",
    "polling": "w = dist.all_reduce(x, async_op=True)\nwhile not w.is_completed(): pass\nx.sum()",
    "a future": "dist.all_reduce(x, async_op=True).get_future().then(lambda _: x.div_(2)).wait()",
    "transposed everywhere": "dist.all_reduce(x.t())",
    "a strided view that gloo copies": "dist.all_gather([x[:, 0], x[:, 1]], torch.ones(4)[::2])",
    "padding": "dist.all_gather(list(x), torch.tensor([1, torch.nan]))",
    "building a model": "m = []\nfor _ in range(30):\n"
    "    m.append(torch.nn.Linear(700, 700)); dist.broadcast(m[-1].bias.data, 0)",
    "sharding a checkpoint": "from torch.distributed import tensor as t\n"
    "mesh = t.init_device_mesh('cpu', (2,))\n"
    "m = [t.distribute_tensor(torch.ones(900, 900), mesh, [t.Shard(0)]) for _ in range(30)]",
    "calls fired and forgotten": "import time\nfor _ in range(60):\n"
    "    sums = (sent := torch.ones(2**18)).numpy(); dist.all_reduce(sent, async_op=True)\n"
    "    while sums.min() == 1: time.sleep(0.001)\ndist.barrier()",
    "a mask": "dist.broadcast(x * -torch.inf, 0)",
    "garbage about to be overwritten": "dist.broadcast(x * torch.nan if rank else x, 0)",
    "large halves whose sum is fine": "dist.all_reduce(torch.full((100,), 3e4).half())",
}


@pytest.mark.parametrize("name", WARNED)
def test_warning(labs, name):
    code, (kind, ranks, line) = WARNED[name]
    result = run(labs(2), START + code)
    assert result.ok
    (finding,) = result.findings
    assert (finding.kind, finding.line) == (kind, line)
    assert ranks in (None, finding.ranks)
    assert passes(labs(2), "assert type(x) is torch.Tensor").findings == []


@pytest.mark.parametrize("name", INNOCENT)
def test_no_warning(labs, name):
    passes(labs(2), f"{START}{INNOCENT[name]}\nassert type(x) is torch.Tensor")


def test_a_warning_is_said_once_and_leaves_values_alone(labs):
    code = "for _ in range(5): w = dist.all_reduce(x, async_op=True); x.sum(); w.wait()"
    assert len(run(labs(2), START + code).findings) == 1
    assert labs(2)["x.sum().item()"] == [4 * 2**5] * 2


@pytest.mark.broad
def test_warnings_can_be_turned_off_while_calls_are_still_recorded(labs):
    lab = labs(1, ignore=["Hazard ", "nonfinite"])
    result = passes(
        lab, START + "w = dist.all_reduce(x / 0, async_op=True); dist.all_reduce(x[:, 0])"
    )
    assert len(result.calls) == 2


def test_a_cell_is_not_blamed_for_a_model_that_it_leaves_alone(labs):
    lab = labs(2)
    made = """
from torch.distributed import tensor as t
apart = torch.nn.Linear(2, 2)
own = t.DTensor.from_local(apart.bias.data + rank, t.init_device_mesh("cpu", (2,)), run_check=False)
apart.bias = torch.nn.Parameter(own)
"""
    try:
        passes(lab, made)
        passes(lab, f"other = {DDP}; other(torch.ones(2)).sum().backward()")
        changed = run(lab, "with torch.no_grad(): apart.bias += 1")
        assert [finding.kind for finding in changed.findings] == ["divergence"]
    finally:
        lab.run("del apart, own, other")
