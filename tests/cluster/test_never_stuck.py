"""Hangs, mismatches and crashes beyond those of cases/, and what survives them."""

import _thread
import threading

import pytest
from helpers import assert_healthy, eventually, fails, passes, run

HANGS = {
    "a cycle across groups": (
        """
        pairs = [dist.new_group([r, (r + 1) % 3]) for r in range(3)]
        dist.barrier(pairs[rank])
        dist.barrier(pairs[rank - 1])
        """,
        (0, 1, 2),
        "wait for each other",
    ),
    "a recv against a collective": (
        "dist.recv(torch.ones(1), 0) if rank == 2 else dist.barrier()",
        (2,),
        "recv(float32[1], src=0)",
    ),
    "a recv from any source": ("if rank == 0: dist.recv(torch.ones(1))", (0,), "src=any"),
    "an irecv from any source": ("if rank == 0: dist.irecv(torch.ones(1)).wait()", (0,), "src=any"),
    "a member skips new_group": ("if rank: dist.new_group([0, 1])", (0,), "new_group"),
    "an outsider skips new_group": ("if rank < 2: dist.new_group([0, 1])", (2,), "member or not"),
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
    "ranks that got unequally far": (
        "for _ in range(2 * (rank < 2)): dist.broadcast(torch.ones(1), 0)",
        (2,),
        "broadcast",
    ),
    "a ring of blocking sends": (
        "dist.send(torch.ones(1), (rank + 1) % 3)",
        (0, 1, 2),
        "swap send and recv",
    ),
    "monitored_barrier": ("if rank != 1: dist.monitored_barrier()", (1,), "barrier"),
}


@pytest.mark.parametrize("name", HANGS)
def test_hang(labs, name):
    code, ranks, said = HANGS[name]
    lab = labs(3)
    finding = fails(lab, code, "hang")
    assert finding.ranks == ranks
    assert said in finding.message
    assert "variables are kept" in finding.message
    passes(lab, "dist.barrier(dist.new_group([0, 1, 2]))")


MISMATCHES = {
    "root": ("dist.broadcast(torch.ones(1), src=int(rank == 2))", (2,)),
    "shape": ("dist.gather(torch.ones(1 + (rank == 1)), None if rank else parts, dst=0)", (1,)),
    "dtype": (
        "dist.scatter(torch.ones(1).int() if rank == 2 else x, None if rank else parts)",
        (2,),
    ),
    "size": ("dist.send(x, 1) if rank == 0 else rank == 1 and dist.recv(torch.ones(5), 0)", (0, 1)),
    "splits": (
        "n = 2 - bool(rank); dist.all_to_all_single(x.repeat(3), x.repeat(2 + n), None, [1, 1, n])",
        (0, 2),
    ),
    "op": ("(dist.all_reduce(x, async_op=True) if rank else dist.barrier(async_op=True))", (0,)),
}


@pytest.mark.parametrize("differs", MISMATCHES)
def test_mismatch(labs, differs):
    code, ranks = MISMATCHES[differs]
    setup = "x = torch.ones(1); parts = [torch.ones(1) for _ in range(3)]\n"
    finding = fails(labs(3), setup + code, "mismatch")
    assert (finding.ranks, finding.line) == (ranks, 2)
    assert f"differ in {differs}" in finding.message


def test_a_line_that_many_rows_share_is_given_once(labs):
    finding = fails(labs(3), "dist.send(torch.ones(1), (rank + 1) % 3)", "hang")
    assert finding.message.count("dist.send(") == 1
    assert finding.message.count("waits in send(") == 3


def test_a_message_too_large_for_a_recv_from_any_source(labs):
    code = (
        "dist.send(torch.ones(4 * rank), 0) if rank else [dist.recv(x) for x in torch.ones(2, 4)]"
    )
    assert fails(labs(3), code, "mismatch").ranks == (0, 2)
    passes(labs(3), code.replace("(2, 4)", "(2, 8)"))


