"""Works out the value of an expression without running any code that could have an effect.

Operators and calls are applied only to Python's own types and to small arrays and CPU tensors.
A property or a function is not called: its source is interpreted by the same rules.
"""

import abc
import ast
import builtins
import collections
import contextlib
import enum
import functools
import inspect
import itertools
import linecache
import math
import operator
import os
import time
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from rankbook._core import source
from rankbook._core.protocol import Frame
from rankbook._diagnose.paths import program
from rankbook._rank.compat import tensors

MOST_ITEMS = 100_000
_MOST_CALLS = 12
ABSENT: Any = object()
SCALARS = (type(None), bool, int, float, str, bytes, range, slice, torch.dtype, torch.device)
SEQUENCES = (list, tuple, torch.Size, collections.deque)
SETS = (set, frozenset)
DICTS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)
VIEWS = tuple(
    type(getattr(kind(), view)()) for kind in DICTS[:2] for view in ("keys", "values", "items")
)
CONTAINERS: tuple[Any, ...] = (*SEQUENCES, *SETS, *DICTS, *VIEWS)
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.USub: operator.neg,
    ast.Invert: operator.invert,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_READS = {
    *("item", "tolist", "sum", "mean", "max", "min", "any", "all", "abs", "norm", "unique"),
    *("isnan", "isinf", "isfinite", "nonzero", "count_nonzero", "eq", "ne", "gt", "lt", "ge", "le"),
    *("float", "long", "int", "bool", "detach", "cpu", "flatten", "split", "chunk", "unbind"),
}
_SIZES = {"numel", "nelement", "size", "dim", "shape", "ndim", "dtype", "device", "requires_grad"}
_TEXT = {"startswith", "endswith", "lower", "upper", "strip", "split", "count", "index"}
_FUNCTIONS = {
    *(abs, all, any, bool, divmod, float, int, max, min, range, round, sorted, str, sum),
    *(set, frozenset, math.ceil, math.floor, math.isnan, math.isinf, math.isfinite),
    *(getattr(module, name) for module in (torch, np) for name in _READS & {*dir(module)}),
} - {torch.float, torch.long, torch.int, torch.bool}
_LISTINGS = [
    getattr(torch.nn.Module, f"{prefix}{parts}")
    for prefix in ("", "named_")
    for parts in ("parameters", "buffers", "modules", "children")
]
_GROUP_FUNCTIONS = dist.get_rank, dist.get_world_size, dist.is_initialized, dist.is_available
# Properties that only look a number up, but by way of objects that they build. By package.
_GETTERS = {
    "accelerate": {
        *("is_main_process", "is_local_main_process", "is_last_process", "num_processes"),
        *("process_index", "local_process_index", "sync_gradients"),
    },
    "lightning": {"is_global_zero", "global_rank", "local_rank", "world_size"},
}
_GETTERS["pytorch_lightning"] = _GETTERS["lightning"]


class UnknownError(Exception):
    """The value cannot be had safely, or at all."""


class Limits:
    """What all evaluations for one request share."""

    def __init__(self, seconds: float, reads_tensors: bool) -> None:
        self.deadline, self.reads_tensors = time.monotonic() + seconds, reads_tensors

    def are_spent(self) -> bool:
        return time.monotonic() > self.deadline

    def is_plain(self, value: Any, depth: int = 3) -> bool:
        """Whether operators on it run none of the program's code, and end soon."""
        kind = type(value)
        if kind in SCALARS or issubclass(kind, np.number | np.bool_):
            return kind is not range or len(value) <= MOST_ITEMS
        if kind in CONTAINERS:
            items = value.items() if kind in DICTS else value
            small = depth > 0 and len(value) <= MOST_ITEMS
            return small and all(self.is_plain(item, depth - 1) for item in items)
        if kind is np.ndarray:
            return bool(value.size <= MOST_ITEMS and value.dtype != object)
        if kind in (torch.Tensor, torch.nn.Parameter):
            here = value.is_cpu and value.layout == torch.strided and tensors.has_storage(value)
            held = here and value.untyped_storage().nbytes() >= min(value.numel(), 1)
            return self.reads_tensors and held and value.numel() <= MOST_ITEMS
        return issubclass(kind, enum.Enum) and inspect.isfunction(kind.__eq__) is False


