"""A lab's ranks, as features receive them: starting and stopping them, and sending them jobs."""

from __future__ import annotations

import itertools
import sys
import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, TypeVarTuple

from rankbook._cluster import arguments, screen
from rankbook._cluster.cell_view import CellView
from rankbook._cluster.cluster import Cluster, ClusterError, PortTakenError
from rankbook._cluster.feature import Feature
from rankbook._cluster.history.history import History
from rankbook._cluster.settings import Settings
from rankbook._cluster.supervise import recovery
from rankbook._cluster.supervise.supervisor import Supervisor
from rankbook._cluster.supervise.task import Task
from rankbook._core import devices
from rankbook._core.options import PLAIN, CellOptions
from rankbook._core.protocol import CELL_PREFIX, Cell
from rankbook._core.records import CellError, CellResult, Channel
from rankbook._core.remote import RemoteModule
from rankbook._core.text import plural, remember_cell
from rankbook._plot.display import Progress, notebook, with_page_style

if TYPE_CHECKING:
    import ipyparallel

    from rankbook._core.protocol import Outcome
    from rankbook._rank import cell as cells
    from rankbook._rank import jobs
    from rankbook._rank.agent import Agent
else:
    cells, jobs = RemoteModule("rankbook._rank.cell"), RemoteModule("rankbook._rank.jobs")

T = TypeVar("T")
Args = TypeVarTuple("Args")
Ranks = int | str | slice | Iterable[int] | None


_current: Session | None = None
# Numbered across labs, since they share `linecache`.
_cell_numbers = itertools.count(1)


def current() -> Session | None:
    """The session of the lab that `start` made last, unless it has been stopped."""
    return _current if _current and not _current.stopped else None


def make_current(session: Session) -> None:
    global _current
    previous, _current = _current, session
    if previous:
        previous.stop()


def new_cell(code: str, options: CellOptions) -> Cell:
    if not isinstance(code, str):
        raise TypeError(f"A cell is a string of code, not a {type(code).__name__}.")
    code = code.replace("\r\n", "\n").removeprefix("\ufeff")
    return Cell(code, f"{CELL_PREFIX} {next(_cell_numbers)}>", options, screen=screen.locate(code))


class Companion(Protocol):
    def stop(self) -> None: ...


class SessionFeature(Feature):
    """A feature that also uses the session, to send jobs of its own around a cell."""

    def check(self, session: Session, cell: Cell, ranks: tuple[int, ...]) -> None:
        """Raise ValueError if the cell cannot be run as it is asked for."""

    def prepare(self, session: Session, cell: Cell) -> None:
        """The cell is about to be sent, and jobs may be sent ahead of it."""

    def follow_up(self, session: Session, task: Task) -> None:
        """The cell has ended and been waited for, and more jobs may be sent."""


def _session_features(features: Iterable[Feature]) -> list[SessionFeature]:
    return [feature for feature in features if isinstance(feature, SessionFeature)]


