"""Real jobs, recorded and then explained."""

import random
import re
import signal
import subprocess
import sys
import time
from itertools import pairwise

import pytest
from helpers import eventually, passes
from jobs import LOOPBACK, Job, script
from namespaces import FIRST

from rankbook import read_recording
from rankbook._features.recording.on_rank import journal

pytestmark = pytest.mark.broad
MODES = pytest.mark.parametrize("mode", ["gloo", "queued"])
# It prints a digest of everything that it computed.
EVERY_CALL = """
import hashlib, sys
torch.manual_seed(rank)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
model = torch.nn.parallel.DistributedDataParallel(model)
for step in range(3):
    model(torch.randn(8, 4)).square().sum().backward()
x, peer = torch.full((4,), 125349 / 4 + rank), 1 - rank
seen = [p.grad for p in model.parameters()] + [x, *(x.clone() for _ in range(5))]
dist.all_reduce(x)
dist.broadcast(x, 1, async_op=True).wait()
dist.all_gather(seen[-2:], x)
dist.reduce_scatter(seen[-3], [x, x + 1])
dist.all_to_all_single(seen[-4], x * rank)
batch = [dist.P2POp(dist.isend, x, peer), dist.P2POp(dist.irecv, seen[-5], peer)]
for work in dist.batch_isend_irecv(batch):
    work.wait()
dist.barrier(dist.new_group([0, 1]))
try:
    dist.all_gather([x], x)
except (RuntimeError, ValueError) as error:
    seen.append(torch.tensor(len(type(error).__name__)))
dist.all_reduce(x)
heavy = sorted({"IPython", "ipykernel", "ipyparallel", "plotly", "zmq"} & {*sys.modules})
digest = hashlib.md5(str([t.tolist() for t in seen]).encode()).hexdigest()
os.write(1, f"RESULT {rank} {digest} {heavy} {sys.argv[1:]} {__name__}\\n".encode())
dist.destroy_process_group()
"""
LOOP = """
x = torch.ones(1000)
while True:
    dist.all_reduce(x, async_op=True).wait()
    x.fill_(1).sum().item()
"""


def summary(recording):
    return [(f.kind, f.ranks, f.line) for f in recording.findings]


def results(job):
    assert job.wait() == 0, job.printed()
    return sorted(line for line in job.printed().splitlines() if line.startswith("RESULT"))


def has_failed(recording):
    return recording.outcome == "failed"


def is_busy(recording, calls=10):
    traces = recording._traces.values()
    return len(traces) == recording.world_size and all(
        t.rows.seq[-1:].sum() > calls for t in traces
    )


@MODES
def test_a_healthy_job_computes_what_it_does_unrecorded(tmp_path, mode):
    text = script(
        EVERY_CALL.replace("dist.all_gather([x], x)", "pass") if mode != "gloo" else EVERY_CALL,
        mode,
    )
    with Job(tmp_path, text, 2, "--to", "x y", record=False) as plain:
        expected = results(plain)
    torchrun = LOOPBACK if mode == "gloo" else None
    with Job(tmp_path, text, 2, "--to", "x y", torchrun=torchrun) as job:
        assert results(job) == expected
    assert results(job)[0].endswith("[] ['--to', 'x y'] __main__")
    assert "rankbook:" not in job.printed()
    recording = read_recording(job.logs)
    assert (recording.ok, recording.findings) == (True, [])
    ops = "all_reduce broadcast all_gather reduce_scatter all_to_all send recv new_group barrier"
    assert [c.op for c in recording.calls if c.rank == 0][-10:] == [*ops.split(), "all_reduce"]
    buckets = [c for c in recording.calls if c.phase == "backward"]
    assert len(buckets) == 6
    assert all(c.end and "0.weight" in c.parameters and c.line == 7 for c in buckets)
    # The sum of the ranks' values, and the values themselves.
    assert not any(re.search(r"62675\.5|3133[78]\.25", p.read_text()) for p in job.logs.iterdir())
    for figure in (recording.timeline(), recording.traffic(), recording.memory()):
        assert figure.data


