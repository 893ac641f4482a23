import sys

import pytest
import torch

import rankbook
from rankbook._cluster.session import current
from rankbook._core.devices import Option
from rankbook._core.ops import OPS
from rankbook._features.explorer import listing, sessions
from rankbook._features.explorer.check import compare
from rankbook._features.explorer.choice import (
    ALGORITHMS,
    DTYPES,
    FILLS,
    Choice,
    ChoiceError,
    choose,
    parse_shape,
)
from rankbook._plot.theme import PLOTLY_MIME


@pytest.fixture(scope="module")
def own_lab():
    """The lab that the explorer starts when none runs."""
    if running := current():
        running.stop()
    rankbook.explore(ranks=2, device="cpu").close()
    lab = rankbook.Lab.__new__(rankbook.Lab)
    lab._session = current()
    with lab:
        yield lab


@pytest.fixture
def explore(own_lab):
    made = []

    def explore(**values):
        made.append(rankbook.explore(**values))
        return made[-1]

    yield explore
    for explorer in made:
        explorer.close()


def numbers(explorer):
    return " ".join(explorer._outcome.figure.data[0].text)


def pasted(explorer):
    return explorer._cells[-1].removeprefix("%%px --show\n")


def visible(explorer):
    return {name for name, control in explorer._controls.items() if control.layout.display is None}


@pytest.mark.parametrize(
    "text",
    ["2,3", "2x3", "2 X 3", "2×3", "(2, 3)", "[2, 3]", " 2 3 ", "(2,3,)", "torch.Size([2, 3])"],
)
def test_shapes_as_people_type_them(text):
    assert parse_shape(text) == (2, 3)


@pytest.mark.parametrize("text", ["", "two", "2,,3", "-1", "2.5", "(2, 3", "2x", "0", "1," * 9])
def test_what_is_not_a_shape(text):
    with pytest.raises(ChoiceError):
        parse_shape(text)


def test_a_change_runs_and_redraws(explore):
    explorer = explore(shape=2)
    assert numbers(explorer) == "0 1 2 4 2 3 2 4"
    explorer._controls["op"].value = "all_gather"
    explorer._controls["shape"].value = "2x1"
    explorer._controls["dim"].value = 1
    assert numbers(explorer) == "0 1 0 2 1 3 2 3 0 2 1 3"
    assert explorer._message == "✓ Equals the expected result on ranks 0, 1."


@pytest.mark.parametrize("op", OPS)
def test_every_op_is_as_expected_and_its_code_runs_in_a_cell(explore, own_lab, op):
    dim = 0 if op == "all_to_all" and torch.__version__ < "2.13" else -1
    explorer = explore(op=op, shape=(2, 4), dim=dim, root=1, async_op=True, iterations=2)
    assert explorer._message.startswith("✓")
    assert "rankbook" not in pasted(explorer)
    assert own_lab.run(pasted(explorer))._outputs == {0: [], 1: []}


def test_all_to_all_along_dim_0_needs_no_lists(explore):
    explorer = explore(op="all_to_all", shape=4)
    assert "dist.all_to_all_single(y, x)" in pasted(explorer)
    assert numbers(explorer) == "0 1 2 3 0 1 4 5 4 5 6 7 2 3 6 7"


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_and_fill(explore, dtype):
    for fill in FILLS:
        explorer = explore(dtype=dtype, fill=fill, shape=(3, 100))
        wraps = dtype.endswith("int8") and fill == "count"
        assert explorer._message.startswith(f"✗ {dtype} overflowed" if wraps else "✓")
        assert f"({dtype}[3, 100]" in explorer._outcome.figure.layout.title.text


def test_arguments_as_people_type_them(explore):
    explorer = explore(
        backend=" GLOO",
        op="AllReduce",
        shape=(),
        dtype=torch.int32,
        reduce_op=torch.distributed.ReduceOp.MAX,
    )
    assert explorer._outcome.figure.layout.title.text == "all_reduce(int32[], MAX)"
    with pytest.raises(ValueError, match=r"no dtype 'float31'\. Choose from float32"):
        explore(dtype="float31")


def test_numbers_and_switches_may_be_text(explore):
    explorer = explore(
        op="gather", ranks="2", root=" 1", dim="-1", iterations="2", async_op="False"
    )
    assert pasted(explorer) == pasted(explore(op="gather", root=1, dim=-1, iterations=2))
    for name, value in ("ranks", "two"), ("ranks", 0), ("root", 1.5), ("async_op", "maybe"):
        with pytest.raises(ValueError, match=f"{name} must be"):
            explore(**{name: value})


def test_a_figure_says_when_it_rounds(explore):
    def texts(**values):
        return str(explore(**values)._outcome.figure.data)

    assert "rounded" in texts(fill="random")
    assert "rounded" in texts(fill="random", algorithm="ring")
    assert "rounded" not in texts(reduce_op="avg", shape=3)


