"""Correct programs, and those that look most like each fault."""

import re
import textwrap

import pytest
import torch

pytestmark = pytest.mark.broad

BLOCK = """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.q, self.k, self.v = nn.LayerNorm(16), *(nn.Linear(16, 16) for _ in "qkv")
        self.up, self.down = nn.Linear(16, 64), nn.Linear(64, 16)

    def forward(self, x):
        h = self.norm(x)
        x = x + F.scaled_dot_product_attention(self.q(h), self.k(h), self.v(h), is_causal=True)
        return x + self.down(self.up(x).relu())

def make():
    return nn.Sequential(nn.Embedding(30, 16), Block(), Block(), nn.Linear(16, 30))

def train(model, steps=4, share=mine, lr=3e-3, context=torch.enable_grad):
    opt, data = torch.optim.Adam(model.parameters(), lr=lr), torch.Generator().manual_seed(1)
    for step in range(steps):
        tokens = share(torch.randint(30, (8, 9), generator=data))
        with context():
            logits = model(tokens[:, :-1])
        F.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0) if share is mine else None
        opt.step()
        opt.zero_grad()

def shard(model, **options):
    for part in (model[1], model[2], model):
        fully_shard(part, **options)
    return model
"""
LINEAR = """
torch.manual_seed(0)
model = DDP(nn.Linear(4, 2))
opt = torch.optim.SGD(model.parameters(), lr=0.1)
def step(loss):
    loss.backward()
    opt.step()
    opt.zero_grad()
"""
AGREE = {
    "unseeded DDP": "train(DDP(make()))",
    "unseeded FSDP2": "train(shard(make()))",
    "FSDP2 in bfloat16": """
        from torch.distributed.fsdp import MixedPrecisionPolicy
        train(shard(make(), mp_policy=MixedPrecisionPolicy(torch.bfloat16)), 20)""",
    "autocast": "train(DDP(make()), 20, context=lambda: torch.autocast('cpu'))",
    "compressed gradients": """
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
        model = DDP(make())
        model.register_comm_hook(None, fp16_compress_hook)
        train(model)""",
    "compiled": "train(torch.compile(DDP(make()), backend='aot_eager'))",
    "checkpoints": """
        from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
        model = make()
        model[1] = checkpoint_wrapper(model[1])
        train(DDP(model))""",
    "ZeroRedundancyOptimizer": LINEAR
    + """
from torch.distributed.optim import ZeroRedundancyOptimizer
opt = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
for _ in range(3): step(model(mine(torch.randn(8, 4))).square().mean())""",
    "a closure": LINEAR
    + """
def closure():
    opt.zero_grad()
    (loss := model(mine(torch.randn(8, 4))).square().mean()).backward()
    return loss
for _ in range(3): opt.step(closure)""",
    "updates by hand": """
        w, data = torch.randn(4, 2, requires_grad=True), torch.Generator().manual_seed(0)
        dist.broadcast(w.data, 0)
        for _ in range(3):
            (mine(torch.randn(8, 4, generator=data)) @ w).square().mean().backward()
            dist.all_reduce(w.grad)
            w.data -= 0.1 * w.grad / world_size
            w.grad = None""",
    "a summed gradient and a divided rate": """
        torch.manual_seed(0)
        model = nn.Linear(4, 2, bias=False)
        opt = torch.optim.SGD(model.parameters(), lr=0.1 / world_size)
        model(mine(torch.randn(8, 4))).square().mean().backward()
        dist.all_reduce(model.weight.grad)
        opt.step()""",
    "unseeded shards": """
        from torch.distributed.nn.functional import all_gather
        layer = nn.Linear(4, 6 // world_size)
        opt = torch.optim.SGD(layer.parameters(), lr=0.1)
        torch.manual_seed(0)
        for _ in range(3):
            whole = torch.cat(all_gather(layer(torch.randn(5, 4))), 1)
            (whole.square().mean() / world_size).backward()
            opt.step()
            opt.zero_grad()""",
    "a batch size for each rank": """
        rows = torch.randn(30, 5)
        dist.broadcast(rows, 0)
        data = [{"x": row[:4], "y": row[4:], "name": "a"} for row in rows]
        loader = DataLoader(data, batch_size=4, sampler=DistributedSampler(data), num_workers=1)
        model = DDP(nn.Linear(4, 1))
        opt = torch.optim.Adam(model.parameters(), lr=0.01 * world_size)
        for epoch in range(2):
            loader.sampler.set_epoch(epoch)
            for batch in loader:
                nn.MSELoss()(model(batch["x"]), batch["y"]).backward()
                opt.step()
                opt.zero_grad()""",
    "accumulation that makes up for the ranks": LINEAR
    + """
data = torch.randn(32, 4)
loader, every = DataLoader(data, batch_size=2, sampler=DistributedSampler(data)), 4 // world_size
for n, x in enumerate(loader, 1):
    loss = model(x).square().mean() / every
    loss.backward() if n % every else step(loss)""",
    "a draw for the global batch": LINEAR
    + """
for _ in range(3):
    x, shared = mine(torch.randn(4, 4)), torch.rand(())
    step(model(x * shared + mine(torch.randn(2, 2, 4).flatten(0, 1))).square().mean())""",
    "a loss that takes its own share": LINEAR
    + "\nfor _ in range(3): step(mine(model(torch.randn(8, 4))).square().mean())",
    "a gather whose own share is put back": LINEAR
    + """
for _ in range(3):
    keys = model(mine(torch.randn(8, 4)))
    everyone = [torch.empty_like(keys) for _ in range(world_size)]
    dist.all_gather(everyone, keys)
    seen = torch.cat(everyone).mean().item()
    everyone[rank] = keys
    step(torch.cat(everyone).logsumexp(0).sum() * world_size)""",
    "a peek, and an evaluation that shuffles": LINEAR
    + """
data, held_out = torch.randn(16, 4), torch.randn(8, 4)
loader, tests = (DataLoader(d, 2, sampler=DistributedSampler(d)) for d in (data, held_out))
model(next(iter(loader))).sum().backward()
opt.zero_grad()
for epoch in range(2):
    loader.sampler.set_epoch(epoch)
    for x in loader: step(model(x).square().mean())
    with torch.no_grad():
        total = sum(model(x).sum() for x in tests)
    dist.all_reduce(total)""",
    "dropout": "train(DDP(nn.Sequential(make(), nn.Dropout())))",
    "a batch made from the rank": LINEAR + "step(model(torch.full((2, 4), rank + 1.0)).mean())",
    "labels drawn on each rank": LINEAR
    + """
x = mine(torch.randn(8, 4))
torch.manual_seed(rank)
step(F.cross_entropy(model(x), torch.randint(2, (len(x),))))""",
    "shards in blocks": LINEAR
    + "for x in DataLoader(mine(torch.randn(16, 4)), 4 // world_size): step(model(x).mean())",
    "samples mixed within each batch": LINEAR
    + "for x in DataLoader(mine(torch.randn(16, 4)), 4): step(model(x * x.flip(0)).mean())",
    "a loss that is a sum": LINEAR
    + """
data = torch.randn(16, 4)
for x in DataLoader(data, 4, sampler=DistributedSampler(data)): step(model(x).square().sum())""",
}
ENDS = {
    "a division by the number of ranks, written out": (
        "the reference run divides by 2 too",
        """
torch.manual_seed(0)
model = nn.Linear(4, 2)
model(mine(torch.randn(8, 4))).square().mean().backward()
for p in model.parameters():
    dist.all_reduce(p.grad)
    p.grad /= 2
torch.optim.SGD(model.parameters(), lr=0.1).step()""",
    ),
    "noise in the gradients": (
        "randn_like",
        LINEAR
        + """
model(mine(torch.randn(8, 4))).square().mean().backward()
for p in model.parameters():
    p.grad += torch.randn_like(p, generator=torch.Generator().manual_seed(world_size))
opt.step()""",
    ),
    "a model for each rank": (
        "its own values",
        """
model = nn.Linear(4, 2)
model(torch.ones(2, 4)).square().sum().backward()""",
    ),
}


