"""`rankbook selftest` on a sound lab and on broken ones, and its choice of devices."""

import os
import re
import socket
import subprocess
import sys
from dataclasses import replace

import pytest
from failing_programs import CASES

from rankbook._core.devices import Machine
from rankbook._features.selftest import rows, supervise
from rankbook._features.selftest.case import Case
from rankbook._features.selftest.judge import CaseError, run_case
from rankbook._features.selftest.table import Table
from rankbook._features.selftest.worker import SelftestJob

OK, FAILED, SKIPPED = "ok", "FAILED", "not checked"
# Runs in the process that owns the lab. Its ranks get `on_ranks.py`.
SITE = """
import sys
if "import worker" in " ".join(sys.orig_argv):
    import functools, rankbook._lab
    rankbook._lab.Lab = functools.partial(rankbook._lab.Lab, preload=["on_ranks", "torch._dynamo"])
    import in_worker
"""
BROKEN_BACKEND = """
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

scatter, construct = dist.scatter, DDP.__init__
dist.scatter = lambda y, *args, **options: (scatter(y, *args, **options), y.add_(1))

def doubles_gradients(self, module):
    construct(self, module)
    for weight in module.parameters():
        weight.register_hook(lambda gradient: 2 * gradient)

DDP.__init__ = doubles_gradients
"""
BROKEN_PRODUCT = """
from rankbook._cluster.supervise import recovery
from rankbook._diagnose import failures

diagnose, recover = failures.diagnose, recovery.recover

def blames_rank_1(scene):
    findings, marked = diagnose(scene)
    if findings and findings[0].kind == "mismatch":
        findings[0].ranks = (1,)
    return findings, marked

def replaces_rank_0_too(cluster, gone, *rest):
    if gone:
        cluster.kill({0})
    return recover(cluster, {0, *gone} if gone else gone, *rest)

failures.diagnose, recovery.recover = blames_rank_1, replaces_rank_0_too
"""


@pytest.fixture
def selftest(tmp_path):
    def run(*flags, on_ranks="", in_worker=""):
        modules = {"sitecustomize": SITE, "on_ranks": on_ranks, "in_worker": in_worker}
        for name, code in modules.items():
            (tmp_path / f"{name}.py").write_text(code)
        (folder := tmp_path / "empty").mkdir()
        command = [sys.executable, "-m", "rankbook", "selftest", "--device=cpu", *flags]
        env = os.environ | {"PYTHONPATH": str(tmp_path)}
        done = subprocess.run(
            command, env=env, cwd=folder, capture_output=True, text=True, check=False
        )
        print(done.stdout, done.stderr)
        assert list(folder.iterdir()) == []
        assert str(tmp_path) not in done.stdout
        assert sys.prefix not in done.stdout
        return done.returncode, done.stdout

    return run


def cells(output):
    lines = [line.split("|")[1:-2] for line in output.splitlines() if line.startswith("|")]
    return {row.strip(): [cell.strip() for cell in rest] for row, *rest in lines[2:]}


@pytest.mark.broad
def test_a_sound_lab_passes_on_as_few_ranks_as_two_gpus_give(selftest):
    code, output = selftest("--ranks=2")
    assert cells(output) == {row: [OK] * 3 for row in rows.ROWS} | {
        "device-side assert": [SKIPPED] * 3
    }
    assert re.search(r"rankbook \d.*torch \d.*\n.*2 ranks on cpu, gloo", output)
    assert "No accelerator was checked." in output
    assert output.endswith("Passed: 5 ok, 0 failed, 1 not checked.\n")
    assert code == 0


@pytest.mark.broad
@pytest.mark.slow
def test_each_fault_of_the_backend_or_of_rankbook_fails_its_own_cell(selftest):
    code, output = selftest(on_ranks=BROKEN_BACKEND, in_worker=BROKEN_PRODUCT)
    assert cells(output) == {
        "ops": [FAILED, FAILED, OK],
        "hang": [OK, FAILED, OK],
        "mismatch": [FAILED, FAILED, OK],
        "exception": [OK, FAILED, OK],
        "device-side assert": [SKIPPED] * 3,
        "dead rank": [FAILED, FAILED, OK],
    }
    assert "scatter of torch.float32 gave 4096 wrong elements" in output
    assert "Tensor-likes are not close" in output
    assert "The finding names rank 1, not rank 0." in output
    assert "It should replace rank 2, but it replaced ranks 0, 2." in output
    assert code == 1


@pytest.mark.slow
@pytest.mark.broad
def test_a_lab_that_does_not_start_is_a_failure(selftest):
    code, output = selftest(on_ranks="raise OSError('the driver is too old')")
    assert cells(output) == {row: [SKIPPED] * 3 for row in rows.ROWS}
    assert re.search("FAILED: starting a lab.*the driver is too old", output, re.DOTALL)
    assert code == 1