def test_only_the_controls_that_apply_are_shown(explore):
    explorer = explore(op="barrier")
    always = visible(explorer)
    assert always == {"backend", "op", "ranks", "async_op", "iterations"}
    explorer._controls["op"].value = "gather"
    assert visible(explorer) - always == {"shape", "dtype", "fill", "root", "dim"}
    explorer._controls["op"].value = "all_reduce"
    assert visible(explorer) - always == {"shape", "dtype", "fill", "reduce_op", "algorithm"}
    explorer._controls["algorithm"].value = "tree"
    assert visible(explorer) ^ always == {"shape", "dtype", "fill", "algorithm", "async_op"}


@pytest.mark.parametrize(
    ("op", "algorithm"), [(o, a) for o in ALGORITHMS for a in ALGORITHMS[o][1:]]
)
def test_every_algorithm_is_as_expected_and_drawn_in_steps(explore, own_lab, op, algorithm):
    explorer = explore(op=op, algorithm=algorithm.replace("_", " "), shape=(2, 3), iterations=2)
    assert explorer._message.startswith("✓")
    steps = 2 if op == "all_reduce" and algorithm != "recursive_doubling" else 1
    assert explorer._outcome.figure.layout.title.text.startswith(f"{steps} step")
    assert own_lab.run(pasted(explorer)).ok


def test_the_algorithm_menu_follows_the_op(explore):
    explorer = explore(algorithm="ring_all_reduce", dtype="complex64")
    assert explorer._outcome.ok
    for op, algorithm in [("all_gather", "ring"), ("broadcast", "built-in")]:
        explorer._controls["op"].value = op
        assert explorer._controls["algorithm"].value == algorithm
        assert explorer._message.startswith("✓")
    with pytest.raises(ValueError, match="no all_gather algorithm 'tree'"):
        explore(op="all_gather", algorithm="tree")


def test_a_plain_figure_where_widgets_cannot_run(explore):
    bundle = explore()._repr_mimebundle_()
    assert "application/vnd.jupyter.widget-view+json" in bundle
    figure = rankbook.explore(controls=False)
    assert bundle[PLOTLY_MIME] == figure._repr_mimebundle_()[PLOTLY_MIME]
    with pytest.raises(ValueError, match="its size is 5"):
        rankbook.explore(op="scatter", shape=5, controls=False)


@pytest.mark.parametrize(
    ("values", "sentence"),
    [
        (
            {"op": "scatter", "shape": 5},
            "splits dim 0 among 2 ranks, but its size is 5: try 4 or 6.",
        ),
        ({"op": "gather", "dim": 1}, "Shape [8] has no dim 1"),
        ({"op": "gather", "shape": ()}, "a scalar has none"),
        ({"op": "reduce", "root": 2}, "There is no rank 2"),
        ({"op": "send", "ranks": 1}, "needs at least 2 ranks"),
        ({"shape": "<b>"}, "'<b>' is not a shape"),
        ({"shape": "99999x99999"}, "try at most 4,194,304"),
        ({"reduce_op": "band"}, "not on float32"),
        ({"reduce_op": "avg", "dtype": "int32"}, "An average does not fit"),
        ({"reduce_op": "max", "dtype": "complex64"}, "no MAX of complex"),
        ({"op": "gather", "dtype": "complex64"}, "does not take complex"),
        ({"algorithm": "halving-doubling", "ranks": 3}, "a power of two of ranks, not 3"),
        ({"iterations": 0}, "from 1 to 1000"),
        ({"backend": "nccl", "reduce_op": "band"}, "nccl has no BAND: try SUM"),
        ({"backend": "xccl", "op": "reduce", "reduce_op": "bor"}, "xccl has no BOR"),
        ({"backend": "hccl", "dtype": "float64"}, "hccl has no all_reduce of float64: try float32"),
        ({"backend": "hccl", "op": "reduce_scatter", "dtype": "bool"}, "no reduce_scatter of bool"),
    ],
)
def test_an_impossible_choice_gets_a_sentence(explore, values, sentence):
    explorer = explore(**values)
    assert sentence in explorer._message
    assert explorer._outcome is None


@pytest.mark.parametrize(
    "change", [{"op": "all_gather"}, {"algorithm": "ring"}, {"dtype": "uint8"}]
)
def test_what_a_backend_has_is_not_refused(change):
    on_hccl = {"backend": Option("npu", "hccl", None), "shape": "8", "dtype": "float64"}
    values = Choice()._asdict() | on_hccl | change
    assert choose(values).dtype == values["dtype"]


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="nccl may run here")
def test_a_backend_that_cannot_run_is_listed_with_the_reason(explore):
    explorer = explore(backend="NCCL")
    backend = explorer._controls["backend"]
    assert "torch sees no cuda device" in backend.label
    assert explorer._message.startswith("nccl on cuda cannot run here: torch sees no cuda device")
    backend.index = 0
    assert explorer._outcome.ok


