"""Plans side by side: the peak by kind, and one step's traffic by mesh dimension."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from rankbook._core.records import MEMORY_KINDS
from rankbook._core.text import bytes_label, duration_label
from rankbook._features.plan.steps import by_dimension
from rankbook._features.plan.summary import count_label
from rankbook._plot import captions
from rankbook._plot.captions import bold, escape, shorten
from rankbook._plot.theme import INK, MUTED, Figure, figure
from rankbook._views.memory.figure import unit_for
from rankbook._views.memory.kinds_figure import COLOURS

if TYPE_CHECKING:
    from rankbook._features.plan.result import Plan

_TOP, _HEAD, _ROW, _AXIS = 40, 66, 22, 30
LABEL_WIDTH = 26
# Apart from the colours of the kinds, which stand right above.
_DIMENSIONS = "#117733", "#e69f00", "#332288", "#d55e00", "#44aa99", "#555555"


class BarPanel(NamedTuple):
    heading: str
    # For each row, the parts of its bar.
    bars: list[Mapping[str, float]]
    colours: Mapping[str, str]
    label: Callable[[float], str]
    unit: tuple[str, float]
    # Its bars are held against the devices' memory.
    limited: bool = False


def comparison(
    title: str, rows: list[tuple[Plan, int, str]], with_throughput: bool = False
) -> Figure:
    """A row is a plan, one of its ranks, and a label. The panels stand one above the other."""
    panels = [_throughput([plan for plan, *_ in rows])] if with_throughput else []
    panels += _panels(rows)
    labels = [label for *_, label in rows]
    left, pitch = 20 + round(6.4 * max(map(len, labels))), _ROW * len(rows)
    height = len(panels) * (_HEAD + pitch + _AXIS) - _AXIS
    traces: list[dict[str, Any]] = []
    notes: list[dict[str, Any]] = []
    layout: dict[str, Any] = {"shapes": []}
    for number, panel in enumerate(panels):
        suffix, (unit, scale) = str(number + 1) if number else "", panel.unit
        x, y, top = f"x{suffix}", f"y{suffix}", 1 - number * (_HEAD + pitch + _AXIS) / height
        parts = [part for part in panel.colours if any(bar.get(part) for bar in panel.bars)]
        traces += [_trace(panel, part) | {"xaxis": x, "yaxis": y} for part in parts]
        keys = captions.legend({shorten(part, 16): panel.colours[part] for part in parts})
        heading = "<br>".join([f"{bold(panel.heading)} ({unit})", *keys])
        place: dict[str, Any] = {"y": top - _HEAD / height, "dy": 12, "yanchor": "bottom"}
        notes.append(captions.caption(heading, dx=12 - left, **place))
        totals = [sum(bar.values()) for bar in panel.bars]
        for row, total in enumerate(totals):
            over = (panel.limited or not number) and rows[row][0].fits is False
            place = {"x": total / scale, "y": row, "xref": x, "yref": y, "xanchor": "left"}
            text = bold(f"{panel.label(total)} ✗") if over else panel.label(total)
            font = {"size": 11, "color": INK if over else MUTED}
            notes.append(
                place | {"text": text, "showarrow": False, "font": font, "bgcolor": "white"}
            )
        widest = max(totals) or scale
        # A limit far beyond every bar would only shrink them.
        for limit in {p._capacity for p, *_ in rows if p._capacity and panel.limited}:
            if limit < 3 * widest:
                widest = max(widest, limit)
                rule, name = _limit(limit, scale, len(rows))
                layout["shapes"].append(rule)
                notes.append(name)
        layout[f"xaxis{suffix}"] = {"anchor": y, "range": [0, 1.001 * widest / scale]}
        layout[f"yaxis{suffix}"] = {
            "anchor": x,
            "domain": [max(top - (_HEAD + pitch) / height, 0), top - _HEAD / height],
            "range": [len(rows) - 0.5, -0.5],
            "tickvals": list(range(len(rows))),
            "ticktext": [f"{escape(label)} " for label in labels],
            **dict.fromkeys(("showgrid", "zeroline"), False),
            "fixedrange": True,
        }
    drawn = figure(
        traces,
        title=captions.title(escape(title)),
        height=_TOP + height + _AXIS,
        margin={"l": left, "r": 84, "t": _TOP, "b": _AXIS, "autoexpand": False},
        annotations=notes,
        barmode="stack",
        showlegend=False,
        **layout,
    )
    return captions.fit_title(drawn)


def _throughput(plans: list[Plan]) -> BarPanel:
    ranges = [plan.throughput or (0, 0) for plan in plans]
    bars: list[Any] = [{"no overlap": low, "full overlap": high - low} for low, high in ranges]
    power = sum(max(high for _, high in ranges) >= 1000**power for power in (1, 2, 3))
    unit = f"{('', 'thousand ', 'million ', 'billion ')[power]}"
    unit += "tokens/s" if plans[0].tokens else "samples/s"
    colours = {"no overlap": "#555555", "full overlap": "#c8ccd1"}
    return BarPanel("Estimated throughput", bars, colours, count_label, (unit, 1000**power))


def _panels(rows: list[tuple[Plan, int, str]]) -> list[BarPanel]:
    peaks: list[Any] = [plan.peak[rank] for plan, rank, _ in rows]
    sent: list[Any] = [by_dimension(plan, rank, "wire_bytes") for plan, rank, _ in rows]
    times: list[Any] = [by_dimension(plan, rank, "seconds") for plan, rank, _ in rows]
    names = dict.fromkeys(name for bar in sent for name in bar)
    colours = {name: _DIMENSIONS[n % len(_DIMENSIONS)] for n, name in enumerate(names)}
    kinds = {kind: COLOURS[kind] for kind in MEMORY_KINDS}
    memory, wire, time = (max(sum(bar.values()) for bar in bars) for bars in (peaks, sent, times))
    panels = [
        BarPanel(
            "Peak memory of a rank, by kind", peaks, kinds, bytes_label, unit_for(memory), True
        )
    ]
    if wire:
        heading = "A rank's wire in a step, by mesh dimension"
        panels.append(BarPanel(heading, sent, colours, bytes_label, unit_for(wire)))
    if time:
        unit = ("s", 1) if time >= 1 else ("ms", 1e-3)
        panels.append(BarPanel("Estimated time of that traffic", times, colours, _time, unit))
    return panels


def _time(seconds: float) -> str:
    return duration_label(seconds) if seconds else "none"


def _trace(panel: BarPanel, part: str) -> dict[str, Any]:
    sizes = [bar.get(part, 0) for bar in panel.bars]
    return {
        "type": "bar",
        "orientation": "h",
        "name": escape(part),
        "x": [size / panel.unit[1] for size in sizes],
        "y": list(range(len(sizes))),
        "marker": {"color": panel.colours[part], "line": {"width": 0}},
        "hoverinfo": "text",
        "hovertext": [f"{escape(part)}: {panel.label(size)}" for size in sizes],
    }


def _limit(nbytes: int, scale: float, rows: int) -> tuple[dict[str, Any], dict[str, Any]]:
    x, line = nbytes / scale, {"color": INK, "width": 1, "dash": "dot"}
    rule = {"type": "line", "x0": x, "x1": x, "y0": -0.5, "y1": rows - 0.5, "line": line}
    name = {"x": x, "y": -0.5, "yanchor": "bottom", "yshift": -3, "showarrow": False}
    return rule, name | {"text": f"device: {bytes_label(nbytes)}", "font": {"size": 10}}
