"""A cell's calls on one clock, with a summary by op and line."""

from typing import Any, NamedTuple

import numpy as np

from rankbook._core.records import Call, CellResult
from rankbook._core.text import (
    bytes_label,
    call_label,
    duration_label,
    group_label,
    line_label,
    plural,
)
from rankbook._diagnose.stragglers import Span, busy_times, spans, totals
from rankbook._plot import captions
from rankbook._plot.captions import escape, muted
from rankbook._plot.theme import MUTED, Figure, figure, rank_colour
from rankbook._views.timeline import passes
from rankbook._views.timeline.summary import summarize

CALLS_DRAWN = 1000
SITES_LISTED = 8
# More calls than this in flight at once on a rank are drawn over each other.
_ROWS = 6
_LEFT, _TITLE, _AXIS = 72, 38, 54
_TERMINAL = 96
_WAITING = {"color": "#d5d9de", "line": {"width": 0}}


class _Clock(NamedTuple):
    """The axis: its zero as a Unix time, its units in a second, and its width in those units."""

    origin: float
    scale: int
    width: float


def timeline_figure(
    result: CellResult, until: float = 0.0, judged: list[Call] | None = None
) -> Figure:
    """Open calls last at least `until` then. A straggler is sought in `judged`, or in all calls."""
    timed = spans(result.calls, until)
    judged = result.calls if judged is None else judged
    said = summarize(result, judged, captions.NARROW_TABLE)
    if not timed:
        lines = [
            line for text in said.headlines for line in captions.flow(text, captions.NARROW_TABLE)
        ]
        lines += [*said.tables, *captions.remarks([*said.notes, *_no_calls(result)])]
        return captions.notice("Timeline", lines, font=captions.MONOSPACE)
    # A call whose partners fall before the cut would look as if it had none.
    cut = {span.call._sequence for span in timed[:-CALLS_DRAWN]}
    drawn = [span for span in timed if span.call._sequence not in cut] or timed[-CALLS_DRAWN:]
    shown = passes.to_draw(result, drawn[0].call.start if cut else 0, CALLS_DRAWN)
    edges = [time for own in shown.values() for one in own for time in (one.start, one.end)]
    origin, last = min([timed[0].call.start, *edges]), max(*(s.end for s in drawn), 0, *edges)
    unit, scale = ("s", 1) if last - origin >= 5 else ("ms", 1000)
    clock = _Clock(origin, scale, (last - (drawn[0].call.start if cut else origin)) * scale)
    ranks = sorted({*result._ranks, *(call.rank for call in result.calls)})

    bars: list[dict[str, Any]] = []
    for lane, rank in enumerate(ranks):
        if own := [span for span in drawn if span.call.rank == rank]:
            bars += _lane(own, lane, clock, result._file, passes.SHARE * bool(shown))
    bars += passes.bars({ranks.index(r): own for r, own in shown.items()}, origin, scale)
    phases = {one.phase for own in shown.values() for one in own}
    key = {phase: colour for phase, colour in passes.COLOURS.items() if phase in phases}
    key |= {"waiting": str(_WAITING["color"]), "transfer (rank's colour)": MUTED}
    legend = captions.legend(key)
    verdict = [line for text in said.headlines for line in captions.flow(text)]
    top = _TITLE + captions.HEADLINE_HEIGHT * len(verdict + legend) + 18

    below = [*said.tables, *_summary(timed, result._file, captions.NARROW_TABLE)]
    below += captions.remarks([*said.notes, *_left_out(result, drawn)])
    bottom = _AXIS + captions.LINE_HEIGHT * len(below) + 10
    lane_height, row_height = (44, 26) if len(ranks) <= 6 else (26, 10)
    height = len(ranks) * (max(lane_height, row_height * _rows(drawn)) + 18 * bool(shown))
    hung = until and any(call.end is None for call in judged)
    idle = {} if hung else _idle_shares(result, judged)
    return figure(
        bars,
        title=captions.title("Timeline"),
        height=top + height + bottom,
        margin={"l": _LEFT, "r": 24, "t": top, "b": bottom, "autoexpand": False},
        barmode="overlay",
        uniformtext={"minsize": 8, "mode": "hide"},
        hovermode="closest",
        hoverlabel={"align": "left", "bgcolor": "white"},
        showlegend=False,
        xaxis={
            "title": {"text": f"time since the start ({unit})", "standoff": 6},
            "zeroline": False,
            "showgrid": True,
        },
        yaxis={
            "tickvals": list(range(len(ranks))),
            "ticktext": [f"rank {rank} {idle.get(rank, '')}" for rank in ranks],
            "range": [len(ranks) - 0.5, -0.5],
            "fixedrange": True,
            "showgrid": False,
            "zeroline": False,
        },
        annotations=[
            captions.caption(" <br>".join(verdict), y=1, dy=top - _TITLE, dx=11 - _LEFT),
            captions.caption("<br>".join(legend), y=1, dy=4, dx=11 - _LEFT, yanchor="bottom"),
            captions.footer(below, dy=-_AXIS, dx=12 - _LEFT),
        ],
    )


