"""Reports written on real ranks, then replayed, run as notebooks and run under torchrun."""

import dataclasses
import re
import socket
from pathlib import Path

import nbformat
import pytest
import torch
from helpers import Kernel, notebook_client

import rankbook
from rankbook._cli import main
from rankbook._features.report import markdown
from rankbook._features.report.replay.program import read

CASES = Path(__file__).parents[2] / "cases" / "faulty"
CRASH = "import os\nif rank == 1:\n    os.abort()\ndist.barrier()"
ERROR = "share = 1 / rank\ndist.barrier()"
NONFINITE = "loss = torch.ones(1) / rank\ndist.all_reduce(loss)"
# The kind, a program for 2 ranks, and what plain torchrun then shows.
FAULTS = [
    ("hang", "p2p_both_send_first", "Timed out waiting"),
    ("mismatch", "dtype_broadcast_float_into_int", "Detected mismatch"),
    ("error", ERROR, "ZeroDivisionError"),
    ("crash", CRASH, "SIGABRT"),
    ("hazard", "noncontig_broadcast_column", "AssertionError: hazard: gloo ignores strides"),
    ("nonfinite", NONFINITE, "AssertionError: non-finite values"),
    ("divergence", "drift_forward_through_module", "AssertionError: the replicas differ"),
    ("leak", "leak_work_handles_kept", "AssertionError: leak: memory grew"),
]


@pytest.fixture(scope="module")
def running():
    with rankbook.Lab(2, device="cpu", env={"NCCL_DEBUG": "WARN"}) as lab:
        yield lab


@pytest.fixture
def lab(running, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    running.restart()
    return running


def replay_elsewhere(path="bug.ipynb"):
    """With nothing of the writer's within reach."""
    alone = Path("alone", "bug.ipynb")
    alone.parent.mkdir()
    Path(path).rename(alone)
    for file in Path().glob("*.py"):
        file.unlink()
    return main(["replay", str(alone), "--yes"])


def execute(folder, *cells, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(folder / "ipython"))
    monkeypatch.setenv("JUPYTER_PREFER_ENV_PATH", "1")
    book = nbformat.v4.new_notebook(cells=list(cells))
    return notebook_client(book).execute(cwd=folder)


def cell(source, fails=False):
    return nbformat.v4.new_code_cell(source, metadata={"tags": ["raises-exception"] * fails})


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "code", "shown"), FAULTS, ids=[fault[0] for fault in FAULTS])
def test_each_kind_replays_and_shows_under_torchrun(lab, kind, code, shown, capsys):
    lab.run(code if "\n" in code else (CASES / f"{code}.py").read_text(), check=False)
    assert f"It is about the {kind}" in lab.report(verify=True)
    under_torchrun = Path("bug.md").read_text().partition("under torchrun")[2]
    assert re.search(shown, under_torchrun), under_torchrun
    assert "import rankbook" not in Path("bug.py").read_text()
    assert replay_elsewhere() == 0
    assert f"Reproduced: the same {kind}" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.broad
def test_a_session_with_pushes_modules_and_earlier_failures(lab):
    Path("shapes.py").write_text("SIZE = 3\n")
    Path("other.py").write_text("")
    Path("table.csv").write_text("1")
    factor = 4
    lab["scale"] = lambda x: x * factor
    lab["base"] = torch.tensor([1.0, 2.0, 3.0])
    lab.run("import shapes\nx = scale(base)[: shapes.SIZE]\nprint(typo)", check=False)
    lab.run("y = (", check=False)
    lab.run("z = 7\nwhile True: pass", timeout=0.5, check=False)
    lab.run("w = 1\nif rank: dist.barrier()", check=False)
    lab.run('note = """a\nb"""\nx += z + w', on=1)
    lab.run("def unused():\n    import other\n    open('table.csv')")
    lab.run("dist.all_reduce(x)\nassert x[0] != 16 or rank == 0, (x, note)", check=False)

    summary = lab.report(
        include="shapes", title="<b>Sum</b> is 16", expected="No *error*", verify=True
    )

    for said in (
        "about the error (AssertionError)",
        "A failed cell is left out, since none of it ran",
        "A cell that had to be stopped",
        "keeps 2 other failed cells",
        "The script leaves out cell 5 from the failed statement",
        "`other` is a local module and is not included",
        "`table.csv` is on disk and is not included (1 B)",
        'pass include=["table.csv"]',
        "bug.py exited with code 1",
    ):
        assert said in summary
    assert "`shapes`" not in summary
    text = Path("bug.md").read_text()
    assert text.startswith("# &lt;b&gt;Sum&lt;/b&gt; is 16\n")
    assert (
        r"AssertionError: (tensor([16., 24., 32.]), 'a\nb')" in text.partition("under torchrun")[2]
    )
    for fact in ("ranks 0, 1: machine 1, cpu", "NCCL_DEBUG: WARN", "PyTorch version"):
        assert fact in text
    assert replay_elsewhere() == 0


