"""Finds the first difference between the ranks and the reference run, and words it."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from rankbook._core.text import ranks_label
from rankbook._features.audit.checks import checkpoints, replicas
from rankbook._features.audit.compare import causes, observations, patterns, shards
from rankbook._features.audit.compare.measure import (
    BLIND,
    MARGIN,
    Comparison,
    Part,
    TensorError,
    distance,
)
from rankbook._features.audit.compare.observations import NotChecked, TracedTensor
from rankbook._features.audit.compare.patterns import amount
from rankbook._features.audit.compare.start import Start, StartGap
from rankbook._features.audit.records import (
    BUFFER,
    CLIP,
    FINAL,
    GRADIENT,
    INPUT,
    LOADED,
    NOWHERE,
    PARAMETER,
    REDUCE,
    REPLICA,
    SCALE,
    UNCLIPPED,
    VALUE,
    LocalTensor,
    Log,
    Place,
    length,
)
from rankbook._features.audit.table import CHECKPOINTS, DATA, FORWARD, START, UPDATES


class Difference(NamedTuple):
    step: int
    # The row of the table.
    row: str
    # Such as "the gradient of model.weight", and "is off by 3%".
    what: str
    how: str
    ranks: tuple[int, ...]
    place: Place
    cause: str = ""
    others: tuple[str, ...] = ()
    # For a value in a variable, that variable.
    name: str = ""


def unequal_replicas(logs: list[Log]) -> Difference | None:
    """This needs no reference, and holds whether the values are random or not."""
    for step in range(max(log.recorded for log in logs)):
        for pool in observations.pools(logs, step, REPLICA).values():
            for rank, seen in pool.by_rank.items():
                first = pool.by_rank.get(seen.members[0], seen)
                gap = distance(seen.total.sketch, first.total.sketch) / (
                    length(first.total.sketch) or 1
                )
                if gap > max(1e-3, MARGIN * logs[rank].eps):
                    return Difference(
                        step,
                        DATA,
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


def _unequal_copies(
    comparison: Comparison, kind: str
) -> tuple[LocalTensor, list[tuple[int, LocalTensor]]] | None:
    """The first tensor whose copies on the ranks began with different values."""
    views: dict[tuple[int, int, int], list[tuple[int, LocalTensor]]] = defaultdict(list)
    for (rank, number), spot in sorted(comparison.matching.spots.items()):
        own = comparison.logs[rank].local_tensors[number]
        if own.kind == kind and own.used and not own.statistic:
            views[spot].append((rank, own))
    for (process, number, _), copies in sorted(views.items()):
        if len({own.digest for _, own in copies}) > 1 and _gap(comparison, copies) > 1e-3:
            return comparison.references[process].local_tensors.get(number, copies[0][1]), copies
    return None


def _gap(comparison: Comparison, copies: list[tuple[int, LocalTensor]]) -> float:
    first, *others = (comparison.load(p.digest).astype(float).reshape(-1) for _, p in copies)
    return max(distance(other, first) / (length(first) or length(other) or 1) for other in others)


def _first_use(log: Log, step: int) -> Place:
    own = log.steps[min(step, len(log.steps) - 1)]
    inputs = (seen.place for seen in own.seen.values() if seen.kind == INPUT)
    return next(inputs, own.places.get("backward", NOWHERE))


def copies_apart(
    comparison: Comparison, kind: str = PARAMETER, trained_before: bool = False
) -> Difference | None:
    if not (found := _unequal_copies(comparison, kind)):
        return None
    whole, copies = found
    ranks, first = tuple(rank for rank, _ in copies), copies[0][1]
    loaded = [rank for rank, own in copies if own.origin.how == LOADED]
    if trained_before and not first.origin.how:
        cause = f"{replicas.MOVED_APART} {replicas.REMAKE}"
    elif 0 < len(loaded) < len(ranks):
        cause = (
            f"It was loaded only on {ranks_label(loaded)}. Load it on every rank, or "
            "broadcast it afterwards."
        )
    elif loaded:
        cause = (
            "The ranks loaded different values for it. Load one checkpoint, once it is complete."
        )
    elif len({own.origin.seed for _, own in copies}) > 1 or not first.origin.how:
        cause = (
            f"The copies differed from the start, as they do with different seeds. {replicas.SEEDS}"
        )
    else:
        cause = (
            "The copies differed from the start. Set them from the same values on every "
            "rank, or broadcast them from one rank."
        )
    how = (
        f"differs by {amount(_gap(comparison, copies))} between its copies on {ranks_label(ranks)}"
    )
    place = _first_use(comparison.logs[ranks[0]], first.step)
    return Difference(first.step, START, f"the {kind} {whole.label}", how, ranks, place, cause)


def are_meant_as_copies(comparison: Comparison) -> bool:
    """Or else each rank may have a model, a stage or an expert of its own."""
    found = _unequal_copies(comparison, PARAMETER)
    assert found
    logs, copies = comparison.logs, found[1]
    gradients = [logs[rank].steps[p.step].gradients.get(p.number) for rank, p in copies]
    first = gradients[0]
    equal = (np.array_equal(each, first) for each in gradients)  # type: ignore[arg-type]
    reduced = first is not None and first.any() and all(equal)
    holders = (each for own in comparison.matching.holders.values() for each in own)
    sharded = any(each.spot.axes or each.local_tensor.whole for each in holders)
    loaded = {own.origin.how == LOADED for _, own in copies}
    return bool(reduced or sharded or len(loaded) > 1)


def first_off(comparison: Comparison, rows: list[TensorError]) -> TensorError | None:
    """Of one step's gradients, one that is more than scaled comes first: clipping spreads it."""
    off = [row for row in rows if row.off and not _made_good(comparison, row, rows)]
    if not off:
        return None
    together = [
        row
        for row in off
        if (row.step, row.kind, row.stage) == (off[0].step, off[0].kind, off[0].stage)
    ]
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
    part = row.parts[0]
    if row.kind == BUFFER:
        # A count of calls or tokens says nothing, unless it goes on to change the result.
        return not comparison.logs[part.rank].local_tensors[part.number].eps
    if row.kind != GRADIENT:
        return False
    ours = comparison.logs[part.rank].steps[row.step]
    theirs = comparison.references[row.key[0]].steps[row.step]
    if row.stage == UNCLIPPED:
        roles = [each.role for each in ours.edits]
        if CLIP in roles and {REDUCE, SCALE} & {*roles[roles.index(CLIP) :]}:
            return True
    rates = [
        s.get("lr") for s in (ours.settings.get(part.number), theirs.settings.get(row.key[1])) if s
    ]
    if not (ours.reduces_late or len({*rates}) > 1):
        return False
    updates = (r for r in rows if (r.step, r.kind, r.key) == (row.step, PARAMETER, row.key))
    return not any(update.off for update in updates)


