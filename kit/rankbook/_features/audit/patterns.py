"""Names the cause of a difference, where its pattern tells it."""

import math
from collections import defaultdict
from itertools import takewhile

import numpy as np

from rankbook._core.text import alike, ranks_label
from rankbook._features.audit.measure import Comparison, Part, TensorError, distance, factor
from rankbook._features.audit.records import GRADIENT, PARAMETER, VALUE, Sketch, length

# A cause, and which of the step's lines it concerns.
Cause = tuple[str, str]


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


def cause(comparison: Comparison, row: TensorError, peers: list[TensorError]) -> Cause:
    """`peers` are all rows of the same kind and step."""
    if row.is_text:
        return "", "backward"
    found = _local_norm(row, peers) if row.kind == GRADIENT else None
    if row.kind == PARAMETER:
        return _update(comparison, row)
    return (
        found
        or _partial(row)
        or _scaled(comparison, row)
        or _loss(comparison, row)
        or ("", "backward")
    )


def _copies(row: TensorError) -> list[list[Part]]:
    """Those that differ from each other."""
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
    if not (groups := _copies(row)) or any(p.ours.shape != p.theirs.shape for p in row.parts):
        return ""
    means = np.concatenate([np.mean([part.ours for part in parts], axis=0) for parts in groups])
    theirs = np.concatenate([parts[0].theirs for parts in groups])
    for count in range(1, len(groups[0]) + 1):
        if distance(means * count, theirs) <= 2 * row.tolerance * length(theirs):
            return "mean" if count == 1 else "sum"
    return ""


def _partial(row: TensorError) -> Cause | None:
    if not (groups := _copies(row)):
        return None
    ranks = ranks_label(part.rank for part in groups[0])
    if total := total_of_partials(row):
        return (
            f"Each of {ranks} holds only a partial result, and their {total} equals the "
            "reference's. A reduction over those ranks is missing.",
            "update",
        )
    return (
        f"The copies on {ranks} differ from each other, so a reduction is missing, comes too early "
        "or runs over the wrong group.",
        "update",
    )


def _local_norm(row: TensorError, peers: list[TensorError]) -> Cause | None:
    by_rank: dict[int, list[tuple[Sketch, Sketch]]] = defaultdict(list)
    for part in (part for each in peers if each.tolerance < 0.5 for part in each.parts):
        by_rank[part.rank].append((part.ours, part.theirs))
    factors = {}
    for rank, pairs in by_rank.items():
        ours, theirs = map(np.concatenate, zip(*pairs, strict=True))
        if (times := factor(ours, theirs, row.tolerance)) is None:
            return None
        factors[rank] = times
    if not factors or max(factors.values()) - min(factors.values()) <= row.tolerance:
        return None
    groups = alike({rank: f"{times:.3g}" for rank, times in factors.items()})
    each = ", ".join(f"{times} on {ranks_label(ranks)}" for times, ranks in groups.items())
    return (
        f"The gradients are off by a different factor on each rank: {each}. This happens when "
        "they are clipped or scaled by a local norm. All-reduce the squared norm over all stages "
        "and shards.",
        "clip",
    )


def _scaled(comparison: Comparison, row: TensorError) -> Cause | None:
    if (times := scale(row)) is None:
        return None
    if abs(times) < 1e-6:
        return (
            "It is zero on the ranks, so the autograd graph is broken or the result is discarded.",
            "backward",
        )
    if is_whole(times, row.tolerance) and times > 1:
        return (
            "It is summed where it should be averaged, or counted over the wrong group.",
            "backward",
        )
    if is_whole(times, row.tolerance):
        text = "It is averaged where it should be summed, or divided twice or by the wrong count."
        if comparison.references[0].joined:
            text += (
                " The reference run was given the ranks' batches concatenated, so a loss that is a "
                "sum, or is divided by a fixed batch size, looks the same."
            )
        return text, "backward"
    if row.kind == GRADIENT and "clip" in comparison.logs[row.ranks[0]].steps[row.step].places:
        return (
            "Its direction is right. Look at the norm by which the gradients are clipped.",
            "clip",
        )
    return "Look for a count, a norm or a weight that is taken over the wrong ranks.", "loss"


def _loss(comparison: Comparison, row: TensorError) -> Cause | None:
    theirs = comparison.references[row.key[0]].steps[row.step].loss
    ours = [loss for log in comparison.logs if (loss := log.steps[row.step].loss) is not None]
    if row.kind != GRADIENT or theirs is None or not ours:
        return None
    mean, slack = sum(ours) / len(ours), 4 * comparison.noise * abs(theirs) * (1 + row.step)
    if any(abs(mean * count - theirs) <= slack for count in range(1, len(ours) + 1)):
        if "clip" in comparison.logs[row.ranks[0]].steps[row.step].places:
            return (
                "The loss agrees, so look at the backward pass, and at the clipping: it must come "
                "after the reduction, and use the norm of the whole gradient.",
                "clip",
            )
        return (
            "The loss agrees, so look at the backward pass: at a collective whose gradient is not "
            "reduced, or is reduced twice, and at gradients that are left from another step.",
            "backward",
        )
    return (
        f"The loss differs too: the ranks' mean is {mean:.5g}, and the reference's is "
        f"{theirs:.5g}. Check how the loss weights each sample. A mean of the ranks' means is "
        "wrong when they hold different numbers of samples or tokens.",
        "loss",
    )


def _update(comparison: Comparison, row: TensorError) -> Cause:
    rank, step = row.ranks[0], comparison.references[row.key[0]].steps[row.step]
    part = next(part for part in row.parts if part.rank == rank)
    own = comparison.logs[rank].steps[row.step]
    text = "The gradients are right and the update is wrong." * (part.number in own.gradients)
    ours, theirs = own.settings.get(part.number, {}), step.settings.get(row.key[1], {})
    if keys := [key for key in ours if theirs.get(key, ours[key]) != ours[key]]:
        name, hint = keys[0], " Look at how often the scheduler is stepped." * (keys[0] == "lr")
        values = f"{_short(ours[name])} on rank {rank}, and {_short(theirs[name])}"
        more = f"The optimizer's {name} is {values} in the reference run.{hint}"
    elif still := [part.rank for part in row.parts if not part.ours.any() and part.theirs.any()]:
        more = f"It did not change on {ranks_label(still)}: look for a missing step or broadcast."
    elif found := _partial(row) or _scaled(comparison, row):
        more = found[0]
    else:
        more = (
            "Look at the optimizer's state, and at what is done to the parameters after its step."
        )
    return f"{text} {more}".strip(), "update"


def _short(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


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
