"""Finds the first difference between the ranks and the reference run, and words it."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from rankbook._core.findings import Parts
from rankbook._core.text import listed, ranks_label
from rankbook._features.audit import observations, patterns
from rankbook._features.audit.measure import BLIND, MARGIN, Comparison, Part, TensorError, distance
from rankbook._features.audit.observations import NotChecked, TracedTensor
from rankbook._features.audit.patterns import amount
from rankbook._features.audit.records import (
    BUFFER,
    GRADIENT,
    INPUT,
    PARAMETER,
    REPLICA,
    VALUE,
    LocalTensor,
    Log,
    Place,
    length,
)

_NOWHERE = "", 0
_SEEDS = (
    "Call torch.manual_seed with one seed on every rank before the model is made, or broadcast "
    "the values from one rank."
)


class Difference(NamedTuple):
    step: int
    kind: str
    # Such as "the gradient of model.weight", and "is off by 3%".
    what: str
    how: str
    ranks: tuple[int, ...]
    place: Place
    cause: str = ""
    others: tuple[str, ...] = ()
    # For a value that the user named, that name.
    name: str = ""


def unequal_replicas(logs: list[Log]) -> Difference | None:
    """This needs no reference, and holds whether the values are random or not."""
    for step in range(max(len(log.steps) for log in logs)):
        for pool in observations.pools(logs, step, REPLICA).values():
            for rank, seen in pool.by_rank.items():
                first = pool.by_rank.get(seen.members[0], seen)
                gap = distance(seen.sketch, first.sketch) / (length(first.sketch) or 1)
                if gap > max(1e-3, MARGIN * logs[rank].eps):
                    return Difference(
                        step,
                        INPUT,
                        f"the input of {seen.label}" if seen.label else "a DTensor's input",
                        f"differs by {amount(gap)} between ranks {first.members[0]} and {rank}",
                        seen.members,
                        seen.place,
                        f"DTensor assumes that it is replicated over {ranks_label(seen.members)}, "
                        "so it mixes their values. Make the model with one seed on every rank. "
                        "Then give those ranks the same batch and the same seed: choose both by "
                        "the data-parallel rank, and not by the global one.",
                    )
    return None


def unequal_copies(
    comparison: Comparison, kind: str
) -> tuple[LocalTensor, list[tuple[int, LocalTensor]]] | None:
    """The first tensor whose copies on the ranks began with different values."""
    views: dict[tuple[int, int, int], list[tuple[int, LocalTensor]]] = defaultdict(list)
    for (rank, number), spot in sorted(comparison.matching.spots.items()):
        if (
            local_tensor := comparison.logs[rank].local_tensors[number]
        ).kind == kind and local_tensor.used:
            views[spot].append((rank, local_tensor))
    for (process, number, _), copies in sorted(views.items()):
        if (
            len({local_tensor.digest for _, local_tensor in copies}) > 1
            and _gap(comparison, copies) > 1e-3
        ):
            return comparison.references[process].local_tensors.get(number, copies[0][1]), copies
    return None


def _gap(comparison: Comparison, copies: list[tuple[int, LocalTensor]]) -> float:
    first, *others = (comparison.load(p.digest).astype(float).reshape(-1) for _, p in copies)
    return max(distance(other, first) / (length(first) or length(other) or 1) for other in others)


def seeds(comparison: Comparison, kind: str = PARAMETER) -> Difference | None:
    if not (found := unequal_copies(comparison, kind)):
        return None
    whole, copies = found
    ranks = tuple(rank for rank, _ in copies)
    step = comparison.logs[ranks[0]].steps[max(0, copies[0][1].step)]
    inputs = (seen.place for seen in step.seen.values() if seen.kind == INPUT)
    return Difference(
        copies[0][1].step,
        kind,
        f"the {kind} {whole.label}",
        f"differs by {amount(_gap(comparison, copies))} between its copies on {ranks_label(ranks)}",
        ranks,
        next(inputs, step.places.get("backward", _NOWHERE)),
        f"The copies differed from the start, as they do with different seeds. {_SEEDS}",
    )


def are_meant_as_copies(comparison: Comparison) -> bool:
    """Or else each rank may have a model, a stage or an expert of its own."""
    found = unequal_copies(comparison, PARAMETER)
    assert found
    logs, copies = comparison.logs, found[1]
    gradients = [logs[rank].steps[p.step].gradients.get(p.number) for rank, p in copies]
    first = gradients[0]
    equal = (np.array_equal(each, first) for each in gradients)  # type: ignore[arg-type]
    reduced = first is not None and first.any() and all(equal)
    same_model = any(
        axes or local_tensor.whole
        for (rank, number), (process, tensor, view) in comparison.matching.spots.items()
        for local_tensor in [logs[rank].local_tensors[number]]
        for axes in [comparison.matching.views[process][tensor][view]]
    )
    return bool(reduced or same_model)


def first_off(comparison: Comparison, rows: list[TensorError]) -> TensorError | None:
    """Of one step's gradients, one that is more than scaled comes first: clipping spreads it."""
    off = [row for row in rows if row.off and not _made_good(comparison, row, rows)]
    if not off:
        return None
    together = [row for row in off if (row.step, row.kind) == (off[0].step, off[0].kind)]
    telling = [row for row in together if row.size > 1] or together
    telling = [row for row in telling if patterns.scale(row) is None] or telling
    # A layer's weight says more than its bias.
    layer = telling[0].label.rpartition(".")[0]
    own = [row for row in telling if layer and row.label.rpartition(".")[0] == layer]
    return max(own or telling[:1], key=lambda row: (row.size, row.label))


