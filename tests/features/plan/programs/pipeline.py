from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

mesh = init_device_mesh(device.type, (4, world_size // 4), mesh_dim_names=("pp", "dp"))
number = mesh["pp"].get_local_rank()
model = model[number]
if world_size > 4:
    fully_shard(model, mesh=mesh["dp"])
stage = PipelineStage(model, number, 4, device, group=mesh["pp"].get_group())
schedule = Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(3):
    batch = torch.randn(8, 32, 128, device=device)
    schedule.step(*[batch] * (number == 0), target=batch if number == 3 else None)
    optimizer.step()
    optimizer.zero_grad()
