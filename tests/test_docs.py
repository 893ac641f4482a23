"""The manual's links, quoted errors and reference are true, and its `python` examples run."""

import ast
import dataclasses
import inspect
import mmap
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import Kernel

import rankbook
from rankbook._cli import COMMANDS, main

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
START = """
import rankbook
if "lab" not in globals() or lab.world_size != 4:
    lab = rankbook.start(4)
"""
EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    links += re.findall(r'<img src="([^"]+)', page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def quoted(page, heading):
    """The code spans in the first column of the table under a heading."""
    section = (ROOT / "docs" / page).read_text().split(f"# {heading}\n")[1].split("\n#")[0]
    cells = re.findall(r"^\| (.+?) \|", section, re.MULTILINE)
    texts = re.findall(r"`([^`]+)`", "\n".join(cells))
    assert texts
    return texts


def test_the_quoted_messages_are_in_rankbook_s_strings():
    strings = []
    for file in (ROOT / "kit").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(file.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        strings += [
            str(node.value)
            for node in nodes
            if isinstance(node, ast.Constant) and node not in docstrings
        ]
    texts = quoted("symptoms.md", "Messages from rankbook")
    texts += quoted("troubleshooting.md", "`start` raises")
    assert [text for text in texts if not any(text in each for each in strings)] == []


def test_the_quoted_errors_are_in_torch():
    torch = Path(find_spec("torch").origin).parent
    missing = {text.encode() for text in quoted("symptoms.md", "Errors from torch")}
    sources = [*torch.glob("distributed/**/*.py"), *torch.glob("nn/parallel/*.py")]
    for file in [*sources, *torch.glob("lib/libtorch_python.*"), *torch.glob("lib/libtorch_cpu.*")]:
        if file.stat().st_size:
            with file.open() as f, mmap.mmap(f.fileno(), 0, access=mmap.ACCESS_READ) as data:
                missing = {text for text in missing if data.find(text) < 0}
    assert missing == set()


def test_the_reference_has_every_public_name_and_command():
    api, commands = ((ROOT / "docs" / name).read_text() for name in ("api.md", "commands.md"))
    assert set(re.findall(r":: rankbook\.(\w+)(?:\(\))?$", api, re.MULTILINE)) == {
        "algorithms",
        *(name for name in rankbook.__all__ if not name.startswith("_")),
    }
    assert set(re.findall(r"^rankbook (\w+) --help", commands, re.MULTILINE)) == set(COMMANDS)


@pytest.mark.parametrize("name", ["Call", "CellResult", "Finding", "MemorySample", "Snapshot"])
def test_a_record_s_docstring_describes_each_public_field(name):
    record = getattr(rankbook, name)
    entries = re.findall(r"^    (\w[\w, ]*):", inspect.getdoc(record), re.MULTILINE)
    public = {each.name for each in dataclasses.fields(record) if not each.name.startswith("_")}
    assert set(", ".join(entries).split(", ")) == public


def test_the_command_and_the_changelog_have_the_package_s_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"rankbook {rankbook.__version__}\n"
    newest = re.search(r"^## (\d\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert newest[1] == rankbook.__version__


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
            page,
            id=page.name,
            marks=[pytest.mark.slow]
            * (page.stem in ("sweep", "plan", "memory", "audit", "timeline")),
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
