"""A plan in words and tables."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rankbook._core.findings import wrapped
from rankbook._core.records import MEMORY_KINDS, Call
from rankbook._core.text import (
    alike,
    bytes_label,
    columns,
    duration_label,
    line_label,
    plural,
    ranks_label,
)
from rankbook._features.plan.links import FORMULAS, on_the_wire

if TYPE_CHECKING:
    from rankbook._features.plan.result import Plan

NO_MESH = "no mesh"
_MOST_COLUMNS, _MOST_LINES = 6, 20
# Past this fraction of a device, what a plan cannot count may decide.
_TIGHT = 0.85
_REMEDIES = {
    "parameters": "Shard the model with FSDP2, layer by layer, or with tensor parallelism.",
    "gradients": "Shard the model with FSDP2, layer by layer.",
    "optimizer": "Shard the optimizer's state, with FSDP2 or ZeroRedundancyOptimizer.",
    "activations": "Use a smaller batch for each rank, or activation checkpointing.",
    "communication": "Shard smaller parts at a time, or give DDP gradient_as_bucket_view=True.",
    "other": 'memory(by="kind") shows when those tensors are made.',
}
_ESTIMATE = "Times are estimates for the traffic alone, with no computing and no overlap."
_BOTH_WAYS = "A link carries both ways at once, so the longer of send and recv counts."


def step_calls(plan: Plan, rank: int) -> list[Call]:
    """From one optimizer step to the next. A first step is counted without what sets it up."""
    calls, steps = [call for call in plan.calls if call.rank == rank], plan._steps[rank]
    if steps == 0:
        return calls
    return [call for call in calls if call._step == steps - 1 and (steps > 1 or not _sets_up(call))]


def _sets_up(call: Call) -> bool:
    return bool(call._via) and not call.phase


def traffic_rows(plan: Plan, rank: int) -> list[dict[str, Any]]:
    """The most bytes first."""
    network = plan._network
    gathered: dict[tuple[Any, ...], list[Call]] = defaultdict(list)
    for call in step_calls(plan, rank):
        spans = network.spans(call) if network else None
        gathered[call.mesh_dim, call.op, len(call._parties), spans].append(call)
    rows = [
        {
            "rank": rank,
            "mesh_dim": dimension,
            "op": op,
            "group_size": size,
            "calls": len(calls),
            "nbytes": sum(call.nbytes for call in calls),
            "wire_bytes": round(sum(map(on_the_wire, calls))),
            "seconds": sum(call.end or 0 for call in calls) if network else None,
            "formula": FORMULAS[op].text,
            "link": network and ("between" if spans else "inside"),
        }
        for (dimension, op, size, spans), calls in gathered.items()
    ]
    return sorted(rows, key=lambda row: -row["wire_bytes"])


def by_dimension(plan: Plan, rank: int, field: str) -> Counter[str]:
    """A link carries both ways at once, so a collective's formula counts one. So does this."""
    outward: Counter[str] = Counter()
    inward: Counter[str] = Counter()
    for row in traffic_rows(plan, rank):
        name, amount = row["mesh_dim"] or NO_MESH, row[field] or 0
        outward[name] += amount * (row["op"] != "recv")
        inward[name] += amount * (row["op"] != "send")
    return Counter({name: max(outward[name], inward[name]) for name in outward})


def printed(plan: Plan) -> str:
    parts = []
    for text, ranks in alike(plan.stdout).items():
        # Of a progress bar, a terminal shows what was written last.
        if lines := re.sub(r".*\r(?=.)", "", text).strip("\r\n").splitlines():
            rest = [f"… and {plural(len(lines) - _MOST_LINES, 'line')}, which .stdout has"]
            shown = lines[:_MOST_LINES] + rest * (len(lines) > _MOST_LINES)
            parts.append("\n".join([f"[{ranks_label(ranks)}]", *shown]))
    return "\n".join(parts)


def of_one(plan: Plan) -> str:
    head = f"{plan._title}, from {ranks_label(plan.peak)}. Nothing was computed or sent."
    parts = [wrapped("\n".join([head, *plan.notes])), _peaks(plan), wrapped(_verdict(plan))]
    return "\n\n".join(filter(None, [*parts, _traffic(plan, plan._fullest)]))


def _indented(table: str) -> str:
    return "\n".join(f"  {line}" for line in table.splitlines())


def _peaks(plan: Plan) -> str:
    cells = {r: (*peak.values(), sum(peak.values())) for r, peak in plan.peak.items()}
    groups = sorted(alike(cells).items(), key=lambda group: -group[0][-1])
    shown = sorted(groups[:_MOST_COLUMNS], key=lambda group: group[1])
    table = [(ranks_label(ranks), *map(bytes_label, sizes)) for sizes, ranks in shown]
    rows = list(zip(("At the peak", *MEMORY_KINDS, "total"), *table, strict=True))
    return _indented(columns(rows, right=range(1, 9)))