def explain(
    comparison: Comparison, row: TensorError, rows: list[TensorError], start: Start
) -> Difference | NotChecked:
    """What lies behind the first row that is off."""
    training = row.kind != VALUE
    found = observations.before(comparison, row.step, training)
    if isinstance(found, NotChecked):
        return found
    if earlier := at_the_start(comparison, start, row.step, row.kind == PARAMETER):
        return earlier
    if found:
        return of_input(found)
    if earlier := _missing_part(comparison, row.step) or _own_buffer(comparison, row, rows):
        return earlier
    if row.kind != PARAMETER:
        entry = observations.first_output(comparison, row.step, True) if training else None
        if entry := entry or (None if training else _in_evaluation(comparison, row.step)):
            return in_forward(comparison, entry)
    peers = [
        each
        for each in rows
        if (each.step, each.kind, each.stage) == (row.step, row.kind, row.stage)
    ]
    evidence = causes.Evidence(comparison, row, peers)
    if expected := _expected(evidence):
        return expected
    cause = causes.cause(evidence)
    what = {GRADIENT: "the gradient of", PARAMETER: "the update of the parameter"}.get(row.kind)
    what = what if row.stage == FINAL else "the unclipped gradient of"
    how = patterns.how_far(row, with_rounding=True)
    others = tuple(each.label for each in peers if each.off and each is not row)
    what = f"{what or 'the value'} {row.label}"
    place = cause.place if training else NOWHERE
    return Difference(
        row.step, cause.row, what, how, row.ranks, place, cause.text, others, row.label
    )


