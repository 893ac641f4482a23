"""Unchanged code is planned, with placeholders where it needs values."""

import shlex
import textwrap
from pathlib import Path

import psutil
import pytest
from helpers import alive, eventually

import rankbook
from rankbook._features.plan import process

pytestmark = pytest.mark.broad

MODEL = """\
model = torch.nn.Linear(8, 8); x = torch.randn(4, 8)
loss = model(x).sum()
"""
GPU_SCRIPT = """
import argparse, logging, os
import torch, torch.distributed as dist, torch.nn as nn
from torch.distributed import init_process_group
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--classes", type=int)
    classes = parser.parse_args().classes
    assert torch.cuda.is_available()
    local = int(os.environ["LOCAL_RANK"])
    init_process_group("nccl", device_id=torch.device("cuda", local))
    torch.cuda.set_device(local)
    torch.cuda.manual_seed(0)
    dist.barrier(group=dist.new_group(backend="gloo"))
    dist.barrier(device_ids=[local])
    data = TensorDataset(torch.randn(4096, 3, 8, 8), torch.randint(classes, (4096,)))
    loader = DataLoader(data, 8, sampler=DistributedSampler(data), num_workers=2, pin_memory=True)
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(144, classes)
    ).cuda()
    nn.init.trunc_normal_(model[4].weight)
    model = nn.parallel.DistributedDataParallel(model, [local], find_unused_parameters=True)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler()
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    torch.save(model.state_dict(), "kept.pt")
    total = correct = 0
    start = torch.cuda.Event(enable_timing=True)
    start.record()
    while True:
        for images, labels in loader:
            images, labels = images.to(local, non_blocking=True), labels.to(f"cuda:{local}")
            with torch.autocast("cuda", dtype=torch.bfloat16):
                out = model(images)
                loss = nn.functional.cross_entropy(out, labels)
            scaler.scale(loss).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer); scaler.update(); schedule.step(); optimizer.zero_grad()
            torch.cuda.synchronize()
            total += float(loss)
            correct += int((out.argmax(1) == labels).sum())
            dist.all_reduce(torch.tensor([loss.item()], device="cuda"))
            print(f"{out.dtype} {total / 2:.2f} {correct:d} {loss:.1f}", round(loss.item(), 2))

if __name__ == "__main__":
    main()
"""


def stopped(code, ranks=8, **options):
    with pytest.raises(rankbook.CellError) as caught:
        rankbook.plan(code, ranks, **options)
    return caught.value.result.findings[0]


def test_a_script_for_gpus_runs_unchanged_and_its_endless_loop_stops(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my train.py").write_text(GPU_SCRIPT)
    (tmp_path / "kept.pt").write_text("the user's checkpoint")
    plan = rankbook.plan("'my train.py' --classes 10", 64, on=9)
    assert plan.stdout[9].count("torch.bfloat16 ") == 3
    assert (tmp_path / "kept.pt").read_text() == "the user's checkpoint"
    assert "No checkpoint was written" in repr(plan)
    assert ("are placeholders" in repr(plan), plan.branches) == (True, [])
    assert plan.samples == 8 * 64
    assert "stopped the code after 3 optimizer steps" in repr(plan)
    buckets = [call.nbytes for call in plan.calls if call.parameters]
    assert buckets == [4 * (112 + 8 + 1450)] * 3
    assert {call.members for call in plan.calls} == {tuple(range(64))}


DECIDED = """
import math, numpy as np, types
value, losses, state = float(loss) / 2, [], types.SimpleNamespace(n=0)
losses.append(loss.item())
state.n += int(model(x).argmax(1).sum())
def check(number, limit):
    if limit > 1: pass
    if math.exp(number) > 30: pass  # listed
def number():
    return 2 * loss.item()
check(loss.item() * 2, 0.5)
if loss.item() > 3:  # false
    raise SystemExit(1)
if math.isfinite(value):  # true
    print(type(value).__name__)
while loss > 3: pass  # listed
assert torch.isfinite(loss) and not model(x).isnan().any()  # listed
assert torch.allclose(x, x * 1)  # listed
y = 1 if np.mean(losses) > 3 else 2  # listed
if number() > 3: pass  # listed
if state.n == 0: pass  # listed
kept = torch.tensor(loss.item())
if kept > 3: pass  # listed
flag = torch.zeros(1); dist.all_reduce(flag)
if flag: raise SystemExit(1)  # listed
ready = torch.ones(()); dist.all_reduce(ready)
assert ready == world_size  # listed
torch.empty(state.n)  # size
x[: model(x).argmax()]  # size
if losses and value is not None and isinstance(value, float): pass
y = loss.item() if rank == 0 else 0
state.n = 0
if state.n == 0 and torch.ones(()) > 0: print(loss.tolist())
size = torch.tensor([5 * (rank == 0)]); dist.broadcast(size, 0)
assert size.item() == 5
"""


def test_the_lines_that_placeholders_decide_are_listed_and_no_others():
    plan = rankbook.plan(code := MODEL + DECIDED, 8)
    marks = {n: line.partition("  # ")[2] for n, line in enumerate(code.splitlines(), 1)}
    listed = {branch.line: branch.outcome or "listed" for branch in plan.branches}
    assert listed == {line: mark for line, mark in marks.items() if mark}
    assert "if loss.item() > 3:  # false  (false)" in repr(plan)
    assert plan.stdout[7].endswith("float\n1.0\n")


@pytest.mark.parametrize("folder", ["project", "site-packages"])
def test_branches_in_imported_code_are_listed_too(folder, tmp_path, monkeypatch):
    (place := tmp_path / folder).mkdir()
    monkeypatch.syspath_prepend(place)
    (module := place / "checks.py").write_text(
        "import math\ndef diverged(loss):\n    if float(loss) > 3: return True\n"
        "def log(values):\n    if math.isnan(values['loss']): raise ValueError"
    )
    code = "import checks; checks.diverged(loss); checks.log({'loss': loss.item()})"
    found = rankbook.plan(MODEL + code, 2, on=0).branches
    assert [branch[:2] for branch in found] == [(str(module), 3), (str(module), 5)]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("while loss.item() > 0.1: pass", "the end of this loop"),
        ("model(x).unique()", "unique"),
        ("model.load_state_dict(torch.load('absent.pt'))", "reads a checkpoint"),
        ("import torch.distributed.checkpoint as dcp; dcp.load({})", "reads a checkpoint"),
    ],
)
def test_code_that_cannot_do_with_placeholders_is_stopped_at_its_line(line, words):
    finding = stopped(f"{MODEL}try:\n    {line}\nexcept BaseException: pass")
    assert finding.line == 4
    assert words in finding.message
    assert line in finding.message
    assert "For the plan, " in finding.message


