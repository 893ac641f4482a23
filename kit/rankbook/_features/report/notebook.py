"""Lays a report out as a notebook, in the format that docs/reports.md specifies."""

import shlex
from pathlib import PurePosixPath
from typing import Any

import nbformat
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from rankbook._cluster.history.entry import Entry
from rankbook._core import source
from rankbook._features.report import markdown, record
from rankbook._features.report.model import FOLDER, Report


def notebook(report: Report, name: str) -> Any:
    cells = [*_files(report), new_code_cell(_start(report.start))]
    written = dict(report.modules)
    for entry in report.cells:
        if entry.script and written.get(entry.name) != entry.code:
            written[entry.name] = entry.code
            cells.append(_file(entry.name, entry.code))
        cell = new_code_cell(_source(entry, report.start["ranks"]), outputs=_outputs(entry))
        if entry.failure:
            cell.metadata.tags = ["raises-exception"]
        cells.append(cell)
    for number, cell in enumerate(cells, 1):
        cell.execution_count = number
    closing = markdown.closing(report, record.dumps(report))
    whole = new_notebook(
        cells=[
            new_markdown_cell(markdown.opening(report, name)),
            *cells,
            new_markdown_cell(closing),
        ],
        metadata={
            "kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"},
            "language_info": {"name": "python"},
            "rankbook": {"format": record.format_of(report)},
        },
    )
    nbformat.validate(whole)
    return whole


def _start(start: dict[str, Any]) -> str:
    options = ", ".join(f"{name}={value!r}" for name, value in start.items() if name != "ranks")
    return f"import rankbook\n\nlab = rankbook.start({start['ranks']}, {options})"


def _files(report: Report) -> list[Any]:
    if not report.modules and not any(cell.script for cell in report.cells):
        return []
    folders = {FOLDER, *(str(PurePosixPath(FOLDER, name).parent) for name, _ in report.modules)}
    lines = ["import os, sys", ""]
    lines += [f"os.makedirs({folder!r}, exist_ok=True)" for folder in sorted(folders)]
    lines.append(f"sys.path.insert(0, os.path.abspath({FOLDER!r}))")
    return [new_code_cell("\n".join(lines)), *(_file(*module) for module in report.modules)]


def _file(name: str, text: str) -> Any:
    # IPython refuses a cell magic with no body.
    body = text if text.strip() else "# Empty."
    return new_code_cell(f"%%writefile {shlex.quote(f'{FOLDER}/{name}')}\n{body}")


def _source(entry: Entry, size: int) -> str:
    ranks = entry.some_of(size)
    # Messages call the cell by the name that it had in the reporter's notebook.
    label = f"  # was {entry.name}" if entry.ranks else ""
    if entry.timeout and not (entry.script or entry.options.audit):
        code = source.literal(entry.code.rstrip("\n") + "\n")
        on = f"on={ranks}, " if ranks else ""
        return f"lab.run({code}, {on}timeout={entry.timeout:g}){label}"
    wanted = {
        f" -t {','.join(map(str, ranks))}": ranks,
        " --noblock": not entry.block and not entry.timeout,
        f" --timeout {entry.timeout or 0:f}".rstrip("0").rstrip("."): entry.timeout,
        **{f" {flag}": True for flag in entry.options.flags()},
    }
    flags = "".join(flag for flag in wanted if wanted[flag])
    if not entry.script:
        return f"%%px{flags}{label}\n{entry.code.rstrip()}"
    target = shlex.quote(f"{FOLDER}/{entry.name}")
    if entry.script.call:
        target += f":{entry.script.call}"
    return f"%pxrun{flags} {target} {shlex.join(entry.script.argv[1:])}".rstrip()


def _outputs(entry: Entry) -> list[Any]:
    warnings = "".join(f"{found.message}\n" for found in entry.symptoms if not found.fails)
    streams = {
        "stdout": markdown.by_rank(entry.stdout) + (entry.audit and f"{entry.audit}\n"),
        "stderr": markdown.by_rank(entry.stderr) + warnings,
    }
    outputs = [new_output("stream", name=name, text=text) for name, text in streams.items() if text]
    outputs += [new_output("display_data", data) for data in entry.displays]
    if text := "\n\n".join(found.message for found in entry.symptoms if found.fails):
        outputs.append(
            new_output("error", ename="CellError", evalue=text, traceback=text.split("\n"))
        )
    return outputs
