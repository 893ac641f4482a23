"""Shows a cell's output: live while it runs, and in rank order once it has ended."""

import sys
import time
from collections.abc import Mapping
from typing import Any, Self

from rankbook._cluster.supervise.task import Task
from rankbook._core.protocol import Output
from rankbook._core.records import FAILURES, CellResult, wrapped
from rankbook._plot.transcript import by_rank

# Of one rank's text. `CellResult.stdout` keeps far more.
MAX_LINES, MAX_LIVE_LINES = 400, 12

Bundle = dict[str, Any]


def notebook() -> Any:
    """The IPython shell, if this process is a Jupyter kernel."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return shell if hasattr(shell, "kernel") else None


def publish(bundle: Bundle, metadata: Bundle | None = None) -> None:
    if shell := notebook():
        shell.display_pub.publish(bundle, metadata)
    elif "text/plain" in bundle:
        print(bundle["text/plain"], flush=True)


class Live:
    """A piece of output that is rewritten in place, and appears only once it has content."""

    def __init__(self) -> None:
        self.handle: Any = None
        self.shown: Bundle = {}

    def show(self, bundle: Bundle) -> None:
        if bundle == self.shown or not notebook():
            return
        from IPython.display import display

        self.shown = bundle
        if self.handle is None:
            self.handle = display(bundle, raw=True, display_id=True)
        else:
            # display() would skip an empty bundle.
            transient = {"display_id": self.handle.display_id}
            notebook().display_pub.publish(bundle, transient=transient, update=True)


class Progress(Live):
    """The stages of a start. They are gone afterwards, and with them the key for `join`."""

    stage = ""

    def __call__(self, stage: str) -> None:
        self.show({"text/plain": f"Starting: {stage}"})
        # A script is only told what someone has to act on.
        if "\n" in stage and stage != self.stage and not notebook():
            print(f"Starting: {stage}", file=sys.stderr, flush=True)
        self.stage = stage

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.show({})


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
        if task.cell.memory and task.result.memory and now > self.drawn + 0.5:
            from rankbook._features.memory.figure import memory_figure

            self.curve.show(memory_figure(task.result)._repr_mimebundle_())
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

    def finish(self, task: Task, *, timeline: bool = False, raising: bool = True) -> None:
        """`raising` says that the failure's message is about to be shown by its exception."""
        result = task.result
        self.clear()
        self._print(result._outputs)
        if notebook():
            for figure in _figures(task, timeline):
                publish(figure._repr_mimebundle_())
        _say_findings(result, raising)


def _figures(task: Task, timeline: bool) -> list[Any]:
    result, figures = task.result, []
    if task.cell.show and (result.ok or any(call.after for call in result.calls)):
        from rankbook._features.show.collective import collective_figure

        figures.append(collective_figure(result.calls))
    if (task.cell.memory or task.out_of_memory) and result.memory:
        from rankbook._features.memory.figure import memory_figure

        figures.append(memory_figure(result))
    if timeline:
        from rankbook._features.timeline.figure import timeline_figure

        figures.append(timeline_figure(result))
    return figures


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
