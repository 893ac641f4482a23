"""Reads a report. Nothing in it is executed or unpickled on the way."""

import ast
import json
import re
import shlex
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from IPython.core.error import UsageError

from rankbook import _arguments
from rankbook._notebook.flags import parse
from rankbook._report import source
from rankbook._report.model import FOLDER, FORMAT, PATIENCE, STOPPED, Symptom

_RECORD = re.compile(r'^`{3,}json\s*(?=\{\s*"rankbook_report")', re.MULTILINE)
_MAGIC = re.compile(r"\s*(%%px|%pxrun|%px|%%writefile)(?!\w)(.*)\n?((?s:.*))")
_START = {"ranks": int, "backend": str, "device": str, "seed": int, "env": dict, "watch": bool}
_START |= {"ignore": list, "preload": list}


class CannotRunError(Exception):
    """Says why, for the user."""


@dataclass(frozen=True)
class Step:
    """A cell to run, or with `file` a file to write, or with `script` the text after %pxrun."""

    code: str
    file: str = ""
    script: str = ""
    ranks: tuple[int, ...] | None = None
    block: bool = True
    show: bool = False
    memory: bool = False
    timeout: float | None = None


@dataclass
class Program:
    path: Path
    start: dict[str, Any]
    steps: list[Step]
    # The files that come before the start call.
    modules: list[str]
    title: str
    expected: str
    finding: Symptom | None
    others: list[Symptom]
    printed: dict[str, str]
    missing: list[str]
    environment: dict[str, str]
    # Code cells that are no part of the format.
    skipped: int = 0

    def is_finding(self, found: Symptom) -> bool:
        return self.finding is not None and found.key == self.finding.key

    def knows(self, found: Symptom) -> bool:
        return any(found.key == other.key for other in self.others)


def read(path: Path) -> Program:
    try:
        book = json.loads(path.read_bytes())
        cells = [(cell["cell_type"], "".join(cell["source"])) for cell in book["cells"]]
        stamp = book.get("metadata", {}).get("rankbook", {}).get("format", 0)
    except OSError as error:
        raise CannotRunError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        hint = (
            "Name the report's .ipynb file."
            if path.suffix != ".ipynb"
            else "Download it again, raw."
        )
        raise CannotRunError(
            f"{path} is damaged or is no notebook: not valid JSON ({error}). {hint}"
        ) from None
    except (KeyError, TypeError, AttributeError):
        raise CannotRunError(
            f"{path} is damaged or is no notebook: it has no list of cells."
        ) from None
    cells = [(kind, text.replace("\r\n", "\n")) for kind, text in cells]
    try:
        program = _program(path, _record(path, cells, stamp))
        for number, (kind, text) in enumerate(cells, 1):
            if kind == "code" and text.strip():
                _add(program, text, number)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        problem = f"its record lacks {error}" if isinstance(error, KeyError) else error
        raise CannotRunError(f"{path} is damaged: {str(problem).rstrip('.')}.") from None
    if not program.start:
        raise CannotRunError(f"{path} is damaged: no cell calls rankbook.start(...).")
    return program


def _record(path: Path, cells: list[tuple[str, str]], stamp: int) -> dict[str, Any]:
    _check_format(path, stamp)
    for kind, text in reversed(cells):
        if kind == "markdown" and (starts := list(_RECORD.finditer(text))):
            record: dict[str, Any] = json.JSONDecoder().raw_decode(text, starts[-1].end())[0]
            _check_format(path, record["rankbook_report"])
            return record
    if stamp:
        raise ValueError("its last cell, with the record of what happened, is gone")
    raise CannotRunError(
        f"{path} is an ordinary notebook, not a rankbook report. "
        'Run it, then write one with lab.report("bug.ipynb").'
    )


def _check_format(path: Path, number: Any) -> None:
    if not isinstance(number, int):
        raise TypeError(f"its format is {number!r}, not a whole number")
    if number > FORMAT:
        raise CannotRunError(
            f"{path} is in report format {number}, which is newer than this rankbook's {FORMAT}. "
            "Upgrade rankbook."
        )


def _program(path: Path, record: dict[str, Any]) -> Program:
    def symptom(fields: dict[str, Any]) -> Symptom:
        return Symptom(*(str(fields[name]) for name in Symptom._fields))

    def texts(name: str) -> dict[str, str]:
        return {key: str(value) for key, value in record[name].items()}

    return Program(
        path,
        start={},
        steps=[],
        modules=[],
        title=str(record["title"]),
        expected=str(record["expected"]),
        finding=symptom(record["finding"]) if record["finding"] else None,
        others=list(map(symptom, record["other_findings"])),
        printed=texts("printed"),
        missing=list(map(str, record["missing"])),
        environment=texts("environment"),
    )


def _add(program: Program, text: str, number: int) -> None:
    try:
        if magic := _MAGIC.fullmatch(text):
            program.steps.append(_magic(program, *magic.groups()))
        elif start := _literal_call(text, "rankbook.start", "ranks"):
            for name, value in start.items():
                if not isinstance(value, _START.get(name, ())) and value is not None:
                    raise ValueError(f"start() cannot take {name}={value!r}")
            program.start = start
            program.modules = [step.file for step in program.steps if step.file]
        elif run := _literal_call(text, "lab.run", "code"):
            timeout = float(run["timeout"]) if run.get("timeout") else None
            ranks = _ranks(program, run.get("on"))
            program.steps.append(Step(str(run["code"]), ranks=ranks, timeout=timeout))
        elif f"abspath({FOLDER!r})" not in text.replace('"', "'"):
            program.skipped += 1
    except (UsageError, ValueError) as error:
        raise ValueError(f"in cell {number}, {error}") from None


def _magic(program: Program, magic: str, line: str, body: str) -> Step:
    if magic == "%%writefile":
        file = PurePosixPath("".join(shlex.split(line)[-1:]))
        if file.parts[:1] != (FOLDER,) or ".." in file.parts or len(file.parts) < 2:
            raise ValueError(f"{file} is not a file in {FOLDER}/")
        return Step(body, file=str(file.relative_to(FOLDER)))
    flags, rest = parse(line)
    script = rest if magic == "%pxrun" else ""
    stopped = script and program.finding and program.finding.error == STOPPED
    return Step(
        {"%%px": body, "%px": rest}.get(magic, ""),
        script=script,
        ranks=_ranks(program, flags.targets),
        block=flags.block,
        show=flags.show,
        memory=flags.memory,
        timeout=PATIENCE if stopped else None,
    )


def _ranks(program: Program, typed: Any) -> tuple[int, ...] | None:
    return None if typed is None else _arguments.targets(typed, program.start.get("ranks") or 4)


def _literal_call(code: str, function: str, first: str) -> dict[str, Any] | None:
    for node in source.nodes(code):
        if isinstance(node, ast.Call) and ast.unparse(node.func) == function:
            given = dict(zip([first], node.args, strict=False))
            given |= {str(keyword.arg): keyword.value for keyword in node.keywords}
            try:
                return {name: ast.literal_eval(value) for name, value in given.items()}
            except ValueError:
                raise ValueError(f"the arguments of {function}() must be plain values") from None
    return None
