# world_size: 2
# run: audit
# expect: parity or suspect or divergence
# ranks: any
# says: requires_grad|frozen|unfr[eo]|backbone.*(not|never) (averaged|reduced|synchroni)
# cause: The backbone is frozen when DDP is built and unfrozen later, so DDP never averages its gradients.
# plain torch: no error; from the second epoch each rank trains its own backbone.

from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(10, 24), nn.GELU(), nn.Linear(24, 16), nn.GELU())
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(16, 3))

    def forward(self, x):
        return self.head(self.backbone(x))

torch.manual_seed(0)
features = torch.randn(64, 10)
data = TensorDataset(features, features[:, :3].argmax(1))
sampler = DistributedSampler(data, num_replicas=world_size, rank=rank, seed=1)
loader = DataLoader(data, batch_size=16 // world_size, sampler=sampler)

net = Classifier().to(device)
net.backbone.requires_grad_(False)
model = DDP(net)
opt = torch.optim.AdamW(net.head.parameters(), lr=1e-2)
for epoch in range(3):
    sampler.set_epoch(epoch)
    if epoch == 1:
        net.backbone.requires_grad_(True)
        opt.add_param_group({"params": net.backbone.parameters(), "lr": 3e-3})
    for x, y in loader:
        loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device))
        opt.zero_grad()
        loss.backward()
        opt.step()
