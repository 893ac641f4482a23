"""A send/recv program one step at a time: buffers before, messages, buffers after."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from rankbook._core.records import Buffer, Call, CellResult
from rankbook._core.text import bytes_label, plural
from rankbook._diagnose.schedule import Message, is_message, schedule
from rankbook._features.show.steps_costs import add_costs
from rankbook._plot.captions import UNWATCHED, bold, escape, muted, notice, rank_key, shorten, wrap
from rankbook._plot.layout import CHARACTER, LINE, MARGIN, ROW_GAP, WIDTH
from rankbook._plot.numbers import short_number
from rankbook._plot.sheet import UNKNOWN, Cell, Sheet, Trace, restyles, sheet_figure, transposed
from rankbook._plot.theme import GRID, INK, MUTED, Figure, rank_colour, tint

_MAX_CELLS = 20_000
_MAX_STEPS = 100
_LEFT = MARGIN + 72
_ARROWS = 130
_ROOM = (WIDTH - _LEFT - _ARROWS - MARGIN) // 2
_TOP = 30
_SLIDER = 82


class _Row(NamedTuple):
    """One rank in one step."""

    before: Buffer | None
    after: Buffer | None
    calls: list[Call]


class _Grid(NamedTuple):
    """The same for every step, so that nothing moves with the slider."""

    name: str
    ranks: list[int]
    cell: int
    across: int
    row: int

    @property
    def right(self) -> int:
        return _LEFT + max(self.across * self.cell, 112) + _ARROWS

    def top(self, rank: int) -> int:
        return _TOP + self.ranks.index(rank) * (self.row + ROW_GAP + 4)

    def text(self, rank: int) -> int:
        """The top of a line of text in the middle of the rank's row."""
        return self.top(rank) + (self.row - LINE) // 2


