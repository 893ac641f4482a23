# world_size: 2
# expect: ok
# Each rank's expert starts from the same seed, beside a sharded layer, and then learns its own tokens.
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.nn.functional import all_to_all_single


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.expert = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        tokens = self.shared(x)
        return self.expert(all_to_all_single(torch.empty_like(tokens), tokens))


torch.manual_seed(0)
model = Mixture().to(device)
fully_shard(model.shared, mesh=init_device_mesh(device.type, (2,), mesh_dim_names=("ep",)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
for _ in range(2):
    optimizer.zero_grad()
    model(torch.randn(4, 4, device=device) + rank).square().mean().backward()
    optimizer.step()
