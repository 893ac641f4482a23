"""`rankbook.read_recording`: a job's findings and figures, with no ranks running."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rankbook._core.findings import FAILURES, Finding, Reader, wrapped
from rankbook._core.records import Call, CellResult
from rankbook._core.refusals import plain_methods, plainly
from rankbook._core.text import plural, ranks_label
from rankbook._features.recording import gaps, warnings
from rankbook._features.recording.dump_verdict import judge_dumps
from rankbook._features.recording.live.judgement import judge_snapshots
from rankbook._features.recording.read.runs import RecordedRun, find_runs
from rankbook._features.recording.read.trace import Trace
from rankbook._features.recording.source import quoting, source_of
from rankbook._features.recording.verdict import judge

if TYPE_CHECKING:
    from rankbook._plot.theme import Figure

Place = str | os.PathLike[str]
Ranks = int | str | Iterable[int] | None
_FINDINGS_SHOWN = 4
_RUNS_LISTED = 5
_CANNOT_TELL = "Could not tell whether the job failed."


@plainly
def read_recording(folder: Place | Iterable[Place], *, run: int | None = None) -> Recording:
    """Explain a job from its recording, its snapshots or torch's flight-recorder dumps.

    Args:
        folder: Where the files are, at any depth. Several folders or files may be given.
        run: Which of the runs there, counted from 1 or from -1. By default the newest.
    """
    given = [folder] if isinstance(folder, str | os.PathLike) else list(folder)
    typed = [os.fspath(place) for place in given]
    places = [Path(text if Path(text).exists() else text.strip()).expanduser() for text in typed]
    runs = find_runs(places)
    number = len(runs) if run is None else run
    if isinstance(number, bool) or not isinstance(number, int) or not 0 < abs(number) <= len(runs):
        raise ValueError("\n".join([f"There is no run {run!r}, only these:", *_listed(runs)]))
    number = number if number > 0 else len(runs) + 1 + number
    return Recording(runs, number)


def _listed(runs: list[RecordedRun]) -> list[str]:
    lines = [f"  {number}  {run}" for number, run in enumerate(runs, 1)]
    return ["  …"] * (len(lines) > _RUNS_LISTED) + lines[-_RUNS_LISTED:]


@plain_methods
class Recording:
    """One run of a job. Display it to see the findings and the grid of calls.

    Attributes:
        outcome: "failed" if a finding is a failure, "incomplete" if the records cannot tell, and
            otherwise "ok".
        ok: Whether the outcome is "ok".
        findings: The failures and warnings, each a `Finding`.
        world_size: The number of ranks.
    """

    def __init__(self, runs: list[RecordedRun], number: int) -> None:
        notes: list[str] = []
        self._runs, self._number, self._run = runs, number, runs[number - 1]
        traces = self._traces = self._run.read(notes)
        snapshots = self._run.snapshots
        self._source = source_of(traces, [row for each in snapshots for row in each.source])
        with quoting(self._source):
            if snapshots:
                verdict = judge_snapshots(snapshots)
            else:
                verdict = (judge_dumps if self._run.is_dump else judge)(traces)
            self._verdict = verdict
            self.findings: list[Finding] = list(verdict.findings)
            if traces and not self._run.is_dump:
                self.findings += warnings.stragglers(traces) + warnings.leaks(traces)
        for finding in self.findings:
            finding._revise(Reader.RECORDING)
        self.world_size = snapshots[0].world_size if snapshots else len(verdict.endings)
        absent = gaps.in_files(traces, self.world_size) if traces else []
        doubts = verdict.doubts + absent + self._run.unreadable
        if any(finding.kind in FAILURES for finding in self.findings):
            self.outcome, said = "failed", verdict.notes + doubts
        elif doubts:
            self.outcome, said = "incomplete", [_CANNOT_TELL, *doubts, *verdict.notes]
        else:
            self.outcome, said = "ok", [verdict.all_well, *verdict.notes]
        self.ok = self.outcome == "ok"
        self._notes = said + gaps.in_counts(traces) + notes

    @cached_property
    def calls(self) -> list[Call]:
        """Each rank's newest calls, ordered by rank and then by `seq`."""
        return [call for trace in self._traces.values() for call in trace.calls()]

    def timeline(self, ranks: Ranks = None, *, trace: Place | None = None) -> Figure:
        """The newest calls on one clock. Of more than 16 ranks, it draws those that matter.

        `trace` also writes those ranks' calls as a Chrome trace.
        """
        from rankbook._views.timeline.figure import timeline_figure
        from rankbook._views.timeline.trace import chrome_trace

        chosen = self._choose(ranks)
        result = self._result(chosen)
        result.calls = [call for rank in chosen for call in self._traces[rank].calls()]
        result.dropped = sum(self._traces[rank].dropped for rank in chosen)
        until = max(self._traces[rank].last.time for rank in chosen)
        with quoting(self._source):
            if trace is not None:
                Path(trace).expanduser().write_text(json.dumps(chrome_trace(result, until)))
            figure = timeline_figure(result, until, warnings.after_start_up(result.calls))
        return self._qualified(self._titled(figure, chosen), chosen)

    def traffic(self, by: str | Iterable[str] | None = None, *, rank: int | None = None) -> Figure:
        """One rank's calls, bytes and time over the whole run, as `lab.traffic` draws them."""
        from rankbook._views.traffic.figure import traffic_figure

        self._need_calls()
        result = self._result([])
        # The others' totals serve only the matrix of an all_to_all, which has a row for each.
        few = len(self._traces) <= 8 * warnings.FEW
        ranks = self._traces if few else self._choose(min(self._traces) if rank is None else rank)
        result._earlier = {each: self._traces[each].totals() for each in ranks}
        for total in () if few else (t for own in result._earlier.values() for t in own.values()):
            total.rows.clear()
        with quoting(self._source):
            figure = traffic_figure(result, by, rank)
        return self._qualified(figure, [min(self._traces) if rank is None else int(rank)])

    def memory(self, ranks: Ranks = None) -> Figure:
        """Memory over the whole run. Of more than 16 ranks, it draws those that matter."""
        from rankbook._plot import captions
        from rankbook._views.memory.figure import memory_figure

        chosen = self._choose(ranks)
        result = self._result(chosen)
        result.memory = {rank: self._traces[rank].memory for rank in chosen}
        if not any(result.memory.values()):
            why = "Flight-recorder dumps have" if self._run.is_dump else "The recording has"
            return captions.notice("Memory", [f"{why} no memory samples."])
        with quoting(self._source):
            return self._titled(memory_figure(result), chosen)

    def _need_calls(self) -> None:
        if self._run.snapshots:
            raise ValueError(
                "Stacks hold no calls and no memory to draw. For those, start the job with "
                "`rankbook record`."
            )

    def _choose(self, ranks: Ranks) -> list[int]:
        self._need_calls()
        if ranks is None:
            named = [rank for finding in self.findings for rank in finding.ranks[:4]]
            fullest = max(self._traces.values(), key=_peak).rank
            return warnings.with_peers(self._traces, named, [fullest])
        from rankbook._cluster.arguments import targets

        with contextlib.suppress(ValueError):
            if {*(chosen := targets(ranks, self.world_size))} <= self._traces.keys():
                return list(chosen)
        raise ValueError(f"There are records of {ranks_label(self._traces)}, not of {ranks!r}.")

    def _result(self, ranks: list[int]) -> CellResult:
        device = warnings.device_of(self._traces)
        return CellResult(self.ok, _ranks=tuple(ranks), _device=device, _recorded=True)

    def _titled(self, figure: Figure, chosen: list[int]) -> Figure:
        if len(chosen) < len(self._traces):
            figure.layout.title.text += f" of {len(chosen)} of the {self.world_size:,} ranks"
        return figure

    def _qualified(self, figure: Figure, ranks: list[int]) -> Figure:
        """With a line on the calls that it may lack."""
        from rankbook._plot import captions

        for line in gaps.in_counts({r: self._traces[r] for r in ranks if r in self._traces}):
            captions.announce(figure, line)
        return figure

    def _grid(self) -> dict[str, str] | None:
        """Every rank's calls at the last few sequence numbers."""
        from rankbook._plot.call_grid import MAX_COLUMNS, call_grid

        if self.outcome != "failed" or self._run.snapshots:
            return None
        marked, traces = self._verdict.marked, self._traces
        result = self._result([])
        result._endings = self._verdict.endings
        focus = list(traces)
        if len(traces) > warnings.FEW:
            focus = [r for r in self.findings[0].ranks if r in traces][:1] or focus[:1]
            near = {c._sequence: c for c in marked if focus[0] in c._parties}
            kept = list(near or {call._sequence: call for call in marked})[:2]
            marked = [call for call in marked if call._sequence in kept]
        # A mismatch that the job survived lies further back than its last calls.
        ends = {call.rank: call.seq for call in marked}
        limit = max((call._sequence.number for call in marked), default=0)
        sequences = {
            call._sequence
            for rank in focus
            for call in _before(traces[rank], ends.get(rank), MAX_COLUMNS)
            if not (
                marked
                and call._sequence.channel == marked[0]._sequence.channel
                and call._sequence.number > limit
            )
        }
        found = (trace.find(sequence) for trace in traces.values() for sequence in sequences)
        result.calls, result._marked = list(filter(None, found)), marked
        with quoting(self._source):
            return call_grid(result)

    def _heading(self) -> str:
        count = f"Run {self._number} of {len(self._runs)}: " * (len(self._runs) > 1)
        text = str(self._run)
        how = "Stacks of" if self._run.snapshots else "Read" if self._run.is_dump else "Recorded:"
        return f"{count}{text}." if count else f"{how} {text}."

    def _text(self, choose: str = "run=N") -> str:
        shown = [finding.message for finding in self.findings[:_FINDINGS_SHOWN]]
        if rest := self.findings[_FINDINGS_SHOWN:]:
            ranks = ranks_label(rank for finding in rest for rank in finding.ranks)
            shown.append(f"Not shown: {plural(len(rest), 'more finding')}, on {ranks}.")
        notes = list(self._notes)
        if len(self._runs) > 1:
            notes += [
                f"Only this run was checked. To explain another, pass {choose}:",
                *_listed(self._runs),
            ]
        said = "\n".join(notes)
        parts = [*shown, said] if self.outcome == "failed" else [said, *shown]
        return wrapped("\n\n".join(filter(None, parts)))

    def _plain(self, choose: str = "run=N") -> str:
        grid = self._grid()
        return "\n\n".join(
            [self._heading(), *([grid["text/plain"]] if grid else []), self._text(choose)]
        )

    def _as_json(self) -> dict[str, Any]:
        findings = [
            {"kind": str(f.kind), "ranks": list(f.ranks), "file": f.file, "line": f.line}
            | {"proved": not any(f is other for other in self._verdict.unproved)}
            | {"message": f.message}
            for f in self.findings
        ]
        source = "flight recorder" if self._run.is_dump else "recording"
        read = self._run.files if self._run.snapshots else self._traces
        return {
            "ok": self.ok,
            "outcome": self.outcome,
            "source": "stacks" if self._run.snapshots else source,
            "world_size": self.world_size,
            "missing_ranks": [rank for rank in range(self.world_size) if rank not in read],
            "short_ranks": [rank for rank, t in self._traces.items() if t.last.lacks_calls],
            "findings": findings,
            "notes": self._notes,
            "run": self._number,
            "runs": [str(run) for run in self._runs],
        }

    def __repr__(self) -> str:
        return self._plain()

    def _ipython_display_(self) -> None:
        from rankbook._plot.display import publish

        for bundle in self._bundles():
            publish(bundle)

    def _bundles(self) -> list[dict[str, str]]:
        texts = {"text/plain": self._heading()}, self._grid(), {"text/plain": self._text()}
        return list(filter(None, texts))


def _peak(trace: Trace) -> int:
    return trace.memory[-1].max_allocated if trace.memory else 0


def _before(trace: Trace, seq: int | None, most: int) -> list[Call]:
    stop = len(trace.rows.seq) if seq is None else int(trace.rows.seq.searchsorted(seq, "right"))
    return trace.calls(slice(max(stop - most - 1, 0), stop))
