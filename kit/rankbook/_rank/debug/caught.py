"""Notes the exceptions that the user's code catches, of which Python keeps no trace.

A call is compiled into the start of each `except` clause. Code that raises nothing runs none of it.
"""

import ast
import contextlib
import importlib.machinery
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import torch

from rankbook._core.protocol import Frame
from rankbook._diagnose.paths import forks, program
from rankbook._rank import stacks
from rankbook._rank.compat import tensors
from rankbook._rank.compat.patches import patch

_HOOK = "__rankbook_caught__"
# A function may be pickled and sent to a process that lacks the name.
_NOTE = f"try: {_HOOK}()\nexcept Exception: pass"
# A module with such a clause is compiled again. This many characters take about 0.1 s.
_MOST_SOURCE = 300_000
_MOST_HANDLERS = 64
_COMPILERS = ("jit", "script", "cython")
# The files whose clauses all have the call.
noted: set[str] = set()


@dataclass(frozen=True)
class Address:
    """Stands for an object that must not be kept alive."""

    id: int
    kind: type


@dataclass
class Catch:
    text: str
    source: Frame | None
    # The user's frames, outermost first, each with its variables: numbers, names or addresses.
    stack: list[tuple[Frame, dict[str, Any]]]
    step: int
    times: int = 1


class Catches:
    def __init__(self, step: Callable[[], int]) -> None:
        self.step, self.room = step, _MOST_SOURCE
        # By the clause's file and line, for the running cell.
        self.first: dict[tuple[str, int], Catch] = {}

    def install(self) -> None:
        loader = importlib.machinery.SourceFileLoader
        get_code = loader.get_code

        def noting(own: importlib.machinery.SourceFileLoader, name: str) -> CodeType | None:
            code = get_code(own, name)
            if code and type(own) is loader and stacks.owner(own.path) == "user":
                # Its warnings have been given once.
                with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                    return self._again(own.get_source(name) or "", own.path) or code
            return code

        def hook() -> None:
            if not torch.compiler.is_compiling():
                self._note(sys._getframe(1))

        tensors.hide_from_dynamo(hook)
        patch("builtins", _HOOK, hook)
        patch("importlib.machinery.SourceFileLoader", "get_code", noting)

    def _again(self, text: str, file: str) -> CodeType | None:
        if not _may_catch(text):
            noted.add(file)
        elif len(text) <= self.room:
            self.room -= len(text) * (file not in noted)
            return compiled(text, file)
        return None

    def _note(self, frame: FrameType) -> None:
        key = frame.f_code.co_filename, frame.f_lineno
        if known := self.first.get(key):
            known.times += 1
        elif len(self.first) < _MOST_HANDLERS and (error := sys.exception()):
            own = [each for each in stacks.describe(error.__traceback__) if each.user]
            stack = [_variables(each) for each in reversed(stacks.user_frames(frame))]
            self.first[key] = Catch(_text(error), own[-1] if own else None, stack, self.step())


def _text(error: BaseException) -> str:
    """Its `__str__` may be the user's."""
    first = next(iter(error.args), None)
    said = first if type(first) is str else getattr(error, "strerror", None) or ""
    line = said.strip().partition("\n")[0]
    if len(line) > 80:
        line = f"{line[:80].rpartition(' ')[0]} …"
    return ": ".join(filter(None, [type(error).__name__, line]))


def _variables(frame: FrameType) -> tuple[Frame, dict[str, Any]]:
    code, names = frame.f_code, frame.f_locals
    own = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
    found = {
        name: value if type(value) in (int, str, float, bool) else Address(id(value), type(value))
        for name in own.union(code.co_names).intersection(names)
        for value in [names[name]]
    }
    # Before Python 3.13 the frame keeps this copy, and with it the tensors that are to be freed.
    copied = type(names) is dict and names is not frame.f_globals
    for name in own if copied and not {"locals", "vars"} & {*code.co_names} else ():
        names.pop(name, None)
    return Frame(code.co_filename, frame.f_lineno, code.co_name, True), found


def _may_catch(text: str) -> bool:
    return "except" in text or "suppress(" in text


def compiled(text: str, file: str, tree: ast.Module | None = None) -> CodeType:
    """The code of a cell, script or module. Its `tree`, if given, is changed on the way."""
    pending: list[ast.AST] = []
    if _may_catch(text):
        pending.append(tree := tree or stacks.parse(text, file))
    while pending:
        node = pending.pop()
        if isinstance(node, program.FUNCTIONS):
            decorators = " ".join(map(ast.unparse, node.decorator_list))
            if any(word in decorators for word in _COMPILERS):
                continue
        pending += (each for each in ast.iter_child_nodes(node) if not isinstance(each, ast.expr))
        if isinstance(node, ast.ExceptHandler):
            node.body.insert(0, _at(node, _NOTE))
        elif isinstance(node, ast.With) and forks.suppresses(node):
            passing: Any = _at(node, "try: pass\nexcept Exception: raise")
            passing.handlers[0].body.insert(0, _at(node, _NOTE))
            passing.body, node.body = node.body, [passing]
    noted.add(file)
    return compile(tree or text, file, "exec", dont_inherit=True)


def _at(place: ast.stmt | ast.ExceptHandler, text: str) -> ast.stmt:
    statement = stacks.parse(text).body[0]
    for node in ast.walk(statement):
        vars(node).update(lineno=place.lineno, end_lineno=place.lineno)
        vars(node).update(col_offset=place.col_offset, end_col_offset=place.col_offset)
    return statement
