"""The notebook's end of the process that makes plans, which stays for a few minutes after one."""

import multiprocessing
import os
import tempfile
import threading

from rankbook._cluster.forkserver import forks
from rankbook._cluster.limits import cores
from rankbook._confine.sandbox import Sandbox
from rankbook._core.processes import ProcessTree, python_command
from rankbook._features.plan.job import PlanJob, PlanOutcome

_BOOT = (
    "from rankbook._confine import sandbox; sandbox.enter(); "
    "from rankbook._features.plan.on_rank.server import serve; serve({}, {}, {})"
)
_ENV = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


class _Server:
    def __init__(self) -> None:
        self.origin, self.sandbox = _origin(), Sandbox("a plan")
        self.connection, theirs = multiprocessing.Pipe()
        with theirs:
            self.tree = ProcessTree(
                python_command(_BOOT.format(theirs.fileno(), forks(), cores())),
                pass_fds=[theirs.fileno()],
                env=self.sandbox.environment(os.environ | _ENV),
            )

    def stop(self) -> str:
        """Returns the end of its log."""
        self.connection.close()
        log = self.tree.stop() or ""
        self.sandbox.remove()
        return log[-2000:]


_server: _Server | None = None
_lock = threading.RLock()


def _origin() -> tuple[int, dict[str, str]]:
    """Libraries read the environment as they are imported. pytest rewrites one name all along."""
    return os.getpid(), {**os.environ, "PYTEST_CURRENT_TEST": ""}


def stop() -> str:
    global _server
    server, _server = _server, None
    return server.stop() if server else ""


def run(jobs: list[PlanJob]) -> list[dict[int, PlanOutcome]]:
    """For each job, the outcomes by rank."""
    global _server  # noqa: PLW0603
    with _lock:
        # An idle server has nothing to say, unless it has ended.
        if _server and (_server.origin != _origin() or _server.connection.poll()):
            stop()
        server = _server = _server or _Server()
        try:
            # Each plan starts from the user's files, and not from what the last one wrote.
            server.sandbox.reset()
            server.sandbox.view.copy_ahead(jobs[0].folder or tempfile.gettempdir())
            server.connection.send(jobs)
            answer: str | list[dict[int, PlanOutcome]] = server.connection.recv()
            server.sandbox.reset()
        except (EOFError, OSError):
            raise RuntimeError(f"The plan's process ended unexpectedly.\n{stop()}") from None
        except BaseException:
            stop()
            raise
    if isinstance(answer, str):
        raise RuntimeError(answer)
    return answer
