"""Carries out an audit once the ranks have run the cell."""

import sys
import time

from rankbook._cluster.cluster import ClusterError
from rankbook._cluster.scripts import script_cell
from rankbook._cluster.session import Session
from rankbook._cluster.supervise.task import Task
from rankbook._confine.sandbox import NoConfinementError
from rankbook._core.options import CellOptions
from rankbook._core.records import CellError
from rankbook._features.audit.records import Log
from rankbook._features.audit.runs import earlier
from rankbook._features.audit.runs.experiment import Experiment
from rankbook._features.audit.runs.files import FilesBefore
from rankbook._features.audit.runs.reference import (
    ReferenceRunError,
    earlier_cells,
    fetch,
    keep_files,
    note_output,
    open_reference,
)
from rankbook._features.audit.verdict import AuditVerdict
from rankbook._plot.display import Live, notebook

# Seconds after which a terminal is told how an audit is getting on.
QUIET = 10.0
# The most processes of a reference run, unless the lab has more ranks.
MAX_AGAINST = 64


class AuditStopped(KeyboardInterrupt):
    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of rankbook's own frames."""
        return ["The audit was stopped. The cell had ended, and the ranks keep its results."]


def check(session: Session, options: CellOptions, ranks: tuple[int, ...]) -> None:
    if len(ranks) < session.world_size:
        raise ValueError("An audit runs on all ranks, so it takes no choice of them.")
    if options.against > max(MAX_AGAINST, session.world_size):
        raise ValueError(f"against= can be at most {max(MAX_AGAINST, session.world_size)}.")
    if options.reference_script:
        script_cell(options.reference)


class _Pending:
    """What the lab holds from the start of an audited cell to the end of its audit."""

    before: FilesBefore | None = None


def prepare(session: Session) -> None:
    before = session.state(_Pending).before = FilesBefore()
    keep_files(session, before)


def follow_up(session: Session, task: Task) -> None:
    pending = session.state(_Pending)
    before, pending.before = pending.before, None
    if before:
        try:
            if task.result.ok:
                _audit(session, task, before)
        finally:
            before.scratch.remove()


class _Progress(Live):
    def __init__(self) -> None:
        super().__init__()
        self.began, self.said = time.monotonic(), ""

    def __call__(self, stage: str, detail: str = "") -> None:
        seconds = time.monotonic() - self.began
        self.show({"text/plain": f"Audit, after {seconds:.0f} s: {stage}{detail}"})
        if stage != self.said and seconds > QUIET and not notebook():
            print(f"Audit: {stage}", file=sys.stderr, flush=True)
            self.said = stage


def _audit(session: Session, task: Task, before: FilesBefore) -> None:
    logs: list[Log] = [task.outcomes[rank].records.pop("Audit") for rank in task.ranks]
    note_output(logs, task)
    cell, options = task.cell, task.cell.options
    code = "" if cell.script else cell.code
    code += f"\n{options.reference}" * (not options.reference_script and bool(options.reference))
    replay = earlier.needed(earlier_cells(session, task), code, options.compare, logs[0].counters)
    verdict, say = AuditVerdict(task, logs, replay.trained and not cell.script), _Progress()
    try:
        if verdict.has_work():
            with open_reference(session, task, before, replay, say) as runs:
                fetch(session, runs.store)
                experiment = Experiment(runs, logs, replay, verdict.entitled())
                experiment.carry_out()
                verdict.judge(experiment)
    except ReferenceRunError as error:
        verdict.not_compared(f"Not checked, because {error}")
    except (ClusterError, CellError, OSError) as error:
        verdict.not_compared(f"Not checked, because the reference run failed. {error}")
    except NoConfinementError as error:
        verdict.not_compared(f"Not checked. {error}")
    except KeyboardInterrupt:
        verdict.stopped = True
        raise AuditStopped from None
    finally:
        say.show({})
        verdict.conclude(session.settings.ignore)