def _in_evaluation(comparison: Comparison, step: int) -> TracedTensor | None:
    if not observations.trains(comparison):
        return observations.in_inference(comparison)
    cover = observations.coverage(comparison)
    exact = cover and not (cover.repeated or cover.missing or comparison.logs[0].batch_norms)
    return (
        observations.first_output(comparison, step, False)
        if exact and observations.same_inputs(comparison, step)
        else None
    )


def _expected(evidence: causes.Evidence) -> NotChecked | None:
    comparison, row, times = evidence.comparison, evidence.row, evidence.times
    telling = evidence.is_whole or patterns.unequal_copies(row)
    if comparison.matching.fused and not (times or patterns.total_of_partials(row)):
        return _fused(row.step, evidence.place())
    if comparison.overridden and not telling and row.kind == GRADIENT:
        reason = "each rank mixes the samples of its own batch, as mixup does"
        return NotChecked(row.step, reason, evidence.place("loss"), "To check it, turn that off.")
    if not (times and evidence.is_whole and times > 1):
        return None
    count, summed = round(times), any(each.role == REDUCE for each in evidence.ours.edits)
    for each in evidence.theirs.factors:
        on_loss = summed and count != evidence.ours.backwards
        shared = any(own[1:] == each[1:] for own in evidence.ours.factors)
        if each.divides and each.number == count and shared and (each.after_backward or on_loss):
            reason = (
                f"the reference run divides by {count} too, although its world_size is "
                f"{len(comparison.references)}. Apart from that factor, its gradient is the ranks'"
            )
            place = next(own.place for own in evidence.ours.factors if own[1:] == each[1:])
            return NotChecked(
                row.step, reason, place, "To check the rest, divide by world_size there."
            )
    return None


def at_the_start(
    comparison: Comparison, start: Start, step: int, in_update: bool
) -> Difference | None:
    """A difference in the starting state counts once it has changed a result."""
    if in_update and start.states:
        return _of_state(comparison, start.states)
    gaps = [
        gap
        for gap in start.unequal
        if gap.theirs.step <= step and gap.theirs.used and gap.error > 1e-5
    ]
    if not gaps:
        return None
    gap = max(gaps, key=lambda gap: (gap.theirs.kind == PARAMETER, math.prod(gap.theirs.shape)))
    ranks = tuple(each.rank for each in gap.holders)
    ours = {each.local_tensor.origin.how for each in gap.holders}
    if gap.theirs.origin.how == LOADED and LOADED not in ours:
        cause = (
            f"The reference run loads it, and on {ranks_label(ranks)} nothing was loaded into it."
        )
    elif LOADED in ours:
        cause = "Check what is loaded into it, and which part of that each rank takes."
    elif not 0.25 < gap.ratio < 4:
        cause = (
            f"Its values are {gap.ratio:.3g} times as large as the reference's, as when a tensor "
            "that was made on the meta device is never initialized."
        )
    else:
        cause = (
            "It starts the same in two reference runs, so the difference is not random. Check the "
            "seed, the order in which the layers are initialized, and which part each rank takes."
        )
    others = tuple(each.theirs.label for each in gaps if each is not gap)
    what, place = (
        f"the starting value of {gap.theirs.label}",
        _first_use(comparison.logs[ranks[0]], gap.theirs.step),
    )
    return Difference(
        gap.theirs.step, START, what, f"is off by {amount(gap.error)}", ranks, place, cause, others
    )


