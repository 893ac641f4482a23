"""A plan in words and tables."""

from __future__ import annotations

import html
import itertools
import linecache
import re
import textwrap
from collections import Counter
from collections.abc import Callable, Container, Sequence
from statistics import harmonic_mean
from typing import TYPE_CHECKING, NamedTuple

from rankbook._core.findings import wrapped
from rankbook._core.records import MEMORY_KINDS
from rankbook._core.text import (
    agree,
    alike,
    bytes_label,
    columns,
    duration_label,
    line_label,
    plural,
    ranks_label,
)
from rankbook._features.plan import steps
from rankbook._features.plan.job import SIZE, Branch
from rankbook._features.plan.speeds import PRECISIONS
from rankbook._features.plan.steps import NO_MESH, by_dimension, step_calls, traffic_rows
from rankbook._plot.captions import shorten

if TYPE_CHECKING:
    from rankbook._features.plan.result import Plan

_MOST_BRANCHES = 12
_MOST_COLUMNS, _MOST_LINES = 6, 20
# Past this fraction of a device, what a plan cannot count may decide: published runs have
# reserved up to a quarter more than their plans.
_TIGHT = 0.8
_REMEDIES = {
    "parameters": "Shard the model with FSDP2, layer by layer, or with tensor parallelism.",
    "gradients": "Shard the model with FSDP2, layer by layer.",
    "optimizer": "Shard the optimizer's state, with FSDP2 or ZeroRedundancyOptimizer.",
    "activations": "Use a smaller batch for each rank, or activation checkpointing.",
    "communication": "Shard smaller parts at a time, or give DDP gradient_as_bucket_view=True.",
    "other": 'memory(by="kind") shows when those tensors are made.',
}
_ESTIMATE = "These times are estimates for the traffic alone, with no computing and no overlap."
_NO_SPEED = 'For the time of a step and the throughput, give a speed, such as "H100".'
_NO_LINK = "No link was given, so the estimate leaves the traffic out, and cannot compare layouts."
_TIGHTLY = "a plan counts no fragmentation and no workspaces"
# A browser drops a line break at either end of the block.
_PROSE = (
    '<pre style="margin:0; white-space:pre-wrap; word-break:normal; overflow-wrap:anywhere">'
    "\n{}\n</pre>"
)
_BOTH_WAYS = "A link carries both ways at once, so the longer of send and recv counts."


def printed(plan: Plan) -> str:
    parts = []
    for text, ranks in alike(plan.stdout).items():
        # Of a progress bar, a terminal shows what was written last.
        if lines := re.sub(r".*\r(?=.)", "", text).strip("\r\n").splitlines():
            rest = [f"… and {plural(len(lines) - _MOST_LINES, 'line')}, which .stdout has"]
            shown = lines[:_MOST_LINES] + rest * (len(lines) > _MOST_LINES)
            parts.append("\n".join([f"[{ranks_label(ranks)}]", *shown]))
    return "\n".join(parts)


class SummaryTable(NamedTuple):
    """The first row is the header, and the columns in `right` are flush right."""

    rows: Sequence[Sequence[str]]
    right: Container[int]
    indent: str = ""


# Lines of prose, and tables. An empty line ends a paragraph.
Blocks = list[str | SummaryTable]


def _paragraphs(*paragraphs: Sequence[str | SummaryTable]) -> Blocks:
    return [block for each in paragraphs if any(each) for block in ("", *each)][1:]


def _aligned(table: SummaryTable) -> str:
    return textwrap.indent(columns(table.rows, table.right), table.indent)


def as_text(summary: Blocks) -> str:
    return "\n".join(wrapped(each) if isinstance(each, str) else _aligned(each) for each in summary)


def as_html(summary: Blocks, printed: str = "") -> str:
    """In a narrow window, sentences and the cells of tables break between words."""
    # A table of two columns fits any window as it is.
    blocks = (
        _aligned(each) if isinstance(each, SummaryTable) and len(each.rows[0]) < 3 else each
        for each in summary
    )
    page = [_PROSE.format(html.escape(printed + "\n"))] * bool(printed)
    for is_prose, run in itertools.groupby(blocks, lambda block: isinstance(block, str)):
        if is_prose:
            page.append(_PROSE.format(html.escape("\n".join(map(str, run)))))
        else:
            page += [_html_table(each) for each in run if isinstance(each, SummaryTable)]
    return "".join(page)


