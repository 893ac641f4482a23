# world_size: 2
# run: audit
# outcome: match
# expect: suspect
# ranks: any
# says: plain all_gather

from torch import nn

torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Linear(8, 4).to(device))
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.randn(2, 16, 8, device=device):
    x = batch.chunk(world_size)[rank]
    queries, keys = model(torch.cat([x, x + 0.1])).chunk(2)
    everyones = torch.empty(16, 4, device=device)
    dist.all_gather_into_tensor(everyones, keys)
    labels = torch.arange(len(x), device=device) + rank * len(x)
    nn.functional.cross_entropy(queries @ everyones.T, labels).backward()
    opt.step()
    opt.zero_grad()
