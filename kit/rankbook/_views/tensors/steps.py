"""A send/recv program one step at a time: buffers before, messages, buffers after."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from rankbook._core.records import Buffer, Call, CellResult
from rankbook._core.text import bytes_label, plural
from rankbook._diagnose.schedule import Message, is_message, schedule
from rankbook._plot.captions import UNWATCHED, bold, escape, muted, notice, rank_key, shorten, wrap
from rankbook._plot.layout import CHARACTER, LINE, MARGIN, ROW_GAP, WIDTH
from rankbook._plot.numbers import ROUNDED, is_rounded, short_number
from rankbook._plot.sheet import UNKNOWN, Sheet, Tile, Trace, restyles, sheet_figure, transposed
from rankbook._plot.theme import GRID, INK, MUTED, Figure, rank_colour, tint
from rankbook._views.tensors.steps_buffers import MESSAGE, BufferRow, Names, likeliest, pages, sizes
from rankbook._views.tensors.steps_costs import add_costs

_MAX_CELLS = 20_000
_MAX_STEPS = 100
_LEFT = MARGIN + 72
_ARROWS = 130
_ROOM = (WIDTH - _LEFT - _ARROWS - MARGIN) // 2
_TOP = 30
_SLIDER = 82


class _Grid(NamedTuple):
    """The same for every step, so that nothing moves with the slider."""

    names: Names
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
    known = sizes(result.calls)
    if name is not None and (name := str(name).strip()) not in known:
        hint = f"Choose from {', '.join(known)}." if known else "Use --show without --memory."
        raise ValueError(f"No tensor called {name!r} was seen around a send or recv. {hint}")
    names = likeliest(result.calls) if name is None else Names(name, name)
    ends = {end for step in steps for m in step for end in (m.src, m.dst) if end is not None}
    ranks = sorted(ends | {call.rank for step in steps for m in step for call in m.calls})
    rows = pages(steps[:_MAX_STEPS], ranks, names)
    buffers = [b for page in rows for row in page.values() for b in row[:2] if b]
    grid = _grid(names, ranks, buffers)
    sheets = [_sheet(grid, page, step) for page, step in zip(rows, steps, strict=False)]
    sheets = sheets[: _MAX_CELLS // max(1, *(len(sheet.cells) for sheet in sheets)) or 1]

    largest = max(buffers, key=lambda buffer: buffer.nbytes, default=None)
    footer = Sheet()
    footer.height = grid.top(ranks[-1]) + grid.row + 12
    for note in _notes(result, names, largest, len(sheets), len(steps)):
        footer.write(note)
    if any(is_rounded(value) for buffer in buffers for value in buffer.values):
        footer.write(ROUNDED)
    made = [arrived for step in steps if (arrived := [m for m in step if m.arrived])]
    in_place = names.before == names.after != MESSAGE
    add_costs(footer, made, len(ranks), largest if in_place and result.ok else None)
    title = f"{plural(len(made), 'step')}, {plural(sum(map(len, made)), 'message')}"
    if lost := sum(len(m.calls) for step in steps for m in step if not m.arrived):
        title += f", and {plural(lost, 'call')} unanswered"
    if in_place and largest:
        title += f": {names.before}, {largest.label}"
    traces = [
        [*sheet.traces(), _arrows(grid, step)] for sheet, step in zip(sheets, steps, strict=False)
    ]
    sheets[0].height = footer.height
    figure = sheet_figure(title, {"": sheets[0]})
    figure.add_scatter(mode="lines+markers", hoverinfo="text", line={"color": MUTED, "width": 1.2})
    figure.data[2].update(traces[0][2], marker={"symbol": "arrow", "angleref": "previous"})
    figure.add_scatter(mode="text", hoverinfo="skip", textposition="middle right")
    figure.data[3].update(footer.traces()[1])
    if len(traces) > 1:
        layout = figure.layout
        layout.update(sliders=[_slider(traces)], height=layout.height + _SLIDER)
        layout.margin.t += _SLIDER
    return figure


def _grid(names: Names, ranks: list[int], buffers: list[Buffer]) -> _Grid:
    count = max([1, *(len(buffer.values) for buffer in buffers)])
    longest = max([2, *(len(short_number(value)) for b in buffers for value in b.values)])
    cell = longest * CHARACTER + 9
    across = count if count * cell <= _ROOM else 1 << (_ROOM // cell).bit_length() - 1
    return _Grid(names, ranks, cell, across, math.ceil(count / across) * LINE)


def _sheet(grid: _Grid, rows: dict[int, BufferRow], step: list[Message]) -> Sheet:
    sheet, names = Sheet(), grid.names
    lengths = [message.nbytes for message in step if message.sent]
    size = f"{'up to ' * (len({*lengths}) > 1)}{bytes_label(max(lengths, default=0))}"
    titles = ["before the step", "after it"]
    if names.before != names.after or names.before == MESSAGE:
        before, after = (escape(shorten(name, 10)) for name in names)
        titles = [
            f"{before}, before" if before else "sent",
            f"{after}, after" if after else "received",
        ]
    sheet.height = 4
    sheet.line(
        (_LEFT, bold(titles[0])),
        (grid.right - _ARROWS + 12, muted(f"{len(lengths)} × {size}" if lengths else "")),
        (grid.right, bold(titles[1])),
    )
    lost = {c.rank: _fate(m) for m in step if not m.arrived for c in m.calls}
    for rank, row in rows.items():
        sheet.label(MARGIN, grid.text(rank), rank_key(rank))
        sent = _carried(names.before, row.before, row.calls, "send")
        written = _carried(names.after, row.after, row.calls, "recv")
        old, new = row.before, row.after
        if names.before == names.after and old and new and old.positions == new.positions:
            changes = zip(new.positions, old.values, new.values, strict=True)
            written |= {position for position, was, now in changes if str(was) != str(now)}
        sender = next((c.peer for c in row.calls if c.op == "recv" and c.peer is not None), rank)
        _draw(sheet, grid, rank, _LEFT, old, dict.fromkeys(sent, rank))
        if rank in lost:
            sheet.label(grid.right, grid.text(rank), lost[rank])
        else:
            _draw(sheet, grid, rank, grid.right, new, dict.fromkeys(written, sender))
    return sheet


def _fate(message: Message) -> str:
    if message.sent:
        return "its message never arrived"
    return (
        "no rank sent it a message" if message.src is None else f"rank {message.src} sent nothing"
    )


def _carried(name: str, drawn: Buffer | None, calls: list[Call], op: str) -> set[int]:
    own = [call for call in calls if call.op == op]
    buffers = [drawn if name == MESSAGE else (call._shown.buffers or {}).get(name) for call in own]
    return {b.positions[n] for b in buffers if b for n, is_in in enumerate(b.in_message) if is_in}


def _draw(
    sheet: Sheet, grid: _Grid, rank: int, left: int, buffer: Buffer | None, marks: dict[int, int]
) -> None:
    if buffer is None or not buffer.size:
        name = grid.names.before if left == _LEFT else grid.names.after
        absent = f"no {shorten(name, 16)} here" if name else "–"
        sheet.label(left, grid.text(rank), muted("empty" if buffer else escape(absent)))
        return
    for n, (position, value) in enumerate(zip(buffer.positions, buffer.values, strict=True)):
        x = left + n % grid.across * grid.cell
        y = grid.top(rank) + n // grid.across * LINE
        colour = tint(rank_colour(marks[position]), 0.5) if position in marks else UNKNOWN
        # A hover that is the same in every step is saved once.
        text, exact = short_number(value), f"{value:.9g}"
        cell = Tile(colour, text, f"element {position}" + f": {exact}" * is_rounded(value))
        sheet.cell(x, y, grid.cell, LINE, cell)


def _arrows(grid: _Grid, step: list[Message]) -> Trace:
    points: list[tuple[Any, ...]] = []
    for message in step:
        if message.src is None or message.dst is None or not message.sent:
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
    # Under "hovertext", they would have every step repeat that of the cells too.
    return {"x": x, "y": y, "text": hovers, "marker": {"size": size, "color": colours}}


def _notes(
    result: CellResult, names: Names, largest: Buffer | None, drawn: int, made: int
) -> list[str]:
    notes = ["Coloured: on the left what a rank sends, on the right what the message changed."]
    if all(call._shown.buffers is None for call in result.calls):
        notes = ["No buffers were recorded: that takes --show without --memory, in a short cell."]
    elif names.before != names.after:
        notes.append(
            f'To follow one variable, name it: lab.steps("{names.after or names.before}").'
        )
    if largest and len(largest.values) < largest.size:
        which = "leading" if names == (MESSAGE, MESSAGE) else "evenly spaced"
        notes.append(f"Showing {len(largest.values)} {which} elements of {largest.size:,}.")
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
