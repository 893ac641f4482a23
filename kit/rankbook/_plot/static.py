"""Pictures of a saved notebook's figures, for viewers that run no JavaScript, such as GitHub."""

import asyncio
import base64
import io
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rankbook._plot.theme import PLOTLY_MIME

WIDTH = 900
HEIGHT = 450
NO_PICTURE = "Open this notebook in JupyterLab to see the figure."
# A picture is drawn from SVG, which as XML cannot hold these.
_NOT_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def add_pictures(notebook: dict[str, Any]) -> str | None:
    """Put a PNG beside the plotly data of each figure.

    JupyterLab shows the picture until the mouse enters it, and the interactive figure from then on.
    Where no picture can be made, each figure gets a line of text, and the reason is returned.
    """
    bundles = [
        output["data"]
        for cell in notebook["cells"]
        for output in cell.get("outputs", [])
        if PLOTLY_MIME in output.get("data", {}) and "image/png" not in output["data"]
    ]
    for bundle in bundles:
        # Viewers would prefer it to the picture.
        bundle.pop("text/html", None)
    if not bundles:
        return None
    # A kernel's own thread already runs an event loop.
    with ThreadPoolExecutor(1) as thread:
        problem = thread.submit(asyncio.run, _draw(bundles)).result()
    for bundle in bundles:
        if "image/png" not in bundle and NO_PICTURE not in bundle.get("text/plain", ""):
            bundle["text/plain"] = f"{bundle.get('text/plain', '<Figure>')}\n{NO_PICTURE}"
    return problem


async def _draw(bundles: list[dict[str, Any]]) -> str | None:
    try:
        import PIL  # noqa: F401
        from kaleido import Kaleido, errors
    except ImportError as error:
        return f"Pictures need {error.name}: pip install kaleido pillow"
    problem = None
    try:
        # Chrome calls home when it starts. A proxy that accepts nothing keeps it on this machine.
        with socket.socket() as dead_end:
            dead_end.bind(("127.0.0.1", 0))
            proxy = f"127.0.0.1:{dead_end.getsockname()[1]}"
            async with Kaleido(mathjax=False, proxy_server=proxy) as chrome:
                for bundle in bundles:
                    try:
                        bundle["image/png"] = await _picture(chrome, bundle[PLOTLY_MIME])
                    except (errors.BrowserClosedError, TimeoutError):
                        raise
                    except Exception as error:
                        problem = f"A figure has no picture, since drawing it failed ({error!r})."
    except errors.ChromeNotFoundError:
        return "Pictures need Chrome or Chromium. Install one, or set BROWSER_PATH to yours."
    # The notebook is worth more than its pictures, whatever went wrong with them.
    except Exception as error:
        return f"Chrome could not draw the pictures ({error!r}). Check that it starts."
    return problem


async def _picture(chrome: Any, plot: dict[str, Any]) -> str:
    from PIL import Image

    figure = {key: _drawable(plot[key]) for key in ("data", "layout")}
    size = {
        "width": figure["layout"].get("width", WIDTH),
        "height": figure["layout"].get("height", HEIGHT),
    }
    full = await chrome.calc_fig(figure, {"format": "png", **size})
    small = io.BytesIO()
    picture = Image.open(io.BytesIO(full)).convert("RGB")
    picture.quantize(method=Image.Quantize.MAXCOVERAGE).save(small, "png", optimize=True)
    return base64.b64encode(small.getvalue()).decode()


def _drawable(value: Any) -> Any:
    if isinstance(value, str):
        return _NOT_XML.sub("\N{REPLACEMENT CHARACTER}", value)
    if isinstance(value, dict):
        return {key: _drawable(item) for key, item in value.items()}
    return [_drawable(item) for item in value] if isinstance(value, list) else value