class Evaluator:
    """A subclass says what names mean."""

    def __init__(self, limits: Limits, calls: int = 0) -> None:
        self.limits, self.calls = limits, calls

    def name(self, name: str) -> Any:
        raise NotImplementedError

    def check_attribute(self, owner: Any, name: str, value: Any) -> None:
        """May refuse an attribute that the expression itself names."""

    def value(self, node: ast.AST) -> Any:
        if self.limits.are_spent():
            raise UnknownError
        try:
            with tensors.unobserved():
                return self._value(node)
        except UnknownError:
            raise
        except Exception as error:
            raise UnknownError from error

    def truth(self, node: ast.expr) -> bool | None:
        """None if unknown. One false part decides an `and`, whatever its other parts are."""
        match node:
            case ast.BoolOp(op, parts):
                decisive, unsure = isinstance(op, ast.Or), False
                for part in parts:
                    if (found := self.truth(part)) is decisive:
                        return decisive
                    unsure = unsure or found is None
                return None if unsure else not decisive
            case ast.UnaryOp(ast.Not(), part):
                return None if (found := self.truth(part)) is None else not found
        with contextlib.suppress(UnknownError):
            return bool(self.value(ast.Call(ast.Constant(bool), [node], [])))  # type: ignore[arg-type]
        return None

    def _value(self, node: ast.AST) -> Any:  # noqa: C901
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self.name(name)
            case ast.Attribute(left, name):
                found = self.attribute(owner := self.value(left), name)
                self.check_attribute(owner, name, found)
                return found
            case ast.Subscript(left, key):
                return self.item(self.value(left), self.value(key))
            case ast.Slice(lower, upper, step):
                return slice(*(part and self.value(part) for part in (lower, upper, step)))
            case ast.Tuple(parts) | ast.List(parts):
                return (tuple if isinstance(node, ast.Tuple) else list)(map(self.value, parts))
            case ast.Set(parts):
                return self._apply(set, [*map(self.value, parts)])
            case ast.IfExp(test, one, other):
                return self.value(one if self._holds(self.value(test)) else other)
            case ast.BoolOp(op, parts):
                for part in parts[:-1]:
                    if self._holds(found := self.value(part)) is isinstance(op, ast.Or):
                        return found
                return self.value(parts[-1])
            case ast.UnaryOp(ast.Not(), part):
                return not self._holds(self.value(part))
            case ast.UnaryOp(op, part):
                return self._apply(_OPERATORS[type(op)], self.value(part))
            case ast.BinOp(left, op, right):
                pair = self.value(left), self.value(right)
                if isinstance(op, ast.Mult) and {*map(type, pair)} & {str, bytes, *SEQUENCES}:
                    self._apply(
                        len, range(math.prod(v if type(v) is int else len(v) for v in pair))
                    )
                return self._apply(_OPERATORS[type(op)], *pair)
            case ast.Compare(left, ops, rights):
                values = itertools.pairwise(map(self.value, [left, *rights]))
                results = [self._compare(op, *two) for op, two in zip(ops, values, strict=True)]
                return results[0] if len(results) == 1 else all(results)
            case ast.ListComp(part, [loop]) | ast.GeneratorExp(part, [loop]):
                inner = (_Iteration(self, bind(loop.target, i)) for i in self._items(loop.iter))
                chosen = (s for s in inner if all(s._holds(s.value(test)) for test in loop.ifs))
                return [scope.value(part) for scope in chosen]
            case ast.Call(function, args, keywords):
                given = {each.arg: self.value(each.value) for each in keywords if each.arg}
                if len(given) == len(keywords):
                    return self.call(self.value(function), [*map(self.value, args)], given)
        raise UnknownError

    def _items(self, node: ast.expr) -> Iterable[Any]:
        over = self.value(node)
        return self._apply(list, over) if type(over) is torch.Tensor else items_of(over)

    def _apply(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if "out" in kwargs or not all(map(self.limits.is_plain, [*args, *kwargs.values()])):
            raise UnknownError
        return function(*args, **kwargs)

    def _holds(self, value: Any) -> bool:
        if type(value) in (*SCALARS, *CONTAINERS) or self.limits.is_plain(value):
            return bool(value)
        if _special(value, "__bool__") is not ABSENT:
            return bool(self.call(_special(value, "__bool__"), [value], {}))
        return _special(value, "__len__") is ABSENT or self.length(value) > 0

    def _compare(self, op: ast.cmpop, left: Any, right: Any) -> Any:
        if isinstance(op, ast.Is | ast.IsNot):
            return (left is right) is isinstance(op, ast.Is)
        if isinstance(op, ast.In | ast.NotIn):
            keyed = _is_dict(right) or right is os.environ
            found = self._apply(operator.contains, [*_mapping(right)] if keyed else right, left)
            return found is isinstance(op, ast.In)
        return self._apply(_OPERATORS[type(op)], left, right)

    def attribute(self, owner: Any, name: str) -> Any:
        kind = type(owner)
        if issubclass(kind, torch.Tensor | np.ndarray) and name in {*_SIZES, "grad"}:
            base = torch.Tensor if issubclass(kind, torch.Tensor) else np.ndarray
            return inspect.getattr_static(base, name).__get__(owner)
        found = inspect.getattr_static(owner, name, ABSENT)
        if found is ABSENT:
            return _registered(owner, name)
        if issubclass(kind, type | types.ModuleType) or found is not _special(owner, name):
            return found.__func__ if type(found) is staticmethod else found
        if type(found) is property:
            package = getattr(found.fget, "__module__", "").partition(".")[0]
            if name in _GETTERS.get(package, ()):
                return found.__get__(owner)
            return self.call(found.fget, [owner], {})
        if type(found) in _BINDING:
            return found.__get__(owner, kind)
        if hasattr(type(found), "__get__"):
            raise UnknownError
        return found

    def item(self, owner: Any, key: Any) -> Any:
        if not self.limits.is_plain(key):
            raise UnknownError
        if _is_dict(owner) or owner is os.environ:
            return _mapping(owner)[key]
        return owner[key] if type(owner) in SEQUENCES else self._apply(operator.getitem, owner, key)

    def length(self, value: Any) -> int:
        if type(value) in (*CONTAINERS, str, bytes, range, np.ndarray):
            return len(value)
        if issubclass(type(value), torch.Tensor):
            return int(self.attribute(value, "shape")[0])
        method = _special(value, "__len__")
        if method in (dict.__len__, list.__len__, tuple.__len__, set.__len__):
            return int(method(value))
        return operator.index(self.call(method, [value], {}))

    def call(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        kind = type(function)
        if kind is types.MethodType:
            if function.__self__ is os.environ and function.__name__ == "get":
                return self._apply(os.getenv, *args)
            if function.__func__ in _LISTINGS:
                return [*self._apply(function, *args, **kwargs)]
            return self.call(function.__func__, [function.__self__, *args], kwargs)
        if (helper := self._helpers().get(id(function))) and not kwargs:
            return helper(*args)
        if any(function is each for each in _GROUP_FUNCTIONS):
            groups = (type(None), dist.ProcessGroup, int)
            if all(type(given) in groups for given in [*args, *kwargs.values()]):
                return function(*args, **kwargs)
        if id(function) in map(id, _FUNCTIONS) or function is os.getenv:
            return self._apply(function, *args, **kwargs)
        if kind is types.BuiltinMethodType:
            return self._method(function, args, kwargs)
        if kind is types.FunctionType and self.calls < _MOST_CALLS:
            if (name := function.__name__) in _READS and id(function) == id(
                vars(torch.Tensor).get(name)
            ):
                return self._apply(function, *args, **kwargs)
            return _Interpreter(self, function, args, kwargs).result()
        raise UnknownError

    def _helpers(self) -> dict[int, Callable[..., Any]]:
        """Builtins that may be given any object."""
        helpers: dict[Any, Callable[..., Any]] = {
            len: self.length,
            bool: self._holds,
            list: lambda value: [*items_of(value)],
            tuple: lambda value: (*items_of(value),),
            getattr: self._getattr,
            hasattr: lambda owner, name: self._getattr(owner, name, ABSENT) is not ABSENT,
            isinstance: _is_instance,
        }
        return {id(function): helper for function, helper in helpers.items()}

    def _getattr(self, owner: Any, name: str, *default: Any) -> Any:
        answers = _special(owner, "__getattr__") not in (ABSENT, torch.nn.Module.__getattr__)
        if default and not answers and inspect.getattr_static(owner, name, ABSENT) is ABSENT:
            with contextlib.suppress(UnknownError):
                return _registered(owner, name)
            found = default[0]
        else:
            found = self.attribute(owner, name)
        self.check_attribute(owner, name, found)
        return found

    def _method(self, method: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        owner, name = method.__self__, method.__name__
        harmless = issubclass(type(owner), torch.Tensor) and name in _SIZES
        harmless |= _is_dict(owner) and name in ("keys", "values", "items", "get")
        if harmless or (name in _READS | _TEXT and self.limits.is_plain(owner)):
            return self._apply(method, *args, **kwargs)
        raise UnknownError


_BINDING = (
    *(types.FunctionType, types.MethodDescriptorType, types.MemberDescriptorType),
    # The last is the class of a named tuple's fields.
    *(staticmethod, classmethod, type(Frame.file)),
)


class _Iteration(Evaluator):
    """One turn of a comprehension."""

    def __init__(self, outer: Evaluator, variables: dict[str, Any]) -> None:
        super().__init__(outer.limits, outer.calls)
        if not variables:
            raise UnknownError
        self.outer, self.variables = outer, variables

    def name(self, name: str) -> Any:
        return self.variables[name] if name in self.variables else self.outer.name(name)

    def check_attribute(self, owner: Any, name: str, value: Any) -> None:
        self.outer.check_attribute(owner, name, value)


class _Interpreter(Evaluator):
    """One call of a function that only assigns locals, branches and returns."""

    def __init__(
        self, caller: Evaluator, function: Any, args: list[Any], kwargs: dict[str, Any]
    ) -> None:
        super().__init__(caller.limits, caller.calls + 1)
        self.function, self.caller = function, caller
        bound = inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
        bound.apply_defaults()
        self.locals = enclosed(function) | bound.arguments

    def name(self, name: str) -> Any:
        if name in self.locals:
            return self.locals[name]
        if name in self.function.__code__.co_varnames:
            raise UnknownError
        self.caller.check_attribute(None, name, found := look_up(self.function.__globals__, name))
        return found

    def check_attribute(self, owner: Any, name: str, value: Any) -> None:
        self.caller.check_attribute(None, name, value)

    def result(self) -> Any:
        found = self._run(_statements(self.function.__code__))
        return None if found is ABSENT else found

    def _run(self, statements: list[ast.stmt]) -> Any:
        for statement in statements:
            match statement:
                case ast.Return(value):
                    return value and self.value(value)
                case ast.If(test, body, orelse):
                    block = body if self._holds(self.value(test)) else orelse
                    if (found := self._run(block)) is not ABSENT:
                        return found
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                    self.locals[name] = value and self.value(value)
                case ast.Expr(ast.Constant()) | ast.Pass() | ast.Assert():
                    pass
                case _:
                    raise UnknownError
        return ABSENT


@functools.lru_cache(maxsize=256)
def _statements(code: types.CodeType) -> list[ast.stmt]:
    lines = inspect.getblock(linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :])
    tree = source.parse("if 1:\n" * lines[0][0].isspace() + "".join(lines))
    for node in ast.walk(tree) if tree and not code.co_flags & inspect.CO_GENERATOR else ():
        if isinstance(node, program.FUNCTIONS) and node.name == code.co_name:
            return node.body
    raise UnknownError


def look_up(names: dict[str, Any], name: str) -> Any:
    if (found := names.get(name, vars(builtins).get(name, ABSENT))) is ABSENT:
        raise UnknownError
    return found


def enclosed(function: types.FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            found[name] = cell.cell_contents
    return found


def bind(target: ast.expr, item: Any) -> dict[str, Any]:
    """The variables of a loop's target, for one item."""
    match target:
        case ast.Name(name) if item is not ABSENT:
            return {name: item}
        case ast.Tuple(parts) | ast.List(parts) if type(item) in (tuple, list):
            pairs = zip(parts, item, strict=False) if len(parts) == len(item) else ()
            return {name: v for part, each in pairs for name, v in bind(part, each).items()}
    return {}


def items_of(value: Any) -> Iterable[Any]:
    """For what can be gone through without using it up."""
    kind = type(value)
    if kind in (*CONTAINERS, str, range, np.ndarray) and len(value) <= MOST_ITEMS:
        return list(value)
    if kind in (torch.nn.ModuleList, torch.nn.Sequential):
        return list(value)
    raise UnknownError


def _special(value: Any, name: str) -> Any:
    """An attribute as the value's class has it."""
    found = (vars(kind)[name] for kind in type.mro(type(value)) if name in vars(kind))
    return next(found, ABSENT)


def _registered(owner: Any, name: str) -> Any:
    """What `__getattr__` would find on a module, or on a dict with attributes."""
    if issubclass(type(owner), torch.nn.Module):
        with contextlib.suppress(AttributeError):
            return torch.nn.Module.__getattr__(owner, name)
    elif _is_dict(owner) and dict.__contains__(owner, name):
        return dict.__getitem__(owner, name)
    raise UnknownError


def _is_dict(value: Any) -> bool:
    return issubclass(type(value), dict)


def _mapping(value: Any) -> dict[Any, Any]:
    """A plain copy, since a look-up in a defaultdict would add the key."""
    return dict(os.environ) if value is os.environ else dict(dict.items(value))


def _is_instance(value: Any, kinds: Any) -> bool:
    wanted = kinds if type(kinds) is tuple else (kinds,)
    if any(kind in type.mro(type(value)) for kind in wanted):
        return True
    if any(type(kind) is abc.ABCMeta or not issubclass(type(kind), type) for kind in wanted):
        raise UnknownError
    return False
