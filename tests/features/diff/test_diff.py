import pytest

from rankbook._core.remote import Remote
from rankbook._features.diff.figure import diff_figure


@pytest.fixture
def lab(labs):
    return labs(4)


@pytest.fixture
def compare(lab):
    def compare(code, expression="x"):
        lab.run(code)
        return lab._session.call(
            Remote("rankbook._features.diff.on_rank.compare", "compare"), expression
        )

    return compare


def words(figure):
    notes = " ".join(note.text for note in figure.layout.annotations)
    return " ".join(f"{figure.layout.title.text} {notes}".replace("<br>", " ").split())


@pytest.mark.parametrize(
    "code",
    [
        "x = torch.tensor([float('nan'), 0.0, float('inf')])",
        "x = torch.tensor([float('nan'), 0.0]); x = -x if rank else x",
        "x = torch.arange(6.0).view(2, 3); x = x.T.contiguous().T if rank else x",
        "x = [torch.ones(2).to(d) for d in (torch.bfloat16, torch.bool, torch.cfloat)]",
        "x = [torch.empty(0), torch.tensor(1), torch.eye(2).to_sparse(), [], {}, None]",
        "x = dict(sorted({'a': {'u', 'v'}, 'b': float('nan')}.items(), reverse=rank == 1))",
        "torch.manual_seed(0); x = torch.nn.Linear(2, 2)",
        "import numpy; x = [numpy.arange(3)[::-1], numpy.array(['a'])]; x.append(x)",
    ],
)
def test_equal(compare, code):
    assert diff_figure("x", compare(code)).layout.title.text == "x is the same on every rank"


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("x = torch.zeros(2, 3); x[1, 2] = 0.5 * (rank == 0)", "[1, 2] is 0.5 against 0.0"),
        ("x = torch.tensor([1.0, 2 if rank else float('nan')])", "[1] is nan against 2.0"),
        ("x = torch.tensor([2**62 + (rank == 0)])", "by up to 1;"),
        ("x = torch.tensor([-100 if rank else 100], dtype=torch.int8)", "by up to 200;"),
        ("x = torch.tensor([rank == 0])", "True against False"),
        ("x = torch.tensor(1.0 + (rank == 0))", "2.0 against 1.0"),
        ("x = torch.zeros(2 if rank else 3)", "rank 0 float32[3]"),
        ("x = torch.zeros(2) if rank else None", "rank 0 None"),
        ("x = [0.5, 1.0 + (rank == 0)]", "1 of 2 differ"),
        ("x = {'lr': 0.1} if rank else {'lr': 0.1, '<b>': 1}", "&lt;b&gt; ranks 1–3 missing"),
        ("x = 'a' * 500 + str(rank == 0)", "differs further on"),
        ("import argparse; x = argparse.Namespace(lr=1 + (rank == 0))", "lr ranks 1–3 1 rank 0 2"),
    ],
)
def test_the_odd_rank_out(compare, code, expected):
    text = words(diff_figure("x", compare(code)))
    assert text.startswith("x differs on rank 0")
    assert expected in text


@pytest.mark.parametrize("expression", ["x", "x.state_dict()", "x.named_parameters()"])
def test_a_module(compare, expression):
    code = "torch.manual_seed(0); x = torch.nn.Linear(2, 2); x.bias.data += rank == 2"
    results = compare(code, expression)
    assert [difference.path for difference in results[2].differences] == ["bias"]
    assert results[2].differences[0].gap.largest == pytest.approx(1)


def test_no_majority(compare):
    assert "no majority" in words(diff_figure("x", compare("x = torch.ones(3) * (rank // 2)")))


def test_a_strided_tensor_of_several_chunks(compare):
    results = compare("x = torch.zeros(1_200_000, 2).T; x[1, 1_100_000] = rank == 3")
    gap = results[3].differences[0].gap
    assert (gap.count, gap.index, gap.largest) == (1, (1, 1_100_000), 1)
    assert gap.profile.index(1) == 2_300_000 * 64 // 2_400_000


def test_every_kind_of_disagreement_at_once(compare):
    code = "x = [torch.ones(2), torch.zeros(2), torch.ones(3), 0][rank]\nif rank == 3: del x"
    text = words(diff_figure("x", compare(code)))
    for expected in ("2 of 2 differ", "rank 2 float32[3]", "rank 3: NameError"):
        assert expected in text


def test_a_name_that_no_rank_has(compare):
    with pytest.raises(ValueError, match="ranks 0–3: NameError: name 'nowhere'"):
        diff_figure("nowhere", compare("pass", "nowhere"))


def test_what_cannot_be_compared_is_not_called_equal(compare):
    assert "nothing that can be compared" in words(diff_figure("x", compare("x = object()")))


