"""The promise on each way of waiting: the same findings as on gloo, and no variable lost."""

import random
import textwrap

import pytest
import stand_ins
from helpers import assert_healthy, fails, passes, run
from test_never_stuck import HANGS, TRAIN

from rankbook._core.ops import OPS

pytestmark = pytest.mark.broad

STAND_INS = ("queued", "uncuttable")
each_stand_in = pytest.mark.parametrize("mode", STAND_INS)
GLOO_ONLY = ("any source", "monitored")
WARM = """
for src in range(3):
    for dst in range(3):
        if src != dst and rank in (src, dst):
            dist.send(torch.ones(1), dst) if rank == src else dist.recv(torch.ones(1), src)
"""


@pytest.fixture(autouse=True)
def _rows():
    with stand_ins.rows():
        yield


def slow_unless(quick, *values):
    return pytest.param(*values, marks=[] if quick else [pytest.mark.slow])


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        slow_unless(
            mode == "queued" or "any source" in name or "future" in name or "functional" in name,
            mode,
            name,
        )
        for mode in STAND_INS
        for name in HANGS
        if mode != "queued" or not any(words in name for words in GLOO_ONLY)
    ],
)
def test_hang(labs, mode, name):
    code, ranks, said = HANGS[name]
    finding = fails(labs(3, mode), code, "hang")
    assert finding.ranks == ranks, finding.message
    assert said in finding.message
    assert "variables are kept" in finding.message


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


@pytest.mark.slow
@each_stand_in
@pytest.mark.parametrize("differs", MISMATCHES)
def test_mismatch(labs, mode, differs):
    code, ranks = MISMATCHES[differs]
    setup = "x = torch.ones(1); parts = [torch.ones(1) for _ in range(3)]\n"
    finding = fails(labs(3, mode), setup + code, "mismatch")
    assert (finding.ranks, finding.line) == (ranks, 2)
    assert "variables are kept" in finding.message


BATCH = """
def swap(*ops):
    for work in dist.batch_isend_irecv([dist.P2POp(op, torch.ones(1), peer) for op, peer in ops]):
        work.wait()
"""
# What the host does after the call that never ends must not change the finding.
RUNNING_AHEAD = {
    "into an exception": ("if rank == 0:\n    dist.all_reduce(x)\n    1 / 0", (0,), 2),
    "into a mismatch": (
        "if rank == 0: dist.all_reduce(x, group=pair)\ndist.all_reduce(x.repeat(1 + bool(rank)))",
        (0,),
        1,
    ),
    "through a long loop": ("for _ in range(5000 * (rank == 1)): dist.all_reduce(x)", (1,), 1),
    "into a new group": ("if rank == 0: dist.all_reduce(x)\ndist.new_group()", (0,), 1),
    "into a batch that a peer skips": (
        "if rank < 2: swap((dist.isend, (rank + 1) % 3), (dist.irecv, (rank - 1) % 3))",
        (2,),
        2,
    ),
    "in a ring of sends": (
        "dist.send(x, (rank + 1) % 3)\ndist.recv(x, (rank - 1) % 3)",
        (0, 1, 2),
        1,
    ),
    "across groups": (
        "order = [pair, None][:: 1 - 2 * rank] if rank < 2 else [None]\n"
        "for group in order: dist.all_reduce(x, group=group)",
        (0,),
        2,
    ),
}


@pytest.mark.parametrize("warm", [slow_unless(False, False), True])
@pytest.mark.parametrize("name", RUNNING_AHEAD)
def test_a_host_that_runs_ahead(labs, name, warm):
    code, ranks, line = RUNNING_AHEAD[name]
    lab = labs(3, "queued")
    passes(lab, BATCH + "x = torch.ones(1); pair = dist.new_group([0, 1])" + WARM * warm)
    if warm:
        passes(lab, "swap((dist.isend, (rank + 1) % 3), (dist.irecv, (rank - 1) % 3))")
    finding = fails(lab, code, "hang")
    assert (finding.ranks, finding.line) == (ranks, line), finding.message
    assert "variables are kept" in finding.message
    passes(lab, "dist.destroy_process_group(pair)")


def test_a_message_in_a_batch_does_not_meet_a_plain_one(labs):
    code = "swap((dist.isend, 1)) if rank == 0 else dist.recv(torch.ones(1), 0)"
    assert "only another in a batch" in fails(labs(2, "queued"), BATCH + code, "hang").message
    passes(labs(2, "rewritten"), BATCH + code)


