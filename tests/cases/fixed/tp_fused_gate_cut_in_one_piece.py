# world_size: 2
# expect: ok
# run: audit

import torch.nn.functional as F
from torch import nn

class Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        dist.all_reduce(x := x.clone())
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad

def cut(layer, dim):
    layer.weight = nn.Parameter(layer.weight.detach().chunk(world_size, dim)[rank].clone())
    if dim == 0:
        layer.bias = nn.Parameter(layer.bias.detach().chunk(world_size)[rank].clone())
    return layer

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fused, self.down = nn.Linear(6, 16, bias=False), cut(nn.Linear(8, 6, bias=False), 1)
        whole = self.fused.weight.detach()
        self.fused.weight = nn.Parameter(torch.cat([half.chunk(world_size)[rank] for half in whole.chunk(2)]))

    def forward(self, x):
        gate, up = self.fused(x).chunk(2, -1)
        return Reduce.apply(self.down(F.silu(gate) * up))

torch.manual_seed(0)
model = Block()
opt = torch.optim.Adam(model.parameters(), lr=0.01)
for step in range(3):
    model(torch.randn(5, 6)).square().mean().backward()
    opt.step()
    opt.zero_grad()
