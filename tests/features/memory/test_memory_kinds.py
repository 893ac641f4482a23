"""The peak by kind and by module, against sizes that are worked out by hand."""

import subprocess
import sys

import pytest
from helpers import fails, passes

import rankbook

# Three square layers without biases, in float32.
WIDTH, RANKS = 256, 2
LAYER = 4 * WIDTH**2
MODEL = 3 * LAYER
# Adam keeps two moments for each weight, and a count of steps for each layer.
COUNTS = 3 * 4
BUILD = f"""
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear({WIDTH}, {WIDTH}, bias=False) for _ in range(3))
    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return x

def build(form):
    model = Net()
    if form == "FSDP2":
        for part in (*model.layers, model):
            fully_shard(part)
    if form.startswith("DDP"):
        model = DDP(model, gradient_as_bucket_view=form == "DDP with views")
    return model, torch.optim.Adam(model.parameters())

def train(model, optimizer, rows, steps=1):
    for _ in range(steps):
        model(torch.ones(rows, {WIDTH})).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
"""
pytestmark = pytest.mark.broad


@pytest.fixture(scope="module")
def lab():
    """A lab of its own, since whatever another test left on a rank would be counted."""
    with rankbook.Lab(RANKS, device="cpu", preload=["torch._dynamo"]) as lab:
        passes(lab, BUILD)
        yield lab


def measure(lab, code, before=""):
    lab.release()
    passes(lab, f"import gc; model = optimizer = x = kept = None; gc.collect();\n{before}")
    result = passes(lab, code, memory=True)
    for rank, samples in result.memory.items():
        top = max(sample.allocated for sample in samples)
        assert sum(result.peak[rank].values()) == top == samples[-1].max_allocated
        assert all(size >= 0 for m in result._breakdowns[rank].moments for size in m.sizes)
    return result


def sizes(**given):
    kinds = "parameters gradients optimizer activations communication other"
    # The loss, DDP's list of used parameters and such take a few bytes.
    return pytest.approx(dict.fromkeys(kinds.split(), 0) | given, abs=64)


