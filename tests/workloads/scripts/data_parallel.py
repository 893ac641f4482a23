"""Thirty steps of DDP on two ranks: python data_parallel.py"""

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn


def worker(rank, world_size, backend="gloo", device="cpu"):
    dist.init_process_group(backend, "tcp://127.0.0.1:29513", rank=rank, world_size=world_size)
    torch.manual_seed(rank)
    network = nn.Sequential(nn.Linear(5, 10), nn.ReLU(), nn.Linear(10, 5))
    model = nn.parallel.DistributedDataParallel(network.to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    inputs = torch.full((10, 5), rank + 1.0, device=device)
    targets = torch.full((10, 5), 2.0 - rank, device=device)
    losses = []
    for _ in range(30):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(losses)
    dist.destroy_process_group()


if __name__ == "__main__":
    mp.spawn(worker, args=(2,), nprocs=2)
