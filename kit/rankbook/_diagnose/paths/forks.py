"""The forks of a route: the statements that decide whether, and how often, its call is reached."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal, NamedTuple

from rankbook._core import source
from rankbook._core.paths import Route
from rankbook._core.protocol import Frame
from rankbook._diagnose.paths import program
from rankbook._diagnose.paths.program import COMPREHENSIONS, Body

_EXITS = {ast.Return: "return", ast.Break: "break", ast.Continue: "continue"}
_QUITS = ("sys.exit", "exit", "quit")
Condition = tuple[int, ast.expr]


@dataclass(eq=False)
class Fork:
    kind: Literal["if", "for", "while", "try"]
    # Which of the route's frames it is in.
    depth: int
    file: str
    line: int
    node: ast.AST
    # The loops around it, outermost first and through all frames.
    loops: tuple["Fork", ...]
    # True on the way to the call. For a `for` loop, what it runs over.
    test: ast.expr | None = None
    # What runs in place of the call.
    away: Sequence[ast.AST] = ()
    # The statement by which a rank leaves, if that is how the fork skips the call.
    leaves: str = ""
    # For such a statement under nested conditions: each one's line and test.
    conditions: Sequence[Condition] = ()
    # A `for` loop's variables.
    target: ast.expr | None = None
    # The lines of a `try` statement's `except` clauses.
    handlers: Sequence[int] = ()


class Hop(NamedTuple):
    """A frame of a route, in the source. Both nodes are None where the source does not have it."""

    frame: Frame
    body: Body | None
    node: ast.AST | None


@dataclass
class Course:
    """A route in the source, with its forks in the order in which the program meets them."""

    hops: list[Hop] = field(default_factory=list)
    forks: list[Fork] = field(default_factory=list)
    # The loops around the call.
    loops: tuple[Fork, ...] = ()

    def _add(self, kind: Literal["if", "for", "while", "try"], node: ast.AST, line: int) -> Fork:
        fork = Fork(kind, len(self.hops) - 1, self.hops[-1].frame.file, line, node, self.loops)
        self.forks.append(fork)
        if kind in ("for", "while"):
            self.loops += (fork,)
        return fork

    def _branch(self, node: ast.AST, test: ast.expr, away: Sequence[ast.AST], line: int) -> None:
        fork = self._add("if", node, line)
        fork.test, fork.away = test, away

    def _loop(self, node: ast.For | ast.AsyncFor | ast.comprehension) -> None:
        fork = self._add("for", node, getattr(node, "lineno", node.target.lineno))
        fork.test, fork.target = node.iter, node.target

    def _enter(self, parent: ast.AST, child: ast.AST) -> None:
        """Note what decides that `child` runs once `parent` does."""
        match parent:
            case ast.If(test, body, orelse) if child is not test:
                taken = child in body
                self._branch(parent, _either(test, taken), orelse if taken else body, parent.lineno)
            case ast.IfExp(test, one, other) if child is not test:
                taken = child is one
                self._branch(parent, _either(test, taken), [other if taken else one], test.lineno)
            case ast.BoolOp(op, values) if child is not values[0]:
                before = ast.BoolOp(op, values[: [*map(id, values)].index(id(child))])
                self._branch(parent, _either(before, isinstance(op, ast.And)), [], parent.lineno)
            case ast.For() | ast.AsyncFor() if child in parent.body:
                self._loop(parent)
            case ast.While(test) if child not in parent.orelse:
                self._add("while", parent, parent.lineno).test = test
            case ast.Try(handlers=[_, *_]) if child not in parent.finalbody:
                self._try(parent, "")
            case ast.With() if child in parent.body:
                self._with(parent)
            case ast.Match(subject, cases) if isinstance(child, ast.match_case):
                test = _matches(subject, child.pattern, cases)
                self._branch(parent, test, [c for c in cases if c is not child], parent.lineno)
            case _ if isinstance(parent, COMPREHENSIONS):
                self._comprehension(parent.generators, child)

    def _comprehension(self, generators: list[ast.comprehension], child: ast.AST) -> None:
        node = self.hops[-1].node or child
        for generator in generators:
            if generator is child and node in ast.walk(generator.iter):
                return
            self._loop(generator)
            for test in generator.ifs:
                if node in ast.walk(test):
                    return
                self._branch(test, test, [], test.lineno)

    def _with(self, node: ast.With) -> None:
        if suppresses(node):
            self._add("try", node, node.lineno).handlers = [node.lineno]
        for item in node.items:
            self._switch(item.context_expr)

    def _switch(self, node: ast.AST) -> None:
        """Note a condition that turns the reduction of gradients off."""
        body = self.hops[-1].body
        match node:
            case ast.Name(name) if body and len(found := program.assignments(body, name)) == 1:
                if isinstance(found[0], ast.Assign) and isinstance(found[0].value, ast.IfExp):
                    self._switch(found[0].value)
            case ast.Call(ast.Name() | ast.IfExp() as function, []):
                self._switch(function)
            case ast.IfExp(test, one, _) if "no_sync" in ast.unparse(node):
                self._branch(
                    node, _either(test, "no_sync" not in ast.unparse(one)), [], node.lineno
                )
            case ast.Assign([ast.Attribute(_, "require_backward_grad_sync")], test) | ast.Expr(
                ast.Call(ast.Attribute(_, "set_requires_gradient_sync"), [test])
            ):
                self._branch(test, test, [], node.lineno)

    def _try(self, node: ast.Try, leaves: str) -> None:
        catching = [handler for handler in node.handlers if not reraises(handler)]
        if catching and not any(fork.node is node for fork in self.forks):
            fork = self._add("try", node, catching[0].lineno)
            fork.handlers, fork.leaves = [handler.lineno for handler in catching], leaves
            fork.away = catching

    def _pass(self, parent: ast.AST, child: ast.AST) -> None:
        """Note the statements beside `child` by which a rank leaves before it, or for good."""
        blocks = (getattr(parent, name, None) for name in ("body", "orelse", "finalbody"))
        block = next((b for b in blocks if isinstance(b, list) and child in b), [])
        looping = any(loop.depth == len(self.hops) - 1 for loop in self.loops)
        for place, statement in enumerate(block):
            later = place > block.index(child)
            if statement is child or (later and not looping):
                continue
            self._switch(statement)
            self._leave(statement, later)

    def _leave(self, statement: ast.stmt, later: bool) -> None:
        for word, under, arm in _exits(statement, (), [], False):
            if later and word == "continue":
                continue
            if handled := [each for each in under if isinstance(each, ast.Try)]:
                self._try(handled[-1], word)
            elif conditions := [each for each in under if isinstance(each, tuple)]:
                test = ast.BoolOp(ast.And(), [test for _, test in conditions])
                self._branch(statement, _either(test, False), arm, conditions[-1][0])
                self.forks[-1].leaves, self.forks[-1].conditions = word, conditions

    def _resume(self, previous: Hop) -> None:
        """A generator's calls are made only for as long as the loop over it goes on."""
        body, frame = self.hops[-1].body, previous.frame
        nodes = program.own_nodes(body) if body and previous.body else ()
        if any(isinstance(node, ast.Yield | ast.YieldFrom) for node in nodes) and previous.body:
            own = self.hops.pop()
            for loop in program.own_nodes(previous.body):
                if isinstance(loop, ast.For) and program.spans(loop.iter, frame.line):
                    for statement in loop.body:
                        self._leave(statement, later=True)
            self.hops.append(own)


