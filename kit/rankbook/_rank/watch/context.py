"""Finds a call's place in the user's program: its module, phase and mesh dimension."""

import functools
import itertools
import sys
from collections import deque
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.weak import WeakIdKeyDictionary

from rankbook._core.protocol import Group
from rankbook._core.records import Call, Unit, Via
from rankbook._rank import stacks
from rankbook._rank.compat import autograd, compiled, functions, meshes, tensors, units
from rankbook._rank.compat.dispatcher import Request
from rankbook._rank.compat.patches import patch
from rankbook._rank.watch import modules
from rankbook._rank.watch.modules import Name

_units: WeakKeyDictionary[torch.nn.Module, tuple[Name | None, Unit]] = WeakKeyDictionary()
# By tensor: the stage that is about to send or receive it, the phase, and the microbatch.
_messages: Any = WeakIdKeyDictionary()
_owners: Any = WeakIdKeyDictionary()


def install() -> None:
    autograd.mark_functions(modules.running)
    meshes.watch()
    units.watch_buckets(_describe_bucket)
    construct = dist.P2POp.__init__

    @functools.wraps(construct)
    def noting(message: Any, *args: Any, **kwargs: Any) -> None:
        construct(message, *args, **kwargs)
        for caller in itertools.islice(stacks.walk(sys._getframe(1)), 2):
            if found := functions.STAGE_METHODS.get(caller.f_code.co_name):
                scope = caller.f_locals
                if stage := getattr(scope.get("self"), "submod", None):
                    _messages[message.tensor] = modules.name_of(stage), found[0], scope[found[1]]

    patch("torch.distributed.P2POp", "__init__", noting)


def forget() -> None:
    modules.forget()
    stacks.forget()
    compiled.forget()
    _units.clear()
    _owners.clear()


# The module, phase, mesh dimension and microbatch, a bucket's parameters, and FSDP2's unit with
# the numbers of its parameters that have no gradient. A plain tuple is the quickest to make.
Place = tuple[
    Name | None, str | None, str | None, int | None, tuple[str, ...], Unit | None, tuple[int, ...]
]


def apply(call: Call, group: Group, where: Place) -> None:
    name, call.phase, mesh_dim, call._microbatch, call.parameters, call._unit, idle = where
    call.mesh_dim = meshes.made_for(group) or mesh_dim
    if name:
        call.module, call._model = name
    if idle:
        call._signature += f" without {list(idle)}"


def locate(
    request: Request,
    via: Via,
    stack: stacks.CachedStack,
    kept: list[FrameType],
    group: Group,
    tensor: Any,
) -> Place:
    """`stack` and `kept` are what `stacks.read` gave for the call, and `tensor` is its first."""
    op, handle = request.operator.op, request.group
    name = None if stack.module is None else modules.running(kept[stack.module])
    phase, unit, staged, microbatch, carried = stack.phase, None, None, None, None
    parameters: tuple[str, ...] = ()
    idle: tuple[int, ...] = ()
    for at in stack.units:
        unit = unit or units.fsdp_unit(kept[at])
    if op in ("send", "recv") and _messages.data:
        staged = _messages.pop(tensor, None)
    if unit:
        name, carried, idle = _of_unit(unit)
    elif staged:
        name, phase, microbatch = staged
    if via.backward or tensors.backward_pass() >= 0:
        phase = "backward"
        if not name:
            name, parameters = _of_backward(via, request.caller, tensor)
    elif via.stage == "gradient":
        phase = "backward"
    elif unit and not phase:
        # A pipeline's schedule gathers and reduces between the passes.
        phase = "forward" if op == "all_gather" else "backward"
    if stack.graph is not None and not unit:
        route = compiled.route(kept[stack.graph], stacks.walk(kept[stack.graph]))
        name = modules.traced(name, route) if route else name
    mesh_dim = None
    if meshes.names(handle.group_name) and meshes.made_for(group) is None:
        mesh = unit.mesh if unit else None
        on_mesh = unit or staged or group.name != "default"
        if on_mesh or (mesh := _asked_for(via, stack, kept, handle)):
            known = mesh if isinstance(mesh, DeviceMesh) else None
            mesh_dim = meshes.dimension(handle.group_name, known)
    return name, phase, mesh_dim, microbatch, parameters, carried, idle


