"""An audit's reference run, a plan, a replay and a shrink change nothing of the user's."""

import http.server
import os
import re
import sqlite3
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
import torch
from helpers import alive, eventually, files_in
from safetensors.torch import load_file

import rankbook
from rankbook._cli import main
from rankbook._confine import system
from rankbook._features.plan import process

pytestmark = pytest.mark.broad

TRAIN = """
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.randn(2, 8, 4):
    model(batch.chunk(world_size)[rank]).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
LOG = """
import os, sqlite3, subprocess
if rank == 0:
    print(world_size, file=open(f"{out}/log.txt", "a"), flush=True)
    subprocess.run(f"echo {world_size} >> {out}/shell.txt", shell=True)
    with sqlite3.connect(f"{out}/runs.db") as db:
        db.executescript(f"drop table if exists runs; create table runs as select {world_size}")
"""
SAVE = """
import numpy, torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
ranks = {"ranks": torch.tensor(world_size)}
dcp.save(ranks, checkpoint_id=f"{out}/run/sharded")
if rank == 0:
    save_file(ranks, f"{out}/run/model.safetensors")
    torch.save(ranks, f"{out}/run/draft.pt")
    os.replace(f"{out}/run/draft.pt", f"{out}/best.pt")
    numpy.save(f"{out}/ranks.npy", world_size)
    assert load_file(f"{out}/run/model.safetensors") == torch.load(f"{out}/best.pt") == ranks
saved = 1.0
"""
RESUME = """
import os
torch.manual_seed(0)
data, net, start = torch.randn(20, 8, 4), torch.nn.Linear(4, 2), 0
if os.path.exists(path):
    start, state = torch.load(path)
    net.load_state_dict(state)
model = torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
"""
GO_ON = """
for step in range(start, start + 2):
    model(data[step].chunk(world_size)[rank]).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
if rank == 0:
    torch.save((step + 1, net.state_dict()), SAVED)
