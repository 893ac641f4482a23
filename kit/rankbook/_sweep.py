"""Latency and bandwidth by size, in the terms of nccl-tests."""

from __future__ import annotations

import csv
import io
import itertools
import math
import operator
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from rankbook._cluster import limits
from rankbook._ops import Op, find_op
from rankbook._output import Live, notebook
from rankbook._records import CellError
from rankbook._sweep_curves import Curve, Row, labels
from rankbook._text import bytes_label, plural

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

    from rankbook._lab import Lab

T = TypeVar("T")
Sizes = int | str | Iterable[int | str] | None

_ITEM_SIZES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2}
_ITEM_SIZES |= {"int64": 8, "int32": 4, "int8": 1, "uint8": 1}
_ALIASES = {"double": "float64", "float": "float32", "half": "float16", "long": "int64"}
_ALIASES |= {"fp64": "float64", "fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_SIZE = re.compile(r"(\d+(?:\.\d+)?(?:e\d\d?)?) *(?:([kmgt])i?)?b?")
# The input, the output and its parts, the expected result, and the backend's own buffers.
_COPIES = 6


@dataclass(frozen=True, repr=False)
class Sweep:
    """What `lab.sweep` measured. Add sweeps to have them in one table and one figure."""

    curves: tuple[Curve, ...]

    @property
    def rows(self) -> list[Row]:
        return [row for curve in self.curves for row in curve.rows]

    @property
    def notes(self) -> list[str]:
        """What to know before trusting the numbers."""
        return list(dict.fromkeys(note for curve in self.curves for note in curve.notes))

    def __add__(self, other: Sweep) -> Sweep:
        return Sweep(self.curves + other.curves) if isinstance(other, Sweep) else NotImplemented

    def __radd__(self, other: int) -> Sweep:
        """For `sum`, which starts from 0."""
        return self if other == 0 else NotImplemented

    def figure(self) -> Figure:
        """Time and bus bandwidth by size, with their spread and a fitted line."""
        from rankbook._figures.sweep import sweep_figure

        return sweep_figure(self.curves, self.notes)

    def to_csv(self, path: str | Path | None = None) -> str | None:
        """Write a row per size to `path`, or return the text if there is none."""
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
                writer.writerow([*setting, *curve.arguments(row), *numbers, row.wrong])
        if path is None:
            return text.getvalue()
        Path(path).expanduser().write_text(text.getvalue(), encoding="utf-8")
        return None

    def __repr__(self) -> str:
        return "\n\n".join([*(curve.table() for curve in self.curves), *self.notes])

    def _ipython_display_(self) -> None:
        from IPython.display import display

        print("\n\n".join(curve.table() for curve in self.curves) if notebook() else self)
        if notebook():
            display(self.figure())


def sweep(
    lab: Lab,
    op: str | Iterable[str] = "all_reduce",
    sizes: Sizes = None,
    *,
    dtype: object = "float32",
    using: str | Iterable[str] | None = None,
    warmup: int = 5,
    repeats: int = 20,
    label: str = "",
) -> Sweep:
    """Measure latency and bandwidth by size. Several ops, dtypes or functions give a curve each.

    Args:
        op: A collective, such as "all_reduce".
        sizes: In bytes: 4096, "1K", ["1K", "64MiB"], or a range in steps of 4 such as "1K..64M".
        dtype: Such as "float16" or `torch.bfloat16`.
        using: The name of a function on the ranks to time in place of torch's `op`. It takes a
            flat tensor, and returns the result or leaves it in that tensor.
        warmup: Calls made at each size before the timing starts.
        repeats: Timed samples at each size.
        label: Names these curves in a figure that they share with others.
    """
    ops = [find_op(name) for name in _several("op", op)]
    dtypes = [_dtype(name) for name in _several("dtype", dtype)]
    functions = [None] if using is None else [_function(each) for each in _several("using", using)]
    default = "256..16M" if lab.device == "cpu" else "256..256M"
    wanted = parse_sizes(default if sizes is None else sizes)
    warmup, repeats = _count("warmup", warmup), _count("repeats", repeats)
    ranks, devices = lab.world_size, list(lab._cluster.plan.devices)
    if ranks < 2:
        raise ValueError("A sweep needs at least 2 ranks, and this lab has 1. Try start(2).")
    _check_room(lab, devices, wanted[-1])

    curves, points = [], []
    for each, kind, function in itertools.product(ops, dtypes, functions):
        setting = ranks, limits.cores(), lab.backend, lab.device, str(label)
        curve = Curve(each.name, function, kind, *setting, machines=lab._settings.machines)
        curves.append(curve)
        step = _ITEM_SIZES[kind] * (ranks if each.splits or each.joins else 1)
        counts = {max(size // step, 1) for size in wanted} if each.has_data else {0}
        points += [(curve, each, count, count * step) for count in sorted(counts)]
        if function:
            _try_watched(lab, function, kind, min(counts) * (ranks if each.splits else 1))
    # Curves take turns, so that a change in the machine's load does not favour one of them.
    points.sort(key=lambda point: point[-1])
    for curve, each, count, size in _with_progress(points):
        arguments = each.name, curve.using, curve.dtype, count, warmup, repeats
        by_rank = lab._call("sweep:measure", devices, lab._cluster.watching, *arguments)
        curve.rows.append(_row(each, size, count, by_rank))
    return Sweep(tuple(curves))


def _row(op: Op, size: int, count: int, by_rank: list[tuple[list[float], int]]) -> Row:
    samples, wrong = zip(*by_rank, strict=True)
    # A collective is over when its slowest rank is.
    p10, time, p90 = map(float, np.percentile(np.max(samples, axis=0), [10, 50, 90]))
    algbw = size / time
    return Row(size, count, time, p10, p90, algbw, algbw * op.bus_factor(len(samples)), sum(wrong))


def _try_watched(lab: Lab, function: str, dtype: str, count: int) -> None:
    """The timed calls are not watched, so a function that hangs must be found out before them."""
    x = f"torch.zeros({count}, dtype=torch.{dtype}, device=device)"
    result = lab._scratch(f"import __main__; eval({function!r}, vars(__main__))({x})")
    if not result.ok:
        raise CellError(result)


def _check_room(lab: Lab, devices: list[str], size: int) -> None:
    places = [(lab._cluster.placement.machine_of(rank), name) for rank, name in enumerate(devices)]
    for place, sharing in Counter(places).items():
        machine, device = place
        (free,) = lab._call("sweep:free_memory", device, on=places.index(place))
        if place == (0, "cpu"):
            free = min(free, limits.free_memory())
        device += f" of machine {machine}" if machine else ""
        copies = _COPIES * sharing
        if size * copies > free:
            most = 2 ** int(math.log2(max(free // copies, 1)))
            raise ValueError(
                f"A size of {bytes_label(size)} needs about {bytes_label(size * copies)} on "
                f"{device}, for {plural(sharing, 'rank')}, and {bytes_label(free)} "
                f"is free. Try sizes up to {bytes_label(most)}."
            )


def _with_progress(points: Sequence[T]) -> Iterator[T]:
    if not notebook():
        from tqdm import tqdm

        yield from tqdm(points, "Sweep", leave=False, file=sys.stderr, disable=None, unit="size")
        return
    bar = Live()
    try:
        for done, point in enumerate(points):
            filled = "█" * (30 * done // len(points))
            bar.show({"text/plain": f"Sweep {filled:░<30} {done} of {len(points)}"})
            yield point
    finally:
        bar.show({})


def parse_sizes(sizes: int | str | Iterable[int | str]) -> list[int]:
    found: set[int] = set()
    for item in _several("sizes", sizes):
        first, *rest = map(_size, re.split(r"\.\.+|(?<=\w) *(?:[-–:]|to) *", str(item), maxsplit=1))
        size, last = sorted([first, *rest] if rest else [first, first])
        while size < last:
            found.add(size)
            size *= 4
        found.add(last)
    return sorted(found)


def _size(text: str) -> int:
    match = _SIZE.fullmatch(text.strip().lower().replace("_", ""))
    size = match and int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))
    if not size:
        raise ValueError(
            f'{text.strip()!r} is not a size in bytes. Try 4096, "1K", "64MiB" or "1K..64M".'
        )
    return size


def _several(what: str, given: Any) -> list[Any]:
    if isinstance(given, str) and what != "using":
        given = [part for part in given.split(",") if part.strip()]
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not items:
        raise ValueError(f"`{what}` is empty. Give at least one, or leave it out.")
    return items


def _dtype(given: object) -> str:
    name = str(getattr(given, "__name__", given)).strip().lower().rpartition(".")[2]
    if (name := _ALIASES.get(name, name)) not in _ITEM_SIZES:
        raise ValueError(f"A sweep has no dtype {given!r}. Choose from {', '.join(_ITEM_SIZES)}.")
    return name


def _function(given: object) -> str:
    if not isinstance(given, str):
        name = getattr(given, "__name__", "my_all_reduce")
        raise TypeError(
            f'`using` takes the name of a function on the ranks, such as "{name}". '
            "Define or import it in a %%px cell."
        )
    return given.strip()


def _count(what: str, given: Any) -> int:
    if not hasattr(given, "__index__") or given < 1:
        raise ValueError(f"{what} must be a whole number of at least 1, not {given!r}.")
    return operator.index(given)
