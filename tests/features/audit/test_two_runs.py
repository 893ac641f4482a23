"""--reference with any --against: a move to FSDP2, and runs that resume from a checkpoint."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.broad
slow = pytest.mark.slow

SCRIPT = """
import sys
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
words, size = sys.argv[1:], dist.get_world_size()
torch.manual_seed(0)
data = torch.randn(16, 4)
torch.manual_seed(int("seed" in words))
net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2 * ("dropout" in words)), nn.Linear(8, 4))
model = fully_shard(net) if "fsdp" in words else nn.parallel.DistributedDataParallel(net)
decay = 0.5 if "decay" in words else 0.01
optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=decay)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 8)
whole, start = StateDictOptions(full_state_dict=True), 0
if "resume" in words:
    weights, moments, position, start = torch.load("last.pt")
    if "lose-optimizer" in words:
        net.load_state_dict(weights)
    else:
        saved = {"model_state_dict": weights, "optim_state_dict": moments}
        set_state_dict(model, optimizer, **saved, options=whole)
    if "lose-schedule" not in words:
        schedule.load_state_dict(position)
    optimizer.param_groups[0]["lr"] = schedule.get_last_lr()[0]
sampler = DistributedSampler(data)
for epoch in range(start, 2 if "save" in words else 4):
    sampler.set_epoch(epoch - start if "lose-position" in words else epoch)
    for x in DataLoader(data, 8 // size, sampler=sampler):
        (model(x) - x).square().mean().backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
if "save" in words:
    state = *get_state_dict(model, optimizer, options=whole), schedule.state_dict(), epoch + 1
    if dist.get_rank() == 0:
        torch.save(state, "last.pt")
"""


@pytest.fixture
def compare(fresh):
    Path("train.py").write_text(SCRIPT)

    def run(words, reference, against, saved=None):
        lab = fresh()
        if saved is not None:
            lab.run_script("train.py", "save", *saved.split())
        options = {"reference": f"train.py {reference}", "against": against}
        result = lab.run_script("train.py", *words.split(), **options)
        said = " ".join([*(found.message for found in result.findings), result.audit])
        return result.audit_outcome, " ".join(said.split())

    return run


@pytest.mark.parametrize(
    ("words", "against", "outcome", "says"),
    [
        pytest.param("fsdp dropout", 2, "match", "4 tensors over 8 steps", marks=slow),
        pytest.param("fsdp", 4, "match", "4 tensors over 8 steps", marks=slow),
        pytest.param("fsdp seed", 2, "differ", "the starting value of", marks=slow),
        pytest.param("fsdp decay", 2, "differ", "weight_decay is 0.5 on rank 0", marks=slow),
    ],
)
def test_a_move_from_ddp_to_fsdp2(compare, words, against, outcome, says):
    found, said = compare(words, "dropout" * ("dropout" in words), against)
    assert (found, says in said, "Switched off" in said) == (outcome, True, False), said


@pytest.mark.parametrize(
    ("words", "against", "outcome", "says"),
    [
        ("fsdp", 1, "match", "with the reference after step 4"),
        ("lose-optimizer", 2, "differ", "has lost the optimizer's state"),
        pytest.param("dropout", 2, "match", "Switched off on both sides: dropout", marks=slow),
        pytest.param("", 4, "match", "the resumed run goes on as the other one did", marks=slow),
        pytest.param("lose-schedule", 2, "differ", "count is 0 on the ranks and 4", marks=slow),
        pytest.param("lose-position", 2, "differ", "lost its position in the data", marks=slow),
    ],
)
def test_a_resumed_run(compare, words, against, outcome, says):
    common = "dropout" * ("dropout" in words)
    found, said = compare(f"resume {words}", common, against, saved=common)
    assert (found, says in said) == (outcome, True), said


@slow
def test_the_reference_may_be_the_run_that_resumes(compare):
    found, said = compare("", "resume", 2, saved="")
    assert (found, "with the ranks after step 4" in said) == ("match", True), said
