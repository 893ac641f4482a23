# world_size: 2
# expect: parity
# run: audit
# says: input
# ranks: any
# cause: Each rank's slice starts at its rank, and not at its rank times the batch size.

from torch import nn

torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.1)
each = 8 // world_size
for step in range(3):
    batch = torch.randn(8, 4)
    x = batch[rank : rank + each]
    model(x).square().mean().backward()
    opt.step()
    opt.zero_grad()