def _of_state(comparison: Comparison, gaps: list[StartGap]) -> Difference:
    gap = max(
        gaps,
        key=lambda gap: (
            isinstance(gap.theirs.state.get(gap.key), str),
            math.prod(gap.theirs.shape),
        ),
    )
    ranks = tuple(each.rank for each in gap.holders)
    log = comparison.logs[ranks[0]]
    loads = [each.place for each in log.loads if each.what != "random"]
    place = loads[-1] if loads else log.steps[0].places.get("update", NOWHERE)
    what = f"the optimizer's {gap.key} for {gap.theirs.label}"
    if gap.ratio == 0:
        cause = f"{checkpoints.LOST}. {checkpoints.RESTORE}"
        return Difference(0, CHECKPOINTS, what, "starts from zero", ranks, place, cause)
    cause = (
        "The optimizer's state is not the one that went with these weights. Check how it is "
        "saved, loaded and sharded."
    )
    return Difference(
        0, CHECKPOINTS, what, f"starts off by {amount(gap.error)}", ranks, place, cause
    )


def _missing_part(comparison: Comparison, step: int) -> Difference | None:
    """Only if every tensor of the ranks was found by its values."""
    matching = comparison.matching
    missing = [*matching.holed, *(p for p in matching.extras if p.used and p.kind == PARAMETER)]
    for own in missing[:1]:
        how = "is partly on no rank" if own in matching.holed else "is on no rank"
        everyone, place = tuple(range(len(comparison.logs))), _first_use(comparison.logs[0], step)
        cause = "Check the boundaries of the shards and stages."
        return Difference(step, START, f"the parameter {own.label}", how, everyone, place, cause)
    return None


def _own_buffer(
    comparison: Comparison, row: TensorError, rows: list[TensorError]
) -> Difference | None:
    """A buffer changes during forward, and so before any gradient that it spoils."""
    off = [each for each in rows if each.kind == BUFFER and each.off and each.step <= row.step]
    forward = (
        observations.first_output(comparison, row.step, True)
        if off and row.kind != BUFFER
        else None
    )
    for each in [row] if row.kind == BUFFER else off[:1] if forward else []:
        cause = (
            "Check how it is updated: the ranks' statistics must be summed or averaged as "
            "one batch's would be."
        )
        if patterns.unequal_copies(each):
            cause = (
                "Each rank updates it from its own batch, so the copies differ, and DDP keeps only "
                "rank 0's. All-reduce the batch's statistics before the buffer is updated."
            )
        place = _first_use(comparison.logs[each.ranks[0]], each.step)
        how = patterns.how_far(each, with_rounding=True)
        return Difference(
            each.step,
            FORWARD if forward else UPDATES,
            f"the change of the buffer {each.label}",
            how,
            each.ranks,
            place,
            cause,
        )
    return None


def _fused(step: int, place: Place) -> NotChecked:
    reason = "separately initialized shards fit the reference's weights in more than one way"
    advice = "To check it, make the full weights with one seed on every rank, and shard them."
    return NotChecked(step, reason, place, advice)


def of_input(entry: TracedTensor) -> Difference:
    pool, seen = entry.pool, entry.pool.first
    if entry.pattern == "overlap":
        how = "is the same on every rank" if pool.are_copies() else "has the same rows twice"
        cause = "Some samples go to more than one rank, and others to none. "
        cause += "Check how each rank selects its part of the batch."
    else:
        how = "differs from the reference's"
        cause = "The batches agree, so look at what each rank computes from its local data alone."
        cause += " Labels must be shifted before a sequence is split, for example." * seen.target
    what = f"the {'target' if seen.target else 'input'} of shape {list(seen.shape)} to {seen.label}"
    return Difference(entry.step, DATA, what, how, tuple(pool.by_rank), seen.place, cause)


