"""Lists the lines at which a placeholder decides a condition or a size.

A placeholder is a plain number, so nothing tells when it is compared. From the first one on, the
code's lines are therefore traced. Whatever a statement makes from a placeholder is marked: a float
or a list by its identity, and an integer, which has none, by the variable that holds it.
"""

import ast
import contextlib
import dis
import itertools
import re
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import numpy as np
import torch

from rankbook._features.plan.job import SIZE, Branch
from rankbook._features.plan.on_rank.statements import Span, Statement, span, statements
from rankbook._rank import events, stacks
from rankbook._rank.compat.shape_only import storage

# A loop that tests or reads a placeholder this often within one step will never end.
MOST_VISITS, MOST_READS = 5000, 50_000
_LAYERS = str(Path(torch.nn.modules.__file__).parent)
# With these instructions, Python asks for a value's truth.
_TRUTH = {
    code for name, code in dis.opmap.items() if re.search("IF_(TRUE|FALSE)|TO_BOOL|_NOT$", name)
}
# These only compute with a number, or format it.
_UNTRACED = {"rankbook", "torch", "numpy", "tqdm", "rich", "tensorboard", *sys.stdlib_module_names}
_FLOATS, _INTEGERS = (float, np.floating), (int, np.integer, np.bool_)
_SEQUENCES = (list, tuple, deque, np.ndarray)
_MISSING = object()


def package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


@lru_cache(maxsize=4096)
def _is_traced(file: str, name: str) -> bool:
    return stacks.owner(file) == "user" or not (name in _UNTRACED or file.startswith("<"))


class Branches:
    def __init__(self, endless: Callable[[], NoReturn]) -> None:
        self.endless = endless
        self.outcomes: dict[tuple[str, int], set[str]] = defaultdict(set)
        self.visits: Counter[tuple[str, int]] = Counter()
        self.reads: Counter[tuple[str, int]] = Counter()
        # Both keep their values, so that no other object gets the same id.
        self.marked: dict[int, object] = {}
        self.slots: dict[tuple[int, object], object] = {}

    def next_step(self) -> None:
        self.visits.clear()
        self.reads.clear()

    def found(self) -> list[Branch]:
        return [
            Branch(*place, " and ".join(sorted(seen - {""}, reverse=True)))
            for place, seen in self.outcomes.items()
        ]

    @contextlib.contextmanager
    def followed(self) -> Iterator[None]:
        with events.module_call.subscribe(self._pause), events.backward.subscribe(self._pause):
            try:
                yield
            finally:
                sys.settrace(None)

    def _pause(self, *_: object) -> events.OnReturn | None:
        """Tracing would double the time of a pass. A read inside it turns tracing on again."""
        if sys.gettrace() is None:
            return None
        sys.settrace(None)
        return lambda _: sys.settrace(self._called)

    def read(self, value: object) -> None:
        """The code that is running gets this from a tensor."""
        frames = [f for f in stacks.walk(sys._getframe()) if package(f) != "rankbook"]
        first = next(f for f in frames if stacks.owner(f.f_code.co_filename) != "plumbing")
        place, direct = (first.f_code.co_filename, first.f_lineno), True
        if place[0].startswith(_LAYERS):
            # A layer of torch's may choose its path, as TransformerEncoder does by its mask.
            LineFollower(self, first).got(first, value)
        self.reads[place] += 1
        if self.reads[place] > MOST_READS:
            self.endless()
        for frame in frames:
            if _is_traced(frame.f_code.co_filename, package(frame)):
                if not isinstance(follower := frame.f_trace, LineFollower):
                    follower = frame.f_trace = LineFollower(self, frame)
                if direct:
                    follower.got(frame, value)
                direct = False
            direct &= stacks.owner(frame.f_code.co_filename) not in ("module", "autograd")
        sys.settrace(self._called)

    def _called(self, frame: FrameType, *_: object) -> "LineFollower | None":
        if not _is_traced(file := frame.f_code.co_filename, package(frame)):
            return None
        outer, caller = _caller(frame)
        if isinstance(resumed := frame.f_trace, LineFollower):
            return resumed
        if caller and caller.tainted:
            follower = LineFollower(self, None)
            for name, value in frame.f_locals.items():
                if not isinstance(value, _INTEGERS):
                    caller.mark(outer, value, arguments=True)
                elif any(type(value) is type(each) and value == each for each in caller.integers):
                    follower.locals[name] = value
            return follower
        return LineFollower(self, None) if stacks.owner(file) == "user" else None

    def note(self, file: str, line: int, outcome: str) -> None:
        self.outcomes[file, line].add(outcome)
        self.visits[file, line] += not outcome
        if self.visits[file, line] > MOST_VISITS:
            self.endless()

    def is_marked(self, value: Any) -> bool:
        if id(value) in self.marked:
            return True
        if isinstance(value, dict):
            return any(id(each) in self.marked for each in itertools.islice(value.values(), 64))
        return (
            isinstance(value, list | tuple | deque) and bool(value) and id(value[-1]) in self.marked
        )


