# world_size: 2
# expect: parity
# run: audit
# says: seeds
# ranks: any
# cause: Hand-written data parallelism never makes the replicas equal at the start.

from torch import nn

torch.manual_seed(100 + rank)
model = nn.Linear(4, 2)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
torch.manual_seed(0)
for step in range(3):
    model(torch.randn(8, 4).chunk(world_size)[rank]).square().mean().backward()
    for p in model.parameters():
        dist.all_reduce(p.grad)
        p.grad /= world_size
    opt.step()
    opt.zero_grad()
