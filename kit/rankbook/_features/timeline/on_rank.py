"""Notes when a rank is in a forward pass, a backward pass or an optimizer's step."""

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from rankbook._core.protocol import Raised
from rankbook._core.records import Pass
from rankbook._rank import clock
from rankbook._rank.compat import autograd, tensors
from rankbook._rank.compat.patches import patched
from rankbook._rank.observer import Observer
from rankbook._rank.watch.pending_call import MAX_CALLS, PendingCall
from rankbook._rank.watch.threads import MAIN


class Passes(Observer):
    """Only the main thread's outermost pass counts: a checkpoint runs forward inside backward."""

    def __init__(self) -> None:
        self.passes: deque[Pass] = deque(maxlen=MAX_CALLS)
        self.inside = self.follows_stages = False
        self.step_began = 0.0
        # Wrapping every module's call costs time, so that is done only for --timeline.
        self.follows_modules = False
        autograd.wrap_backward(functools.partial(self._timed, "backward", False))

        def before(*_: object) -> None:
            if not torch.compiler.is_compiling():
                self.step_began = self.step_began or clock.now()

        def after(*_: object) -> None:
            if not torch.compiler.is_compiling() and self.step_began:
                # An optimizer may call another, or a closure that runs the model.
                began = max(self.step_began, self.passes[-1].end if self.passes else 0)
                if not self.inside:
                    self.passes.append(Pass("optimizer", began, clock.now(), None))
                self.step_began = 0.0

        tensors.hide_from_dynamo(before, after)
        register_optimizer_step_pre_hook(before)
        register_optimizer_step_post_hook(after)

    def _timed(self, phase: str, numbered: bool, function: Callable[..., Any]) -> Any:
        """With `numbered`, the argument after `self` is the microbatch."""

        @functools.wraps(function)
        def timing(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self.inside or threading.get_ident() != MAIN:
                return function(*args, **kwargs)
            self.inside, began = True, clock.now()
            try:
                return function(*args, **kwargs)
            finally:
                number = args[1] if numbered and len(args) > 1 else None
                self.inside = False
                self.passes.append(Pass(phase, began, clock.now(), number))

        return autograd.untraced(timing)

    def starting(self, pending: PendingCall | None = None) -> None:
        if not self.follows_stages:
            self.follows_stages = autograd.wrap_stages(lambda p, f: self._timed(p, True, f))

    @contextlib.contextmanager
    def around(self) -> Iterator[None]:
        self.passes.clear()
        self.inside, self.step_began = False, 0.0
        self.starting()
        with contextlib.ExitStack() as stack:
            if self.follows_modules:
                call = self._timed("forward", False, torch.nn.Module.__call__)
                stack.enter_context(patched("torch.nn.Module", "__call__", call))
            yield

    def record(self, raised: Raised | None, readable: bool) -> list[Pass]:
        return list(self.passes)
