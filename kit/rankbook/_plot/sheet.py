"""A drawing surface of coloured cells and text, in pixels from its top left corner.

Its figure has two traces: a bar for each cell, and all other text. However many tensors there are,
that keeps it small, and a selector has only two traces to swap.
"""

from typing import Any, NamedTuple

from rankbook._plot import captions
from rankbook._plot.captions import coloured, escape, shorten
from rankbook._plot.layout import LINE, MARGIN, WIDTH
from rankbook._plot.theme import INK, MUTED, Figure, figure

COMBINED = "#3d4451"
UNKNOWN = "#eceef1"
NONFINITE = "#c4001d"
_TITLE_HEIGHT = 40
_TEXT_LINE = 18
_CHOICE_HEIGHT, _CHOICES_IN_VIEW = 35, 6

Trace = dict[str, Any]


class Tile(NamedTuple):
    colour: str
    text: str
    hover: str


class Sheet:
    """`height` is where the next line goes."""

    def __init__(self) -> None:
        self.cells: list[tuple[int, int, int, int, str, str, str]] = []
        self.labels: list[tuple[int, int, str]] = []
        self.height = 0

    def cell(self, left: int, top: int, width: int, height: int, cell: Tile) -> None:
        """The size includes the gap to its neighbours."""
        gap = 2 if height >= LINE else 1
        self.cells.append((left + (width - gap) // 2, top + 1, width - gap, height - gap, *cell))

    def label(self, left: int, top: int, markup: str) -> None:
        if markup:
            self.labels.append((left, top + LINE // 2, markup))

    def line(self, *labels: tuple[int, str]) -> None:
        """A line of labels, each given with its left edge."""
        for left, markup in labels:
            self.label(left, self.height, markup)
        self.height += _TEXT_LINE

    def write(self, text: str, colour: str = MUTED) -> None:
        """A paragraph of plain text."""
        for line in captions.wrap(text):
            self.line((MARGIN, coloured(line, colour)))

    def traces(self) -> list[Trace]:
        """The parts of the two traces that differ from sheet to sheet."""
        x, base, width, y, colour, text, hover = transposed(self.cells, 7)
        label_x, label_y, label = transposed(self.labels, 3)
        cells = {"x": x, "base": base, "y": y, "text": text, "hovertext": hover}
        cells["width"] = width[0] if len(set(width)) == 1 else width
        return [
            {**cells, "marker": {"color": colour}},
            {"x": label_x, "y": label_y, "text": label},
        ]


def sheet_figure(title: str, sheets: dict[str, Sheet]) -> Figure:
    """A figure of the first sheet, with a selector if there are more."""
    pages = {name: sheet.traces() for name, sheet in sheets.items()}
    cells, labels = next(iter(pages.values()))
    height = max(sheet.height for sheet in sheets.values()) + 12
    top = _TITLE_HEIGHT
    if len(pages) > 1:
        top += 40
        # The open selector ends with the figure, and scrolls for the rest.
        height = max(height, _CHOICE_HEIGHT * min(len(pages), _CHOICES_IN_VIEW) + 12)
    axis = {"visible": False, "fixedrange": True}
    return figure(
        [
            {
                "type": "bar",
                "hoverinfo": "text",
                "textposition": "inside",
                "insidetextanchor": "middle",
                "textangle": 0,
                "textfont": {"size": 11},
                **cells,
            },
            {
                "type": "scatter",
                "mode": "text",
                "hoverinfo": "skip",
                "textposition": "middle right",
                **labels,
            },
        ],
        title=captions.title(escape(shorten(title, 85)), MARGIN),
        width=WIDTH,
        height=height + top,
        margin={"l": 0, "r": 0, "t": top, "b": 0},
        xaxis={**axis, "range": [0, WIDTH]},
        yaxis={**axis, "range": [height, 0]},
        showlegend=False,
        modebar={"remove": ["select", "lasso"]},
        hovermode="closest",
        hoverlabel={"bgcolor": "white", "font": {"color": INK}, "align": "left"},
        updatemenus=[_selector(pages)] if len(pages) > 1 else [],
    )


def restyles(pages: list[list[Trace]]) -> list[dict[str, list[Any]]]:
    """For each page, the argument of plotly's `restyle` that turns any other page into it."""

    def flatten(trace: Trace) -> Trace:
        marker = {f"marker.{key}": value for key, value in trace.get("marker", {}).items()}
        return {key: value for key, value in trace.items() if key != "marker"} | marker

    flat = [[flatten(trace) for trace in page] for page in pages]
    keys = dict.fromkeys(key for trace in flat[0] for key in trace)
    updates = [{key: [trace.get(key) for trace in page] for key in keys} for page in flat]
    # What all pages share is left out, which halves a saved figure.
    varying = [key for key in keys if any(update[key] != updates[0][key] for update in updates)]
    return [{key: update[key] for key in varying} for update in updates]


def transposed(rows: list[Any], width: int) -> list[Any]:
    return [[row[n] for row in rows] for n in range(width)]


def _selector(pages: dict[str, list[Trace]]) -> dict[str, Any]:
    buttons = [
        {"label": escape(shorten(name, 90)), "method": "restyle", "args": [update]}
        for name, update in zip(pages, restyles(list(pages.values())), strict=True)
    ]
    position = {"x": MARGIN / WIDTH, "xanchor": "left", "y": 1, "yanchor": "bottom"}
    return {"buttons": buttons, "bgcolor": "white", "pad": {"b": 4}, **position}