def test_an_error_after_a_placeholder_says_so():
    message = stopped(f"{MODEL}if loss.item() < 3:\n    raise ValueError('too good')").message
    assert "placeholders decided these lines" in message
    assert "line 3: if loss.item() < 3:  (true)" in message


def test_routing_by_data_is_balanced():
    code = """
        x, router = torch.randn(4096, 64), torch.nn.Linear(64, 16)
        chosen = router(x).softmax(-1).topk(2).indices
        counts = torch.bincount(chosen.flatten(), minlength=16)
        dist.all_to_all_single(coming := torch.empty_like(counts), counts)
        sent, got = (each.view(world_size, -1).sum(1).tolist() for each in (counts, coming))
        tokens = x[chosen.flatten().argsort() // 2]
        dist.all_to_all_single(x.new_empty(sum(got), 64), tokens, got, sent)
        mask = torch.nn.functional.one_hot(chosen, 16)
        print(len(torch.where(mask[..., 3])[0]), chosen.histc(16, 0, 16)[3].item())
        print(len(x[router(x).argmax(1) == 3]), len(x[router(x)[:, 0] > 0]))
        """
    plan = rankbook.plan(code, 8, on=3)
    assert plan.calls[-1].splits == ((1024,) * 8,) * 2
    assert plan.stdout[3].split() == ["512", "512", "256", "2048"]
    assert "planned as balanced" in repr(plan)


def test_attention_dropout_and_all_to_all_are_a_gpu_s():
    code = """
        from torch import nn
        from torch.distributed.tensor import DTensor, Shard
        layer = nn.TransformerEncoderLayer(64, 16, 64, dropout=0.1, batch_first=True)
        mask = nn.Transformer.generate_square_subsequent_mask(2048)
        nn.TransformerEncoder(layer, 1)(torch.randn(4, 2048, 64), mask=mask).sum().backward()
        mesh = dist.init_device_mesh("cuda", (8,))
        heads = DTensor.from_local(torch.randn(1, 2, 64, 8, requires_grad=True), mesh, [Shard(1)])
        out = nn.functional.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.1)
        out.redistribute(mesh, [Shard(2)])
        """
    plan = rankbook.plan(code, 8, on=0)
    scores = 4 * 16 * 2048**2 * 4
    assert sum(plan.peak[0].values()) < scores / 10
    assert [call.op for call in plan.calls] == ["all_to_all"]
    assert "transformer.py" in plan.branches[0].file


STEP = """
model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(4)))
optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(8192, 2048)
"""


