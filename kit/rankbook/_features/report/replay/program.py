"""Reads a report's notebook into steps. Nothing in it is executed or unpickled on the way."""

import ast
import base64
import json
import re
import shlex
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

from IPython.core.error import UsageError

from rankbook._cluster import arguments
from rankbook._cluster.history.entry import STOPPED
from rankbook._core import source
from rankbook._core.flags import parse
from rankbook._core.options import PLAIN, CellOptions
from rankbook._core.terminal import CannotRunError
from rankbook._features.report import record
from rankbook._features.report.model import FOLDER, PATIENCE
from rankbook._features.report.record import FORMAT, Record
from rankbook._features.report.replay.migrations import migrated

_MAGIC = re.compile(r"\s*(%%px|%pxrun|%px|%%writefile)(?!\w)(.*)\n?((?s:.*))")
# Not `machines`, `address` or `launcher`: a replay stays on this machine.
_START = {
    "ranks": int,
    "backend": str,
    "device": str,
    "seed": int,
    "env": dict,
    "watch": bool,
    "ignore": list,
    "preload": list,
}
# Far beyond what any report has, and small enough to be read at once.
MAX_FILE, MAX_MAGIC_LINE, MAX_RANKS, MAX_SECONDS = 1 << 28, 100_000, 4096, 10**9


@dataclass(frozen=True)
class ReplayStep:
    """A cell to run, or with `file` a file to write, or with `script` the text after %pxrun."""

    code: str
    file: str = ""
    script: str = ""
    ranks: tuple[int, ...] | None = None
    block: bool = True
    options: CellOptions = PLAIN
    timeout: float | None = None
    # What a file holds, unless that is Python.
    data: bytes | None = None


@dataclass
class Program:
    path: Path
    record: Record
    start: dict[str, Any] = field(default_factory=dict)
    steps: list[ReplayStep] = field(default_factory=list)
    # The files that come before the start call.
    modules: list[str] = field(default_factory=list)
    # The numbers of the code cells that are not part of the format.
    skipped: list[int] = field(default_factory=list)
    # Whether it runs inside the folder of its files, and the folders there that it imports from.
    inside: bool = False
    roots: list[str] = field(default_factory=list)


def read(path: Path) -> Program:
    cells, stamp = _open(path)
    try:
        markdown = "\n".join(text for kind, text in cells if kind == "markdown")
        program = Program(path, _record(path, markdown, stamp))
        for number, (kind, text) in enumerate(cells, 1):
            if kind == "code" and text.strip():
                _add(program, migrated(text), number)
        if not program.start:
            raise ValueError("no cell calls rankbook.start(...)")
        if not any(not step.file for step in program.steps):
            raise ValueError("no cell goes to the ranks")
    except source.TOO_DEEP:
        raise CannotRunError(f"{path} is damaged: its record is nested too deeply.") from None
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        problem = f"its record lacks {error}" if isinstance(error, KeyError) else str(error)
        raise CannotRunError(f"{path} is damaged: {problem.rstrip('.')}.") from None
    finding = program.record.finding
    if finding and finding.error == STOPPED and not any(step.timeout for step in program.steps):
        # The first reports of this format gave a script that has to be stopped no timeout.
        program.steps = [replace(s, timeout=PATIENCE) if s.script else s for s in program.steps]
    return program


def _open(path: Path) -> tuple[list[tuple[str, str]], Any]:
    """The type and text of each cell, and the format in the metadata, if any."""
    try:
        with path.open("rb") as file:
            if len(data := file.read(MAX_FILE)) == MAX_FILE:
                raise CannotRunError(f"{path} is too large to be a report.")
        book = json.loads(data)
        cells = [
            (cell["cell_type"], "".join(cell["source"]).replace("\r\n", "\n"))
            for cell in book["cells"]
        ]
        return cells, book.get("metadata", {}).get("rankbook", {}).get("format")
    except OSError as error:
        problem = f"cannot be read: {error.strerror}."
    except (ValueError, RecursionError) as error:
        problem = f"is not valid JSON ({error}). If it came from GitHub, download the raw file."
        if path.suffix.lower() != ".ipynb":
            problem = "is not a notebook."
    except (KeyError, TypeError, AttributeError):
        problem = "is damaged or is not a notebook: it has no list of cells."
    hint = "" if path.suffix.lower() == ".ipynb" else " Name the report's .ipynb file."
    raise CannotRunError(f"{path} {problem}{hint}")


def _record(path: Path, markdown: str, stamp: Any) -> Record:
    # A newer format may keep its record elsewhere, and an editor may have dropped the stamp.
    number, fields = record.find(markdown) or (None, None)
    for given in filter(None, (stamp, number)):
        if not isinstance(given, int):
            raise TypeError(f"its format is {given!r}, not a whole number")
        if given > FORMAT:
            raise CannotRunError(
                f"{path} is in report format {given}, which is newer than this rankbook's "
                f"{FORMAT}. Upgrade rankbook."
            )
    if fields:
        return record.load(fields)
    if stamp:
        raise ValueError("its last cell, with the record of what happened, is gone")
    raise CannotRunError(
        f"{path} is an ordinary notebook, not a rankbook report. "
        'Run it, then write one with lab.report("bug.ipynb").'
    )


