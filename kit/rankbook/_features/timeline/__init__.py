"""`--timeline` and `lab.timeline`: a cell's calls on one clock, and who held the others up."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rankbook._cluster.feature import CellEnd, Feature
from rankbook._core.findings import Finding
from rankbook._core.options import CellOptions
from rankbook._core.protocol import Cell
from rankbook._core.records import CellResult
from rankbook._diagnose.step_time import PROFILES
from rankbook._rank.observer import Observer

if TYPE_CHECKING:
    from rankbook._plot.theme import Figure
    from rankbook._rank.agent import Agent


class Timeline(Feature):
    def install(self, agent: Agent) -> Observer:
        from rankbook._features.timeline.on_rank.passes import Passes

        return Passes()

    def observe(self, agent: Agent, cell: Cell) -> None:
        if passes := agent.installed.get(type(self).__name__):
            vars(passes).update(follows_modules=cell.options.timeline)

    def conclude(self, end: CellEnd) -> list[Finding]:
        profiles = end.result._records[PROFILES] = end.records(Timeline)
        end.result._passes = {rank: own.passes for rank, own in profiles.items() if own.passes}
        return []

    def figure(self, result: CellResult, options: CellOptions) -> Figure | None:
        if not options.timeline:
            return None
        from rankbook._views.timeline.figure import timeline_figure

        return timeline_figure(result)

    def summary(self, result: CellResult, options: CellOptions) -> str:
        if not options.timeline:
            return ""
        from rankbook._views.timeline.figure import timeline_text

        return timeline_text(result)
