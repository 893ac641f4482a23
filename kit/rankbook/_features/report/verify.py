"""Runs a report's plain script under torchrun, as a maintainer would."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from rankbook._core import network
from rankbook._core.devices import BACKENDS

MAX_LINES = 120


def verify(script: str, name: str, ranks: int, limit: float) -> tuple[str, str]:
    """How it ended, and what it printed. It runs in an empty folder, so what is missing shows."""
    loopback = network.interface_of(network.LOOPBACK)
    env = {
        variable: loopback for each in BACKENDS.values() if (variable := each.interface_variable)
    }
    env |= {"OMP_NUM_THREADS": "1"} | dict(os.environ)
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += [f"--local-addr={network.LOOPBACK}", f"--nproc-per-node={ranks}", name]
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryFile("w+", errors="replace") as log,
    ):
        Path(folder, name).write_text(script, encoding="utf-8")
        process = subprocess.Popen(
            command, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
        try:
            ending = f"exited with code {process.wait(limit)}"
        except subprocess.TimeoutExpired:
            ending = f"was still running after {limit:.0f} s, and was stopped"
        finally:
            # torchrun ends its workers on this signal.
            process.terminate()
            process.wait()
        log.seek(0)
        lines = log.read().replace(f"{folder}/", "").splitlines()
    if (extra := len(lines) - MAX_LINES) > 0:
        lines[MAX_LINES // 2 : -MAX_LINES // 2] = [f"… {extra:,} lines left out …"]
    return ending, "\n".join(lines)