@MODES
def test_a_slow_rank_is_no_hang_until_it_has_left(tmp_path, mode):
    code = """
    x = torch.ones(4)
    dist.all_reduce(x); x.sum().item()
    while rank == 1 and not os.path.exists("go"):
        time.sleep(0.1)
    if rank == 0:
        x += 1
        dist.all_reduce(x); x.sum().item()
    dist.destroy_process_group()
    time.sleep(600)
    """
    with Job(tmp_path, script(code, mode)) as job:
        # Before that, one rank may be seen waiting for the other to start.
        texts = "A hang is not proved", "time.sleep(0.1)"
        slow = job.until(lambda seen: all(text in repr(seen) for text in texts))
        assert (slow.outcome, slow.findings) == ("incomplete", [])
        (tmp_path / "go").touch()
        assert summary(job.until(has_failed)) == [("hang", (0, 1), 8)]
        job.kill()
    assert summary(read_recording(job.logs))[0] == ("hang", (0, 1), 8)


# The stand-in starts threads all the time, and SIGTERM leaves no stack if it reaches one of those.
@pytest.mark.parametrize("mode", ["gloo", pytest.param("queued", marks=pytest.mark.slow)])
@pytest.mark.parametrize("seed", range(3))
def test_killed_at_a_random_moment(tmp_path, mode, seed):
    chance = random.Random(seed)
    with Job(tmp_path, script(LOOP, mode), 3) as job:
        assert not has_failed(job.until(is_busy))
        time.sleep(chance.uniform(0, 0.5))
        victim = chance.randrange(3) if seed else None
        if victim is None:
            job.kill()
        else:
            job.ranks()[victim].send_signal(signal.SIGKILL)
            job.wait()
    recording = read_recording(job.logs)
    ranks = (0, 1, 2) if victim is None else (victim,)
    assert {f.kind for f in recording.findings} == {"crash"}, recording
    assert tuple(sorted(r for f in recording.findings for r in f.ranks)) == ranks, recording
    assert recording._as_json()["missing_ranks"] == []


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        ("raise ValueError('bad batch')", "error", "ValueError: bad batch"),
        ("raise SystemExit(3)", "error", "SystemExit: 3"),
        ("os._exit(7)", "crash", "exited with code 7"),
        ("import ctypes; ctypes.string_at(0)", "crash", "SIGSEGV"),
    ],
)
def test_the_rank_that_went_first(tmp_path, fault, kind, words):
    code = f"""
    try:
        for step in range(9):
            if (rank, step) == (1, 5):
                {fault}
            dist.all_reduce(torch.ones(4))
    finally:
        dist.destroy_process_group()
    """
    with Job(tmp_path, script(code), 3) as job:
        assert job.wait() != 0
    recording = read_recording(job.logs)
    assert summary(recording) == [(kind, (1,), 5)], recording
    assert words in recording.findings[0].message
    assert "rankbook/_cli" not in job.printed()


def test_a_timeout_behind_a_slow_rank_is_no_hang_but_one_in_a_deadlock_is(tmp_path):
    code = """
    import datetime, sys
    group = dist.new_group(timeout=datetime.timedelta(seconds=3))
    if sys.argv[1] == "deadlock":
        dist.recv(torch.ones(1), 1 - rank, group)
    time.sleep(600 * rank)
    dist.barrier(group)
    """
    for case in ("slow", "deadlock"):
        with Job(tmp_path, script(code), 2, case) as job:
            job.wait()
    assert summary(slow := read_recording(job.logs, run=1)) == [("error", (0,), 7)]
    assert re.search(r"rank 1 +was last seen at .*line 6: time.sleep", slow.findings[0].message)
    assert summary(read_recording(job.logs, run=2)) == [("hang", (0, 1), 5)]


