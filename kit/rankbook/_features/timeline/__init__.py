"""`--timeline` and `lab.timeline`: a cell's calls on one clock, and who held the others up."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rankbook._core.feature import Feature
from rankbook._core.options import CellOptions
from rankbook._core.records import CellResult

if TYPE_CHECKING:
    from rankbook._plot.theme import Figure


class Timeline(Feature):
    def figure(self, result: CellResult, options: CellOptions) -> Figure | None:
        if not options.timeline:
            return None
        from rankbook._features.timeline.figure import timeline_figure

        return timeline_figure(result)
