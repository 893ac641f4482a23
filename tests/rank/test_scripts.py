"""Unmodified scripts on the ranks."""

import textwrap

import pytest
from helpers import assert_healthy, passes

from rankbook._cluster.cell_view import CellView
from rankbook._cluster.scripts import script_cell


@pytest.fixture
def pxrun(labs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line, **files):
        for name, source in files.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(source).lstrip("\n"))
        lab = labs(2)
        return lab._session.collect(
            lab._session.send(script_cell(line), None), CellView(), check=False
        )

    return run


def test_a_torchrun_script(pxrun, labs):
    passes(labs(2), "mine = dist.new_group([0, 1])")
    source = """
        import argparse, sys, torch
        from torch.distributed import *
        if __name__ == "__main__":
            parser = argparse.ArgumentParser()
            parser.add_argument("--lr", type=float)
            parser.add_argument("name")
            args = parser.parse_args()
            init_process_group(backend="GLOO")
            its_own = new_group([0, 1])
            total = torch.tensor(args.lr)
            all_reduce(total, group=its_own)
            destroy_process_group()
            sys.exit(0)
        """
    result = pxrun("train.py --lr 0.5 'a b:c'", train=source)
    assert (result.ok, result.findings) == (True, [])
    assert (result.calls[-1].file.endswith("train.py"), result.calls[-1].line) == (True, 11)
    assert labs(2)["total.item(), args.name"] == [(1.0, "a b:c")] * 2
    passes(labs(2), "dist.barrier(mine)")
    registered = "dist.distributed_c10d._world.pg_map"
    assert labs(2)[f"mine in {registered}, its_own in {registered}"] == [(True, False)] * 2


SPAWNING = """
    import os, torch, torch.distributed as dist, torch.multiprocessing as mp
    def main(): print("main")
    def worker(rank, world_size):
        os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="29500")
        dist.init_process_group("gloo", rank=rank, world_size=world_size)
        inside = torch.tensor(rank + 1)
        dist.all_reduce(inside)
        dist.destroy_process_group()
    def launch(local_rank, function, backend, port):
        dist.init_process_group(backend, f"tcp://127.0.0.1:{port}", world_size=2, rank=local_rank)
        function()
    if __name__ == "__main__":
        START
    """


@pytest.mark.parametrize(
    ("start", "form"),
    [
        ("mp.spawn(worker, args=(2,), nprocs=2)", "s.py:worker\n"),
        ("mp.Process(target=worker, args=(0, 2)).start()", "s.py:worker\n"),
        ("mp.spawn(launch, (main, 'gloo', 1), 2)", "s.py:launch(rank, function, backend, port)"),
    ],
)
def test_a_script_that_spawns_is_told_the_other_form(pxrun, start, form):
    (finding,) = pxrun("s.py", s=SPAWNING.replace("START", start)).findings
    assert f"%pxrun {form}" in finding.message


def test_calling_a_worker(pxrun, labs):
    assert pxrun("s.py:worker", s=SPAWNING.replace("START", "1 / 0")).ok
    assert labs(2)["inside.item()"] == [3, 3]
    assert pxrun('s.py:launch(local_rank, main, "gloo", 29500)').stdout == {
        0: "main\n",
        1: "main\n",
    }
    assert 'backend="mpi"' in pxrun("s.py:launch(rank, main, 'MPI', 1)").findings[0].message
    assert "rankbook.start(8)" in pxrun("s.py:worker(rank, 8)").findings[0].message
    assert_healthy(labs(2))


def test_edits_are_seen(pxrun, labs):
    script = "import settings\nprint(settings.RATE)"
    assert pxrun("e.py", e=script, settings="RATE = 1").stdout[1] == "1\n"
    assert pxrun("e.py", settings="RATE = 2").stdout[1] == "2\n"
    assert pxrun("e.py", e=f"{script}\nprint(3)").stdout[1] == "2\n3\n"


def test_a_failing_exit_code_is_an_error(pxrun):
    assert "SystemExit: 2" in pxrun("x.py", x="import sys; sys.exit(2)").findings[0].message


def test_stopped_locals_are_lent_until_the_next_script(pxrun, labs):
    lab = labs(2)
    passes(lab, "weights = 'from a cell'")
    source = """
        import torch, torch.distributed as dist
        def step(rank):
            scale = 1 / rank
            dist.barrier()
        def main():
            weights = torch.full((2,), dist.get_rank())
            step(dist.get_rank())
        main()
        """
    finding = pxrun("f.py", f=source).findings[0]
    assert (finding.kind, finding.ranks, finding.line) == ("error", (0,), 3)
    assert lab["weights.tolist()"] == [[0, 0], [1, 1]]
    assert "differ" in lab.diff("weights").to_json()
    pxrun("g.py", g="pass")
    assert lab["weights"] == ["from a cell"] * 2


