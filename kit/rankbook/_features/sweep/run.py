"""Measures latency and bandwidth by size, in the terms of nccl-tests."""

import itertools
import math
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from rankbook._cluster import limits
from rankbook._cluster.session import Session
from rankbook._core.curves import Curve, Row
from rankbook._core.devices import BACKENDS
from rankbook._core.ops import Op, find_op
from rankbook._core.records import CellError
from rankbook._core.remote import RemoteModule
from rankbook._core.text import bytes_label, plural
from rankbook._features.sweep.arguments import (
    ITEM_SIZES,
    Sizes,
    function_name,
    parse_dtype,
    parse_sizes,
    positive,
    several,
)
from rankbook._features.sweep.result import Sweep
from rankbook._plot.display import Live, notebook

if TYPE_CHECKING:
    from rankbook._features.sweep import on_rank
else:
    on_rank = RemoteModule("rankbook._features.sweep.on_rank")

T = TypeVar("T")

# The input, the output and its parts, the expected result, and the backend's own buffers.
_COPIES = 6


def sweep(
    session: Session,
    op: str | Iterable[str],
    sizes: Sizes | None,
    dtype: object,
    using: str | Iterable[str] | None,
    warmup: int,
    repeats: int,
    label: str,
) -> Sweep:
    ops = [find_op(name) for name in several("op", op)]
    dtypes = [parse_dtype(name) for name in several("dtype", dtype)]
    functions = (
        [None] if using is None else [function_name(each) for each in several("using", using)]
    )
    default = "256..16M" if session.device == "cpu" else "256..256M"
    wanted = parse_sizes(default if sizes is None else sizes)
    warmup, repeats = positive("warmup", warmup), positive("repeats", repeats)
    plan, machines = session.cluster.plan, session.settings.machines
    ranks, devices = session.world_size, list(plan.on_ranks)
    if ranks < 2:
        raise ValueError("A sweep needs at least 2 ranks, and this lab has 1. Try start(2).")
    _check_room(session, devices, wanted[-1])
    if session.unanswered():
        raise RuntimeError(
            "An async call of an earlier cell is still unanswered, and would pair with the "
            "sweep's. Make its matching call first, or use lab.restart()."
        )

    curves, points = [], []
    for each, kind, function in itertools.product(ops, dtypes, functions):
        if not function and (refusal := BACKENDS[session.backend].refusal(each.name, kind)):
            raise ValueError(refusal)
        setting = ranks, limits.cores(), session.backend, session.device, str(label)
        curve = Curve(each.name, function, kind, *setting, _machines=machines, _shared=plan.shared)
        curves.append(curve)
        step = ITEM_SIZES[kind] * (ranks if each.splits or each.joins else 1)
        counts = {max(size // step, 1) for size in wanted} if each.has_data else {0}
        points += [(curve, each, count, count * step) for count in sorted(counts)]
        if function:
            _try_watched(session, function, kind, min(counts) * (ranks if each.splits else 1))
    # Curves take turns, so that a change in the machine's load does not favour one of them.
    points.sort(key=lambda point: point[-1])
    for curve, each, count, size in _with_progress(points):
        arguments = each.name, curve.using, curve.dtype, count, warmup, repeats
        by_rank = session.call(on_rank.measure, devices, session.cluster.watching, *arguments)
        curve.rows.append(_row(each, size, count, by_rank))
    return Sweep(tuple(curves))


def _row(op: Op, size: int, count: int, by_rank: list[tuple[list[float], int]]) -> Row:
    samples, wrong = zip(*by_rank, strict=True)
    # A collective is over when its slowest rank is.
    p10, time, p90 = map(float, np.percentile(np.max(samples, axis=0), [10, 50, 90]))
    algbw = size / time
    return Row(size, count, time, p10, p90, algbw, algbw * op.bus_factor(len(samples)), sum(wrong))


def _try_watched(session: Session, function: str, dtype: str, count: int) -> None:
    """The timed calls are not watched, so a function that hangs must be found out before them."""
    x = f"torch.zeros({count}, dtype=torch.{dtype}, device=device)"
    result = session.scratch(f"import __main__; eval({function!r}, vars(__main__))({x})")
    if not result.ok:
        raise CellError(result)


def _check_room(session: Session, devices: list[str], size: int) -> None:
    places = [
        (session.cluster.placement.machine_of(rank), name) for rank, name in enumerate(devices)
    ]
    for place, sharing in Counter(places).items():
        machine, device = place
        (free,) = session.call(on_rank.free_memory, device, on=places.index(place))
        if free is None:
            continue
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
