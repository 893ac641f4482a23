"""A lab: ranks with a process group, and everything that the notebook can do with them."""

from __future__ import annotations

import inspect
import json
import keyword
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from rankbook._cluster import arguments
from rankbook._cluster.cell_view import CellView
from rankbook._cluster.scripts import script_cell, script_line
from rankbook._cluster.session import Ranks, Session, new_cell
from rankbook._core import wire
from rankbook._core.options import PLAIN, SETTINGS, SUMMARIES, CellOptions
from rankbook._core.protocol import Cell
from rankbook._core.records import CellResult
from rankbook._core.refusals import plain_methods
from rankbook._core.remote import RemoteModule
from rankbook._core.text import file_label, plural, ranks_label
from rankbook._features import FEATURES

if TYPE_CHECKING:
    import ipyparallel
    from plotly.graph_objects import Figure

    from rankbook._features.diff.on_rank import compare
    from rankbook._features.show.on_rank import variables
    from rankbook._features.sweep.result import Sweep
    from rankbook._rank import jobs, values
else:
    compare = RemoteModule("rankbook._features.diff.on_rank.compare")
    variables = RemoteModule("rankbook._features.show.on_rank.variables")
    jobs, values = RemoteModule("rankbook._rank.jobs"), RemoteModule("rankbook._rank.values")

Method = TypeVar("Method", bound=Callable[..., Any])


