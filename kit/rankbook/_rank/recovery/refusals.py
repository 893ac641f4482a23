"""Makes what a recovery could not repair raise when it is used."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from rankbook._rank.compat import autograd, tensors

STALE = (
    "This backward pass belongs to a forward pass from before the failure. The model has been "
    "reset since then, so its gradients would not be reduced. Run the forward pass again."
)
# By model: the nodes that carry its guard, which nothing else may keep alive, and their hooks.
_guards: weakref.WeakKeyDictionary[Any, tuple[list[Any], list[Any]]] = weakref.WeakKeyDictionary()


class Refusal:
    """Stands in for a method, or is a module's forward pre-hook."""

    def __init__(self, message: str) -> None:
        self.message = message

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(self.message)


def refuse(owner: Any, message: str) -> None:
    """A module or a pipeline's schedule raises from now on."""
    if isinstance(owner, torch.nn.Module):
        owner.register_forward_pre_hook(Refusal(message), prepend=True)
    else:
        owner.step = owner.eval = Refusal(message)


def refuse_until_loaded(
    modules: list[torch.nn.Module], parameters: list[torch.Tensor], message: str
) -> None:
    """The modules raise until the parameters are written to."""

    def versions() -> list[int]:
        return [tensors.version(part) for p in parameters for part in (p, tensors.local_part(p))]

    def note_load(*_: Any) -> None:
        before.clear()

    def check(*_: Any) -> None:
        if versions() == before:
            raise RuntimeError(message)
        for handle in handles:
            handle.remove()

    tensors.hide_from_dynamo(check)
    before = versions()
    handles = [module.register_forward_pre_hook(check, prepend=True) for module in modules]
    handles += [module.register_load_state_dict_post_hook(note_load) for module in modules]


def accumulators(parameters: list[torch.Tensor]) -> list[Any]:
    with torch.enable_grad():
        return [torch.autograd.graph.get_gradient_edge(each).node for each in parameters]


def refuse_old_graphs(model: torch.nn.Module, nodes: list[Any]) -> None:
    """The model's next backward pass raises if its graph was made before now.

    `nodes` accumulate the gradients of its parameters.
    """
    _drop_guard(model)
    hook = _guard(weakref.ref(model), autograd.next_node_number())
    _guards[model] = nodes, [node.register_prehook(hook) for node in nodes]


def _guard(reference: "weakref.ref[Any]", number: int) -> Callable[[Any], None]:
    def check(_: Any) -> None:
        if (model := reference()) is not None and model in _guards:
            if autograd.feeds_from_before(_guards[model][0], number):
                raise RuntimeError(STALE)
            _drop_guard(model)

    tensors.hide_from_dynamo(check)
    return check


def _drop_guard(model: torch.nn.Module) -> None:
    with contextlib.suppress(KeyError):
        for handle in _guards.pop(model)[1]:
            handle.remove()
