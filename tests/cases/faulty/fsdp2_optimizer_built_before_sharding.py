# world_size: 2
# run: audit
# expect: parity or suspect or divergence
# ranks: any
# says: optimizer.*(before|stale|old|other|not|no grad)|(never|not) (updated|chang)
# cause: The optimizer is built before fully_shard replaces the parameters, so it steps tensors that the model no longer uses.
# plain torch: no error; the model never changes, although it trains on one process.

from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

class Block(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.norm = nn.LayerNorm(dim)
        self.mlp = nn.Sequential(nn.Linear(dim, 32), nn.GELU(), nn.Linear(32, dim))

    def forward(self, x):
        return x + self.mlp(self.norm(x))

def prepare(model):
    if world_size > 1:
        mesh = init_device_mesh(device.type, (world_size,))
        for module in model:
            if isinstance(module, Block):
                fully_shard(module, mesh=mesh)
        fully_shard(model, mesh=mesh)
    return model

def make_optimizer(model):
    decay = [p for p in model.parameters() if p.ndim > 1]
    rest = [p for p in model.parameters() if p.ndim <= 1]
    return torch.optim.AdamW([{"params": decay}, {"params": rest, "weight_decay": 0.0}], lr=1e-2)

torch.manual_seed(0)
tokens = torch.randint(20, (5, 8, 7))
model = nn.Sequential(nn.Embedding(20, 16), Block(16), Block(16), nn.Linear(16, 20)).to(device)
opt = make_optimizer(model)
model = prepare(model)
for batch in tokens:
    batch = batch.chunk(world_size)[rank].to(device)
    loss = nn.functional.cross_entropy(model(batch[:, :-1]).transpose(1, 2), batch[:, 1:])
    loss.backward()
    opt.step()
    model.zero_grad()
mean_loss = loss.detach() / world_size
dist.all_reduce(mean_loss)
print(f"loss {mean_loss.item():.5f}")
