"""Counts each step's FLOPs, and the samples or tokens that the model is given."""

import importlib
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from rankbook._features.plan.job import StepWork
from rankbook._rank import events, stacks
from rankbook._rank.compat import functions, tensors
from rankbook._rank.compat.models import pipelines
from rankbook._rank.compat.shape_only.work import Work


class WorkCounter:
    """The batch is counted at the first layer, where tensor parallelism has gathered its rows."""

    def __init__(self, step: Callable[[], int]) -> None:
        self.step = step
        self.steps: dict[int, StepWork] = defaultdict(StepWork)
        # By step, and by the id of each outermost module: its FLOPs and its batch.
        self.models: dict[int, dict[int, StepWork]] = defaultdict(lambda: defaultdict(StepWork))
        # In an outermost call of a module: its operators up to the first that has FLOPs.
        self.first: list[Work] | None = None
        self.trial = False

    def install(self) -> None:
        events.module_call.subscribe(self._forward)
        events.backward.subscribe(self._backward)
        importlib.import_module(pipelines.MODULE)
        for phase, event in events.stage_passes:
            if phase == "forward":
                event.subscribe(self._microbatch)

    def last_step(self) -> StepWork:
        """Of several models, the one that computes the most has the batch."""
        work = self.steps[number := max(self.step() - 1, 0)]
        main = max(self.models[number].values(), key=lambda own: own.flops.total(), default=work)
        return replace(work, unit=main.unit, rows=main.rows)

    def add(self, done: Work) -> None:
        if not self.trial:
            self.steps[self.step()].flops[done.precision] += done.flops
        if self.first is not None and not (self.first and self.first[-1].flops):
            self.first.append(done)

    def _forward(self, args: list[Any], kwargs: dict[str, Any]) -> events.OnReturn | None:
        if self.first is not None or tensors.backward_pass() >= 0:
            return None
        names = (frame.f_code for frame in stacks.walk(sys._getframe()))
        self.trial = any(
            functions.SHAPE_INFERENCE in code.co_name and stacks.owner(code.co_filename) != "user"
            for code in names
        )
        model, trains = id(args[0]), torch.is_grad_enabled() and not self.trial
        first = self.first = list[Work]()
        before = self.steps[self.step()].flops.copy()
        given = [each for each in tensors.leaves([args[1:], kwargs]) if torch.is_tensor(each)]
        # An image has a fourth dimension, and counts as one sample however it is flattened.
        sequences = bool(given) and given[0].dim() == 3

        def end(_: object) -> None:
            self.first, self.trial = None, False
            layers = [done for done in first if done.layer == "embedding"] or first
            if trains and layers:
                own, layer = self.models[self.step()][model], layers[0].layer
                own.flops += self.steps[self.step()].flops - before
                tokens = layer == "embedding" or (layer == "linear" and sequences)
                own.unit = "tokens" if tokens else "samples"
                own.rows += max(done.rows for done in layers)

        return end

    def _backward(self, *_: object) -> None:
        self.steps[self.step()].backward_passes += tensors.backward_pass() < 0

    def _microbatch(self, args: list[Any], _: object) -> None:
        stage, step = args[0], self.steps[self.step()]
        before = step.pipeline[2] if step.pipeline else 0
        step.pipeline = stage.group_size, stage.num_stages, max(before, args[1] + 1)
