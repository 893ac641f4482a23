"""Reports of programs that have files of their own, and their plain scripts."""

import json
import re
import shutil
import sys
import textwrap
from pathlib import Path

import nbformat
import pytest
from helpers import notebook_client

import rankbook
from rankbook._cli import main
from rankbook._features.report import write
from rankbook._features.report.replay.program import read

sys.path.append(str(Path(__file__).parents[1] / "recording"))
from jobs import Job

PASSWORD, KEY = "plum-x7-hunter", "q8Zr4Kd0" * 4
TRAIN = """\
import importlib, json, os, pathlib, sys, torch, torch.distributed as dist
from .model import build
sys.path.insert(0, "vendor")
import widths
dist.init_process_group("nccl")
exec(open("configurator.py").read())
settings = json.loads(pathlib.Path(sys.argv[1]).read_text())
assert open("data/letters.txt", newline="").read() == "a\\r\\nb"
assert "rate" in (pathlib.Path(__file__).parent / "defaults.yaml").read_text()
importlib.import_module("project.plugins." + settings["plugin"])
for optional in (".env", "wandb.txt", "data/long.txt"):
    os.path.exists(optional) and open(optional).read()
if dist.get_rank() == 0:
    open("made.txt", "w").write("by rank 0")
dist.barrier()
open("made.txt").read()
class Rows(torch.utils.data.Dataset):
    def __len__(self): return 1
    def __getitem__(self, _): return torch.tensor(list(open("data/train.bin", "rb").read())).float()
model = torch.nn.parallel.DistributedDataParallel(build(widths.WIDTH).cuda())
for x in torch.utils.data.DataLoader(Rows(), num_workers=1):
    if dist.get_rank() == ODD:
        dist.broadcast(x, 0)
    model(x.cuda()).sum().backward()
"""
PROJECT = {
    "project/__init__.py": "",
    "project/train.py": TRAIN,
    "project/model.py": "import torch\ndef build(width): return torch.nn.Linear(width, 1)\n",
    "project/unused.py": "never = 1\n",
    "project/plugins/extra.py": "loaded = True\n",
    "project/defaults.yaml": f"rate: 0.1\ndb_password: {PASSWORD}\n",
    "vendor/widths.py": "WIDTH = 3\n",
    "configurator.py": "ODD = 1\n",
    "conf/run.json": json.dumps({"plugin": "extra"}),
    "data/letters.txt": "a\r\nb",
    "data/long.txt": "x" * 100_000,
    "data/train.bin": "\0\1\2",
    ".env": f"ANYTHING={KEY}\n",
    "wandb.txt": KEY,
}


@pytest.fixture(scope="module")
def running():
    with rankbook.Lab(2, device="cpu", preload=["torch._dynamo"]) as lab:
        yield lab


