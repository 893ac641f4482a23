"""Names the variables that were computed after a call which was then aborted.

An aborted call leaves any values behind, and the device goes on to run what was queued after it.
"""

import re
import sys
import weakref
from typing import Any

import torch

from rankbook._core.records import Call
from rankbook._rank import stacks
from rankbook._rank.compat import tensors
from rankbook._rank.observer import Observer
from rankbook._rank.watch.pending_call import PendingCall

MAX_NAMES = 8


class Suspects(Observer):
    """At each call, notes which of the variables that the cell mentions have changed."""

    def __init__(self, code: str, namespace: dict[str, Any]) -> None:
        self.words = set(re.findall(r"\b[^\W\d_]\w*", code))
        self.scope, self.scope_known = namespace, False
        self.last: Call | None = None
        # For each name: its state, and the last call that was made before it came to that.
        self.seen: dict[str, tuple[object, Call | None]] = {}
        self._look()

    def starting(self, pending: PendingCall) -> None:
        if not self.scope_known:
            # A script has globals of its own.
            for frame in stacks.user_frames(sys._getframe())[-1:]:
                self.scope, self.scope_known = frame.f_globals, True
        self._look()
        self.last = pending.call

    def _look(self) -> None:
        scope, seen = self.scope, self.seen
        with tensors.plain_functions():
            for name in self.words & scope.keys():
                state = state_of(scope.get(name))
                if state is None:
                    seen.pop(name, None)
                elif name not in seen or seen[name][0] != state:
                    seen[name] = state, self.last

    def after(self, call: Call, steps: int) -> list[str]:
        """`steps` are the optimizer steps that the cell has made in all."""
        self._look()
        names = [f"`{name}`" for name, (_, at) in self.seen.items() if at and at.seq >= call.seq]
        stepped = ["the parameters", "the optimizer's state"] * (steps > call._step)
        return [*stepped, *sorted(names)][:MAX_NAMES]


def state_of(value: Any, depth: int = 2) -> object:
    """What changes when a tensor in `value` is written or replaced. None if it holds none."""
    if isinstance(value, torch.Tensor):
        local = tensors.local_part(value)
        # A new tensor is often given a freed one's address, but never equals its dead reference.
        memory = weakref.ref(local.untyped_storage()) if tensors.has_storage(local) else id(value)
        return memory, tensors.version(value)
    if not depth:
        return None
    if isinstance(value, torch.nn.Module):
        return state_of(next(value.parameters(), None))
    if type(value) in (list, tuple, dict) and value:
        items = value.values() if isinstance(value, dict) else value
        # A long one is taken to grow at its end.
        states = [state_of(item, depth - 1) for item, _ in zip(reversed(items), range(16))]  # noqa: B905
        return (len(value), states) if any(states) else None
    return None
