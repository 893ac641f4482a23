"""What is measured. A section is a generator of the readings of one round."""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from contenders import Ipyparallel, JupyterDistributed, Plain, Rankbook, torchrun
from readings import TURNS, Reading, in_turns
from watching import calls, queue, record, steps, timeline

LLAMA_PARAMETERS = {"8": 8_030_261_248, "70": 70_553_706_496}
RANK_COUNTS = 2, 4, 8, 16, 32
ALL_REDUCE = "x = torch.ones(4); dist.all_reduce(x); assert x[0] == dist.get_world_size()"
DDP = """
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1000, 1000))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
batch = torch.randn(32, 1000)
def step():
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
step()
"""


def _in_turn(ranks, measure, contenders=(Rankbook, JupyterDistributed, Ipyparallel), **options):
    """For each number that `measure` returns, its value by contender."""
    results = {}
    for contender in contenders:
        with contender(ranks, **options) as kernel:
            results[kernel.name] = measure(kernel)
    return [dict(zip(results, each, strict=True)) for each in zip(*results.values(), strict=True)]


def _basics(kernel):
    return kernel.since_launch(ALL_REDUCE), kernel.empty_cell_ms(), kernel.pss_mib()


def four():
    """Start, empty cell and pull at 4 ranks, against both peers."""

    def measure(kernel):
        start, cell = kernel.since_launch(ALL_REDUCE), kernel.empty_cell_ms()
        if isinstance(kernel, JupyterDistributed):
            return start, cell, None
        kernel.on_ranks("big = torch.rand(2**24)")
        kernel.run("import torch")
        return start, cell, min(kernel.run("assert len(lab['big']) == 4") for _ in range(2))

    start, cell, pull = _in_turn(4, measure)
    del pull[JupyterDistributed.name]
    yield Reading("kernel launch to first all_reduce, 4 ranks", "s", start, 0.6)
    yield Reading("empty cell, 4 ranks", "ms", cell, 1)
    yield Reading("pulling 64 MiB from each of 4 ranks", "s", pull, 1)


def eight():
    """Start, empty cell and memory at 8 ranks, against both peers."""
    start, cell, memory = _in_turn(8, _basics)
    yield Reading("kernel launch to first all_reduce, 8 ranks", "s", start, 0.45)
    yield Reading("empty cell, 8 ranks", "ms", cell, 1)
    yield Reading("memory (PSS) of all processes, 8 ranks", "MiB", memory, 0.5)


def ddp():
    """Kernel launch to the first DDP step."""
    contenders, preload = (Rankbook, JupyterDistributed), ["torch._dynamo"]
    (start,) = _in_turn(4, lambda kernel: [kernel.since_launch(DDP)], contenders, preload=preload)
    yield Reading("kernel launch to first DDP step, 4 ranks", "s", start, 0.7)


def _import_seconds(modules):
    code = f"import time; t = time.time(); import {modules}; print(time.time() - t)"
    return float(subprocess.check_output([sys.executable, "-c", code]))


def lab():
    """One lab of 4 ranks against itself: start, empty cell, idling, restart and the explorer."""

    class Timed(Rankbook):
        def start(self):
            self.seconds = self.run("import rankbook\nlab = rankbook.start(4, device='cpu')")

    importing = _import_seconds("torch.distributed")
    # What any lab must import before its first rank can exist.
    floor = _import_seconds("torch.distributed, ipyparallel.engine.app, ipyparallel.controller.app")
    with Timed(4) as kernel:
        ready = {"rankbook": kernel.seconds, "import torch.distributed": importing}
        yield Reading("4 ranks ready", "s", ready, 1.2, beside={"imports": floor / importing})
        with Plain(0) as plain:
            kernels = {"rankbook": kernel, "a plain kernel": plain}
            cells = in_turns(kernels, lambda name: kernels[name].empty_cell_ms())
        yield Reading("empty cell, 4 ranks", "ms", cells, 2)
        cell = cells["rankbook"]
        time.sleep(1)
        used, began = kernel.cpu_seconds(), time.perf_counter()
        time.sleep(5)
        share = 100 * (kernel.cpu_seconds() - used) / (time.perf_counter() - began)
        yield Reading("an idle lab of 4 ranks, kernel included", "% of a core", {"idle": share}, 2)
        restart = {"restart": kernel.run("lab.restart()"), "first start": kernel.seconds}
        yield Reading("lab.restart(), 4 ranks", "s", restart, 0.3)
        explorer = {"explorer": _explorer_ms(kernel), "empty cell": cell}
        yield Reading("explorer change to figure sent, 4 ranks", "ms", explorer, 5)


