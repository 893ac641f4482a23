"""A compiled DDP model, and a collective inside a compiled function."""

import torch
import torch.distributed as dist
from torch import nn


@torch.compile(fullgraph=True)
def mean_over_ranks(loss):
    share = loss / dist.get_world_size()
    dist.all_reduce(share)
    return share


dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
network = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 1))
model = torch.compile(nn.parallel.DistributedDataParallel(network))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
numbers = []
for _ in range(4):
    optimizer.zero_grad()
    loss = model(torch.randn(6, 4)).square().mean()
    loss.backward()
    optimizer.step()
    numbers += [loss.item(), mean_over_ranks(loss.detach()).item()]
print("numbers", numbers)
dist.destroy_process_group()
