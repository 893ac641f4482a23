import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import textwrap

import psutil
import pytest
from absent_gpus import ABSENT_GPUS
from helpers import alive, eventually

from rankbook._core.ops import OPS
from rankbook._features.healthcheck import rendezvous
from rankbook._features.healthcheck.faults import fault
from rankbook._features.healthcheck.spec import CheckError, Spec
from rankbook._features.healthcheck.steps import CheckState, CheckStep, partner

STAGES = ["devices", "rendezvous", "barrier", "machine groups", "ops", "pairs", "random"]
# For checks that must not run out of time on a busy machine, and for those that must.
PATIENT, BRIEF = "--timeout=120", "--timeout=6"
# Run at the start of the process that the ranks are forked from.
SABOTAGE = """
import os, signal, sys, time
if "rankbook._features.healthcheck" in sys.orig_argv:
    import torch, torch.distributed as dist
    def before(name, action):
        plain = getattr(dist, name)
        def spoiled(*args, **options):
            action(int(os.environ["RANK"]), *args)
            return plain(*args, **options)
        setattr(dist, name, spoiled)
{}
"""


class Check(subprocess.Popen):
    def report(self):
        out, self.errors = self.communicate(timeout=280)
        assert out, self.errors
        report = json.loads(out)
        assert self.returncode == (0 if report["ok"] else 1)
        return report

    def failure(self):
        *earlier, last = self.report()["stages"]
        assert all(stage["ok"] for stage in earlier)
        assert not last["ok"]
        return last

    def family(self):
        return psutil.Process(self.pid).children(recursive=True)


