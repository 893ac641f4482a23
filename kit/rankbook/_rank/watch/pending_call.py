"""A call under way, as the observers see it."""

import threading
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from rankbook._core.devices import Backend
from rankbook._core.records import Call
from rankbook._rank.compat.dispatcher import Tensors

MAX_CALLS = 10_000


class Stopped(KeyboardInterrupt):
    """The notebook has stopped the cell."""


class StopEvent(threading.Event):
    """Every call looks at `requested`, which is cheaper than asking `is_set()`."""

    requested = False

    def set(self) -> None:
        self.requested = True
        super().set()

    def clear(self) -> None:
        self.requested = False
        super().clear()


@dataclass(eq=False)
class PendingCall:
    """A call from its start until its end is known.

    It has no slots, so that the recorder need not set the fields that keep their defaults.
    """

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
    # The hazard check is watching its buffers, so it stays tracked although it has ended.
    guarded: bool = False
    notes: dict[str, Any] = field(default_factory=dict)
