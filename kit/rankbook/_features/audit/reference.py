"""The reference run: a smaller lab in a sandbox, which runs the earlier cells and then the one."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from rankbook._cluster.history.entry import STOPPED, Entry
from rankbook._cluster.scripts import script_cell
from rankbook._cluster.session import Session
from rankbook._cluster.settings import Settings
from rankbook._cluster.supervise.task import Task
from rankbook._confine.sandbox import Sandbox
from rankbook._core import source
from rankbook._core.findings import INTERRUPTED, TIMED_OUT, Finding, indented
from rankbook._core.options import PLAIN, CellOptions
from rankbook._core.protocol import CELL_PREFIX, NO_DEBUGGER, Cell, working_directory
from rankbook._core.remote import RemoteModule
from rankbook._core.text import file_label
from rankbook._features.audit import Audit
from rankbook._features.audit.files import FilesBefore, Reads
from rankbook._features.audit.records import Log, RunConfig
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


class ReferenceRunError(Exception):
    """Its text says what happened to the reference run."""


class _SmallLab:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.sandbox = settings, Sandbox("an audit's reference run")
        confined = dataclasses.replace(settings, env=self.sandbox.environment(settings.env))
        self.session = Session(confined, quiet=True)

    def stop(self) -> None:
        self.session.stop()
        self.sandbox.remove()


@contextlib.contextmanager
def _small_lab(lab: Session, settings: Settings) -> Iterator[_SmallLab]:
    """A fix is usually audited again, so a lab that holds no device is kept, emptied."""
    kept, lab.companion = lab.companion, None
    if isinstance(kept, _SmallLab) and kept.settings == settings and not kept.session.cluster.lost:
        small = kept
    else:
        if kept:
            kept.stop()
        small = _SmallLab(settings)
    try:
        yield small
        if small.session.device == "cpu":
            small.sandbox.reset()
            small.session.restart()
            lab.companion = small
    finally:
        if lab.companion is not small:
            small.stop()


@contextlib.contextmanager
def open_reference(
    lab: Session, task: Task, before: FilesBefore, say: Callable[[str], None]
) -> Iterator[ReferenceRun]:
    size, plan = task.cell.options.against, lab.cluster.plan
    settings = dataclasses.replace(
        lab.settings,
        ranks=size,
        backend=plan.backend,
        device=plan.device if plan.device == "cpu" else ",".join(plan.devices[:size]),
        env=lab.settings.env | NO_DEBUGGER,
        machines=1,
        address=Settings.address,
        launcher=None,
        idle_minutes=IDLE_MINUTES,
        preload=tuple(dict.fromkeys([*lab.settings.preload, DYNAMO])),
        features=_FEATURES,
    )
    say("starting the reference run")
    with _small_lab(lab, settings) as small:
        yield ReferenceRun(lab, task, small, before, say)


def keep_files(lab: Session, before: FilesBefore) -> None:
    lab.call(jobs.keep_files_in, before.view.folder)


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
        small: _SmallLab,
        before: FilesBefore,
        say: Callable[[str], None],
    ) -> None:
        self.lab, self.task, self.before, self.say = lab, task, before, say
        self.session, self.sandbox = small.session, small.sandbox
        self.store = before.scratch.path / "values"
        self.store.mkdir()
        history = lab.history
        history.settle(but=task.result)
        self.entry = history.known[task.result]
        self.earlier = history.entries[: history.entries.index(self.entry)]
        self.since = min(entry.began for entry in history.entries if entry.began)
        # Why a difference from the ranks may be none of the program's.
        self.doubt = ""
        self.runs, self.limit, self.timed_out = 0, 0.0, False
        # The earlier cells that the ranks got through and the reference did not.
        self.earlier_failures: list[str] = []

    def run(self, config: list[RunConfig], purpose: str) -> list[Log]:
        try:
            return self._run(config, purpose)
        except ReferenceRunError:
            if self.runs < 2 or self.timed_out:
                raise
        # A library may have kept something from the last run.
        self.session.restart()
        return self._run(config, purpose)

    def _run(self, config: list[RunConfig], purpose: str) -> list[Log]:
        self.runs, self.timed_out = self.runs + 1, False
        self.sandbox.reset(self.before.view)
        reads = Reads(self.before, self.sandbox.folder / "file-uses")
        self.session.on_agent(jobs.reset, working_directory(), str(reads.journal), self.since)
        self.earlier_failures = []
        for number, entry in enumerate(self.earlier, 1):
            self._replay(entry, f"{purpose}: earlier cell {number} of {len(self.earlier)}")
            if path := reads.of_earlier_cell(entry.began, entry.began + entry.elapsed):
                # What it saved from there on is of no use, and the ranks' own files are.
                self.sandbox.reset(self.before.view)
                reads.own.clear()
                if not self.entry.script:
                    self.doubt = f"an earlier cell read {file_label(path)}, which has changed since"
        reads.restore(self.sandbox.view)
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
        enough = [log.stopped or (log.went_on and not config[0].finish) for log in logs]
        if self.timed_out or (
            not task.result.ok and not (len(logs) == len(outcomes) and all(enough))
        ):
            raise ReferenceRunError(self._summarize(task.result.findings[0]))
        fetch(self.session, self.store)
        return logs

    def _replay(self, entry: Entry, purpose: str) -> None:
        size = self.session.world_size
        everyone = len(entry.ranks) in (0, self.lab.world_size)
        ranks = [rank for rank in range(size) if everyone or rank in entry.ranks]
        code = entry.code
        if any(found.error == STOPPED for found in entry.symptoms):
            code = "" if entry.script else source.head(code, entry.marked)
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
        if given.reference_script:
            return script_cell(given.reference, options)
        if given.reference:
            return Cell(given.reference, f"{CELL_PREFIX} of the reference>", options)
        return cell._replace(options=options)

    def _wait(self, cell: Cell, ranks: list[int] | None, entry: Entry, purpose: str) -> Task:
        def listen(task: Task, _: list[str]) -> None:
            self.say(", ".join(filter(None, [purpose, task.result.audit])))

        self.say(purpose)
        own = entry.timeout if entry is self.entry else None
        elapsed = self.task.result._seconds if entry is self.entry else entry.elapsed
        self.limit = own or PATIENCE + SLOWER * self.lab.world_size * elapsed
        task = self.session.send(cell, ranks)
        self.session.supervisor.wait(task, self.limit, listen)
        errors = {finding._error for finding in task.result.findings}
        if INTERRUPTED in errors:
            raise KeyboardInterrupt
        self.timed_out = TIMED_OUT in errors
        return task

    def _summarize(self, finding: Finding) -> str:
        message = dataclasses.replace(finding._parts, lab=(), reportable=False).render()
        # The user knows the files by their real paths, and not by those in the sandbox.
        lines = indented([message.replace(self.sandbox.view.root, "")])
        what = f"did not end in {self.limit:.0f} s" if self.timed_out else "failed"
        size = self.session.world_size
        lines.insert(0, f"the reference run, with a world_size of {size}, {what}.")
        if self.earlier_failures:
            lines.append(f"An earlier cell had failed there too: {self.earlier_failures[0]}")
        if _was_refused(finding):
            lines.append(f"{_CONFINED}.")
        elif not self.task.cell.options.reference:
            lines.append(
                "If the program cannot run on fewer ranks, give single-process code or a script "
                "as reference= (--reference), or more ranks as against= (--against)."
            )
        return "\n".join(lines)


def _was_refused(finding: Finding) -> bool:
    """Native code has its own types of exception, but quotes the system."""
    signs = f"[Errno {errno.EACCES}]", os.strerror(errno.EACCES)
    return any(sign in text for text in finding._raised for sign in signs)
