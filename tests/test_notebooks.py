import json
import os
import re
from pathlib import Path

import nbformat
import pytest
import stand_ins
import try_it
from helpers import notebook_client
from lesson_text import false_quotes, findings, raised, texts

from rankbook._plot.static import NO_PICTURE, add_pictures
from rankbook._plot.theme import PLOTLY_MIME, figure

LESSONS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
# What belongs to the machine that ran a lesson: a path, a pid, a memory or network address.
PRIVATE = re.compile(
    r"(?<![\w<.:/])/[\w.-]+/[\w.-]+|\b[A-Z]:\\|site-packages|\bpid\W+\d|0x[0-9a-f]{8}"
    r"|\b\d{1,3}(\.\d{1,3}){3}:\d"
)
START = re.compile(r"(?<=rankbook\.start\()\d+")

# CI runs three lessons. The others start several sets of processes, or use only what those do.
LONG = {path.name[:2] for path in LESSONS} - {"01", "08", "11"}
each_lesson = pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def figures(cell):
    return [out.data for out in cell.outputs if PLOTLY_MIME in out.get("data", {})]


@pytest.fixture
def run_like_saved(tmp_path, monkeypatch):
    """Runs a lesson, perhaps on other ranks. It must fail and draw where the saved one does."""
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setenv("JUPYTER_PREFER_ENV_PATH", "1")

    def run(path, ranks=None, mode=None):
        saved, fresh = (nbformat.read(path, as_version=4) for _ in range(2))
        [start] = [cell for cell in code_cells(fresh) if START.search(cell.source)]
        if ranks:
            start.source = START.sub(str(ranks), start.source)
        if mode:
            monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
            start.source = "import stand_ins; stand_ins.add_rows()\n" + START.sub(
                rf"\g<0>, **{stand_ins.arguments(mode)}", start.source
            )
        client = notebook_client(fresh)
        with client.setup_kernel(cwd=tmp_path):
            for index, cell in enumerate(fresh.cells):
                client.execute_cell(cell, index, execution_count=client.code_cells_executed + 1)
            for old, new in zip(code_cells(saved), code_cells(fresh), strict=True):
                tags = new.metadata.get("tags", [])
                assert raised(new) == ("raises-exception" in tags), new.source
                assert findings(new) == findings(old), new.source
                assert len(figures(new)) >= len(figures(old)), new.source
            if not (ranks or mode):
                assert false_quotes(fresh) == []
                try_it.Student(client, tmp_path).follow(path.name[:2])

    return run


@pytest.mark.broad
@pytest.mark.parametrize(
    "path",
    [pytest.param(p, id=p.stem, marks=[pytest.mark.slow] * (p.name[:2] in LONG)) for p in LESSONS],
)
def test_runs_as_it_was_saved_and_its_try_it_can_be_followed(run_like_saved, path):
    run_like_saved(path)


@pytest.mark.parametrize(
    ("path", "mode"),
    [
        pytest.param(LESSONS[0], "queued", id="01-queued", marks=pytest.mark.broad),
        pytest.param(LESSONS[0], "uncuttable", id="01-uncuttable", marks=pytest.mark.slow),
        pytest.param(LESSONS[10], "queued", id="11-queued", marks=pytest.mark.slow),
        pytest.param(LESSONS[10], "uncuttable", id="11-uncuttable", marks=pytest.mark.slow),
    ],
)
def test_runs_on_a_stand_in(run_like_saved, path, mode):
    run_like_saved(path, mode=mode)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 8])
@pytest.mark.parametrize("path", LESSONS[:14], ids=lambda path: path.stem)
def test_runs_on_another_number_of_ranks(run_like_saved, path, ranks):
    run_like_saved(path, ranks)


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", [LESSONS[n - 1] for n in (5, 6, 9, 15, 16, 17, 18)], ids=lambda path: path.stem
)
def test_runs_on_an_odd_number_of_ranks(run_like_saved, path):
    run_like_saved(path, 3)