@pytest.mark.parametrize(
    ("form", "shards", "buckets"),
    [("plain", 1, 0), ("DDP", 1, MODEL), ("DDP with views", 1, 0), ("FSDP2", RANKS, 0)],
)
@pytest.mark.parametrize("made", ["in the cell", "before"])
def test_the_state_in_the_optimizers_step(lab, form, shards, buckets, made):
    build = f"model, optimizer = build({form!r}); train(model, optimizer, 1, 2)\n"
    step = f"""model(torch.ones(1, {WIDTH})).sum().backward()
optimizer.step()
torch.empty({10 * MODEL}, dtype=torch.uint8)
optimizer.zero_grad()"""
    result = measure(lab, step, build) if made == "before" else measure(lab, build + step)
    own = MODEL // shards
    state = {"parameters": own, "gradients": own, "optimizer": 2 * own + COUNTS}
    assert result.peak[1] == sizes(**state, communication=buckets, other=10 * MODEL)
    layer = result._breakdowns[1].modules["layers.1"]
    assert layer == {kind: size // 3 for kind, size in state.items()}


@pytest.mark.parametrize(("form", "buckets"), [("plain", 0), ("DDP", MODEL), ("FSDP2", 0)])
def test_a_large_batch_peaks_as_backward_begins(lab, form, buckets):
    batch = 4 * 4096 * WIDTH
    result = measure(lab, f"train(*build({form!r}), rows=4096, steps=3)")
    # Three saved outputs, and the gradient before the last tanh. That tanh's output is then freed,
    # and the last layer makes its two gradients.
    expected = {"parameters": MODEL, "optimizer": 2 * MODEL + COUNTS, "communication": buckets}
    if form == "FSDP2":
        # The shards, the last layer gathered, and the next one being gathered.
        expected = {"parameters": MODEL // 2 + LAYER, "optimizer": MODEL + COUNTS}
        expected["communication"] = LAYER
    assert result.peak[0] == sizes(**expected, gradients=LAYER, activations=4 * batch, other=batch)
    assert result._breakdowns[0].top.phase == "backward"


def test_activations_belong_to_the_module_that_made_them(lab):
    code = f"""
        model = nn.Sequential(nn.Linear({WIDTH}, 8), nn.Sequential(nn.Linear(8, 64), nn.Tanh()))
        model(torch.ones(100, {WIDTH}));
        """
    modules = measure(lab, code)._breakdowns[0].modules
    held = {name: own.get("activations") for name, own in modules.items()}
    assert held == {"": None, "0": 100 * 8 * 4, "1.0": 100 * 64 * 4, "1.1": 100 * 64 * 4}
    assert list(lab.memory(by=" Module ").data[0].y) == ["(no module)", "1.0", "1.1", "0"]


@pytest.mark.parametrize("form", ["plain", "FSDP2"])
def test_gradients_with_no_optimizer(lab, form):
    code = f"""
        model = build({form!r})[0]
        model(torch.ones(1, {WIDTH})).sum().backward()
        model.zero_grad()
        """
    moments = measure(lab, code)._breakdowns[0].moments
    assert max(moment.sizes[1] for moment in moments) >= MODEL // (2 if form == "FSDP2" else 1)
    assert moments[-1].sizes[1:5] == [0] * 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrap",
    [
        "model = torch.compile(DDP(model), backend='aot_eager')",
        "model.forward = functools.partial(checkpoint, model.forward, use_reentrant=False)",
        "parallelize_module(model, mesh, {'layers.0': Colwise(), 'layers.1': Rowwise()})",
        "fully_shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16))",
    ],
    ids=["compiled", "checkpointed", "tensor parallel", "mixed precision"],
)
def test_other_ways_to_run_a_model(lab, wrap):
    before = f"""
import functools
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor.parallel import ColwiseParallel as Colwise, RowwiseParallel as Rowwise
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils.checkpoint import checkpoint
mesh = dist.init_device_mesh("cpu", ({RANKS},))
model = Net()
{wrap}
optimizer = torch.optim.Adam(model.parameters(), foreach=False)"""
    peak = measure(lab, "train(model, optimizer, 4096, 2)", before).peak[0]
    own = {"paralleliz": 2 * LAYER, "fully_shar": MODEL // 2}.get(wrap[:10], MODEL)
    assert peak["optimizer"] == 2 * own + COUNTS
    assert peak["parameters"] == own + (MODEL // 2 if "fully_shard" in wrap else 0)
    assert peak["activations"] > 0.6 * sum(peak.values())
    assert peak["other"] <= 4 * 4096 * WIDTH + 64


def test_modules_that_refer_to_their_parent_or_have_no_hash(lab):
    code = f"""
        import dataclasses
        @dataclasses.dataclass
        class Twice(nn.Module):
            def __post_init__(self): super().__init__()
            def forward(self, x): return 2 * x
        model, kept = Net(), Twice()
        model.layers[0].parent = model
        kept(model(torch.ones({WIDTH}))).sum().backward()
        """
    modules = measure(lab, code)._breakdowns[0].modules
    assert modules["layers.0"]["parameters"] == LAYER


def test_a_buffer_of_the_users_is_communication(lab):
    code = "x = torch.ones(100); kept = torch.ones(7); dist.all_reduce(x)"
    assert measure(lab, code).peak[0] == sizes(communication=400, other=28)


def test_tensors_from_before_are_there_from_the_first_sample(lab):
    result = measure(lab, "dist.barrier()", "kept = [torch.ones(256) for _ in range(5000)]")
    assert min(sample.allocated for sample in result.memory[0]) >= 5000 * 1024
    assert "rank 0 reserved" not in [trace.name for trace in lab.memory().data]


def test_a_long_cell_is_bounded_and_draws_the_step_with_the_peak(lab):
    code = """
        model, optimizer = build("plain")
        for step in range(40):
            train(model, optimizer, 4096 if step == 20 else 1)
        """
    result = measure(lab, code)
    assert len(result._breakdowns[0].moments) <= 1500
    figure = lab.memory(by="kind")
    assert "step 21 of 40" in figure.layout.xaxis.title.text
    assert [trace.name for trace in figure.data] == list(result.peak[0])
    assert max(sum(trace.y for trace in figure.data)) * 2**20 == pytest.approx(
        sum(result.peak[0].values())
    )


def test_the_rank_that_is_drawn(lab):
    measure(lab, "x = torch.ones(1 + rank)")
    assert "rank 1" in lab.memory("kind").layout.title.text
    assert "rank 0" in lab.memory("module", rank=0).layout.title.text
    passes(lab, "pass", memory=True, on=0)
    with pytest.raises(ValueError, match="rank 1 was not measured"):
        lab.memory("kind", rank=1)
    with pytest.raises(ValueError, match="not 'layer'"):
        lab.memory("layer")
    assert passes(lab, "pass").peak == {}
    with pytest.raises(RuntimeError, match="--memory"):
        lab.memory("kind")


def test_a_cell_that_fails_keeps_its_peak(lab):
    code = "model, optimizer = build('plain'); torch.optim.SGD([])"
    measure(lab, "pass")
    assert fails(lab, code, "error", memory=True).line == 1
    result = lab.run("nn.Linear(-1, 1)", memory=True, check=False)
    assert result.peak[0]["parameters"] == MODEL


@pytest.mark.slow
def test_fake_tensors_need_no_lab_and_give_the_real_peak(lab):
    real = measure(lab, "train(*build('FSDP2'), rows=4096, steps=3)").peak[0]
    program = f"""{BUILD}
import functools
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from rankbook._rank.memory.tracker import Tracker

dist.init_process_group("fake", rank=0, world_size={RANKS}, store=FakeStore())
mesh = dist.init_device_mesh("cpu", ({RANKS},))
fully_shard = functools.partial(fully_shard, mesh=mesh)
tracker = Tracker(torch.device("cpu"), fake=True)
with FakeTensorMode(allow_non_fake_inputs=True), tracker.tracking():
    train(*build("FSDP2"), rows=4096, steps=3)
print(*tracker.breakdown().top.sizes)
"""
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    assert dict(zip(real, map(int, done.stdout.split()), strict=True)) == sizes(**real)


def test_a_sharded_model_may_leave_the_meta_device_while_it_is_counted(labs):
    code = """
        from torch.distributed.fsdp import fully_shard
        moved = fully_shard(torch.nn.Linear(64, 64, device="meta")).to_empty(device=device)
        assert not moved.weight.is_meta
        del moved
        """
    assert passes(labs(2), code, memory=True).peak[0]["parameters"] >= 32 * 65 * 4


def test_a_view_that_autograd_has_given_up_on_is_counted_like_any_tensor(lab):
    # The first FSDP leaves such views behind at each step.
    made = "flat = torch.ones(8, requires_grad=True); stale = flat.split(4); flat.detach().add_(1)"
    passes(lab, made)
    try:
        assert lab.run("kept = torch.ones(2**18)", memory=True).peak[0]["other"] >= 2**20
        assert lab.pull("stale", full=True)[0].tolist() == [2.0] * 4
    finally:
        lab.run("del flat, stale, kept")


def test_what_only_a_poll_keeps_alive_is_not_counted(labs):
    code = """
import threading
from unittest import mock
from rankbook._rank import clock, stacks

holding, awaited = threading.Event(), threading.Event()

def poll():
    with stacks.other_threads():
        holding.set()
        awaited.wait()

def polled(scratch):
    holding.clear(), awaited.clear()
    threading.Thread(target=poll).start()
    holding.wait()

def until(seconds, condition):
    while not condition():
        awaited.set()

x = torch.ones(4)
torch.ones(256, 256)
dist.all_reduce(x)
with mock.patch.object(clock, "holds_within", until):
    for then in (lambda: None, lambda: torch.ones(256, 256)):
        polled(torch.ones(256, 256))
        then()
        dist.all_reduce(x)
        awaited.set()
"""
    samples = [s for s in passes(labs(1), code, memory=True).memory[0] if s._op]
    assert len(samples) == 3
    assert len({(sample.allocated, sample.max_allocated) for sample in samples}) == 1