def _made_good(comparison: Comparison, row: TensorError, rows: list[TensorError]) -> bool:
    """The difference is one of convention, and the program's result is the same."""
    if row.kind == VALUE:
        # Each rank's own loss, beside training that has been compared.
        trained = any(each.kind == GRADIENT for each in rows)
        return trained and row.size == 1 and bool(patterns.total_of_partials(row))
    if row.kind != GRADIENT:
        return False
    part = row.parts[0]
    ours = comparison.logs[part.rank].steps[row.step]
    theirs = comparison.references[row.key[0]].steps[row.step]
    rates = [
        s.get("lr") for s in (ours.settings.get(part.number), theirs.settings.get(row.key[1])) if s
    ]
    if not (ours.reduces_late or len({*rates}) > 1):
        return False
    updates = (r for r in rows if (r.step, r.kind, r.key) == (row.step, PARAMETER, row.key))
    return not any(update.off for update in updates)


def explain(
    comparison: Comparison, row: TensorError, rows: list[TensorError], code: str
) -> Difference | NotChecked:
    """What lies behind the first row that is off."""
    training, matching = row.kind != VALUE, comparison.matching
    found = observations.before(comparison, row.step, training, code)
    if isinstance(found, NotChecked):
        return found
    if found:
        return _input(found)
    place = _place(comparison, row, "backward")
    for local_tensor in [
        *matching.holed,
        *(p for p in matching.extras if p.used and p.kind == PARAMETER),
    ][:1]:
        how = "is partly on no rank" if local_tensor in matching.holed else "is on no rank"
        cause = "Check the boundaries of the shards and stages."
        everyone = tuple(range(len(comparison.logs)))
        return Difference(
            row.step, PARAMETER, f"the parameter {local_tensor.label}", how, everyone, place, cause
        )
    if row.kind != PARAMETER and (
        found := observations.first_output(comparison, row.step, training)
    ):
        if matching.fused and not found.pattern:
            return _fused(row.step, found.pool.first.place)
        return seeds(comparison, BUFFER) or _output(found)
    if matching.fused and not (patterns.scale(row) or patterns.total_of_partials(row)):
        return _fused(row.step, place)
    peers = [each for each in rows if (each.step, each.kind) == (row.step, row.kind)]
    cause, line = patterns.cause(comparison, row, peers)
    what = {GRADIENT: "the gradient of", PARAMETER: "the update of the parameter"}.get(row.kind)
    how = patterns.how_far(row, with_rounding=True)
    others = tuple(each.label for each in peers if each.off and each is not row)
    what = f"{what or ('the change of the buffer' if training else 'the value')} {row.label}"
    place = _place(comparison, row, line) if training else _NOWHERE
    return Difference(row.step, row.kind, what, how, row.ranks, place, cause, others, row.label)


