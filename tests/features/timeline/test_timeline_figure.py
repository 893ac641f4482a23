import json
import random
import re
from collections import defaultdict

import pytest
from helpers import passes

from rankbook._core.records import Call, CellResult, Channel, Pass, SequenceNumber, Via
from rankbook._diagnose.stragglers import find_straggler, spans
from rankbook._plot import captions
from rankbook._views.timeline.figure import CALLS_DRAWN, timeline_figure
from rankbook._views.timeline.trace import chrome_trace


def cell(*meetings):
    """Each meeting is one all_reduce, given as every rank's (start, end)."""
    calls = [
        Call(
            *(rank, seq, "all_reduce", "default", tuple(range(len(times))), (115,), "float32", 460),
            file="<cell>",
            line=4,
            start=1e9 + start,
            end=None if end is None else 1e9 + end,
            _sequence=SequenceNumber(Channel("default"), seq),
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


def rounds(count, work):
    """Each round begins as the last one ends, and rank r works for `work(round)[r]` in it."""
    now, meetings = 0, []
    for number in range(count):
        meetings.append([(now + own, now + max(work(number)) + 1e-4) for own in work(number)])
        now = meetings[-1][0][1]
    return cell(*meetings)


def words(figure):
    texts = " ".join(note.text for note in figure.layout.annotations)
    return " ".join(captions.plain(texts.replace("<br>", " ")).split())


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
        (rounds(10, lambda i: [0.05, 0.05, 0.06, 0.05]), 2),
        (rounds(10, lambda i: [0.01, 0.012]), 1),
        (rounds(12, lambda i: [0.05 + 0.01 * (i % 3 == rank) for rank in range(3)]), None),
        (rounds(4, lambda i: [0.5 * (i % 2), 0.5 * (1 - i % 2)]), None),
        (rounds(12, lambda i: [0.05 + 9 * (i == 0), 0.05]), None),
        (rounds(12, lambda i: [0.05, 0.05 + (i % 5 == 4)]), 1),
    ],
    ids=[
        "always",
        "once",
        "jitter",
        "slight",
        "in turn",
        "two",
        "start-up",
        "one rank",
        "a fifth",
        "short rounds",
        "three in turn",
        "one turn more",
        "warm-up",
        "checkpoints",
    ],
)
def test_straggler(result, rank):
    straggler = find_straggler(result.calls)
    assert (straggler and straggler.rank) == rank


@pytest.mark.parametrize(
    ("work", "said"),
    [
        (lambda i: [0.05, 0.05, 0.06], "Rank 2 is the straggler: it works 10.0 ms longer"),
        (lambda i: [0.05, 0.06, 0.06], "Ranks 1, 2 hold the others up: they work 10.0 ms longer"),
        (lambda i: [0.5, 0.51], "Steadily the slowest: rank 1 works 10.0 ms longer"),
        (lambda i: [0.05 * (i % 2), 0.05 * (1 - i % 2)], "The ranks take turns"),
        (lambda i: [0.05 + (i < 3)] * 2, "Of 7 rounds. The first 3 rounds are left out"),
    ],
)
def test_the_headline_says_what_was_measured(work, said):
    assert said in words(timeline_figure(rounds(10, work)))


def test_noise_makes_few_stragglers():
    noise = random.Random(0)
    times = [[[noise.gauss(0.05, 0.005) for _ in range(4)] for _ in range(10)] for _ in range(200)]
    assert sum(bool(find_straggler(rounds(10, each.__getitem__).calls)) for each in times) <= 4


def test_ddp_s_buckets_are_hidden_until_the_last_has_started():
    meetings = [[(n + at, n + at + 0.25)] * 2 for n in range(6) for at in (0.25, 0.5, 0.75)]
    result = cell(*meetings)
    for call in result.calls:
        call._via, call._step = Via("DDP", "gradient"), call.seq // 3
        call.parameters = (f"weight {call.seq % 3}",)
    said = words(timeline_figure(result))
    assert "The median step takes 1.00 s" in said
    assert "transfer not hidden 250.0 ms outside calls 750.0 ms" in said


