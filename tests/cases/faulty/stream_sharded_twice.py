# world_size: 2
# run: audit
# expect: parity or suspect or divergence
# ranks: any
# says: twice|skip|(never|not) (seen|used|read)|no rank|half of the|missing.*(rows|samples|examples)
# cause: The dataset already gives each rank its own records, and the loader helper shards the stream again, so half of the records are never read.
# plain torch: no error; each epoch trains on half of the data.

from itertools import islice
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, IterableDataset

class Records(IterableDataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        for i in range(rank, len(self.x), world_size):
            yield self.x[i], self.y[i]

class ProcessShard(IterableDataset):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return islice(self.source, dist.get_rank(), None, dist.get_world_size())

def prepare_loader(dataset, global_batch, shard=True):
    dataset = ProcessShard(dataset) if shard else dataset
    return DataLoader(dataset, batch_size=global_batch // world_size, drop_last=True)

torch.manual_seed(0)
features = torch.randn(96, 8)
records = Records(features, (features[:, :1] * features[:, 1:2] > 0).float())
loader = prepare_loader(records, 16)
net = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 1))
model = DDP(net.to(device))
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, 0.8)
criterion = nn.BCEWithLogitsLoss()
for epoch in range(2):
    for x, y in loader:
        opt.zero_grad()
        loss = criterion(model(x.to(device)), y.to(device))
        loss.backward()
        opt.step()
    scheduler.step()
