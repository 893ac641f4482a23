"""A loop whose memory is flat, on two ranks: python memory_curve.py

It keeps two faults: the side stream waits for nothing, and the float16 values overflow.
"""

import os

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F

import rankbook


def worker(rank, world_size, backend="gloo", device="cpu", side=64, iterations=1000, log=False):
    os.environ["MASTER_ADDR"] = "localhost"
    os.environ["MASTER_PORT"] = "29512"
    dist.init_process_group(backend, rank=rank, world_size=world_size)
    module = torch.get_device_module(device)
    stream = module.Stream()
    weight = torch.ones(side, side, dtype=torch.float16, device=device)
    gradient = torch.zeros_like(weight)
    state = torch.rand_like(weight)
    for iteration in range(iterations):
        total = torch.empty_like(state)
        total = state + weight + gradient
        state = F.linear(total, state)
        with module.stream(stream):
            dist.all_reduce(state)
        if log:
            rankbook.log_memory(iteration)
    dist.destroy_process_group()


if __name__ == "__main__":
    mp.spawn(worker, args=(2,), nprocs=2)