class LineFollower:
    """The trace function of one frame."""

    def __init__(self, branches: Branches, running: FrameType | None) -> None:
        self.branches = branches
        self.statement: Statement | None = None
        # The statement has used a placeholder, and has tested one.
        self.tainted = self.tested = False
        # Its integers that follow from placeholders, and the ids of what it read that does not.
        self.integers: list[object] = []
        self.clean: set[int] = set()
        self.locals: dict[str, object] = {}
        if running:
            self.statement = statements(running.f_code.co_filename).get(running.f_lineno)

    def __call__(self, frame: FrameType, event: str, value: Any) -> "LineFollower":
        if event == "line":
            following = statements(frame.f_code.co_filename).get(frame.f_lineno)
            if not (following and following is self.statement and following.several_lines):
                self._end(frame, frame.f_lineno)
                self._begin(frame, following)
        elif event == "return":
            tainted = self.tainted
            self._end(frame, 0)
            outer, caller = _caller(frame)
            if tainted and isinstance(value, (*_FLOATS, *_INTEGERS, *_SEQUENCES, dict)):
                self.mark(frame, value, arguments=isinstance(value, tuple))
                if caller and not isinstance(value, tuple | dict):
                    caller.got(outer, value)
        return self

    def got(self, frame: Any, value: object) -> None:
        """The instruction that the frame is at gives a placeholder."""
        if not self.statement:
            return
        self.tainted, file = True, frame.f_code.co_filename
        self.integers += [value] * isinstance(value, _INTEGERS)
        where = next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
        if frame.f_code.co_code[frame.f_lasti] in _TRUTH or _inside(where, self.statement.tests):
            self._test(file)
        elif type(value) is int and (
            _inside(where, self.statement.sizes) or _span(where) in self.statement.sized
        ):
            self.branches.note(file, self.statement.line, SIZE)

    def _test(self, file: str) -> None:
        assert self.statement
        self.tested = True
        self.branches.note(file, self.statement.line, "")

    def _begin(self, frame: FrameType, statement: Statement | None) -> None:
        self.statement, self.integers, self.clean = statement, [], set()
        self.tainted = self.tested = False
        file = frame.f_code.co_filename
        for node in statement.loads if statement else ():
            assert statement
            value, tainted = self._look_up(frame, node)
            if not tainted:
                self.clean.add(id(value))
                continue
            self.tainted = True
            self.integers += [value] * isinstance(value, _INTEGERS)
            # Whether a list is empty does not depend on its numbers.
            bare = isinstance(value, (*_SEQUENCES, dict)) and span(node) in statement.tests
            if node in statement.tested and not bare:
                self._test(file)
            elif node in statement.sizing and not isinstance(value, _FLOATS):
                self.branches.note(file, statement.line, SIZE)

    def _end(self, frame: FrameType, next_line: int) -> None:
        if not (statement := self.statement):
            return
        if self.tested and statement.body:
            outcome = "true" if next_line in statement.body else "false"
            self.branches.note(frame.f_code.co_filename, statement.line, outcome)
        self.tested = False
        for node, whole in statement.targets:
            value, _ = self._look_up(frame, node)
            slots, key = self._slot(frame, node)
            if self.tainted and whole and isinstance(value, _INTEGERS):
                slots[key] = value
            else:
                slots.pop(key, None)
            if self.tainted:
                if isinstance(node, ast.Subscript) and value is _MISSING:
                    value, _ = self._look_up(frame, node.value)
                self.clean -= {id(value)} if isinstance(value, _SEQUENCES) else set()
                self.mark(frame, value)

    def mark(self, frame: Any, value: Any, arguments: bool = False) -> None:
        """Of `arguments`, only the floats count: an object is seldom made just to be passed on."""
        if isinstance(value, dict) or (arguments and isinstance(value, tuple)):
            parts = value.values() if isinstance(value, dict) else value
            for part in itertools.islice(parts, 64):
                self.mark(frame, part if isinstance(part, _FLOATS) else None)
        elif isinstance(value, _FLOATS if arguments else (*_FLOATS, *_SEQUENCES)):
            constant = any(value is each for each in frame.f_code.co_consts)
            # A mark must not keep tensors alive.
            last = value[-1] if isinstance(value, list | tuple | deque) and value else 0
            if not (constant or id(value) in self.clean) and _is_numeric(last):
                self.branches.marked[id(value)] = value
        elif type(value) is torch.Tensor and not arguments and not value.requires_grad:
            storage.guess(value)

    def _slot(self, frame: FrameType, node: ast.expr) -> tuple[dict[Any, object], object]:
        if isinstance(node, ast.Name):
            if frame.f_locals is not frame.f_globals and node.id in frame.f_locals:
                return self.locals, node.id
            return self.branches.slots, (id(frame.f_globals), node.id)
        owner = self._look_up(frame, node.value)[0] if hasattr(node, "value") else None
        index = self._look_up(frame, node.slice)[0] if isinstance(node, ast.Subscript) else None
        key = index if type(index) in (str, int) else getattr(node, "attr", None)
        return self.branches.slots, (id(owner), key)

    def _look_up(self, frame: FrameType, node: ast.expr) -> tuple[Any, bool]:
        """Its value, without running any of the program's code, and whether that is marked."""
        value, inherited = _MISSING, False
        match node:
            case ast.Constant(constant):
                return constant, False
            case ast.UnaryOp(ast.USub(), ast.Constant(int(number))):
                return -number, False
            case ast.Name(name):
                value = frame.f_locals.get(name, frame.f_globals.get(name, _MISSING))
            case ast.Attribute(owner, name):
                with contextlib.suppress(AttributeError):
                    own = object.__getattribute__(self._look_up(frame, owner)[0], "__dict__")
                    value = own.get(name, _MISSING)
            case ast.Subscript(owner, index):
                whole, key = self._look_up(frame, owner)[0], self._look_up(frame, index)[0]
                inherited = id(whole) in self.branches.marked
                if type(key) in (str, int) and isinstance(whole, dict):
                    value = dict.get(whole, key, _MISSING)
                elif type(key) is int and type(whole) in (list, tuple, deque):
                    value = whole[key] if -len(whole) <= key < len(whole) else _MISSING
        if isinstance(value, _INTEGERS):
            slots, key = self._slot(frame, node)
            return value, inherited or slots.get(key, _MISSING) is value
        return value, inherited or self.branches.is_marked(value)


def _caller(frame: FrameType) -> tuple[FrameType, LineFollower | None]:
    *_, outer = itertools.islice(stacks.walk(frame), 2)
    follower = outer.f_trace if outer is not frame else None
    return outer, follower if isinstance(follower, LineFollower) else None


def _is_numeric(value: Any) -> bool:
    if type(value) is list:
        return all(map(_is_numeric, value[-1:]))
    return isinstance(value, (*_FLOATS, *_INTEGERS))


def _span(position: tuple[int | None, ...]) -> Span:
    line, last, column, end = (number or 0 for number in position)
    return (line, column), (last, end)


def _inside(position: tuple[int | None, ...], spans: list[Span]) -> bool:
    first, last = _span(position)
    return any(start <= first and last <= stop for start, stop in spans)