LONG = "FSDP2 in bfloat16", "autocast", "compiled", "compressed gradients", "checkpoints"


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in LONG)) for name in AGREE]
)
def test_it_agrees(audit, name):
    result = audit(BLOCK + textwrap.dedent(AGREE[name]))
    assert not result.findings, result.said
    assert result.audit.startswith("Audit: The ranks agree with a single-process run."), result.said
    assert result.audit_outcome == "match"
    if name in ("unseeded DDP", "FSDP2 in bfloat16"):
        assert ("Rounding could hide" in result.audit) == ("bfloat16" in name), result.audit


BY_HAND = """
whole, model = nn.Linear(8, {rows}), nn.Linear(8, {rows} // world_size)
model.load_state_dict({{name: mine(value) for name, value in whole.state_dict().items()}})"""
NO_REFERENCE = "assert world_size > 1"
SUMMED = {
    "FSDP2": "model = fully_shard(nn.Linear(8, 6))",
    "FSDP2, a row each": "model = fully_shard(nn.Linear(8, 2))",
    "by hand, with no reference run": NO_REFERENCE + BY_HAND.format(rows=6),
    "by hand, a row each": BY_HAND.format(rows=2),
    "by hand, a row each, with no reference run": NO_REFERENCE + BY_HAND.format(rows=2),
}


