"""Puts things below a cell, or on the terminal where there is no notebook."""

import json
import sys
from typing import Any, Self

Bundle = dict[str, Any]

# Of a figure of cells, whose text does not shrink with it.
SHEET_WIDTH = 840
# plotly's extension saves a picture at the width of the output, whatever the figure's own is.
_HAS_SHEET = f':has(.svg-container[style*="width: {SHEET_WIDTH}px"])'
_PAGE_STYLE = (
    f".jp-RenderedPlotly{_HAS_SHEET} {{min-width: {SHEET_WIDTH}px; max-width: {SHEET_WIDTH}px}}"
    f".jp-OutputArea-child{_HAS_SHEET} {{display: flex; overflow-x: auto}}"
)
_ADD_STYLE = """for (const [name, textContent] of Object.entries(%s)) {
  const id = `rankbook-${name}-style`;
  document.getElementById(id)?.remove();
  document.head.append(Object.assign(document.createElement("style"), {id, textContent}));
}
const line = Object.assign(document.createElement("pre"), {textContent: %s});
line.style.cssText = "margin:0; white-space:pre-wrap; font-size:13px";
element.append(line);"""


def with_page_style(text: str, **sheets: str) -> Bundle:
    """A line of output that also gives JupyterLab's page the figures' style sheet, and `sheets`.

    In the page's head they outlast this output. Exports ignore this type and take the plain text.
    """
    script = _ADD_STYLE % (json.dumps({"figures": _PAGE_STYLE, **sheets}), json.dumps(text))
    return {"text/plain": text, "text/javascript": script}


def notebook() -> Any:
    """The IPython shell, if this process is a Jupyter kernel."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return shell if hasattr(shell, "kernel") else None


def unattended() -> bool:
    """Whether a program such as nbconvert runs the notebook: those take no input."""
    shell = notebook()
    return bool(shell) and shell.get_parent().get("content", {}).get("allow_stdin") is False


def running_cell() -> tuple[int, str]:
    """The number that the front end shows beside it, and its text as typed. 0 if there is none."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    result = shell and shell.displayhook.exec_result
    return (result.execution_count or 0, result.info.raw_cell or "") if result else (0, "")


def publish(bundle: Bundle, metadata: Bundle | None = None) -> None:
    if shell := notebook():
        shell.display_pub.publish(bundle, metadata)
    elif "text/plain" in bundle:
        print(bundle["text/plain"], flush=True)


class Live:
    """A piece of output that is rewritten in place, and appears only once it has content."""

    def __init__(self) -> None:
        self.handle: Any = None
        self.shown: Bundle = {}

    def show(self, bundle: Bundle) -> None:
        if bundle == self.shown or not notebook():
            return
        from IPython.display import display

        self.shown = bundle
        if self.handle is None:
            self.handle = display(bundle, raw=True, display_id=True)
        else:
            # display() would skip an empty bundle.
            transient = {"display_id": self.handle.display_id}
            notebook().display_pub.publish(bundle, transient=transient, update=True)


class Progress(Live):
    """The stages of a start. They are gone afterwards, and with them the key for `join`."""

    stage = ""

    def __call__(self, stage: str) -> None:
        self.show({"text/plain": f"Starting: {stage}"})
        # A script is only told what someone has to act on.
        if "\n" in stage and stage != self.stage and not notebook():
            print(f"Starting: {stage}", file=sys.stderr, flush=True)
        self.stage = stage

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.show({})
