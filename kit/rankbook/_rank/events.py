"""The one source of a program's optimizer steps, module calls, backward passes and batches.

    with events.after_step.subscribe(listener):
        train()

An event hooks torch only while it has a listener. Listeners run in the order in which they
subscribed. torch.compile never traces them, so they are not called from inside a compiled graph.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, Generic, TypeVar

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from rankbook._rank.compat import autograd, functions, tensors
from rankbook._rank.compat.models import pipelines
from rankbook._rank.compat.patches import patched, resolve

Listener = TypeVar("Listener")
# Gets what the function returned, or `RAISED`. Unless it returns None, it replaces the result.
OnReturn = Callable[[Any], Any]
RAISED = object()


class Event(Generic[Listener]):
    def __init__(self) -> None:
        self.listeners: list[Listener] = []
        self._hooks = ExitStack()

    def subscribe(self, listener: Listener) -> AbstractContextManager[object]:
        """The subscription starts now. It lasts for good, unless the result is used in a `with`."""
        if not self.listeners:
            self._hooks.enter_context(self._hook())
        # A new list, since another thread may be going through the old one.
        self.listeners = [*self.listeners, listener]
        subscription = ExitStack()
        subscription.callback(self._unsubscribe, listener)
        return subscription

    def _unsubscribe(self, listener: Listener) -> None:
        self.listeners = [each for each in self.listeners if each is not listener]
        if not self.listeners:
            self._hooks.close()

    def _hook(self) -> AbstractContextManager[object]:
        raise NotImplementedError


class HookEvent(Event[Callable[..., Any]]):
    """One of torch's global hooks. Listeners take its arguments, and may return what it may."""

    def __init__(self, register: Callable[[Any], Any]) -> None:
        super().__init__()
        self._register = register

    def _hook(self) -> AbstractContextManager[object]:
        tensors.hide_from_dynamo(HookEvent._notify)
        handle: AbstractContextManager[object] = self._register(self._notify)
        return handle

    def _notify(self, *args: Any) -> Any:
        answer = None
        if not torch.compiler.is_compiling():
            for listener in self.listeners:
                answer = listener(*args) or answer
        return answer


class CallEvent(Event[Callable[[list[Any], dict[str, Any]], OnReturn | None]]):
    """The calls of one of torch's functions.

    A listener gets `args`, with `self` first, and `kwargs`, and may change both. It may return an
    `OnReturn`.
    """

    def __init__(self, owner: str, name: str) -> None:
        super().__init__()
        self._owner, self._name = owner, name

    def _hook(self) -> AbstractContextManager[object]:
        try:
            function = getattr(resolve(self._owner, self._name), self._name)
        except AttributeError:  # A private name is gone, which the probes report.
            return nullcontext()

        @functools.wraps(function)
        def notifying(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return function(*args, **kwargs)
            waiting: list[OnReturn] = []
            given = [*args]
            try:
                self._called(waiting, given, kwargs)
                result = function(*given, **kwargs)
                return _returned(waiting, result) if waiting else result
            except BaseException:
                _returned(waiting, RAISED)
                raise

        tensors.hide_from_dynamo(CallEvent._called, _returned)
        return patched(self._owner, self._name, autograd.untraced(notifying))

    def _called(self, waiting: list[OnReturn], args: Any, kwargs: Any) -> None:
        waiting.extend(filter(None, (listener(args, kwargs) for listener in self.listeners)))


def _returned(waiting: list[OnReturn], result: Any) -> Any:
    while waiting:
        if (replacement := waiting.pop()(result)) is not None and result is not RAISED:
            result = replacement
    return result


# With the optimizer, and the `args` and `kwargs` of its step. One optimizer may call another.
before_step = HookEvent(register_optimizer_step_pre_hook)
after_step = HookEvent(register_optimizer_step_post_hook)
# With the module, the name and the parameter.
parameter_added = HookEvent(register_module_parameter_registration_hook)

# This one slows every module down, so subscribe only for a cell that needs it.
module_call = CallEvent("torch.nn.Module", "__call__")
backward = CallEvent("torch.autograd", functions.BACKWARD)
ddp_init = CallEvent("torch.nn.parallel.DistributedDataParallel", "__init__")
loader_iter = CallEvent("torch.utils.data.DataLoader", "__iter__")
loader_len = CallEvent("torch.utils.data.DataLoader", "__len__")
sampler_iter = CallEvent("torch.utils.data.DistributedSampler", "__iter__")
scheduler_init = CallEvent("torch.optim.lr_scheduler.LRScheduler", "__init__")
model_load = CallEvent("torch.nn.Module", "load_state_dict")
optimizer_load = CallEvent("torch.optim.Optimizer", "load_state_dict")
optimizer_save = CallEvent("torch.optim.Optimizer", "state_dict")
random_load = CallEvent("torch", "set_rng_state")
# A pipeline stage's passes, each with its phase. Subscribe only once `pipelines.imported()`.
stage_passes = [
    (phase, CallEvent(pipelines.STAGE, method)) for method, phase in pipelines.PASSES.items()
]