@pytest.mark.parametrize("name", SUMMED)
def test_shards_that_get_equal_gradients_from_a_summed_output_are_no_copies(audit, name):
    result = audit(f"""
torch.manual_seed(0)
batches = torch.randn(3, 4, 8)
{SUMMED[name]}
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for x in batches:
    loss = model(x).sum() if {"hand" in name} else model(mine(x)).sum() * world_size
    loss.backward()
    dist.all_reduce(loss.detach())
    opt.step()
    opt.zero_grad()
""")
    assert not result.findings, result.said
    assert result.audit_outcome == ("incomplete" if "no reference" in name else "match")


@pytest.mark.parametrize("name", ENDS)
def test_what_is_expected_to_differ_is_not_checked(audit, name):
    says, code = ENDS[name]
    result = audit(BLOCK + code)
    assert not result.findings, result.said
    assert re.search(f"Not checked, because .*{says}", result.audit), result.audit
    assert result.audit_outcome == "incomplete"


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_thirty_steps_of_adam(audit, dtype, seed):
    code = f"torch.manual_seed({seed}); train(DDP(make().to(torch.{dtype})), 30)"
    result = audit(BLOCK + code, steps=30)
    assert not result.findings, result.said
    assert "agree" in result.audit


@pytest.mark.parametrize("wrap", ["DDP", pytest.param("shard", marks=pytest.mark.slow)])
def test_one_percent_in_one_gradient_is_found(audit, wrap):
    code = f"""
model, clip = make(), nn.utils.clip_grad_norm_
def spoil(*args):
    clip(*args)
    model[1].up.weight.grad.mul_(1.01 if world_size > 1 else 1)
from unittest import mock
with mock.patch("torch.nn.utils.clip_grad_norm_", spoil):
    train({wrap}(model))"""
    [finding] = audit(BLOCK + code).findings
    assert re.search(
        r"step 1, .*: the gradient of \w+\.1\.up\.weight is 1\.01 times", finding.message
    )


@pytest.mark.slow
@pytest.mark.parametrize("against", [1, 2])
def test_fsdp2_with_tensor_parallelism(audit, against):
    code = """
sizes = max(1, world_size // 2), min(2, world_size)
mesh = init_device_mesh("cpu", sizes, mesh_dim_names=("dp", "tp"))
model = make()
for block in model[1:3]:
    parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
share = lambda batch: batch.chunk(mesh["dp"].size())[mesh["dp"].get_local_rank()]
train(shard(model, mesh=mesh["dp"]), share=share)"""
    result = audit(BLOCK + "torch.manual_seed(0)" + code, 4, against=against)
    assert not result.findings, result.said
    assert re.search("gradients +matches +25 tensors", result.audit), result.audit
    assert "to compare: model.2.k.bias, model.1.k.bias" in result.audit
    unseeded = audit(BLOCK + code, 4, against=against)
    assert "with one seed on every rank" in unseeded.said


@pytest.mark.slow
@pytest.mark.parametrize("seed", ["torch.manual_seed(0)", ""])
@pytest.mark.parametrize("scaled", [True, False])
def test_torchs_pipelining_against_plain_code(audit, seed, scaled):
    start = f"""{BLOCK}{seed}
whole, data = make(), torch.Generator().manual_seed(1)
def loss(logits, labels): return F.cross_entropy(logits.flatten(0, 1), labels.flatten())
"""
    loop = """
opt = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(3):
    x, y = torch.randint(30, (2, 8, 8), generator=data)
    {}
    opt.step()
    opt.zero_grad()"""
    code = f"""{start}
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
model = nn.Sequential(*whole[2 * rank : 2 * rank + 2])
schedule = Schedule1F1B(PipelineStage(model, rank, 2, device), 4, loss, scale_grads={scaled})
{loop.format("schedule.step(x) if rank == 0 else schedule.step(target=y)")}"""
    reference = f"{start}model = whole{loop.format('loss(model(x), y).backward()')}"
    result = audit(code, reference=reference)
    assert [str(found.kind) for found in result.findings] == ([] if scaled else ["parity"])
    says = "gradients +matches +25 tensors" if scaled else "exactly 4 times"
    assert re.search(says, result.said)