def steps_figure(result: CellResult, name: str | None = None) -> Figure:
    """`name` is the variable to draw, in place of the one that the messages seem to work on."""
    steps = schedule(result.calls)
    if not steps:
        reason = (
            "The cell made no send or recv. The messages inside torch's own collectives cannot be "
            "seen: try one from rankbook.algorithms."
        )
        return notice("No steps to draw", wrap(reason) if result._watched else UNWATCHED)
    names = _buffer_names(result.calls)
    if name is not None and (name := str(name).strip()) not in names:
        known = f"Choose from {', '.join(names)}." if names else "Use --show without --memory."
        raise ValueError(f"No tensor called {name!r} was seen around a send or recv. {known}")
    name = name or next(iter(names), "")
    ends = {end for step in steps for m in step for end in (m.src, m.dst) if end is not None}
    ranks = sorted(ends | {call.rank for step in steps for m in step for call in m.calls})
    pages = _rows(steps[:_MAX_STEPS], ranks, name)
    buffers = [b for page in pages for row in page.values() for b in row[:2] if b]
    grid = _grid(name, ranks, buffers)
    sheets = [_sheet(grid, page, step) for page, step in zip(pages, steps, strict=False)]
    sheets = sheets[: _MAX_CELLS // max(1, *(len(sheet.cells) for sheet in sheets)) or 1]

    largest = max(buffers, key=lambda buffer: buffer.nbytes, default=None)
    footer = Sheet()
    footer.height = grid.top(ranks[-1]) + grid.row + 12
    for note in _notes(result, largest, len(sheets), len(steps)):
        footer.write(note)
    add_costs(footer, steps, len(ranks), largest)
    title = f"{plural(len(steps), 'step')}, {plural(sum(map(len, steps)), 'message')}"
    traces = [
        [*sheet.traces(), _arrows(grid, step)] for sheet, step in zip(sheets, steps, strict=False)
    ]
    sheets[0].height = footer.height
    figure = sheet_figure(
        title + (f": {name}, {largest.label}" if largest else ""), {"": sheets[0]}
    )
    figure.add_scatter(mode="lines+markers", hoverinfo="text", line={"color": MUTED, "width": 1.2})
    figure.data[2].update(traces[0][2], marker={"symbol": "arrow", "angleref": "previous"})
    figure.add_scatter(mode="text", hoverinfo="skip", textposition="middle right")
    figure.data[3].update(footer.traces()[1])
    if len(traces) > 1:
        layout = figure.layout
        layout.update(sliders=[_slider(traces)], height=layout.height + _SLIDER)
        layout.margin.t += _SLIDER
    return figure


def _buffer_names(calls: list[Call]) -> list[str]:
    """The likeliest first: one that changes, then the largest, then the first to be named."""
    sizes: dict[str, int] = {}
    first: dict[tuple[int, str], str] = {}
    changed, carried = set(), set()
    for call in calls:
        for name, buffer in [*(call._buffers or {}).items(), *(call._buffers_later or {}).items()]:
            sizes[name] = max(sizes.get(name, 0), buffer.size)
            # As text, so that a NaN equals itself.
            if first.setdefault((call.rank, name), str(buffer.values)) != str(buffer.values):
                changed.add(name)
            if any(buffer.in_message):
                carried.add(name)
    return sorted(sizes, key=lambda n: (n not in changed, n not in changed | carried, -sizes[n]))


def _rows(steps: list[list[Message]], ranks: list[int], name: str) -> list[dict[int, _Row]]:
    """For as many steps as buffers were kept, or for all if none were."""
    calls = [[call for message in step for call in message.calls] for step in steps]
    seen: dict[int, Buffer | None] = {}
    for call in (call for step in calls for call in step):
        seen.setdefault(call.rank, (call._buffers or {}).get(name))
    pages: list[dict[int, _Row]] = []
    for step in calls:
        if name and pages and any(call._buffers is None for call in step):
            break
        page = {}
        for rank in ranks:
            own = sorted((call for call in step if call.rank == rank), key=lambda call: call.seq)
            before = (own[0]._buffers or {}).get(name) if own else seen.get(rank)
            seen[rank] = (own[-1]._buffers_later or {}).get(name) if own else before
            page[rank] = _Row(before, seen[rank], own)
        pages.append(page)
    return pages


def _grid(name: str, ranks: list[int], buffers: list[Buffer]) -> _Grid:
    count = max([1, *(len(buffer.values) for buffer in buffers)])
    longest = max([2, *(len(short_number(value)) for b in buffers for value in b.values)])
    cell = longest * CHARACTER + 9
    across = count if count * cell <= _ROOM else 1 << (_ROOM // cell).bit_length() - 1
    return _Grid(name, ranks, cell, across, math.ceil(count / across) * LINE)


def _sheet(grid: _Grid, rows: dict[int, _Row], step: list[Message]) -> Sheet:
    sheet = Sheet()
    size = bytes_label(max(message.nbytes for message in step))
    sizes = f"{'up to ' * (len({message.nbytes for message in step}) > 1)}{size}"
    sheet.height = 4
    sheet.line(
        (_LEFT, bold("before the step")),
        (grid.right - _ARROWS + 12, muted(f"{len(step)} × {sizes}")),
        (grid.right, bold("after it")),
    )
    lost = {call.rank for message in step if not message.arrived for call in message.calls}
    for rank, (before, after, calls) in rows.items():
        sheet.label(MARGIN, grid.text(rank), rank_key(rank))
        sent, written = (_carried(grid.name, calls, op) for op in ("send", "recv"))
        if before and after and before.positions == after.positions:
            changes = zip(after.positions, before.values, after.values, strict=True)
            written |= {position for position, old, new in changes if str(old) != str(new)}
        sender = next((c.peer for c in calls if c.op == "recv" and c.peer is not None), rank)
        _draw(sheet, grid, rank, _LEFT, before, dict.fromkeys(sent, rank))
        if rank in lost:
            sheet.label(grid.right, grid.text(rank), "its message never arrived")
        else:
            _draw(sheet, grid, rank, grid.right, after, dict.fromkeys(written, sender))
    return sheet


def _carried(name: str, calls: list[Call], op: str) -> set[int]:
    buffers = [(call._buffers or {}).get(name) for call in calls if call.op == op]
    return {b.positions[n] for b in buffers if b for n, is_in in enumerate(b.in_message) if is_in}


def _draw(
    sheet: Sheet, grid: _Grid, rank: int, left: int, buffer: Buffer | None, marks: dict[int, int]
) -> None:
    if buffer is None or not buffer.size:
        absent = f"no {shorten(grid.name, 16)} here" if grid.name else "not recorded"
        text = "empty" if buffer else escape(absent)
        sheet.label(left, grid.text(rank), muted(text))
        return
    for n, (position, value) in enumerate(zip(buffer.positions, buffer.values, strict=True)):
        x = left + n % grid.across * grid.cell
        y = grid.top(rank) + n // grid.across * LINE
        colour = tint(rank_colour(marks[position]), 0.5) if position in marks else UNKNOWN
        cell = Cell(colour, short_number(value), f"[{position}] = {value:.7g}")
        sheet.cell(x, y, grid.cell, LINE, cell)


def _arrows(grid: _Grid, step: list[Message]) -> Trace:
    points: list[tuple[Any, ...]] = []
    for message in step:
        if message.src is None or message.dst is None:
            continue
        hover = f"rank {message.src} → rank {message.dst}: {bytes_label(message.nbytes)}"
        for call in message.calls:
            if call.op == "send" and call.before:
                values = call.before[0].values.ravel().tolist()
                hover += f"<br>{', '.join(map(short_number, values[:8]))}{' …' * (len(values) > 8)}"
        start, end = (grid.top(rank) + grid.row // 2 for rank in (message.src, message.dst))
        colour = rank_colour(message.src) if message.arrived else GRID
        points += [
            (grid.right - _ARROWS + 8, start, 0, colour, hover),
            (grid.right - 8, end, 13, colour, hover),
            (None, None, 0, colour, ""),
        ]
    x, y, size, colours, hovers = transposed(points, 5)
    return {"x": x, "y": y, "hovertext": hovers, "marker": {"size": size, "color": colours}}


def _notes(result: CellResult, largest: Buffer | None, drawn: int, made: int) -> list[str]:
    notes = ["Coloured: on the left what a rank sends, on the right what the message changed."]
    if largest is None:
        notes = ["No buffers were recorded: that takes --show without --memory, in a short cell."]
    elif len(largest.values) < largest.size:
        notes.append(f"Showing {len(largest.values)} evenly spaced elements of {largest.size:,}.")
    if drawn < made:
        notes.append(f"Showing the first {drawn:,} of {made:,} steps; all are counted.")
    if others := sum(not is_message(call) and call.op != "new_group" for call in result.calls):
        notes.append(f"Neither drawn nor counted: {plural(others, 'call')} of collectives.")
    if result.dropped:
        notes.append(f"Not counted: {plural(result.dropped, 'earlier call')}, no longer on record.")
    return notes


def _slider(pages: list[list[Trace]]) -> dict[str, Any]:
    return {
        "steps": [
            {"label": str(n), "method": "restyle", "args": [update, [0, 1, 2]]}
            for n, update in enumerate(restyles(pages), 1)
        ],
        "currentvalue": {"prefix": "step ", "font": {"color": INK, "size": 13}, "offset": 10},
        "x": MARGIN / WIDTH,
        "len": min(0.9, 0.2 + 0.06 * len(pages)),
        "y": 1,
        "yanchor": "bottom",
        "pad": {"t": 0, "b": 12},
    }
