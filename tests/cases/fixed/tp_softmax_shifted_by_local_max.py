# world_size: 2
# run: audit
# expect: ok

class Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        dist.all_reduce(x := x.clone())
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad

torch.manual_seed(0)
weight = torch.nn.Parameter(torch.randn(12, 8, device=device).chunk(world_size)[rank].clone())
opt = torch.optim.SGD([weight], lr=0.1)
for x in torch.randn(2, 16, 8, device=device):
    logits = x @ weight.T
    top = logits.max(1).values.detach()
    dist.all_reduce(top, dist.ReduceOp.MAX)
    Reduce.apply((logits - top[:, None]).exp().sum(1)).log().mean().backward()
    opt.step()
    opt.zero_grad()
