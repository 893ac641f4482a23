# world_size: 4
# expect: ok
# run: audit result

from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
model = torch.nn.Linear(4, 2).eval()
data = TensorDataset(torch.randn(9, 4), torch.randint(2, (9,)))
sampler = range(rank, len(data), world_size)
tally = torch.zeros(2)
with torch.no_grad():
    for x, y in DataLoader(data, batch_size=2, sampler=sampler):
        tally += torch.tensor([(model(x).argmax(1) == y).sum(), len(y)])
dist.all_reduce(tally)
result = tally[0] / tally[1]