@pytest.mark.parametrize("call", ["dist.barrier()", "dist.all_reduce(x); x.item()"])
def test_a_blocking_call_that_has_a_work(labs, call):
    lab = labs(2, "rewritten")
    finding = fails(lab, f"x = torch.ones(1)\nif rank: {call}", "hang", show=True)
    assert (finding.line, "variables are kept" in finding.message) == (2, True)


def test_a_mismatch_inside_a_batch_leaves_none_open(labs):
    code = """
        out, back = torch.ones(2), torch.ones(2 + rank * extra)
        ops = [dist.P2POp(dist.isend, out, 1 - rank), dist.P2POp(dist.irecv, back, 1 - rank)]
        for work in dist.batch_isend_irecv(ops): work.wait()
        """
    lab = labs(2, "queued")
    passes(lab, "extra = 1")
    assert "variables are kept" in fails(lab, code, "mismatch").message
    passes(lab, "extra = 0")
    passes(lab, code)


def test_a_first_message_that_is_refused_costs_the_peer_nothing(labs):
    code = """
        group = dist.new_group()
        x = torch.ones(2, 2)
        dist.send(x[:, 0], 1, group) if rank == 0 else dist.recv(x[0], 0, group)
        """
    finding = fails(labs(2, "queued"), code, "error")
    assert finding.ranks == (0,)
    assert "variables are kept" in finding.message


CORRECT = {
    "a long kernel before a call": """
        if rank == 0: torch.cpu.occupy(2.5)
        x = torch.ones(1); dist.all_reduce(x); dist.all_reduce(x)
        assert x.item() == 9
        """,
    "two groups in two orders, on two streams": """
        groups, x = [dist.new_group(), dist.new_group()], [torch.ones(1), torch.ones(1)]
        for n in (0, 1) if rank else (1, 0):
            with torch.cpu.stream(torch.cpu.Stream()):
                if n and rank == 0: torch.cpu.occupy(2)
                dist.all_reduce(x[n], group=groups[n])
        torch.cpu.synchronize()
        assert [t.item() for t in x] == [3, 3]
        for group in groups: dist.destroy_process_group(group)
        """,
    "an async call that stays open while others are made": """
        import time
        side, x = dist.new_group(), torch.ones(1)
        work = dist.all_reduce(x, group=side, async_op=True) if rank == 0 else None
        time.sleep(2 * (rank == 0))
        dist.barrier()
        (work or dist.all_reduce(x, group=side, async_op=True)).wait()
        assert x.item() == 3
        dist.destroy_process_group(side)
        """,
    "a sleeping host that a gloo group waits for": """
        import time
        side, x = dist.new_group(backend="gloo"), torch.ones(1)
        if rank == 0: dist.all_reduce(x); time.sleep(2.5)
        dist.barrier(side)
        if rank: dist.all_reduce(x)
        assert x.item() == 3
        dist.destroy_process_group(side)
        """,
    "tags that differ": """
        x = torch.full((1,), rank + 1.0)
        if rank < 2: dist.recv(x, 0, tag=2) if rank else dist.send(x, 1, tag=1)
        assert x.item() == [1, 1, 3][rank]
        """,
    "a barrier in place of a wait": """
        x = torch.ones(1); work = dist.all_reduce(x, async_op=True)
        dist.barrier()
        assert x.item() == 3
        """,
    "a graph that is captured for longer than a poll": """
        import time
        x, graph = torch.ones(1), torch.cpu.Graph()
        dist.all_reduce(x)
        graph.capture_begin(); dist.all_reduce(x); time.sleep(0.5); graph.capture_end()
        """,
    "coalesced collectives": """
        x = [torch.full((2,), rank + 1.0) for _ in range(2)]
        for async_ops in (False, True):
            with dist._coalescing_manager(device=device, async_ops=async_ops) as batch:
                for t in x: dist.all_reduce(t)
            batch.wait()
        assert [t.tolist() for t in x] == [[18, 18]] * 2
        """,
    "a comm hook": """
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1, bias=False))
        model.register_comm_hook(None, fp16_compress_hook)
        model(torch.full((1, 2), 3.0 * rank)).sum().backward()
        assert model.module.weight.grad.tolist() == [[3, 3]]
        del model
        """,
}


