"""Three async collectives on four ranks: python in_flight.py"""

import os

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from rankbook.algorithms import all_gather, reduce_scatter


def worker(rank, world_size, backend="gloo", device="cpu"):
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    os.environ["MASTER_PORT"] = "29511"
    dist.init_process_group(backend, rank=rank, world_size=world_size)
    x = torch.arange(8, device=device) + 8 * rank
    gathered, work = all_gather(x, dim=0)
    work.wait()
    piece, work = reduce_scatter(x, dim=0)
    work.wait()
    work = dist.all_reduce(x, async_op=True)
    work.wait()
    print([gathered.tolist(), piece.tolist(), x.tolist()])
    dist.destroy_process_group()


if __name__ == "__main__":
    mp.spawn(worker, args=(4,), nprocs=4)
