"""A module as it was before DDP, FSDP2 or tensor parallelism took it over."""

import copy
from typing import Any

import torch

_DISTRIBUTED = "torch.distributed."


def is_parallel(module: torch.nn.Module) -> bool:
    return _plain_class(module) is not type(module)


def is_compiled(module: torch.nn.Module) -> bool:
    return type(module).__name__ == "OptimizedModule"


def children(module: torch.nn.Module) -> dict[str, Any] | None:
    """By name, with none of the user's code run. None if its constructor raised early."""
    found: dict[str, Any] | None = object.__getattribute__(module, "__dict__").get("_modules")
    return found


def without_parallelism(module: torch.nn.Module) -> tuple[type, dict[str, Any]] | None:
    """Its own class, and its attributes without the hooks and states that hold process groups.

    None if it has none of those.
    """
    state, changed = {}, is_parallel(module)
    for name, value in vars(module).items():
        if name.endswith("_hooks") and isinstance(value, dict):
            state[name] = hooks = copy.copy(value)
            for key in [key for key, hook in hooks.items() if _is_torchs(hook)]:
                del hooks[key]
                changed = True
        elif not name.startswith("__composable_api"):
            state[name] = value
    return (_plain_class(module), state) if changed else None


def _plain_class(module: torch.nn.Module) -> type:
    """`fully_shard` gives a module a class of its own making, with the user's as its last base."""
    kind = type(module)
    while any(base.__name__ == "FSDPModule" for base in kind.__mro__[1:]):
        kind = kind.__bases__[-1]
    return kind


def _is_torchs(hook: Any) -> bool:
    function = getattr(hook, "hook", getattr(hook, "func", hook))
    return str(getattr(function, "__module__", "")).startswith(_DISTRIBUTED)