def _html_table(table: SummaryTable) -> str:
    rows = []
    for number, row in enumerate(table.rows):
        tag = "td" if number else "th"
        cells = (
            f'<{tag} style="padding:2px 4px; text-align:{"right" if n in table.right else "left"}">'
            f"{html.escape(cell).replace('_', '_<wbr>')}</{tag}>"
            for n, cell in enumerate(row)
        )
        rows.append(f"<tr>{''.join(cells)}</tr>")
    # MathJax would take a name between two dollar signs for a formula.
    start = '<table class="mathjax_ignore" style="margin:0; table-layout:auto">'
    return f"{start}{''.join(rows)}</table>"


def of_one(plan: Plan) -> Blocks:
    head = f"{plan._title}, from {ranks_label(plan.peak)}. Nothing was computed or sent."
    parts = [head, *plan.notes], [_peaks(plan)], [_verdict(plan)], [_work(plan)]
    return _paragraphs(*parts, _traffic(plan, plan._fullest))


def _peaks(plan: Plan) -> SummaryTable:
    cells = {r: (*peak.values(), sum(peak.values())) for r, peak in plan.peak.items()}
    groups = sorted(alike(cells).items(), key=lambda group: -group[0][-1])
    shown = sorted(groups[:_MOST_COLUMNS], key=lambda group: group[1])
    table = [(ranks_label(ranks), *map(bytes_label, sizes)) for sizes, ranks in shown]
    rows = list(zip(("At the peak", *MEMORY_KINDS, "total"), *table, strict=True))
    return SummaryTable(rows, range(1, 9), "  ")


def _verdict(plan: Plan) -> str:
    if plan._capacity is None:
        return ""
    rank = plan._fullest
    peak, room = plan.peak[rank], plan._capacity
    total, top = (
        sum(peak.values()),
        plan._outcomes[rank].steady or plan._result._breakdowns[rank].top,
    )
    if total <= room:
        text = f"It fits: the peak is {bytes_label(total)} of {bytes_label(room)}."
        text += f" That is tight, since {_TIGHTLY}." * (fit(plan) == "tight")
        only = f" Only {ranks_label(plan.peak)} {agree('were', plan.peak)} planned."
        return text + only * (len(plan.peak) < plan.world_size)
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


def fit(plan: Plan) -> str:
    if plan._capacity is None:
        return ""
    tight = sum(plan.peak[plan._fullest].values()) > _TIGHT * plan._capacity
    return "no" if not plan.fits else "tight" if tight else "yes"


def branch_lines(branches: Sequence[Branch], cell: str) -> list[str]:
    lines = []
    for file, line, outcome in branches[:_MOST_BRANCHES]:
        place = re.sub(r"^.*?/(site|dist)-packages/", "", line_label(file, line, cell))
        if place.endswith("("):  # A formatter has put the condition on the lines below.
            place += f"{linecache.getline(file, line + 1).strip()[:60]} …"
        lines.append(place + f"  ({'a size' if outcome == SIZE else outcome})" * bool(outcome))
    if rest := branches[_MOST_BRANCHES:]:
        lines.append(f"and {len(rest):,} more, which .branches has")
    return lines


def _with_prefix(number: float) -> tuple[str, str]:
    """Three digits, and their SI prefix."""
    number = float(f"{number:.3g}")
    power = sum(number >= 1000**power for power in range(1, 7))
    return f"{number / 1000**power:g}", ("", *"kMGTPE")[power]


def count_label(number: float) -> str:
    """As in 4.19M."""
    return "".join(_with_prefix(number))


def _flops_label(flops: float) -> str:
    return " ".join(_with_prefix(flops)) + "FLOP"


def _between(bounds: Sequence[float], label: Callable[[float], str]) -> str:
    return " to ".join(dict.fromkeys(map(label, bounds)))


