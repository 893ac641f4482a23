"""Figures from made-up records. test_ops.py draws those of real ranks."""

import json
import linecache
import re

import numpy as np
import pytest

from rankbook._core.records import Call, Channel, SequenceNumber, Shown, Snapshot
from rankbook._plot.layout import CHARACTER, WIDTH
from rankbook._plot.numbers import short_number
from rankbook._plot.sheet import COMBINED, NONFINITE, UNKNOWN
from rankbook._plot.theme import rank_colour, tint
from rankbook._views.tensors.collective import collective_figure


def snapshot(values):
    values = np.asarray(values)
    kept = values
    while kept.size > 2048:
        kept = np.array_split(kept, 2, np.argmax(kept.shape))[0]
    return Snapshot(kept, values.shape, str(values.dtype), kept is not values)


def collective(op, before, after, *, number=0, members=None, **fields):
    group = "default" if members is None else str(members)
    members = members or tuple(range(len(before)))
    return [
        Call(
            *(rank, number, op, group, members),
            before=list(map(snapshot, inputs)),
            after=list(map(snapshot, outputs)),
            _sequence=SequenceNumber(Channel(group), number),
            **{"end": 1.0, **fields},
        )
        for rank, inputs, outputs in zip(members, before, after, strict=True)
    ]


def message(src, dst, values, number=0):
    common = {"end": 1.0, "_sequence": SequenceNumber(Channel("default", src, dst), number)}
    members, data = (0, 1, 2), [snapshot(values)]
    return [
        Call(src, 0, "send", "default", members, peer=dst, before=data, **common),
        Call(dst, 0, "recv", "default", members, peer=src, after=data, **common),
    ]


def counting(ranks, *shape):
    return np.arange(ranks * np.prod(shape, dtype=int)).reshape(ranks, *shape)


def all_reduce(xs, **fields):
    return collective(
        "all_reduce", [[x] for x in xs], [[sum(xs)]] * len(xs), reduce_op="SUM", **fields
    )


def all_gather(xs):
    return collective("all_gather", [[x] for x in xs], [list(xs)] * len(xs))


def outputs(figure):
    """The colour and hover of each output element, by rank and then in order."""
    cells = figure.data[0]
    pairs = zip(cells.marker.color, cells.hovertext, strict=True)
    return [(colour, hover) for colour, hover in pairs if hover.startswith("output")]


def colours(figure):
    ranks = {tint(rank_colour(rank), 0.5): rank for rank in range(16)}
    return [ranks.get(colour, colour) for colour, _ in outputs(figure)]


def words(figure):
    texts = figure.data[1].text if figure.data else [n.text for n in figure.layout.annotations]
    return re.sub("<.*?>", "", " ".join([figure.layout.title.text, *texts]))


def test_a_sum_shows_its_terms():
    figure = collective_figure(all_reduce(counting(4, 8)))
    assert figure.data[0].text[:16] == tuple(map(str, [*range(8), *range(48, 80, 4)]))
    assert outputs(figure)[1] == (
        COMBINED,
        "output[1] = 52<br>SUM of input[1] of ranks 0–3<br>1 + 9 + 17 + 25",
    )


def test_a_maximum_has_its_winner_s_colour_unless_it_is_a_tie():
    calls = collective("all_reduce", [[[1, 5, 3]], [[2, 4, 3]]], [[[2, 5, 3]]] * 2, reduce_op="MAX")
    assert colours(collective_figure(calls)) == [1, 0, COMBINED] * 2


@pytest.mark.parametrize("join", [list, lambda xs: [np.concatenate(xs)], lambda xs: [np.stack(xs)]])
def test_all_gather_into_a_list_or_one_tensor(join):
    xs = counting(3, 2, 2)
    figure = collective_figure(collective("all_gather", [[x] for x in xs], [join(xs)] * 3))
    assert colours(figure) == ([0] * 4 + [1] * 4 + [2] * 4) * 3
    assert outputs(figure)[6][1].endswith("= 6<br>from input[1, 0] of rank 1")


def test_parts_joined_along_a_dim():
    figure = collective_figure(all_gather(counting(2, 2, 2)), dim=1)
    assert colours(figure) == [0, 0, 1, 1] * 4
    assert outputs(figure)[6][1] == "output[1, 2] = 6<br>from input[1, 0] of rank 1"


def test_all_to_all_with_uneven_and_empty_splits():
    calls = collective("all_to_all", [[[0, 1, 2]], [[3, 4]]], [[[3, 4]], [[0, 1, 2]]])
    calls[0]._splits, calls[1]._splits = ((0, 3), (0, 2)), ((2, 0), (3, 0))
    assert colours(collective_figure(calls)) == [1, 1, 0, 0, 0]


def test_coalesced_calls_pair_their_tensors():
    inputs = [[[0], [1, 2]], [[3], [4, 5]]]
    gathered = collective("all_gather", inputs, [[[0, 3], [1, 2, 4, 5]]] * 2)
    assert colours(collective_figure(gathered)) == [0, 1, 0, 0, 1, 1] * 2
    inputs, results = [[[1, 2], [3, 4, 5, 6]]] * 2, [[[2], [6, 8]], [[4], [10, 12]]]
    scattered = collective_figure(collective("reduce_scatter", inputs, results, reduce_op="SUM"))
    terms = [hover.rpartition("<br>")[2] for _, hover in outputs(scattered)]
    assert terms == [f"{n} + {n}" for n in (1, 3, 4, 2, 5, 6)]