def _explorer_ms(kernel):
    """Chooses each op in turn with the message that a browser would send."""
    kernel.run("explorer = rankbook.explore(); menu = explorer._controls['op']")
    menu, figure, count = kernel.value(
        "[menu.model_id, explorer._inner['figure'].model_id, len(menu.options)]"
    )
    client, seconds = kernel.client, []
    for index in 2 * list(range(count)):
        data = {"method": "update", "state": {"index": index}, "buffer_paths": []}
        began = time.perf_counter()
        client.shell_channel.send(client.session.msg("comm_msg", {"comm_id": menu, "data": data}))
        while client.get_iopub_msg(timeout=120)["content"].get("comm_id") != figure:
            pass
        seconds.append(time.perf_counter() - began)
        kernel.run("assert explorer._outcome.ok, explorer._message")
    return 1000 * statistics.median(seconds[count:])


def ranks():
    """Start, empty cell and memory from 2 to 32 ranks."""
    results = {}
    for count in RANK_COUNTS:
        with Rankbook(count) as kernel:
            results[count] = _basics(kernel)
    for column, (measure, unit) in enumerate([("start", "s"), ("cell", "ms"), ("memory", "MiB")]):
        for few, many in pairwise(results):
            values = {f"{count} ranks": results[count][column] for count in (many, few)}
            yield Reading(f"{measure}, {few} to {many} ranks", unit, values, 2)


def seeds():
    """Start and memory of 4 ranks with two hash seeds, and with one for each, against one seed."""
    results = {}
    for name, value in (("two", ""), ("one for each", "random"), ("one", "0")):
        with Rankbook(4, env={"PYTHONHASHSEED": value}) as kernel:
            results[name] = kernel.since_launch(ALL_REDUCE), kernel.pss_mib()
    for column, (measure, unit) in enumerate([("start", "s"), ("memory", "MiB")]):
        for name in ("two", "one for each"):
            values = {each: results[each][column] for each in (name, "one")}
            yield Reading(f"{measure}, hash seeds: {name}", unit, values)


def tenfold():
    """Ten times the calls, the text and the tensor, at 2 ranks."""
    # The code, the amount, and an amount that reaches rankbook's limit on what it keeps.
    cases = {
        "calls": ("%%px\nfor _ in range({}): dist.all_reduce(x)", 3_000, 10_000),
        "printed text": ("%%px\nfor _ in range({}): print(99 * 'x')", 30_000, 30_000),
        "tensor of a call under --show": ("%%px --show\ndist.all_reduce(big[:{}])", 2**22, 2**22),
    }
    with Rankbook(2) as kernel:
        kernel.on_ranks("x, big = torch.zeros(4), torch.ones(10 * 2**22)")
        for measure, (code, amount, limit) in cases.items():
            # The notebook keeps the last cell's result while the next one arrives.
            kernel.run(code.format(limit))
            _, full = kernel.seconds_and_peak_mib(code.format(limit))
            more, peak = kernel.seconds_and_peak_mib(code.format(10 * amount))
            once, _ = kernel.seconds_and_peak_mib(code.format(amount))
            yield Reading(f"ten times the {measure}: time", "s", {"10×": more, "1×": once}, 10)
            # The 5% is the allocator's slack.
            memory = {"10×": peak, "at the limit": full}
            yield Reading(f"ten times the {measure}: peak memory", "MiB", memory, 1.05)


