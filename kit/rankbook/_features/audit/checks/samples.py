"""In an epoch, no sample may go to two data-parallel ranks or two workers, or be left out."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import islice

from rankbook._core.text import plural, ranks_label
from rankbook._features.audit.checks.fault import RunFault
from rankbook._features.audit.records import TRAINING, LoaderPass, Log
from rankbook._features.audit.table import DATA

# How unlikely it must be that equal samples fell to different ranks by chance.
CHANCE = 0.01
_SHARD = (
    "Shuffle with one seed on every rank, and only then take each rank's shard, as a "
    "DistributedSampler does."
)
Passes = dict[int, LoaderPass]


def training_passes(logs: list[Log]) -> list[Passes]:
    """By rank. Of the ranks that share their batches, only the lowest is there."""
    own = [[each for each in log.rounds if each.trained] for log in logs]
    found = []
    for number in range(max(map(len, own))):
        having = {rank: each[number] for rank, each in enumerate(own) if number < len(each)}
        first = {tuple(each.batches[:4]): rank for rank, each in reversed(having.items())}
        found.append({rank: having[rank] for rank in sorted(first.values())})
    return found


def faults(logs: list[Log]) -> Iterator[RunFault]:
    passes = training_passes(logs)
    found = [_unequal_samplers(logs), _by_workers(passes), _overlap(passes)]
    if not any(
        each.batches[:1] and each.batches[0].samples for own in passes for each in own.values()
    ):
        found.append(_overlap_of_rows(logs))
    return islice((fault for each in found for fault in each), 1)


def _unequal_samplers(logs: list[Log]) -> Iterator[RunFault]:
    own = [[each for each in log.epochs if each.use == TRAINING] for log in logs]
    for epochs in zip(*own, strict=False):
        orders = {(each.seed + each.number) for each in epochs if each.order}
        shards = {each.shard for each in epochs}
        if len(orders) > 1 and len(shards) > 1 and len({each.samples for each in epochs}) == 1:
            what = "seed" if len({each.seed for each in epochs}) > 1 else "epoch"
            yield RunFault(
                DATA,
                epochs[0].updates,
                tuple(range(len(logs))),
                epochs[0].place,
                f"The ranks' DistributedSamplers each have a different {what}, so their "
                "shards overlap.",
                "Each shuffles the whole dataset and takes its part. With different orders, some "
                "samples are used more than once in an epoch, and others never.",
                "Give the sampler the same seed on every rank, and call set_epoch on every rank.",
            )


def _by_workers(passes: list[Passes]) -> Iterator[RunFault]:
    for rank, own in (pair for each in passes for pair in each.items()):
        count, first = own.workers, [batch.samples for batch in own.batches[: 2 * own.workers]]
        rounds = [{*first[:count]}, {*first[count:]}]
        if (
            count > 1
            and len(first) >= count
            and len({*first[0]}) > 1
            and max(map(len, rounds)) == 1
        ):
            yield RunFault(
                DATA,
                0,
                tuple(passes[0]) if rank in passes[0] else (rank,),
                own.place,
                f"Each of a DataLoader's {count} workers yields the same samples, so every batch "
                "is repeated.",
                "Every worker gets its own copy of an iterable dataset.",
                "In __iter__, shard by torch.utils.data.get_worker_info() as well as by rank.",
            )


def _overlap(passes: list[Passes]) -> Iterator[RunFault]:
    repeated = total = 0
    for each in passes:
        first = next(iter(each.values()))
        if len(each) < 2 or first.repeats:
            continue
        # The last batch may be filled up with samples from the start.
        own = [[s for batch in p.batches[:-1] for s in batch.samples] for p in each.values()]
        if any(len({*samples}) < len(samples) for samples in own):
            return
        total += sum(map(len, own))
        repeated += sum(map(len, own)) - len({s for samples in own for s in samples})
        if _is_no_chance(repeated, len(each)):
            yield RunFault(
                DATA,
                0,
                tuple(each),
                first.place,
                f"The shards of {ranks_label(each)} overlap: {repeated:,} of "
                f"{plural(total, 'sample')} were used more than once in an epoch.",
                "No rank repeats a sample itself, so the ranks do not agree on how the data is "
                "divided.",
                _SHARD,
            )


def _is_no_chance(repeated: int, ranks: int) -> bool:
    """Had the data simply held duplicates, some rank would have got a pair of them."""
    return ((ranks - 1) / ranks) ** repeated < CHANCE


def _overlap_of_rows(logs: list[Log]) -> Iterator[RunFault]:
    """With no DataLoader, an epoch is taken to last for as long as new rows keep coming."""
    streams = {tuple(log.steps[0].rows): rank for rank, log in reversed(list(enumerate(logs)))}
    ranks = sorted(rank for rows, rank in streams.items() if rows)
    steps = zip(*([step.rows for step in logs[rank].steps] for rank in ranks), strict=False)
    if len(ranks) > 1 and (found := _repeats_among_new(list(steps))):
        step, repeated = found
        if _is_no_chance(repeated, len(ranks)):
            yield RunFault(
                DATA,
                step,
                tuple(ranks),
                logs[ranks[0]].steps[0].places.get("backward", ("", 0)),
                f"The batches of {ranks_label(ranks)} overlap: from step {step + 1} on, "
                f"{plural(repeated, 'row')} went to more than one rank while others were "
                "still unused.",
                "No rank repeats a row itself, so the ranks do not agree on how the data "
                "is divided.",
                "Start each rank at its own offset, and advance by the global batch size.",
                vague=True,
            )


def _repeats_among_new(steps: Sequence[Sequence[Sequence[Hashable]]]) -> tuple[int, int] | None:
    """The first step with a repeat, and the repeats before the last step that has a new row."""
    seen: Counter[Hashable] = Counter()
    own: list[set[Hashable]] = [set() for _ in steps[0]]
    first, repeated, settled = None, 0, 0
    for step, batches in enumerate(steps):
        if any(len({*rows} - mine) < len(rows) for rows, mine in zip(batches, own, strict=True)):
            break
        before = len(seen)
        for rows, mine in zip(batches, own, strict=True):
            mine.update(rows)
            seen.update(rows)
        settled = repeated if len(seen) > before else settled
        repeated = seen.total() - len(seen)
        first = step if first is None and repeated else first
    return None if first is None else (first, settled)


def left_out(logs: list[Log], references: list[Log]) -> Iterator[RunFault]:
    """Only one process's own pass shows how many samples an epoch has."""
    for ours, theirs in zip(training_passes(logs), training_passes(references), strict=False):
        own = next(iter(theirs.values()))
        whole = own.own_samples or (own.length or 0) * (own.batch_size or 0)
        batches = [batch.samples for each in ours.values() for batch in each.batches]
        ended = all(each.ended for each in ours.values()) and all(batches)
        used = sum(map(len, batches))
        # Dropping the last batch, or cutting the shards to one length, leaves a few out.
        few = (own.batch_size or 0) + len(ours) * max(map(len, batches), default=0) + whole // 10
        if ended and len(references) == 1 and 0 < used < whole - few:
            yield RunFault(
                DATA,
                0,
                tuple(ours),
                next(iter(ours.values())).place,
                f"The ranks together train on {used:,} samples in an epoch, and one process on "
                f"about {whole:,}.",
                "The rest is left out, as when data is sharded twice, or over more ranks than take "
                "different batches.",
                "Shard it once, by the data-parallel rank and the data-parallel size.",
            )
            return