@MODES
def test_the_straggler_and_the_leak(tmp_path, mode):
    code = """
    kept = []
    for step in range(40):
        time.sleep(0.1 * (rank == 2))
        kept += [torch.ones(2**19)] * (rank == 0)
        dist.all_reduce(x := torch.ones(4)); x.sum().item()
    """
    with Job(tmp_path, script(code, mode), 3) as job:
        job.wait()
    recording = read_recording(job.logs)
    assert recording.ok
    assert summary(recording) == [("straggler", (2,), 6), ("leak", (0,), 6)], recording


def test_files_stay_small_and_totals_count_every_call(tmp_path):
    code = """
    for step in range(12_000):
        dist.all_reduce(torch.ones(1 + step % 5000))
    """
    with Job(tmp_path, script(code), 1) as job:
        job.wait()
    recording, (path,) = read_recording(job.logs), job.logs.iterdir()
    assert path.stat().st_size <= journal.MAX_BYTES
    assert journal.KEPT_CALLS <= len(recording.calls) <= 2 * journal.KEPT_CALLS
    assert recording.calls[-1].seq == 12_001
    row = recording.traffic("op").rows[0]
    assert (row["calls"], row["nbytes"]) == (12_000, sum(4 + n % 5000 * 4 for n in range(12_000)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(
            "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))",
            id="full disk",
        ),
        pytest.param("import rankbook._rank.stacks as s; s.origin = None", id="a bug"),
    ],
)
def test_a_fault_of_its_own_ends_only_the_recording(tmp_path, fault):
    code = f"""
    {fault}
    for step in range(3000):
        dist.all_reduce(x := torch.ones(4))
    while not os.path.exists("go on"): time.sleep(0.02)
    os.write(1, f"RESULT {{x[0].item()}}\\n".encode())
    dist.destroy_process_group()
    """
    with Job(tmp_path, script(code)) as job:
        eventually(lambda: job.printed().count("rankbook: not recording any more") == 2)
        (tmp_path / "go on").touch()
        assert results(job) == ["RESULT 2.0"] * 2
    assert job.printed().count("rankbook: not recording any more") == 2
    assert read_recording(job.logs).outcome == "incomplete", read_recording(job.logs)


@pytest.mark.slow
def test_elastic_restarts_are_runs_of_their_own(tmp_path):
    code = """
    import os, torch, torch.distributed as dist
    attempt, rank = os.environ["TORCHELASTIC_RESTART_COUNT"], int(os.environ["RANK"])
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store{attempt}", rank=rank, world_size=2)
    dist.barrier()
    assert (attempt, rank) != ("0", 1)
    dist.barrier()
    """
    options = ["--max-restarts=1", *LOOPBACK]
    with Job(tmp_path, code.replace("\n    ", "\n"), torchrun=options) as job:
        assert job.wait() == 0, job.printed()
    assert read_recording(job.logs).ok
    assert "restart 1" in repr(read_recording(job.logs))
    assert summary(read_recording(job.logs, run=1)) == [("error", (1,), 6)]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_record_in_a_script_that_starts_its_own_ranks(tmp_path, method):
    code = f"""
import rankbook, torch, torch.distributed as dist
def worker(rank):
    dist.init_process_group("gloo", "file://{tmp_path}/store", rank=rank, world_size=2)
    rankbook.record("logs")
    dist.barrier()
    assert rank == 0
    dist.barrier()
if __name__ == "__main__":
    torch.multiprocessing.start_processes(worker, nprocs=2, start_method={method!r})
"""
    (tmp_path / "train.py").write_text(code)
    subprocess.run([sys.executable, "train.py"], cwd=tmp_path, capture_output=True, check=False)
    assert summary(read_recording(tmp_path / "logs")) == [("error", (1,), 7)]


