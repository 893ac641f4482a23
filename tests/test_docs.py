"""The manual's links lead somewhere, and its `python` examples run, in order, in a real kernel."""

import re
from pathlib import Path

import pytest
from helpers import Kernel

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
START = """
import rankbook
if "lab" not in globals() or lab.world_size != 4:
    lab = rankbook.start(4)
"""
EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    links += re.findall(r'<img src="([^"]+)', page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("docs"))
    yield kernel
    kernel.close()


@pytest.mark.broad
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(
            page, id=page.name, marks=[pytest.mark.slow] * (page.stem in ("sweep", "plan"))
        )
        for page in PAGES
        if EXAMPLE.search(page.read_text())
    ],
)
def test_examples(page, kernel):
    """An example may fail only if a `text` block after it has the message."""
    examples = EXAMPLE.findall(page.read_text())
    if "rankbook.start(" not in examples[0][0]:
        kernel.ok(START)
    for code, shown in examples:
        text = kernel.run(code)
        assert kernel.status == "ok" or (shown and shown in text), f"{code}\n{text}"
