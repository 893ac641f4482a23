"""What shows where a thread is in a model's forward or backward pass."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from rankbook._rank.compat.patches import patch
from rankbook._rank.compat.probes import supports
from rankbook._rank.compat.tensors import hide_from_dynamo

# The functions that call a module, and that enter autograd's engine.
MODULE_CALL, BACKWARD = "_wrapped_call_impl", "_engine_run_backward"


def current_node() -> Any:
    """The node of the graph that this thread is running, if any."""
    return torch._C._current_autograd_node() if supports("gradients' modules") else None


def mark_functions(mark: Callable[[FrameType], object]) -> None:
    """As an `autograd.Function` is applied, give its node a `rankbook_mark`."""

    def __init__(node: Any) -> None:  # noqa: N807
        if not torch.compiler.is_compiling():
            node.rankbook_mark = mark(sys._getframe())

    hide_from_dynamo(__init__)
    patch("torch.autograd.function.BackwardCFunction", "__init__", __init__)