def _of_unit(unit: units.Fsdp2Unit) -> tuple[Name | None, Unit, tuple[int, ...]]:
    if (found := _units.get(unit.module)) is None:
        name = modules.name_of(unit.module)
        found = _units[unit.module] = name, Unit(str(name), units.age(unit.module), ())
    if not unit.idle:
        return *found, ()
    idle = {
        number: f"{owner.module}.{key}".lstrip(".") if (owner := modules.name_of(module)) else key
        for number, module, key in unit.idle
    }
    return found[0], found[1]._replace(idle=tuple(idle.values())), tuple(idle)


def _describe_bucket(parameters: list[torch.Tensor]) -> tuple[Name | None, tuple[str, ...]]:
    """The innermost module that holds them all, and their names."""
    found = [*filter(None, modules.owners(parameters))]
    if not found:
        return None, ()
    levels = map(set, zip(*(name.module.split(".") for name, _ in found), strict=False))
    common = [level.pop() for level in itertools.takewhile(lambda level: len(level) == 1, levels)]
    return Name(".".join(common), found[0][0].model), tuple(key for _, key in found)


def _of_backward(
    via: Via, frame: FrameType | None, tensor: Any
) -> tuple[Name | None, tuple[str, ...]]:
    name, parameters = _of_bucket(frame, tensor) if units.have_buckets() else (None, ())
    # DDP's map of the used parameters belongs to none of them.
    if name or (via.library == "DDP" and getattr(tensor, "dtype", None) is torch.int32):
        return name, parameters
    return _of_gradient(autograd.current_node()), parameters


def _of_bucket(frame: FrameType | None, tensor: Any) -> tuple[Name | None, tuple[str, ...]]:
    found = tensor is not None and units.bucket(tensor)
    # A communication hook may send a copy. DDP requires its argument to have this name.
    for caller in () if found else stacks.walk(frame):
        if found or caller.f_code.co_name == functions.BACKWARD:
            break
        if "bucket" in caller.f_code.co_varnames[:3]:
            given = caller.f_locals.get("bucket")
            found = isinstance(given, dist.GradBucket) and units.bucket(given.buffer())
    return found or (None, ())


def _of_gradient(node: Any) -> Name | None:
    """The module that applied the node's `autograd.Function`, or else the nearest parameter's."""
    nearby = deque(filter(None, [node]))
    for _ in range(12):
        if not nearby:
            break
        node = nearby.popleft()
        if hasattr(node, "rankbook_mark"):
            mark: Name | None = node.rankbook_mark
            return mark
        if isinstance(parameter := getattr(node, "variable", None), torch.nn.Parameter):
            if parameter not in _owners:
                _owners[parameter] = modules.owners([parameter])[0]
            return next(iter(_owners[parameter] or ()), None)
        nearby += [following for following, _ in node.next_functions if following]
    return None


def _asked_for(
    via: Via, stack: stacks.CachedStack, kept: list[FrameType], handle: dist.ProcessGroup
) -> object:
    """The mesh, or just True, if a call is on the default group because a mesh uses that."""
    if via.library == "DDP":
        return meshes.serves_ddp()
    for at in stack.functional:
        given = kept[at].f_locals.get("group")
        if isinstance(mesh := given[0] if isinstance(given, tuple) else given, DeviceMesh):
            return mesh
    if via.library in ("DTensor", "FSDP"):
        return True
    if stack.arguments is None:
        return not stack.in_c10d
    scope = kept[stack.arguments].f_locals
    return id(handle) in map(id, (*scope.get("args", ()), *scope.get("kwargs", {}).values()))
