"""Compares the numbers that a program prints, or leaves in its variables, with the reference's.

Most such numbers rightly differ: times, a rank's own loss, counts of batches. A number is taken for
a global metric only if it changes when the outputs of a whole evaluation are scrambled.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rankbook._core.text import plural
from rankbook._features.audit.compare import observations
from rankbook._features.audit.compare.measure import MARGIN, Comparison, TensorError
from rankbook._features.audit.compare.parity import Difference
from rankbook._features.audit.compare.patterns import is_whole, multiple
from rankbook._features.audit.records import NOWHERE, PARAMETER, Log
from rankbook._features.audit.table import METRICS

_NUMBER = re.compile(r"(?<![\w.])-?\d+(?:\.(\d+))?(?:e([-+]?\d+))?", re.IGNORECASE)
_TIMING = re.compile(
    r"(?i)(time|sec|speed|through|mfu|flop|mem|elapsed|duration|latency|eta)\w*\W*$"
)
_UNIT = re.compile(r"(?i)\s*([mµu]?s\b|sec|min|it/s|\w+/s|[kmg]i?b)")
_OWN = re.compile(r"(?i)rank|gpu|local|process|worker")
MAX_LINES = 5000


class Number(NamedTuple):
    # The variable, or the line as it was printed.
    label: str
    values: tuple[float, ...]
    # What its last printed digit is worth. It is 0 for a variable.
    digit: float = 0.0


# A variable's name, or a printed line without its numbers, its occurrence and the number's place.
Key = tuple[str, int, int]


class Metric(NamedTuple):
    ours: Number
    theirs: Number
    ranks: tuple[int, ...]
    off: bool


@dataclass
class Metrics:
    agreeing: list[Metric] = field(default_factory=list)
    differing: Metric | None = None
    # Why none was compared.
    reason: str = "none was printed or kept; name one with --compare"


def compare(
    comparison: Comparison, rows: list[TensorError], scrambled: Callable[[], list[Log] | None]
) -> Metrics:
    logs, reference = comparison.logs, comparison.references[0]
    found = dict(_pairs(comparison))
    if any(row.off for row in rows if row.kind == PARAMETER and row.error > 0.05):
        return Metrics(reason="training differs before them")
    if summed := next((each for each in found.values() if _is_summed(each, logs)), None):
        return Metrics(differing=summed)
    if not any(log.evaluations for log in logs):
        return Metrics()
    if not observations.coverage(comparison):
        reason = "the ranks evaluate other samples than the reference run"
        return Metrics(
            reason=reason
            if reference.evaluations
            else "the evaluation comes after the steps that were compared"
        )
    counts = _occurrences(found)
    found = {k: each for k, each in found.items() if counts[k[0]] <= len(reference.evaluations)}
    if any(each.off for each in found.values()):
        probe = scrambled()
        if probe is None or not _trains_alike(probe[0], reference):
            return Metrics(
                reason="the outputs of the model's evaluation are also used in other ways"
            )
        moved = _figures(probe)
        found = {
            k: each for k, each in found.items() if k in moved and _differ(moved[k], each.theirs, 0)
        }
    else:
        found = {
            k: each for k, each in found.items() if any(value % 1 for value in each.ours.values)
        }
        found = {k: each for k, each in found.items() if _looks_measured(comparison, each)}
    # What is not printed last may be a step on the way, such as a sum that is yet to be divided.
    printed = [each for each in found.values() if each.ours.digit]
    last = [re.split(r"\[", key[0])[0] for key in found][-1:]
    final = printed or [each for key, each in found.items() if re.split(r"\[", key[0])[:1] == last]
    differing = next((each for each in final if each.off), None)
    cover = observations.coverage(comparison)
    exact = cover and not (cover.repeated or cover.missing)
    if differing and exact and logs[0].batch_norms and not observations.evaluated_alike(comparison):
        return Metrics(reason="each rank evaluates with its own BatchNorm statistics")
    return Metrics([each for each in final if not each.off], differing)


def needs_tolerance(comparison: Comparison) -> bool:
    """Whether there is a result that can be judged only with its own rounding error."""
    logs = [*comparison.logs, *comparison.references]
    if any(log.evaluations or log.values for log in logs):
        return True
    return any(each.off for _, each in _pairs(comparison))


def miscount(comparison: Comparison) -> str:
    cover = observations.coverage(comparison)
    if cover and cover.missing:
        return (
            f"The ranks evaluate only {cover.samples - cover.missing:,} of the "
            f"{plural(cover.samples, 'sample')}. Evaluate all shards, and do not drop the "
            "last batch."
        )
    if cover and cover.repeated:
        return (
            f"The ranks evaluate {plural(cover.repeated, 'sample')} more than the "
            f"{cover.samples:,} that there are. Leave out the repeats that fill up the shards."
        )
    return ""


def difference(comparison: Comparison, metric: Metric) -> Difference:
    (ours, *more), (theirs, *_) = metric.ours.values, metric.theirs.values
    printed = bool(metric.ours.digit)
    how = f"is {ours:.6g} where the reference has {theirs:.6g}"
    if more:
        sides = ([float(f"{v:.4g}") for v in side.values] for side in (metric.ours, metric.theirs))
        how = "has {} where the reference has {}".format(*sides)
    reductions = comparison.logs[0].reductions
    place = reductions[-1].place if reductions else NOWHERE
    last = comparison.own_calls("all_gather", "gather", "all_reduce", "reduce")[-1:]
    slack = max(1e-4, 2 * metric.ours.digit / abs(theirs)) if theirs else 0
    if theirs and is_whole(ours / theirs, slack):
        how += f", which is {multiple(ours / theirs, slack)}"
        cause = (
            "It is summed over the ranks where it should be averaged, or divided by the "
            "wrong count."
        )
    elif last and "gather" in last[0].op and comparison.logs[0].epochs:
        place = last[0].file, last[0].line
        cause = (
            "The results are gathered rank after rank, but a DistributedSampler deals the samples "
            "out in turn, so they are not in the dataset's order. Gather the labels or the indices "
            "with them, and compute the metric from all samples."
        )
    elif len(metric.ranks) == 1 and not reductions:
        cause = (
            "It covers only one rank's part of the evaluation. All-reduce its sum and its "
            "count first."
        )
    else:
        cause = (
            "Every sample is evaluated once, so it goes wrong where the ranks' results are "
            "combined. Reduce sums and counts, and compute the metric from those: a mean of "
            "the ranks' or the batches' own figures is not the figure of all samples."
        )
    what = (
        f"a number in the printed line {metric.ours.label[:80]!r}"
        if printed
        else f"the value {metric.ours.label}"
    )
    name = "" if printed else metric.ours.label
    return Difference(
        comparison.steps,
        METRICS,
        what,
        how,
        metric.ranks,
        place,
        miscount(comparison) or cause,
        (),
        name,
    )


def _figures(logs: list[Log]) -> dict[Key, Number]:
    return {key: figure for log in reversed(logs) for key, figure in _of_one(log).items()}


def _of_one(log: Log) -> dict[Key, Number]:
    found = {
        (name, 0, 0): Number(name, values)
        for name, values in log.numbers.items()
        if not _TIMING.search(name)
    }
    seen: dict[str, int] = defaultdict(int)
    for line in log.printed.splitlines()[:MAX_LINES]:
        template = " ".join(_NUMBER.sub("#", line).split())
        for place, match in enumerate(_NUMBER.finditer(line)):
            if not (_TIMING.search(line[: match.start()]) or _UNIT.match(line, match.end())):
                digit = 10.0 ** min(300, int(match[2] or 0) - len(match[1] or ""))
                found[template, seen[template], place] = Number(
                    line.strip(), (float(match[0]),), digit
                )
        seen[template] += 1
    return found


def _occurrences(figures: Iterable[Key]) -> dict[str, int]:
    return {template: occurrence + 1 for template, occurrence, _ in sorted(figures)}


def _pairs(comparison: Comparison) -> Iterator[tuple[Key, Metric]]:
    """The figures that all ranks agree on, or that only one prints, beside the reference's."""
    logs, reference = comparison.logs, comparison.references[0]
    ours, theirs = [_of_one(log) for log in logs], _figures(comparison.references)
    noisy = [_figures(run) for run in comparison.perturbed]
    counts = _occurrences(_figures(logs)), _occurrences(theirs)
    same_course = len(logs[0].steps) == len(reference.steps) and not (
        reference.outran or logs[0].outran
    )
    for key, other in theirs.items():
        held = {rank: own[key] for rank, own in enumerate(ours) if key in own}
        first = next(iter(held.values()), None)
        if not first or len(first.values) != len(other.values) or _is_extreme(first, logs):
            continue
        in_step = same_course and counts[0][key[0]] == counts[1][key[0]]
        begins_alike = (
            first.digit
            and reference.outran
            and not (comparison.concatenated and comparison.growth != 1)
        )
        own = any(_differ(each, first, 1e-6) for each in held.values())
        own |= len(held) == 1 and bool(first.digit and _OWN.search(first.label))
        spread = max(
            (_spread(run[key], other) if key in run else math.inf for run in noisy), default=0
        )
        if (in_step or begins_alike) and not own and spread < max(1e-3, 20 * comparison.noise):
            slack = MARGIN * max(spread, 4 * comparison.noise)
            yield key, Metric(first, other, tuple(held), _differ(first, other, slack))