def test_a_failure_on_the_ranks_gets_a_sentence(explore, monkeypatch):
    explorer = explore()
    with monkeypatch.context() as patch:
        patch.setattr(Choice, "tensor_code", lambda self: "torch.ones(2, dtype=torch.int16)")
        explorer._controls["shape"].value = "2"
    assert explorer._message.startswith("all_reduce with gloo: ")
    assert "RuntimeError: Invalid scalar type" in explorer._message
    explorer._controls["shape"].value = "3"
    assert explorer._outcome.ok


def test_a_wrong_result_is_marked(explore, monkeypatch):
    code = Choice.code
    monkeypatch.setattr(Choice, "code", lambda self: code(self) + "\nx[-1] += 1000 * rank")
    explorer = explore(shape=5000)
    assert explorer._message == "✗ Differs from the expected result in 1 element on rank 1."


def test_an_overflow_is_told_from_a_wrong_result(explore):
    assert "float16 overflowed" in explore(dtype="float16", reduce_op="product", shape=300)._message
    nans = torch.full((8,), torch.nan)
    assert compare(Choice(), 0, "cpu", nans) == (8, 8, 0)


@pytest.mark.parametrize("algorithm", ["built-in", "ring"])
def test_an_integer_overflow_is_said_in_the_figure(own_lab, algorithm):
    def remarks(shape):
        figure = rankbook.explore(dtype="int8", shape=shape, algorithm=algorithm, controls=False)
        return "".join(note.text for note in figure.layout.annotations)

    assert remarks(43) == ""  # The last sum is 42 + 85 = 127.
    assert "int8 overflowed in 4 elements on ranks 0, 1" in remarks(44)


def test_the_menus_leave_out_what_the_backend_lacks(explore):
    controls = explore(backend="hccl")._controls
    assert {"BAND", "float64"}.isdisjoint(controls["reduce_op"].options + controls["dtype"].options)
    controls["backend"].index = 0
    assert {"BAND", "float64"} < {*controls["reduce_op"].options, *controls["dtype"].options}


def test_the_code_starts_the_lab_that_it_needs(explore, own_lab, monkeypatch):
    start = 'import rankbook\n\n{} = rankbook.start({}, device="cpu", backend="gloo")'
    assert explore()._cells[:-1] == []
    assert explore(algorithm="ring")._cells[:-1] == [start.format("lab", 2)]
    monkeypatch.setattr(sys.modules["__main__"], "mine", own_lab, raising=False)
    [cell] = explore(algorithm="ring")._cells
    assert "mine.steps()" in cell
    first, cell = listing.cells(Choice(ranks=3), Option("cpu", "gloo", None))
    assert first == start.format("mine", 3)
    with pytest.raises(rankbook.CellError, match="This needs a lab of 3 ranks"):
        own_lab.run(cell.removeprefix("%%px --show"))


def test_a_pending_irecv_of_the_user_s_is_not_answered(explore, own_lab):
    own_lab.run("box = torch.zeros(8)\nif rank == 1: work = dist.irecv(box, 0)")
    assert explore(op="send")._outcome.ok
    with pytest.raises(RuntimeError, match="still unanswered"):
        own_lab.sweep("send", 32)
    own_lab.run("work.wait() if rank else dist.send(torch.ones(8), 1)")
    assert own_lab.pull("box.tolist()", 1) == [1] * 8


def test_the_memory_curve_holds_the_code_shown_and_not_the_check(explore):
    curves = explore(shape=(512, 512), iterations=3)._outcome.memory.data
    peak = next(curve for curve in curves if curve.name == "rank 0 max allocated")
    assert "MiB" in peak.hovertemplate
    assert 1 <= max(peak.y) < 3


def test_the_memory_curve_holds_the_code_s_own_tensors_call_by_call(explore, own_lab):
    own_lab.run("ballast = torch.ones(2**20)")
    curves = explore(op="all_gather")._outcome.memory.data
    own_lab.run("del ballast")
    x, parts, y = 32, 64, 64
    [curve] = [c for c in curves if c.name == "rank 1 allocated"]
    assert (list(curve.x), list(curve.y)) == ([0, 1, 2], [0, x + parts, x + parts + y])


def test_a_lab_that_was_stopped_for_idling_is_passed_over(own_lab, monkeypatch):
    monkeypatch.setattr(
        own_lab._session.cluster, "lost", "The lab was stopped after 20 idle minutes."
    )
    assert sessions.find(2, Option("cpu", "gloo", None)) is None


def test_the_user_s_lab_is_left_alone(explore, own_lab):
    own_lab.run("x = 'mine'; state = torch.get_rng_state()")
    explorer = explore(fill="random")
    explorer._controls["ranks"].value = 3
    assert explorer._message == "✓ Equals the expected result on ranks 0–2."
    assert sessions._private.world_size == 3
    explorer._controls["ranks"].value = 2
    assert sessions._private is None
    assert current() is own_lab._session
    own_lab.run("assert x == 'mine' and torch.equal(state, torch.get_rng_state())")
