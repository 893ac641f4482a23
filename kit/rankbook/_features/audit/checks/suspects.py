"""What is legal and rarely meant. These rules need only the ranks' own logs."""

from collections.abc import Iterator

from rankbook._core.records import CellResult
from rankbook._core.text import plural, ranks_label
from rankbook._features.audit.checks.fault import RunFault
from rankbook._features.audit.compare.observations import pools
from rankbook._features.audit.records import (
    DRAW,
    EVALUATION,
    INPUT,
    OUTPUT,
    PARAMETER,
    TRAINING,
    Epoch,
    Log,
    Place,
)
from rankbook._features.audit.table import DATA, GRADIENTS, METRICS


def suspects(logs: list[Log], result: CellResult, values_agree: bool | None) -> list[RunFault]:
    """`values_agree` is None if no metric was compared."""
    found: list[RunFault] = []
    groups = _data_parallel(logs, result)
    for rule in (_same_batch, _same_first_batch, _same_noise):
        found += [] if found else [*filter(None, (rule(logs, group) for group in groups))][:1]
    found += [*_repeated_epochs(logs)][:1]
    found += [] if values_agree else [*_padding(logs, values_agree is False)][:1]
    return [
        fault._replace(suspect=True) for fault in (*found, *_no_gradient(logs), *_gathers(logs))
    ]


def _data_parallel(logs: list[Log], result: CellResult) -> list[tuple[int, ...]]:
    """DDP's and FSDP's groups, or else all ranks if they reduce for copies of one model."""
    reductions = [call for call in result.calls if call.reduce_op and len(call.members) > 1]
    groups = {call.members for call in reductions if call._via.library in ("DDP", "FSDP")}
    models = {
        tuple(
            p.whole or p.digest
            for p in log.local_tensors.values()
            if p.kind == PARAMETER and p.used
        )
        for log in logs
    }
    whole = len(models) == 1 and all(isinstance(each, str) for each in next(iter(models)))
    if not groups and whole and any(len(call.members) == len(logs) for call in reductions):
        groups = {tuple(range(len(logs)))}
    return sorted(groups)


def _trained(logs: list[Log]) -> list[int]:
    steps = range(min(log.recorded for log in logs))
    return [step for step in steps if all("backward" in log.steps[step].places for log in logs)]


def _same_batch(logs: list[Log], group: tuple[int, ...]) -> RunFault | None:
    place = None
    for step in _trained(logs):
        own = [
            [pool for pool in pools(logs, step, kind).values() if group[0] in pool.by_rank]
            for kind in (INPUT, OUTPUT)
        ]
        inputs, outputs = ([pool for pool in found if pool.first.training] for found in own)
        losses = {logs[rank].steps[step].loss for rank in group}
        draws = any(pool.first.begun for pool in pools(logs, step, DRAW).values())
        draws |= bool(logs[group[0]].steps[step].masks)
        # A model or a loss may take its rank's part of a common batch itself.
        alike = [*inputs, *(outputs[:1] if draws else outputs)]
        # Each rank's own dropout may come before the first output that is read.
        alike = inputs if draws and step else alike
        if not inputs or not all(pool.are_copies(group) for pool in alike):
            return None
        if len(losses) > 1 and not draws:
            return None
        place = place or inputs[0].first.place
    if place is None:
        return None
    rounds = [each for each in logs[group[0]].rounds if each.trained]
    return RunFault(
        DATA,
        0,
        group,
        rounds[0].place if rounds else place,
        f"The data-parallel {ranks_label(group)} all get the same batch.",
        "They average equal gradients, so the global batch is no larger than one rank's.",
        "Give each rank its own shard, with a DistributedSampler or as in data[rank::world_size].",
    )


def _same_first_batch(logs: list[Log], group: tuple[int, ...]) -> RunFault | None:
    """With one seed, the draws may still drift apart, as when one rank also evaluates."""
    inputs = [p for p in pools(logs, 0, INPUT).values() if p.first.first and group[0] in p.by_rank]
    size = inputs[0].first.shape[0] if inputs else 0
    firsts = {tuple(logs[rank].steps[0].rows[:size]) for rank in group}
    if size < 2 or len(firsts) > 1 or len({*firsts.pop()}) < size or any(logs[0].rounds):
        return None
    fed = (p for step in _trained(logs) for p in pools(logs, step, INPUT).values() if p.first.first)
    if all(pool.are_copies(group) for pool in fed):
        # `_same_batch` has found that each rank takes its own part of them.
        return None
    later = {pool.first.place for pool in pools(logs, 1, DRAW).values()}
    for pool in pools(logs, 0, DRAW).values():
        seen = pool.first
        if seen.place in later and seen.shape[:1] == (size,) and pool.are_copies(group):
            return RunFault(
                DATA,
                0,
                group,
                seen.place,
                f"The data-parallel {ranks_label(group)} draw the same first batch, with "
                f"{seen.label}.",
                "They have one seed, so they train on the same samples wherever their "
                "draws stay in step.",
                "Once the model is made, give each rank its own seed: "
                "torch.manual_seed(seed + rank).",
            )
    return None


