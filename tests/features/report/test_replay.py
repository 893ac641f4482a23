import io
import json
import re
from pathlib import Path

import pytest

from rankbook._cli import main
from rankbook._core.options import CellOptions
from rankbook._features.report.replay.program import ReplayStep, read

# Every later release must replay this file as it is. As an .ipynb, ruff would reformat it.
FORMAT_1 = Path(__file__).with_name("format-1.json")


@pytest.fixture
def edited(tmp_path):
    def edit(*pairs):
        text = FORMAT_1.read_text(encoding="utf-8")
        for old, new in pairs:
            assert old in text
            text = text.replace(old, new)
        path = tmp_path / "bug.ipynb"
        path.write_text(text, encoding="utf-8")
        return path

    return edit


@pytest.fixture
def replay(capsys):
    def run(path, *options):
        code = main(["replay", str(path), *options])
        return code, "".join(capsys.readouterr())

    return run


@pytest.mark.broad
def test_format_1_replays_again_and_again_once_allowed(replay, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
    code, output = replay(FORMAT_1, "--repeat", "2")
    assert code == 0
    assert "is code" in output
    assert "Reproduced in 2 of 2 runs (100%): the same hang in all_reduce" in output


@pytest.mark.parametrize("answer", ["", "\n", "no\n"])
def test_nothing_runs_without_consent(replay, edited, tmp_path, monkeypatch, answer):
    monkeypatch.setattr("sys.stdin", io.StringIO(answer))
    mark = tmp_path / "ran"
    code, output = replay(edited(("import rankbook", f"open('{mark}', 'w')")))
    assert (code, mark.exists()) == (2, False)
    assert "--yes" in output


@pytest.mark.slow
def test_an_nccl_report_on_gloo(replay, edited):
    path = edited(
        ("backend='gloo', device='cpu'", "backend='nccl', device='cuda'"),
        ('\\"gloo\\"', '\\"nccl\\"'),
    )
    code, output = replay(path, "--yes", "--device", "cpu", "--ranks", "3")
    assert code == 0
    assert re.search(r"ranks +2 +3\n", output)
    assert re.search(r"backend +nccl +gloo\n", output)


@pytest.mark.broad
def test_a_fixed_program_does_not_reproduce(replay, edited):
    code, output = replay(edited(("range(steps)", "range(2)")), "--yes")
    assert code == 1
    assert "ran to its end" in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "options", "expected", "said"),
    [
        (("range(steps)", "range(1 // 0)"), [], 1, "another finding instead"),
        (("range(steps)", "iter(int, 1)"), ["--timeout", "2"], 1, "stopped at its timeout"),
        (("import sizes", "import absent"), [], 2, "No module named 'absent'"),
        (("'gloo'", "'pigeon'"), [], 2, "There is no backend 'pigeon'"),
    ],
)
def test_other_endings(replay, edited, change, options, expected, said):
    code, output = replay(edited(change), "--yes", *options)
    assert code == expected
    assert said in output


@pytest.mark.slow
def test_a_noblock_cell_that_outlasts_the_last_one_is_awaited(replay, edited):
    late = "%%px --noblock -t 1\\nimport time; time.sleep(2); print('late'); 1 / 0\\n"
    path = edited(
        ("%%px -t 1\\n", late),
        ('%%px\\n",\n    "for', '%%px -t 0\\n",\n    "for'),
        ("range(steps)", "[]"),
    )
    code, output = replay(path, "--yes")
    assert code == 1
    assert "another finding instead:\n  Error on rank 1: ZeroDivisionError" in output


@pytest.mark.parametrize(
    ("text", "step"),
    [
        (
            "%%px -t 0,1 --noblock --show --memory\nx",
            ReplayStep("x", "", "", (0, 1), False, CellOptions(True, True)),
        ),
        ("%px -t 1 x", ReplayStep("x", ranks=(1,))),
        ("%%writefile 'rankbook_files/a b.py'\nx\n", ReplayStep("x\n", file="a b.py")),
        (
            "%pxrun --show rankbook_files/a.py:f -n 1",
            ReplayStep("", script="rankbook_files/a.py:f -n 1", options=CellOptions(show=True)),
        ),
        ("%pxrun --timeout 30 a.py", ReplayStep("", script="a.py", timeout=30)),
        ("%%px  # was cell [3]\nx", ReplayStep("x")),
        ('lab.run(r"""x\n""", on=[1], timeout=30)', ReplayStep("x\n", ranks=(1,), timeout=30)),
    ],
)
def test_each_kind_of_cell_in_format_1(tmp_path, text, step):
    book = json.loads(FORMAT_1.read_bytes())
    book["cells"] += [{"cell_type": "code", "source": source} for source in (text, "print(1)")]
    (tmp_path / "bug.ipynb").write_text(json.dumps(book))
    program = read(tmp_path / "bug.ipynb")
    assert (program.steps[-1], program.skipped) == (step, [len(book["cells"])])


