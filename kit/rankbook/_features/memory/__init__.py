"""`--memory`, `lab.memory` and memory logs: what each rank holds while a cell runs."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from rankbook._core.feature import CellEnd, Feature, Observer
from rankbook._core.options import CellOptions
from rankbook._core.protocol import Cell
from rankbook._core.records import Breakdown, CellResult, Finding, LiveTensor, MemorySample
from rankbook._features.memory.curves import add_rank

if TYPE_CHECKING:
    from rankbook._plot.theme import Figure
    from rankbook._rank.agent import Agent


class Usage(NamedTuple):
    samples: list[MemorySample]
    # Whether `allocated` counts tensors, rather than the whole heap.
    exact: bool
    capacity: int | None
    largest: list[LiveTensor]
    breakdown: Breakdown | None = None


class Memory(Feature):
    def observe(self, agent: Agent, cell: Cell) -> Observer:
        from rankbook._features.memory.on_rank import sampler_for

        return sampler_for(agent, cell)

    def progress(self, result: CellResult, rank: int, value: list[MemorySample]) -> None:
        result.memory[rank] = value

    def conclude(self, end: CellEnd) -> list[Finding]:
        result = end.result
        usages: dict[int, Usage] = end.records(Memory)
        result._largest = {rank: usage.largest for rank, usage in usages.items() if usage.largest}
        exact = all(usage.exact for usage in usages.values())
        if exact or result._out_of_memory:
            result._device = result._device if exact else "heap"
            for rank, usage in usages.items():
                if usage.samples:
                    add_rank(result, rank, usage.samples, usage.breakdown)
        return []

    def figure(self, result: CellResult, options: CellOptions) -> Figure | None:
        if not ((options.memory or result._out_of_memory) and result.memory):
            return None
        from rankbook._features.memory.figure import memory_figure

        return memory_figure(result)