def test_record_in_a_lab_leaves_the_watcher_alone(labs, tmp_path):
    result = passes(labs(2), f"import rankbook; rankbook.record({str(tmp_path)!r}); dist.barrier()")
    assert [call.op for call in result.calls] == ["barrier"] * 2
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("path", ["ddp_join_uneven", "any_source_recv", "uneven_all_to_all"])
def test_correct_programs_that_look_wrong(tmp_path, path, pytestconfig):
    code = (pytestconfig.getoption("cases") / "correct" / f"{path}.py").read_text()
    with Job(tmp_path, script(f"{code}\ndist.barrier()"), int(code.split()[2])) as job:
        assert job.wait() == 0, job.printed()
    assert "rankbook:" not in job.printed()
    assert read_recording(job.logs).findings == []


def test_two_machines_with_folders_and_clocks_of_their_own(tmp_path, hosts):
    code = """
    for step in range(5 + (rank == 3)):
        dist.all_reduce(torch.ones(4))
    dist.destroy_process_group()
    time.sleep(600)
    """
    (tmp_path / "skew").mkdir()
    (tmp_path / "skew/ahead.py").write_text(
        "import time\n_time = time.time\ntime.time = lambda: _time() + 3600\n"
    )
    text = "import os; os.environ['GROUP_RANK'] == '1' and __import__('skew.ahead'); " + script(
        code
    )

    def machine(number):
        options = ["--nnodes=2", f"--node-rank={number}", f"--master-addr={FIRST}"]
        how = {"torchrun": options, "prefix": hosts[number], "env": {"GLOO_SOCKET_IFNAME": "wire"}}
        return Job(tmp_path, text, to=f"logs/machine{number}", **how)

    with machine(0) as first, machine(1):
        first.logs = tmp_path / "logs"
        recording = first.until(lambda seen: has_failed(seen) and is_busy(seen, 5))
    assert summary(recording) == [("hang", (3,), 3)]
    assert "The times of ranks 2, 3 were moved" in repr(recording)
    starts = [call.start for call in recording.calls]
    assert max(starts) - min(starts) < 300


def test_gloos_own_dumps(tmp_path):
    code = """
    import datetime
    group = dist.new_group(timeout=datetime.timedelta(seconds=3))
    def dump(name):
        native = torch._C._distributed_c10d
        for suffix in ("", ".json"):
            os.makedirs(name + suffix, exist_ok=True)
            with open(f"{name}{suffix}/trace_{rank}{suffix}", "wb") as file:
                file.write(native._dump_fr_trace_json() if suffix else native._dump_fr_trace())
    x = torch.ones(6)
    dist.all_reduce(x, group=group)
    dist.gather(x, [x.clone() for _ in range(3)] if rank == 0 else None)
    dist.scatter(x, [x.clone() for _ in range(3)] if rank == 0 else None)
    dump("healthy")
    if rank != 1:
        work = dist.all_reduce(x, group=group, async_op=True)
    dump("stuck")
    try:
        rank == 1 or work.wait()
    except RuntimeError:
        pass
    dump("timed out")
    dist.barrier()
    """
    with Job(tmp_path, script(code), 3, record=False) as job:
        assert job.wait() == 0, job.printed()
    for suffix, line in [("", 16), (".json", 0)]:
        assert read_recording(tmp_path / f"healthy{suffix}").findings == []
        for name in ("stuck", "timed out"):
            recording = read_recording(tmp_path / f"{name}{suffix}")
            assert summary(recording) == [("hang", (1,), line)]
            assert "not proved" in recording.findings[0].message


def test_a_bucket_of_ddp_has_ended_before_the_call_after_its_backward(tmp_path):
    code = """
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
    for step in range(200):
        model(torch.randn(8, 256)).sum().backward()
        dist.barrier()
    """
    with Job(tmp_path, script(code), 2) as job:
        job.wait()
    calls = [call for call in read_recording(job.logs).calls if call.rank == 0]
    pairs = [(one, after) for one, after in pairwise(calls) if one.phase == "backward"]
    assert len(pairs) == 200
    assert all(one.end <= after.start for one, after in pairs)
