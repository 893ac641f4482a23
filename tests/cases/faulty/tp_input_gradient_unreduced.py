# world_size: 2
# expect: parity
# run: audit
# says: first.*\n.*\n.*partial
# ranks: any
# cause: The gradient of a column-parallel layer's input is not summed over the ranks.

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
        self.first, self.up, self.down = nn.Linear(6, 6), cut(nn.Linear(6, 12), 0), cut(nn.Linear(12, 6, bias=False), 1)

    def forward(self, x):
        x = self.first(x)
        return Reduce.apply(self.down(F.gelu(self.up(x))))

torch.manual_seed(0)
model = Block()
opt = torch.optim.Adam(model.parameters(), lr=0.01)
for step in range(3):
    model(torch.randn(5, 6)).square().mean().backward()
    opt.step()
    opt.zero_grad()
