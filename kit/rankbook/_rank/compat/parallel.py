"""The insides of DDP and FSDP2 models."""

import sys
from typing import Any

import torch

from rankbook._rank.compat.patches import patch
from rankbook._rank.compat.probes import supports

# In FSDP2's states, contexts and parameter groups: what only an iteration under way holds.
_UNDER_WAY = (
    *("iter_forward_root", "all_gather_state", "reduce_scatter_state", "reduce_scatter_states"),
    *("post_forward_order", "post_backward_final_callback_queued", "_modules_to_run_forward"),
    *("_all_gather_result", "_all_reduce_state", "_partial_reduce_output", "_post_forward_indices"),
)
_builtin_hooks: list[object] = []


def watch_builtin_hooks() -> None:
    if not supports("DDP's own hooks"):
        return
    distributed: Any = torch.distributed
    register = distributed._register_builtin_comm_hook

    def noting(reducer: Any, kind: Any) -> None:
        _builtin_hooks.append(kind)
        register(reducer, kind)

    patch("torch.distributed", "_register_builtin_comm_hook", noting)


def takes_python_futures() -> bool:
    """DDP's reducer does, but not the compression hook that torch has in C++."""
    return not _builtin_hooks


def reset_ddp(model: torch.nn.parallel.DistributedDataParallel) -> None:
    if supports("DDP repair"):
        model._update_process_group(model.process_group)


def has_run_backward(model: torch.nn.parallel.DistributedDataParallel) -> bool:
    """Only kept up for a model with a static graph."""
    return bool(getattr(model, "_static_graph_delay_allreduce_enqueued", False))


def averages_elsewhere(model: torch.nn.parallel.DistributedDataParallel) -> bool:
    """Local SGD lets replicas drift on purpose."""
    hooks = getattr(model, "_comm_hooks", ())
    return any("localsgd" in type(state).__name__.lower() for _, state in hooks)


def reset_fsdp() -> bool:
    """Bring every FSDP2 model back from the middle of an iteration. False if that cannot be done.

    These names belong to instances, which no probe can see beforehand.
    """
    try:
        if "torch.distributed.fsdp" in sys.modules:
            _reset_fsdp()
    except (AttributeError, ImportError):
        return False
    return True


def _reset_fsdp() -> None:
    from torch.distributed._composable_state import _module_state_mapping
    from torch.distributed.fsdp import FSDPModule

    modules: list[Any] = [m for m in _module_state_mapping if isinstance(m, FSDPModule)]
    shards = [
        parameter.sharded_param
        for module in modules
        for group in _param_groups(module._get_fsdp_state())
        for parameter in group.fsdp_params
    ]
    # torch 2.16's reset drops these, even from a model that had no part in the failed cell.
    gradients = [shard.grad for shard in shards]
    for module in modules:
        state = module._get_fsdp_state()
        groups = _param_groups(state)
        if not hasattr(module, "reset_iter_state"):
            _forget_iteration(state, groups)
        elif state._is_root:
            module.reset_iter_state()
        for group in groups:
            for parameter in group.fsdp_params:
                if "unsharded_accumulated_grad" in vars(parameter):
                    parameter.unsharded_accumulated_grad = None
                if hasattr(parameter, "_unsharded_param"):
                    parameter._unsharded_param.grad = None
    for shard, gradient in zip(shards, gradients, strict=True):
        if shard.grad is not gradient:
            shard.grad = gradient


def _param_groups(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [*filter(None, [state._fsdp_param_group])]


def _forget_iteration(state: Any, groups: list[Any]) -> None:
    """For torch before 2.13, which has no `reset_iter_state`."""
    # Other streams may still use the buffers that are dropped here.
    state._device_handle.synchronize()
    for part in (state, state._state_ctx, state._comm_ctx, *groups):
        for name in vars(part).keys() & _UNDER_WAY:
            kind = type(getattr(part, name))
            setattr(part, name, kind() if kind in (bool, list, set) else None)
    for part in (state, *groups):
        part._training_state = type(part._training_state).IDLE
    for group in groups:
        group.reshard()