def in_forward(comparison: Comparison, entry: TracedTensor) -> Difference | NotChecked:
    place, holders = entry.pool.first.place, comparison.matching.holders.values()
    if comparison.matching.fused and not entry.pattern:
        return _fused(entry.step, place)
    if buffers := copies_apart(comparison, BUFFER):
        return buffers
    split = any(
        len(own) < len(comparison.logs) or (own[0].spot.axes and not own[0].local_tensor.whole)
        for own in holders
    )
    guessed = comparison.references[0].ragged or (
        comparison.concatenated and comparison.growth != 1
    )
    communicates = any(call.phase == "forward" for call in comparison.own_calls())
    if guessed and not (split or communicates):
        reason = (
            f"the output of {entry.pool.first.label} for a sample depends on the rest of "
            "its batch, "
            "or on how far that is padded"
        )
        return NotChecked(entry.step, reason, place, "To check it, mask the padding in the model.")
    found = _output(entry)
    cause = shards.unshared_input(comparison, entry.step) if split else None
    if not (cause or entry.pattern or entry.step):
        cause = shards.local_aggregate(comparison, entry.pool.by_rank.get(0))
    return found._replace(cause=cause[0], place=cause[1]) if cause else found


def _output(entry: TracedTensor) -> Difference:
    pool, theirs, seen = entry.pool, entry.theirs, entry.pool.first
    assert theirs
    ranks, what = tuple(pool.by_rank), f"the output of {theirs.first.label}"
    if seen.label.partition(".")[0] != theirs.first.label.partition(".")[0]:
        what = f"the output of {seen.label}"
    cause = (
        "What came before it agrees, so look at that module and at what feeds it: at how its "
        "weights are sharded, and at anything, such as a bias, that every rank adds before a sum."
    )
    if {each.shape for each in pool.by_rank.values()} == {theirs.first.shape}:
        parts = [
            Part(r, 0, 0, s.total.sketch, theirs.first.total.sketch)
            for r, s in pool.by_rank.items()
        ]
        row = TensorError(
            entry.step, "output", seen.label, parts, [], seen.total.size, tolerance=1e-3
        )
        how = patterns.how_far(row)
        if (times := patterns.scale(row)) and times > 1 and patterns.is_whole(times, row.tolerance):
            cause = "It is summed where it should be averaged, or counted over the wrong group."
    else:
        sizes = [np.sqrt(each.sums[2] / each.count) for each in (pool, theirs)]
        how = f"has a root mean square of {sizes[0]:.5g}, and the reference's has {sizes[1]:.5g}"
        cause = (
            "What came before it agrees, so look at that module and at what feeds it, such as "
            "positions, masks or statistics that each rank works out from its own part."
        )
    if entry.pattern == "partial":
        cause = (
            f"Each of {ranks_label(ranks)} holds only a partial sum, and their total equals the "
            "reference's. A reduction over those ranks is missing."
        )
    elif entry.pattern == "order":
        cause = (
            "It has the right values in another order. Check how the ranks' parts are put together."
        )
    return Difference(entry.step, FORWARD, what, how, ranks, seen.place, cause)


def limit(comparison: Comparison, rows: list[TensorError]) -> NotChecked | None:
    """The step from which the reference's own numbers say nothing."""
    steps: dict[int, list[bool]] = defaultdict(list)
    for row in rows:
        if row.kind == GRADIENT:
            steps[row.step].append(row.tolerance > BLIND)
    for step in range(comparison.steps):
        sketches = (s for log in comparison.references for s in log.steps[step].gradients.values())
        if not all(np.isfinite(sketch).all() for sketch in sketches):
            reason = "the gradients are NaN or infinite in the reference run"
            return NotChecked(step, reason, NOWHERE, "Find the cause of that first.")
        if sum(steps[step]) > len(steps[step]) / 2:
            if seen := observations.unsteady_input(comparison, step):
                reason = f"the input of {seen.label} is different in every reference run"
                advice = "To check it, seed the code that makes it, also in an earlier cell."
                return NotChecked(step, reason, seen.place, advice)
            reason = "rounding alone makes two reference runs differ too much"
            advice = "To check it, use float32 or a lower learning rate, and seed all randomness."
            return NotChecked(step, reason, NOWHERE, advice)
    return None
