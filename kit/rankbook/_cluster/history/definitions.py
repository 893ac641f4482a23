"""Finds the source of a function or class that was defined in the notebook."""

import ast
import contextlib
import dis
import inspect
import linecache
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from rankbook._core import source


def definition(value: Any) -> tuple[str, dict[str, Any]]:
    """A `def`, a `class` or a lambda, and the outer variables that it reads.

    Raises LookupError if there is no source.
    """
    if isinstance(value, type):
        members = (getattr(m, "__func__", getattr(m, "fget", m)) for m in vars(value).values())
        functions = [inspect.unwrap(m) for m in members if isinstance(m, FunctionType)]
        functions = [f for f in functions if f.__module__ == value.__module__]
        found = _class(value, [function.__code__ for function in functions])
    else:
        functions = [inspect.unwrap(value)]
        found = _function(functions[0].__code__)
    text = next(found, None)
    if text is None:
        raise LookupError(f"the source of {value.__name__} was not found")
    scope = dict(vars(sys.modules[value.__module__])) if value.__module__ in sys.modules else {}
    for function in functions:
        scope |= function.__globals__
    for function in functions:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            with contextlib.suppress(ValueError):
                scope[name] = cell.cell_contents
    names = _reads(compile(text, "<pushed>", "exec", dont_inherit=True))
    return text, {name: scope[name] for name in names if name in scope and name[:2] != "__"}


def _function(code: CodeType) -> Iterator[str]:
    text = "".join(linecache.getlines(code.co_filename))
    spans = [(line, column) for line, _, column, end in code.co_positions() if line and end]
    for node in source.nodes(text):
        if isinstance(node, ast.Lambda) and code.co_name == "<lambda>":
            # A line may hold several.
            first, last = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
            if node.lineno == code.co_firstlineno and all(first <= at <= last for at in spans):
                yield ast.unparse(node)
        elif (
            isinstance(node, source.DEFINITIONS) and source.first_line(node) == code.co_firstlineno
        ):
            yield _segment(text, node)


def _class(cls: type, methods: list[CodeType]) -> Iterator[str]:
    """`inspect` finds no class in a notebook. One without methods is taken from the newest cell."""
    methods = [code for code in methods if linecache.getlines(code.co_filename)]
    methods = [code for code in methods if f"{cls.__name__}." in code.co_qualname]
    cells = [
        file for file in reversed(linecache.cache) if "ipykernel_" in file or "ipython-" in file
    ]
    module = getattr(sys.modules.get(cls.__module__), "__file__", None)
    for file in [methods[0].co_filename] if methods else [module] if module else cells:
        text = "".join(linecache.getlines(file))
        for node in reversed(list(source.nodes(text))) if cls.__name__ in text else ():
            if isinstance(node, ast.ClassDef) and node.name == cls.__name__:
                lines = range(node.lineno, (node.end_lineno or 0) + 1)
                if not methods or methods[0].co_firstlineno in lines:
                    yield _segment(text, node)


def _segment(text: str, node: ast.stmt) -> str:
    kept = source.inside_strings(text)
    lines = list(enumerate(text.split("\n"), 1))[source.first_line(node) - 1 : node.end_lineno]
    margin = lines[0][1][: node.col_offset]
    return "\n".join(line if n in kept else line.removeprefix(margin) for n, line in lines)


def _reads(code: CodeType) -> list[str]:
    loads = ("LOAD_NAME", "LOAD_GLOBAL")
    names = [each.argval for each in dis.get_instructions(code) if each.opname in loads]
    inner = [name for c in code.co_consts if isinstance(c, CodeType) for name in _reads(c)]
    return [*names, *inner]
