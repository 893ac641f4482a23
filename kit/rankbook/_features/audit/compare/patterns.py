"""The patterns that a difference in one tensor may have, and how its size is worded."""

import math
from collections import defaultdict
from itertools import takewhile

import numpy as np

from rankbook._features.audit.compare.measure import Part, TensorError, distance, factor
from rankbook._features.audit.records import VALUE, length


def amount(error: float, *, short: bool = False) -> str:
    """A relative error. `short` is for a figure."""
    if short and error >= 9.995:
        return f"{error:,.0f}×" if math.isfinite(error) else "NaN"
    if error >= 9.995:
        return f"{error:,.0f} times" if math.isfinite(error) else "NaN or infinity"
    if error >= 1e-3:
        return f"{100 * error:.{2 + (error >= 0.995)}g}%"
    return np.format_float_scientific(error, precision=0, trim="-", exp_digits=1)


def is_whole(times: float, slack: float) -> bool:
    """Whether the factor, or its inverse, is a whole number from 2 up."""
    ratio = max(times, 1 / times) if times else 0
    return ratio > 1.5 and abs(ratio / round(ratio) - 1) <= min(max(slack, 1e-4), 0.05)


def multiple(times: float, slack: float) -> str:
    """'exactly 2 times too large', or '0.731 times the reference's'."""
    if is_whole(times, slack):
        return (
            f"exactly {round(max(times, 1 / times))} times too {'large' if times > 1 else 'small'}"
        )
    return f"{times:.{3 + max(0, -int(math.log10(abs(times - 1) or 1)))}g} times the reference's"


def scale(row: TensorError) -> float | None:
    """A single number is a multiple of any other, so it must be a whole one."""
    times = factor(row.ours, row.theirs, row.tolerance)
    telling = times is not None and (row.size > 1 or is_whole(times, row.tolerance))
    return times if telling else None


def unequal_copies(row: TensorError) -> list[list[Part]]:
    """The parts that should be equal, and differ from each other."""
    views = defaultdict(list)
    for part in row.parts:
        views[part.view].append(part)
    slack = row.tolerance * row.length
    return [
        parts
        for parts in views.values()
        if any(distance(part.ours, parts[0].ours) > slack for part in parts)
    ]


def total_of_partials(row: TensorError) -> str:
    """ "sum" or "mean", if that of the ranks' copies is the reference's."""
    if not (groups := unequal_copies(row)) or any(
        p.ours.shape != p.theirs.shape for p in row.parts
    ):
        return ""
    means = np.concatenate([np.mean([part.ours for part in parts], axis=0) for parts in groups])
    theirs = np.concatenate([parts[0].theirs for parts in groups])
    for count in range(1, len(groups[0]) + 1):
        if distance(means * count, theirs) <= 2 * row.tolerance * length(theirs):
            return "mean" if count == 1 else "sum"
    return ""


def _texts(row: TensorError) -> str:
    part = next(part for part in row.parts if part.rank in row.ranks)
    ours, theirs = (bytes(side.astype(np.uint8)).decode() for side in (part.ours, part.theirs))
    same = takewhile(lambda pair: pair[0] == pair[1], zip(ours, theirs, strict=False))
    start = max(0, sum(1 for _ in same) - 20)
    ours, theirs = (
        "…" * bool(start) + text[start : start + 40] + "…" * (len(text) > start + 40)
        for text in (ours, theirs)
    )
    return f"is {ours} where the reference has {theirs}"


def how_far(row: TensorError, *, with_rounding: bool = False) -> str:
    if row.is_text:
        return _texts(row)
    if row.kind == VALUE and row.ours.shape != row.theirs.shape:
        part = next(part for part in row.parts if part.ours.shape != part.theirs.shape)
        return f"has {part.ours.size:,} elements, and {part.theirs.size:,} in the reference"
    if row.kind == VALUE and row.size == 1:
        part = next(part for part in row.parts if part.rank in row.ranks)
        times = scale(row)
        words = f", which is {multiple(times, row.tolerance)}" if times else ""
        ours, theirs = part.ours[0], part.theirs[0]
        digits = next((n for n in range(7, 17) if f"{ours:.{n}g}" != f"{theirs:.{n}g}"), 17)
        return f"is {ours:.{digits}g} where the reference has {theirs:.{digits}g}{words}"
    if times := scale(row):
        return f"is {multiple(times, row.tolerance)}"
    if row.exact:
        wrong = max(np.count_nonzero(part.ours != part.theirs) for part in row.parts)
        return f"differs in {wrong:,} of its {row.size:,} elements"
    rounding = f", where rounding explains {amount(row.tolerance)}"
    return f"is off by {amount(row.error)}{rounding if with_rounding and row.tolerance else ''}"
