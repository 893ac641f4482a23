"""Notes when a rank is in a forward pass, a backward pass or an optimizer's step."""

import contextlib
import functools
import sys
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

from rankbook._core.protocol import Raised
from rankbook._core.records import Pass
from rankbook._rank import clock, events
from rankbook._rank.compat.models import pipelines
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
        events.backward.subscribe(functools.partial(self._begin, "backward", False))
        events.before_step.subscribe(self._before_step)
        events.after_step.subscribe(self._after_step)

    def _before_step(self, *_: object) -> None:
        self.step_began = self.step_began or clock.now()

    def _after_step(self, *_: object) -> None:
        if self.step_began and not self.inside:
            # An optimizer may call another, or a closure that runs the model.
            began = max(self.step_began, self.passes[-1].end if self.passes else 0)
            self.passes.append(Pass("optimizer", began, clock.now(), None))
        self.step_began = 0.0

    def _begin(self, phase: str, numbered: bool, args: Any, _: Any) -> events.OnReturn | None:
        """With `numbered`, the argument after `self` is the microbatch."""
        if self.inside or threading.get_ident() != MAIN:
            return None
        self.inside, began = True, clock.now()
        microbatch = args[1] if numbered and len(args) > 1 else None

        def end(_: object) -> None:
            self.inside = False
            self.passes.append(Pass(phase, began, clock.now(), microbatch))

        return end

    def starting(self, pending: PendingCall | None = None) -> None:
        if not self.follows_stages and pipelines.MODULE in sys.modules and pipelines.imported():
            self.follows_stages = True
            for phase, event in events.stage_passes:
                event.subscribe(functools.partial(self._begin, phase, True))

    @contextlib.contextmanager
    def around(self) -> Iterator[None]:
        self.passes.clear()
        self.inside, self.step_began = False, 0.0
        self.starting()
        forward = functools.partial(self._begin, "forward", False)
        with (
            events.module_call.subscribe(forward)
            if self.follows_modules
            else contextlib.nullcontext()
        ):
            yield

    def record(self, raised: Raised | None, readable: bool) -> list[Pass]:
        return list(self.passes)
