"""Says what the comparison left out, and what the reference run was given."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from rankbook._core.text import listed, plural
from rankbook._features.audit import table
from rankbook._features.audit.compare import rates, start
from rankbook._features.audit.compare.measure import BLIND
from rankbook._features.audit.judging import Judgement, labels
from rankbook._features.audit.records import (
    GRADIENT,
    PARAMETER,
    VALUE,
    Log,
    Place,
)
from rankbook._features.audit.runs.experiment import Experiment
from rankbook._features.audit.table import MATCHES, AuditTable

_REASONS = {
    start.RANDOM: "which are random",
    start.EARLIER: "which earlier cells have trained",
    start.RESUMED: "which differ by rounding",
}


class Gaps:
    def __init__(self, found: Judgement, rows: AuditTable, line: Callable[[Place], str]) -> None:
        self.found, self.table, self.rows, self.rates = found, rows, found.rows, found.rates
        self.experiment, self.comparison = found.experiment, found.comparison
        self.logs, self.references = found.logs, found.references
        self.difference, self.unchecked = found.difference, found.unchecked
        self.line, self.notes = line, list[str]()
        # Something that should have been compared was not.
        self.any = False

    def not_checked(self, *notes: str) -> None:
        self.notes += notes
        self.any |= bool(notes)

    def explain(self) -> None:
        experiment, unchecked = self.experiment, self.unchecked
        self.notes += _controls(experiment, self.rates)
        if self.difference:
            return
        if unchecked:
            place = f"\n  {self.line(unchecked.place)}" * bool(unchecked.place[1])
            since = f" from step {unchecked.step + 1} on" * bool(unchecked.step)
            advice = " ".join(filter(None, [experiment.refusal, unchecked.advice]))
            self.not_checked(
                f"Not checked{since}, because {unchecked.reason}.{place}\n{advice}".rstrip()
            )
            self.table.fill("see below", *table.ROWS[:-1])
        else:
            self._check_course()
            self._check_tensors()
        self.not_checked(*unreadable(experiment.options.compare, self.logs, self.references))
        matching = self.comparison.matching
        for found, whose in (
            ([p for _, p in matching.strays], "ranks'"),
            (matching.extras, "reference's"),
        ):
            if found:
                self.notes.append(
                    f"Not checked, because only one side has them: the {whose} {labels(found)}."
                )
                self.any |= any(p.kind == PARAMETER and (p.used or p.optimized) for p in found)
        if not any(log.local_tensors for log in self.logs):
            self.table.fill("the program has no model", *table.ROWS[:-2])
        if not experiment.trains:
            self.table.fill("nothing is trained", *table.ROWS[3:-2])
        elif not any(row.kind == GRADIENT for row in self.rows):
            self.table.fill("no gradient is other than zero", *table.ROWS[3:-2])
        self.table.fill("nothing is updated", table.UPDATES, table.SCHEDULE)
        self.table.fill("the two runs have nothing of it in common", *table.ROWS[:-1])

    def _check_course(self) -> None:
        """The tensors agree as far as they were compared. Did both runs take the same steps?"""
        ours, theirs = _updates(self.logs), _updates(self.references)
        may_go_on = self.comparison.growth != 1 or not self.experiment.same_code
        if (ours > theirs and not self.experiment.offset) or (ours < theirs and not may_go_on):
            self.not_checked(
                f"Not checked from step {min(ours, theirs) + 1} on, because the ranks took "
                f"{plural(ours, 'step')}, and the reference run took "
                f"{'more' if theirs > ours else theirs}."
            )
        errors = dict.fromkeys(log.stopped for log in self.references if log.stopped)
        self.notes += [
            f"The reference run, which is in a sandbox, then stopped with {e}" for e in errors
        ]
        if self.logs[0].went_on:
            self.notes.append("To compare the later steps too, pass --steps or steps=.")

    def _check_tensors(self) -> None:
        told = {row.label for row in self.rows if row.tolerance <= BLIND or row.off}
        lost = [row for row in self.rows if row.label not in told]
        labels = listed(list(dict.fromkeys(row.label for row in lost)), 4)
        # Some gradients are zero but for rounding, such as that of attention's key bias.
        if lost and told and not any(row.kind == VALUE for row in lost):
            self.notes.append(f"Too close to rounding error to compare: {labels}.")
        elif lost:
            self.not_checked(f"Not checked, because rounding error hides {labels}.")
        compared = {row.label for row in self.rows if row.kind == VALUE}
        if void := sorted(_names(self.logs) & _names(self.references) - compared):
            self.not_checked(f"Not checked, being empty or all NaN: {listed(void, 4)}.")
        stepped = [
            step for step in self.logs[0].steps if {"backward", "update"} <= step.places.keys()
        ]
        if stepped and not any(step.settings for log in self.logs for step in log.steps):
            self.not_checked(
                "Not checked: nothing was trained, since the optimizer holds none of the "
                f"parameters that the model uses.\n  {self.line(stepped[0].places['update'])}\n"
                "Make the optimizer after the model is sharded, or its parameters are otherwise "
                "replaced."
            )
        elif not (self.rows or self.notes or self.table.status(table.FORWARD) == MATCHES):
            self.not_checked(
                "Not checked, because the two runs have no output in common. To compare a result, "
                'name it, as in audit="loss" or --compare loss.'
            )


def _controls(experiment: Experiment, found: rates.Rates | None) -> list[str]:
    supply, given = experiment.supply, experiment.start.given
    reasons = [_REASONS[reason] for reason in experiment.start.reasons]
    items = [f"starting weights ({reasons[0]})"] if reasons else []
    items += ["optimizer state"] * any(v.state for own in given.values() for v in own.values())
    items += ["samples"] * bool(supply.joints)
    items += ["random draws" if supply.joints and not supply.arguments else "batches"] * bool(
        supply.sources or supply.arguments
    )
    items += ["learning rates"] * bool(found and found.factor != 1 and not experiment.own_rates)
    if counters := experiment.configs()[0].counters:
        items.append(f"values of {listed(sorted(counters), 3)}")
    lines = [f"The reference run was given the ranks' {_and(items)}."] * bool(items)
    if any(log.batch_norms for log in experiment.logs):
        lines.append("In the reference run, BatchNorm took its statistics over each rank's rows.")
    if experiment.loss_scale != 1:
        lines.append(
            "The loss is a sum, so the reference's gradient was divided by "
            f"{1 / experiment.loss_scale:.3g}."
        )
    return lines + ["Switched off on both sides: dropout."] * experiment.no_dropout


def unreadable(names: Iterable[str], logs: list[Log], references: list[Log]) -> list[str]:
    notes = []
    for name in names:
        for side, where in ((logs, "the ranks"), (references, "the reference run")):
            errors = [log.missing[name] for log in side if name in log.missing]
            # A result may be on some ranks only.
            failed = side and len(errors) == len(side)
            if failed or (side and not any(key.startswith(name) for key in _names(side))):
                why = errors[0] if errors else "it is None or empty"
                notes.append(f"Not checked: `{name}` could not be read in {where}: {why}.")
                break
    ours, theirs = _names(logs), _names(references)
    if ours and theirs and ours != theirs and not notes:
        notes.append(f"Not checked: only one side has {listed(sorted(ours ^ theirs), 4)}.")
    return notes


def _names(logs: list[Log]) -> set[str]:
    return {name for log in logs for name in log.values}


def _updates(logs: list[Log]) -> int:
    return max(sum(bool(step.backwards) for step in log.steps[: log.recorded]) for log in logs)


def _and(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
