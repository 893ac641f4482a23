import math

import numpy as np
import pytest

from rankbook._core.records import Snapshot
from rankbook._features.show.tensor import curves_figure, tensor_figure
from rankbook._plot.theme import rank_colour


def snapshot(values, shape=None):
    values = np.asarray(values)
    return Snapshot(values, shape or values.shape, str(values.dtype), shape is not None)


def words(figure):
    return " ".join(figure.data[1].text)


def test_shapes_may_differ_and_a_rank_may_have_nothing():
    found = {0: [snapshot([[1, 2]])], 1: None, 2: [snapshot(True), snapshot([1j])], 3: []}
    figure = tensor_figure("x", found)
    assert figure.data[0].text == ("1", "2", "True", "0+1j")
    assert figure.data[0].hovertext == ("x[0, 0] = 1", "x[0, 1] = 2", "x[0] = True", "x[1][0] = 1j")
    for text in ("int64[1, 2]", "not defined", "2 tensors", "no tensors"):
        assert text in words(figure)


def test_cells_too_small_for_numbers_are_shaded_by_value():
    figure = tensor_figure("w", {0: [snapshot(np.linspace(-1, 1, 1600).reshape(40, 40))]})
    cells = figure.data[0]
    assert set(cells.text) == {""}
    assert cells.marker.color[0] != cells.marker.color[-1] == rank_colour(0)
    assert "from -1 to 1" in words(figure)


def test_shading_survives_the_whole_range_of_float64():
    values = np.full((40, 40), np.finfo(float).max)
    values[0] *= -1
    assert len(tensor_figure("w", {0: [snapshot(values)]}).data[0].x) == 1600


def test_a_corner_is_not_passed_off_as_the_whole():
    assert "[2] of [1000000]" in words(tensor_figure("x", {0: [snapshot([1, 2], (10**6,))]}))


def test_a_long_list_is_cut():
    assert "more" in words(tensor_figure("x", {0: [snapshot([1, 2])] * 3000}))


def test_a_name_stays_text():
    figure = tensor_figure("a<b>", {0: [snapshot(1)]})
    assert figure.layout.title.text == "a&lt;b&gt;"
    assert figure.data[0].hovertext == ("a&lt;b&gt; = 1",)


def test_curves_count_the_values_that_cannot_be_drawn():
    figure = curves_figure("losses", {1: ([0, 1], [2.0, math.nan]), 0: ([0, 5], [3.0, 1.0])})
    assert [(line.name, line.x, line.y) for line in figure.data] == [
        ("rank 0", (0, 5), (3.0, 1.0)),
        ("rank 1 (1 NaN or infinite)", (0, 1), (2.0, None)),
    ]


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ("[torch.ones(1)] * 100", ["100 tensors", "and 36 more"]),
        ("torch.ones(2) if rank else None", ["None"]),
        ("[torch.ones(2), None]", ["None", "a list of 2"]),
        ("[1.0, 2.0] if rank else None", ["None on rank 0"]),
        ("[torch.ones(2)] * rank", ["empty"]),
    ],
)
def test_long_lists_and_values_that_hold_nothing(labs, value, words):
    drawn = labs(2).show(value).to_json().replace(value, "")
    assert all(word in drawn for word in words)
