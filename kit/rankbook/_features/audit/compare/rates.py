"""Compares the ranks' learning rates with those that the reference run would have used."""

import math
from typing import NamedTuple

from rankbook._features.audit.compare.measure import Comparison
from rankbook._features.audit.compare.parity import Difference
from rankbook._features.audit.table import SCHEDULE


class Rates(NamedTuple):
    # The ranks' rate over the reference's, if that is the same at every step.
    factor: float | None
    first: Difference | None
    constant: bool


def compare(comparison: Comparison, may_scale: bool) -> Rates | None:
    """`may_scale` allows a constant factor, as for a rate that grows with the world size."""
    series = [own for log in comparison.references for own in log.rates.values()]
    if not series:
        return None
    factors, off = [], []
    for own in series:
        ours, theirs = next((pair[1:] for pair in own if pair[1] and pair[2]), (1.0, 1.0))
        factors.append(ours / theirs if may_scale else 1)
        slack = 1e-4 * max(rate for _, rate, _ in own)
        off += [each for each in own if abs(each[1] - each[2] * factors[-1]) > slack][:1]
    constant = all(len({each[1] for each in own}) == 1 for own in series)
    factor = max(factors, key=lambda each: abs(math.log(abs(each))))
    if not off and math.isclose(factor, 1):
        return Rates(1, None, constant)
    step, ours, theirs = min(
        off or [each for own in series for each in own if not math.isclose(*each[1:])]
    )
    update = next(each for log in comparison.logs for each in log.updates if each.step >= step)
    counts = (
        update.scheduled,
        next((u.scheduled for u in comparison.references[0].updates if u.step >= step), 0),
    )
    cause = "Look at how the rate is computed, and at how often the scheduler is stepped."
    if counts[0] != counts[1]:
        cause = (
            f"The scheduler's count is {counts[0]} on the ranks and {counts[1]} in the reference "
            "run. Step it as often on any number of ranks, and save and load its state "
            "with a checkpoint."
        )
    how = f"is {ours:.4g}, and {theirs:.4g} in the reference run"
    everyone = tuple(range(len(comparison.logs)))
    first = Difference(step, SCHEDULE, "the optimizer's lr", how, everyone, update.place, cause)
    return Rates(None if off else factor, first, constant)


def steps_by_every_rank(comparison: Comparison) -> bool:
    """A scheduler that is stepped once an epoch must be so whatever the size of the batches."""
    pairs = list(zip(comparison.logs[0].updates, comparison.references[0].updates, strict=False))
    if not pairs:
        return False
    ours, theirs = (
        each.scheduled - first.scheduled for each, first in zip(pairs[-1], pairs[0], strict=True)
    )
    return 0 < 2 * theirs < len(pairs) and ours == theirs * len(comparison.logs) != theirs
