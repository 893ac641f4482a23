"""The lab's processes: starting them, replacing them, and talking to the ranks."""

import errno
import itertools
import os
import re
import select
import signal
import sys
import time
from collections.abc import Callable, Collection
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple

from rankbook._cluster import limits, requirements
from rankbook._cluster.forkserver import ForkServerClient, forks, hash_seeds, place
from rankbook._cluster.placement import Placement
from rankbook._cluster.settings import Settings
from rankbook._core import devices, network
from rankbook._core.findings import wrapped
from rankbook._core.protocol import (
    Connected,
    Death,
    DeviceStuckError,
    Frame,
    Group,
    Job,
    Outcome,
    is_users,
)
from rankbook._core.remote import RemoteModule
from rankbook._core.text import plural

if TYPE_CHECKING:
    from rankbook._cluster.join_server import JoinServer
    from rankbook._cluster.link import ControlLink
    from rankbook._rank import jobs
else:
    jobs = RemoteModule("rankbook._rank.jobs")

# A cold start from a network file system can take minutes.
START_TIMEOUT = 600.0
# A rank may spend a minute on aborting its old groups, during which it cannot stop.
BUILD_TIMEOUT, CANCEL_TIMEOUT = 600.0, 70.0
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


class Reply(NamedTuple):
    rank: int
    # The name of the request, or "died".
    name: str
    token: int
    value: Any


class ClusterError(RuntimeError):
    """A process that the lab needs did not start, or is gone."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of rankbook's own frames."""
        return wrapped(str(self)).splitlines()


class PortTakenError(ClusterError):
    """ipyparallel chooses its ports before it binds them, and another process may be quicker."""


class StuckError(ClusterError):
    """Only a restart can give the ranks a group again."""


