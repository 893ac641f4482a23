"""The records of a sweep, and what follows from them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rankbook._core.devices import SHARED_NOTE
from rankbook._core.ops import OPS
from rankbook._core.text import bytes_label, columns, plural


@dataclass(frozen=True)
class Row:
    """One size. Times are in seconds, and bandwidths in bytes per second."""

    size: int
    count: int
    time: float
    p10: float
    p90: float
    algbw: float
    busbw: float
    wrong: int


class Fit(NamedTuple):
    """The model time = latency + size / bandwidth."""

    latency: float
    bandwidth: float


@dataclass(frozen=True)
class Curve:
    op: str
    using: str | None
    dtype: str
    ranks: int
    # Of the notebook's machine.
    _cores: int
    backend: str
    device: str
    label: str = ""
    _machines: int = 1
    _shared: bool = False
    rows: list[Row] = field(default_factory=list)

    @property
    def fit(self) -> Fit | None:
        """None unless the sizes reach far enough both ways to show each of the two terms."""
        if len(self.rows) < 3:
            return None
        sizes, times = np.array([(row.size, row.time) for row in self.rows]).T
        # Relative errors, or the largest size alone would decide.
        slope, latency = map(float, np.polyfit(sizes, times, 1, w=1 / times))
        if not (slope > 0 and sizes.min() < latency / slope < sizes.max()):
            return None
        return Fit(latency, 1 / slope)

    @property
    def _notes(self) -> list[str]:
        notes = [SHARED_NOTE] if self._shared else []
        if wrong := [bytes_label(row.size) for row in self.rows if row.wrong]:
            sizes = wrong[0] if len(wrong) == 1 else f"{len(wrong)} sizes from {wrong[0]}"
            notes.append(f"{self.using or self.op} gave wrong results in {self.dtype}, at {sizes}.")
        if (local := self.ranks // self._machines) > self._cores:
            notes.append(
                f"{local} ranks share {plural(self._cores, 'core')}, so the times include "
                "waiting for a core."
            )
        return notes

    def _traits(self) -> tuple[str, ...]:
        spread = f" on {self._machines} machines" if self._machines > 1 else ""
        where = plural(self.ranks, "rank") + spread, f"{self.backend} on {self.device}"
        return self.label, self.op, self.using or "", self.dtype, *where

    def _arguments(self, row: Row) -> tuple[object, ...]:
        """The columns size, count, type, redop and root."""
        op = OPS[self.op]
        return row.size, row.count, self.dtype, "sum" if op.reduces else "none", -(not op.root)

    def _table(self) -> str:
        lines: list[tuple[object, ...]] = [
            ("size", "count", "type", "redop", "root", "time", "algbw", "busbw", "#wrong"),
            ("(B)", "(elements)", "", "", "", "(us)", "(GB/s)", "(GB/s)", ""),
        ]
        for row in self.rows:
            rates = f"{row.algbw / 1e9:.4f}", f"{row.busbw / 1e9:.4f}"
            lines.append((*self._arguments(row), f"{1e6 * row.time:.1f}", *rates, row.wrong))
        aligned = columns(lines, right=range(len(lines[0])))
        return "\n".join([", ".join(filter(None, self._traits())), aligned])


def labels(curves: Sequence[Curve]) -> list[str]:
    """A name for each curve, made of what tells it from the others."""
    traits = [curve._traits() for curve in curves]
    telling = [len(set(column)) > 1 for column in zip(*traits, strict=True)]
    names = [
        ", ".join(text for text, tells in zip(each, telling, strict=True) if tells and text)
        or each[1]
        for each in traits
    ]
    return [
        f"{name} ({names[:i].count(name) + 1})" if names.count(name) > 1 else name
        for i, name in enumerate(names)
    ]


@dataclass(frozen=True, repr=False)
class Measured:
    """The data of a `Sweep`, from which a plan can take the speed of a link."""

    curves: tuple[Curve, ...]
