"""The search behind `rankbook shrink`."""

import dataclasses
import re
import time
from argparse import Namespace
from typing import Any

from rankbook._cli import cutting, replay
from rankbook._cli.bench import Bench, Outcome, bench
from rankbook._cli.reading import CannotRunError, Program, Step
from rankbook._cli.rerun import say
from rankbook._report.model import FOLDER, Symptom
from rankbook._report.write import targets, write_report
from rankbook._text import plural

# Each count costs a new lab.
RANK_COUNTS = (1, 2, 3, 4, 8, 16)
# The first DDP model or optimizer imports this, which takes seconds on every fresh rank.
_SLOW_IMPORT, _NEEDS_IT = "torch._dynamo", re.compile(r"optim|DataParallel|fully_shard|compile")


def shrink(program: Program, start: dict[str, Any], args: Namespace) -> int:
    if program.finding is None:
        raise CannotRunError(
            f"{program.path} has no finding to keep. Assert what should hold, and report that."
        )
    typed = args.output or program.path.with_name(f"{program.path.stem}-small.ipynb")
    typed = targets(typed, args.overwrite, "--overwrite")[0]
    # The ranks run in another folder.
    output = typed.absolute()
    say(f"Looking for: {program.finding}")
    with bench(program) as ranks:
        search = Search(program, ranks, start, args.timeout, args.budget)
        if problem := search.begin():
            say(f"{problem}\nNot reproduced, so there is nothing to shrink.")
            return 1
        before = search.size()
        search.run()
        if not search.confirm():
            say("The finding is flaky: it did not come back at the end. Nothing was written.")
            return 1
        say(f"Shrunk from {before} to {search.size()}, in {plural(search.runs, 'run')}.")
        lab, text = ranks.lab, repr(search.steps)
        assert lab
        kept = {step.file for step in search.steps} & {*program.modules}
        account = write_report(
            lab._history,
            dataclasses.replace(lab._settings, preload=tuple(start.get("preload") or ())),
            lab._cluster.plan,
            lab._call,
            output,
            title=program.title if program.title != program.finding.headline else None,
            expected=program.expected,
            include=[ranks.folder / FOLDER / file.partition("/")[0] for file in sorted(kept)],
            overwrite=args.overwrite,
            about=search.found,
            missing=[
                note for note in program.missing if note[:1] == "`" and note.split("`")[1] in text
            ],
        )
    say(account.replace(str(output), str(typed)))
    return 0


class Search:
    def __init__(
        self, program: Program, ranks: Bench, start: dict[str, Any], timeout: float, budget: float
    ) -> None:
        self.program, self.bench, self.timeout = program, ranks, timeout
        self.steps, self.start = program.steps, start
        if _NEEDS_IT.search(repr(program.steps)):
            self.start = start | {"preload": [*(start.get("preload") or ()), _SLOW_IMPORT]}
        self.began = time.monotonic()
        self.deadline = self.began + budget
        self.runs = 0
        self.found: Symptom | None = None
        self.known: set[tuple[str, ...]] = set()
        self.tried: dict[tuple[object, ...], bool] = {}

    def begin(self) -> str:
        """Run the report as it is. Returns what was different, if it does not reproduce."""
        # A file left by the original run would make the cell that wrote it look needless.
        for self.bench.linking in (False, True):
            outcome = self._run(self.steps, self.start)
            if not (problem := replay.difference(self.program, outcome)):
                break
        else:
            replay.check_needs(self.program, outcome)
            return problem
        assert self.bench.lab
        self.start = self.bench.start = self.start | {"ranks": self.bench.lab.world_size}
        self.found = next(filter(self.program.is_finding, outcome.symptoms))
        self.known = {found.key for found in outcome.symptoms}
        # A cut can make a loop endless.
        self.timeout = min(self.timeout, 3 * outcome.seconds + 10)
        self._progress()
        return ""

    def run(self) -> None:
        try:
            # Often all that matters is the line and what defines its names.
            needed = cutting.drop_cells(self.steps, self._may_hold)
            if not self._test(cutting.drop_statements(needed, self._may_hold)):
                self._test(needed)
            before = None
            while self.steps != before:
                before = self.steps
                cutting.drop_cells(self.steps, self._test)
                cutting.drop_statements(self.steps, self._test)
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
        cells, lines = plural(len(self.steps), "cell"), plural(cutting.lines(self.steps), "line")
        return f"{cells}, {lines} and {plural(self.start['ranks'], 'rank')}"

    def _test(self, steps: list[Step], start: dict[str, Any] | None = None) -> bool:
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

    def _may_hold(self, steps: list[Step]) -> bool:
        """Most cuts that fail can be told without a run."""
        assert self.found
        line = self.found.source
        had, has = (any(line in step.code for step in each) for each in (self.steps, steps))
        lost = cutting.undefined(steps, self.program.steps) - cutting.undefined(
            self.steps, self.program.steps
        )
        return has >= had and not lost and any(not step.file for step in steps)

    def _holds(self, outcome: Outcome) -> bool:
        """The same finding, for the same stated reason, and no failure that the cut brought in."""
        for found in outcome.symptoms:
            if self.found and self.program.is_finding(found):
                return _gist(found) == _gist(self.found)
            if self._is_new(found):
                return False
        return False

    def _is_new(self, found: Symptom) -> bool:
        return bool(self.known) and found.fails and found.key not in self.known

    def _run(self, steps: list[Step], start: dict[str, Any]) -> Outcome:
        self.runs += 1
        return self.bench.run(
            steps,
            start,
            self.timeout,
            lambda found: self.program.is_finding(found) or self._is_new(found),
        )

    def _progress(self) -> None:
        say(f"{time.monotonic() - self.began:4.0f} s, run {self.runs}: {self.size()}")


def _gist(found: Symptom) -> str:
    """One line can raise RuntimeError for many reasons."""
    text = found.headline.partition(": ")[2] if found.kind == "error" else ""
    return re.sub(r"0x\w+|\d+", "", text)
