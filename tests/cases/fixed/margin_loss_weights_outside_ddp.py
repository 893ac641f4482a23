# world_size: 2
# run: audit
# expect: ok
# cause: None; the loss module is wrapped in DDP too.
# plain torch: runs to the end.

import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

class CosFace(nn.Module):
    def __init__(self, classes, dim, margin=0.2, scale=8.0):
        super().__init__()
        self.centers = nn.Parameter(torch.randn(classes, dim))
        self.margin, self.scale = margin, scale

    def forward(self, embeddings, labels):
        cosine = F.normalize(embeddings) @ F.normalize(self.centers).T
        cosine = cosine - self.margin * F.one_hot(labels, len(self.centers))
        return F.cross_entropy(self.scale * cosine, labels)

torch.manual_seed(0)
identities = torch.randint(5, (48,))
data = TensorDataset(torch.randn(5, 12)[identities] + 0.5 * torch.randn(48, 12), identities)
sampler = DistributedSampler(data, num_replicas=world_size, rank=rank)
loader = DataLoader(data, batch_size=12 // world_size, sampler=sampler)
trunk = nn.Sequential(nn.Linear(12, 24), nn.PReLU(), nn.Dropout(0.2), nn.Linear(24, 8))
model = DDP(trunk.to(device))
criterion = DDP(CosFace(5, 8).to(device))
groups = [{"params": model.parameters()}, {"params": criterion.parameters(), "lr": 0.1}]
opt = torch.optim.SGD(groups, lr=0.02, momentum=0.9, weight_decay=5e-4)
scheduler = torch.optim.lr_scheduler.StepLR(opt, 1, gamma=0.5)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for x, y in loader:
        loss = criterion(model(x.to(device)), y.to(device))
        opt.zero_grad()
        loss.backward()
        opt.step()
    scheduler.step()
