# world_size: 2
# expect: ok
# run: audit

from torch import nn

torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 2)))
params = list(model.parameters())
opt = torch.optim.Adam(params[rank::world_size], lr=0.01)
for step in range(3):
    model(torch.randn(8, 4).chunk(world_size)[rank]).square().mean().backward()
    opt.step()
    model.zero_grad()
    for number, p in enumerate(params):
        dist.broadcast(p.data, number % world_size)
