"""Names the cause of a difference in one tensor. The first rule that applies decides."""

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rankbook._core.text import alike, listed, ranks_label
from rankbook._features.audit.compare import patterns, shards
from rankbook._features.audit.compare.measure import Comparison, TensorError, factor, rows_at
from rankbook._features.audit.records import (
    CLIP,
    FINAL,
    GRADIENT,
    NOWHERE,
    PARAMETER,
    RAW,
    REDUCE,
    SCALE,
    Edit,
    Place,
    Sketch,
)
from rankbook._features.audit.table import CLIPPING, GRADIENTS, METRICS, UPDATES


class Cause(NamedTuple):
    text: str
    place: Place
    # The row of the table, if it is not the tensor's own.
    row: str = ""


class Evidence:
    def __init__(self, comparison: Comparison, row: TensorError, peers: list[TensorError]) -> None:
        """`peers` are all rows of the same kind, stage and step."""
        self.comparison, self.row, self.peers = comparison, row, peers
        self.part = next(part for part in row.parts if part.rank == row.ranks[0])
        self.ours = comparison.logs[self.part.rank].steps[row.step]
        self.theirs = comparison.references[row.key[0]].steps[row.step]
        self.times = patterns.scale(row)
        self.is_whole = self.times is not None and patterns.is_whole(self.times, row.tolerance)

    def place(self, *names: str) -> Place:
        found = (self.ours.places.get(name) for name in (*names, "backward"))
        return next(filter(None, found), NOWHERE)

    @cached_property
    def edits(self) -> list[Edit]:
        """The statements that changed this gradient between backward and the step, in order."""
        own = [each for each in self.ours.edits if self.part.number in each.numbers]
        return own if self.row.kind == GRADIENT else []

    def last_edit(self, *roles: str) -> Place | None:
        found = (each for role in roles for each in reversed(self.edits) if each.role == role)
        return next((each.place for each in found), None)

    @cached_property
    def right_after_backward(self) -> bool:
        """It may still have needed a reduction then."""
        for raw in rows_at(self.comparison, self.row.step, RAW):
            if raw.key == self.row.key and self.row.kind == GRADIENT:
                raw.tolerance = self.row.tolerance
                return raw.error <= raw.tolerance or bool(patterns.total_of_partials(raw))
        return False


def _clipped_too_early(evidence: Evidence) -> Cause | None:
    roles = [each.role for each in evidence.edits]
    if CLIP not in roles or not (later := {REDUCE, SCALE} & {*roles[roles.index(CLIP) :]}):
        return None
    when = "reduced" if REDUCE in later else "scaled"
    text = (
        f"The gradients are clipped before they are {when}, so the norm is not that of the whole "
        "gradient. Clip last, just before the optimizer's step."
    )
    return Cause(text, evidence.place("clip"), CLIPPING)


def _local_norm(evidence: Evidence) -> Cause | None:
    by_rank: dict[int, list[tuple[Sketch, Sketch]]] = defaultdict(list)
    for part in (part for each in evidence.peers if each.tolerance < 0.5 for part in each.parts):
        by_rank[part.rank].append((part.ours, part.theirs))
    factors, tolerance = {}, evidence.row.tolerance
    for rank, pairs in by_rank.items():
        ours, theirs = map(np.concatenate, zip(*pairs, strict=True))
        if (times := factor(ours, theirs, tolerance)) is None:
            return None
        factors[rank] = times
    if not factors or max(factors.values()) - min(factors.values()) <= tolerance:
        return None
    groups = alike({rank: f"{times:.3g}" for rank, times in factors.items()})
    each = ", ".join(f"{times} on {ranks_label(ranks)}" for times, ranks in groups.items())
    text = f"The gradients are off by a different factor on each rank: {each}. "
    if "clip" not in evidence.ours.places:
        text += "Look for a count or a weight that each rank takes from its own data."
        return Cause(text, evidence.last_edit(SCALE) or evidence.place("loss"))
    text += (
        "This happens when they are clipped by a local norm. All-reduce the squared norm over all "
        "stages and shards."
    )
    return Cause(text, evidence.place("clip"), CLIPPING)


def _unreduced(evidence: Evidence) -> Cause | None:
    if not (groups := patterns.unequal_copies(evidence.row)):
        return None
    ranks = ranks_label(part.rank for part in groups[0])
    text = (
        f"The copies on {ranks} differ from each other, so a reduction is missing, comes too early "
        "or runs over the wrong group."
    )
    if total := patterns.total_of_partials(evidence.row):
        text = (
            f"Each of {ranks} holds only a partial result, and their {total} equals the "
            "reference's. A reduction over those ranks is missing."
        )
    if evidence.row.kind == GRADIENT and not evidence.last_edit(REDUCE):
        text += _why_ddp_left_it(evidence)
    return Cause(text, evidence.last_edit(REDUCE) or evidence.place("update"))