@pytest.fixture
def lab(running, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    # Neither is the subject here, and each takes seconds.
    monkeypatch.setattr(write, "add_pictures", lambda _: "")
    gather = write.environment.gather
    monkeypatch.setattr(write.environment, "gather", lambda s, thorough: gather(s, False))
    running.restart()
    return running


def lay_out(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(text.encode())


def move_elsewhere(monkeypatch, *others):
    """With nothing of the writer's left."""
    here = Path.cwd()
    for name in ("bug.ipynb", "bug.py", *others):
        (target := here.with_name("there") / name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).rename(target)
    monkeypatch.chdir(here.with_name("there"))
    shutil.rmtree(here)


def plain():
    """What bug.py prints, and its launcher's exit code."""
    with Job(Path.cwd(), Path("bug.py").read_text(), record=False) as job:
        code = job.wait()
        return job.printed(), code


def report_of_the_project(lab, **options):
    lay_out(PROJECT)
    result = lab.run_script("-m project.train", Path("conf/run.json").absolute(), check=False)
    assert [finding.kind for finding in result.findings] == ["mismatch"]
    Path("conf/run.json").write_text("edited")
    return lab.report(**options)


@pytest.mark.broad
def test_a_project_replays_elsewhere(lab, monkeypatch):
    summary = report_of_the_project(lab)
    included = re.findall(r"(?m)^  `(\S+)` \(", summary)
    assert {*included} == PROJECT.keys() - {
        *("project/unused.py", "data/long.txt", "data/train.bin", ".env", "wandb.txt")
    }
    named = dict(re.findall(r"`(\S+)` is on disk and is not included \((.*)\)", summary))
    assert named.keys() == {"data/long.txt", "data/train.bin", ".env", "wandb.txt"}
    assert (named["data/long.txt"], named["data/train.bin"]) == ("97.7 KiB", "3 B")
    assert "`conf/run.json` has been edited. It is included as it was" in summary
    for file in Path().glob("bug.*"):
        assert not re.search(f"{PASSWORD}|{KEY}|{Path.cwd()}", file.read_text()), file

    move_elsewhere(monkeypatch, "data/train.bin")
    assert main(["replay", "bug.ipynb", "--yes"]) == 0
    assert "Detected mismatch" in plain()[0]
    assert not Path("made.txt").exists()


@pytest.mark.slow
def test_an_included_binary_file_in_a_notebook_and_in_a_shrink(lab, monkeypatch):
    summary = report_of_the_project(lab, include="data/train.bin")
    assert "`data/train.bin` is not text, so it was not scrubbed" in summary
    assert "`data/train.bin` is on disk" not in summary
    move_elsewhere(monkeypatch)
    monkeypatch.setenv("JUPYTER_PREFER_ENV_PATH", "1")
    book = notebook_client(nbformat.read("bug.ipynb", 4)).execute()
    errors = [o for c in book.cells for o in c.get("outputs", []) if o.output_type == "error"]
    assert [error.evalue.split()[0] for error in errors] == ["Mismatch"]
    assert main(["shrink", "bug.ipynb", "--yes", "--budget", "5", "-o", "small/"]) == 0
    assert main(["replay", "small/bug.ipynb", "--yes"]) == 0


def test_what_ranks_read_before_they_all_crashed(lab):
    lay_out({"crashing.py": "import os\nopen('a.yaml').read()\nos.abort()\n", "a.yaml": "a: 1\n"})
    lay_out({f"images/{number}.png": "\0" * 100 for number in range(20)})
    lab.run("import glob\n[open(name, 'rb').read() for name in glob.glob('images/*')];")
    lab.run("import sys\nsys.path.insert(0, '.')\nimport crashing", check=False)
    assert "`images` is on disk and is not included (20 files read, 2.0 KiB)" in lab.report()
    assert read(Path("bug.ipynb")).modules == ["crashing.py", "a.yaml"]


def test_a_report_writes_no_file_outside_its_folder(lab, capsys):
    lay_out({"a.json": "{}"})
    lab.run("open('a.json').read()")
    lab.report()
    text = Path("bug.ipynb").read_text()
    Path("bug.ipynb").write_text(text.replace("rankbook_files/a.json", "rankbook_files/../a.json"))
    assert main(["replay", "bug.ipynb", "--yes"]) == 2
    assert "is not a file in rankbook_files/" in capsys.readouterr().err


MODEL = """
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
    def forward(self, x, swap=False):
        return (self.a(self.b(x)) if swap else self.b(self.a(x))) + 1
def shard(net, **options):
    return [fully_shard(part, **options) for part in (net.a, net.b, net)][-1]
def train(steps=2, x=torch.ones(2, 4), after=lambda loss: None, **options):
    for _ in range(steps):
        loss = model(x, **options).square().mean()
        loss.backward()
        optimizer.step(), optimizer.zero_grad(), after(loss)
torch.manual_seed(0)
model = WRAP
optimizer = torch.optim.SGD(model.parameters(), 0.01)
"""
WRAPS = {"DDP": "DDP(Net())", "FSDP2": "shard(Net())"}
REPLICATED = """
from torch.distributed.device_mesh import init_device_mesh
model = shard(Net(), mesh=init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard")))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
"""
DRIFT = "optimizer.param_groups[0]['lr'] *= 1 + rank\ntrain()"
LEAK = """
kept = []
def keep(loss):
    kept.append(torch.ones(1 << 20))
    dist.all_reduce(loss.detach())
train(40, after=keep)
"""
HAZARD = """
train()
column = torch.eye(3)[:, 0] * 1 if rank == 0 else torch.zeros(3, 3)[:, 0]
dist.broadcast(column, 0)
"""
PARITY = """
for x in torch.randn(2, 4, 4):
    (model(x.chunk(world_size)[rank]).square().mean() * world_size).backward()
    optimizer.step(), optimizer.zero_grad()
"""
# The kind, the fault, and what the plain script then says.
FAULTS = [
    ("mismatch", "train(after=lambda loss: rank and dist.barrier())", "Detected mismatch"),
    (
        "mismatch",
        "train(after=lambda t: dist.all_reduce(t.detach(), [dist.ReduceOp.SUM, dist.ReduceOp.MAX][rank]))",  # noqa: E501
        "AssertionError: mismatch in all_reduce",
    ),
    ("mismatch", "train(swap=rank)", "AssertionError: mismatch in FSDP2's layer"),
    ("hang", "train(2 + rank)", "Timed out waiting|Timeout"),
    ("error", "train(x=torch.ones(2, 4 + rank))", "shapes cannot be multiplied"),
    ("crash", "import ctypes\ntrain(after=lambda _: rank and ctypes.string_at(0))", "Segmentation"),
    ("nonfinite", "train(x=torch.ones(2, 4) / rank)", "AssertionError: non-finite values"),
    ("divergence", DRIFT, "AssertionError: the replicas differ"),
    ("hazard", HAZARD, "AssertionError: hazard: gloo ignores strides"),
    ("leak", LEAK, r"AssertionError: leak: memory grew by \d+\.\d MiB"),
    ("parity", PARITY, "AssertionError: parity: at step 1 .* the gradient .* 2 times its size"),
]


@pytest.mark.parametrize(
    ("wrap", "kind", "fault", "shown"),
    [
        pytest.param(
            wrap,
            *fault,
            id=f"{wrap}-{fault[0]}-{number}",
            marks=pytest.mark.broad if number < 3 else pytest.mark.slow,
        )
        for wrap in WRAPS
        for number, fault in enumerate(FAULTS)
        if wrap == "FSDP2" or "FSDP2" not in fault[2]
    ],
)
def test_the_plain_script_shows_the_reported_fault(lab, wrap, kind, fault, shown):
    fault = REPLICATED * ((wrap, kind) == ("FSDP2", "divergence")) + textwrap.dedent(fault)
    lab.run(MODEL.replace("WRAP", WRAPS[wrap]) + fault, check=False, audit=kind == "parity")
    assert f"It is about the {kind}" in lab.report()
    printed, code = plain()
    assert re.search(shown, printed), printed
    assert code == 1, printed
    assert kind == "crash" or "Segmentation" not in printed
