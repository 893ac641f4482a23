# world_size: 2
# expect: parity
# run: audit
# says: local norm
# ranks: any
# cause: The gradients of an FSDP2 model are clipped by the norm of each rank's shards.

from torch import nn
from torch.distributed.fsdp import fully_shard

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 10), nn.LayerNorm(10), nn.ReLU(), nn.Linear(10, 3))
fully_shard(model[0])
fully_shard(model)
opt = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(3):
    model(torch.randn(8, 6).chunk(world_size)[rank]).square().mean().backward()
    local = [p.grad.to_local() for p in model.parameters()]
    scale = 0.1 / nn.utils.get_total_norm(local)
    for grad in local:
        grad.mul_(scale.clamp(max=1))
    opt.step()
    opt.zero_grad()
