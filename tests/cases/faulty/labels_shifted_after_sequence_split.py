# world_size: 4
# run: audit
# expect: parity or suspect or divergence
# ranks: any
# says: shift|boundar|label|target
# cause: The labels are shifted after the sequence is split, so the last token of each shard loses its target.
# plain torch: no error; 3 of the 15 targets of each sequence are never trained on.

import torch.nn.functional as F
from torch import nn
from torch.distributed.nn.functional import all_gather
from torch.nn.parallel import DistributedDataParallel as DDP

VOCAB, SEQ, DIM = 24, 16, 16

class LM(nn.Module):
    def __init__(self):
        super().__init__()
        self.tok, self.pos = nn.Embedding(VOCAB, DIM), nn.Embedding(SEQ, DIM)
        self.q, self.kv = nn.Linear(DIM, DIM, bias=False), nn.Linear(DIM, 2 * DIM, bias=False)
        self.norm, self.head = nn.LayerNorm(DIM), nn.Linear(DIM, VOCAB)

    def forward(self, ids, positions):
        h = self.tok(ids) + self.pos(positions)
        k, v = torch.cat(all_gather(self.kv(h)), dim=1).chunk(2, dim=-1)
        mask = positions[:, None] >= torch.arange(SEQ, device=ids.device)
        h = h + F.scaled_dot_product_attention(self.q(h), k, v, attn_mask=mask)
        return self.head(self.norm(h))

def shard(x):
    return x.chunk(world_size, dim=-1)[rank].to(device)

def shift(labels):
    return F.pad(labels[:, 1:], (0, 1), value=-100)

torch.manual_seed(0)
corpus = torch.randint(VOCAB, (5, 4, SEQ))
model = DDP(LM().to(device))
opt = torch.optim.AdamW(model.parameters(), lr=1e-2, betas=(0.9, 0.95))
for ids in corpus:
    labels = shift(shard(ids))
    count = (labels != -100).sum()
    dist.all_reduce(count)
    logits = model(shard(ids), shard(torch.arange(SEQ)))
    loss = F.cross_entropy(logits.transpose(1, 2), labels, reduction="sum") * world_size / count
    opt.zero_grad()
    loss.backward()
    opt.step()
