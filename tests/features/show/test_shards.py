"""DTensors and meshes, drawn from real ranks and checked against torch's own placement."""

import re

import numpy as np
import pytest
from helpers import passes

from rankbook import CellError
from rankbook._core.records import Snapshot
from rankbook._features.show.shards import value_figure
from rankbook._plot.layout import WIDTH
from rankbook._plot.sheet import NONFINITE
from rankbook._plot.theme import rank_colour, tint


@pytest.fixture(scope="module")
def lab(labs):
    passes(
        labs(4),
        """
        import math
        from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
        from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
        from torch.distributed.tensor.placement_types import _StridedShard

        line = init_device_mesh("cpu", (4,))
        square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))

        def spread(shape, mesh, *placements):
            whole = torch.arange(math.prod(shape)).reshape(shape)
            return distribute_tensor(whole, mesh, placements, src_data_rank=None)
        """,
    )
    return labs(4)


def words(figure):
    return re.sub(r"<[^>]*>", "", " ".join(figure.data[1].text))


def elements(figure):
    """Each cell's index, value and source, from its hover."""
    found = [re.search(r"(\[[\d, ]+\])? = (\S+) \((.*)\)$", t) for t in figure.data[0].hovertext]
    return [(tuple(map(int, re.findall(r"\d+", m[1] or ""))), float(m[2]), m[3]) for m in found]


def assert_tidy(figure):
    cells = figure.data[0]
    assert len(set(zip(cells.x, cells.base, strict=True))) == len(cells.x)
    assert max(cells.x) + np.max(cells.width) / 2 <= WIDTH


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((8, 3), "line, Shard(0)"),
        ((3, 10), "line, Shard(-1)"),
        ((5,), "line, Shard(0)"),
        ((2, 7, 3), "line, Shard(1)"),
        ((2, 3), "line, Replicate()"),
        ((), "line, Replicate()"),
        ((5, 7), "square, Shard(0), Shard(1)"),
        ((7, 2), "square, Shard(0), Shard(0)"),
        ((4, 3), "square, Replicate(), Shard(1)"),
        ((11, 2), "square, _StridedShard(0, split_factor=2), Shard(0)"),
        ((24,), "line, _StridedShard(0, split_factor=3)"),
        ((4, 2), "square['dp'], Shard(0)"),
        ((4, 2), "DeviceMesh('cpu', [3, 1]), Shard(0)"),
    ],
)
def test_every_element_is_drawn_for_each_rank_that_holds_it(lab, shape, layout):
    passes(lab, f"w = spread({shape}, {layout})")
    figure = lab.show("w")
    drawn = elements(figure)
    whole = np.arange(np.prod(shape)).reshape(shape)
    assert {index: value for index, value, _ in drawn} == dict(np.ndenumerate(whole))
    for rank, local in enumerate(lab["w.to_local().flatten().tolist()"]):
        assert [value for _, value, source in drawn if source == f"rank {rank}"] == local
    colours = [tint(rank_colour(int(source[5:])), 0.5) for *_, source in drawn]
    assert list(figure.data[0].marker.color) == colours
    assert_tidy(figure)


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((1000, 300), "line, Shard(0)"),
        ((100, 3001), "square, Shard(1), Shard(0)"),
        ((40, 50, 60), "square, Replicate(), Shard(1)"),
        ((4000,), "line, _StridedShard(0, split_factor=100)"),
    ],
)
def test_an_excerpt_shows_every_shard(lab, shape, layout):
    passes(lab, f"w = spread({shape}, {layout})")
    figure = lab.show("w")
    drawn = elements(figure)
    assert all(value == np.ravel_multi_index(index, shape) for index, value, _ in drawn)
    assert {source for *_, source in drawn} == {f"rank {rank}" for rank in range(4)}
    assert len(drawn) <= 1024
    assert f"of {list(shape)}, from the start of each shard" in words(figure)
    assert_tidy(figure)


