"""Local modules that are edited while the ranks have them imported."""

import itertools
import os

import pytest
from helpers import passes, run

from rankbook._cluster.cell_view import CellView
from rankbook._cluster.scripts import script_cell

NUMBERS = itertools.count()
ROUND_TRIP = "import pickle; assert pickle.loads(pickle.dumps(net)).in_features == 1"


@pytest.fixture
def lab(labs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return labs(2)


@pytest.fixture
def name():
    return f"edited{next(NUMBERS)}"


@pytest.fixture
def edit(lab, name, tmp_path):
    """The ranks have the module as `helper`, with f() == 1, and one of its objects as `net`."""

    def write(number):
        path = tmp_path / f"{name}.py"
        path.write_text(f"import torch\ndef f(): return {number}\nclass Net(torch.nn.Linear): pass")
        write.time += 2
        os.utime(path, (write.time, write.time))

    write.time = 1e9
    write(1)
    passes(lab, f"import importlib, {name} as helper; net = helper.Net(1, 1)")
    return write


def test_reload(lab, edit):
    edit(2)
    passes(lab, f"assert helper.f() == 1\n{ROUND_TRIP}")
    passes(lab, f"importlib.reload(helper); assert helper.f() == 2\n{ROUND_TRIP}")


def test_an_import_sees_an_edit_also_through_another_module(lab, edit, name, tmp_path):
    (tmp_path / f"{name}_user.py").write_text(f"from {name} import f\nprint('loaded')")
    code = f"from {name}_user import f; print(f())"
    assert passes(lab, code).stdout[0] == "loaded\n1\n"
    edit(2)
    assert [passes(lab, code).stdout[0] for _ in range(2)] == ["loaded\n2\n", "2\n"]
    passes(lab, ROUND_TRIP)


def test_a_broken_edit_fails_only_the_import(lab, edit, name):
    edit("(")
    passes(lab, "assert helper.f() == 1")
    assert "SyntaxError" in run(lab, f"import {name}").findings[0].message
    edit(3)
    passes(lab, f"import {name}; assert helper.f() == 3")


@pytest.mark.parametrize("source", ["pass", "from {} import f"])
def test_reload_after_a_script(lab, edit, name, tmp_path, source):
    (tmp_path / "job.py").write_text(source.format(name))
    lab._session.collect(lab._session.send(script_cell("job.py"), None), CellView())
    passes(lab, ROUND_TRIP)
    edit(2)
    passes(lab, "importlib.reload(helper); assert helper.f() == 2")


@pytest.mark.slow
def test_autoreload(lab, edit):
    passes(lab, "%load_ext autoreload\n%autoreload 2")
    try:
        edit(2)
        passes(lab, f"assert helper.f() == 2\n{ROUND_TRIP}")
    finally:
        passes(lab, "%autoreload 0")
