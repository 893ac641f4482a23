# world_size: 2
# run: audit
# expect: ok
# cause: None; the mean square is averaged over the ranks.
# plain torch: runs to the end.

import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.nn.functional import all_reduce
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

def qk_norm(x, eps=1e-6):
    variance = x.pow(2).mean(-1, keepdim=True)
    variance = all_reduce(variance) / world_size
    return x * torch.rsqrt(variance + eps)

class Attention(nn.Module):
    def __init__(self, dim=16, head_dim=4):
        super().__init__()
        self.head_dim = head_dim
        self.wq, self.wk, self.wv, self.wo = (nn.Linear(dim, dim, bias=False) for _ in range(4))

    def forward(self, x):
        q, k, v = qk_norm(self.wq(x)), qk_norm(self.wk(x)), self.wv(x)
        q, k, v = (t.unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for t in (q, k, v))
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + self.wo(out.transpose(1, 2).flatten(2))

torch.manual_seed(0)
corpus = torch.randint(20, (4, 4, 9))
model = nn.Sequential(nn.Embedding(20, 16), Attention(), nn.RMSNorm(16), nn.Linear(16, 20))
model.to(device)
plan = {name: ColwiseParallel() for name in ("wq", "wk", "wv")} | {"wo": RowwiseParallel()}
parallelize_module(model[1], init_device_mesh(device.type, (world_size,)), plan)
opt = torch.optim.AdamW(model.parameters(), lr=1e-2, foreach=False)
for ids in corpus.to(device):
    loss = F.cross_entropy(model(ids[:, :-1]).transpose(1, 2), ids[:, 1:])
    opt.zero_grad()
    loss.backward()
    opt.step()
print(f"loss {loss.item():.5f}")
