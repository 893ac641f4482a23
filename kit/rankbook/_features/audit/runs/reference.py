"""The audit's own runs: a second lab in a sandbox, which runs the earlier cells and then the one.

It has the reference run's size, or the lab's own to repeat the ranks with dropout off.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from rankbook._cluster.forkserver import hash_seed
from rankbook._cluster.history.entry import Entry
from rankbook._cluster.scripts import script_cell
from rankbook._cluster.session import Session
from rankbook._cluster.settings import Settings
from rankbook._cluster.supervise.task import Task
from rankbook._confine.sandbox import Sandbox
from rankbook._core.findings import INTERRUPTED, TIMED_OUT, Finding, indented
from rankbook._core.options import PLAIN, CellOptions
from rankbook._core.protocol import CELL_PREFIX, IMITATED_GPUS, NO_DEBUGGER, Cell, working_directory
from rankbook._core.remote import RemoteModule
from rankbook._core.text import file_label
from rankbook._features.audit import Audit
from rankbook._features.audit.config import RunConfig
from rankbook._features.audit.records import Log
from rankbook._features.audit.runs import earlier
from rankbook._features.audit.runs.files import FileReads, FilesBefore
from rankbook._rank.compat import DYNAMO

if TYPE_CHECKING:
    from rankbook._features.audit.on_rank import jobs
    from rankbook._rank import values
else:
    jobs = RemoteModule("rankbook._features.audit.on_rank.jobs")
    values = RemoteModule("rankbook._rank.values")

# The reference gets this many seconds for a cell, and this many times the ranks' seconds together.
PATIENCE, SLOWER = 30.0, 4
IDLE_MINUTES = 5
_CONFINED = (
    "A reference run cannot reach the network. Native code and shell commands in it can write "
    "only to the working directory, by relative paths"
)
_FEATURES = (Audit(),)
_TUNING = {
    # OpenMP's threads spin 30 times as long by default, which is very slow on a busy machine.
    "GOMP_SPINCOUNT": "10000",
    # glibc would give each large tensor's pages back, and the next step would fault them in anew.
    "MALLOC_MMAP_THRESHOLD_": str(1 << 25),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 28),
}
_RECORDER = "rankbook._features.audit.on_rank.recorder"


class ReferenceRunError(Exception):
    """Its text says what happened to the reference run."""


class _SecondLab:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.sandbox = settings, Sandbox("an audit's reference run")
        confined = dataclasses.replace(settings, env=self.sandbox.environment(settings.env))
        self.session = Session(confined, quiet=True)
        # Its ranks have run nothing yet.
        self.fresh = True

    def is_like(self, settings: Settings) -> bool:
        own = dataclasses.replace(self.settings, ranks=settings.ranks, device=settings.device)
        return own == settings and not self.session.cluster.lost

    def restart(self, settings: Settings) -> None:
        session, size = self.session, {"ranks": settings.ranks, "device": settings.device}
        session.settings = dataclasses.replace(session.settings, **size)  # type: ignore[arg-type]
        session.cluster.resize(session.settings)
        self.sandbox.reset()
        session.restart()
        self.fresh = True

    def stop(self) -> None:
        self.session.stop()
        self.sandbox.remove()


def _settings(lab: Session, size: int) -> Settings:
    """Rank 0's hash seed serves them all, since each further one would cost another start."""
    plan, seed = lab.cluster.plan, lab.settings.hash_seed
    seed = str(own) if (own := hash_seed(lab.settings, 0)) is not None else seed
    devices = ",".join(plan.devices[rank % len(plan.devices)] for rank in range(size))
    return dataclasses.replace(
        lab.settings,
        ranks=size,
        backend=plan.backend,
        device=plan.device if plan.device == "cpu" else devices,
        env={name: os.environ.get(name, value) for name, value in _TUNING.items()}
        | lab.settings.env
        | NO_DEBUGGER
        | {"PYTHONHASHSEED": seed, IMITATED_GPUS: str(lab.world_size)},
        hash_seed=seed,
        machines=1,
        address=Settings.address,
        launcher=None,
        idle_minutes=IDLE_MINUTES,
        preload=tuple(dict.fromkeys([*lab.settings.preload, DYNAMO, _RECORDER])),
        features=_FEATURES,
    )