class Session:
    def __init__(self, settings: Settings, *, quiet: bool = False) -> None:
        self.settings, self.quiet = settings, quiet
        self._client: ipyparallel.Client | None = None
        self.last: Task | None = None
        self.last_shown: Task | None = None
        # What a feature keeps ready beside this lab, and which stops with it.
        self.companion: Companion | None = None
        self._idle: threading.Timer | None = None
        self._start()

    def _start(self) -> None:
        with Progress() as progress:
            tell = (lambda _: None) if self.quiet else progress
            for tries_left in (2, 1, 0):
                try:
                    self.cluster = Cluster(self.settings, tell)
                    break
                except PortTakenError:
                    if not tries_left:
                        raise
        self.stopped = False
        self._supervise()
        if self.quiet:
            return
        notes = [
            self.cluster.plan.note,
            *(self.cluster.join_server.notes if self.cluster.join_server else ()),
        ]
        notes += self.cluster.notes
        ready = f"{plural(self.world_size, 'rank')} ready on {self.device}, with {self.backend}."
        progress.show(with_page_style(" ".join(filter(None, [ready, *notes]))))
        if any(notes) and not notebook():
            print(*filter(None, notes), file=sys.stderr)

    def _supervise(self) -> None:
        self.supervisor = Supervisor(self.cluster, vars(sys.modules["__main__"]))
        self.history = History(self.cluster.forkserver.folder)
        self._states: dict[type, Any] = {}
        self._postpone_idle_stop()

    def state(self, kind: type[T]) -> T:
        """A feature's own object, which lasts until the ranks are restarted."""
        if kind not in self._states:
            self._states[kind] = kind()
        state: T = self._states[kind]
        return state

    @property
    def world_size(self) -> int:
        return len(self.cluster.ranks)

    @property
    def backend(self) -> str:
        return self.cluster.plan.backend

    @property
    def device(self) -> str:
        """The ranks' device type, such as 'cpu'."""
        return self.cluster.plan.device

    @property
    def client(self) -> ipyparallel.Client:
        """The ipyparallel client. Its engine ids are the ranks; its jobs are not supervised."""
        import ipyparallel

        self.check_alive()
        if self._client is None:
            folder = str(self.cluster.forkserver.folder)
            self._client = ipyparallel.Client(self.cluster.connection, profile_dir=folder)
        self._client.wait_for_engines(self.world_size, timeout=60, interactive=False)
        return self._client

    def send(
        self, cell: Cell, on: Ranks, *, block: bool = True, timeout: float | None = None
    ) -> Task:
        features = _session_features(self.settings.features)
        for feature in features:
            feature.check(self, cell, arguments.targets(on, self.world_size))
        for feature in features:
            feature.prepare(self, cell)
        if cell.script is None:
            remember_cell(cell.file, cell.code, cell.screen)
        task = self._submit(cells.run, (cell,), on, block)
        task.result._watched = self.cluster.watching
        task.result._shared = self.cluster.plan.shared
        if not cell.scratch:
            self.history.sent(cell, task.result, timeout=timeout, size=self.world_size)
            task.on_failure = self.history.keep_modules
            self.last = task
            self.last_shown = task if cell.options.show else self.last_shown
        return task

    def _submit(
        self, function: Callable[..., Any], args: tuple[Any, ...], on: Ranks, block: bool = True
    ) -> Task:
        ranks = arguments.targets(on, self.world_size)
        while True:
            with self.supervisor.lock:
                self._postpone_idle_stop()
                self.check_alive()
                if not (earlier := self._in_the_way(ranks, block)):
                    if {*ranks} - {*self.cluster.engines, *self.supervisor.ledger.deaths}:
                        self._refill(ranks)
                    task = self.supervisor.submit(function, args, ranks)
                    task.blocking = block
                    return task
            self._quietly(earlier)
            if not (earlier.result.ok or earlier.blocking):
                text = f"An earlier --noblock cell failed.\n{CellError(earlier.result)}"
                print(text, file=sys.stderr, flush=True)

    def _in_the_way(self, ranks: tuple[int, ...], block: bool) -> Task | None:
        """A rank that skips a call in one cell must not answer it from the next.

        That goes for another thread's cell, and for a --noblock cell on the very same ranks.
        """
        for task in self.supervisor.ledger.tasks:
            if {*task.ranks} & {*ranks} if task.blocking else block and task.ranks == ranks:
                return task
        return None

    def _refill(self, ranks: tuple[int, ...]) -> None:
        """Try again for the ranks that a recovery had to leave out."""
        with Progress() as progress:
            self.cluster.await_machines(progress)
        summary, _ = recovery.recover(self.cluster, [], {}, {})
        if {*ranks} - {*self.cluster.engines}:
            raise ClusterError(summary)
        print(summary, flush=True)

    def collect(
        self,
        task: Task,
        view: CellView,
        *,
        check: bool = True,
        timeout: float | None = None,
    ) -> CellResult:
        if not task.done:
            self.check_alive()
            self.supervisor.wait(task, timeout, view.update)
            self._postpone_idle_stop()
        try:
            view.print_output(task)
            self.follow_up(task)
        finally:
            view.finish(task, raising=check)
        if check and not task.result.ok:
            raise CellError(task.result)
        return task.result

    def follow_up(self, task: Task) -> None:
        for feature in _session_features(task.features):
            feature.follow_up(self, task)

    def _quietly(self, task: Task, timeout: float | None = None) -> Task:
        view = CellView(stream=False)
        self.supervisor.wait(
            task, timeout, lambda *_: None if task.cell.scratch else view.update(*_)
        )
        view.clear()
        return task

    def scratch(
        self, code: str, options: CellOptions = PLAIN, file: str = "", timeout: float | None = None
    ) -> CellResult:
        """Run code silently, away from the user's variables and from `lab.show()`."""
        cell = Cell(code, file or f"{CELL_PREFIX}>", options, scratch=True)
        return self._quietly(self.send(cell, None), timeout).result

    def call(
        self, function: Callable[[dict[str, Any], *Args], T], *args: *Args, on: Ranks = None
    ) -> list[T]:
        """Call a function on each rank, with the user's variables. Its calls go unwatched."""
        return self.on_agent(jobs.unwatched, function, args, on=on)

    def on_agent(
        self, function: Callable[[Agent, Outcome, *Args], T], *args: *Args, on: Ranks = None
    ) -> list[T]:
        task = self._quietly(self._submit(function, args, on))
        if not task.result.ok:
            raise CellError(task.result)
        return [task.outcomes[rank].value for rank in task.ranks]

    def unanswered(self) -> dict[Channel, int]:
        """The channels on which an async call still lacks a partner, with its sequence number."""
        tallies = self.on_agent(jobs.tallies)
        found = {}
        for channel, (_, members) in {c: t for own in tallies for c, t in own.items()}.items():
            parties = members if channel.dst is None else (channel.src, channel.dst)
            made = {0 if r is None else tallies[r].get(channel, (0,))[0] for r in parties}
            if len(made) > 1:
                found[channel] = min(made)
        return found

    def rebuild(self) -> None:
        """Rebuild the groups, which drops every unanswered call."""
        with self.supervisor.lock:
            recovery.recover(self.cluster, [], {}, {})

    def options(self) -> list[devices.Option]:
        return devices.options(self.cluster.machine)

    def result(self, task: Task | None, missing: str) -> CellResult:
        if task is None:
            raise RuntimeError(missing)
        if not task.done:
            self.check_alive()
            self._quietly(task)
        return task.result

    def _postpone_idle_stop(self) -> None:
        if self._idle:
            self._idle.cancel()
        if self.settings.idle_minutes and not self.stopped:
            self._idle = threading.Timer(60 * self.settings.idle_minutes, self._stop_if_idle)
            self._idle.daemon = True
            self._idle.start()

    def _stop_if_idle(self) -> None:
        with self.supervisor.lock:
            if self.cluster.lost or threading.current_thread() is not self._idle:
                return
            vitals = self.supervisor.query("vitals")
            if len(vitals) < len(self.cluster.engines) or any(v.busy for v in vitals.values()):
                self._postpone_idle_stop()
                return
            self.cluster.lost = (
                f"The lab was stopped after {self.settings.idle_minutes:g} idle minutes, as "
                "RANKBOOK_IDLE_MINUTES asks."
            )
            self._close_client()
            self.cluster.stop()

    def restart(self) -> None:
        """Fresh ranks, with the same settings and seed and no variables."""
        self.last = self.last_shown = None
        self._close_client()
        try:
            self.check_alive()
            with Progress() as progress:
                self.cluster.await_machines(progress)
            recovery.restart(self.cluster)
            self._supervise()
        except ClusterError:
            self.stop()
            self._start()

    def stop(self) -> None:
        """End every process of the lab and remove its files."""
        self.stopped = True
        self._postpone_idle_stop()
        self._close_client()
        self.cluster.stop()
        if self.companion:
            self.companion.stop()

    def _close_client(self) -> None:
        if self._client is not None:
            self._client.close(linger=0)
            self._client = None

    def check_alive(self) -> None:
        self.cluster.check_alive()
