"""The table of a lab's ranks."""

from collections.abc import Container, Mapping, Sequence

import jinja2

from rankbook._core.protocol import Vitals
from rankbook._core.text import bytes_label, columns
from rankbook._plot.theme import rank_colour

_HEADER = ["rank", "machine", "device", "pid", "state", "memory", "groups"]
_HTML = jinja2.Environment(autoescape=True).from_string(
    """<div>{{ title }}</div><table style="margin:4px 0"><tr>
{%- for name in header %}<td style="text-align:left"><b>{{ name }}</b></td>{% endfor %}</tr>
{%- for colour, row in rows %}<tr>{% for value in row %}<td style="text-align:left
{%- if loop.first %};border-left:4px solid {{ colour }}{% endif %}">{{ value }}</td>
{%- endfor %}</tr>{% endfor %}</table>"""
)


def roster(
    title: str, devices: Sequence[str], vitals: Mapping[int, Vitals], alive: Container[int]
) -> dict[str, str]:
    """As HTML and as text, by MIME type."""
    rows = []
    for rank, device in enumerate(devices):
        if (own := vitals.get(rank)) is None:
            rows.append([str(rank), "", device, "", "silent" if rank in alive else "dead", "", ""])
            continue
        groups = [g.name if g.name == "default" else str(list(g.members)) for g in own.groups]
        state = "busy" if own.busy else "idle"
        facts = own.machine, device, str(own.pid), state, bytes_label(own.memory)
        rows.append([str(rank), *facts, ", ".join(groups)])
    coloured = [(rank_colour(rank), row) for rank, row in enumerate(rows)]
    return {
        "text/html": _HTML.render(title=title, header=_HEADER, rows=coloured),
        "text/plain": f"{title}\n{columns([_HEADER, *rows])}",
    }