def test_a_cells_stopped_locals_hide_no_variable(labs):
    lab = labs(2)
    lab.run("shadowed = 1\ndef f(shadowed, other): 1 / 0\nf(2, 3)", check=False)
    assert lab["shadowed, other"] == [(1, 3)] * 2


def test_ranks_look_as_if_torchrun_had_launched_them(pxrun):
    source = """
        import os, sys, torch.distributed as dist
        print(hasattr(sys, "ps1"), dist.is_torchelastic_launched())
        print(*(os.environ[name] for name in ("TORCHELASTIC_RESTART_COUNT", "ROLE_RANK")))
        """
    assert pxrun("t.py", t=source).stdout[1] == "False True\n0 1\n"


CHANGING = """
    import builtins, logging, multiprocessing, os, signal, sys, warnings, torch
    print(torch.is_grad_enabled(), torch.get_default_dtype(), os.environ.get("CHANGED"))
    print(torch.are_deterministic_algorithms_enabled(), os.getcwd(), torch.tensor(1 / 3))
    print(signal.getsignal(signal.SIGUSR1), len(warnings.filters), torch.is_anomaly_enabled())
    multiprocessing.set_start_method("spawn")
    logging.basicConfig(level=sys.argv[1], stream=sys.stdout)
    log = logging.getLogger("train")
    log.addHandler(logging.StreamHandler(sys.stdout))
    log.debug("detail")
    log.info("news")
    torch.set_grad_enabled(False)
    torch.set_default_dtype(torch.float64)
    torch.use_deterministic_algorithms(True)
    torch.set_anomaly_enabled(True)
    torch.set_printoptions(precision=2)
    signal.signal(signal.SIGUSR1, print)
    warnings.filterwarnings("error", "never said")
    os.environ["CHANGED"] = "by the script"
    os.chdir("..")
    builtins.print = lambda *_: None
    """


def test_a_second_run_prints_what_the_first_did(pxrun, labs):
    lab = labs(2)
    passes(lab, "import multiprocessing; multiprocessing.Lock()")
    first = pxrun("c.py INFO", c=CHANGING)
    assert lab["torch.is_grad_enabled(), os.environ['CHANGED']"] == [(False, "by the script")] * 2
    assert pxrun("c.py DEBUG").stdout[0].count("detail") == 2
    assert pxrun("c.py INFO").stdout == first.stdout
    passes(lab, "os.environ['CHANGED'] = 'by a cell'")
    assert "True torch.float32 by a cell" in pxrun("c.py INFO").stdout[0]
    lab.release(restore=True)
    assert passes(lab, "print(torch.is_grad_enabled())").stdout[0] == "True\n"


def test_a_seed_does_not_carry_over(pxrun, labs):
    source = """
        import random, sys, torch
        if sys.argv[1:]: torch.manual_seed(0), random.seed(0)
        print(torch.rand(1).item(), random.random())
        """
    passes(labs(2), "import random; torch.manual_seed(1); random.seed(1)")
    seeded = pxrun("r.py seeded", r=source).stdout
    assert seeded[0] == seeded[1]
    numbers = [n for _ in range(2) for text in pxrun("r.py").stdout.values() for n in text.split()]
    assert len(set(numbers)) == 8


def test_a_library_keeps_what_it_set_up_and_fresh_is_named_if_that_fails(pxrun, tmp_path):
    (installed := tmp_path.with_name(f"{tmp_path.name}-env") / "site-packages").mkdir(parents=True)
    (installed / "stateful.py").write_text(
        "import logging, sys\n"
        "log, modes = logging.getLogger('stateful'), set()\n"
        "log.addHandler(logging.StreamHandler(sys.stdout))\n"
        "def start(mode):\n"
        "    log.warning('starting'), modes.add(mode)\n"
        "    assert len(modes) == 1\n"
    )
    source = f"""
        import sys
        sys.path.append({str(installed)!r})
        import stateful
        stateful.start(1 / int(sys.argv[1]))
        """
    assert [pxrun("l.py 1", l=source).stdout[0] for _ in range(2)] == ["starting\n"] * 2
    assert "--fresh" not in pxrun("l.py 0").findings[0].message
    assert "%pxrun --fresh l.py 2" in pxrun("l.py 2").findings[0].message