def _work(plan: Plan) -> str:
    flops, batch, lines = plan.flops, steps.global_batch(plan), []
    if not any(flops.values()):
        return ""
    subject = "A step" if any(each.steps for each in plan._outcomes.values()) else "The code"
    each = _between([min(flops.values()), max(flops.values())], _flops_label)
    lines.append(f"{subject} takes {each} on a rank.")
    if batch:
        lines[0] += f" It handles {batch.size:,} {batch.unit}"
        split = f": {batch.rows:,} for each of {batch.copies:,} data-parallel copies of the model"
        lines[0] += split * (batch.copies > 1) + "."
        sizes = {each.work.rows for each in plan._outcomes.values()} - {0, batch.rows}
        if sizes and batch.copies == plan.world_size:
            others = " and ".join(f"{size:,}" for size in sorted(sizes))
            lines[0] += f" That takes all batches to be alike, but other ranks have {others}."
    if not (estimate := steps.estimate(plan)):
        return "\n".join([*lines, _NO_SPEED])
    rate = ""
    if batch and plan.throughput:
        own = _between([bound / plan.world_size for bound in plan.throughput], count_label)
        rate = f" That is {_between(plan.throughput, count_label)} {batch.unit}/s, or {own} a rank."
    time = _between([estimate.least, estimate.most], duration_label)
    overlap = ", from full overlap to none" * (estimate.least < estimate.most)
    lines.append(f"Estimate: {subject.lower()} takes {time}{overlap}.{rate}")
    lines.append(f"  computing  {duration_label(estimate.compute)}, {_assumed([plan])}")
    lines += [f"  traffic    {duration_label(estimate.traffic)}"] * bool(plan._network)
    if pipeline := steps.pipeline(plan):
        lines.append(
            f"  bubble     {1 - 1 / pipeline.stretch:.0%} of the step, with {pipeline.stages} "
            f"stages on {pipeline.ranks} ranks and {pipeline.microbatches} microbatch"
            + "es"
            * (pipeline.microbatches > 1)
        )
    return "\n".join(lines + [_NO_LINK] * (bool(plan.calls) and not plan._network))


def _assumed(plans: Sequence[Plan]) -> str:
    said: dict[str, None] = {}
    for plan in plans:
        assert plan._speed
        name, peaks, efficiency = plan._speed
        flops = plan._outcomes[max(plan.flops, key=plan.flops.__getitem__)].work.flops
        times = {key: count / peaks[key] for key, count in flops.items()}
        used = [key for key, time in times.items() if time > 0.05 * sum(times.values())]
        rates = (
            f"{peaks[k] / 1e12:,.4g} TFLOP/s" + f" in {PRECISIONS[k]}" * bool(name) for k in used
        )
        peak = " and ".join(dict.fromkeys(rates)) or "its peak"
        whose = f"the {name}'s " * bool(name)
        said[f"at an assumed {efficiency:.0%} of {whose}{peak}"] = None
    return "; ".join(said)


def _traffic(plan: Plan, rank: int) -> Blocks:
    stepped, network = bool(plan._outcomes[rank].steps), plan._network
    span = "in one step" if stepped else "in all"
    if not (rows := traffic_rows(plan, rank)):
        return [f"Rank {rank} makes no calls{' in one step' * stepped}."]
    table = [("mesh_dim", "op", "p", "calls", "on the wire", "time", "link")]
    for row in rows:
        what = row["mesh_dim"] or NO_MESH, row["op"], f"{row['group_size']:,}", f"{row['calls']:,}"
        cost = bytes_label(row["wire_bytes"]), duration_label(row["seconds"] or 0)
        table.append((*what, *cost, row["link"]))
    shown = SummaryTable([row if network else row[:5] for row in table], range(2, 6), "  ")
    lines: Blocks = [f"Traffic of rank {rank} {span}:", shown]
    if network:
        times = by_dimension(plan, rank, "seconds").most_common()
        each = ", ".join(f"{name} {duration_label(seconds)}" for name, seconds in times)
        used = {(network.spans(call), network.link(call)) for call in step_calls(plan, rank)}
        lines += [f"Time by mesh dimension: {each}.", _ESTIMATE]
        lines += [_BOTH_WAYS] * ({"send", "recv"} <= {row["op"] for row in rows})
        lines += [
            f"{'Between machines' if spans else 'Inside a machine'}: {link}."
            for spans, link in sorted(used)
        ]
        lines.append("For a whole tensor of n bytes on p ranks, a call takes:")
        lines += sorted({f"  {row['op']}: {row['formula']}" for row in rows})
    return lines


def labels(plans: Sequence[Plan], width: int | None = None) -> list[str]:
    """Plans with no name are numbered, if their code differs. Names are shortened to fit."""
    codes = list(dict.fromkeys(plan._result._code for plan in plans))
    names = [
        plan.name or f"plan {codes.index(plan._result._code) + 1}" * (len(codes) > 1)
        for plan in plans
    ]
    sizes = [plural(plan.world_size, "rank") for plan in plans]
    if width:
        names = [
            shorten(name, width - 2 - len(size)) for name, size in zip(names, sizes, strict=True)
        ]
    return [", ".join(filter(None, pair)) for pair in zip(names, sizes, strict=True)]