def cleared(book):
    for cell in book["cells"]:
        cell.update({"outputs": [], "execution_count": None} if "outputs" in cell else {})
    return json.dumps(book).encode()


def colab(book):
    book.update(metadata={"colab": {"provenance": []}}, nbformat_minor=0)
    for cell in book["cells"]:
        cell["metadata"] = {"id": cell.pop("id")}
    book["cells"].append({"cell_type": "code", "source": [], "metadata": {}, "outputs": []})
    return json.dumps(book, indent=2).encode()


def windows(book):
    for cell in book["cells"]:
        cell["source"] = "".join(cell["source"]).replace("\n", "\r\n")
    return json.dumps(book, indent="\t").replace("\n", "\r\n").encode("utf-8-sig")


@pytest.mark.parametrize("save", [cleared, colab, windows])
def test_saving_again_changes_nothing(save, edited):
    path = edited()
    original = read(path)
    path.write_bytes(save(json.loads(path.read_bytes())))
    assert read(path) == original


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ([('"cells": [', '"cells": ')], "not valid JSON"),
        ([('"cells"', '"rows"')], "no list of cells"),
        ([("rankbook_report", "x"), ('"rankbook": {', '"x": {')], "an ordinary notebook"),
        ([("rankbook_report", "x")], "the record of what happened, is gone"),
        ([('"format": 1', '"format": 4')], "format 4, which is newer"),
        ([('rankbook_report\\": 1', 'rankbook_report\\": 4')], "format 4, which is newer"),
        ([('\\"finding\\"', '\\"x\\"')], "its record lacks 'finding'"),
        ([("rankbook.start", "begin")], "no cell calls rankbook.start"),
        ([("start(2, ", "start(")], "must be given its ranks"),
        ([("seed=", "machines=2, seed=")], "cannot take machines=2"),
        ([("seed=", "seed=int() + ")], "must be plain values"),
        ([("%%px -t 1", "%%px --fast")], "no flag --fast"),
        ([("rankbook_files/sizes.py", "rankbook_files/../sizes.py")], "is not a file in"),
    ],
)
def test_a_file_that_cannot_run_names_the_cause(replay, edited, changes, said):
    code, output = replay(edited(*changes), "--yes")
    assert code == 2
    assert said in output


DAMAGED_CELLS = {
    "deep sign": "x = " + "-" * 10**5 + "1",
    "long sum": "x = " + "1+" * 10**5 + "1",
    "deep cell": "%%px\nx = " + "-" * 10**5 + "1",
    "long attribute": "a" + ".b" * 900 + "()",
    "spaces": "$\n" + " " * 100_000 + "$",
    "cut short": "lab.run('''x = 1",
    "many ranks": "lab = rankbook.start(10000000000)",
    "no ranks": "lab = rankbook.start(-1)",
    "preload": "lab = rankbook.start(2, preload=[1])",
    "env": "lab = rankbook.start(2, env={'A=': 'b'})",
    "unhashable": "lab = rankbook.start(2, env={[]: 1})",
    "huge timeout": "lab.run('1', timeout=1" + "0" * 400 + ")",
    "endless timeout": "lab.run('1', timeout=1e999)",
    "many flags": "%%px" + " --show" * 10**5 + "\npass",
    "half a character": "%%writefile rankbook_files/a.py\n\ud800",
    "null in a name": "%%writefile rankbook_files/a\0.py\npass",
}


@pytest.mark.parametrize("command", ["replay", "shrink"])
@pytest.mark.parametrize("damage", [*DAMAGED_CELLS, "deep record", "no program"])
def test_damage_is_found_before_anything_runs(tmp_path, capsys, command, damage):
    book = json.loads(FORMAT_1.read_bytes())
    if damage == "deep record":
        text = '```json\n{"rankbook_report": 1, "missing": ' + "[" * 10**5
        book["cells"].append({"cell_type": "markdown", "source": text})
    elif damage == "no program":
        book["cells"] = [c for c in book["cells"] if not "".join(c["source"]).startswith("%%px")]
    else:
        book["cells"].append({"cell_type": "code", "source": DAMAGED_CELLS[damage]})
    (tmp_path / "bug.ipynb").write_text(json.dumps(book))
    assert main([command, str(tmp_path / "bug.ipynb"), "--yes"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert "is damaged" in line


def test_the_script_in_place_of_the_notebook(replay, tmp_path):
    (tmp_path / "bug.py").write_text("import torch")
    assert replay(tmp_path / "bug.py")[1].endswith("a notebook. Name the report's .ipynb file.\n")


def test_a_missing_file(replay, tmp_path):
    assert replay(tmp_path / "no.ipynb") == (
        2,
        f"{tmp_path}/no.ipynb cannot be read: No such file or directory.\n",
    )
