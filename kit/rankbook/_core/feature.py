"""How a feature takes part in cells. Every method is optional."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from rankbook._cluster.session import Session
    from rankbook._cluster.supervise.task import Task
    from rankbook._core.options import CellOptions
    from rankbook._core.protocol import Cell, Outcome, Raised
    from rankbook._core.records import CellResult, Finding
    from rankbook._plot.theme import Figure
    from rankbook._rank.agent import Agent
    from rankbook._rank.watch.pending_call import PendingCall

STAGES = ("starting", "refused", "issued", "ended", "released")


class Observer:
    """Lives on a rank. It hears of each stage of a call, possibly on a backend's thread."""

    def starting(self, pending: PendingCall) -> None:
        """The peers are about to be consulted; the inputs are untouched."""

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
        """The groups have been built anew."""


class CellEnd(NamedTuple):
    result: CellResult
    options: CellOptions
    outcomes: Mapping[int, Outcome]
    failed: bool

    def records(self, feature: type[Feature]) -> dict[int, Any]:
        """By rank, leaving out the ranks that have none."""
        found = {rank: o.records.get(feature.__name__) for rank, o in self.outcomes.items()}
        return {rank: record for rank, record in found.items() if record}


class Feature:
    """Registered in `_features/__init__.py`, and sent to the ranks. It keeps no state itself."""

    # The kind of its findings, by which `start(ignore=...)` turns it off.
    warning = ""
    # Other kinds that `ignore` takes, and which the feature itself leaves out.
    kinds: tuple[str, ...] = ()

    def check(self, session: Session, cell: Cell, ranks: tuple[int, ...]) -> None:
        """In the notebook: raise ValueError if the cell cannot be run as it is asked for."""

    def prepare(self, session: Session, cell: Cell) -> None:
        """In the notebook: the cell is about to be sent, and jobs may be sent ahead of it."""

    def install(self, agent: Agent) -> Observer | None:
        """On a watched rank, once: an observer of every cell."""

    def observe(self, agent: Agent, cell: Cell) -> Observer | None:
        """On a rank: an observer of this cell."""

    def sent(self, session: Session, cell: Cell, result: CellResult, timeout: float | None) -> None:
        """In the notebook: one of the user's cells has been sent."""

    def progress(self, result: CellResult, rank: int, value: Any) -> None:
        """In the notebook: add a rank's progress to the result, whose figure is then redrawn."""

    def conclude(self, end: CellEnd) -> list[Finding]:
        """In the notebook: add the ranks' records to the result, and return any warnings."""
        return []

    def follow_up(self, session: Session, task: Task) -> None:
        """In the notebook: the cell has ended and been waited for, and more jobs may be sent."""

    def figure(self, result: CellResult, options: CellOptions) -> Figure | None:
        """In the notebook: what to draw below the cell."""
