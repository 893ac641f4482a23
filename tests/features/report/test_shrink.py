from pathlib import Path

import pytest

import rankbook
from rankbook._cli import main
from rankbook._features.report.replay.program import ReplayStep, read
from rankbook._features.report.shrink import removal

FORMAT_1 = Path(__file__).with_name("format-1.json")


def program(path):
    return [line for step in read(path).steps for line in step.code.splitlines()]


@pytest.mark.parametrize(
    ("code", "needed", "expected"),
    [
        ("a = 1\n# Why.\n\nb = (\n  2)\nc = 3", ["b ="], "b = (\n  2)\n"),
        ("if x:\n    a\n    b\nelse:\n    c", ["b"], "if x:\n    b\n"),
        (
            "if x:\n    a\nelif y:\n    b\nelse:\n    c",
            ["c"],
            "if x:\n    pass\nelif y:\n    pass\nelse:\n    c\n",
        ),
        ("@d\ndef f():\n    a\n@d\ndef g():\n    b\n    c", ["c"], "@d\ndef g():\n    c\n"),
        ("try:\n    a\nexcept E:\n    b\n    k", ["k"], "try:\n    pass\nexcept E:\n    k\n"),
        ("a; b\nfor i in x: c\nd", ["b", "c"], "a; b\nfor i in x: c\n"),
        ('a\ns = """\n\n# kept\n"""', ["s ="], 's = """\n\n# kept\n"""\n'),
        ("%time a\n!ls\nb", ["%time"], "%time a\n"),
    ],
)
def test_statements(code, needed, expected):
    def test(steps):
        return all(any(text in step.code for step in steps) for text in needed)

    assert removal.drop_statements([ReplayStep(code)], test) == [ReplayStep(expected)]


def test_a_cut_that_orphans_a_name_is_known_without_a_run():
    steps = [ReplayStep("import math\nx = 1"), ReplayStep("print(math.pi, x, rank, never_set)")]
    assert removal.undefined(steps[1:], steps) == {"math", "x"}
    steps = [
        ReplayStep("", file="parts/a.py"),
        ReplayStep("", file="b.py"),
        ReplayStep("from parts import a"),
    ]
    assert removal.undefined(steps[2:], steps) == {"parts/a.py"}


@pytest.mark.broad
def test_a_used_up_budget_still_writes_a_report(tmp_path, capsys):
    command = ["shrink", str(FORMAT_1), "-o", str(tmp_path / "small.ipynb"), "--yes"]
    assert main([*command, "--budget", "0.01"]) == 0
    assert "budget is used up" in capsys.readouterr().out
    assert program(tmp_path / "small.ipynb") == program(FORMAT_1)
    assert main(command) == 2
    assert "--overwrite" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_thirty_cells_come_down_to_the_bug(tmp_path):
    bug = {3: "x = torch.ones(4)", 11: "steps = 2 + (rank == 1)"}
    bug[29] = "for step in range(steps):\n    y = x * 2\n    dist.all_reduce(x)"
    with rankbook.Lab(4, device="cpu") as lab:
        lab["v0"] = 1.0
        for n in range(30):
            noise = f"v{n + 1} = torch.rand(2) + v{n}\ndist.all_reduce(v{n + 1})\nprint(v{n + 1})"
            lab.run(f"{noise}\n{bug.get(n, '')}\nlast = {n}", check=False)
        lab.report(tmp_path / "bug.ipynb", expected="No hang.")

    assert main(["shrink", str(tmp_path / "bug.ipynb"), "--yes", "--budget", "800"]) == 0

    small = tmp_path / "bug-small.ipynb"
    assert program(small) == [
        bug[3],
        bug[11],
        "for step in range(steps):",
        "    dist.all_reduce(x)",
    ]
    assert (read(small).start["ranks"], read(small).record.expected) == (2, "No hang.")
    assert main(["replay", str(small), "--yes"]) == 0


@pytest.mark.slow
def test_an_error_keeps_its_reason_and_the_file_that_a_cell_wrote(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = ["torch.save(torch.ones(3), 'w.pt')", "a = torch.ones(2, 1)", "a = torch.ones(2)"]
    with rankbook.Lab(1, device="cpu") as lab:
        for line in [*lines, "a @ torch.load('w.pt')"]:
            lab.run(line, check=False)
        lab.report()

    assert main(["shrink", "bug.ipynb", "-o", "small.ipynb", "--yes"]) == 0

    assert program(Path("small.ipynb")) == [lines[0], lines[2], "a @ torch.load('w.pt')"]
