"""Jobs that move the user's values between a rank and the notebook."""

from __future__ import annotations

import operator
from typing import Any

import torch
import torch.distributed as dist

from rankbook._core import wire
from rankbook._core.protocol import RANK_NAMES
from rankbook._core.text import ranks_label
from rankbook._rank.compat import tensors
from rankbook._rank.compat.models import unwrapping
from rankbook._rank.exchange import exchange


class Missing:
    """The expression's name is not defined on this rank."""


def evaluate(namespace: dict[str, Any], expression: str) -> Any:
    try:
        return eval(expression.strip(), namespace)
    except NameError:
        return Missing


def pull(namespace: dict[str, Any], expression: str) -> wire.Packed | None:
    value = evaluate(namespace, expression)
    if isinstance(value, torch.nn.parallel.DistributedDataParallel):
        raise TypeError(
            f"A DDP model belongs to its process group. Pull `{expression}.module` instead."
        )
    if isinstance(value, torch.nn.Module) and unwrapping.is_parallel(value):
        raise TypeError(
            f"An FSDP2 model belongs to its process group. Use lab.pull({expression!r}, full=True)."
        )
    return None if value is Missing else wire.dumps(value)


def pull_whole(
    namespace: dict[str, Any], expression: str, target: int
) -> wire.Packed | Exception | None:
    """On `target`, the value with its DTensors gathered. Every rank must call this at once."""
    value, found, failure = Missing, list[Any](), None
    try:
        value = evaluate(namespace, expression)
        found = [tensor for tensor in _dtensors(value) if target in _members(tensor)]
    except Exception as error:
        failure = error
    # The gathers go unwatched, so the ranks first make sure that they would match.
    plans = exchange([[_members(t), f"{t.dtype} {t.shape} {t.placements}"] for t in found])
    wanted, rank = plans[target], dist.get_rank()
    odd = [
        peer
        for peer, plan in enumerate(plans)
        if (part := [entry for entry in wanted if peer in entry[0]]) and plan != part
    ]
    gathered = {}
    if not odd and any(rank in members for members, _ in wanted):
        for tensor in found:
            with torch.no_grad():
                whole = tensor.full_tensor().cpu()
            if rank == target:
                gathered[id(tensor)] = whole
    if rank != target:
        return None
    if failure:
        raise failure
    if odd:
        return ValueError(
            f"`{expression}` cannot be gathered: on {ranks_label(odd)} it does not hold the "
            f"DTensors that it holds on rank {target}. Pull it without full=True."
        )
    return None if value is Missing else wire.dumps(value, lambda part: _whole(part, gathered))


def is_dtensor(value: object) -> bool:
    """Asked of the object, because importing DTensor takes a second."""
    return isinstance(value, torch.Tensor) and hasattr(value, "placements")


def _members(tensor: Any) -> list[int]:
    return list(tensor.device_mesh.mesh.flatten().tolist())


def _dtensors(value: Any) -> list[Any]:
    """Those that pickling the value would reach, in that order."""
    found: list[Any] = []

    def note(part: Any) -> Any:
        if not isinstance(part, torch.Tensor):
            return _whole(part, {})
        if is_dtensor(part):
            found.extend(filter(is_dtensor, [part, part.grad if tensors.is_leaf(part) else None]))
        return tuple, ()

    wire.dumps(value, note)
    return found


def _whole(part: Any, gathered: dict[int, torch.Tensor]) -> Any:
    """How to pickle a part that belongs to a process group as one that does not."""
    if isinstance(part, torch.nn.parallel.DistributedDataParallel):
        return operator.getitem, ((part.module,), 0)
    if isinstance(part, torch.nn.Module) and (plain := unwrapping.without_parallelism(part)):
        return object.__new__, plain[:1], plain[1]
    if id(part) not in gathered:
        return None
    whole = gathered[id(part)].detach().requires_grad_(part.requires_grad)
    if isinstance(part, torch.nn.Parameter):
        whole = torch.nn.Parameter(whole, part.requires_grad)
    if tensors.is_leaf(part) and part.grad is not None:
        whole.grad = gathered.get(id(part.grad))
    return operator.getitem, ((whole,), 0)


def push(namespace: dict[str, Any], name: str, data: wire.Packed) -> None:
    names = {key: namespace[key] for key in RANK_NAMES if key in namespace}
    namespace[name] = wire.loads(data, {"device": "cpu"} | names)
