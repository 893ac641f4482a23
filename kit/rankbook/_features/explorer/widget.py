"""The explorer: at each change of a control, run the choice and redraw."""

import atexit
import html
from collections.abc import Sequence
from typing import Any

import ipywidgets as widgets

from rankbook._cluster.feature import Feature
from rankbook._core.devices import Option
from rankbook._core.ops import OPS
from rankbook._features.explorer import listing, page, sessions
from rankbook._features.explorer.choice import ChoiceError, choose
from rankbook._features.explorer.controls import Controls
from rankbook._features.explorer.run import Drawing, run
from rankbook._plot.display import Bundle, notebook, publish, with_page_style
from rankbook._plot.layout import WIDTH
from rankbook._plot.markup import BAD, GOOD, headline
from rankbook._plot.theme import Figure

_WIDGET_MIME = "application/vnd.jupyter.widget-view+json"
_PARTS = ("status", "figure", "code", "memory")
_UNSAVED = "The page was reloaded. To save new results with the notebook, run this cell again."


def _front_end() -> str | None:
    """The connection whose message the kernel is handling. A reloaded page has a new one."""
    shell = notebook()
    return shell.kernel.get_parent().get("header", {}).get("session") if shell else None


class Explorer(widgets.VBox):  # type: ignore[misc]
    """The controls, and what they last ran.

    A notebook does not save widgets, so below a cell the results are ordinary outputs, which are
    rewritten in place. A front end can do that only to outputs that it saw arrive. After a reload,
    and inside another widget, the results are therefore widgets themselves.
    """

    def __init__(
        self, values: dict[str, Any], options: Sequence[Option], features: Sequence[Feature]
    ) -> None:
        self._features = features
        self._controls = Controls(values, options, self._refresh)
        self._outcome: Drawing | None = None
        self._cells: list[str] = []
        self._message = ""
        self._results: dict[str, Bundle | Figure] = {}
        # Plain figures in an Output: a FigureWidget would put megabytes of script in the notebook.
        self._inner = {part: widgets.Output() for part in _PARTS}
        self._rows = self._controls.rows()
        self._unsaved = widgets.HTML(f"<i>{_UNSAVED}</i>")
        # The front ends that were sent the ordinary outputs.
        self._shown_to: set[str | None] = set()
        children = [*self._rows, *self._inner.values()]
        super().__init__(children, layout={"max_width": f"{WIDTH + 4}px"})
        self.add_class(page.EXPLORER)
        atexit.register(self._disconnect)
        self._refresh()

    def __repr__(self) -> str:
        return f"<Explorer of {self._controls['op'].value}: {self._message}>"

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        """A front end that cannot run widgets takes the figure that lies beside them."""
        figure = self._outcome.figure._repr_mimebundle_() if self._outcome else {}
        view = {"version_major": 2, "version_minor": 0, "model_id": self.model_id}
        return figure | {"text/plain": repr(self), _WIDGET_MIME: view}

    def _ipython_display_(self, **_: Any) -> None:
        if not (shell := notebook()):
            print(repr(self))
            return
        self._shown_to.add(_front_end())
        self.children = self._rows
        self.remove_class(page.REDRAWN)
        view = self._repr_mimebundle_()[_WIDGET_MIME]
        publish(with_page_style("", explorer=page.style(len(_PARTS))))
        publish({"text/plain": page.NO_CONTROLS, _WIDGET_MIME: view})
        for part in _PARTS:
            result = self._results[part]
            bundle = result._output() if isinstance(result, Figure) else result
            shell.display_pub.publish(bundle, transient={"display_id": self.model_id + part})

    def get_state(self, key: Any = None, drop_defaults: bool = False) -> Any:
        """A page that has just been loaded asks for the whole state of every widget."""
        if key is None and self._shown_to and _front_end() not in self._shown_to:
            self.children = [*self._rows, *self._inner.values(), self._unsaved]
            self.add_class(page.REDRAWN)
        return super().get_state(key, drop_defaults)

    def _show(self, part: str, result: Bundle | Figure | None) -> None:
        result = self._results[part] = {} if result is None else result
        bundle = result._repr_mimebundle_() if isinstance(result, Figure) else result
        output = {"output_type": "display_data", "data": bundle, "metadata": {}}
        self._inner[part].outputs = (output,) if bundle else ()
        if self._shown_to:
            transient = {"display_id": self.model_id + part}
            notebook().display_pub.publish(bundle, transient=transient, update=True)

    def close(self) -> None:
        """Removes the widgets, and stops the private lab if there is one."""
        # ipywidgets also closes a widget that is collected, and another may need the lab by then.
        if self.comm is not None:
            sessions.release()
            atexit.unregister(self._disconnect)
        super().close()

    def _disconnect(self) -> None:
        self.add_class(page.DISCONNECTED)

    def _refresh(self) -> None:
        values = self._controls.chosen()
        self._outcome, self._cells = None, []
        try:
            self._outcome = self._run(values)
        except ChoiceError as error:
            self._say(str(error), BAD)
        except KeyboardInterrupt:
            self._say("Interrupted: change a control to run again.", BAD)
        # Jupyter hides what a widget's callback raises, so every failure has to be said here.
        except Exception as error:
            # The user cannot restart a private lab, so the next change gets a new one.
            sessions.release()
            self._say(" ".join(str(error).split()) or repr(error), BAD)
        else:
            mark, colour = ("✓", GOOD) if self._outcome.ok else ("✗", BAD)
            self._say(f"{mark} {self._outcome.verdict}", colour)
        self._show("figure", self._outcome.figure if self._outcome else None)
        self._show("code", listing.bundle(self._cells))
        self._show("memory", self._outcome.memory if self._outcome else None)

    def _run(self, values: dict[str, Any]) -> Drawing:
        choice, option = choose(values), values["backend"]
        ready = sessions.find(choice.ranks, option)
        self._cells = listing.cells(choice, option)
        self._say("Running…" if ready else f"Starting {option.backend} on {choice.ranks} ranks…")
        return run(sessions.get(choice.ranks, option, self._features, ready), choice)

    def _say(self, message: str, colour: str = "inherit") -> None:
        self._message, summary = message, OPS[self._controls["op"].value].summary
        lines = f"<div>{html.escape(summary)}</div>{headline(message, colour)}"
        status = f"<div class='{page.STATUS}' style='line-height:1.7'>{lines}</div>"
        self._show("status", {"text/plain": f"{summary}\n{message}", "text/html": status})
