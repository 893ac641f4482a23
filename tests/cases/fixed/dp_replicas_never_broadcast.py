# world_size: 2
# expect: ok
# run: audit

from torch import nn

torch.manual_seed(100 + rank)
model = nn.Linear(4, 2)
for p in model.parameters():
    dist.broadcast(p.data, 0)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
torch.manual_seed(0)
for step in range(3):
    model(torch.randn(8, 4).chunk(world_size)[rank]).square().mean().backward()
    for p in model.parameters():
        dist.all_reduce(p.grad)
        p.grad /= world_size
    opt.step()
    opt.zero_grad()