def test_text_fits_a_narrow_window():
    above, _, below = timeline_figure(rounds(10, lambda i: [0.05, 0.06])).layout.annotations
    for note, width in (above, captions.NARROW_TEXT + 1), (below, captions.NARROW_TABLE):
        assert max(len(captions.plain(line)) for line in note.text.split("<br>")) <= width


def test_the_figure():
    figure = timeline_figure(steps(10, lambda i: [0, 0.5]))
    bars = {trace.name: trace for trace in figure.data}
    assert bars["rank 0 transfer"].base[0] == 0.5
    assert bars["rank 0 transfer"].x[0] == pytest.approx(0.01, abs=1e-6)
    for fact in ("all_reduce", "end 510.000 ms", "count 115", "float32", "cpu", "default group"):
        assert fact in bars["rank 0 waiting"].hovertext[0]
    assert "Rank 1 is the straggler" in words(figure)
    assert "line 4 all_reduce 10 4.5 KiB 2.50 s 100.0 ms" in words(figure)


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


def on_a_mesh(work):
    """Five steps on a 2×2 mesh: each rank works, and then reduces along both dimensions."""
    calls, now = [], [1e9] * 4
    for step in range(5):
        now = [time + own for time, own in zip(now, work, strict=True)]
        for pair in (0, 1), (2, 3), (0, 2), (1, 3):
            end, sequence = (
                max(now[rank] for rank in pair) + 0.001,
                SequenceNumber(Channel(str(pair)), step),
            )
            for rank in pair:
                calls.append(Call(rank, 0, "all_reduce", "", pair, start=now[rank], end=end))
                calls[-1]._sequence, now[rank] = sequence, end
    return calls


def in_a_chain(work, microbatches=8):
    """Blocking sends and receives, of which each ends when both sides have come."""
    calls, now = [], [1e9] * len(work)
    for number in range(microbatches):
        for rank, own in enumerate(work):
            now[rank] += own
            if (pair := (rank, rank + 1))[1] < len(work):
                end, sequence = (
                    max(now[r] for r in pair) + 0.001,
                    SequenceNumber(Channel("", *pair), number),
                )
                for r, op in zip(pair, ("send", "recv"), strict=True):
                    calls.append(Call(r, 0, op, "default", pair, start=now[r], end=end))
                    calls[-1]._sequence, now[r] = sequence, end
    return calls


@pytest.mark.parametrize("layout", [on_a_mesh, in_a_chain])
@pytest.mark.parametrize("slow", [0, 1, 2, 3, None])
def test_waiting_is_followed_to_its_source(layout, slow):
    straggler = find_straggler(layout([0.25 if rank == slow else 0.1 for rank in range(4)]))
    assert (straggler and straggler.rank) == slow


def test_each_stage_has_its_idle_share():
    result = CellResult(calls=in_a_chain([1, 1], microbatches=3))
    result._passes = {1: [Pass("forward", 1e9 + n, 1e9 + n + 1, None) for n in (1, 2, 3)]}
    figure = timeline_figure(result)
    assert [tick.split("<br>")[1] for tick in figure.layout.yaxis.ticktext] == ["25% idle "] * 2
    assert {trace.name: trace.text for trace in figure.data}["forward"] == ("F0", "F1", "F2")


def phases(result):
    return [(one.phase, one.microbatch) for one in result._passes[0]]


@pytest.mark.parametrize("wrap", ["", "torch.compile(backend='aot_eager')"])
def test_a_step_s_passes(labs, wrap):
    lab = labs(2)
    code = f"""
        from torch.utils.checkpoint import checkpoint
        class Twice(torch.nn.Sequential):
            def forward(self, x): return checkpoint(super().forward, x, use_reentrant=False)
        net = {wrap}(Twice(torch.nn.Linear(2, 2), torch.nn.Tanh()))
        model = torch.nn.parallel.DistributedDataParallel(net)
        optimizer = torch.optim.SGD(model.parameters())
        """
    passes(lab, code)
    step = "model(torch.ones(2)).sum().backward(); optimizer.step()"
    result = passes(lab, step, timeline=True)
    assert [phase for phase, _ in phases(result)] == ["forward", "backward", "optimizer"]
    assert "passes" in json.dumps(chrome_trace(result))
    assert [phase for phase, _ in phases(passes(lab, step))] == ["backward", "optimizer"]
    assert "with --timeline" in words(lab.timeline())


