"""Reads what follows `%pxrun`, and checks the script once, before any rank sees it."""

import ast
import contextlib
import importlib.util
import os
import re
import shlex
import sys
import tokenize
from collections.abc import Iterable
from importlib.machinery import PathFinder
from pathlib import Path

from rankbook._cluster.gpu_code import needs_gpu
from rankbook._core.options import PLAIN, CellOptions
from rankbook._core.protocol import Cell, Script, check_directory, working_directory
from rankbook._core.text import file_label

_USAGE = "Write `{0} train.py --lr 0.1`, or `{0} script.py:worker` for a spawn-style script."
_MODULE = re.compile(r"^\s*(-m|--module)(\s+|$)")
_TARGET = re.compile(r"""\s*("[^"]+"|'[^']+'|\S+?)\s*:\s*([^\W\d][\w.]*)(?=[\s(]|$)\s*(.*)""")


def script_cell(line: str, options: CellOptions = PLAIN, command: str = "%pxrun") -> Cell:
    """Raises ValueError, with one message for the user, if the script cannot be run."""
    line, as_module = _MODULE.subn("", line)
    typed, call, rest = "", "", line
    if (target := _TARGET.fullmatch(line)) and not _path(line.split()[0]).is_file():
        typed, function, rest = target.groups()
        call, rest = _split_call(function, rest, command)
    try:
        argv = shlex.split(f"{typed} {rest}")
    except ValueError as error:
        raise ValueError(f"The arguments cannot be read: {error}.") from None
    if not argv:
        raise ValueError(f"Name a script. {_USAGE.format(command)}")
    module, path = _module(argv[0]) if as_module else ("", _path(argv[0]))
    if not path.is_file():
        raise ValueError(f"There is no file {argv[0]} in {working_directory() or path.parent}.")
    try:
        with tokenize.open(path) as file:
            source = file.read()
        tree = ast.parse(source, str(path))
        compile(tree, str(path), "exec", dont_inherit=True)
    except SyntaxError as error:
        place = f"{file_label(str(path))}, line {error.lineno}"
        raise ValueError(f"Syntax error in {place}: {error.msg}\n  {error.text or ''}") from None
    except (OSError, ValueError) as error:
        raise ValueError(f"{argv[0]} cannot be read as Python: {error}") from None
    name = re.split(r"[.(]", call)[0]
    if name and not re.search(rf"\b{name}\b|import \*", source):
        defined = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
        raise ValueError(
            f"{argv[0]} has no `{name}`. Its functions: {', '.join(defined) or 'none'}."
        )
    script = Script(tuple(argv), call, command, module)
    gpu = needs_gpu(tree, path, script.root(str(path)), argv[1:])
    return Cell(source, str(path), options, script=script._replace(needs_gpu=gpu))


def script_line(path: str | os.PathLike[str], arguments: Iterable[object]) -> str:
    """As it would be typed after %pxrun. The path may end in `:worker` or `:worker(...)`.

    It may also be `-m package.module`.
    """
    (typed, as_module), call = _MODULE.subn("", os.fspath(path)), ""
    if not _path(typed).is_file():
        typed = typed.strip()
        if spawned := re.fullmatch(r"(.+?):\s*([^\W\d][\w.]*(?:\(.*\))?)", typed):
            typed, call = spawned.groups()
    words = []
    for argument in arguments:
        if isinstance(argument, list | tuple | dict | set):
            raise TypeError(f"Give each argument of the script by itself, not {argument!r}.")
        words.append(str(argument))
    return str(Script((typed, *words), call, module=typed * as_module)) if typed else ""


def _module(name: str) -> tuple[str, Path]:
    """The full name and the file of what `python -m` would run. Nothing is imported."""
    if name.endswith(".py") or not re.fullmatch(r"[\w-]+(\.[\w-]+)*", name):
        raise ValueError(f"-m takes a module's name, such as package.train, and not {name}.")
    top, *inner = name.split(".")
    PathFinder.invalidate_caches()
    spec = PathFinder.find_spec(top, [working_directory(), *sys.path])
    with contextlib.suppress(ValueError):  # An editable install has a finder of its own.
        spec = spec or importlib.util.find_spec(top)
    for part in inner:
        spec = spec and PathFinder.find_spec(part, [*(spec.submodule_search_locations or ())])
    if not spec:
        raise ValueError(f"There is no module {name} in {working_directory()} or on sys.path.")
    if spec.submodule_search_locations is not None:
        spec = PathFinder.find_spec("__main__", [*spec.submodule_search_locations])
        if not spec:
            raise ValueError(f"{name} is a package with no __main__.py. Name one of its modules.")
        name += ".__main__"
    return name, Path(spec.origin or "").absolute()


def _path(typed: str) -> Path:
    check_directory(path := Path(typed).expanduser())
    return path.resolve()


def _split_call(function: str, rest: str, command: str) -> tuple[str, str]:
    """The call, and the command-line arguments after it."""
    if not rest.startswith("("):
        return f"{function}(rank, world_size)", rest
    for end in (match.end() for match in re.finditer(r"\)", rest)):
        try:
            ast.parse(function + rest[:end], mode="eval")
        except SyntaxError:
            continue
        return function + rest[:end], rest[end:]
    raise ValueError(f"`{function}{rest}` is not a Python call. {_USAGE.format(command)}")
