"""The explorer: choose a collective in widgets, and see it run on real ranks."""

from __future__ import annotations

import html
from collections.abc import Sequence
from typing import Any

import ipywidgets as widgets

from rankbook._figures.layout import WIDTH
from rankbook._figures.theme import Figure
from rankbook._lab import current
from rankbook._notebook.exercise_verdict import BAD, GOOD
from rankbook._notebook.explorer_choice import (
    ALGORITHMS,
    BUILT_IN,
    DTYPES,
    FILLS,
    Choice,
    ChoiceError,
    parse_shape,
    pick,
)
from rankbook._notebook.explorer_run import Labs, Outcome, run
from rankbook._notebook.start import start
from rankbook._ops import OPS, REDUCTIONS, find_op
from rankbook._output import publish

_ALWAYS = {"backend", "op", "ranks", "async_op", "iterations"}
_RANKS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16)
# The algorithms sum, work along dim 0, and return when they are done.
_BUILT_IN_ONLY = {"reduce_op", "dim", "async_op"}
_WIDGET_MIME = "application/vnd.jupyter.widget-view+json"

# Shared, so that running the explorer's cell again does not leave a private lab behind each time.
_labs = Labs()


def explore(
    *,
    backend: str | None = None,
    op: str = "all_reduce",
    shape: int | str | Sequence[int] = (8,),
    ranks: int | None = None,
    device: str | None = None,
    dtype: object = "float32",
    reduce_op: object = "SUM",
    root: int = 0,
    dim: int = 0,
    fill: str = "count",
    async_op: bool = False,
    iterations: int = 1,
    algorithm: str = BUILT_IN,
    controls: bool = True,
) -> Explorer | Figure:
    """Widgets that run one collective on real ranks and draw it. The arguments set the controls.

    Uses the current lab, or starts one. A backend or a rank count other than the lab's runs in a
    private lab, and in either case the variables on your ranks are left alone. With
    `controls=False` it returns the figure alone.
    """
    op = find_op(op).name
    algorithm = str(algorithm).strip().removesuffix(f"_{op}")
    values = {
        "op": op,
        "algorithm": pick(f"{op} algorithm", algorithm, ALGORITHMS.get(op, [BUILT_IN])),
        "shape": shape if isinstance(shape, str) else _shape_text(shape),
        "dtype": pick("dtype", dtype, DTYPES),
        "reduce_op": pick("reduce op", reduce_op, REDUCTIONS),
        "root": root,
        "dim": dim,
        "fill": pick("fill", fill, FILLS),
        "async_op": async_op,
        "iterations": iterations,
    }
    lab = current() or start(ranks, backend=backend, device=device)
    options = lab._options()
    if backend is not None:
        backend = pick("backend", backend, (option.backend for option in options))
    if device is not None:
        device = pick("device", device, (option.device for option in options))
    asked = [o for o in options if backend in (None, o.backend) and device in (None, o.device)]
    if not asked:
        raise ValueError(f"{backend} does not run on {device}. Leave one of the two out.")
    values["backend"] = max(
        asked, key=lambda o: (not o.reason, o.device == lab.device, o.backend == lab.backend)
    )
    values["ranks"] = lab.world_size if ranks is None else ranks
    explorer = Explorer(_controls(values, options))
    if controls:
        return explorer
    explorer.close()
    if explorer.outcome is None:
        raise ValueError(explorer.message)
    return explorer.outcome.figure


def _shape_text(shape: object) -> str:
    return (", ".join(map(str, shape)) or "()") if isinstance(shape, Sequence) else str(shape)


def _controls(values: dict[str, Any], options: Sequence[Any]) -> dict[str, Any]:
    def control(kind: Any, name: str, width: int, label: str = "", **more: Any) -> tuple[str, Any]:
        return name, kind(
            value=values[name],
            description=label or name,
            layout={"width": f"{width}px", "margin": "2px 16px 2px 0"},
            style={"description_width": "initial"},
            **more,
        )

    backends = [
        (f"{o.backend} on {o.device}" + (f" (unavailable: {o.reason})" if o.reason else ""), o)
        for o in options
    ]
    menu, number = widgets.Dropdown, widgets.IntText
    return dict(
        [
            control(menu, "op", 170, options=list(OPS)),
            control(widgets.Text, "shape", 170, placeholder="8 or 2x3", continuous_update=False),
            control(menu, "backend", 210, options=backends),
            control(menu, "ranks", 110, options=sorted({*_RANKS, values["ranks"]})),
            control(widgets.Checkbox, "async_op", 80, "async", indent=False),
            control(menu, "algorithm", 220, options=ALGORITHMS.get(values["op"], [BUILT_IN])),
            control(menu, "dtype", 150, options=DTYPES),
            control(menu, "fill", 115, options=FILLS),
            control(number, "iterations", 130),
            control(menu, "reduce_op", 170, "reduce op", options=list(REDUCTIONS)),
            control(number, "root", 85),
            control(number, "dim", 85),
        ]
    )


