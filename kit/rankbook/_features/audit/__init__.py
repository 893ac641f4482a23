"""`--audit`: does the parallel program compute what one process would?

The ranks keep a log of the cell (`on_rank`). The `checks` read only that. The `experiment` runs the
cell again in a sandbox, to compare the two. The `verdict` puts both into a table and a finding.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from rankbook._cluster.feature import CellEnd
from rankbook._cluster.session import Session, SessionFeature
from rankbook._core.findings import Finding, Kind
from rankbook._core.options import CellOptions
from rankbook._core.protocol import Cell
from rankbook._core.records import INCOMPLETE, CellResult
from rankbook._rank.observer import Observer

if TYPE_CHECKING:
    from rankbook._cluster.supervise.task import Task
    from rankbook._plot.theme import Figure
    from rankbook._rank.agent import Agent


class Audit(SessionFeature):
    kinds = (Kind.PARITY, Kind.SUSPECT)

    def check(self, session: Session, cell: Cell, ranks: tuple[int, ...]) -> None:
        if cell.options.audit:
            from rankbook._features.audit.run import check

            check(session, cell.options, ranks)

    def prepare(self, session: Session, cell: Cell) -> None:
        # A reference run has this feature alone, and is not audited in its turn.
        if cell.options.audit and len(session.settings.features) > 1:
            from rankbook._features.audit.run import prepare

            prepare(session)

    def observe(self, agent: Agent, cell: Cell) -> Observer | None:
        if not cell.options.audit:
            return None
        from rankbook._features.audit.on_rank.recorder import AuditObserver

        return AuditObserver(agent, cell)

    def progress(self, result: CellResult, rank: int, value: Any) -> None:
        """Only a reference run reports any: the step that it has reached."""
        result.audit = f"step {value}"

    def conclude(self, end: CellEnd) -> list[Finding]:
        if end.options.audit:
            end.result.audit_outcome = INCOMPLETE
            if end.failed:
                end.result.audit = "Audit: Not checked, because the code failed."
        return []

    def follow_up(self, session: Session, task: Task) -> None:
        if task.cell.options.audit:
            from rankbook._features.audit.run import follow_up

            follow_up(session, task)

    def figure(self, result: CellResult, options: CellOptions) -> Figure | None:
        if not (deviations := result._records.get("Audit")):
            return None
        from rankbook._features.audit.figure import audit_figure

        return audit_figure(deviations)
