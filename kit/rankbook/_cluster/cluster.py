"""The lab's processes: starting them, replacing them, and talking to the ranks."""

import itertools
import os
import re
import select
import socket
import sys
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from rankbook import _devices
from rankbook._cluster import limits
from rankbook._cluster.helper import Helper
from rankbook._protocol import CELL_PREFIX, Death, Frame, Group, Job, Outcome, Settings

if TYPE_CHECKING:
    from rankbook._cluster.link import Link

# A cold start from a network file system can take minutes.
START_TIMEOUT = 600.0
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


class Reply(NamedTuple):
    rank: int
    # The name of the request, or "died".
    name: str
    token: int
    value: Any


class ClusterError(RuntimeError):
    """A process that the lab needs did not start, or is gone."""


def forks() -> bool:
    """Forking after torch is loaded is safe on Linux only."""
    default = "fork" if sys.platform == "linux" else "spawn"
    return os.environ.get("RANKBOOK_START_METHOD", default).strip().lower() == "fork"


def place() -> tuple[str, list[str]]:
    return os.getcwd(), [str(entry) for entry in sys.path]  # noqa: PTH109


class Cluster:
    def __init__(self, settings: Settings, progress: Callable[[str], None]) -> None:
        self.settings = settings
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("IPP_")} | settings.env
        self.engines: dict[int, str] = {}
        self.pids: dict[str, int] = {}
        self.watching = settings.watch
        self.lost = ""
        self.tokens = itertools.count(1)
        self._epochs = itertools.count()
        self._inbox: list[Reply] = []
        self._link: Link | None = None
        threads = str(max(limits.cores() // (settings.ranks or _devices.DEFAULT_CPU_RANKS), 1))
        self.helper = Helper(
            {"fork": forks(), "preload": settings.preload, "path": place()[1]},
            {"OMP_NUM_THREADS": threads} | self.env,
        )
        try:
            self._start(progress)
        except BaseException:
            self.stop()
            raise

    def _start(self, progress: Callable[[str], None]) -> None:
        progress("loading torch")
        # Imported while the helper is busy with its own imports.
        from rankbook._cluster.link import Link

        self.connection = self._await_service("controller")
        self._link = Link(self.connection, self.helper.descriptor)
        self.machine = _devices.Machine(*self._await_service("probe"))
        settings = self.settings
        self.plan = _devices.choose(settings.ranks, settings.backend, settings.device, self.machine)
        self.ranks = tuple(range(len(self.plan.devices)))
        self.store_port = self._await_service("store")
        progress(f"starting {len(self.ranks)} engines")
        self.launch(self.ranks)
        progress("joining the process group")
        self.connect([], 1)

    def _await_service(self, name: str) -> Any:
        deadline = time.monotonic() + START_TIMEOUT
        while (value := self.helper.published(name)) is None:
            select.select([self.helper.descriptor], [], [], 0.005)
            self._read_events()
            if time.monotonic() > deadline:
                raise ClusterError(f"The lab's {name} did not start.\n{self.helper.log()}")
        return value

    def _read_events(self) -> None:
        for event in self.helper.events():
            name = event["name"]
            if "pid" in event:
                self.pids[name] = event["pid"]
                continue
            self.pids.pop(name, None)
            if (rank := self._rank_of(name)) is not None:
                del self.engines[rank]
                self.link.unregister(rank)
                self._inbox.append(Reply(rank, "died", 0, self._last_words(name, event["code"])))
            elif name != "probe" or event["code"]:
                self.lost = f"The lab's {name} process has ended.\n{self.helper.log()}".strip()
                raise ClusterError(self.lost)

    def _last_words(self, name: str, code: int) -> tuple[Death, dict[str, str]]:
        dump = self.helper.read(f"{name}.stack").split("Current thread")[-1].split("\n\n")[0]
        frames = [
            Frame(file, int(line), function, True)
            for file, line, function in reversed(_FRAME.findall(dump))
            if file.startswith(CELL_PREFIX) or _is_users_file(file)
        ]
        written = {stream: self.helper.read(f"{name}.{stream}") for stream in ("stdout", "stderr")}
        for path in self.helper.folder.glob(f"{name}.*"):
            path.unlink()
        return Death(code, frames), written

    def _rank_of(self, engine: str) -> int | None:
        return next((rank for rank, name in self.engines.items() if name == engine), None)

    @property
    def link(self) -> "Link":
        assert self._link
        return self._link

    def _spec(self, rank: int) -> dict[str, Any]:
        size, settings = len(self.ranks), self.settings
        threads = self.env.get("OMP_NUM_THREADS", "")
        count = int(threads) if threads.isdigit() else max(limits.cores() // size, 1)
        loopback = next((n for _, n in socket.if_nameindex() if n in ("lo", "lo0")), "lo")
        defaults: dict[str, str] = {}
        for backend in _devices.BACKENDS.values():
            defaults |= backend.env | {backend.interface_variable: loopback}
        env = {name: value for name, value in defaults.items() if name and name not in self.env}
        env |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "OMP_NUM_THREADS": str(count)}
        env |= {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size), "GROUP_RANK": "0"}
        env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(self.store_port)}
        # As under torchrun, the store is already being served.
        env |= {"TORCHELASTIC_USE_AGENT_STORE": "True"}
        return {
            "name": f"rank{rank}-{next(self.tokens)}",
            "rank": rank,
            "local_rank": rank,
            "world_size": size,
            "device": self.plan.devices[rank],
            "backend": self.plan.backend,
            "seed": settings.seed,
            "watch": settings.watch,
            "ignore": settings.ignore,
            "env": env,
            "threads": max(count, 1),
            "store_port": self.store_port,
        }

    def launch(self, ranks: Collection[int]) -> None:
        for rank in ranks:
            spec = self._spec(rank)
            self.engines[rank] = spec["name"]
            self.helper.send(spec)
        # The controller drops what is sent to an engine that has not connected yet.
        self.ask(ranks, "poll", set(), set(), timeout=START_TIMEOUT, repeat=0.02)

    def connect(self, subgroups: list[Group], count: int) -> list[str]:
        """Have every rank build its groups. Returns their remarks for the user."""
        job = Job(
            next(self.tokens), "jobs:connect", (next(self._epochs), subgroups, count), place()
        )
        outcomes: dict[int, Outcome] = self.ask(self.ranks, "submit", job, timeout=120)
        self.watching = outcomes[0].value[0]
        return sorted({remark for outcome in outcomes.values() for remark in outcome.value[1]})

    def kill(self, ranks: Collection[int]) -> None:
        """End these ranks' processes, and forget whatever they still had to say."""
        for rank in {*ranks} & {*self.engines}:
            self.helper.send({"kill": self.engines[rank]})
        while {*ranks} & {*self.engines}:
            self._pump(0.05)
        self._inbox = [reply for reply in self._inbox if reply.rank not in ranks]

    def send(self, ranks: Collection[int], name: str, *args: Any, token: int = 0) -> None:
        self.link.send([self.engines[r] for r in ranks if r in self.engines], name, args, token)

    def _pump(self, timeout: float) -> None:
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
        token, answers = -next(self.tokens), {}
        deadline, again = time.monotonic() + timeout, 0.0
        while missing := [rank for rank in ranks if rank not in answers]:
            if time.monotonic() > deadline:
                if not strict:
                    break
                raise ClusterError(f"Rank {missing[0]} did not answer within {timeout:.0f} s.")
            if time.monotonic() >= again:
                self.send(missing, name, *args, token=token)
                again = time.monotonic() + (repeat or timeout)
            self._pump(repeat or 0.1)
            for reply in self._inbox:
                if strict and reply.name == "died" and reply.rank in ranks:
                    written = reply.value[1]["stderr"][-4000:]
                    raise ClusterError(f"Rank {reply.rank} ended unexpectedly.\n{written}".strip())
                if reply.token == token:
                    answers[reply.rank] = reply.value
                    if raised := getattr(reply.value, "raised", None):
                        raise ClusterError(f"Rank {reply.rank} could not join: {raised.text}")
            self._inbox = [reply for reply in self._inbox if reply.token != token]
        return answers

    def stop(self) -> None:
        self.lost = self.lost or "The lab has been stopped."
        if self._link:
            self._link.close()
        self.helper.stop()


def _is_users_file(file: str) -> bool:
    library = str(Path(os.__file__).parent), str(Path(__file__).parents[1]), "<"
    return not file.startswith(library) and "-packages/" not in file
