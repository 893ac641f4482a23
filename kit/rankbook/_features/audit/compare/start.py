"""Compares the state that two runs start from, and decides what the reference run is given.

Weights that differ only because they are random are replaced. Any others are left as they are, so
that a fault in making or loading them shows.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rankbook._features.audit.compare.matching import Array, Holder, Load, Matching
from rankbook._features.audit.config import StartValues
from rankbook._features.audit.records import (
    DRAWN,
    LOADED,
    PARAMETER,
    LocalTensor,
    Log,
    indexer,
    length,
)

RANDOM, EARLIER, RESUMED = "random", "earlier", "resumed"
# The relative difference that rounding may have built up before a checkpoint was saved.
DRIFT = 0.01
# Random weights whose sizes differ by more than this factor do not come from one initialization.
ALIKE = 4


class StartGap(NamedTuple):
    """A tensor, or its optimizer's state, that the ranks begin with other values of."""

    theirs: LocalTensor
    holders: list[Holder]
    error: float
    # The root mean square of the ranks' values, over the reference's.
    ratio: float
    # For state: its key, such as "exp_avg".
    key: str = ""


@dataclass
class Start:
    # By the reference's process and tensor.
    given: dict[int, dict[int, StartValues]] = field(default_factory=lambda: defaultdict(dict))
    # Why values were given, with the gaps of each reason.
    reasons: dict[str, list[StartGap]] = field(default_factory=lambda: defaultdict(list))
    unequal: list[StartGap] = field(default_factory=list)
    states: list[StartGap] = field(default_factory=list)


class Circumstances(NamedTuple):
    same_code: bool
    trained_before: bool
    # The runs were aligned at a later step of one of them.
    resumed: bool
    # Whether two reference runs start this tensor differently. Asking costs a run.
    is_random: Callable[[tuple[int, int]], bool]


def compare(
    logs: list[Log], scouts: list[Log], matching: Matching, load: Load, known: Circumstances
) -> Start:
    start, apart = Start(), _seeded_apart(logs)
    for (process, number), holders in matching.holders.items():
        theirs, parts, state = scouts[process].local_tensors[number], [], {}
        # A buffer may rightly hold something of its rank's, such as an offset.
        own = theirs.kind != PARAMETER and len({each.local_tensor.digest for each in holders}) > 1
        own &= not (theirs.statistic or any(each.spot.axes for each in holders))
        unsure = [each for each in holders if not each.spot.by_value]
        gap = _gap(theirs, unsure, load) if unsure and not own else None
        reloaded = theirs.step > 0 and theirs.origin.how in (LOADED, "")
        if gap and gap.error and not reloaded:
            reason = _excuse(gap, known, apart) or RANDOM * known.is_random((process, number))
            (start.reasons[reason] if reason else start.unequal).append(gap)
            parts = _parts(holders, lambda each: each.digest) if reason else []
        if not theirs.step:
            gaps = _state_gaps(theirs, holders, load)
            close = all(each.error <= DRIFT for each in gaps)
            if gaps and ((known.trained_before and not known.resumed) or (known.resumed and close)):
                state = _state(holders)
            else:
                start.states += [each for each in gaps if each.error > DRIFT]
        if parts or state:
            start.given[process][number] = StartValues(parts, state)
    return start


def _seeded_apart(logs: list[Log]) -> bool:
    found = [
        {p.origin.seed for p in log.local_tensors.values() if p.kind == PARAMETER} for log in logs
    ]
    if seeds := [frozenset(own - {None}) for own in found if own - {None}]:
        return len({*seeds}) > 1
    return len({log.generators for log in logs}) > 1


def _excuse(gap: StartGap, known: Circumstances, apart: bool) -> str:
    theirs, ours = gap.theirs.origin, [each.local_tensor.origin for each in gap.holders]
    if known.resumed:
        return RESUMED * (gap.error <= DRIFT)
    if known.trained_before and theirs.how in ("", LOADED):
        return EARLIER
    sizable = math.prod(gap.theirs.shape) >= 16
    if (
        gap.theirs.constant
        or not math.isfinite(gap.ratio)
        or (sizable and not 1 / ALIKE < gap.ratio < ALIKE)
    ):
        return ""
    if not theirs.how:
        sharded = any(each.spot.axes for each in gap.holders) or len(gap.holders) == 1
        return RANDOM * (apart or (known.same_code and sharded))
    if theirs.seed is None or (theirs.how == LOADED and any(each.how != LOADED for each in ours)):
        return ""
    drawn = theirs.how == DRAWN and all(each.how == DRAWN for each in ours)
    return RANDOM * (apart or (known.same_code and drawn))


