"""`lab.memory`, for the records of any cell."""

from collections.abc import Sequence
from dataclasses import replace

from rankbook._core.findings import indented
from rankbook._core.records import CellResult
from rankbook._core.text import bytes_label, columns, ranks_label
from rankbook._plot.theme import Figure
from rankbook._views.memory.figure import memory_figure
from rankbook._views.memory.kinds_figure import (
    figure_by_kind,
    figure_by_module,
    peak_rows,
    peak_sentence,
)

_VIEWS = {"kind": figure_by_kind, "module": figure_by_module}


def memory_text(result: CellResult) -> str:
    """For a terminal."""
    if not result.peak:
        peaks = {rank: own[-1].max_allocated for rank, own in result.memory.items() if own}
        rank = max(peaks, key=peaks.__getitem__)
        return f"Memory: the peak is {bytes_label(peaks[rank])}, on rank {rank}."
    rank = max(result.peak, key=lambda rank: sum(result.peak[rank].values()))
    rows, notes = peak_rows(result, rank)
    table = [*indented([columns(rows, right=range(1, 9))]), *notes]
    sentence = peak_sentence(result, result._breakdowns[rank].top)
    return "\n".join([f"Memory of rank {rank}, which holds the most. {sentence}", *table])


def memory_view(
    result: CellResult, by: str | None = None, ranks: Sequence[int] | None = None
) -> Figure:
    """The curves of `ranks`, or with `by` a breakdown of the one whose peak is highest."""
    view = _VIEWS.get(str(by).strip().lower())
    if by is not None and view is None:
        raise ValueError(f'by must be "kind" or "module", not {by!r}.')
    measured = sorted(result.peak if view else result.memory)
    if not measured:
        lacks = "did not count its memory by kind" if view else "has no memory curves"
        raise RuntimeError(f"The last cell {lacks}. Run it with %%px --memory.")
    chosen = ranks or measured
    if absent := {*chosen} - {*measured}:
        raise ValueError(
            f"The memory of {ranks_label(absent)} was not measured, "
            f"only that of {ranks_label(measured)}."
        )
    if view:
        return view(result, max(chosen, key=lambda rank: sum(result.peak[rank].values())))
    largest = {rank: result._largest.get(rank, []) for rank in chosen}
    curves = {rank: result.memory[rank] for rank in chosen}
    return memory_figure(replace(result, memory=curves, _largest=largest))
