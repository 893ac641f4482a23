"""Divides an audited cell into steps, and keeps its log. A rank and the reference both run this.

The first steps are *recorded* in full. Some more are *followed*: their data is kept, so that the
reference run can get as far as an evaluation. `course.py` notes a little of every step.
"""

import contextlib
import pickle
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from rankbook._core import source
from rankbook._core.options import MAX_STEPS
from rankbook._core.protocol import Cell, Raised
from rankbook._features.audit.on_rank import files, reading, variables
from rankbook._features.audit.on_rank.aggregates import Aggregates
from rankbook._features.audit.on_rank.control import reference
from rankbook._features.audit.on_rank.control.controls import RunControls
from rankbook._features.audit.on_rank.course import RunCourse
from rankbook._features.audit.on_rank.flow import DataFlow
from rankbook._features.audit.on_rank.forward import Forward
from rankbook._features.audit.on_rank.gathers import Gathers
from rankbook._features.audit.on_rank.gradients import Gradients
from rankbook._features.audit.on_rank.loaders import Loaders
from rankbook._features.audit.on_rank.observing import Observing
from rankbook._features.audit.on_rank.weights import Weights
from rankbook._features.audit.records import EVALUATION, FINAL, REDUCE, Log, StepLog
from rankbook._rank import events, stacks
from rankbook._rank.agent import Agent
from rankbook._rank.compat import tensors
from rankbook._rank.observer import CellDiscarded, Observer
from rankbook._rank.watch.pending_call import PendingCall

# The steps that are followed, unless the user has named a value or asked for more.
FOLLOWED = 200


