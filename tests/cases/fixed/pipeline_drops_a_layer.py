# world_size: 2
# expect: ok
# run: audit

import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
layers = [nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4)) for _ in range(5)]
each = -(-len(layers) // world_size)
stage = nn.Sequential(*layers[rank * each : (rank + 1) * each])
opt = torch.optim.SGD(stage.parameters(), lr=0.1)
for step in range(3):
    x, target, upstream = torch.randn(3, 6, 4)
    if rank > 0:
        dist.recv(x := x.clone(), rank - 1)
        x.requires_grad_()
    y = stage(x)
    if rank < world_size - 1:
        dist.send(y.detach(), rank + 1)
        dist.recv(upstream, rank + 1)
        y.backward(upstream)
    else:
        F.mse_loss(y, target).backward()
    if rank > 0:
        dist.send(x.grad, rank - 1)
    opt.step()
    opt.zero_grad()
