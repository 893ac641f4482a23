"""A value that is already a sum over the ranks must not be summed over them again."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice, pairwise

from rankbook._features.audit.checks.fault import RunFault
from rankbook._features.audit.records import Log, Place, Reduction
from rankbook._features.audit.table import METRICS

# One line may reduce this many totals in turn.
MAX_PERIOD = 8


def faults(logs: list[Log]) -> Iterator[RunFault]:
    lines: dict[Place, list[Reduction]] = defaultdict(list)
    for each in logs[0].reductions:
        if each.op == "SUM" and len(each.members) > 1 and len(each.given) == len(each.result):
            lines[each.place].append(each)
    for place, calls in lines.items():
        for totals in islice((found for own in _series(calls) if (found := _running(own))), 1):
            yield RunFault(
                METRICS,
                len(logs[0].steps),
                calls[0].members,
                place,
                "A running total is all-reduced again although it already holds the sum over the "
                f"ranks: it grows from {', to '.join(f'{each:.6g}' for each in totals)}.",
                f"Each call multiplies what was counted before by {len(calls[0].members)}, so the "
                "first batches outweigh the rest.",
                "Reduce the total once, after the loop, or reduce a copy of it.",
            )
            return


def _series(calls: list[Reduction]) -> Iterator[list[tuple[float, float]]]:
    """What one number was before and after each call, for every way of telling them apart."""
    for period in range(1, MAX_PERIOD + 1):
        for own in (calls[start::period] for start in range(period)):
            for element in range(min((len(each.given) for each in own), default=0)):
                yield [(each.given[element], each.result[element]) for each in own]


def _running(series: list[tuple[float, float]]) -> list[float]:
    """The first totals, if each is the last sum plus about what the rank began with."""
    for start, (first, _) in enumerate(series):
        added = [now[0] - last[1] for last, now in pairwise(series[start : start + 4])]
        # A count gives itself away sooner, since it grows by exactly the same.
        counts = first > 0 and first.is_integer() and added[:2] == [first, first]
        alike = first and len(added) == 3 and all(0.2 < each / first < 5 for each in added)
        if counts or (alike and series[start][1] / first > 1.3):
            return [total for _, total in series[start : start + 3]]
    return []
