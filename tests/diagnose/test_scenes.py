"""The rules and their wording, on what real ranks reported. tools/capture_scenes.py stores that."""

import re

import pytest
import scenes
from failing_programs import ALL, SHORT
from helpers import fails, passes

from rankbook._diagnose.failures import diagnose
from rankbook._features.selftest.judge import check_finding


@pytest.mark.parametrize("name", ALL)
def test_stored(name):
    (finding,), _ = diagnose(scenes.load(name, ALL[name].code))
    check_finding(ALL[name], finding)


def test_every_file_belongs_to_a_program_and_names_no_path():
    files = list(scenes.FOLDER.iterdir())
    assert {file.stem for file in files} == {*ALL}
    assert [file.name for file in files if re.search(r"[\"' ]/\w+/", file.read_text())] == []


@pytest.mark.broad
@pytest.mark.parametrize("name", SHORT)
def test_live(labs, name):
    """test_cases.py does the same for the programs of cases/."""
    program = SHORT[name]
    lab = labs(program.size)
    finding = fails(lab, program.code, program.kinds[0], on=program.on)
    check_finding(program, finding)
    assert "variables are kept" in finding.message
    passes(lab, "dist.barrier(dist.new_group([0, 1, 2]))")
