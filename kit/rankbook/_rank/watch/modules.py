"""The names that modules and parameters have in the user's model.

Nothing hooks a module's call. A model is found on the stack, or among the user's variables, when a
name is first wanted.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from rankbook._rank import stacks
from rankbook._rank.compat import functions, units

_BOUNDS = {functions.MODULE_CALL, functions.BACKWARD}


class Name(NamedTuple):
    # As `named_modules` has it, less the wrappers: "" is the model itself.
    module: str
    # The variable that holds the model, or else its class.
    model: str


# None for a module that is no part of the model that calls it.
_names: WeakKeyDictionary[Module, Name | None] = WeakKeyDictionary()
# Told of each model as it is found.
listeners: list[Callable[[Module], None]] = []


def forget() -> None:
    """Between cells, a module may become part of another model."""
    _names.clear()
    traced.cache_clear()


def named(
    root: Module, prefix: str = "", above: tuple[int, ...] = ()
) -> Iterator[tuple[str, Module]]:
    """A module may refer back to one of those `above` it."""
    yield prefix, root
    above += (id(root),)
    for key, child in root.named_children():
        wrapped = key in units.WRAPPED or isinstance(root, DistributedDataParallel)
        if id(child) not in above:
            yield from named(child, prefix if wrapped else f"{prefix}.{key}".lstrip("."), above)


def nameable(value: object) -> bool:
    """A module that is a dataclass may have no hash. torch can call it, but not list its parts."""
    return issubclass(type(value), Module) and type(value).__hash__ is not None


def named_parameters(root: Module) -> Iterator[tuple[str, torch.Tensor]]:
    for prefix, module in named(root):
        yield from module.named_parameters(prefix, recurse=False)


def name_of(module: Module) -> Name | None:
    try:
        return _names[module]
    except KeyError:
        _learn([module, *_running(sys._getframe())])
        return _names.get(module)


def running(frame: FrameType | None) -> Name | None:
    """The innermost module that is being called."""
    # The innermost one nearly always has a name already, and this runs for every call.
    frame = stacks.enclosing(frame, _BOUNDS)
    if frame is None or frame.f_code.co_name == functions.BACKWARD:
        return None
    if nameable(module := frame.f_locals["self"]) and (name := _names.get(module)):
        return name
    for module in _running(frame):
        if name := name_of(module):
            return name
    return None


@functools.cache
def traced(compiled: Name | None, route: tuple[str, ...]) -> Name | None:
    """The module at a route of dynamo's, in the code of the module `compiled` or of a function."""
    root, *keys = route
    if compiled and root in ("self", "fn"):  # One of torch's own modules is traced as `fn`.
        start = compiled
    else:
        start = Name("", root)
        _learn([*_variables()], apart=True)
    path = ".".join(key for key in (start.module, *keys) if key and key not in units.WRAPPED)
    return name if (name := Name(path, start.model)) in _names.values() else compiled


def owners(parameters: list[torch.Tensor]) -> list[tuple[Name, str] | None]:
    """For each parameter, the module that holds it and its own full name."""
    _learn([*_running(sys._getframe())])
    _learn([*_variables()], apart=True)
    known = {
        id(parameter): (name, key)
        for module, name in reversed(list(_names.items()))
        if name
        for key, parameter in module.named_parameters(name.module, recurse=False)
    }
    return [known.get(id(parameter)) for parameter in parameters]


def _running(frame: FrameType | None) -> Iterator[Module]:
    for caller in stacks.walk(frame):
        if (function := caller.f_code.co_name) == functions.BACKWARD:
            return
        if function == functions.MODULE_CALL and nameable(module := caller.f_locals["self"]):
            yield module


def _variables() -> dict[Module, str]:
    """Reading a function's locals would keep a copy of them, and so its tensors, alive."""
    scopes = [frame.f_globals for frame in stacks.user_frames(sys._getframe(1))]
    items = [item for scope in {id(s): s for s in scopes}.values() for item in list(scope.items())]
    return {value: name for name, value in reversed(items) if nameable(value)}


def _learn(modules: list[Module], apart: bool = False) -> None:
    """Unless they are `apart`, each of `modules` is called by the next."""
    variables = _variables()
    parts = {model: {*model.modules()} for model in variables}
    called = False
    for module in reversed(modules):
        if module not in _names:
            holders = [model for model, own in parts.items() if module in own]
            root = max(holders, key=lambda model: len(parts[model]), default=module)
            # A temporary loss module, or the graph that torch.compile made, is no model.
            passing = isinstance(module, torch.fx.GraphModule) or called
            if not holders and passing and next(module.parameters(), None) is None:
                _names[module] = None
            else:
                _adopt(root, variables.get(root))
        called = not apart


def _adopt(root: Module, variable: str | None) -> None:
    found = list(named(root))
    model = variable or type([module for name, module in found if not name][-1]).__name__
    for name, module in found:
        if not _names.get(module):
            _names[module] = Name(name, model)
    for listener in listeners:
        listener(root)
