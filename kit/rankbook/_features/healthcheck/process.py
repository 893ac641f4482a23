"""Supervises the process that does a machine's check, so that the command never hangs."""

import json
import os
import select
import subprocess
import sys
from typing import IO, Any

from rankbook._core.devices import BACKENDS
from rankbook._core.processes import ProcessTree
from rankbook._core.wire import JsonLines
from rankbook._features.healthcheck.spec import Spec
from rankbook._features.healthcheck.summary import CheckSummary

# In seconds: for a first import from a network file system, and on top of a step's own limit.
LOADING, MARGIN = 300, 10
_VERBOSE = {"TORCH_CPP_LOG_LEVEL": "INFO"} | {
    name: value for backend in BACKENDS.values() for name, value in backend.verbose.items()
}


def supervise(spec: Spec, summary: CheckSummary, *, verbose: bool) -> None:
    """Afterwards the summary has its verdict, and nothing of the process is left."""
    command = [sys.executable, "-P", "-m", "rankbook._features.healthcheck", json.dumps(vars(spec))]
    options: dict[str, Any] = {"stderr": None, "env": _VERBOSE | os.environ} if verbose else {}
    tree = ProcessTree(command, stdout=subprocess.PIPE, **options)
    try:
        assert tree.process.stdout
        silence = _relay(tree.process.stdout, summary, spec)
    finally:
        log = tree.stop() or ""
    if summary.ok is None:
        summary.fail("\n".join([silence, *log.splitlines()[-5:]]))


def _relay(events: IO[bytes], summary: CheckSummary, spec: Spec) -> str:
    """Pass events on until there are no more. Returns what to say if the last was not the end."""
    patience, lines = LOADING, JsonLines()
    try:
        while select.select([events], [], [], patience)[0]:
            if not (data := events.read(1 << 16)):
                return "The check's own process ended early."
            for event in lines.feed(data):
                if event["event"] == "lost":
                    return _lost(summary, spec, event["text"])
                if event["event"] == "step":
                    patience = event["seconds"] + MARGIN
                summary.take(**event)
    except KeyboardInterrupt:
        return "Interrupted."
    return _lost(summary, spec, f"no answer for {patience:g} s")


def _lost(summary: CheckSummary, spec: Spec, why: str) -> str:
    if summary.stage == "loading":
        return f"torch did not load ({why}). Try: python -c 'import torch'"
    if not summary.versions:
        return f"torch did not finish counting the devices ({why}). See whether their driver works."
    if spec.machine == 0:
        return f"The check's own store stopped working ({why}). Try again with --verbose."
    if summary.machines:
        return f"Lost contact with machine 0 ({why}). See what the check printed there."
    return (
        f"What listens at {spec.url} did not answer as machine 0 would ({why}).\n"
        "See what the check printed there. If another program has that port, choose a new one."
    )
