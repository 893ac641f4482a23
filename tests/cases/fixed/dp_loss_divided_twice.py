# world_size: 4
# expect: ok
# run: audit

import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

torch.manual_seed(0)
data = TensorDataset(torch.randn(48, 6), torch.randint(3, (48,)))
model = nn.parallel.DistributedDataParallel(nn.Linear(6, 3))
opt = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
sampler = DistributedSampler(data)
loader = DataLoader(data, batch_size=4, sampler=sampler)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(opt, 2 * len(loader))
for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        F.cross_entropy(model(x), y).backward()
        opt.step()
        schedule.step()
        opt.zero_grad()
