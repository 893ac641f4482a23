"""The notebook's end of the fork server, which starts and ends every other process of a lab."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rankbook._cluster.requirements import pip
from rankbook._cluster.settings import Settings
from rankbook._confine import FOLDER_VARIABLE
from rankbook._core.processes import ProcessTree, python_command
from rankbook._core.protocol import ServerSpec, working_directory
from rankbook._core.wire import JsonLines

# The collector would take a tenth of the imports' time. The fork server's children enable it again.
_BOOT = "import gc; gc.disable(); from rankbook._rank.launch.forkserver import main; main()"


def hash_seed(settings: Settings, rank: int) -> int | None:
    """None where the user has fixed one for all ranks, which then holds under torchrun too.

    Each seed costs a fork server, so by default the ranks alternate between two. They follow from
    the lab's seed, so that a report replays with the same orders of sets.
    """
    if settings.hashes_apart:
        return (settings.seed + rank) % 2**32
    if settings.hash_seed:
        return None
    return (settings.seed + (rank % 2 if forks() else rank)) % 2**32


def hash_seeds(settings: Settings) -> list[int]:
    """Those that this machine is known to need, before its devices are counted."""
    ranks = range(settings.ranks // settings.machines if settings.ranks else 2)
    seeds = (hash_seed(settings, rank) for rank in ranks)
    return list(dict.fromkeys(seed for seed in seeds if seed is not None))


def forks() -> bool:
    """Forking after torch is loaded is safe on Linux only."""
    default = "fork" if sys.platform == "linux" else "spawn"
    return os.environ.get("RANKBOOK_START_METHOD", default).strip().lower() == "fork"


def place() -> tuple[str, list[str]]:
    return working_directory(), [str(entry) for entry in sys.path]


class ForkServerClient:
    def __init__(
        self,
        preload: Sequence[str],
        env: dict[str, str],
        seeds: Sequence[int],
        address: str | None,
        shared: bool = False,
        modules: Sequence[str] = (),
    ) -> None:
        """It serves the controller and the store on `address`, if any; `shared` encrypts."""
        env = {k: v for k, v in os.environ.items() if not k.startswith("IPP_")} | env
        # Each rank sets its own share of the cores. Until then, no library starts a pool.
        own_threads = "OMP_NUM_THREADS" not in env
        env.setdefault("OMP_NUM_THREADS", "1")
        if seeds:
            env["PYTHONHASHSEED"] = str(seeds[0])
        self.folder = Path(tempfile.mkdtemp(prefix="rankbook-", dir=env.get(FOLDER_VARIABLE)))
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        # On SIGTERM the fork server reaps its children, which leaves no zombies behind.
        self._tree = ProcessTree(
            python_command(_BOOT), grace=1, folder=self.folder, env=env, **pipes
        )
        self._process, self.stop = self._tree.process, self._tree.stop
        assert self._process.stdout
        self.descriptor = self._process.stdout.fileno()
        os.set_blocking(self.descriptor, False)
        self._lines = JsonLines()
        spec = ServerSpec(
            folder=str(self.folder),
            path=place()[1],
            preload=preload,
            modules=modules,
            address=address,
            shared=shared,
            fork=forks(),
            hash_seeds=seeds,
            own_threads=own_threads,
            pip=pip(),
        )
        self.send({**spec})

    def send(self, command: dict[str, Any]) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps(command).encode() + b"\n")

    def events(self) -> list[dict[str, Any]]:
        try:
            data = os.read(self.descriptor, 1 << 16)
        except BlockingIOError:
            return []
        if not data:
            return [{"name": "helper", "code": 1}]
        return self._lines.feed(data)

    def published(self, name: str) -> Any:
        """What one of the services beside the ranks has said of itself, or None."""
        path = self.folder / f"{name}.json"
        return json.loads(path.read_text()) if path.exists() else None

    def log(self) -> str:
        return self._tree.log()[-4000:]