def _spread(one: Number, other: Number) -> float:
    if len(one.values) != len(other.values):
        return math.inf
    gap = max(0.0, float(np.abs(np.subtract(one.values, other.values)).max()) - 1.01 * one.digit)
    return gap / (max(map(abs, other.values)) or 1)


def _differ(one: Number, other: Number, slack: float) -> bool:
    return _spread(one, other) > slack


def _looks_measured(comparison: Comparison, metric: Metric) -> bool:
    """With no probe, a constant such as the learning rate must not pass for a metric."""
    constants = {rate for update in comparison.logs[0].updates for rate in update.rates}
    digits = len(f"{metric.ours.values[0]:.6g}".strip("-0.").replace(".", ""))
    return digits > 2 and not any(
        math.isclose(metric.ours.values[0], rate, rel_tol=0.01) for rate in constants
    )


def _is_extreme(figure: Number, logs: list[Log]) -> bool:
    """The largest of the ranks' values has no counterpart in one process."""
    found = (each for each in logs[0].reductions if each.op in ("MAX", "MIN"))
    return any(
        not _differ(figure, Number("", (value,)), 1e-6) for each in found for value in each.result
    )


def _is_summed(metric: Metric, logs: list[Log]) -> bool:
    """A mean that is printed as its sum over the ranks."""
    (ours, *_), (theirs, *_), digit = metric.ours.values, metric.theirs.values, metric.ours.digit
    if not (metric.off and ours % 1 and 0 < 300 * digit < abs(ours)):
        return False
    return any(
        abs(total - ours) <= digit
        and abs(theirs * len(each.members) - ours) <= digit * len(each.members)
        for each in logs[0].reductions
        if each.op == "SUM"
        for own, total in zip(each.given, each.result, strict=False)
        if not math.isclose(own * len(each.members), total, rel_tol=1e-6)
    )


def _trains_alike(probe: Log, reference: Log) -> bool:
    """It does not if what ran without gradients was a teacher, and no evaluation."""
    ours, theirs = probe.steps[0].gradients, reference.steps[0].gradients
    return all(
        np.allclose(sketch, theirs.get(view, sketch), 1e-3, 1e-9, True)
        for view, sketch in ours.items()
    )
