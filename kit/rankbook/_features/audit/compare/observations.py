"""Reads the inputs, outputs and draws of a step: expected differences, and where a fault enters."""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rankbook._features.audit.compare.measure import Comparison, distance, factor
from rankbook._features.audit.records import (
    DRAW,
    INPUT,
    NOWHERE,
    OUTPUT,
    Log,
    Observation,
    Place,
    length,
)

# Data is the same to the last bit, so only the order of a sum comes into it.
SAME = 1e-4
_GLOBAL_BATCH = (
    "To check it, take the batches from a DataLoader, or give them one shape on all ranks with the "
    "samples along the first dimension."
)
_SHARED_DRAWS = "To check it, draw them with one seed on every rank, or turn them off."


@dataclass
class Pool:
    """What the processes saw at one place."""

    by_rank: dict[int, Observation]

    def __post_init__(self) -> None:
        self.first = next(iter(self.by_rank.values()))
        self.count = sum(seen.total.size for seen in self.by_rank.values())
        self.sums = np.sum([seen.total.moments for seen in self.by_rank.values()], axis=0)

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
            seen
            and found[0]
            and np.array_equal(seen.total.sketch, found[0].total.sketch, equal_nan=True)
            and np.array_equal(seen.total.moments, found[0].total.moments, equal_nan=True)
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
    place: Place = NOWHERE
    advice: str = ""


class TracedTensor(NamedTuple):
    """The input or output at which a difference enters."""

    step: int
    pool: Pool
    theirs: Pool | None
    # "overlap" of batches, a "partial" sum, or nothing that is known.
    pattern: str = ""


class Coverage(NamedTuple):
    """How the samples that the ranks evaluated stand to those of the reference's evaluation."""

    samples: int
    repeated: int
    missing: int


def trains(comparison: Comparison) -> bool:
    return any(step.backwards for log in comparison.logs for step in log.steps)


def _unmatched(comparison: Comparison, step: int, kind: str) -> list[tuple[Pool, list[Pool]]]:
    theirs = list(pools(comparison.references, step, kind).values())

    def matched(pool: Pool, other: Pool) -> bool:
        return pool.count * len(other.by_rank) >= other.count and pool.gap(other) <= SAME

    ours = pools(comparison.logs, step, kind).values()
    return [(pool, theirs) for pool in ours if not any(matched(pool, other) for other in theirs)]


def _other_inputs(
    comparison: Comparison, step: int, training: bool
) -> list[tuple[Pool, Pool | None, bool]]:
    """Each with the reference's that is most like it, and whether it is a model's own input."""
    if comparison.references[0].ragged if training else coverage(comparison):
        return []
    found = []
    for pool, candidates in _unmatched(comparison, step, INPUT):
        seen = pool.first
        leading = (seen.first and min(pool.by_rank) == 0) or not seen.training
        if (seen.training or not training) and (leading or seen.target or seen.floating):
            form = seen.floating, len(seen.shape)
            alike = [
                each for each in candidates if (each.first.floating, len(each.first.shape)) == form
            ]
            alike.sort(
                key=lambda each: (each.first.label != seen.label, each.first.first != seen.first)
            )
            found.append(
                (pool, next((each for each in alike if each.count == pool.count), None), leading)
            )
    return found


def same_inputs(comparison: Comparison, step: int) -> bool:
    return not _unmatched(comparison, step, INPUT)


def unsteady_input(comparison: Comparison, step: int) -> Observation | None:
    """One that two reference runs do not share."""
    own = pools(comparison.references, step, INPUT)
    others = (pair for run in comparison.perturbed for pair in pools(run, step, INPUT).items())
    return next((p.first for key, p in others if key in own and p.gap(own[key]) > 0.01), None)


def _other_draws(comparison: Comparison, step: int) -> list[Pool]:
    return [pool for pool, _ in _unmatched(comparison, step, DRAW) if pool.first.direct]


def first_other_data(comparison: Comparison, only_arguments: bool = False) -> int | None:
    """The first step in which the reference has other data than the ranks."""
    for step in range(comparison.steps):
        inputs = _other_inputs(comparison, step, trains(comparison))
        if only_arguments:
            if any(leading for *_, leading in inputs):
                return step
        elif (
            inputs
            or _other_draws(comparison, step)
            or (
                comparison.references[0].ragged
                and any(p.first.begun for p, _ in _unmatched(comparison, step, DRAW))
            )
        ):
            return step
    return None


