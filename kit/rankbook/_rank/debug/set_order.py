"""Remarks on calls that are made in the order of a set, on which two hash seeds may agree."""

import ast
import contextlib
import linecache
import os
import sys
from collections.abc import Iterable
from typing import Any

from rankbook._core.protocol import Cell
from rankbook._core.records import Call
from rankbook._core.text import line_label
from rankbook._rank import stacks

_KEEP_ORDER = {"list", "tuple", "enumerate", "iter", "zip"}
_SET_METHODS = {"union", "intersection", "difference", "symmetric_difference"}
_COMPREHENSIONS = ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp
_remarked: set[str] = set()


def remark(cell: Cell, calls: Iterable[Call], namespace: dict[str, Any]) -> None:
    """Once for each loop. It is no finding, since the set may hold numbers or a single name."""
    places = {(call.file, call.line) for call in list(calls) if len(call.members) > 1}
    # With a fixed hash seed, ranks agree under torchrun too.
    for file in () if os.environ.get("PYTHONHASHSEED") else {file for file, _ in places}:
        source = "".join(linecache.getlines(file))
        lines = {line for other, line in places if other == file}
        if loop := loop_over_a_set(source, lines, namespace):
            text = linecache.getline(file, loop).strip()
            if text not in _remarked:
                _remarked.add(text)
                print(
                    "These calls are made in the order of a set.\n"
                    f"  {line_label(file, loop, cell.file)}\n"
                    "The lab's ranks have two hash seeds, but under torchrun each orders strings "
                    "in its own way.\nLoop over sorted(...), or see what happens with "
                    'rankbook.start(..., env={"PYTHONHASHSEED": "random"}).',
                    file=sys.stderr,
                )


def loop_over_a_set(source: str, lines: set[int], namespace: dict[str, Any]) -> int:
    """The line of a loop over a set that encloses one of `lines`, or 0."""
    nodes: list[ast.AST] = []
    with contextlib.suppress(SyntaxError, ValueError):
        nodes += ast.walk(stacks.parse(source)) if "for " in source else ()
    assigned: dict[str, list[ast.expr]] = {}
    for node in nodes:
        if isinstance(node, ast.Assign):
            assigned.setdefault(ast.unparse(node.targets[0]), []).append(node.value)
    for node in nodes:
        if isinstance(node, ast.For):
            over, first = [node.iter], node.body[0].lineno
        elif isinstance(node, _COMPREHENSIONS):
            over, first = [each.iter for each in node.generators], node.lineno
        else:
            continue
        encloses = any(first <= line <= (node.end_lineno or 0) for line in lines)
        if encloses and any(_unordered(each, assigned, namespace) for each in over):
            return node.lineno
    return 0


def _unordered(node: ast.expr, assigned: dict[str, list[ast.expr]], names: dict[str, Any]) -> bool:
    match node:
        case ast.Name(name) if isinstance(value := names.get(name), set | frozenset):
            return len(value) > 1 and not all(isinstance(item, int | float) for item in value)
        case ast.Name() | ast.Attribute() if values := assigned.get(name := ast.unparse(node)):
            others = {key: value for key, value in assigned.items() if key != name}
            return all(_unordered(value, others, names) for value in values)
        case ast.Set(items):
            return len(items) > 1 and any(
                isinstance(item, ast.Constant) and isinstance(item.value, str) for item in items
            )
        case ast.SetComp():
            return "range(" not in ast.unparse(node)
        case ast.Call(ast.Name("set" | "frozenset"), [items]):
            value = names.get(ast.unparse(items))
            if isinstance(value, list | tuple | dict | range):
                return not all(isinstance(item, int | float) for item in value)
            return "range(" not in ast.unparse(items)
        case ast.Call(ast.Name(function), arguments) if function in _KEEP_ORDER:
            return any(_unordered(argument, assigned, names) for argument in arguments)
        case ast.Call(ast.Attribute(left, method)) if method in _SET_METHODS:
            return _unordered(left, assigned, names)
        case ast.BinOp(left, ast.BitAnd() | ast.BitOr() | ast.BitXor() | ast.Sub()):
            return ast.unparse(left).endswith(".keys()") or _unordered(left, assigned, names)
    return False
