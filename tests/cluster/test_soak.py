"""Random correct and faulty programs in one lab of 6 ranks, of which each must leave it whole.

SOAK_PROGRAMS is the long run's number of programs, and SOAK_SEED the seed of its first. Each later
program has the next seed, so one that failed can be run alone.
"""

import contextlib
import os
import random
import signal
import threading
import time
from collections import Counter

import psutil
import pytest
from helpers import after_sending, alive, eventually, passes, run
from random_programs import FAULTS, Program, program

import rankbook

pytestmark = pytest.mark.broad

SIZE = 6
# These two are never killed, so their models last the whole run and any leak of theirs adds up.
PAIR, MORTAL = [1, 4], [0, 2, 3, 5]
PRELOAD = ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor"]
SETUP = """
import os
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Linear(6, 6))

def loss(model, rank):
    return model(torch.full((2, 4), rank + 1.0)).square().mean()

class Models:
    def __init__(self, group):
        members, alone = dist.get_process_group_ranks(group), network()
        (sum(loss(alone, member) for member in members) / len(members)).backward()
        self.right = alone[0].weight.grad
        self.shard = self.right.chunk(len(members))[members.index(rank)]
        self.ddp = torch.nn.parallel.DistributedDataParallel(network(), process_group=group)
        self.fsdp, mesh = network(), DeviceMesh.from_group(group, "cpu")
        for part in (self.fsdp[0], self.fsdp): fully_shard(part, mesh=mesh)

    def check(self):
        for model in (self.ddp, self.fsdp):
            model.zero_grad()
            loss(model, rank).backward()
        assert self.ddp.module[0].weight.grad.allclose(self.right, atol=1e-5)
        assert self.fsdp[0].weight.grad.to_local().allclose(self.shard, atol=1e-5)

everyone = Models(dist.group.WORLD)
"""
TRAIN = """
for step in range(3):
    value = loss(everyone.{model}, rank)
    if (rank, step) == ({odd}, {step}): {fault}
    value.backward()
"""
IN_TRAINING = {
    "skip": "break",
    "raise": "1 / 0",
    "kill": FAULTS["kill"][0],
}
LOOPS = [
    "dist.all_reduce(torch.ones(3))",
    "dist.all_gather(list(torch.empty(6, 5)), torch.ones(5))",
    "dist.all_reduce(torch.ones(3), async_op=True).wait()",
    "dist.recv(torch.ones(1), rank - 1) if rank % 2 else dist.send(torch.ones(1), rank + 1)",
    "loss(everyone.ddp, rank).backward()",
    "loss(everyone.fsdp, rank).backward()",
]
CHECK = """
assert globals().get("kept") == (None if rank in {dead} else {seed}), "a variable was lost"
for group in globals().pop("groups", [])[1:]: dist.destroy_process_group(group)
group = how = works = w = None
total = torch.tensor(rank + {seed}); dist.all_reduce(total)
assert total == 15 + 6 * {seed}
if not {dead}: everyone.check()
elif rank in {pair}: pair.check()
kept = {seed} + 1
"""


def choose(draw):
    """A name for the tally, and a program."""
    (fault,) = draw.choices([None, "interrupt", *FAULTS], [4, 2, 3, 2, 1, 3, 1])
    suspects = MORTAL if fault == "kill" else range(SIZE)
    if fault == "interrupt":
        return fault, Program(f"while True: {draw.choice(LOOPS)}", {"error"})
    if fault in IN_TRAINING and draw.random() < 0.4:
        model, odd, step = draw.choice(["ddp", "fsdp"]), draw.choice(suspects), draw.randrange(3)
        code = TRAIN.format(model=model, odd=odd, step=step, fault=IN_TRAINING[fault])
        return f"{fault} in {model}", Program(code, FAULTS[fault][1], odd)
    return fault or "correct", program(draw, SIZE, fault, (0, 0, 0, 0.005), suspects)


def interrupt():
    signal.raise_signal(signal.SIGINT)


def process(lab, rank):
    cluster = lab._session.cluster
    return psutil.Process(cluster.pids[cluster.engines[rank]])


def crashed(result):
    return {rank for f in result.findings if f.kind == "crash" for rank in f.ranks}


