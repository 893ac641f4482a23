"""The values of the names on a route, also in a function that this rank has left or never entered.

Such a function's parameters follow from the line that calls it, and a local from its assignment.
"""

import ast
import contextlib
import inspect
import sys
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from rankbook._core.protocol import Frame
from rankbook._diagnose.paths import program
from rankbook._diagnose.paths.changes import RANK, LaterWrites
from rankbook._diagnose.paths.forks import Course, Fork
from rankbook._rank import stacks
from rankbook._rank.debug import pure
from rankbook._rank.debug.pure import ABSENT, Evaluator, Limits, UnknownError
from rankbook._rank.watch import modules

_MOST_STEPS = 8
_DATA: tuple[type, ...] = (*pure.SCALARS, *pure.CONTAINERS, torch.Tensor)
# Libraries' classes whose attributes only the program sets.
_PASSIVE = ("argparse", "types", "builtins", "collections", "torch")


class NeedsIteration(BaseException):
    """The value depends on the variables of a loop, and is to be worked out for each iteration."""

    def __init__(self, loop: Fork) -> None:
        self.loop = loop


@dataclass
class LiveFrame:
    frame: Frame
    locals: Mapping[str, Any]
    globals: dict[str, Any]


@dataclass
class Surroundings:
    """What a rank still has at the stop."""

    limits: Limits
    stack: Sequence[LiveFrame]
    namespace: dict[str, Any]
    # A script's `main()`, after it has returned.
    returned: Sequence[LiveFrame] = ()
    # As in `Trail`, from all ranks.
    classes: Mapping[tuple[str, str, str], str] = field(default_factory=dict)

    def live(self, frames: Sequence[Frame]) -> LiveFrame | None:
        """The running call of the last of `frames`, if the same lines have led to it."""
        *callers, last = frames
        for depth, each in enumerate(self.stack):
            above = [outer.frame for outer in self.stack[max(depth - len(callers), 0) : depth]]
            if each.frame[::2] == last[::2] and above == callers:
                return each
        return next((each for each in self.returned if each.frame[::2] == last[::2]), None)

    def globals_of(self, file: str) -> dict[str, Any]:
        frames = (each for each in (*self.stack, *self.returned) if each.frame.file == file)
        return next((each.globals for each in frames), None) or self._loaded.get(
            file, self.namespace
        )

    @cached_property
    def _loaded(self) -> dict[str, dict[str, Any]]:
        """By file. Asked for an attribute in the usual way, a lazy module would load itself."""
        loaded = (m for m in list(sys.modules.values()) if issubclass(type(m), types.ModuleType))
        scopes = (object.__getattribute__(module, "__dict__") for module in loaded)
        return {file: names for names in scopes if type(file := names.get("__file__")) is str}

    @cached_property
    def parts(self) -> dict[int, str]:
        """By id, the names of the modules and parameters in the models that variables hold."""
        scopes = [self.namespace, *(s for each in self.stack for s in (each.globals, each.locals))]
        models = {each for scope in scopes for each in [*scope.values()] if modules.nameable(each)}
        found: dict[int, str] = {}
        for model in sorted(models, key=lambda model: len([*model.modules()])):
            found |= {id(part): f"<module {name}>" for name, part in modules.named(model) if name}
            found |= {id(p): f"<parameter {name}>" for name, p in modules.named_parameters(model)}
        return found

    def instance(self, kind: str) -> Any:
        """The one object of a class among the variables, and among what those hold."""
        scopes = [self.namespace, *(each.locals for each in (*self.stack, *self.returned))]
        values = [value for scope in scopes for value in list(scope.values())]
        for _ in range(3):
            found = {id(value): value for value in values if class_name(value) == kind}
            if len(found) == 1:
                return found.popitem()[1]
            values = [] if found else [part for v in values[:2000] for part in _parts(v)]
        raise UnknownError


def class_name(value: Any) -> str:
    """Empty for data, of which a rank has many objects."""
    kind = type(value)
    if kind.__module__ in ("builtins", "numpy") or issubclass(kind, torch.Tensor | dict):
        return ""
    return f"{kind.__module__}.{kind.__qualname__}"


def _parts(value: Any) -> list[Any]:
    if issubclass(type(value), torch.nn.Module):
        return [*vars(value).values(), *torch.nn.Module.children(value)]
    if type(value) in (list, tuple):
        return [*value[:16]]
    with contextlib.suppress(AttributeError):
        return [*object.__getattribute__(value, "__dict__").values()] if class_name(value) else []
    return []


@dataclass
class Question:
    """One evaluation on a route."""

    around: Surroundings
    course: Course
    # The loops that the expression is in.
    loops: Sequence[Fork]
    # If given, only values that these cannot have changed are used.
    changes: LaterWrites | None = None
    # The variables of loops, in the iteration at issue.
    bound: Mapping[Fork, Mapping[str, Any]] = field(default_factory=dict)


