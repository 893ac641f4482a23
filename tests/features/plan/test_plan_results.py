"""A plan's arguments, estimates, words and figures, and the ways to ask for one."""

import re
import shlex

import pytest
from helpers import Kernel

import rankbook
from rankbook._cli import main
from rankbook._cluster.cell_view import CellView
from rankbook._cluster.scripts import script_cell
from rankbook._core.curves import Curve, Row
from rankbook._features.plan import links, run, summary

MESH = """
from torch.distributed.device_mesh import init_device_mesh
mesh = init_device_mesh("cuda", (world_size // 8, 8), mesh_dim_names=("dp", "tp"))
x = torch.empty(2**28)
dist.all_reduce(x, group=mesh["tp"].get_group())
dist.all_gather_into_tensor(x, x.chunk(world_size // 8)[0], group=mesh["dp"].get_group())
"""
LINK = {"inside": "2us, 400GB/s", "between": (1e-5, 25e9)}


@pytest.fixture(scope="module")
def plans():
    return rankbook.plan(MESH, [16, 1024], link=LINK, device_gib=2, name="<b>$x$")


def test_the_time_follows_the_formulas_and_the_machines(plans):
    rows = {row["mesh_dim"]: row for row in plans[1].rows}
    assert rows["tp"]["seconds"] == pytest.approx(14 * 2e-6 + 2 * 7 / 8 * 2**30 / 400e9)
    assert rows["dp"]["seconds"] == pytest.approx(127 * 1e-5 + 127 / 128 * 2**30 / 25e9)
    assert (rows["tp"]["link"], rows["dp"]["link"]) == ("inside", "between")
    text = repr(plans[1])
    assert "2(p−1)α + 2(p−1)/p·n/β" in text
    assert "Time by mesh dimension: dp 43.9 ms, tp 4.7 ms." in text
    assert "It fits: the peak is 1.0 GiB of 2.0 GiB." in text
    assert sum(row["seconds"] for row in plans[1].traffic().rows) == pytest.approx(0.0486, 0.01)


def test_a_link_inside_does_not_silently_serve_between_machines(plans):
    one, two = both = rankbook.plan(MESH, [8, 16], link={"inside": LINK["inside"]})
    said = ["No link between machines" in repr(each) for each in (one, two, both, plans[0])]
    assert said == [False, True, True, False]


def test_a_ring_by_hand_costs_what_its_collective_does():
    ring = """
        x, y = torch.empty(2, 1000)
        for _ in range(world_size - 1):
            dist.isend(x, rank + 1), dist.recv(y, world_size - 1)
        """
    whole = "dist.all_gather_into_tensor(torch.empty(8000), torch.empty(1000))"
    both = sum(rankbook.plan(code, 8, on=0, link="5us, 1GB/s") for code in (ring, whole))
    _, sent, time = (list(bar.x) for bar in both.figure().data[-3:])
    assert sent == pytest.approx([28_000 / 1024] * 2)
    assert time == pytest.approx([7 * (0.005 + 0.004)] * 2)