def names(result, culprit):
    """Where ranks wait in a circle, some ranks' skipped call looks like the others' extra one.

    The finding then names the odd ones out, and must point at a call that the culprit owes.
    """
    finding = result.findings[0]
    awaited = [call for call in result.calls if call.line == finding.line and not call.end]
    owed = any(culprit in (call.members if call.peer is None else [call.peer]) for call in awaited)
    return culprit in finding.ranks or ("wait for each other" in finding.message and owed)


def try_one(lab, seed, misnamed):
    draw = random.Random(seed)
    name, (code, kinds, culprit) = choose(draw)
    dead, killer = {culprit} if "crash" in kinds else set(), None
    with contextlib.ExitStack() as stack:
        if name == "interrupt":
            stack.enter_context(after_sending(lab, "poll", interrupt, draw.randint(1, 2)))
        if kinds and draw.random() < 0.2:
            moment = draw.choice([("prepare_abort", 1), ("stop", 1), ("resume", 1), ("submit", 2)])
            victim = draw.choice([rank for rank in MORTAL if rank != culprit])
            if draw.random() < 0.7:
                doomed = process(lab, victim)
                killer = threading.Timer(draw.choice([0, 0.01, 0.03, 0.06]), doomed.kill)
            act = killer.start if killer else interrupt
            stack.enter_context(after_sending(lab, moment[0], act, moment[1]))
            name += ", then a kill" if killer else ", then an interrupt"
        print(f"seed {seed}: {name}", flush=True)
        result = run(lab, code, timeout=60)

    told = "\n".join([f"seed {seed}: {name}", code, *(f.message for f in result.findings)])
    assert result.ok == (not kinds), told
    assert "timeout" not in told, told
    assert result.findings[0].kind in kinds if kinds else not result.findings, told
    if culprit is not None and not names(result, culprit):
        print("MISNAMED", told)
        misnamed.append(seed)
    assert "Traceback" not in repr(result._outputs), told
    reported = crashed(result)
    if killer and killer.ident:
        dead.add(victim)
        eventually(lambda: not doomed.is_running())
        if victim not in reported:  # It died only after the recovery.
            reported |= crashed(run(lab, "dist.barrier()"))
    assert reported == dead, told
    after = run(lab, CHECK.format(seed=seed, dead=sorted(dead), pair=PAIR))
    assert not after.findings, "\n".join([told, "Then:", *(f.message for f in after.findings)])
    assert "Traceback" not in repr(after._outputs), told
    if dead:
        passes(lab, SETUP)
    return name


def usage(lab):
    """After one more hang, so that every group is in the same state at each reading."""
    assert not run(lab, "if rank: dist.barrier()").ok
    passes(lab, "import gc; gc.collect(); dist.barrier()")
    cluster = lab._session.cluster
    server = psutil.Process(cluster.forkserver._process.pid)
    lasting = {"notebook": psutil.Process(), "fork server": server}
    lasting |= {name: psutil.Process(cluster.pids[name]) for name in ("controller", "store")}
    lasting |= {f"rank {rank}": process(lab, rank) for rank in PAIR}
    counts = {"processes": len(alive(server.children(recursive=True)))}
    for name, each in lasting.items():
        counts[f"threads of {name}"] = each.num_threads()
        counts[f"descriptors of {name}"] = each.num_fds()
        counts[f"MB of {name}"] = each.memory_full_info().uss >> 20
    return counts


def soak(first, count):
    with rankbook.Lab(SIZE, device="cpu", preload=PRELOAD) as lab:
        passes(lab, f"{SETUP}\nkept, two = {first}, dist.new_group({PAIR})")
        passes(lab, "pair = Models(two)", on=PAIR)
        before, began, misnamed = usage(lab), time.monotonic(), []
        tally = Counter(try_one(lab, seed, misnamed) for seed in range(first, first + count))
        print(f"{count} programs ran, at {(time.monotonic() - began) / count:.2f} s each:", tally)
        after = usage(lab)
    print({name: (before[name], after[name]) for name in before})
    assert misnamed == []
    # A rank keeps up to two spare threads. A forked process comes to own the pages that it uses.
    allowed = {"processes": 0, "threads": 2, "descriptors": 2, "MB": 100}
    assert [name for name in before if after[name] > before[name] + allowed[name.split()[0]]] == []


@pytest.mark.slow
def test_a_short_soak():
    soak(0, 12)


@pytest.mark.slow
@pytest.mark.timeout(0)
def test_a_long_soak():
    soak(int(os.environ.get("SOAK_SEED", "0")), int(os.environ.get("SOAK_PROGRAMS", "200")))
