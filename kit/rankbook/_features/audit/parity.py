"""Finds the first place where the ranks and the twin part, and words it."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from rankbook._core.text import listed, ranks_label
from rankbook._features.audit import patterns, sightings
from rankbook._features.audit.measure import BLIND, MARGIN, Comparison, Part, TensorError, distance
from rankbook._features.audit.patterns import amount
from rankbook._features.audit.records import (
    BUFFER,
    GRADIENT,
    INPUT,
    PARAMETER,
    REPLICA,
    VALUE,
    Log,
    Piece,
    Place,
    length,
)
from rankbook._features.audit.sightings import Ending, TracedTensor

_NOWHERE = "", 0
_SEEDS = (
    "Call torch.manual_seed with one seed on every rank before the model is made, or broadcast "
    "the values from one rank."
)


class Parting(NamedTuple):
    step: int
    kind: str
    # Such as "the gradient of model.weight", and "is off by 3%".
    what: str
    how: str
    ranks: tuple[int, ...]
    place: Place
    cause: str = ""
    others: tuple[str, ...] = ()


def unequal_replicas(logs: list[Log]) -> Parting | None:
    """This needs no twin, and holds whether the values are random or not."""
    for step in range(max(len(log.steps) for log in logs)):
        for pool in sightings.pools(logs, step, REPLICA).values():
            for rank, seen in pool.by_rank.items():
                first = pool.by_rank.get(seen.members[0], seen)
                gap = distance(seen.sketch, first.sketch) / (length(first.sketch) or 1)
                if gap > max(1e-3, MARGIN * logs[rank].eps):
                    return Parting(
                        step,
                        INPUT,
                        f"the input of {seen.label}" if seen.label else "a DTensor's input",
                        f"differs by {amount(gap)} between ranks {first.members[0]} and {rank}",
                        seen.members,
                        seen.place,
                        f"DTensor takes it as replicated over {ranks_label(seen.members)}, and "
                        "mixes what each has. Make the model with one seed on every rank. Then "
                        "give those ranks the same batch and the same seed: choose both by the "
                        "data-parallel rank, and not by the global one.",
                    )
    return None


def unequal_copies(evidence: Comparison, kind: str) -> tuple[Piece, list[tuple[int, Piece]]] | None:
    """The first of the twin's tensors whose copies on the ranks began with different values."""
    views: dict[tuple[int, int, int], list[tuple[int, Piece]]] = defaultdict(list)
    for (rank, number), spot in sorted(evidence.lineup.spots.items()):
        if (piece := evidence.logs[rank].pieces[number]).kind == kind and piece.used:
            views[spot].append((rank, piece))
    for (process, number, _), copies in sorted(views.items()):
        if len({piece.digest for _, piece in copies}) > 1 and _gap(evidence, copies) > 1e-3:
            return evidence.twins[process].pieces.get(number, copies[0][1]), copies
    return None


def _gap(evidence: Comparison, copies: list[tuple[int, Piece]]) -> float:
    first, *others = (evidence.load(p.digest).astype(float).reshape(-1) for _, p in copies)
    return max(distance(other, first) / (length(first) or length(other) or 1) for other in others)


def seeds(evidence: Comparison, kind: str = PARAMETER) -> Parting | None:
    if not (found := unequal_copies(evidence, kind)):
        return None
    whole, copies = found
    ranks = tuple(rank for rank, _ in copies)
    step = evidence.logs[ranks[0]].steps[max(0, copies[0][1].step)]
    inputs = (seen.place for seen in step.seen.values() if seen.kind == INPUT)
    return Parting(
        copies[0][1].step,
        kind,
        f"the {kind} {whole.label}",
        f"differs by {amount(_gap(evidence, copies))} between its copies on {ranks_label(ranks)}",
        ranks,
        next(inputs, step.places.get("backward", _NOWHERE)),
        f"They should be equal, and differ from the start, as with different seeds. {_SEEDS}",
    )


def are_meant_as_copies(evidence: Comparison) -> bool:
    """Or else each rank may have a model, a stage or an expert of its own."""
    found = unequal_copies(evidence, PARAMETER)
    assert found
    logs, copies = evidence.logs, found[1]
    gradients = [logs[rank].steps[p.step].gradients.get(p.number) for rank, p in copies]
    first = gradients[0]
    equal = (np.array_equal(each, first) for each in gradients)  # type: ignore[arg-type]
    reduced = first is not None and first.any() and all(equal)
    same_model = any(
        axes or piece.whole
        for (rank, number), (process, tensor, view) in evidence.lineup.spots.items()
        for piece in [logs[rank].pieces[number]]
        for axes in [evidence.lineup.views[process][tensor][view]]
    )
    return bool(reduced or same_model)


def first_off(evidence: Comparison, rows: list[TensorError]) -> TensorError | None:
    """Of one step's gradients, one that is more than scaled comes first: clipping spreads it."""
    off = [row for row in rows if row.off and not _made_good(evidence, row, rows)]
    if not off:
        return None
    together = [row for row in off if (row.step, row.kind) == (off[0].step, off[0].kind)]
    telling = [row for row in together if row.size > 1] or together
    telling = [row for row in telling if patterns.scale(row) is None] or telling
    # A layer's weight says more than its bias.
    layer = telling[0].label.rpartition(".")[0]
    own = [row for row in telling if layer and row.label.rpartition(".")[0] == layer]
    return max(own or telling[:1], key=lambda row: (row.size, row.label))


