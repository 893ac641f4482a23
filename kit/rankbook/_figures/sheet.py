"""Draws tables of tensors.

A figure has two traces in pixel coordinates: a bar for each element, and all other text. However
many tensors there are, that keeps it small, and a selector has only two traces to swap.
"""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from rankbook._figures.captions import escape, shorten
from rankbook._figures.layout import (
    CHARACTER,
    COLUMN_GAP,
    LABEL_WIDTH,
    LINE,
    MARGIN,
    ROW_GAP,
    WIDTH,
    Box,
    Column,
    Entry,
    Style,
    corner,
    fit,
)
from rankbook._figures.numbers import short_number
from rankbook._figures.theme import INK, MUTED, Figure, figure, rank_colour, tint
from rankbook._records import Snapshot
from rankbook._text import tensor_label

MAX_CELLS = 2400
COMBINED = "#3d4451"
UNKNOWN = "#eceef1"
NONFINITE = "#c4001d"
_KEY = {COMBINED: "several ranks combined", NONFINITE: "NaN or infinity"}
_TITLE_HEIGHT = 40
_TEXT_COLUMNS = (WIDTH - 2 * MARGIN) // CHARACTER


@dataclass
class Panel:
    """A table with a row for each rank. All its text is plain; drawing escapes it."""

    heading: str
    columns: list[Column]
    place: str = ""
    roles: dict[int, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


class Sheet:
    """Panels and lines of text, one below another."""

    def __init__(self) -> None:
        self.cells: list[tuple[float, int, int, int, str, str, str]] = []
        self.labels: list[tuple[int, int, str]] = []
        self.height = 0

    def write(self, text: str, colour: str = MUTED) -> None:
        for line in textwrap.wrap(text, _TEXT_COLUMNS, max_lines=4, placeholder="…"):
            self._label(MARGIN, self.height, _coloured(line, colour))
            self.height += 18

    def add(self, panel: Panel, budget: int = MAX_CELLS, *, heading: bool = False) -> None:
        if heading:
            self.height += 12 if self.height else 0
            self._label(MARGIN, self.height, _bold(shorten(panel.heading, 90)))
            self.height += 20
        self.write(shorten(panel.place, _TEXT_COLUMNS))
        columns, subtitles = zip(*map(_with_shapes, panel.columns), strict=True)
        style, boxes, widths, heights = fit(list(columns), budget)
        lefts = [MARGIN + LABEL_WIDTH + sum(widths[:c]) + c * COLUMN_GAP for c in range(len(boxes))]
        self.height += 4
        self._headers([column.title for column in columns], lefts, _bold)
        self._headers(subtitles, lefts, partial(_coloured, colour=MUTED))
        self.height += 8

        first = len(self.cells)
        scale = None if style.numbers else _scale(list(columns))
        for rank, height in heights.items():
            role = _coloured(f" {panel.roles[rank]}", MUTED) if rank in panel.roles else ""
            swatch = _coloured("■", rank_colour(rank))
            self._label(MARGIN, self.height, f"{swatch} rank {rank}{role}")
            for left, column, box in zip(lefts, columns, boxes, strict=True):
                if rank in box:
                    self._draw(column.entries[rank], box[rank], left, style, scale)
            self.height += height + ROW_GAP + (4 if height > LINE else 0)

        used = {colour for *_, colour, _, _ in self.cells[first:]}
        if key := [_coloured("■ ", c) + _coloured(t, MUTED) for c, t in _KEY.items() if c in used]:
            self._label(MARGIN, self.height, "    ".join(key))
            self.height += 18
        if scale:
            low, high = map(short_number, scale)
            self.write(
                f"Too many numbers to print. Shades run from {low} to {high}; hover to read."
            )
        for note in (_cuts(list(columns), style), *panel.notes):
            self.write(note)

    def _headers(self, texts: Sequence[str], lefts: list[int], dress: Callable[[str], str]) -> None:
        for text, left, right in zip(texts, lefts, [*lefts[1:], WIDTH], strict=True):
            self._label(left, self.height, dress(shorten(text, (right - left) // CHARACTER - 1)))
        self.height += 16 if any(texts) else 0

    def _label(self, x: int, top: int, text: str) -> None:
        if text:
            self.labels.append((x, top + LINE // 2, text))

    def _draw(
        self, entry: Entry, box: Box, left: int, style: Style, scale: tuple[float, float] | None
    ) -> None:
        for x, y, text in box.marks:
            self._label(left + x, self.height + y, _coloured(text, MUTED))
        gap = 2 if style.numbers else 1
        size = (style.width - gap, style.height - gap)
        for block in box.blocks:
            values = entry.tensors[block.k].values
            finite = np.isfinite(values)
            for index, across, down in block.cells():
                value = values.item(index)
                colour, hover = entry.describe(block.k, index)
                if colour != UNKNOWN and not finite[index]:
                    colour = NONFINITE
                elif colour != UNKNOWN and scale:
                    # Halved, so that the differences of finite values are finite.
                    low, high = scale[0] / 2, scale[1] / 2
                    level = (_real(value) / 2 - low) / (high - low or np.inf)
                    colour = tint(colour, 0.3 + 0.7 * round(level, 1))
                elif colour not in (UNKNOWN, COMBINED):
                    colour = tint(colour, 0.5)
                text = short_number(value) if style.numbers else ""
                if len(text) * CHARACTER > style.width:
                    text = "?"
                x = left + block.x + across * style.width + size[0] // 2
                y = self.height + block.y + down * style.height + 1
                self.cells.append((x, y, *size, colour, text, hover))

    def traces(self) -> list[dict[str, Any]]:
        """The parts of the two traces that differ from sheet to sheet."""
        x, base, width, y, colour, text, hover = _transposed(self.cells, 7)
        label_x, label_y, label = _transposed(self.labels, 3)
        cells = {"x": x, "base": base, "y": y, "text": text, "hovertext": hover}
        cells["width"] = width[0] if len(set(width)) == 1 else width
        return [
            {**cells, "marker": {"color": colour}},
            {"x": label_x, "y": label_y, "text": label},
        ]


def sheet_figure(title: str, sheets: dict[str, Sheet]) -> Figure:
    """A figure of the first sheet, with a selector if there are more."""
    pages = {name: sheet.traces() for name, sheet in sheets.items()}
    cells, labels = next(iter(pages.values()))
    height = max(sheet.height for sheet in sheets.values()) + 12
    top = _TITLE_HEIGHT + (40 if len(pages) > 1 else 0)
    axis = {"visible": False, "fixedrange": True}
    return figure(
        [
            {
                "type": "bar",
                "hoverinfo": "text",
                "textposition": "inside",
                "insidetextanchor": "middle",
                "textangle": 0,
                "textfont": {"size": 11},
                **cells,
            },
            {
                "type": "scatter",
                "mode": "text",
                "hoverinfo": "skip",
                "textposition": "middle right",
                **labels,
            },
        ],
        title={
            "text": escape(shorten(title, 85)),
            "font": {"size": 15},
            "x": MARGIN / WIDTH,
            "y": 1,
            "yanchor": "top",
            "pad": {"t": 16},
        },
        width=WIDTH,
        height=height + top,
        margin={"l": 0, "r": 0, "t": top, "b": 0},
        xaxis={**axis, "range": [0, WIDTH]},
        yaxis={**axis, "range": [height, 0]},
        showlegend=False,
        modebar={"remove": ["select", "lasso"]},
        hovermode="closest",
        hoverlabel={"bgcolor": "white", "font": {"color": INK}, "align": "left"},
        updatemenus=[_selector(pages)] if len(pages) > 1 else [],
    )


def message_figure(title: str, text: str) -> Figure:
    sheet = Sheet()
    sheet.write(text)
    return sheet_figure(title, {"": sheet})


def _selector(pages: dict[str, list[dict[str, Any]]]) -> dict[str, Any]:
    buttons = []
    for name, (cells, labels) in pages.items():
        update = {key: [cells[key], labels.get(key)] for key in cells if key != "marker"}
        update["marker.color"] = [cells["marker"]["color"], None]
        buttons.append({"label": escape(shorten(name, 90)), "method": "restyle", "args": [update]})
    position = {"x": MARGIN / WIDTH, "xanchor": "left", "y": 1, "yanchor": "bottom"}
    return {"buttons": buttons, "bgcolor": "white", "pad": {"b": 4}, **position}


def _with_shapes(column: Column) -> tuple[Column, str]:
    """The column and its subtitle. Shapes that differ between ranks go beside each entry."""
    labels = {rank: _shapes(e.tensors) for rank, e in column.entries.items() if e.tensors}
    if len(set(labels.values())) <= 1:
        return column, next(iter(labels.values()), "")
    entries = {
        rank: replace(entry, note=f"{shorten(labels.get(rank, ''), 26)} {entry.note}".strip())
        for rank, entry in column.entries.items()
    }
    return replace(column, entries=entries), ""


def _shapes(tensors: list[Snapshot]) -> str:
    labels = {tensor_label(tensor.dtype, tensor.shape) for tensor in tensors}
    if len(labels) > 1:
        return f"{len(tensors)} tensors"
    return labels.pop() if len(tensors) == 1 else f"{len(tensors)} × {labels.pop()}"


def _cuts(columns: list[Column], style: Style) -> str:
    cuts = {
        f"{list(drawn)} of {list(tensor.shape)}": None
        for column in columns
        for entry in column.entries.values()
        for tensor in entry.tensors[: style.tensors]
        if 0 not in tensor.shape and (drawn := corner(tensor, style.cap)) != tensor.shape
    }
    return f"Too large to draw whole. Showing the leading {', '.join(cuts)}." if cuts else ""


def _real(value: complex) -> float:
    return abs(value) if isinstance(value, complex) else float(value)


def _scale(columns: list[Column]) -> tuple[float, float]:
    levels = [
        _real(value)
        for column in columns
        if not column.undefined
        for entry in column.entries.values()
        for tensor in entry.tensors
        for value in tensor.values[np.isfinite(tensor.values)].tolist()
    ]
    return min(levels, default=0), max(levels, default=0)


def _transposed(rows: list[Any], width: int) -> list[Any]:
    return [[row[n] for row in rows] for n in range(width)]


def _coloured(text: str, colour: str) -> str:
    return f"<span style='color:{colour}'>{escape(text)}</span>" if text else ""


def _bold(text: str) -> str:
    return f"<b>{escape(text)}</b>" if text else ""
