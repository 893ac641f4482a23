"""`--traffic` and `lab.traffic`: who sends what, by mesh dimension, module, phase, op and line."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rankbook._cluster.feature import Feature
from rankbook._core.options import CellOptions
from rankbook._core.records import CellResult

if TYPE_CHECKING:
    from rankbook._plot.theme import Figure


class Traffic(Feature):
    def figure(self, result: CellResult, options: CellOptions) -> Figure | None:
        if not options.traffic:
            return None
        from rankbook._views.traffic.figure import traffic_figure

        return traffic_figure(result)

    def summary(self, result: CellResult, options: CellOptions) -> str:
        if not options.traffic:
            return ""
        from rankbook._views.traffic.figure import traffic_text

        return traffic_text(result)