# A real lab would have to be waited for. This worker passes each row but two.
WORKER = """
import json, os, signal, sys
events = []
for row in json.loads(sys.argv[1])[-1]:
    events.append({"event": "begin", "row": row, "column": "result"})
    if row in ("hang", "exception"):
        break
    events.append({"event": "end", "row": row, "column": "result", "outcome": "ok", "text": ""})
    events.append({"event": "row", "row": row})
os.write(1, "".join(json.dumps(event) + "\\n" for event in events).encode())
if row == "hang":
    signal.pause()
"""


def test_a_row_that_never_ends_or_ends_the_worker_stops_no_other(monkeypatch, capsys):
    monkeypatch.setattr(supervise, "MARGIN", 0)
    table = Table()
    supervise.supervise([sys.executable, "-c", WORKER], SelftestJob(None, None, None, 1, []), table)
    assert not table.conclude()
    output = capsys.readouterr().out
    assert [first for first, *_ in cells(output).values()] == [OK, FAILED, OK, FAILED, OK, OK]
    assert "FAILED: hang, result\n\n    The lab gave no answer for 1 s." in output


def test_a_failure_names_no_private_path_or_host(monkeypatch, capsys):
    monkeypatch.setattr(socket, "gethostname", lambda: "kestrel7.lab.example.org")
    monkeypatch.syspath_prepend("/data/Jo Doe/env/site-packages")
    table = Table()
    table.abandon(
        'File "/data/Jo Doe/env/site-packages/torch/cuda/__init__.py", line 3\n'
        "kestrel7:81:81 [0] NCCL WARN cannot load /scratch/moonshot/lib/libnet.so\n"
        "Connection closed by peer [10.2.3.4]:4000"
    )
    table.conclude()
    output = capsys.readouterr().out
    assert not re.search(r"Doe|kestrel|moonshot|10\.2\.3\.4", output), output
    assert "…/torch/cuda/__init__.py" in output
    assert "cannot load …/libnet.so" in output


@pytest.mark.parametrize(
    ("gpus", "asked", "backend", "devices"),
    [
        (0, {}, "gloo", "cpu cpu cpu"),
        (1, {}, "nccl", "cuda:0 cuda:0 cuda:0"),
        (2, {}, "nccl", "cuda:0 cuda:1"),
        (5, {}, "nccl", "cuda:0 cuda:1 cuda:2 cuda:3 cuda:4"),
        (2, {"ranks": 3}, "nccl", "cuda:0 cuda:1 cuda:0"),
        (1, {"backend": "nccl"}, "nccl", "cuda:0 cuda:0 cuda:0"),
        (4, {"backend": "gloo"}, "gloo", "cpu cpu cpu"),
        (4, {"device": "cuda:2,cuda:3"}, "nccl", "cuda:2 cuda:3"),
        (4, {"device": "3"}, "nccl", "cuda:3 cuda:3 cuda:3"),
    ],
)
def test_it_takes_every_gpu_and_shares_a_single_one(gpus, asked, backend, devices):
    asked = dict.fromkeys(("ranks", "backend", "device")) | asked
    plan = rows.choose(**asked, machine=Machine({"cuda": gpus}, ["gloo", "nccl"]))
    assert (plan.backend, " ".join(plan.devices)) == (backend, devices)
    (result, *steps) = rows.checks("device-side assert", plan)
    assert (len(result.cases), len(steps)) == ((0, 0) if plan.device == "cpu" else (1, 2))


def test_the_table_names_the_gpus_and_says_that_they_are_shared(capsys):
    table, plan = Table(), rows.choose(3, None, None, Machine({"cuda": 2}, ["nccl"]))
    table.devices(plan, dict.fromkeys(plan.devices, "Tesla T4"))
    table.conclude()
    output = capsys.readouterr().out
    assert "3 ranks on cuda:0, cuda:1 (Tesla T4), nccl" in output
    assert "no link between devices was checked" in output


def test_a_backend_that_is_absent_is_not_replaced_by_the_cpu():
    with pytest.raises(ValueError, match="nccl cannot run here"):
        rows.choose(None, "nccl", None, Machine({"cuda": 0}, ["gloo", "nccl"]))


RAISES = CASES["exception_while_peers_wait"]


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (replace(RAISES, kinds=("hang",)), "kind is error, not hang"),
        (replace(RAISES, says="IndexError"), "does not say"),
        (replace(RAISES, code=RAISES.code.replace("1  # here", "1")), "at line 11, not 12"),
        (replace(RAISES, replaced=(-1,)), "should replace rank 2, but it replaced no rank"),
        (replace(RAISES, code="pass"), "no error finding"),
        (Case(RAISES.code), "A correct program failed"),
    ],
)
def test_the_judge_refuses(labs, case, words):
    with pytest.raises(CaseError, match=words):
        run_case(case, labs(3), timeout=120)


def test_a_timeout_does_not_count_as_the_expected_error(labs):
    with pytest.raises(CaseError, match="timed out"):
        run_case(Case("while True: pass", ("error",)), labs(3), timeout=1)
