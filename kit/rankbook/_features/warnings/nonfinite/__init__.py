"""The NaN check: names the rank that brought NaN or infinity into a call, or an overflow."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from rankbook._cluster.feature import CellEnd, Feature
from rankbook._core.findings import Finding, Kind, Parts
from rankbook._core.records import Call, SequenceNumber
from rankbook._core.text import call_label, line_label, ranks_label
from rankbook._diagnose.remedies import Advice
from rankbook._diagnose.scene import step_remark
from rankbook._diagnose.stalls import at_call
from rankbook._rank.observer import Observer

if TYPE_CHECKING:
    from rankbook._rank.agent import Agent


class NonfiniteCall(NamedTuple):
    """A rank's first call on a channel with NaN or infinity in it, by name: 'NaN' or 'inf'."""

    call: Call
    brought: str
    received: str


class Nonfinite(Feature):
    warning = Kind.NONFINITE

    def install(self, agent: "Agent") -> Observer:
        from rankbook._features.warnings.nonfinite.on_rank import Nonfinites

        return Nonfinites(agent.watcher.clock)

    def conclude(self, end: CellEnd) -> list[Finding]:
        return nonfinite(end.records(Nonfinite), {*end.outcomes}, end.result._file)


def nonfinite(
    found: Mapping[int, list[NonfiniteCall]], ended: set[int], cell: str
) -> list[Finding]:
    """Only the earliest call counts: later ones are mostly the same values spreading."""
    sequences: dict[SequenceNumber, list[NonfiniteCall]] = defaultdict(list)
    for rank in sorted(found):
        for record in found[rank]:
            sequences[record.call._sequence].append(record)
    if not sequences:
        return []
    records = min(sequences.values(), key=lambda group: min(record.call.start for record in group))
    sources = [record for record in records if record.brought]
    call = (sources or records)[0].call
    if sources:
        ranks = tuple(record.call.rank for record in sources)
        what = " and ".join(sorted({record.brought for record in sources}))
        headline = f"{ranks_label(ranks)} brought {what} into {call_label(call)}."
        advice: str = Advice.NONFINITE
    elif {*call.members} <= ended:
        ranks = tuple(sorted(call.members))
        headline = f"{call_label(call)} overflowed: every input was finite, and the result is not."
        advice = Advice.WIDER.format(dtype=call.dtype)
    else:
        return []
    place = line_label(call.file, call.line, cell)
    parts = Parts(f"Non-finite values: {headline}", [place], step_remark([call._step]), [advice])
    return [at_call(Kind.NONFINITE, ranks, call, parts)]
