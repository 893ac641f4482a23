import linecache

import pytest

from rankbook._core.records import Breakdown, CellResult, LiveTensor, MemorySample, Moment
from rankbook._features.memory.curves import add_rank
from rankbook._views.memory.figure import memory_figure
from rankbook._views.memory.views import memory_view

MIB = 2**20
CELL = "<px cell of the memory figure>"


def cell(ranks=2, calls=10, device="cpu", reserved=300 * MIB, free=None):
    linecache.cache[CELL] = (0, None, ["dist.all_reduce(x)  # <b>$a$\n"], CELL)
    result = CellResult(_file=CELL, _device=device)
    site = {"_op": "all_reduce", "_file": CELL, "_line": 1}
    for rank in range(ranks):
        result.memory[rank] = [
            MemorySample(i / 100, 4096, 6144, reserved, reserved, free, _seq=i + 1, **site)
            for i in range(calls)
        ]
    return result


def curves(figure):
    return {trace.name: trace for trace in figure.data}


def words(figure):
    return " ".join(note.text for note in figure.layout.annotations)


def test_tensor_bytes_and_resident_size_each_have_a_scale():
    result = cell()
    result.memory[0][0].reserved = 200 * MIB
    figure = memory_figure(result)
    drawn = curves(figure)
    assert set(drawn["rank 1 allocated"].y) == {4}
    assert set(drawn["rank 1 max allocated"].y) == {6}
    assert set(drawn["rank 1 reserved"].y) == set(drawn["rank 1 max reserved"].y) == {300}
    assert (figure.layout.yaxis.title.text, figure.layout.yaxis2.title.text) == ("KiB", "MiB")
    assert "resident size" in words(figure)
    assert "4.0 KiB on every rank" in words(figure)


def test_a_flat_resident_size_is_left_out_and_curves_are_steps():
    result = cell()
    result.memory[0][0].reserved -= MIB
    drawn = curves(memory_figure(result))
    assert "rank 0 reserved" not in drawn
    assert drawn["rank 0 allocated"].line.shape == "hv"
    assert "rank 0 reserved" in curves(memory_figure(cell(device="cuda")))


def test_an_allocators_curve_reaches_its_peak_and_the_kinds_add_up_to_it():
    result, top = CellResult(_device="cuda"), Moment(1, 0.5, [1, 2, 0, 4, 0, 0])
    samples = [MemorySample(0, 1, 1, 20, 20), MemorySample(1, 3, 9, 20, 20)]
    add_rank(result, 0, samples, Breakdown([top], top, {}))
    assert [sample.allocated for sample in result.memory[0]] == [1, 9, 3]
    assert list(result.peak[0].values()) == [1, 2, 0, 4, 0, 2]


@pytest.mark.parametrize(
    ("layers", "rows"),
    [(2, ["layers.1.a", "layers.1.b"]), (12, ["layers.11"]), (80, ["(61 more)"])],
)
def test_modules_are_gathered_to_fit(layers, rows):
    parts = {f"layers.{n}.{part}": {"parameters": n + 1} for n in range(layers) for part in "ab"}
    top = Moment(0, 0, [layers * (layers + 1), 0, 0, 0, 0, 0])
    result = CellResult()
    add_rank(result, 0, [MemorySample(0, *[top.allocated] * 4)], Breakdown([top], top, parts))
    [bars] = memory_view(result, "module").data
    assert {*rows} <= {*bars.y}
    assert len(bars.y) <= 20
    assert sum(bars.x) * (1024 if "KiB" in bars.hovertemplate else 1) == top.allocated


def test_free_memory_is_drawn_where_it_is_reported():
    assert "rank 0 free" not in curves(memory_figure(cell()))
    assert set(curves(memory_figure(cell(device="cuda", free=MIB)))["rank 0 free"].y) == {1}


def test_a_plain_cpu_cell_is_not_labelled_as_tensor_bytes():
    figure = memory_figure(cell(device="heap", reserved=0))
    assert "heap in use" in words(figure)
    assert "rank 0 reserved" not in curves(figure)


def test_hover_gives_the_line_as_text():
    text = curves(memory_figure(cell()))["rank 0 allocated"].text[0]
    assert text == "all_reduce, line 1: dist.all_reduce(x)  # &lt;b&gt;&#36;a&#36;"


@pytest.mark.parametrize(("calls", "dotted"), [(10, True), (200, False)])
def test_calls_get_dots_unless_they_are_dense(calls, dotted):
    drawn = curves(memory_figure(cell(calls=calls)))
    assert any(drawn["rank 0 allocated"].marker.size) == ("collective" in drawn) == dotted


def test_the_button_switches_to_call_numbers():
    figure = memory_figure(cell(calls=3))
    index = list(curves(figure)).index("rank 0 allocated")
    by_time, by_call = (button.args[0]["x"] for button in figure.layout.updatemenus[0].buttons)
    assert (by_time[index], by_call[index]) == ([0, 0.01, 0.02], [1, 2, 3])


@pytest.mark.parametrize("ranks", [2, 16])
def test_thinning_bounds_the_size_and_keeps_the_extremes(ranks):
    result = cell(ranks, calls=3000)
    result.memory[1][1234].allocated = 6144
    result.memory[1][2345].allocated = 1024
    figure = memory_figure(result)
    assert set(curves(figure)["rank 1 allocated"].y) == {1, 4, 6}
    assert len(figure.to_json()) < 60_000
    assert "of 3,000 samples" in words(figure)


def test_largest_tensors_are_listed_once_for_ranks_that_agree():
    result = cell()
    for rank in (0, 1):
        result._largest[rank] = [LiveTensor("state", 2048, 1, "float16[32, 32]", "", 0)]
    assert words(memory_figure(result)).count("state") == 1
    assert "ranks 0, 1" in words(memory_figure(result))


def test_no_samples():
    assert "--memory" in words(memory_figure(CellResult(memory={0: []})))
