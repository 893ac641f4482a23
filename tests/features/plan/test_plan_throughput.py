"""A plan's FLOPs, global batch and estimate, and the choice among plans."""

from pathlib import Path

import pytest

import rankbook
from rankbook._features.plan import speeds

pytestmark = pytest.mark.broad

PROGRAMS = Path(__file__).with_name("programs")
LANGUAGE_MODEL = """
from torch import nn
layer = nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True)
layers = nn.TransformerEncoder(layer, 2)
model = nn.Sequential(nn.Embedding(1000, 512), layers, nn.Linear(512, 1000))
print(sum(p.numel() for p in model[1:].parameters()))
model = nn.parallel.DistributedDataParallel(model.bfloat16())
optimizer = torch.optim.AdamW(model.parameters())
for step in range(2):
    for _ in range(2):
        model(torch.randint(1000, (4, 32))).sum().backward()
    optimizer.step()
"""
BY_HAND = """
groups = dist.init_device_mesh("cuda", (world_size // 4, 4))
class Summed(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        dist.all_reduce(x := x.clone(), group=groups.get_group(1))
        return x
    backward = forward
class Split(torch.nn.Linear):
    def forward(self, x): return Summed.apply(super().forward(x))
model = Split(64, 64)
optimizer = torch.optim.SGD(model.parameters())
model(torch.randn(10, 64)).square().sum().backward()
for parameter in model.parameters():
    dist.all_reduce(parameter.grad, group=groups.get_group(0))
optimizer.step()
"""
STAGES_BY_HAND = """
model = torch.nn.Linear(64, 64)
for _ in range(6):
    x = torch.randn(10, 64, requires_grad=True)
    if rank > 1: dist.recv(x.detach(), rank - 2)
    y = model(x)
    if rank < 6: dist.send(y.detach(), rank + 2), dist.recv(y.detach().clone(), rank + 2)
    y.sum().backward()
    if rank > 1: dist.send(x.grad, rank - 2)
"""
LINK = "1us, 10GB/s"


def program(parts):
    return "\n".join((PROGRAMS / f"{part}.py").read_text() for part in ["model", *parts.split()])


def test_flops_follow_the_6nd_rule_and_the_estimate_follows_them():
    plan = rankbook.plan(LANGUAGE_MODEL, 64, on=0, speed="H100", efficiency="50%", link=LINK)
    parameters, tokens = int(plan.stdout[0]), 2 * 4 * 32
    assert plan.flops == {0: pytest.approx(6 * parameters * tokens, rel=0.02)}
    assert (plan.tokens, plan.samples) == (64 * tokens, None)
    compute, traffic = plan.flops[0] / (989e12 / 2), sum(row["seconds"] for row in plan.rows)
    assert plan.step_seconds == pytest.approx((max(compute, traffic), compute + traffic))
    assert plan.throughput[0] == pytest.approx(plan.tokens / (compute + traffic))
    assert "Estimate: " in repr(plan)
    assert "at an assumed 50% of the H100's 989 TFLOP/s in 16-bit floats" in repr(plan)


def test_ranks_that_share_a_batch_count_it_once():
    assert rankbook.plan(BY_HAND, 16, on=0).samples == 4 * 10
    assert rankbook.plan(program("fsdp_tp train"), 16, on=0, steps=2).tokens == 8 * 4 * 32


def test_a_pipeline_has_its_bubble():
    by_hand = rankbook.plan(STAGES_BY_HAND, 8, speed=1, efficiency=1)
    assert by_hand.samples == 2 * 6 * 10
    assert by_hand.step_seconds[0] == pytest.approx(by_hand.flops[0] / 1e12 * (6 + 3) / 6)
    plan = rankbook.plan(program("pipeline"), 4, speed=1, efficiency=1, steps=2)
    assert plan.tokens == 8 * 32
    assert plan.step_seconds[0] == pytest.approx(max(plan.flops.values()) / 1e12 * (4 + 3) / 4)


def test_plans_are_ordered_by_throughput_among_those_that_fit():
    code = """
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1024, 1024))
        model(torch.randn({}, 1024)).sum().backward()
        """
    options = {"on": 0, "speed": "A100", "link": LINK, "device_gib": 0.15}
    sizes = {"small": 1000, "large": 16_500, "huge": 100_000}
    plans = sum(rankbook.plan(code.format(n), 8, name=name, **options) for name, n in sizes.items())
    assert plans.best is plans[1]
    head, table, *_ = repr(plans).split("\n\n")
    assert head.startswith("The fastest that fits is large, 8 ranks")
    rows = [(line.split(",")[0], line.split()[3]) for line in table.splitlines()[1:]]
    assert rows == [("large", "tight"), ("small", "yes"), ("huge", "no")]
    assert "A device has 153.6 MiB" in repr(plans)
    assert plans.figure().layout.yaxis.ticktext[0] == "large, 8 ranks "


def test_the_last_rank_is_planned_too():
    plan = rankbook.plan(
        "x = torch.empty(2**30 if rank == world_size - 1 else 1)", 64, device_gib=1
    )
    assert (plan.fits, "rank 63 needs 4.0 GiB" in repr(plan)) == (False, True)


@pytest.mark.parametrize(
    "typed", ["H100", " h100 ", "NVIDIA H100 80GB HBM3", "H100-SXM5", 989, 989e12, "989 TFLOP/s"]
)
def test_speeds_as_people_write_them(typed):
    assert speeds.speed(typed, None).peaks["16"] == 989e12
