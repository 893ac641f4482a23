"""Starts jobs as torchrun does, but forks them, so that torch is imported once for all.

For each line of its input, it forks a launcher and prints that process's id. The launcher gives
its ranks torchrun's variables and a store, ends them all once one has failed, passes SIGTERM and
SIGINT on to them, and writes its exit code into a file.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import sys
from pathlib import Path

import torch.distributed as dist

from rankbook._cli import main

# What DDP, FSDP2 and optimizers import when they are first used.
LATER = "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor.parallel"


def fork():
    """In a session of its own, as torchrun's ranks are."""
    if not (pid := os.fork()):
        os.setsid()
    return pid


def reap(*_):
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def serve():
    """Returns in a launcher, with its job."""
    signal.signal(signal.SIGCHLD, reap)
    for line in sys.stdin:
        if not (pid := fork()):
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return json.loads(line)
        print(pid, flush=True)
    sys.exit()


def launch(job):
    """Returns in a rank."""
    os.chdir(job["folder"])
    output = os.open(job["output"], os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    listener = socket.create_server(("127.0.0.1", 0))
    port, size = listener.getsockname()[1], job["ranks"]
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE=str(size))
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", TORCHELASTIC_RESTART_COUNT="0")
    ranks = {}
    for rank in range(size):
        if not (pid := fork()):
            listener.close()
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
            return
        ranks[pid] = rank
    Path(f"{job['output']}.ranks").write_text(json.dumps(list(ranks)))
    _store = dist.TCPStore(
        "127.0.0.1", port, None, True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    Path(f"{job['output']}.exit").write_text(str(supervise(ranks)))
    os._exit(0)


def supervise(ranks):
    def end(number, _=None):
        for pid in ranks:
            os.kill(pid, number)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, end)
    failed = False
    while ranks:
        pid = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT).si_pid
        del ranks[pid]
        if os.waitpid(pid, 0)[1] and not failed:
            failed = True
            end(signal.SIGTERM)
    return int(failed)


if __name__ == "__main__":
    # A test runner in the background ignores SIGINT, and its children inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name in (*LATER, "rankbook._features.recording.on_rank"):
        importlib.import_module(name)
    # The ranks' exits then leave these objects alone.
    gc.freeze()
    launch(job := serve())
    if job["command"][0] == "record":
        sys.exit(main(job["command"]))
    sys.argv[:] = job["command"]
    runpy.run_path(sys.argv[0], run_name="__main__")