def test_the_odd_rank_may_be_the_first_to_call(labs):
    code = "import time; time.sleep(0.3 * rank); dist.all_reduce(torch.ones(1 + (rank == 0)))"
    assert fails(labs(3), code, "mismatch").ranks == (0,)


def test_an_error_behind_a_finally_is_the_cause(labs):
    code = (
        "try:\n    dist.all_reduce(torch.ones(1) * (1 / (rank - 1)))\nfinally:\n    dist.barrier()"
    )
    finding = fails(labs(3), code, "error")
    assert (finding.ranks, finding.line) == ((1,), 2)
    assert "ZeroDivisionError" in finding.message


@pytest.mark.parametrize("call", ["dist.send(x, rank + 2)", "dist.recv(x, rank - 2)"])
def test_a_peer_that_does_not_exist_is_an_error(labs, call):
    finding = fails(labs(3), f"x = torch.ones(1)\nif rank == 1: {call}", "error")
    assert (finding.ranks, finding.line) == ((1,), 2)


def test_a_groups_own_timeout_is_one_finding(labs):
    code = """
        import datetime, time
        hasty = dist.new_group(timeout=datetime.timedelta(seconds=2))
        time.sleep(3 * (rank == 1))
        dist.all_reduce(torch.ones(1), group=hasty)
        """
    (finding,) = run(labs(3), code).findings
    assert 1 not in finding.ranks
    assert "own timeout" in finding.message
    passes(labs(3), "dist.destroy_process_group(hasty)")
    assert_healthy(labs(3))


def test_a_difference_that_the_label_hides_is_shown(labs):
    code = "x = torch.ones(3); dist.all_reduce(x.to_sparse() if rank == 1 else x)"
    assert "sparse float32[3]" in fails(labs(3), code, "mismatch").message


CORRECT = {
    "a call refused on every rank, and another in its place": """
        import time
        time.sleep(0.2 * rank)
        try: dist.all_gather([torch.ones(1)], torch.ones(1))
        except (RuntimeError, ValueError): dist.barrier()
        """,
    "a call refused on one rank, and made again": """
        import time
        time.sleep(0.2 * rank)
        if rank == 0:
            try: dist.all_gather([torch.ones(9)], torch.ones(9))
            except (RuntimeError, ValueError): pass
        dist.all_gather([torch.ones(1) for _ in range(3)], torch.ones(1))
        """,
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


@pytest.mark.parametrize("name", CORRECT)
def test_no_false_alarm(labs, name):
    passes(labs(3), CORRECT[name])
    assert_healthy(labs(3))


def test_a_collective_sent_to_some_ranks_is_a_hang(labs):
    finding = fails(labs(3), "dist.barrier()", "hang", on=[0, 1])
    assert finding.ranks == (2,)
    assert "went only to ranks 0, 1 (-t)" in finding.message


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


def test_a_timeout_shows_merged_stacks(labs):
    code = "import time\ndef nap():\n    time.sleep(600)\ndist.barrier() if rank else nap()"
    finding = fails(labs(3), code, "error", timeout=1.5)
    assert "rank 0: running" in finding.message
    assert "in nap, line 3: time.sleep(600)" in finding.message
    assert "ranks 1, 2: wait in barrier()" in finding.message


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
        ("os.kill(os.getpid(), 9)", "SIGKILL"),
        ("os.kill(os.getpid(), 15); time.sleep(9)", "SIGTERM"),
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
    finding = fails(lab, TRAIN.format(steps=500, fault="if rank and step == 400: break"), "hang")
    assert "after 400 optimizer steps" in finding.message
    assert "DDP gradient all_reduce during backward" in finding.message
    assert finding.line == 5
    result = passes(lab, TRAIN.format(steps=3, fault=""))
    assert [call.op for call in result.calls].count("all_reduce") == 6
    first, second = lab["model.module.weight.grad"]
    assert first.equal(second)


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
