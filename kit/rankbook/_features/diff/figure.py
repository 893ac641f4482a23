"""Where a value differs across ranks, and by how much."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rankbook._core.text import alike, plural, ranks_label
from rankbook._features.diff.records import EXACT, Gap, RankComparison, TensorDifference, Tolerance
from rankbook._plot import captions
from rankbook._plot.captions import escape, muted, shorten
from rankbook._plot.theme import Figure, figure

VALUES_DRAWN = 16
LINES_LISTED = 12
_TOP = 72
# The characters of a table's line that fit in a window 640 pixels wide.
_COLUMNS = 76
# Each rank keeps these from its own batches, also in a healthy DDP model.
_STATISTICS = ("running_mean", "running_var")
# Equal is grey, and the smallest difference is already plainly orange.
_SCALE = [[0, "#eef0f3"], [0.2, "#fdd9a8"], [1, "#d55e00"]]

# One value's `TensorDifference` on each rank.
_Value = dict[int, TensorDifference]
# A sentence, in the parts between which a line may break.
_Clauses = tuple[str, ...]


class _Sentence(Figure):
    """A figure that has only one thing to say, and displays as that."""

    def _repr_mimebundle_(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {"text/plain": self.layout.meta}


def diff_figure(
    expression: str, results: Sequence[RankComparison], within: Tolerance = EXACT
) -> Figure:
    """Raises ValueError when no rank could evaluate the expression."""
    failed = alike({result.rank: result.error for result in results if result.error})
    good = [result for result in results if not result.error]
    if not good:
        reasons = "; ".join(f"{ranks_label(ranks)}: {error}" for error, ranks in failed.items())
        raise ValueError(f"Cannot compare {expression!r} on {reasons}")
    ranks = [result.rank for result in good]
    values = [
        dict(zip(ranks, sides, strict=True))
        for sides in zip(*(result.differences for result in good), strict=True)
    ]
    values.sort(key=_is_statistic)
    name = shorten(expression.strip(), 40)
    notes = [escape(shorten(f"{ranks_label(on)}: {error}", 110)) for error, on in failed.items()]
    if skipped := good[0].skipped:
        path, reason = next(iter(skipped.items()))
        count = plural(len(skipped), "value")
        notes.append(muted(escape(f"Not compared: {count}, such as {path or name} ({reason}).")))
    verdict = _verdict(name, values, results)
    heading = escape(verdict)
    how = f"within {within}" if within else "exactly"
    if not values:
        if good[0].compared:
            same = plural(good[0].compared, "item")
            notes.insert(0, muted(f"{same} compared {how} on {ranks_label(ranks)}: all equal."))
        notice = captions.notice(heading, notes)
        if failed or not good[0].compared:
            return notice
        sentence = verdict + (f", {how}" if within else "")
        if skipped:
            sentence += f"; left out: {count}, such as {path or name} ({reason})"
        return _Sentence(notice.update_layout(meta=f"{sentence}."))

    if within:
        notes.append(muted(f"Numbers {how} count as equal."))
    if any(map(_is_statistic, values)):
        notes.append(muted("BatchNorm keeps its running statistics from each rank's own batches."))
    sharded = any(len(side.copies) < len(ranks) for value in values for side in value.values())
    if sharded:
        notes.append(muted("A shard is compared with its own copies, and indices are within it."))
    lines = _details(name, values) + notes
    if len(values) == 1 and not any(side.gap for side in values[0].values()):
        return captions.notice(heading, lines, font=captions.MONOSPACE)

    single = len(values) == 1 and not sharded
    grid, labels, xaxis, legend = _by_element(values[0]) if single else _by_value(values)
    if good[0].compared > 1:
        legend = f"{len(values):,} of {good[0].compared:,} values differ. {legend}"
    left, axis = 24 + 7 * max(map(len, labels)), 54 if "title" in xaxis else 32
    bottom = axis + captions.LINE_HEIGHT * len(lines) + 10
    style = {"type": "heatmap", "colorscale": _SCALE, "zmin": 0, "zmax": 1, "showscale": False}
    style |= {"xgap": 1, "ygap": 2, "hoverinfo": "text"}
    plain = {"ticks": "", "showgrid": False, "zeroline": False, "fixedrange": True}
    return figure(
        [style | grid],
        title=captions.title(heading),
        height=_TOP + 26 * len(labels) + bottom,
        margin={"l": left, "r": 24, "t": _TOP, "b": bottom, "autoexpand": False},
        xaxis=plain | xaxis,
        yaxis=plain | _ticks(labels) | {"autorange": "reversed"},
        annotations=[
            captions.caption(muted(legend), y=1, dy=_TOP - 38, dx=11 - left),
            captions.footer(lines, dy=-axis, dx=12 - left),
        ],
    )


def _reference(value: _Value) -> tuple[int, ...]:
    return next(iter(value.values())).reference


def _verdict(name: str, values: list[_Value], results: Sequence[RankComparison]) -> str:
    if not values:
        if failed := [result.rank for result in results if result.error]:
            return f"{name} has no value on {ranks_label(failed)}"
        if not results[0].compared:
            return f"{name} holds nothing that can be compared"
        where = "in every copy of each shard" if results[0].shards else "on every rank"
        extent = ", as far as it was compared" if results[0].skipped else ""
        return f"{name} is the same {where}{extent}"
    judged = [value for value in values if not _is_statistic(value)]
    everyone = {*values[0]}
    if not judged and results[0].compared > len(values) and _blame(values)[1]:
        return f"{name} is the same on every rank, apart from BatchNorm's running statistics"
    odd, torn = _blame(judged or values)
    if odd and odd != everyone:
        rest = f", and with no majority among {ranks_label(torn)}" if torn else ""
        return f"{name} differs on {ranks_label(odd)}{rest}"
    return f"{name} differs among {ranks_label(odd | torn)}, with no majority"


def _blame(values: list[_Value]) -> tuple[set[int], set[int]]:
    """The ranks that differ from a majority, and those among which a value has none."""
    odd, torn = set[int](), set[int]()
    for value in values:
        for rank, side in value.items():
            if 2 * len(side.reference) <= len(side.copies):
                torn.add(rank)
            elif rank not in side.reference:
                odd.add(rank)
    return odd, torn


def _is_statistic(value: _Value) -> bool:
    return next(iter(value.values())).path.endswith(_STATISTICS)


def _ticks(labels: Sequence[str]) -> dict[str, Any]:
    return {"tickvals": list(range(len(labels))), "ticktext": [escape(f"{x} ") for x in labels]}


def _shades(distances: list[list[float]]) -> list[list[float]]:
    grid = np.array(distances, float)
    top = grid[np.isfinite(grid)].max(initial=0) or 1
    shades = np.where(grid > 0, 0.2 + 0.8 * np.minimum(grid, top) / top, 0)
    return list(np.where(np.isinf(grid), 1, shades).round(2).tolist())


def _index(flat: int, shape: tuple[int, ...]) -> str:
    return str([int(part) for part in np.unravel_index(flat, shape)])


def _by_element(value: _Value) -> tuple[dict[str, Any], list[str], dict[str, Any], str]:
    """One tensor: a row for each rank, and its elements from left to right."""
    model = next(side.gap for side in value.values() if side.gap)
    size, columns = math.prod(model.shape), len(model.profile)
    edges = [-(-column * size // columns) for column in range(columns + 1)]
    starts = [_index(edge, model.shape) for edge in edges[:-1]]
    places = [
        start if stop - first == 1 else f"{start} to {_index(stop - 1, model.shape)}"
        for start, first, stop in zip(starts, edges, edges[1:], strict=False)
    ]
    distances, hover = [], []
    for rank, side in value.items():
        if side.gap:
            distances.append(side.gap.profile)
            hover.append(
                [
                    f"{place}: " + (f"off by up to {distance:.3g}" if distance else "equal")
                    for place, distance in zip(places, side.gap.profile, strict=True)
                ]
            )
        else:
            equal = rank in side.reference
            distances.append([0 if equal else math.inf] * columns)
            hover.append(["equal" if equal else escape(side.description)] * columns)
    every = math.ceil(columns / (8 if len(starts[-1]) <= 12 else 4))
    xaxis = {"tickvals": list(range(0, columns, every)), "ticktext": starts[::every]}
    return (
        {"z": _shades(distances), "hovertext": hover},
        [f"rank {rank}" for rank in value],
        xaxis | {"title": {"text": "element", "standoff": 6}},
        f"Grey is equal to rank {_reference(value)[0]}; darker is further from it.",
    )


def _by_value(values: list[_Value]) -> tuple[dict[str, Any], list[str], dict[str, Any], str]:
    """Several values: a row for each, and a column for each rank."""
    drawn, ranks = values[:VALUES_DRAWN], list(values[0])
    distances = [
        [
            0 if rank in side.reference else side.gap.largest if side.gap else math.inf
            for rank, side in value.items()
        ]
        for value in drawn
    ]
    grid: dict[str, Any] = {"z": _shades(distances)}
    grid["hovertext"] = [[escape(" ".join(_clauses(side))) for side in v.values()] for v in drawn]
    if len(ranks) <= 16:
        grid["text"] = [
            ["" if not d else "≠" if math.isinf(d) else f"{d:.2g}" for d in row]
            for row in distances
        ]
        grid |= {"texttemplate": "%{text}", "textfont": {"size": 11 if len(ranks) <= 8 else 9}}
    paths = [value[ranks[0]].path or "itself" for value in drawn]
    xaxis = _ticks([f"rank {rank}" if len(ranks) <= 8 else str(rank) for rank in ranks])
    if len(ranks) > 8:
        xaxis["title"] = {"text": "rank", "standoff": 6}
    first = f"The first {VALUES_DRAWN} are drawn. " if len(values) > VALUES_DRAWN else ""
    return (
        grid,
        [path if len(path) <= 36 else "…" + path[-35:] for path in paths],
        xaxis,
        f"{first}A number is the largest difference from the grey ranks of its row.",
    )


def _gap_clauses(gap: Gap, reference: int) -> _Clauses:
    against = f"{gap.values[0]} against {gap.values[1]} on rank {reference}"
    if not gap.shape:
        return (against,)
    size = f", by up to {gap.largest:.3g}" if math.isfinite(gap.largest) else ""
    extent = f"{gap.count:,} of {math.prod(gap.shape):,} differ{size};"
    return extent, f"{list(gap.index)} is {against}"


def _clauses(side: TensorDifference) -> _Clauses:
    if side.gap:
        return _gap_clauses(side.gap, side.reference[0])
    return (shorten(side.description, 80),)


def _versions(copies: _Value) -> list[tuple[list[int], _Clauses]]:
    reference = _reference(copies)
    usual = _clauses(copies[reference[0]])
    odd = {rank: side for rank, side in copies.items() if rank not in reference}
    entries = [
        (ranks, (*said[:-1], f"{said[-1]} (differs further on)") if said == usual else said)
        for said, ranks in alike({rank: _clauses(side) for rank, side in odd.items()}).items()
    ]
    # A gap names the reference's value itself.
    if not all(side.gap for side in odd.values()):
        entries.insert(0, (list(reference), usual))
    return entries


def _line_for_each(path: str, ranks: str, clauses: _Clauses) -> list[tuple[str, str, str]]:
    return [(path, ranks, clauses[0]), *(("", "", clause) for clause in clauses[1:])]


def _details(name: str, values: list[_Value]) -> list[str]:
    rows = []
    for value in values[: LINES_LISTED + 1]:
        entries = []
        for copies in alike({rank: side.copies for rank, side in value.items()}).values():
            entries += _versions({rank: value[rank] for rank in copies})
        for number, (ranks, clauses) in enumerate(entries):
            path = "" if number else shorten(value[ranks[0]].path or name, 30)
            rows.append((path, shorten(ranks_label(ranks), 20), clauses))
    shown = [("value", "on", ("what is there",)), *rows[:LINES_LISTED]]
    listed = [(path, ranks, " ".join(clauses)) for path, ranks, clauses in shown]
    if sum(2 + max(map(len, column)) for column in zip(*listed, strict=True)) > _COLUMNS:
        listed = [line for row in shown for line in _line_for_each(*row)]
    lines = captions.table(listed)
    return lines + [muted("and more")] * (len(rows) > LINES_LISTED)
