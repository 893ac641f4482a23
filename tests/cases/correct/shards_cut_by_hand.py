# world_size: 2
# expect: ok
# The head is cut by hand, beside a layer of DTensors. Its bias starts as zeros on both ranks.
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4), nn.Linear(4, 3)).to(device)
with torch.no_grad():
    model[2].weight.copy_(torch.randn(6, 4).chunk(2)[rank])
    model[2].bias.zero_()
mesh = init_device_mesh(device.type, (2,), mesh_dim_names=("tp",))
parallelize_module(model, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})


def sum_over_shards(module, inputs):
    inputs[0].register_hook(lambda grad: dist.all_reduce(total := grad.clone()) or total)


model[2].register_forward_pre_hook(sum_over_shards)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
for _ in range(2):
    optimizer.zero_grad()
    model(torch.randn(2, 4, device=device)).square().mean().backward()
    optimizer.step()