def _gap(theirs: LocalTensor, holders: list[Holder], load: Load, key: str = "") -> StartGap:
    """It names the ranks that are off."""
    whole, errors, sums = _array(theirs, load, key), [], np.zeros(3)
    for each in holders:
        ours, part = (
            _array(each.local_tensor, load, key),
            whole[indexer(each.spot.axes, whole.shape)],
        )
        ours, part = (
            np.abs(a).ravel() if a.dtype.kind == "c" else a.astype(float).ravel()
            for a in (ours, part)
        )
        same = (ours == part) | (np.isnan(ours) & np.isnan(part))
        errors.append(np.nan_to_num(length(ours[~same] - part[~same]), nan=math.inf))
        sums += errors[-1] ** 2, length(ours) ** 2, length(part) ** 2
    error, ours_size, their_size = np.sqrt(sums)
    off = [each for each, own in zip(holders, errors, strict=True) if own > max(errors) / 100]
    ratio = ours_size / their_size if their_size else math.inf
    return StartGap(
        theirs, off or holders, float(error / (their_size or ours_size or 1)), float(ratio), key
    )


def _array(local_tensor: LocalTensor, load: Load, key: str) -> Array:
    digest = local_tensor.state.get(key) if key else local_tensor.digest
    return load(digest) if isinstance(digest, str) else np.zeros(local_tensor.shape)


def _state_gaps(theirs: LocalTensor, holders: list[Holder], load: Load) -> list[StartGap]:
    holders = [
        each for each in holders if each.local_tensor.optimized and all(each.local_tensor.shape)
    ]
    states = [theirs.state, *(each.local_tensor.state for each in holders)]
    found = []
    for key in dict.fromkeys(key for state in states for key in state) if holders else ():
        if any(isinstance(state.get(key), str) for state in states):
            found.append(_gap(theirs, holders, load, key))
        elif off := [
            h for h in holders if h.local_tensor.state.get(key, 0) != theirs.state.get(key, 0)
        ]:
            ours, own = (
                float(off[0].local_tensor.state.get(key, 0)),
                float(theirs.state.get(key, 0)),
            )
            found.append(
                StartGap(
                    theirs,
                    off,
                    abs(ours - own) / (own or ours),
                    ours / own if own else math.inf,
                    key,
                )
            )
    return [gap for gap in found if gap.error]


def _parts(holders: list[Holder], digest: Callable[[LocalTensor], Any]) -> list[Any]:
    """Where copies differ, the lowest rank's counts."""
    found = {}
    for each in reversed(holders):
        if isinstance(own := digest(each.local_tensor), str):
            where = tuple(None if axis is None else axis.tobytes() for axis in each.spot.axes)
            found[where] = each.spot.axes, own
    return list(found.values())


def _state(holders: list[Holder]) -> dict[str, Any]:
    known = {key: value for each in holders for key, value in each.local_tensor.state.items()}

    def parts(key: str) -> list[Any]:
        return _parts(holders, lambda each: each.state.get(key))

    return {key: parts(key) if isinstance(value, str) else value for key, value in known.items()}


def optimizer_count(logs: list[Log]) -> int:
    """The steps that the optimizer says it had taken."""
    counts = (
        p.state.get("step", 0) for log in logs for p in log.local_tensors.values() if not p.step
    )
    return int(max((count for count in counts if not isinstance(count, str)), default=0))


def nearest_step(logs: list[Log], references: list[Log], matching: Matching) -> int | None:
    """After how many steps the reference has the weights that the ranks start from, if ever."""
    pairs = [
        (logs[rank].starts[number], references[process], view)
        for (rank, number), (process, _, view) in matching.spots.items()
        if logs[rank].local_tensors[number].optimized and view in references[process].starts
    ]
    if not pairs:
        return None
    gap = np.concatenate([ours - log.starts[view] for ours, log, view in pairs])
    best = 0.5, None
    for step in range(min(log.recorded for log in references)):
        changes = [log.steps[step].changes.get(view, 0 * ours) for ours, log, view in pairs]
        gap -= (change := np.concatenate(changes))
        if length(gap) < best[0] * length(change):
            best = length(gap) / length(change), step + 1  # type: ignore[assignment]
    return best[1]
