"""Weighs an audit's evidence, and puts its findings and its account into the cell's result."""

import math
import re
from collections.abc import Container

from rankbook._cluster.supervise.task import Task
from rankbook._core.records import DIFFER, INCOMPLETE, MATCH, Finding, Kind
from rankbook._core.text import line_label, listed, plural, ranks_label
from rankbook._features.audit import parity, sightings
from rankbook._features.audit.measure import BLIND, Comparison, TensorError
from rankbook._features.audit.parity import Parting
from rankbook._features.audit.patterns import amount, total_of_shares
from rankbook._features.audit.records import (
    BUFFER,
    GRADIENT,
    PARAMETER,
    VALUE,
    Deviation,
    Log,
    Piece,
    Place,
)
from rankbook._features.audit.sightings import Ending
from rankbook._features.audit.suspects import suspects

_NOUNS = {GRADIENT: "gradient", PARAMETER: "parameter", BUFFER: "buffer", VALUE: "value"}


class AuditVerdict:
    def __init__(self, task: Task, logs: list[Log]) -> None:
        self.result, self.logs, self.options = task.result, logs, task.cell.options
        self.code = task.cell.code
        size = self.options.against
        self.twin = "one process" if size == 1 else plural(size, "rank")
        self.twin = "the reference" if self.options.reference else self.twin
        self.parting = parity.unequal_replicas(logs)
        self.notes: list[str] = []
        self.values_agree: bool | None = None
        # Something was found to agree, and something that should have been compared was not.
        self.agreed = self.gaps = False

    def not_checked(self, *notes: str) -> None:
        self.notes += notes
        self.gaps |= bool(notes)

    def has_work(self) -> bool:
        if any(log.pieces or log.values for log in self.logs):
            return self.parting is None
        self.not_checked("Not checked, because the cell used no model and trained nothing.")
        self.notes += self._missing([]) or ['Name a result, as in audit="loss" or --compare loss.']
        return False

    def entitled(self) -> set[int]:
        """The ranks that may be alone in having a result: roots, and the stages of a pipeline."""
        calls = self.result.calls
        roots = {c.root for c in calls if c.op in ("reduce", "gather") and c.root is not None}
        sent = {call.rank for call in calls if call.op == "send"}
        received = {call.rank for call in calls if call.op == "recv"}
        return roots | (received - sent) | ({len(self.logs) - 1} if self._staged() else set())

    def _staged(self) -> bool:
        models = {tuple(piece.digest for piece in log.pieces.values()) for log in self.logs}
        return len(models) > 1 and any(call.op == "recv" for call in self.result.calls)

    def judge(self, evidence: Comparison, rows: list[TensorError], doubt: str) -> None:
        """`doubt` is a reason, if there is one, not to put a difference down to the program."""
        ending, doubt = None, doubt or _doubt(evidence)
        blind = parity.blind_from(rows)
        rows = [row for row in rows if blind is None or (row.step < blind and row.kind != VALUE)]
        if copies := parity.seeds(evidence):
            if parity.are_meant_as_copies(evidence):
                self.parting = copies
            else:
                doubt = f"each rank has its own values of {copies.what}, and the twin has one"
        if not self.parting and (row := parity.first_off(evidence, rows)):
            found = parity.explain(evidence, row, rows, self.code)
            if isinstance(found, Ending) and not doubt:
                ending = found
            elif doubt or (doubt := _starved(evidence, row)):
                advice = "To go on, give every rank and the twin the same whole model and batches."
                ending = Ending(row.step, doubt, ("", 0), advice)
            elif isinstance(found, Parting):
                self.parting = found
            if ending:
                rows = (
                    [r for r in rows if r.step < ending.step and r.kind != VALUE]
                    if row.kind != VALUE
                    else [r for r in rows if r.kind != VALUE]
                )
        elif blind is not None and not self.parting:
            reason = "two runs of the twin that differ only by rounding are too far apart"
            advice = "To go on, use float32 or a lower learning rate, and seed all that is random."
            ending = Ending(blind, reason, ("", 0), advice)
        if values := [row for row in rows if row.kind == VALUE]:
            self.values_agree = not any(row.off for row in values)
        self._account(evidence, rows, ending)

    def _account(
        self, evidence: Comparison, rows: list[TensorError], ending: Ending | None
    ) -> None:
        sharp = [row for row in rows if row.tolerance <= BLIND or row.off]
        if not self.parting:
            self.notes += [
                f"{row.label} differs between the ranks, and their {total_of_shares(row)} agrees."
                for row in sharp
                if row.off and row.kind == VALUE
            ]
            self.agreed = bool(self.notes)
            sharp = [row for row in sharp if not row.off]
            told = {row.label for row in rows if row.tolerance <= BLIND or row.off}
            lost = list(dict.fromkeys(row.label for row in rows if row.label not in told))
            if sharp:
                self.agreed = True
                self.notes.insert(0, self._agreement(evidence, sharp))
            elif not (ending or lost or self.notes):
                self._untrained(evidence)
            # Some gradients are zero but for rounding, such as that of attention's key bias.
            if sharp and lost and not any(row.kind == VALUE and row.label in lost for row in rows):
                self.notes[0] += f" Lost in rounding, and so not compared: {listed(lost, 4)}."
            elif lost:
                self.not_checked(f"Not checked, because rounding hides them: {listed(lost, 4)}.")
        self.result._records["Audit"] = [
            Deviation(row.step + 1, row.kind, row.label, row.error, row.tolerance, row.off)
            for row in sharp
        ]
        if ending:
            place = f"\n  {self._line(ending.place)}" * bool(ending.place[1])
            since = f" from step {ending.step + 1} on" * bool(ending.step)
            self.not_checked(
                f"Not checked{since}, because {ending.reason}.{place}\n{ending.advice}"
            )
        elif not self.parting:
            self._check_course(evidence.twins)
        self.not_checked(*self._missing(evidence.twins))
        lineup = evidence.lineup
        for pieces, whose in (([p for _, p in lineup.strays], "ranks'"), (lineup.extras, "twin's")):
            if pieces:
                self.notes.append(
                    f"Not checked, for lack of a match: the {whose} {_labels(pieces)}."
                )
                self.gaps |= any(p.kind == PARAMETER and (p.used or p.optimized) for p in pieces)

    def _check_course(self, twins: list[Log]) -> None:
        """The tensors agree as far as they were compared. Did both runs take the same steps?"""
        ours, theirs = _updates(self.logs), _updates(twins)
        if ours != theirs:
            self.not_checked(
                f"Not checked from step {min(ours, theirs) + 1} on, because the ranks took "
                f"{plural(ours, 'step')}, and the twin {theirs}."
            )
        errors = dict.fromkeys(log.stopped for log in twins if log.stopped)
        self.notes += [f"The twin then stopped with {error}" for error in errors]
        if not all(_proportional(rates) for log in twins for rates in log.rates.values()):
            self.not_checked(
                "Not checked: the learning rate schedule. The twin's has another shape, so it was "
                "given the ranks' rates. Check that the schedule is stepped as often as its "
                "length assumes."
            )

    def _agreement(self, evidence: Comparison, rows: list[TensorError]) -> str:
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
        twin = evidence.twins[0]
        copied = any(each.parts for found in evidence.lineup.given for each in found.values())
        taken = ["first weights"] * copied + ["batches joined"] * twin.joined
        taken += ["learning rates"] * (twin.joined and twin.resettled)
        given = f", given the ranks' {_and(taken)}" if taken else ""
        return (
            f"The ranks agree with {self.twin}{given}: {', and '.join(what)}, "
            f"{close if worst.error else 'exactly'}."
        )

    def _untrained(self, evidence: Comparison) -> None:
        states = [state for _, theirs, state in sightings.outputs(evidence, 0) if theirs]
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
                "Not checked: the cell trained nothing, and its outputs differ from the twin's, "
                f"which may be intended. {advice}"
            )
        else:
            self.agreed, outputs = True, f"The outputs of {plural(len(states), 'module')}"
            self.notes.append(
                f"{outputs} agree with {self.twin}, and nothing was trained. {advice}"
            )

    def _missing(self, twins: list[Log]) -> list[str]:
        notes = []
        for name in self.options.compare:
            for logs, where in ((self.logs, "the ranks"), (twins, "the twin")):
                if logs and not any(key.startswith(name) for log in logs for key in log.values):
                    why = logs[0].missing.get(name, "it is None")
                    notes.append(f"Not checked: `{name}` could not be read on {where}: {why}.")
                    break
        ours, theirs = ({key for log in logs for key in log.values} for logs in (self.logs, twins))
        if ours and theirs and ours != theirs and not notes:
            notes.append(f"Not checked: only one side has {listed(sorted(ours ^ theirs), 4)}.")
        return notes

    def _line(self, place: Place) -> str:
        return line_label(*place, self.result._file)

    def conclude(self, ignored: Container[str]) -> None:
        findings, parting = [], self.parting
        for suspect in suspects(self.logs, self.result, self.values_agree):
            lines = [
                suspect.headline,
                f"  {ranks_label(suspect.ranks)}  {self._line(suspect.place)}",
            ]
            lines += [f"{suspect.why} {suspect.fix}"]
            if parting and parting.kind == suspect.explains and Kind.SUSPECT not in ignored:
                lines.append(f"So the ranks part from {self.twin}: {parting.what} {parting.how}.")
                parting = None
            findings.append(Finding(Kind.SUSPECT, suspect.ranks, *suspect.place, "\n".join(lines)))
        if parting:
            place = parting.place if parting.place[1] else self._assignment(parting.what)
            text = parity.message(parting, self.twin, self._line(place))
            findings.insert(0, Finding(Kind.PARITY, parting.ranks, *place, text))
        self.result.findings[:0] = [found for found in findings if found.kind not in ignored]
        if self.parting:
            self.notes.insert(0, f"The ranks do not compute what {self.twin} does.")
            self.notes[0] = self.notes[0].replace("ranks does", "ranks do")
        complete = self.agreed and not self.gaps
        self.result.audit_outcome = DIFFER if self.parting else MATCH if complete else INCOMPLETE
        self.result.audit = "Audit: " + "\n".join(self.notes)

    def _assignment(self, what: str) -> Place:
        """The last line that sets a named value."""
        name = re.match(r"\w*", what.removeprefix("the value "))
        sets = re.compile(rf"\b{name[0] if name else ''}\b[^=(]*[^=!<>]=(?!=)")
        lines = [
            n
            for n, line in enumerate(self.code.split("\n"), 1)
            if sets.search(line.partition("#")[0])
        ]
        return self.result._file, lines[-1] if lines else 0


