"""Files that released commits wrote, by write_stored.py, still open and still reproduce."""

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


@pytest.mark.broad
@pytest.mark.parametrize(
    ("report", "expected"),
    [
        ("hang.ipynb", ["the same hang", "dist.all_reduce(loss)"]),
        # The 5 comes from the included module, and the 3 from the script's arguments.
        ("script.ipynb", ["the same mismatch", "float32[5, 3]"]),
        ("pushed.ipynb", ["every rank printed the same"]),
        # It pushes the kit's own records, so its cells import private modules by name.
        ("pushed_kit.ipynb", ["every rank printed the same"]),
        ("pushed_kit_f78d475.ipynb", ["every rank printed the same"]),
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


def test_a_memory_log():
    log = rankbook.read_memory_log(STORED / "memory.log")
    assert list(log.memory) == [0, 1]
    for samples in log.memory.values():
        expected = [(step, 4 * MIB * (step + 1)) for step in range(30)]
        assert [(sample.time, sample.allocated) for sample in samples] == expected
    assert [(finding.kind, finding.ranks) for finding in log.findings] == [("leak", (0, 1))]
    assert log.notes == []
    assert log.figure.data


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