class AuditObserver(Observer):
    def __init__(self, agent: Agent, cell: Cell) -> None:
        reading.stash.clear()
        self.agent, self.device, self.cell = agent, agent.device, cell
        self.config, reference.config = reference.config, None
        config, log, options = self.config, Log(steps=[StepLog()]), cell.options
        is_reference = bool(config and not config.as_rank)
        self.log, self.limit = log, config.steps if config else options.steps
        self.reach = MAX_STEPS if options.compare else max(FOLLOWED, self.limit)
        self.weights = (
            reference.ReferenceWeights(log, config) if config and is_reference else Weights(log)
        )
        self.noise = (
            reference.Noise(config.noise, config.seed) if config and config.in_sums else None
        )
        self.controls = RunControls(log, config) if config else None
        self.observing = Observing(log, self.weights.whole)
        self.flow = DataFlow(log, config, reading.Keeper(not is_reference))
        self.loaders = Loaders(log, config, self.flow, lambda: len(self.weights.tracked))
        self.gradients, self.gathers = Gradients(log, self.weights), Gathers(log)
        self.aggregates = Aggregates(log)
        self.course = RunCourse(
            log, self.weights, agent.namespace, self.aside, probes=not is_reference
        )
        # The optimizer steps that are still to be taken before anything is recorded.
        self.skipping = config.skip if config else 0
        self.recording = self.following = not self.skipping
        # The reference run is given data where it first appears, or where it enters the model.
        self.replaces = bool(config and config.sources)
        self.overrides = bool(config and config.arguments)
        # The audit is at work itself, or an optimizer is.
        self.busy = self.updating = False
        # In this step there has been a backward pass, and an optimizer's step.
        self.went_back = self.updated = False
        self.evaluating = False
        # The optimizers that are stepping: one may call another.
        self.stepping: list[tuple[contextlib.ExitStack, int]] = []
        self.other_generators = b""

    @contextlib.contextmanager
    def around(self) -> Iterator[None]:
        states = reading.generator_states(self.device), np.random.get_state(), random.getstate()
        self.log.generators = pickle.dumps(states)
        self.log.counters = variables.counters(self.agent.namespace)
        with (
            events.before_step.subscribe(self._before_update),
            events.after_step.subscribe(self._after_update),
            files.keeping(),
            self.course.watching(),
            self.loaders.watching(self.agent.groups.spec["folder"]),
            Forward(self).watching(),
        ):
            yield

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """The audit's own work, which it does not record."""
        before, self.busy = self.busy, True
        try:
            with tensors.no_functions():
                yield
        finally:
            self.busy = before

    def progress(self) -> object:
        return len(self.log.steps) if self.config else None

    def mark(self, what: str) -> None:
        self.log.steps[-1].places[what] = stacks.place(sys._getframe())

    def forward(self) -> bool:
        """The weights are about to be used, which ends a step that has changed them."""
        if not self.observing.begun:
            self.observing.begun, self.other_generators = True, _other_generators()
        by_hand = self.went_back and not self.weights.has_optimizer
        if self.following and (self.updated or (by_hand and self.weights.have_moved())):
            self._end_step()
            count = len(self.log.steps)
            self.recording &= count < self.limit
            self.log.went_on = not self.recording
            if self.config and self.config.last is not None and count >= self.config.last:
                self.recording, self.log.outran = False, True
                raise CellDiscarded
            if count < self.reach:
                self.log.steps.append(StepLog())
            else:
                self.following, self.log.outran = False, True
                self.loaders.stop()
        return self.recording

    def _end_step(self) -> None:
        step = self.log.steps[-1]
        if self.recording:
            self.weights.read_changes(step)
            self.log.recorded = len(self.log.steps)
            self.log.other_draws |= self.other_generators != _other_generators()
        self.went_back = self.updated = self.observing.entered = False
        self.gradients.storages = {}

    def used_for(self, use: str) -> None:
        self.loaders.used_for(use)
        evaluates = use == EVALUATION and not torch.is_grad_enabled()
        if evaluates and not self.evaluating and self.following:
            self.log.evaluations.append(0)
        self.evaluating = evaluates

    def evaluated(self, outputs: list[torch.Tensor]) -> None:
        """A model has returned these without gradients."""
        counts = self.log.evaluations
        counts[-1:] = [count + 1 for count in counts[-1:]]
        limits = self.config.scrambled[len(counts) - 1 :] if self.config and counts else []
        for output in outputs if limits and counts[-1] <= limits[0] else ():
            if (values := reading.readable(output)) is not None:
                reference.scramble(values)

    def batch(self, data: torch.Tensor) -> None:
        """A model is about to be trained on these rows."""
        if (values := reading.readable(data)) is not None and values.numel():
            rows = reading.rows(values)
            if self.controls:
                self.controls.enter(rows)
            self.log.steps[-1].rows += rows

    def count_targets(self, loss: torch.Tensor, target: Any, options: dict[str, Any]) -> None:
        with self.aside():
            values = reading.readable(target) if loss.requires_grad else None
            if values is not None and not values.is_floating_point():
                count = (values != options.get("ignore_index", -100)).sum()
                self.log.steps[-1].targets += int(count)

    def backward(self, args: list[Any], accumulates: bool) -> None:
        """With the arguments of autograd's engine: the losses, and their gradients."""
        losses = reading.tensors_in(args[0])
        self.gathers.backward(losses)
        if not self.following:
            return
        with self.aside():
            step = self.log.steps[-1]
            if self.config and self.config.loss_scale != 1 and accumulates:
                args[1] = tuple(each * self.config.loss_scale for each in args[1])
            self.loaders.trained()
            if not (self.went_back or self.weights.has_optimizer):
                self.weights.have_moved()
            self.went_back, step.backwards = True, step.backwards + 1
            if not self.recording:
                return
            self.weights.take_first_values()
            self.mark("backward")
            caller = stacks.enclosing(sys._getframe(), ("training_step",))
            self.log.in_trainer |= bool(caller and "/transformers/" in caller.f_code.co_filename)
            for loss in losses:
                if loss.numel() == 1 and (value := reading.readable(loss)) is not None:
                    step.loss = (step.loss or 0) + float(reading.sketch(value)[0])

    def went_through_backward(self) -> None:
        if self.recording:
            with self.aside():
                self.gradients.computed()

    def _before_update(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        if _is_made_up() or _is_container(optimizer):
            return None
        stack = contextlib.ExitStack()
        self.stepping.append((stack, self.agent.watcher.seq))
        if len(self.stepping) > 1:
            return None
        closure = kwargs.get("closure") or next(filter(callable, args[1:2]), None)

        def read() -> None:
            with self.aside():
                self._read(optimizer, stack)
            self.stepping[0], self.updating = (stack, self.agent.watcher.seq), True

        def reading_after() -> Any:
            self.updating = False
            loss = closure()  # type: ignore[misc]
            read()
            return loss

        if closure:
            return args[:1], kwargs | {"closure": reading_after}
        read()
        return None

    def _read(self, optimizer: Any, stack: contextlib.ExitStack) -> None:
        weights, step = self.weights, self.log.steps[-1]
        if self.skipping:
            return
        self.course.before_update(optimizer, len(self.log.steps) - 1)
        if not self.following:
            return
        self.updated = weights.has_optimizer = True
        self.gradients.storages = {}
        if isinstance(weights, reference.ReferenceWeights):
            stack.enter_context(weights.settled(optimizer))
            for _, each in () if self.recording else weights.held_by(optimizer):
                weights.perturb_gradient(each)
        if self.recording:
            self.mark("update")
            weights.take_first_values()
            weights.read_optimizer(optimizer, step)
        step.settings |= {each.local_tensor.number: own for own, each in weights.held_by(optimizer)}

    def _after_update(self, optimizer: Any, *_: Any) -> None:
        if not self.stepping or _is_container(optimizer):
            return
        (stack, before), watcher = self.stepping.pop(), self.agent.watcher
        stack.close()
        if self.recording and before < watcher.seq:
            late = list(watcher.calls)[before - watcher.seq :]
            self.log.steps[-1].reduces_late |= any(call.reduce_op for call in late)
        if self.stepping:
            return
        self.updating = False
        if self.skipping:
            self.skipping -= 1
            self.recording = self.following = not self.skipping
        else:
            with self.aside():
                self.course.after_update(optimizer)

    def starting(self, pending: PendingCall) -> None:
        call = pending.call
        if self.busy:
            return
        self.weights.origins.written(pending.outputs)
        if not call._via.library and pending.outputs:
            self.observing.trusts_versions = False
        if (
            self.following
            and call.op not in ("broadcast", "scatter", "send")
            and not call._via.library
        ):
            with self.aside():
                self.flow.receive(pending.inputs, pending.outputs)
        if call.reduce_op and pending.inputs and self.recording:
            self.log.eps = max(self.log.eps, reading.spacing(pending.inputs[0]))
            if self.gradients.storages and not self.updating:
                self.gradients.edit(REDUCE, self.gradients.numbers(pending.inputs))
        if not self.gradients.numbers(pending.inputs):
            self.course.reducing(pending)
        self.gathers.starting(pending)
        self.aggregates.sent(pending.inputs)

    def ended(self, pending: PendingCall) -> None:
        self.course.reduced(pending, self.agent.watcher.clock)

    def leaving(self, names: dict[str, Any], raised: Raised | None) -> None:
        log, named = self.log, self.cell.options.compare
        with self.aside():
            if raised and self.config and not self.agent.discarded:
                self._stop(raised.text.partition("\n")[0])
            if self.recording and not raised:
                self.weights.take_first_values()
                if self.went_back and not self.weights.has_optimizer:
                    self.weights.read_gradients(log.steps[-1], FINAL)
                self._end_step()
            self.recording = self.following = False
            self.weights.finish()
            self.course.finish()
            if raised:
                return
            log.numbers = variables.numbers(names, source.assigned(self.cell.code))
            for name in named:
                try:
                    variables.read_named(log, self.weights, name, eval(name, names))
                except Exception as error:
                    log.missing[name] = f"{type(error).__name__}: {error}"

    def _stop(self, reason: str) -> None:
        """Keep the steps that are complete."""
        if self.following and self.updated:
            self._end_step()
        elif self.following and len(self.log.steps) > 1:
            self.log.steps.pop()
        elif self.following or self.skipping:
            return
        self.log.stopped = reason
        self.log.missing = dict.fromkeys(self.cell.options.compare, reason)

    def record(self, raised: Raised | None, readable: bool) -> Log:
        if raised and not self.config:
            reading.stash.clear()
        return self.log


def _is_made_up() -> bool:
    """torch.distributed.checkpoint takes a step with zero gradients, to give an optimizer state."""
    return stacks.origin(sys._getframe()).via.library == "checkpoint"


def _is_container(optimizer: Any) -> bool:
    """It steps a list of others, and those have the learning rates and the state."""
    lists = (each for each in vars(optimizer).values() if type(each) in (list, tuple) and each)
    return any(isinstance(each[0], torch.optim.Optimizer) for each in lists)


def _other_generators() -> bytes:
    return pickle.dumps((np.random.get_state(), random.getstate()))