TRAINING = """
import time
from torch.utils.data import DataLoader
class Slow(torch.nn.Linear):
    pause = 0
    def forward(self, x):
        time.sleep(self.pause)
        return super().forward(x)
def get_batch():
    time.sleep(0.3)
    return torch.ones(2)
def log_batch():
    time.sleep(0.3)
def train_batch(x, then=int):
    model(x).sum().backward()
    optimizer.step()
    then()
net, transform = Slow(2, 2), Slow(2, 2).requires_grad_(False)
model = torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters())
transform.pause = 0.3
"""


@pytest.mark.parametrize(
    ("loop", "said"),
    [
        (
            "for _ in range(4): train_batch(get_batch())",
            r"part is data,.* get_batch\(\), .*line 9:",
        ),
        (
            "for _ in range(4): train_batch(torch.ones(2), log_batch)",
            r"part is other code,.* log_batch\(\), .*line 12:",
        ),
        (
            "for x in DataLoader(torch.ones(4, 2), None, collate_fn=transform): train_batch(x)",
            "part is data,",
        ),
        (
            "net.pause = 0.3 * rank\nfor _ in range(5): train_batch(torch.ones(2))",
            r"^Rank 1 is the straggler.* during forward in forward\(\), .*line 6:",
        ),
    ],
    ids=["a batch", "logging", "a transform that is a module", "a straggler"],
)
def test_the_headline_names_the_slow_line(labs, loop, said):
    passes(lab := labs(2), TRAINING)
    passes(lab, loop, timeline=True)
    assert re.search(said, text := words(lab.timeline())), text
    assert "left out as warm-up" in text


def test_a_schedule_s_microbatches(labs):
    code = """
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B
        stage = PipelineStage(torch.nn.Linear(2, 2), rank, 2, device)
        schedule = Schedule1F1B(stage, 3, loss_fn=torch.nn.functional.mse_loss)
        step = lambda x: schedule.step(target=x) if rank else schedule.step(x)
        step(torch.ones(3, 2))
        """
    passes(labs(2), code)
    seen = phases(passes(labs(2), "step(torch.ones(3, 2));"))
    assert " ".join(f"{phase[0]}{number}" for phase, number in seen) == "f0 f1 b0 f2 b1 b2"


def test_a_call_has_ended_although_its_callback_is_late(labs):
    code = """
        from rankbook._rank.watch.host_calls import HostCalls
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        on_done, held = HostCalls._on_done, []
        HostCalls._on_done = lambda *args: held.append(args)
        model(torch.ones(2)).sum().backward()
        HostCalls._on_done = on_done
        """
    result = passes(labs(2), code)
    passes(labs(2), "for args in held: on_done(*args)")
    assert [call for call in result.calls if call.end is None] == []


def test_ranks_that_share_a_device_have_no_straggler():
    result = steps(5, lambda step: (0, 0.5))
    result._shared = True
    assert "timings mean nothing" in words(timeline_figure(result))
    assert "straggler" not in words(timeline_figure(result))


def test_the_verdict_speaks_only_of_calls_that_ended():
    stopped = timeline_figure(cell([(0, 1), (0, 1)], [(1, None)]))
    assert "stands out in the calls that ended:" in words(stopped)
    assert "stands out:" in words(timeline_figure(cell([(0, 1), (0, 1)])))


def test_a_long_path_gives_way_to_its_line(tmp_path):
    script = tmp_path / ("deep" * 20) / "train.py"
    script.parent.mkdir()
    script.write_text("\n\n\ndist.all_reduce(x)\n")
    result = cell([(0, 1), (0, 1)])
    for call in result.calls:
        call.file = str(script)
    table = words(timeline_figure(result)).replace("\xa0", " ")
    assert "train.py, line 4: dist.all_reduce(x)" in table
