"""Writes the files in stored/, with whichever rankbook is on the path.

Those files came from commit 6f94550, or from the commit in their name. They stand for what users
hold, so they are never written again.
For a later release, run `python write_stored.py` in an empty folder and add the files beside them.
"""

from pathlib import Path

from IPython.core.interactiveshell import InteractiveShell

import rankbook

HANG = """\
loss = torch.ones(4, device=device)
if rank != 1:
    dist.all_reduce(loss)
"""
MODULE = """\
def batch_size(rank):
    return 4 + rank
"""
SCRIPT = """\
import sys

import torch
import torch.distributed as dist
from sizes import batch_size

dist.init_process_group("gloo")
batch = torch.ones(batch_size(dist.get_rank()), int(sys.argv[2]))
dist.all_reduce(batch)
"""
DEFINITIONS = """\
import torch

OFFSET = 100

def shifted(x):
    return x + OFFSET

class Scale:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, x):
        return self.factor * x

lab["weights"] = torch.arange(6.0).reshape(2, 3)
lab["shifted"] = shifted
lab["Scale"] = Scale
lab["triple"] = Scale(3)
"""
USE = """\
x = Scale(rank + 1)(triple(shifted(weights)))
dist.all_reduce(x)
print(rank, x.tolist())
"""
KIT_VALUES = """\
from rankbook import algorithms
from rankbook.algorithms import solutions

log = rankbook.read_memory_log("memory.log")
sweep = lab.sweep("all_reduce", "1K", warmup=1, repeats=2)
lab["ring"] = algorithms.ring_all_reduce
lab["average"] = solutions.average
lab["finding"] = log.findings[0]
lab["row"] = sweep.rows[0]
lab["sweep"] = sweep
lab["classes"] = [type(log), type(rankbook.check_exercise("ring")), type(sweep.figure())]
"""
KIT_USE = """\
x = torch.arange(4.0) + rank
ring(x)
print(x.tolist(), average(x).tolist(), finding.kind, row.size, len(classes))
"""
LEAK = """\
import rankbook

kept = []
for step in range(30):
    kept.append(torch.ones(2**20))
    rankbook.log_memory(step)
"""


def write_reports(shell, lab):
    lab.restart()
    shell.run_cell(f"%%px\n{HANG}")
    lab.report("hang", title="all_reduce never returns", expected="Every rank finishes.")

    lab.restart()
    Path("sizes.py").write_text(MODULE)
    Path("train.py").write_text(SCRIPT)
    shell.run_cell("%pxrun train.py --width 3")
    lab.report("script", include=["sizes"])

    for name, pushes, use in (("pushed", DEFINITIONS, USE), ("pushed_kit", KIT_VALUES, KIT_USE)):
        lab.restart()
        shell.run_cell(pushes, store_history=True).raise_error()
        shell.run_cell(f"%%px\n{use}").raise_error()
        print(lab.report(name))


def write_log(lab):
    printed = lab.run(LEAK, memory=True).stdout
    lines = [f"[rank{r}]: {line}\n" for r, text in printed.items() for line in text.splitlines()]
    Path("memory.log").write_text("".join(lines))


if __name__ == "__main__":
    shell = InteractiveShell.instance()
    with rankbook.start(2, device="cpu", seed=0) as lab:
        shell.user_ns.update(rankbook=rankbook, lab=lab)
        write_log(lab)
        write_reports(shell, lab)
