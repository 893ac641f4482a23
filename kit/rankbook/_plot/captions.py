"""Text set around a plot.

Functions take markup, in which a user's text has been through `escape`, unless they say otherwise.
Offsets are in pixels, so that a figure's height does not move them.
"""

import html
import re
import textwrap
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from rankbook._core.text import columns, file_label, line_label
from rankbook._plot.theme import MUTED, Figure, figure, rank_colour

LINE_HEIGHT = 15
TEXT_COLUMNS = 115
# What fits beside JupyterLab's file browser in a window of 800 pixels: of prose, and of a table.
NARROW_TEXT, NARROW_TABLE = 55, 52
HEADLINE_HEIGHT = 16
# Bold letters are this much wider.
_BOLD = 1.2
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


def plain(markup: str) -> str:
    return html.unescape(re.sub("<[^>]*>", "", markup))


def flow(markup: str, width: int = NARROW_TEXT) -> list[str]:
    """As lines that fit a narrow window, since plotly wraps nothing."""
    lines, used, heavy = list[str](), 0.0, False
    for word in re.findall(r"(?:<[^>]*>|[^ <])+", markup):
        heavy = "<b>" in word or heavy
        size = (1 + len(plain(word))) * (_BOLD if heavy else 1)
        heavy &= "</b>" not in word
        if lines and (used := used + size) <= width + 1:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
            used = size
    return lines


def remarks(texts: Sequence[str]) -> list[str]:
    """Sentences of plain text, as lines for `footer`."""
    return [muted(line) for text in texts for line in flow(escape(text), NARROW_TABLE)]


def legend(colours: Mapping[str, str]) -> list[str]:
    """Plain names as lines. plotly's own legend would wrap over the text above it."""
    keys = [
        f"{coloured('■', colour)} {escape(name)}".replace("> ", ">\xa0") + "\xa0"
        for name, colour in ((n.replace(" ", "\xa0"), c) for n, c in colours.items())
    ]
    return [line.replace("\xa0", " ") for line in flow(" ".join(keys))]


def title(text: str, left: int = 12) -> dict[str, Any]:
    place = {"xref": "container", "x": 0, "yref": "container", "y": 1, "yanchor": "top"}
    return {"text": text, "font": {"size": 15}, "pad": {"l": left, "t": 14}, **place}


def fit_title(drawn: Figure) -> Figure:
    """Shrink a long title to fit a narrow window."""
    length = len(plain(drawn.layout.title.text))
    drawn.layout.title.font.size = max(min(15, 11.5 * NARROW_TEXT / max(length, 1)), 9)
    return drawn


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


def narrow_table(
    rows: Sequence[Sequence[str]], right: Collection[int], loose: Sequence[int], width: int
) -> list[str]:
    """As `table`. While it is too wide, the next `loose` column moves to a line above its rows."""
    moved: list[int] = []
    for column in [*loose, None]:
        kept = [n for n in range(len(rows[0])) if n not in moved]
        flush = [place for place, n in enumerate(kept) if n in right]
        lines = table([[row[n] for n in kept] for row in rows], flush)
        if column is None or max(len(plain(line)) for line in lines) <= width:
            break
        moved.append(column)
    under: dict[str, list[str]] = defaultdict(list)
    for row, line in zip(rows[1:], lines[1:], strict=True):
        under[", ".join(filter(None, (row[n] for n in sorted(moved))))].append(line)
    found = lines[:1]
    for heading, own in under.items():
        found += [muted(escape(shorten(heading, width)))] * bool(heading) + own
    return found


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
