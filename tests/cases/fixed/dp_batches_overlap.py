# world_size: 2
# expect: ok
# run: audit

from torch import nn

torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.1)
each = 8 // world_size
for step in range(3):
    batch = torch.randn(8, 4)
    x = batch[rank * each : (rank + 1) * each]
    model(x).square().mean().backward()
    opt.step()
    opt.zero_grad()
