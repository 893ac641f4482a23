"""No fault may cost a live rank its variables, or leave a cell running."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from helpers import after_sending, alive, assert_healthy, eventually, fails, passes, run

import rankbook
from rankbook._cluster.cell_view import CellView
from rankbook._cluster.cluster import ClusterError
from rankbook._cluster.scripts import script_cell

pytestmark = pytest.mark.broad


@pytest.fixture(scope="module")
def shared():
    with rankbook.Lab(3, device="cpu") as lab:
        yield lab


@pytest.fixture
def lab(shared):
    passes(shared, "import os, time; kept = 1")
    return shared


def kept(lab):
    return lab["globals().get('kept')"]


def process(lab, rank):
    return psutil.Process(lab["os.getpid()"][rank])


UNPRINTABLE = {
    "__str__ gives no string": "def __str__(self): return 404",
    "__str__ raises": "def __str__(self): raise KeyError",
    "__str__ exits": "def __str__(self): raise SystemExit",
    "every attribute raises": "def __getattribute__(self, name): raise KeyError(name)",
    "it cannot be pickled": "def __reduce__(self): raise KeyError",
    "it has no truth": "def __bool__(self): raise KeyError",
}


@pytest.mark.parametrize("flaw", UNPRINTABLE)
def test_an_exception_with_a_flaw_of_its_own(lab, flaw):
    code = f"class Odd(Exception):\n  {UNPRINTABLE[flaw]}\nif rank == 1: raise Odd\ndist.barrier()"
    finding = fails(lab, code, "error", timeout=20)
    assert finding.ranks == (1,)
    # With no attributes it cannot pass a `with` block, which raises the KeyError in its place.
    assert (finding.line == 3 and "Odd" in finding.message) or "attribute" in flaw
    assert kept(lab) == [1, 1, 1]


def test_a_display_that_cannot_be_sent_fails_at_its_line(lab):
    code = "from IPython.display import display\ndisplay({'application/json': [os]}, raw=True)"
    assert fails(lab, code, "error", timeout=20).line == 2
    passes(lab, code.replace("[os]", "{'a': 1}.keys()"), timeout=20)
    assert kept(lab) == [1, 1, 1]


BOOKKEEPING = {
    "before the cell": ("agent.Watcher, 'start_job', broken", "pass"),
    "after the cell": ("cell, '_gather', broken", "pass"),
    "in the reply": ("cell, '_gather', lambda _, o, __: o.calls.append(_ for _ in '')", ""),
    "in every poll": ("agent.Agent, 'poll', broken", "time.sleep(600)"),
}


@pytest.mark.parametrize("where", BOOKKEEPING)
def test_an_error_in_the_bookkeeping_ends_the_cell(lab, where):
    target, code = BOOKKEEPING[where]
    sabotage = f"""
        from unittest import mock
        from rankbook._rank import agent, cell
        def broken(*_): raise OSError("the cause")
        patch, submit = mock.patch.object({target}), agent.Agent.submit
        def once(self, job, reply):
            agent.Agent.submit = submit
            patch.start()
            submit(self, job, lambda outcome: (patch.stop(), reply(outcome)))
        agent.Agent.submit = once
    """
    passes(lab, sabotage, on=1)
    finding = fails(lab, f"{code}\ndist.barrier()", "error", timeout=20)
    assert finding.ranks == (1,)
    assert ("pickle" if where == "in the reply" else "the cause") in finding.message
    assert kept(lab) == [1, 1, 1]


@pytest.mark.parametrize("moment", [("prepare_abort", 1), ("resume", 1), ("submit", 2)], ids=str)
def test_a_second_death_during_a_recovery(lab, moment):
    with after_sending(lab, moment[0], process(lab, 2).kill, moment[1]):
        result = run(lab, "if rank == 1: os._exit(3)\ndist.barrier()")
    assert [(f.kind, f.ranks) for f in result.findings] == [("crash", (1,)), ("crash", (2,))]
    assert "Ranks 1, 2 were replaced" in result.findings[-1].message
    assert kept(lab) == [1, None, None]
    assert_healthy(lab)


def test_a_death_while_the_ranks_are_connecting(lab):
    code = """
        from rankbook._rank.recovery.groups import Groups
        Groups.connect = lambda *_: os._exit(3)
    """
    passes(lab, code, on=0)
    result = run(lab, "if rank: dist.barrier()")
    assert [(f.kind, f.ranks) for f in result.findings] == [("hang", (0,)), ("crash", (0,))]
    assert kept(lab) == [None, 1, 1]
    assert_healthy(lab)


def test_a_stop_while_the_workers_of_a_loader_are_busy(lab):
    code = """
        class Slow(torch.utils.data.Dataset):
            def __len__(self): return 100
            def __getitem__(self, index): return time.sleep(600 * (index > 0)) or index
        for batch in torch.utils.data.DataLoader(Slow(), num_workers=2 * (rank == 1)):
            if rank == 0: break
            dist.barrier()
    """
    assert "variables are kept" in fails(lab, code, "hang").message
    assert kept(lab) == [1, 1, 1]


def test_a_rank_that_has_used_up_its_descriptors(lab):
    code = """
        import resource
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
        files = []
        while rank == 1: files.append(open(os.devnull))
        dist.barrier()
    """
    finding = fails(lab, code, "error")
    assert (finding.ranks, "Too many open files" in finding.message) == ((1,), True)
    fails(lab, "if rank: dist.barrier()", "hang")
    passes(lab, "del files; resource.setrlimit(resource.RLIMIT_NOFILE, limits)")
    assert kept(lab) == [1, 1, 1]


@pytest.mark.slow
def test_groups_that_only_just_fit_under_a_hard_limit():
    with rankbook.Lab(3, device="cpu") as lab:
        code = """
            import psutil, resource
            kept, groups = 1, [dist.new_group() for _ in range(20)]
            resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 4,) * 2)
        """
        passes(lab, code)
        for _ in range(2):
            fails(lab, "if rank: dist.barrier(groups[3])", "hang")
            passes(lab, "for group in groups: dist.barrier(group)")
        assert kept(lab) == [1, 1, 1]


def test_rebuilt_groups_take_few_threads(lab):
    rank = process(lab, 1)
    bare = rank.num_threads()
    passes(lab, "groups = [dist.new_group() for _ in range(20)]")
    made = rank.num_threads()
    fails(lab, "if rank: dist.barrier(groups[3])", "hang")
    assert rank.num_threads() - made < (made - bare) / 2
    code = """
        x = torch.ones(1)
        if rank < 2: (dist.recv if rank else dist.send)(x, 1 - rank, groups[5])
        for work in [dist.barrier(group, async_op=True) for group in groups]: work.wait()
        while groups: dist.destroy_process_group(groups.pop())
    """
    passes(lab, code)


def test_a_call_that_nobody_waited_for_keeps_no_group_alive(lab):
    code = """
        parts = list(torch.ones(3, 1))
        work = dist.reduce_scatter(torch.ones(1), parts, async_op=True)
        if rank: dist.barrier()
    """
    fails(lab, code, "hang")
    rank = process(lab, 1)
    before = rank.num_threads()
    for _ in range(2):
        fails(lab, code, "hang")
    eventually(lambda: rank.num_threads() <= before)


def test_a_group_whose_threads_are_stuck_can_be_destroyed(labs):
    lab = labs(3, "uncuttable")
    code = """
        stuck = dist.new_group([0, 1, 2])
        parts = list(torch.ones(3, 1))
        if rank: work = dist.reduce_scatter(torch.ones(1), parts, group=stuck, async_op=True)
        if rank: dist.barrier()
    """
    fails(lab, code, "hang")
    passes(lab, "dist.destroy_process_group(stuck); work = stuck = None", timeout=30)
    passes(lab, "dist.barrier()", timeout=30)


def test_cells_from_several_threads_take_turns(lab):
    faulty = "if rank: dist.all_reduce(torch.ones(1))"
    correct = "x = torch.ones(1); dist.all_reduce(x); print(x.item())"
    gate = threading.Barrier(3)

    def together(code):
        gate.wait()
        return run(lab, code)

    with ThreadPoolExecutor(3) as pool:
        for _ in range(3):
            failed, *others = pool.map(together, [faulty, correct, correct])
            assert [(f.kind, f.ranks) for f in failed.findings] == [("hang", (0,))]
            assert [result.stdout for result in others] == [dict.fromkeys(range(3), "3.0\n")] * 2


def test_a_deleted_working_directory(lab, tmp_path, monkeypatch):
    folder = tmp_path / "here"
    folder.mkdir()
    monkeypatch.chdir(folder)
    passes(lab, "pass")
    folder.rmdir()
    passes(lab, "dist.barrier()")
    fails(lab, "if rank == 1: os._exit(1)\ndist.barrier()", "crash")
    folder.mkdir()
    os.chdir(folder)
    passes(lab, "open(str(rank), 'w').close()")
    assert sorted(path.name for path in folder.iterdir()) == ["0", "1", "2"]
    assert kept(lab) == [1, None, 1]


def test_a_lab_starts_in_a_deleted_directory_and_outlives_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    with rankbook.Lab(2, device="cpu") as lab:
        passes(lab, "import os; kept = 1")
        folder = lab._session.cluster.forkserver.folder
        shutil.rmtree(folder)
        result = run(lab, "if rank: print('goodbye'); os._exit(1)\ndist.barrier()")
        assert (result.findings[0].kind, result.stdout[1]) == ("crash", "goodbye\n")
        assert kept(lab) == [1, None]
        assert_healthy(lab)
    assert not folder.exists()


def test_a_rank_is_replaced_after_the_directory_of_the_start_is_gone(tmp_path, monkeypatch):
    (folder := tmp_path / "here").mkdir()
    (tmp_path / "job.py").write_text("print('ran')")
    monkeypatch.chdir(folder)
    with rankbook.Lab(2, device="cpu") as lab:
        folder.rmdir()
        assert not run(lab, "import os\nif rank: os._exit(1)\ndist.barrier()").ok
        lab.report(tmp_path / "bug.ipynb")
        assert "os._exit(1)" in (tmp_path / "bug.py").read_text()
        result = lab._session.send(script_cell(f"{tmp_path}/job.py"), None)
        assert lab._session.collect(result, CellView()).stdout[1] == "ran\n"
        for attempt in (lab.report, script_cell):
            with pytest.raises(ValueError, match="working directory has been deleted"):
                attempt("job")


FULL = """
import contextlib, os, rankbook
with rankbook.Lab(2, device="cpu") as lab:
    lab.run("import os; kept = 1")
    with contextlib.suppress(OSError), open(os.environ["TMPDIR"] + "/filler", "wb", 0) as file:
        while True:
            file.write(bytes(4096))
    lab.run("dist.barrier(); print('heard')")
    lab.run("if rank: os._exit(1)\\ndist.barrier()", check=False)
    lab.run("dist.barrier()")
    print(lab["globals().get('kept')"])
