"""Imports torch once, and forks a process for each planned rank.

It also carries the few real bytes that ranks need from each other, such as the shapes between a
pipeline's stages, and starts a sender that nobody asked to plan.
"""

import ast
import contextlib
import gc
import importlib
import multiprocessing
import os
import re
import signal
import tempfile
from multiprocessing.connection import Connection, wait
from typing import Any

from rankbook._core.protocol import MAX_CHARACTERS, Frame, is_users
from rankbook._features.plan.job import (
    MOST_RANKS,
    Content,
    Failure,
    PlanJob,
    PlanMessage,
    PlanOutcome,
)
from rankbook._rank.compat import DYNAMO
from rankbook._rank.compat.probes import supports

IDLE_SECONDS = 300
_PRELOAD = (
    *(DYNAMO, "torch.distributed.fsdp", "torch.distributed.tensor.parallel"),
    *("torch.distributed.pipelining", "torch.distributed.checkpoint"),
)


class PlanRun:
    """One job's processes."""

    def __init__(self, job: PlanJob, fork: bool) -> None:
        self.job, self.fork = job, fork
        self.outcomes: dict[int, PlanOutcome] = {}
        self.unstarted = list(job.on)
        self.running: dict[Connection, tuple[int, Any, Any]] = {}
        self.waiting: dict[Connection, PlanMessage] = {}
        self.messages: dict[object, Content] = {}

    @property
    def busy(self) -> int:
        return len(self.running) - len(self.waiting)

    @property
    def can_start(self) -> bool:
        return bool(self.unstarted) and not (self.job.in_turn and self.busy)

    def start_next(self) -> None:
        from rankbook._features.plan.on_rank import rank

        ours, theirs = multiprocessing.Pipe()
        context: Any = multiprocessing.get_context("fork" if self.fork else "spawn")
        number = self.unstarted.pop(0)
        output = tempfile.TemporaryFile()  # noqa: SIM115
        # Only as a connection does a descriptor reach a spawned process.
        with theirs, Connection(os.dup(output.fileno())) as handle:
            given = self.job, number, theirs, handle, self.fork
            process = context.Process(target=rank.main, args=given)
            process.start()
        self.running[ours] = number, process, output

    def receive(self, connection: Connection) -> None:
        number, process, output = self.running[connection]
        try:
            message = connection.recv()
        except (EOFError, OSError):
            process.join()
            message = PlanOutcome(failure=_crash(process.exitcode, output))
        if isinstance(message, PlanOutcome):
            self.outcomes[number] = message
            self.waiting.pop(connection, None)
            del self.running[connection]
            process.join()
            connection.close()
            with output:
                output.seek(0)
                message.stdout = output.read(MAX_CHARACTERS).decode(errors="replace")
            if message.failure:
                self.unstarted.clear()
        elif message.content is not None:
            self.messages[message.key] = message.content
        else:
            self.waiting[connection] = message
            self._want(message.sender)
        stuck = not (self.busy or self.unstarted)
        answerable = [c for c, message in self.waiting.items() if message.key in self.messages]
        for each in answerable or [*self.waiting] * stuck:
            each.send(self.messages.get(self.waiting.pop(each).key))

    def _want(self, sender: int) -> None:
        started = {*self.outcomes, *self.unstarted, *(n for n, *_ in self.running.values())}
        failed = any(outcome.failure for outcome in self.outcomes.values())
        if sender not in started and len(started) < MOST_RANKS and not failed:
            self.unstarted.insert(0, sender)


def _crash(status: int, output: Any) -> Failure:
    output.seek(max(output.seek(0, os.SEEK_END) - 30_000, 0))
    stack = output.read().decode(errors="replace").partition("Fatal Python error")[2]
    found = reversed(re.findall(r'File "(.*)", line (\d+) in (.*)', stack))
    frames = [Frame(file, int(line), name, True) for file, line, name in found if is_users(file)]
    advice = "Native code that works on a tensor's memory may not run in a plan." * (status < 0)
    return Failure("", f"its process ended with status {status}.", frames, advice)


def serve(descriptor: int, fork: bool, cores: int) -> None:
    """It ends, with all that it started, when the notebook hangs up or has long been silent."""
    notebook = Connection(descriptor)
    os.register_at_fork(after_in_child=notebook.close)
    if supports("plan") and supports("watch") and supports("memory"):
        for module in _PRELOAD if fork else ():
            importlib.import_module(module)
        importlib.import_module("rankbook._features.plan.on_rank.rank").surroundings.install()
        with contextlib.suppress(EOFError, OSError):
            while notebook.poll(IDLE_SECONDS):
                notebook.send(_run(notebook.recv(), notebook, fork, cores))
    else:
        notebook.recv()
        notebook.send("This torch lacks the hooks that a plan needs.")
    os.killpg(0, signal.SIGKILL)


def _run(
    jobs: list[PlanJob], notebook: Connection, fork: bool, cores: int
) -> list[dict[int, PlanOutcome]]:
    if fork:
        _import_for(jobs[0].cell.code)
    # The ranks' searches for tensors, and their collectors, then pass over all of torch.
    gc.freeze()
    runs = [PlanRun(job, fork) for job in jobs]
    while True:
        for run in runs:
            while run.can_start and sum(each.busy for each in runs) < cores:
                run.start_next()
        owners = {connection: run for run in runs for connection in run.running}
        if not owners:
            return [run.outcomes for run in runs]
        ready: list[Any] = wait([notebook, *owners])
        if notebook in ready:
            raise EOFError
        for connection in ready:
            owners[connection].receive(connection)


def _import_for(code: str) -> None:
    """transformers takes longer to import than a model to plan. It reads its settings then."""
    for node in ast.parse(code).body:
        if "environ" in ast.unparse(node):
            return
        match node:
            case ast.ImportFrom(str(module), names) if module.split(".")[0] == "transformers":
                # The rank meets the same error, and reports it at its line.
                with contextlib.suppress(Exception):
                    for name in names:
                        getattr(importlib.import_module(module), name.name)
