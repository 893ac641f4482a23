"""What shows where a thread is in a model's forward or backward pass."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from rankbook._rank import stacks
from rankbook._rank.compat.functions import BACKWARD
from rankbook._rank.compat.patches import patch
from rankbook._rank.compat.probes import supports
from rankbook._rank.compat.tensors import hide_from_dynamo


def current_node() -> Any:
    """The node of the graph that this thread is running, if any."""
    return torch._C._current_autograd_node() if supports("gradients' modules") else None


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass: call it at the end, after those of DDP and FSDP."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))


def next_node_number() -> int:
    """Every node that this thread has made so far has a lower number."""
    return int(torch.autograd._get_sequence_nr())


def feeds_from_before(accumulators: list[Any], number: int) -> bool:
    """From inside a backward pass: whether it reaches one of these through an older node."""
    # On an accelerator, the thread that started the pass is another one.
    with stacks.other_threads() as others:
        roots = [
            getattr(output, "grad_fn", None) or getattr(output, "node", None)
            for top in (sys._getframe(), *others.values())
            for frame in stacks.walk(top)
            if frame.f_code.co_name == BACKWARD
            for output in frame.f_locals[frame.f_code.co_varnames[0]]
        ]
    wanted, waiting = {*accumulators}, [*filter(None, roots)]
    seen = {*waiting}
    while waiting:
        node = waiting.pop()
        following = {each for each, _ in node.next_functions if each}
        if following & wanted and node._sequence_nr() < number:
            return True
        waiting += following - seen
        seen |= following
    return False


def mark_functions(mark: Callable[[FrameType], object]) -> None:
    """As an `autograd.Function` is applied, give its node a `rankbook_mark`."""

    def __init__(node: Any) -> None:  # noqa: N807
        # Without gradients, the node never runs.
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            node.rankbook_mark = mark(sys._getframe())

    hide_from_dynamo(__init__)
    patch("torch.autograd.function.BackwardCFunction", "__init__", __init__)


def untraced(wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """torch.compile skips a wrapper's own frame, but still compiles what it calls."""
    if supports("compile"):
        frames: Any = torch._C._dynamo.eval_frame
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(wrapper.__code__, strategy)
    return wrapper
