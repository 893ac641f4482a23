"""all_reduce timed without the kit: torchrun --nproc-per-node 2 plain_loop.py BYTES:CALLS ..."""

import json
import sys
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
medians = []
for argument in sys.argv[1:]:
    size, calls = map(int, argument.split(":"))
    x = torch.zeros(size // 4)
    seconds = torch.zeros(25, dtype=torch.float64)
    for sample in range(len(seconds)):
        dist.barrier()
        began = time.perf_counter()
        for _ in range(calls):
            dist.all_reduce(x)
        seconds[sample] = (time.perf_counter() - began) / calls
    dist.all_reduce(seconds, op=dist.ReduceOp.MAX)
    medians.append(seconds[5:].median().item())
if dist.get_rank() == 0:
    print(json.dumps(medians))
dist.destroy_process_group()
