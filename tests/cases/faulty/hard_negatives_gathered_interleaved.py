# world_size: 2
# run: audit
# expect: parity or suspect or divergence
# ranks: any
# says: label|target|offset|order|interleav|layout
# cause: Positives and negatives are joined before the gather, giving PNPN, while the labels assume PPNN, so rank 1 is trained towards rank 0's negatives.
# plain torch: no error; the replicas agree but learn from wrong pairs.

import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

class GatherWithGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        parts = [torch.empty_like(x) for _ in range(world_size)]
        dist.all_gather(parts, x.contiguous())
        return torch.cat(parts)

    @staticmethod
    def backward(ctx, grad):
        grad = grad.contiguous().clone()
        dist.all_reduce(grad)
        return grad.chunk(world_size)[rank]

def ranking_loss(anchor, positive, negative, scale=10.0):
    candidates = GatherWithGrad.apply(torch.cat([positive, negative]))
    labels = torch.arange(len(anchor), device=device) + rank * len(anchor)
    return F.cross_entropy(scale * anchor @ candidates.T, labels)

torch.manual_seed(0)
queries = torch.randn(6, 8, 12)
triplets = torch.stack([queries, queries + 0.5 * torch.randn(6, 8, 12), torch.randn(6, 8, 12)], 2)
model = DDP(nn.Sequential(nn.Linear(12, 24), nn.GELU(), nn.Linear(24, 8)).to(device))
opt = torch.optim.AdamW(model.parameters(), lr=5e-3)
warmup = torch.optim.lr_scheduler.LinearLR(opt, 0.25, total_iters=3)
for batch in triplets:
    embeddings = F.normalize(model(batch.chunk(world_size)[rank].to(device)), dim=-1)
    loss = ranking_loss(*embeddings.unbind(1))
    loss.backward()
    opt.step()
    warmup.step()
    opt.zero_grad()
