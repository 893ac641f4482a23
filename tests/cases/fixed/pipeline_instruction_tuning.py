# A two-stage GPipe language model trained on examples of different lengths.
# world_size: 2
# expect: ok

import random
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.nn import functional as F
from torch.utils.data import DataLoader

VOCAB, DIM, MAX_LEN = 40, 16, 24

def block():
    return nn.Sequential(nn.LayerNorm(DIM), nn.Linear(DIM, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, DIM))

def collate(examples):
    examples = [e[:MAX_LEN] for e in examples]
    width = MAX_LEN
    ids = torch.stack([F.pad(e, (0, width - len(e))) for e in examples])
    return ids[:, :-1].contiguous(), ids[:, 1:].masked_fill(ids[:, 1:] == 0, -100)

def lm_loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

random.seed(5)
torch.manual_seed(5)
examples = [torch.randint(1, VOCAB, (random.randint(5, 22),)) for _ in range(24)]
loader = DataLoader(examples, batch_size=4, shuffle=True, drop_last=True, collate_fn=collate, generator=torch.Generator().manual_seed(0))
first, last = rank == 0, rank == world_size - 1
layers = [block()]
if first:
    layers.insert(0, nn.Embedding(VOCAB, DIM))
if last:
    layers.append(nn.Linear(DIM, VOCAB))
part = nn.Sequential(*layers).to(device)
schedule = ScheduleGPipe(PipelineStage(part, rank, world_size, torch.device(device)), n_microbatches=2, loss_fn=lm_loss)
optimizer = torch.optim.AdamW(part.parameters(), lr=2e-3)

for step, (ids, labels) in enumerate(loader):
    optimizer.zero_grad()
    if first:
        schedule.step(ids.to(device))
    elif last:
        losses = []
        schedule.step(target=labels.to(device), losses=losses)
        print(step, torch.stack(losses).mean().item())
    else:
        schedule.step()
    optimizer.step()
