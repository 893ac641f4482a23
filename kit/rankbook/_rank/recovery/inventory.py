"""Finds a rank's models, optimizers and schedules, and what a cell would call them.

It looks through the whole heap, which is quick enough after a failure and too slow for every cell.
"""

import contextlib
import gc
import types
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LRScheduler

from rankbook._rank.compat.models import pipelines, reducers, unwrapping

# How far the search for names goes: in steps from a variable, in objects, and in each container.
DEPTH, OBJECTS, ITEMS = 4, 20_000, 256
_CLOSED = type, types.ModuleType, types.FunctionType, torch.Tensor


class Inventory(NamedTuple):
    modules: list[Any]
    ddp: list[Any]
    schedules: list[Any]
    optimizers: list[Any]
    schedulers: list[Any]
    scalers: list[Any]
    # By id: an expression, such as `trainer.optimizers[0]`.
    names: dict[int, str]

    def name(self, value: object) -> str:
        return self.names.get(id(value), "")


def take(namespace: dict[str, Any], lent: Sequence[str] = ()) -> Inventory:
    """`lent` are the variables that come from stopped frames, outermost first."""
    schedule = pipelines.schedule_class()
    bases = torch.nn.Module, torch.optim.Optimizer, LRScheduler, torch.amp.GradScaler, schedule
    kinds = {kind for base in bases if base for kind in _subclasses(base)}
    # A name should mean the same on every rank, and the ranks stop in different frames. The
    # variables that IPython keeps, such as `_`, come last.
    own = [name for name in namespace if name not in lent and name.isidentifier()]
    hidden = [name for name in own if name.startswith("_")]
    tiers = [name for name in own if name not in hidden], *([name] for name in lent), hidden
    named, seen = dict[str, Any](), {id(namespace)}
    for tier in tiers:
        named |= _named({name: namespace.get(name) for name in tier}, kinds, seen)
    # The collector does not list what the user's `gc.freeze()` has put aside.
    alive = [*(value for value in gc.get_objects() if type(value) in kinds), *named.values()]
    found = list({id(value): value for value in alive}.values())

    def of(base: type | None) -> list[Any]:
        return [value for value in found if base and isinstance(value, base)]

    # An object whose constructor raised is kept alive by the traceback.
    return Inventory(
        [module for module in of(torch.nn.Module) if unwrapping.children(module) is not None],
        [model for model in of(DistributedDataParallel) if reducers.is_built(model)],
        [each for each in of(schedule) if pipelines.stages(each)],
        [each for each in of(torch.optim.Optimizer) if _has_parameters(each)],
        [each for each in of(LRScheduler) if {"optimizer", "last_epoch"} <= vars(each).keys()],
        of(torch.amp.GradScaler),
        {id(value): name for name, value in named.items()},
    )


def _has_parameters(value: object) -> bool:
    """Whether it is an optimizer, and does not just stand in for one, as Accelerate's does."""
    return issubclass(type(value), torch.optim.Optimizer) and "param_groups" in vars(value)


def _subclasses(base: type) -> Iterator[type]:
    yield base
    kinds: list[type] = type.__subclasses__(base)
    for kind in kinds:
        yield from _subclasses(kind)


def _named(variables: dict[str, Any], kinds: set[type], seen: set[int]) -> dict[str, Any]:
    waiting = deque((name, value, 0) for name, value in variables.items())
    named, most = dict[str, Any](), len(seen) + OBJECTS
    while waiting and len(seen) < most:
        name, value, depth = waiting.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if type(value) in kinds:
            named[name] = value
        if depth < DEPTH and not (issubclass(type(value), _CLOSED) or _has_parameters(value)):
            waiting += [(name + way, part, depth + 1) for way, part in _parts(value)]
    return named


def _parts(value: Any) -> list[tuple[str, Any]]:
    """None of the user's code is run."""
    if type(value) in (list, tuple):
        return [(f"[{at}]", item) for at, item in enumerate(value[:ITEMS])]
    if type(value) is dict:
        items = list(islice(value.items(), ITEMS))
        return [(f"[{key!r}]", item) for key, item in items if type(key) in (str, int)]
    with contextlib.suppress(AttributeError, TypeError):
        own = dict(object.__getattribute__(value, "__dict__"))
        if issubclass(type(value), torch.nn.Module):
            children = unwrapping.children(value)
            own = {key: item for key, item in own.items() if item is not children} | (
                children or {}
            )
        return [(f".{key}", item) for key, item in own.items() if str(key).isidentifier()]
    return []
