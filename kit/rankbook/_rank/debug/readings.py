"""A rank's answers, on its control thread, about the path that it took to a hang or a mismatch."""

import ast
import contextlib
import dataclasses
import inspect
import itertools
import sysconfig
from collections.abc import Collection, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import torch

from rankbook._core.paths import (
    MOST_DECISIONS,
    CallSite,
    Caught,
    Decision,
    Iteration,
    Iterations,
    Reading,
    Route,
    Trail,
    Values,
)
from rankbook._core.protocol import Frame
from rankbook._core.records import Channel
from rankbook._diagnose.paths import forks, program
from rankbook._diagnose.paths.changes import LaterWrites
from rankbook._diagnose.paths.forks import Course, Fork
from rankbook._rank import stacks
from rankbook._rank.debug import caught, loops, pure
from rankbook._rank.debug.frames import Frames
from rankbook._rank.debug.labels import label
from rankbook._rank.debug.pure import Limits, UnknownError
from rankbook._rank.debug.scopes import (
    LiveFrame,
    NeedsIteration,
    Question,
    Scope,
    Surroundings,
    class_name,
)
from rankbook._rank.watch import modules
from rankbook._rank.watch.watcher import Watcher

# Seconds that the evaluations for one answer may take.
_SECONDS = 2.0
_MOST_ITEMS, _MOST_ATTRIBUTES = 64, 8
_STDLIB = sysconfig.get_path("stdlib")


class Readings:
    """Neither answer raises: without it, the finding only says less."""

    def __init__(
        self, watcher: Watcher, frames: Frames, catches: caught.Catches, reads_tensors: bool
    ) -> None:
        self.watcher, self.frames, self.catches = watcher, frames, catches
        self.reads_tensors = reads_tensors

    def trail(self, channels: Collection[Channel]) -> Trail | None:
        with contextlib.suppress(Exception), self._surroundings({}) as around:
            sites: dict[Channel, dict[int, CallSite]] = {channel: {} for channel in channels}
            groups: dict[CallSite, tuple[CallSite, set[str]]] = {}
            for call in list(self.watcher.calls):
                site = CallSite(call.file, call.line, call.op)
                site, used = groups.setdefault(site, (site, set()))
                used.add(call.group)
                if (own := sites.get(call._sequence.channel)) is not None:
                    own[call._sequence.number] = site
            return Trail(
                tuple(each.frame for each in around.stack),
                sites,
                self.watcher.seq == len(self.watcher.calls),
                _iterations(around, [(each.frame, each.locals) for each in around.stack]),
                [_caught(around, each) for each in list(self.catches.first.values())],
                frozenset(caught.noted),
                _classes(around.stack),
                _without_gradient(around),
                frozenset(site for site, used in groups.values() if len(used) > 1),
            )
        return None

    def read(
        self, routes: Sequence[Route], classes: Mapping[tuple[str, str, str], str]
    ) -> dict[Route, list[Reading | None]]:
        """For each route, a reading of each of its forks. None at all if it is no real route."""
        found: dict[Route, list[Reading | None]] = {}
        files = {frame.file for route in routes for frame in route.frames if frame.user}
        with contextlib.suppress(Exception), self._surroundings(classes) as around:
            for route in routes:
                course = forks.course(route)
                scopes = (Scope(Question(around, course, ()), n) for n in range(len(course.hops)))
                unused = any(scope.calls_namesake() for scope in scopes)
                own = () if unused else course.forks
                found[route] = [_reading(around, course, fork, files) for fork in own]
        return found

    @contextlib.contextmanager
    def _surroundings(self, classes: Mapping[tuple[str, str, str], str]) -> Iterator[Surroundings]:
        limits = Limits(_SECONDS, self.reads_tensors)
        with stacks.main_thread() as main:
            stack = _live([*stacks.walk(main)][::-1])
            returned = [] if stack else _live(self.frames.failure.mains)
            yield Surroundings(limits, stack, self.frames.namespace, returned, classes)


def _live(frames: Sequence[FrameType]) -> list[LiveFrame]:
    """From the user's outermost frame to their innermost, with the libraries' in between."""
    found: list[LiveFrame] = []
    for frame in frames:
        code = frame.f_code
        user = stacks.owner(code.co_filename) == "user"
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        installed = "-packages/" in code.co_filename or not code.co_filename.startswith(_STDLIB)
        if not (user or (found and installed and package not in ("torch", "rankbook"))):
            continue
        place = Frame(code.co_filename, frame.f_lineno, code.co_name, user)
        names = frame.f_locals
        if code.co_name == program.MODULE and names is not frame.f_globals:
            # From Python 3.13 on, a comprehension's variables hide the others here.
            names = {**frame.f_globals, **names}
        if found and len(flat := forks.flattened([found[-1].frame, place])) == 1:
            found[-1] = LiveFrame(flat[0], {**found[-1].locals, **names}, frame.f_globals)
        else:
            found.append(LiveFrame(place, names, frame.f_globals))
    return found


