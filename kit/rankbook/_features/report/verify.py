"""Runs a report's plain script under torchrun, as a maintainer would."""

import os
import subprocess
import sys
from pathlib import Path

from rankbook._confine.sandbox import NoConfinementError, Sandbox
from rankbook._core import network
from rankbook._core.devices import BACKENDS
from rankbook._core.processes import ProcessTree

MAX_LINES = 120
# Python runs this as it starts, in torchrun and in each rank. It then runs the one that it hides.
_SITECUSTOMIZE = f"""\
import importlib.machinery, importlib.util, os, sys
sys.path.append({str(Path(__file__).parents[3])!r})
from rankbook._confine import sandbox
sandbox.enter()
others = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
if hidden := importlib.machinery.PathFinder.find_spec(__name__, others):
    hidden.loader.exec_module(importlib.util.module_from_spec(hidden))
"""
# A store that torchrun opens listens on every interface, whatever address it is given. But it
# shares a multi-tenant store that its process already has on that port, so this opens one first.
_TORCHRUN = f"""\
import socket, sys
assert "rankbook._confine.sandbox" in sys.modules, "The script could not be confined."
from torch.distributed import TCPStore
from torch.distributed.run import main

listener = socket.create_server(({network.LOOPBACK!r}, 0))
host, port = listener.getsockname()
store = TCPStore(host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
where = [f"--master-addr={{host}}", f"--master-port={{port}}", f"--local-addr={{host}}"]
main([*where, *sys.argv[1:]])
"""


def on_loopback() -> dict[str, str]:
    """The environment variables that keep every backend's sockets on this machine."""
    loopback = network.interface_of(network.LOOPBACK)
    return {name: loopback for each in BACKENDS.values() if (name := each.interface_variable)}


def verify(script: str, name: str, ranks: int, limit: float) -> tuple[str, str]:
    """How it ended, and what it printed. It runs in an empty folder, so what is missing shows."""
    try:
        sandbox = Sandbox("the report's script")
    except NoConfinementError as error:
        return "was not run", str(error)
    try:
        return _run(sandbox, script, name, ranks, limit)
    finally:
        sandbox.remove()


def _run(sandbox: Sandbox, script: str, name: str, ranks: int, limit: float) -> tuple[str, str]:
    folder, boot = sandbox.folder / "work", sandbox.folder / "boot"
    for path, text in ((folder / name, script), (boot / "sitecustomize.py", _SITECUSTOMIZE)):
        path.parent.mkdir()
        path.write_text(text, encoding="utf-8")
    # torchrun takes its options from PET_* variables too, and they could choose another store.
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("PET_")}
    env = sandbox.environment({"OMP_NUM_THREADS": "1"} | inherited | on_loopback())
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(boot), env.get("PYTHONPATH")]))
    command = [sys.executable, "-c", _TORCHRUN, f"--nproc-per-node={ranks}", name]
    # On SIGTERM torchrun ends its workers, which have sessions of their own, within 30 s.
    tree = ProcessTree(command, grace=40, cwd=folder, env=env)
    try:
        ending = f"exited with code {tree.process.wait(limit)}"
    except subprocess.TimeoutExpired:
        ending = f"was still running after {limit:.0f} s, and was stopped"
    finally:
        log = tree.stop() or ""
    lines = log.replace(f"{folder}/", "").splitlines()
    if (extra := len(lines) - MAX_LINES) > 0:
        lines[MAX_LINES // 2 : -MAX_LINES // 2] = [f"… {extra:,} lines left out …"]
    return ending, "\n".join(lines)
