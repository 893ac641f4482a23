# world_size: 2
# expect: ok
# The ranks keep the same sharded module under different names.
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

torch.manual_seed(0)
model = nn.ModuleDict({f"part{rank}": nn.Linear(4, 4)}).to(device)
part = fully_shard(model[f"part{rank}"], mesh=init_device_mesh(device.type, (2,)))
part(torch.ones(2, 4, device=device)).sum().backward()
