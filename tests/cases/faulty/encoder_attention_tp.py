# A small masked-token encoder trained with column- and row-wise tensor parallelism.
# world_size: 2
# expect: error
# ranks: 0,1
# says: attn\.q` by columns[\s\S]*`n_heads` is still 4
# cause: Attention reshapes the column-sharded q, k and v with the full head count although each rank holds only its share of the heads, so the -1 shrinks the sequence length and the shapes no longer fit.

from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional as F

class Attention(nn.Module):
    def __init__(self, dim, n_heads):
        super().__init__()
        self.n_heads, self.head_dim = n_heads, dim // n_heads
        self.q, self.k, self.v, self.o = (nn.Linear(dim, dim, bias=False) for _ in range(4))

    def split_heads(self, t):
        return t.view(t.size(0), -1, self.n_heads, self.head_dim).transpose(1, 2)  # here

    def forward(self, x, padding):
        q, k, v = (self.split_heads(proj(x)) for proj in (self.q, self.k, self.v))
        scores = q @ k.transpose(-1, -2) / self.head_dim**0.5
        scores = scores.masked_fill(padding[:, None, None, :], float("-inf"))  # here
        return self.o((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))

class Encoder(nn.Module):
    def __init__(self, vocab=48, dim=32):
        super().__init__()
        self.embed = nn.Embedding(vocab, dim, padding_idx=0)
        self.norm = nn.LayerNorm(dim)
        self.attn = Attention(dim, n_heads=4)
        self.drop = nn.Dropout(0.1)
        self.head = nn.Linear(dim, vocab)

    def forward(self, ids):
        h = self.embed(ids)
        return self.head(h + self.drop(self.attn(self.norm(h), ids == 0)))

torch.manual_seed(11)
mesh = init_device_mesh(torch.device(device).type, (world_size,))
model = Encoder().to(device)
plan = {f"attn.{name}": ColwiseParallel() for name in "qkv"}
parallelize_module(model, mesh, {**plan, "attn.o": RowwiseParallel()})
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, foreach=False)

for step in range(4):
    ids = torch.randint(2, 48, (4, 12))
    ids[torch.arange(12) >= torch.randint(7, 13, (4, 1))] = 0
    hidden = (torch.rand(ids.shape) < 0.3) & (ids != 0)
    logits = model(ids.masked_fill(hidden, 1).to(device))
    loss = F.cross_entropy(logits.flatten(0, 1), ids.masked_fill(~hidden, -100).flatten().to(device))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
