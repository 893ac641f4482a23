"""Scripts as people write them, run from a shell by the command in their first line."""

import re
import shutil
from pathlib import Path

import pytest

from rankbook._cli import main

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

SCRIPTS = Path(__file__).parent / "scripts"
SAYS = {
    "accumulation_split_over_ranks.py": "exactly 2 times",
    "checkpoint_not_loaded.py": "none of its keys match",
    "cnn_with_batchnorm.py": "exactly 2 times",
    "trainer_dynamic_padding.py": "different numbers of targets",
}


@pytest.mark.parametrize("bug", [False, True])
@pytest.mark.parametrize("name", SAYS)
def test_it_fails_only_with_its_bug(name, bug, capsys, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    text = Path(shutil.copy(SCRIPTS / name, name)).read_text()
    command = re.match(r'"""rankbook (.*) \[bug\]', text)[1].split()
    status = main(command + ["bug"] * bug)
    said = " ".join("".join(capsys.readouterr()).split())
    assert (status, SAYS[name] in said) == (bug, bug), said
