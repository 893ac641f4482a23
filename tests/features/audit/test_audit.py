"""What surrounds the comparison: options, the reference's failures, scripts and reports."""

import os
import signal
from pathlib import Path

import nbformat
import pytest

from rankbook._cli import main
from rankbook._core.flags import parse
from rankbook._core.options import CellOptions
from rankbook._features.audit import run
from rankbook._features.audit.figure import audit_figure
from rankbook._features.audit.records import Deviation
from rankbook._features.report.verify import verify

broad = pytest.mark.broad
SUMMED = """\
torch.manual_seed(0)
model = torch.nn.Linear(8, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.randn(3, 16, 8):
    model(batch.chunk(world_size)[rank]).square().mean().backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    optimizer.step()
    optimizer.zero_grad()
"""
AVERAGED = SUMMED.replace("parameter.grad)", "parameter.grad.div_(world_size))")
PLAIN = "import torch\nrank, world_size = 0, 1\n" + SUMMED.replace("dist.all_reduce", "id")


@pytest.mark.parametrize(
    ("typed", "given"),
    [
        ("--audit", {"audit": True}),
        ("--audit=loss", {"audit": " loss "}),
        ("--compare loss --compare acc", {"audit": ["loss", "acc"]}),
        ("--compare 'loss, x[ 0 ]'", {"compare": "loss,x[0]"}),
        ("--against 2 --steps=5", {"against": 2, "steps": 5}),
        ("--reference plain.py", {"reference": Path("plain.py")}),
    ],
)
def test_flags_and_arguments_are_alike(typed, given):
    options = CellOptions.of(**given)
    assert options.audit
    assert parse(typed)[0].options == options == parse(" ".join(options.flags()))[0].options


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"audit": "loss +"}, "not a name or an expression"),
        ({"audit": [1.5]}, "with a string"),
        ({"audits": True}, "no option audits=.* audit, compare"),
        ({"fresh": True}, "lab.restart"),
        ({"steps": 1001}, "from 1 to 1,000"),
        ({"against": 65}, "at most 64"),
        ({"audit": True, "on": 0}, "all ranks"),
        ({"reference": "absent.py"}, "absent.py"),
    ],
)
def test_bad_options_are_refused_before_the_cell_runs(labs, options, says):
    lab = labs(2)
    with pytest.raises((TypeError, ValueError), match=says):
        lab.run("audited = True", **options)
    assert lab["'audited' in globals()"] == [False, False]


@pytest.mark.parametrize("typed", ["--steps 20", "--against 1"])
def test_a_setting_turns_the_audit_on_even_at_its_default(typed):
    assert parse(typed)[0].options.audit


@pytest.mark.slow
@broad
def test_a_whole_number_is_quoted_from_the_rank_on_which_it_differs(audit):
    (finding,) = audit("b = rank + 1", audit="b").findings
    assert finding.ranks == (1,)
    assert "b is 2 where the reference has 1" in finding.message


def test_a_cell_with_nothing_to_compare_or_that_fails_needs_no_reference(labs, monkeypatch):
    monkeypatch.setattr(run, "open_reference", None)
    lab, patched = labs(2), "id(torch.nn.Module.__call__), id(torch.utils.data.DataLoader.__iter__)"
    before = lab[patched]
    assert "--compare loss" in lab.run("x = 1", audit=True).audit
    assert "NameError" in lab.run("x = 1", audit="absent").audit
    assert "the code failed" in lab.run("1 / 0", audit=True, check=False).audit
    assert lab[patched] == before


@broad
def test_the_ranks_compute_what_a_plain_run_does_bit_for_bit(fresh):
    code = """
import random
torch.manual_seed(0)
random.seed(rank)
layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
net = nn.Sequential(nn.BatchNorm1d(3), nn.TransformerEncoder(layer, 1))
model, data = DDP(net), torch.randn(16, 3, 8)
optimizer = torch.optim.Adam(model.parameters())
noisy = lambda rows: torch.stack(rows) * random.random() + torch.rand(())
for x in DataLoader(data, 4, sampler=DistributedSampler(data), collate_fn=noisy):
    model(x).square().mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()
with torch.no_grad():
    found = [net.eval()(data), *net.state_dict().values(), torch.rand(1)]
found = [each.tolist() for each in found], random.random()"""
    lab = fresh()
    lab.run(code)
    plain = lab["found"]
    assert "Switched off on both sides: dropout" in fresh().run(code, audit=True).audit
    assert lab["found"] == plain


