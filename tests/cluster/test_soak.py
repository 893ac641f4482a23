"""Two hundred mixed faults in one lab leave threads, descriptors and memory flat."""

import random

import psutil
import pytest
from helpers import fails, passes

import rankbook

FAULTS = [
    ("hang", "if rank != odd: dist.all_reduce(x)"),
    ("hang", "if rank == odd: dist.recv(x, (rank + 1) % 3)"),
    ("hang", "if rank == 0: dist.barrier(pair)"),
    ("hang", "if rank != odd: model(x).sum().backward()"),
    ("mismatch", "dist.all_reduce(torch.ones(1 + (rank == odd)))"),
    ("mismatch", "dist.new_group(list(range(3 + (rank == odd))))"),
    ("error", "1 / (rank - odd); dist.barrier()"),
    ("crash", "if rank == 3: os._exit(1)\ndist.barrier()"),
]
SETUP = """
import os
x = torch.ones(4)
pair = dist.new_group([0, 1])
three = dist.new_group([0, 1, 2])
if rank < 3:
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1), process_group=three)
"""


def usage(lab):
    pids = [pid for name, pid in lab._session.cluster.pids.items() if not name.startswith("rank3")]
    processes = [psutil.Process(), *map(psutil.Process, pids)]
    return [(p.num_threads(), p.num_fds(), p.memory_full_info().uss / 2**20) for p in processes]


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_soak():
    draw = random.Random(0)
    with rankbook.Lab(4, device="cpu", preload=["torch._dynamo"]) as lab:
        passes(lab, SETUP)
        for number in range(200):
            if number == 40:
                before = usage(lab)
            kind, code = draw.choice(FAULTS)
            passes(lab, f"import os; odd = {draw.randrange(3)}; x = torch.ones(4)")
            # The rank that gets replaced has no model.
            fails(lab, f"if rank < 3:\n  {code}" if "model" in code else code, kind)
        after = usage(lab)
    print(before, after, sep="\n")
    for (threads, files, memory), now in zip(before, after, strict=True):
        assert now[0] <= threads + 2
        assert now[1] <= files + 2
        assert now[2] <= memory + 16