def test_a_tensor_that_no_machine_could_gather(lab):
    local = "torch.tensor(rank).expand(2**40)"
    passes(lab, f"w = DTensor.from_local({local}, line, [Shard(0)])")
    assert ((3 * 2**40,), 3, "rank 3") in elements(lab.show("w"))


@pytest.mark.parametrize(
    "layout",
    [
        "line, [Partial()]",
        "line, [Partial('max')]",
        "square, [Partial('avg'), Shard(0)]",
        "square, [Partial(), Partial()]",
    ],
)
def test_the_terms_of_a_partial_tensor_give_its_value(lab, layout):
    passes(lab, f"w = DTensor.from_local(torch.tensor([1.0, 10]) * (rank + 1), {layout})")
    computed = [value for _, value, source in elements(lab.show("w")) if "computed" in source]
    assert computed == lab["w.full_tensor().tolist()"][0]


def test_replicas_that_differ_are_drawn_as_they_are(lab):
    passes(lab, "w = DTensor.from_local(1 / torch.tensor([rank]), line, [Replicate()])")
    cells = lab.show("w").data[0]
    assert cells.text == ("inf", "1", "0.5", "0.333")
    assert cells.marker.color[0] == NONFINITE


def test_an_fsdp2_parameter_over_tensor_parallel(lab):
    passes(
        lab,
        """
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
        layer = torch.nn.Linear(2, 8, bias=False)
        layer.weight.data = torch.arange(16.0).view(8, 2)
        fully_shard(parallelize_module(layer, square["tp"], ColwiseParallel()), mesh=square["dp"])
        """,
    )
    figure = lab.show("layer.weight")
    assert all(value == 2 * row + column for (row, column), value, _ in elements(figure))
    assert "strided Shard(0) over dp, Shard(0) over tp" in words(figure)
    assert "rank 1 holds [4:6, 0:2]" in words(figure)


def test_ranks_with_nothing_to_draw(lab):
    passes(lab, "w = spread((5,), line, Shard(0))")
    assert "rank 3 holds nothing" in words(lab.show("w"))
    text = words(lab.show("w if rank < 2 else torch.ones(1) if rank == 2 else undefined"))
    assert "Not defined on rank 3. On rank 2 it is neither" in text
    assert "[4] has no data yet (rank 2)" in lab.show("w.to('meta')").data[0].hovertext[-1]
    assert "holds nothing" in words(lab.show("spread((0, 3), line, Shard(1))"))
    assert "rank 2 is not in the mesh" in words(
        lab.show("spread((2,), DeviceMesh('cpu', [0, 1]), Shard(0))")
    )


def test_a_shard_that_does_not_fit_its_placement(lab):
    local = "torch.ones(rank + 1), line, [Shard(0)], shape=(10,), stride=(1,)"
    with pytest.raises(CellError, match=r"shape \[3\] here, but this rank holds \[1\]"):
        lab.show(f"DTensor.from_local({local})")


def test_a_mesh_and_its_slices(lab):
    figure = lab.show("square")
    assert figure.data[0].hovertext[2] == "rank 2: dp = 1, tp = 0"
    assert "dp groups: [0, 2], [1, 3] tp groups: [0, 1], [2, 3]" in words(figure)
    assert lab.show("square['dp']").data[0].text == ("rank 0", "rank 2", "rank 1", "rank 3")


def test_a_large_mesh_fits_and_its_names_stay_text():
    mesh = {"device": "cpu", "names": ("<i>", "$x$"), "sizes": (2, 32), "ranks": tuple(range(64))}
    figure = value_figure("mesh", {0: mesh})
    assert_tidy(figure)
    for text in (*figure.data[0].hovertext, *figure.data[1].text):
        assert "<i>" not in text
        assert "$" not in text


def test_plain_tensors_and_lists_of_numbers():
    tensor = [Snapshot(np.array([7]), (1,), "int64", False)]
    assert value_figure("x", {0: tensor, 1: None}).data[0].text == ("7",)
    assert value_figure("x", {0: ([0, 1], [3.0, 2.0]), 1: None}).data[0].y == (3.0, 2.0)
