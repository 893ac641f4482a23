"""The strip of forward, backward and optimizer spans in each rank's lane."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from rankbook._core.records import CellResult, Pass
from rankbook._core.text import duration_label
from rankbook._plot.theme import INK

# Of a lane's height.
SHARE = 0.4
COLOURS = {"forward": "#bcd9f2", "backward": "#f8d9a8", "optimizer": "#c4e6cd"}


def pass_label(one: Pass) -> str:
    return one.phase if one.microbatch is None else f"{one.phase} of microbatch {one.microbatch}"


def numbered(result: CellResult) -> dict[int, list[Pass]]:
    """A pipeline that is written by hand does not say which microbatch a pass is for."""
    stages = {call.rank for call in result.calls if call.op in ("send", "recv")}
    found = dict(result._passes)
    for rank in stages & {*found}:
        if all(one.microbatch is None for one in found[rank]):
            counts: Counter[str] = Counter()
            found[rank] = []
            for one in result._passes[rank]:
                if one.phase == "optimizer":
                    counts.clear()
                number = None if one.phase == "optimizer" else counts[one.phase]
                found[rank].append(one._replace(microbatch=number))
                counts[one.phase] += 1
    return found


def to_draw(result: CellResult, since: float, most: int) -> dict[int, list[Pass]]:
    found = numbered(result)
    share = max(most // max(len(found), 1), 1)
    return {rank: [one for one in own[-share:] if one.end > since] for rank, own in found.items()}


def bars(lanes: Mapping[int, list[Pass]], origin: float, scale: int) -> list[dict[str, Any]]:
    traces = []
    for phase, colour in COLOURS.items():
        own = [(lane, one) for lane, each in lanes.items() for one in each if one.phase == phase]
        trace = {
            "type": "bar",
            "orientation": "h",
            "name": phase,
            "y": [lane - 0.4 + 0.4 * SHARE for lane, _ in own],
            "width": 0.72 * SHARE,
            "base": [round((one.start - origin) * scale, 6) for _, one in own],
            "x": [(one.end - one.start) * scale for _, one in own],
            "marker": {"color": colour, "line": {"color": "white", "width": 0.5}},
            "text": [
                "" if one.microbatch is None else f"{phase[0].upper()}{one.microbatch}"
                for _, one in own
            ],
            "textposition": "inside",
            "insidetextanchor": "middle",
            "textangle": 0,
            "textfont": {"size": 10, "color": INK},
            "hovertext": [
                f"{pass_label(one)}<br>{duration_label(one.end - one.start)}" for _, one in own
            ],
            "hoverinfo": "text",
        }
        traces += [trace] if own else []
    return traces