def ranked(plans: Sequence[Plan], width: int | None = None) -> list[tuple[Plan, str]]:
    """With their labels. If all have a throughput, the fastest of those that fit comes first."""
    pairs = list(zip(plans, labels(plans, width), strict=True))
    if comparable(plans):
        pairs.sort(key=lambda pair: (pair[0].fits is False, -_middle(pair[0])))
    return pairs


def comparable(plans: Sequence[Plan]) -> bool:
    return all(plan.throughput for plan in plans) and len({not p.tokens for p in plans}) == 1


def _middle(plan: Plan) -> float:
    """The throughput at the middle of the range of times."""
    return harmonic_mean(plan.throughput or [0])


def _table(rows: list[list[str]], left: Container[str]) -> SummaryTable:
    """Without its empty columns."""
    kept = [column for column in zip(*rows, strict=True) if any(column[1:])]
    right = [n for n, column in enumerate(kept) if column[0] not in left]
    return SummaryTable(list(zip(*kept, strict=True)), right)


def _batch_label(plan: Plan) -> str:
    batch = steps.global_batch(plan)
    return f"{count_label(batch.size)} {batch.unit}" if batch else ""


def _choice(pairs: list[tuple[Plan, str]]) -> Blocks:
    plans = [plan for plan, _ in pairs]
    unit = "tokens" if plans[0].tokens else "samples"
    table = [["Estimate", "fits", "time of a step", f"{unit}/s", "for a rank"]]
    for plan, label in pairs:
        rate = plan.throughput or ()
        time = _between(plan.step_seconds or (), duration_label)
        own = _between([bound / plan.world_size for bound in rate], count_label)
        table.append([label, fit(plan), time, _between(rate, count_label), own])
    head = "None of these fits."
    if fitting := [pair for pair in pairs if pair[0].fits is not False]:
        (best, name), *rest = fitting
        head = f"The fastest{' that fits' * bool(best.fits)} is {name}, by this estimate."
        if rest and (rest[0][0].throughput or (0, 0))[1] >= (best.throughput or (0, 0))[0]:
            head += f" Its range overlaps that of {rest[0][1]}, so measure both."
    note = f"Each range runs from full overlap of traffic and computing to none, {_assumed(plans)}."
    note += f" {_NO_LINK}" * any(plan.calls and not plan._network for plan in plans)
    return _paragraphs([head], [_table(table, ("Estimate", "fits"))], [note])


def of_several(plans: Sequence[Plan]) -> Blocks:
    pairs = ranked(plans)
    table = [["Plan", "peak", "fits", "on the wire", "traffic", "in a step", "most of the peak"]]
    for plan, label in pairs:
        rank, peak = plan._fullest, Counter(plan.peak[plan._fullest])
        ((kind, size),), total = peak.most_common(1), peak.total()
        sent, time = (by_dimension(plan, rank, key).total() for key in ("wire_bytes", "seconds"))
        traffic = bytes_label(sent), duration_label(time) if plan._network else ""
        most = f"{kind} ({size / total:.0%})" if total else ""
        table.append([label, bytes_label(total), fit(plan), *traffic, _batch_label(plan), most])
    notes = []
    if sizes := sorted({plan._capacity for plan in plans if plan._capacity}):
        notes.append(f"A device has {' or '.join(map(bytes_label, sizes))}.")
        tight = f" Tight is over {_TIGHT:.0%} of that, and {_TIGHTLY}."
        notes[0] += tight * any(fit(plan) == "tight" for plan in plans)
    planned = dict.fromkeys(f"{ranks_label(plan.peak)} of {plan.world_size:,}" for plan in plans)
    notes.append(f"Each row has the fullest planned rank. Planned were {'; '.join(planned)}.")
    if not comparable(plans):
        notes += [_ESTIMATE] * any(plan._network for plan in plans)
        if not all(plan._speed for plan in plans):
            notes += [_NO_SPEED] * any(map(_batch_label, plans))
        else:
            notes.append("The plans are not ordered, since not all count tokens, or all samples.")
    notes += dict.fromkeys(note for plan in plans for note in plan.notes)
    choice = _choice(pairs) if comparable(plans) else []
    return _paragraphs(choice, [_table(table, ("Plan", "fits", "most of the peak"))], notes)
