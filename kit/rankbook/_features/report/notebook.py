"""Lays a report out as a notebook, in the format that docs/report-format.md specifies."""

import base64
import shlex
from pathlib import PurePosixPath
from typing import Any

import nbformat
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from rankbook._cluster.history.entry import Entry
from rankbook._core import source
from rankbook._features.report import markdown, record
from rankbook._features.report.model import FOLDER, Report

_LEAVE = f"""\
from base64 import b64decode
from pathlib import Path

if Path.cwd().name == {FOLDER!r}:  # These cells have run before.
    os.chdir("..")"""
_LINK = """
# These are not included. They are used if they lie beside this notebook.
for name in {!r}:
    if Path("..", name).exists() and not os.path.lexists(name):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).symlink_to(Path("..", name).resolve())"""


def notebook(report: Report, name: str) -> Any:
    cells = [*_files(report), new_code_cell(_start(report.start))]
    written = dict(report.modules)
    for entry in report.cells:
        if entry.script and written.get(entry.name) != entry.code:
            written[entry.name] = entry.code
            cells.append(_file(report.prefix + entry.name, entry.code))
        cell = new_code_cell(_source(entry, report), outputs=_outputs(entry))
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
    files = [*report.modules, *report.data]
    names = [*(name for name, _ in files), *(cell.name for cell in report.cells if cell.script)]
    if not (names or report.inside):
        return []
    folders = {FOLDER, *(str(PurePosixPath(FOLDER, name).parent) for name in names)}
    lines = ["import os, sys", _LEAVE * report.inside]
    lines += [f"os.makedirs({folder!r}, exist_ok=True)" for folder in sorted(folders)]
    lines.append(f"sys.path.insert(0, os.path.abspath({FOLDER!r}))")
    cells = [new_code_cell("\n".join(lines))]
    cells += [_file(f"{FOLDER}/{name}", content) for name, content in files]
    if report.inside:
        code = f"os.chdir({FOLDER!r})"
        code += f"\nsys.path[:0] = map(os.path.abspath, {report.roots!r})" * bool(report.roots)
        cells.append(new_code_cell(code + _LINK.format(report.beside) * bool(report.beside)))
    return cells


def _file(path: str, content: str | bytes) -> Any:
    if isinstance(content, bytes):
        value = f"b64decode({base64.b64encode(content).decode()!r})"
    # %%writefile ends a file with a newline, and IPython refuses a cell magic with no body.
    elif path.endswith(".py") or (content.strip() and content[-1] == "\n" and "\r" not in content):
        body = content if content.strip() else "# Empty."
        return new_code_cell(f"%%writefile {shlex.quote(path)}\n{body}")
    else:
        value = f"{source.literal(content)}.encode()"
    return new_code_cell(f"Path({path!r}).write_bytes({value});")


def _source(entry: Entry, report: Report) -> str:
    ranks = entry.some_of(report.start["ranks"])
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
    module = entry.script.module
    target = f"-m {module}" if module else shlex.quote(report.prefix + entry.name)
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
