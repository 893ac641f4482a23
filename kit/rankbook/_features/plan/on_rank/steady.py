"""The peak of a second step, for code that makes only one."""

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rankbook._core.memory_ledger import MemoryLedger
from rankbook._core.records import MEMORY_KINDS, Breakdown, Moment
from rankbook._rank import events
from rankbook._rank.compat.patches import patched, resolve

_PARAMETERS, _GRADIENTS, _OPTIMIZER, _ACTIVATIONS = (
    MEMORY_KINDS.index(kind) for kind in ("parameters", "gradients", "optimizer", "activations")
)


class SecondStep:
    """It would repeat the first, with what that one has left behind."""

    def __init__(self, ledger: MemoryLedger) -> None:
        self.ledger = ledger
        # By kind, after the optimizer's step; and the moments of that step and of each zero_grad.
        self.left: list[int] = []
        self.stepped = math.inf
        self.cleared: list[int] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(events.after_step.subscribe(self._after_step))
            for owner in ("torch.optim.Optimizer", "torch.nn.Module"):
                plain = vars(resolve(owner, "zero_grad"))["zero_grad"]
                stack.enter_context(patched(owner, "zero_grad", self._noting(plain)))
            yield

    def _noting(self, plain: Any) -> Any:
        @functools.wraps(plain)
        def zero_grad(owner: object, set_to_none: bool = True) -> None:
            self.cleared += [self.ledger.moments[-1].number] * set_to_none
            plain(owner, set_to_none)

        return zero_grad

    def _after_step(self, *_: object) -> None:
        self.left, self.stepped = list(self.ledger.sizes), self.ledger.moments[-1].number

    def peak(self, breakdown: Breakdown) -> Moment | None:
        """None if it is no higher than the first step's."""
        last = breakdown.moments[-1].sizes
        by_hand = last[_PARAMETERS] and not last[_GRADIENTS]
        # The gradients stay until the next zero_grad.
        until = min(self.cleared, default=math.inf)
        if by_hand or max(self.cleared, default=-1) >= self.stepped:
            until = -1
        top = breakdown.top
        for moment in breakdown.moments:
            if moment.phase and moment.number <= self.stepped:
                sizes = list(moment.sizes)
                for kind in (_OPTIMIZER, *[_GRADIENTS] * (moment.number <= until)):
                    sizes[kind] = max(sizes[kind], self.left[kind])
                # An output is held until its variable gets the next one.
                sizes[_ACTIVATIONS] += self.left[_ACTIVATIONS] * (moment.phase == "forward")
                if sum(sizes) > top.allocated:
                    top = replace(moment, sizes=sizes, step=1)
        return None if top is breakdown.top else top
