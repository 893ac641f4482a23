"""Works out which of the ranks' data each batch of the reference run is made of."""

import copy
import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import zip_longest
from typing import Any, TypeVar

from rankbook._features.audit.checks.samples import training_passes
from rankbook._features.audit.config import JoinedPass, Portion, Replacement
from rankbook._features.audit.records import DRAW, JOINED, DataSite, Datum, Log, StepLog, Stream

T = TypeVar("T")


@dataclass
class Supply:
    """By the reference's process."""

    joints: dict[int, dict[int, JoinedPass]] = field(default_factory=lambda: defaultdict(dict))
    lengths: dict[int, dict[int, int]] = field(default_factory=lambda: defaultdict(dict))
    sources: dict[int, dict[DataSite, Replacement]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    arguments: dict[int, dict[tuple[int, Stream], list[Replacement]]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    # How many times larger than its own the reference's batches become.
    growth: float = 1.0
    # Some of the ranks' data has no place in the reference run.
    withheld: bool = False
    # The model's inputs agree already, so only what differs between the ranks can be missing.
    has_inputs: bool = False


def _in_turn(streams: Sequence[Sequence[T]]) -> list[T]:
    return [item for items in zip_longest(*streams) for item in items if item is not None]


def _deal(digests: list[str], share: Fraction) -> list[list[Portion]]:
    """Each of the reference's batches takes `share` of the ranks', as far as those were kept."""
    pieces = [
        Portion(each, n, share.denominator) for each in digests for n in range(share.denominator)
    ]
    groups = [pieces[at : at + share.numerator] for at in range(0, len(pieces), share.numerator)]
    return groups[
        : next((n for n, own in enumerate(groups) if not all(p.digest for p in own)), None)
    ]


def _turns(marks: Sequence[Hashable]) -> list[int]:
    """For each process, the number of its batch. Processes with equal marks share theirs."""
    distinct = list(dict.fromkeys(marks))
    return [distinct.index(mark) for mark in marks]


def _microbatches(logs: list[Log]) -> int:
    """A trainer may fetch ahead, and a pipeline may split one batch."""
    return max(1, *(min(log.steps[0].backwards, log.steps[0].fetched) for log in logs))


def join_samples(logs: list[Log], scouts: list[Log]) -> Supply:
    """For the DataLoaders that were trained on. The reference goes through them as rank 0 does."""
    supply = Supply()
    numbers = [number for number, each in enumerate(logs[0].rounds) if each.trained]
    firsts = [
        next((n for n, each in enumerate(log.rounds) if each.trained), None) for log in scouts
    ]
    if not numbers or {*firsts} != {numbers[0]}:
        return supply
    theirs = [log.rounds[numbers[0]] for log in scouts]
    turns = _turns([tuple(each.batches[:1]) for each in theirs])
    count = max(turns) + 1
    for number, passes in zip(numbers, training_passes(logs), strict=False):
        own = list(passes.values())
        share = Fraction(len(own) * _microbatches(logs), count * _microbatches(scouts))
        batches = _in_turn([each.batches for each in own])
        if not (groups := _deal([batch.digest for batch in batches], share)):
            continue
        # A trainer may count the batches, and never ask for one too many.
        ended = all(each.ended or len(each.batches) == each.length for each in own)
        ended &= all(batch.digest for batch in batches)
        length = own[0].length and math.ceil(own[0].length * len(own) / share / count)
        for process, turn in enumerate(turns):
            supply.joints[process][number] = JoinedPass(groups[turn::count], length, ended)
            known = scouts[process].rounds[number : number + 1]
            if length and known and known[0].length:
                supply.lengths[process].setdefault(known[0].length, length)
        if number == numbers[0] and theirs[0].batches and theirs[0].batches[0].samples:
            rows = float(share * len(batches[0].samples))
            supply.growth = rows / len(theirs[0].batches[0].samples)
    return supply


def _streams(step: StepLog, training: bool, by_line: bool) -> dict[Any, tuple[Stream, list[Datum]]]:
    """By a key that is the same in another script, unless both runs have the same lines."""
    found, seen = {}, Counter[object]()
    for stream, data in step.data.items():
        if stream.training == training:
            kind = stream._replace(line=0), data[0].dtype, len(data[0].shape)
            found[kind, stream.line if by_line else seen[kind]] = stream, data
            seen[kind] += 1
    return found


def add_tensors(
    supply: Supply, logs: list[Log], references: list[Log], by_line: bool, arguments: bool
) -> None:
    """For other data, from a run in which the reference still had its own."""
    training = any(step.backwards for log in logs for step in log.steps)
    for step in range(min(len(log.steps) for log in [*logs, *references])):
        ours = [_streams(log.steps[step], training, by_line) for log in logs]
        theirs = [_streams(log.steps[step], training, by_line) for log in references]
        marks = [tuple(d.digest for _, data in own.values() for d in data) for own in ours]
        distinct = [ours[marks.index(mark)] for mark in dict.fromkeys(marks) if mark]
        later = [_streams(each, training, by_line) for each in logs[0].steps[1:2]]
        for key in dict.fromkeys(key for own in theirs for key in own):
            held = [own for own in distinct if key in own]
            takers = {process: own[key] for process, own in enumerate(theirs) if key in own}
            stream, first = next(iter(takers.values()))
            if held and (stream.source < 0) == arguments and first[0].kind != JOINED:
                recurs = not later or key in later[0] or step > 0
                _add_stream(
                    supply, step, [(own[key][1], _rows(own)) for own in held], takers, recurs
                )


def _rows(streams: dict[Any, tuple[Stream, list[Datum]]]) -> set[int]:
    """The sizes that a rank's batches have, going by the first data that entered the model."""
    sources = (data for stream, data in streams.values() if stream.source >= 0)
    return {datum.shape[0] for datum in next(sources, None) or next(iter(streams.values()))[1]}


def _add_stream(
    supply: Supply,
    step: int,
    held: list[tuple[list[Datum], set[int]]],
    takers: dict[int, tuple[Stream, list[Datum]]],
    recurs: bool,
) -> None:
    data, (stream, own) = _in_turn([each for each, _ in held]), next(iter(takers.values()))
    turns = _turns([tuple(datum.digest for datum in each) for _, each in takers.values()])
    count = max(turns) + 1
    varies = len({tuple(datum.digest for datum in each) for each, _ in held}) > 1
    has_rows = all(
        any(rows and datum.shape[0] % rows == 0 for rows in sizes)
        if varies
        else datum.shape[0] in sizes
        for each, sizes in held
        for datum in each
    )
    # A rank that has only a part of each sample, as under context parallelism, has no batch.
    whole = len({datum.shape[1:] for datum in data}) > 1 or data[0].shape[1:] == own[0].shape[1:]
    grows = has_rows and whole and (varies or recurs or len(held) == 1)
    share = Fraction(len(data), count * len(own))
    groups = _deal([datum.digest for datum in data], share)
    if not (varies or (grows and not supply.has_inputs) or data[0].kind == DRAW):
        return
    if len(groups) < count * len(own) or 1 not in (share.numerator, share.denominator):
        supply.withheld = True
        return
    supply.withheld |= not grows and data[0].kind != DRAW
    if grows and not (supply.sources or supply.joints) and own[0].shape[0]:
        supply.growth = float(share * data[0].shape[0]) / own[0].shape[0]
    for (process, (_, found)), turn in zip(takers.items(), turns, strict=True):
        replacements = [Replacement(group, grows) for group in groups[turn::count]]
        if stream.source < 0:
            supply.arguments[process][step, stream] = replacements
        else:
            supply.sources[process] |= {
                d.site: r for d, r in zip(found, replacements, strict=False)
            }


def owners(logs: list[Log]) -> list[dict[float, list[int]]]:
    """For each step, the ranks that trained on each row. Ranks that share a batch count once."""
    found = []
    for steps in zip(*(log.steps for log in logs), strict=False):
        batches, own = [step.rows for step in steps], defaultdict(list)
        for rank, rows in enumerate(batches):
            for row in rows if batches.index(rows) == rank else ():
                own[row].append(rank)
        found.append(dict(own))
    return found


def copied(supply: Supply) -> Supply:
    own = {
        name: defaultdict(dict, copy.deepcopy(getattr(supply, name)))
        for name in ("sources", "arguments")
    }
    return dataclasses.replace(supply, **own)  # type: ignore[arg-type]


def first_rank_only(supply: Supply) -> Supply:
    found = Supply(lengths=supply.lengths)
    for process, joints in supply.joints.items():
        found.joints[process] = {
            number: joint._replace(batches=[batch[:1] for batch in joint.batches])
            for number, joint in joints.items()
        }
    for process, sources in supply.sources.items():
        found.sources[process] = {
            site: r._replace(portions=r.portions[:1]) for site, r in sources.items()
        }
    return found
