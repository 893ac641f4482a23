"""What real training code does. Each program matches, and differs once `bug` is set."""

import re

import pytest

pytestmark = pytest.mark.broad

START = """
import random
torch.manual_seed(0)
inputs, labels = torch.randn(32, 6), torch.randint(3, (32,))
data = TensorDataset(inputs, labels)

def mlp(*middle):
    return nn.Sequential(nn.Linear(6, 8), *middle, nn.Tanh(), nn.Linear(8, 3))

def shards(dataset, **options):
    return DataLoader(dataset, 4, sampler=DistributedSampler(dataset), **options)

def train(model, batches, lr=0.05, times=1):
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)
    for x, y in batches:
        (F.cross_entropy(model(x), y) * times).backward()
        optimizer.step()
        optimizer.zero_grad()

twice = 1 / world_size if bug else 1
"""
TOO_SMALL = "exactly 2 times too small"
# What the summary says without the bug, what the finding says with it, and the program.
PROGRAMS = {
    "dropout and BatchNorm": (
        "BatchNorm took its statistics over each rank's rows.*Switched off on both sides: dropout",
        TOO_SMALL,
        "train(DDP(mlp(nn.BatchNorm1d(8), nn.Dropout(0.3))), shards(data), times=twice)",
    ),
    "batches padded by rank": (
        "given the ranks' samples",
        "different numbers of targets",
        """
texts = [torch.randint(1, 9, (int(n),)) for n in torch.randint(3, 12, (16,))]
model = DDP(nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 9)))
optimizer = torch.optim.AdamW(model.parameters())
pad = lambda rows: {"ids": nn.utils.rnn.pad_sequence(rows, batch_first=True)}
for batch in shards(texts, collate_fn=pad):
    logits, targets = model(batch["ids"][:, :-1]).flatten(0, 1), batch["ids"][:, 1:].flatten()
    count = (targets != 0).sum() / 1
    if not bug:
        dist.all_reduce(count)
        count /= world_size
    (F.cross_entropy(logits, targets, ignore_index=0, reduction="sum") / count).backward()
    optimizer.step()
    optimizer.zero_grad()""",
    ),
    "workers that augment": (
        "no sample went to two ranks",
        TOO_SMALL,
        """
class Noisy(torch.utils.data.Dataset):
    def __len__(self): return 32
    def __getitem__(self, i): return inputs[i] * random.random() + torch.randn(6), labels[i]
train(DDP(mlp()), shards(Noisy(), num_workers=2), times=twice)""",
    ),
    "an iterable dataset": (
        "no sample went to two ranks",
        "workers yields the same samples",
        """
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        own, worker = range(rank, 32, world_size), torch.utils.data.get_worker_info()
        return (data[i] for i in (own if bug else own[worker.id :: worker.num_workers]))
train(DDP(mlp()), DataLoader(Stream(), 4, num_workers=2))""",
    ),
    "batches drawn with a seed for each rank": (
        "given the ranks' batches",
        TOO_SMALL,
        """
model = DDP(mlp())
torch.manual_seed(1 + rank)
train(model, (data[torch.randint(32, (4,))] for _ in range(4)), times=twice)""",
    ),
    "accumulation steps that the ranks share out": (
        "given the ranks' batches",
        TOO_SMALL,
        """
model, micro = DDP(mlp()), 4 // world_size
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(1 + rank)
for _ in range(3):
    for n in range(micro):
        model.require_backward_grad_sync = n == micro - 1
        x, y = data[torch.randint(32, (4,))]
        (F.cross_entropy(model(x), y) / (4 if bug else micro)).backward()
    optimizer.step()
    optimizer.zero_grad()""",
    ),
    "an evaluation on rank 0, and a rate that grows with the ranks": (
        "2 times the reference's.*metrics matches 1 printed number",
        "evaluate only 16 of the 32",
        """
model = DDP(mlp())
train(model, shards(data), lr=0.02 * world_size)
if rank == 0:
    with torch.no_grad():
        batches = shards(data) if bug else DataLoader(data, 4)
        losses = [F.cross_entropy(model.module(x), y).item() for x, y in batches]
    print(f"validation loss {sum(losses) / len(losses):.4f}")""",
    ),
    "FSDP1": (
        "updates matches 4 tensors",
        TOO_SMALL,
        """
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
train(FSDP(mlp(), device_id=device), shards(data), times=twice)""",
    ),
    "experts that start equal": (
        "updates matches 4 tensors",
        "experts.*2 times too large",
        """
import copy
from torch.distributed.nn.functional import all_reduce
class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        first = nn.Linear(6, 3, bias=False)
        self.experts = nn.ModuleDict({str(n): copy.deepcopy(first) for n in range(4)
                                      if n % world_size == rank})
    def forward(self, x):
        gates = x[:, :4].softmax(1)
        return all_reduce(sum(gates[:, [int(n)]] * each(x) for n, each in self.experts.items()))
train(Mixture(), DataLoader(data, 8), times=1 if bug else 1 / world_size)""",
    ),
    "inference": (
        "forward matches",
        "A reduction over those ranks is missing",
        """
class Rows(nn.Module):
    def __init__(self, whole):
        super().__init__()
        self.weight = nn.Parameter(mine(whole.weight.data, 1).clone())
    def forward(self, x):
        y = F.linear(mine(x, 1), self.weight)
        bug or dist.all_reduce(y)
        return y
model = nn.Sequential(Rows(nn.Linear(6, 8)), nn.Tanh(), nn.Linear(8, 3))
with torch.inference_mode():
    model(inputs)""",
    ),
    "a buffer that follows the batches": (
        "updates matches",
        "buffer .*Each rank updates it from its own batch",
        """
class Centre(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(8))
    def forward(self, x):
        mean = x.detach().mean(0)
        if not bug:
            dist.all_reduce(mean.div_(world_size))
        return x - self.mean.lerp_(mean, 0.5)
train(DDP(mlp(Centre())), shards(data))""",
    ),
}


def _words(text):
    return " ".join(text.split())


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_matches(audit, name):
    says, _, code = PROGRAMS[name]
    result = audit(f"bug = False\n{START}{code}")
    assert (result.audit_outcome, result.findings) == ("match", []), result.said
    assert re.search(says, _words(result.audit)), result.audit


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_its_bug_is_named(audit, name):
    _, says, code = PROGRAMS[name]
    result = audit(f"bug = True\n{START}{code}")
    assert result.audit_outcome == "differ", result.said
    assert re.search(says, _words(result.findings[0].message)), result.said
