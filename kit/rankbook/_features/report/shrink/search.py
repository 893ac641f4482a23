"""Tries ever smaller programs on real ranks, and keeps the smallest that has the finding."""

import re
import time
from typing import Any

from rankbook._cluster.history.entry import Symptom
from rankbook._core.terminal import CannotRunError, say
from rankbook._core.text import plural
from rankbook._features.report.replay.program import ReplayStep
from rankbook._features.report.replay.runner import ReplayRun, Runner
from rankbook._features.report.replay.verdict import check_needs, difference
from rankbook._features.report.shrink import removal
from rankbook._rank.compat import DYNAMO

# Each count costs a new lab.
RANK_COUNTS = (1, 2, 3, 4, 8, 16)
# The first DDP model or optimizer imports this, which takes seconds on every fresh rank.
_NEEDS_DYNAMO = re.compile(r"optim|DataParallel|fully_shard|compile")


class Search:
    def __init__(
        self, runner: Runner, start: dict[str, Any], timeout: float, budget: float
    ) -> None:
        self.runner, self.program, self.timeout = runner, runner.program, timeout
        self.record = self.program.record
        # The smallest so far.
        self.steps, self.start = self.program.steps, start
        if _NEEDS_DYNAMO.search(repr(self.steps)):
            self.start = start | {"preload": [*(start.get("preload") or ()), DYNAMO]}
        self.began = time.monotonic()
        self.deadline = self.began + budget
        self.runs = 0
        # From the first run: the finding as it is worded here, and the keys of all that it had.
        self.found: Symptom | None = None
        self.known: set[tuple[str, ...]] = set()
        self.tried: dict[tuple[object, ...], bool] = {}

    def begin(self) -> str:
        """Run the report as it is. Returns what was different, if it does not reproduce."""
        # A file left by the original run would make the cell that wrote it look needless.
        for linking in (False, True):
            self.runner.linking = linking
            outcome = self._run(self.steps, self.start)
            if not (problem := difference(self.record, outcome)):
                break
        else:
            check_needs(self.record, outcome)
            return problem
        self.found = next(filter(self.record.is_finding, outcome.symptoms))
        self.known = {found.key for found in outcome.symptoms}
        # A removal can make a loop endless.
        self.timeout = min(self.timeout, 3 * outcome.seconds + 10)
        self._progress()
        return ""

    def run(self) -> None:
        try:
            # Often all that matters is the line and what defines its names.
            needed = removal.drop_cells(self.steps, self._may_hold)
            if not self._test(removal.drop_statements(needed, self._may_hold)):
                self._test(needed)
            before = None
            while self.steps != before:
                before = self.steps
                removal.drop_cells(self.steps, self._test)
                removal.drop_statements(self.steps, self._test)
            for count in RANK_COUNTS:
                if count < self.start["ranks"]:
                    self._test(self.steps, self.start | {"ranks": count})
        except TimeoutError:
            say("The time budget is used up. --budget gives the search longer.")
        except KeyboardInterrupt:
            say("Interrupted. Writing the smallest so far; interrupt again to leave.")

    def confirm(self) -> bool:
        """The new report is written from a run of its own."""
        return any(self._holds(self._run(self.steps, self.start)) for _ in range(3))

    def size(self) -> str:
        cells, lines = plural(len(self.steps), "cell"), plural(removal.lines(self.steps), "line")
        return f"{cells}, {lines} and {plural(self.start['ranks'], 'rank')}"

    def _test(self, steps: list[ReplayStep], start: dict[str, Any] | None = None) -> bool:
        start = start or self.start
        if (steps, start) == (self.steps, self.start):
            return True
        key = (start["ranks"], *steps)
        if key not in self.tried:
            if time.monotonic() > self.deadline:
                raise TimeoutError
            try:
                self.tried[key] = self._may_hold(steps) and self._holds(self._run(steps, start))
            except CannotRunError:
                self.tried[key] = False
        if self.tried[key]:
            self.steps, self.start = steps, start
            self._progress()
        return self.tried[key]

    def _may_hold(self, steps: list[ReplayStep]) -> bool:
        """Most removals that fail can be recognized without a run."""
        assert self.found
        line = self.found.source
        had, has = (any(line in step.code for step in each) for each in (self.steps, steps))
        before, after = (
            removal.undefined(each, self.program.steps) for each in (self.steps, steps)
        )
        return (has or not had) and after <= before and any(not step.file for step in steps)

    def _holds(self, outcome: ReplayRun) -> bool:
        """The same finding, for the same stated reason, and no failure that the removal caused."""
        for found in outcome.symptoms:
            if self.found and self.record.is_finding(found):
                return _reason(found) == _reason(self.found)
            if self._is_new(found):
                return False
        return False

    def _is_new(self, found: Symptom) -> bool:
        return bool(self.known) and found.fails and found.key not in self.known

    def _run(self, steps: list[ReplayStep], start: dict[str, Any]) -> ReplayRun:
        self.runs += 1
        return self.runner.run(
            steps,
            start,
            self.timeout,
            lambda found: self.record.is_finding(found) or self._is_new(found),
        )

    def _progress(self) -> None:
        say(f"{time.monotonic() - self.began:4.0f} s, run {self.runs}: {self.size()}")


def _reason(found: Symptom) -> str:
    """One line can raise RuntimeError for many reasons."""
    return re.sub(r"0x\w+|\d+", "", found.reason)