def _doubt(evidence: Comparison) -> str:
    """Why the twin may have begun with another model than the ranks'."""
    lineup = evidence.lineup
    strays = [piece for _, piece in lineup.strays if piece.kind == PARAMETER]
    extras = [piece for piece in [*lineup.extras, *lineup.holed] if piece.kind == PARAMETER]
    given = [
        twin.pieces[number]
        for twin, found in zip(evidence.twins, lineup.given, strict=True)
        for number, each in found.items()
        if each.parts and number in twin.pieces
    ]
    used = [p for log in evidence.twins for p in log.pieces.values() if p.used and not p.optimized]
    if any(piece.used for piece in strays) or (not lineup.certain and (strays or extras)):
        return f"the twin has another model than the ranks, in {_labels(strays or extras)}"
    if not used and (late := [piece for piece in given if not piece.used]):
        return f"the twin could not be given the ranks' values of {_labels(late)} in time"
    return next((log.doubt for log in evidence.twins if log.doubt), "")


def _starved(evidence: Comparison, row: TensorError) -> str:
    twin = evidence.twins[0]
    late = row.kind == VALUE and twin.joined and twin.went_on
    if late or (twin.starved and twin.starved <= row.step + 1):
        return "the global batches differ, since no more of the ranks' batches could be joined"
    return ""


def _proportional(rates: list[tuple[float, float]]) -> bool:
    """A learning rate is often scaled by the number of ranks, which keeps its schedule's shape."""
    ours, theirs = max(rates)
    return all(math.isclose(a * theirs, b * ours, rel_tol=1e-4) for a, b in rates)


def _updates(logs: list[Log]) -> int:
    return max(sum(bool(step.gradients) for step in log.steps) for log in logs)


def _labels(pieces: list[Piece]) -> str:
    return listed(list(dict.fromkeys(piece.label for piece in pieces)), 6)


def _and(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