def _why_ddp_left_it(evidence: Evidence) -> str:
    logs = evidence.comparison.logs
    ddp = (call for call in evidence.comparison.calls if call._via.library == "DDP")
    if not any(len(call.members) == len(logs) for call in ddp):
        return ""

    def in_ddp(row: TensorError) -> bool:
        return logs[row.parts[0].rank].local_tensors[row.parts[0].number].in_ddp

    if not in_ddp(evidence.row):
        return (
            " It is used outside DDP, which reduces only for the module that it wraps, and only if "
            "the wrapper is called. Wrap its module too, and do not call `.module` to train."
        )
    if any(in_ddp(row) and not patterns.unequal_copies(row) for row in evidence.peers):
        return (
            " DDP reduces the other gradients, so this parameter was frozen or absent when DDP was "
            "made. Wrap the model again after you set requires_grad or add a parameter."
        )
    return " Do the last forward and backward pass before a step outside no_sync()."


def _zero(evidence: Evidence) -> Cause | None:
    if evidence.times is None or abs(evidence.times) > 1e-6:
        return None
    text = "It is zero on the ranks, so the autograd graph is broken or the result is discarded."
    return Cause(text, evidence.place())


def _wrong_norm(evidence: Evidence) -> Cause | None:
    """Every gradient is off by one factor, and none was before it was clipped."""
    clipped = evidence.row.stage == FINAL and "clip" in evidence.ours.places
    unclipped = len(evidence.ours.stages) > 2 or (
        evidence.right_after_backward and not evidence.is_whole
    )
    if not (evidence.times and clipped and unclipped) or _scaled_after_clipping(evidence):
        return None
    text = (
        "It is right until it is clipped, so the norm is wrong. The norm must count every element "
        "once: a shard on its own rank, and a replicated parameter on one rank only."
    )
    return Cause(text, evidence.place("clip"), CLIPPING)


def _scaled_after_clipping(evidence: Evidence) -> bool:
    return bool(evidence.edits) and evidence.is_whole and evidence.edits[-1].role == SCALE


def _whole_factor(evidence: Evidence) -> Cause | None:
    if not (evidence.times and evidence.is_whole):
        return None
    if evidence.times > 1:
        text = "It is summed where it should be averaged, or counted over the wrong group."
    else:
        text = "It is averaged where it should be summed, or divided twice or by the wrong count."
    if place := evidence.last_edit(SCALE, REDUCE):
        return Cause(text, place)
    count = round(max(evidence.times, 1 / evidence.times))
    losses = [log.steps[evidence.row.step].loss for log in evidence.comparison.logs]
    if evidence.times < 1 and len({*losses}) == 1 and _loss_agrees(evidence):
        text += (
            " Every rank has the whole loss, but only its own part of the gradient, and those "
            f"parts are averaged. Multiply the loss by {count}, or gather with autograd."
        )
    elif evidence.times < 1 and evidence.row.kind == GRADIENT and not _loss_agrees(evidence):
        text += f" The loss is already {count} times too small, and DDP and FSDP average again."
        divisions = (
            each for each in evidence.ours.factors if each.divides and each.number % count == 0
        )
        return Cause(text, next((each.place for each in divisions), evidence.place()))
    return Cause(text, evidence.place())


def _changed_after_backward(evidence: Evidence) -> Cause | None:
    if not (evidence.edits and evidence.right_after_backward):
        return None
    edits = [each for each in evidence.edits if each.role != CLIP or evidence.row.stage == FINAL]
    text = "It is right after backward, so it goes wrong in what is done to it before the step."
    return Cause(text, edits[-1].place, CLIPPING * (edits[-1].role == CLIP)) if edits else None


def _loss_agrees(evidence: Evidence) -> bool:
    """Its mean over the ranks does, or its sum over some of them."""
    step, comparison, theirs = evidence.row.step, evidence.comparison, evidence.theirs.loss
    ours = [loss for log in comparison.logs if (loss := log.steps[step].loss) is not None]
    if theirs is None or not ours:
        return False
    counts = [1] if evidence.is_whole else range(1, len(ours) + 1)
    slack = 4 * comparison.noise * abs(theirs) * (1 + step)
    return any(abs(np.mean(ours) * count - theirs) <= slack for count in counts)


def _loss(evidence: Evidence) -> Cause | None:
    theirs, step = evidence.theirs.loss, evidence.row.step
    ours = [loss for log in evidence.comparison.logs if (loss := log.steps[step].loss) is not None]
    if theirs is None or not ours:
        return None
    local = None if step else shards.local_aggregate(evidence.comparison)
    if local and not _unequal_counts(evidence):
        return Cause(*local)
    if _loss_agrees(evidence):
        text = (
            "The loss agrees, so look at the backward pass: at a collective whose gradient is not "
            "reduced, or is reduced twice, and at gradients that are left from another step."
        )
        return Cause(text, evidence.place())
    text = (
        f"The loss differs too: the ranks' mean is {np.mean(ours):.5g}, and the reference's is "
        f"{theirs:.5g}. {_why_the_loss_differs(evidence)}"
    )
    return Cause(text, evidence.place("loss"))


