"""What `lab.show` draws for a variable, and the pictures of a DTensor and a device mesh."""

from __future__ import annotations

import math
from collections import defaultdict
from itertools import product
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np

from rankbook._core.text import ranks_label, tensor_label
from rankbook._features.show.shards_grids import add_grids
from rankbook._features.show.tensor import curves_figure, tensor_figure
from rankbook._plot.captions import escape, muted, rank_key, shorten
from rankbook._plot.layout import CHARACTER, MARGIN, WIDTH, Index
from rankbook._plot.numbers import full_number, short_number
from rankbook._plot.sheet import COMBINED, NONFINITE, Sheet, Tile, sheet_figure
from rankbook._plot.theme import INK, Figure, rank_colour, tint

if TYPE_CHECKING:
    from numpy.typing import NDArray

_REDUCTIONS: dict[str, Any] = {
    "sum": np.sum,
    "avg": np.mean,
    "product": np.prod,
    "max": np.max,
    "min": np.min,
}


class MeshView(TypedDict):
    device: str
    names: tuple[str, ...]
    sizes: tuple[int, ...]
    ranks: tuple[int, ...]


class ShardView(TypedDict):
    """One rank's part of a DTensor."""

    mesh: MeshView
    shape: tuple[int, ...]
    dtype: str
    # For each dim of the mesh: "shard", "copy", a reduce op or "other"; and its label.
    placements: tuple[tuple[str, str], ...]
    # For each dim of the tensor: the indices to draw, and those that this rank holds, if any.
    drawn: tuple[tuple[int, ...], ...]
    held: list[list[range]] | None
    # The elements that are both drawn and held.
    values: NDArray[Any] | None


def value_figure(name: str, views: dict[int, Any]) -> Figure:
    """Draws what `values.view` returned on each rank; None where the name is not defined."""
    if any(isinstance(view, dict) for view in views.values()):
        return _spread_figure(name, views)
    curves = {rank: view for rank, view in views.items() if isinstance(view, tuple)}
    if curves and not any(isinstance(view, list) for view in views.values()):
        absent = {rank: view or "not defined" for rank, view in views.items() if rank not in curves}
        return curves_figure(name, curves, absent)
    return tensor_figure(name, views | dict.fromkeys(curves, "a list of numbers"))


def _spread_figure(name: str, views: dict[int, Any]) -> Figure:
    """On sub-meshes one name stands for several tensors or meshes, so each gets a section."""
    sections: dict[str, dict[int, Any]] = defaultdict(dict)
    for rank, view in sorted(views.items()):
        if isinstance(view, dict):
            shared = {key: value for key, value in view.items() if key not in ("held", "values")}
            sections[repr(shared)][rank] = view
    sheet = Sheet()
    for members in sections.values():
        sheet.height += 14 if sheet.height else 0
        first = next(iter(members.values()))
        if "mesh" in first:
            _add_tensor(sheet, escape(shorten(name, 40)), members)
        else:
            _add_mesh(sheet, first)
    if missing := [rank for rank, view in views.items() if view is None]:
        sheet.write(f"Not defined on {ranks_label(missing)}.")
    if other := [rank for rank, view in views.items() if isinstance(view, list | tuple | str)]:
        sheet.write(f"On {ranks_label(other)} it is neither a DTensor nor a mesh.")
    return sheet_figure(name, {"": sheet})


def _coordinates(mesh: MeshView) -> dict[int, Index]:
    return dict(zip(mesh["ranks"], np.ndindex(mesh["sizes"]), strict=True))


def _place(mesh: MeshView, coordinate: dict[int, int]) -> str:
    return ", ".join(f"{mesh['names'][dim]} = {at}" for dim, at in coordinate.items())


def _add_mesh(sheet: Sheet, mesh: MeshView) -> None:
    names, sizes = mesh["names"], mesh["sizes"]
    dims = " × ".join(f"{name} ({size})" for name, size in zip(names, sizes, strict=True))
    sheet.write(f"A {mesh['device']} mesh of {dims}", INK)
    cells = {}
    for rank, at in _coordinates(mesh).items():
        hover = f"rank {rank}: {escape(_place(mesh, dict(enumerate(at))))}"
        text = f"rank {rank}" if sizes[-1] <= 12 else str(rank)
        cells[at] = Tile(tint(rank_colour(rank), 0.5), text, hover)
    title = f"{', '.join(names[:-1])} down, {names[-1]} across" if names[1:] else ""
    add_grids(sheet, {title: cells}, tuple(tuple(range(size)) for size in sizes), sizes)
    ranks = np.reshape(mesh["ranks"], sizes)
    for dim, name in enumerate(names if names[1:] else ()):
        groups = np.moveaxis(ranks, dim, -1).reshape(-1, sizes[dim]).tolist()
        sheet.write(f"{name} groups: {', '.join(map(str, groups))}")


