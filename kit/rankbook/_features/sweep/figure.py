"""Time and bus bandwidth by size, on logarithmic axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rankbook._core.curves import Curve, labels
from rankbook._core.text import bytes_label
from rankbook._plot import captions
from rankbook._plot.captions import LINE_HEIGHT, bold, coloured, escape, muted
from rankbook._plot.layout import WIDTH
from rankbook._plot.numbers import short_number
from rankbook._plot.theme import Figure, figure, rank_colour

# Curves are not ranks, so they keep away from the colours of the first eight.
_COLOURS = [rank_colour(n) for n in (8, 14, 11, 13, 10, 15, 9, 12)]
_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "triangle-down")
_PLOT_HEIGHT, _LEFT, _TOP, _BELOW_AXIS = 280, 84, 64, 62
_KEY = (
    "Points: median of the slowest rank. Bands: 10th to 90th percentile. "
    "Dashed: the model, latency + size / bandwidth."
)


def sweep_figure(curves: Sequence[Curve], notes: Sequence[str]) -> Figure:
    names = labels(curves)
    shared = [
        column[0]
        for column in zip(*(c._traits() for c in curves), strict=True)
        if len({*column}) == 1
    ]
    heading = escape(", ".join(filter(None, shared)) or "Time and bandwidth by size")
    lines = [*_summary(curves, names), *(bold(escape(note)) for note in notes)]
    rows = [row for curve in curves for row in curve.rows if row.size]
    if not rows:
        return captions.notice(heading, lines, font=captions.MONOSPACE)
    traces = [
        trace
        for n, (curve, name) in enumerate(zip(curves, names, strict=True))
        if curve.rows[0].size
        for trace in _traces(curve, escape(name), n)
    ]
    sizes = _size_axis([row.size for row in rows])
    times = [time for row in rows for time in (row.p10, row.p90)]
    rates = [row.busbw * row.time / time for row in rows for time in (row.p10, row.p90)]
    bottom = _BELOW_AXIS + LINE_HEIGHT * len(lines) + 16
    return figure(
        traces,
        title=captions.title(heading),
        width=WIDTH,
        height=_TOP + _PLOT_HEIGHT + bottom,
        margin={"l": _LEFT, "r": 28, "t": _TOP, "b": bottom},
        showlegend=False,
        xaxis=sizes | {"domain": [0, 0.43]},
        xaxis2=sizes | {"domain": [0.57, 1], "anchor": "y2"},
        yaxis=_decades("time per call", times, _seconds),
        yaxis2=_decades("bus bandwidth", rates, _rate) | {"anchor": "x2"},
        annotations=[
            captions.caption(muted(_KEY), y=1, dy=28, dx=12 - _LEFT, font={"size": 11}),
            captions.footer(lines, dy=-_BELOW_AXIS, dx=12 - _LEFT),
        ],
    )


def _traces(curve: Curve, name: str, n: int) -> list[dict[str, Any]]:
    colour, rows = _COLOURS[n % len(_COLOURS)], curve.rows
    sizes = [row.size for row in rows]
    moved = np.array([row.busbw * row.time for row in rows])
    p10, time, p90 = np.array([(row.p10, row.time, row.p90) for row in rows]).T
    hover = [
        f"{name}, {bytes_label(row.size)}<br>{_seconds(row.time)} ({_seconds(row.p10)} to "
        f"{_seconds(row.p90)})<br>algbw {_rate(row.algbw)}, busbw {_rate(row.busbw)}"
        for row in rows
    ]
    band = {"fill": "toself", "fillcolor": colour, "opacity": 0.15, "line": {"width": 0}}
    points: dict[str, Any] = {"mode": "lines+markers", "name": name}
    points |= {"hovertext": hover, "hoverinfo": "text"}
    points |= {"line": {"color": colour, "width": 1.5}}
    points |= {"marker": {"symbol": _SYMBOLS[n % len(_SYMBOLS)], "size": 7}}
    quiet = {"mode": "lines", "hoverinfo": "skip"}
    traces = []
    for axes, low, middle, high in (
        ({}, p10, time, p90),
        ({"xaxis": "x2", "yaxis": "y2"}, moved / p90, moved / time, moved / p10),
    ):
        outline = {"x": sizes + sizes[::-1], "y": [*low.tolist(), *high[::-1].tolist()]}
        traces += [
            outline | band | quiet | axes,
            {"x": sizes, "y": middle.tolist()} | points | axes,
        ]
    if fit := curve.fit:
        x = np.geomspace(sizes[0], sizes[-1], 40)
        model = {"x": x.tolist(), "y": (fit.latency + x / fit.bandwidth).tolist(), "name": "model"}
        traces.append(model | quiet | {"line": {"color": colour, "width": 1, "dash": "dash"}})
    return traces


def _summary(curves: Sequence[Curve], names: Sequence[str]) -> list[str]:
    """The legend, with each curve's figures beside its mark."""
    rows = [["", "least time", "peak busbw", "model latency", "model bandwidth", "terms equal at"]]
    for curve, name in zip(curves, names, strict=True):
        model = ["–"] * 3
        if fit := curve.fit:
            equal = bytes_label(fit.latency * fit.bandwidth)
            model = [_seconds(fit.latency), _rate(fit.bandwidth), equal]
        least, peak = min(row.time for row in curve.rows), max(row.busbw for row in curve.rows)
        rows.append(
            [captions.shorten(name, 46), _seconds(least), _rate(peak) if peak else "–", *model]
        )
    header, *body = captions.table(rows, right=range(1, 6))
    marks = [
        coloured("●■◆▲▼"[n % len(_SYMBOLS)], _COLOURS[n % len(_COLOURS)]) for n in range(len(body))
    ]
    return [f"  {header}", *(f"{mark} {line}" for mark, line in zip(marks, body, strict=True))]


def _size_axis(sizes: Sequence[int]) -> dict[str, Any]:
    low, high = round(math.log2(min(sizes))), math.ceil(math.log2(max(sizes)))
    ticks = [2**power for power in range(low, high + 1, max(math.ceil((high - low) / 5), 1))]
    text = [bytes_label(tick).replace(".0 ", " ") for tick in ticks]
    span = [math.log10(2) * power for power in (low - 0.5, high + 0.5)]
    axis = {"type": "log", "title": {"text": "size", "standoff": 4}, "range": span}
    return axis | {"tickvals": ticks, "ticktext": text}


def _decades(title: str, values: Sequence[float], label: Callable[[float], str]) -> dict[str, Any]:
    low, high = math.log10(min(values)) - 0.2, math.log10(max(values)) + 0.2
    steps = (1, 2, 5) if high - low < 2.5 else (1,)
    ticks = [s * 10.0**power for power in range(math.floor(low), math.ceil(high)) for s in steps]
    axis = {
        "type": "log",
        "title": {"text": title, "standoff": 8},
        "automargin": True,
        "range": [low, high],
    }
    return axis | {"tickvals": ticks, "ticktext": list(map(label, ticks))}


def _seconds(seconds: float) -> str:
    return _scaled(seconds * 1e6, ("µs", "ms", "s"))


def _rate(rate: float) -> str:
    return _scaled(rate / 1e3, ("kB/s", "MB/s", "GB/s"))


def _scaled(value: float, units: Sequence[str]) -> str:
    value = float(f"{value:.3g}")
    power = min(max(int(math.log10(value) // 3), 0), len(units) - 1)
    return f"{short_number(value / 1000**power)} {units[power]}"