@contextlib.contextmanager
def open_reference(
    lab: Session, task: Task, before: FilesBefore, replay: earlier.Replay, say: Callable[..., None]
) -> Iterator[ReferenceRun]:
    """A fix is usually audited again, so a lab that holds no device is kept, emptied."""
    runs = ReferenceRun(lab, task, before, replay, say)
    kept, lab.companion = lab.companion, None
    if isinstance(kept, _SecondLab) and kept.is_like(_settings(lab, 1)):
        runs.second = kept
    elif kept:
        kept.stop()
    if lab.device != "cpu":
        lab.on_agent(jobs.make_room)
    try:
        yield runs
        if runs.second and runs.second.session.device == "cpu":
            runs.second.session.cluster.kill(runs.second.session.cluster.ranks)
            runs.second.sandbox.reset()
            runs.second.fresh, lab.companion = False, runs.second
    finally:
        if runs.second and lab.companion is not runs.second:
            runs.second.stop()


def earlier_cells(lab: Session, task: Task) -> list[Entry]:
    history = lab.history
    history.settle(but=task.result)
    return history.entries[: history.entries.index(history.known[task.result])]


def keep_files(lab: Session, before: FilesBefore) -> None:
    lab.call(jobs.keep_files_in, before.view.folder)


def note_output(logs: list[Log], task: Task) -> None:
    for rank, log in enumerate(logs):
        written = task.result._outputs.get(rank, ())
        log.printed = "".join(text for kind, text in written if kind in ("stdout", "stderr"))


def fetch(session: Session, folder: Path) -> None:
    """Move what the processes have stashed into files, each value once."""
    for rank in range(session.world_size):
        while found := session.call(jobs.take, {f.name for f in folder.iterdir()}, on=rank)[0]:
            for digest, data in found.items():
                (folder / digest).write_bytes(data)