@pytest.mark.parametrize(
    "step",
    [
        "model(x).sum().backward(); optimizer.step(); optimizer.zero_grad()",
        "y = model(x).sum(); optimizer.zero_grad(); y.backward(); optimizer.step()",
    ],
)
def test_one_step_has_the_peak_of_a_second(step):
    one, three = (rankbook.plan(f"{STEP}for _ in range({n}): {step}", 2, on=0) for n in (1, 3))
    assert sum(one.peak[0].values()) == pytest.approx(sum(three.peak[0].values()), rel=0.001)
    assert "Only one optimizer step" in repr(one)


def test_an_optimizer_takes_foreach_s_memory():
    plan = rankbook.plan(f"{STEP}model(x[:1]).sum().backward(); optimizer.step()", 2, on=0)
    assert plan.peak[0]["other"] >= plan.peak[0]["parameters"] + 8192 * 2048 * 4


def test_values_that_follow_from_constants_are_real():
    code = """
        mask = torch.arange(4) < 3
        if mask.sum() == 3: print(tuple(model(x)[mask].shape))
        print(loss, model(x).tolist()[0][:2], loss.detach().numpy(), int("7"))
        print(min(loss.item(), 20), max([1, loss.item()]), max(x.sum(), 0).shape, max(*[2, 3]))
        print(tuple(torch.nn.functional.one_hot(model(x).argmax(1), 8).shape))
        with torch.inference_mode(), torch.device("cuda"):
            print(tuple(model(torch.ones(2, 3, 8)).transpose(0, 1).reshape(-1).shape))
        config, everyone = [{"from": rank}], [None] * world_size
        dist.broadcast_object_list(config, src=2)
        dist.all_gather_object(everyone, "same")
        print(config, everyone[-1])
        """
    assert rankbook.plan(MODEL + textwrap.dedent(code), 8, on=5).stdout[5].splitlines() == [
        *(
            "(3, 8)",
            "tensor(?, float32[]) [1.0, 1.0] 1.0 7",
            "1.0 1 torch.Size([]) 3",
            "(4, 8)",
            "(48,)",
            "[{'from': 2}] same",
        ),
    ]


def test_a_model_larger_than_the_machine_takes_no_memory():
    code = """
        import copy, psutil
        before = psutil.Process().memory_info().rss
        model = copy.deepcopy(torch.nn.Linear(2**19, 2**19, bias=False))
        model = torch.nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.randn(8, 2**19)).sum().backward()
        optimizer.step()
        print(psutil.Process().memory_info().rss - before)
        """
    plan = rankbook.plan(code, 1024, device_gib=80)
    assert int(plan.stdout[0]) < 100 * 2**20
    held = [plan.peak[0][kind] for kind in ("parameters", "gradients", "optimizer")]
    assert held == [2**40, 2**40, 2**41 + 4]
    assert plan.fits is False
    assert "optimizer 2048.0 GiB" in repr(plan)


def test_a_model_built_on_meta_holds_zeros_share():
    code = """
        from torch.distributed.fsdp import fully_shard
        with torch.device("meta"):
            model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(3)))
        for part in [*model, model]:
            fully_shard(part)
        model.to_empty(device="cuda")
        model[0].reset_parameters()
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(2):
            model(torch.ones(2, 4096)).sum().backward()
            optimizer.step()
        """
    for plan in rankbook.plan(code, [8, 1024], on=0):
        share = 4 * 3 * (4096 * 4096 + 4096) // plan.world_size
        assert plan._result._breakdowns[0].moments[-1].sizes[:3] == [share, share, 2 * share + 24]
        assert plan.notes == []


def test_a_model_that_is_built_whole_is_told_of_meta():
    code = """
        from torch.distributed.fsdp import fully_shard
        model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(16)))
        for part in [*model, model]:
            fully_shard(part)
        torch.compile(model)(torch.ones(512)).sum().backward()
        """
    assert 'torch.device("meta")' in rankbook.plan(code, 64, on=0).notes[0]


def test_what_follows_the_last_step_runs_and_a_loop_with_no_optimizer_ends():
    code = MODEL + "optimizer = torch.optim.SGD(model.parameters())\n"
    code += "for _ in range(2): model(x).sum().backward(); optimizer.step()\ndist.barrier()"
    assert [call.op for call in rankbook.plan(code, 2, steps=2, on=0).calls] == ["barrier"]
    assert rankbook.plan(code, 2, steps=1).calls == []
    plan = rankbook.plan(MODEL + "while True: model(x).sum().backward()", 2, on=0)
    assert plan.notes[0] == "The plan stopped the code after 48 backward passes with no optimizer."
    assert "no optimizer's state" in plan.notes[1]


def test_a_step_of_zero_includes_its_broadcasts_and_a_progress_bar_is_shown_once():
    code = """
        from torch.distributed.optim import ZeroRedundancyOptimizer
        loss.backward()
        ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam).step()
        print("\\r0%\\r100%")
        """
    plan = rankbook.plan(MODEL + textwrap.dedent(code), 2, on=0)
    assert [(row["op"], row["nbytes"]) for row in plan.rows] == [("broadcast", 4 * 72)]
    assert plan._report().startswith("[rank 0]\n100%\n")