"""


@pytest.fixture(params=["elsewhere", "the working directory"])
def out(request, tmp_path, monkeypatch):
    """A folder for a run's files, as the program names it."""
    for name in ("work", "out"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return str(tmp_path / "out") if request.param == "elsewhere" else "."


@pytest.fixture
def lab(labs, tmp_path, tmp_path_factory, monkeypatch):
    if not Path.cwd().is_relative_to(tmp_path):
        monkeypatch.chdir(tmp_path_factory.mktemp("work"))
    labs(2).restart()
    return labs(2)


def test_an_audit_repeats_no_write_and_its_checkpoints_succeed(lab, out):
    lab.run(f"out = {out!r}\n{LOG}")
    result = lab.run(TRAIN + SAVE, audit="saved")
    assert result.audit_outcome == "match", result.audit
    assert [Path(out, name).read_text() for name in ("log.txt", "shell.txt")] == ["2\n"] * 2
    assert sqlite3.connect(f"{out}/runs.db").execute("select * from runs").fetchall() == [(2,)]
    assert load_file(f"{out}/run/model.safetensors") == torch.load(f"{out}/best.pt") == {"ranks": 2}


@pytest.mark.slow
def test_a_reference_rank_that_was_replaced_is_confined_too(lab, out):
    lab.run("import os\nif rank == 0: os._exit(1)", check=False)
    save = f"if rank == 0: torch.save(world_size, '{out}/best.pt')"
    shell = f"import os; rank or os.system(f'echo {{world_size}} > {out}/shell.txt')"
    assert lab.run(f"{TRAIN}{save}\n{shell}", audit=True).audit_outcome == "match"
    assert (torch.load(f"{out}/best.pt"), Path(out, "shell.txt").read_text()) == (2, "2\n")


def test_a_script_that_resumes_and_saves_is_audited_from_its_own_step(lab, out):
    head = f"import torch\nrank, world_size = torch.distributed.get_rank(), torch.distributed.get_world_size()\nSAVED = path = '{out}/last.pt'"  # noqa: E501
    Path("train.py").write_text(head + RESUME + GO_ON)
    for steps in (2, 4):
        result = lab.run_script("train.py", audit="step")
        assert result.audit_outcome == "match", result.audit
        assert torch.load(f"{out}/last.pt")[0] == steps


@pytest.mark.slow
def test_a_cell_that_resumes_is_not_blamed_for_a_file_that_is_gone(lab, tmp_path):
    path = tmp_path / "last.pt"
    torch.save((3, torch.nn.Linear(4, 2).state_dict()), path)
    names = f"path, SAVED = '{path}', '{tmp_path}/draft'\n"
    by_shell = "    os.system(f'mv {SAVED} {path}')"
    result = lab.run(names + RESUME + GO_ON + by_shell, audit=True)
    assert (result.audit_outcome, result.findings) == ("incomplete", [])
    assert "last.pt as it was before this run" in result.audit

    lab.restart()
    lab.run(f"path = SAVED = '{path}'\n{RESUME}")
    assert lab.run(GO_ON, audit=True).audit_outcome == "match"
    result = lab.run("start += 2\n" + GO_ON, audit=True)
    # The reference run resumes from a later step, so it would take other batches than the ranks.
    assert (result.audit_outcome, result.findings) == ("match", [])
    assert re.search("(?s)given the ranks'.*batches", result.audit), result.audit


def test_data_that_an_earlier_cell_made_is_no_excuse_for_a_fault(lab, out):
    make = f"import os\nif not rank and not os.path.exists('{out}/x'): torch.save(2.0, '{out}/x')"
    lab.run(f"{make}\ndist.barrier()\nscale = torch.load('{out}/x')")
    result = lab.run(TRAIN.replace(".mean()", ".sum().mul(scale)"), audit=True)
    assert result.audit_outcome == "differ", result.audit


def test_a_reference_run_logs_to_no_server(lab):
    heard = []

    class Tracker(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            heard.append(self.path)
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Tracker) as server:
        threading.Thread(target=server.serve_forever).start()
        url = f"f'http://127.0.0.1:{server.server_port}/{{world_size}}'"
        log = f"import urllib.request as r; rank or r.build_opener(r.ProxyHandler({{}})).open({url}, b'')"  # noqa: E501
        try:
            result = lab.run(TRAIN + log, audit=True)
        finally:
            server.shutdown()
    assert (heard, result.audit_outcome) == (["/2"], "match")


def test_a_plan_reads_the_files_and_writes_none(out, tmp_path):
    Path(out, "results.json").write_text("real")
    before = files_in(tmp_path)
    code = f"out = {out!r}\nprint(open(out + '/results.json').read())\n"
    code += f"log = open(out + '/results.json', 'w')\n{LOG}{TRAIN}"
    for _ in range(2):
        assert rankbook.plan(code, ranks=8).stdout[0].startswith("real\n")
    assert files_in(tmp_path) == before


@pytest.mark.slow
def test_a_replay_a_shrink_and_a_verification_write_nothing(lab, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    for name in ("model.pt", "runs/log.txt"):
        Path(name).write_text("three days of training")
    save = f"torch.save(1, 'model.pt'); torch.save(1, '{tmp_path}/runs/far.pt')"
    shell = f"import os; os.system('echo > runs/log.txt; rm {tmp_path}/model.pt')"
    lab.run(f"{save}\n{shell}\nif rank: raise KeyError('the bug')", check=False)
    for name in ("model.pt", "runs/log.txt", "runs/far.pt"):
        Path(name).write_text("three days of training")
    before = files_in(tmp_path)
    lab.report("bug.ipynb", verify=True)
    assert "KeyError: 'the bug'" in Path("bug.md").read_text().partition("torchrun")[2]
    assert main(["replay", "--yes", "bug.ipynb"]) == 0
    assert "TORCH_EXTENSIONS_DIR" not in capsys.readouterr().out
    assert main(["shrink", "--yes", "bug.ipynb"]) == 0
    assert {path: found for path, found in files_in(tmp_path).items() if path in before} == before


def test_nothing_starts_on_a_system_without_confinement(lab, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    lab.run("assert rank", check=False)
    lab.report("bug.ipynb")
    Path("train.py").write_text("pass")
    process.stop()
    if lab._session.companion:
        lab._session.companion.stop()
    monkeypatch.setattr(system, "available", lambda: False)
    result = lab.run("x = 1", audit="x")
    assert result.audit_outcome == "incomplete"
    assert "RANKBOOK_UNCONFINED=1" in result.audit
    for command in ("replay -y bug.ipynb", "shrink -y bug.ipynb", "plan -n 2 train.py"):
        assert main(command.split()) == 2
        assert "RANKBOOK_UNCONFINED=1" in capsys.readouterr().err


@pytest.mark.slow
def test_a_killed_audit_leaves_no_folder_and_no_process(tmp_path):
    (tmp_path / "tmp").mkdir()
    os.mkfifo(fifo := tmp_path / "never")
    code = f"x = 1\nif torch.distributed.get_world_size() == 1: open('mark', 'w'); open('{fifo}')"
    (tmp_path / "train.py").write_text(f"import torch\n{code}")
    command = [sys.executable, "-m", "rankbook", "run", "-n", "2", "--compare", "x", "train.py"]
    env = os.environ | {"TMPDIR": str(tmp_path / "tmp")}
    with subprocess.Popen(command, cwd=tmp_path, env=env) as owner:
        eventually(lambda: [*tmp_path.glob(f"tmp/*/files{tmp_path}/mark")], 200)
        family = psutil.Process(owner.pid).children(recursive=True)
        owner.kill()
    eventually(lambda: not alive(family) and not [*tmp_path.glob("tmp/rankbook-*")])
