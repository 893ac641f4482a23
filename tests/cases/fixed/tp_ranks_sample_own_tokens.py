# world_size: 2
# run: audit
# expect: ok
# cause: None; rank 0's token is broadcast.
# plain torch: runs to the end.

import torch.nn.functional as F
from torch import nn

class ParallelMLP(nn.Module):
    def __init__(self, dim, hidden):
        super().__init__()
        up, down = torch.randn(hidden, dim) / dim**0.5, torch.randn(dim, hidden) / hidden**0.5
        self.up = nn.Parameter(up.chunk(world_size, 0)[rank].clone())
        self.down = nn.Parameter(down.chunk(world_size, 1)[rank].clone())

    def forward(self, x):
        out = F.linear(F.silu(F.linear(x, self.up)), self.down)
        dist.all_reduce(out)
        return x + out

class Decoder(nn.Module):
    def __init__(self, vocab=30, dim=16):
        super().__init__()
        self.embed = nn.Embedding(vocab, dim)
        self.layers = nn.Sequential(ParallelMLP(dim, 32), ParallelMLP(dim, 32))
        self.head = nn.Linear(dim, vocab)

    def forward(self, ids):
        h = self.embed(ids)
        return self.head(self.layers(h[:, -1] + h.mean(1)))

@torch.no_grad()
def generate(model, ids, steps, temperature=0.8):
    for _ in range(steps):
        token = torch.multinomial(F.softmax(model(ids) / temperature, dim=-1), 1)
        dist.broadcast(token, src=0)
        ids = torch.cat([ids, token], dim=1)
    return ids

torch.manual_seed(0)
model = Decoder().to(device).eval()
torch.manual_seed(1234 + rank)
prompts = torch.tensor([[1, 5, 9], [2, 7, 3]], device=device)
completions = generate(model, prompts, steps=8)
print(completions.tolist())
