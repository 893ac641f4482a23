"""Reads the experiment's outcome: its first difference, or the step from which it says nothing."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING

from rankbook._core.text import listed
from rankbook._features.audit import table
from rankbook._features.audit.compare import metrics, observations, parity, rates
from rankbook._features.audit.compare.measure import BLIND, TensorError
from rankbook._features.audit.compare.observations import NotChecked
from rankbook._features.audit.compare.parity import Difference
from rankbook._features.audit.records import (
    FINAL,
    NOWHERE,
    PARAMETER,
    VALUE,
    Deviation,
    LocalTensor,
)

if TYPE_CHECKING:
    from rankbook._features.audit.runs.experiment import Experiment


class Judgement:
    def __init__(self, experiment: Experiment, trained_before: bool) -> None:
        self.experiment, self.comparison = experiment, experiment.comparison
        self.logs, self.references = self.comparison.logs, self.comparison.references
        self.trained_before = trained_before
        alike = len(self.logs) == len(self.references) and self.comparison.growth == 1
        self.may_scale = experiment.same_code or experiment.own_rates or not alike
        self.rates = rates.compare(self.comparison, self.may_scale)
        self.difference: Difference | None = None
        self.unchecked: NotChecked | None = None
        self.metric_differs = False
        self.rows = self._find()
        values = [row for row in self.rows if row.kind == VALUE]
        self.values_agree = not any(row.off for row in values) if values else None
        if self.metric_differs:
            self.values_agree = False
        self.sharp = [
            row for row in self.rows if row.stage == FINAL and (row.tolerance <= BLIND or row.off)
        ]
        shown = [
            row for row in self.rows if row.stage != FINAL and row.off and self.difference
        ] + self.sharp
        self.deviations = [
            Deviation(row.step + 1, row.kind, row.label, row.error, row.tolerance, row.off)
            for row in reversed(shown)
            if self.difference or not row.off
        ][::-1]

    def _find(self) -> list[TensorError]:
        """Sets the difference, or what was not checked. Returns the rows that count."""
        experiment, comparison, rows = self.experiment, self.comparison, self.experiment.rows
        doubt = experiment.runs.doubt or _doubt(experiment)
        if limit := parity.limit(comparison, rows):
            rows = [row for row in rows if row.step < limit.step and row.kind != VALUE]
        if copies := parity.copies_apart(comparison, trained_before=self.trained_before):
            if parity.are_meant_as_copies(comparison):
                self.difference = copies
                return rows
            doubt = f"each rank has its own values of {copies.what}"
        row = parity.first_off(comparison, rows)
        found = self._first_difference(row, rows)
        if isinstance(found, Difference) and (doubt := doubt or self._outran(row)):
            found = NotChecked(found.step, doubt)
        if isinstance(found, Difference):
            self.difference = found
            return rows
        self.unchecked = NotChecked(found.step, doubt) if found and doubt else found or limit
        if found:
            steps = math.inf if row and row.kind == VALUE else found.step
            return [each for each in rows if each.step < steps and each.kind != VALUE]
        return rows

    def _first_difference(
        self, row: TensorError | None, rows: list[TensorError]
    ) -> Difference | NotChecked | None:
        experiment, comparison = self.experiment, self.comparison
        if experiment.overlap:
            return parity.of_input(experiment.overlap)
        found = parity.explain(comparison, row, rows, experiment.start) if row else None
        at_start = isinstance(found, Difference) and found.row in (table.START, table.CHECKPOINTS)
        if not at_start and (position := self._lost_position()):
            return position
        if (schedule := self._schedule()) and (
            not found or schedule.step < found.step or (row and row.kind == VALUE)
        ):
            return schedule
        if not found and not experiment.trains and not any(each.kind == VALUE for each in rows):
            entry = observations.in_inference(comparison)
            reason = (
                observations.before(comparison, 0, False)
                if entry or not self.same_outputs(0)
                else None
            )
            if isinstance(reason, NotChecked):
                return reason
            if entry:
                return parity.at_the_start(
                    comparison, experiment.start, 0, False
                ) or parity.in_forward(comparison, entry)
        metric = experiment.metrics.differing
        if isinstance(found, Difference) and found.row == table.METRICS:
            return found._replace(cause=metrics.miscount(comparison) or found.cause)
        if metric and not found:
            self.metric_differs = True
            return metrics.difference(comparison, metric)
        return found

    def _lost_position(self) -> Difference | None:
        """On another number of ranks, the data may rightly be dealt out in another way."""
        everyone, experiment = tuple(range(len(self.logs))), self.experiment
        if experiment.repeats is not None:
            how = f"is that of the reference's step {experiment.repeats + 1}"
        elif (
            experiment.offset
            and experiment.first_other == 0
            and len(everyone) == len(self.references)
        ):
            how = "is not the one that the other run takes next"
        else:
            return None
        how += f", although the run resumes after step {abs(experiment.offset)}"
        cause = (
            "The resumed run has lost its position in the data. Save the epoch, the number of "
            "batches and any random state that chooses them, call set_epoch, and skip the batches "
            "that were used."
        )
        place = next(
            (each.place for each in self.logs[0].rounds if each.trained),
            self.logs[0].steps[0].places.get("backward", NOWHERE),
        )
        return Difference(0, table.DATA, "the first batch", how, everyone, place, cause)

    def _schedule(self) -> Difference | None:
        """With larger batches than its own, the reference's schedule is not the ranks'."""
        experiment, found = self.experiment, self.rates
        if not (found and found.first) or self.trained_before:
            return None
        if found.factor:
            return None
        restarted = experiment.offset and not any(
            log.updates[0].scheduled for log in self.logs if log.updates
        )
        steady = all(
            rates.compare(dataclasses.replace(self.comparison, references=run), self.may_scale)
            == found
            for run in self.comparison.perturbed
        )
        certain = (
            self.comparison.growth == 1 or restarted or rates.steps_by_every_rank(self.comparison)
        )
        return found.first if certain and steady else None

    def _outran(self, row: TensorError | None) -> str:
        late = row and row.kind == VALUE and self.logs[0].outran
        given = self.experiment.supply.joints or self.experiment.supply.sources
        return (
            "the ranks' batches could not be kept up to the end of the run"
            if late and given
            else ""
        )

    def same_outputs(self, step: int) -> int:
        """How many modules' outputs match, if the last one does."""
        states = [
            state for _, theirs, state in observations.outputs(self.comparison, step) if theirs
        ]
        return states.count("same") if states[-1:] == ["same"] else 0


def _doubt(experiment: Experiment) -> str:
    """Why the reference may have begun with another model than the ranks'."""
    matching, references = experiment.matching, experiment.comparison.references
    strays = [each for _, each in matching.strays if each.kind == PARAMETER]
    extras = [each for each in [*matching.extras, *matching.holed] if each.kind == PARAMETER]
    given = [
        references[process].local_tensors[number]
        for process, found in experiment.start.given.items()
        for number, each in found.items()
        if each.parts and number in references[process].local_tensors
    ]
    used = [
        p for log in references for p in log.local_tensors.values() if p.used and not p.optimized
    ]
    if any(each.used for each in strays) or (not matching.certain and (strays or extras)):
        return f"the reference run has a different model, in {labels(strays or extras)}"
    if not used and (late := [each for each in given if not each.used]):
        return f"the reference run could not be given the ranks' values of {labels(late)} in time"
    return next((log.doubt for log in references if log.doubt), "")


def labels(local_tensors: list[LocalTensor]) -> str:
    return listed(list(dict.fromkeys(local_tensor.label for local_tensor in local_tensors)), 6)
