"""Jobs that a signal ends."""

import os
import re
import signal
import sys

import pytest
from jobs import Job, script

from rankbook import read_recording

pytestmark = pytest.mark.broad
HANGS = {
    "left": "if rank != 1:\n    dist.barrier()\ndist.destroy_process_group()\ntime.sleep(600)",
    "deadlock": "dist.recv(torch.ones(1), (rank + 1) % 3)",
}
SIGNALS = pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGKILL"])


def end(job, name):
    if name == "SIGKILL":
        job.kill()
        return
    os.kill(job.process.pid, signal.Signals[name])
    job.wait()


def has_waited(recording):
    waits = [trace.last.still for trace in recording._traces.values() if trace.last.waits]
    return len(waits) > 1 and min(waits) > 1.5


@pytest.mark.parametrize(
    ("hang", "name"),
    # No rank that waits in gloo would act on SIGINT.
    [("left", "SIGTERM"), ("left", "SIGINT"), ("left", "SIGKILL"), ("deadlock", "SIGTERM")],
)
def test_a_hang_stays_a_hang(tmp_path, hang, name):
    code = f"kept = dist.group.WORLD\ndist.barrier()\n{HANGS[hang]}"
    with Job(tmp_path, script(code), 3) as job:
        before = job.until(lambda seen: seen.outcome == "failed" and has_waited(seen))
        end(job, name)
    after = read_recording(job.logs)
    assert [f.kind for f in after.findings] == ["hang"], after
    assert after.findings[0].message == before.findings[0].message
    assert float(re.search(r"had waited for up to ([\d.]+) s", repr(after))[1]) >= 1.5
    assert "idle" not in "".join(after.timeline().layout.yaxis.ticktext)
    bars = [bar for bar in after.timeline().data if bar.name == "rank 0 waiting"]
    assert bars[0].x[-1] >= (1.5 if "(s)" in after.timeline().layout.xaxis.title.text else 1500)


@SIGNALS
def test_a_slow_rank_does_not_become_a_hang(tmp_path, name):
    with Job(
        tmp_path, script("dist.barrier()\ntime.sleep(600 * (rank == 1))\ndist.barrier()"), 3
    ) as job:
        job.until(has_waited)
        end(job, name)
    after = read_recording(job.logs)
    assert "hang" not in [finding.kind for finding in after.findings]
    assert after.outcome == "failed"
    assert re.search(
        r"A hang is not proved.*ranks 0, 2 +wait in barrier", repr(after), re.DOTALL
    ), after


@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_the_last_calls_are_counted(tmp_path, name):
    code = f"""
    import signal
    for step in range(700):
        dist.all_reduce(torch.ones(4))
    os.kill(os.getpid(), signal.{name})
    """
    with Job(tmp_path, script(code), 1) as job:
        assert job.wait() == 1
    recording = read_recording(job.logs)
    assert [finding.kind for finding in recording.findings] == ["crash"]
    assert recording.traffic("op").rows[0]["calls"] == 700
    assert "may be missing" not in repr(recording)


def test_a_transport_error_that_came_first_is_named_first(tmp_path):
    code = """
    import atexit, subprocess
    def until_rank_0_has_written():
        # Twice, since the first line may have been dated before the error.
        for _ in range(2):
            open("mark", "w").close()
            while not subprocess.check_output("find logs -name 'rank-0*' -newer mark", shell=True):
                time.sleep(0.05)
    dist.barrier()
    if rank == 1:
        atexit.register(until_rank_0_has_written)
        raise RuntimeError("Gloo connectFullMesh failed with [gloo/transport/tcp/pair.cc:1]")
    time.sleep(600)
    """
    with Job(tmp_path, script(code)) as job:
        job.wait()
    recording = read_recording(job.logs)
    assert [(f.kind, f.ranks) for f in recording.findings] == [("error", (1,))], recording
    assert "connectFullMesh" in recording.findings[0].message
    assert "Afterwards, rank 0 got SIGTERM" in repr(recording)


@pytest.mark.skipif(sys.platform != "linux", reason="It signals one thread.")
def test_sigterm_that_reaches_a_native_thread(tmp_path):
    code = """
    import ctypes, pathlib, signal
    dist.barrier()
    while os.system("ls logs/rank-0*"):
        time.sleep(0.05)
    tasks = pathlib.Path("/proc/self/task").iterdir()
    native = next(int(task.name) for task in tasks if "gloo_tcp" in (task / "comm").read_text())
    ctypes.CDLL(None).tgkill(os.getpid(), native, int(signal.SIGTERM)); time.sleep(600)
    """
    with Job(tmp_path, script(code), 1) as job:
        job.wait()
    (finding,) = read_recording(job.logs).findings
    assert "SIGTERM" in finding.message
    assert finding.line == 8
