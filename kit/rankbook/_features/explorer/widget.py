"""The explorer: at each change of a control, run the choice and redraw."""

import html
from collections.abc import Sequence
from typing import Any

import ipywidgets as widgets

from rankbook._core.devices import Option
from rankbook._core.ops import OPS
from rankbook._features.explorer import sessions
from rankbook._features.explorer.choice import BUILT_IN, ChoiceError, choose
from rankbook._features.explorer.controls import Controls
from rankbook._features.explorer.run import Drawing, run
from rankbook._plot.display import publish
from rankbook._plot.layout import WIDTH
from rankbook._plot.markup import BAD, GOOD, code_block, headline
from rankbook._plot.theme import Figure

_WIDGET_MIME = "application/vnd.jupyter.widget-view+json"


class Explorer(widgets.VBox):  # type: ignore[misc]
    """The controls, and what they last ran."""

    def __init__(self, values: dict[str, Any], options: Sequence[Option]) -> None:
        self._controls = Controls(values, options, self._refresh)
        self._outcome: Drawing | None = None
        self._code = self._message = ""
        self._summary, self._status, self._listing = (widgets.HTML() for _ in range(3))
        # Plain figures in an Output: a FigureWidget would put megabytes of script in the notebook.
        self._figure, self._memory = widgets.Output(), widgets.Output()
        results = [self._summary, self._status, self._figure, self._listing, self._memory]
        super().__init__([*self._controls.rows(), *results], layout={"max_width": f"{WIDTH + 4}px"})
        self._refresh()

    def __repr__(self) -> str:
        return f"<Explorer of {self._controls['op'].value}: {self._message}>"

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        """A front end that cannot run widgets takes the figure that lies beside them."""
        figure = self._outcome.figure._repr_mimebundle_() if self._outcome else {}
        view = {"version_major": 2, "version_minor": 0, "model_id": self.model_id}
        return figure | {"text/plain": repr(self), _WIDGET_MIME: view}

    def _ipython_display_(self, **_: Any) -> None:
        # ipywidgets 7 has one of these, which would pass over the bundle.
        publish(self._repr_mimebundle_())

    def close(self) -> None:
        """Removes the widgets, and stops the private lab if there is one."""
        # ipywidgets also closes a widget that is collected, and another may need the lab by then.
        if self.comm is not None:
            sessions.release()
        super().close()

    def _refresh(self) -> None:
        values = self._controls.chosen()
        self._summary.value = html.escape(OPS[values["op"]].summary)
        self._outcome, self._code = None, ""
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
        self._figure.outputs = _outputs(self._outcome and self._outcome.figure)
        self._memory.outputs = _outputs(self._outcome and self._outcome.memory)
        self._listing.value = code_block(f"%%px --show\n{self._code}") if self._code else ""

    def _run(self, values: dict[str, Any]) -> Drawing:
        choice, option = choose(values), values["backend"]
        ready = sessions.find(choice.ranks, option)
        self._code = choice.code()
        if choice.algorithm != BUILT_IN:
            self._code += "  # then lab.steps() draws the slider"
        self._say("Running…" if ready else f"Starting {option.backend} on {choice.ranks} ranks…")
        return run(sessions.get(choice.ranks, option), choice)

    def _say(self, message: str, colour: str = "inherit") -> None:
        self._message = message
        self._status.value = headline(message, colour)


def _outputs(figure: Figure | None) -> tuple[dict[str, Any], ...]:
    if figure is None:
        return ()
    return ({"output_type": "display_data", "data": figure._repr_mimebundle_(), "metadata": {}},)
