"""Chooses what the audit's own runs must repeat of the cells before the audited one.

They are given the ranks' weights, optimizer state and step counters. So the training in an earlier
cell is left out, unless it set something else that the audited cell reads.
"""

import ast
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from rankbook._cluster.history.entry import STOPPED, Entry
from rankbook._core import source

_TRAINS = {".backward", ".step", ".fit"}
_LOOPS = ast.For, ast.While


class Replay(NamedTuple):
    # Each with its code, in which the lines that are left out are blank.
    cells: list[tuple[Entry, str]]
    trained: bool
    # The numbers that earlier training loops have set, and which the ranks know better.
    counters: set[str]


def whole(entries: list[Entry]) -> list[tuple[Entry, str]]:
    """Everything, except for what came from the point at which the user stopped a cell."""
    stopped = (any(found.error == STOPPED for found in entry.symptoms) for entry in entries)
    return [
        (
            entry,
            ("" if entry.script else source.head(entry.code, entry.marked)) if cut else entry.code,
        )
        for entry, cut in zip(entries, stopped, strict=True)
    ]


def needed(
    entries: list[Entry], code: str, named: Iterable[str], numbers: Container[str]
) -> Replay:
    """`code` is "" for a script. `numbers` are the variables that were numbers as it began."""
    trees = [_parse(entry.code) for entry in entries]
    audited = _parse("\n".join([code, *named]))
    names = _Names([tree for tree in [*trees, audited] if tree])
    wanted = names.free(audited.body) if audited else None
    lists = {name for text in named for name in names.free(_parse(text).body)}  # type: ignore[union-attr]
    cells, trained, counters = [], False, set[str]()
    for (entry, text), tree in reversed(list(zip(whole(entries), trees, strict=True))):
        body, kept = tree.body if tree else [], text
        trains = next((at for at, each in enumerate(body) if names.trains(each)), None)
        trained |= trains is not None or (entry.script is not None and bool(code))
        if wanted is None or tree is None:
            cells.append((entry, kept))
            continue
        if trains is not None or entry.options.audit or entry.script:
            counted = {
                name
                for each in body[trains or 0 :]
                for name in names.looped(each)
                if name in numbers
            }
            counters |= counted & wanted
            dropped = _droppable(names, body, trains, wanted - counted, lists)
            if entry.script:
                kept = kept * (len(dropped) < len(body) and bool(code))
            else:
                kept = _without(kept, dropped)
            body = [each for each in body if each not in dropped and kept]
        wanted = (wanted - names.surely_bound(body)) | names.free(body)
        cells.append((entry, kept))
    return Replay(cells[::-1], trained, counters)


def _droppable(
    names: "_Names", body: list[ast.stmt], trains: int | None, wanted: set[str], lists: set[str]
) -> list[ast.stmt]:
    head, tail = body[:trains], body[trains:] if trains is not None else []
    tail = [
        each
        for each in tail
        if not isinstance(each, (*source.DEFINITIONS, ast.Import, ast.ImportFrom))
    ]
    if any(names.changed(each) & wanted or names.mentioned(each) & lists for each in tail):
        return []
    own = [each for each in head if not names.is_setting(each)]
    if any(
        (names.changed(each) | names.mentioned(each) - names.constants) & wanted for each in own
    ):
        return tail
    return [each for each in own if not isinstance(each, source.DEFINITIONS)] + tail


def _parse(code: str) -> ast.Module | None:
    return source.parse(code) or source.parse(source.plain(code)[0])


def _without(code: str, statements: list[ast.stmt]) -> str:
    """Statements that share a line go or stay together."""
    blank = {n for each in statements for n in range(each.lineno, (each.end_lineno or 0) + 1)}
    gone = {(each.lineno, each.col_offset) for each in statements}
    tree = _parse(code)
    stay = [
        each for each in (tree.body if tree else []) if (each.lineno, each.col_offset) not in gone
    ]
    blank -= {n for each in stay for n in range(each.lineno, (each.end_lineno or 0) + 1)}
    return "\n".join("" if n in blank else line for n, line in enumerate(code.split("\n"), 1))


