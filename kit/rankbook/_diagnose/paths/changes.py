"""Which names the program may have given other values since a rank passed a fork."""

import ast
import re
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache

from rankbook._diagnose.paths import program
from rankbook._diagnose.paths.forks import Course, Fork
from rankbook._diagnose.paths.program import Body

# A name that tells a process's place in the job.
RANK = re.compile(
    r"(?<![a-z])(ranks?|main|master|chief|leader|primary|global_zero|world_size|num_processes|"
    r"process_(index|zero)|last_process)(?![a-z])",
    re.IGNORECASE,
)
_MUTATORS = {
    *("append", "appendleft", "extend", "insert", "pop", "popleft", "popitem", "remove", "clear"),
    *("add", "discard", "update", "setdefault", "sort", "reverse", "put", "fill", "shuffle"),
}
_WRITERS = re.compile(r"all_|reduce|broadcast|recv|gather|scatter|shuffle|heap")


class LaterWrites:
    """The code that counts runs after the fork, or in a loop around it, or is called from there."""

    def __init__(self, course: Course, fork: Fork, files: Collection[str]) -> None:
        hops = course.hops[: fork.depth + 1]
        # From this frame on, the route runs more than once, as far as is known.
        called_back = [n for n, hop in enumerate(hops) if not (hop.frame.user and hop.body)]
        called_back += [-1] * (hops[0].frame.function != program.MODULE)
        self.repeats = 1 + min([*(loop.depth for loop in fork.loops), *called_back, len(hops)])
        self._local: set[tuple[Body, str]] = set()
        self._shared: set[str] = set()
        nodes: list[ast.AST] = []
        for depth, (frame, body, _) in enumerate(hops):
            lines = [each.line for each in (*fork.loops, fork) if each.depth == depth]
            first = 0 if depth >= self.repeats else min([*lines, frame.line])
            if body:
                own = [n for n in program.own_nodes(body) if getattr(n, "lineno", 0) >= first]
                self._shared |= _altered(own)
                stores = (n for n in own if isinstance(n, ast.Name) and type(n.ctx) is not ast.Load)
                self._local |= {(body, node.id) for node in stores}
                nodes += [node for node in own if isinstance(node, ast.Call)]
        called = [body for _, body in program.reached(nodes, files)]
        if called_back:
            called += [f for file in files for f in program.read(file).functions]
        for body in called:
            if getattr(body, "name", "") != "__init__":
                self._shared |= _altered_by(body)

    def rebinds(self, body: Body, name: str) -> bool:
        return (body, name) in self._local

    def alters(self, name: str) -> bool:
        """For an attribute or a global, or for what any variable of this name holds."""
        return name in self._shared


@lru_cache(maxsize=1024)
def _altered_by(function: Body) -> set[str]:
    return _altered(program.own_nodes(function))


def _altered(nodes: Iterable[ast.AST]) -> set[str]:
    found: set[str] = set()
    for node in nodes:
        match node:
            case ast.Global(names) | ast.Nonlocal(names):
                found.update(names)
            case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
                found.update(_holder(node))
            case ast.Call(ast.Attribute(owner, method)) if method in _MUTATORS or method.endswith(
                "_"
            ):
                found.update(_holder(owner))
            case ast.Call(args=[first, *_]) if _WRITERS.search(program.callee(node)):
                found.update(_holder(first))
    return found


def _holder(node: ast.expr) -> Iterator[str]:
    while isinstance(node, ast.Subscript):
        node = node.value
    if name := getattr(node, "attr", "") or getattr(node, "id", ""):
        yield name


def is_counter(body: Body, name: str) -> bool:
    """Whether a function only ever sets a name once, and adds constants to it."""
    bindings = program.assignments(body, name)
    steps = [b for b in bindings if isinstance(b, ast.AugAssign) and type(b.value) is ast.Constant]
    return bool(steps) and len(bindings) <= len(steps) + 1


def is_uniform(node: ast.AST, body: Body, module: Body, depth: int = 4) -> bool:
    """Whether the source alone shows that an expression takes the same values on every rank."""
    match node:
        case ast.Constant() | ast.Name("__name__"):
            return True
        case ast.Name(name):
            if not depth or name in program.parameters(body):
                return False
            owner = body if program.assignments(body, name) else module
            match program.assignments(owner, name):
                case [ast.Assign(_, value) | ast.For(_, value)] if not isinstance(
                    value, ast.List | ast.Dict
                ):
                    return is_uniform(value, owner, module, depth - 1)
            return name == "world_size" and not program.assignments(owner, name)
        case ast.Call(ast.Name("range"), parts) | ast.BoolOp(_, parts) | ast.Tuple(parts):
            return all(is_uniform(part, body, module, depth) for part in parts)
        case ast.BinOp() | ast.UnaryOp() | ast.Compare() | ast.List():
            children = (c for c in ast.iter_child_nodes(node) if isinstance(c, ast.expr))
            return all(is_uniform(child, body, module, depth) for child in children)
    return False


def is_set(node: ast.AST, body: Body, module: Body, depth: int = 3) -> bool:
    """Whether the source alone shows that an expression gives items in the order of a set."""
    match node:
        case ast.Set() | ast.SetComp() | ast.Call(ast.Name("set" | "frozenset")):
            return "range(" not in ast.unparse(node)
        case ast.Name(name) if depth and name not in program.parameters(body):
            owner = body if program.assignments(body, name) else module
            values = [getattr(each, "value", None) for each in program.assignments(owner, name)]
            return bool(values) and all(v and is_set(v, owner, module, depth - 1) for v in values)
        case (
            ast.BinOp(inner, ast.BitOr() | ast.BitAnd() | ast.Sub())
            | ast.Call(ast.Attribute(inner, "union" | "intersection" | "difference"))
            | ast.Call(ast.Name("list" | "tuple" | "enumerate"), [inner])
        ):
            return is_set(inner, body, module, depth)
    return False