def _verdict(plan: Plan) -> str:
    if plan._capacity is None:
        return ""
    rank = plan._fullest
    breakdown, peak, room = plan._result._breakdowns[rank], plan.peak[rank], plan._capacity
    total, top = sum(peak.values()), breakdown.top
    if total <= room:
        text = f"It fits: the peak is {bytes_label(total)} of {bytes_label(room)}."
        tight = " That is tight, since a plan counts no fragmentation and no workspaces."
        return text + tight * (total > _TIGHT * room)
    kinds = [kind for kind, size in Counter(peak).most_common(3) if size >= total / 20]
    shares = ", ".join(f"{k} {bytes_label(peak[k])} ({peak[k] / total:.0%})" for k in kinds)
    lines = [
        f"It does not fit: rank {rank} needs {bytes_label(total)}, which is "
        f"{bytes_label(total - room)} more than {bytes_label(room)}. "
        f"The largest parts are {shares}."
    ]
    if place := line_label(top.file, top.line, plan._result._file):
        lines.append(f"  The peak is at {place}")
    early = top.step == 0 and not top.phase
    return "\n".join(lines + [_REMEDIES[kinds[0]]] * (not (early and kinds[0] == "parameters")))


def _traffic(plan: Plan, rank: int) -> str:
    span, network = "in one step" if plan._steps[rank] else "in all", plan._network
    if not (rows := traffic_rows(plan, rank)):
        return f"Rank {rank} makes no calls{' in one step' * bool(plan._steps[rank])}."
    table = [("mesh_dim", "op", "p", "calls", "on the wire", "time", "link", "formula")]
    for row in rows:
        what = row["mesh_dim"] or NO_MESH, row["op"], f"{row['group_size']:,}", f"{row['calls']:,}"
        cost = bytes_label(row["wire_bytes"]), duration_label(row["seconds"] or 0)
        table.append((*what, *cost, row["link"], row["formula"]))
    aligned = columns([row if network else row[:5] for row in table], right=range(2, 6))
    lines = [f"Traffic of rank {rank} {span}:", _indented(aligned)]
    if network:
        times = by_dimension(plan, rank, "seconds").most_common()
        each = ", ".join(f"{name} {duration_label(seconds)}" for name, seconds in times)
        used = {(network.spans(call), network.link(call)) for call in step_calls(plan, rank)}
        lines += [wrapped(f"Time by mesh dimension: {each}."), _ESTIMATE]
        lines += [_BOTH_WAYS] * ({"send", "recv"} <= {row["op"] for row in rows})
        lines += [
            f"{'Between machines' if spans else 'Inside a machine'}: {link}."
            for spans, link in sorted(used)
        ]
        lines.append("A call takes its formula's time, for a whole tensor of n bytes on p ranks.")
    return "\n".join(lines)


def labels(plans: Sequence[Plan]) -> list[str]:
    """Plans with no name are numbered, if their code differs."""
    codes = list(dict.fromkeys(plan._result._code for plan in plans))
    names = [
        plan.name or f"plan {codes.index(plan._result._code) + 1}" * (len(codes) > 1)
        for plan in plans
    ]
    sizes = [plural(plan.world_size, "rank") for plan in plans]
    return [", ".join(filter(None, pair)) for pair in zip(names, sizes, strict=True)]


def of_several(plans: Sequence[Plan]) -> str:
    table = [["Plan", "peak", "fits", "on the wire", "time", "most of the peak"]]
    for plan, label in zip(plans, labels(plans), strict=True):
        rank = plan._fullest
        ((kind, size),), total = (
            Counter(plan.peak[rank]).most_common(1),
            sum(plan.peak[rank].values()),
        )
        sent, time = (by_dimension(plan, rank, key).total() for key in ("wire_bytes", "seconds"))
        fits = {True: "yes", False: "no", None: ""}[plan.fits]
        estimate = duration_label(time) if plan._network else ""
        most = f"{kind} ({size / total:.0%})" if total else ""
        table.append([label, bytes_label(total), fits, bytes_label(sent), estimate, most])
    kept = [column for column in zip(*table, strict=True) if any(column[1:])]
    right = [n for n, column in enumerate(kept) if column[0] in ("peak", "on the wire", "time")]
    notes = ["Each row is one rank, and its traffic is that of one step."]
    notes += [_ESTIMATE] * any(plan._network for plan in plans)
    notes += dict.fromkeys(note for plan in plans for note in plan.notes)
    return "\n".join([columns(list(zip(*kept, strict=True)), right), "", *notes])