def test_the_users_iterator_is_left_alone(compare, lab):
    compare("x = iter([1, 2])")
    lab.run("assert next(x) == 1")


@pytest.mark.parametrize(
    ("code", "within", "headline"),
    [
        ("x = torch.ones(3) + 1e-6 * rank", {"atol": 1e-5}, "is the same on every rank"),
        ("x = torch.ones(3) * (1000 + 0.01 * rank)", {"rtol": 1e-4}, "is the same on every rank"),
        ("x = torch.ones(3) * (1000 + 0.01 * rank)", {"atol": 1e-4}, "differs among ranks 0–3"),
        ("x = torch.ones(3) + 1e-6 * rank + (rank == 0)", {"atol": 1e-5}, "differs on rank 0"),
        ("x = {'loss': 1 + 1e-9 * rank + (rank == 1)}", {"rtol": 1e-6}, "differs on rank 1"),
        ("x = torch.tensor([float('inf') if rank else 1])", {"rtol": 0.1}, "differs on rank 0"),
        ("x = torch.tensor([1 if rank else float('nan')])", {"atol": 9}, "differs on rank 0"),
        ("x = torch.ones(2 if rank else 3)", {"atol": 9}, "differs on rank 0"),
    ],
)
def test_tolerances(lab, code, within, headline):
    lab.run(code)
    assert lab.diff("x", **within).layout.title.text.startswith(f"x {headline}")


def test_only_elements_beyond_the_tolerance_are_counted(lab):
    lab.run("x = torch.zeros(5) + 1e-6 * rank; x[3] += rank == 2")
    assert "1 of 5 differ" in words(lab.diff("x", atol=1e-5))
    with pytest.raises(ValueError, match="atol must be a number from 0"):
        lab.diff("x", atol=-1)


def test_nothing_differs_in_one_sentence(lab):
    lab.run("x = torch.ones(2)")
    figure = lab.diff("x", atol=1e-6)
    assert figure._repr_mimebundle_() == {
        "text/plain": "x is the same on every rank, within atol=1e-06."
    }
    assert figure.to_dict()["layout"]["title"]["text"] == "x is the same on every rank"


@pytest.mark.parametrize(
    ("drift", "headline"),
    [
        ("", "x is the same on every rank, apart from BatchNorm's running statistics"),
        ("x[2].bias.data += rank == 2", "x differs on rank 2"),
        ("x[2].bias.data += rank", "x differs among ranks 0–3, with no majority"),
    ],
)
def test_running_statistics_do_not_decide_the_headline(lab, drift, headline):
    lab.run(
        "torch.manual_seed(0); nn = torch.nn\n"
        "x = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 1))\n"
        f"x(torch.randn(8, 2) * (rank + 1))\n{drift}"
    )
    assert lab.diff("x").layout.title.text == headline


@pytest.mark.parametrize(
    ("shape", "placements", "drift", "headline"),
    [
        ((2, 2), "R, S", 0, "x is the same in every copy of each shard"),
        ((2, 2), "R, S", 1, "x differs among ranks 1, 3, with no majority"),
        ((2, 2), "S, R", 1, "x differs among ranks 2, 3, with no majority"),
        ((2, 2), "R, R", 1, "x differs on rank 3"),
        ((4, 1), "R, S", 1, "x differs on rank 3"),
        ((2, 2), "S, S", 1, "x holds nothing that can be compared"),
    ],
)
def test_a_dtensor_along_its_replicated_dimensions(lab, shape, placements, drift, headline):
    lab.run(
        "from torch.distributed import tensor as dt\n"
        f"R, S, mesh = dt.Replicate(), dt.Shard(0), dt.init_device_mesh('cpu', {shape})\n"
        f"x = dt.distribute_tensor(torch.arange(5.0), mesh, [{placements}])\n"
        f"x.to_local().add_({drift} * (rank == 3))"
    )
    assert lab.diff("x").layout.title.text == headline


@pytest.mark.parametrize(
    "code",
    [
        "import random; x = random.Random(rank == 0)",
        "x = torch.nn.Linear(1, 1, bias=False); x.weight.data.zero_()\n"
        "x.register_buffer('table', torch.tensor([rank == 0]), persistent=False)",
        "import dataclasses\nBox = dataclasses.make_dataclass('Box', ['t'], slots=True)\n"
        "x = Box(torch.tensor([1 + 1e-6 * (rank == 0)]))",
    ],
    ids=["random state", "unsaved buffer", "slots"],
)
def test_a_difference_that_no_repr_or_state_dict_shows(compare, code):
    assert diff_figure("x", compare(code)).layout.title.text == "x differs on rank 0"