def _add_tensor(sheet: Sheet, label: str, views: dict[int, ShardView]) -> None:
    """The whole tensor, once for each replica and each term of a pending reduction."""
    first = next(iter(views.values()))
    mesh, drawn, shape = first["mesh"], first["drawn"], first["shape"]
    kinds, written = zip(*first["placements"], strict=True)
    how = ", ".join(f"{p} over {name}" for p, name in zip(written, mesh["names"], strict=True))
    sheet.write(
        f"{tensor_label(first['dtype'], shape)} on {ranks_label(mesh['ranks'])}: {how}", INK
    )

    unsplit = [dim for dim, kind in enumerate(kinds) if kind != "shard"]
    partial = [dim for dim in unsplit if kinds[dim] != "copy"]
    copies: dict[str, dict[Index, Tile]] = defaultdict(dict)
    terms: dict[Index, list[Any]] = defaultdict(list)
    for rank, at in _coordinates(mesh).items():
        place = _place(mesh, {dim: at[dim] for dim in unsplit})
        title = place and f"{'term' if partial else 'copy'} at {place}"
        for index, value in _elements(views[rank]).items() if rank in views else ():
            copies[title][index] = _cell(label, index, value, rank_colour(rank), f"rank {rank}")
            if value is not None and not any(at[dim] for dim in unsplit if dim not in partial):
                terms[index].append(value)
    if len(ops := {kinds[dim] for dim in partial}) == 1 and (op := ops.pop()) in _REDUCTIONS:
        for index, values in terms.items():
            if len(values) == math.prod(mesh["sizes"][dim] for dim in partial):
                with np.errstate(all="ignore"):
                    cell = _cell(label, index, _REDUCTIONS[op](values), COMBINED, "computed here")
                copies[f"their {op}, computed here"][index] = cell
    add_grids(sheet, copies, drawn, shape)
    _add_key(sheet, views)
    if tuple(map(len, drawn)) != shape:
        excerpt = f"{list(map(len, drawn))} of {list(shape)}"
        sheet.write(f"Too large to draw whole. Showing {excerpt}, from the start of each shard.")


def _elements(view: ShardView) -> dict[Index, Any]:
    """The rank's drawn elements by their index in the whole. A meta tensor's are None."""
    if view["held"] is None:
        return {}
    own = [
        [index for run in runs for index in drawn if index in run]
        for runs, drawn in zip(view["held"], view["drawn"], strict=True)
    ]
    if view["values"] is None:
        return dict.fromkeys(product(*own))
    return dict(zip(product(*own), view["values"].flat, strict=True))


def _cell(label: str, index: Index, value: Any, colour: str, source: str) -> Tile:
    element = f"{label}{list(index) if index else ''}"
    colour = colour if colour == COMBINED else tint(colour, 0.5)
    if value is None:
        return Tile(colour, "", f"{element} has no data yet ({source})")
    hover = f"{element} = {full_number(value)} ({source})"
    return Tile(colour if np.isfinite(value) else NONFINITE, short_number(value.item()), hover)


def _add_key(sheet: Sheet, views: dict[int, ShardView]) -> None:
    def along(runs: list[range]) -> str:
        spans = [f"{run.start}:{run.stop}" for run in runs]
        return " + ".join(spans if len(spans) <= 3 else [*spans[:2], "…"])

    texts = {}
    for rank, view in views.items():
        if (held := view["held"]) is None:
            texts[rank] = "is not in the mesh"
        elif not all(any(runs) for runs in held):
            texts[rank] = "holds nothing"
        else:
            texts[rank] = f"holds [{', '.join(map(along, held))}]" if held else "holds a scalar"
    width = (max(map(len, texts.values())) + 9) * CHARACTER
    across = max(1, (WIDTH - 2 * MARGIN) // width)
    keys = [f"{rank_key(rank)} {muted(text)}" for rank, text in texts.items()]
    for first in range(0, len(keys), across):
        sheet.line(*((MARGIN + n * width, key) for n, key in enumerate(keys[first:][:across])))
    sheet.height += 4
