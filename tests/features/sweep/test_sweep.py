import csv
import os
import signal
import threading
from collections import Counter

import pytest
import torch
from helpers import assert_healthy, eventually, fails, passes

import rankbook
from rankbook import Sweep
from rankbook._core.curves import Curve, Row, labels
from rankbook._core.devices import BACKENDS
from rankbook._core.ops import OPS
from rankbook._features.sweep.arguments import parse_sizes

QUICK = {"warmup": 1, "repeats": 2}


def modelled(latency=1e-4, bandwidth=1e9, sizes="256..16M", **changes):
    fields = {"op": "all_reduce", "using": None, "dtype": "float32", "ranks": 2, "_cores": 8}
    rows = []
    for size in parse_sizes(sizes):
        time = latency + size / bandwidth
        rows.append(Row(size, size // 4, time, time / 2, time * 2, size / time, size / time, 0))
    return Curve(**fields | {"backend": "gloo", "device": "cpu", "rows": rows} | changes)


@pytest.mark.parametrize(
    ("typed", "sizes"),
    [
        (4096, [4096]),
        (1e6, [10**6]),
        ("1K", [1024]),
        ("64MiB", [2**26]),
        ("1.5 kb", [1536]),
        ("1M, 8B, 1024k", [8, 2**20]),
        (["1G", 16], [16, 2**30]),
        (range(8, 25, 8), [8, 16, 24]),
        (torch.tensor([8, 16]).numpy(), [8, 16]),
        ("1K..32K", [1024, 4096, 16384, 32768]),
        ("1K - 4K", [1024, 4096]),
        ("4K to 1K", [1024, 4096]),
    ],
)
def test_sizes_as_people_type_them(typed, sizes):
    assert parse_sizes(typed) == sizes


@pytest.mark.parametrize("typed", ["big", 0, -4, "1K..", "1X", True, [None], float("inf")])
def test_a_bad_size_gets_examples(typed):
    with pytest.raises(ValueError, match="64MiB"):
        parse_sizes(typed)


def test_every_op_is_right_and_counted_as_nccl_tests_does(labs):
    result = labs(3).sweep(list(OPS), [1200], **QUICK)
    rows = {curve.op: curve.rows[0] for curve in result.curves}
    assert [row.wrong for row in rows.values()] == [0] * len(OPS)
    assert rows.pop("barrier").size == 0
    factors = {"all_reduce": 4 / 3, "broadcast": 1, "reduce": 1, "send/recv": 1}
    for op, row in rows.items():
        assert (row.size, row.count) == (1200, 300 if op in factors else 100)
        assert row.p10 <= row.time <= row.p90
        assert row.algbw == pytest.approx(1200 / row.time)
        assert row.busbw == pytest.approx(row.algbw * factors.get(op, 2 / 3))
    assert "barrier" in result.figure().layout.annotations[-1].text


def test_dtypes_and_sizes_that_do_not_divide(labs):
    dtypes = [torch.bfloat16, "half", "INT8"]
    result = labs(3).sweep("AllToAll", [1, 2, 1000], dtype=dtypes, **QUICK)
    assert [row.size for row in result.rows] == [6, 996, 6, 996, 3, 999]
    assert not any(row.wrong for row in result.rows)
    assert labels(result.curves) == ["bfloat16", "float16", "int8"]


def test_leaves_the_ranks_as_they_were(labs):
    lab = labs(3)
    passes(lab, "x, kept_device, device = 'mine', device, None; state = torch.get_rng_state()")
    try:
        lab.sweep(sizes="1K", **QUICK)
    finally:
        passes(lab, "device = kept_device")
    assert lab["x"] == ["mine"] * 3
    assert all(lab["state.equal(torch.get_rng_state())"])
    assert_healthy(lab)


def test_a_function_is_checked_and_timed_by_its_slowest_rank(labs):
    lab = labs(3)
    passes(
        lab,
        """
        import time
        def late(x):
            dist.all_reduce(x)
            time.sleep(0.05 * (rank == 2))
        def off_by_one(x):
            dist.all_reduce(x)
            x[-1] += rank == 1
            return x
        """,
    )
    result = lab.sweep(sizes="1K", using=["late", "off_by_one"], **QUICK)
    late, off = result.rows
    assert (late.wrong, off.wrong) == (0, 1)
    assert late.p10 >= 0.05
    assert "off_by_one gave wrong results in float32, at 1.0 KiB." in repr(result)


@pytest.mark.parametrize(
    ("using", "kind"), [("lambda x: rank and dist.all_reduce(x)", "hang"), ("absent", "error")]
)
def test_a_faulty_function_is_diagnosed(labs, using, kind):
    with pytest.raises(rankbook.CellError) as raised:
        labs(3).sweep(sizes="1K", using=using, **QUICK)
    assert raised.value.result.findings[0].kind == kind
    assert_healthy(labs(3))


def test_timed_calls_skip_the_hook_even_on_a_rebuilt_group(labs):
    lab = labs(3)
    fails(lab, "rank and dist.barrier()", "hang")
    passes(
        lab,
        """
        from unittest import mock
        from rankbook._rank.compat.dispatcher import Request
        hooked, forward = [], Request.forward
        def noting(request, group):
            hooked.append(request.operator.op)
            return forward(request, group)
        patch = mock.patch.object(Request, "forward", noting)
        patch.start()
        """,
    )
    try:
        lab.sweep([name for name, op in OPS.items() if op.has_data], "1K", **QUICK)
    finally:
        passes(lab, "patch.stop()")
    # What is left is the call whose result is checked.
    counts = Counter(lab["hooked"][0])
    # After each op, the ranks also share their times.
    counts["all_reduce"] -= sum(op.has_data for op in OPS.values())
    assert {count for op, count in counts.items() if op not in ("barrier", "all_to_all")} == {1}


def test_an_interrupt_keeps_the_variables(labs, tmp_path):
    lab, mark = labs(3), tmp_path / "timing"
    passes(
        lab,
        f"""
        import itertools, time
        calls = itertools.count()
        def slow(x):
            if next(calls) == 3:
                open({str(mark)!r}, "w").close()
            time.sleep(0.2 * (rank == 0))
            dist.all_reduce(x)
        """,
    )

    def interrupt():
        eventually(mark.exists)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises((rankbook.CellError, KeyboardInterrupt)):
        lab.sweep(sizes="1..1M", using="slow", warmup=1, repeats=8)
    assert all(lab["callable(slow)"])
    assert_healthy(lab)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"sizes": "1K..64T"}, r"needs about .* is free\. Try sizes up to"),
        ({"sizes": []}, "`sizes` is empty"),
        ({"op": "allsum"}, "Choose from broadcast"),
        ({"dtype": "float7"}, "Choose from float64"),
        ({"repeats": 0}, "repeats must be"),
        ({"using": print}, 'name of a function on the ranks, such as "print"'),
    ],
)
def test_refusals(labs, options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        labs(3).sweep(**options)


def test_a_reduction_that_the_backend_lacks_is_refused(labs, monkeypatch):
    lab = labs(3)
    monkeypatch.setitem(BACKENDS, "gloo", BACKENDS["hccl"])
    with pytest.raises(ValueError, match="hccl has no all_reduce of float64: try float32"):
        lab.sweep(dtype=["float32", "float64"])
    assert lab.sweep("broadcast", "1K", dtype="float64", **QUICK).rows[0].wrong == 0


def test_a_device_that_does_not_report_its_free_memory(labs):
    lab = labs(3)
    silent_device = """
        from unittest import mock
        from rankbook._features.sweep import on_rank as _sweep
        _plain = _sweep.free_memory
        _sweep.free_memory = lambda namespace, _: _plain(namespace, "xpu:0")
        _patch = mock.patch("torch.xpu.mem_get_info", side_effect=RuntimeError("no such aspect"))
        _asked = _patch.start()
        """
    passes(lab, silent_device)
    try:
        assert lab.sweep(sizes="1K", **QUICK).rows[0].wrong == 0
        assert lab["_asked.call_count"][0] == 1
    finally:
        passes(lab, "_patch.stop(); _sweep.free_memory = _plain")


def test_the_fit_recovers_a_model_and_needs_both_of_its_terms():
    assert modelled(3e-5, 2e10).fit == pytest.approx((3e-5, 2e10))
    assert modelled(sizes="16..1K").fit is None
    assert modelled(sizes="4M..1G").fit is None
    assert modelled(sizes="1K, 16M").fit is None


def test_sweeps_add_up_and_say_when_ranks_outnumber_cores():
    two, many = Sweep((modelled(),)), Sweep((modelled(ranks=16),))
    assert two.notes == Sweep((modelled(ranks=16, _machines=2),)).notes == []
    both = sum([two, many, two])
    assert labels(both.curves) == ["2 ranks (1)", "16 ranks", "2 ranks (2)"]
    layout = both.figure().layout
    assert layout.title.text == "all_reduce, float32, gloo on cpu"
    assert "16 ranks share 8 cores" in layout.annotations[-1].text


def test_the_figure_holds_the_measurements_and_escapes_labels():
    curve = modelled(label="<b>$x$")
    figure = Sweep((curve, modelled())).figure()
    assert {figure.layout[axis].type for axis in ("xaxis", "xaxis2", "yaxis", "yaxis2")} == {"log"}
    times, rates = (trace for trace in figure.data if trace.name == "&lt;b&gt;&#36;x&#36;")
    assert list(times.y) == [row.time for row in curve.rows]
    assert list(rates.y) == pytest.approx([row.busbw for row in curve.rows])
    assert "<b>$" not in figure.layout.annotations[-1].text


def test_csv_and_table(tmp_path):
    result = Sweep((modelled(1e-3, 1024e3, "1K", op="broadcast"),))
    result.to_csv(tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == result.to_csv()
    (row,) = csv.DictReader(result.to_csv().splitlines())
    assert (row["size"], row["root"], row["time_us"]) == ("1024", "0", "2000")
    assert float(row["algbw_GBps"]) == pytest.approx(512e3 / 1e9)
    _, header, _, line = (line.split() for line in repr(result).splitlines())
    assert " ".join(header) == "size count type redop root time algbw busbw #wrong"
    assert " ".join(line) == "1024 256 float32 none 0 2000.0 0.0005 0.0005 0"
