"""No figure or picture keeps a report from being written."""

from pathlib import Path

import nbformat
import pytest

import rankbook
from rankbook._plot.static import NO_PICTURE, add_pictures
from rankbook._plot.theme import PLOTLY_MIME

pytestmark = pytest.mark.broad

SHOWN = "dist.all_reduce(torch.ones(2))"


@pytest.fixture(scope="module")
def running():
    with rankbook.Lab(2, device="cpu") as lab:
        yield lab


@pytest.fixture
def lab(running, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    running.restart()
    return running


def figures():
    outputs = [o for cell in nbformat.read("bug.ipynb", 4).cells for o in cell.get("outputs", [])]
    return [output.data for output in outputs if PLOTLY_MIME in output.get("data", {})]


def fail(*args, **kwargs):
    raise ArithmeticError


@pytest.mark.slow
def test_control_characters_in_a_modules_name(lab):
    lab.run(
        r"""
name = "a\x00\x01\x1b[0mb"
class Sum(torch.nn.Module):
    def forward(self, x):
        dist.all_reduce(x)
model = torch.nn.Sequential()
model.add_module(name, Sum())
model(torch.ones(64))
raise ValueError(name)
""",
        traffic=True,
        check=False,
    )
    lab.report()
    assert "\\x01" in str(figures())
    assert all("image/png" in figure for figure in figures())
    assert compile(Path("bug.py").read_text(), "bug.py", "exec")


@pytest.mark.slow
def test_a_figure_that_chrome_refuses_costs_only_its_own_picture():
    huge = {"width": 10**9, "height": 10**9}
    bad, good = ({PLOTLY_MIME: {"data": [], "layout": layout}} for layout in (huge, {}))
    problem = add_pictures({"cells": [{"outputs": [{"data": bad}, {"data": good}]}]})
    assert "A figure has no picture" in problem
    assert NO_PICTURE in bad["text/plain"]
    assert "image/png" in good


@pytest.mark.slow
def test_any_failure_of_the_browser(lab, monkeypatch):
    monkeypatch.setattr("kaleido.Kaleido", fail)
    lab.run(SHOWN, show=True)
    assert "could not draw the pictures (ArithmeticError())" in lab.report()
    [figure] = figures()
    assert NO_PICTURE in figure["text/plain"]


def test_a_figure_that_cannot_be_built(lab, monkeypatch):
    lab.run(SHOWN, show=True)
    monkeypatch.setattr("rankbook._plot.theme.Figure._repr_mimebundle_", fail)
    assert "could not be drawn (ArithmeticError)" in lab.report()
    assert figures() == []
    assert SHOWN in Path("bug.py").read_text()
