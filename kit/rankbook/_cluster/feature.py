"""How a feature takes part in cells. Every method is optional."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from rankbook._rank.feature import RankFeature

if TYPE_CHECKING:
    from rankbook._core.findings import Finding
    from rankbook._core.options import CellOptions
    from rankbook._core.protocol import Outcome
    from rankbook._core.records import CellResult
    from rankbook._plot.theme import Figure


class CellEnd(NamedTuple):
    result: CellResult
    options: CellOptions
    outcomes: Mapping[int, Outcome]
    failed: bool

    def records(self, feature: type[Feature]) -> dict[int, Any]:
        """By rank, leaving out the ranks that have none."""
        found = {rank: o.records.get(feature.__name__) for rank, o in self.outcomes.items()}
        return {rank: record for rank, record in found.items() if record}


class Feature(RankFeature):
    """Registered in `_features/__init__.py`, and sent to the ranks. It keeps no state itself."""

    # Other kinds that `ignore` takes, and which the feature itself leaves out.
    kinds: tuple[str, ...] = ()

    def progress(self, result: CellResult, rank: int, value: Any) -> None:
        """In the notebook: add a rank's progress to the result, whose figure is then redrawn."""

    def conclude(self, end: CellEnd) -> list[Finding]:
        """In the notebook: add the ranks' records to the result, and return any warnings."""
        return []

    def figure(self, result: CellResult, options: CellOptions) -> Figure | None:
        """In the notebook: what to draw below the cell."""

    def summary(self, result: CellResult, options: CellOptions) -> str:
        """In a terminal: the figure's headline and a short table."""
        return ""
