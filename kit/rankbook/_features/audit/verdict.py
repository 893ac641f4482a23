"""Weighs an audit's evidence, and puts its findings and its summary into the cell's result."""

import math
import re
from collections.abc import Container

from rankbook._cluster.supervise.task import Task
from rankbook._core.findings import Finding, Kind, Parts
from rankbook._core.records import DIFFER, INCOMPLETE, MATCH
from rankbook._core.text import line_label, listed, plural, ranks_label
from rankbook._features.audit import observations, parity
from rankbook._features.audit.measure import BLIND, Comparison, TensorError
from rankbook._features.audit.observations import NotChecked
from rankbook._features.audit.parity import Difference
from rankbook._features.audit.patterns import amount, total_of_partials
from rankbook._features.audit.records import (
    BUFFER,
    GRADIENT,
    PARAMETER,
    VALUE,
    Deviation,
    LocalTensor,
    Log,
    Place,
)
from rankbook._features.audit.suspects import suspects

_NOUNS = {GRADIENT: "gradient", PARAMETER: "parameter", BUFFER: "buffer", VALUE: "value"}


class AuditVerdict:
    def __init__(self, task: Task, logs: list[Log]) -> None:
        self.result, self.logs, self.options = task.result, logs, task.cell.options
        self.code = task.cell.code
        size = self.options.against
        self.reference = "a single-process run" if size == 1 else f"a run on {size} ranks"
        self.reference = "the reference" if self.options.reference else self.reference
        self.difference = parity.unequal_replicas(logs)
        self.notes: list[str] = []
        self.values_agree: bool | None = None
        # Something was found to agree, and something that should have been compared was not.
        self.agreed = self.gaps = False

    def not_checked(self, *notes: str) -> None:
        self.notes += notes
        self.gaps |= bool(notes)

    def has_work(self) -> bool:
        if any(log.local_tensors or log.values for log in self.logs):
            return self.difference is None
        nothing = (
            "Not checked, because the code used no model and trained nothing.\n"
            'Name a result, as in audit="loss" or --compare loss.'
        )
        self.not_checked(*self._missing([]) or [nothing])
        return False

    def entitled(self) -> set[int]:
        """The ranks that may be alone in having a result: roots, and the stages of a pipeline."""
        calls = self.result.calls
        roots = {c.root for c in calls if c.op in ("reduce", "gather") and c.root is not None}
        sent = {call.rank for call in calls if call.op == "send"}
        received = {call.rank for call in calls if call.op == "recv"}
        return roots | (received - sent) | ({len(self.logs) - 1} if self._staged() else set())

    def _staged(self) -> bool:
        models = {
            tuple(local_tensor.digest for local_tensor in log.local_tensors.values())
            for log in self.logs
        }
        return len(models) > 1 and any(call.op == "recv" for call in self.result.calls)

    def judge(self, comparison: Comparison, rows: list[TensorError], doubt: str) -> None:
        """`doubt` is a reason, if there is one, not to put a difference down to the program."""
        unchecked, doubt = None, doubt or _doubt(comparison)
        if limit := _limit(comparison, rows):
            rows = [row for row in rows if row.step < limit.step and row.kind != VALUE]
        if copies := parity.seeds(comparison):
            if parity.are_meant_as_copies(comparison):
                self.difference = copies
            else:
                doubt = f"each rank has its own values of {copies.what}"
        if not self.difference and (row := parity.first_off(comparison, rows)):
            found = parity.explain(comparison, row, rows, self.code)
            if isinstance(found, NotChecked) and not doubt:
                unchecked = found
            elif doubt or (doubt := _starved(comparison, row)):
                advice = "To check it, start every rank from the same full model and global batch."
                unchecked = NotChecked(row.step, doubt, ("", 0), advice)
            elif isinstance(found, Difference):
                self.difference = found
            if unchecked:
                rows = (
                    [r for r in rows if r.step < unchecked.step and r.kind != VALUE]
                    if row.kind != VALUE
                    else [r for r in rows if r.kind != VALUE]
                )
        elif not self.difference:
            unchecked = limit
        compared = {row.label for row in rows if row.kind == VALUE}
        on_both_sides = _names(self.logs) & _names(comparison.references)
        if not unchecked and (void := sorted(on_both_sides - compared)):
            self.not_checked(f"Not checked, being empty or all NaN: {listed(void, 4)}.")
        if values := [row for row in rows if row.kind == VALUE]:
            self.values_agree = not any(row.off for row in values)
        self._summarize(comparison, rows, unchecked)

    def _summarize(
        self, comparison: Comparison, rows: list[TensorError], unchecked: NotChecked | None
    ) -> None:
        sharp = [row for row in rows if row.tolerance <= BLIND or row.off]
        if not self.difference:
            self.notes += [
                f"{row.label} differs between the ranks, and their {total_of_partials(row)} agrees."
                for row in sharp
                if row.off and row.kind == VALUE
            ]
            self.agreed = any(row.off and row.kind == VALUE for row in sharp)
            sharp = [row for row in sharp if not row.off]
            told = {row.label for row in rows if row.tolerance <= BLIND or row.off}
            lost = list(dict.fromkeys(row.label for row in rows if row.label not in told))
            if sharp:
                self.agreed = True
                self.notes.insert(0, self._agreement(comparison, sharp))
            elif not (unchecked or lost or self.notes):
                self._untrained(comparison)
            # Some gradients are zero but for rounding, such as that of attention's key bias.
            if sharp and lost and not any(row.kind == VALUE and row.label in lost for row in rows):
                self.notes[0] += f" Too close to rounding error to compare: {listed(lost, 4)}."
            elif lost:
                self.not_checked(f"Not checked, because rounding error hides {listed(lost, 4)}.")
        self.result._records["Audit"] = [
            Deviation(row.step + 1, row.kind, row.label, row.error, row.tolerance, row.off)
            for row in sharp
        ]
        if unchecked:
            place = f"\n  {self._line(unchecked.place)}" * bool(unchecked.place[1])
            since = f" from step {unchecked.step + 1} on" * bool(unchecked.step)
            self.not_checked(
                f"Not checked{since}, because {unchecked.reason}.{place}\n{unchecked.advice}"
            )
        elif not self.difference:
            self._check_course(comparison.references)
        self.not_checked(*self._missing(comparison.references))
        matching = comparison.matching
        for local_tensors, whose in (
            ([p for _, p in matching.strays], "ranks'"),
            (matching.extras, "reference's"),
        ):
            if local_tensors:
                self.notes.append(
                    f"Only one side has these, so they were not compared: the {whose} "
                    f"{_labels(local_tensors)}."
                )
                self.gaps |= any(
                    p.kind == PARAMETER and (p.used or p.optimized) for p in local_tensors
                )

    def _check_course(self, references: list[Log]) -> None:
        """The tensors agree as far as they were compared. Did both runs take the same steps?"""
        ours, theirs = _updates(self.logs), _updates(references)
        if ours != theirs:
            self.not_checked(
                f"Not checked from step {min(ours, theirs) + 1} on, because the ranks took "
                f"{plural(ours, 'step')}, and the reference run took {theirs}."
            )
        errors = dict.fromkeys(log.stopped for log in references if log.stopped)
        self.notes += [
            f"The reference run, which is in a sandbox, then stopped with {error}"
            for error in errors
        ]
        if self.logs[0].went_on:
            self.notes.append("To compare the later steps too, pass --steps or steps=.")
        if not all(_proportional(rates) for log in references for rates in log.rates.values()):
            self.not_checked(
                "Not checked: the learning rate schedule. It has a different shape in the "
                "reference run, which was therefore given the ranks' rates. Check that the "
                "scheduler is stepped as often as its length assumes."
            )

    def _agreement(self, comparison: Comparison, rows: list[TensorError]) -> str:
        names = {kind: {row.label: row.key for row in rows if row.kind == kind} for kind in _NOUNS}
        keys = {kind: {row.key for row in rows if row.kind == kind} for kind in _NOUNS}
        counts = [plural(len(keys[k]), _NOUNS[k]) for k in (GRADIENT, PARAMETER, BUFFER) if keys[k]]
        what = []
        if steps := {row.step for row in rows if row.kind != VALUE}:
            first = "the first " * self.logs[0].went_on
            what.append(f"{_and(counts)} over {first}{plural(len(steps), 'step')}")
        if names[VALUE]:
            what.append(listed(list(names[VALUE]), 3))
        worst = max([row for row in rows if row.kind != PARAMETER] or rows, key=lambda r: r.error)
        close = (
            f"{'the gradients ' * (worst.kind == GRADIENT)}to within {amount(worst.error)}, "
            f"where rounding explains {amount(worst.tolerance)}"
        )
        reference = comparison.references[0]
        copied = any(each.parts for found in comparison.matching.given for each in found.values())
        taken = ["initial weights"] * copied + ["concatenated batches"] * reference.joined
        taken += ["learning rates"] * (reference.joined and reference.given_settings)
        given = f", given the ranks' {_and(taken)}" if taken else ""
        return (
            f"The ranks agree with {self.reference}{given}: {', and '.join(what)}, "
            f"{close if worst.error else 'exactly'}."
        )

    def _untrained(self, comparison: Comparison) -> None:
        states = [state for _, theirs, state in observations.outputs(comparison, 0) if theirs]
        log = self.logs[0]
        stepped = [step for step in log.steps if {"backward", "update"} <= step.places.keys()]
        advice = 'To compare a result, name it, as in audit="loss" or --compare loss.'
        if stepped and not any(step.settings for each in self.logs for step in each.steps):
            self.not_checked(
                "Not checked: nothing was trained, since the optimizer holds none of the "
                f"parameters that the model uses.\n  {self._line(stepped[0].places['update'])}\n"
                "Make the optimizer after the model is sharded, or its parameters are otherwise "
                "replaced."
            )
        elif self.options.compare or not states:
            self.not_checked("Not checked, because the two runs have no tensor in common.")
        elif "off" in states or states[-1] != "same":
            self.not_checked(
                "Not checked: nothing was trained, and the outputs differ from the reference's, "
                f"which may be intended. {advice}"
            )
        else:
            self.agreed, outputs = True, f"The outputs of {plural(len(states), 'module')}"
            self.notes.append(
                f"{outputs} agree with {self.reference}, and nothing was trained. {advice}"
            )

    def _missing(self, references: list[Log]) -> list[str]:
        notes = []
        for name in self.options.compare:
            for logs, where in ((self.logs, "the ranks"), (references, "the reference run")):
                errors = [log.missing[name] for log in logs if name in log.missing]
                # A result may be on some ranks only.
                failed = logs and len(errors) == len(logs)
                if failed or (logs and not any(key.startswith(name) for key in _names(logs))):
                    why = errors[0] if errors else "it is None or empty"
                    notes.append(f"Not checked: `{name}` could not be read in {where}: {why}.")
                    break
        ours, theirs = _names(self.logs), _names(references)
        if ours and theirs and ours != theirs and not notes:
            notes.append(f"Not checked: only one side has {listed(sorted(ours ^ theirs), 4)}.")
        return notes

    def _line(self, place: Place) -> str:
        return line_label(*place, self.result._file)

    def conclude(self, ignored: Container[str]) -> None:
        findings, difference = [], self.difference
        for suspect in suspects(self.logs, self.result, self.values_agree):
            rows = [f"{ranks_label(suspect.ranks)}  {self._line(suspect.place)}"]
            advice = [f"{suspect.why} {suspect.fix}"]
            if difference and difference.kind == suspect.explains and Kind.SUSPECT not in ignored:
                effect = f"{difference.what} {difference.how}"
                advice.append(f"The result therefore differs from {self.reference}: {effect}.")
                difference = None
            parts = Parts(suspect.headline, rows, advice=advice)
            findings.append(Finding._of(Kind.SUSPECT, suspect.ranks, *suspect.place, parts))
        if difference:
            place = difference.place if difference.place[1] else self._assignment(difference.name)
            parts = parity.parts(difference, self.reference, self._line(place))
            findings.insert(0, Finding._of(Kind.PARITY, difference.ranks, *place, parts))
        self.result.findings[:0] = [found for found in findings if found.kind not in ignored]
        if self.difference:
            self.notes.insert(0, f"The ranks do not compute what {self.reference} does.")
        complete = self.agreed and not self.gaps
        if self.agreed and self.gaps and not self.difference:
            self.notes.insert(0, "Only a part could be checked.")
        self.result.audit_outcome = DIFFER if self.difference else MATCH if complete else INCOMPLETE
        self.result.audit = "Audit: " + "\n".join(self.notes)

    def _assignment(self, value: str) -> Place:
        """The last line that sets a named value."""
        name = re.match(r"\w*", value)
        sets = re.compile(rf"\b{name[0] if name else ''}\b[^=(]*[^=!<>]=(?!=)")
        lines = [
            n
            for n, line in enumerate(self.code.split("\n"), 1)
            if sets.search(line.partition("#")[0])
        ]
        return self.result._file, lines[-1] if lines else 0