@broad
def test_the_reference_reads_the_ranks_files_and_overwrites_none(audit, tmp_path):
    (tmp_path / "scale.txt").write_text("3")
    (tmp_path / "out").mkdir()
    code = f"""
        result = int(open("scale.txt").read())
        if rank == 0:
            open("out/log.txt", "a").write(str(world_size))
            torch.save(world_size, "model.pt")
            torch.save(world_size, {str(tmp_path / "absolute.pt")!r})"""
    import torch

    assert "agree" in audit(code, audit="result").audit
    assert (tmp_path / "out/log.txt").read_text() == "2"
    assert [torch.load(name) for name in ("model.pt", "absolute.pt")] == [2, 2]


@broad
@pytest.mark.parametrize(
    "save", ["open({!r}, 'w').write(mark)", "open('new', 'w').write(mark); os.replace('new', {!r})"]
)
def test_the_reference_leaves_a_checkpoint_by_an_absolute_path_alone(audit, tmp_path, save):
    path = tmp_path / "checkpoint"
    code = f"import os\n{AVERAGED}mark = str(world_size)\nif rank == 0: {save.format(str(path))}"
    assert "over 3 steps" in audit(code).audit
    assert path.read_text() == "2"


@broad
@pytest.mark.parametrize(
    ("alone", "says"),
    [
        ("assert world_size > 1, 'needs company'", "needs company"),
        ("import os; world_size > 1 or os._exit(3)", "exited with code 3"),
        ("while world_size == 1: pass", "did not end in 2 s"),
    ],
)
def test_a_reference_that_fails_is_explained_and_costs_nothing(fresh, alone, says):
    lab = fresh()
    result = lab.run(f"{alone}\nresult = rank", audit="result", timeout=2)
    assert (result.ok, result.findings) == (True, [])
    assert says in result.audit
    assert "reference=" in result.audit
    assert "variables" not in result.audit
    lab.run("x = torch.tensor(result); dist.all_reduce(x)")
    assert lab["x.item()"] == [1, 1]


@broad
def test_an_interrupt_ends_the_reference_and_not_the_lab(fresh):
    lab, stop = fresh(), f"os.kill({os.getpid()}, {int(signal.SIGINT)})"
    with pytest.raises(KeyboardInterrupt) as stopped:
        lab.run(f"import os, time\nx = 5\nif world_size == 1: {stop}; time.sleep(60)", audit="x")
    assert len(stopped.value._render_traceback_()) == 1
    assert lab["x"] == [5, 5]


@pytest.mark.slow
@broad
def test_only_the_first_steps_are_kept(audit):
    result = audit(AVERAGED.replace("randn(3,", "randn(300,"), steps=4)
    assert "over the first 4 steps" in result.audit
    assert {each.step for each in result._records["Audit"]} == {1, 2, 3, 4}


@pytest.mark.slow
def test_a_report_carries_the_audit_and_its_reference(fresh, tmp_path, capsys):
    (tmp_path / "plain.py").write_text(PLAIN)
    lab = fresh()
    [finding] = lab.run(SUMMED, reference="plain.py", audit="model.bias").findings
    assert "exactly 2 times too large" in finding.message
    lab.report("sent/")
    (tmp_path / "plain.py").unlink()
    assert nbformat.read("sent/bug.ipynb", 4).metadata.rankbook.format == 2
    assert main(["replay", "sent/bug.ipynb", "--yes"]) == 0
    assert "the same parity" in capsys.readouterr().out

    ending, printed = verify(Path("sent/bug.py").read_text(), "bug.py", 2, 200)
    assert ending == "exited with code 1", printed
    assert "2 times its size" in printed


@pytest.mark.slow
def test_a_script_from_a_shell(tmp_path, capsys):
    start = "import torch, torch.distributed as dist\ndist.init_process_group('gloo')\n"
    start += "rank, world_size = dist.get_rank(), dist.get_world_size()\n"
    (tmp_path / "train.py").write_text(start + SUMMED)
    assert main(["run", "-n", "2", "--audit", "--strict", "train.py"]) == 1
    said = " ".join("".join(capsys.readouterr()).split())
    assert "exactly 2 times too large" in said
    assert "train.py" in said
    assert "--ignore parity" in said


def test_long_names_stay_apart_in_the_figure():
    names = [
        f"language_model.decoder_layers.{layer}.{block}.query_key_value_projection.weight"
        for layer in (0, 11)
        for block in ("self_attention", "cross_attention")
    ]
    figure = audit_figure([Deviation(1, "gradient", name, 0.5, 1e-5, True) for name in names])
    labels = figure.to_dict()["layout"]["yaxis"]["ticktext"]
    assert labels[2].strip() == "gradient of …11.self_attention…weight"
    assert len({*labels}) == 4