def test_a_sweep_gives_back_the_link_that_it_measured():
    def curve(latency, bandwidth, machines):
        times = {n: 6 * latency + 1.5 * n / bandwidth for n in (2**10, 2**20, 2**26)}
        rows = [Row(n, n // 4, t, t, t, n / t, 1.5 * n / t, 0) for n, t in times.items()]
        return Curve("all_reduce", None, "float32", 4, 4, "gloo", "cpu", "", machines, rows=rows)

    network = links.network(rankbook.Sweep((curve(1e-5, 2e9, 1), curve(1e-4, 1e8, 2))), 8)
    assert network.inside[""] == pytest.approx((1e-5, 2e9))
    assert network.between[""] == pytest.approx((1e-4, 1e8))


@pytest.mark.parametrize(
    "typed",
    [
        *("5us,50GB/s", " 5 µs, 50 gb/s ", "(5e-6, 50e9)", "0.005ms 400Gbps", "5US;400 Gbit/s"),
        *(["5us", 50e9], {"latency": 5e-6, "bandwidth": "50 GB/s"}, {"between": (5e-6, 5e10)}),
    ],
)
def test_links_as_people_write_them(typed):
    assert links.network(typed, 8).inside[""] == pytest.approx((5e-6, 50e9))


@pytest.mark.parametrize(
    ("typed", "counts"),
    [
        ("1,024", [1024]),
        ("16,384", [16384]),
        ("[8, 64, 1,024]", [8, 64, 1024]),
        ("8,512", [8, 512]),
        ("12,288", [12288]),
        ([8, "1,024"], [8, 1024]),
        ("1,536, 24,576", [1536, 24576]),
        ("8,64,12,288", [8, 64, 12288]),
        ("32,256", [32, 256]),
        ("96,192", [96, 192]),
        ("8,24,384", [8, 24, 384]),
    ],
)
def test_counts_as_people_write_them(typed, counts):
    assert run._counts(typed) == counts


@pytest.mark.parametrize(
    ("given", "words"),
    [
        *(({"ranks": n}, "whole number from 1") for n in (0, 2.5, True, "many", 10**9)),
        ({"ranks": range(1, 10**9)}, "list of up to"),
        ({"on": 8}, "ranks of this plan"),
        ({"ranks": 1024, "on": "all"}, "runs up to 128"),
        ({"device_gib": -1}, "positive number"),
        *(({"link": link}, "not a link") for link in ("fast", (5, 50), (50e9, 5e-6), "5us", 3)),
        *(({"speed": speed}, "speed must be") for speed in ("V100", "H100 PCIe", 0, -5, True)),
        ({"speed": "H100", "efficiency": 40}, "share of the peak"),
        ({"efficiency": 0.4}, "needs a speed"),
        ({"steps": 0}, "steps must be"),
        ({"code": " \n"}, "no code"),
        ({"code": "x = 1\nif x"}, "line 2: if x"),
        ({"code": "absent.py"}, "no file absent.py"),
    ],
)
def test_bad_arguments(given, words):
    with pytest.raises(ValueError, match=words):
        rankbook.plan(**{"code": "pass", "ranks": 8} | given)


def test_figures_say_that_they_are_plans(plans):
    bare = rankbook.plan(MESH, 8)
    assert bare.fits is None
    assert bare.traffic().layout.title.text == "Plan for 8 ranks: traffic of rank 0"
    assert "time" not in bare.traffic().to_json()
    for figure in (plans[0].memory(), plans[0].memory(by="module"), plans[0].traffic()):
        assert figure.layout.title.text.startswith("Plan of &lt;b&gt;&#36;x&#36; for 16 ranks: ")
    with pytest.raises(ValueError, match="has ranks 0, 7, not 3"):
        bare.memory(rank=3)
    together = sum([bare, plans])
    assert [plan.world_size for plan in together] == [8, 16, 1024]
    bars = {(bar.xaxis, bar.name): list(bar.x) for bar in together.figure().data}
    assert bars["x", "communication"] == [1, 1, 1]
    assert bars["x2", "dp"] == [0, 1 / 2, 127 / 128]
    assert bars["x3", "tp"][0] == 0 < bars["x3", "tp"][1]


def test_a_notebook_gets_tables_whose_cells_can_wrap(plans):
    page = summary.as_html(summary.of_several(plans), "<i>  a  b")
    head, *rows = (re.findall(r">([^<]*)</t[dh]>", row) for row in page.split("<tr>")[1:])
    assert head[:4] == ["Plan", "peak", "fits", "on the wire"]
    assert [row[0] for row in rows] == [f"&lt;b&gt;$x$, {n} ranks" for n in ("16", "1,024")]
    assert "&lt;i&gt;  a  b" in page


@pytest.mark.slow
@pytest.mark.broad
def test_the_command(tmp_path, capsys):
    script = tmp_path / "my train.py"
    script.write_bytes(f"{MESH}print(__import__('sys').argv[1:])".replace("\n", "\r\n").encode())
    assert main(["plan", "-n", "1024", "--link", "5us,50GB/s", str(script), "-n", "a b"]) == 0
    said = capsys.readouterr().out
    assert "['-n', 'a b']" in said
    assert "Plan for 1,024 ranks" in said
    assert main(["plan", "-n", "8,64", "--device-gib", "0.5", str(script)]) == 1
    assert "64 ranks  1.0 GiB  no" in capsys.readouterr().out
    assert main(["plan", "-n", "4", str(script)]) == 2
    assert "line 3: mesh = " in capsys.readouterr().err


@pytest.mark.slow
def test_the_magic_needs_no_lab_and_no_torch(tmp_path):
    kernel = Kernel(tmp_path)
    try:
        kernel.ok("import sys, rankbook; fast = '1us, 1TB/s'")
        text = kernel.ok(f"%%plan 1024 device_gib=80 --link 5us, 50GB/s --inside fast -o big{MESH}")
        assert "It fits" in text
        assert "β = 1,000 GB/s" in text
        assert len(kernel.shown("application/vnd.plotly.v1+json")) == 2
        assert "<Figure: Plans>" in kernel.ok(f"%%plan [8, 64]{MESH}")
        assert "Plan for 16 ranks" in kernel.ok(f"%%plan -n 16{MESH}")
        assert "line 2: torch.load" in kernel.error("%%plan 8\ntorch.load('absent.pt')")
        kernel.ok("assert big.world_size == 1024 and 'torch' not in sys.modules")
    finally:
        kernel.close()


def test_other_ways_to_many_ranks_point_here(labs, tmp_path):
    with pytest.raises(ValueError, match=r"rankbook\.plan\(code, ranks=1024\)"):
        rankbook.start(1024)
    script = tmp_path / "dry.py"
    script.write_text("import torch\ntorch.distributed.init_process_group('fake', world_size=64)")
    assert rankbook.plan(script, 64).calls == []
    session = labs(4)._session
    task = session.send(script_cell(shlex.quote(str(script))), (0, 1, 2, 3), block=True)
    with pytest.raises(rankbook.CellError, match="rankbook plan -n"):
        session.collect(task, CellView(False))
