"""One job on some ranks, from being sent until its result is complete."""

import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from rankbook._core.protocol import Cell, Job, Outcome, Output, State, Transcript
from rankbook._core.records import FAILURES, CellResult, Finding
from rankbook._diagnose import silent
from rankbook._features.warnings.leak import find_leaks


class Task:
    def __init__(self, job: Job, ranks: tuple[int, ...], device: str) -> None:
        self.job, self.ranks = job, ranks
        self.cell = job.args[0] if job.args and isinstance(job.args[0], Cell) else Cell("", "")
        self.result = CellResult(
            _code=self.cell.code, _file=self.cell.file, _ranks=ranks, _device=device
        )
        self.outcomes: dict[int, Outcome] = {}
        self.transcripts: dict[int, Transcript] = defaultdict(Transcript)
        # Counts the additions to the transcripts.
        self.written = 0
        self.began = time.monotonic()
        self.done = False

    def write(self, rank: int, outputs: Iterable[Output]) -> None:
        for output in outputs:
            self.transcripts[rank].add(*output)
            self.written += 1

    def note(self, rank: int, state: State) -> None:
        self.write(rank, state.outputs)
        if state.memory:
            self.result.memory[rank] = state.memory

    def end(self, rank: int, outcome: Outcome) -> None:
        self.outcomes[rank] = outcome
        self.write(rank, outcome.outputs)

    @property
    def troubled(self) -> bool:
        return any(o.raised or o.stopped or o.broken for o in self.outcomes.values())

    def complete(self, failures: list[Finding], ignore: tuple[str, ...]) -> None:
        result, file = self.result, self.cell.file
        # Several tasks may share a failure, and each adds its own last lines.
        failures = [replace(failure) for failure in failures]
        outcomes = dict(sorted(self.outcomes.items()))
        for rank in self.ranks:
            outputs = result._outputs[rank] = self.transcripts[rank].items()
            result.stdout[rank] = "".join(text for kind, text in outputs if kind == "stdout")
        result.calls = [call for outcome in outcomes.values() for call in outcome.calls]
        result.dropped = sum(outcome.dropped for outcome in outcomes.values())
        result._largest = {rank: o.largest for rank, o in outcomes.items() if o.largest}
        samples = {rank: o.memory for rank, o in outcomes.items() if o.memory}
        exact = all(outcome.exact for outcome in outcomes.values())
        if exact or self.out_of_memory:
            result.memory |= samples
            result._device = result._device if exact else "heap"

        warnings = silent.hazards(outcomes, file) + silent.nonfinite(outcomes, file)
        # A loop that was stopped halfway leaves replicas and memory in no state to judge.
        if not failures:
            warnings += silent.divergence(outcomes, file)
        if samples and (not failures or self.out_of_memory):
            capacity = min((o.capacity for o in outcomes.values() if o.capacity), default=None)
            warnings += find_leaks(
                samples,
                capacity=capacity,
                largest=result._largest,
                cell=file,
                exact=exact,
                device=result._device,
            )
        if failures and self.cell.script and any(o.lent for o in outcomes.values()):
            failures[-1].message += (
                "\nThe locals of the script's functions can be used in %%px cells until "
                "lab.release(), and %pxdebug opens a debugger."
            )
        if failures and self.cell.file and not self.cell.scratch:
            failures[-1].message += '\nTo write a bug report: lab.report("bug.ipynb")'
        result.findings = failures + [found for found in warnings if found.kind not in ignore]
        result.ok = not any(finding.kind in FAILURES for finding in result.findings)
        self.done = True

    @property
    def out_of_memory(self) -> bool:
        return any(o.raised and o.raised.out_of_memory for o in self.outcomes.values())
