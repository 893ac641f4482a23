"""Makes a program smaller while a test still passes. Nothing here runs it."""

import ast
import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from rankbook._core import source
from rankbook._core.protocol import RANK_NAMES
from rankbook._features.report.replay.program import ReplayStep

T = TypeVar("T")
Test = Callable[[list[ReplayStep]], bool]
# A step's index, and the first and last line of a statement in it.
Span = tuple[int, int, int]

_GONE = "pass  # removed"


def drop_cells(steps: list[ReplayStep], test: Test) -> list[ReplayStep]:
    def without(dropped: set[int]) -> list[ReplayStep]:
        return [step for index, step in enumerate(steps) if index not in dropped]

    return without(_most(range(len(steps)), lambda dropped: test(without(dropped))))


def drop_statements(steps: list[ReplayStep], test: Test) -> list[ReplayStep]:
    """The outermost first, then those within what is left."""
    depth = 0
    while spans := [
        (n, *span) for n, step in enumerate(steps) for span in _spans(step.code, depth)
    ]:
        steps = _drop_spans(steps, spans, test)
        depth += 1
    return steps


def undefined(steps: Sequence[ReplayStep], original: Sequence[ReplayStep]) -> set[str]:
    """Names that are still read and files that are still imported, though they have gone."""
    (read, bound), (_, once_bound) = _names(steps), _names(original)
    # A run would not tell, if the reporter's own copy of the file lies beside the report.
    imported = {name for step in steps for name in source.imports(step.code)}
    gone = {step.file for step in original} - {step.file for step in steps}
    files = {file for file in gone if re.split(r"[./]", file)[0] in imported}
    return ((read & once_bound) - bound - RANK_NAMES) | files


def lines(steps: Sequence[ReplayStep]) -> int:
    return sum(bool(line.strip()) for s in steps for line in (s.script or s.code).split("\n"))


def _most(parts: Sequence[T], can_drop: Callable[[set[T]], bool]) -> set[T]:
    """Drop ever smaller runs of parts, the last first, since uses come after definitions."""
    dropped: set[T] = set()

    def attempt(run: Sequence[T]) -> None:
        if can_drop(dropped | {*run}):
            dropped.update(run)
        elif half := len(run) // 2:
            attempt(run[half:])
            attempt(run[:half])

    attempt(parts)
    return dropped


def _drop_spans(steps: list[ReplayStep], spans: list[Span], test: Test) -> list[ReplayStep]:
    def without(dropped: set[Span]) -> list[ReplayStep]:
        shorter = [
            dataclasses.replace(
                step, code=_remove(step.code, [s[1:] for s in dropped if s[0] == n])
            )
            for n, step in enumerate(steps)
        ]
        return [step for step in shorter if step.code.strip() or step.file or step.script]

    dropped = _most(spans, lambda dropped: test(without(dropped)))
    # Even with no statement gone, the comments are.
    return without(dropped) if dropped or test(without(dropped)) else steps


def _spans(code: str, depth: int) -> Iterator[tuple[int, int]]:
    """Statements that share a line go together."""
    tree, text = source.parse(source.plain(code)[0]), code.split("\n")
    level: list[ast.AST] = [tree] if tree else []
    for _ in range(depth + 1):
        level = [child for node in level for child in _statements(node)]
    for node in level:
        assert isinstance(node, ast.stmt)
        if not text[node.lineno - 1][: node.col_offset].strip():
            yield source.first_line(node), node.end_lineno or 0


def _statements(node: ast.AST) -> Iterator[ast.stmt]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child
        elif isinstance(child, ast.ExceptHandler | ast.match_case):
            yield from child.body


def _remove(code: str, spans: list[tuple[int, int]]) -> str:
    text = dict(enumerate(code.split("\n"), 1))
    strings = source.inside_strings(code)
    for first, last in spans:
        margin = text[first][: len(text[first]) - len(text[first].lstrip())]
        text |= dict.fromkeys(range(first, last + 1), "") | {first: margin + _GONE}
        strings -= {*range(first, last + 1)}
    kept = [line for n, line in text.items() if n in strings or line.strip()[:1] not in ("", "#")]
    # A block keeps one `pass` if nothing else is left of it.
    for index in reversed(range(len(kept))):
        if kept[index].endswith(_GONE):
            shorter = kept[:index] + kept[index + 1 :]
            needed = not source.parse(source.plain("\n".join(shorter))[0])
            kept = kept if needed else shorter
    code = re.sub(rf"(?m)^[ \t]*else:\n[ \t]*{_GONE}$\n?", "", "\n".join(kept))
    return code.replace(_GONE, "pass").rstrip() + "\n"


def _names(steps: Sequence[ReplayStep]) -> tuple[set[str], set[str]]:
    read: set[str] = set()
    bound: set[str] = set()
    for node in (node for step in steps for node in source.nodes(step.code)):
        if isinstance(node, ast.Name):
            (read if isinstance(node.ctx, ast.Load) else bound).add(node.id)
        elif isinstance(node, ast.alias):
            bound.add((node.asname or node.name).partition(".")[0])
        elif isinstance(node, ast.arg):
            bound.add(node.arg)
        elif isinstance(node, (*source.DEFINITIONS, ast.ExceptHandler)) and node.name:
            bound.add(node.name)
    return read, bound
