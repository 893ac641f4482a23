"""A value that is already a sum over the ranks must not be summed over them again."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import dropwhile, islice, pairwise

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
        for totals in islice(filter(None, map(_running_totals, _series(calls))), 1):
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


def _series(calls: list[Reduction]) -> Iterator[list[Reduction]]:
    """The calls on one total, for every way of telling the totals apart."""
    for period in range(1, MAX_PERIOD + 1):
        yield from (own for start in range(period) if len(own := calls[start::period]) > 2)


def _running_totals(calls: list[Reduction]) -> list[float]:
    """Among many numbers, one may grow like a total by chance."""
    elements = range(min(len(each.given) for each in calls))
    numbers = ([(each.given[at], each.result[at]) for each in calls] for at in elements)
    found = [totals for own in numbers if (totals := _running(own, len(calls[0].members)))]
    return found[0] if found and 4 * len(found) >= len(elements) else []


def _running(series: list[tuple[float, float]], ranks: int) -> list[float]:
    """Its first values, if from the start each call adds about the same to the last sum."""
    series = list(islice(dropwhile(lambda pair: not all(pair), series), 4))
    if len(series) < 3:
        return []
    own = [(now[0] - last[1]) / series[0][0] for last, now in pairwise(series)]
    everyones = [(now[1] - ranks * last[1]) / series[0][1] for last, now in pairwise(series)]
    # A count gives itself away sooner, since it grows by exactly the same.
    counts = own[:2] == everyones[:2] == [1, 1]
    alike = len(series) == 4 and all(0.2 < each < 5 for each in own + everyones)
    return [total for _, total in series[:3]] if counts or alike else []
