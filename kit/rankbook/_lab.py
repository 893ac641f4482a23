"""A lab: ranks with a process group, and everything that the notebook can do with them."""

from __future__ import annotations

import itertools
import json
import keyword
import linecache
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from rankbook import _arguments, _devices, _wire
from rankbook._cluster import recovery
from rankbook._cluster.cluster import Cluster, ClusterError
from rankbook._cluster.supervisor import Supervisor
from rankbook._cluster.task import Task
from rankbook._output import CellView, Progress, notebook
from rankbook._protocol import CELL_PREFIX, Cell
from rankbook._records import CellError, CellResult
from rankbook._report.history import History
from rankbook._text import plural, ranks_label

if TYPE_CHECKING:
    import ipyparallel
    from plotly.graph_objects import Figure

    from rankbook._sweep import Sweep

Ranks = int | str | slice | Iterable[int] | None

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


class Lab:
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
        self._settings = _arguments.settings(
            ranks, backend, device, seed, env, watch, ignore, preload, machines, address, launcher
        )
        self._client: ipyparallel.Client | None = None
        self._last: Task | None = None
        self._last_shown: Task | None = None
        self._start()

    def _start(self) -> None:
        with Progress() as progress:
            self._cluster = Cluster(self._settings, progress)
        self._stopped = False
        self._supervise()
        notes = [self._cluster.plan.note, *(self._cluster.door.notes if self._cluster.door else ())]
        if self._settings.watch and not self._cluster.watching:
            notes.append(
                "The watcher is off: this torch lacks the hooks it needs. Cells run, but calls "
                "are not recorded and hangs are not diagnosed."
            )
        ready = f"{plural(self.world_size, 'rank')} ready on {self.device}, with {self.backend}."
        progress.show({"text/plain": " ".join(filter(None, [ready, *notes]))})
        if any(notes) and not notebook():
            print(*filter(None, notes), file=sys.stderr)

    def _supervise(self) -> None:
        self._supervisor = Supervisor(self._cluster, vars(sys.modules["__main__"]))
        self._history = History()
        self._failed: CellResult | None = None

    @property
    def world_size(self) -> int:
        return len(self._cluster.ranks)

    @property
    def backend(self) -> str:
        return self._cluster.plan.backend

    @property
    def device(self) -> str:
        """The ranks' device type, such as 'cpu'."""
        return self._cluster.plan.device

    @property
    def seed(self) -> int:
        """Rank r was seeded with `seed + r`."""
        return self._settings.seed

    @property
    def client(self) -> ipyparallel.Client:
        """The ipyparallel client. Its engine ids are the ranks; its jobs are not supervised."""
        import ipyparallel

        self._check_alive()
        if self._client is None:
            folder = str(self._cluster.helper.folder)
            self._client = ipyparallel.Client(self._cluster.connection, profile_dir=folder)
        self._client.wait_for_engines(self.world_size, timeout=60, interactive=False)
        return self._client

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

    def _send(
        self, cell: Cell, on: Ranks, *, block: bool = True, timeout: float | None = None
    ) -> Task:
        lines = cell.code.splitlines(keepends=True)
        if cell.script is None:
            linecache.cache[cell.file] = len(cell.code), None, lines, cell.file
        task = self._submit("cell:run", (cell,), on, block)
        if not cell.scratch:
            self._history.sent(cell, task.result, block=block, timeout=timeout)
            self._last = task
            self._last_shown = task if cell.show else self._last_shown
        return task

    def _submit(self, function: str, args: tuple[Any, ...], on: Ranks, block: bool = True) -> Task:
        self._check_alive()
        ranks = _arguments.targets(on, self.world_size)
        if {*ranks} - {*self._cluster.engines, *self._supervisor.deaths}:
            self._refill()
        # A rank that skipped a call in a --noblock cell must not answer it from this one.
        for earlier in list(self._supervisor.tasks) if block else ():
            if earlier.ranks == ranks and not earlier.done:
                self._quietly(earlier)
                if not earlier.result.ok:
                    print(
                        f"An earlier --noblock cell failed.\n{CellError(earlier.result)}",
                        file=sys.stderr,
                        flush=True,
                    )
        return self._supervisor.submit(function, args, ranks)

    def _refill(self) -> None:
        """Wait for a machine to take the place of one that vanished."""
        with Progress() as progress:
            self._cluster.await_machines(progress)
        print(recovery.recover(self._cluster, [], {}), flush=True)

    def _collect(
        self,
        task: Task,
        view: CellView,
        *,
        check: bool = True,
        timeout: float | None = None,
        timeline: bool = False,
    ) -> CellResult:
        if not task.done:
            self._check_alive()
            self._supervisor.wait(task, timeout, view.update)
        if not task.result.ok:
            self._failed = task.result
        view.finish(task, timeline=timeline, raising=check)
        if check and not task.result.ok:
            raise CellError(task.result)
        return task.result

    def _quietly(self, task: Task) -> Task:
        view = CellView(stream=False)
        self._supervisor.wait(task, None, lambda *_: None if task.cell.scratch else view.update(*_))
        view.clear()
        return task

    def _scratch(self, code: str, *, show: bool = False, memory: bool = False) -> CellResult:
        """Run code silently, away from the user's variables and from `lab.show()`."""
        cell = Cell(code, f"{CELL_PREFIX}>", show, memory, scratch=True)
        return self._quietly(self._send(cell, None)).result

    def _call(self, function: str, *args: Any, on: Ranks = None) -> list[Any]:
        """Call `rankbook._engine.<module>:<function>` with each rank's namespace and `args`."""
        task = self._quietly(self._submit(function, args, on))
        if not task.result.ok:
            raise CellError(task.result)
        return [task.outcomes[rank].value for rank in task.ranks]

    def _options(self) -> list[_devices.Option]:
        return _devices.options(self._cluster.machine)

    def __getitem__(self, name: str) -> list[Any]:
        """A variable, or any expression, from every rank. Tensors arrive on the CPU."""
        values = self._call("values:pull", _expression(name))
        if missing := [rank for rank, value in enumerate(values) if value is None]:
            raise KeyError(_Text(f"`{name}` is not defined on {ranks_label(missing)}."))
        return [_wire.loads(value) for value in values]

    def __setitem__(self, name: str, value: Any) -> None:
        """Send a value to every rank. Tensors land on the rank's device."""
        name = _expression(name)
        if not name.isidentifier() or keyword.iskeyword(name):
            raise ValueError(f"{name!r} cannot be the name of a variable.")
        try:
            data = _wire.dumps(value)
        except Exception as error:
            raise TypeError(
                f"`{name}` cannot be sent to the ranks: {error}. Make it in a %%px cell instead."
            ) from None
        self._call("values:push", name, data)
        self._history.pushed(name, value)

    def show(self, name: str | None = None) -> Figure:
        """A tensor, mesh or list of numbers across the ranks, or else the last `--show` cell."""
        from rankbook._figures.collective import collective_figure
        from rankbook._figures.shards import value_figure

        if name is None:
            missing = 'No cell has run with --show yet. For a tensor, use lab.show("x").'
            return collective_figure(self._result(self._last_shown, missing).calls)
        views = dict(enumerate(self._call("values:view", _expression(name))))
        if all(view is None for view in views.values()):
            raise KeyError(_Text(f"`{name}` is not defined on any rank."))
        return value_figure(name, views)

    def steps(self, name: str | None = None) -> Figure:
        """The sends and receives of the last `--show` cell, step by step, on the buffer `name`."""
        from rankbook._figures.steps import steps_figure

        return steps_figure(
            self._result(self._last_shown, "No cell has run with --show yet."), name
        )

    def diff(self, name: str) -> Figure:
        """Where a tensor, module, state dict or plain value differs between the ranks."""
        from rankbook._figures.diff import diff_figure

        return diff_figure(name, self._call("compare:compare", _expression(name)))

    def memory(self) -> Figure:
        """The memory curves of the last cell."""
        from rankbook._figures.memory import memory_figure

        result = self._result(self._last, "No cell has run yet.")
        if not result.memory:
            raise RuntimeError("The last cell has no memory curves. Run it with %%px --memory.")
        return memory_figure(result)

    def timeline(self, *, trace: str | Path | None = None) -> Figure:
        """The calls of the last cell on one clock. `trace` also writes them as a Chrome trace."""
        from rankbook._figures.timeline import timeline_figure
        from rankbook._figures.trace import chrome_trace

        result = self._result(self._last, "No cell has run yet.")
        if trace is not None:
            Path(trace).expanduser().write_text(json.dumps(chrome_trace(result)))
        return timeline_figure(result)

    def sweep(
        self,
        op: str | Iterable[str] = "all_reduce",
        sizes: Any = None,
        *,
        dtype: object = "float32",
        using: str | Iterable[str] | None = None,
        warmup: int = 5,
        repeats: int = 20,
        label: str = "",
    ) -> Sweep:
        """Measure an op's latency and bandwidth over `sizes`, such as ["1K", "64MiB"]."""
        from rankbook._sweep import sweep

        return sweep(
            self, op, sizes, dtype=dtype, using=using, warmup=warmup, repeats=repeats, label=label
        )

    def _result(self, task: Task | None, missing: str) -> CellResult:
        if task is None:
            raise RuntimeError(missing)
        if not task.done:
            self._check_alive()
            self._quietly(task)
        return task.result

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
        from rankbook._report.write import write_report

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

    def restart(self) -> None:
        """Fresh ranks, with the same settings and seed and no variables."""
        self._last = self._last_shown = None
        self._close_client()
        try:
            self._check_alive()
            with Progress() as progress:
                self._cluster.await_machines(progress)
            recovery.restart(self._cluster)
            self._supervise()
        except ClusterError:
            self.stop()
            self._start()

    def stop(self) -> None:
        """End every process of the lab and remove its files."""
        self._stopped = True
        self._close_client()
        self._cluster.stop()

    def _close_client(self) -> None:
        if self._client is not None:
            self._client.close(linger=0)
            self._client = None

    def _check_alive(self) -> None:
        if self._cluster.lost:
            raise ClusterError(f"{self._cluster.lost} Call lab.restart() for fresh ranks.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        from rankbook._figures.roster import roster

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