def _add(program: Program, text: str, number: int) -> None:
    try:
        text.encode()
        if magic := _MAGIC.fullmatch(text):
            step = _magic(program, *magic.groups())
        elif (start := _literal_call(text, "rankbook.start", "ranks")) is not None:
            program.start = _checked_start(start)
            program.modules = [step.file for step in program.steps if step.file]
            return
        elif (run := _literal_call(text, "lab.run", "code")) is not None:
            step = _run(program, run)
        elif written := _written(program, text):
            step = written
        else:
            plain = text.replace('"', "'")
            if f"os.chdir({FOLDER!r})" in plain:
                roots = re.search(r"map\(\s*os.path.abspath,\s*(\[.*?\]),?\s*\)", text, re.DOTALL)
                program.inside = True
                program.roots = [
                    _place(program, root) for root in _literal(roots[1] if roots else "[]")
                ]
            elif f"abspath({FOLDER!r})" not in plain:
                program.skipped.append(number)
            return
        source.parse_shallow(step.code)
        program.steps.append(step)
    except source.TOO_DEEP:
        raise ValueError(f"cell {number} is nested too deeply") from None
    except (UsageError, ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"in cell {number}, {str(error)[:300]}") from None


def _checked_start(start: dict[str, Any]) -> dict[str, Any]:
    for name, value in start.items():
        number = value if type(value) is int else 0
        if (
            name not in _START
            or not isinstance(value, _START[name] | None)
            or (name == "ranks" and not 0 < number <= MAX_RANKS)
            or abs(number) >= 2**62
            or (isinstance(value, list) and not all(isinstance(item, str) for item in value))
        ):
            raise ValueError(f"start() cannot take {name}={value!r}")
    if env := {str(name): str(value) for name, value in (start.get("env") or {}).items()}:
        for name, value in env.items():
            if not name or "=" in name or b"\0" in (name + value).encode():
                raise ValueError(f"start() cannot set the variable {name!r} to {value!r}")
        start["env"] = env
    return start


def _run(program: Program, given: dict[str, Any]) -> ReplayStep:
    timeout = float(given["timeout"]) if given.get("timeout") else None
    if timeout is not None and not 0 < timeout < MAX_SECONDS:
        raise ValueError(f"lab.run() cannot take timeout={timeout:g}")
    return ReplayStep(str(given["code"]), ranks=_ranks(program, given.get("on")), timeout=timeout)


def _magic(program: Program, magic: str, line: str, body: str) -> ReplayStep:
    if len(line) > MAX_MAGIC_LINE or "\0" in line:
        raise ValueError(f"the line of {magic} is too long, or is not text")
    if magic == "%%writefile":
        file = _place(program, "".join(shlex.split(line)[-1:]))
        if file.endswith(".py"):
            return ReplayStep(body, file)
        return ReplayStep("", file, data=(body.removesuffix("\n") + "\n").encode())
    flags, rest = parse(line, script=magic == "%pxrun")
    return ReplayStep(
        {"%%px": body, "%px": rest}.get(magic, ""),
        script=rest if magic == "%pxrun" else "",
        ranks=_ranks(program, flags.targets),
        block=flags.block,
        options=flags.options,
        timeout=flags.timeout,
    )


def _place(program: Program, typed: str) -> str:
    """A path within the folder of the report's files."""
    file = PurePosixPath(FOLDER if program.inside else "", typed)
    if file.parts[:1] != (FOLDER,) or ".." in file.parts or len(file.parts) < 2 or "\0" in typed:
        raise ValueError(f"{file} is not a file in {FOLDER}/")
    return str(file.relative_to(FOLDER))


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except SyntaxError:
        raise ValueError("the folders to import from are no plain list") from None


def _written(program: Program, code: str) -> ReplayStep | None:
    """A cell that writes a file exactly, which %%writefile cannot."""
    tree = source.parse_shallow(code)
    match tree and tree.body:
        case [
            ast.Expr(
                ast.Call(
                    ast.Attribute(
                        ast.Call(ast.Name("Path"), [ast.Constant(str(path))]), "write_bytes"
                    ),
                    [value],
                )
            )
        ]:
            match value:
                case ast.Call(ast.Name("b64decode"), [ast.Constant(str(text))]):
                    return ReplayStep("", _place(program, path), data=base64.b64decode(text))
                case ast.Call(ast.Attribute(ast.Constant(str(text)), "encode")):
                    return ReplayStep("", _place(program, path), data=text.encode())
    return None


def _ranks(program: Program, typed: Any) -> tuple[int, ...] | None:
    if not program.start:
        raise ValueError("the ranks are used, but no cell calls rankbook.start(...) before it")
    return None if typed is None else arguments.targets(typed, program.start["ranks"])


def _literal_call(code: str, function: str, first: str) -> dict[str, Any] | None:
    """The arguments by name, if the code calls the function. `first` names the one it needs."""
    if code.lstrip().startswith("%%"):
        return None
    if not (tree := source.parse_shallow(code) or source.parse_shallow(source.plain(code)[0])):
        raise ValueError("the code is not Python")
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func) == function:
            given = dict(zip([first], node.args, strict=False))
            given |= {str(keyword.arg): keyword.value for keyword in node.keywords}
            try:
                arguments = {name: ast.literal_eval(value) for name, value in given.items()}
            except ValueError:
                raise ValueError(f"the arguments of {function}() must be plain values") from None
            if arguments.get(first) is None:
                raise ValueError(f"{function}() must be given its {first}")
            return arguments
    return None
