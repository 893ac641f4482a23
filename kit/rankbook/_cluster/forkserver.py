"""The notebook's end of the helper process, which starts and ends every other one."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rankbook._cluster.requirements import pip
from rankbook._cluster.settings import Settings
from rankbook._confine import FOLDER_VARIABLE
from rankbook._core.protocol import ServerSpec, working_directory
from rankbook._core.wire import JsonLines

# -P keeps a file such as the user's own random.py from shadowing what the helper imports. The
# collector would take a tenth of their time, and is enabled again in the helper's children.
_BOOT = (
    f"import gc, sys; gc.disable(); sys.path.append({str(Path(__file__).parents[2])!r}); "
    "from rankbook._rank.launch.forkserver import main; main()"
)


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
        # Still readable after the helper has removed the folder.
        self._log = (self.folder / "helper.log").open("a+", errors="replace")
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            bufsize=0,
            env=env,
            # Jupyter interrupts the kernel's whole process group.
            start_new_session=True,
        )
        assert self._process.stdout
        self.descriptor = self._process.stdout.fileno()
        os.set_blocking(self.descriptor, False)
        self._lines = JsonLines()
        self.stop = weakref.finalize(self, _end, self._process, self.folder, self._log, os.getpid())
        spec = ServerSpec(
            folder=str(self.folder),
            parent=os.getpid(),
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
        self._log.seek(0)
        return self._log.read()[-4000:]


def _end(process: "subprocess.Popen[bytes]", folder: Path, log: Any, owner: int) -> None:
    if os.getpid() != owner:
        return
    with process, log:
        # The helper reaps its children on this signal, which leaves no zombies behind.
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(1)
        # If it was killed itself, the others live on in its group.
        if process.returncode is None or folder.exists():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
    shutil.rmtree(folder, ignore_errors=True)
