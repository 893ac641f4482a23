"""Jobs that were not recorded, read from outside."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from helpers import eventually
from jobs import LOOPBACK, Job, environment

import rankbook
from rankbook._cli import main
from rankbook._core.protocol import Frame
from rankbook._features.recording.live.snapshot import JobSnapshot, Motion, SampledRank

linux = pytest.mark.skipif(sys.platform != "linux", reason="py-spy needs root elsewhere.")
HEAD = f"""\
import ctypes, os, sys, time, torch, torch.distributed as dist
def allow(): ctypes.CDLL(None).prctl(0x59616D61, {os.getpid()})  # PR_SET_PTRACER, for Ubuntu.
allow()
"""
DEADLOCK = """
def train(rank, token="hf_" + "aB3x" * 8):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    loader = iter(torch.utils.data.DataLoader(range(99), num_workers=1))
    for step in range(5):
        if rank == 1 and step == 3:
            continue
        model(torch.ones(2)).sum().backward()
    dist.recv(torch.ones(1), src=0)
"""
FORKED = """
def worker(rank, world_size):
    allow()
    dist.init_process_group("gloo", rank=rank, world_size=world_size)
    train(rank)
torch.multiprocessing.start_processes(worker, (3,), 3, daemon=False, start_method="fork")
"""


def until(pid, condition, **options):
    seen = []

    def look():
        try:
            seen.append(rankbook.explain(pid, seconds=0.4, **options))
        except ProcessLookupError:
            return None
        print(seen[-1])
        return condition(seen[-1]) and seen[-1]

    return eventually(look, 90)


def is_hang(recording):
    return recording.outcome == "failed"


def assert_the_deadlock(recording):
    (finding,) = recording.findings
    assert (finding.kind, finding.ranks, finding.line) == ("hang", (1,), 12)
    assert "ranks 0, 2   wait in DDP's gradient all_reduce during backward" in finding.message
    assert "rank 1       waits in recv(src=0)" in finding.message


@linux
@pytest.mark.broad
def test_a_deadlock_under_torchrun_from_any_of_its_processes(tmp_path):
    text = f"{HEAD}{DEADLOCK}dist.init_process_group('gloo')\ntrain(dist.get_rank())"
    with Job(tmp_path, text, 3, torchrun=LOOPBACK, record=False) as job:
        assert_the_deadlock(until(job.process.pid, is_hang))
        rank = psutil.Process(job.process.pid).children()[-1]
        arguments = ["explain", "--seconds", "0.4", "--to", str(tmp_path / "snapshots")]
        assert main([*arguments, "--pid", str(rank.children()[0].pid)]) == 1
    assert_the_deadlock(rankbook.read_recording(tmp_path / "snapshots"))
    (file,) = (tmp_path / "snapshots").iterdir()
    assert "aB3x" not in file.read_text()
    assert file.stat().st_mode & 0o777 == 0o600


@linux
def test_a_slow_rank_is_no_hang_and_the_job_goes_on(tmp_path):
    train = """
def train(rank):
    step = 7 + (rank == 1)
    while rank == 1 and not os.path.exists("go"):
        time.sleep(0.01)
    dist.all_reduce(torch.ones(1), async_op=True).wait()
    while not os.path.exists("end"):
        step += 1
        dist.barrier()
        time.sleep(0.02)
"""
    with Job(tmp_path, HEAD + train + FORKED, 1, record=False) as job:
        (parent,) = eventually(lambda: Path(f"{job.output}.ranks").exists() and job.ranks())
        text = "ranks 0, 2   wait in the wait() of an async call"
        slow = until(parent.pid, lambda seen: text in repr(seen) and "step in" in repr(seen))
        assert (slow.outcome, slow.findings) == ("incomplete", [])
        assert "but rank 1 may only be slow" in repr(slow)
        assert "step in train: 7 on ranks 0, 2; 8 on rank 1" in repr(slow)
        (child := parent.children()[1]).send_signal(signal.SIGSTOP)
        until(child.pid, lambda seen: "rank 1       is suspended" in repr(seen))
        assert child.status() == psutil.STATUS_STOPPED
        child.send_signal(signal.SIGCONT)
        (tmp_path / "go").touch()
        until(child.pid, lambda seen: seen.ok)


SRUN = """\
#!{python}
import socket, sys
server = socket.create_server(("127.0.0.1", 0))
print(server.getsockname()[1], flush=True)
sys.stdin.read()
"""


@linux
@pytest.mark.slow
def test_the_ranks_of_an_srun_are_not_its_children(tmp_path):
    (srun := tmp_path / "srun").write_text(SRUN.format(python=sys.executable))
    srun.chmod(0o700)
    start = f"""
