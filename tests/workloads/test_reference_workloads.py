"""The four programs that the kit exists for, as cells and as spawn-style scripts."""

import json
from pathlib import Path

import pytest
import torch
from helpers import assert_healthy, fails, passes, run
from torch import nn

import rankbook

pytestmark = pytest.mark.broad

SCRIPTS = Path(__file__).parent / "scripts"

MATRICES = """
    import rankbook
    module = torch.get_device_module(device)
    stream = module.Stream()
    weight = torch.ones(side, side, dtype=torch.float16, device=device)
    gradient = torch.zeros_like(weight)
    state = torch.rand_like(weight)
    for iteration in range(1000):
        total = torch.empty_like(state)
        total = state + weight + gradient
        state = torch.nn.functional.linear(total, state)
        with module.stream(stream):
            dist.all_reduce(state)
        rankbook.log_memory(iteration)
    """
TRAINING = """
    from torch import nn
    torch.manual_seed(rank)
    network = nn.Sequential(nn.Linear(5, 10), nn.ReLU(), nn.Linear(10, 5))
    model = nn.parallel.DistributedDataParallel(network.to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    inputs = torch.full((10, 5), rank + 1.0, device=device)
    targets = torch.full((10, 5), 2.0 - rank, device=device)
    losses = []
    def step():
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    """


def worker(lab, script, *more):
    arguments = ["rank", "world_size", repr(lab.backend), "device", *map(str, more)]
    return f"{SCRIPTS / script}:worker({', '.join(arguments)})"


def test_in_flight(device_labs, pxrun):
    lab = device_labs(4)
    result = pxrun(lab, worker(lab, "in_flight.py"), show=True)
    assert result.findings == []
    for rank in range(4):
        ends = [list(range(32)), [48 + 8 * rank, 52 + 8 * rank], list(range(48, 80, 4))]
        assert json.loads(result.stdout[rank]) == ends
        calls = [call for call in result.calls if call.rank == rank]
        assert [call.op for call in calls] == ["all_gather", "reduce_scatter", "all_reduce"]
        assert [[x for s in call.after for x in s.values.flat] for call in calls] == ends
    assert "undefined" in lab.show().to_json()


@pytest.fixture
def bare(device_labs):
    """Two ranks, and the bytes that other tests have left on each."""
    lab = device_labs(2)
    # cuBLAS takes a workspace from the allocator in its first product.
    warm_up = "torch.nn.functional.linear(*torch.ones(2, 64, 64, device=device).half());"
    lab.release()
    passes(lab, f"import gc; weight = gradient = state = total = None; gc.collect(); {warm_up}")
    samples = passes(lab, "pass", memory=True).memory
    return lab, [samples[rank][-1].allocated for rank in range(2)]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["cell", "script"])
def test_four_matrices_after_an_iteration_and_six_at_the_peak(bare, pxrun, form):
    lab, before = bare
    lab["side"] = side = 64 if lab.device == "cpu" else 1024
    iterations = 1000 if form == "cell" else 50
    if form == "cell":
        result = run(lab, MATRICES, memory=True)
    else:
        result = pxrun(lab, worker(lab, "memory_curve.py", side, iterations, True), memory=True)
    assert (result.ok, [finding.kind for finding in result.findings]) == (True, ["nonfinite"])
    for rank in range(2):
        assert result.stdout[rank].startswith("iter:  0\nmemory (MiB) | allocated: ")
        log = rankbook.read_memory_log(result.stdout[rank])
        assert (len(log.memory[0]), log.findings) == (iterations, [])
        at_calls = [sample for sample in result.memory[rank] if sample._op]
        for samples in (log.memory[0][1:], at_calls[1:]):
            figures = [figure for s in samples for figure in (s.allocated, s.max_allocated)]
            matrices = [(figure - before[rank]) / (2 * side**2) for figure in figures]
            # The log rounds to a millionth of a MiB.
            assert matrices == pytest.approx([4, 6] * len(samples), abs=1e-3)
    assert lab.memory().data


def test_a_plain_cell_that_leaks(device_labs):
    lab = device_labs(2)
    loop = """
        kept = []
        for step in range(64):
            grads = torch.ones(512, 512, device=device)
            dist.all_reduce(grads)
            if rank == 1:
                kept.append(grads)
        """
    plain = run(lab, loop)
    passes(lab, "del kept")
    counted = run(lab, loop, memory=True)
    passes(lab, "del kept")
    for result in (plain, counted):
        (finding,) = result.findings
        assert (result.ok, finding.kind, finding.ranks) == (True, "leak", (1,))
        assert "1.0 MiB" in finding.message
    assert counted.findings[0].line == 3