class _Text(str):
    """Text that a notebook shows as it is, not quoted."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def _with_options(method: Method) -> Method:
    """Have help and completion list each cell option, in place of `**options`."""
    signature = inspect.signature(method)
    *own, rest = signature.parameters.values()
    options = [
        rest.replace(name=name, kind=rest.KEYWORD_ONLY, default=getattr(PLAIN, name))
        for name in (*SUMMARIES, *SETTINGS)
    ]
    vars(method)["__signature__"] = signature.replace(parameters=own + options)
    return method


@plain_methods
class Lab:
    """Ranks with a process group. `rankbook.start` returns one, and has the same arguments.

    Call `Lab` itself for a second lab beside the first. Display a lab to list its ranks. It ends
    with `stop()`, at the end of a `with` block, or when the kernel dies.
    """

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
        given = ranks, backend, device, seed, env, watch, ignore, preload
        self._session = Session(arguments.settings(FEATURES, *given, machines, address, launcher))

    @property
    def world_size(self) -> int:
        """The number of ranks."""
        return self._session.world_size

    @property
    def backend(self) -> str:
        """The backend's name, such as 'gloo'."""
        return self._session.backend

    @property
    def device(self) -> str:
        """The ranks' device type, such as 'cpu'."""
        return self._session.device

    @property
    def client(self) -> ipyparallel.Client:
        """The ipyparallel client. Its engine ids are the ranks; its jobs are not supervised."""
        return self._session.client

    @property
    def seed(self) -> int:
        """Rank r was seeded with `seed + r`."""
        return self._session.settings.seed

    @_with_options
    def run(
        self,
        code: str,
        *,
        on: Ranks = None,
        check: bool = True,
        timeout: float | None = None,
        **options: Any,
    ) -> CellResult:
        """Run a string of code on the ranks, as `%%px` runs a cell.

        The other keywords do what the flags of `%%px` with those names do. Cells that several
        threads send to the same ranks take turns.

        Args:
            code: The cell's text.
            on: The ranks to run on, as for `-t`. The default is all.
            check: With False, a failure is returned in the result, and raises no `CellError`.
            timeout: The seconds after which the cell is stopped.
        """
        return self._run(new_cell(code, CellOptions.of(**options)), on, check, timeout)

    @_with_options
    def run_script(
        self,
        path: str | os.PathLike[str],
        *args: object,
        on: Ranks = None,
        check: bool = True,
        timeout: float | None = None,
        **options: Any,
    ) -> CellResult:
        """Run a script with `args` as `%pxrun` does. It takes the keywords of `run`."""
        cell = script_cell(script_line(path, args), CellOptions.of(**options))
        return self._run(cell, on, check, timeout)

    def _run(self, cell: Cell, on: Ranks, check: bool, timeout: float | None) -> CellResult:
        if timeout is not None and not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        task = self._session.send(cell, on, timeout=timeout)
        return self._session.collect(task, CellView(), check=check, timeout=timeout)

    def __getitem__(self, name: str) -> list[Any]:
        """`lab["x"]` lists a variable, or any expression, from every rank.

        Tensors arrive on the CPU, and a DTensor arrives as its local shard.
        """
        pulled = self._session.call(values.pull, _expression(name))
        if missing := [rank for rank, value in enumerate(pulled) if value is None]:
            raise KeyError(_Text(f"`{name}` is not defined on {ranks_label(missing)}."))
        return [wire.loads(value) for value in pulled if value]

    def pull(self, name: str, rank: int = 0, *, full: bool = False) -> Any:
        """A variable, or any expression, from one rank.

        With `full`, its DTensors are gathered first, so the other ranks of their meshes must have
        it too. A model then arrives as a plain module on the CPU, with its gradients.
        """
        name, (rank, *others) = _expression(name), arguments.targets(rank, self.world_size)
        if others:
            raise ValueError(f"lab.pull takes one rank. lab[{name!r}] has an item for each.")
        if full:
            pulled = self._session.call(values.pull_whole, name, rank)[rank]
        else:
            [pulled] = self._session.call(values.pull, name, on=rank)
        if isinstance(pulled, Exception):
            raise pulled
        if pulled is None:
            raise KeyError(_Text(f"`{name}` is not defined on rank {rank}."))
        return wire.loads(pulled)

    def __setitem__(self, name: str, value: Any) -> None:
        """`lab["x"] = value` pushes a value to every rank. Tensors land on the rank's device.

        A function or class takes along the names that it uses, but sees the rank's own `rank`,
        `dist`, `device` and so on.
        """
        name = _expression(name)
        if not name.isidentifier() or keyword.iskeyword(name):
            raise ValueError(f"{name!r} cannot be the name of a variable.")
        try:
            data = wire.dumps(value)
        except Exception as error:
            raise TypeError(
                f"`{name}` cannot be sent to the ranks: {error}. Make it in a %%px cell instead."
            ) from None
        self._session.call(values.push, name, data)
        self._session.history.pushed(name, value)

    def show(self, name: str | None = None) -> Figure:
        """A tensor, mesh or list of numbers across the ranks, or else the last `--show` cell."""
        from rankbook._features.show.shards import value_figure
        from rankbook._views.tensors.collective import collective_figure

        if name is None:
            missing = 'No cell has run with --show yet. For a tensor, use lab.show("x").'
            result = self._session.result(self._session.last_shown, missing)
            return self._dated(collective_figure(result.calls, watched=result._watched), result)
        views = dict(enumerate(self._session.call(variables.view, _expression(name))))
        if all(view is None for view in views.values()):
            raise KeyError(_Text(f"`{name}` is not defined on any rank."))
        return value_figure(name, views)

    def steps(self, name: str | None = None) -> Figure:
        """The sends and receives of the last `--show` cell, step by step, on the buffer `name`."""
        from rankbook._views.tensors.steps import steps_figure

        result = self._session.result(self._session.last_shown, "No cell has run with --show yet.")
        return self._dated(steps_figure(result, name), result)

    def _dated(self, figure: Figure, result: CellResult) -> Figure:
        from rankbook._plot.captions import announce
        from rankbook._plot.markup import BAD

        if self._session.last is self._session.last_shown:
            return figure
        text = f"This is {file_label(result._file)}, an earlier one: the latest ran without --show."
        return announce(figure, text, BAD)

    def diff(self, name: str, *, rtol: float = 0.0, atol: float = 0.0) -> Figure:
        """Where a tensor, module, state dict or plain value differs between the ranks.

        Numbers within `atol + rtol * abs(other)` of each other count as the same.
        """
        from rankbook._features.diff.figure import diff_figure
        from rankbook._features.diff.records import Tolerance

        within = Tolerance.checked(rtol, atol)
        results = self._session.call(compare.compare, _expression(name), within)
        return diff_figure(name, results, within)

    def memory(self, by: str | None = None, *, rank: int | None = None) -> Figure:
        """The memory curves of the last cell, or with `by="kind"` or `"module"` what fills them.

        Those two draw one rank, by default that with the highest peak.
        """
        from rankbook._views.memory.views import memory_view

        result = self._session.result(self._session.last, "No cell has run yet.")
        ranks = None if rank is None else arguments.targets(rank, self.world_size)
        return memory_view(result, by, ranks)

    def timeline(self, *, trace: str | Path | None = None) -> Figure:
        """The calls of the last cell on one clock. `trace` also writes them as a Chrome trace."""
        from rankbook._views.timeline.figure import timeline_figure
        from rankbook._views.timeline.trace import chrome_trace

        result = self._session.result(self._session.last, "No cell has run yet.")
        if trace is not None:
            Path(trace).expanduser().write_text(json.dumps(chrome_trace(result)))
        return timeline_figure(result)

    def traffic(self, by: str | Iterable[str] | None = None, *, rank: int | None = None) -> Figure:
        """One rank's calls, bytes and time in the last cell.

        The figure's `rows` is a list of dicts, the largest first, with the keys of `by` and
        `calls`, `wire_bytes`, `nbytes` and `seconds`.

        Args:
            by: Any of "mesh_dim", "module", "phase", "op" and "line". The first four by default.
            rank: By default, the first that ran the cell.
        """
        from rankbook._views.traffic.figure import traffic_figure

        result = self._session.result(self._session.last, "No cell has run yet.")
        return traffic_figure(result, by, rank)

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
            op: An op such as "all_reduce", or a list of them.
            sizes: In bytes: 4096, "1K", ["1K", "64MiB"], or a range in steps of 4, "1K..64M".
                K, KB and KiB all mean 1024. The default is "256..16M", or "256..256M" on an
                accelerator.
            dtype: Such as "float16" or `torch.bfloat16`, or a list of them.
            using: The name of a function on the ranks to time in place of torch's `op`. It takes a
                flat tensor, and returns the result or leaves it in that tensor.
            warmup: Calls made at each size before the timing starts.
            repeats: Timed samples at each size.
            label: Names these curves in a figure that they share with others.
        """
        from rankbook._features.sweep.run import sweep

        return sweep(self._session, op, sizes, dtype, using, warmup, repeats, label)

    def stacks(self) -> str:
        """Where each rank is, equal stacks merged. Works while a cell is blocked."""
        self._session.check_alive()
        return _Text("\n".join(line[2:] for line in self._session.supervisor.stacks()))

    def release(self, *, restore: bool = False) -> None:
        """Let go of the frames in which the ranks last stopped, and of their locals.

        `restore` also brings back the variables and settings that scripts have replaced.
        """
        self._session.on_agent(jobs.release, bool(restore))
        self._session.supervisor.ledger.kept_failure.forget()

    def restart(self) -> None:
        """Fresh ranks, with the same settings and seed and no variables."""
        self._session.restart()

    def stop(self) -> None:
        """End every process of the lab and remove its files."""
        self._session.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def report(
        self,
        path: str | Path = "bug.ipynb",
        *,
        title: str | None = None,
        expected: str | None = None,
        include: Iterable[Any] = (),
        env: str | Iterable[str] = (),
        verify: bool = False,
        overwrite: bool = False,
        about: CellResult | None = None,
    ) -> str:
        """Write a bug report, and return a summary of what was included, scrubbed and left out.

        Args:
            path: The notebook's name, or a folder. A plain script and text for an issue go beside
                it.
            title: The default is the finding's first line.
            expected: What should have happened, in your words.
            include: More files, folders or local modules to include.
            env: The variables of `start(env=...)` whose values are no secret, and may be included.
            verify: Also run the script under torchrun, in the sandbox, and report its outcome.
            overwrite: Replace the three files. A script or module of your code is never replaced.
            about: The result of the cell to report, in place of the failure that still stands.
        """
        from rankbook._features.report.write import write_report

        return _Text(
            write_report(
                self._session,
                path,
                title=title,
                expected=expected,
                include=include,
                env=env,
                verify=verify,
                overwrite=overwrite,
                about=about,
            )
        )

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        from rankbook._plot.roster import roster

        if self._session.cluster.lost:
            return {}
        vitals, alive = self._session.supervisor.query("vitals"), self._session.cluster.engines
        title = f"{plural(self.world_size, 'rank')} with {self.backend}, seed {self.seed}"
        return roster(title, self._session.cluster.plan.devices, vitals, alive)

    def __repr__(self) -> str:
        state = ", stopped" if self._session.stopped else ""
        return f"<Lab: {plural(self.world_size, 'rank')} on {self.device}, {self.backend}{state}>"


def _expression(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(
            f'Give the name of a variable on the ranks as a string, such as "x", '
            f"not a {type(name).__name__}."
        )
    return name.strip()