def _names(logs: list[Log]) -> set[str]:
    return {name for log in logs for name in log.values}


def _limit(comparison: Comparison, rows: list[TensorError]) -> NotChecked | None:
    """The step from which the reference's own numbers say nothing."""
    blind, nonfinite = parity.blind_from(rows), parity.nonfinite_from(comparison)
    if nonfinite is not None and (blind is None or nonfinite <= blind):
        reason = "the gradients are NaN or infinite in the reference run"
        return NotChecked(nonfinite, reason, ("", 0), "Find the cause of that first.")
    if blind is None:
        return None
    reason = "rounding alone makes two reference runs differ too much"
    advice = "To check it, use float32 or a lower learning rate, and seed all randomness."
    return NotChecked(blind, reason, ("", 0), advice)


def _doubt(comparison: Comparison) -> str:
    """Why the reference may have begun with another model than the ranks'."""
    matching = comparison.matching
    strays = [local_tensor for _, local_tensor in matching.strays if local_tensor.kind == PARAMETER]
    extras = [
        local_tensor
        for local_tensor in [*matching.extras, *matching.holed]
        if local_tensor.kind == PARAMETER
    ]
    given = [
        reference.local_tensors[number]
        for reference, found in zip(comparison.references, matching.given, strict=True)
        for number, each in found.items()
        if each.parts and number in reference.local_tensors
    ]
    used = [
        p
        for log in comparison.references
        for p in log.local_tensors.values()
        if p.used and not p.optimized
    ]
    if any(local_tensor.used for local_tensor in strays) or (
        not matching.certain and (strays or extras)
    ):
        return f"the reference run has a different model, in {_labels(strays or extras)}"
    if not used and (late := [local_tensor for local_tensor in given if not local_tensor.used]):
        return f"the reference run could not be given the ranks' values of {_labels(late)} in time"
    return next((log.doubt for log in comparison.references if log.doubt), "")


def _starved(comparison: Comparison, row: TensorError) -> str:
    reference = comparison.references[0]
    late = row.kind == VALUE and reference.joined and reference.went_on
    if late or (reference.starved and reference.starved <= row.step + 1):
        return (
            "the global batches differ, since no more of the ranks' batches could be concatenated"
        )
    return ""


def _proportional(rates: list[tuple[float, float]]) -> bool:
    """A learning rate is often scaled by the number of ranks, which keeps its schedule's shape."""
    ours, theirs = max(rates)
    return all(math.isclose(a * theirs, b * ours, rel_tol=1e-4) for a, b in rates)


def _updates(logs: list[Log]) -> int:
    return max(sum(bool(step.gradients) for step in log.steps) for log in logs)


def _labels(local_tensors: list[LocalTensor]) -> str:
    return listed(list(dict.fromkeys(local_tensor.label for local_tensor in local_tensors)), 6)


def _and(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
