"""Unchanged code is planned, and code that needs values is stopped at its line."""

import py_compile
import textwrap

import psutil
import pytest
from helpers import alive, eventually

import rankbook
from rankbook._features.plan import process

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
    assert plan.stdout[9].count("torch.bfloat16 ? ? ? ?\n") == 3
    assert (tmp_path / "kept.pt").read_text() == "the user's checkpoint"
    assert "No checkpoint was written" in repr(plan)
    assert "NaN" not in repr(plan)
    assert "stopped the code after 3 optimizer steps" in repr(plan)
    buckets = [call.nbytes for call in plan.calls if call.parameters]
    assert buckets == [4 * (112 + 8 + 1450)] * 3
    assert {call.members for call in plan.calls} == {tuple(range(64))}


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("if loss.item() > 3: pass", "a condition"),
        ("if float(loss) / 2 > 3: pass", "a condition"),
        ("while loss > 3: pass", "a condition"),
        ("assert x.sum().item()", "a condition"),
        ("if __import__('math').isnan(loss.item()): pass", "a condition"),
        ("import math; y = 1 if math.exp(loss) > 3 else 2", "a condition"),
        ("import numpy as np; y = 1 if np.mean([loss.item()]) > 3 else 2", "a condition"),
        ("if torch.tensor(loss.item()) > 3: pass", "a condition"),
        ("y = torch.ones(1); dist.all_reduce(y); z = 1 if y else 2", "a condition"),
        ("x[model(x).argmax(1) == 1]", "indexing by a mask"),
        ("torch.where(model(x) > 0)", "nonzero"),
        ("x[: model(x).argmax()]", "a size"),
        ("torch.empty(loss.long().item())", "a size"),
        ("model.load_state_dict(torch.load('absent.pt'))", "reads a checkpoint"),
        ("import torch.distributed.checkpoint as dcp; dcp.load({})", "reads a checkpoint"),
    ],
)
def test_code_that_needs_values_is_stopped_at_its_line(line, words):
    finding = stopped(f"{MODEL}try:\n    {line}\nexcept BaseException: pass")
    assert finding.line == 4
    assert words in finding.message
    assert line in finding.message
    assert "For the plan, " in finding.message


@pytest.mark.parametrize("value", ["float(loss)", "float(loss.item())", "power(loss.item())"])
def test_a_condition_in_an_imported_module_is_stopped_too(value, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    source = f"from math import exp as power\ndef check(loss):\n    if {value} > 3: pass"
    (module := tmp_path / "checks.py").write_text(source)
    py_compile.compile(module)
    finding = stopped(f"{MODEL}import checks; checks.check(loss)")
    assert (finding.file, finding.line, "a condition" in finding.message) == (str(module), 3, True)


def test_the_plan_says_where_a_value_became_nan(tmp_path, monkeypatch):
    (installed := tmp_path / "site-packages").mkdir()
    monkeypatch.syspath_prepend(installed)
    (installed / "trainer.py").write_text("def diverged(loss):\n    return float(loss) > 3")
    code = """\
        import trainer; trainer.diverged(loss); trainer.diverged(torch.ones(()))
        kept = [*map(float, [loss.item()])]
        print(float(loss), f"{loss:.2f}", x * loss.item(), trainer.diverged(torch.tensor(4)))
        """
    plan = rankbook.plan(MODEL + textwrap.dedent(code), 2)
    in_library, in_cell = plan.notes
    assert ("trainer.py" in in_library, "line 4" in in_cell) == (True, True)
    assert plan.stdout[0].endswith("True\n")


def test_routing_by_data_is_stopped_at_its_line():
    code = """
        counts = torch.bincount(model(x).argmax(1), minlength=8)
        dist.all_to_all_single(x, x, None, model(x)[0].long().tolist())
        """
    for line in textwrap.dedent(code).split("\n")[1:3]:
        finding = stopped(MODEL + line)
        assert (finding.line, "fixed capacity" in finding.message) == (3, True)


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
            "tensor(?, float32[]) [?, ?] ? 7",
            "? ? torch.Size([]) 3",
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


@pytest.mark.broad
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
    for plan in rankbook.plan(code, [8, 1024]):
        share = 4 * 3 * (4096 * 4096 + 4096) // plan.world_size
        assert plan._result._breakdowns[0].moments[-1].sizes[:3] == [share, share, 2 * share + 24]
        assert plan.notes == []


@pytest.mark.broad
def test_a_model_that_is_built_whole_is_told_of_meta():
    code = """
        from torch.distributed.fsdp import fully_shard
        model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(16)))
        for part in [*model, model]:
            fully_shard(part)
        torch.compile(model)(torch.ones(512)).sum().backward()
        """
    assert 'torch.device("meta")' in rankbook.plan(code, 64).notes[0]


@pytest.mark.broad
def test_what_follows_the_last_step_runs_and_a_loop_with_no_optimizer_ends():
    code = MODEL + "optimizer = torch.optim.SGD(model.parameters())\n"
    code += "for _ in range(2): model(x).sum().backward(); optimizer.step()\ndist.barrier()"
    assert [call.op for call in rankbook.plan(code, 2, steps=2).calls] == ["barrier"]
    assert rankbook.plan(code, 2, steps=1).calls == []
    plan = rankbook.plan(MODEL + "while True: model(x).sum().backward()", 2)
    assert plan.notes == ["The plan stopped the code after 48 backward passes with no optimizer."]


def test_a_step_of_zero_includes_its_broadcasts_and_a_progress_bar_is_shown_once():
    code = """
        from torch.distributed.optim import ZeroRedundancyOptimizer
        loss.backward()
        ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam).step()
        print("\\r0%\\r100%")
        """
    plan = rankbook.plan(MODEL + textwrap.dedent(code), 2)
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


@pytest.mark.broad
def test_errors_name_their_line_and_rank():
    finding = stopped(MODEL + "if rank == 3: model(torch.ones(5))", on=[0, 3])
    assert (finding.line, finding.ranks) == (3, (3,))
    assert "must define all that it uses" in stopped("print(missing)").message
    assert "asks for 2 ranks" in stopped("dist.init_process_group(world_size=2)").message
    assert "status 3" in stopped("import os; os._exit(3)").message
    assert stopped("import os\nos.abort()").line == 2
    assert "never sends" in stopped("dist.recv_object_list([0], src=(rank + 1) % 2)").message


@pytest.mark.broad
def test_a_spawned_worker_is_planned(tmp_path):
    script = tmp_path / "spawned.py"
    script.write_text(
        "import torch.multiprocessing as mp\ndef worker(rank, size): print(rank, size)\n"
        "if __name__ == '__main__': mp.spawn(worker, args=(2,), nprocs=2)"
    )
    assert rankbook.plan(script, 2, on=1).stdout == {1: "1 2\n"}
    assert rankbook.plan(f"{script}:worker", 64).stdout == {0: "0 64\n"}


@pytest.mark.slow
def test_an_interrupt_leaves_no_process_and_the_next_plan_works():
    rankbook.plan("pass", 2)
    server, here = psutil.Process(process._server.tree.process.pid), psutil.Process().pid
    with pytest.raises(KeyboardInterrupt):
        rankbook.plan(f"import os, time; os.kill({here}, 2); time.sleep(600)", 2)
    eventually(lambda: not alive([server]))
    assert rankbook.plan("print(world_size)", 2).stdout == {0: "2\n"}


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
    plan = rankbook.plan(code, 1024)
    reduced = sum(call.nbytes for call in plan.calls if call.phase == "backward")
    assert reduced == 4 * int(plan.stdout[0].split("count")[1].split()[0])