def _classes(stack: Sequence[LiveFrame]) -> dict[tuple[str, str, str], str]:
    found = {}
    for each in stack:
        file, _, function, _ = each.frame
        body = program.read(file).body_of(each.frame)
        for name in program.parameters(body) if body else ():
            found[file, function, name] = class_name(each.locals.get(name))
    return {key: kind for key, kind in found.items() if kind}


def _without_gradient(around: Surroundings) -> tuple[str, ...]:
    kind = torch.nn.parallel.DistributedDataParallel
    with contextlib.suppress(UnknownError):
        model = around.instance(f"{kind.__module__}.{kind.__name__}")
        trained = {name: p for name, p in modules.named_parameters(model) if p.requires_grad}
        idle = tuple(name for name, parameter in trained.items() if parameter.grad is None)
        return idle if len(idle) < len(trained) and not model.find_unused_parameters else ()
    return ()


def _iterations(
    around: Surroundings, stack: Sequence[tuple[Frame, Mapping[str, Any]]]
) -> tuple[Iteration, ...]:
    course = forks.course(Route(tuple(frame for frame, _ in stack), ""))
    found = []
    for loop in course.loops:
        (frame, variables), body = stack[loop.depth], course.hops[loop.depth].body
        if isinstance(loop.node, ast.While) and body:
            if counter := loops.counted(loop.node, body, frame.line, variables):
                name, number = counter
                found.append(
                    Iteration(loop.file, loop.line, number, ((name, str(variables[name])),))
                )
        elif loop.target and loop.test:
            scope = Scope(Question(around, course, loop.loops), loop.depth)
            number = loops.position(loop.target, loops.looped(scope, loop.test).items, variables)
            values = _loop_variables(loop, variables, around)
            found.append(Iteration(loop.file, loop.line, number, values))
    return tuple(found)


def _caught(around: Surroundings, catch: caught.Catch) -> Caught:
    iterations = _iterations(around, catch.stack)
    return Caught(catch.text, catch.source, catch.stack[-1][0], iterations, catch.step, catch.times)


def _item_label(value: Any, around: Surroundings, expression: str = "") -> str:
    """A parameter or a module goes by its name, if a variable holds its model."""
    is_part = type(value) is torch.nn.Parameter or modules.nameable(value)
    return (is_part and around.parts.get(id(value))) or label(value, around.limits, expression)


def _loop_variables(loop: Fork, variables: Mapping[str, Any], around: Surroundings) -> Values:
    """Those that name the item, or else all."""
    names = [name for name in program.names_in(loop.target) if name != "_"] if loop.target else []
    known = {name: variables[name] for name in names if name in variables}
    naming = {name: value for name, value in known.items() if type(value) in (int, str)}
    return tuple(
        (name, _item_label(value, around, name))
        for name, value in (naming or known).items()
        if type(value) is not caught.Address
    )


def _reading(
    around: Surroundings, course: Course, fork: Fork, files: Collection[str]
) -> Reading | None:
    if not fork.test or around.limits.are_spent():
        return None
    with contextlib.suppress(Exception):
        question = Question(around, course, fork.loops)
        scope = Scope(question, fork.depth)
        now, firm, loose = _decide(scope, fork), {}, []
        if course.hops[fork.depth].frame.user:
            careful = dataclasses.replace(question, changes=LaterWrites(course, fork, files))
            firm = dict(itertools.islice(_replay(careful, fork, ()), MOST_DECISIONS))
        if fork.kind == "if" and any(key and each.outcome is None for key, each in firm.items()):
            loose = _each_item(question, fork)
        order = _order(scope, fork.test) if fork.kind == "for" else ()
        return Reading(now, firm, loose, *order)
    return None


def _each_item(question: Question, fork: Fork) -> list[Decision]:
    """For a condition on the item of its loop, such as whether a parameter has a gradient."""
    loop, found = fork.loops[-1], []
    if not (fork.test and loop.test and loop.target and loop.depth == fork.depth):
        return []
    body, names = question.course.hops[fork.depth].body, program.names_in(fork.test)
    assigned = [program.assignments(body, name) for name in names] if body else []
    own = {*program.names_in(loop.target)} & {*names}
    inside = [b for each in assigned for b in each if b is not loop.node and _within(b, loop.node)]
    over = loops.looped(Scope(question, loop.depth), loop.test) if own and not inside else None
    for item in over.items[:MOST_DECISIONS] if over else ():
        bound = pure.bind(loop.target, item)
        decision = _decide(
            Scope(dataclasses.replace(question, bound={loop: bound}), fork.depth), fork
        )
        named = _loop_variables(loop, bound, question.around)
        found.append(decision._replace(values=(*named, *decision.values)))
    return found


