"""Reads the inputs, outputs and draws of a step: expected differences, and where a fault enters."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rankbook._features.audit.measure import Comparison, distance, factor
from rankbook._features.audit.records import DRAW, INPUT, OUTPUT, Log, Observation, Place, length

# Data is the same to the last bit, so only the order of a sum comes into it.
SAME = 1e-4
_AFTER_LOADING = (
    "Something after the DataLoader works on a whole batch, as mixup does, or is random. Turn "
    "that off for the audit."
)
_OWN_GENERATORS = re.compile(r"\b(np|numpy)\.random\b|\b(import|from) random\b|\brandom\.\w+\(")


@dataclass
class Pool:
    """What the processes saw at one place."""

    by_rank: dict[int, Observation]

    def __post_init__(self) -> None:
        self.first = next(iter(self.by_rank.values()))
        self.count = sum(seen.count for seen in self.by_rank.values())
        self.sums = np.sum([seen.moments for seen in self.by_rank.values()], axis=0)

    def gap(self, other: "Pool") -> float:
        """About the relative error of the elements, however they are ordered and copied."""
        if not (self.count and other.count):
            return 0.0 if self.count == other.count else math.inf
        ours, theirs = self.sums / self.count, other.sums / other.count
        if not theirs[2]:
            return math.inf if ours[2] else 0.0
        shift = max(0, abs(ours[0] - theirs[0]) - 2e-6 * theirs[1])
        shift *= math.sqrt(min(self.count, other.count) / theirs[2])
        return float(max(shift, *(abs(ours[1:] / theirs[1:] - 1))))

    def are_copies(self, ranks: Iterable[int] | None = None) -> bool:
        found = [self.by_rank.get(rank) for rank in ranks or self.by_rank]
        return len(found) > 1 and all(
            seen and found[0] and np.array_equal(seen.sketch, found[0].sketch, equal_nan=True)
            for seen in found
        )


def pools(
    logs: list[Log], step: int, kind: str, key: Callable[[int, Observation], Any] | None = None
) -> dict[Any, Pool]:
    found: dict[Any, dict[int, Observation]] = defaultdict(dict)
    for rank, log in enumerate(logs):
        for own, seen in log.steps[step].seen.items() if step < len(log.steps) else ():
            if seen.kind == kind and (name := key(rank, seen) if key else own) is not None:
                found[name][rank] = seen
    return {name: Pool(by_rank) for name, by_rank in found.items()}


class NotChecked(NamedTuple):
    """Why the two may differ from this step on, and what to do about it."""

    step: int
    reason: str
    place: Place
    advice: str


class TracedTensor(NamedTuple):
    """The input or output at which a difference enters."""

    step: int
    pool: Pool
    theirs: Pool | None
    # "overlap" of batches, a "partial" sum, or nothing that is known.
    pattern: str = ""


def before(
    comparison: Comparison, last: int, training: bool, code: str
) -> NotChecked | TracedTensor | None:
    """What came first, of all that could explain a difference at the step `last`."""
    for step in range(last + 1):
        if found := _inputs(comparison, step, training, code) or _draws(comparison, step, training):
            return found
    return None


def _unmatched(comparison: Comparison, step: int, kind: str) -> list[tuple[Pool, list[Pool]]]:
    theirs = list(pools(comparison.references, step, kind).values())

    def matched(pool: Pool, other: Pool) -> bool:
        if pool.first.source == "batch norm":
            # Any batch comes out with the same moments.
            slack = 50 * comparison.noise * length(other.first.sketch)
            return all(
                distance(s.sketch, other.first.sketch) <= slack for s in pool.by_rank.values()
            )
        slack = max(SAME, 10 * comparison.noise) if pool.first.source == "dropout" else SAME
        if pool.first.source == "dropout" and pool.first.shape != other.first.shape:
            return False
        return pool.count * len(other.by_rank) >= other.count and pool.gap(other) <= slack

    ours = pools(comparison.logs, step, kind).values()
    return [(pool, theirs) for pool in ours if not any(matched(pool, other) for other in theirs)]


def _noises(comparison: Comparison, last: int) -> list[Pool]:
    found = (pool for step in range(last + 1) for pool, _ in _unmatched(comparison, step, DRAW))
    return [pool for pool in found if pool.first.source == "noise"]


def _inputs(
    comparison: Comparison, step: int, training: bool, code: str
) -> NotChecked | TracedTensor | None:
    for pool, candidates in _unmatched(comparison, step, INPUT):
        seen = pool.first
        if training and not seen.training:
            continue
        leading = (seen.first and min(pool.by_rank) == 0) or not seen.training
        alike = [
            other
            for other in candidates
            if (other.first.floating, len(other.first.shape)) == (seen.floating, len(seen.shape))
        ]
        alike.sort(
            key=lambda other: (other.first.label != seen.label, other.first.first != seen.first)
        )
        theirs = next((other for other in alike if other.count == pool.count), None)
        noises = _noises(comparison, step)
        if theirs and not noises and _overlaps(pool, theirs):
            return TracedTensor(step, pool, theirs, "overlap")
        if not (leading or seen.target or seen.floating):
            continue
        if theirs and not (leading or noises or _OWN_GENERATORS.search(code)):
            return TracedTensor(step, pool, theirs)
        if noises and (noises[-1].first.begun or theirs):
            return _draws_differ(step, noises[-1] if noises[-1].first.begun else noises[0])
        if theirs and comparison.references[0].joined and not comparison.references[0].starved:
            reason = "the model's inputs differ although the loaders' batches were concatenated"
            return NotChecked(step, reason, seen.place, _AFTER_LOADING)
        return _batches_differ(step, pool, theirs or next(iter(alike), None))
    if not (training and pools(comparison.logs, step, INPUT)) and (
        noises := _noises(comparison, step)
    ):
        return _draws_differ(step, noises[0])
    return None


def _overlaps(pool: Pool, theirs: Pool) -> bool:
    """The ranks hold as much as the reference, but some of it twice and some not at all."""
    if pool.are_copies():
        return True
    ours = [row for seen in pool.by_rank.values() for row in seen.rows]
    others = [row for seen in theirs.by_rank.values() for row in seen.rows]
    return len({*ours}) < len(ours) == len({*others}) and {*ours} < {*others}


def _batches_differ(step: int, pool: Pool, theirs: Pool | None) -> NotChecked:
    seen, reason = pool.first, "the global batches differ"
    if theirs and theirs.count < pool.count and not pool.are_copies():
        sizes = f"each rank has an input of shape {list(seen.shape)}"
        reason += f": {sizes}, and the reference run has only {list(theirs.first.shape)}"
    advice = (
        "Make the same global batch on every rank, after torch.manual_seed(0), and let each take "
        "its part, as in batch.chunk(world_size)[rank]. Or take batches of one shape from a "
        "DataLoader, which the audit concatenates for the reference run."
    )
    return NotChecked(step, reason, seen.place, advice)


def _draws_differ(step: int, pool: Pool) -> NotChecked:
    reason = f"the global batches differ, since {pool.first.label} draws"
    if pool.first.begun:
        reason = f"{pool.first.label} draws"
    advice = (
        "To check it, draw them for the global batch with the same seed on every rank, and let "
        "each rank take its part."
    )
    return NotChecked(
        step, f"{reason} different random numbers in the reference run", pool.first.place, advice
    )


def _draws(comparison: Comparison, step: int, training: bool) -> NotChecked | None:
    for pool, _ in _unmatched(comparison, step, DRAW):
        seen = pool.first
        if seen.source == "batch norm":
            advice = (
                "To check it, put it in eval() mode, or use LayerNorm, GroupNorm or SyncBatchNorm."
            )
            reason = f"{seen.label} takes its statistics from each rank's own batch"
            return NotChecked(step, reason, seen.place, advice)
        if seen.source == "dropout":
            advice = "To check it, set the dropout rate to 0, or put the module in eval() mode."
            return NotChecked(step, f"{seen.label} draws random numbers", seen.place, advice)
        if seen.begun:
            return _draws_differ(step, pool)
    return None


def outputs(comparison: Comparison, step: int) -> list[tuple[Pool, Pool | None, str]]:
    """The ranks' outputs in the reference's order, each "same", "partial", "off" or "alone"."""
    spots = comparison.matching.spots
    if (
        len({tuple(p.digest for p in log.local_tensors.values()) for log in comparison.references})
        > 1
    ):
        return []

    def translated(rank: int, seen: Observation) -> object:
        numbers = [spots.get((rank, number), (0, -1))[1] for number in seen.module[0]]
        return seen.training, frozenset(numbers), seen.module[1]

    def own(_: int, seen: Observation) -> object:
        return seen.training, frozenset(seen.module[0]), seen.module[1]

    ours = pools(comparison.logs, step, OUTPUT, translated)
    perturbed = [pools(run, step, OUTPUT, own) for run in comparison.perturbed]
    found: list[tuple[Pool, Pool | None, str]] = []
    for key, theirs in pools(comparison.references, step, OUTPUT, own).items():
        if pool := ours.pop(key, None):
            slack = 10 * max(
                [comparison.noise, *(r[key].gap(theirs) for r in perturbed if key in r)]
            )
            state = "same" if pool.gap(theirs) <= slack else "off"
            found.append(
                (
                    pool,
                    theirs,
                    "partial" if state == "off" and _adds_up(pool, theirs, slack) else state,
                )
            )
    return found + [(pool, None, "alone") for pool in ours.values()]


def _adds_up(pool: Pool, theirs: Pool, slack: float) -> bool:
    if pool.count * len(theirs.by_rank) <= theirs.count or pool.are_copies():
        return False
    if {seen.shape for seen in pool.by_rank.values()} == {theirs.first.shape}:
        total = np.sum([seen.sketch for seen in pool.by_rank.values()], axis=0)
        times = factor(total, theirs.first.sketch, slack)
        if times is None or not 0 < round(times) <= len(pool.by_rank):
            return False
        return abs(times - round(times)) <= slack * times
    return bool(abs(pool.sums[0] - theirs.sums[0]) <= slack * math.sqrt(theirs.sums[2]))


def first_output(comparison: Comparison, step: int, training: bool) -> TracedTensor | None:
    """The first module whose output is off, and is not put right by a module around it."""
    found = [
        (pool, theirs, state)
        for pool, theirs, state in outputs(comparison, step)
        if theirs and (pool.first.training or not training)
    ]
    if not found or found[-1][2] == "same":
        return None
    partial_sum = None
    for index, (pool, theirs, state) in enumerate(found):
        around = [t for _, t, later in found[index + 1 :] if later != "off"]
        if state == "off" and not any(
            {*theirs.first.module[0]} <= {*t.first.module[0]} for t in around
        ):
            unreduced = partial_sum and pool.count > theirs.count and not pool.are_copies()
            return partial_sum if unreduced else TracedTensor(step, pool, theirs)
        if state == "partial":
            partial_sum = partial_sum or TracedTensor(step, pool, theirs, "partial")
        elif state == "same":
            partial_sum = None
    # The program may add the partial sums up after the model, and then its loss is right.
    losses = [log.steps[step].loss for log in comparison.logs]
    return partial_sum if len({*losses}) > 1 else None
