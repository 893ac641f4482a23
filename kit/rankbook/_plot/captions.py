"""Text set around a plot.

Functions take markup, in which a user's text has been through `escape`, unless they say otherwise.
Offsets are in pixels, so that a figure's height does not move them.
"""

import html
import textwrap
from collections.abc import Collection, Sequence
from typing import Any

from rankbook._core.text import columns, file_label, line_label
from rankbook._plot.theme import MUTED, Figure, figure, rank_colour

LINE_HEIGHT = 15
TEXT_COLUMNS = 115
MONOSPACE = {"family": "ui-monospace, Menlo, Consolas, monospace", "size": 11}
UNWATCHED = [
    "The watcher is off, so no calls were recorded.",
    "Start the lab without watch=False, and check that it does not say that a feature is off.",
]


def escape(text: str) -> str:
    """Plotly reads tags in a label, and hands what lies between dollar signs to MathJax."""
    return html.escape(text, quote=False).replace("$", "&#36;")


def shorten(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"


def place(file: str, line: int, cell: str, width: int) -> str:
    """A line's label as plain text. Its folder is the first thing to go."""
    label, folder = line_label(file, line, cell), file_label(file).rpartition("/")[0]
    return shorten(label if len(label) <= width else label.removeprefix(f"{folder}/"), width)


def coloured(text: str, colour: str) -> str:
    return f"<span style='color:{colour}'>{text}</span>" if text else ""


def muted(text: str) -> str:
    return coloured(text, MUTED)


def bold(text: str) -> str:
    return f"<b>{text}</b>" if text else ""


def rank_key(rank: int) -> str:
    return f"{coloured('■', rank_colour(rank))} rank {rank}"


def wrap(text: str) -> list[str]:
    """Plain text as lines that fit a figure."""
    return [
        escape(line) for line in textwrap.wrap(text, TEXT_COLUMNS, max_lines=4, placeholder="…")
    ]


def title(text: str, left: int = 12) -> dict[str, Any]:
    place = {"xref": "container", "x": 0, "yref": "container", "y": 1, "yanchor": "top"}
    return {"text": text, "font": {"size": 15}, "pad": {"l": left, "t": 14}, **place}


def caption(text: str, *, y: float, dy: int = 0, dx: int = 0, **style: Any) -> dict[str, Any]:
    """Left-aligned text whose top lies `dy` pixels above the height `y` of the plotting area."""
    place = {"xref": "paper", "x": 0, "xanchor": "left", "xshift": dx}
    place |= {"yref": "paper", "y": y, "yanchor": "top", "yshift": dy}
    return {"text": text, "showarrow": False, "align": "left", **place, **style}


def announce(drawn: Figure, text: str, colour: str = MUTED) -> Figure:
    """Put a line of plain text under a finished figure's title."""
    layout = drawn.layout
    top = layout.margin.t
    layout.update(height=layout.height + 22, margin={"t": top + 22})
    words = coloured(escape(shorten(text, TEXT_COLUMNS)), colour)
    drawn.add_annotation(caption(words, y=1, dy=top - 14, dx=14 - layout.margin.l))
    return drawn


def table(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> list[str]:
    """Rows of plain text as aligned lines for `footer`. The first row is the header."""
    header, *body = map(escape, columns(rows, right).split("\n"))
    return [bold(header), *body]


def footer(lines: Sequence[str], *, dy: int, dx: int) -> dict[str, Any]:
    return caption("<br>".join(lines), y=0, dy=dy, dx=dx, font=MONOSPACE)


def notice(heading: str, lines: Sequence[str], **style: Any) -> Figure:
    """A figure with nothing to plot."""
    return figure(
        [],
        title=title(heading),
        height=56 + LINE_HEIGHT * len(lines),
        margin={"l": 12, "r": 12, "t": 38, "b": 0},
        xaxis={"visible": False},
        yaxis={"visible": False},
        annotations=[caption("<br>".join(lines), y=1, **style)] if lines else [],
    )
