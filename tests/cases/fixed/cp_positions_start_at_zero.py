# world_size: 2
# expect: ok
# run: audit

import torch.nn.functional as F
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places, self.head = nn.Embedding(10, 4), nn.Embedding(8, 4), nn.Linear(4, 10)

    def forward(self, tokens):
        places = torch.arange(tokens.shape[1]) + rank * tokens.shape[1]
        return self.head((self.tokens(tokens) + self.places(places)).tanh())

torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(Model())
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(3):
    tokens, labels = torch.randint(10, (2, 3, 8)).chunk(world_size, 2)[rank]
    F.cross_entropy(model(tokens).flatten(0, 1), labels.flatten()).backward()
    opt.step()
    opt.zero_grad()
