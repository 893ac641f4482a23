# world_size: 2
# expect: parity
# run: audit
# says: exactly 2 times too large
# ranks: any
# cause: The gradients are summed over the ranks, and never divided by their number.

import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 1))
opt = torch.optim.Adam(model.parameters(), lr=0.01)
for step in range(4):
    x, y = (t.chunk(world_size)[rank] for t in (torch.randn(8, 5), torch.randn(8, 1)))
    F.mse_loss(model(x), y).backward()
    for p in model.parameters():
        dist.all_reduce(p.grad)
    opt.step()
    opt.zero_grad()
