"""A cell's calls as a Chrome trace, which Perfetto opens."""

from typing import Any

from rankbook._core.records import Call, CellResult
from rankbook._core.text import call_label, line_label
from rankbook._diagnose.stragglers import spans
from rankbook._views.timeline.passes import numbered, pass_label


def chrome_trace(result: CellResult, until: float = 0.0) -> dict[str, Any]:
    """Every recorded call in the Trace Event Format, with a process for each rank.

    Events on one thread must nest, so calls that overlap get threads of their own, and times are
    whole microseconds so that no rounding pushes a phase past the end of its call.
    """
    timed = spans(result.calls, until)
    events: list[dict[str, Any]] = []
    threads: dict[tuple[int, int], int] = {}
    # Perfetto reserves id 0 for the idle task, and takes a thread with its process's id as main.
    first_thread = max([*result._ranks, *(call.rank for call in result.calls)], default=0) + 2
    passes = numbered(result) if timed else {}
    origin = min(
        [span.call.start for span in timed[:1]] + [p[0].start for p in passes.values()] or [0]
    )
    for span in timed:
        call = span.call
        thread = threads.setdefault((call.rank, span.row), first_thread + len(threads))
        start, ready, end = (
            round((time - origin) * 1e6) for time in (call.start, span.ready, span.end)
        )
        event = {"ph": "X", "cat": "collective", "pid": call.rank + 1, "tid": thread}
        details = _details(call, result._file)
        events.append(event | {"name": call.op, "ts": start, "dur": end - start, "args": details})
        events += [
            event | {"name": name, "cat": "phase", "ts": begin, "dur": stop - begin}
            for name, begin, stop in (("waiting", start, ready), ("transfer", ready, end))
            if stop > begin
        ]
    for rank, own in passes.items():
        thread = threads.setdefault((rank, -1), first_thread + len(threads))
        for one in own:
            start, end = (round((time - origin) * 1e6) for time in (one.start, one.end))
            event = {"ph": "X", "cat": "pass", "pid": rank + 1, "tid": thread}
            events.append(event | {"name": pass_label(one), "ts": start, "dur": end - start})
    names = []
    for (rank, row), thread in sorted(threads.items()):
        label = {"ph": "M", "pid": rank + 1, "tid": thread}
        if row == 0:
            names.append(label | {"name": "process_name", "args": {"name": f"rank {rank}"}})
        name = {-1: "passes", 0: "calls"}.get(row, f"overlapping calls {row}")
        names.append(label | {"name": "thread_name", "args": {"name": name}})
    return {
        "traceEvents": names + events,
        "displayTimeUnit": "ms",
        "otherData": {"dropped": result.dropped},
    }


def _details(call: Call, cell: str) -> dict[str, Any]:
    fields: tuple[str, ...] = (
        "rank",
        "seq",
        "group",
        "dtype",
        "reduce_op",
        "root",
        "peer",
        "device",
        "stream",
    )
    fields += ("module", "phase", "mesh_dim")
    details = {name: getattr(call, name) for name in fields} | {
        "call": call_label(call),
        "count": call._count,
        "bytes": call.nbytes,
        "source": line_label(call.file, call.line, cell),
        "finished": call.end is not None,
    }
    return {name: value for name, value in details.items() if value is not None}