def _made_good(evidence: Comparison, row: TensorError, rows: list[TensorError]) -> bool:
    """The difference is one of convention, and the program's result is the same."""
    if row.kind == VALUE:
        # Each rank's own loss, beside training that has been compared.
        trained = any(each.kind == GRADIENT for each in rows)
        return trained and row.size == 1 and bool(patterns.total_of_shares(row))
    if row.kind != GRADIENT:
        return False
    part = row.parts[0]
    ours = evidence.logs[part.rank].steps[row.step]
    theirs = evidence.twins[row.key[0]].steps[row.step]
    rates = [
        s.get("lr") for s in (ours.settings.get(part.number), theirs.settings.get(row.key[1])) if s
    ]
    if not (ours.reduces_late or len({*rates}) > 1):
        return False
    updates = (r for r in rows if (r.step, r.kind, r.key) == (row.step, PARAMETER, row.key))
    return not any(update.off for update in updates)


def explain(
    evidence: Comparison, row: TensorError, rows: list[TensorError], code: str
) -> Parting | Ending:
    """What lies behind the first row that is off."""
    training, lineup = row.kind != VALUE, evidence.lineup
    found = sightings.before(evidence, row.step, training, code)
    if isinstance(found, Ending):
        return found
    if found:
        return _input(found)
    place = _place(evidence, row, "backward")
    for piece in [*lineup.holed, *(p for p in lineup.extras if p.used and p.kind == PARAMETER)][:1]:
        how = "has a part that is on no rank" if piece in lineup.holed else "is on no rank"
        cause = "Look at how the model is cut: shares that overlap or fall short leave a gap."
        everyone = tuple(range(len(evidence.logs)))
        return Parting(
            row.step, PARAMETER, f"the parameter {piece.label}", how, everyone, place, cause
        )
    if row.kind != PARAMETER and (found := sightings.first_output(evidence, row.step, training)):
        if lineup.fused and not found.pattern:
            return _fused(row.step, found.pool.first.place)
        return seeds(evidence, BUFFER) or _output(found)
    if lineup.fused and not (patterns.scale(row) or patterns.total_of_shares(row)):
        return _fused(row.step, place)
    peers = [each for each in rows if (each.step, each.kind) == (row.step, row.kind)]
    cause, line = patterns.cause(evidence, row, peers)
    what = {GRADIENT: "the gradient of", PARAMETER: "the update of the parameter"}.get(row.kind)
    how = patterns.how_far(row)
    if row.tolerance and how.startswith("is off"):
        how += f", where rounding explains {amount(row.tolerance)}"
    others = tuple(each.label for each in peers if each.off and each is not row)
    what = f"{what or ('the change of the buffer' if training else 'the value')} {row.label}"
    place = _place(evidence, row, line) if training else _NOWHERE
    return Parting(row.step, row.kind, what, how, row.ranks, place, cause, others)


def _place(evidence: Comparison, row: TensorError, line: str) -> Place:
    places = evidence.logs[row.ranks[0]].steps[row.step].places
    return places.get(line) or places.get("backward") or _NOWHERE


def _fused(step: int, place: Place) -> Ending:
    reason = "shards that were made apart could be laid out in the twin in more than one way"
    advice = "To go on, make the whole weights with one seed on every rank, and cut them."
    return Ending(step, reason, place, advice)


def _input(entry: TracedTensor) -> Parting:
    pool, seen = entry.pool, entry.pool.first
    if entry.pattern == "overlap":
        how = "is the same on every rank" if pool.are_copies() else "has the same rows twice"
        cause = "The ranks hold some of the twin's input twice, and the rest not at all. "
        cause += "Look at how each rank takes its share."
    else:
        how = "differs from the twin's"
        cause = "The batches agree, so look at what each rank computes from its own share alone."
    what = f"the input of shape {list(seen.shape)} to {seen.label}"
    return Parting(entry.step, INPUT, what, how, tuple(pool.by_rank), seen.place, cause)


def _output(entry: TracedTensor) -> Parting:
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
        if "too large" in how:
            cause = "It is summed where it should be averaged, or counted over the wrong group."
    else:
        sizes = [np.sqrt(each.sums[2] / each.count) for each in (pool, theirs)]
        how = f"has a root mean square of {sizes[0]:.5g}, where the twin's has {sizes[1]:.5g}"
    if entry.pattern == "share":
        cause = (
            f"Each of {ranks_label(ranks)} holds only its own share, and the sum of the shares is "
            "the twin's. A reduction over those ranks is missing."
        )
    return Parting(entry.step, "output", what, how, ranks, seen.place, cause)


def blind_from(rows: list[TensorError]) -> int | None:
    """The first step at which the twin's own runs differ too much for a comparison."""
    steps: dict[int, list[bool]] = defaultdict(list)
    for row in rows:
        if row.kind == GRADIENT:
            steps[row.step].append(row.tolerance > BLIND)
    return next((step for step, blind in steps.items() if sum(blind) > len(blind) / 2), None)


def message(parting: Parting, twin: str, line: str) -> str:
    when = "" if parting.kind == VALUE else f" at step {parting.step + 1}"
    lines = [f"The ranks part from {twin}{when}: {parting.what} {parting.how}."]
    lines += [f"  {ranks_label(parting.ranks)}  {line}".rstrip(), parting.cause]
    if parting.others:
        lines.append(f"Also off there: {listed(parting.others, 3)}.")
    return "\n".join(filter(None, lines))