def sweep():
    """lab.sweep against a plain loop under torchrun, at 2 ranks."""
    sizes = [1024, 2**20, 2**24]
    with Rankbook(2) as kernel, torchrun(Path(__file__).with_name("plain_loop.py")) as job:
        for size in sizes:
            turns = {"sweep": [], "torchrun": []}
            for _ in range(TURNS):
                print(size, file=job.stdin, flush=True)
                turns["torchrun"].append(float(job.stdout.readline()))
                turns["sweep"].append(kernel.value(f"lab.sweep(sizes={size}).rows[0].time"))
            values = {name: 1e6 * statistics.median(each) for name, each in turns.items()}
            yield Reading(f"all_reduce of {size // 1024:,} KiB", "µs", values, 1.25, at_least=0.8)


def explain():
    """`rankbook explain` on a generated hang, recorded and as flight-recorder dumps."""
    sys.path.append(str(Path(__file__).parents[1] / "features" / "recording"))
    import generated

    def cost(write, ranks, calls):
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder), ranks, calls, skipping=ranks // 3)
            began = time.perf_counter()
            command = [sys.executable, "-m", "rankbook", "explain", folder]
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
                text = process.stdout.read()
                usage = os.wait4(process.pid, 0)[2]
            assert "Hang at" in text, text
            assert f"Rank {ranks // 3} " in text, text
            return time.perf_counter() - began, usage.ru_maxrss / 1024

    for kind, write in {"recording": generated.recording, "dumps": generated.dumps}.items():
        whole = cost(write, 1024, 2000)
        yield Reading(f"{kind}, 1,024 ranks of 2,000 calls", "s", {"time": whole[0]}, 30)
        yield Reading(
            f"{kind}, 1,024 ranks of 2,000 calls: peak", "MiB", {"memory": whole[1]}, 2048
        )
        for what, less in {
            "ranks": cost(write, 102, 2000),
            "calls": cost(write, 1024, 200),
        }.items():
            for n, (measure, unit) in enumerate([("time", "s"), ("peak memory", "MiB")]):
                values = {"10×": whole[n], "1×": less[n]}
                yield Reading(f"{kind}, ten times the {what}: {measure}", unit, values, 10)


STUCK = """
import ctypes, sys, torch, torch.distributed as dist
ctypes.CDLL(None).prctl(0x59616D61, int(sys.argv[1]))  # PR_SET_PTRACER, for Ubuntu.
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
loss = model(torch.ones(4)).sum()
print("ready\\n", end="", flush=True)
dist.recv(torch.ones(1), 0) if dist.get_rank() == 5 else loss.backward()
"""


def live():
    """`rankbook explain --pid` on 8 stuck ranks under torchrun, of which 7 wait inside DDP."""
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "stuck.py")).write_text(STUCK)
        launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=8"]
        launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
        with subprocess.Popen([*launch, script, str(os.getpid())], **pipes) as job:
            try:
                assert [job.stdout.readline() for _ in range(8)] == ["ready\n"] * 8
                command = [sys.executable, "-m", "rankbook", "explain", "--seconds=3"]
                for _ in range(3):
                    began = time.perf_counter()
                    text = subprocess.run(
                        [*command, f"--pid={job.pid}"], check=False, **pipes
                    ).stdout
                    seconds = time.perf_counter() - began - 3
                    assert "ranks 0–4, 6, 7   wait in DDP's gradient all_reduce" in text, text
                    yield Reading("beyond 3 s of sampling", "s", {"time": seconds}, 5)
            finally:
                job.terminate()


def plan():
    """Llama 3's shapes under FSDP2, planned at 1,024 ranks by a new process."""
    here = Path(__file__).parent
    for size in ("8", "70"):
        command = [sys.executable, str(here / "planning.py"), f"{here / 'llama.py'} {size}"]
        seconds, mib, held, flops = json.loads(subprocess.check_output(command))
        most = 1024 if size == "8" else 2048
        yield Reading(f"{size}B: memory of all processes", "MiB", {"rankbook": mib}, most)
        if size == "8":
            yield Reading("8B: time", "s", {"rankbook": seconds}, 30)
        # The rule leaves out attention, and counts the embedding, which is only looked up.
        values = {"plan": flops / 1e12, "6ND": 6 * LLAMA_PARAMETERS[size] * 4096 / 1e12}
        yield Reading(f"{size}B: a rank's step", "TFLOP", values, 1.1, at_least=1)
        # Ψ parameters with Adam in float32 take 4Ψ/N, 4Ψ/N and 8Ψ/N bytes in ZeRO's third stage.
        # FSDP2 pads a tensor whose rows the ranks do not divide, as the vocabulary's.
        for kind, factor in (("parameters", 4), ("gradients", 4), ("optimizer", 8)):
            formula = factor * LLAMA_PARAMETERS[size] / 1024
            values = {"plan": held[kind] / 2**20, "ZeRO's formula": formula / 2**20}
            yield Reading(f"{size}B: {kind} of a rank", "MiB", values, 1.01, at_least=1)


