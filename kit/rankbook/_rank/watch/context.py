"""Places a call in the user's program: its module, phase and mesh dimension."""

import functools
import itertools
import sys
import weakref
from collections import deque
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.weak import WeakIdKeyDictionary

from rankbook._core.protocol import Group
from rankbook._core.records import Call, Unit, Via
from rankbook._rank import stacks
from rankbook._rank.compat import autograd, compiled, meshes, tensors, units
from rankbook._rank.compat.patches import patch
from rankbook._rank.watch import modules
from rankbook._rank.watch.modules import Name

_OPTIMIZER = torch.optim.Optimizer.profile_hook_step.__code__.co_filename
_CLIPPING = ("clip_grad_norm_", "_get_total_norm")
# Only frames of these names are looked at. torch's decorators call theirs "wrapper", and
# inductor calls a graph "call".
_TELLING = {autograd.MODULE_CALL, autograd.BACKWARD, "forward", "call", "wrapper", "<module>"}
_TELLING |= {*_CLIPPING, *units.FSDP_METHODS}
_STAGE_METHODS = {
    f"get_{short}_{op}_ops": (phase, f"{short}_chunk_id")
    for short, phase in (("fwd", "forward"), ("bwd", "backward"))
    for op in ("send", "recv")
}

_ages: weakref.WeakKeyDictionary[torch.nn.Module, int] = weakref.WeakKeyDictionary()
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
        for caller in (inner := sys._getframe(1), inner.f_back or inner):
            if found := _STAGE_METHODS.get(caller.f_code.co_name):
                scope = caller.f_locals
                if stage := getattr(scope.get("self"), "submod", None):
                    _messages[message.tensor] = modules.name_of(stage), found[0], scope[found[1]]

    patch("torch.distributed.P2POp", "__init__", noting)


def forget() -> None:
    modules.forget()
    compiled.forget()
    _ages.clear()
    _owners.clear()


# The module, phase, mesh dimension and microbatch, a bucket's parameters, and FSDP2's unit with
# the numbers of its parameters that have no gradient. A plain tuple is the quickest to make.
Place = tuple[
    Name | None, str | None, str | None, int | None, tuple[str, ...], Unit | None, tuple[int, ...]
]


def place(
    call: Call, frame: FrameType, handle: dist.ProcessGroup, group: Group, tensor: Any
) -> None:
    apply(call, locate(call.op, call._via, frame, handle, group, tensor))


def apply(call: Call, where: Place) -> None:
    name, call.phase, call.mesh_dim, call._microbatch, call.parameters, call._unit, idle = where
    if name:
        call.module, call._model = name
    if idle:
        call._signature += f" without {list(idle)}"


def locate(
    op: str, via: Via, frame: FrameType | None, handle: dist.ProcessGroup, group: Group, tensor: Any
) -> Place:
    """`frame` is any inside the call, and `tensor` its first."""
    name, phase, unit, graph = _on_stack(frame)
    staged = _messages.pop(tensor, None) if op in ("send", "recv") and _messages else None
    microbatch, carried = None, None
    parameters: tuple[str, ...] = ()
    idle: tuple[int, ...] = ()
    if unit:
        name, carried, idle = _carry_unit(unit)
    elif staged:
        name, phase, microbatch = staged
    if via.backward or tensors.backward_pass() >= 0:
        phase = "backward"
        if not name:
            name, parameters = _carry_bucket(frame, tensor)
        name = name or _of_gradient(autograd.current_node())
    elif via.stage == "gradient":
        phase = "backward"
    elif unit and not phase:
        # A pipeline's schedule gathers and reduces between the passes.
        phase = "forward" if op == "all_gather" else "backward"
    if graph and not unit and (route := compiled.route(graph)):
        name = modules.traced(name, route)
    mesh_dim = meshes.made_for(group)
    if mesh_dim is None and meshes.exist():
        mesh = unit.mesh if unit else None
        if unit or staged or group.name != "default" or (mesh := _asked_for(via, frame, handle)):
            known = mesh if isinstance(mesh, DeviceMesh) else None
            mesh_dim = meshes.dimension(handle.group_name, known)
    return name, phase, mesh_dim, microbatch, parameters, carried, idle


def _on_stack(
    frame: FrameType | None,
) -> tuple[Name | None, str | None, units.Unit | None, FrameType | None]:
    """The module, phase and FSDP unit, and the frame of a graph that torch.compile made."""
    phase = unit = graph = None
    while frame is not None:
        code = frame.f_code
        if (function := code.co_name) in _TELLING:
            if function in ("<module>", autograd.BACKWARD):
                break
            if function == autograd.MODULE_CALL:
                return modules.running(frame), phase or "forward", unit, graph
            if not graph and compiled.is_graph(code.co_filename):
                graph = frame
            if function == "forward":
                phase = phase or "forward"
            elif function in units.FSDP_METHODS:
                unit = unit or units.fsdp_unit(frame)
            elif function in _CLIPPING or code.co_filename == _OPTIMIZER:
                phase = phase or "optimizer"
        frame = frame.f_back
    return None, phase, unit, graph


def _carry_unit(unit: units.Unit) -> tuple[Name | None, Unit, tuple[int, ...]]:
    name = modules.name_of(unit.module)
    if unit.module not in _ages:
        _ages[unit.module] = units.age(unit.module)
    idle = {
        number: f"{owner.module}.{key}".lstrip(".") if (owner := modules.name_of(module)) else key
        for number, module, key in unit.idle
    }
    return name, Unit(str(name), _ages[unit.module], tuple(idle.values())), tuple(idle)


def _describe_bucket(parameters: list[torch.Tensor]) -> tuple[Name | None, tuple[str, ...]]:
    """The innermost module that holds them all, and their names."""
    found = [*filter(None, modules.owners(parameters))]
    if not found:
        return None, ()
    levels = map(set, zip(*(name.module.split(".") for name, _ in found), strict=False))
    common = [level.pop() for level in itertools.takewhile(lambda level: len(level) == 1, levels)]
    return Name(".".join(common), found[0][0].model), tuple(key for _, key in found)


def _carry_bucket(frame: FrameType | None, tensor: Any) -> tuple[Name | None, tuple[str, ...]]:
    found = tensor is not None and units.bucket(tensor)
    # A communication hook may send a copy. DDP requires its argument to have this name.
    while not found and frame is not None:
        if "bucket" in frame.f_code.co_varnames[:3]:
            given = frame.f_locals.get("bucket")
            found = isinstance(given, dist.GradBucket) and units.bucket(given.buffer())
        frame = frame.f_back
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


def _asked_for(via: Via, frame: FrameType | None, handle: dist.ProcessGroup) -> object:
    """The mesh, or just True, if a call is on the default group because a mesh uses that."""
    if via.library == "DDP":
        return meshes.serves_ddp()
    implied = False
    while frame is not None and (part := stacks.owner(frame.f_code.co_filename)) != "user":
        if part == "functional" and "group" in frame.f_code.co_varnames:
            given = frame.f_locals.get("group")
            mesh = given[0] if isinstance(given, tuple) else given
            if isinstance(mesh, DeviceMesh):
                return mesh
        elif part == "plumbing" and frame.f_code.co_name == "wrapper":
            scope = frame.f_locals
            given = [*scope.get("args", ()), *scope.get("kwargs", {}).values()]
            implied = not any(value is handle for value in given)
        elif part == "c10d":
            implied = True
        frame = frame.f_back
    return not implied or via.library in ("DTensor", "FSDP")
