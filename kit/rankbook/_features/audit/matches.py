"""Fills the rows of the table that match, each with what was compared."""

from __future__ import annotations

import math

from rankbook._core.text import listed, plural
from rankbook._features.audit import table
from rankbook._features.audit.checks import samples, schedules
from rankbook._features.audit.compare import observations, start
from rankbook._features.audit.compare.measure import BLIND, TensorError
from rankbook._features.audit.compare.patterns import amount, total_of_partials
from rankbook._features.audit.judging import Judgement
from rankbook._features.audit.records import (
    GRADIENT,
    INPUT,
    PARAMETER,
    VALUE,
)
from rankbook._features.audit.table import MATCHES, AuditTable


class Matches:
    def __init__(self, found: Judgement, rows: AuditTable) -> None:
        self.found, self.table, self.rows, self.rates = found, rows, found.rows, found.rates
        self.experiment, self.comparison = found.experiment, found.comparison
        self.logs, self.references = found.logs, found.references
        self.difference, self.unchecked = found.difference, found.unchecked

    def tabulate(self) -> None:
        sharp = [row for row in self.found.sharp if not row.off]
        difference, rows = self.difference, self.table
        order = table.ROWS.index(difference.row) if difference else len(table.ROWS)
        order = (
            table.ROWS.index(table.GRADIENTS) + 1
            if difference and difference.row == table.CHECKPOINTS
            else order
        )
        steps = difference.step if difference else math.inf

        def reached(row: str) -> float:
            """The steps in which this row was compared before anything went wrong."""
            return steps + (table.ROWS.index(row) < order)

        def matched(row: str, detail: str) -> None:
            if detail and reached(row):
                rows.put(row, MATCHES, detail)

        matched(table.START, self._start())
        matched(table.DATA, self._data())
        if not (self.unchecked and not self.unchecked.step) and self.comparison.steps:
            count = self.found.same_outputs(0)
            matched(table.FORWARD, f"the outputs of {plural(count, 'module')}" * bool(count))
        for row, kind in ((table.GRADIENTS, GRADIENT), (table.UPDATES, PARAMETER)):
            matched(
                row,
                self._agreement(
                    [each for each in sharp if each.kind == kind and each.step < reached(row)]
                ),
            )
        if rows.status(table.UPDATES) == MATCHES and not any(log.updates for log in self.logs):
            matched(table.GRADIENTS, "through the updates, which the program makes by hand")
        elif rows.status(table.UPDATES) == MATCHES and table.GRADIENTS not in rows.rows:
            made_up = "through the updates, where the optimizer reduces or scales them"
            matched(table.GRADIENTS, made_up * (not difference))
        if rows.status(table.GRADIENTS) == MATCHES:
            matched(table.FORWARD, rows.rows.get(table.FORWARD, ("", "through the gradients"))[1])
            clips = any("clip" in step.places for log in self.logs for step in log.steps)
            matched(table.CLIPPING, "the gradients match after it" * clips)
            if not clips:
                rows.fill("the program does not clip", table.CLIPPING)
        if rows.status(table.UPDATES) == MATCHES:
            self._rates()
        if not difference:
            self._metrics(sharp)

    def _start(self) -> str:
        matching, found = self.comparison.matching, self.experiment.start
        count = len(
            {
                n
                for (p, n) in matching.holders
                if self.experiment.scouts[p].local_tensors[n].kind == PARAMETER
            }
        )
        if not count:
            return ""
        text = plural(count, "parameter")
        if offset := self.experiment.offset:
            text += (
                f", with {'the reference' if offset > 0 else 'the ranks'} after step {abs(offset)}"
            )
            but = ", but with other dropout masks" * self.experiment.no_dropout
            if not (self.difference or self.unchecked):
                goes_on = f"the resumed run goes on as the other one did{but}"
                self.table.put(table.CHECKPOINTS, MATCHES, goes_on)
        if given := [
            gap for gap in found.reasons.get(start.RANDOM, ()) if gap.theirs.kind == PARAMETER
        ]:
            random = len({gap.theirs.number for gap in given})
            text += f"; {random} are random, so only their sizes and their copies were compared"
            large = [
                gap
                for gap in given
                if math.prod(gap.theirs.shape) > 200 and (gap.ratio < 0.8 or gap.ratio > 1.25)
            ]
            text += "".join(
                f"; {gap.theirs.label} starts {gap.ratio:.2g} times as large" for gap in large[:1]
            )
        elif found.reasons.get(start.EARLIER):
            text += "; earlier cells have trained them, so only their copies were compared"
        return text

    def _data(self) -> str:
        supply, passes = self.experiment.supply, samples.training_passes(self.logs)
        if self.unchecked and not self.unchecked.step:
            return ""
        if self.experiment.first_other is None and not supply.joints:
            inputs = observations.pools(self.logs, 0, INPUT)
            return "the ranks together have the reference's batches" if inputs else ""
        if not self.experiment.same_code:
            self.table.fill("the two runs take different batches", table.DATA)
        elif passes and not next(iter(passes[0].values())).repeats:
            return "no sample went to two ranks in an epoch"
        self.table.fill(
            "each rank takes its own batches, and not from a sampler that can be checked",
            table.DATA,
        )
        return ""

    def _agreement(self, rows: list[TensorError]) -> str:
        if not rows:
            return ""
        first = "the first " * (self.logs[0].went_on or bool(self.difference or self.unchecked))
        worst = max(rows, key=lambda row: row.error)
        close = f"to within {amount(worst.error)} (rounding: {amount(worst.tolerance)})"
        steps = plural(len({row.step for row in rows}), "step")
        keys = {row.key for row in rows}
        hidden = len(
            {row.key for row in self.rows if row.kind == worst.kind and row.tolerance > BLIND}
            - keys
        )
        text = (
            f"{plural(len(keys), 'tensor')} over {first}{steps}, "
            f"{close if worst.error else 'exactly'}"
        )
        return text + f"; rounding hides {hidden} more" * bool(hidden)

    def _rates(self) -> None:
        found, rows = self.rates, self.table
        if self.difference and self.difference.row != table.METRICS:
            return
        if not found:
            rows.fill("the program has no optimizer", table.SCHEDULE)
        elif found.factor:
            text = (
                "the learning rate is constant"
                if found.constant
                else "the learning rate has the same course"
            )
            times = f", and {found.factor:.3g} times the reference's" * (found.factor != 1)
            rows.put(table.SCHEDULE, MATCHES, text + times)
        elif schedules.is_confirmed(self.experiment.real):
            rows.put(table.SCHEDULE, MATCHES, "the scheduler reaches its end with the run")
        else:
            why = (
                "earlier cells have stepped it"
                if self.found.trained_before
                else "one process would take more steps, on another schedule"
            )
            rows.fill(why, table.SCHEDULE)

    def _metrics(self, sharp: list[TensorError]) -> None:
        found = self.experiment.metrics
        named = [row.label for row in sharp if row.kind == VALUE]
        named += [
            f"{row.label} (each rank has its own, and their {total_of_partials(row)} agrees)"
            for row in self.rows
            if row.kind == VALUE and row.off
        ]
        automatic = [] if self.unchecked else found.agreeing
        named += [each.ours.label for each in automatic if not each.ours.digit]
        if count := sum(bool(each.ours.digit) for each in automatic):
            named.append(plural(count, "printed number"))
        if named:
            self.table.put(table.METRICS, MATCHES, listed(list(dict.fromkeys(named)), 4))
        elif not (self.unchecked or self.experiment.options.compare):
            self.table.fill(found.reason, table.METRICS)
        if (
            automatic
            and self.found.values_agree is None
            and (cover := observations.coverage(self.comparison))
        ):
            self.found.values_agree = None if cover.repeated else True
