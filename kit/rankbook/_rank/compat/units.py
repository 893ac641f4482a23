"""What a call of DDP's or FSDP2's carries: a bucket of gradients, or a unit's parameters."""

import contextlib
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from rankbook._rank.compat.patches import patch
from rankbook._rank.compat.probes import supports
from rankbook._rank.compat.tensors import hide_from_dynamo

# The attributes in which torch.compile, activation checkpointing and FSDP1 keep what they wrap.
WRAPPED = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_buckets: weakref.WeakKeyDictionary[Any, dict[int, Any]] = weakref.WeakKeyDictionary()
# By reducer: how many forward passes with gradients its model has begun.
forwards: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


class Fsdp2Unit(NamedTuple):
    """What one `fully_shard` call shards."""

    module: torch.nn.Module
    mesh: Any
    # The trainable parameters that bring no gradient to a reduction: number, module and name.
    idle: list[tuple[int, torch.nn.Module, str]]


def fsdp_unit(frame: FrameType) -> Fsdp2Unit | None:
    if not frame.f_code.co_qualname.startswith("FSDPParamGroup."):
        return None
    with contextlib.suppress(AttributeError, KeyError):
        scope = frame.f_locals
        group, idle = scope["self"], []
        if frame.f_code.co_name == "post_backward":
            present = {*map(id, scope["fsdp_params_with_grad"])}
            idle = [
                (number, each._module_info.module, each._module_info.param_name)
                for number, each in enumerate(group.fsdp_params)
                if id(each) not in present and each.sharded_param.requires_grad
            ]
        return Fsdp2Unit(group.modules[0], group.mesh_info.mesh, idle)
    return None


def age(module: torch.nn.Module) -> int:
    """How many modules have been sharded since this one."""
    states = sys.modules.get("torch.distributed._composable_state")
    newest_first = list(getattr(states, "_module_state_mapping", ()))[::-1]
    return newest_first.index(module) if module in newest_first else -1


def watch_buckets(describe: Callable[[list[torch.Tensor]], Any]) -> None:
    """`describe` gets each bucket's parameters whenever a DDP model has laid its buckets out."""
    if not supports("buckets"):
        return
    reducer_class: Any = dist.Reducer
    rebuild = reducer_class._rebuild_buckets

    def rebuilding(reducer: Any) -> Any:
        forwards[reducer] = forwards.get(reducer, 0) + 1
        if (rebuilt := rebuild(reducer)) or reducer not in _buckets:
            _buckets[reducer] = {at.data_ptr(): describe(held) for at, held in layout(reducer)}
        return rebuilt

    hide_from_dynamo(rebuilding)
    patch("torch.distributed.Reducer", "_rebuild_buckets", rebuilding)


def buffers(reducer: Any) -> list[torch.Tensor]:
    """The buckets of a DDP model, which C++ holds out of the collector's sight."""
    return [buffer for buffer, _ in layout(reducer)] if reducer and supports("buckets") else []


def layout(reducer: Any) -> list[tuple[torch.Tensor, list[torch.Tensor]]]:
    """The reducer shows its buckets only by making zeros like each, which is not let happen."""
    from rankbook._rank.compat.modes import NoZeros

    # A sparse gradient's bucket has no buffer to be like.
    with contextlib.suppress(RuntimeError), NoZeros() as mode:
        buckets = reducer._get_zeros_like_grad_buckets()
        return [(at, each.parameters()) for at, each in zip(mode.originals, buckets, strict=True)]
    return []


def have_buckets() -> bool:
    return bool(_buckets)


def bucket(buffer: torch.Tensor) -> Any:
    """What `describe` made of the bucket that lies in `buffer`, if any."""
    address = 0 if buffer.is_sparse else buffer.data_ptr()
    return next((own[address] for own in _buckets.values() if address in own), None)
