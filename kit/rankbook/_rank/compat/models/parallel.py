"""DDP's communication hooks."""

from typing import Any

import torch

from rankbook._rank.compat.patches import patch
from rankbook._rank.compat.probes import supports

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


def averages_elsewhere(model: torch.nn.parallel.DistributedDataParallel) -> bool:
    """Local SGD lets replicas drift on purpose."""
    hooks = getattr(model, "_comm_hooks", ())
    return any("localsgd" in type(state).__name__.lower() for _, state in hooks)
