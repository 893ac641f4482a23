"""Weighs an audit's evidence, and puts its findings and its summary into the cell's result."""

from __future__ import annotations

import re
import statistics
from collections.abc import Container
from typing import TYPE_CHECKING

from rankbook._cluster.supervise.task import Task
from rankbook._core.findings import Finding, Kind, Parts
from rankbook._core.records import DIFFER, INCOMPLETE, MATCH
from rankbook._core.text import line_label, listed, ranks_label
from rankbook._features.audit import checks, table
from rankbook._features.audit.checks import checkpoints, replicas, samples, schedules, suspects
from rankbook._features.audit.checks.fault import RunFault
from rankbook._features.audit.compare import parity
from rankbook._features.audit.compare.parity import Difference
from rankbook._features.audit.compare.patterns import amount
from rankbook._features.audit.gaps import Gaps, unreadable
from rankbook._features.audit.judging import Judgement
from rankbook._features.audit.matches import Matches
from rankbook._features.audit.records import GRADIENT, VALUE, Log, Place
from rankbook._features.audit.table import DIFFERS, MATCHES, AuditTable

if TYPE_CHECKING:
    from rankbook._features.audit.runs.experiment import Experiment

# A usual tolerance above this is said below the headline.
WIDE = 0.05


class AuditVerdict:
    def __init__(self, task: Task, logs: list[Log], trained_before: bool) -> None:
        self.result, self.logs, self.options = task.result, logs, task.cell.options
        self.code, self.trained_before = task.cell.code, trained_before
        size = self.options.against
        self.reference = "a single-process run" if size == 1 else f"a run on {size} ranks"
        self.reference = "the reference" if self.options.reference else self.reference
        self.difference = parity.unequal_replicas(logs)
        # Ranks that never communicate each have a run of their own.
        self.faults = [
            fault
            for fault in checks.faults(logs, trained_before)
            if self.result.calls or not self.result._watched or fault.row == table.CHECKPOINTS
        ]
        self.table, self.notes = AuditTable(), list[str]()
        self.values_agree: bool | None = None
        # Everything that a match needs was compared, and at least something was.
        self.complete = self.agreed = self.stopped = False
        # What a match does not rule out, if that is much.
        self.blur = ""

    def not_compared(self, note: str) -> None:
        self.notes.append(note)

    def has_work(self) -> bool:
        if any(log.local_tensors or log.values for log in self.logs):
            return self.difference is None
        nothing = (
            "Not checked, because the code used no model and trained nothing.\n"
            'Name a result, as in audit="loss" or --compare loss.'
        )
        self.notes += unreadable(self.options.compare, self.logs, []) or [nothing]
        return False

    def entitled(self) -> set[int]:
        """The ranks that may be alone in having a result: roots, and the stages of a pipeline."""
        calls = self.result.calls
        roots = {c.root for c in calls if c.op in ("reduce", "gather") and c.root is not None}
        sent = {call.rank for call in calls if call.op == "send"}
        received = {call.rank for call in calls if call.op == "recv"}
        models = {tuple(each.digest for each in log.local_tensors.values()) for log in self.logs}
        staged = len(models) > 1 and received
        return roots | (received - sent) | ({len(self.logs) - 1} if staged else set())

    def judge(self, experiment: Experiment) -> None:
        found = Judgement(experiment, self.trained_before)
        Matches(found, self.table).tabulate()
        gaps = Gaps(found, self.table, self._line)
        gaps.explain()
        self.difference, self.values_agree = found.difference, found.values_agree
        self.notes += gaps.notes
        matched = {row for row in table.ROWS if self.table.status(row) == MATCHES}
        self.agreed = bool(matched & {table.FORWARD, table.GRADIENTS, table.UPDATES, table.METRICS})
        self.complete = self.agreed and not gaps.any and _needed(found) <= matched
        self.result._records["Audit"] = found.deviations
        tolerances = [row.tolerance for row in found.sharp if row.kind == GRADIENT]
        if tolerances and (usual := statistics.median(tolerances)) > WIDE:
            self.blur = f"\nRounding could hide an error of {amount(usual)} in a gradient."
        if experiment.same_code:
            self.faults += samples.left_out(self.logs, experiment.comparison.references)
            self.faults += schedules.too_long(self.logs, experiment.alone, experiment.supply.growth)
        if experiment.logs is not self.logs and not experiment.offset:
            self.faults += replicas.unequal_masks(self.logs, experiment.logs)

    def _line(self, place: Place) -> str:
        return line_label(*place, self.result._file)

    def conclude(self, ignored: Container[str]) -> None:
        if self.stopped:
            self.result.audit = "Audit: Not checked, because it was interrupted."
            return
        faults = self.faults + suspects.suspects(self.logs, self.result, self.values_agree)
        certain = [fault for fault in faults if not fault.suspect]
        self._fill_table(faults)
        findings = self._findings(faults, Kind.SUSPECT in ignored)
        self.result.findings[:0] = [found for found in findings if found.kind not in ignored]
        if self.difference or certain:
            outcome, head = DIFFER, f"The ranks do not compute what {self.reference} does."
            head = head if self.difference else "The run has a fault."
        elif self.complete:
            outcome, head = MATCH, f"The ranks agree with {self.reference}.{self.blur}"
        else:
            outcome, head = INCOMPLETE, "Only a part could be checked." * self.agreed
        statuses = {status for status, _ in self.table.rows.values()}
        lines = [head, *self.table.lines(), *self.notes] if head else self.notes
        if not head and statuses - {table.NOT_CHECKED}:
            lines = ["Only a part could be checked.", *self.table.lines(), *self.notes]
        self.result.audit_outcome, self.result.audit = outcome, "Audit: " + "\n".join(lines)

    def _fill_table(self, faults: list[RunFault]) -> None:
        rows, logs = self.table, self.logs
        if self.difference:
            rows.put(self.difference.row, DIFFERS, f"{self.difference.what} {self.difference.how}")
        for fault in faults:
            text = (fault.headline[0].lower() + fault.headline[1:]).rstrip(".")
            if not fault.suspect:
                rows.put(fault.row, DIFFERS, text)
            elif rows.status(fault.row) == MATCHES:
                rows.put(fault.row, MATCHES, f"{rows.rows[fault.row][1]}; but see the warning")
            else:
                rows.fill("see the warning", fault.row)
        if checkpoints.confirmed(logs) and any(log.loads for log in logs):
            rows.rows.setdefault(
                table.CHECKPOINTS, (MATCHES, "each rank got back what it had saved")
            )
        if any(each.what == "model" for log in logs for each in log.loads):
            reason = "it was saved by another run; to check a resume, give that run as --reference"
            rows.fill(reason, table.CHECKPOINTS)
        rows.fill("nothing was loaded", table.CHECKPOINTS)
        rows.fill(
            "the runs differ before this" if self.difference else "there was no reference run"
        )

    def _findings(self, faults: list[RunFault], no_suspects: bool) -> list[Finding]:
        """One finding for the earliest cause, and one for each suspect that is another matter."""
        difference = self.difference
        certain = [fault for fault in faults if not fault.suspect]
        doubtful = [fault for fault in faults if fault.suspect]
        causes = [
            f
            for f in (*certain, *(() if no_suspects else doubtful))
            if difference and _explains(f, difference)
        ]
        first = next(iter(causes), None if difference else next(iter(certain), None))
        found = []
        if first:
            effect = ""
            if (difference and first.row != difference.row) or (first.suspect and difference):
                effect = (
                    f"The result therefore differs from {self.reference}: {difference.what} "
                    f"{difference.how}."
                )
            found.append(self._of_fault(first, effect))
        elif difference:
            found.append(self._of_difference(difference))
        told = {first.row} if first else set()
        return found + [self._of_fault(fault, "") for fault in doubtful if fault.row not in told]

    def _of_fault(self, fault: RunFault, effect: str) -> Finding:
        rows = [f"{ranks_label(fault.ranks)}  {self._line(fault.place)}".rstrip()]
        parts = Parts(fault.headline, rows, advice=[f"{fault.why} {fault.fix}", effect])
        return Finding._of(
            Kind.SUSPECT if fault.suspect else Kind.PARITY, fault.ranks, *fault.place, parts
        )

    def _of_difference(self, difference: Difference) -> Finding:
        place = difference.place if difference.place[1] else self._assignment(difference.name)
        timeless = difference.row == table.METRICS or not any(
            log.updates or log.steps[0].backwards for log in self.logs
        )
        start = "The result" if timeless else f"At step {difference.step + 1}, the result"
        others = f"These differ at the same point: {listed(difference.others, 3)}."
        parts = Parts(
            f"{start} differs from {self.reference}: {difference.what} {difference.how}.",
            [f"{ranks_label(difference.ranks)}  {self._line(place)}".rstrip()],
            advice=[difference.cause, others if difference.others else ""],
        )
        return Finding._of(Kind.PARITY, difference.ranks, *place, parts)

    def _assignment(self, value: str) -> Place:
        """The last line that sets a named value."""
        if not (name := re.match(r"\w+", value)):
            return self.result._file, 0
        sets = re.compile(rf"\b{name[0]}\b[^=(]*[^=!<>]=(?!=)")
        lines = enumerate(self.code.split("\n"), 1)
        return self.result._file, max(
            (n for n, line in lines if sets.search(line.partition("#")[0])), default=0
        )


def _needed(found: Judgement) -> set[str]:
    """The rows without which nothing is called a match."""
    changes = (each for log in found.logs for step in log.steps for each in step.changes.values())
    if any(log.updates for log in found.logs) or any(each.any() for each in changes):
        return {table.START, table.GRADIENTS, table.UPDATES}
    named = any(row.kind == VALUE for row in found.rows)
    return {table.GRADIENTS} if found.experiment.trains and not named else set()


def _explains(fault: RunFault, difference: Difference) -> bool:
    if fault.suspect or fault.row == table.METRICS:
        return fault.row == difference.row and fault.row in (
            table.DATA,
            table.METRICS,
            table.CHECKPOINTS,
            table.START,
        )
    if fault.vague:
        return fault.step < difference.step
    return (
        fault.step <= difference.step
        or fault.row == difference.row
        or difference.row == table.METRICS
    )