def _no_gradient(logs: list[Log]) -> Iterator[RunFault]:
    steps = [step for log in logs for step in log.steps if step.settings and step.gradients]
    if steps and not any(sketch.any() for step in steps for sketch in step.gradients.values()):
        yield RunFault(
            GRADIENTS,
            0,
            tuple(range(len(logs))),
            steps[0].places.get("loss") or steps[0].places["update"],
            "Every gradient is zero at the optimizer's step, so nothing is learned.",
            "Either the loss does not depend on the model, as a cross entropy over one class, or "
            "the gradients are cleared too early.",
            "Check the loss, and call zero_grad after the step.",
        )


def _same_noise(logs: list[Log], group: tuple[int, ...]) -> RunFault | None:
    steps, found = _trained(logs), dict[Place, list[str]]()
    for step in steps:
        inputs = [p for p in pools(logs, step, INPUT).values() if group[0] in p.by_rank]
        sizes = {p.by_rank[group[0]].shape[0] for p in inputs if not p.are_copies(group)}
        for pool in pools(logs, step, DRAW).values():
            seen = pool.by_rank.get(group[0])
            # A draw for the global batch has more rows, or is sliced. A shuffle may be shared.
            if seen and seen.label != "randperm" and not seen.sliced:
                for_samples = seen.shape and seen.shape[0] in sizes and seen.total.size > 1
                in_training = seen.begun or seen.label.endswith("_like")
                if for_samples and in_training and pool.are_copies(group):
                    found.setdefault(seen.place, []).append(seen.label)
    for place, labels in found.items():
        return RunFault(
            DATA,
            0,
            group,
            place,
            f"The data-parallel {ranks_label(group)} draw the same random numbers, with "
            f"{labels[0]}, for different samples.",
            "The global batch then holds only as many distinct draws as one rank's.",
            "Once the model is made, give each rank its own seed: torch.manual_seed(seed + rank).",
        )
    return None


def _repeated_epochs(logs: list[Log]) -> Iterator[RunFault]:
    def repeat(log: Log) -> Epoch | None:
        seen: dict[object, Epoch] = {}
        idle = not any(epoch.use for epoch in log.epochs)
        for epoch in log.epochs:
            if epoch.order and (epoch.use == TRAINING or (idle and epoch.ended)):
                first = seen.setdefault(epoch.order, epoch)
                if first is not epoch and (first.ended or epoch.updates > first.updates):
                    return epoch
        return None

    repeats = {rank: epoch for rank, log in enumerate(logs) if (epoch := repeat(log))}
    for epoch in repeats.values():
        yield RunFault(
            DATA,
            epoch.updates,
            tuple(repeats),
            epoch.place,
            f"A shuffling DistributedSampler is iterated twice in epoch {epoch.number}.",
            "Every epoch then has the same batches in the same order.",
            "Call sampler.set_epoch(epoch) before each pass.",
        )


def _padding(logs: list[Log], values_differ: bool) -> Iterator[RunFault]:
    for index, epoch in enumerate(logs[0].epochs):
        everyones = [log.epochs[index] for log in logs if index < len(log.epochs)]
        trains = any(each.use == TRAINING for each in logs[0].epochs)
        evaluates = epoch.use == EVALUATION or not (epoch.use or trains)
        if not (epoch.padded > epoch.samples and epoch.ended and evaluates):
            continue
        totals = {n for each in logs[0].reductions if each.epochs == index + 1 for n in each.result}
        masked = epoch.samples in totals or any(each.masks for each in everyones)
        counted = epoch.padded in totals and epoch.samples not in totals
        if values_differ or counted or (totals and not masked):
            repeats = plural(epoch.padded - epoch.samples, "repeated sample")
            yield RunFault(
                METRICS,
                epoch.updates,
                tuple(range(len(logs))),
                epoch.place,
                f"A DistributedSampler pads {epoch.samples:,} samples to {epoch.padded:,}, and an "
                f"evaluation counts the {repeats}.",
                "The metric then depends on the number of ranks.",
                "Evaluate on range(rank, len(data), world_size), and reduce sums and counts. Or "
                "gather the results and keep the first len(data).",
            )


def _gathers(logs: list[Log]) -> Iterator[RunFault]:
    for place, op in dict.fromkeys(cut for log in logs for cut in log.cuts):
        yield RunFault(
            GRADIENTS,
            0,
            tuple(rank for rank, log in enumerate(logs) if (place, op) in log.cuts),
            place,
            f"A tensor with a graph goes through a plain {op}, whose result reaches the loss.",
            "No gradient flows back through it, so it does not train the layers before it.",
            f"Use torch.distributed.nn.functional.{op}. If no gradient is meant, pass "
            "tensor.detach().",
        )
    for place, op in dict.fromkeys(tail for log in logs for tail in log.tails):
        ranks = tuple(rank for rank, log in enumerate(logs) if (place, op) in log.tails)
        yield RunFault(
            METRICS,
            0,
            ranks,
            place,
            f"The tensor that {ranks_label(ranks)} gave to {op} ends in NaN.",
            "This could be padding, but it could also be a result that went wrong.",
            "Check where it is computed. If it is padding, pad with zeros and send the lengths.",
        )
