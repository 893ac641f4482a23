"""Shows a cell's output: live while it runs, and in rank order once it has ended."""

import sys
import time
from collections.abc import Mapping

from rankbook._cluster.supervise.task import Task
from rankbook._core.findings import FAILURES, wrapped
from rankbook._core.protocol import Output
from rankbook._core.records import CellResult
from rankbook._plot.display import Live, notebook, publish
from rankbook._plot.transcript import by_rank

# Of one rank's text. `CellResult.stdout` keeps far more.
MAX_LINES, MAX_LIVE_LINES = 400, 12


class CellView:
    def __init__(self, stream: bool = True) -> None:
        self.stream = stream
        self.text, self.curve = Live(), Live()
        self.written, self.output = 0, ""
        self.drawn = time.monotonic()
        self.status: list[str] = []
        # Outside a notebook nothing can be rewritten: what has been printed, by rank.
        self.printed: dict[int, list[Output]] = {}

    def update(self, task: Task, status: list[str]) -> None:
        now = time.monotonic()
        if not notebook():
            if status != self.status and status:
                print("\n".join(status), file=sys.stderr, flush=True)
            self.status = status
            if self.stream and now > self.drawn + 2:
                self.drawn = now
                self._print({rank: each.items() for rank, each in task.transcripts.items()})
            return
        if self.stream and task.written != self.written:
            self.written = task.written
            outputs = {rank: each.items() for rank, each in task.transcripts.items()}
            blocks = by_rank(outputs, MAX_LIVE_LINES)
            self.output = "".join(value for _, value in blocks if isinstance(value, str))
        heading = [f"After {now - task.began:.0f} s:"] if status else []
        text = (self.output + "\n".join(heading + status)).rstrip()
        self.text.show({"text/plain": text} if text else {})
        if task.progressed and now > self.drawn + 0.5:
            if (figure := task.progressed.figure(task.result, task.cell.options)) is not None:
                self.curve.show(figure._repr_mimebundle_())
            self.drawn = time.monotonic()

    def _print(self, outputs: Mapping[int, list[Output]]) -> None:
        fresh = {}
        for rank, items in outputs.items():
            seen = {id(value) for _, value in self.printed.get(rank, ())}
            fresh[rank] = [item for item in items if id(item[1]) not in seen]
            self.printed[rank] = items
        for kind, value in by_rank(fresh, MAX_LINES):
            if isinstance(value, str):
                print(value, end="", file=getattr(sys, kind), flush=True)
            else:
                publish(value["data"], value["metadata"])

    def clear(self) -> None:
        self.text.show({})
        self.curve.show({})

    def print_output(self, task: Task) -> None:
        """What the ranks have written and is not yet printed."""
        self.clear()
        self._print(task.result._outputs)

    def finish(self, task: Task, *, raising: bool = True) -> None:
        """`raising` says that the failure's message is about to be shown by its exception."""
        result = task.result
        self.print_output(task)
        if result.audit:
            print(wrapped(result.audit), flush=True)
        for feature in task.features if notebook() else ():
            if (figure := feature.figure(result, task.cell.options)) is not None:
                publish(figure._output())
        _say_findings(result, raising)


def _say_findings(result: CellResult, raising: bool) -> None:
    for finding in result.findings:
        if finding.kind not in FAILURES:
            off = f'To turn this warning off: rankbook.start(..., ignore=["{finding.kind}"])'
            print(f"{wrapped(finding.message)}\n{off}", file=sys.stderr, flush=True)
    if result.ok:
        return
    from rankbook._plot.call_grid import call_grid

    if grid := call_grid(result):
        publish(grid)
    for finding in () if raising else result.findings:
        if finding.kind in FAILURES:
            print(finding.message, file=sys.stderr, flush=True)