"""


def test_a_full_temporary_folder(tmp_path):
    mount = 'mount -t tmpfs -o size=1m none "$TMPDIR" && exec "$@"'
    small = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    options = {"env": os.environ | {"TMPDIR": str(tmp_path)}, "capture_output": True, "text": True}
    if (
        not shutil.which("unshare")
        or subprocess.run([*small, "true"], check=False, **options).returncode
    ):
        pytest.skip("a small file system cannot be mounted here")
    done = subprocess.run([*small, sys.executable, "-c", FULL], check=False, **options)
    assert done.stdout.startswith("[ranks 0, 1] heard\n"), done.stderr
    assert done.stdout.endswith("[1, None]\n"), done.stdout + done.stderr


@pytest.mark.parametrize(
    "name", ["helper", *(pytest.param(n, marks=pytest.mark.slow) for n in ("controller", "store"))]
)
def test_a_lost_service_ends_the_lab_with_one_sentence(name):
    with rankbook.Lab(1, device="cpu") as lab:
        cluster = lab._session.cluster
        server = psutil.Process(cluster.forkserver._process.pid)
        family, pid = server.children(recursive=True), cluster.pids.get(name, server.pid)
        said = rf"^The lab's {name} process .*, which ends the lab\. Call lab\.restart\(\).*\.$"
        with (
            after_sending(lab, "poll", lambda: os.kill(pid, signal.SIGKILL)),
            pytest.raises(ClusterError, match=said),
        ):
            run(lab, "while True: pass")
        eventually(lambda: not alive(family))
        with pytest.raises(ClusterError, match=said):
            run(lab, "pass")
        if name == "helper":
            lab.restart()
            assert_healthy(lab)


def test_nothing_stays_waiting_for_a_peer_that_died_as_it_connected(labs):
    """Which end of a pair waits for the other depends on their ports, so this takes some tries."""
    lab = labs(4)
    code = """
        import os
        from unittest import mock
        from rankbook._rank.compat import gloo
        def get(self, key, plain=gloo._InterruptibleStore.get):
            # It dies once a peer has its address.
            if rank == 3: self.wait(["has 3"]); os.kill(os.getpid(), 9)
            address = plain(self, key)
            if key.endswith("3"): self.store.set("has 3", "")
            return address
        with mock.patch.object(gloo._InterruptibleStore, "get", get):
            dist.new_group()
        """
    connecting = "'ours' in [frame.f_code.co_name for frame in sys._current_frames().values()]"
    for _ in range(3):
        passes(lab, "kept = 1")
        result = run(lab, code, timeout=30)
        assert [(finding.kind, finding.ranks) for finding in result.findings] == [("crash", (3,))]
        passes(lab, "import sys")
        eventually(lambda: not any(lab[connecting]))
        assert lab["'kept' in globals()"] == [True, True, True, False]
