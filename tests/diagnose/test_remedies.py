"""Every piece of advice is followed on a faulty program, which then gives the right result."""

import re

import pytest
import scenes
import stand_ins
from failing_programs import ALL
from helpers import passes, run
from remedied import NEEDS_A_GPU, PRELUDE, PROGRAMS

from rankbook._diagnose.failures import diagnose
from rankbook._diagnose.remedies import Advice


def given(finding):
    """The pieces of the table that a finding has."""
    text = " ".join(" ".join(finding._parts.advice).split())
    patterns = {piece: re.sub(r"\\{\w+\\}", ".+", re.escape(piece)) for piece in Advice}
    return {piece for piece, pattern in patterns.items() if re.search(pattern, text)}


def test_every_piece_has_a_program():
    assert {piece.name for piece in {*Advice} - NEEDS_A_GPU ^ {*PROGRAMS}} == set()
    for program in PROGRAMS.values():
        assert "assert" in program.version(fixed=True)
        assert program.version(False) != program.version(True) or program.on[0] != program.on[1]


@pytest.mark.parametrize("name", ALL)
def test_advice_comes_from_the_table(name):
    (finding,), _ = diagnose(scenes.load(name, ALL[name].code))
    assert given(finding) or not finding._parts.advice


@pytest.mark.broad
@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("piece", PROGRAMS, ids=lambda piece: piece.name)
def test_following_it_gives_the_right_result(labs, piece, tmp_path):
    program = PROGRAMS[piece]
    with stand_ins.rows():
        lab = labs(2, program.mode)
        if piece is Advice.LOCAL_GROUP:
            # The groups that other tests have left must not make the ranks' counts equal.
            lab.run("dist.destroy_process_group()")
        prelude = f"{PRELUDE}SCRATCH = {str(tmp_path)!r}"
        passes(lab, prelude)
        findings = run(lab, program.version(fixed=False), on=program.on[0]).findings
        assert findings
        assert piece in given(findings[0]), findings[0].message
        passes(lab, prelude)
        passes(lab, program.version(fixed=True), on=program.on[1])
        passes(lab, "model = net = schedule = running = None")