@pytest.mark.parametrize("name", CORRECT)
def test_no_false_alarm_on_a_stream(labs, name):
    passes(labs(3, "queued"), CORRECT[name])
    assert_healthy(labs(3, "queued"))


def test_a_call_returns_before_it_has_run_and_may_span_cells(labs):
    lab = labs(2, "queued")
    start = "x = torch.tensor([rank + 1.0]); work = dist.all_reduce(x, async_op=True)"
    passes(lab, start + "; assert not work.is_completed()", on=0, show=True)
    assert not run(lab, "a_typo").ok
    passes(lab, start, on=1)
    passes(lab, "work.wait()")
    assert lab["x.item()"] == [3, 3]


def test_values_after_an_aborted_call_are_named_as_suspect(labs):
    lab = labs(2, "queued")
    code = """
        before, loss, history = torch.ones(1) * 2, torch.ones(1), []
        weight = torch.nn.Parameter(torch.ones(1)); weight.grad = loss
        if rank == 0:
            dist.all_reduce(loss)
            mean = loss / world_size
            history.append(mean)
            torch.optim.SGD([weight], lr=0.1).step()
            never_assigned = loss.item()
        """
    partial, suspect = fails(lab, code, "hang").message.split("The device kept running")
    assert "`loss` may hold partial data on rank 0" in partial
    assert (
        "wrong: the parameters, the optimizer's state, `history`, `mean`, `weight` on rank 0."
        in suspect
    )
    assert lab["'never_assigned' in globals()"] == [False, False]


@pytest.mark.parametrize("mode", ["queued", "unabortable"])
@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("name", OPS)
def test_every_op_is_right_and_shown(labs, mode, name, async_op):
    from rankbook._features.explorer.choice import Choice
    from rankbook._features.explorer.run import run as explore

    choice = Choice(name, 3, (3, 6), dim=1, root=1, async_op=async_op)
    outcome = explore(labs(3, mode)._session, choice)
    assert outcome.ok, outcome.verdict
    ours, gloos = (passes(labs(3, m), choice.code(), show=True).calls for m in (mode, "gloo"))
    for our, their in zip(ours, gloos, strict=True):
        assert our.end >= our.start
        assert [s.values.tolist() for s in our.before] == [s.values.tolist() for s in their.before]
        if name != "reduce" or our.rank == 1:
            assert [s.values.tolist() for s in our.after] == [
                s.values.tolist() for s in their.after
            ]


def test_a_barrier_that_holds_no_rank_is_called_wrong(labs, tmp_path):
    from rankbook._features.explorer.choice import Choice
    from rankbook._features.explorer.run import run as explore

    lab = labs(2)
    leaky = f"""
        import os, time
        from rankbook._features.explorer import check
        barrier, print_check, left = dist.barrier, check.print_check, {str(tmp_path / "left")!r}
        def late():
            while rank and not os.path.exists(left): time.sleep(0.01)
            barrier(async_op=True)
        dist.barrier = late
        check.print_check = lambda *args: (print_check(*args), open(left, "w").close())[0]
        """
    passes(lab, leaky)
    try:
        outcome = explore(lab._session, Choice("barrier", 2, (2,)))
    finally:
        passes(lab, "dist.barrier, check.print_check = barrier, print_check")
    assert outcome.verdict == "Not as expected: rank 0 left before the last arrived."


def test_a_barrier_is_right_though_a_rank_reads_its_devices_times_late(labs):
    from rankbook._features.explorer.choice import Choice
    from rankbook._features.explorer.run import run as explore

    lab = labs(3, "queued")
    late = """
        from rankbook._rank.watch import device_clock
        date = device_clock._date
        device_clock._date = lambda *args: date(*args[:-1], args[-1] + (rank == 1))
        """
    passes(lab, late)
    try:
        outcome = explore(lab._session, Choice("barrier", 3, (3,)))
    finally:
        passes(lab, "device_clock._date = date")
    assert outcome.ok, outcome.verdict