def test_the_labs_names_survive_and_the_users_come_back(pxrun, labs):
    lab = labs(2)
    passes(lab, "model = data = 'mine'")
    source = "for rank in range(5): pass\ndevice = dist = None\nmodel = data = [rank]"
    assert pxrun("n.py", n=source).ok
    assert pxrun("n.py").ok
    assert lab["rank, device.type, model"] == [(0, "cpu", [4]), (1, "cpu", [4])]
    passes(lab, "data = 'newer'")
    lab.release()
    assert lab["model"] == [[4]] * 2
    lab.release(restore=True)
    assert lab["model, data"] == [("mine", "newer")] * 2
    assert_healthy(lab)


HANGING = """
    import torch.distributed as dist
    def main():
        n_batches = 1 + dist.get_rank()
        for _ in range(n_batches):
            dist.barrier()
    main()
    """


def test_a_slip_keeps_the_locals_of_a_hang(pxrun, labs):
    lab = labs(2)
    message = pxrun("h.py", h=HANGING).findings[0].message
    assert "h.py, line 5: dist.barrier()" in message
    assert "called from h.py, line 6: main()" in message
    for slip in ("def look(n_batches): n_batches.shpe\nlook(0)", "print(n_batchs)", "def ("):
        assert not lab.run(slip, check=False).ok
        assert lab["n_batches"] == [1, 2]
        assert_healthy(lab)


def test_a_rank_that_raises_before_its_call_has_made_no_slip(pxrun, labs):
    lab = labs(2)
    pxrun("h.py", h=HANGING)
    lab.run("def f(divisor): 1 / divisor, dist.barrier()\nf(rank)", check=False)
    lab.run("divisr", check=False)
    assert lab["divisor, 'n_batches' in globals()"] == [(0, False), (1, False)]


def test_a_typo_keeps_the_locals_of_a_cell_that_was_stopped(labs):
    lab = labs(2)
    lab.release()
    lab.run("def spin(turns):\n    while True: pass\nspin(7)", check=False, timeout=1)
    lab.run("trns", check=False)
    assert lab["turns"] == [7, 7]


def test_a_function_that_fails_again_lends_its_new_locals(labs):
    lab = labs(2)
    lab.release()
    for attempt in range(2):
        lab.run(f"def f(attempt): 1 / 0\nf({attempt})", check=False)
        lab.run("atempt", check=False)
        assert lab["attempt"] == [attempt] * 2


@pytest.mark.parametrize(
    "backend",
    ["eager", *(pytest.param(b, marks=pytest.mark.slow) for b in ("aot_eager", "inductor"))],
)
def test_a_hang_in_compiled_code_has_its_own_line(pxrun, backend):
    source = f"""
        import torch, torch.distributed as dist
        def add_up(x):
            dist.all_reduce(x)
        @torch.compile(backend={backend!r}, fullgraph=True)
        def f(x):
            y = x * 2
            dist.all_reduce(y)
            add_up(y)
            return y + 1
        f(torch.ones(4))
        if dist.get_rank() == 0:
            f(torch.ones(4))
        """
    result = pxrun("k.py", k=source)
    assert [call.line for call in result.calls if call.rank == 1] == [7, 3]
    assert (result.findings[0].kind, result.findings[0].line) == ("hang", 7)
    assert "called from k.py, line 12" in result.findings[0].message


@pytest.mark.parametrize("name", ["train.py", "train"])
def test_a_rank_that_skips_a_call_is_said_to_have_finished_the_script(pxrun, tmp_path, name):
    (tmp_path / name).write_text("import torch.distributed as d\nif d.get_rank(): d.barrier()")
    (finding,) = pxrun(name).findings
    assert "finished the script after 0 collectives" in finding.message


@pytest.mark.broad
def test_a_compiled_call_keeps_its_line_when_a_poll_reads_the_graph_at_the_same_time(pxrun):
    source = """
        import os, threading, torch, torch.distributed as dist
        from unittest import mock
        from rankbook._rank import stacks
        from rankbook._rank.compat import compiled
        read, main = threading.Event(), threading.main_thread()
        def reading(*args, plain=compiled.frames):
            found = plain(*args)
            if threading.current_thread() is not main: read.set()
            return found
        def a_poll_waits():
            with stacks.other_threads() as frames:
                return "_read_source" in [frame.f_code.co_name for frame in frames.values()]
        def after_a_poll(path, *args, stat=os.stat, **more):
            if "<eval_with_key>" in str(path) and threading.current_thread() is main:
                while not (read.wait(0.01) or a_poll_waits()): pass
            return stat(path, *args, **more)
        @torch.compile(backend="aot_eager", fullgraph=True)
        def f(x):
            y = x * 2
            dist.all_reduce(y)
            return y + 1
        with mock.patch("os.stat", after_a_poll), mock.patch.object(compiled, "frames", reading):
            f(torch.ones(4))
        """
    assert [call.line for call in pxrun("k.py", k=source).calls] == [20, 20]
