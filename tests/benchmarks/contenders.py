"""rankbook and its peers, each in a real Jupyter kernel."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from pathlib import Path

import psutil
from jupyter_client import KernelManager

from rankbook._cluster.limits import cores

MIB = 2**20
# Installed the ordinary way, the peer would add its extensions to JupyterLab.
PEER = Path(sys.prefix, "peer")
# A file for the rendezvous, because torch's TCP store would listen on every interface.
JOIN = """
import os, torch, torch.distributed as dist
dist.init_process_group("gloo", "file://{folder}/store", rank={rank}, world_size={ranks})
"""


def peer_env(ranks):
    """What rankbook sets for its ranks, so that no peer loses by having too many threads."""
    return {"OMP_NUM_THREADS": str(max(cores() // ranks, 1)), "GLOO_SOCKET_IFNAME": "lo"}


def torchrun(*arguments, **env):
    """A job of 2 ranks, with pipes to its input and output."""
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        *map(str, arguments),
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=os.environ | peer_env(2) | env, **pipes)


class Kernel:
    """Entering launches the kernel and its ranks. `began` is the time of the launch."""

    module = "ipykernel_launcher"
    magic = "%%px\n"

    def __init__(self, ranks, **options):
        self.ranks, self.options = ranks, options

    def env(self):
        return peer_env(self.ranks)

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.folder = stack.enter_context(tempfile.TemporaryDirectory())
            env = os.environ | self.env()
            env |= {"IPYTHONDIR": self.folder, "JUPYTER_PREFER_ENV_PATH": "1"}
            env["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), env["PATH"]])
            self.manager = KernelManager()
            command = [sys.executable, "-m", self.module, "-f", "{connection_file}"]
            self.manager.kernel_spec.argv = command
            log = stack.enter_context(Path(self.folder, "log").open("w"))
            self.began = time.perf_counter()
            self.manager.start_kernel(env=env, cwd=self.folder, stdout=log, stderr=log)
            self.process = psutil.Process(self.manager.provisioner.pid)
            stack.callback(self.end)
            self.client = self.manager.client()
            self.client.start_channels(hb=False)
            stack.callback(self.client.stop_channels)
            self.await_kernel()
            self.start()
            self.stack = stack.pop_all()
        return self

    def await_kernel(self):
        # wait_for_ready would add 0.2 s of its own to every contender.
        self.client.kernel_info()
        self.client.get_shell_msg(timeout=600)
        while not self.client.iopub_channel.msg_ready():
            self.client.kernel_info()
            self.client.get_shell_msg(timeout=600)

    def __exit__(self, *_):
        self.stack.close()

    def end(self):
        started = self.processes()
        self.manager.shutdown_kernel()
        for process in started:
            with contextlib.suppress(psutil.Error):
                process.kill()

    def run(self, code):
        """Run an ordinary cell. Returns its seconds, and keeps what it printed."""
        self.printed = ""

        def keep(message):
            if message["content"].get("name") == "stdout":
                self.printed += message["content"]["text"]

        began = time.perf_counter()
        reply = self.client.execute_interactive(code, output_hook=keep, timeout=600)["content"]
        seconds = time.perf_counter() - began
        if reply["status"] != "ok":
            raise RuntimeError(f"{self.name} failed in\n{code}\n" + "\n".join(reply["traceback"]))
        return seconds

    def on_ranks(self, code):
        return self.run(self.magic + code)

    def value(self, expression):
        self.run(f"import json; print(json.dumps({expression}))")
        return json.loads(self.printed)

    def since_launch(self, code):
        self.on_ranks(code)
        return time.perf_counter() - self.began

    def empty_cell_ms(self):
        return 1000 * statistics.median([self.on_ranks("pass") for _ in range(35)][5:])

    def processes(self):
        return [self.process, *self.process.children(recursive=True)]

    def pss_mib(self):
        return _total(self.processes(), lambda process: process.memory_full_info().pss) / MIB

    def cpu_seconds(self):
        """From the scheduler's own count: `cpu_times` has steps of 10 ms, too coarse for idling."""

        def nanoseconds(process):
            threads = Path(f"/proc/{process.pid}/task").glob("*/schedstat")
            return sum(int(thread.read_text().split()[0]) for thread in threads)

        return _total(self.processes(), nanoseconds) / 1e9

    def seconds_and_peak_mib(self, code):
        """The peak is of resident memory, which is cheap enough to read while the cell runs."""
        processes, sizes, done = self.processes(), [], threading.Event()

        def sample():
            sizes.append(_total(processes, lambda process: process.memory_info().rss))

        def keep_sampling():
            while not done.wait(0.05):
                sample()

        thread = threading.Thread(target=keep_sampling)
        thread.start()
        try:
            seconds = self.run(code)
        finally:
            done.set()
            thread.join()
        sample()
        return seconds, max(sizes) / MIB


def _total(processes, read):
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += read(process)
    return total


class Plain(Kernel):
    name, magic = "a plain kernel", ""

    def env(self):
        return {}

    def start(self):
        pass


class Rankbook(Kernel):
    name = "rankbook"

    def env(self):
        return {}

    def start(self):
        self.run(
            f"import rankbook\nlab = rankbook.start({self.ranks}, device='cpu', **{self.options})"
        )


class JupyterDistributed(Kernel):
    name = "jupyter-distributed"
    module = "jupyter_distributed.kernel"
    magic = ""

    def env(self):
        size = {"JUPYTER_DISTRIBUTED_WORLD_SIZE": str(self.ranks)}
        return super().env() | size | {"PYTHONPATH": str(PEER)}

    def start(self):
        rank = "int(os.environ['RANK'])"
        self.on_ranks(JOIN.format(folder=self.folder, rank=rank, ranks=self.ranks))


class Ipyparallel(Kernel):
    name = "ipyparallel"

    def start(self):
        self.run(
            "import ipyparallel\n"
            f"client = ipyparallel.Cluster(n={self.ranks}).start_and_connect_sync(activate=True)\n"
            "lab = client[:]\n"
            f"lab.scatter('rank', range({self.ranks}), flatten=True, block=True)"
        )
        self.on_ranks(JOIN.format(folder=self.folder, rank="rank", ranks=self.ranks))