class ReferenceRun:
    def __init__(
        self,
        lab: Session,
        task: Task,
        before: FilesBefore,
        replay: earlier.Replay,
        say: Callable[..., None],
    ) -> None:
        self.lab, self.task, self.before, self.say = lab, task, before, say
        self.second: _SecondLab | None = None
        self.store = before.scratch.path / "values"
        self.store.mkdir()
        self.entry, self.cells = lab.history.known[task.result], replay.cells
        self.since = min(entry.began for entry in lab.history.entries if entry.began)
        # Why a difference from the ranks may be none of the program's.
        self.doubt = self.root = ""
        self.limit, self.timed_out, self.as_ranks = 0.0, False, False
        # The earlier cells that the ranks got through and the reference did not.
        self.earlier_failures: list[str] = []

    @property
    def session(self) -> Session:
        assert self.second
        return self.second.session

    def run(self, config: list[RunConfig], purpose: str) -> list[Log]:
        settings, self.as_ranks = _settings(self.lab, len(config)), config[0].as_rank
        if self.second is None:
            self.say("starting the reference run")
            self.second = _SecondLab(settings)
        elif len(self.session.cluster.engines) != len(config):
            self.second.restart(settings)
        fresh, self.second.fresh = self.second.fresh, False
        try:
            return self._run(self.second.sandbox, config, purpose)
        except ReferenceRunError:
            everything = earlier.whole([entry for entry, _ in self.cells])
            if self.timed_out or (fresh and self.cells == everything):
                raise
        # A library may have kept something from the last run, or an earlier cell may be needed.
        self.second.restart(settings)
        self.second.fresh, self.cells = False, everything
        return self._run(self.second.sandbox, config, purpose)

    def _run(self, sandbox: Sandbox, config: list[RunConfig], purpose: str) -> list[Log]:
        self.timed_out, self.root = False, sandbox.view.root
        sandbox.reset(self.before.view)
        reads = FileReads(self.before, sandbox.folder / "file-uses")
        self.session.on_agent(jobs.reset, working_directory(), str(reads.journal), self.since)
        self.earlier_failures = []
        cells = [(entry, code) for entry, code in self.cells if code.strip() or entry.missing]
        for number, (entry, code) in enumerate(cells, 1):
            self.say(purpose, f", earlier cell {number} of {len(cells)}")
            self._replay(entry, code, purpose)
            if path := reads.of_earlier_cell(entry.began, entry.began + entry.elapsed):
                # What it saved from there on is of no use, and the ranks' own files are.
                sandbox.reset(self.before.view)
                reads.own.clear()
                if not self.entry.script:
                    self.doubt = f"an earlier cell read {file_label(path)}, which has changed since"
        reads.restore(sandbox.view)
        self.session.on_agent(jobs.instruct, config)
        task = self._wait(self._cell(), None, self.entry, purpose)
        if path := reads.of_audited_cell(self.entry.began):
            raise ReferenceRunError(
                f"the reference run needs {file_label(path)} as it was before this run, and that "
                "is gone. rankbook keeps a copy of a file that Python, torch.save or safetensors "
                "is about to change, but this one was changed in another way, or is too large. "
                "For the audit, save to another path than the one that you resume from."
            )
        outcomes = [task.outcomes.get(rank) for rank in task.ranks]
        logs: list[Log] = [o.records["Audit"] for o in outcomes if o and "Audit" in o.records]
        enough = [log.stopped or log.outran for log in logs]
        if self.timed_out or (
            not task.result.ok and not (len(logs) == len(outcomes) and all(enough))
        ):
            raise ReferenceRunError(self._summarize(task.result.findings[0]))
        fetch(self.session, self.store)
        note_output(logs, task)
        return logs

    def _replay(self, entry: Entry, code: str, purpose: str) -> None:
        size = self.session.world_size
        everyone = len(entry.ranks) in (0, self.lab.world_size)
        ranks = [rank for rank in range(size) if everyone or rank in entry.ranks]
        # The history keeps no large value that was pushed, but the ranks may still have it.
        if entry.missing and (data := self.lab.call(values.pull, entry.name, on=0)[0]):
            self.session.call(values.push, entry.name, (data[0], [*map(bytearray, data[1])]))
            return
        if not (ranks and code.strip()):
            return
        file = entry.file if entry.script else f"{CELL_PREFIX} {id(entry)} of the reference run>"
        cell = Cell(code, file, PLAIN, script=entry.script)
        result = self._wait(cell, ranks, entry, purpose).result
        if not result.ok and not entry.failure:
            self.earlier_failures.append(result.findings[0]._parts.headline)
            if _was_refused(result.findings[0]) and not self.entry.script:
                self.doubt = f"an earlier cell could not run to its end. {_CONFINED}"

    def _cell(self) -> Cell:
        cell, given = self.task.cell, self.task.cell.options
        options = CellOptions(audit=True, compare=given.compare)
        if self.as_ranks:
            return cell._replace(options=options)
        if given.reference_script:
            return script_cell(given.reference, options)
        if given.reference:
            return Cell(given.reference, f"{CELL_PREFIX} of the reference>", options)
        return cell._replace(options=options)

    def _wait(self, cell: Cell, ranks: list[int] | None, entry: Entry, purpose: str) -> Task:
        def listen(task: Task, _: list[str]) -> None:
            if entry is self.entry:
                self.say(purpose, task.result.audit and f", {task.result.audit}")

        own = entry.timeout if entry is self.entry else None
        elapsed = self.task.result._seconds if entry is self.entry else entry.elapsed
        self.limit = own or PATIENCE + SLOWER * self.lab.world_size * elapsed
        task = self.session.send(cell, ranks)
        # No report is written of it, so the user's modules need not be read.
        task.on_failure = lambda _: None
        self.session.supervisor.wait(task, self.limit, listen)
        errors = {finding._error for finding in task.result.findings}
        if INTERRUPTED in errors:
            raise KeyboardInterrupt
        self.timed_out = TIMED_OUT in errors
        return task

    def _summarize(self, finding: Finding) -> str:
        message = dataclasses.replace(finding._parts, lab=(), reportable=False).render()
        # The user knows the files by their real paths, and not by those in the sandbox.
        lines = indented([message.replace(self.root, "")])
        what = f"did not end in {self.limit:.0f} s" if self.timed_out else "failed"
        size = self.session.world_size
        who = "a second run of the ranks" if self.as_ranks else "the reference run"
        lines.insert(0, f"{who}, with a world_size of {size}, {what}.")
        if self.earlier_failures:
            lines.append(f"An earlier cell had failed there too: {self.earlier_failures[0]}")
        if _was_refused(finding):
            lines.append(f"{_CONFINED}.")
        elif not (self.task.cell.options.reference or self.as_ranks):
            lines.append(
                "If the program cannot run on fewer ranks, give single-process code or a script "
                "as reference= (--reference), or more ranks as against= (--against)."
            )
        return "\n".join(lines)


def _was_refused(finding: Finding) -> bool:
    """Native code has its own types of exception, but quotes the system."""
    signs = f"[Errno {errno.EACCES}]", os.strerror(errno.EACCES)
    return any(sign in text for text in finding._raised for sign in signs)
