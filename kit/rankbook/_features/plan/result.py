"""What a plan gives the user, alone and beside others."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rankbook._cluster import arguments
from rankbook._core.records import Call, CellResult
from rankbook._core.text import plural, ranks_label
from rankbook._features.plan import summary
from rankbook._features.plan.links import Network
from rankbook._plot.display import notebook

if TYPE_CHECKING:
    from rankbook._plot.theme import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """What code would send and hold on `world_size` ranks. Add plans to have them side by side."""

    name: str
    world_size: int
    notes: list[str]
    _result: CellResult
    # The optimizer steps that each rank made.
    _steps: dict[int, int]
    _capacity: int | None
    _network: Network | None

    @property
    def calls(self) -> list[Call]:
        """By rank, then in order. Each starts at 0, and ends after its estimated time."""
        return self._result.calls

    @property
    def peak(self) -> dict[int, dict[str, int]]:
        """For each planned rank, the bytes of each kind at its peak."""
        return self._result.peak

    @property
    def stdout(self) -> dict[int, str]:
        return self._result.stdout

    @property
    def fits(self) -> bool | None:
        """Whether every planned rank's peak is within `device_gib`. None without that."""
        if self._capacity is None:
            return None
        return sum(self.peak[self._fullest].values()) <= self._capacity

    @property
    def rows(self) -> list[dict[str, Any]]:
        """One step's traffic: a dict for each planned rank, mesh dimension and op."""
        return [row for rank in self.peak for row in summary.traffic_rows(self, rank)]

    def traffic(self, by: str | Iterable[str] | None = None, *, rank: int | None = None) -> Figure:
        """As `lab.traffic`, over all of the plan's calls. Times are estimates, and need `link`."""
        from rankbook._views.traffic.figure import traffic_figure

        chosen = None if rank is None else self._planned(rank)[0]
        time = "estimated time" if self._network else None
        return self._labelled(traffic_figure(self._result, by, chosen, time))

    def memory(self, by: str | None = "kind", *, rank: int | None = None) -> Figure:
        """As `lab.memory`, by "kind" or "module", for the rank with the highest peak by default."""
        from rankbook._views.memory.views import memory_view

        ranks = None if rank is None else self._planned(rank)
        return self._labelled(memory_view(self._result, by or "kind", ranks))

    def figure(self) -> Figure:
        """The peak by kind and one step's traffic by mesh dimension, for each planned rank."""
        from rankbook._features.plan.figure import comparison

        rows = [(self, rank, f"rank {rank}") for rank in self.peak]
        return comparison(self._title, rows)

    @property
    def _fullest(self) -> int:
        return max(self.peak, key=lambda rank: sum(self.peak[rank].values()))

    @property
    def _title(self) -> str:
        return f"Plan{f' of {self.name}' * bool(self.name)} for {plural(self.world_size, 'rank')}"

    def _planned(self, rank: Any) -> tuple[int, ...]:
        try:
            chosen = arguments.targets(rank, self.world_size)
        except ValueError:
            chosen = ()
        if not chosen or not {*chosen} <= {*self.peak}:
            raise ValueError(f"This plan has {ranks_label(self.peak)}, not {rank!r}. Use on=.")
        return chosen

    def _labelled(self, figure: Figure) -> Figure:
        from rankbook._plot.captions import escape

        text = figure.layout.title.text
        figure.layout.title.text = f"{escape(self._title)}: {text[0].lower()}{text[1:]}"
        return figure

    def _report(self) -> str:
        return "\n\n".join(filter(None, [summary.printed(self), repr(self)]))

    def __add__(self, other: Plan | Plans) -> Plans:
        return Plans([self]).__add__(other)

    def __radd__(self, other: int) -> Plans:
        return Plans([self]).__radd__(other)

    def __repr__(self) -> str:
        return summary.of_one(self)

    def _ipython_display_(self) -> None:
        from IPython.display import display

        print(self._report())
        if notebook():
            display(self.memory())
            if any(call.op == "all_gather" for call in self.calls):
                print("Below, the steps are added up, and an all_gather counts only one shard.")
            if self.calls:
                display(self.traffic(rank=self._fullest))


class Plans(tuple[Plan, ...]):
    """Several plans, in one table and one figure."""

    __slots__ = ()

    @property
    def rows(self) -> list[dict[str, Any]]:
        """The rows of every plan, each with its `name` and `world_size`."""
        return [{"name": p.name, "world_size": p.world_size} | row for p in self for row in p.rows]

    def figure(self) -> Figure:
        """The peak by kind and one step's traffic by mesh dimension, of each fullest rank."""
        from rankbook._features.plan.figure import comparison

        labelled = zip(self, summary.labels(self), strict=True)
        return comparison("Plans", [(plan, plan._fullest, label) for plan, label in labelled])

    def __add__(self, other: Any) -> Plans:
        if not isinstance(other, Plan | Plans):
            return NotImplemented
        return Plans([*self, *(other if isinstance(other, Plans) else [other])])

    def __radd__(self, other: int) -> Plans:
        """For `sum`, which starts from 0."""
        return self if other == 0 else NotImplemented

    def __repr__(self) -> str:
        return summary.of_several(self)

    def _ipython_display_(self) -> None:
        from IPython.display import display

        print(self)
        if notebook():
            display(self.figure())
