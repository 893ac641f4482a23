"""The syntax of the files that a failure involves, and which function calls which, by name."""

import ast
import linecache
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache

from rankbook._core import source
from rankbook._core.protocol import Frame

FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef
COMPREHENSIONS = ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp
Body = ast.Module | ast.FunctionDef | ast.AsyncFunctionDef
MODULE = "<module>"


class SourceFile:
    def __init__(self, name: str, text: str) -> None:
        self.name = name
        tree = source.parse(text) or source.parse(source.plain(text)[0])
        self.tree = tree or ast.Module([], [])
        self.parents = {
            child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)
        }
        self.functions = [node for node in self.parents if isinstance(node, FUNCTIONS)]

    @cached_property
    def calls(self) -> list[ast.Call]:
        return [node for node in self.parents if isinstance(node, ast.Call)]

    def body_at(self, line: int) -> Body:
        around = [f for f in self.functions if f.body[0].lineno <= line <= (f.end_lineno or 0)]
        return max(around, key=lambda function: function.lineno, default=self.tree)

    def frame_at(self, line: int) -> Frame:
        return Frame(self.name, line, getattr(self.body_at(line), "name", MODULE), True)

    def body_of(self, frame: Frame) -> Body | None:
        """None for a lambda, a class's body, or a file that has changed."""
        if frame.function == MODULE:
            return self.tree
        body = self.body_at(frame.line)
        return body if getattr(body, "name", "") == frame.function else None

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node


@lru_cache(maxsize=32)
def _parsed(name: str, text: str) -> SourceFile:
    return SourceFile(name, text)


def read(file: str) -> SourceFile:
    return _parsed(file, "".join(linecache.getlines(file)))


def own_nodes(root: ast.AST) -> Iterator[ast.AST]:
    """The nodes below `root` that run with it, which leaves out what it only defines."""
    pending = [*ast.iter_child_nodes(root)][::-1]
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, (*source.DEFINITIONS, ast.Lambda)):
            pending += [*ast.iter_child_nodes(node)][::-1]


def callee(call: ast.Call) -> str:
    return getattr(call.func, "attr", "") or getattr(call.func, "id", "")


def line_of(call: ast.Call) -> int:
    """Python dates a method's call by the line of its name."""
    return (isinstance(call.func, ast.Attribute) and call.func.end_lineno) or call.lineno


def spans(node: ast.AST, line: int) -> bool:
    return getattr(node, "lineno", 0) <= line <= (getattr(node, "end_lineno", 0) or 0)


@lru_cache(maxsize=4096)
def _callees(root: ast.AST) -> frozenset[str]:
    return frozenset(callee(node) for node in ast.walk(root) if isinstance(node, ast.Call))


def reached(nodes: Iterable[ast.AST], files: Iterable[str]) -> list[tuple[str, Body]]:
    """The functions of `files` that running `nodes` may call, each with its file."""
    waiting = [(file, function) for file in files for function in read(file).functions]
    found: list[tuple[str, Body]] = []
    fresh = [*nodes]
    while fresh:
        names = set[str]().union(*map(_callees, fresh))
        # A module is called under its variable's name.
        names |= {"forward", "__call__"} if names else set()
        now = [(file, function) for file, function in waiting if function.name in names]
        waiting = [(file, function) for file, function in waiting if function.name not in names]
        found += now
        fresh = [function for _, function in now]
    return found


def chains(frame: Frame, files: Iterable[str], depth: int = 4) -> Iterator[tuple[Frame, ...]]:
    """The ways in which the files' code calls its way to a line, outermost frame first."""
    calls = {
        read(file).frame_at(line_of(call)): None
        for file in (files if depth and frame.function != MODULE else ())
        for call in read(file).calls
        if callee(call) == frame.function and _may_call(call, frame)
    }
    callers = [each for each in calls if each[::2] != frame[::2]]
    if not callers:
        yield (frame,)
    for caller in callers:
        yield from ((*chain, frame) for chain in chains(caller, files, depth - 1))


def _may_call(call: ast.Call, frame: Frame) -> bool:
    """A method is called on an object, and a function by its own name or by its module's."""
    file = read(frame.file)
    if isinstance(file.parents.get(file.body_at(frame.line)), ast.ClassDef):
        return isinstance(call.func, ast.Attribute)
    return isinstance(call.func, ast.Name) or call not in file.parents


def assignments(body: Body, name: str) -> list[ast.AST]:
    """Where a function binds a local name, apart from its parameters and comprehensions."""
    return _bindings(body).get(name, [])


@lru_cache(maxsize=256)
def _bindings(body: Body) -> dict[str, list[ast.AST]]:
    found: dict[str, list[ast.AST]] = {}
    inner: set[ast.AST] = set()
    plain: dict[ast.AST, ast.AST] = {}
    for node in own_nodes(body):
        match node:
            case ast.comprehension(target):
                inner.update(ast.walk(target))
            case ast.Assign([target]) | ast.AnnAssign(target) | ast.AugAssign(target):
                plain[target] = node
                if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
                    for part, value in zip(target.elts, node.value.elts, strict=False):
                        plain[part] = ast.copy_location(ast.Assign([part], value), node)
            case ast.For(target):
                plain |= dict.fromkeys(ast.walk(target), node)
            case ast.Name(name, ast.Store()) if node not in inner:
                found.setdefault(name, []).append(plain.get(node, node))
    return found


def parameters(body: Body) -> list[str]:
    if isinstance(body, ast.Module):
        return []
    return [node.arg for node in ast.iter_child_nodes(body.args) if isinstance(node, ast.arg)]


def names_in(node: ast.AST) -> list[str]:
    return [*dict.fromkeys(each.id for each in ast.walk(node) if isinstance(each, ast.Name))]
