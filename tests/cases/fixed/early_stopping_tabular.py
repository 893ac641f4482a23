# A tabular regressor trained with DDP and patience-based early stopping.
# world_size: 3
# expect: ok

from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, random_split

class EarlyStopping:
    def __init__(self, patience=2, min_delta=0.01):
        self.patience, self.min_delta = patience, min_delta
        self.best, self.bad_epochs = float("inf"), 0

    def __call__(self, value):
        if value < self.best - self.min_delta:
            self.best, self.bad_epochs = value, 0
        else:
            self.bad_epochs += 1
        return self.bad_epochs >= self.patience

@torch.no_grad()
def validate():
    model.eval()
    loss = torch.stack([F.mse_loss(model(x.to(device)), y.to(device)) for x, y in val_loader]).mean()
    dist.all_reduce(loss)
    loss /= world_size
    return loss.item()

torch.manual_seed(1)
features = torch.randn(120, 10)
targets = features @ torch.randn(10, 1) * 0.4 + 0.5 * torch.randn(120, 1)
train_set, val_set = random_split(TensorDataset(features, targets), [96, 24])
sampler = DistributedSampler(train_set)
train_loader = DataLoader(train_set, batch_size=8, sampler=sampler)
val_loader = DataLoader(val_set, batch_size=4, sampler=DistributedSampler(val_set, shuffle=False))
model = DDP(nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 1)).to(device))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
stopper = EarlyStopping()

for epoch in range(30):
    sampler.set_epoch(epoch)
    model.train()
    for x, y in train_loader:
        optimizer.zero_grad()
        F.mse_loss(model(x.to(device)), y.to(device)).backward()
        optimizer.step()
    val_loss = validate()
    if stopper(val_loss):
        print(f"stopping after epoch {epoch}, best {stopper.best:.3f}")
        break
dist.barrier()