@pytest.mark.parametrize("memory", [False, True])
def test_out_of_memory_comes_with_the_curve_and_the_largest_tensors(device_labs, memory):
    lab = device_labs(2)
    code = """
        hoard = torch.ones(2**21, device=device)
        for size in (1, 2, 3, 2**58):
            dist.all_reduce(torch.ones(1, device=device))
            torch.empty(size, device=device)
        """
    result = run(lab, code, memory=memory)
    assert (result.findings[0].kind, result.findings[0].line) == ("error", 4)
    assert all(len(result.memory[rank]) >= 2 for rank in range(2))
    listed = [note.text for note in lab.memory().layout.annotations if "hoard" in note.text]
    assert "8.0 MiB" in listed[0]
    passes(lab, "del hoard")
    assert_healthy(lab)


@pytest.fixture(scope="module")
def one_process_losses():
    """DDP starts from rank 0's parameters, and follows the mean of the ranks' gradients."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = nn.Sequential(nn.Linear(5, 10), nn.ReLU(), nn.Linear(10, 5))
    steps = []
    for _ in range(30):
        losses = [
            (network(torch.full((10, 5), rank + 1.0)) - (2 - rank)).square().mean()
            for rank in range(2)
        ]
        network.zero_grad()
        (sum(losses) / 2).backward()
        for parameter in network.parameters():
            parameter.data -= 0.001 * parameter.grad
        steps.append([loss.item() for loss in losses])
    return [pytest.approx(list(losses), rel=1e-5) for losses in zip(*steps, strict=True)]


def assert_thirty_reductions(result, lab):
    for rank in range(2):
        calls = [call for call in result.calls if (call.rank, call.op) == (rank, "all_reduce")]
        described = [(c.shape, c.dtype, c.group, c.device.partition(":")[0]) for c in calls]
        assert described == [((115,), "float32", "default", lab.device)] * 30
        assert all(call.start <= call.end for call in calls)
        assert all((call.stream is None) == (lab.device == "cpu") for call in calls)


def test_data_parallel_training(device_labs, one_process_losses, tmp_path):
    lab = device_labs(2)
    passes(lab, TRAINING)
    result = passes(lab, "for _ in range(30): step()")
    assert_thirty_reductions(result, lab)
    assert lab["losses"] == one_process_losses
    assert [list(curve.y) for curve in lab.show("losses").data] == one_process_losses
    assert torch.equal(*lab["nn.utils.parameters_to_vector(model.parameters())"])

    assert "all_reduce" in lab.timeline(trace=tmp_path / "trace.json").to_json()
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    details = [event["args"] for event in events if event["name"] == "all_reduce"]
    assert sorted(each["rank"] for each in details) == [0] * 30 + [1] * 30
    assert {(each["count"], each["bytes"], each["finished"]) for each in details} == {
        (115, 460, True)
    }
    assert all(each["source"].endswith("loss.backward()") for each in details)


def test_data_parallel_script(device_labs, pxrun, one_process_losses):
    lab = device_labs(2)
    result = pxrun(lab, worker(lab, "data_parallel.py"))
    assert result.findings == []
    assert_thirty_reductions(result, lab)
    assert [json.loads(result.stdout[rank]) for rank in range(2)] == one_process_losses


def test_training_goes_on_after_a_hang(device_labs, one_process_losses):
    lab = device_labs(2)
    passes(lab, TRAINING)
    passes(lab, "for _ in range(10): step()")
    fails(lab, "if rank == 0: step()", "hang")
    passes(lab, "del losses[10:]\nfor _ in range(20): step()")
    assert lab["losses"] == one_process_losses


def test_smoke_test_on_two_machines_of_two_ranks(labs, pxrun):
    arguments = 'rank % 2, main, "GLOO", 2, 2, rank // 2, "tcp://127.0.0.1:29514"'
    # Other tests have given the shared ranks one seed.
    passes(labs(4), "torch.manual_seed(rank);")
    result = pxrun(labs(4), f"{SCRIPTS / 'smoke.py'}:worker({arguments})")
    assert result.findings == []
    assert len({float(text) for text in result.stdout.values()}) == 4
    barriers = [call.members for call in result.calls if (call.rank, call.op) == (3, "barrier")]
    assert barriers == [(0, 1, 2, 3), (2, 3)]


@pytest.mark.parametrize("script", sorted(path.name for path in SCRIPTS.glob("*.py")))
def test_run_whole_each_is_told_to_call_its_worker(labs, pxrun, script):
    with pytest.raises(rankbook.CellError, match=f"%pxrun .*{script}:worker"):
        pxrun(labs(2), str(SCRIPTS / script))
