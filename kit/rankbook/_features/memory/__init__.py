"""`--memory`, `lab.memory` and memory logs: what each rank holds while a cell runs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rankbook._cluster.feature import CellEnd, Feature
from rankbook._core.findings import Finding, Kind
from rankbook._core.options import CellOptions
from rankbook._core.protocol import Cell
from rankbook._core.records import CellResult, MemorySample, Usage
from rankbook._diagnose.leaks import find_leaks
from rankbook._features.memory.curves import add_rank
from rankbook._rank.observer import Observer

if TYPE_CHECKING:
    from rankbook._plot.theme import Figure
    from rankbook._rank.agent import Agent


class Memory(Feature):
    def observe(self, agent: Agent, cell: Cell) -> Observer:
        from rankbook._rank.memory.sampler import sampler_for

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
        from rankbook._views.memory.figure import memory_figure

        return memory_figure(result)

    def summary(self, result: CellResult, options: CellOptions) -> str:
        if not (options.memory and result.memory):
            return ""
        from rankbook._views.memory.views import memory_text

        return memory_text(result)


class Leak(Feature):
    warning = Kind.LEAK

    def conclude(self, end: CellEnd) -> list[Finding]:
        result = end.result
        usages: dict[int, Usage] = end.records(Memory)
        samples = {rank: usage.samples for rank, usage in usages.items() if usage.samples}
        # A loop that was stopped halfway leaves memory in no state to judge.
        if not samples or (end.failed and not result._out_of_memory):
            return []
        return find_leaks(
            samples,
            capacity=min((u.capacity for u in usages.values() if u.capacity), default=None),
            largest=result._largest,
            cell=result._file,
            exact=all(usage.exact for usage in usages.values()),
            device=result._device,
        )