class Scope(Evaluator):
    """The names of one frame of a route."""

    def __init__(self, question: Question, depth: int, steps: int = 0) -> None:
        super().__init__(question.around.limits)
        self.question, self.depth, self.steps = question, depth, steps
        self.hop = question.course.hops[depth]
        self.live = question.around.live([hop.frame for hop in question.course.hops[: depth + 1]])
        if steps > _MOST_STEPS:
            raise UnknownError

    def _scope(self, depth: int) -> "Scope":
        return Scope(self.question, depth, self.steps + 1)

    def name(self, name: str) -> Any:
        found, changes = self._name(name), self.question.changes
        if found is ABSENT or (changes and changes.alters(name) and _is_data(found)):
            raise UnknownError
        return found

    def _name(self, name: str) -> Any:
        question, body = self.question, self.hop.body
        for loop in reversed(question.loops):
            if loop.depth == self.depth and loop.target and name in program.names_in(loop.target):
                rebound = body and sum(
                    binding is not loop.node and program.spans(loop.node, binding.lineno)  # type: ignore[attr-defined]
                    for binding in program.assignments(body, name)
                )
                if loop in question.bound:
                    return ABSENT if rebound else question.bound[loop].get(name, ABSENT)
                if question.changes:
                    raise NeedsIteration(loop)
                return self._held().get(name, ABSENT)
        if body is None:
            raise UnknownError
        bindings, given = program.assignments(body, name), name in program.parameters(body)
        if not (bindings or given or isinstance(body, ast.Module)):
            return self._outer(name)
        held, changes = self._held().get(name, ABSENT), question.changes
        settled = not changes or not (changes.rebinds(body, name) or self.depth >= changes.repeats)
        if held is not ABSENT and (settled or (given and not bindings and class_name(held))):
            return held
        match bindings:
            case [] if given:
                return self._argument(name)
            case []:
                return pure.look_up(self._globals(), name)
            case [ast.Assign(_, value) | ast.AnnAssign(_, _, value)] if value and not given:
                return self._scope(self.depth).value(value)
        raise UnknownError

    def _held(self) -> Mapping[str, Any]:
        if self.live:
            return self.live.locals
        return self._globals() if isinstance(self.hop.body, ast.Module) else {}

    def _globals(self) -> dict[str, Any]:
        return (
            self.live.globals if self.live else self.question.around.globals_of(self.hop.frame[0])
        )

    def _outer(self, name: str) -> Any:
        """A name of an enclosing function's, a global or a builtin."""
        hops, body = self.question.course.hops, self.hop.body
        assert body
        for owner in program.read(self.hop.frame.file).ancestors(body):
            if not isinstance(owner, program.FUNCTIONS):
                continue
            if program.assignments(owner, name) or name in program.parameters(owner):
                if outer := [n for n in range(self.depth) if hops[n].body is owner]:
                    return self._scope(outer[-1]).name(name)
                return (self._held() or pure.enclosed(self._function()[0])).get(name, ABSENT)
        if self.depth and isinstance(hops[0].body, ast.Module):
            top = self._scope(0)
            if top._globals() is self._globals():
                return top.name(name)
        return pure.look_up(self._globals(), name)

    def _function(self) -> tuple[types.FunctionType, list[Any]]:
        """What the frame before calls here, and the `self` that it passes."""
        call = self.question.course.hops[self.depth - 1].node if self.depth else None
        if not isinstance(call, ast.Call):
            raise UnknownError
        target, wanted = self._scope(self.depth - 1).value(call.func), self.hop.frame
        if isinstance(target, torch.nn.parallel.DistributedDataParallel):
            target = target.module
        if wanted.function in ("forward", "__call__") and not inspect.isroutine(target):
            target = self.attribute(target, wanted.function)
        first = [target.__self__] if type(target) is types.MethodType else []
        function = target.__func__ if first else target
        while type(function) is types.FunctionType:
            if (function.__code__.co_filename, function.__code__.co_name) == wanted[::2][:2]:
                return function, first
            function = vars(function).get("__wrapped__")
        raise UnknownError

    def calls_namesake(self) -> bool:
        """Whether the frame before calls another function of this name, such as `torch.save`."""
        call = self.question.course.hops[self.depth - 1].node if self.depth else None
        if self.live or not isinstance(call, ast.Call):
            return False
        try:
            target = self._scope(self.depth - 1).value(call.func)
        except UnknownError:
            return False
        with contextlib.suppress(UnknownError):
            return not self._function()
        return inspect.isroutine(target) and target.__name__ == self.hop.frame.function

    def _argument(self, name: str) -> Any:
        frame = self.hop.frame
        try:
            function, first = self._function()
        except UnknownError:
            if kind := self.question.around.classes.get((frame.file, frame.function, name)):
                return self.question.around.instance(kind)
            raise
        call: Any = self.question.course.hops[self.depth - 1].node
        if any(isinstance(each, ast.Starred) for each in call.args):
            raise UnknownError
        signature = inspect.signature(function, follow_wrapped=False)
        bound = signature.bind(*first, *call.args, **{k.arg: k.value for k in call.keywords})
        bound.apply_defaults()
        given = bound.arguments[name]
        if signature.parameters[name].kind.name.startswith("VAR"):
            raise UnknownError
        return self._scope(self.depth - 1).value(given) if isinstance(given, ast.expr) else given

    def check_attribute(self, owner: Any, name: str, value: Any) -> None:
        if not (changes := self.question.changes) or not _is_data(value):
            return
        if changes.alters(name) or name in ("grad", "training"):
            raise UnknownError
        # A library changes its own objects where no source here shows it.
        module = type(owner).__module__
        file = getattr(sys.modules.get(module), "__file__", None)
        foreign = file and stacks.owner(file) != "user" and module.split(".")[0] not in _PASSIVE
        if foreign and type(value) in (int, float, bool) and not RANK.search(name):
            raise UnknownError


def _is_data(value: Any) -> bool:
    return issubclass(type(value), _DATA)
