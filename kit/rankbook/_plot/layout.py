"""Fits a table of tensors, a row for each rank, into a figure. All lengths are in pixels."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

import numpy as np

from rankbook._core.records import Snapshot
from rankbook._plot.display import SHEET_WIDTH
from rankbook._plot.numbers import short_number

Index = tuple[int, ...]

WIDTH = SHEET_WIDTH
MARGIN = 16
LABEL_WIDTH = 104
COLUMN_GAP = 24
ROW_GAP = 8
LINE = 22
CHARACTER = 7
_MIN_COLUMN = 170
_BLOCK_GAP = 7
_ELLIPSIS = 16


@dataclass
class TableEntry:
    """One rank's tensors in one column. `describe(k, index)` is an element's colour and hover."""

    tensors: list[Snapshot] = field(default_factory=list)
    describe: Callable[[int, Index], tuple[str, str]] = lambda k, index: ("", "")
    note: str = ""


@dataclass
class Column:
    title: str
    entries: dict[int, TableEntry]
    # Uninitialised memory holds very long numbers, which must not set the size of the cells.
    undefined: bool = False


class Style(NamedTuple):
    """Cells, with or without numbers, for at most `cap` elements of each of `tensors` tensors."""

    width: int
    height: int
    numbers: bool
    cap: int
    tensors: int


class Block(NamedTuple):
    """A matrix of cells: the last two dims of tensor `k` at `lead`, or a vector in lines."""

    k: int
    lead: Index
    shape: Index
    across: int
    x: int
    y: int

    def cells(self) -> Iterator[tuple[Index, int, int]]:
        """Each element's index, column and line."""
        for n, index in enumerate(product(*map(range, self.shape))):
            yield self.lead + index, n % self.across, n // self.across


@dataclass
class Box:
    """An entry, laid out. `marks` are the texts among its blocks, as (x, y, text)."""

    blocks: list[Block] = field(default_factory=list)
    marks: list[tuple[int, int, str]] = field(default_factory=list)
    width: int = 0
    height: int = LINE


class Layout(NamedTuple):
    style: Style
    boxes: list[dict[int, Box]]
    widths: list[int]
    heights: dict[int, int]


def length(tensors: list[Snapshot]) -> int:
    """Of the list that they were taken from."""
    return len(tensors) + sum(tensor._more for tensor in tensors)


def corner(snapshot: Snapshot, cap: int) -> Index:
    """The shape of the leading corner that is drawn."""
    shape = list(snapshot.values.shape)
    while math.prod(shape) > cap:
        longest = shape.index(max(shape))
        shape[longest] = 1 << (shape[longest] - 1).bit_length() - 1
    return tuple(shape)


def fit(columns: Sequence[Column], budget: int) -> Layout:
    """The most informative layout with at most `budget` cells that is not too tall or wide."""
    ranks = sorted({rank for column in columns for rank in column.entries})
    # At 8 ranks, the 64 numbers that each has gathered still fit.
    tallest = max(720, min(200 * len(ranks), 1600), 48 * len(ranks))
    for style in _styles(columns, budget):
        layout = _arrange(columns, ranks, style)
        width = sum(layout.widths) + COLUMN_GAP * (len(columns) - 1)
        height = sum(layout.heights.values())
        if width <= WIDTH - LABEL_WIDTH - 2 * MARGIN and height <= tallest:
            break
    return layout


def _styles(columns: Sequence[Column], budget: int) -> Iterator[Style]:
    """Everything with numbers, then everything without, then ever smaller corners with numbers."""
    entries = [(entry, column) for column in columns for entry in column.entries.values()]
    every = [tensor for entry, _ in entries for tensor in entry.tensors]
    cap = max([1, *(tensor.values.size for tensor in every)])
    count = max([1, *(len(entry.tensors) for entry, _ in entries)])
    whole = not any(tensor.truncated for tensor in every)
    while True:
        drawn = [
            (np.asarray(tensor.values[tuple(map(slice, corner(tensor, cap)))]), column)
            for entry, column in entries
            for tensor in entry.tensors[:count]
        ]
        last = cap == count == 1
        if last or sum(values.size for values, _ in drawn) <= budget:
            numbers = {n for values, c in drawn if not c.undefined for n in values.ravel().tolist()}
            longest = max([2, *(len(short_number(number)) for number in numbers)])
            yield Style(longest * CHARACTER + 11, LINE, True, cap, count)
            if whole:
                yield from (Style(side, side, False, cap, count) for side in (12, 7))
        if last:
            return
        whole = False
        if cap > 1:
            cap = 1 << (cap - 1).bit_length() - 1
        else:
            count //= 2


def _arrange(columns: Sequence[Column], ranks: list[int], style: Style) -> Layout:
    def boxes_within(column: Column, limit: int) -> dict[int, Box]:
        return {rank: _flow(entry, style, limit) for rank, entry in column.entries.items()}

    def width_of(boxes: dict[int, Box]) -> int:
        return max([_MIN_COLUMN, *(box.width for box in boxes.values())])

    room = WIDTH - LABEL_WIDTH - 2 * MARGIN - COLUMN_GAP * (len(columns) - 1)
    boxes = [boxes_within(column, 1 << 30) for column in columns]
    shares: dict[int, int] = {}
    # Narrow columns choose first, and leave what they do not need to the wide ones. Columns of
    # one width wrap alike, or equal shapes would look different.
    for placed, c in enumerate(sorted(range(len(columns)), key=lambda c: width_of(boxes[c]))):
        share = shares.setdefault(width_of(boxes[c]), room // (len(columns) - placed))
        if width_of(boxes[c]) > share:
            boxes[c] = boxes_within(columns[c], share)
        room -= width_of(boxes[c])
    heights = {rank: max(b[rank].height for b in boxes if rank in b) for rank in ranks}
    return Layout(style, boxes, [width_of(b) for b in boxes], heights)


def _flow(entry: TableEntry, style: Style, limit: int) -> Box:
    """Sets an entry's matrices side by side, like words, in lines of at most `limit` pixels."""
    box = Box()
    x = y = bottom = 0

    def place(width: int, height: int) -> tuple[int, int]:
        nonlocal x, y, bottom
        if x and x + width > limit:
            x, y = 0, bottom + _BLOCK_GAP // 2
        left, x, bottom = x, x + width + _BLOCK_GAP, max(bottom, y + height)
        box.width, box.height = max(box.width, left + width), max(box.height, bottom)
        return left, y

    def mark(text: str) -> None:
        box.marks.append((*place(len(text) * CHARACTER, LINE), text))

    for k, tensor in enumerate(entry.tensors[: style.tensors]):
        if 0 in tensor.shape:
            mark("None" if tensor.dtype == "None" else "empty")
            continue
        shape = corner(tensor, style.cap)
        tail = _ELLIPSIS if shape != tensor.shape else 0
        across = shape[-1] if shape else 1
        if len(shape) == 1 and across * style.width + tail > limit:
            across = 1 << max(1, (limit - tail) // style.width).bit_length() - 1
        lines = math.ceil(math.prod(shape[-2:]) / across)
        for lead in product(*map(range, shape[:-2])):
            left, top = place(across * style.width + tail, lines * style.height)
            box.blocks.append(Block(k, lead, shape[-2:], across, left, top))
        if tail:
            box.marks.append((left + across * style.width + 2, top + (lines - 1) * LINE, "…"))
    if (more := length(entry.tensors) - min(len(entry.tensors), style.tensors)) > 0:
        mark(f"and {more:,} more")
    if entry.note:
        mark(entry.note)
    return box
