# world_size: 3
# expect: ok
# A step with DDP on each rank's rows gives the gradients and weights of one process on all rows.

import copy
from torch.nn.parallel import DistributedDataParallel as DDP

def step(model, batch):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(batch).square().mean().backward()
    optimizer.step()

torch.manual_seed(0)
single = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 4)).to(device)
rows = torch.randn(world_size, 5, 8).to(device)
parallel = DDP(copy.deepcopy(single))
step(parallel, rows[rank])
step(single, rows.flatten(0, 1))
for got, wanted in zip(parallel.parameters(), single.parameters(), strict=True):
    torch.testing.assert_close(got.grad, wanted.grad)
    torch.testing.assert_close(got, wanted)
