"""One variable across the ranks."""

from __future__ import annotations

import math

from rankbook._core.records import Snapshot
from rankbook._core.text import alike, ranks_label
from rankbook._plot.captions import escape, muted, shorten, title
from rankbook._plot.layout import Column, Index, TableEntry
from rankbook._plot.numbers import full_number
from rankbook._plot.panel import Panel, add_panel
from rankbook._plot.sheet import Sheet, sheet_figure
from rankbook._plot.theme import Figure, figure, rank_colour
from rankbook._views.tensors.collective_origin import Buffers


def tensor_figure(name: str, snapshots: dict[int, list[Snapshot] | str | None]) -> Figure:
    """Draws each rank's tensor, or list of tensors, or words for it. None is no such variable."""
    label = escape(shorten(name, 40))

    def entry(rank: int, tensors: list[Snapshot] | str | None) -> TableEntry:
        if isinstance(tensors, str):
            return TableEntry(note=tensors)
        if not tensors:
            return TableEntry(note="not defined" if tensors is None else "no tensors")
        buffers = Buffers(tensors)

        def describe(k: int, index: Index) -> tuple[str, str]:
            value = full_number(buffers.value(k, index))
            return rank_colour(rank), f"{label}{buffers.name(k, index)} = {value}"

        return TableEntry(tensors, describe)

    sheet = Sheet()
    add_panel(sheet, Panel([Column("", {r: entry(r, found) for r, found in snapshots.items()})]))
    return sheet_figure(name, {"": sheet})


def curves_figure(
    name: str,
    series: dict[int, tuple[list[int], list[float]]],
    absent: dict[int, str] | None = None,
) -> Figure:
    """Draws a line for each rank, from its indices and values."""
    data = []
    for rank, (indices, values) in sorted(series.items()):
        broken = sum(not math.isfinite(value) for value in values)
        data.append(
            {
                "type": "scatter",
                "name": f"rank {rank}" + (f" ({broken:,} NaN or infinite)" if broken else ""),
                "x": indices,
                "y": [value if math.isfinite(value) else None for value in values],
                # A point between two gaps has no line to show it.
                "mode": "lines+markers" if broken or len(values) <= 50 else "lines",
                "line": {"color": rank_colour(rank), "width": 2},
                "marker": {"size": 5},
            }
        )
    label = escape(shorten(name, 40))
    remarks = [f"{words} on {ranks_label(ranks)}" for words, ranks in alike(absent or {}).items()]
    return figure(
        data,
        title=title(label + muted("".join(f"; {remark}" for remark in remarks))),
        height=max(340, 110 + 20 * min(len(data), 16)),
        margin={"l": 64, "r": 16, "t": 48, "b": 48},
        xaxis={"title": {"text": "index", "standoff": 6}, "zeroline": False},
        yaxis={"title": {"text": label}, "zeroline": False, "automargin": True},
        showlegend=True,
    )