@pytest.mark.slow
def test_each_cell_of_the_sharding_lesson_can_be_run_twice(tmp_path):
    notebook = nbformat.read(LESSONS[8], as_version=4)
    start, *rest = code_cells(notebook)
    twice = [nbformat.v4.new_code_cell(cell.source) for cell in rest for _ in range(2)]
    notebook.cells = [start, *twice]
    notebook_client(notebook).execute(cwd=tmp_path)
    assert [found for cell in twice for found in findings(cell)] == []


@each_lesson
def test_reads_well_without_a_kernel(path):
    assert path.stat().st_size < 500_000
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    cells = code_cells(notebook)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert all("image/png" in data for cell in cells for data in figures(cell))
    assert "jupyter.widget" not in path.read_text(encoding="utf-8")
    assert false_quotes(notebook) == []
    # What a cell shows that ends in `work.wait()`.
    assert "True" not in texts([cell.outputs for cell in cells if "wait()" in cell.source])


@each_lesson
def test_its_try_it_is_the_one_that_is_tested(path):
    """If this fails, make its function in try_it.py do the new text, and run the lesson."""
    assert try_it.STEPS[path.name[:2]][1] == try_it.checksum(nbformat.read(path, as_version=4))


@pytest.mark.parametrize("path", LESSONS[1:], ids=lambda path: path.stem)
def test_it_builds_on_the_earlier_lessons_that_the_index_names(path):
    line = re.search(r"\*Builds on lesson.*", nbformat.read(path, 4).cells[0].source)[0]
    numbers = re.findall(r"\[(\d+)\]", line)
    assert max(map(int, numbers)) < int(path.name[:2])
    index = path.with_name("README.md").read_text(encoding="utf-8")
    assert re.search(rf"\({path.name}\) .* \| {', '.join(numbers)} \|\n", index)


def test_a_quote_must_be_in_the_output_above_it():
    code = nbformat.v4.new_code_cell(outputs=[nbformat.v4.new_output("stream", text="16.5 B, 6 x")])
    prose = '<data>`16.5 B`</data> <data value="6 x">six</data> <data value="6 x">7</data>'
    prose += "<data>16</data> <data>5 B</data> <data>6.5</data>"
    notebook = nbformat.v4.new_notebook(cells=[code, nbformat.v4.new_markdown_cell(prose)])
    assert false_quotes(notebook) == ["7", "16", "5 B", "6.5"]


@each_lesson
def test_holds_nothing_of_the_machine(path):
    outputs = [cell.outputs for cell in code_cells(nbformat.read(path, as_version=4))]
    assert [found.group() for text in texts(outputs) if (found := PRIVATE.search(text))] == []


@each_lesson
def test_links_lead_somewhere(path):
    notebook = json.loads(path.read_text(encoding="utf-8"))
    prose = "".join(line for cell in notebook["cells"] for line in cell["source"])
    assert all((path.parent / name).exists() for name in re.findall(r"\]\((\S+\.ipynb)\)", prose))


def test_the_index_lists_each_lesson_once_by_its_title():
    index = LESSONS[0].with_name("README.md").read_text(encoding="utf-8")
    links = sorted(re.findall(r"\[(\d+\. [^]]+)\]\((\S+)\)", index), key=lambda link: link[1])
    titles = [nbformat.read(path, 4).cells[0].source.splitlines()[0][2:] for path in LESSONS]
    assert links == list(zip(titles, (path.name for path in LESSONS), strict=True))


def test_a_figure_is_html_too_on_hosted_notebooks(monkeypatch):
    drawn = figure([{"type": "bar", "y": [1, 2]}], title="</iframe>")
    assert "text/html" not in drawn._repr_mimebundle_()
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Interactive")
    assert drawn._repr_mimebundle_()["text/html"].count("<") == 2


def test_a_figure_falls_back_to_text_without_chrome(tmp_path, monkeypatch):
    monkeypatch.setenv("BROWSER_PATH", str(tmp_path / "no-chrome"))
    data = figure([{"type": "bar", "y": [1, 2]}])._repr_mimebundle_()
    assert "Chrome" in add_pictures({"cells": [{"outputs": [{"data": data}]}]})
    assert NO_PICTURE in data["text/plain"]
    assert "image/png" not in data
