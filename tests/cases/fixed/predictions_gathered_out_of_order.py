# world_size: 3
# run: audit
# expect: ok
# cause: None; the gathered predictions are interleaved back into dataset order.
# plain torch: runs to the end.

from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

def make_loader(data, shuffle):
    sampler = DistributedSampler(data, num_replicas=world_size, rank=rank, shuffle=shuffle)
    return DataLoader(data, batch_size=24 // world_size, sampler=sampler)

@torch.no_grad()
def predict(model, loader):
    model.eval()
    local = torch.cat([model(x.to(device)) for x, _ in loader])
    parts = [torch.empty_like(local) for _ in range(world_size)]
    dist.all_gather(parts, local)
    return torch.stack(parts, dim=1).flatten(0, 1)[: len(loader.dataset)]

torch.manual_seed(0)
features = torch.randn(144, 6)
labels = features[:, :4].argmax(1)
train_loader = make_loader(TensorDataset(features[:96], labels[:96]), True)
test_loader = make_loader(TensorDataset(features[96:], labels[96:]), False)
model = DDP(nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 4)).to(device))
opt = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9)
for epoch in range(3):
    train_loader.sampler.set_epoch(epoch)
    for x, y in train_loader:
        opt.zero_grad()
        nn.functional.cross_entropy(model(x.to(device)), y.to(device)).backward()
        opt.step()
logits = predict(model, test_loader).cpu()
accuracy = (logits.argmax(1) == labels[96:]).float().mean()
print(f"accuracy {accuracy.item():.3f}")
