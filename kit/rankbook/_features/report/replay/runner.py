"""Runs a report's steps on fresh ranks, as often as asked."""

import contextlib
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rankbook._cluster.arguments import settings
from rankbook._cluster.cluster import ClusterError
from rankbook._cluster.feature import Feature
from rankbook._cluster.history.entry import STOPPED, Symptom
from rankbook._cluster.history.history import printed
from rankbook._cluster.scripts import script_cell
from rankbook._cluster.session import Session, new_cell
from rankbook._cluster.supervise.task import Task
from rankbook._confine.sandbox import NoConfinementError, Sandbox
from rankbook._core.findings import INTERRUPTED
from rankbook._core.protocol import NO_DEBUGGER, Cell
from rankbook._core.terminal import CannotRunError
from rankbook._features.report.model import FOLDER
from rankbook._features.report.replay.program import Program, ReplayStep
from rankbook._scrub.scrubber import Scrubber


class ReplayRun(NamedTuple):
    symptoms: list[Symptom]
    printed: dict[str, str]
    timed_out: bool
    seconds: float


class Runner:
    """Each run begins in an emptied folder, so that none profits from what another wrote."""

    def __init__(
        self, program: Program, beside: Path, sandbox: Sandbox, features: Sequence[Feature]
    ) -> None:
        self.features = features
        self.program, self.beside, self.sandbox = program, beside, sandbox
        self.folder = sandbox.folder / "work"
        (self.folder / FOLDER).mkdir(parents=True)
        self.directory = self.folder / FOLDER if program.inside else self.folder
        # Whether files beside the report are within reach.
        self.linking = True
        # The ranks of the last run, and the arguments that started them.
        self.session: Session | None = None
        self._start: dict[str, Any] = {}

    def run(
        self,
        steps: Sequence[ReplayStep],
        start: dict[str, Any],
        timeout: float,
        enough: Callable[[Symptom], bool],
    ) -> ReplayRun:
        """Ends early at a finding that is `enough`."""
        self._prepare_folder(steps)
        session = self._fresh_lab(start)
        began = time.monotonic()
        symptoms: list[Symptom] = []
        timed_out = False
        for task, limit in self._send_all(session, steps):
            left = began + timeout - time.monotonic()
            session.supervisor.wait(task, min(limit or left, left), lambda *_: None)
            if any(found._error == INTERRUPTED for found in task.result.findings):
                raise KeyboardInterrupt
            session.follow_up(task)
            session.history.settle()
            symptoms = [found for entry in session.history.entries for found in entry.symptoms]
            if timed_out := time.monotonic() > began + timeout:
                symptoms = [found for found in symptoms if found.error != STOPPED]
            if timed_out or any(map(enough, symptoms)):
                break
        # The report's side has been scrubbed.
        scrub = Scrubber([step.code for step in steps], start.get("env") or {})
        output = scrub(printed(session.history.entries))
        return ReplayRun(symptoms, output, timed_out, time.monotonic() - began)

    def close(self) -> None:
        if self.session:
            self.session.stop()
        self.session = None

    def _send_all(
        self, session: Session, steps: Sequence[ReplayStep]
    ) -> Iterator[tuple[Task, float | None]]:
        """Each task and its timeout, when it is to be waited for: a --noblock one at the end."""
        postponed = []
        for step in steps:
            ranks = [
                rank
                for rank in step.ranks or range(session.world_size)
                if rank < session.world_size
            ]
            if step.file:
                self._write(step)
            elif ranks:
                # With block=True, earlier --noblock cells would be awaited without a timeout.
                task = session.send(_cell(step), ranks, block=False, timeout=step.timeout)
                if step.block:
                    yield task, step.timeout
                else:
                    postponed.append((task, step.timeout))
        yield from postponed

    def _prepare_folder(self, steps: Sequence[ReplayStep]) -> None:
        files = self.folder / FOLDER
        # Either of the two folders may be the working directory.
        for entry in {*self.folder.iterdir(), *files.glob("*")} - {files}:
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry)
            else:
                entry.unlink()
        self.sandbox.reset()
        files.mkdir(exist_ok=True)
        for step in steps:
            # Made before any link, through which a file must never be written.
            (files / step.file).parent.mkdir(parents=True, exist_ok=True)
            # `preload` may name one.
            if step.file in self.program.modules:
                self._write(step)
        text = repr([self.program.steps, self.program.record.names])
        for entry in self.beside.iterdir() if self.linking else ():
            if entry.name in text and entry.name != FOLDER:
                self._link(entry, self.directory / entry.name)

    def _link(self, original: Path, place: Path) -> None:
        if not place.exists():
            place.symlink_to(self.sandbox.view.copy_ahead(str(original)))
        elif place.is_dir() and original.is_dir():
            for entry in original.iterdir():
                self._link(entry, place / entry.name)

    def _write(self, step: ReplayStep) -> None:
        path = self.folder / FOLDER / step.file
        # The report's code may have put a link in the way, and this process is not confined.
        if not path.parent.resolve().is_relative_to(self.folder.resolve()):
            raise CannotRunError(f"The report would write {step.file} outside its folder.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        path.write_bytes(step.code.encode() if step.data is None else step.data)

    def _fresh_lab(self, start: dict[str, Any]) -> Session:
        if self.session and start == self._start:
            self.session.restart()
            return self.session
        self.close()
        env = self.sandbox.environment((start.get("env") or {}) | NO_DEBUGGER)
        confined: dict[str, Any] = start | {"env": env}
        try:
            self.session, self._start = Session(settings(self.features, **confined)), start
        except (ValueError, TypeError) as error:
            hint = "Choose others with --backend, --device or --ranks."
            raise CannotRunError(f"The report's ranks cannot be started. {error}\n{hint}") from None
        return self.session


def _cell(step: ReplayStep) -> Cell:
    if not step.script:
        return new_cell(step.code, step.options)
    try:
        return script_cell(step.script, step.options)
    except ValueError as error:
        raise CannotRunError(f"%pxrun {step.script}: {error}") from None


@contextlib.contextmanager
def open_runner(program: Program, features: Sequence[Feature]) -> Iterator[Runner]:
    """Files beside the report can be imported and read, as from the notebook."""
    beside, path = program.path.resolve().parent, list(sys.path)
    try:
        sandbox = Sandbox("a replay")
    except NoConfinementError as error:
        raise CannotRunError(str(error)) from None
    runner = Runner(program, beside, sandbox, features)
    roots = [str(runner.folder / FOLDER / root) for root in (*program.roots, "")]
    sys.path[:] = [*roots, str(runner.folder), *path, str(beside)]
    try:
        with contextlib.chdir(runner.directory):
            yield runner
    except ClusterError as error:
        raise CannotRunError(str(error)) from None
    finally:
        runner.close()
        sandbox.remove()
        sys.path[:] = path
