"""Draws a table of tensors, with a row for each rank, on a sheet."""

import cmath
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from rankbook._core.records import Snapshot
from rankbook._core.text import tensor_label
from rankbook._plot.captions import TEXT_COLUMNS, bold, coloured, escape, muted, rank_key, shorten
from rankbook._plot.layout import (
    CHARACTER,
    COLUMN_GAP,
    LABEL_WIDTH,
    LINE,
    MARGIN,
    ROW_GAP,
    WIDTH,
    Box,
    Column,
    Style,
    TableEntry,
    corner,
    fit,
    length,
)
from rankbook._plot.numbers import ROUNDED, is_rounded, short_number
from rankbook._plot.sheet import COMBINED, NONFINITE, UNKNOWN, Sheet, Tile
from rankbook._plot.theme import tint

MAX_CELLS = 2400
_KEY = {COMBINED: "several ranks combined", NONFINITE: "NaN or infinity"}

# The lowest and the highest value, when cells are shaded in place of showing numbers.
_Scale = tuple[float, float] | None


@dataclass
class Panel:
    """All its text is plain; drawing escapes it."""

    columns: list[Column]
    heading: str = ""
    place: str = ""
    roles: dict[int, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def add_panel(
    sheet: Sheet, panel: Panel, budget: int = MAX_CELLS, *, heading: bool = False
) -> None:
    if heading:
        sheet.height += 12 if sheet.height else 0
        sheet.line((MARGIN, bold(escape(shorten(panel.heading, 90)))))
    sheet.write(shorten(panel.place, TEXT_COLUMNS))
    columns, subtitles = zip(*map(_with_shapes, panel.columns), strict=True)
    style, boxes, widths, heights = fit(columns, budget)
    lefts = [MARGIN + LABEL_WIDTH + sum(widths[:c]) + c * COLUMN_GAP for c in range(len(boxes))]
    sheet.height += 4
    _add_headers(sheet, [column.title for column in columns], lefts, bold)
    _add_headers(sheet, subtitles, lefts, muted)
    sheet.height += 4

    first = len(sheet.cells)
    scale = None if style.numbers else _scale(columns)
    for rank, height in heights.items():
        role = muted(f" {panel.roles[rank]}") if rank in panel.roles else ""
        sheet.label(MARGIN, sheet.height, rank_key(rank) + role)
        for left, column, box in zip(lefts, columns, boxes, strict=True):
            if rank in box:
                _add_entry(sheet, column.entries[rank], box[rank], left, style, scale)
        sheet.height += height + ROW_GAP + (4 if height > LINE else 0)

    used = {colour for *_, colour, _, _ in sheet.cells[first:]}
    if key := [coloured("■ ", c) + muted(text) for c, text in _KEY.items() if c in used]:
        sheet.line((MARGIN, "    ".join(key)))
    if scale:
        low, high = map(short_number, scale)
        sheet.write(f"Too many numbers to print. Shades run from {low} to {high}; hover to read.")
    elif any(map(is_rounded, _drawn(columns, boxes))):
        sheet.write(ROUNDED)
    for note in (_cuts(columns, style), *panel.notes):
        sheet.write(note)


def _drawn(columns: Sequence[Column], boxes: Sequence[Mapping[int, Box]]) -> Iterator[complex]:
    for column, by_rank in zip(columns, boxes, strict=True):
        for rank, box in () if column.undefined else by_rank.items():
            for block in box.blocks:
                values = column.entries[rank].tensors[block.k].values
                yield from (values.item(index) for index, _, _ in block.cells())


def _add_headers(
    sheet: Sheet, texts: Sequence[str], lefts: list[int], dress: Callable[[str], str]
) -> None:
    if any(texts):
        spans = zip(texts, lefts, [*lefts[1:], WIDTH], strict=True)
        sheet.line(
            *(
                (x, dress(escape(shorten(text, (end - x) // CHARACTER - 1))))
                for text, x, end in spans
            )
        )


def _add_entry(
    sheet: Sheet, entry: TableEntry, box: Box, left: int, style: Style, scale: _Scale
) -> None:
    for x, y, text in box.marks:
        sheet.label(left + x, sheet.height + y, muted(escape(text)))
    for block in box.blocks:
        values = entry.tensors[block.k].values
        for index, across, down in block.cells():
            value = values.item(index)
            colour, hover = entry.describe(block.k, index)
            text = short_number(value) if style.numbers else ""
            if len(text) * CHARACTER > style.width:
                text = "?"
            x = left + block.x + across * style.width
            y = sheet.height + block.y + down * style.height
            cell = Tile(_fill(colour, value, scale), text, hover)
            sheet.cell(x, y, style.width, style.height, cell)


def _fill(colour: str, value: complex, scale: _Scale) -> str:
    if colour == UNKNOWN:
        return colour
    if not cmath.isfinite(value):
        return NONFINITE
    if scale:
        # Halved, so that the differences of finite values are finite.
        low, high = scale[0] / 2, scale[1] / 2
        level = (_real(value) / 2 - low) / (high - low or np.inf)
        return tint(colour, 0.3 + 0.7 * round(level, 1))
    return colour if colour == COMBINED else tint(colour, 0.5)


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
    if any(tensor.dtype == "None" for tensor in tensors):
        return f"a list of {length(tensors):,}"
    if len(labels) > 1 or length(tensors) > len(tensors):
        return f"{length(tensors):,} tensors"
    return labels.pop() if len(tensors) == 1 else f"{len(tensors)} × {labels.pop()}"


def _cuts(columns: Sequence[Column], style: Style) -> str:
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


def _scale(columns: Sequence[Column]) -> tuple[float, float]:
    levels = [
        _real(value)
        for column in columns
        if not column.undefined
        for entry in column.entries.values()
        for tensor in entry.tensors
        for value in tensor.values[np.isfinite(tensor.values)].tolist()
    ]
    return min(levels, default=0), max(levels, default=0)
