"""An audit's errors by tensor and step, each as a multiple of its tolerance."""

import math
import re
from collections import defaultdict

from rankbook._features.audit.compare.patterns import amount
from rankbook._features.audit.records import GRADIENT, VALUE, Deviation
from rankbook._plot import captions
from rankbook._plot.captions import escape, muted
from rankbook._plot.theme import Figure, figure

ROWS, LABELLED_STEPS, DECADES, LABEL_WIDTH = 12, 8, 3, 48
_TOP, _BOTTOM, _ROW = 64, 44, 22
_COLOURS = [[0, "#c6dcee"], [0.5, "#f4f8fb"], [0.5, "#fbd9bd"], [1, "#e8813a"]]


def audit_figure(errors: list[Deviation]) -> Figure:
    tensors: dict[tuple[str, str], dict[int, Deviation]] = defaultdict(dict)
    for each in errors:
        tensors[_kind(each), each.name][each.step] = each
    shown = sorted(tensors, key=lambda name: _urgency(tensors[name]))[:ROWS]
    steps = range(1, max(each.step for each in errors) + 1)
    cells = [[tensors[name].get(step) for step in steps] for name in shown]
    heatmap = {
        "type": "heatmap",
        "x": list(steps),
        "z": [[each and _shade(each) for each in row] for row in cells],
        "text": [[each and _short(each.error) for each in row] for row in cells],
        "hovertext": [[each and _hover(each) for each in row] for row in cells],
        "texttemplate": "%{text}" * (len(steps) <= LABELLED_STEPS),
        "textfont": {"size": 11, "color": "#24292f"},
        "hoverinfo": "text",
        "hoverongaps": False,
        "colorscale": _COLOURS,
        "zmin": -DECADES,
        "zmax": DECADES,
        "xgap": 2,
        "ygap": 2,
        "colorbar": {
            "tickvals": [-DECADES + 0.3, 0, DECADES - 0.3],
            "ticktext": ["far below", "tolerance", "far above"],
            "thickness": 10,
            "outlinewidth": 0,
            "ypad": 0,
        },
    }
    common = set.intersection(*({*name.split(".")} for _, name in shown))
    labels = [_shortened(kind, name, common) for kind, name in shown]
    left = 20 + int(6.6 * max(map(len, labels)))
    note = "Blue is within the measured rounding error, and orange is above it."
    if len(tensors) > ROWS:
        note += f" Worst {ROWS} of {len(tensors)} shown."
    return figure(
        [heatmap],
        title=captions.title("Relative error against the reference run"),
        height=_TOP + _BOTTOM + _ROW * max(3, len(shown)),
        margin={"l": left, "r": 125, "t": _TOP, "b": _BOTTOM, "autoexpand": False},
        xaxis={
            "title": {"text": "step", "standoff": 4},
            "tickvals": [step for step in steps if step == 1 or not step % (1 + len(steps) // 13)],
            "tickangle": 0,
            "showgrid": False,
            "fixedrange": True,
        },
        yaxis={
            "tickvals": list(range(len(shown))),
            "ticktext": [f"{escape(label)} " for label in labels],
            "range": [len(shown) - 0.5, -0.5],
            "showgrid": False,
            "zeroline": False,
            "fixedrange": True,
        },
        annotations=[captions.caption(muted(note), y=1, dy=_TOP - 36, dx=11 - left)],
    )


def _kind(each: Deviation) -> str:
    return {GRADIENT: "gradient of ", VALUE: ""}.get(each.kind, "update of ")


def _shortened(kind: str, name: str, common: set[str]) -> str:
    """It loses first the parts that all names have, and last the numbers of layers."""
    label, parts = kind + name, name.split(".")
    inner = range(len(parts) - 1)
    for at in sorted(inner, key=lambda at: (parts[at].isdigit(), parts[at] not in common)):
        if len(label) <= LABEL_WIDTH:
            break
        parts[at] = "…"
        label = kind + re.sub(r"\.?(…\.)+", "…", ".".join(parts))
    return label if len(label) <= LABEL_WIDTH else f"{label[: LABEL_WIDTH - 1]}…"


def _urgency(steps: dict[int, Deviation]) -> tuple[float, float]:
    """Those that are off, earliest first and then in the order of the step."""
    first = min((step for step, each in steps.items() if each.off), default=math.inf)
    return first, 0 if first < math.inf else -max(map(_shade, steps.values()))


def _shade(each: Deviation) -> float:
    ratio = each.error / each.tolerance if each.tolerance else math.inf if each.error else 0
    shade = max(-DECADES, min(DECADES, math.log10(ratio or 1e-9)))
    return round(max(shade, 0.05) if each.off else min(shade, -0.05), 2)


def _short(error: float) -> str:
    return "0" if not error else amount(error, short=True)


def _hover(each: Deviation) -> str:
    numbers = f"error {_short(each.error)}, tolerance {_short(each.tolerance)}"
    return f"{escape(_kind(each) + each.name)}<br>step {each.step}: {numbers}"