def timeline_text(result: CellResult) -> str:
    """For a terminal."""
    said, timed = summarize(result, result.calls, _TERMINAL), spans(result.calls)
    table = [*said.tables, *(_summary(timed, result._file, _TERMINAL) if timed else [])]
    headlines = [*map(captions.plain, said.headlines), *([] if timed else _no_calls(result))]
    lines = [f"  {captions.plain(line)}".rstrip() for line in table]
    return "\n".join(["Timeline", *headlines, *lines, *said.notes])


def _no_calls(result: CellResult) -> list[str]:
    if not result._watched:
        return captions.UNWATCHED
    return ["The code made no collective or point-to-point call."]


def _idle_shares(result: CellResult, calls: list[Call]) -> dict[int, str]:
    """For the stages of a pipeline, whose bubble this is."""
    if not any(call.op == "recv" for call in calls) or result.dropped:
        return {}
    busy, elapsed = busy_times(calls, result._passes)
    return {rank: f"<br>{1 - own / elapsed:.0%} idle " for rank, own in busy.items() if elapsed}


def _rows(drawn: list[Span]) -> int:
    return min(max(span.row for span in drawn) + 1, _ROWS)


def _lane(
    own: list[Span], lane: int, clock: _Clock, cell: str, taken: float
) -> list[dict[str, Any]]:
    """`taken` is the fraction of the lane, at its top, that is left to the passes."""
    rank, rows = own[0].call.rank, _rows(own)
    colour = rank_colour(rank)
    times = np.array([(span.call.start, span.ready, span.end) for span in own])
    start, ready, end = ((times - clock.origin) * clock.scale).T
    top, depth = lane - 0.4 + 0.8 * taken, 0.8 * (1 - taken) / rows
    y = np.array([top + depth * (span.row % rows + 0.5) for span in own], np.float32)
    hover = np.array([_hover(span, clock.origin, cell) for span in own], object)
    # The pointer cannot land on a bar narrower than a pixel, but finds a point from nearby.
    narrow = end - start <= clock.width / 100
    bar = {"type": "bar", "orientation": "h", "y": y, "width": 0.9 * depth}
    # The grey bar is the whole call, and so takes the hover; the transfer covers its end.
    waiting = {
        "name": f"rank {rank} waiting",
        "base": start.round(6).tolist(),
        "x": end - start,
        "marker": _WAITING,
        "hovertext": np.where(narrow, "", hover).tolist(),
        "hoverinfo": "text",
    }
    transfer = {
        "name": f"rank {rank} transfer",
        "base": ready.round(6).tolist(),
        "x": end - ready,
        "marker": {"color": colour, "line": {"color": colour, "width": 1}},
        "text": [escape(span.call.op) for span in own],
        "textposition": "inside",
        "insidetextanchor": "middle",
        "textangle": 0,
        "textfont": {"size": 10},
        "hoverinfo": "skip",
    }
    points = {
        "type": "scatter",
        "mode": "markers",
        "name": f"rank {rank} short calls",
        "x": ready[narrow],
        "y": y[narrow],
        "marker": {"opacity": 0},
        "hovertext": hover[narrow].tolist(),
        "hoverinfo": "text",
    }
    return [bar | waiting, bar | transfer, points]


def _hover(span: Span, origin: float, cell: str) -> str:
    call = span.call
    when = f"start {(call.start - origin) * 1e3:,.3f} ms, "
    if call.end is None:
        when += "never ended"
    else:
        when += (
            f"end {(span.end - origin) * 1e3:,.3f} ms<br>waiting "
            f"{duration_label(span.ready - call.start)}, "
            f"transfer {duration_label(span.end - span.ready)}"
        )
    stream = "" if call.stream is None else f", stream {call.stream}"
    lines = [
        f"<b>{escape(call_label(call))}</b>",
        escape(line_label(call.file, call.line, cell)),
        when,
        escape(f"count {call._count:,}, {call.dtype}, {bytes_label(call.nbytes)}")
        * bool(call.dtype),
        escape(f"{call.device}{stream}, {group_label(call)}"),
    ]
    return "<br>".join(filter(None, lines))


def _summary(timed: list[Span], cell: str, width: int) -> list[str]:
    sites = totals(timed)
    rows = [("Total per rank", "calls", "bytes", "waiting", "transfer", "where")] + [
        (
            site.op,
            f"{site.calls / site.ranks:,.1f}".removesuffix(".0"),
            bytes_label(site.nbytes / site.ranks),
            duration_label(site.waiting / site.ranks),
            duration_label(site.transfer / site.ranks),
            captions.place(site.file, site.line, cell, 56),
        )
        for site in sites[:SITES_LISTED]
    ]
    lines = captions.narrow_table(rows, range(1, 5), [5], width)
    if rest := sites[SITES_LISTED:]:
        lines.append(muted(f"and {plural(len(rest), 'quicker line')}"))
    return lines


def _left_out(result: CellResult, drawn: list[Span]) -> list[str]:
    notes = []
    if unfinished := sum(call.end is None for call in result.calls):
        notes.append(f"{plural(unfinished, 'call')} never ended: drawn as waiting to the end.")
    if len(drawn) < len(result.calls):
        saving = "" if result._recorded else ', and lab.timeline(trace="trace.json") saves them'
        notes.append(
            f"The last {len(drawn):,} of {len(result.calls):,} calls are drawn. The table counts "
            f"them all{saving}."
        )
    if result.dropped:
        notes.append(f"Not on record: {plural(result.dropped, 'earlier call')}.")
    return notes
