"""What a plan gives the user, alone and beside others."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from rankbook._cluster import arguments
from rankbook._core.records import MEMORY_KINDS, Call, CellResult
from rankbook._core.text import plural, ranks_label
from rankbook._features.plan import steps, summary
from rankbook._features.plan.job import Branch, PlanOutcome
from rankbook._features.plan.links import Network
from rankbook._features.plan.speeds import Speed
from rankbook._plot.display import notebook

if TYPE_CHECKING:
    from rankbook._plot.theme import Figure


def _show(text: str, page: str) -> None:
    from IPython.display import display

    if notebook():
        display({"text/plain": text, "text/html": page}, raw=True)
    else:
        print(text)


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """What code would send and hold on `world_size` ranks. Add plans to have them side by side.

    Attributes:
        name: What it is called beside other plans.
        notes: Where the code was stopped, and what was left out.
        branches: The `file`, `line` and `outcome` of each condition or size that a placeholder
            decided.
    """

    name: str
    world_size: int
    notes: list[str]
    # The file, line and outcome of each condition or size that a placeholder decided.
    branches: list[Branch]
    _result: CellResult
    _outcomes: dict[int, PlanOutcome]
    _capacity: int | None
    _network: Network | None
    _speed: Speed | None

    @property
    def calls(self) -> list[Call]:
        """By rank, then in order. Each starts at 0, and ends after its estimated time."""
        return self._result.calls

    @property
    def peak(self) -> dict[int, dict[str, int]]:
        """For each planned rank, the bytes of each kind at its peak, once training is under way."""
        steady = {rank: each.steady for rank, each in self._outcomes.items() if each.steady}
        sizes = {r: dict(zip(MEMORY_KINDS, top.sizes, strict=True)) for r, top in steady.items()}
        return self._result.peak | sizes

    @property
    def flops(self) -> dict[int, int]:
        """For each planned rank, the FLOPs of the last step's matrix products and attention."""
        return {rank: each.work.flops.total() for rank, each in self._outcomes.items()}

    @property
    def tokens(self) -> int | None:
        """Those of one step on all ranks together. None if the model takes samples."""
        return self._batch("tokens")

    @property
    def samples(self) -> int | None:
        """Those of one step on all ranks together. None if the model takes tokens."""
        return self._batch("samples")

    @property
    def step_seconds(self) -> tuple[float, float] | None:
        """An estimate, from full overlap of traffic and computing to none. It needs `speed`."""
        return (found.least, found.most) if (found := steps.estimate(self)) else None

    @property
    def throughput(self) -> tuple[float, float] | None:
        """An estimate of the least and the most tokens or samples a second, on all ranks."""
        size, seconds = self.tokens or self.samples, self.step_seconds
        return (size / seconds[1], size / seconds[0]) if size and seconds else None

    def _batch(self, unit: str) -> int | None:
        batch = steps.global_batch(self)
        return batch.size if batch and batch.unit == unit else None

    @property
    def stdout(self) -> dict[int, str]:
        """What each planned rank printed."""
        return self._result.stdout

    @property
    def fits(self) -> bool | None:
        """Whether every planned rank's peak is within `device_gib`. None without that."""
        if self._capacity is None:
            return None
        return sum(self.peak[self._fullest].values()) <= self._capacity

    @property
    def rows(self) -> list[dict[str, Any]]:
        """The last step's traffic, as a dict for each planned rank, mesh dimension and op.

        The keys are `rank`, `mesh_dim`, `op`, `group_size`, `calls`, `nbytes`, `wire_bytes`,
        `seconds`, `formula` and `link`.
        """
        return [row for rank in self.peak for row in steps.traffic_rows(self, rank)]

    def traffic(self, by: str | Iterable[str] | None = None, *, rank: int | None = None) -> Figure:
        """As `lab.traffic`, over all of the plan's calls. Times are estimates, and need `link`."""
        return self._traffic(self._result, by, None if rank is None else self._planned(rank)[0])

    def _traffic(self, result: CellResult, by: Any, rank: int | None, span: str = "") -> Figure:
        from rankbook._views.traffic.figure import traffic_figure

        figure = traffic_figure(result, by, rank, "estimated time" if self._network else None)
        figure.layout.title.text += span
        return self._labelled(figure)

    def memory(self, by: str | None = "kind", *, rank: int | None = None) -> Figure:
        """As `lab.memory`, by "kind" or "module", for the rank with the highest peak by default."""
        from rankbook._plot.captions import announce
        from rankbook._views.memory.views import memory_view

        ranks = None if rank is None else self._planned(rank)
        figure = memory_view(self._result, by or "kind", ranks)
        if any(each.steady for each in self._outcomes.values()):
            announce(figure, "This is the one step that ran. A second would need more.")
        return self._labelled(figure)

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
        from rankbook._plot.captions import escape, fit_title

        text = figure.layout.title.text
        figure.layout.title.text = f"{escape(self._title)}: {text[0].lower()}{text[1:]}"
        return fit_title(figure)

    def _report(self) -> str:
        return "\n\n".join(filter(None, [summary.printed(self), repr(self)]))

    def __add__(self, other: Plan | Plans) -> Plans:
        return Plans([self]).__add__(other)

    def __radd__(self, other: int) -> Plans:
        return Plans([self]).__radd__(other)

    def __repr__(self) -> str:
        return summary.as_text(summary.of_one(self))

    def _ipython_display_(self) -> None:
        from IPython.display import display

        _show(self._report(), summary.as_html(summary.of_one(self), summary.printed(self)))
        if notebook():
            display(self.memory())
            if calls := steps.step_calls(self, rank := self._fullest):
                others = (c for r in self.peak if r != rank for c in steps.step_calls(self, r))
                step = replace(self._result, calls=[*calls, *others])
                span = " in a step" * bool(self._outcomes[rank].steps)
                display(self._traffic(step, None, rank, span))


class Plans(tuple[Plan, ...]):
    """Several plans, in one table and one figure."""

    __slots__ = ()

    @property
    def rows(self) -> list[dict[str, Any]]:
        """The rows of every plan, each with its `name` and `world_size`."""
        return [{"name": p.name, "world_size": p.world_size} | row for p in self for row in p.rows]

    @property
    def best(self) -> Plan | None:
        """The one with the highest estimated throughput among those that fit, if any does."""
        if not summary.comparable(self):
            raise ValueError("Every plan needs a speed, and all must count tokens, or all samples.")
        return next((plan for plan, _ in summary.ranked(self) if plan.fits is not False), None)

    def figure(self) -> Figure:
        """The throughput, and each fullest rank's peak by kind and traffic by mesh dimension."""
        from rankbook._features.plan.figure import LABEL_WIDTH, comparison

        rows = [(plan, plan._fullest, label) for plan, label in summary.ranked(self, LABEL_WIDTH)]
        return comparison("Plans", rows, with_throughput=summary.comparable(self))

    def __add__(self, other: Any) -> Plans:
        if not isinstance(other, Plan | Plans):
            return NotImplemented
        return Plans([*self, *(other if isinstance(other, Plans) else [other])])

    def __radd__(self, other: int) -> Plans:
        """For `sum`, which starts from 0."""
        return self if other == 0 else NotImplemented

    def __repr__(self) -> str:
        return summary.as_text(summary.of_several(self))

    def _ipython_display_(self) -> None:
        from IPython.display import display

        _show(repr(self), summary.as_html(summary.of_several(self)))
        if notebook():
            display(self.figure())