@pytest.mark.slow
@pytest.mark.parametrize("mode", [*STAND_INS, "unabortable"])
@pytest.mark.parametrize("name", ["ring", "tree", "recursive_doubling", "halving_doubling"])
def test_the_algorithms_are_drawn_as_on_gloo(labs, mode, name):
    code = f"""
        from rankbook.algorithms import {name}_all_reduce as reduce
        x = torch.arange(4.0) + 10 * rank
        reduce(x)
        assert x.tolist() == [60, 64, 68, 72]
        """

    def seen(lab):
        calls = passes(lab, code, show=True).calls
        return [
            (
                call.op,
                call.peer,
                [s.values.tolist() for s in call.after],
                call._shown.buffers["x"].values,
            )
            for call in calls
        ], calls[-1]._shown.buffers_later["x"].values

    assert seen(labs(4, mode)) == seen(labs(4))
    assert labs(4, mode).steps().data


@each_stand_in
@pytest.mark.parametrize("async_op", [False, slow_unless(False, True)])
@pytest.mark.parametrize("name", [slow_unless(name == "reduce_scatter", name) for name in OPS])
def test_a_hang_in_any_op_costs_no_variables(labs, mode, name, async_op):
    code = OPS[name].code(2, root=int(name in ("gather", "reduce")), async_op=async_op)
    code = f"x = torch.ones(2)\nif rank == 1:\n{textwrap.indent(code, '    ')}"
    assert "variables are kept" in fails(labs(2, mode), code, "hang").message


@each_stand_in
def test_a_hang_in_reduce_scatter_of_one_tensor(labs, mode):
    code = "with torch.inference_mode(): dist.reduce_scatter_tensor(torch.ones(1), torch.ones(2))"
    passes(labs(2, mode), code)
    assert "variables are kept" in fails(labs(2, mode), code, "hang", on=1).message


@each_stand_in
def test_a_hang_under_show_keeps_what_was_finished(labs, mode):
    code = "x = torch.ones(2); dist.all_reduce(x)\nif rank: dist.all_reduce(x); x.tolist()"
    result = run(labs(2, mode), code, show=True)
    assert (result.findings[0].kind, result.findings[0].line) == ("hang", 2)
    afters = [[s.values.tolist() for s in call.after] for call in result.calls]
    assert afters == [[[2, 2]], [[2, 2]], []]
    assert result.calls[-1].end is None


MODELS = """
import copy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 12), torch.nn.Linear(12, 6))
alone = copy.deepcopy(model)
if sharded:
    mesh = init_device_mesh("cpu", (1, world_size), mesh_dim_names=("a", "b"))["b"]
    for part in (*model, model): fully_shard(part, mesh=mesh)
else:
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0)
"""
GRADIENTS = """
alone.zero_grad()
for r in range(world_size):
    (alone(torch.full((2, 4), r + 1.0)).square().mean() / world_size).backward()
for ours, right in zip(model.parameters(), alone.parameters()):
    torch.testing.assert_close(ours.grad.full_tensor() if sharded else ours.grad, right.grad)
"""


def rebuild_if_spoiled(lab, mode, message):
    """A stop at a random moment may find a step queued behind a call, or shards a step apart."""
    aborted = "wrong: the parameters" in message or "after a call that was aborted" in message
    assert mode == "queued" or not aborted
    if aborted or "The model raises" in message:
        assert aborted or "a step apart" in message
        passes(lab, MODELS)


@pytest.mark.parametrize("mode", [*STAND_INS, "unabortable"])
@pytest.mark.parametrize("sharded", [False, True], ids=["ddp", "fsdp2"])
def test_models_survive_a_hang_and_an_interrupt(labs, mode, sharded):
    lab = labs(2, mode)
    passes(lab, f"{sharded = }" + MODELS)
    finding = fails(lab, TRAIN.format(steps=4, fault="if rank and step == 2: break"), "hang")
    assert (finding.line, "2 optimizer steps" in finding.message) == (5, True), finding.message
    assert "variables are kept" in finding.message
    passes(lab, TRAIN.format(steps=1, fault="") + GRADIENTS)
    finding = fails(lab, TRAIN.format(steps=10**9, fault=""), "error", timeout=0.3)
    assert "variables are kept" in finding.message
    rebuild_if_spoiled(lab, mode, finding.message)
    passes(lab, TRAIN.format(steps=1, fault="") + GRADIENTS + "del model, optimizer")