def test_a_subgroup_is_drawn_with_global_ranks():
    figure = collective_figure(
        collective("broadcast", [[[1]], [[3]]], [[[3]], [[3]]], members=(1, 3), root=3)
    )
    assert colours(figure) == [3, 3]
    assert "in the group of ranks 1, 3" in words(figure)
    assert "rank 3 src" in words(figure)
    assert "rank 0" not in words(figure)


def test_only_certain_origins_are_coloured():
    surprise = collective("broadcast", [[[1, 2]], [[0, 0]]], [[[1, 2]], [[1, 9]]], root=0)
    assert colours(collective_figure(surprise)) == [0, 0, 0, UNKNOWN]
    assert colours(collective_figure(collective("shuffle", [[[1]]], [[[1]]]))) == [UNKNOWN]


def test_reduce_calls_the_other_buffers_scratch():
    figure = collective_figure(collective("reduce", [[[1]], [[2]]], [[[7]], [[3]]], root=1))
    assert len(outputs(figure)) == 1
    assert "Only rank 1 holds the result" in words(figure)


def test_a_call_in_flight_is_undefined():
    calls = all_reduce(counting(2, 2), _shown=Shown([snapshot([1, 2**60])]))
    calls[1].after = []
    figure = collective_figure(calls)
    assert "in flight: undefined" in words(figure)
    assert "no wait() in this cell" in words(figure)
    assert figure.data[0].text[:6] == ("0", "1", "1", "?", "2", "4")


def test_a_ring_shift_is_one_picture_and_a_second_shift_another():
    shifts = [message(r, (r + 1) % 3, [r], number) for number in (0, 1) for r in range(3)]
    calls = [call for pair in shifts for call in pair]
    calls.sort(key=lambda call: (call.rank, call._sequence.number, call.op != "send"))
    figure = collective_figure(calls)
    assert words(figure).count("send and recv: 0→1, 1→2, 2→0") == 2
    assert colours(figure) == [2, 0, 1] * 2


def test_one_side_of_a_message():
    send, recv = message(0, 1, [5])
    assert "to rank 1" in words(collective_figure([send]))
    assert outputs(collective_figure([recv]))[0][1] == "output[0] = 5<br>from rank 0"


def test_many_calls_get_a_selector_and_say_what_is_left_out():
    calls = [call for n in range(130) for call in all_reduce(counting(2, 2) + n, number=n)]
    for call in calls[200:]:
        call.before = call.after = []
    figure = collective_figure(calls)
    buttons = figure.layout.updatemenus[0].buttons
    assert len(buttons) == 100
    assert list(buttons[99].args[0]["text"][0][:4]) == ["99", "100", "200", "202"]
    assert "Showing 100 of 130 calls" in words(figure)


def test_nothing_to_draw():
    assert "no collective" in words(collective_figure([]))
    assert "%%px --show" in words(collective_figure(collective("all_reduce", [[]], [[]])))


def test_a_large_tensor_is_cut_and_says_so():
    figure = collective_figure(all_reduce(counting(4, 500, 300)))
    assert re.search(r"Showing the leading \[\d+, \d+\] of \[500, 300\]", words(figure))
    assert len(figure.to_json()) < 100_000


def test_nan_stands_out():
    figure = collective_figure(all_reduce(np.array([[np.nan, 1], [1, np.inf]])))
    assert colours(figure) == [NONFINITE] * 4
    assert figure.data[0].text[2:4] == ("nan", "inf")
    json.loads(figure.to_json(), parse_constant=pytest.fail)


def test_a_source_line_stays_text(monkeypatch):
    monkeypatch.setitem(linecache.cache, "<px cell 9>", (1, None, ["f() # <a href=x>$y$\n"], ""))
    figure = collective_figure(all_reduce(counting(2, 1), file="<px cell 9>", line=1))
    assert "line 1: f() # &lt;a href=x&gt;&#36;y&#36;" in words(figure)


@pytest.mark.parametrize("ranks", [2, 16])
@pytest.mark.parametrize("make", [all_reduce, all_gather])
@pytest.mark.parametrize("shape", [(), (0,), (8,), (70,), (5000,), (2, 90), (90, 2), (2, 2, 2, 3)])
def test_nothing_overlaps(ranks, make, shape):
    figure = collective_figure(make(counting(ranks, *shape) / 7))
    cells, labels = figure.data
    half = (cells.width or 0) / 2 if cells.x else 0
    boxes = [
        (x - half, x + half, top, top + height)
        for x, top, height in zip(cells.x, cells.base, cells.y, strict=True)
    ] + [
        (x, x + CHARACTER * len(re.sub("<.*?>", "", text)), y - 6, y + 6)
        for x, y, text in zip(labels.x, labels.y, labels.text, strict=True)
    ]
    left, right, top, bottom = np.array(boxes).T
    meet = (left < right[:, None]) & (top < bottom[:, None])
    assert (meet & meet.T).sum() == len(boxes)
    assert right.max() <= WIDTH
    assert bottom.max() <= figure.layout.yaxis.range[0]


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (11111111, "11111111"),
        (123456789, "1.23e8"),
        (48.0, "48"),
        (1501.5, "1501.5"),
        (1502.5, "1502.5"),
        (123456.5, "≈123456"),
        (1.001, "1.00"),
        (100.04, "100.0"),
        (float(np.float32(0.1)), "0.1"),
        (123.456, "123.5"),
        (0.1 + 0.2, "0.3"),
        (-1.5e-7, "-1.5e-7"),
        (-np.inf, "-inf"),
        (1 - 2.5j, "1-2.5j"),
        (True, "True"),
    ],
)
def test_short_numbers(value, text):
    assert short_number(value) == text