def course(route: Route) -> Course:
    found = Course()
    names = [*(frame.function for frame in route.frames[1:]), route.op]
    for frame, name in zip(route.frames, names, strict=False):
        file = program.read(frame.file)
        body = file.body_of(frame)
        node = body and _running(file, body, frame.line, name)
        found.hops.append(Hop(frame, body if node else None, node))
        if len(found.hops) > 1:
            found._resume(found.hops[-2])
        if node and body:
            path = [node, *file.ancestors(node)]
            for parent, child in pairwise(path[path.index(body) :: -1]):
                found._enter(parent, child)
                found._pass(parent, child)
    return found


def _running(file: program.SourceFile, body: Body, line: int, name: str) -> ast.AST | None:
    """The call on a line that leads to the function `name`, or else the line's statement."""
    nodes = [node for node in program.own_nodes(body) if program.spans(node, line)]
    calls = [n for n in nodes if isinstance(n, ast.Call) and program.line_of(n) == line]
    if named := [call for call in calls if name and name in program.callee(call)]:
        return named[0]
    # Of the others, the last one that no other encloses runs under the most conditions.
    if outer := [call for call in calls if not any(a in calls for a in file.ancestors(call))]:
        return outer[-1]
    return next((node for node in reversed(nodes) if isinstance(node, ast.stmt)), None)