rank = int(os.environ["SLURM_PROCID"])
dist.init_process_group("gloo", "file://{tmp_path}/store", rank=rank, world_size=3)
train(rank)
"""
    (script := tmp_path / "train.py").write_text(HEAD + DEADLOCK + start)
    with subprocess.Popen([srun], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as fake:
        env = environment() | {"SLURM_SRUN_COMM_PORT": fake.stdout.readline().strip()}
        env |= {"SLURM_JOB_ID": str(fake.pid), "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "3"}
        ranks = [
            psutil.Popen([sys.executable, script], env=env | {"SLURM_PROCID": str(rank)})
            for rank in range(3)
        ]
        try:
            assert_the_deadlock(until(fake.pid, is_hang))
            assert_the_deadlock(until(ranks[2].pid, is_hang))
        finally:
            for rank in ranks:
                for process in (*rank.children(), rank):
                    process.kill()
                rank.wait()


def test_a_pid_that_is_no_job(capsys):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        assert main(["explain", "--pid", str(other.pid)]) == 2
        assert "is no rank of a PyTorch job" in capsys.readouterr().err
    assert main(["explain", "--pid", str(other.pid)]) == 2
    assert f"There is no process {other.pid}" in capsys.readouterr().err
    with pytest.raises(ValueError, match="read_recording"):
        rankbook.explain("logs")


FORBIDDEN = """
import ctypes, os, sys
from rankbook._cli import explain, main
from rankbook._features.recording.live import view
ctypes.CDLL(None).prctl(4, 0)  # PR_SET_DUMPABLE: only root may read it from now on.
if not os.fork():
    os.geteuid() or os.setuid(65534)
    sys.exit(main(["explain", "--pid", str(os.getppid())]))
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@linux
def test_a_process_that_may_not_be_read():
    done = subprocess.run([sys.executable, "-c", FORBIDDEN], capture_output=True, check=False)
    (line,) = done.stderr.decode().splitlines()
    assert (done.returncode, "run `sudo " in line) == (2, True), line


def waiting(rank, call="all_reduce", line=5, motion=Motion.ASLEEP, **rest):
    return SampledRank(rank, motion, [Frame("/far/train.py", line, "train", True)], call, **rest)


def snapshot(*ranks, size=2, began=100.0):
    source = [("/far/train.py", 5, "dist.all_reduce(x)")]
    return JobSnapshot("job", size, "/far/train.py", "node", began, 3.0, [*ranks], source)


OTHER = waiting(1, "barrier", 9)
SEND = waiting(0, "send", arguments={"dst": 1})


@pytest.mark.parametrize(
    ("ranks", "outcome", "text"),
    [
        ([waiting(0), OTHER], "failed", "are in different calls"),
        ([waiting(0), SampledRank(1, Motion.ENDED)], "failed", "why rank 1 ended"),
        ([SEND, waiting(1, "send", arguments={"dst": 0})], "failed", "No send meets its recv"),
        ([SEND, waiting(1, "recv", arguments={"tag": 3})], "failed", "No send meets its recv"),
        ([SEND, waiting(1, "recv", arguments={"src": 0})], "incomplete", "their calls may match"),
        ([waiting(0), waiting(1, line=9)], "incomplete", "their calls may match"),
        ([waiting(0), replace(OTHER, cpu=0.3)], "incomplete", "a transfer may still be at work"),
        ([waiting(0), replace(OTHER, threads=OTHER.stack)], "incomplete", "another thread of"),
        ([waiting(0), replace(OTHER, motion=Motion.WAKING)], "incomplete", "may only be slow"),
        (
            [waiting(0), waiting(1, "", 9, Motion.BUSY, remark="waiting for the device")],
            "incomplete",
            "a device or a transfer",
        ),
        ([waiting(0)], "incomplete", "Not checked: rank 1"),
        ([waiting(0, motion=Motion.MOVING)], "incomplete", "Not checked: rank 1"),
        (
            [waiting(0, motion=Motion.MOVING, waiting=1.0), waiting(1, "", 9, Motion.MOVING)],
            "ok",
            "rank 1 was not, so the latter may be slow",
        ),
    ],
)
def test_what_is_proved(tmp_path, ranks, outcome, text):
    snapshot(*ranks).write(tmp_path)
    recording = rankbook.read_recording(tmp_path)
    assert recording.outcome == outcome
    assert text in " ".join(repr(recording).split())


def test_the_snapshots_of_several_machines_are_joined(tmp_path, capsys):
    snapshot(waiting(0), waiting(2), size=3).write(tmp_path / "a")
    path = snapshot(OTHER, size=3, began=101.0).write(tmp_path / "b")
    assert main(["explain", str(tmp_path), "--json", "-o", str(tmp_path / ".bug.ipynb")]) == 1
    answer = json.loads(capsys.readouterr().out)
    assert (answer["source"], answer["missing_ranks"]) == ("stacks", [])
    assert answer["findings"][0]["ranks"] == [1]
    assert "line 5: dist.all_reduce(x)" in (tmp_path / ".bug.ipynb").read_text()
    with pytest.raises(ValueError, match="Stacks hold no calls"):
        rankbook.read_recording(tmp_path).timeline()
    path.write_text(path.read_text()[:-9])
    assert "damaged or cut short" in " ".join(repr(rankbook.read_recording(tmp_path)).split())
    path.unlink()
    snapshot(OTHER, size=3, began=160.0).write(tmp_path / "b")
    assert "taken at different times" in " ".join(repr(rankbook.read_recording(tmp_path)).split())