@pytest.mark.broad
def test_no_finding_compares_the_output_of_seeded_ranks(lab, capsys):
    lab.run("print(typo)", check=False)
    lab.run("import random\nprint(random.random(), object())\ntorch.rand(2)")
    assert "no finding" in lab.report()
    assert replay_elsewhere() == 0
    assert "every rank printed the same" in capsys.readouterr().out


def test_planted_secrets_are_in_no_file(lab, monkeypatch):
    token, password = "hf_" + "aBcD" * 8, "hunter2hunter2"
    monkeypatch.setenv("LOGNAME", "mkowalski")
    monkeypatch.setattr(socket, "gethostname", lambda: "ampere-17")
    Path("settings.py").write_text(f"password = {password!r}\n")
    lab["where"] = Path("/home/mkowalski/runs")
    lab.run(f"import os, settings\nos.environ['NCCL_COMM_ID'] = '10.1.2.3:99'\nkey = {token!r}")
    lab.run("root = 0\nprint(key, settings.password, where, 'ampere-17', 'cusolver 11.6.1.9')")
    lab.run(f"raise OSError({'x' * 70!r} + {token!r})", check=False)

    summary = lab.report(title=f"Fails for mkowalski with {token}", include=["settings.py"])

    for file in Path().glob("bug.*"):
        text = file.read_text()
        for secret in (token[:9], password, "mkowalski", "ampere-17", "10.1.2.3"):
            assert secret not in text, file
        assert "root = 0" in text
        assert "11.6.1.9" in text
    assert 'host name "ampere-17", now host1.invalid' in summary
    assert "Scrubbing changed text in settings.py, cell 1, cell 2, cell 3, cell 4" in summary
    assert replay_elsewhere() == 0


def test_what_it_refuses(lab):
    with pytest.raises(RuntimeError, match="Nothing has run"):
        lab.report()
    lab.run("x = 1")
    Path("bug.md").write_text("mine")
    with pytest.raises(FileExistsError, match=r"bug\.md already exists.*overwrite=True"):
        lab.report()
    with pytest.raises(ValueError, match="none called 'absent'"):
        lab.report("new", include=["absent"])
    Path("train.py").write_text("mine = 1")
    Path("train.csv").write_text("1" * (5 << 20))
    with pytest.raises(ValueError, match="Send it beside the report"):
        lab.report("new", include="train.csv")
    with pytest.raises(ValueError, match=r"would replace train\.py"):
        lab.report("train", include=["train"], overwrite=True)
    lab.run("def unused():\n    import train")
    for name in ("train", "queue"):
        with pytest.raises(ValueError, match=rf"{name}\.py, or hide a module"):
            lab.report(name, overwrite=True)
    assert sorted(file.name for file in Path().iterdir()) == ["bug.md", "train.csv", "train.py"]
    lab.report("deep/v1.2")
    lab.report("deep/v1.2.IPYNB ", overwrite=True)
    assert len(list(Path("deep").iterdir())) == 3


