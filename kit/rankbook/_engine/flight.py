"""A call under way, and how the rest of the engine hears of it."""

from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from rankbook._devices import Backend
from rankbook._engine.internals.dispatcher import Tensors
from rankbook._records import Call


class Stopped(KeyboardInterrupt):
    """The notebook has stopped the cell."""


@dataclass(slots=True, eq=False)
class Flight:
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
    work: dist.Work | None = None
    # None for a call that ends only in `wait()`.
    future: Any = None
    seen_done: float | None = None
    # The order of dimensions in memory, and whether the first member to call has another.
    layout: str = ""
    layouts_differ: bool = False
    notes: dict[str, Any] = field(default_factory=dict)


class Observer:
    """Told of each stage of a call, possibly on a backend's thread."""

    def starting(self, flight: Flight) -> None:
        """The peers are about to be consulted; the inputs are untouched."""

    def issued(self, flight: Flight) -> None:
        """The transport has the call."""

    def ended(self, flight: Flight) -> None:
        """The outputs hold the result."""

    def released(self, flight: Flight) -> None:
        """The program has waited for the call."""
