"""What the statement on a line reads, tests and assigns. The source is only looked at."""

import ast
import linecache
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache

from rankbook._core import source

# Their answers do not depend on a number's value.
_BLIND = {"isinstance", "type", "len", "hasattr", "callable", "is_tensor", "keys"}
_SIZED = {"empty", "zeros", "ones", "full", "rand", "randn", "arange", "range", "view", "reshape"}
_SIZED |= {"new_empty", "new_zeros", "narrow", "split", "expand", "repeat", "pad"}
_STORING = {"append", "extend", "insert", "update", "setdefault"}
Span = tuple[tuple[int, int], tuple[int, int]]


@dataclass(eq=False)
class Statement:
    """A simple statement or the head of a compound one, with any others on the same lines."""

    line: int
    several_lines: bool = False
    # Names, attributes and items: all that are read, those in a condition, and those in a size.
    loads: list[ast.expr] = field(default_factory=list)
    tested: list[ast.expr] = field(default_factory=list)
    sizing: list[ast.expr] = field(default_factory=list)
    tests: list[Span] = field(default_factory=list)
    # The sizes, and the calls or slices that take them.
    sizes: list[Span] = field(default_factory=list)
    sized: list[Span] = field(default_factory=list)
    # Each with whether it gets the whole value, and not one part of a tuple.
    targets: list[tuple[ast.expr, bool]] = field(default_factory=list)
    # The lines that run next if the condition holds.
    body: range | None = None


@cache
def statements(file: str) -> dict[int, Statement]:
    """By line."""
    tree = source.parse("".join(linecache.getlines(file)))
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.stmt)] if tree else []
    found: dict[int, Statement] = {}
    for node in sorted(nodes, key=lambda node: (node.lineno, node.col_offset)):
        if not isinstance(node, source.DEFINITIONS):
            last = max([node.lineno, *(part.end_lineno or 0 for part in _parts(node))])
            statement = found.get(node.lineno) or Statement(node.lineno)
            statement.several_lines |= last > statement.line
            found |= dict.fromkeys(range(node.lineno, last + 1), statement)
            _add(statement, node, last)
    return found


def _parts(node: ast.stmt) -> list[ast.expr]:
    children = [getattr(child, "context_expr", child) for child in ast.iter_child_nodes(node)]
    return [child for child in children if isinstance(child, ast.expr)]


def _add(statement: Statement, node: ast.stmt, last: int) -> None:
    inner = [each for part in _parts(node) for each in ast.walk(part)]
    statement.loads += [load for part in _parts(node) for load in _loads(part)]
    statement.loads += [node.target] if isinstance(node, ast.AugAssign) else []
    if isinstance(node, ast.If | ast.While) and node.body[0].lineno > last:
        statement.body = range(node.body[0].lineno, (node.body[-1].end_lineno or 0) + 1)
    for each in (node, *inner):
        for test in _tests(each):
            statement.tests.append(span(test))
            statement.tested += _loads(test)
        if isinstance(each, ast.expr) and (bounds := _bounds(each)):
            statement.sizes += map(span, bounds)
            statement.sized.append(span(each))
            statement.sizing += [load for bound in bounds for load in _loads(bound)]
        if isinstance(each, ast.Call) and _name(each) in _STORING:
            statement.targets += [(each.func.value, True)] if hasattr(each.func, "value") else []
    whole = [*getattr(node, "targets", ()), getattr(node, "target", None)]
    statement.targets += [
        (each, each in whole or any(each is getattr(other, "target", None) for other in inner))
        for each in inner
        if isinstance(each, ast.Name | ast.Attribute | ast.Subscript)
        and isinstance(each.ctx, ast.Store)
    ]


def _tests(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.If() | ast.While() | ast.IfExp() | ast.Assert():
            return [node.test]
        case ast.Match(subject):
            return [subject]
        case ast.comprehension(ifs=tests):
            return tests
        case ast.BoolOp(values=values):
            return values[:-1]
        case ast.Call(ast.Name("bool")):
            return [node]
    return []


def _bounds(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.Subscript):
        return [each for each in ast.walk(node.slice) if isinstance(each, ast.Slice)]
    return node.args if isinstance(node, ast.Call) and _name(node) in _SIZED else []


def _name(call: ast.Call) -> str:
    return getattr(call.func, "attr", "") or getattr(call.func, "id", "")


def _loads(node: ast.AST) -> Iterator[ast.expr]:
    match node:
        case (
            ast.Name(ctx=ast.Store())
            | ast.Attribute(ctx=ast.Store())
            | ast.Subscript(ctx=ast.Store())
        ):
            pass
        case ast.Name() | ast.Attribute(ast.Name() | ast.Attribute() | ast.Subscript()):
            yield node
        case ast.Subscript(ast.Name() | ast.Attribute() | ast.Subscript(), index):
            yield node
            yield from _loads(index)
        case ast.Compare(left, [ast.In() | ast.NotIn()]):
            yield from _loads(left)
        case ast.Compare(ops=[ast.Is() | ast.IsNot()]):
            pass
        case ast.Call() if _name(node) in _BLIND:
            pass
        case ast.Call(ast.Attribute(owner), given, named):
            for each in (owner, *given, *named):
                yield from _loads(each)
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _loads(child)


def span(node: ast.expr) -> Span:
    return (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