def overlap(own_data: Comparison) -> TracedTensor | None:
    """The ranks hold as much as the reference, but some of it twice and some not at all."""
    for pool, theirs, _ in (
        _other_inputs(own_data, 0, True) if own_data.steps and trains(own_data) else ()
    ):
        ours = [row for seen in pool.by_rank.values() for row in seen.rows]
        others = [row for seen in theirs.by_rank.values() for row in seen.rows] if theirs else []
        if theirs and len({*ours}) < len(ours) == len({*others}) and {*ours} < {*others}:
            return TracedTensor(0, pool, theirs, "overlap")
    return None


def step_with_the_same_rows(logs: list[Log], course: list[Log], offset: int) -> int | None:
    """The earlier step of the reference's whose batch the ranks begin with, if it is not theirs."""
    ours = {row for log in logs for row in log.steps[0].rows}
    theirs = [
        {row for step in steps for row in step.rows}
        for steps in zip(*(log.steps for log in course), strict=False)
    ]
    if not ours or offset >= len(theirs) or ours & theirs[offset]:
        return None
    return next(
        (
            step
            for step, rows in enumerate(theirs[:offset])
            if rows and (rows <= ours or ours <= rows)
        ),
        None,
    )


def coverage(comparison: Comparison) -> Coverage | None:
    """For the last evaluation. None unless the ranks evaluated samples that the reference has."""
    for read in (_evaluated_samples, _evaluated_rows):
        ours, theirs = (
            Counter(item for own in {*map(read, logs)} for item in own)
            for logs in (comparison.logs, comparison.references)
        )
        if ours and ours.keys() <= theirs.keys():
            return Coverage(theirs.total(), (ours - theirs).total(), (theirs - ours).total())
    return None


def _evaluated_samples(log: Log) -> tuple[Hashable, ...]:
    last = [each for each in log.rounds if each.evaluated and not each.trained][-1:]
    return tuple(sample for each in last for batch in each.batches for sample in batch.samples)


def _evaluated_rows(log: Log) -> tuple[Hashable, ...]:
    inputs = (
        seen for step in reversed(log.steps) for seen in step.seen.values() if seen.kind == INPUT
    )
    return next((tuple(seen.rows) for seen in inputs if not seen.training), ())


def before(comparison: Comparison, last: int, training: bool) -> NotChecked | TracedTensor | None:
    """What came first, of all that could explain a difference at the step `last`."""
    for step in range(last + 1):
        found = _uncontrolled(comparison, step) or _inputs(comparison, step, training)
        if found := found or _draws(comparison, step):
            return found
    return None


def _uncontrolled(comparison: Comparison, step: int) -> NotChecked | None:
    for log in comparison.references:
        if reason := log.uncontrolled.get(step):
            return NotChecked(step, reason)
    ours, theirs = (
        [log.steps[step] for log in logs if step < len(log.steps)]
        for logs in (comparison.logs, comparison.references)
    )
    masks = [[tuple(each.masks) for each in steps] for steps in (ours, theirs)]
    if any(map(any, masks)) and masks[0] != masks[1]:
        place = next(each.places["dropout"] for each in [*ours, *theirs] if each.masks)
        reason = "the model draws random numbers in a way that cannot be switched off"
        return NotChecked(step, reason, place, "To check it, set that rate or noise to 0.")
    return None


def _inputs(comparison: Comparison, step: int, training: bool) -> NotChecked | TracedTensor | None:
    for pool, theirs, leading in _other_inputs(comparison, step, training):
        random = (
            comparison.withheld or comparison.logs[0].other_draws or _other_draws(comparison, step)
        )
        if theirs and not (leading or random):
            return TracedTensor(step, pool, theirs)
        seen = pool.first
        reason = (
            f"the reference run could not be given the ranks' input of shape {list(seen.shape)} "
            f"to {seen.label}"
        )
        return NotChecked(step, reason, seen.place, _GLOBAL_BATCH)
    return None


def _draws(comparison: Comparison, step: int) -> NotChecked | None:
    found = _other_draws(comparison, step)
    if not pools(comparison.logs, step, INPUT):
        found = [pool for pool, _ in _unmatched(comparison, step, DRAW)]
    for pool in found:
        reason = f"{pool.first.label} draws different random numbers in the reference run"
        return NotChecked(step, reason, pool.first.place, _SHARED_DRAWS)
    # A weight such as mixup's is a plain number, and so cannot be given to the reference.
    steps = [log.steps[step] for log in comparison.logs if step < len(log.steps)]
    weights = [[f for f in own.factors if f.number % 1 and not f.after_backward] for own in steps]
    if comparison.logs[0].other_draws and weights[0] and any(own != weights[0] for own in weights):
        reason = "each rank weights its loss by a random number"
        return NotChecked(step, reason, weights[0][0].place, _SHARED_DRAWS)
    return None


