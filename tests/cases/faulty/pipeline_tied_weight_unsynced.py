# world_size: 2
# expect: parity
# run: audit
# says: partial
# ranks: any
# cause: The first and last stage share a weight, and its gradient is not summed between them.

import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
layers = [nn.Linear(4, 4), nn.Tanh(), nn.Tanh(), nn.Linear(4, 4)]
layers[-1].weight = tied = layers[0].weight
stage = nn.Sequential(*layers[rank * 4 // world_size : (rank + 1) * 4 // world_size])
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
