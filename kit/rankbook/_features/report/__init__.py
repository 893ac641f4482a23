"""Bug reports: what is kept, scrubbing, writing, replaying and shrinking."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rankbook._core.feature import CellEnd, Feature
from rankbook._core.protocol import Cell
from rankbook._core.records import CellResult, Finding
from rankbook._features.report.history import History, keep_modules

if TYPE_CHECKING:
    from rankbook._cluster.session import Session


class Reports(Feature):
    def sent(self, session: Session, cell: Cell, result: CellResult, timeout: float | None) -> None:
        session.state(History).sent(cell, result, timeout=timeout, size=session.world_size)

    def conclude(self, end: CellEnd) -> list[Finding]:
        if end.failed:
            keep_modules(end.result)
        return []
