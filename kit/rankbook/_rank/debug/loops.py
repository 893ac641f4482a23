"""What a loop runs over, and how far a rank has come in it, without advancing anything."""

import ast
import contextlib
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from rankbook._diagnose.paths import program
from rankbook._rank.compat import tensors
from rankbook._rank.debug import pure
from rankbook._rank.debug.caught import Address
from rankbook._rank.debug.pure import ABSENT, Evaluator, UnknownError, bind

# How many items are looked at, of a loop that may be longer.
MOST_ITERATIONS = 2000
_PROGRESS_BARS = ("tqdm", "track")


class Looped(NamedTuple):
    # The first items, with ABSENT for each that is unknown.
    items: list[Any]
    length: int | None
    # What holds them, and the expression for that.
    holder: Any
    node: ast.expr


def looped(scope: Evaluator, node: ast.expr) -> Looped:
    with contextlib.suppress(UnknownError, TypeError):
        match node:
            case ast.Call(ast.Name("enumerate"), [over, *rest], keywords):
                inner = looped(scope, over)
                first = sum(map(scope.value, [*rest, *(each.value for each in keywords)]))
                return inner._replace(items=[*enumerate(inner.items, first)])
            case ast.Call(ast.Name("zip"), [_, *_] as parts):
                each = [looped(scope, part) for part in parts]
                shortest = min(each, key=lambda part: -1 if part.length is None else part.length)
                return shortest._replace(items=[*zip(*(p.items for p in each), strict=False)])
            case ast.Call(ast.Name("reversed"), [over]):
                inner = looped(scope, over)
                whole = inner.length == len(inner.items)
                return inner._replace(items=inner.items[::-1] if whole else [ABSENT] * 2000)
            case ast.Call(_, [over, *_]) if program.callee(node) in _PROGRESS_BARS:
                return looped(scope, over)
            case ast.Call(ast.Name("list" | "tuple" | "iter"), [over]):
                return looped(scope, over)
            case ast.Call(ast.Name("sorted"), [over]):
                with contextlib.suppress(UnknownError):
                    return _over(scope, scope.value(node), over)
                inner = looped(scope, over)
                return inner._replace(items=[ABSENT] * len(inner.items), holder=None)
        return _over(scope, scope.value(node), node)
    return Looped([ABSENT] * MOST_ITERATIONS, None, None, node)


def _over(scope: Evaluator, holder: Any, node: ast.expr) -> Looped:
    if issubclass(type(holder), getattr(sys.modules.get("tqdm"), "tqdm", ())):
        holder = scope.attribute(holder, "iterable")
    try:
        length = scope.length(holder)
    except Exception as error:
        raise UnknownError from error
    items = [ABSENT] * min(length, MOST_ITERATIONS)
    if type(holder) is range:
        items = [*holder[:MOST_ITERATIONS]]
    elif type(holder) is torch.Tensor and scope.limits.is_plain(holder):
        with tensors.unobserved():
            items = [*holder[:MOST_ITERATIONS]]
    else:
        with contextlib.suppress(UnknownError):
            items = [*pure.items_of(holder)][:MOST_ITERATIONS]
    return Looped(items, length, holder, node)


def position(target: ast.expr, items: list[Any], variables: Mapping[str, Any]) -> int | None:
    """The one iteration in which the loop's variables have these values."""
    bound = [bind(target, item) for item in items]
    for name in program.names_in(target):
        if name in variables:
            now = variables[name]
            fitting = [n for n, own in enumerate(bound) if name in own and _same(own[name], now)]
            if len(fitting) == 1:
                return fitting[0]
    return None


def counted(
    loop: ast.While, body: program.Body, line: int, variables: Mapping[str, Any]
) -> tuple[str, int | None] | None:
    """A `while` loop's counter, and the iteration that it shows for a rank that is at `line`."""
    for step in loop.body:
        match step:
            case ast.AugAssign(ast.Name(name), ast.Add(), ast.Constant(1)):
                if type(now := variables.get(name)) is not int:
                    continue
                nodes = program.own_nodes(loop)
                skips = any(isinstance(n, ast.Continue) and n.lineno < step.lineno for n in nodes)
                match program.assignments(body, name):
                    case [ast.Assign(_, ast.Constant(int(first))), _] if not skips:
                        return name, now - first - (step.lineno < line)
                return name, None
    return None


def _same(item: Any, now: Any) -> bool:
    if type(now) is Address:
        return now == Address(id(item), type(item))
    if type(item) is type(now) is torch.Tensor and tensors.has_storage(item):
        # `split` makes new views of the same memory.
        return tensors.has_storage(now) and item.data_ptr() == now.data_ptr()
    return item is now or (type(item) is type(now) and type(now) in (int, str) and item == now)
