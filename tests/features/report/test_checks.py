"""The plain script's checks fail on each faulty case, and pass once its fix is put in."""

import re
import sys
from pathlib import Path

import pytest

from rankbook._cluster.history.entry import Entry, Symptom
from rankbook._core.options import CellOptions
from rankbook._features.report.model import Report
from rankbook._features.report.script import script

sys.path.append(str(Path(__file__).parents[1] / "recording"))
from jobs import Job

pytestmark = pytest.mark.broad

# Capitals mark the place of the fault.
ASYNC = """
x = torch.ones(8)
work = dist.all_reduce(x[:4], async_op=True)
x[4:].add_(x[:4].numel()), x[:2].view(1, 2), torch.zeros_like(x)
SPOT
y = x * 2
work.wait()
"""
RING = """
x, y = torch.ones(4), torch.zeros(4)
ops = [dist.P2POp(dist.isend, x, 1 - rank), dist.P2POp(dist.irecv, y, 1 - rank)]
works = dist.batch_isend_irecv(ops)
SPOT
[work.wait() for work in works]
x += y
"""
DROPPED = "x = torch.ones(4)\ndist.isend(x, 1)SPOT if rank == 0 else dist.recv(x, 0)"
GROWS = """
import sys
big, kept = torch.ones(1 << 24), []
for step in range(40):
    kept.append(torch.ones(1 << 17))
    dist.all_reduce(torch.ones(1))
    SPOT
sys.exit(0)
"""
LOADER = """
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
torch.manual_seed(0)
data = TensorDataset(torch.randn(32, 5, 8), torch.randn(32, 5, 8))
model = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3 * world_size)
for epoch in range(2):
    for x, y in DataLoader(data, 4, sampler=DistributedSampler(data)):
        (model(x) - y).square().mean().backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad, SPOT)
        optimizer.step(), optimizer.zero_grad()
"""
SCHEDULE = LOADER.replace("SPOT", "dist.ReduceOp.AVG").replace(
    "for epoch",
    "total = 2 * len(DataLoader(data, 4, sampler=DistributedSampler(data)))\n"
    "schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: max(1 - n / total, 0))\n"
    "for epoch",
)
SCHEDULE += "        [schedule.step() for _ in range(SPOT)]\n"
SHARDS = """
torch.manual_seed(0)
weight = torch.nn.Parameter(torch.randn(12, 8).chunk(world_size)[rank].clone())
optimizer = torch.optim.SGD([weight], 0.1)
for x in torch.randn(2, 16, 8):
    ((x @ weight.T).square().sum() / (16 * SPOT)).backward()
    optimizer.step(), optimizer.zero_grad()
"""
VALUE = "total = torch.arange(8.0).chunk(world_size)[rank].sum()\nSPOT"
PERMUTED = "dist.all_reduce(torch.ones(3, 3).t() if SPOT else torch.ones(3, 3))"
GATHER = "dist.all_gather(SPOT, torch.ones(2))"
OWN = {"compare": "total", "reference": "total = 28"}
# The kind, the op or the audit's options, the program, its fault, its fix, and the failure's words.
PROGRAMS = [
    ("hazard", "all_reduce", ASYNC, "", "work.wait()", "is used before wait"),
    ("hazard", "send", RING, "x.zero_()", "x.sum()", "isend was changed before wait"),
    ("hazard", "recv", RING, "y.sum()", "x.sum()", "irecv is used before wait"),
    ("hazard", "send", DROPPED, "", ".wait()", "dropped without wait"),
    ("hazard", "all_reduce", PERMUTED, "rank", "True", "permuted"),
    ("hazard", "all_gather", GATHER, "[torch.ones(2)] * 2", "[*torch.ones(2, 2)]", "share memory"),
    ("leak", "all_reduce", GROWS, "", "del kept[:-3]", "calls of all_reduce"),
    ("parity", {}, LOADER, "dist.ReduceOp.SUM", "dist.ReduceOp.AVG", "gradient .* 2 times"),
    ("parity", {"compare": "total"}, VALUE, "", "dist.all_reduce(total)", "rank 0, total"),
    ("parity", OWN, VALUE, "", "dist.all_reduce(total)", "rank 0, total"),
    ("parity", {}, SCHEDULE, "world_size", "1", "schedule"),
    ("parity", {}, SHARDS, "len(weight)", "12", "gradient .* 2 times"),
]


def run(folder, kind, about, code):
    options = CellOptions.of(**about) if kind == "parity" else CellOptions.of()
    start = {"ranks": 2, "backend": "gloo", "device": "cpu", "seed": 0, "env": {}}
    symptom = Symptom(kind, "" if kind == "parity" else about, "", "", "")
    report = Report(
        "", "", start, [], [Entry(code, options=options)], symptom, 0, {}, "", [], [], []
    )
    with Job(folder, script(report, "")[0], record=False) as job:
        return job.wait(), job.printed()


@pytest.mark.parametrize(
    ("kind", "about", "code", "fault", "fix", "words"),
    [
        pytest.param(*each, id=f"{each[0]}-{n}", marks=[pytest.mark.slow] * (each[0] == "parity"))
        for n, each in enumerate(PROGRAMS)
    ],
)
def test_it_fails_until_the_fault_is_fixed(tmp_path, kind, about, code, fault, fix, words):
    status, printed = run(tmp_path, kind, about, code.replace("SPOT", fault))
    assert status == 1, printed
    assert re.search(f"AssertionError: {kind}: .*{words}", printed), printed
    status, printed = run(tmp_path, kind, about, code.replace("SPOT", fix))
    assert status == 0, printed
    assert "not checked" not in printed.lower()