@pytest.fixture
def check(tmp_path):
    started = []

    def start(*flags, sabotage="", as_json=True, **env):
        if sabotage:
            folder = tmp_path / str(len(started))
            folder.mkdir()
            code = textwrap.indent(textwrap.dedent(sabotage), "    ")
            (folder / "sitecustomize.py").write_text(SABOTAGE.format(code))
            env["PYTHONPATH"] = os.pathsep.join(
                filter(None, [str(folder), os.getenv("PYTHONPATH")])
            )
        command = [sys.executable, "-m", "rankbook", "check", "--backend=GLOO", *flags]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(Check(command + ["--json"] * as_json, env=os.environ | env, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def url():
    """The port stays reserved. Machine 0 can still bind it, since this socket does not listen."""
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        yield f"--dist-url=tcp://127.0.0.1:{reserved.getsockname()[1]}"


def pause_in_barrier(mark):
    return f"before('barrier', lambda *_: (open({str(mark)!r}, 'w'), time.sleep(999)))"


def test_a_healthy_machine_passes_every_stage(check):
    process = check("--num-gpus", "3", PATIENT, as_json=False)
    out, errors = process.communicate()
    assert (process.returncode, errors) == (0, "")
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert "torch" in lines[0]
    assert any(line.startswith("2 0 cpu") for line in lines)
    assert all(any(line.startswith(f"ok {stage}") for line in lines) for stage in STAGES)
    assert all(op in out for op in OPS)
    assert "3 pairs" in out
    assert len({line.split()[-1] for line in lines[-5:-2]}) == 3
    assert lines[-1] == "Passed: gloo on cpu works."


@pytest.mark.broad
def test_two_machines_give_one_report(check, url):
    flags = "--ranks=2", "--num-machines=2", url, PATIENT
    second, first = check(*flags, "--machine-rank=1", "--verbose"), check(*flags)
    report = first.report()
    assert report["ok"]
    assert report == second.report()
    assert " ".join(report) == "ok summary backend versions machines notes stages retries"
    assert " ".join(report["machines"][1]) == "machine host interface devices versions"
    assert " ".join(report["stages"][0]) == "name ok text ranks pairs"
    assert [stage["name"] for stage in report["stages"]] == STAGES
    assert report["stages"][3]["text"] == "2 groups of 2"
    assert second.errors
    assert not first.errors


@pytest.mark.broad
def test_a_killed_rank_is_named(check):
    kill = "before('all_gather', lambda rank, *_: rank == 1 and os.kill(os.getpid(), 9))"
    stage = check("--ranks=3", PATIENT, sabotage=kill).failure()
    assert (stage["name"], stage["ranks"]) == ("ops", [1])
    assert stage["text"].startswith("Rank 1 died in all_gather, by SIGKILL.")


@pytest.mark.broad
def test_a_port_in_use(check):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        text = check(f"--dist-url=localhost:{port}").failure()["text"]
    assert f"Port {port} of localhost is in use" in text


@pytest.mark.broad
def test_listens_on_loopback_only_and_leaves_nothing_when_killed(check, tmp_path):
    process = check("--ranks=2", PATIENT, sabotage=pause_in_barrier(tmp_path / "mark"))
    eventually((tmp_path / "mark").exists, 200)
    family = alive(process.family())
    listening = [c for p in family for c in p.net_connections() if c.status == "LISTEN"]
    assert {c.laddr.ip for c in listening} == {"127.0.0.1"}
    process.kill()
    eventually(lambda: not alive(family))


@pytest.mark.slow
def test_an_interrupt_names_the_stage(check, tmp_path):
    process = check("--ranks=2", PATIENT, sabotage=pause_in_barrier(tmp_path / "mark"))
    eventually((tmp_path / "mark").exists, 200)
    process.send_signal(signal.SIGINT)
    assert process.failure()["text"].startswith("Interrupted.")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_one_rank(check, method):
    assert check("--ranks=1", PATIENT, RANKBOOK_START_METHOD=method).report()["ok"]


@pytest.mark.slow
def test_a_stopped_rank_is_told_from_those_that_wait_for_it(check):
    stop = "before('barrier', lambda rank: rank == 2 and os.kill(os.getpid(), signal.SIGSTOP))"
    stage = check("--ranks=3", BRIEF, sabotage=stop).failure()
    assert (stage["name"], stage["ranks"]) == ("barrier", [2])
    assert "Rank 2 stopped answering" in stage["text"]
    assert "Ranks 0, 1 still waited" in stage["text"]


@pytest.mark.slow
def test_a_wrong_result(check):
    spoil = "before('broadcast', lambda rank, x: rank == 0 and x[:5].add_(1))"
    stage = check("--ranks=2", PATIENT, sabotage=spoil).failure()
    assert "Ranks 0, 1 failed in broadcast: the number of wrong elements is 5" in stage["text"]


@pytest.mark.slow
def test_a_hanging_collective_is_traced_to_a_pair(check):
    dead_link = """
        before('barrier', lambda rank: time.sleep(999))
        before('send', lambda rank, x, peer: {rank, peer} == {1, 3} and time.sleep(999))
    """
    report = check("--ranks=4", BRIEF, sabotage=dead_link).report()
    assert report["stages"][-1]["name"] == "barrier"
    assert report["retries"][0]["stages"][-1]["pairs"] == [[1, 3]]
    assert "between ranks 1 and 3" in report["summary"]


@pytest.mark.slow
def test_a_failing_backend_is_retried_with_its_workarounds_and_then_gloo(check):
    stand_in = """
        from dataclasses import replace
        from rankbook._core.devices import BACKENDS, DEVICE_TYPES
        dist.is_backend_available = lambda name: True
        BACKENDS["nccl"] = replace(BACKENDS["nccl"], queued=False)
        DEVICE_TYPES["cpu"] = replace(DEVICE_TYPES["cpu"], backends=("gloo", "nccl"))
        join = dist.init_process_group
        def init_process_group(backend, **options):
            if backend == "nccl" and not os.environ.get("NCCL_P2P_DISABLE"):
                raise RuntimeError("no peer access")
            join("gloo", **options)
        dist.init_process_group = init_process_group
    """
    report = check("--ranks=2", "--backend=NCCL", PATIENT, sabotage=stand_in).report()
    assert not report["ok"]
    assert "no peer access" in report["stages"][-1]["text"]
    assert "It passes with NCCL_P2P_DISABLE=1" in report["summary"]
    assert "gloo on cpu passes" in report["summary"]


@pytest.mark.slow
def test_ranks_share_on_every_machine_if_one_has_too_few_gpus(check, url):
    flags = "--backend=nccl", "--ranks=2", "--num-machines=2", url, PATIENT
    env = {"sabotage": ABSENT_GPUS, "NCCL_HOSTID": "inherited"}
    both = [check(*flags, GPUS="2", **env), check(*flags, "--machine-rank=1", GPUS="1", **env)]
    for report in [process.report() for process in both]:
        assert report["ok"], report["stages"][-1]
        assert report["stages"][0]["text"] == "GPU 0, GPU 1"
        assert report["machines"][1]["devices"] == ["cuda:0", "cuda:0"]
        assert "the links between devices were not checked" in report["summary"]


@pytest.mark.slow
def test_a_missing_gpu_fails_a_check_that_counts_gpus(check):
    stage = check("--backend=nccl", "--num-gpus=2", sabotage=ABSENT_GPUS, GPUS="1").failure()
    assert "--num-gpus is 2, but torch sees 1" in stage["text"]


@pytest.mark.slow
def test_a_backend_that_cannot_run_here(check):
    stage = check("--backend=hccl", ASCEND_RT_VISIBLE_DEVICES="").failure()
    assert "hccl cannot run here" in stage["text"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("machine", "words"), [(0, "Machine 1 (ranks 2, 3) never"), (1, "Machine 0 never arrived")]
)
def test_a_machine_that_never_arrives(check, url, machine, words):
    flags = "--ranks=2", "--num-machines=2", f"--machine-rank={machine}", url, "--timeout=1s"
    assert words in check(*flags).failure()["text"]


@pytest.mark.slow
def test_both_machines_report_a_disagreement(check, url):
    flags = "--num-machines=2", url, PATIENT
    for process in [check(*flags, "--ranks=2"), check(*flags, "--ranks=1", "--machine-rank=1")]:
        assert "--num-gpus): machine 0 has 2, machine 1 has 1" in process.failure()["text"]


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize(
    ("lost", "words"), [(0, "Lost contact with machine 0"), (1, "Rank 1 (machine 1) went away")]
)
def test_a_machine_that_is_lost_halfway(check, url, lost, words, how):
    vanish = f"before('barrier', lambda rank: rank == {lost} and os.killpg(0, {int(how)}))"
    flags = "--ranks=1", "--num-machines=2", url, "--timeout=15"
    machines = [check(*flags, f"--machine-rank={n}", sabotage=vanish) for n in range(2)]
    assert words in machines[1 - lost].failure()["text"]
    machines[lost].failure()


@pytest.mark.slow
def test_another_program_at_the_address(check):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        url = f"--dist-url=tcp://127.0.0.1:{mute.getsockname()[1]}"
        stage = check("--num-machines=2", "--machine-rank=1", url, "--timeout=1").failure()
    assert "did not answer as machine 0 would" in stage["text"]


def info(machine, **changes):
    return {"machine": machine, "machines": 3, "ranks": 2, "backend": "gloo"} | changes


@pytest.mark.parametrize(
    ("infos", "words"),
    [
        ([info(0), info(1, machines=2)], "--num-machines: machine 0 has 3, machine 1 has 2"),
        ([info(0), info(1, backend="nccl")], "disagree on --backend"),
        ([info(0), info(2), info(2)], "2 machines have --machine-rank 2"),
        ([info(0)], r"Machines 1, 2 \(ranks 2–5\) never arrived"),
    ],
)
def test_cards_that_do_not_fit(infos, words):
    spec = Spec(**info(0), address="::1", host="localhost")
    with pytest.raises(CheckError, match=words):
        rendezvous.agree(infos, spec)


def test_versions_that_differ_are_named():
    infos = [info(n, versions={"Python": "3.11", "torch": f"2.1{n}"}) for n in range(2)]
    assert rendezvous.differences(infos) == [
        "The versions of torch differ: machine 0 has 2.10, machine 1 has 2.11."
    ]


@pytest.mark.parametrize("ranks", range(1, 9))
def test_each_pair_meets_once(ranks):
    met = [(a, b) for n in range(ranks) for a in range(ranks) if a < (b := partner(a, n, ranks))]
    assert sorted(met) == list(itertools.combinations(range(ranks), 2))


def test_equal_random_numbers_fail():
    states = {rank: CheckState("done", number) for rank, number in enumerate([5, 7, 5])}
    assert fault(CheckStep("random"), states, Spec()).ranks == [0, 2]
