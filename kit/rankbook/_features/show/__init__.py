"""`--show`, `lab.show` and `lab.steps`: tensors before and after calls, and across the ranks."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rankbook._cluster.feature import Feature
from rankbook._core.options import CellOptions
from rankbook._core.protocol import Cell
from rankbook._core.records import CellResult
from rankbook._rank.observer import Observer

if TYPE_CHECKING:
    from rankbook._plot.theme import Figure
    from rankbook._rank.agent import Agent


class Show(Feature):
    def observe(self, agent: Agent, cell: Cell) -> Observer | None:
        from rankbook._features.show.on_rank import Snapshotter

        # Following buffers keeps them alive for longer, which memory curves would show.
        buffers = not cell.options.memory
        return Snapshotter(buffers, agent.watcher.clock) if cell.options.show else None

    def figure(self, result: CellResult, options: CellOptions) -> Figure | None:
        if not (options.show and (result.ok or any(call.after for call in result.calls))):
            return None
        from rankbook._views.tensors.collective import collective_figure

        return collective_figure(result.calls, watched=result._watched)
