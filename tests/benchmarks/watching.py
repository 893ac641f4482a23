"""What watching and recording cost, beside torch's own aids. Everything runs on 2 ranks."""

import contextlib
import shutil
import statistics
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from contenders import torchrun
from readings import TURNS, Reading, in_turns

import rankbook
from rankbook._core.ops import OPS

TIMED = """
import statistics, time
def timed(function, count, now=time.perf_counter):
    seconds = []
    dist.barrier()
    for _ in range(count):
        began = now()
        function()
        seconds.append(now() - began)
    return sorted(seconds)
def low(function, count):
    return 1e6 * timed(function, count)[count // 10]
def mean(function, count):
    return 1e6 * statistics.mean(timed(function, count))
x = torch.zeros(4)
"""
STEPPER = """
def stepper(model, width):
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.001), torch.randn(32, width)
    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    step()
    return step
if dist.get_debug_level() != dist.DebugLevel.DETAIL:
    ddp = stepper(torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1000, 1000)), 1000)
"""
SHARDED = """
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel
layers, split = (torch.nn.Sequential(*(torch.nn.Linear(500, 500) for _ in range(4))) for _ in "ab")
for layer in [*layers, layers]:
    fully_shard(layer)
styles = {str(n): (parallel.ColwiseParallel, parallel.RowwiseParallel)[n % 2]() for n in range(4)}
mesh = dist.init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
parallel.parallelize_module(split, mesh, styles)
fsdp, tp, large = stepper(layers, 500), stepper(split, 500), torch.zeros(2**22)
"""
# The least that any watcher in Python can cost: it is handed each call, and only passes it on.
BARE_HOOK = """
from rankbook._rank.compat import dispatcher
below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
library = torch.library.Library("c10d", "IMPL")
for name in (name for name in dispatcher._OPERATORS if hasattr(torch.ops.c10d, name)):
    def hook(keys, *args, onward=dispatcher.Operator(name).redispatch):
        return onward(keys & below, *args)
    library.impl(name, hook, "BackendSelect", with_keyset=True)
"""
# A hook that only reads what the guard and the NaN check need, and takes the guard's file lock on
# one rank. It compares nothing, records nothing, and no stop could end its waits.
READS_ALONE = """
import fcntl, tempfile
from rankbook._rank import stacks
from rankbook._rank.compat import dispatcher, tensors
lock = tempfile.TemporaryFile()
def reading(request):
    stacks.read(request.caller), hash((*map(tensors.traits, request.inputs + request.outputs),))
    for tensor in request.inputs:
        tensor.tolist()
    if rank == 0:
        fcntl.lockf(lock, fcntl.LOCK_EX), fcntl.lockf(lock, fcntl.LOCK_UN)
    request.forward(request.group)
dispatcher.install(reading, lambda awaited, timeout, wait: wait(), lambda *_: None)
"""
HOOKS = {"bare hook": BARE_HOOK, "reads alone": READS_ALONE}
# The median CPU time that a function spends in some stage of the watcher, on any thread.
PROFILE = """
import contextlib, threading
from unittest import mock
from rankbook._rank.recovery.waits import Waits
from rankbook._features.warnings.hazard.on_rank import Hazards
from rankbook._rank import stacks
from rankbook._rank.watch import guard, host_calls, recorder
def stage(parts, function, count):
    spent, totals = [], []
    def timing(inner):
        def outer(*args):
            began = time.thread_time()
            try:
                return inner(*args)
            finally:
                spent.append(time.thread_time() - began)
        return outer
    with contextlib.ExitStack() as stack:
        for owner, name in parts:
            stack.enter_context(mock.patch.object(owner, name, timing(getattr(owner, name))))
        for _ in range(count):
            spent.clear()
            function()
            totals.append(sum(spent))
    return 1e6 * statistics.median(totals)
def handing_over(waits=Waits(threading.Event())):
    waits.on_spare_thread(int)
"""
# Steps with and without the model's names are shuffled within a cell: the difference is less than
# the machine's drift, and less than that between odd and even steps.
NAMING = """
import random
from torch.autograd.function import BackwardCFunction
from rankbook._rank.watch import context
def naming(step, count):
    nowhere = None, None, None, None, (), None, ()
    ways = [(context.locate, BackwardCFunction.__init__), (lambda *_: nowhere, object.__init__)]
    seconds = [], []
    for way in [*random.Random(0).sample([0, 1] * count, 2 * count), 0]:
        context.locate, BackwardCFunction.__init__ = ways[way]
        began = time.perf_counter()
        step()
        seconds[way].append(time.perf_counter() - began)
    return [1e6 * statistics.mean(each) for each in seconds]
"""
# What a watched call has the device do. Done by hand, it is the least that watching can cost there.
DEVICE_WORK = """
def event():
    torch.cpu.Event(enable_timing=True).record()
def with_device_work(call):
    event(), torch.aminmax(x), call(), event(), torch.aminmax(x), event()
"""
STAGES = {
    "template": "[(recorder.Recorder, 'template')]",
    "record and warnings": "[(recorder.Recorder, 'start')]",
    "guard": "[(guard.Guard, 'claim')]",
    "buffers": "[(stacks, 'named_tensors'), (Hazards, '_watch'), (Hazards, '_unwatch')]",
    "futures": "[(Waits, 'relay'), (Waits, '_open'), (host_calls.HostCalls, '_on_done')]",
}
# The function, and the steps in a turn.
STEPS = {"DDP step": ("ddp", 40), "FSDP2 step": ("fsdp", 8), "tensor-parallel step": ("tp", 16)}
# Evaluates each line of its input on every rank, and prints the greatest value.
JOB = """
import os, sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
{setup}
while True:
    line = [sys.stdin.readline() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(line)
    if not line[0]:
        break
    dist.all_reduce(value := torch.tensor(eval(line[0])), dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        print(value.item(), flush=True)
# A thread of gloo's that lets go of a tensor while Python is shutting down aborts the process.
os._exit(0)
"""
# torch's flight recorder is on by default, so it is measured by turning it off.
PEERS = {
    "DETAIL": {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"},
    "no flight recorder": {"TORCH_FR_BUFFER_SIZE": "0"},
}
PEER_LABS = {name: {"watch": False, "env": env} for name, env in PEERS.items()}
BESIDE = ("bare hook", "reads alone", "DETAIL", "no NaN check", "device work alone")


@contextlib.contextmanager
def _labs(setup, others, **options):
    ways = {"watched": {}, "watch=False": {"watch": False}, "bare hook": {"watch": False}}
    ways |= others
    with contextlib.ExitStack() as stack:
        labs = {}
        for name, way in ways.items():
            labs[name] = stack.enter_context(rankbook.Lab(2, **{"device": "cpu"} | options | way))
            labs[name].run(HOOKS.get(name, "") + setup)
        yield labs


def _value(lab, expression):
    """Of the slower rank. Only a cell is watched, and not what `lab[...]` evaluates."""
    lab.run(f"value = {expression}")
    return max(lab["value"])


def _reading(measure, times, *target, against=None):
    """From each contender's time: ours first, and then the plain one, or else `against`, to which
    the target is a ratio."""
    ours, plain = list(times)[:2]
    beside = {name: times[name] / times[plain] for name in BESIDE if name in times}
    if "no flight recorder" in times:
        beside["flight recorder"] = times[plain] / times["no flight recorder"]
    values = {name: times[name] for name in (ours, against or plain, plain)}
    return Reading(measure, "µs", values, *target, beside=beside)


def _able(names, expression):
    """Under DETAIL, torch 2.13 itself crashes as it wraps a model in DDP on gloo."""
    return [name for name in names if not (name == "DETAIL" and "ddp" in expression)]


def _compare(labs, measure, expression, *target, turns=TURNS, against=None):
    times = in_turns(_able(labs, expression), lambda name: _value(labs[name], expression), turns)
    return _reading(measure, times, *target, against=against)


def _profile(lab, measure, function, count):
    for stage, parts in STAGES.items():
        times = [_value(lab, f"stage({parts}, {function}, {count})") for _ in range(3)]
        yield Reading(f"in {measure}: {stage}", "µs", {"time": statistics.median(times)})


def calls():
    """Every op at 16 bytes, watched and not, and where a watched call's time goes."""
    collectives = []
    with _labs(TIMED, {"reads alone": {"watch": False}} | PEER_LABS) as labs:
        for op in (op.along(0) for op in OPS.values()):
            for way, async_op in {"blocking": False, "async": True}.items():
                prepare = replace(op, call="", finish="").code(2)
                call = replace(op, prepare="", finish="").code(2, async_op=async_op)
                for lab in labs.values():
                    lab.run(f"{prepare}\ndef call():\n    " + call.replace("\n", "\n    "))
                measure = f"{op.name}, {way}"
                reading = _compare(labs, measure, "low(call, 100)", turns=5, against="bare hook")
                if op.name == "send/recv":
                    yield reading._replace(at_most=2.5)
                else:
                    collectives.append(reading)
                    yield reading
        worst = max(collectives, key=lambda r: r.values["watched"] / r.values["bare hook"])
        yield worst._replace(measure="the worst collective", at_most=1.4)
        (lab := labs["watched"]).run(PROFILE)
        yield from _profile(lab, "a blocking all_reduce", "lambda: dist.all_reduce(x)", 400)
        call = "lambda: dist.all_reduce(x, async_op=True).wait()"
        yield from _profile(lab, "an async all_reduce", call, 400)
        time = _value(lab, "1e6 * timed(handing_over, 400)[200]")
        yield Reading("handing a wait to a spare thread and back", "µs", {"time": time})


def steps():
    """Training steps of a million parameters and a large call, watched and not."""
    cases = {
        measure: (f"mean({step}, {count})", {"ddp": 1.05, "fsdp": 1.06, "tp": 1.08}[step])
        for measure, (step, count) in STEPS.items()
    } | {
        "16 MiB all_reduce": ("mean(lambda: dist.all_reduce(large), 10)", 1.15),
    }
    with _labs(TIMED + STEPPER + SHARDED, PEER_LABS, preload=["torch._dynamo"]) as labs:
        for measure, (expression, target) in cases.items():
            yield _compare(labs, measure, expression, target, turns=2 * TURNS)
        (lab := labs["watched"]).run(PROFILE + NAMING)
        for measure, (step, count) in STEPS.items():
            cpu = f"1e6 * statistics.mean(timed({step}, {count}, time.thread_time))"
            pair = {name: labs[name] for name in ("watched", "watch=False")}
            yield _compare(pair, f"{measure}, the main thread's CPU time", cpu)
            yield from _profile(lab, measure, step, count)
        for measure, (step, count) in list(STEPS.items())[:2]:
            lab.run(f"times = naming({step}, 25 * {count})")
            times = dict(zip(("named", "unnamed"), lab["times"][0], strict=True))
            yield Reading(f"{measure}, with the model's names", "µs", times, 1.02)


def timeline():
    """The same training steps, with --timeline and without."""
    deep = "torch.nn.Sequential(*(torch.nn.TransformerEncoderLayer(64, 4, 256) for _ in range(4)))"
    cases = STEPS | {"a DDP step of a small transformer": ("deep", 20)}
    with rankbook.Lab(2, device="cpu", preload=["torch._dynamo"]) as lab:
        lab.run(TIMED + STEPPER + SHARDED)
        lab.run(f"deep = stepper(torch.nn.parallel.DistributedDataParallel({deep}), 64)")
        for measure, (step, count) in cases.items():

            def time(name, code=f"value = mean({step}, {count})"):
                lab.run(code, timeline=name == "--timeline")
                return max(lab["value"])

            yield Reading(measure, "µs", in_turns(["--timeline", "plain"], time, 2 * TURNS), 1.1)


def queue():
    """The host's time to queue a call on the stand-in for NCCL, which needs a C++ compiler."""
    sys.path.append(str(Path(__file__).parents[1]))
    import stand_ins

    if not shutil.which(stand_ins.COMPILER):
        print(f"There is no {stand_ins.COMPILER}, so this is left out.")
        return
    others = {"no NaN check": {"ignore": ["nonfinite"]}, "device work alone": {"watch": False}}
    arguments = stand_ins.arguments("queued")
    with stand_ins.rows(), _labs(TIMED + DEVICE_WORK, others, **arguments) as labs:

        def value(call, name):
            call = f"with_device_work(lambda: {call})" if name == "device work alone" else call
            # The stand-in's device is threads on the same cores, so only the caller's time counts.
            # Reading `x` lets it catch up before the next turn.
            time = f"1e6 * timed(lambda: {call}, 30, time.thread_time)[15] + x[0].item()"
            return _value(labs[name], time)

        for measure, call in {
            "16-byte all_reduce": "dist.all_reduce(x)",
            "the same, async, with its wait()": "dist.all_reduce(x, async_op=True).wait()",
        }.items():
            yield _reading(measure, in_turns(labs, partial(value, call)), 3)


def record():
    """A job under `rankbook record` against the same under plain torchrun."""
    cases = {
        "16-byte all_reduce": ("low(lambda: dist.all_reduce(x), 200)", 1.15, "bare hook"),
        # A turn is longer than the writer's period, so that its thread counts too.
        "DDP step": ("mean(ddp, 40)", 1.03, None),
    }
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        script, hooked = Path(folder, "job.py"), Path(folder, "hooked.py")
        script.write_text(JOB.format(setup=TIMED + STEPPER))
        hooked.write_text(JOB.format(setup=BARE_HOOK + TIMED + STEPPER))
        jobs = {
            "recorded": torchrun("-m", "rankbook", "record", "--to", folder, script),
            "torchrun": torchrun(script),
            "bare hook": torchrun(hooked),
        } | {name: torchrun(script, **env) for name, env in PEERS.items()}

        def value(expression, name):
            print(expression, file=jobs[name].stdin, flush=True)
            return float(jobs[name].stdout.readline())

        for name, job in jobs.items():
            stack.enter_context(job)
            value("0.0", name)
        for measure, (expression, target, against) in cases.items():
            times = in_turns(_able(jobs, expression), partial(value, expression), 3 * TURNS // 2)
            yield _reading(measure, times, target, against=against)
