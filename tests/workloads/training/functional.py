"""Functional collectives, which wait at their result's first use, and one with a gradient."""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol

dist.init_process_group("gloo")
group = dist.group.WORLD
torch.manual_seed(dist.get_rank())
x = torch.randn(4, requires_grad=True)
results = [
    funcol.all_reduce(x.detach(), "sum", group),
    funcol.all_gather_tensor(x.detach(), 0, group),
    funcol.reduce_scatter_tensor(x.detach(), "sum", 0, group),
    funcol.all_to_all_single(x.detach(), None, None, group),
    funcol.broadcast(x.detach(), 1, group),
    *funcol.all_reduce_coalesced([x.detach(), x.detach()[:2] * 2], "max", group),
]
funcol.all_to_all_single_autograd(x, None, None, group).square().sum().backward()
print("numbers", torch.cat([*reversed(results), x.grad]).tolist())
dist.destroy_process_group()
