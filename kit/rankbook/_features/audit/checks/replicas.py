"""What replicas share must stay equal: weights, learning rates, optimizer state and clipping."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from rankbook._core.text import alike, ranks_label
from rankbook._features.audit.checks.fault import RunFault
from rankbook._features.audit.compare.measure import factor
from rankbook._features.audit.records import RAW, UNCLIPPED, Log, Probe, Update
from rankbook._features.audit.table import CLIPPING, GRADIENTS, SCHEDULE, START, UPDATES

SEEDS = (
    "Call torch.manual_seed with one seed on every rank before the model is made, or broadcast "
    "the values from one rank."
)
MOVED_APART = (
    "The copies already differed when this cell began. An earlier cell has trained them, and may "
    "have moved them apart."
)
REMAKE = "Make the model again, or broadcast it from one rank, and then audit the cell again."
Mask = NDArray[np.bool_]


def faults(logs: list[Log], trained_before: bool) -> Iterator[RunFault]:
    held = [each for log in logs for each in log.local_tensors.values()] if trained_before else []
    inherited = {each.label for each in held if not each.origin.how}
    found = [
        fault
        for lower, rank, pairs in _partners(logs)
        for fault in islice(_of_pair((lower, rank), pairs, inherited), 1)
    ]
    yield from sorted(found, key=lambda fault: fault.step)[:1]
    yield from islice(_local_clipping(logs), 1)


def _partners(logs: list[Log]) -> Iterator[tuple[int, int, list[tuple[Update, Update]]]]:
    """For each rank and optimizer: its steps, beside those of the most similar lower rank."""
    for rank, log in enumerate(logs[1:], 1):
        for number in dict.fromkeys(update.optimizer for update in log.updates):
            own = [[u for u in each.updates if u.optimizer == number] for each in logs[: rank + 1]]
            if lower := [other for other in range(rank) if own[other]]:
                best = max(lower, key=lambda other: _shared(own[other][0], own[rank][0]).sum())
                yield best, rank, list(zip(own[best], own[rank], strict=False))


def _shared(one: Update, other: Update) -> Mask:
    """The tensors whose gradients are equal on two ranks, which have therefore reduced them."""
    if not (one.before and other.before) or one.names != other.names:
        return np.zeros(len(one.names), bool)
    found: Mask = (one.before.gradients == other.before.gradients).all(1)
    found[[row for row, shard in one.shards.items() if other.shards.get(row, shard) != shard]] = 0
    return found & one.before.gradients.any(1)


def apart(ours: NDArray[np.float32], theirs: NDArray[np.float32], slack: float = 1e-4) -> Mask:
    """By row."""
    gaps, sizes = np.linalg.norm(ours - theirs, axis=1), np.linalg.norm(theirs, axis=1)
    found: Mask = gaps > slack * sizes
    return found


def _of_pair(
    ranks: tuple[int, int], pairs: list[tuple[Update, Update]], inherited: set[str]
) -> Iterator[RunFault]:
    """`inherited` names the tensors whose values an earlier cell may have trained."""
    (first, other), who = pairs[0], f"ranks {ranks[0]} and {ranks[1]}"
    copies = _shared(first, other)
    if copies.any() and first.before and other.before:
        unequal = copies & apart(first.before.weights, other.before.weights, 1e-3)
        uniform = unequal & np.isin(np.arange(len(copies)), first.uniform)
        copies, unequal = copies & ~uniform, unequal & ~uniform
        # A row-parallel layer may rightly keep a different bias on each rank.
        if 2 * unequal.sum() > copies.sum():
            name = first.names[unequal.argmax()]
            headline = f"The copies of {name} differ on {who} from the start."
            why = (
                "They get the same gradients, so they are meant to be equal, but they differ "
                "as they do with different seeds."
            )
            advice = (MOVED_APART, REMAKE) if name in inherited else (why, SEEDS)
            yield RunFault(START, first.step, ranks, first.place, headline, *advice, vague=True)
        copies &= ~unequal
    for ours, theirs in pairs:
        at = ours.step, ranks, ours.place
        if (copies.any() or first.rates == other.rates) and not _same_rates(ours, theirs):
            rates = next(
                pair for pair in zip(ours.rates, theirs.rates, strict=True) if len({*pair}) > 1
            )
            yield RunFault(
                SCHEDULE,
                *at,
                f"At step {ours.step + 1}, the learning rate is {rates[0]:.4g} on rank {ranks[0]} "
                f"and {rates[1]:.4g} on rank {ranks[1]}.",
                "The ranks then take different steps with one model. This happens when a scheduler "
                "is fed a rank's own value, such as its validation loss, or is stepped or loaded "
                "on some ranks only.",
                "All-reduce the value first, and step the scheduler on every rank.",
            )
        if copies.any():
            yield from _of_step(at, who, ours, theirs, copies, first.names)


def _same_rates(ours: Update, theirs: Update) -> bool:
    return len(ours.rates) != len(theirs.rates) or np.allclose(ours.rates, theirs.rates, 1e-6, 0)


def _of_step(
    at: tuple[int, tuple[int, int], tuple[str, int]],
    who: str,
    ours: Update,
    theirs: Update,
    copies: Mask,
    names: tuple[str, ...],
) -> Iterator[RunFault]:
    if name := _first_apart(ours.before, theirs.before, "states", copies, names):
        yield RunFault(
            UPDATES,
            *at,
            f"At step {at[0] + 1}, the optimizer's state for {name} differs on {who}.",
            "The copies of that parameter get the same gradient, but different updates.",
            "Load the optimizer's state on every rank, and step it on every rank.",
        )
    if name := _first_apart(ours.after, theirs.after, "weights", copies, names):
        yield RunFault(
            UPDATES,
            *at,
            f"After step {at[0] + 1}, the copies of {name} differ on {who}.",
            "They were equal at first. So the ranks stepped with different gradients, or one of "
            "them skipped a step.",
            "Reduce the gradients before every step, also after no_sync() and in an epoch's last "
            "step, and have all ranks agree on whether to skip one.",
            vague=True,
        )


def _first_apart(
    ours: Probe | None, theirs: Probe | None, field: str, copies: Mask, names: tuple[str, ...]
) -> str:
    one, other = (np.asarray(getattr(probe, field, ())) for probe in (ours, theirs))
    if not len(one) == len(other) == len(copies):
        return ""
    found = copies & apart(one, other)
    return names[found.argmax()] if found.any() else ""


def _local_clipping(logs: list[Log]) -> Iterator[RunFault]:
    for step in range(min(log.recorded for log in logs)):
        factors = {}
        for rank, own in enumerate(log.steps[step] for log in logs):
            before = own.stages.get(UNCLIPPED) or own.stages.get(RAW, {})
            if "clip" in own.places and (keys := sorted(before.keys() & own.gradients.keys())):
                pair = (
                    np.concatenate([each[key] for key in keys]) for each in (own.gradients, before)
                )
                factors[rank] = _multiple(*pair)
        known = [each for each in factors.values() if each]
        if len(known) == len(logs) > 1 and max(known) > min(known) * (1.001 + 4 * logs[0].eps):
            groups = alike({rank: f"{each:.3g}" for rank, each in factors.items()})
            each = ", ".join(f"{times} on {ranks_label(ranks)}" for times, ranks in groups.items())
            yield RunFault(
                CLIPPING,
                step,
                tuple(factors),
                logs[0].steps[step].places["clip"],
                f"At step {step + 1}, each rank clips its gradients by a different factor: {each}.",
                "They are clipped by a local norm.",
                "All-reduce the squared norm over all stages and shards.",
                vague=True,
            )


def _multiple(ours: NDArray[np.float64], theirs: NDArray[np.float64]) -> float | None:
    found = factor(ours, theirs, 0.01) if len(ours) > 4 else None
    return (
        found
        if found and np.linalg.norm(ours - found * theirs) < 0.01 * np.linalg.norm(ours)
        else None
    )


def unequal_masks(real: list[Log], without_dropout: list[Log]) -> Iterator[RunFault]:
    """Gradients that are equal on two ranks without dropout must be equal with it."""
    for lower, rank, pairs in _partners(without_dropout):
        first, other = (
            next((u for u in real[r].updates if u.optimizer == pairs[0][0].optimizer), None)
            for r in (lower, rank)
        )
        if (
            not (first and first.before and other and other.before)
            or first.names != pairs[0][0].names
        ):
            continue
        if (
            first.names == other.names
            and (
                found := _shared(*pairs[0])
                & apart(first.before.gradients, other.before.gradients, 0.01)
            ).any()
        ):
            yield RunFault(
                GRADIENTS,
                first.step,
                (lower, rank),
                real[rank].steps[0].places.get("dropout", first.place),
                f"The gradients of {first.names[found.argmax()]} differ on ranks {lower} "
                f"and {rank}, "
                "and are equal once dropout is off.",
                "These ranks compute the same activations, but draw different dropout masks for "
                "them, so their copies of the parameter drift apart.",
                "Give the ranks of one tensor-parallel group the same seed.",
            )
            return
