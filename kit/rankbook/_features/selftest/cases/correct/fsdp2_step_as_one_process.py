# world_size: 3
# expect: ok
# A step with FSDP2 on each rank's rows gives the gradients and weights of one process on all rows.

import copy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

def step(model, batch):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(batch).square().mean().backward()
    optimizer.step()

torch.manual_seed(0)
single = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 4)).to(device)
rows = torch.randn(world_size, 5, 8).to(device)
parallel, mesh = copy.deepcopy(single), init_device_mesh(device.type, (world_size,))
for module in (parallel[0], parallel[2], parallel):
    fully_shard(module, mesh=mesh)
step(parallel, rows[rank])
step(single, rows.flatten(0, 1))
for got, wanted in zip(parallel.parameters(), single.parameters(), strict=True):
    torch.testing.assert_close(got.grad.full_tensor(), wanted.grad)
    torch.testing.assert_close(got.full_tensor(), wanted)
