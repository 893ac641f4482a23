"""`--timeline` and `lab.timeline`: a cell's calls on one clock, and who held the others up."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rankbook._cluster.feature import CellEnd, Feature
from rankbook._core.findings import Finding
from rankbook._core.options import CellOptions
from rankbook._core.protocol import Cell
from rankbook._core.records import CellResult
from rankbook._rank.observer import Observer

if TYPE_CHECKING:
    from rankbook._plot.theme import Figure
    from rankbook._rank.agent import Agent


class Timeline(Feature):
    def install(self, agent: Agent) -> Observer:
        from rankbook._features.timeline.on_rank import Passes

        return Passes()

    def observe(self, agent: Agent, cell: Cell) -> None:
        if passes := agent.installed.get(type(self).__name__):
            vars(passes).update(follows_modules=cell.options.timeline)

    def conclude(self, end: CellEnd) -> list[Finding]:
        end.result._passes = end.records(Timeline)
        return []

    def figure(self, result: CellResult, options: CellOptions) -> Figure | None:
        if not options.timeline:
            return None
        from rankbook._views.timeline.figure import timeline_figure

        return timeline_figure(result)
