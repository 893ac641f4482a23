"""A call under way, and how the rest of the engine hears of it."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from rankbook._core.devices import Backend
from rankbook._core.records import Call
from rankbook._rank.compat import tensors
from rankbook._rank.compat.dispatcher import Tensors

MAX_CALLS = 10_000


class Stopped(KeyboardInterrupt):
    """The notebook has stopped the cell."""


@dataclass(slots=True, eq=False)
class PendingCall:
    """A call from its start until its end is known."""

    call: Call
    inputs: Tensors
    outputs: Tensors
    backend: Backend | None = None
    direct: bool = False
    listed: bool = False
    blocking: bool = False
    # `dist.send` or `dist.recv`, which wait straight away.
    awaited: bool = False
    # The user's code goes on while the call is under way.
    left_open: bool = False
    # One of torch.distributed's own functions made it, as opposed to C++ such as DDP's.
    from_python: bool = False
    # The host cannot read its tensors without waiting for a stream.
    on_device: bool = False
    # The peer, for a message whose pair has a communicator of its own.
    pair: int | None = None
    # The same for all calls of a batch.
    batch: object = None
    # The observers have been told of its end.
    ended: bool = False
    # The current stream has been made to follow it.
    ordered: bool = False
    # What the caller was given, and for a collective of gloo's, the backend's own.
    work: dist.Work | None = None
    transport_work: dist.Work | None = None
    # None for a call that ends only in `wait()`.
    future: Any = None
    seen_done: float | None = None
    # The order of dimensions in memory, and whether the first member to call has another.
    layout: str = ""
    layouts_differ: bool = False
    notes: dict[str, Any] = field(default_factory=dict)


class PendingCalls:
    """The async calls that are being followed, oldest first. Those of a batch share one work."""

    def __init__(self) -> None:
        self._all: dict[PendingCall, None] = {}
        self._by_work: dict[dist.Work | None, list[PendingCall]] = {}

    def __bool__(self) -> bool:
        return bool(self._all)

    def __iter__(self) -> Iterator[PendingCall]:
        return iter(list(self._all))

    def __contains__(self, pending: PendingCall) -> bool:
        return pending in self._all

    def add(self, work: dist.Work, pending: PendingCall) -> None:
        # While this reference lives, torch hands the caller the very same object.
        pending.work = work
        self._by_work.setdefault(work, []).append(pending)
        self._all[pending] = None

    def remove(self, pending: PendingCall) -> bool:
        if self._all.pop(pending, True):
            return False
        mates = self._by_work[pending.work]
        mates.remove(pending)
        if not mates:
            self._by_work.pop(pending.work, None)
        return True

    def of(self, awaited: dist.Work | torch.Tensor | None) -> list[PendingCall]:
        """The calls of a work, or the oldest that writes a tensor."""
        if not self._all:
            return []
        if not isinstance(awaited, torch.Tensor):
            return list(self._by_work.get(awaited, ()))
        with tensors.plain_functions():
            storage = awaited.untyped_storage()
            for pending in self:
                if any(not t.is_sparse and t.untyped_storage() is storage for t in pending.outputs):
                    return [pending]
        return []

    def is_dropped(self, pending: PendingCall) -> bool:
        """Whether only the flights, this table and getrefcount's argument hold the work."""
        ours = len(self.of(pending.work)) + 2 + (pending.transport_work is pending.work)
        return sys.getrefcount(pending.work) <= ours
