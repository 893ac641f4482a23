"""The part of a lab that owns its ranks: starting and stopping them, and sending them jobs."""

from __future__ import annotations

import linecache
import sys
import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Self

from rankbook._cluster import arguments
from rankbook._cluster.cell_view import CellView, Progress, notebook
from rankbook._cluster.cluster import Cluster, ClusterError
from rankbook._cluster.supervise import recovery
from rankbook._cluster.supervise.supervisor import Supervisor
from rankbook._cluster.supervise.task import Task
from rankbook._core import devices
from rankbook._core.protocol import CELL_PREFIX, Cell, Settings
from rankbook._core.records import CellError, CellResult
from rankbook._core.text import plural
from rankbook._features.report.history import History

if TYPE_CHECKING:
    import ipyparallel


Ranks = int | str | slice | Iterable[int] | None


class Session:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._client: ipyparallel.Client | None = None
        self._last: Task | None = None
        self._last_shown: Task | None = None
        self._idle: threading.Timer | None = None
        self._start()

    def _start(self) -> None:
        with Progress() as progress:
            self._cluster = Cluster(self._settings, progress)
        self._stopped = False
        self._supervise()
        notes = [
            self._cluster.plan.note,
            *(self._cluster.join_server.notes if self._cluster.join_server else ()),
        ]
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
        self._postpone_idle_stop()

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
    def client(self) -> ipyparallel.Client:
        """The ipyparallel client. Its engine ids are the ranks; its jobs are not supervised."""
        import ipyparallel

        self._check_alive()
        if self._client is None:
            folder = str(self._cluster.forkserver.folder)
            self._client = ipyparallel.Client(self._cluster.connection, profile_dir=folder)
        self._client.wait_for_engines(self.world_size, timeout=60, interactive=False)
        return self._client

    def _send(
        self, cell: Cell, on: Ranks, *, block: bool = True, timeout: float | None = None
    ) -> Task:
        lines = cell.code.splitlines(keepends=True)
        if cell.script is None:
            linecache.cache[cell.file] = len(cell.code), None, lines, cell.file
        task = self._submit("cell:run", (cell,), on, block)
        if not cell.scratch:
            self._history.sent(cell, task.result, timeout=timeout)
            self._last = task
            self._last_shown = task if cell.show else self._last_shown
        return task

    def _submit(self, function: str, args: tuple[Any, ...], on: Ranks, block: bool = True) -> Task:
        with self._supervisor.lock:
            self._postpone_idle_stop()
            self._check_alive()
        ranks = arguments.targets(on, self.world_size)
        if {*ranks} - {*self._cluster.engines, *self._supervisor.ledger.deaths}:
            self._refill()
        # A rank that skipped a call in a --noblock cell must not answer it from this one.
        for earlier in list(self._supervisor.ledger.tasks) if block else ():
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
        print(recovery.recover(self._cluster, [], {}, {}), flush=True)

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
            self._postpone_idle_stop()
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
        """Call `rankbook._rank.<module>:<function>` with each rank's namespace and `args`."""
        task = self._quietly(self._submit(function, args, on))
        if not task.result.ok:
            raise CellError(task.result)
        return [task.outcomes[rank].value for rank in task.ranks]

    def _options(self) -> list[devices.Option]:
        return devices.options(self._cluster.machine)

    def _result(self, task: Task | None, missing: str) -> CellResult:
        if task is None:
            raise RuntimeError(missing)
        if not task.done:
            self._check_alive()
            self._quietly(task)
        return task.result

    def _postpone_idle_stop(self) -> None:
        if self._idle:
            self._idle.cancel()
        if self._settings.idle_minutes and not self._stopped:
            self._idle = threading.Timer(60 * self._settings.idle_minutes, self._stop_if_idle)
            self._idle.daemon = True
            self._idle.start()

    def _stop_if_idle(self) -> None:
        with self._supervisor.lock:
            if self._cluster.lost or threading.current_thread() is not self._idle:
                return
            vitals = self._supervisor.query("vitals")
            if len(vitals) < len(self._cluster.engines) or any(v.busy for v in vitals.values()):
                self._postpone_idle_stop()
                return
            self._cluster.lost = (
                f"The lab was stopped after {self._settings.idle_minutes:g} idle minutes, as "
                "RANKBOOK_IDLE_MINUTES asks."
            )
            self._close_client()
            self._cluster.stop()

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
        self._postpone_idle_stop()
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
