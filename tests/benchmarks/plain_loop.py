"""all_reduce timed without rankbook, under torchrun: a size in bytes in, seconds a call out."""

import sys
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
while True:
    size = torch.tensor(int(sys.stdin.readline() or 0) if dist.get_rank() == 0 else 0)
    dist.broadcast(size, 0)
    if not size:
        break
    x = torch.zeros(size // 4)
    calls = min(max(2**23 // int(size), 1), 30)
    seconds = torch.zeros(25, dtype=torch.float64)
    for sample in range(len(seconds)):
        dist.barrier()
        began = time.perf_counter()
        for _ in range(calls):
            dist.all_reduce(x)
        seconds[sample] = (time.perf_counter() - began) / calls
    dist.all_reduce(seconds, op=dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        print(seconds[5:].median().item(), flush=True)
dist.destroy_process_group()
