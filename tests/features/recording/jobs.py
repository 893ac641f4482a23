"""Real jobs under torchrun."""

import contextlib
import os
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import stand_ins
from helpers import alive, eventually

import rankbook

TESTS = Path(__file__).parents[2]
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


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


class Job:
    """`text` runs as train.py in `folder`, and is recorded in its `logs`."""

    def __init__(
        self, folder, text, ranks=2, *args, options=(), prefix=(), env=(), record=True, to="logs"
    ):
        self.logs, self.output = folder / to, folder / f"output-{free_port()}.txt"
        (folder / "train.py").write_text(text)
        options = options or ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        command = [*prefix, sys.executable, "-m", "torch.distributed.run", *options]
        command += [f"--nproc-per-node={ranks}", *["-m", "rankbook", "record", "--to", to] * record]
        path = [str(TESTS), str(Path(rankbook.__file__).parents[1])]
        with self.output.open("w") as output:
            self.process = subprocess.Popen(
                [*command, "train.py", *args],
                cwd=folder,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(path)} | dict(env),
                stdout=output,
                stderr=subprocess.STDOUT,
            )

    def wait(self):
        return self.process.wait(200)

    def printed(self):
        return self.output.read_text()

    def ranks(self):
        children = psutil.Process(self.process.pid).children()
        return {int(child.environ()["RANK"]): child for child in children}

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
