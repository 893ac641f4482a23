"""Runs a report's steps on fresh ranks, as often as asked."""

import contextlib
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rankbook._cli.reading import CannotRunError, Program, Step
from rankbook._cluster.cluster import ClusterError
from rankbook._lab import Lab, new_cell
from rankbook._report.history import printed
from rankbook._report.model import FOLDER, STOPPED, Symptom
from rankbook._report.scrub import Scrubber
from rankbook._scripts import script_cell


class Outcome(NamedTuple):
    symptoms: list[Symptom]
    printed: dict[str, str]
    timed_out: bool
    seconds: float


class Bench:
    """Each run begins in an emptied folder, so that none profits from what another wrote."""

    def __init__(self, program: Program, beside: Path, folder: Path) -> None:
        self.program, self.beside, self.folder = program, beside, folder
        # Whether files beside the report are within reach.
        self.linking = True
        self.lab: Lab | None = None
        self.start: dict[str, Any] = {}

    def run(
        self,
        steps: Sequence[Step],
        start: dict[str, Any],
        timeout: float,
        enough: Callable[[Symptom], bool],
    ) -> Outcome:
        """Ends early at a finding that is `enough`."""
        lab = self._fresh(steps, start)
        began = time.monotonic()
        symptoms: list[Symptom] = []
        timed_out = False
        last = max((n for n, step in enumerate(steps) if not step.file), default=0)
        for number, step in enumerate(steps):
            if step.file:
                self._write(step)
                continue
            left = began + timeout - time.monotonic()
            limit = min(step.timeout or left, left)
            _send(lab, step, limit, block=step.block or number == last)
            symptoms = [found for entry in lab._history.entries for found in entry.symptoms]
            if timed_out := time.monotonic() > began + timeout:
                symptoms = [found for found in symptoms if found.error != STOPPED]
            if timed_out or any(map(enough, symptoms)):
                break
        # The report's side has been scrubbed.
        scrub = Scrubber([step.code for step in steps], start.get("env") or {})
        output = printed(lab._history.entries)
        return Outcome(symptoms, scrub(output), timed_out, time.monotonic() - began)

    def _fresh(self, steps: Sequence[Step], start: dict[str, Any]) -> Lab:
        for entry in self.folder.iterdir():
            shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink()
        (self.folder / FOLDER).mkdir()
        text = repr(self.program.steps)
        for entry in self.beside.iterdir() if self.linking else ():
            if entry.name in text and entry.name != FOLDER:
                (self.folder / entry.name).symlink_to(entry)
        for step in steps:
            if step.file in self.program.modules:
                self._write(step)
        if self.lab and start == self.start:
            self.lab.restart()
            return self.lab
        self.close()
        self.start = start
        try:
            self.lab = Lab(**start)
        except (ValueError, TypeError) as error:
            hint = "Choose others with --backend, --device or --ranks."
            raise CannotRunError(f"The report's ranks cannot be started. {error}\n{hint}") from None
        return self.lab

    def _write(self, step: Step) -> None:
        path = self.folder / FOLDER / step.file
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(step.code, encoding="utf-8")

    def close(self) -> None:
        if self.lab:
            self.lab.stop()
        self.lab = None


def _send(lab: Lab, step: Step, limit: float, *, block: bool) -> None:
    ranks = [rank for rank in step.ranks or range(lab.world_size) if rank < lab.world_size]
    if not ranks:
        return
    try:
        make, text = (script_cell, step.script) if step.script else (new_cell, step.code)
        cell = make(text, show=step.show, memory=step.memory)
    except ValueError as error:
        raise CannotRunError(f"%pxrun {step.script}: {error}") from None
    # Lab would wait for earlier --noblock cells without a timeout.
    task = lab._send(cell, ranks, block=False, timeout=step.timeout)
    if block:
        lab._supervisor.wait(task, limit, lambda *_: None)
    lab._history.settle()
    if any(found.message.startswith("Interrupted") for found in task.result.findings):
        raise KeyboardInterrupt


@contextlib.contextmanager
def bench(program: Program) -> Iterator[Bench]:
    """Files beside the report can be imported and read, as from the notebook."""
    beside, path = program.path.resolve().parent, list(sys.path)
    with tempfile.TemporaryDirectory(prefix="rankbook-") as name, contextlib.chdir(name):
        folder = Path(name).resolve()
        sys.path[:] = [str(folder / FOLDER), str(folder), *path, str(beside)]
        running = Bench(program, beside, folder)
        try:
            yield running
        except ClusterError as error:
            raise CannotRunError(str(error)) from None
        finally:
            running.close()
            sys.path[:] = path
