"""Notes when a rank is in a forward pass, a backward pass or an optimizer's step."""

import contextlib
import functools
import sys
import threading
from collections import Counter, deque
from collections.abc import Iterator
from typing import Any

from rankbook._core.protocol import Raised
from rankbook._core.records import Pass
from rankbook._diagnose.step_time import RankProfile
from rankbook._features.timeline.on_rank.sampler import LineSampler
from rankbook._rank import clock, events
from rankbook._rank.compat.models import pipelines
from rankbook._rank.observer import Observer
from rankbook._rank.watch import templates
from rankbook._rank.watch.pending_call import MAX_CALLS
from rankbook._rank.watch.threads import MAIN


class Passes(Observer):
    """Only the main thread's outermost pass counts: a checkpoint runs forward inside backward."""

    def __init__(self) -> None:
        self.passes: deque[Pass] = deque(maxlen=MAX_CALLS)
        self.inside = self.follows_stages = False
        self.step_began = self.began = self.finished = 0.0
        # By optimizer. With several, the cell's steps are those of the one that has made the most.
        self.counts: Counter[int] = Counter()
        self.steps: deque[float] = deque(maxlen=MAX_CALLS)
        self.step = 0
        # Wrapping every module's call costs time, as sampling does, so both need --timeline.
        self.follows_modules = False
        self.sampler: LineSampler | None = None
        events.backward.subscribe(functools.partial(self._begin, "backward", False))
        events.before_step.subscribe(self._before_step)
        events.after_step.subscribe(self._after_step)
        templates.listeners.append(self._follow_stages)

    def _before_step(self, *_: object) -> None:
        self.step_began = self.step_began or clock.now()

    def _after_step(self, optimizer: object, *_: object) -> None:
        if self.step_began and not self.inside:
            # An optimizer may call another, or a closure that runs the model.
            began = max(self.step_began, self.passes[-1].end if self.passes else 0)
            self.passes.append(Pass("optimizer", began, clock.now(), None))
        self.step_began = 0.0
        self.counts[id(optimizer)] += 1
        if self.counts[id(optimizer)] > self.step:
            self.step += 1
            self.steps.append(clock.now())

    def _begin(self, phase: str, numbered: bool, args: Any, _: Any) -> events.OnReturn | None:
        """With `numbered`, the argument after `self` is the microbatch."""
        if self.inside or threading.get_ident() != MAIN:
            return None
        # A dataset's transforms may be modules too.
        if self.sampler and not self.sampler.runs_model(sys._getframe(1)):
            return None
        self.inside, began = True, clock.now()
        microbatch = args[1] if numbered and len(args) > 1 else None

        def end(_: object) -> None:
            self.inside = False
            self.passes.append(Pass(phase, began, clock.now(), microbatch))

        return end

    def _follow_stages(self) -> None:
        """A cell may import pipelining itself, so this is tried at each new kind of call too."""
        if not self.follows_stages and pipelines.imported():
            self.follows_stages = True
            for phase, event in events.stage_passes:
                event.subscribe(functools.partial(self._begin, phase, True))

    @contextlib.contextmanager
    def around(self) -> Iterator[None]:
        for kept in (self.passes, self.steps, self.counts):
            kept.clear()
        self.inside, self.step_began, self.step = False, 0.0, 0
        self._follow_stages()
        self.sampler = LineSampler() if self.follows_modules else None
        with contextlib.ExitStack() as stack:
            if self.sampler:
                forward = functools.partial(self._begin, "forward", False)
                stack.enter_context(events.module_call.subscribe(forward))
                stack.enter_context(self.sampler.running())
            self.began = self.finished = clock.now()
            yield

    def leaving(self, names: dict[str, Any], raised: Raised | None) -> None:
        self.finished = clock.now()

    def record(self, raised: Raised | None, readable: bool) -> RankProfile | None:
        if not (self.passes or self.sampler):
            return None
        times, spots = self.sampler.samples() if self.sampler else ([], [])
        since = [self.began, *times[: bool(self.sampler and self.sampler.is_full)]]
        since += [self.passes[0].start] if len(self.passes) == self.passes.maxlen else []
        steps, skipped = list(self.steps), self.step - len(self.steps)
        samples = (times if self.sampler else None), spots
        return RankProfile(list(self.passes), steps, skipped, max(since), self.finished, *samples)