def _exits(
    node: ast.AST, under: tuple[Condition | ast.Try, ...], arm: list[ast.stmt], in_loop: bool
) -> Iterator[tuple[str, tuple[Condition | ast.Try, ...], list[ast.stmt]]]:
    """Each way out of a statement, with the conditions and handlers above it, and its block."""
    match node:
        case ast.Return() | ast.Break() | ast.Continue():
            if isinstance(node, ast.Return) or not in_loop:
                yield _EXITS[type(node)], under, arm
        case ast.Expr(ast.Call(function)) if ast.unparse(function) in _QUITS:
            yield "exit", under, arm
        case ast.If(test, body, orelse):
            for taken, block in ((True, body), (False, orelse)):
                for child in block:
                    condition = node.lineno, _either(test, taken)
                    yield from _exits(child, (*under, condition), block, in_loop)
        case ast.stmt() if not isinstance(node, source.DEFINITIONS):
            inside = in_loop or isinstance(node, ast.For | ast.AsyncFor | ast.While)
            for part in ast.iter_child_nodes(node):
                if isinstance(node, ast.Try) and isinstance(part, ast.ExceptHandler):
                    for child in part.body:
                        yield from _exits(child, (*under, node), part.body, in_loop)
                else:
                    yield from _exits(part, under, arm, inside)


def _either(test: ast.expr, taken: bool) -> ast.expr:
    return test if taken else ast.UnaryOp(ast.Not(), test)


def _matches(subject: ast.expr, pattern: ast.pattern, cases: list[ast.match_case]) -> ast.expr:
    """A `case` as a condition. One that no comparison stands for gets a test that nobody knows."""
    match pattern:
        case ast.MatchValue(value):
            return ast.Compare(subject, [ast.Eq()], [value])
        case ast.MatchSingleton(value):
            return ast.Compare(subject, [ast.Is()], [ast.Constant(value)])
        case ast.MatchOr(patterns):
            return ast.BoolOp(ast.Or(), [_matches(subject, each, []) for each in patterns])
        case ast.MatchAs(None) if len(cases) > 1:
            others = [_matches(subject, case.pattern, []) for case in cases[:-1]]
            return _either(ast.BoolOp(ast.Or(), others), False)
    return ast.Await(subject)


def suppresses(node: ast.With) -> bool:
    calls = (item.context_expr for item in node.items)
    return any(isinstance(call, ast.Call) and program.callee(call) == "suppress" for call in calls)


def reraises(handler: ast.ExceptHandler) -> bool:
    """Whether an `except` clause only cleans up, and the program then fails all the same."""
    last = handler.body[-1]
    ends = isinstance(last, ast.Expr) and ast.unparse(last).startswith(("sys.exit(", "os._exit("))
    leaves = any(isinstance(node, tuple(_EXITS)) for node in program.own_nodes(handler))
    return (ends or isinstance(last, ast.Raise)) and not leaves


def is_catching(stack: Sequence[Frame]) -> bool:
    """Whether the innermost `except` or `finally` block of a stack ends its exception."""
    for frame in reversed([frame for frame in stack if frame.user]):
        body = program.read(frame.file).body_of(frame)
        for node in reversed([*program.own_nodes(body)] if body else []):
            if isinstance(node, ast.ExceptHandler) and program.spans(node, frame.line):
                return not reraises(node)
            if isinstance(node, ast.Try) and any(
                program.spans(statement, frame.line) for statement in node.finalbody
            ):
                return False
    return False


def flattened(frames: Sequence[Frame]) -> tuple[Frame, ...]:
    """Before Python 3.12 a comprehension has a frame of its own. Its line replaces its caller's."""
    found: list[Frame] = []
    for frame in frames:
        if is_comprehension(frame.function) and found and found[-1].file == frame.file:
            found[-1] = found[-1]._replace(line=frame.line)
        else:
            found.append(frame)
    return tuple(found)


def is_comprehension(function: str) -> bool:
    return function in ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
