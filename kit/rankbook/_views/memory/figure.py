"""Each rank's memory over a cell."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rankbook._core.records import CellResult, LiveTensor, MemorySample
from rankbook._core.text import bytes_label, line_label, ranks_label
from rankbook._plot import captions
from rankbook._plot.captions import escape, muted, shorten
from rankbook._plot.theme import GRID, MUTED, Figure, figure, rank_colour

# Points for one curve: these are shared out among the ranks, within the two bounds.
POINTS, MOST_POINTS, FEWEST_POINTS = 400, 120, 24
LARGEST_LISTED = 6
MOST_DOTS = 40
_PANEL, _GAP, _LEFT, _TOP, _AXIS, _LEGEND_ROW = 125, 50, 64, 80, 60, 22
# The characters of a table's line that fit in a window 640 pixels wide.
_COLUMNS = 72


class _Panel(NamedTuple):
    """Curves that share a scale. Resident size would flatten tensor bytes on a common one."""

    level: str
    peak: str | None
    meaning: str


def memory_figure(result: CellResult, *, by_iteration: bool = False, own: bool = False) -> Figure:
    """With `by_iteration` the samples are a log's, and their `_seq` is the iteration.

    With `own` they count only the code's own tensors, and run from before its calls to after them.
    """
    memory = {rank: samples for rank, samples in sorted(result.memory.items()) if samples}
    if not memory:
        return captions.notice("Memory", ["No samples. Run the cell with %%px --memory."])
    panels = _panels(memory, result._device)
    if own and result._device != "heap":
        panels = [panels[0]._replace(meaning="bytes in the tensors of this code")]
    origin = min(samples[0].time for samples in memory.values())
    budget = min(max(POINTS // len(memory), FEWEST_POINTS), MOST_POINTS)
    height = max(len(panels) * (_PANEL + _GAP) - _GAP, _LEGEND_ROW * min(len(memory) + 1, 17), 170)
    pitch = (height + _GAP) / len(panels)
    calls = 0 if by_iteration else max(samples[-1]._seq for samples in memory.values())
    # More dots would only fray the curve.
    dotted = 0 < calls <= MOST_DOTS

    curves: list[dict[str, Any]] = []
    points: list[list[MemorySample]] = []
    notes: list[dict[str, Any]] = []
    layout: dict[str, Any] = {}
    for row, panel in enumerate(panels):
        axis = str(row + 1) if row else ""
        fields = [field for field in (panel.peak, panel.level) if field]
        values = {
            (field, rank): np.array([getattr(sample, field) or 0 for sample in samples])
            for field in fields
            for rank, samples in memory.items()
        }
        largest = max(int(series.max()) for series in values.values())
        unit, size = unit_for(largest)
        for (field, rank), series in values.items():
            kept = _thin(series, budget) if field == "allocated" else _corners(series, budget // 2)
            if dotted and field == "allocated":
                kept = np.union1d(kept, np.flatnonzero([s._op != "" for s in memory[rank]]))
            points.append([memory[rank][index] for index in kept])
            curve = _curve(field, rank, list(memory), unit) | {"yaxis": f"y{axis}"}
            curve["y"] = (series[kept] / size).astype(np.float32)
            if field == "allocated" and not by_iteration:
                _mark_calls(curve, points[-1], result._file, dotted)
            curves.append(curve)
        top = 1 - row * pitch / height
        layout[f"yaxis{axis}"] = {
            "domain": [max(top - (pitch - _GAP) / height, 0), top],
            "range": [0, 1.12 * max(largest / size, 1)],
            "title": {"text": unit},
            "tickformat": ",~f",
            "zerolinecolor": MUTED,
        }
        notes.append(captions.caption(_heading(panel, memory), y=top, dy=38, dx=12 - _LEFT))

    by_call = [[sample._seq for sample in kept] for kept in points]
    by_time = [[float(f"{sample.time - origin:.4g}") for sample in kept] for kept in points]
    for curve, x in zip(curves, by_call if by_iteration or own else by_time, strict=True):
        curve["x"] = x
    if calls and not own:
        layout["updatemenus"] = [_axis_switch(by_time, by_call, height)]

    below = _largest_table(result)
    if result.peak and any(peak["parameters"] for peak in result.peak.values()):
        below.append(muted('lab.memory(by="kind") or by="module" shows what fills the peak.'))
    if (most := max(map(len, memory.values()))) > budget:
        below.append(
            muted(f"Each curve shows up to {budget} of {most:,} samples, with the peaks kept.")
        )
    if below:
        notes.append(captions.footer(below, dy=-_AXIS, dx=12 - _LEFT))
    bottom = _AXIS + captions.LINE_HEIGHT * len(below) + (10 if below else 0)
    return figure(
        curves + _legend(memory, marked=dotted),
        title=captions.title("Memory by iteration" if by_iteration else "Memory"),
        height=_TOP + height + bottom,
        margin={"l": _LEFT, "r": 118, "t": _TOP, "b": bottom, "autoexpand": False},
        xaxis={
            "anchor": f"y{axis}",
            "title": {"text": "iteration" if by_iteration else "time (s)", "standoff": 6},
            "zeroline": False,
            **(_call_axis(calls) if own else {}),
        },
        annotations=notes,
        legend={"x": 1.01, "y": 1, "yanchor": "top", "tracegroupgap": 0},
        hovermode="closest",
        # A live redraw keeps the reader's zoom and hidden ranks.
        uirevision="memory",
        **layout,
    )


def _panels(memory: dict[int, list[MemorySample]], device: str) -> list[_Panel]:
    if device == "heap":
        return [_Panel("allocated", "max_allocated", "heap in use; --memory counts tensors alone")]
    reserved = {"cpu": "resident size of the whole process", "log": "as logged"}.get(
        device, "bytes that the allocator took from the device"
    )
    panels = [
        _Panel("allocated", "max_allocated", "bytes in live tensors"),
        _Panel("reserved", "max_reserved", reserved),
    ]
    if device == "cpu" and not any(map(_resident_size_moves, memory.values())):
        del panels[1]
    if all(samples[-1].free is not None for samples in memory.values()):
        panels.append(_Panel("free", None, "what the device has left for all processes"))
    return panels


def _resident_size_moves(samples: list[MemorySample]) -> bool:
    """It always creeps a little, as the process touches more of torch's code."""
    sizes = [sample.reserved for sample in samples]
    return max(sizes) - min(sizes) > max(max(sizes) / 10, 32 * 2**20)


