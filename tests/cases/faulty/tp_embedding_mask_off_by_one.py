# world_size: 2
# expect: parity
# run: audit
# says: output
# ranks: any
# cause: A vocabulary-parallel embedding takes the first token of the next shard for its own.

import torch.nn.functional as F
from torch import nn

class Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        dist.all_reduce(x := x.clone())
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad

class Embedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, 4).chunk(world_size)[rank].clone())

    def forward(self, tokens):
        size = len(self.weight)
        local = tokens - rank * size
        mine = (local >= 0) & (local <= size)
        return Reduce.apply(F.embedding(local.clamp(0, size - 1), self.weight) * mine[..., None])

torch.manual_seed(0)
model = nn.Sequential(Embedding(), nn.Linear(4, 8))
opt = torch.optim.Adam(model.parameters(), lr=0.01)
for step in range(3):
    tokens = torch.randint(8, (4, 6))
    F.cross_entropy(model(tokens).flatten(0, 1), tokens.roll(1, 1).flatten()).backward()
    opt.step()
    opt.zero_grad()
