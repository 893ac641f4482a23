"""The state of a `FullyShardedDataParallel` model between and within iterations."""

import sys
from typing import Any, NamedTuple

import torch
import torch.distributed as dist


def is_sharded(module: object) -> bool:
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", None)
    # Its constructor may have raised.
    return kind is not None and issubclass(type(module), kind) and "_is_root" in vars(module)


def is_root(module: Any) -> bool:
    """False until its first forward pass."""
    return bool(module._is_root)


def shards(root: Any) -> list[torch.Tensor]:
    """What an optimizer may hold."""
    flat = [handle.flat_param for handle in root._all_handles]
    return [*flat, *(original for each in flat for original in each._params or ())]


class Original(NamedTuple):
    """One of the model's own parameters, of which a flat parameter's shard may hold a stretch."""

    handle: Any
    position: int
    module: torch.nn.Module
    name: str
    shape: tuple[int, ...]

    @property
    def span(self) -> range:
        """The elements of the flattened parameter that this rank has."""
        info = self.handle.flat_param._shard_param_infos[self.position]
        return range(start := info.intra_param_start_idx or 0, start + (info.numel_in_shard or 0))

    @property
    def held(self) -> Any:
        """What an optimizer holds for it."""
        flat = self.handle.flat_param
        return flat._params[self.position] if flat._params else flat

    @property
    def group(self) -> Any:
        """The group that it is sharded over, if any."""
        return self.handle.process_group if self.handle.uses_sharded_strategy else None

    def values(self) -> torch.Tensor:
        flat = self.handle.flat_param
        return self._stretch(getattr(flat, "_local_shard", flat))

    def within(self, like_held: torch.Tensor) -> torch.Tensor:
        """Its part of a gradient or an optimizer's state, which has the shape of `held`."""
        return like_held.reshape(-1) if self.handle.flat_param._params else self._stretch(like_held)

    def _stretch(self, shard: torch.Tensor) -> torch.Tensor:
        start = self.handle.flat_param._shard_param_infos[self.position].offset_in_shard or 0
        return shard.detach()[start : start + len(self.span)]


def originals(module: Any) -> list[Original]:
    """Those that this wrapper has flattened."""
    if not (handle := module._handle):
        return []
    pairs = enumerate(zip(handle.flat_param._param_infos, handle.flat_param._shapes, strict=True))
    return [Original(handle, n, at.module, at.param_name, (*shape,)) for n, (at, shape) in pairs]


def members(module: Any) -> set[int]:
    groups = filter(None, [module.process_group, getattr(module, "_inter_node_pg", None)])
    return {rank for group in groups for rank in dist.get_process_group_ranks(group)}


def phase(root: Any) -> tuple[object, ...]:
    """Empty between iterations."""
    forwards = len(root._exec_order_data.handles_post_forward_order)
    return (forwards,) if forwards else ()


def is_midway(root: Any) -> bool:
    states = [state.training_state for state in root._all_fsdp_states]
    states += [handle._training_state for handle in root._all_handles]
    return root._post_backward_callback_queued or any(state.name != "IDLE" for state in states)


def unreduced(root: Any) -> list[torch.Tensor]:
    """The gradients that a backward pass has put aside."""
    found = [getattr(handle.flat_param, "_saved_grad_shard", None) for handle in root._all_handles]
    return [gradient for gradient in found if gradient is not None]


def accumulators(root: Any) -> list[Any]:
    """The nodes at which the forward passes so far have left the hooks that reduce gradients."""
    hooks = [getattr(h.flat_param, "_post_backward_hook_state", ()) for h in root._all_handles]
    return [node for hook in hooks for node in hook[:-1]]


def reset(root: Any) -> None:
    """Bring the model back from the middle of an iteration."""
    for state in root._all_fsdp_states:
        state.training_state = type(state.training_state).IDLE
    for handle in root._all_handles:
        _reset_handle(handle)
    root._post_backward_callback_queued = False
    root._exec_order_data.handles_post_forward_order.clear()
    root._exec_order_data.current_order_index = 0


def _reset_handle(handle: Any) -> None:
    flat = handle.flat_param
    handle._training_state = type(handle._training_state).IDLE
    handle._ran_pre_backward_hook = handle._prefetched = False
    # A backward pass through an old graph must not read the parameters that are freed below.
    handle._needs_pre_backward_unshard, handle._needs_pre_forward_unshard = True, False
    handle._post_forward_index, flat._post_backward_called = None, False
    if hook := vars(flat).pop("_post_backward_hook_state", None):
        hook[-1].remove()
    gradient, flat.grad = vars(flat).pop("_saved_grad_shard", flat.grad), None
    # FSDP takes a buffer that has memory for one that is filled, also if its all_gather failed.
    handle.reshard(handle.uses_sharded_strategy)
    if handle._uses_param_mixed_precision:
        handle._free_low_precision_sharded_param()
    if gradient is not None and (gradient.shape, gradient.device) == (flat.shape, flat.device):
        flat.grad = gradient.to(flat.dtype)
    if handle._use_orig_params:
        handle._use_sharded_grad_views()
