"""How a feature takes part in a cell on a rank. Every method is optional.

The notebook's process imports this too, so it must not import torch.
"""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

from rankbook._core.protocol import Raised

if TYPE_CHECKING:
    from rankbook._rank.watch.pending_call import PendingCall

STAGES = ("starting", "refused", "issued", "ended", "released")


class CellDiscarded(BaseException):
    """An observer ends the cell with this if its models will not be used again."""


class Observer:
    """Lives on a rank. It is told of each stage of a call, possibly on a backend's thread."""

    def starting(self, pending: PendingCall) -> None:
        """The call is about to be checked against the peers'. Its inputs are still untouched."""

    def refused(self, pending: PendingCall) -> None:
        """The transport did not take the call."""

    def issued(self, pending: PendingCall) -> None:
        """The transport has the call."""

    def ended(self, pending: PendingCall) -> None:
        """The outputs hold the result, or will for whatever the current stream runs next."""

    def released(self, pending: PendingCall) -> None:
        """The program has waited for the call."""

    def around(self) -> contextlib.AbstractContextManager[object]:
        """Encloses the cell's code."""
        return contextlib.nullcontext()

    def tick(self) -> None:
        """Called ten times a second while the cell runs, on the control thread."""

    def progress(self) -> object:
        """What `Feature.progress` gets while the cell runs. Called on the control thread."""

    def leaving(self, names: dict[str, Any], raised: Raised | None) -> None:
        """The code has ended, and its frames are still alive. `names` are those in view there."""

    def record(self, raised: Raised | None, readable: bool) -> object:
        """What `Feature.conclude` gets. Unless `readable`, a tensor's values may never come."""

    def rebuilt(self) -> None:
        """The groups have been rebuilt."""
