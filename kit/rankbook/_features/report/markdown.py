"""The Markdown of a report: the notebook's opening and closing, and the text for an issue."""

import re
from collections.abc import Iterable

from rankbook._core.text import alike, bytes_label, plural, ranks_label
from rankbook._features.report.model import Report


def escape(text: str) -> str:
    """Text stays text, except that `code` in backticks stays code."""
    parts = re.split(r"((?<!`)`[^`\n]+`(?!`))", text)
    marks = r"([\\`*_\[\]#|~!]|^ *[-+=]|(?<=^\d)\.)"
    # Two dollar signs in one element would be typeset as mathematics.
    entities = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "$": "<span>&#36;</span>"})
    for index in range(0, len(parts), 2):
        escaped = re.sub(
            marks, lambda m: f"{m[0][:-1]}\\{m[0][-1]}", parts[index], flags=re.MULTILINE
        )
        parts[index] = escaped.translate(entities)
    return "".join(parts)


def fenced(text: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def _folded(summary: str, body: str) -> str:
    return f"<details><summary>{summary}</summary>\n\n{body}\n\n</details>"


def by_rank(texts: dict[int, str]) -> str:
    """What ranks printed, with equal output given once."""
    blocks = []
    for text, ranks in alike({rank: text.rstrip("\n") for rank, text in texts.items()}).items():
        separator = "\n" if "\n" in text else " "
        blocks.append(f"[{ranks_label(ranks)}]{separator}{text}\n")
    return "".join(blocks)


def opening(report: Report, name: str) -> str:
    return _join(
        f"# {escape(report.title)}",
        f"{_setting(report)} To try it, run all cells, or `rankbook replay {name}` in a terminal.",
        "## Observed",
        _observed(report),
        *(["## Expected", escape(report.expected)] if report.expected else []),
        *(["## Included files", _bullets(files)] if (files := included(report)) else []),
        *(["## Not in this report", _bullets(report.missing)] if report.missing else []),
    )


def included(report: Report) -> list[str]:
    scripts = [(cell.name, cell.code) for cell in report.cells if cell.script]
    files = sorted(dict([*report.modules, *report.data, *scripts]).items())
    sizes = (
        len(text.encode(errors="replace") if isinstance(text, str) else text) for _, text in files
    )
    return [f"`{name}` ({bytes_label(size)})" for (name, _), size in zip(files, sizes, strict=True)]


def closing(report: Report, record: str) -> str:
    return _join(
        "## Environment",
        _folded("Ranks, versions and <code>collect_env</code>", fenced(report.environment)),
        _folded("The record that <code>rankbook replay</code> reads", fenced(record, "json")),
    )


def issue(report: Report, script: str, command: str, notes: list[str], trial: str) -> str:
    """Under the headings of PyTorch's bug template. `trial` is what torchrun made of the script."""
    cell = report.cells[report.subject]
    stderr = by_rank(cell.stderr)
    return (
        _join(
            f"# {escape(report.title)}",
            "### 🐛 Describe the bug",
            f"{_setting(report)} The script needs only PyTorch: `{command}`",
            fenced(script, "python"),
            _bullets([*report.missing, *notes]),
            "#### Observed",
            _observed(report),
            fenced(by_rank(cell.stdout)) if report.symptom and cell.stdout else "",
            _folded("Standard error", fenced(stderr)) if stderr else "",
            "#### Expected",
            escape(report.expected)
            or "The script runs to its end on every rank, with correct results.",
            "#### Traceback and output under torchrun",
            trial or "Not run. The observation above, with its stack, was made with rankbook.",
            "### Versions",
            _folded("Environment", fenced(report.environment)),
        )
        + "\n"
    )


def _setting(report: Report) -> str:
    start = report.start
    where = f"{plural(start['ranks'], 'rank')} on {start['device']} with {start['backend']}"
    return escape(f"Seen with {where}, torch {report.facts['torch']}.")


def _observed(report: Report) -> str:
    cell = report.cells[report.subject]
    if report.symptom:
        rest = [found for found in cell.symptoms if found != report.symptom]
        return fenced("\n\n".join(found.message for found in [report.symptom, *rest]))
    last = next((each.stdout for each in reversed(report.cells) if each.stdout), None)
    return f"No finding. The last output:\n\n{fenced(by_rank(last))}" if last else "No finding."


def _bullets(sentences: Iterable[str]) -> str:
    return "\n".join(f"- {escape(sentence)}" for sentence in sentences)


def _join(*blocks: str) -> str:
    return "\n\n".join(filter(None, blocks))
