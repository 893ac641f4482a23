"""rankbook run -n 2 --audit cnn_with_batchnorm.py [bug]

With `bug`, the loss is divided by the world size, although DDP averages already.
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("gloo")
world_size = dist.get_world_size()
torch.manual_seed(0)
data = TensorDataset(torch.randn(64, 3, 8, 8), torch.randint(10, (64,)))
layers = (
    nn.Conv2d(3, 8, 3, bias=False),
    nn.BatchNorm2d(8),
    nn.ReLU(),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
)
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers, nn.Linear(8, 10)))
sampler = DistributedSampler(data)
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in DataLoader(data, 16 // world_size, sampler=sampler):
        loss = nn.functional.cross_entropy(model(x), y)
        optimizer.zero_grad()
        (loss / world_size if "bug" in sys.argv else loss).backward()
        optimizer.step()
dist.destroy_process_group()
