"""One job on some ranks, from being sent until its result is complete."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from rankbook._cluster.feature import CellEnd, Feature
from rankbook._core.findings import FAILURES, QUIT, Finding
from rankbook._core.protocol import Cell, Job, Outcome, Output, State, Transcript
from rankbook._core.records import CellResult

_LOCALS = (
    "The locals of the script's functions can be used in %%px cells until lab.release(), and "
    "%pxdebug opens a debugger."
)


class Task:
    def __init__(
        self, job: Job, ranks: tuple[int, ...], device: str, features: Sequence[Feature]
    ) -> None:
        self.job, self.ranks, self.features = job, ranks, features
        # The feature that has had progress reports from the running cell.
        self.progressed: Feature | None = None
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
        # Somebody waits for it, so no later job is meant to answer its calls.
        self.blocking = False
        self.on_failure: Callable[[CellResult], None] = lambda _: None

    def write(self, rank: int, outputs: Iterable[Output]) -> None:
        for output in outputs:
            self.transcripts[rank].add(*output)
            self.written += 1

    def note(self, rank: int, state: State) -> None:
        self.write(rank, state.outputs)
        for feature in self.features:
            if value := state.records.get(type(feature).__name__):
                feature.progress(self.result, rank, value)
                self.progressed = feature

    def end(self, rank: int, outcome: Outcome) -> None:
        self.outcomes[rank] = outcome
        self.write(rank, outcome.outputs)

    @property
    def troubled(self) -> bool:
        return any(o.raised or o.stopped or o.broken for o in self.outcomes.values())

    def complete(self, failures: list[Finding]) -> None:
        result = self.result
        # Several tasks may share a failure, and each adds its own last lines.
        failures = [replace(failure) for failure in failures]
        outcomes = dict(sorted(self.outcomes.items()))
        for rank in self.ranks:
            outputs = result._outputs[rank] = self.transcripts[rank].items()
            result.stdout[rank] = "".join(text for kind, text in outputs if kind == "stdout")
        result._seconds = time.monotonic() - self.began
        result.calls = [call for outcome in outcomes.values() for call in outcome.calls]
        result.dropped = sum(outcome.dropped for outcome in outcomes.values())
        result._earlier = {rank: outcome.earlier for rank, outcome in outcomes.items()}
        result._out_of_memory = any(o.raised and o.raised.out_of_memory for o in outcomes.values())
        if failures:
            self.on_failure(result)
        end = CellEnd(result, self.cell.options, outcomes, failed=bool(failures))
        warnings = [found for feature in self.features for found in feature.conclude(end)]
        if failures:
            lent = self.cell.script and any(outcome.lent for outcome in outcomes.values())
            by_user = bool(self.cell.file) and not self.cell.scratch
            failures[-1]._revise(
                lab=[*failures[-1]._parts.lab, _LOCALS if lent else ""],
                reportable=by_user and any(failure._error != QUIT for failure in failures),
            )
        result.findings = failures + warnings
        result.ok = not any(finding.kind in FAILURES for finding in result.findings)
        self.done = True
