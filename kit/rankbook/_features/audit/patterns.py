"""Names the cause of a difference, where its pattern tells it."""

import math
from collections import defaultdict

import numpy as np

from rankbook._core.text import alike, ranks_label
from rankbook._features.audit.measure import Comparison, Part, TensorError, distance, factor
from rankbook._features.audit.records import GRADIENT, PARAMETER, VALUE, Sketch, length

# A cause, and which of the step's lines it concerns.
Cause = tuple[str, str]


def amount(error: float) -> str:
    if error >= 9.995:
        return f"{error:,.0f} times" if math.isfinite(error) else "NaN or infinity"
    return (
        f"{100 * error:.{2 + (error >= 0.995)}g}%"
        if error >= 1e-3
        else f"{error:.0e}".replace("e-0", "e-")
    )


def multiple(times: float, slack: float) -> str:
    """'exactly 2 times too large', or '0.731 times the twin's'."""
    for ratio, word in ((times, "large"), (1 / times if times else 0, "small")):
        if ratio > 1.5 and abs(ratio / round(ratio) - 1) <= min(max(slack, 1e-4), 0.05):
            return f"exactly {round(ratio)} times too {word}"
    return f"{times:.{3 + max(0, -int(math.log10(abs(times - 1) or 1)))}g} times the twin's"


def scale(row: TensorError) -> float | None:
    """A single number is a multiple of any other, so it must be a whole one."""
    times = factor(row.ours, row.theirs, row.tolerance)
    telling = times is not None and (row.size > 1 or "exactly" in multiple(times, row.tolerance))
    return times if telling else None


def cause(evidence: Comparison, row: TensorError, peers: list[TensorError]) -> Cause:
    """`peers` are all rows of the same kind and step."""
    found = _local_norm(row, peers) if row.kind == GRADIENT else None
    if row.kind == PARAMETER:
        return _update(evidence, row)
    return (
        found or _share(row) or _scaled(evidence, row) or _loss(evidence, row) or ("", "backward")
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


def total_of_shares(row: TensorError) -> str:
    """ "sum" or "mean", if that of the ranks' copies is the twin's."""
    if not (groups := _copies(row)) or any(p.ours.shape != p.theirs.shape for p in row.parts):
        return ""
    means = np.concatenate([np.mean([part.ours for part in parts], axis=0) for parts in groups])
    theirs = np.concatenate([parts[0].theirs for parts in groups])
    for count in range(1, len(groups[0]) + 1):
        if distance(means * count, theirs) <= 2 * row.tolerance * length(theirs):
            return "mean" if count == 1 else "sum"
    return ""


def _share(row: TensorError) -> Cause | None:
    if not (groups := _copies(row)):
        return None
    ranks = ranks_label(part.rank for part in groups[0])
    if total := total_of_shares(row):
        return (
            f"Each of {ranks} holds only its own share, and the {total} of the shares is the "
            "twin's. A reduction over those ranks is missing.",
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
        f"Each rank's gradients are the twin's times another factor: {each}. That comes of "
        "clipping or scaling by a local norm. Reduce the squared norm over all stages and shards.",
        "clip",
    )


def _scaled(evidence: Comparison, row: TensorError) -> Cause | None:
    if (times := scale(row)) is None:
        return None
    if abs(times) < 1e-6:
        return (
            "It is zero on the ranks, so the graph is cut or the result is thrown away.",
            "backward",
        )
    words = multiple(times, row.tolerance)
    if words.endswith("large"):
        return (
            "It is summed where it should be averaged, or counted over the wrong group.",
            "backward",
        )
    if words.endswith("small"):
        text = "It is averaged where it should be summed, or divided twice or by the wrong count."
        if evidence.twins[0].joined:
            text += (
                " The twin was given the ranks' batches joined, so a loss that is a sum, or is "
                "divided by a fixed batch size, looks the same."
            )
        return text, "backward"
    if row.kind == GRADIENT and "clip" in evidence.logs[row.ranks[0]].steps[row.step].places:
        return (
            "Its direction is right. Look at the norm by which the gradients are clipped.",
            "clip",
        )
    return "Look for a count, a norm or a weight that is taken over the wrong ranks.", "loss"


def _loss(evidence: Comparison, row: TensorError) -> Cause | None:
    theirs = evidence.twins[row.key[0]].steps[row.step].loss
    ours = [loss for log in evidence.logs if (loss := log.steps[row.step].loss) is not None]
    if row.kind != GRADIENT or theirs is None or not ours:
        return None
    mean, slack = sum(ours) / len(ours), 4 * evidence.noise * abs(theirs) * (1 + row.step)
    if any(abs(mean * count - theirs) <= slack for count in range(1, len(ours) + 1)):
        if "clip" in evidence.logs[row.ranks[0]].steps[row.step].places:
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
        f"The loss differs too: the ranks' mean is {mean:.5g}, and the twin's {theirs:.5g}. "
        "Look at the weight that it gives each sample. A mean of the ranks' means is wrong when "
        "they hold different numbers of samples or tokens.",
        "loss",
    )


def _update(evidence: Comparison, row: TensorError) -> Cause:
    rank, step = row.ranks[0], evidence.twins[row.key[0]].steps[row.step]
    part = next(part for part in row.parts if part.rank == rank)
    own = evidence.logs[rank].steps[row.step]
    text = "The gradients are right and the update is wrong." * (part.number in own.gradients)
    ours, theirs = own.settings.get(part.number, {}), step.settings.get(row.key[1], {})
    if keys := [key for key in ours if theirs.get(key, ours[key]) != ours[key]]:
        name, hint = keys[0], " Look at how often the scheduler is stepped." * (keys[0] == "lr")
        values = f"{_short(ours[name])} on rank {rank}, and {_short(theirs[name])} in the twin"
        more = f"The optimizer's {name} is {values}.{hint}"
    elif still := [part.rank for part in row.parts if not part.ours.any() and part.theirs.any()]:
        more = f"It did not change on {ranks_label(still)}: look for a missing step or broadcast."
    elif found := _share(row) or _scaled(evidence, row):
        more = found[0]
    else:
        more = (
            "Look at the optimizer's state, and at what is done to the parameters after its step."
        )
    return f"{text} {more}".strip(), "update"


def _short(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def how_far(row: TensorError) -> str:
    if row.kind == VALUE and row.ours.shape != row.theirs.shape:
        part = next(part for part in row.parts if part.ours.shape != part.theirs.shape)
        return f"has {part.ours.size:,} elements, and {part.theirs.size:,} in the twin"
    if row.kind == VALUE and row.size == 1:
        part = next(part for part in row.parts if part.rank in row.ranks)
        times = scale(row)
        words = f", which is {multiple(times, row.tolerance)}" if times else ""
        return f"is {part.ours[0]:.7g} where the twin has {part.theirs[0]:.7g}{words}"
    if times := scale(row):
        return f"is {multiple(times, row.tolerance)}"
    return f"is off by {amount(row.error)}"
