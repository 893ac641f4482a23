"""The look that every figure shares."""

import html
import json
import os
import sys
from functools import cache
from typing import Any, ClassVar

import plotly.graph_objects as go

from rankbook._plot.display import unattended

PLOTLY_MIME = "application/vnd.plotly.v1+json"
CONFIG = {"displaylogo": False, "showSendToCloud": False}
INK = "#24292f"
MUTED = "#6e7781"
GRID = "#e4e7eb"

# Okabe and Ito's colour-blind-safe set, then Paul Tol's muted one. Grey comes late, since figures
# also use it for what is undefined or waiting.
_COLOURS = (
    *("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#b8a900", "#332288"),
    *("#882255", "#ddcc77", "#117733", "#555555", "#88ccee", "#cc6677", "#44aa99", "#aa4499"),
)


def rank_colour(rank: int) -> str:
    return _COLOURS[rank % len(_COLOURS)]


@cache
def tint(colour: str, strength: float) -> str:
    """`colour` thinned with white; a strength of 1 leaves it as it is."""
    channels = bytes.fromhex(colour[1:])
    return "#" + bytes(round(255 - (255 - channel) * strength) for channel in channels).hex()


class Figure(go.Figure):  # type: ignore[misc]
    """A plotly figure that displays as its data alone, with no upload button."""

    _script_sent: ClassVar[bool] = False

    def _repr_mimebundle_(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        bundle = {
            PLOTLY_MIME: {**json.loads(self.to_json()), "config": CONFIG},
            "text/plain": f"<Figure: {self.layout.title.text or 'untitled'}>",
        }
        # On these two, plotly itself falls back to HTML and a script from its CDN.
        if "google.colab" in sys.modules or "KAGGLE_KERNEL_RUN_TYPE" in os.environ:
            page = html.escape(self.to_html(config=CONFIG, include_plotlyjs="cdn"))
            style = f"width:100%; height:{(self.layout.height or 450) + 20}px; border:0"
            bundle["text/html"] = f'<iframe style="{style}" srcdoc="{page}"></iframe>'
        return bundle

    def _output(self) -> dict[str, Any]:
        """The bundle for a cell. With no front end to take a picture, an export needs HTML."""
        bundle = self._repr_mimebundle_()
        if unattended() and PLOTLY_MIME in bundle and "text/html" not in bundle:
            first, Figure._script_sent = not Figure._script_sent, True
            bundle["text/html"] = self.to_html(
                config=CONFIG, include_plotlyjs=first, full_html=False
            )
        return bundle

    def _ipython_display_(self) -> None:
        from IPython.display import display

        display(self._output(), raw=True)


def figure(data: list[dict[str, Any]], **layout: Any) -> Figure:
    """A figure on its own white card, so that it reads the same in a light and a dark theme."""
    base = {
        # Plotly's default template would add 7 KB to every saved figure.
        "template": {"layout": {"xaxis": {"gridcolor": GRID}, "yaxis": {"gridcolor": GRID}}},
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
        "font": {"color": INK, "size": 12, "family": "system-ui, sans-serif"},
    }
    return Figure(data=data, layout=base | layout)
