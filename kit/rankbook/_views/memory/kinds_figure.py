"""What fills a rank's memory: by kind over the cell, and by module at the peak."""

from collections import Counter, defaultdict
from itertools import groupby
from typing import Any

import numpy as np

from rankbook._core.records import MEMORY_KINDS, Breakdown, CellResult, Moment
from rankbook._core.text import alike, bytes_label, plural, ranks_label
from rankbook._plot import captions
from rankbook._plot.captions import escape, muted, shorten
from rankbook._plot.theme import INK, MUTED, Figure, figure
from rankbook._views.memory.figure import unit_for

# Paul Tol's bright set, which the ranks' colours are not taken from.
COLOURS = dict(
    zip(
        MEMORY_KINDS,
        ("#4477aa", "#ee6677", "#aa3377", "#ccbb44", "#66ccee", "#bbbbbb"),
        strict=True,
    )
)
MOST_STEPS, MOST_ROWS, MOST_COLUMNS = 3, 20, 4
_LEFT, _TOP, _PLOT, _AXIS, _ROW = 56, 106, 230, 44, 20
_NO_MODULE = "(no module)"


def figure_by_kind(result: CellResult, rank: int) -> Figure:
    breakdown = result._breakdowns[rank]
    moments, top, axis = breakdown.moments, breakdown.top, "allocations and frees, in order"
    if (steps := moments[-1].step + 1) > MOST_STEPS:
        moments = [moment for moment in moments if moment.step == top.step]
        axis += f" (step {top.step + 1:,} of {steps:,}, which has the peak)"
    unit, size = unit_for(top.allocated)
    # The last level needs a width too.
    x = np.array([*(m.number for m in moments), moments[-1].number + 1], np.uint32)
    levels = np.array([moment.sizes for moment in (*moments, moments[-1])]) / size
    areas = [
        {
            "type": "scatter",
            "name": kind,
            "x": x,
            "y": levels[:, number].astype(np.float32),
            "stackgroup": "memory",
            "mode": "lines",
            "line": {"shape": "hv", "width": 0, "color": COLOURS[kind]},
            "fillcolor": COLOURS[kind],
            "hovertemplate": f"{kind}: %{{y:,.4~r}} {unit}<extra></extra>",
        }
        for number, kind in enumerate(MEMORY_KINDS)
    ]
    table = _peak_table(result, rank)
    marker = {"x": top.number + 0.5, "y": top.allocated / size, "text": "▼", "showarrow": False}
    notes = [
        _subtitle(result, top, _LEFT),
        marker | {"yanchor": "bottom", "yshift": -3, "font": {"size": 10, "color": INK}},
        captions.footer(table, dy=-_AXIS - 4, dx=12 - _LEFT),
    ]
    bands, names = _phases(moments, int(x[-1]))
    bottom = _AXIS + captions.LINE_HEIGHT * len(table) + 14
    return figure(
        areas,
        title=captions.title(f"Memory of rank {rank} by kind"),
        height=_TOP + _PLOT + bottom,
        margin={"l": _LEFT, "r": 16, "t": _TOP, "b": bottom, "autoexpand": False},
        xaxis={
            "title": {"text": axis, "standoff": 6, "font": {"size": 12}},
            "range": [int(x[0]), int(x[-1])],
            "showgrid": False,
            "zeroline": False,
        },
        yaxis={"title": {"text": unit}, "range": [0, 1.1 * max(top.allocated / size, 1)]},
        annotations=notes + names,
        shapes=bands,
        showlegend=False,
        hovermode="x unified",
    )


def peak_sentence(result: CellResult, top: Moment) -> str:
    place = captions.place(top.file, top.line, result._file, 64)
    when = f" in {top.phase}".replace("optimizer", "the optimizer") if top.phase else ""
    return f"The peak is {bytes_label(top.allocated)}{when}" + (f", at {place}" if place else ".")


def _subtitle(result: CellResult, top: Moment, left: int) -> dict[str, Any]:
    lines = captions.flow(escape(shorten(peak_sentence(result, top), 92)))
    return captions.caption(muted(" <br>".join(lines)), y=1, dy=_TOP - 36, dx=12 - left)


def _phases(moments: list[Moment], end: int) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """A rule above each phase, and its name where there is room."""
    starts = [next(run) for _, run in groupby(moments, lambda moment: moment.phase)]
    edges = [*(moment.number for moment in starts), end]
    rules, names = [], []
    for start, left, right in zip(starts, edges, edges[1:], strict=False):
        share, gap = (right - left) / (end - edges[0]), (end - edges[0]) / 300
        if not start.phase or share < 0.015:
            continue
        rule = {"type": "line", "x0": left + gap, "x1": right - gap, "y0": 1, "y1": 1}
        rules.append(rule | {"yref": "paper", "line": {"color": MUTED, "width": 2}})
        short = {"forward": "fwd", "backward": "bwd", "optimizer": "opt"}[start.phase]
        if share > 0.05:
            name = {"x": (left + right) / 2, "y": 1, "yref": "paper", "yanchor": "bottom"}
            text = start.phase if share > 0.13 else short
            names.append(name | {"text": text, "showarrow": False, "font": {"size": 11}})
    return rules, names