def outputs(comparison: Comparison, step: int) -> list[tuple[Pool, Pool | None, str]]:
    """The ranks' outputs in the reference's order, each "same", "partial", "off" or "alone"."""
    spots = comparison.matching.spots
    if (
        len(
            {
                tuple((p.label, p.shape) for p in log.local_tensors.values())
                for log in comparison.references
            }
        )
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
        pool = ours.pop(key, None)
        # Padding to another length adds elements that mean nothing.
        if pool and not (comparison.references[0].ragged and pool.count % theirs.count):
            slack = 10 * max(
                [comparison.noise, *(r[key].gap(theirs) for r in perturbed if key in r)]
            )
            state = "same" if pool.gap(theirs) <= slack else "off"
            partial = state == "off" and _adds_up(pool, theirs, slack)
            found.append((pool, theirs, "partial" if partial else state))
    return found + [(pool, None, "alone") for pool in ours.values()]


def _adds_up(pool: Pool, theirs: Pool, slack: float) -> bool:
    if pool.count * len(theirs.by_rank) <= theirs.count or pool.are_copies():
        return False
    if {seen.shape for seen in pool.by_rank.values()} == {theirs.first.shape}:
        total = np.sum([seen.total.sketch for seen in pool.by_rank.values()], axis=0)
        times = factor(total, theirs.first.total.sketch, slack)
        if times is None or not 0 < round(times) <= len(pool.by_rank):
            return False
        return abs(times - round(times)) <= slack * times
    # A missing reduction leaves each rank with all the elements.
    each = pool.count == theirs.count * len(pool.by_rank)
    return each and bool(abs(pool.sums[0] - theirs.sums[0]) <= slack * math.sqrt(theirs.sums[2]))


def first_output(comparison: Comparison, step: int, training: bool) -> TracedTensor | None:
    """The first module whose output is off, and is not put right by a module around it."""
    found = [
        (pool, theirs, state)
        for pool, theirs, state in outputs(comparison, step)
        if theirs and pool.first.training == training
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


def in_inference(comparison: Comparison) -> TracedTensor | None:
    """Call by call, since one wrong output changes the next input in a loop that generates."""
    modes = {pool.first.training for pool in pools(comparison.logs, 0, OUTPUT).values()}
    found = next(filter(None, (first_output(comparison, 0, mode) for mode in modes)), None)
    calls = max((len(seen.calls) for seen in comparison.logs[0].steps[0].seen.values()), default=0)
    for call in range(calls):
        runs = [comparison.logs, comparison.references, *comparison.perturbed]
        ours, theirs, *perturbed = ([_at_call(log, call) for log in logs] for logs in runs)
        one = dataclasses.replace(comparison, logs=ours, references=theirs, perturbed=perturbed)
        if _unmatched(one, 0, INPUT):
            break
        own = (first_output(one, 0, mode) if found else _reordered(one) for mode in modes)
        if earliest := next(filter(None, own), None):
            return earliest
    return None if _unmatched(comparison, 0, INPUT) else found


def _reordered(one: Comparison) -> TracedTensor | None:
    """With the same input in the same order, a model's whole output must be in the same order."""
    ours, theirs = (list(pools(logs, 0, INPUT).values()) for logs in (one.logs, one.references))
    last = [(pool, other) for pool, other, _ in outputs(one, 0) if other][-1:]
    if not (ours and theirs and ours[0].are_copies() and _gap(ours[0], theirs[0]) < SAME):
        return None
    for pool, other in last:
        if pool.are_copies() and pool.first.shape == other.first.shape and _gap(pool, other) > 0.1:
            return TracedTensor(0, pool, other, "order")
    return None


def _gap(pool: Pool, theirs: Pool) -> float:
    sketch = theirs.first.total.sketch
    return distance(pool.first.total.sketch, sketch) / (length(sketch) or 1)


def _at_call(log: Log, call: int) -> Log:
    step = log.steps[0]
    seen = {
        key: dataclasses.replace(each, total=each.calls[call])
        for key, each in step.seen.items()
        if call < len(each.calls)
    }
    return dataclasses.replace(log, steps=[dataclasses.replace(step, seen=seen)])


def evaluated_alike(comparison: Comparison) -> bool:
    """Whether the model's outputs in the last evaluation are known to be the reference's."""
    for step in reversed(range(comparison.steps)):
        if states := [
            s for pool, theirs, s in outputs(comparison, step) if theirs and not pool.first.training
        ]:
            return states[-1] == "same"
    return False
