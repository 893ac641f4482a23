import linecache

import pytest

from rankbook._core.records import CellResult, LiveTensor, MemorySample
from rankbook._features.memory.figure import memory_figure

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
    figure = memory_figure(cell())
    drawn = curves(figure)
    assert set(drawn["rank 1 allocated"].y) == {4}
    assert set(drawn["rank 1 max allocated"].y) == {6}
    assert set(drawn["rank 1 reserved"].y) == set(drawn["rank 1 max reserved"].y) == {300}
    assert (figure.layout.yaxis.title.text, figure.layout.yaxis2.title.text) == ("KiB", "MiB")
    assert "resident size" in words(figure)
    assert "4.0 KiB on every rank" in words(figure)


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