def peak_rows(result: CellResult, rank: int) -> tuple[list[tuple[str, ...]], list[str]]:
    """A table, and a note if it leaves ranks out. Ranks that agree share a column."""
    cells = {
        each: tuple(map(bytes_label, [*reversed(peak.values()), sum(peak.values())]))
        for each, peak in result.peak.items()
    }
    groups = sorted(alike(cells).values(), key=lambda ranks: rank not in ranks)
    shown = sorted(groups[:MOST_COLUMNS])
    labels = ["At the peak", *reversed(MEMORY_KINDS), "total"]
    columns = [(shorten(ranks_label(ranks), 12), *cells[ranks[0]]) for ranks in shown]
    rest = sum(map(len, groups[MOST_COLUMNS:]))
    notes = [f"The result's .peak has {plural(rest, 'more rank')}."] * bool(rest)
    return list(zip(labels, *columns, strict=True)), notes


def _peak_table(result: CellResult, rank: int) -> list[str]:
    """It is also the legend."""
    rows, notes = peak_rows(result, rank)
    keys = [captions.coloured("■", COLOURS.get(label, "white")) for label, *_ in rows]
    lines = captions.table(rows, right=range(1, 9))
    return [*(f"{key} {line}" for key, line in zip(keys, lines, strict=True)), *map(muted, notes)]


def figure_by_module(result: CellResult, rank: int) -> Figure:
    breakdown = result._breakdowns[rank]
    rows = _rows(breakdown)
    totals = [own.total() for own in rows.values()]
    unit, size = unit_for(max(totals, default=0))
    labels = [escape(name if len(name) <= 26 else f"…{name[-25:]}") for name in rows]
    kinds = [kind for kind in MEMORY_KINDS if result.peak[rank][kind]]
    bars = [
        {
            "type": "bar",
            "orientation": "h",
            "name": kind,
            "y": list(map(escape, rows)),
            "x": [own[kind] / size for own in rows.values()],
            "marker": {"color": COLOURS[kind], "line": {"width": 0}},
            "hovertemplate": f"{kind}: %{{x:,.4~r}} {unit}<extra></extra>",
        }
        for kind in kinds
    ]
    left = 24 + 7 * max(map(len, labels), default=0)
    keys = captions.legend({kind: COLOURS[kind] for kind in kinds})
    notes = [
        _subtitle(result, breakdown.top, left),
        captions.caption("<br>".join(keys), y=1, dx=12 - left, yanchor="bottom", font={"size": 11}),
    ]
    for row, total in enumerate(totals):
        place = {"x": total / size, "y": row, "xanchor": "left", "showarrow": False}
        notes.append(place | {"text": bytes_label(total), "font": {"size": 11, "color": MUTED}})
    return figure(
        bars,
        title=captions.title(f"Peak memory of rank {rank} by module"),
        height=_TOP + _ROW * max(len(rows), 1) + _AXIS,
        margin={"l": left, "r": 70, "t": _TOP, "b": _AXIS, "autoexpand": False},
        xaxis={
            "title": {"text": unit, "standoff": 6},
            "range": [0, 1.001 * max([*totals, 1]) / size],
        },
        yaxis={
            "type": "category",
            "range": [len(rows) - 0.5, -0.5],
            # A number would be taken for the name of a Sequential's layer.
            "tickvals": list(map(escape, rows)),
            "ticktext": labels,
            "ticklabelstandoff": 4,
            "showgrid": False,
        },
        annotations=notes,
        barmode="stack",
        showlegend=False,
        hovermode="y unified",
    )


def _rows(breakdown: Breakdown) -> dict[str, Counter[str]]:
    """The largest first. Modules are gathered at the deepest level that fits the figure."""

    def gathered(depth: int) -> dict[str, Counter[str]]:
        rows: dict[str, Counter[str]] = defaultdict(Counter)
        for name, sizes in breakdown.modules.items():
            rows[".".join(name.split(".")[:depth]) or _NO_MODULE].update(sizes)
        return rows

    rows = gathered(1)
    for depth in range(2, 2 + max((name.count(".") for name in breakdown.modules), default=0)):
        deeper = gathered(depth)
        # One row for all the layers would say nothing.
        if len(deeper) > MOST_ROWS and not any(
            2 * own.total() > breakdown.top.allocated and name not in deeper
            for name, own in rows.items()
        ):
            break
        rows = deeper
    ordered = sorted(rows.items(), key=lambda row: (-row[1].total(), len(row[0]), row[0]))
    if len(ordered) > MOST_ROWS:
        rest = [own for _, own in ordered[MOST_ROWS - 1 :]]
        ordered[MOST_ROWS - 1 :] = [(f"({len(rest):,} more)", sum(rest, Counter[str]()))]
    return dict(ordered)
