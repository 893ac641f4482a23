import pytest
from helpers import passes

from rankbook._core.records import Call, CellResult
from rankbook._views.traffic.figure import BARS, traffic_figure


def cell(*calls):
    """Each call is its mesh dimension, module and size."""
    made = [
        Call(0, 1, "all_reduce", "g", (0, 1), nbytes=size, mesh_dim=dim, module=module, end=0.5)
        for dim, module, size in calls
    ]
    return CellResult(calls=made, _ranks=(0,))


def words(figure):
    return " ".join(note.text.replace(" <br>", " ") for note in figure.layout.annotations)


SMALL = cell(("tp", "a", 10), ("dp", "a", 60), ("tp", "b", 30))


def test_rows_are_sums_by_the_keys_and_the_largest_is_named():
    figure = traffic_figure(SMALL, ["mesh_dim"])
    assert figure.rows == [
        {"mesh_dim": "dp", "calls": 1, "nbytes": 60, "wire_bytes": 60, "seconds": 0.5},
        {"mesh_dim": "tp", "calls": 2, "nbytes": 40, "wire_bytes": 40, "seconds": 1.0},
    ]
    assert "<b>dp</b> has 60% and <b>a</b> has 70%" in words(traffic_figure(SMALL))


@pytest.mark.parametrize("by", ["mesh_dim, op", " Mesh_Dim  OP", ("mesh-dim", "op ", "op")])
def test_keys_as_people_type_them(by):
    assert traffic_figure(SMALL, by).rows == traffic_figure(SMALL, ["mesh_dim", "op"]).rows


@pytest.mark.parametrize("wrong", [{"by": "layer"}, {"by": []}, {"by": 3}, {"rank": 1}])
def test_a_wrong_key_or_rank_is_named(wrong):
    with pytest.raises(ValueError, match=r"takes one or more of mesh_dim|not for rank 1"):
        traffic_figure(SMALL, **wrong)


def test_like_layers_share_a_bar_and_names_stay_text():
    many = cell(*((None, f"layers.{n}.<i>", 1) for n in range(BARS + 1)))
    figure = traffic_figure(many)
    assert figure.layout.yaxis.ticktext == ("layers.*.&lt;i&gt; ",)
    assert len(figure.rows) == BARS + 1


def test_a_layer_that_sends_more_keeps_its_own_bar():
    parts = [(n, part) for n in range(20) for part in "abcdefghijklmn"]
    many = cell(*((None, f"layers.{n}.{p}", 300 if (n, p) == (7, "c") else 100) for n, p in parts))
    figure = traffic_figure(many)
    assert {"layers.7.c ", "layers.*.a "} <= {*figure.layout.yaxis.ticktext}
    assert "<b>layers.7.c</b> sends 3.0 times" in words(figure)
    assert "others</b>" not in words(figure)


def test_ops_are_ranked_by_their_bytes_on_the_wire():
    def call(op, size, **fields):
        return Call(0, 1, op, "g", tuple(range(8)), nbytes=size, end=1, **fields)

    kept = (7, *[1] * 7)
    calls = [
        call("all_gather", 100, module="a", mesh_dim="dp"),
        call("reduce_scatter", 400, module="b", mesh_dim="tp"),
        call("all_to_all", 280, module="c", mesh_dim="ep", splits=(kept, kept)),
        *(call(op, 210, module="d", mesh_dim="pp", peer=1) for op in ("send", "recv")),
    ]
    figure = traffic_figure(CellResult(calls=calls), ["mesh_dim", "module"])
    rows = [(row["module"], row["nbytes"], row["wire_bytes"]) for row in figure.rows]
    assert rows == [("a", 100, 700), ("b", 400, 350), ("d", 420, 210), ("c", 280, 140)]
    assert "<b>dp</b> has 50% and <b>a</b> has 50%" in words(figure)


def test_nearly_all_is_not_all():
    assert "has over 99%" in words(traffic_figure(cell(("tp", "a", 10_000), ("dp", "a", 1))))


def test_no_calls():
    assert traffic_figure(cell()).rows == []


def test_dropped_calls_count(labs):
    lab = labs(2)
    code = "dist.broadcast(torch.zeros(5), 0)\nx = torch.zeros(1)\n"
    # A rank that is alone in its group never waits for a busy machine to run its peer.
    passes(lab, "own, _ = dist.new_subgroups(1)")
    result = passes(lab, code + "for _ in range(10_001): dist.all_reduce(x, group=own)")
    assert result.dropped == 4
    for _ in range(2):
        rows = lab.traffic(["op", "line"], rank=1).rows
        assert [(r["op"], r["line"], r["calls"], r["nbytes"]) for r in rows] == [
            ("broadcast", 1, 1, 20),
            ("all_reduce", 3, 10_001, 40_004),
        ]
    passes(lab, "dist.destroy_process_group(own)")


def test_the_matrix_shows_an_overloaded_expert(labs):
    lab = labs(3)
    code = """
        sent = [1, 1, 7]
        got = [sent[rank]] * 3
        tokens, inbox = torch.ones(9, 4), torch.empty(sum(got), 4)
        dist.all_to_all_single(inbox, tokens, got, sent)
        dist.all_to_all_single(tokens, inbox, sent, got)
        """
    passes(lab, code, traffic=True)
    figure = lab.traffic()
    assert [list(row) for row in figure.data[-1].z] == [[1, 1, 7]] * 3
    assert "Rank 2 receives 2.3 times the mean" in words(figure)
    swap = "for call in calls: dist.all_to_all_single(*call)"
    there, back = "(inbox, tokens, got, sent)", "(tokens, inbox, sent, got)"
    for calls in ([there, back] * 2, [there] * 2):
        passes(lab, f"calls = {', '.join(calls)}\n{swap}")
        assert [list(row) for row in lab.traffic().data[-1].z] == [[2, 2, 14]] * 3
