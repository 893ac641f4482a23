"""Real jobs, under torchrun or under a launcher that forks them."""

import atexit
import contextlib
import functools
import itertools
import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import stand_ins
from helpers import alive, eventually

import rankbook

TESTS = Path(__file__).parents[2]
LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
_NUMBERS = itertools.count()
# One line, so that a program's own lines are one further down.
PRELUDE = (
    "import os, time, torch, torch.distributed as dist; {imports}"
    "dist.init_process_group({backend!r}); "
    "rank, world_size, device = dist.get_rank(), dist.get_world_size(), torch.device('cpu')\n"
)


def script(code, backend="gloo"):
    imports = "import stand_ins.queued; " * (backend != "gloo")
    if imports:
        stand_ins.arguments(backend)
    return PRELUDE.format(imports=imports, backend=backend) + textwrap.dedent(code).lstrip("\n")


def environment():
    path = [str(TESTS), str(Path(rankbook.__file__).parents[1])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(path), "OMP_NUM_THREADS": "1"}


@functools.cache
def _server():
    server = subprocess.Popen(
        [sys.executable, Path(__file__).with_name("launcher.py")],
        env=environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    atexit.register(server.communicate)
    return server


class _Forked:
    """A launcher of launcher.py's, with what `Job` uses of a `Popen`."""

    def __init__(self, output, **job):
        self.exit, server = Path(f"{output}.exit"), _server()
        print(json.dumps(job | {"output": str(output)}), file=server.stdin, flush=True)
        self.pid = int(server.stdout.readline())
        self.processes = []
        with contextlib.suppress(psutil.NoSuchProcess):
            self.processes = [psutil.Process(self.pid)]

    def poll(self):
        if alive(self.processes):
            return None
        return int(self.exit.read_text()) if self.exit.exists() else -signal.SIGKILL

    def wait(self, timeout=60):
        if psutil.wait_procs(self.processes, timeout)[1]:
            raise subprocess.TimeoutExpired("the job", timeout)
        return self.poll()


class Job:
    """`text` runs as train.py in `folder`, and is recorded in its `logs`.

    With the options of `torchrun` it runs under that, which costs seconds for each process.
    """

    def __init__(
        self, folder, text, ranks=2, *args, torchrun=None, prefix=(), env=(), record=True, to="logs"
    ):
        self.logs, self.output = folder / to, folder / f"output-{next(_NUMBERS)}.txt"
        self.output.touch()
        (folder / "train.py").write_text(text)
        command = [*["record", "--to", to] * record, "train.py", *args]
        if torchrun is None:
            self.process = _Forked(self.output, folder=str(folder), ranks=ranks, command=command)
            return
        launcher = [*prefix, sys.executable, "-m", "torch.distributed.run", *torchrun]
        with self.output.open("w") as output:
            self.process = subprocess.Popen(
                [*launcher, f"--nproc-per-node={ranks}", *["-m", "rankbook"] * record, *command],
                cwd=folder,
                env=environment() | dict(env),
                stdout=output,
                stderr=subprocess.STDOUT,
            )

    def wait(self):
        return self.process.wait(200)

    def printed(self):
        return self.output.read_text()

    def ranks(self):
        """The processes of a forked job."""
        return [*map(psutil.Process, json.loads(Path(f"{self.output}.ranks").read_text()))]

    def until(self, condition):
        """The first reading of the job that meets the condition."""

        def look():
            over = self.process.poll() is not None
            with contextlib.suppress(ValueError, FileNotFoundError):
                if condition(recording := rankbook.read_recording(self.logs)):
                    return recording
            assert not over, f"{self.printed()}\n{rankbook.read_recording(self.logs)}"
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(0.3)
            return None

        return eventually(look, 120)

    def kill(self):
        """All at once, as when a machine goes down."""
        with contextlib.suppress(psutil.NoSuchProcess):
            launcher = psutil.Process(self.process.pid)
            processes = [launcher, *launcher.children(recursive=True)]
            for act in (psutil.Process.suspend, psutil.Process.kill):
                for process in processes:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        act(process)
            eventually(lambda: not alive(processes))
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.kill()
