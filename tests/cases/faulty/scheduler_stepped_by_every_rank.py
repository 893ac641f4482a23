# world_size: 2
# expect: parity
# run: audit
# says: lr is
# ranks: any
# cause: The schedule advances once for each rank, although the global batch is fixed.

from torch import nn

torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Linear(4, 2))
opt = torch.optim.AdamW(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.ExponentialLR(opt, 0.9)
for step in range(4):
    model(torch.randn(8, 4).chunk(world_size)[rank]).square().mean().backward()
    opt.step()
    opt.zero_grad()
    for _ in range(world_size):
        schedule.step()
