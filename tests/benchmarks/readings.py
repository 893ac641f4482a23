"""What a section yields, and how that is printed."""

import math
from statistics import median
from typing import NamedTuple

# The machine's speed drifts within seconds, so close contenders take many short turns.
TURNS = 10


class Reading(NamedTuple):
    """The target bounds the first value over the second, or the first if it is alone."""

    measure: str
    unit: str
    values: dict[str, float]
    at_most: float = math.inf
    at_least: float = 0
    # What others cost in the same measure, as ratios.
    beside: dict[str, float] | None = None


def in_turns(names, measure, turns=TURNS):
    """Each contender's median of `measure(name)`."""
    found = {name: [] for name in names}
    for name in turns * list(found):
        found[name].append(measure(name))
    return {name: median(each) for name, each in found.items()}


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def spread(values):
    text = number(median(values))
    return f"{text} [{number(min(values))}–{number(max(values))}]" if len(values) > 1 else text


def report(readings):
    """Print one measure from its reading in each round. Returns whether it meets any target."""
    measure, unit, names, at_most, at_least, beside = readings[0]
    columns = {name: [reading.values[name] for reading in readings] for name in names}
    ours, *others = map(median, columns.values())
    figure, sign = (ours / others[0], "×") if others else (ours, "")
    met, verdict, target = None, "", ""
    if at_most < math.inf:
        met = at_least <= figure <= at_most
        verdict = "met" if met else "MISSED"
        target = f"{at_least:g} to {at_most:g}{sign}" if at_least else f"≤ {at_most:g}{sign}"
    print(f"{verdict:6}  {figure:6.2f}{sign:1}  {target:12}  {measure} ({unit})")
    parts = [f"{name} {spread(values)}" for name, values in columns.items()]
    if len(others) > 1:
        parts[-1] += f" ({ours / others[-1]:.2f}×)"
    parts += [f"{name} {median(r.beside[name] for r in readings):.2f}×" for name in beside or ()]
    print(f"{'':33}{';  '.join(parts)}", flush=True)
    return met
