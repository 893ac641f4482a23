"""The seams that a new feature uses."""

import inspect
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import nbformat
import pytest
from helpers import passes, run

import rankbook
from rankbook._core.flags import parse
from rankbook._core.options import SUMMARIES
from rankbook._features import FEATURES

PACKAGE = Path(rankbook.__file__).parent


@pytest.mark.broad
def test_the_manuals_worked_example_is_a_working_warning(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()
    code = re.search(r"```py\n(.*?)```", page.partition("## Adding a feature")[2], re.DOTALL)[1]
    (tmp_path / "wide.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("rankbook._lab.FEATURES", (*FEATURES, __import__("wide").Wide()))
    with rankbook.Lab(2, device="cpu") as lab:
        passes(lab, "x = torch.ones(1); dist.all_reduce(x)")
        (finding,) = run(lab, "dist.barrier()\ndist.all_reduce(x.double())").findings
        assert (finding.kind, finding.ranks, finding.line) == ("wide", (0, 1), 2)
    with pytest.raises(ValueError, match="leak, wide"):
        rankbook.Lab(2, ignore=["narrow"])


@pytest.mark.parametrize("name", SUMMARIES)
def test_an_option_is_a_flag_and_an_argument(name):
    assert parse(f"--{name.upper()} x = 1")[0].options.chosen() == [name]
    assert inspect.signature(rankbook.Lab.run).parameters[name].default is False


def test_an_unknown_option_is_refused(labs):
    with pytest.raises(TypeError, match="no option shwo="):
        labs(2).run("pass", shwo=True)


@pytest.mark.slow
@pytest.mark.broad
def test_a_report_keeps_the_timeline(tmp_path):
    with rankbook.Lab(2, device="cpu") as lab:
        lab.run("dist.barrier()", timeline=True)
        lab.report(tmp_path / "bug.ipynb")
    cells = nbformat.read(tmp_path / "bug.ipynb", as_version=4).cells
    (cell,) = [cell for cell in cells if cell.source.startswith("%%px --timeline ")]
    assert any("plotly" in mime for output in cell.outputs for mime in output.get("data", {}))


def test_the_notebook_needs_no_torch():
    modules = [
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
        for path in [
            *PACKAGE.glob("_features/**/*.py"),
            *PACKAGE.glob("_views/**/*.py"),
            *PACKAGE.glob("_cluster/**/*.py"),
        ]
        if not re.search("on_rank|healthcheck|selftest/cases", str(path.relative_to(PACKAGE)))
    ]
    code = f"import sys, rankbook._notebook.magics, {', '.join(modules)}\n"
    code += "print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_no_folder_is_crowded():
    folders = {path.parent for path in PACKAGE.rglob("*.py")}
    assert [folder for folder in folders if len([*folder.glob("*.py")]) > 20] == []


def test_no_class_name_is_used_twice():
    names = Counter(
        name
        for path in PACKAGE.rglob("*.py")
        for name in re.findall(r"(?m)^class ([A-Z]\w*)", path.read_text())
    )
    assert [name for name, count in names.items() if count > 1] == []
