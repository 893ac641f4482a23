"""An FSDP2 model that resumes from a distributed checkpoint in the folder given."""

import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def build(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 1))
    for part in (model[0], model):
        fully_shard(part, mesh=mesh)
    return model, torch.optim.AdamW(model.parameters(), lr=0.01)


def train(model, optimizer):
    losses = []
    for step in range(3):
        optimizer.zero_grad()
        loss = model(torch.full((2, 4), 1.0 + step + dist.get_rank())).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def state(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
first, resumed = build(0), build(1)
numbers = train(*first)
dcp.save(state(*first), checkpoint_id=f"{sys.argv[1]}/blocking")
saving = dcp.async_save(state(*first), checkpoint_id=f"{sys.argv[1]}/async")
saving.result()
saved = state(*resumed)
dcp.load(saved, checkpoint_id=f"{sys.argv[1]}/async")
set_state_dict(*resumed, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
numbers += train(*resumed)
assert numbers[3:] == train(*first)
print("numbers", numbers)
dist.destroy_process_group()
