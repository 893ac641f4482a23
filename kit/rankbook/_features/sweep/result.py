"""What a sweep gives the user: a table, a figure and a CSV."""

from __future__ import annotations

import csv
import io
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from rankbook._core.curves import Measured, Row, labels
from rankbook._plot.display import notebook

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


@dataclass(frozen=True, repr=False)
class Sweep(Measured):
    """What `lab.sweep` measured. Add sweeps to have them in one table and one figure.

    Attributes:
        curves: A record for each op, dtype and function, with `op`, `using`, `dtype`, `ranks`,
            `backend`, `device`, `label`, `rows` and `fit`. `fit` has `latency` and `bandwidth`, or
            is None.
    """

    @property
    def rows(self) -> list[Row]:
        """A record for each size, in bytes and seconds.

        Each has `size`, `count`, `time`, `p10`, `p90`, `algbw`, `busbw` and `wrong`.
        """
        return [row for curve in self.curves for row in curve.rows]

    @property
    def notes(self) -> list[str]:
        """What to know before trusting the numbers."""
        return list(dict.fromkeys(note for curve in self.curves for note in curve._notes))

    def __add__(self, other: Sweep) -> Sweep:
        return Sweep(self.curves + other.curves) if isinstance(other, Sweep) else NotImplemented

    def __radd__(self, other: int) -> Sweep:
        """For `sum`, which starts from 0."""
        return self if other == 0 else NotImplemented

    def figure(self) -> Figure:
        """Time and bus bandwidth by size, with their spread and a fitted line."""
        from rankbook._features.sweep.figure import sweep_figure

        return sweep_figure(self.curves, self.notes)

    def to_csv(self, path: str | Path | None = None) -> str | None:
        """Write a row for each size to `path`, in µs and GB/s, or else return the text."""
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(
            [
                *("curve", "op", "ranks", "backend", "device", "size", "count", "type", "redop"),
                *("root", "time_us", "p10_us", "p90_us", "algbw_GBps", "busbw_GBps", "wrong"),
            ]
        )
        for label, curve in zip(labels(self.curves), self.curves, strict=True):
            setting = label, curve.op, curve.ranks, curve.backend, curve.device
            for row in curve.rows:
                times = 1e6 * row.time, 1e6 * row.p10, 1e6 * row.p90
                numbers = [f"{n:.6g}" for n in (*times, row.algbw / 1e9, row.busbw / 1e9)]
                writer.writerow([*setting, *curve._arguments(row), *numbers, row.wrong])
        if path is None:
            return text.getvalue()
        Path(path).expanduser().write_text(text.getvalue(), encoding="utf-8")
        return None

    def __repr__(self) -> str:
        return "\n\n".join([*(curve._table() for curve in self.curves), *self.notes])

    def _ipython_display_(self) -> None:
        from IPython.display import display

        print("\n\n".join(curve._table() for curve in self.curves) if notebook() else self)
        if notebook():
            display(self.figure())