class Explorer(widgets.VBox):  # type: ignore[misc]
    """`controls` holds the widgets by argument name. `outcome` is None when the choice failed."""

    def __init__(self, controls: dict[str, Any]) -> None:
        self.controls = controls
        self.outcome: Outcome | None = None
        self.code = ""
        self.message = ""
        self._summary, self._status, self._code = (widgets.HTML() for _ in range(3))
        self._status.add_class("rankbook-status")
        # Plain figures in an Output: a FigureWidget would put megabytes of script in the notebook.
        self._figure, self._memory = widgets.Output(), widgets.Output()
        cells = list(controls.values())
        rows = [
            widgets.Box(row, layout={"flex_flow": "row wrap"}) for row in (cells[:5], cells[5:])
        ]
        super().__init__(
            [*rows, self._summary, self._status, self._figure, self._code, self._memory],
            layout={"max_width": f"{WIDTH + 4}px"},
        )
        for control in cells:
            control.observe(self._refresh, "value")
        self._refresh()

    def __repr__(self) -> str:
        return f"<Explorer of {self.controls['op'].value}: {self.message}>"

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        """A front end that cannot run widgets takes the figure that lies beside them."""
        figure = self.outcome.figure._repr_mimebundle_() if self.outcome else {}
        view = {"version_major": 2, "version_minor": 0, "model_id": self.model_id}
        return figure | {"text/plain": repr(self), _WIDGET_MIME: view}

    def _ipython_display_(self, **_: Any) -> None:
        # ipywidgets 7 has one of these, which would pass over the bundle.
        publish(self._repr_mimebundle_())

    def close(self) -> None:
        """Removes the widgets, and stops the private lab if there is one."""
        # ipywidgets also closes a widget that is collected, and another may need the lab by then.
        if self.comm is not None:
            _labs.release()
        super().close()

    def _refresh(self, change: object = None) -> None:
        op = OPS[self.controls["op"].value]
        applying = _ALWAYS | op.controls | self._offer(ALGORITHMS.get(op.name, (BUILT_IN,)))
        if self.controls["algorithm"].value != BUILT_IN:
            applying -= _BUILT_IN_ONLY
        for name, control in self.controls.items():
            control.layout.display = None if name in applying else "none"
        self._summary.value = html.escape(op.summary)
        values = {name: self.controls[name].value for name in applying}
        self.outcome, self.code = None, ""
        try:
            self.outcome = self._run(values)
        except ChoiceError as error:
            self._say(str(error), BAD)
        except KeyboardInterrupt:
            self._say("Interrupted: change a control to run again.", BAD)
        # Jupyter hides what a widget's callback raises, so every failure has to be said here.
        except Exception as error:
            # The user cannot restart a private lab, so the next change gets a new one.
            _labs.release()
            self._say(" ".join(str(error).split()) or repr(error), BAD)
        else:
            mark, colour = ("✓", GOOD) if self.outcome.ok else ("✗", BAD)
            self._say(f"{mark} {self.outcome.verdict}", colour)
        self._figure.outputs = _outputs(self.outcome and self.outcome.figure)
        self._memory.outputs = _outputs(self.outcome and self.outcome.memory)
        self._code.value = _code_block(self.code)

    def _offer(self, algorithms: tuple[str, ...]) -> set[str]:
        """Fit the algorithm menu to the op. Returns the menu's name if there is a choice."""
        menu = self.controls["algorithm"]
        if tuple(menu.options) != algorithms:
            kept = menu.value if menu.value in algorithms else BUILT_IN
            menu.unobserve(self._refresh, "value")
            menu.options = algorithms
            menu.value = kept
            menu.observe(self._refresh, "value")
        return {"algorithm"} if len(algorithms) > 1 else set()

    def _run(self, values: dict[str, Any]) -> Outcome:
        device, backend, reason = values.pop("backend")
        if reason:
            raise ChoiceError(f"{backend} on {device} cannot run here: {reason}.")
        if "shape" in values:
            values["shape"] = parse_shape(values["shape"])
        choice = Choice(**values)
        self.code = choice.code()
        ready = _labs.find(choice.ranks, device, backend)
        self._say("Running…" if ready else f"Starting {backend} on {choice.ranks} ranks…")
        return run(_labs.get(choice.ranks, device, backend), choice)

    def _say(self, message: str, colour: str = "inherit") -> None:
        self.message = message
        self._status.value = f"<b style='color:{colour}'>{html.escape(message)}</b>"


def _outputs(figure: Figure | None) -> tuple[dict[str, Any], ...]:
    if figure is None:
        return ()
    return ({"output_type": "display_data", "data": figure._repr_mimebundle_(), "metadata": {}},)


def _code_block(code: str) -> str:
    # One click selects it all.
    style = (
        "margin:8px 0; padding:8px 12px; line-height:1.45; white-space:pre-wrap; user-select:all;"
        "border:1px solid #8884; background:#8881"
    )
    return f"<pre style='{style}'>%%px --show\n{html.escape(code)}</pre>" if code else ""
