"""A plan makes the calls of the real cell, and has its peak."""

from pathlib import Path

import pytest
from helpers import passes

import rankbook

pytestmark = pytest.mark.broad

PROGRAMS = Path(__file__).with_name("programs")
LAYOUTS = {
    "DDP": "ddp train",
    "FSDP2": "fsdp train",
    "FSDP2 with tensor parallelism": "fsdp_tp train",
    "pipeline": "pipeline",
}
# There, and so in a plan, optimizers use foreach by default.
AS_ON_A_GPU = """
import sys
sys.modules["torch.optim.optimizer"]._get_foreach_kernels_supported_devices = lambda: ["cpu"]
"""
CLEAR = """
model = optimizer = loss = part = block = stage = schedule = batch = mesh = None
__import__("gc").collect()
"""


def program(parts):
    return "\n".join((PROGRAMS / f"{part}.py").read_text() for part in ["model", *parts.split()])


def calls(result, rank):
    own = [call for call in result.calls if call.rank == rank and call.phase]
    return [(c.op, c.nbytes, c.module, c.phase, c.mesh_dim, c.members, c.line) for c in own]


@pytest.fixture(scope="module", params=[4, pytest.param(8, marks=pytest.mark.slow)])
def lab(request):
    """Its own, since a rank's peak counts what earlier cells have left."""
    with rankbook.Lab(request.param, device="cpu", preload=["torch._dynamo"]) as lab:
        passes(lab, AS_ON_A_GPU)
        yield lab


@pytest.mark.parametrize(
    "layout",
    [pytest.param(name, marks=[pytest.mark.slow] * ("tensor" in name)) for name in LAYOUTS],
)
def test_a_plan_agrees_with_the_real_cell(lab, layout):
    code, size = program(LAYOUTS[layout]), lab.world_size
    plan = rankbook.plan(
        code,
        size,
    )
    passes(lab, CLEAR)
    real = passes(lab, code, memory=True)
    assert [*plan.peak] == ([*range(size)] if layout == "pipeline" else [0, size - 1])
    for rank, peak in plan.peak.items():
        assert calls(plan, rank) == calls(real, rank) != []
        assert sum(peak.values()) == pytest.approx(sum(real.peak[rank].values()), rel=0.1)
