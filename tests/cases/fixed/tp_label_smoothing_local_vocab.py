# world_size: 2
# run: audit
# expect: ok
# cause: None; the smoothing term is summed over the ranks and divided by the whole vocabulary.
# plain torch: runs to the end.

from torch import nn

VOCAB, DIM = 32, 12

class CopyToRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone()
        dist.all_reduce(grad)
        return grad

class ReduceFromRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x = x.clone()
        dist.all_reduce(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad

def parallel_cross_entropy(logits, target, smoothing=0.1):
    width = logits.size(-1)
    top = logits.detach().amax(-1, keepdim=True)
    dist.all_reduce(top, op=dist.ReduceOp.MAX)
    logits = logits - top
    log_z = ReduceFromRegion.apply(logits.exp().sum(-1)).log()
    index = target - rank * width
    mine = (index >= 0) & (index < width)
    picked = logits.gather(-1, index.clamp(0, width - 1)[:, None]).squeeze(-1) * mine
    nll = log_z - ReduceFromRegion.apply(picked)
    uniform = log_z - ReduceFromRegion.apply(logits.sum(-1)) / VOCAB
    return ((1 - smoothing) * nll + smoothing * uniform).mean()

class LM(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Embedding(VOCAB, DIM), nn.Linear(DIM, DIM), nn.Tanh())
        self.head = nn.Parameter((0.3 * torch.randn(VOCAB, DIM)).chunk(world_size)[rank].clone())

    def forward(self, ids):
        return CopyToRegion.apply(self.body(ids)) @ self.head.T

torch.manual_seed(0)
corpus = torch.randint(VOCAB, (6, 25)).to(device)
model = LM().to(device)
opt = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9)
for ids in corpus:
    loss = parallel_cross_entropy(model(ids[:-1]), ids[1:])
    opt.zero_grad()
    loss.backward()
    opt.step()
print(f"loss {loss.item():.5f}")
