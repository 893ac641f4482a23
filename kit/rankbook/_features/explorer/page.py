"""The style sheet that shows, in JupyterLab, whether an explorer has a kernel behind it."""

NO_CONTROLS = "Run this cell to get the explorer's controls."
# Classes: of the status line, of the widget, and of the widget once it holds the results.
STATUS, EXPLORER, REDRAWN = "rankbook-status", "rankbook-explorer", "rankbook-redrawn"
# ipywidgets sets this one when the kernel restarts or dies, and the explorer when it shuts down.
DISCONNECTED = "jupyter-widgets-disconnected"

_AREA = f".jp-OutputArea:has(.{STATUS})"
# Without its kernel, JupyterLab puts a bare error in the place of a widget.
_MISSING = ".jp-OutputArea-output.lm-Panel:not(:has(*))"
# The toolbar knows of a kernel that could not say so itself, and of a server that is gone.
_NO_KERNEL = (
    ".jp-NotebookPanel:has(.jp-Notebook-ExecutionIndicator"
    ':is([data-status="unknown"], [data-status="disconnected"]))'
)
_CUT_OFF = f".{EXPLORER}:is(.{DISCONNECTED}, {_NO_KERNEL} *)"
_STALE = (
    f".{STATUS}:is({_NO_KERNEL} *, .jp-OutputArea:has(.{EXPLORER}.{DISCONNECTED}) *, "
    f".jp-OutputArea:not(:has(.{EXPLORER})) :not(.{EXPLORER} *)) b"
)
_NOTICE = f'visibility: visible; font-style: italic; content: "{NO_CONTROLS}"'


def style(outputs: int) -> str:
    """`outputs` is the number of ordinary outputs that follow the widget."""
    replaced = (f".jp-OutputArea-child:has(.{REDRAWN}){' + *' * (n + 1)}" for n in range(outputs))
    rules = {
        f"{_AREA} {_MISSING}": "visibility: hidden; white-space: nowrap",
        f"{_AREA} {_MISSING}::before": _NOTICE,
        f"{_CUT_OFF} > :is(.widget-box, .widget-html)": "display: none",
        f"{_CUT_OFF} .{DISCONNECTED}::before": "display: none",
        f"{_CUT_OFF}::before": f"{_NOTICE}; font-family: inherit; color: inherit; "
        "background: none; border: 0; text-align: left",
        _STALE: "color: var(--jp-content-font-color2) !important",
        f"{_STALE}::before": 'content: "From an earlier run: "',
        ", ".join(replaced): "display: none !important",
    }
    return " ".join(f"{where} {{{what}}}" for where, what in rules.items())
