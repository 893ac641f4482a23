"""The explorer's menus and boxes."""

from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets as widgets

from rankbook._core.devices import BACKENDS, Option
from rankbook._core.ops import OPS, REDUCTIONS
from rankbook._features.explorer.choice import BUILT_IN, DTYPES, FILLS, algorithms, applying

_RANKS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16)
_ROWS = (
    ("op", "algorithm", "backend", "ranks", "async_op"),
    ("shape", "dtype", "fill", "reduce_op", "root", "dim", "iterations"),
)


class _Menu(widgets.Dropdown):  # type: ignore[misc]
    """While the kernel is busy, the page may send a position among options that are gone."""

    def set_state(self, sync_data: dict[str, Any]) -> None:
        if sync_data.get("index", 0) in range(len(self.options)):
            super().set_state(sync_data)
            return
        # The page ignores the kernel's value until its own message has been echoed.
        super().set_state(sync_data | {"index": self.index})
        self.send_state("index")


class Controls(dict[str, Any]):
    """A widget for each argument of `explore`. Those that do not apply to the op are hidden."""

    def __init__(
        self, values: dict[str, Any], options: Sequence[Option], changed: Callable[[], None]
    ) -> None:
        def add(kind: Any, name: str, width: int, label: str = "", **more: Any) -> None:
            self[name] = kind(
                value=values[name],
                description=label or name,
                layout={"width": f"{width}px", "margin": "2px 16px 2px 0"},
                style={"description_width": "initial"},
                **more,
            )
            self[name].observe(self._on_change, "value")

        backends = [
            (f"{o.backend} on {o.device}" + (f" (unavailable: {o.reason})" if o.reason else ""), o)
            for o in options
        ]
        menu, number = _Menu, widgets.IntText
        add(menu, "op", 155, options=list(OPS))
        add(menu, "algorithm", 225, options=algorithms(values["op"]))
        add(menu, "backend", 190, options=backends)
        add(menu, "ranks", 100, options=sorted({*_RANKS, values["ranks"]}))
        add(widgets.Checkbox, "async_op", 70, "async", indent=False)
        add(widgets.Text, "shape", 155, placeholder="8 or 2x3", continuous_update=False)
        add(menu, "dtype", 150, options=DTYPES)
        add(menu, "fill", 110, options=FILLS)
        add(menu, "reduce_op", 180, "reduce op", options=list(REDUCTIONS))
        add(number, "root", 85)
        add(number, "dim", 85)
        add(number, "iterations", 135)
        self._changed = changed
        self._follow_op()

    def rows(self) -> list[Any]:
        layout = {"flex_flow": "row wrap"}
        return [widgets.Box([self[name] for name in row], layout=layout) for row in _ROWS]

    def chosen(self) -> dict[str, Any]:
        return {name: control.value for name, control in self.items()}

    def _on_change(self, _: object) -> None:
        self._follow_op()
        self._changed()

    def _follow_op(self) -> None:
        op, algorithm = self["op"].value, self["algorithm"].value
        algorithm = algorithm if algorithm in algorithms(op) else BUILT_IN
        self._offer("algorithm", algorithms(op), algorithm)
        lacks = BACKENDS[self["backend"].value.backend].lacks.get(op, ())
        for name, options in ("reduce_op", REDUCTIONS), ("dtype", DTYPES):
            # What is chosen stays, so that a sentence can say why it does not run.
            chosen = self[name].value
            usable = (o for o in options if o == chosen or algorithm != BUILT_IN or o not in lacks)
            self._offer(name, tuple(usable), chosen)
        shown = applying(op, algorithm)
        for name, control in self.items():
            control.layout.display = None if name in shown else "none"

    def _offer(self, name: str, options: tuple[str, ...], value: str) -> None:
        menu = self[name]
        if tuple(menu.options) != options:
            # New options reset the value, which is no change of the user's.
            menu.unobserve(self._on_change, "value")
            menu.options = options
            menu.value = value
            menu.observe(self._on_change, "value")