@pytest.mark.parametrize(
    ("mode", "ranks", "stops"),
    [
        ("gloo", 3, 8),
        slow_unless(False, "gloo", 6, 1000),
        *(slow_unless(False, mode, 3, 60) for mode in (*STAND_INS, "unabortable")),
    ],
)
@pytest.mark.timeout(3600)
def test_stops_at_random_moments_cost_no_rank(labs, mode, ranks, stops):
    lab, moments = labs(ranks, mode), random.Random(0)
    passes(lab, "sharded = True" + MODELS)
    for _ in range(stops):
        result = run(lab, TRAIN.format(steps=10**9, fault=""), timeout=moments.uniform(0.03, 0.15))
        assert len(result.findings) == 1, result.findings
        assert "our variables are kept" in result.findings[0].message
        rebuild_if_spoiled(lab, mode, result.findings[0].message)
    passes(lab, TRAIN.format(steps=1, fault="") + GRADIENTS + "del model, optimizer, part")


@pytest.mark.parametrize(
    "call",
    ["dist.all_reduce(x); x.item()", "dist.barrier()", "dist.send(x, 1)", "swap((dist.isend, 1))"],
)
def test_without_an_abort_a_blocking_call_costs_no_variables(labs, call):
    finding = fails(
        labs(2, "unabortable"), f"{BATCH}x = torch.ones(1)\nif rank == 0: {call}", "hang"
    )
    assert "variables are kept" in finding.message
    assert "suspect" not in finding.message


@pytest.mark.slow
def test_without_an_abort_an_async_call_costs_a_restart(labs):
    lab = labs(2, "unabortable")
    passes(lab, "kept = 1")
    finding = fails(lab, "if rank: dist.all_reduce(torch.ones(1), async_op=True).wait()", "hang")
    assert "variables are lost" in finding.message
    assert lab["'kept' in globals()"] == [False, False]


def test_calls_straight_to_the_backend_are_watched(labs):
    """As torch_npu's gather and batch_isend_irecv make them."""
    lab = labs(2, "direct")
    code = """
        backend, x = dist.group.WORLD._get_backend(device), torch.full((1,), rank + 1.0)
        parts = [torch.zeros(1), torch.zeros(1)]
        backend.allgather([parts], [x]).wait()
        backend.batch_isend_irecv(["isend", "irecv"], [x, parts[rank]], [1 - rank] * 2).wait()
        assert torch.cat(parts).tolist() == [2.0 - rank] * 2
        """
    assert [call.op for call in passes(lab, code).calls] == ["all_gather", "send", "recv"] * 2
    code = "if rank:\n    backend.allgather([parts], [x]).wait()"
    assert fails(lab, code, "hang").line == 2


SPLIT = """
from unittest import mock
def split(ranks):
    # What an accelerator would make true. gloo can split, but torch only asks it to on one.
    bound = property(lambda group: torch.device("cpu", 0), lambda group, device: None)
    with (
        mock.patch.object(torch.accelerator, "is_available", lambda: True),
        mock.patch.object(torch.accelerator, "current_accelerator", lambda: device),
        mock.patch.object(dist.ProcessGroup, "bound_device_id", bound),
    ):
        options = dist.group.WORLD._get_backend(device).options
        # Otherwise torch splits once for each of gloo's devices, and the two race for one key.
        return dist.split_group(split_ranks=ranks, pg_options=options, backend="cpu:gloo")
"""


def test_a_group_that_is_split_off_is_watched_and_rebuilt(labs):
    lab = labs(4)
    passes(lab, "dist.destroy_process_group()")
    passes(lab, SPLIT + "half = split([[0, 1], [2, 3]])")
    reduce = "x = torch.tensor([rank]); dist.all_reduce(x, group=half)"
    assert fails(lab, "if rank != 3: dist.barrier(half)", "hang").ranks == (2, 3)
    assert [call.members for call in passes(lab, reduce).calls] == [(0, 1)] * 2 + [(2, 3)] * 2
    assert lab["x.item()"] == [1, 1, 5, 5]
    assert fails(lab, "if rank: split([[0, 2], [1, 3]])", "hang").ranks == (0,)
    passes(lab, "half = split([[0, 2], [1, 3]]); " + reduce)
    assert lab["x.item()"] == [2, 4, 2, 4]
    passes(lab, "dist.destroy_process_group()")


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["gloo", *STAND_INS])
def test_the_kits_own_jobs(labs, mode):
    lab = labs(2, mode)
    passes(lab, "x = torch.full((3,), float(rank))")
    assert lab.diff("x").data
    (curve,) = lab.sweep("all_reduce", "1K", repeats=2, warmup=1).rows
    assert not curve.wrong
