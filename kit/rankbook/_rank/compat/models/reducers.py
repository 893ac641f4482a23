"""DDP's reducer: what state it is in, and giving a model a new one.

torch's own `_reset_state` will not do. It keeps the layout of the buckets, which some ranks may
have rebuilt and others not, and what a static graph has counted of its first backward pass.
"""

from typing import Any

import torch
import torch.distributed as dist

from rankbook._rank.compat import units
from rankbook._rank.compat.probes import supports

# PowerSGD keeps these by bucket, so it cannot compress until the buckets have their last layout.
_BY_BUCKET = ("error_dict", "p_memory_dict", "q_memory_dict")
_PASSES_TO_LAST_LAYOUT = 2
# The modules whose communication hooks also make the optimizer's step, bucket by bucket.
_STEPPING = ("optimizer_overlap_hooks", "ddp_zero_hook")


def is_built(model: Any) -> bool:
    """False if its constructor raised."""
    return "_comm_hooks" in vars(model)


def progress(model: Any) -> tuple[object, ...]:
    """What changes with a forward pass, or with the start of a static graph's first backward."""
    return (
        units.forwards.get(model.reducer, 0) if hasattr(model, "reducer") else 0,
        getattr(model, "_static_graph_delay_allreduce_enqueued", False),
        model.require_forward_param_sync,
    )


def phase(model: Any) -> tuple[object, ...]:
    """What must be the same on every member for their next calls to mean the same."""
    numbers = {id(parameter): at for at, parameter in enumerate(model.parameters())}
    layout = units.layout(model.reducer) if hasattr(model, "reducer") else []
    buckets = tuple(tuple(numbers.get(id(each)) for each in held) for _, held in layout)
    rebuilt = getattr(model, "_has_rebuilt_buckets", False)
    return *progress(model), buckets, rebuilt, joins(model), iteration(model)


def joins(model: Any) -> bool:
    """Whether the model has been used with uneven inputs."""
    return bool(model._join_config.enable)


def replicated(model: Any) -> dict[str, torch.Tensor]:
    """The parameters that DDP keeps equal."""
    delayed = {*map(id, getattr(model, "_delay_all_reduce_params", ()))}
    return {
        name: parameter
        for name, parameter in model.module.named_parameters()
        if name not in model.parameters_to_ignore or id(parameter) in delayed
    }


def _counting_states(model: Any) -> list[Any]:
    """Those of PowerSGD and of local SGD, which change their method at some iteration."""
    states = [state for _, state in getattr(model, "_comm_hooks", ())]
    return [state for state in states if isinstance(getattr(state, "iter", None), int)]


def iteration(model: Any) -> int:
    return min((state.iter for state in _counting_states(model)), default=0)


def compresses(model: Any) -> bool:
    """Whether PowerSGD has anything to lose."""
    states = _counting_states(model)
    return any(getattr(state, name, None) for state in states for name in _BY_BUCKET)


def renew(model: Any, agreed_iteration: int) -> list[torch.Tensor]:
    """Make the model as it was when just wrapped, with no call. Returns what it reduces."""
    if not supports("DDP repair"):
        raise NotImplementedError("this torch cannot reset a DDP model")
    if not hasattr(model, "reducer"):  # Every parameter's all_reduce is delayed.
        return []
    distributed: Any = dist
    # A copy of a model has the list of its hooks, but no hook.
    hook_name = model._get_ddp_logging_data().get("comm_hook", "")
    parameters, sparse = model._build_params_for_reducer()
    names = model._build_debug_param_to_name_mapping(parameters)
    model._remove_autograd_hooks()
    if any(
        str(getattr(hook, "__module__", "")).endswith(_STEPPING) for hook, _ in model._comm_hooks
    ):
        raise NotImplementedError("its communication hook may have made a part of a step")
    model._ddp_init_helper(parameters, sparse, names, model.static_graph)
    model._has_rebuilt_buckets, model.require_forward_param_sync = False, True
    model._join_config = model._join_config.construct_disabled_join_config()
    if model.static_graph:
        model._static_graph_delay_allreduce_enqueued = False
        model.reducer._set_static_graph()
        model.logger._set_static_graph()
    builtin = {str(kind): kind for kind in distributed.BuiltinCommHookType.__members__.values()}
    if hook_name in builtin:
        model._register_builtin_comm_hook(builtin[hook_name])
    elif hook_name:
        hook, state = model._comm_hooks.pop()
        model.register_comm_hook(state, hook)
    if model.mixed_precision is not None:
        model.reducer._set_mixed_precision_param_dtype(model.mixed_precision.param_dtype)
    for state in _counting_states(model):
        state.iter = agreed_iteration
        if hasattr(state, "start_powerSGD_iter"):
            _restart_power_sgd(state)
    return list(parameters)


def _restart_power_sgd(state: Any) -> None:
    state.iter = min(state.iter, max(state.start_powerSGD_iter - _PASSES_TO_LAST_LAYOUT, 0))
    for name in _BY_BUCKET:
        getattr(state, name).clear()
    # The ranks must draw the same projections, and some may have drawn more than others.
    state.rng.seed(state.iter)
