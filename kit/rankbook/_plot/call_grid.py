"""A failed cell as a grid of ranks by calls, marking where the ranks differ."""

from dataclasses import dataclass

import jinja2

from rankbook._core.records import Call, CellResult, SequenceNumber
from rankbook._core.text import (
    alike,
    call_label,
    columns,
    group_label,
    line_label,
    module_label,
    op_label,
    ranks_label,
)
from rankbook._plot.theme import MUTED, rank_colour

MAX_COLUMNS, MAX_ROWS, TEXT_WIDTH = 8, 16, 100

_HTML = jinja2.Environment(autoescape=True).from_string(
    """<table style="border-collapse:separate;border-spacing:3px;table-layout:auto;
font:12px monospace;margin:4px 0">
{%- for label, colour, boxes, ending in rows %}<tr style="background:none">
<td style="text-align:left;padding:3px 8px;white-space:nowrap;border-left:4px solid {{ colour }}">
<b>{{ label }}</b></td>
{%- if earlier %}<td style="opacity:.6">…</td>{% endif %}
{%- for box in boxes %}<td title="{{ box.hover }}" style="text-align:center;padding:3px 8px;
border-radius:3px;{{ styles[box.mark] if box.text }}">{{ box.text }}</td>{% endfor -%}
<td style="text-align:left;padding:3px 8px;white-space:nowrap;opacity:.75">{{ ending }}</td></tr>
{%- endfor %}</table>"""
)
_STYLES = {
    "": "background:rgba(128,128,128,.15)",
    "here": "background:rgba(213,94,0,.2);border:1.5px solid #d55e00;font-weight:bold",
    "missing": "border:1.5px dashed #d55e00",
}


@dataclass(frozen=True)
class _Box:
    text: str = ""
    mark: str = ""
    hover: str = ""


def _brief(call: Call, roomy: bool) -> str:
    return " ".join(filter(None, [op_label(call) if roomy else call.op, module_label(call)]))


def call_grid(result: CellResult) -> dict[str, str] | None:
    """As HTML and as text, by MIME type. None if the cell made no call."""
    calls = {(call.rank, call._sequence): call for call in [*result.calls, *result._marked]}
    if not calls:
        return None
    first: dict[SequenceNumber, Call] = {}
    for call in sorted(calls.values(), key=lambda call: call.start):
        first.setdefault(call._sequence, call)
    marked = {call._sequence for call in result._marked}
    order = [sequence for sequence in first if sequence not in marked] + [
        s for s in first if s in marked
    ]
    sequences = order[-MAX_COLUMNS:]

    def box(rank: int, sequence: SequenceNumber) -> _Box:
        if call := calls.get((rank, sequence)):
            place = line_label(call.file, call.line, result._file)
            hover = f"{call_label(call)}\n{group_label(call)}\n{place}"
            if sequence in marked:
                return _Box(_brief(call, len(marked) < 3), "here", hover)
            return _Box(call.op, "", hover)
        if rank not in first[sequence]._parties:
            return _Box()
        mark = "missing" if sequence in marked else ""
        if result._endings[rank] in ("died", "no record"):
            return _Box("no record", mark, "A dead rank's last calls may be missing.")
        return _Box("no call", mark) if mark else _Box()

    boxes = {rank: tuple(box(rank, sequence) for sequence in sequences) for rank in result._endings}
    grouped = alike({rank: (boxes[rank], ending) for rank, ending in result._endings.items()})
    rows = [(ranks_label(r), rank_colour(r[0]), own, end) for (own, end), r in grouped.items()]
    if len(rows) > MAX_ROWS:
        rest = sum(map(len, [*grouped.values()][MAX_ROWS - 1 :]))
        rows[MAX_ROWS - 1 :] = [(f"{rest:,} more", MUTED, (_Box(),) * len(sequences), "")]
    earlier = len(order) > len(sequences)
    # It loses its oldest calls until it fits a terminal, since the last ones matter most.
    skip = 0
    for skip in range(max(len(sequences) - len(marked), 0) + bool(marked)):
        cut = "…" * (earlier or skip > 0)
        lines = [
            [label, *cut, *(f"[{b.text}]" if b.mark else b.text for b in own[skip:]), ending]
            for label, _, own, ending in rows
        ]
        if max(map(len, (text := columns(lines)).splitlines())) <= TEXT_WIDTH:
            break
    # In HTML a long label wraps, which leaves room for two calls before it.
    skip = max(min(skip, len(sequences) - len(marked) - 2), 0)
    rows = [(label, colour, own[skip:], ending) for label, colour, own, ending in rows]
    return {
        "text/html": _HTML.render(rows=rows, earlier=earlier or skip, styles=_STYLES),
        "text/plain": text,
    }
