"""Hangs, mismatches and crashes beyond those of cases/, and what survives them."""

import _thread
import threading

import pytest
from helpers import assert_healthy, eventually, fails, passes, run


def broad(*values):
    return pytest.param(*values, marks=pytest.mark.broad)


# Each waits in another way, which the rank has to notice and to end.
HANGS = {
    "an irecv from any source": ("if rank == 0: dist.irecv(torch.ones(1)).wait()", (0,), "src=any"),
    "a wait on an async call": (
        "if rank: dist.all_reduce(torch.ones(1), async_op=True).wait()",
        (0,),
        "all_reduce",
    ),
    "a wait on a future": (
        "if rank: dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()",
        (0,),
        "all_reduce",
    ),
    "a functional collective": (
        """
        import torch.distributed._functional_collectives as funcol
        if rank: funcol.reduce_scatter_tensor(torch.ones(3), "sum", 0, dist.group.WORLD).sum()
        """,
        (0,),
        "functional reduce_scatter",
    ),
    "a joined thread": (
        """
        import threading
        thread = threading.Thread(target=lambda: rank and dist.barrier())
        thread.start(); thread.join()
        """,
        (0,),
        "barrier",
    ),
    "a loop that swallows errors": (
        """
        while rank:
            try: dist.barrier()
            except Exception: pass
        """,
        (0,),
        "barrier",
    ),
}


@pytest.mark.parametrize("name", [n if "async" in n else broad(n) for n in HANGS])
def test_hang(labs, name):
    code, ranks, said = HANGS[name]
    lab = labs(3)
    finding = fails(lab, code, "hang")
    assert finding.ranks == ranks
    assert said in finding.message
    assert "variables are kept" in finding.message
    passes(lab, "dist.barrier(dist.new_group([0, 1, 2]))")


def test_a_message_too_large_for_a_recv_from_any_source(labs):
    code = (
        "dist.send(torch.ones(4 * rank), 0) if rank else [dist.recv(x) for x in torch.ones(2, 4)]"
    )
    assert fails(labs(3), code, "mismatch").ranks == (0, 2)
    passes(labs(3), code.replace("(2, 4)", "(2, 8)"))


@pytest.mark.parametrize("call", ["dist.send(x, rank + 2)", "dist.recv(x, rank - 2)"])
def test_a_peer_that_does_not_exist_is_an_error(labs, call):
    finding = fails(labs(3), f"x = torch.ones(1)\nif rank == 1: {call}", "error")
    assert (finding.ranks, finding.line) == ((1,), 2)


@pytest.mark.broad
def test_a_groups_own_timeout_is_one_finding(labs, tmp_path):
    code = f"""
        import datetime, os, time
        hasty = dist.new_group(timeout=datetime.timedelta(seconds=2))
        while rank == 1 and len(os.listdir({str(tmp_path)!r})) < 2: time.sleep(0.02)
        try: dist.all_reduce(torch.ones(1), group=hasty)
        finally: os.mkdir(os.path.join({str(tmp_path)!r}, str(rank)))
        """
    (finding,) = run(labs(3), code).findings
    assert 1 not in finding.ranks
    assert "own timeout" in finding.message
    passes(labs(3), "dist.destroy_process_group(hasty)")
    assert_healthy(labs(3))


CORRECT = {
    "a call refused on every rank, and another in its place": """
        if rank: dist.recv(torch.ones(1), rank - 1)
        try: dist.all_gather([torch.ones(1)], torch.ones(1))
        except (RuntimeError, ValueError): work = dist.barrier(async_op=True)
        if rank < 2: dist.send(torch.ones(1), rank + 1)
        work.wait()
        """,
    "a call refused on one rank, and made again": """
        if rank: dist.recv(torch.ones(1), rank - 1)
        if rank == 0:
            try: dist.all_gather([torch.ones(9)], torch.ones(9))
            except (RuntimeError, ValueError): pass
        work = dist.all_gather(list(torch.ones(3, 1)), torch.ones(1), async_op=True)
        if rank < 2: dist.send(torch.ones(1), rank + 1)
        work.wait()
        """,
    "a message received in another shape": """
        if rank == 0: dist.send(torch.ones(2, 3), 1)
        if rank == 1: dist.recv(torch.ones(6), 0)
        """,
    "destroy and init": """
        dist.destroy_process_group()
        dist.init_process_group("gloo")
        dist.barrier()
        """,
    "destroy alone": "dist.destroy_process_group()",
}
# A rank is slow for longer than it takes to prove a hang.
SLOW = {
    "a thread that calls after its rank has finished": """
        import threading, time
        def late(): time.sleep(2.5); dist.barrier()
        threading.Thread(target=late).start() if rank == 0 else dist.barrier()
        """,
    "a slow rank with an async call open, inside a backward": """
        import time
        work = dist.barrier(async_op=True) if rank == 0 else None
        w = torch.ones(1, requires_grad=True)
        w.register_hook(lambda grad: time.sleep(2.5 * (rank == 0)))
        w.sum().backward()
        if rank < 2: (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank)
        work.wait() if work else dist.barrier()
        """,
}


@pytest.mark.parametrize("name", [*CORRECT, *map(broad, SLOW)])
def test_no_false_alarm(labs, name):
    passes(labs(3), (CORRECT | SLOW)[name])
    assert_healthy(labs(3))