def _place(comparison: Comparison, row: TensorError, line: str) -> Place:
    places = comparison.logs[row.ranks[0]].steps[row.step].places
    return places.get(line) or places.get("backward") or _NOWHERE


def _fused(step: int, place: Place) -> NotChecked:
    reason = "separately initialized shards fit the reference's weights in more than one way"
    advice = "To check it, make the full weights with one seed on every rank, and shard them."
    return NotChecked(step, reason, place, advice)


def _input(entry: TracedTensor) -> Difference:
    pool, seen = entry.pool, entry.pool.first
    if entry.pattern == "overlap":
        how = "is the same on every rank" if pool.are_copies() else "has the same rows twice"
        cause = "Some samples go to more than one rank, and others to none. "
        cause += "Check how each rank selects its part of the batch."
    else:
        how = "differs from the reference's"
        cause = "The batches agree, so look at what each rank computes from its local data alone."
    what = f"the input of shape {list(seen.shape)} to {seen.label}"
    return Difference(entry.step, INPUT, what, how, tuple(pool.by_rank), seen.place, cause)


def _output(entry: TracedTensor) -> Difference:
    pool, theirs, seen = entry.pool, entry.theirs, entry.pool.first
    assert theirs
    ranks, what = tuple(pool.by_rank), f"the output of {theirs.first.label}"
    if seen.label.partition(".")[0] != theirs.first.label.partition(".")[0]:
        what = f"the output of {seen.label}"
    cause = "What came before it agrees, so look at that module and at what feeds it."
    if {each.shape for each in pool.by_rank.values()} == {theirs.first.shape}:
        parts = [Part(r, 0, 0, s.sketch, theirs.first.sketch) for r, s in pool.by_rank.items()]
        row = TensorError(entry.step, "output", seen.label, parts, [], seen.count, tolerance=1e-3)
        how = patterns.how_far(row)
        if (times := patterns.scale(row)) and times > 1 and patterns.is_whole(times, row.tolerance):
            cause = "It is summed where it should be averaged, or counted over the wrong group."
    else:
        sizes = [np.sqrt(each.sums[2] / each.count) for each in (pool, theirs)]
        how = f"has a root mean square of {sizes[0]:.5g}, and the reference's has {sizes[1]:.5g}"
    if entry.pattern == "partial":
        cause = (
            f"Each of {ranks_label(ranks)} holds only a partial sum, and their total equals the "
            "reference's. A reduction over those ranks is missing."
        )
    return Difference(entry.step, "output", what, how, ranks, seen.place, cause)


def nonfinite_from(comparison: Comparison) -> int | None:
    """The first step at which the reference's own gradients are NaN or infinite."""
    for step in range(comparison.steps):
        sketches = (s for log in comparison.references for s in log.steps[step].gradients.values())
        if not all(np.isfinite(sketch).all() for sketch in sketches):
            return step
    return None


def blind_from(rows: list[TensorError]) -> int | None:
    """The first step at which the reference's own runs differ too much for a comparison."""
    steps: dict[int, list[bool]] = defaultdict(list)
    for row in rows:
        if row.kind == GRADIENT:
            steps[row.step].append(row.tolerance > BLIND)
    return next((step for step, blind in steps.items() if sum(blind) > len(blind) / 2), None)


def parts(difference: Difference, reference: str, line: str) -> Parts:
    start = (
        "The result" if difference.kind == VALUE else f"At step {difference.step + 1}, the result"
    )
    others = f"These differ at the same point: {listed(difference.others, 3)}."
    return Parts(
        f"{start} differs from {reference}: {difference.what} {difference.how}.",
        [f"{ranks_label(difference.ranks)}  {line}".rstrip()],
        advice=[difference.cause, others if difference.others else ""],
    )
