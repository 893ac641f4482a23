"""Files that commit 6f94550 wrote, by write_stored.py, still open and still reproduce."""

import dataclasses
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

import rankbook

STORED = Path(__file__).with_name("stored")
MIB = 2**20


def command(folder, name, report, *flags):
    """The report is alone in its folder, so that it has only what it carries."""
    shutil.copy(STORED / report, folder)
    done = subprocess.run(
        [sys.executable, "-m", "rankbook", name, report, "--yes", *flags],
        cwd=folder,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout
    return done.stdout


@pytest.mark.parametrize(
    ("report", "expected"),
    [
        ("hang.ipynb", ["the same hang", "dist.all_reduce(loss)"]),
        # The 5 comes from the included module, and the 3 from the script's arguments.
        ("script.ipynb", ["the same mismatch", "float32[5, 3]"]),
        ("pushed.ipynb", ["every rank printed the same"]),
        # It pushes the kit's own records, so its cells import private modules by name.
        ("pushed_kit.ipynb", ["every rank printed the same"]),
    ],
)
def test_a_report_is_read_whole_and_reproduces(tmp_path, report, expected):
    assert nbformat.read(STORED / report, 4).metadata.rankbook.format == 1
    printed = command(tmp_path, "replay", report)
    assert [text for text in expected if text not in printed] == [], printed


@pytest.mark.slow
def test_a_report_shrinks_and_keeps_its_authors_words(tmp_path):
    command(tmp_path, "shrink", "hang.ipynb", "-o", "small.ipynb")
    text = (tmp_path / "small.md").read_text()
    for kept in ("all_reduce never returns", "Every rank finishes.", "dist.all_reduce(loss)"):
        assert kept in text


@pytest.fixture(scope="module")
def results():
    return pickle.loads((STORED / "results.pickle").read_bytes())


@pytest.mark.parametrize("pickled", [False, True], ids=["text", "pickled"])
def test_a_memory_log(results, pickled):
    log = results["log"] if pickled else rankbook.read_memory_log(STORED / "memory.log")
    assert list(log.memory) == [0, 1]
    for samples in log.memory.values():
        expected = [(step, 4 * MIB * (step + 1)) for step in range(30)]
        assert [(sample.time, sample.allocated) for sample in samples] == expected
    assert [(finding.kind, finding.ranks) for finding in log.findings] == [("leak", (0, 1))]
    assert log.notes == []
    assert log.figure.data


def test_a_pickled_result(results):
    result = results["shown"]
    assert isinstance(result, rankbook.CellResult)
    assert (result.ok, result.stdout) == (True, {0: "0\n", 1: "1\n"})
    assert [call.op for call in result.calls] == ["all_reduce", "send", "all_reduce", "recv"]
    assert result.calls[0].before[0].values.tolist() == [0, 1, 2, 3]
    assert result.calls[0].after[0].values.tolist() == [1, 3, 5, 7]
    assert isinstance(result.memory[0][0], rankbook.MemorySample)


def test_a_pickled_call_turns_into_a_table_row(results):
    assert dataclasses.asdict(results["shown"].calls[0])["op"] == "all_reduce"


def test_a_pickled_error(results):
    error = results["error"]
    assert isinstance(error, rankbook.CellError)
    assert [(finding.kind, finding.line) for finding in error.result.findings] == [("hang", 3)]
    assert str(error).startswith("Hang at collective 1 of the default group.")


def test_a_pickled_sweep_gives_the_csv_that_it_gave(results):
    sweep = results["sweep"]
    assert isinstance(sweep, rankbook.Sweep)
    assert sweep.to_csv() == (STORED / "sweep.csv").read_text()
    assert sweep.figure().data


def test_a_pickled_verdict(results):
    assert results["verdict"]
    assert "[10 11 12 13]" in str(results["verdict"])


@pytest.mark.parametrize(
    ("folder", "expected", "calls"),
    [
        ("hang", [("hang", (1,), 11), ("leak", (0, 1, 2), 7)], 29),
        # Its first calls are on record only as totals.
        ("crash", [("crash", (1,), 6)], 4102),
        ("dumps.pickle", [("hang", (1,), 11)], 27),
        ("dumps.json", [("hang", (1,), 0)], 27),
    ],
)
def test_a_recording_of_format_1(folder, expected, calls):
    """write_recordings.py wrote these. Unlike a dump, a recording counts the making of groups."""
    recording = rankbook.read_recording(STORED / "recording-1" / folder)
    assert [(f.kind, f.ranks, f.line) for f in recording.findings] == expected
    assert sum(row["calls"] for row in recording.traffic("op", rank=0).rows) == calls
    assert recording.timeline().data
    assert bool(recording.memory().data) == ("dumps" not in folder)
