"""An audit says "match" only of what it compared, and "differ" only of the program's own doing."""

import textwrap
from pathlib import Path

import pytest

pytestmark = pytest.mark.broad

TRAIN = """
torch.manual_seed(0)
model = DDP(nn.Linear(8, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step, batch in enumerate(torch.randn(5, 16, 8)):
    (model(mine(batch)).square().mean() * {}).backward()
    optimizer.step()
    optimizer.zero_grad()
"""
METER = "class Meter: pass\nx = Meter()\nx.loss = "


@pytest.mark.parametrize(
    ("code", "outcome", "says"),
    [
        ("x = [torch.ones(2) for _ in range(1500)]; x[-1] *= world_size", "differ", "x[1499]"),
        ("x = 'word ' * 300 + str(world_size)", "differ", "word 2' where the reference has"),
        ("x = torch.arange(10**4); x[7] += world_size", "differ", "in 1 of its 10,000"),
        (METER + "float(world_size)", "differ", "x['loss'] is 2 where"),
        (METER + "{'a', 'b', 'c'}, 0.5", "match", "matches      x['loss']"),
        ("x = [1, object()]", "incomplete", "this object cannot be read"),
        ("x = []", "incomplete", "empty"),
        ("x = torch.arange(0)", "incomplete", "empty"),
        ("x = {'a': 1, 'b': torch.full((3,), torch.nan)}", "incomplete", "all NaN: x['b']"),
    ],
)
def test_named_values(audit, code, outcome, says):
    result = audit(code, audit="x")
    assert (result.audit_outcome, says in result.said) == (outcome, True), result.said


def test_nan_in_both_runs_is_not_checked(audit):
    result = audit(TRAIN.format("(torch.nan if step == 2 else 1)"))
    assert result.audit_outcome == "incomplete"
    assert result.audit.startswith("Audit: Only a part could be checked.")
    assert "from step 3 on, because the gradients are NaN" in result.audit


def test_nan_on_the_ranks_alone_differs(audit):
    assert audit(TRAIN.format("(torch.nan if rank else 1)")).audit_outcome == "differ"


def test_a_float_from_an_earlier_cell_may_be_rounded(fresh):
    lab = fresh()
    lab.run("torch.manual_seed(0); t = mine(torch.randn(1000)).square().mean(); dist.all_reduce(t)")
    result = lab.run("loss = (t / world_size).item()", audit="loss")
    assert result.audit_outcome == "match", result.findings


@pytest.mark.parametrize("change", [lambda path: path.write_text("5"), Path.unlink, Path.stat])
def test_a_file_of_an_earlier_cell_is_read_as_the_user_left_it(fresh, change):
    lab = fresh()
    code = """
        import pathlib, tempfile
        own = pathlib.Path(tempfile.mkdtemp(), "scale")
        own.write_text("2")
        rank or pathlib.Path("lr").write_text("1")"""
    lab.run("import os" + textwrap.dedent(code))
    lab.run("dist.barrier()")
    change(Path("lr"))
    read = "x = int(own.read_text()) * (int(open('lr').read()) if os.path.exists('lr') else 0)"
    result = lab.run(read, audit="x")
    lab.run("own.unlink(); own.parent.rmdir()")
    assert result.audit_outcome == "match", result.audit


def test_pointwise_convolutions_from_different_seeds_are_found_with_no_reference_run(audit):
    result = audit("""
assert world_size > 1
torch.manual_seed(rank)
model = nn.Sequential(nn.Conv2d(3, 8, 1, bias=False), nn.Tanh(), nn.Conv2d(8, 4, 1, bias=False))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.arange(3 * 4 * 12.0).view(3, 4, 3, 2, 2).sin():
    model(mine(batch)).square().mean().backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad, dist.ReduceOp.AVG)
    optimizer.step()
    optimizer.zero_grad()
""")
    assert "differ on ranks 0 and 1 from the start" in result.findings[0].message


@pytest.mark.parametrize("rows", [4, 1])
def test_copies_from_different_seeds_differ_though_their_gradients_are_uniform(audit, rows):
    result = audit(f"""
torch.manual_seed(rank)
model = nn.Linear(8, {rows})
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.arange(3 * 4 * 8.0).view(3, 4, 8).sin():
    model(mine(batch)).sum().backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    optimizer.step()
    optimizer.zero_grad()
""")
    assert (result.audit_outcome, "seed" in result.said) == ("differ", True), result.said


CHANGED_IN_PLACE = """
class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(8, 4)

    def forward(self, x):
        y = self.inner(x)
        {}
        return y
"""


@pytest.mark.parametrize(
    "change", ["y.mul_(world_size)", "y.data.mul_(world_size)", "dist.all_reduce(y)"]
)
def test_a_childs_output_that_its_parent_changes_in_place_is_read_again(audit, change):
    train = TRAIN.format(1).replace("nn.Linear(8, 4)", "nn.Sequential(Outer(), nn.Linear(4, 4))")
    result = audit(CHANGED_IN_PLACE.format(change) + train)
    assert result.audit_outcome == "differ"
    assert "the output of model.0 " in result.said, result.said


@pytest.mark.parametrize(
    ("factor", "outcome", "steps"),
    [("1", "match", [2]), ("(1.001 if rank and step == 4 else 1)", "differ", [2, 5])],
)
def test_rounding_is_measured_in_all_steps_only_if_the_first_are_not_enough(
    audit, monkeypatch, factor, outcome, steps
):
    from rankbook._features.audit.runs.reference import ReferenceRun

    run, noisy = ReferenceRun.run, []

    def counting(self, config, purpose):
        logs = run(self, config, purpose)
        noisy.extend([logs[0].recorded] * bool(config[0].noise))
        return logs

    monkeypatch.setattr(ReferenceRun, "run", counting)
    assert audit(TRAIN.format(factor)).audit_outcome == outcome
    assert noisy[:2] == steps