def test_an_async_call_may_span_cells_even_a_failed_one(labs):
    lab = labs(2)
    start = "x = torch.tensor([rank + 1.0]); work = dist.all_reduce(x, async_op=True)"
    passes(lab, start, on=0)
    assert not run(lab, "a_typo").ok
    passes(lab, start, on=1)
    passes(lab, "work.wait()")
    assert lab["x.item()"] == [3, 3]


def test_an_abandoned_async_call_does_not_pair_with_the_next(labs):
    code = "if rank: w = dist.all_reduce(torch.tensor([100.0]), async_op=True)\nassert rank"
    fails(labs(2), code, "error")


@pytest.mark.broad
def test_a_timeout_shows_merged_stacks(labs):
    code = "import time\ndef nap():\n    time.sleep(600)\ndist.barrier() if rank else nap()"
    finding = fails(labs(3), code, "error", timeout=1.5)
    assert "rank 0: running" in finding.message
    assert "in nap, line 3: time.sleep(600)" in finding.message
    assert "ranks 1, 2: wait in barrier()" in finding.message


@pytest.mark.broad
def test_a_second_interrupt_replaces_a_rank_that_ignores_the_first(labs):
    lab = labs(3)
    passes(lab, "kept = 1")

    def press_twice():
        eventually(lambda: "no answer" in lab.stacks())
        _thread.interrupt_main()
        eventually(lambda: lab._session.supervisor.ledger.partial)
        _thread.interrupt_main()

    thread = threading.Thread(target=press_twice)
    thread.start()
    finding = fails(lab, "sum(range(10**15)) if rank == 1 else dist.barrier()", "error")
    thread.join()
    assert finding.message.startswith("Interrupted")
    assert "Rank 1 was replaced" in finding.message
    assert lab["globals().get('kept')"] == [1, None, 1]


@pytest.mark.parametrize(
    ("how", "said"),
    [
        ("os._exit(7)", "exited with code 7"),
        broad("os.kill(os.getpid(), 9)", "SIGKILL"),
        broad("os.kill(os.getpid(), 15); time.sleep(9)", "SIGTERM"),
    ],
)
def test_crash(labs, how, said):
    lab = labs(3)
    passes(lab, "import os, time; outer = dist.new_group([0, 2])")
    finding = fails(lab, f"dist.barrier()\nif rank == 0:\n    {how}\ndist.barrier()", "crash")
    assert (finding.ranks, finding.line) == ((0,), 3)
    assert said in finding.message
    assert "the new rank has no variables" in finding.message
    passes(lab, "again = dist.new_group([0, 1]); rank < 2 and dist.barrier(again)")


TRAIN = """
for step in range({steps}):
    optimizer.zero_grad()
    loss = model(torch.full((2, 4), rank + 1.0)).square().mean()
    {fault}
    loss.backward()
    optimizer.step()
"""


def test_ddp_survives_and_the_step_is_named(labs):
    lab = labs(2)
    passes(
        lab,
        """
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
        """,
    )
    finding = fails(lab, TRAIN.format(steps=50, fault="if rank and step == 40: break"), "hang")
    assert "after 40 optimizer steps" in finding.message
    assert "DDP gradient all_reduce during backward" in finding.message
    assert finding.line == 5
    result = passes(lab, TRAIN.format(steps=3, fault=""))
    assert [call.op for call in result.calls].count("all_reduce") == 6
    first, second = lab["model.module.weight.grad"]
    assert first.equal(second)


@pytest.mark.broad
@pytest.mark.parametrize("fault", ["if rank: break", "if rank and step: 1 / 0"])
def test_meshes_subgroups_and_fsdp_survive(labs, fault):
    lab = labs(2)
    passes(
        lab,
        """
        import copy
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import Shard, distribute_tensor
        mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("a", "b"))["b"]
        spread = distribute_tensor(torch.arange(4.0), mesh, [Shard(0)])
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2))
        alone = copy.deepcopy(model)
        for part in (*model, model): fully_shard(part, mesh=mesh)
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        """,
    )
    result = run(lab, TRAIN.format(steps=2, fault=fault))
    assert "FSDP" in result.findings[0].message
    passes(
        lab,
        TRAIN.format(steps=1, fault="")
        + """
for r in range(2): (alone(torch.full((2, 4), r + 1.0)).square().mean() / 2).backward()
for ours, right in zip(model.parameters(), alone.parameters()):
    torch.testing.assert_close(ours.grad.full_tensor(), right.grad)
assert spread.full_tensor().tolist() == [0, 1, 2, 3]
del model, optimizer, part
""",
    )


@pytest.mark.broad
@pytest.mark.parametrize(
    ("call", "says"),
    [
        ("dist.all_reduce(torch.ones(1))", "peers had completed 151 optimizer steps"),
        ("time.sleep(0.003)", "after at least"),
    ],
)
def test_a_crash_claims_no_step_that_the_dead_rank_never_reported(labs, call, says):
    code = f"""
        import os, time
        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.1)
        for step in range(200):
            {call}; optimizer.step()
            if step == 150 and rank == 1: os._exit(3)
        """
    assert says in fails(labs(2), code, "crash").message
