"""A lab: ranks with a process group, and everything that the notebook can do with them."""

from __future__ import annotations

import itertools
import json
import keyword
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rankbook._cluster.cell_view import CellView
from rankbook._cluster.session import Ranks, Session
from rankbook._core import wire
from rankbook._core.protocol import CELL_PREFIX, Cell
from rankbook._core.records import CellResult
from rankbook._core.text import plural, ranks_label

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

    from rankbook._features.sweep.result import Sweep

_current: Lab | None = None
# Numbered across labs, since they share `linecache`.
_cell_numbers = itertools.count(1)


def current() -> Lab | None:
    """The lab that `start` made last, unless it has been stopped."""
    return _current if _current and not _current._stopped else None


def make_current(lab: Lab) -> None:
    global _current
    previous, _current = _current, lab
    if previous:
        previous.stop()


class _Text(str):
    """Text that a notebook shows as it is, not quoted."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


class Lab(Session):
    """Ranks of its own, which replace no others. See `rankbook.start` for the arguments."""

    def __init__(
        self,
        ranks: int | None = None,
        *,
        backend: str | None = None,
        device: str | Sequence[str | int] | None = None,
        seed: int | None = None,
        env: Mapping[str, object] | None = None,
        watch: bool = True,
        ignore: Iterable[str] = (),
        preload: Iterable[str] = (),
        machines: int = 1,
        address: str | None = None,
        launcher: Any = None,
    ) -> None:
        arguments = ranks, backend, device, seed, env, watch, ignore, preload
        super().__init__(arguments.settings(*arguments, machines, address, launcher))

    @property
    def seed(self) -> int:
        """Rank r was seeded with `seed + r`."""
        return self._settings.seed

    def run(
        self,
        code: str,
        *,
        on: Ranks = None,
        check: bool = True,
        timeout: float | None = None,
        show: bool = False,
        memory: bool = False,
    ) -> CellResult:
        """Run `code` on the ranks `on`, or on all. Raises `CellError` if it fails, with `check`."""
        if timeout is not None and not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        task = self._send(new_cell(code, show=show, memory=memory), on, timeout=timeout)
        return self._collect(task, CellView(), check=check, timeout=timeout)

    def __getitem__(self, name: str) -> list[Any]:
        """A variable, or any expression, from every rank. Tensors arrive on the CPU."""
        values = self._call("values:pull", _expression(name))
        if missing := [rank for rank, value in enumerate(values) if value is None]:
            raise KeyError(_Text(f"`{name}` is not defined on {ranks_label(missing)}."))
        return [wire.loads(value) for value in values]

    def __setitem__(self, name: str, value: Any) -> None:
        """Send a value to every rank. Tensors land on the rank's device."""
        name = _expression(name)
        if not name.isidentifier() or keyword.iskeyword(name):
            raise ValueError(f"{name!r} cannot be the name of a variable.")
        try:
            data = wire.dumps(value)
        except Exception as error:
            raise TypeError(
                f"`{name}` cannot be sent to the ranks: {error}. Make it in a %%px cell instead."
            ) from None
        self._call("values:push", name, data)
        self._history.pushed(name, value)

    def show(self, name: str | None = None) -> Figure:
        """A tensor, mesh or list of numbers across the ranks, or else the last `--show` cell."""
        from rankbook._features.show.collective import collective_figure
        from rankbook._features.show.shards import value_figure

        if name is None:
            missing = 'No cell has run with --show yet. For a tensor, use lab.show("x").'
            return collective_figure(self._result(self._last_shown, missing).calls)
        views = dict(enumerate(self._call("values:view", _expression(name))))
        if all(view is None for view in views.values()):
            raise KeyError(_Text(f"`{name}` is not defined on any rank."))
        return value_figure(name, views)

    def steps(self, name: str | None = None) -> Figure:
        """The sends and receives of the last `--show` cell, step by step, on the buffer `name`."""
        from rankbook._features.show.steps import steps_figure

        return steps_figure(
            self._result(self._last_shown, "No cell has run with --show yet."), name
        )

    def diff(self, name: str) -> Figure:
        """Where a tensor, module, state dict or plain value differs between the ranks."""
        from rankbook._features.diff.figure import diff_figure

        return diff_figure(name, self._call("compare:compare", _expression(name)))

    def memory(self) -> Figure:
        """The memory curves of the last cell."""
        from rankbook._features.memory.figure import memory_figure

        result = self._result(self._last, "No cell has run yet.")
        if not result.memory:
            raise RuntimeError("The last cell has no memory curves. Run it with %%px --memory.")
        return memory_figure(result)

    def timeline(self, *, trace: str | Path | None = None) -> Figure:
        """The calls of the last cell on one clock. `trace` also writes them as a Chrome trace."""
        from rankbook._features.timeline.figure import timeline_figure
        from rankbook._features.timeline.trace import chrome_trace

        result = self._result(self._last, "No cell has run yet.")
        if trace is not None:
            Path(trace).expanduser().write_text(json.dumps(chrome_trace(result)))
        return timeline_figure(result)

    def sweep(
        self,
        op: str | Iterable[str] = "all_reduce",
        sizes: int | str | Iterable[int | str] | None = None,
        *,
        dtype: object = "float32",
        using: str | Iterable[str] | None = None,
        warmup: int = 5,
        repeats: int = 20,
        label: str = "",
    ) -> Sweep:
        """Measure latency and bandwidth by size: a curve for each op, dtype and function.

        Args:
            op: A collective, such as "all_reduce".
            sizes: In bytes: 4096, "1K", ["1K", "64MiB"], or a range in steps of 4, "1K..64M".
            dtype: Such as "float16" or `torch.bfloat16`.
            using: The name of a function on the ranks to time in place of torch's `op`. It takes a
                flat tensor, and returns the result or leaves it in that tensor.
            warmup: Calls made at each size before the timing starts.
            repeats: Timed samples at each size.
            label: Names these curves in a figure that they share with others.
        """
        from rankbook._features.sweep.run import sweep

        return sweep(self, op, sizes, dtype, using, warmup, repeats, label)

    def stacks(self) -> str:
        """Where each rank is, equal stacks merged. Works while a cell is blocked."""
        self._check_alive()
        return _Text("\n".join(line[2:] for line in self._supervisor.stacks()))

    def release(self) -> None:
        """Let go of the frames in which the ranks last stopped, and of their locals."""
        self._call("jobs:release")

    def _complete(self, text: str) -> list[str]:
        answers = self._supervisor.query("complete", text)
        return sorted({name for names in answers.values() for name in names})

    def report(
        self,
        path: str | Path = "bug.ipynb",
        *,
        title: str | None = None,
        expected: str | None = None,
        include: Iterable[Any] = (),
        verify: bool = False,
        overwrite: bool = False,
    ) -> str:
        """Write a bug report: a notebook that replays, a plain script, and text for an issue.

        `include` names local modules to carry along. `verify` runs the script under torchrun.
        Returns an account of what was written, scrubbed and left out.
        """
        from rankbook._features.report.write import write_report

        return _Text(
            write_report(
                self._history,
                self._settings,
                self._cluster.plan,
                self._call,
                Path(path),
                title=title,
                expected=expected,
                include=include,
                verify=verify,
                overwrite=overwrite,
            )
        )

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        from rankbook._plot.roster import roster

        if self._cluster.lost:
            return {}
        vitals, alive = self._supervisor.query("vitals"), self._cluster.engines
        title = f"{plural(self.world_size, 'rank')} with {self.backend}, seed {self.seed}"
        return roster(title, self._cluster.plan.devices, vitals, alive)

    def __repr__(self) -> str:
        state = ", stopped" if self._stopped else ""
        return f"<Lab: {plural(self.world_size, 'rank')} on {self.device}, {self.backend}{state}>"


def new_cell(code: str, *, show: bool, memory: bool) -> Cell:
    if not isinstance(code, str):
        raise TypeError(f"A cell is a string of code, not a {type(code).__name__}.")
    code = code.replace("\r\n", "\n").removeprefix("\ufeff")
    return Cell(code, f"{CELL_PREFIX} {next(_cell_numbers)}>", show, memory)


def _expression(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(
            f'Give the name of a variable on the ranks as a string, such as "x", '
            f"not a {type(name).__name__}."
        )
    return name.strip()
