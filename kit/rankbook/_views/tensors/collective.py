"""Before and after for each collective of a cell."""

from __future__ import annotations

from dataclasses import replace

from rankbook._core.ops import OPS
from rankbook._core.records import Call
from rankbook._core.text import call_label, group_label, line_label, plural
from rankbook._diagnose.schedule import is_message, rounds
from rankbook._plot.captions import UNWATCHED, notice, wrap
from rankbook._plot.layout import Column, Index, TableEntry
from rankbook._plot.numbers import full_number
from rankbook._plot.panel import MAX_CELLS, Panel, add_panel
from rankbook._plot.sheet import UNKNOWN, Sheet, sheet_figure
from rankbook._plot.theme import Figure, rank_colour
from rankbook._views.tensors.collective_origin import Buffers, Origins

# Up to this many calls stand one below another, where a saved picture shows them all.
_STACKED_CALLS = 3
_STACKED_HEIGHT = 1100
_MAX_CALLS = 100
_FIGURE_CELLS = 8000
_MIN_CELLS = 256

# The calls, from all ranks, that one panel draws.
Step = list[Call]


def collective_figure(calls: list[Call], *, dim: int | None = None, watched: bool = True) -> Figure:
    """Draws all ranks' calls. With `dim`, lists of parts are drawn joined along it."""
    steps = _steps([call for call in calls if call.op != "new_group"])
    if not steps:
        return notice(
            "Nothing to draw",
            ["The cell made no collective, send or recv."] if watched else UNWATCHED,
        )
    noun = "step" if any(map(is_message, calls)) else "call"
    title = plural(len(steps), noun)
    numbered = [(n, step) for n, step in enumerate(steps, 1) if _recorded(step)][:_MAX_CALLS]
    if not numbered:
        reason = (
            f"No tensors were recorded for {title}. Run the cell with %%px --show, which keeps "
            "those of each rank's first calls."
        )
        return notice("Nothing to draw", wrap(reason))
    budget = min(MAX_CELLS, max(_MIN_CELLS, _FIGURE_CELLS // len(numbered)))

    if len(numbered) <= _STACKED_CALLS:
        sheet = Sheet()
        for _, step in numbered:
            panel = _panel(step, dim)
            add_panel(sheet, panel, budget, heading=len(steps) > 1)
        if len(numbered) == 1 or sheet.height <= _STACKED_HEIGHT:
            sheet.write(_left_out(len(numbered), len(steps), noun))
            return sheet_figure(title if len(steps) > 1 else panel.heading, {"": sheet})

    sheets: dict[str, Sheet] = {}
    for n, step in numbered:
        panel = _panel(step, dim)
        sheet = sheets[f"{n}. {panel.heading}"] = Sheet()
        add_panel(sheet, panel, budget)
        if sum(len(sheet.cells) for sheet in sheets.values()) > _FIGURE_CELLS:
            break
    for sheet in sheets.values():
        sheet.write(_left_out(len(sheets), len(steps), noun))
    return sheet_figure(title, sheets)


def _left_out(drawn: int, made: int, noun: str) -> str:
    if drawn == made:
        return ""
    return f"Showing {drawn:,} of {made:,} {noun}s. To see a later one, give it a cell of its own."


def _recorded(step: Step) -> bool:
    return any(call.before or call.after or call.op == "barrier" for call in step)


def _steps(calls: list[Call]) -> list[Step]:
    """Each collective alone, and the messages of a step together, in program order."""
    steps = []
    for step in rounds(calls):
        steps += [met for met in step if not is_message(met[0])]
        if messages := [call for met in step for call in met if is_message(call)]:
            steps.append(messages)
    return steps


def _panel(step: Step, dim: int | None) -> Panel:
    first = min(step, key=lambda call: (call.rank, call.seq))
    lines = sorted({(call.file, call.line) for call in step if call.line})
    places = [line_label(file, line, file if file.startswith("<") else "") for file, line in lines]
    # An all_to_all's splits differ from rank to rank, and the colours show them.
    panel = Panel([], call_label(replace(first, splits=None, _splits=None)), "   ·   ".join(places))
    if is_message(first):
        routes = sorted({_route(call) for call in step}, key=lambda route: (len(route), route))
        panel.heading = f"send and recv: {', '.join(routes)}"
    elif first.group != "default":
        panel.heading += f" in {group_label(first)}"
    if all(call.op == "barrier" for call in step):
        panel.columns = _barrier_columns(step)
        return panel

    op = OPS.get("send/recv" if is_message(first) else first.op)
    if op and first.root is not None:
        panel.roles[first.root] = op.root
    inputs = {call: Buffers(call.before, dim) for call in step}
    before, in_flight, after = (dict[int, TableEntry]() for _ in range(3))
    for call in step:
        if call.op != "recv":
            before[call.rank] = _input(call, inputs[call])
        if call.op == "send":
            continue
        if call._shown.in_flight:
            in_flight[call.rank] = _undefined(Buffers([*call._shown.in_flight], dim))
        outputs = Buffers(call.after, dim)
        if call.op == "reduce" and call.rank != call.root and call.after:
            after[call.rank] = _undefined(outputs, note="scratch")
        else:
            senders = {
                c.rank: (c, inputs[c]) for c in step if c._sequence == call._sequence and c.before
            }
            describe = Origins(op, call, outputs, senders).describe
            after[call.rank] = TableEntry(outputs.shown, describe, _output_note(call))

    titles = ("sent", "received") if is_message(first) else ("before", "after")
    panel.columns = [Column(titles[0], before), Column(titles[1], after)]
    if in_flight:
        panel.columns.insert(1, Column("in flight: undefined", in_flight, undefined=True))
        panel.notes.append(
            "Until wait() returns, the output is undefined: old values, new ones or a mix."
        )
    if first.op == "reduce" and len(step) > 1:
        panel.notes.append(
            f"Only rank {first.root} holds the result. The other ranks' buffers are scratch, and "
            "may have been overwritten."
        )
    return panel


def _route(call: Call) -> str:
    peer = "any" if call.peer is None else call.peer
    return f"{call.rank}→{peer}" if call.op == "send" else f"{peer}→{call.rank}"


def _input(call: Call, buffers: Buffers) -> TableEntry:
    def describe(k: int, index: Index) -> tuple[str, str]:
        value = full_number(buffers.value(k, index))
        return rank_colour(call.rank), f"input{buffers.name(k, index)} = {value}"

    if buffers.shown:
        note = f"to rank {call.peer}" if call.op == "send" else ""
    else:
        note = "no input" if call.after else "not recorded"
    return TableEntry(buffers.shown, describe, note)


def _undefined(buffers: Buffers, note: str = "") -> TableEntry:
    def describe(k: int, index: Index) -> tuple[str, str]:
        return UNKNOWN, f"undefined; it held {full_number(buffers.value(k, index))}"

    return TableEntry(buffers.shown, describe, note)


def _output_note(call: Call) -> str:
    if call.after:
        return f"from rank {call.peer}" if call.op == "recv" and call.peer is not None else ""
    if call.op == "gather" and call.rank != call.root:
        return "no output"
    if call._shown.in_flight:
        return "no wait() in this cell"
    return "did not complete" if call.end is None else "not recorded"


def _barrier_columns(step: Step) -> list[Column]:
    first = min(call.start for call in step)

    def entry(time: float | None) -> TableEntry:
        return TableEntry(
            note="still waiting" if time is None else f"at {(time - first) * 1e3:,.2f} ms"
        )

    return [
        Column("arrived", {call.rank: entry(call.start) for call in step}),
        Column("left", {call.rank: entry(call.end) for call in step}),
    ]
