"""The state of an FSDP2 model between and within iterations."""

import sys
from typing import Any

import torch
import torch.distributed as dist

# In FSDP2's states, contexts and parameter groups: what only an iteration under way holds.
_UNDER_WAY = (
    *("iter_forward_root", "all_gather_state", "reduce_scatter_state", "reduce_scatter_states"),
    *("post_forward_order", "post_backward_final_callback_queued", "_modules_to_run_forward"),
    *("_all_gather_result", "_all_reduce_state", "_partial_reduce_output", "_post_forward_indices"),
)


def is_sharded(module: object) -> bool:
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    return kind is not None and issubclass(type(module), kind)


def is_root(module: Any) -> bool:
    """False until its first forward pass."""
    return bool(module._get_fsdp_state()._is_root)


def holds_shards(module: Any) -> bool:
    """Whether the parameters that this module manages are sharded at the moment."""
    return any(group.is_sharded for group in _param_groups(module._get_fsdp_state()))


def _states(root: Any) -> list[Any]:
    return list(root._get_fsdp_state()._state_ctx.all_states)


def _groups(root: Any) -> list[Any]:
    return [group for state in _states(root) for group in _param_groups(state)]


def _parameters(root: Any) -> list[Any]:
    return [parameter for group in _groups(root) for parameter in group.fsdp_params]


def shards(root: Any) -> list[torch.Tensor]:
    """What an optimizer holds. The modules themselves may hold the gathered parameters."""
    return [parameter.sharded_param for parameter in _parameters(root)]


def members(module: Any) -> set[int]:
    state = module._get_fsdp_state()
    meshes = [group.mesh_info.mesh for group in _param_groups(state)]
    return {rank for mesh in meshes for rank in mesh.mesh.flatten().tolist()}


def phase(root: Any) -> tuple[object, ...]:
    """Empty between iterations."""
    gathered = tuple(at for at, group in enumerate(_groups(root)) if not group.is_sharded)
    forwards = len(root._get_fsdp_state()._comm_ctx.post_forward_order)
    return (gathered, forwards) if gathered or forwards else ()


def is_midway(root: Any) -> bool:
    groups, context = _groups(root), root._get_fsdp_state()._state_ctx
    return (
        context.post_backward_final_callback_queued
        or any(part._training_state.name != "IDLE" for part in (*_states(root), *groups))
        or any(group._all_gather_result is not None for group in groups)
    )


def unreduced(root: Any) -> list[torch.Tensor]:
    """The gradients that wait for a reduce_scatter."""
    found = []
    for parameter in _parameters(root):
        found.append(getattr(parameter, "unsharded_accumulated_grad", None))
        found.append(getattr(getattr(parameter, "_unsharded_param", None), "grad", None))
    return [gradient for gradient in found if gradient is not None]


def reset(root: Any) -> None:
    """Bring the model back from the middle of an iteration."""
    # torch 2.16's reset drops these.
    gradients = [shard.grad for shard in shards(root)]
    for group in _groups(root):
        # torch's reset would wait for it, on a group that may have been aborted.
        if (result := group._all_gather_result) and isinstance(result.all_gather_work, dist.Work):
            group._all_gather_result = result._replace(all_gather_work=None)
    if hasattr(root, "reset_iter_state"):
        root.reset_iter_state()
    else:
        for state in _states(root):
            _forget_iteration(state, _param_groups(state))
    for parameter in _parameters(root):
        if "unsharded_accumulated_grad" in vars(parameter):
            parameter.unsharded_accumulated_grad = None
        if hasattr(parameter, "_unsharded_param"):
            parameter._unsharded_param.grad = None
    for shard, gradient in zip(shards(root), gradients, strict=True):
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