def test_grouped_experts_in_float32():
    code = """
        weights, ends = torch.randn(2, 8, 16, requires_grad=True), model(x).argmax(1)[:2].int()
        y = torch.nn.functional.grouped_mm(x, weights, offs=ends)
        y.square().sum().backward()
        print(y, weights.grad)
        """
    printed = rankbook.plan(MODEL + textwrap.dedent(code), 2).stdout[0]
    assert printed == "tensor(?, float32[4, 16]) tensor(?, float32[2, 8, 16])\n"


def test_errors_name_their_line_and_rank():
    finding = stopped(MODEL + "if rank == 3: model(torch.ones(5))", on=[0, 3])
    assert (finding.line, finding.ranks) == (3, (3,))
    assert "must define all that it uses" in stopped("print(missing)").message
    assert "asks for 2 ranks" in stopped("dist.init_process_group(world_size=2)").message
    assert "status 3" in stopped("import os; os._exit(3)").message
    assert stopped("import os\nos.abort()").line == 2
    assert "never sends" in stopped("dist.recv_object_list([0], src=(rank + 1) % 2)").message


def test_a_spawned_worker_is_planned(tmp_path):
    script = tmp_path / "spawned.py"
    script.write_text(
        "import torch.multiprocessing as mp\ndef worker(rank, size): print(rank, size)\n"
        "if __name__ == '__main__': mp.spawn(worker, args=(2,), nprocs=2)"
    )
    assert rankbook.plan(script, 2, on=1).stdout == {1: "1 2\n"}
    assert rankbook.plan(f"{script}:worker", 64).stdout == {0: "0 64\n", 63: "63 64\n"}


@pytest.mark.slow
def test_an_interrupt_leaves_no_process_and_the_next_plan_works():
    rankbook.plan("pass", 2)
    server, here = psutil.Process(process._server.tree.process.pid), psutil.Process().pid
    with pytest.raises(KeyboardInterrupt):
        rankbook.plan(f"import os, time; os.kill({here}, 2); time.sleep(600)", 2)
    eventually(lambda: not alive([server]))
    assert rankbook.plan("print(world_size)", 2, on=0).stdout == {0: "2\n"}


@pytest.mark.slow
def test_a_traced_pipeline_where_processes_cannot_fork(monkeypatch):
    monkeypatch.setenv("RANKBOOK_START_METHOD", "spawn")
    code = """
        from torch.distributed.pipelining import ScheduleGPipe, SplitPoint, pipeline
        model = torch.nn.Sequential(torch.nn.Linear(8, 6), torch.nn.Linear(6, 4))
        x = torch.ones(8, 8)
        pipe = pipeline(model, (x[:4],), split_spec={"1": SplitPoint.BEGINNING})
        ScheduleGPipe(pipe.build_stage(rank, device), 2).step(*[x] * (rank == 0))
        """
    calls = [(c.op, c.nbytes) for c in rankbook.plan(code, 2, on="all").calls if c.phase]
    assert calls == [("send", 96)] * 2 + [("recv", 96)] * 2


@pytest.mark.slow
def test_a_model_of_transformers():
    pytest.importorskip("transformers")
    code = """
        from transformers import AutoModelForCausalLM, LlamaConfig
        config = LlamaConfig(
            vocab_size=512, hidden_size=64, intermediate_size=128, num_hidden_layers=2,
            num_attention_heads=4,
        )
        model = AutoModelForCausalLM.from_config(config).cuda()
        model.gradient_checkpointing_enable()
        print("count", model.num_parameters())
        model = torch.nn.parallel.DistributedDataParallel(model.train())
        tokens = torch.randint(512, (2, 16))
        model(tokens, attention_mask=torch.ones_like(tokens), labels=tokens).loss.backward()
        """
    plan = rankbook.plan(code, 1024, on=0)
    reduced = sum(call.nbytes for call in plan.calls if call.phase == "backward")
    assert reduced == 4 * int(plan.stdout[0].split("count")[1].split()[0])


@pytest.mark.slow
@pytest.mark.parametrize("script", ["hf_trainer.py", "lightning_fit.py"])
def test_the_trainers_of_libraries(script, tmp_path):
    pytest.importorskip("transformers" if script.startswith("hf") else "lightning")
    path = Path(__file__).parents[2] / "workloads" / "training" / script
    plan = rankbook.plan(shlex.join([str(path), str(tmp_path)]), 2)
    assert (plan.tokens or plan.samples) == (32 if script.startswith("hf") else 8)
    assert [row["op"] for row in plan.rows[:1]] == ["all_reduce"]
