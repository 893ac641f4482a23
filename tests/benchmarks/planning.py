"""Plans a script at 1,024 ranks. Prints the seconds, the MiB, the bytes held, and the FLOPs."""

import contextlib
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait

import psutil

import rankbook
from rankbook._core.records import MEMORY_KINDS


def resident():
    """Pages that a fork shares count in full for each process."""
    total = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total


began, highest = time.monotonic(), 0
with ThreadPoolExecutor() as pool:
    planning = pool.submit(rankbook.plan, sys.argv[1], 1024)
    while wait([planning], 0.1).not_done:
        highest = max(highest, resident())
seconds, moments = time.monotonic() - began, planning.result()._result._breakdowns[0].moments
last = [moment for moment in moments if moment.phase == "optimizer"][-1]
held = dict(zip(MEMORY_KINDS, last.sizes, strict=True))
print(json.dumps([seconds, highest / 2**20, held, planning.result().flops[0]]))