class Cluster:
    def __init__(self, settings: Settings, progress: Callable[[str], None]) -> None:
        self.settings = settings
        self.engines: dict[int, str] = {}
        self.pids: dict[str, int] = {}
        self.watching = settings.watch
        self.lost = ""
        # What the ranks' torch or ipykernel cannot do.
        self.notes: list[str] = []
        self.tokens = itertools.count(1)
        self.join_server: JoinServer | None = None
        self._epochs = itertools.count()
        self._inbox: list[Reply] = []
        self._link: ControlLink | None = None
        self._clocks_set = 0.0
        self._started = False
        # The ranks that have yet to answer for the first time.
        self._launching: set[int] = set()
        self._free = limits.free_memory()
        shared = settings.machines > 1
        packages = (sys.modules[type(feature).__module__] for feature in settings.features)
        modules = [f"{p.__name__}.on_rank" for p in packages if hasattr(p, "__path__")]
        self.forkserver = ForkServerClient(
            settings.preload,
            settings.env,
            hash_seeds(settings),
            settings.address,
            shared,
            [*filter(find_spec, modules)],
        )
        try:
            self._start(progress)
        except BaseException:
            self.stop()
            raise

    def _start(self, progress: Callable[[str], None]) -> None:
        progress("loading torch")
        # Checked and imported while the fork server is busy with its own imports.
        if problem := requirements.unmet():
            raise ClusterError(problem)
        from rankbook._cluster.join_server import JoinServer
        from rankbook._cluster.link import ControlLink

        settings = self.settings
        self.connection, self._engine_connection = self._await_service("controller")
        self._link = ControlLink(self.connection, self.forkserver.descriptor)
        if settings.machines > 1:
            self.join_server = JoinServer(settings.address, settings)
            if settings.launcher:
                self.join_server.launch(settings.launcher, str(self.forkserver.folder))
        self.machine = devices.Machine(*self._await_service("probe"))
        self.placement = Placement(settings, self.machine)
        self.plan = self.placement.plan
        self.ranks = tuple(range(len(self.plan.devices)))
        if settings.ranks is None:
            sharing = forks() and not settings.hashes_apart
            limits.check_ranks(len(self.ranks), sharing, settings.machines, self._free)
        self._store = settings.address, self._await_service("store")
        self.await_machines(progress)
        progress(f"starting {len(self.ranks)} engines")
        self.launch(self.ranks)
        progress("joining the process group")
        self.connect([], 1)
        self._started = True

    def resize(self, settings: Settings) -> None:
        """End the ranks, and place the next ones by these settings. It is for one machine."""
        self.kill(self.ranks)
        self.settings, self.placement = settings, Placement(settings, self.machine)
        self.plan = self.placement.plan
        self.ranks = tuple(range(len(self.plan.devices)))

    def vacant(self) -> list[int]:
        """The ranks whose machine is not there."""
        numbers = self.join_server.vacant() if self.join_server else []
        return [rank for number in numbers for rank in self.placement.ranks_on(number)]

    def await_machines(self, progress: Callable[[str], None]) -> None:
        """For as long as it takes, where a person is to run the command."""
        if self.join_server is None:
            return
        while missing := len(self.join_server.vacant()):
            if not self._started and (problem := self.join_server.overdue()):
                raise ClusterError(problem)
            lines = [f"waiting for {plural(missing, 'more machine')}. Run this on each:"]
            progress("\n".join([*lines, f"  {self.join_server.command}", *self.join_server.notes]))
            self._pump(0.1)
        for guest in self.join_server.guests.values():
            assert guest.machine
            self.placement.check(guest.about["name"], guest.machine)

    def _await_service(self, name: str) -> Any:
        deadline = time.monotonic() + START_TIMEOUT
        while (value := self.forkserver.published(name)) is None:
            select.select([self.forkserver.descriptor], [], [], 0.005)
            self._read_events()
            if time.monotonic() > deadline:
                raise ClusterError(f"The lab's {name} did not start.\n{self.forkserver.log()}")
        return value

    def _read_events(self) -> None:
        for event in self.forkserver.events() + (
            self.join_server.events() if self.join_server else []
        ):
            name = event["name"]
            if "pid" in event:
                self.pids[name] = event["pid"]
            elif "vanished" in event:
                # A person can fix the machine and join again, but a launcher tries only once.
                if self.join_server and self.settings.launcher and not self._started:
                    raise ClusterError(
                        "\n".join([f"{name} has left the lab.", *self.join_server.notes])
                    )
                for rank in list(self.engines):
                    if self.placement.machine_of(rank) == event["vanished"]:
                        self._note_death(rank, Death(0, [], machine=name), {})
            elif (dead := self._rank_of(name)) is not None:
                written = {stream: event[stream] for stream in ("stdout", "stderr")}
                self._note_death(dead, Death(event["code"], _frames(event["stack"])), written)
            elif name == "probe" and not event["code"]:
                self.pids.pop(name)
            elif self._started:
                self.lost = f"The lab's {name} process {_ended(event['code'])}, which ends the lab."
                self.stop()
                self.check_alive()
            else:
                headline = f"The lab's {name} process could not start{_signalled(event['code'])}."
                self.lost = f"{headline}\n{self.forkserver.log()}".strip()
                taken = name == "controller" and os.strerror(errno.EADDRINUSE) in self.lost
                raise (PortTakenError if taken else ClusterError)(self.lost)

    def check_alive(self) -> None:
        if self.lost:
            raise ClusterError(f"{self.lost} Call lab.restart() for fresh ranks.")

    def take_deaths(self) -> dict[int, Death]:
        """Those that `receive` has not handed out."""
        self._pump(0)
        deaths = {reply.rank: reply.value[0] for reply in self._inbox if reply.name == "died"}
        self._inbox = [reply for reply in self._inbox if reply.name != "died"]
        return deaths

    def _note_death(self, rank: int, death: Death, written: dict[str, str]) -> None:
        self.pids.pop(self.engines.pop(rank), None)
        self.link.unregister(rank)
        self._inbox.append(Reply(rank, "died", 0, (death, written)))

    def _rank_of(self, engine: str) -> int | None:
        return next((rank for rank, name in self.engines.items() if name == engine), None)

    @property
    def link(self) -> "ControlLink":
        assert self._link
        return self._link

    def _command(self, rank: int, command: dict[str, Any]) -> None:
        """To the fork server on the rank's machine."""
        if self.join_server and (number := self.placement.machine_of(rank)):
            self.join_server.send(number, command)
        else:
            self.forkserver.send(command)

    def launch(self, ranks: Collection[int]) -> None:
        here = {"cores": limits.cores(), "interface": network.interface_of(self.settings.address)}
        for rank in ranks:
            number = self.placement.machine_of(rank)
            host = self.join_server.guests[number].about if self.join_server and number else here
            name = self.engines[rank] = f"rank{rank}-{next(self.tokens)}"
            spec = self.placement.spec(rank, host, self._store)
            self._command(rank, {**spec, "name": name, "connection": self._engine_connection})
        self._launching = {*ranks, *(self._launching & {*self.engines})}
        # The controller drops what is sent to an engine that has not connected yet.
        self.ask(sorted(self._launching), "poll", set(), set(), timeout=START_TIMEOUT, repeat=0.02)
        self._launching = set()
        self._clocks_set = 0.0

    def connect(self, subgroups: list[Group], count: int) -> list[str]:
        """Have every rank build its groups. Returns their remarks for the user."""
        local = self.placement.groups()
        subgroups = local + [g for g in subgroups if g.name not in {own.name for own in local}]
        args = next(self._epochs), subgroups, count, self.settings.features
        job = Job(next(self.tokens), jobs.connect, args, place())
        outcomes: dict[int, Outcome] = {}
        self.send(self.ranks, "submit", job, token=job.id)
        try:
            self._await(self.ranks, job.id, outcomes, BUILD_TIMEOUT, strict=True)
        except StuckError:
            raise
        except ClusterError:
            if self._started and self.watching and not self.lost:
                self._cancel_connect(job, outcomes)
            raise
        replies: list[Connected] = [outcome.value for outcome in outcomes.values()]
        self.watching = all(reply.watching for reply in replies)
        self.notes = list(dict.fromkeys(note for reply in replies for note in reply.lacking))
        return sorted({remark for reply in replies for remark in reply.remarks})

    def _cancel_connect(self, job: Job, outcomes: dict[int, Outcome]) -> None:
        """Bring back the ranks that are waiting for one that has died or failed."""
        self.ask(self.ranks, "prepare_abort", timeout=CANCEL_TIMEOUT, strict=False)
        self._await(self.ranks, job.id, outcomes, CANCEL_TIMEOUT, strict=False)
        usable = {rank for rank, outcome in outcomes.items() if not outcome.device_error}
        self.kill({*self.engines} - usable)

    def set_clocks(self) -> None:
        """Put the other machines' ranks on the notebook's clock, at most once a minute."""
        if self.join_server is None or time.time() < self._clocks_set + 60:
            return
        self._clocks_set = time.time()
        for number in list(self.join_server.guests):
            ranks, readings = self.placement.ranks_on(number), []
            for _ in range(8):
                before = time.time()
                answers = self.ask(ranks[:1], "adjust_clock", None, timeout=0.25, strict=False)
                trip = time.time() - before
                readings += [(trip, before + trip / 2 - theirs) for theirs in answers.values()]
            if readings:
                # The quickest round trip leaves the least doubt about when the clock was read.
                self.send(ranks, "adjust_clock", min(readings)[1])

    def kill(self, ranks: Collection[int]) -> None:
        """End these ranks' processes, and forget whatever they still had to say."""
        for rank in {*ranks} & {*self.engines}:
            self._command(rank, {"kill": self.engines[rank]})
        while {*ranks} & {*self.engines}:
            self._pump(0.05)
        self._inbox = [reply for reply in self._inbox if reply.rank not in ranks]

    def send(self, ranks: Collection[int], name: str, *args: Any, token: int = 0) -> None:
        self.check_alive()
        self.link.send([self.engines[r] for r in ranks if r in self.engines], name, args, token)

    def _pump(self, timeout: float) -> None:
        self.check_alive()
        for content, value in self.link.receive(timeout):
            if (rank := self._rank_of(content["engine"])) is not None:
                self._inbox.append(Reply(rank, content["name"], content["token"], value))
        self._read_events()

    def receive(self, timeout: float) -> list[Reply]:
        self._pump(0 if self._inbox else timeout)
        replies, self._inbox = self._inbox, []
        return replies

    def ask(
        self,
        ranks: Collection[int],
        name: str,
        *args: Any,
        timeout: float,
        repeat: float = 0,
        strict: bool = True,
    ) -> dict[int, Any]:
        """Send a request and await every answer. If `strict`, any failure is a ClusterError."""
        token, answers = -next(self.tokens), dict[int, Any]()

        def send(missing: Collection[int]) -> None:
            self.send(missing, name, *args, token=token)

        send(ranks)
        self._await(ranks, token, answers, timeout, strict, send if repeat else None, repeat or 0.1)
        return answers

    def _await(
        self,
        ranks: Collection[int],
        token: int,
        answers: dict[int, Any],
        timeout: float,
        strict: bool,
        remind: Callable[[Collection[int]], None] | None = None,
        period: float = 0.1,
    ) -> None:
        """Add to `answers` until each of the ranks has answered, or has died."""
        deadline, again = time.monotonic() + timeout, time.monotonic() + period
        while True:
            answers |= {reply.rank: reply.value for reply in self._inbox if reply.token == token}
            self._inbox = [reply for reply in self._inbox if reply.token != token]
            if strict:
                self._check_answers(ranks, answers)
            if not (missing := [r for r in ranks if r not in answers and r in self.engines]):
                return
            if time.monotonic() > deadline:
                if not strict:
                    return
                raise ClusterError(f"Rank {missing[0]} did not answer within {timeout:.0f} s.")
            if remind and time.monotonic() >= again:
                remind(missing)
                again = time.monotonic() + period
            self._pump(period)

    def _check_answers(self, ranks: Collection[int], answers: dict[int, Any]) -> None:
        for reply in self._inbox:
            if reply.name == "died" and reply.rank in ranks:
                raise ClusterError(self._death_message(reply.rank, *reply.value))
        for rank in ranks:
            if rank not in self.engines:
                raise ClusterError(f"Rank {rank} is gone.")
            if raised := getattr(answers.get(rank), "raised", None):
                kind = StuckError if raised.kind == DeviceStuckError.__name__ else ClusterError
                text = raised.text.removeprefix(f"{DeviceStuckError.__module__}.{raised.kind}: ")
                raise kind(f"Rank {rank} could not join: {text}")

    def _death_message(self, rank: int, death: Death, written: dict[str, str]) -> str:
        guest = self.join_server and self.join_server.guests.get(self.placement.machine_of(rank))
        where = f" on {guest.about['name']}" if guest else ""
        what = "could not start" if rank in self._launching else "ended unexpectedly"
        why = f": {death.machine} no longer answers" if death.machine else _signalled(death.code)
        return f"Rank {rank}{where} {what}{why}.\n{written.get('stderr', '')[-4000:]}".strip()

    def stop(self) -> None:
        self.lost = self.lost or "The lab has been stopped."
        if self._link:
            self._link.close()
        if self.join_server:
            self.join_server.close()
        self.forkserver.stop()


def _signalled(code: int) -> str:
    return f": it got signal {-code} ({signal.strsignal(-code)})" if code < 0 else ""


def _ended(code: int) -> str:
    return f"was killed by signal {-code}" if code < 0 else "has ended"


def _frames(dump: str) -> list[Frame]:
    """The user's frames in what faulthandler wrote of the thread that died."""
    entries = _FRAME.findall(dump.rpartition("Current thread")[2].partition("\n\n")[0])
    return [
        Frame(file, int(line), function, True)
        for file, line, function in reversed(entries)
        if is_users(file)
    ]
