"""Findings for the bugs that raise nothing: hazards, non-finite values and divergence."""

from collections import defaultdict
from collections.abc import Mapping

from rankbook._diagnose.scene import alike, odd_ones, step_remark
from rankbook._protocol import Nonfinite, Notice, Outcome, Replica
from rankbook._records import Finding, Kind, Slot
from rankbook._text import call_label, line_label, plural, ranks_label

Outcomes = Mapping[int, Outcome]


def hazards(outcomes: Outcomes, cell: str) -> list[Finding]:
    ranks: dict[Notice, list[int]] = defaultdict(list)
    for rank in sorted(outcomes):
        for notice in outcomes[rank].notices:
            ranks[notice].append(rank)
    findings = []
    for (kind, file, line, text, op), group in ranks.items():
        what, advice = text.split("\n")
        message = (
            f"Hazard on {ranks_label(group)}. {what}\n  {line_label(file, line, cell)}\n{advice}"
        )
        findings.append(Finding(kind, tuple(group), file, line, message, op))
    return findings


def nonfinite(outcomes: Outcomes, cell: str) -> list[Finding]:
    """Only the earliest call counts: later ones are mostly the same values spreading."""
    slots: dict[Slot, list[Nonfinite]] = defaultdict(list)
    for rank in sorted(outcomes):
        for record in outcomes[rank].nonfinite:
            slots[record.call._slot].append(record)
    if not slots:
        return []
    records = min(slots.values(), key=lambda group: min(record.call.start for record in group))
    sources = [record for record in records if record.brought]
    call = (sources or records)[0].call
    if sources:
        ranks = tuple(record.call.rank for record in sources)
        what = " and ".join(sorted({record.brought for record in sources}))
        headline = f"{ranks_label(ranks)} brought {what} into {call_label(call)}."
        advice = (
            "Look at how that value was computed there: an empty mean, a log of 0, an overflow."
        )
    elif {*call.members} <= {*outcomes}:
        ranks = tuple(sorted(call.members))
        headline = f"{call_label(call)} overflowed: every input was finite, and the result is not."
        advice = f"Divide before reducing, or reduce in a wider dtype than {call.dtype}."
    else:
        return []
    lines = [f"Non-finite values: {headline}", f"  {line_label(call.file, call.line, cell)}"]
    message = "\n".join([*lines, *step_remark([call._step]), advice])
    return [Finding(Kind.NONFINITE, ranks, call.file, call.line, message, call.op)]


def divergence(outcomes: Outcomes, cell: str) -> list[Finding]:
    models: dict[object, dict[int, Replica]] = defaultdict(dict)
    for rank, outcome in outcomes.items():
        for replica in outcome.replicas:
            models[replica.key][rank] = replica
    findings = []
    for replicas in models.values():
        first = replicas[min(replicas)]
        # A model that this cell left alone has had its warning.
        if {*replicas} != {*first.members} or not any(r.changed for r in replicas.values()):
            continue
        sums = {n: {k: r.checksums.get(n) for k, r in replicas.items()} for n in first.checksums}
        differing = [name for name, by_rank in sums.items() if len(alike(by_rank)) > 1]
        if not differing:
            continue
        ranks = odd_ones(sums[differing[0]])
        model = f"`{first.name}`" if first.name else "a DDP model"
        message = (
            f"Divergence: the replicas of {model} differ on {ranks_label(ranks)}, in "
            f"{len(differing)} of {plural(len(sums), 'parameter')}. "
            f"The first is `{differing[0]}`.\n"
            f"  wrapped at {line_label(first.file, first.line, cell)}\n"
            "Usual causes: a forward pass through `.module`, an optimizer step after `no_sync()`, "
            "and a learning rate, clipping or loaded state that differs between ranks."
        )
        if first.name:
            message += f'\nlab.diff("{first.name}") shows by how much.'
        findings.append(Finding(Kind.DIVERGENCE, ranks, first.file, first.line, message))
    return findings
