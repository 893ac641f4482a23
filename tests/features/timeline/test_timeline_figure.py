import json
from collections import defaultdict

import pytest

from rankbook._core.records import Call, CellResult, Channel, Slot
from rankbook._features.timeline.figure import CALLS_DRAWN, timeline_figure
from rankbook._features.timeline.stragglers import find_straggler, spans
from rankbook._features.timeline.trace import chrome_trace


def cell(*meetings):
    """Each meeting is one all_reduce, given as every rank's (start, end)."""
    calls = [
        Call(
            *(rank, seq, "all_reduce", "default", tuple(range(len(times))), (115,), "float32", 460),
            file="<cell>",
            line=4,
            start=1e9 + start,
            end=None if end is None else 1e9 + end,
            _slot=Slot(Channel("default"), seq),
            _count=115,
        )
        for seq, times in enumerate(meetings)
        for rank, (start, end) in enumerate(times)
    ]
    return CellResult(calls=sorted(calls, key=lambda call: call.rank), _file="<cell>")


def steps(count, lateness):
    """A step a second, to which rank r comes `lateness(step)[r]` late."""
    return cell(
        *([(i + late, i + max(lateness(i)) + 0.01) for late in lateness(i)] for i in range(count))
    )


def words(figure):
    return " ".join(note.text for note in figure.layout.annotations)


@pytest.mark.parametrize(
    ("times", "waits"),
    [
        ([(0, 3), (1, 3), (2, 3)], [2, 1, 0]),
        ([(0, 1.5), (1, 1.5), (2, 3)], [1, 0, 0]),
        ([(0, None), (2, None)], [2, 0]),
    ],
    ids=["for the last", "not for one that came after the end", "never ended"],
)
def test_waiting(times, waits):
    assert [span.ready - span.call.start for span in spans(cell(times).calls)] == waits


@pytest.mark.parametrize(
    ("result", "rank"),
    [
        (steps(10, lambda i: [0, 0, 0.5, 0]), 2),
        (steps(1, lambda i: [0.3, 0]), 0),
        (steps(1, lambda i: [0.02, 0]), None),
        (steps(100, lambda i: [0, 0.01]), None),
        (steps(10, lambda i: [0.5 * (i % 2), 0.5 * (1 - i % 2)]), None),
        (steps(10, lambda i: [0, 0.5, 0.51]), None),
        (steps(30, lambda i: [0, 0.9 * (i == 0)]), None),
        (steps(3, lambda i: [0]), None),
    ],
    ids=["always", "once", "jitter", "slight", "in turn", "two", "start-up", "one rank"],
)
def test_straggler(result, rank):
    straggler = find_straggler(result.calls)
    assert (straggler and straggler.rank) == rank


def test_the_figure():
    figure = timeline_figure(steps(10, lambda i: [0, 0.5]))
    bars = {trace.name: trace for trace in figure.data}
    assert bars["rank 0 transfer"].base[0] == 0.5
    assert bars["rank 0 transfer"].x[0] == pytest.approx(0.01, abs=1e-6)
    for fact in ("all_reduce", "end 510.000 ms", "count 115", "float32", "cpu", "default group"):
        assert fact in bars["rank 0 waiting"].hovertext[0]
    assert "Rank 1 is the straggler" in words(figure)
    assert "all_reduce 10 4.5 KiB 2.50 s 100.0 ms line 4" in " ".join(words(figure).split())


def test_only_a_lane_with_overlapping_calls_is_split():
    bars = {t.name: t for t in timeline_figure(cell([(0, 2), (0, 1)], [(1, 3), (2, 3)])).data}
    assert [len(set(bars[f"rank {rank} transfer"].y)) for rank in (0, 1)] == [2, 1]
    assert bars["rank 1 transfer"].width == 2 * bars["rank 0 transfer"].width


def test_a_long_cell_is_bounded_and_says_so():
    result = steps(10_000, lambda i: [0, 0.01])
    result.dropped = 5
    figure = timeline_figure(result)
    assert sum(bool(text) for trace in figure.data for text in trace.hovertext or ()) == CALLS_DRAWN
    assert "of 20,000 calls" in words(figure)
    assert "5 earlier calls" in words(figure)


def test_no_calls():
    assert "no collective" in words(timeline_figure(CellResult()))
    assert chrome_trace(CellResult())["traceEvents"] == []


def test_trace_events_nest_on_each_thread():
    result = cell([(0, 2), (1, 2)], [(0.5, 3), (1.5, 3)], [(2.5, None), (3.5, 4)])
    events = json.loads(json.dumps(chrome_trace(result), allow_nan=False))["traceEvents"]
    assert sum(event["name"] == "all_reduce" for event in events) == 6
    assert [e["args"]["name"] for e in events if e["name"] == "process_name"] == [
        "rank 0",
        "rank 1",
    ]
    open_until = defaultdict(list)
    for event in (event for event in events if event["ph"] == "X"):
        stack = open_until[event["tid"]]
        stack[:] = [end for end in stack if end > event["ts"]]
        assert all(event["ts"] + event["dur"] <= end for end in stack)
        stack.append(event["ts"] + event["dur"])
