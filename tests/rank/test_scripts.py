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
    assert 'backend="nccl"' in pxrun("s.py:launch(rank, main, 'NCCL', 1)").findings[0].message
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