def unit_for(largest: int) -> tuple[str, int]:
    power = sum(largest >= 1024**power for power in (1, 2, 3))
    return ("B", "KiB", "MiB", "GiB")[power], 1024**power


def _thin(values: NDArray[Any], budget: int) -> NDArray[np.intp]:
    """The indices of both ends, and of the lowest and highest value in each stretch between."""
    if len(values) <= budget:
        return np.arange(len(values))
    kept = [0, len(values) - 1]
    edges = np.linspace(1, len(values) - 1, budget // 2, dtype=int)
    for start, stop in pairwise(edges):
        kept += [start + values[start:stop].argmin(), start + values[start:stop].argmax()]
    return np.unique(kept)


def _corners(values: NDArray[Any], budget: int) -> NDArray[np.intp]:
    """Like `_thin`, after dropping the inside of every flat run."""
    changes = np.flatnonzero(np.diff(values))
    corners = np.unique(np.concatenate([[0, len(values) - 1], changes, changes + 1]))
    return corners[_thin(values[corners], budget)]


def _curve(field: str, rank: int, ranks: Sequence[int], unit: str) -> dict[str, Any]:
    # Ranks often coincide. Drawn ever thinner, each one shows at the edges of the next.
    above = len(ranks) - 1 - ranks.index(rank)
    width = 1.8 + above * {2: 2.8, 3: 2, 4: 1.6}.get(len(ranks), 0)
    line: dict[str, Any] = {"color": rank_colour(rank), "width": round(width, 1), "shape": "hv"}
    if field.startswith("max_"):
        line |= {"dash": "3px,5px", "width": 1.8}
    name = f"rank {rank} {field.replace('_', ' ')}"
    return {
        "type": "scatter",
        "mode": "lines",
        "name": name,
        "legendgroup": str(rank),
        "showlegend": False,
        "line": line,
        "hovertemplate": f"{name}: %{{y:,.5~r}} {unit}<extra></extra>",
    }


def _mark_calls(
    curve: dict[str, Any], samples: list[MemorySample], cell: str, dotted: bool
) -> None:
    sites = [(sample._op, sample._file, sample._line) for sample in samples]
    labels = {
        (op, file, line): escape(", ".join(filter(None, [op, line_label(file, line, cell)])))
        for op, file, line in set(sites)
    }
    size = round(curve["line"]["width"] + 5) if dotted else 0
    curve["mode"] = "lines+markers"
    curve["marker"] = {
        "size": np.array([size if sample._op else 0 for sample in samples], np.uint8),
        "opacity": 1,
        "line": {"width": 0},
    }
    curve["text"] = [labels[site] for site in sites]
    curve["hovertemplate"] = curve["hovertemplate"].replace("<extra>", "<br>%{text}<extra>")


def _heading(panel: _Panel, memory: dict[int, list[MemorySample]]) -> str:
    """The panel's meaning and, since one curve may hide another, its last values in words."""
    facts = [f"last {_across_ranks(memory, panel.level)}"]
    if panel.peak:
        facts.append(f"max (dotted) {_across_ranks(memory, panel.peak)}")
    return f"<b>{panel.level}</b>: {panel.meaning}<br>{muted(' · '.join(facts))}"


def _across_ranks(memory: dict[int, list[MemorySample]], field: str) -> str:
    last = {rank: getattr(samples[-1], field) for rank, samples in memory.items()}
    highest = max(last, key=last.__getitem__)
    low, high = bytes_label(min(last.values())), bytes_label(last[highest])
    if low == high:
        return high + (" on every rank" if len(last) > 1 else "")
    holders = ranks_label(rank for rank, size in last.items() if bytes_label(size) == high)
    low = low.removesuffix(" " + high.split()[1])
    return f"{low} to {high} ({shorten(holders, 16)})"


def _legend(memory: dict[int, list[MemorySample]], *, marked: bool) -> list[dict[str, Any]]:
    empty: dict[str, Any] = {"type": "scatter", "x": [None], "y": [None]}
    entries = [
        empty
        | {"mode": "lines", "name": f"rank {rank}", "legendgroup": str(rank)}
        | {"line": {"color": rank_colour(rank), "width": 3}}
        for rank in memory
    ]
    if marked:
        dot = {"mode": "markers", "name": "collective", "marker": {"color": MUTED, "size": 7}}
        entries.insert(0, empty | dot)
    return entries


def _call_axis(end: int) -> dict[str, Any]:
    step = max(end // 8, 1)
    between = list(range(step, end - step + 1, step))
    return {
        "title": {"text": "call number", "standoff": 6},
        "tickvals": [0, *between, end],
        "ticktext": ["before", *map(str, between), "after"],
    }


def _axis_switch(
    by_time: list[list[float]], by_call: list[list[int]], height: int
) -> dict[str, Any]:
    choices: list[tuple[str, str, list[Any]]] = [
        ("time", "time (s)", by_time),
        ("calls", "call number", by_call),
    ]
    return {
        "type": "buttons",
        "direction": "right",
        "x": 1,
        "xanchor": "right",
        "y": -22 / height,
        "yanchor": "top",
        "bordercolor": GRID,
        "font": {"size": 11},
        "buttons": [
            {
                "label": label,
                "method": "update",
                "args": [
                    {"x": x},
                    {"xaxis.title.text": title, "xaxis.autorange": True},
                    list(range(len(x))),
                ],
            }
            for label, title, x in choices
        ],
    }


def _contents(tensor: LiveTensor) -> str:
    if tensor.tensors == 1:
        return tensor.description
    return f"{tensor.tensors:,} tensors"


def _largest_table(result: CellResult) -> list[str]:
    holders: dict[LiveTensor, list[int]] = defaultdict(list)
    for rank, tensors in result._largest.items():
        for tensor in tensors:
            holders[tensor].append(rank)
    ordered = sorted(holders, key=lambda tensor: -tensor.nbytes)
    if not ordered:
        return []
    listed = ordered[:LARGEST_LISTED]
    rest = [("size", "holds", "on")] + [
        (bytes_label(t.nbytes), shorten(_contents(t), 26), shorten(ranks_label(holders[t]), 12))
        for t in listed
    ]
    room = _COLUMNS - sum(2 + max(map(len, column)) for column in zip(*rest, strict=True))
    names = ["Largest live tensors"] + [
        shorten(t.name or captions.place(t.file, t.line, result._file, room) or "unnamed", room)
        for t in listed
    ]
    return captions.table([(name, *row) for name, row in zip(names, rest, strict=True)], right=[1])