def _unequal_counts(evidence: Evidence) -> str:
    logs = evidence.comparison.logs
    steps = [log.steps[evidence.row.step] for log in logs]
    fix = "Sum the losses, and divide by the count over all ranks and microbatches."
    if logs[0].in_trainer:
        fix = (
            "Set average_tokens_across_devices=True, and divide your own loss by "
            "num_items_in_batch."
        )
    for what, counts in (
        ("targets", [s.targets for s in steps]),
        ("samples", [len(s.rows) for s in steps]),
    ):
        if len({*counts} - {0}) > 1:
            each = listed([str(count) for count in counts if count], 8)
            return (
                f"The ranks have different numbers of {what} ({each}), and a mean of their own "
                f"means gives more weight to those of a rank that has few. {fix}"
            )
    return ""


def _why_the_loss_differs(evidence: Evidence) -> str:
    comparison = evidence.comparison
    steps = [log.steps[evidence.row.step] for log in comparison.logs]
    if len({tuple(each.rows) for each in steps}) == 1 and comparison.growth == 1:
        return (
            "The ranks share one batch, so look at how the loss combines their shards: a maximum, "
            "a sum or a softmax over a sharded dimension must go over all of it."
        )
    if counts := _unequal_counts(evidence):
        return counts
    gathers = (call for call in comparison.own_calls("all_gather") if len(call.shape) > 1)
    if call := next(gathers, None):
        return (
            f"The program gathers on line {call.line}, which puts the rows rank after rank. Check "
            "that the labels and masks follow that order, with each rank's offset."
        )
    return (
        "Either it is a mean over a mask or weights that differ between the ranks, which must be "
        "summed over all of them. Or it has a term that depends on the whole batch, such as a "
        "contrastive or load-balancing loss, and each rank computes that from its own samples."
    )


def _other_factor(evidence: Evidence) -> Cause | None:
    text = "Look for a count, a norm or a weight that is taken over the wrong ranks."
    return (
        Cause(text, evidence.last_edit(SCALE) or evidence.place("loss")) if evidence.times else None
    )


def _other_settings(evidence: Evidence) -> Cause | None:
    ours = evidence.ours.settings.get(evidence.part.number, {})
    theirs = evidence.theirs.settings.get(evidence.row.key[1], {})
    for key in (key for key in ours if theirs.get(key, ours[key]) != ours[key]):
        values = (
            f"{each:.4g}" if isinstance(each, float) else each for each in (ours[key], theirs[key])
        )
        text = "The optimizer's {} is {} on rank {}, and {} in the reference run."
        own, other = values
        return Cause(text.format(key, own, evidence.part.rank, other), evidence.place("update"))
    return None


def _not_updated(evidence: Evidence) -> Cause | None:
    still = [part.rank for part in evidence.row.parts if not part.ours.any() and part.theirs.any()]
    text = f"It did not change on {ranks_label(still)}: look for a missing step or broadcast."
    logs = evidence.comparison.logs
    if not any(logs[p.rank].local_tensors[p.number].optimized for p in evidence.row.parts):
        text = (
            "It did not change, because no optimizer on the ranks holds it. Make the optimizer "
            "after the model is sharded, or its parameters are otherwise replaced."
        )
    return Cause(text, evidence.place("update")) if still else None


def _in_the_optimizer(evidence: Evidence) -> Cause:
    text = (
        "Look at the optimizer's state, at anything that it computes from a whole tensor but is "
        "given a shard of, and at what is done to the parameters after its step."
    )
    return Cause(text, evidence.place("update"))


Rule = Callable[[Evidence], Cause | None]
_OF_GRADIENTS: tuple[Rule, ...] = (
    *(_clipped_too_early, _local_norm, _unreduced, _zero, _wrong_norm, _whole_factor),
    *(_changed_after_backward, _other_factor, _loss),
)
RULES: dict[str, tuple[str, tuple[Rule, ...]]] = {
    GRADIENT: (GRADIENTS, _OF_GRADIENTS),
    PARAMETER: (
        UPDATES,
        (_other_settings, _not_updated, _unreduced, _whole_factor, _in_the_optimizer),
    ),
}
_OF_VALUES = METRICS, (_unreduced, _whole_factor, _other_factor)


def cause(evidence: Evidence) -> Cause:
    row, rules = RULES.get(evidence.row.kind, _OF_VALUES)
    found = (rule(evidence) for rule in (() if evidence.row.is_text else rules))
    first = next(filter(None, found), Cause("", evidence.place()))
    if row == UPDATES and evidence.part.number in evidence.ours.gradients:
        text = f"The gradients are right and the update is wrong. {first.text}"
        first = Cause(text, evidence.place("update"))
    return first._replace(row=first.row or row)