@pytest.mark.slow
def test_a_report_from_two_machines_makes_its_own_local_group(lab, monkeypatch):
    lab.run("local_group, _ = dist.new_subgroups(1)")
    lab._session.history.entries.clear()
    lab.run("x = torch.tensor(rank + 1)\ndist.all_reduce(x, group=local_group)\nprint(x)")
    with monkeypatch.context() as patch:
        patch.setattr(
            lab._session, "settings", dataclasses.replace(lab._session.settings, machines=2)
        )
        summary = lab.report(verify=True)
    assert "The ranks were on 2 machines" in summary
    assert "bug.py exited with code 0" in summary
    assert replay_elsewhere() == 0


@pytest.mark.slow
def test_a_stopped_lab_without_the_watcher(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with rankbook.Lab(2, device="cpu", watch=False) as lab:
        lab.run("if rank: dist.barrier()", timeout=2, check=False)
    assert "error (stopped)" in lab.report()
    assert "PyTorch version" in Path("bug.md").read_text()
    assert replay_elsewhere() == 0


@pytest.mark.slow
def test_from_a_kernel_to_a_kernel(tmp_path, monkeypatch):
    here, there = tmp_path / "here", tmp_path / "there"
    (here / "my code" / "parts").mkdir(parents=True)
    there.mkdir()
    (here / "my code" / "parts" / "__init__.py").write_text("")
    (here / "my code" / "parts" / "sizes.py").write_text("SIZE = 2\n")
    (here / "my code" / "train.py").write_text(
        "import sys, torch, torch.distributed as dist\nfrom parts.sizes import SIZE\n"
        "def worker(rank, size):\n"
        "    dist.init_process_group('gloo', 'tcp://127.0.0.1:1', rank=rank, world_size=size)\n"
        "    dist.all_reduce(torch.ones(SIZE + rank * len(sys.argv[1])))\n"
        "if __name__ == '__main__':\n    torch.multiprocessing.spawn(worker, (2,), 2)\n"
    )
    execute(
        here,
        cell("import dataclasses, rankbook\nlab = rankbook.start(2, device='cpu')"),
        cell("@dataclasses.dataclass\nclass Config:\n    size: int = 3"),
        cell("lab['config'] = Config(4)"),
        cell("%%px --noblock -t 0\ndist.send(torch.ones(config.size), 1)"),
        cell("%%px -t 1\n%time got = torch.zeros(config.size)\ndist.recv(got, 0)\ngot"),
        cell("%%px --show\nx = torch.ones(config.size)\ndist.all_reduce(x)"),
        cell("%pxrun 'my code/train.py':worker 'a b'", fails=True),
        cell("lab.report('../there/bug.ipynb', include=['parts'], verify=True)\nlab.stop()"),
        monkeypatch=monkeypatch,
    )
    under_torchrun = (there / "bug.md").read_text().partition("under torchrun")[2]
    assert "tensor([1., 1., 1., 1.])" in under_torchrun
    assert "Detected mismatch" in under_torchrun
    book = nbformat.read(there / "bug.ipynb", as_version=4)
    assert book.metadata.rankbook == {"format": 3}
    assert any(
        "image/png" in out.get("data", {}) for c in book.cells for out in c.get("outputs", [])
    )
    assert main(["replay", str(there / "bug.ipynb"), "--yes"]) == 0

    again = execute(there, *book.cells, monkeypatch=monkeypatch)
    [error] = [o for c in again.cells for o in c.get("outputs", []) if o.output_type == "error"]
    assert error.evalue.startswith("Mismatch")


def test_an_unrelated_error_a_fixed_hang_and_a_chosen_cell(lab):
    hung = lab.run("x = torch.ones(1)\nif rank: dist.all_reduce(x)", check=False)
    typo = lab.run("print(x.shpe)", check=False)
    summary = lab.report("out/")
    assert "It is about the hang in all_reduce" in summary
    assert "(AttributeError) at `print(x.shpe)` counts as unrelated" in summary
    assert read(Path("out/bug.ipynb")).record.finding.kind == "hang"
    assert "about the error (AttributeError)" in lab.report("typo", about=typo)

    fixed = lab.run("dist.all_reduce(x)\nprint(x)")
    lab.run("print('later')")
    summary = lab.report("fixed")
    assert "It has no finding" in summary
    assert "counts as fixed" in summary
    assert "about the hang" in lab.report("hung", about=hung)
    lab.report("output", about=fixed)
    assert read(Path("output.ipynb")).record.printed["0"] == "tensor([2.])\n"

    with pytest.raises(TypeError, match="takes the CellResult of a cell, not a Finding"):
        lab.report("no", about=hung.findings[0])
    lab.restart()
    with pytest.raises(ValueError, match=r"before lab\.restart"):
        lab.report("no", about=hung)


def test_a_module_is_included_as_it_failed(lab):
    Path("parts").mkdir()
    Path("parts/__init__.py").write_text("from divisor import BY\n")
    Path("divisor.py").write_text("BY = 0\n")
    lab.run("import parts")
    lab.run("1 / parts.BY", check=False)
    Path("divisor.py").write_text("BY = 1  # Mended.\n")
    Path("parts/new.py").write_text("x = 1\n")

    summary = lab.report(include=["parts", "divisor"])

    assert "`divisor.py` has been edited. It is included as it was at the failure." in summary
    assert "`parts/new.py` was edited after the cell began" in summary
    assert "__init__" not in summary.partition("Warnings:")[2]
    files = {step.file: step.code for step in read(Path("bug.ipynb")).steps}
    assert files["divisor.py"] == "BY = 0\n"


@pytest.mark.slow
def test_breakpoints_stall_nothing(lab, tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda _: "c")
    lab.run("import pdb\nbreakpoint()\nx = 0\npdb.set_trace()\ny = 1")
    lab.run("y / x", check=False)
    assert "Breakpoints are off" in lab.report(verify=True)
    assert "ZeroDivisionError" in Path("bug.md").read_text().partition("under torchrun")[2]

    kernel = Kernel(tmp_path)
    try:
        cells = [c.source for c in nbformat.read("bug.ipynb", 4).cells if c.cell_type == "code"]
        assert "ZeroDivisionError" in [kernel.run(code, answers=[]) for code in cells][-1]
        kernel.ok("lab.report('again')")
        refusal = kernel.error("lab.report('again')")
        assert '"again-2.ipynb"' in refusal
        assert len(refusal.splitlines()) <= 2
    finally:
        kernel.close()

    # Nor in a report that was written without the variable.
    text = Path("bug.ipynb").read_text()
    Path("bug.ipynb").write_text(text.replace("'PYTHONBREAKPOINT'", "'OTHER'"))
    monkeypatch.setattr("builtins.input", pytest.fail)
    assert main(["shrink", "bug.ipynb", "--yes", "-o", "small/"]) == 0
    assert "PYTHONBREAKPOINT" not in Path("small/bug.ipynb").read_text()


@pytest.mark.slow
def test_the_report_of_an_interrupted_script_ends(tmp_path, monkeypatch):
    (tmp_path / "spin.py").write_text("print('begun', flush=True)\nwhile True:\n    pass\n")
    kernel, pressed = Kernel(tmp_path), []

    def interrupt_once(text):
        if "begun" in text and not pressed:
            pressed.append(kernel.manager.interrupt_kernel())

    try:
        kernel.ok("import rankbook\nlab = rankbook.start(2, device='cpu')")
        kernel.error("%pxrun spin.py", watch=interrupt_once)
        kernel.ok("from rankbook._features.report import selection\nselection.PATIENCE = 1.5")
        kernel.ok("lab.report()")
    finally:
        kernel.close()
    again = execute(
        tmp_path, *nbformat.read(tmp_path / "bug.ipynb", 4).cells, monkeypatch=monkeypatch
    )
    [error] = [o for c in again.cells for o in c.get("outputs", []) if o.output_type == "error"]
    assert error.evalue.startswith("Stopped at the timeout of 1.5 s")
    assert main(["replay", str(tmp_path / "bug.ipynb"), "--yes"]) == 0


def test_text_stays_text_in_markdown():
    assert (
        markdown.escape("# a_b [x](y) `a_b`\n- <i>") == "\\# a\\_b \\[x\\](y) `a_b`\n\\- &lt;i&gt;"
    )
    assert markdown.fenced("```\nx") == "````text\n```\nx\n````"
