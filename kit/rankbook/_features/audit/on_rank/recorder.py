"""Divides an audited cell into steps, and keeps its log. A rank and the reference both run this."""

import contextlib
import enum
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from rankbook._core.options import CellOptions
from rankbook._core.protocol import Raised
from rankbook._features.audit.on_rank import files, reading, reference
from rankbook._features.audit.on_rank.forward import Forward
from rankbook._features.audit.on_rank.gathers import Gathers
from rankbook._features.audit.on_rank.loaders import Loaders
from rankbook._features.audit.on_rank.observing import Observing
from rankbook._features.audit.on_rank.weights import Weights
from rankbook._features.audit.records import VALUE, LocalTensor, Log, StepLog, Value
from rankbook._rank import events, stacks
from rankbook._rank.agent import Agent
from rankbook._rank.compat import tensors
from rankbook._rank.observer import Observer
from rankbook._rank.watch.pending_call import PendingCall

MAX_VALUES = 20_000


class AuditComplete(BaseException):
    """The reference has done the steps that are compared."""


class AuditObserver(Observer):
    def __init__(self, agent: Agent, options: CellOptions) -> None:
        reading.stash.clear()
        self.watcher, self.names = agent.watcher, options.compare
        self.config, reference.config = reference.config, None
        config, log = self.config, Log(steps=[StepLog()])
        self.log, self.limit = log, config.steps if config else options.steps
        self.weights = reference.ReferenceWeights(log, config) if config else Weights(log)
        self.noise = (
            reference.Noise(config.noise, config.seed) if config and config.in_sums else None
        )
        self.observing = Observing(log, agent.device, self.weights.whole)
        self.loaders = Loaders(log, config, lambda: len(self.weights.tracked))
        self.gathers = Gathers(log)
        self.recording, self.busy = True, False
        # In this step there has been a backward pass, and an optimizer's step.
        self.went_back = self.updated = False
        # The optimizers that are stepping: one may call another.
        self.stepping: list[tuple[contextlib.ExitStack, int]] = []

    @contextlib.contextmanager
    def around(self) -> Iterator[None]:
        self.log.generator = torch.get_rng_state().numpy().tobytes()
        with (
            events.before_step.subscribe(self._before_update),
            events.after_step.subscribe(self._after_update),
            files.keeping(),
            self.loaders.watching(),
            Forward(self).watching(),
        ):
            yield

    def _stop(self, reason: str) -> None:
        """Keep the steps that are complete."""
        if self.recording and self.updated:
            self._end_step()
        elif self.recording and len(self.log.steps) > 1:
            self.log.steps.pop()
        elif self.recording:
            return
        self.log.stopped, self.log.missing = reason, dict.fromkeys(self.names, reason)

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
        self.observing.begun = True
        by_hand = self.went_back and not self.weights.has_optimizer
        if self.recording and (self.updated or (by_hand and self.weights.have_moved())):
            self._end_step()
            if len(self.log.steps) < self.limit:
                self.log.steps.append(StepLog())
            else:
                self.recording = self.loaders.recording = False
                self.log.went_on = True
                if self.config and not self.config.finish:
                    raise AuditComplete
        return self.recording

    def _end_step(self) -> None:
        self.weights.read_changes(self.log.steps[-1])
        self.went_back = self.updated = False
        self.observing.entered = False

    def backward(self, losses: list[torch.Tensor]) -> None:
        self.gathers.backward(losses)
        if not self.recording:
            return
        with self.aside():
            self.weights.take_first_values()
            if not (self.went_back or self.weights.has_optimizer):
                self.weights.have_moved()
            self.went_back, step = True, self.log.steps[-1]
            self.mark("backward")
            self.loaders.trained()
            for loss in losses:
                if loss.numel() == 1 and (value := reading.readable(loss)) is not None:
                    step.loss = (step.loss or 0) + float(reading.sketch(value)[0])

    def _before_update(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        stack = contextlib.ExitStack()
        self.stepping.append((stack, self.watcher.seq))
        if len(self.stepping) > 1:
            return None
        closure = kwargs.get("closure") or next(filter(callable, args[1:2]), None)

        def read() -> None:
            with self.aside():
                self._read(optimizer, stack)
            self.stepping[0] = stack, self.watcher.seq

        def reading_after() -> Any:
            loss = closure()  # type: ignore[misc]
            read()
            return loss

        if closure:
            return args[:1], kwargs | {"closure": reading_after}
        read()
        return None

    def _read(self, optimizer: Any, stack: contextlib.ExitStack) -> None:
        weights = self.weights
        self.loaders.updates += 1
        if self.recording:
            self.mark("update")
            weights.take_first_values()
            if isinstance(weights, reference.ReferenceWeights):
                stack.enter_context(weights.settled(optimizer))
            weights.read_optimizer(optimizer, self.log.steps[-1])
            self.updated = True
        elif isinstance(weights, reference.ReferenceWeights):
            for group in optimizer.param_groups:
                for tensor in group["params"]:
                    weights.perturb_gradient(tensor)

    def _after_update(self, *_: Any) -> None:
        if self.stepping:
            stack, before = self.stepping.pop()
            stack.close()
            late = list(self.watcher.calls)[before - self.watcher.seq :]
            if self.recording and before < self.watcher.seq:
                self.log.steps[-1].reduces_late |= any(call.reduce_op for call in late)

    def starting(self, pending: PendingCall) -> None:
        call = pending.call
        if self.busy:
            return
        if call.op in ("recv", "all_to_all"):
            self.observing.receive(pending.outputs)
        if call.reduce_op and pending.inputs and self.recording:
            self.log.eps = max(self.log.eps, reading.spacing(pending.inputs[0]))
        self.gathers.starting(pending)

    def ended(self, pending: PendingCall) -> None:
        if self.log.epochs and pending.call.reduce_op and not pending.call._via:
            totals = self.log.epochs[-1].totals
            for tensor in pending.outputs if len(totals) < 1000 else ():
                if tensor.numel() <= 64 and (values := reading.readable(tensor)) is not None:
                    totals += reading.sketch(values).tolist()

    def leaving(self, names: dict[str, Any], raised: Raised | None) -> None:
        with self.aside():
            if raised and self.config and not raised.kind.endswith(AuditComplete.__name__):
                self._stop(raised.text.partition("\n")[0])
            if self.recording and not raised:
                self.weights.take_first_values()
                if self.went_back and not self.weights.has_optimizer:
                    self.weights.read_gradients(self.log.steps[-1])
                self._end_step()
            self.recording = False
            self.weights.finish()
            for name in () if raised else self.names:
                try:
                    self._read_value(name, eval(name, names))
                except Exception as error:
                    self.log.missing[name] = f"{type(error).__name__}: {error}"

    def _read_value(self, name: str, value: Any) -> None:
        if len(self.log.values) == MAX_VALUES:
            raise ValueError(f"it has more than {MAX_VALUES:,} items")
        value, local_tensor = _contents(value), LocalTensor(0, VALUE, name, name)
        numbers = isinstance(value, list | tuple) and all(type(v) in (int, float) for v in value)
        plain = numbers or isinstance(value, int | float | complex)
        if plain or isinstance(value, np.number | np.bool_ | np.ndarray):
            value = torch.from_numpy(np.array(value))
        if isinstance(value, Mapping | list | tuple):
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                self._read_value(f"{name}[{key!r}]", item)
        elif self.weights.describe(local_tensor, value) is not None:
            # A Python float has usually come from a float32 tensor.
            if plain and local_tensor.eps:
                local_tensor.eps = torch.finfo(torch.float32).eps
            self.log.values[name] = Value(local_tensor)
        elif isinstance(value, torch.Tensor) or repr(value) == object.__repr__(value):
            raise TypeError(f"the values of this {type(value).__name__} cannot be read")
        elif value is not None:
            self.log.values[name] = Value(local_tensor, repr(value))

    def record(self, raised: Raised | None, readable: bool) -> Log:
        if raised and not self.config:
            reading.stash.clear()
        return self.log


def _contents(value: Any) -> Any:
    """What stands for an object in a comparison."""
    if isinstance(value, torch.nn.Module):
        return {key.removeprefix("module."): each for key, each in value.state_dict().items()}
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if callable(value) or isinstance(value, torch.Tensor | Mapping | list | tuple | enum.Enum):
        return value
    if hasattr(value, "state_dict"):
        return value.state_dict()
    return getattr(value, "__dict__", None) or value