GPT2_MODULE = "transformers.models.gpt2.modeling_gpt2"
GPT2 = """
from torch.distributed.fsdp import fully_shard
from transformers import GPT2Config, GPT2LMHeadModel
torch.manual_seed(0)
rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], {rate})
sizes = dict(vocab_size=2000, n_positions=128, n_embd=128, n_layer=4, n_head=4)
model = GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, **sizes, **rates))
{wrap}
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for tokens in torch.randint(2000, (5, 8, 128)).chunk(world_size, 1)[rank]:
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


# An audit's first start or restart of its second lab is the reference run's start.
TIMED_STARTS = """
import time
from rankbook._features.audit.runs.reference import _SecondLab
starts = []
def timed(method):
    def timing(*args):
        began = time.perf_counter()
        method(*args)
        starts.append(time.perf_counter() - began)
    return timing
_SecondLab.__init__, _SecondLab.restart = timed(_SecondLab.__init__), timed(_SecondLab.restart)
"""
SMALL_LOOP = """
for batch in torch.randn(5, 16, 8):
    model(batch.chunk(world_size)[rank]).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def audit():
    """An audit of 5 steps of GPT-2 with 1.1 million parameters at 2 ranks, and ten in one lab."""
    wraps = {
        "DDP": "model = torch.nn.parallel.DistributedDataParallel(model)",
        "FSDP2": "for part in [*model.transformer.h, model]: fully_shard(part)",
    }
    preload, audited = ["torch._dynamo", GPT2_MODULE], "lab.run(code, audit=True).audit_outcome"
    for rate, (name, wrap) in itertools.product((0.0, 0.1), wraps.items()):
        turns = []
        with Rankbook(2, preload=preload) as kernel:
            kernel.run(f"code = {GPT2.format(wrap=wrap, rate=rate)!r}\n{TIMED_STARTS}")
            for _ in range(5):
                kernel.run("lab.restart(); starts.clear()")
                plain = kernel.run("lab.run(code)")
                kernel.run("lab.restart()")
                seconds = kernel.run(f"assert {audited} == 'match'")
                turns.append((seconds - kernel.value("starts[0]"), plain))
        seconds, plain = map(statistics.median, zip(*turns, strict=True))
        values = {"audit, less the reference run's start": seconds, "plain": plain}
        how = ", with dropout" * bool(rate)
        yield Reading(f"5 steps under {name}{how}", "s", values, 6 if rate else 4)
    with Rankbook(2, preload=preload[:1]) as kernel:
        make = "torch.manual_seed(0); model = torch.nn.Linear(8, 4); " + wraps["DDP"]
        make += "; optimizer = torch.optim.Adam(model.parameters())"
        kernel.run(f"code = {SMALL_LOOP!r}; lab.run({make!r})")
        first, second, *_, tenth = (kernel.run(f"assert {audited} == 'match'") for _ in range(10))
    yield Reading("The tenth audit of a small loop", "s", {"tenth": tenth, "first": first}, 2)
    # The first also starts the reference run.
    yield Reading("The same, beside the second", "s", {"tenth": tenth, "second": second}, 2)


# These time one start against another, which no turns can steady.
ROUNDS = {"lab": 3, "seeds": 3}
SECTIONS = {
    section.__name__: section
    for section in (
        *(four, eight, ddp, lab, calls, steps, timeline, queue, ranks, seeds),
        *(tenfold, sweep, record, explain, live, plan, audit),
    )
}