@pytest.mark.parametrize(("times", "outcome"), [("1", "match"), ("world_size", "differ")])
def test_a_schedule_that_the_reference_was_given_is_still_checked(audit, times, outcome):
    code = f"""
data = torch.randn(32, 4)
loader = DataLoader(data, batch_size=4, sampler=DistributedSampler(data))
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(opt, len(loader))
for x in loader:
    step(model(x).square().mean())
    for _ in range({times}): schedule.step()"""
    result = audit(LINEAR + code)
    assert result.audit_outcome == outcome, result.said


def test_the_rates_are_those_of_the_optimizers_in_a_container(audit):
    code = """
class Container(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(model.parameters(), {"lr": 0.1})
        self.optimizers = [inner]
    def step(self): self.optimizers[0].step()
schedule, opt = torch.optim.lr_scheduler.ExponentialLR(opt, 0.5), Container(opt)
for _ in range(3):
    step(model(mine(torch.randn(8, 4))).square().mean())
    schedule.step()"""
    assert "rate has the same course" in audit(LINEAR + code).audit


def test_training_goes_on_from_an_earlier_cell(fresh):
    lab = fresh()
    lab.run("""
model = DDP(nn.Linear(4, 2))
opt = torch.optim.Adam(model.parameters(), lr=0.01)
def step(x):
    model(x).square().mean().backward()
    opt.step()
    opt.zero_grad()
for _ in range(2 * world_size): step(torch.randn(3, 4))""")
    lab["data"] = torch.arange(4e6).view(-1, 8, 4).sin()
    result = lab.run("for batch in data[:3]: step(mine(batch))", audit=True)
    assert not result.findings, result.findings[0].message
    assert "agree" in result.audit


VALUES = {
    "a sum that cancels": """
x = torch.randn(10_000)
dist.all_reduce(result := mine(x - 0.99 * x.mean()).sum())""",
    "each rank's rows": "result = mine(torch.randn(8, 3)) * 2",
    "rows dealt out": "result = torch.randn(7, 3)[rank::world_size]",
    "at the root only": "result = mine(torch.randn(8)).sum(); dist.reduce(result, 0)",
    "a dict": "result = {'n': 3, 'name': 'a', 'losses': [0.5, 1.0], 'none': None}",
    "an unseeded model": "result = DDP(nn.Linear(4, 2))(torch.ones(3, 4))",
    "padding that is cut off": """
data = torch.randn(9)
mine_ = torch.cat([*DataLoader(data, 2, sampler=DistributedSampler(data, shuffle=False))])
parts = [torch.empty_like(mine_) for _ in range(world_size)]
dist.all_gather(parts, mine_)
result = torch.stack(parts, 1).flatten()[: len(data)].mean()""",
}


@pytest.mark.parametrize("name", VALUES)
def test_named_values_agree(audit, name):
    seed = "" if "unseeded" in name else "torch.manual_seed(0)\n"
    result = audit(seed + VALUES[name], audit="result")
    assert not result.findings, result.said
    assert re.search("(?s)agree with a single-process run.*metrics +matches +result", result.audit)


def test_a_value_that_is_drawn_on_each_rank_is_no_fault(audit):
    result = audit("result = torch.randn(3); dist.all_reduce(result)", audit="result")
    assert not result.findings
    assert "randn" in result.audit


def test_each_ranks_own_loss_is_no_fault_beside_training(audit):
    result = audit(
        LINEAR + "step(loss := model(mine(torch.randn(8, 4))).square().mean())", audit="loss"
    )
    assert not result.findings
    assert "their mean agrees" in " ".join(result.audit.split())


def test_an_optimizer_that_was_made_before_sharding_is_named(audit):
    result = audit("""
        model = nn.Linear(4, 2)
        opt = torch.optim.SGD(model.parameters(), lr=0.1)
        fully_shard(model)
        model(mine(torch.arange(16.0).view(4, 4))).mean().backward()
        opt.step()""")
    assert "holds none of the parameters that the model uses.\n  line 5" in result.audit