def _within(node: ast.AST, outer: ast.AST) -> bool:
    return program.spans(outer, getattr(node, "lineno", 0))


def _replay(
    question: Question, fork: Fork, key: Iterations
) -> Iterator[tuple[Iterations, Decision]]:
    """The fork's decision in each iteration of the loops that it depends on."""
    try:
        yield key, _decide(Scope(question, fork.depth), fork)
        return
    except NeedsIteration as need:
        loop = need.loop
    while True:
        assert loop.test
        assert loop.target
        try:
            outer = dataclasses.replace(question, loops=loop.loops)
            over = loops.looped(Scope(outer, loop.depth), loop.test)
            break
        except NeedsIteration as need:
            loop = need.loop
    # Where the items are unknown, every iteration gives the same answer.
    known = any(pure.bind(loop.target, item) for item in over.items)
    for number, item in enumerate(over.items if known else over.items[:1]):
        bound = {**question.bound, loop: pure.bind(loop.target, item)}
        inner = (*key, (loop.line, number)) if known else key
        yield from _replay(dataclasses.replace(question, bound=bound), fork, inner)


def _decide(scope: Scope, fork: Fork) -> Decision:
    assert fork.test
    if fork.kind != "for":
        return Decision(scope.truth(fork.test), tuple(dict(_values(scope, fork.test)).items()))
    over = loops.looped(scope, fork.test)
    if over.length is None or type(over.holder) is range:
        parts = over.node.args if isinstance(over.node, ast.Call) else [over.node]
        values = dict(pair for part in parts for pair in _values(scope, part))
        return Decision(over.length, tuple(values.items()))
    return Decision(over.length, ((f"len({ast.unparse(over.node)})", str(over.length)),))


def _values(scope: Scope, node: ast.AST, calls: bool = True) -> Values:
    """The largest parts of an expression that have a value worth showing.

    Of a call that answers yes or no, what it was asked about is shown too.
    """
    if isinstance(node, program.COMPREHENSIONS):
        return _values(scope, node.generators[0].iter)
    if isinstance(node, ast.Lambda):
        return ()
    own: Values = ()
    if isinstance(node, (ast.Name, ast.Attribute, ast.Subscript, *[ast.Call] * calls)):
        with contextlib.suppress(UnknownError):
            value, text = scope.value(node), ast.unparse(node)
            if not (inspect.isroutine(value) or inspect.ismodule(value) or inspect.isclass(value)):
                own = ((text, label(value, scope.limits, text)),)
                if own[0][1].startswith("<"):
                    return _state(scope, value, text) or own
                if not (isinstance(node, ast.Call) and own[0][1] in ("True", "False")):
                    return own
    children = ast.iter_child_nodes(node)
    parts = (pair for child in children for pair in _values(scope, child, calls and not own))
    return (*(pair for pair in parts if not pair[1].startswith("<")), *own)


def _state(scope: Scope, value: Any, text: str) -> Values:
    """The numbers in a small object of the user's, such as the counter of an early stopping."""
    try:
        names = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return ()
    if len(names) > _MOST_ATTRIBUTES or not _is_users(type(value)):
        return ()
    numbers = {name: each for name, each in names.items() if type(each) in (bool, int, float)}
    return tuple((f"{text}.{name}", label(each, scope.limits)) for name, each in numbers.items())


def _is_users(kind: type) -> bool:
    methods = (each for each in vars(kind).values() if inspect.isfunction(each))
    return any(stacks.owner(method.__code__.co_filename) == "user" for method in methods)


def _order(scope: Scope, node: ast.expr) -> tuple[Any, ...]:
    over = loops.looped(scope, node)
    kind = type(over.holder)
    if kind in pure.VIEWS:
        # The keys of a dict say what its values are.
        with contextlib.suppress(UnknownError, AttributeError):
            over = loops.looped(scope, over.node.func.value)  # type: ignore[attr-defined]
            kind = type(over.holder)
    if kind not in (*pure.SETS, *pure.DICTS, list, tuple):
        return ()
    items = [*over.holder][:_MOST_ITEMS]
    if kind in (list, tuple) and not {*map(type, items)} <= {str, torch.nn.Parameter}:
        return ()
    container = "set" if kind in pure.SETS else "dict" if kind in pure.DICTS else "list"
    return container, tuple(_item_label(item, scope.question.around) for item in items)