class _Names:
    """What statements read and set, also through the functions that any of the cells define."""

    def __init__(self, trees: list[ast.Module]) -> None:
        # By a function, a class or an object made with one: the names and attributes in its code.
        self.inside: dict[str, set[str]] = defaultdict(set)
        self.variables: set[str] = set()
        statements = [each for tree in trees for each in tree.body]
        for node in (node for each in statements for node in _run_at_once(each)):
            if isinstance(node, source.DEFINITIONS):
                self.inside[node.name] |= _used_in(node)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                self.variables.add(node.id)
        for each in statements:
            if isinstance(each, ast.Assign):
                lambdas = [node for node in ast.walk(each) if isinstance(node, ast.Lambda)]
                held = {
                    n
                    for node in ast.walk(each.value)
                    if isinstance(node, ast.Name)
                    for n in self.inside.get(node.id, ())
                }
                for name in _bound(each):
                    self.inside[name] |= held - _TRAINS | {
                        n for node in lambdas for n in _used_in(node)
                    }
        # Modules, functions and the rank's own names are not changed by being used.
        known = {
            node.id for each in statements for node in ast.walk(each) if isinstance(node, ast.Name)
        }
        self.constants = known - self.variables

    def _closure(self, names: set[str]) -> set[str]:
        found, waiting = set(names), list(names)
        while waiting:
            new = self.inside.get(waiting.pop(), set()) - found
            found |= new
            waiting += new
        return found

    def mentioned(self, statement: ast.stmt) -> set[str]:
        nodes = list(_run_at_once(statement))
        own = {node.id for node in nodes if isinstance(node, ast.Name)}
        return self._closure(own | {f".{n.attr}" for n in nodes if isinstance(n, ast.Attribute)})

    def trains(self, statement: ast.stmt) -> bool:
        return bool(self.mentioned(statement) & _TRAINS)

    def looped(self, statement: ast.stmt) -> set[str]:
        loops = (node for node in _run_at_once(statement) if isinstance(node, _LOOPS))
        return {name for loop in loops for name in _bound(loop)} | self._globals(statement)

    def _globals(self, statement: ast.stmt) -> set[str]:
        return {name[1:] for name in self.mentioned(statement) if name.startswith("=")}

    def changed(self, statement: ast.stmt) -> set[str]:
        """The names that it binds, and those whose items or attributes it sets."""
        found = _bound(statement) | self._globals(statement)
        for node in _run_at_once(statement):
            if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
                found |= {each.id for each in ast.walk(node.value) if isinstance(each, ast.Name)}
        return found

    def is_setting(self, statement: ast.stmt) -> bool:
        """An import, or something like `torch.set_default_dtype(torch.float64)`."""
        if isinstance(statement, ast.Import | ast.ImportFrom):
            return True
        return not (_bound(statement) or self.mentioned(statement) & self.variables)

    def surely_bound(self, body: list[ast.stmt]) -> set[str]:
        return {name for each in body if isinstance(each, ast.Assign) for name in _bound(each)}

    def free(self, body: list[ast.stmt]) -> set[str]:
        """The names that it reads before it has set them."""
        found, bound = set[str](), set[str]()
        for node in (node for each in body for node in _run_at_once(each)):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                bound.add(node.id)
            elif isinstance(node, ast.Name):
                found |= self._closure({node.id}) - bound
            elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
                found |= {node.target.id} - bound
            elif isinstance(node, source.DEFINITIONS):
                bound.add(node.name)
        return found


def _run_at_once(node: ast.AST) -> Iterator[ast.AST]:
    """About in the order in which they run, and without the bodies of definitions."""
    yield node
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, source.DEFINITIONS):
        children = [each for each in children if not isinstance(each, ast.stmt)]
    elif isinstance(
        node, ast.Assign | ast.NamedExpr | ast.ListComp | ast.GeneratorExp | ast.DictComp
    ):
        children.reverse()
    elif isinstance(node, ast.For | ast.comprehension):
        children[:2] = children[1::-1]
    for child in children:
        yield from _run_at_once(child)


def _bound(statement: ast.AST) -> set[str]:
    nodes = list(_run_at_once(statement))
    found = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    return found | {node.name for node in nodes if isinstance(node, source.DEFINITIONS)}


def _used_in(definition: ast.AST) -> set[str]:
    """Its global names, its attributes after a dot, and the globals that it sets after a '='."""
    nodes = list(ast.walk(definition))
    declared = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
    own = {node.arg for node in nodes if isinstance(node, ast.arg)}
    own |= {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    names = {node.id for node in nodes if isinstance(node, ast.Name)} - (own - declared)
    attributes = {f".{node.attr}" for node in nodes if isinstance(node, ast.Attribute)}
    return names | attributes | {f"={name}" for name in declared}
