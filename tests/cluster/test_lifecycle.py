"""Starting and stopping: nothing is left behind, and nothing listens beyond loopback."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from helpers import Kernel, alive, assert_healthy, eventually, fails, passes, run

import rankbook
from rankbook._cluster import limits

pytestmark = pytest.mark.broad


def processes(lab):
    helper = psutil.Process(lab._session.cluster.forkserver._process.pid)
    return [helper, *helper.children(recursive=True)]


def test_ranks_start_as_under_torchrun(labs):
    lab = labs(4)
    passes(lab, "import os, sys")
    assert lab["rank, local_rank, world_size, str(device), dist.get_rank()"] == [
        (rank, rank, 4, "cpu", rank) for rank in range(4)
    ]
    names = "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR"
    assert lab[f"[os.environ[name] for name in {names}]"][3] == ["3", "3", "4", "4", "127.0.0.1"]
    assert lab["os.getcwd(), sys.path"] == [(str(Path.cwd()), sys.path)] * 4
    assert lab["torch.get_num_threads()"] == [max(limits.cores() // 4, 1)] * 4


def test_only_loopback_is_listened_on_and_files_are_private(labs):
    lab = labs(4)
    listening = [
        connection.laddr.ip
        for process in processes(lab)
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    ]
    assert set(listening) == {"127.0.0.1"}
    assert lab._session.cluster.forkserver.folder.stat().st_mode & 0o077 == 0


def test_the_client_is_a_real_one_whose_ids_are_ranks(labs):
    view = labs(4).client[:]
    assert view.pull("rank", block=True) == [0, 1, 2, 3]
    result = view.execute("print(rank)", block=True)
    result.wait_for_output()
    assert result.stdout == ["0\n", "1\n", "2\n", "3\n"]
    assert passes(labs(4), "print('ours')").stdout[0] == "ours\n"


def test_one_lab_from_start_to_stop(monkeypatch, default_hash_seeds):
    first = rankbook.start(1, backend=" GLOO ")
    monkeypatch.setenv("SET_LATER", "yes")
    with pytest.raises(ValueError, match="whole number"):
        rankbook.start(0)
    assert_healthy(first)
    replaced = processes(first)

    with rankbook.start(2, seed=7, env={"GIVEN": 3}) as lab:
        eventually(lambda: not alive(replaced))
        draw = "import os, random, numpy\n"
        draw += "x = torch.rand(1).item(), random.random(), numpy.random.rand()"
        passes(lab, draw)
        assert lab["os.environ['SET_LATER'] + os.environ['GIVEN']"] == ["yes3"] * 2
        drawn = lab["x"]
        assert all(a != b for a, b in zip(*drawn, strict=True))
        assert lab["torch.initial_seed()"] == [7, 8]

        lab.restart()
        with pytest.raises(KeyError, match="not defined on ranks 0, 1"):
            lab["x"]
        passes(lab, draw)
        assert lab["x"] == drawn

        os.kill(lab._session.cluster.pids["controller"], signal.SIGKILL)
        with pytest.raises(RuntimeError, match="controller"):
            lab.run("1")
        lab.restart()
        passes(lab, "import subprocess; child = subprocess.Popen(['sleep', '600'])")
        ours, folder = processes(lab), lab._session.cluster.forkserver.folder
    eventually(lambda: not alive(ours))
    assert not folder.exists()
    with pytest.raises(RuntimeError, match="stopped"):
        lab.run("1")


def test_a_hub_sets_defaults_and_stops_an_idle_lab(monkeypatch):
    for name, value in {"RANKS": " 1", "DEVICE": "CPU", "THREADS": 1, "IDLE_MINUTES": 0.02}.items():
        monkeypatch.setenv(f"RANKBOOK_{name}", str(value))
    with rankbook.Lab() as lab:
        ours = processes(lab)
        code = "import time; time.sleep(2); print(device, torch.get_num_threads())"
        assert passes(lab, code).stdout == {0: "cpu 1\n"}
        eventually(lambda: not alive(ours))
        with pytest.raises(RuntimeError, match="idle minutes"):
            lab.run("1")
    monkeypatch.setenv("RANKBOOK_RANKS", "many")
    with pytest.raises(ValueError, match="RANKBOOK_RANKS must be"):
        rankbook.Lab()


@pytest.mark.slow
def test_without_fork(monkeypatch):
    monkeypatch.setenv("RANKBOOK_START_METHOD", "spawn")
    with rankbook.Lab(2) as lab:
        passes(lab, "kept = rank")
        fails(lab, "if rank: dist.barrier()", "hang")
        assert fails(lab, "import os\nif rank: os._exit(3)", "crash").ranks == (1,)
        assert lab["globals().get('kept')"] == [0, None]
        ours = processes(lab)
    eventually(lambda: not alive(ours))


@pytest.mark.slow
def test_without_the_watcher_torch_is_untouched_and_a_timeout_restarts(labs):
    lab = labs(2, watch=False)
    assert passes(lab, "dist.barrier(); kept = 1").calls == []
    assert lab["dist.Work.wait.__module__"] == ["torch._C._distributed_c10d"] * 2
    assert "kept" not in fails(lab, "1 / 0", "error").message.replace("variables are kept", "")
    assert lab["kept"] == [1, 1]
    finding = fails(lab, "if rank: dist.barrier()", "error", timeout=1)
    assert "variables are lost" in finding.message


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_may_have_used_torch(tmp_path):
    (tmp_path / "mine.py").write_text("VALUE = 5")
    (tmp_path / "plain.py").write_text(
        "import torch, rankbook\n"
        "torch.ones(500, 500) @ torch.ones(500, 500)\n"
        "lab = rankbook.start(2)\n"
        "lab.run('import mine; x = torch.tensor(mine.VALUE); dist.all_reduce(x); print(x)')\n"
    )
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    done = subprocess.run(
        [sys.executable, "plain.py"],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(temporary)},
        capture_output=True,
        text=True,
        check=True,
    )
    assert (done.stdout, done.stderr) == ("[ranks 0, 1] tensor(10)\n", "")
    assert list(temporary.iterdir()) == []


def test_importing_is_light():
    heavy = "{'torch', 'plotly', 'ipywidgets', 'ipyparallel'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", f"import sys, rankbook; assert not {heavy}"], check=True)


@pytest.mark.parametrize(
    "ending",
    [
        "kill",
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in ("kill with the fork server", "restart")
        ),
    ],
)
def test_nothing_outlives_the_kernel(ending, tmp_path, default_hash_seeds):
    kernel = Kernel(tmp_path)
    try:
        kernel.ok("import rankbook; lab = rankbook.start(2)")
        folder = Path(kernel.ok("print(lab._session.cluster.forkserver.folder)").strip())
        kernel.ok("%px --noblock dist.recv(torch.ones(1))")
        ours = kernel.process.children(recursive=True)
        assert len(ours) >= 5
        if ending == "restart":
            kernel.manager.restart_kernel()
        else:
            for process in kernel.process.children() if "fork server" in ending else ():
                process.kill()
            kernel.process.kill()
        eventually(lambda: not alive(ours) and not folder.exists(), 20)
    finally:
        kernel.close()


def test_a_module_that_cannot_be_preloaded_is_named():
    with pytest.raises(RuntimeError, match="No module named 'no_such_module'"):
        rankbook.Lab(1, preload=["no_such_module"])


def test_a_rank_killed_between_cells_is_reported_and_replaced(labs):
    lab = labs(3)
    pid = lab["__import__('os').getpid()"][1]
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: not psutil.pid_exists(pid))
    finding = run(lab, "dist.barrier()").findings[0]
    assert (finding.kind, finding.ranks) == ("crash", (1,))
    assert_healthy(lab)
    assert lab.client[:].pull("rank", block=True) == [0, 1, 2]


@pytest.mark.slow
def test_32_ranks():
    with rankbook.Lab(32) as lab:
        assert fails(lab, "if rank != 17: dist.barrier()", "hang").ranks == (17,)


def test_figures_say_that_the_watcher_is_off(labs):
    lab = labs(2, watch=False)
    lab.run("dist.all_reduce(torch.ones(2))", show=True)
    for figure in (lab.show(), lab.steps(), lab.timeline(), lab.traffic()):
        assert "The watcher is off" in figure.to_json()
