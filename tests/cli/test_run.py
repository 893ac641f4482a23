"""`rankbook run` and `lab.run_script`, and the manual's fixture and CI job."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import rankbook
from rankbook._cli import main

PAGE = (Path(__file__).parents[2] / "docs/testing.md").read_text()
TRAIN = """
import sys, time, torch, torch.distributed as dist

dist.init_process_group("gloo")
rank, x = dist.get_rank(), torch.ones(4)
print("given", sys.argv[1:])
if "nan" in sys.argv:
    x[0] = float("nan")
if "sleep" in sys.argv:
    time.sleep(600)
if not ("skip" in sys.argv and rank == 1):
    dist.all_reduce(x)
dist.destroy_process_group()
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "train.py").write_text(TRAIN)

    def run(line):
        return main(["run", *line.split()]), "".join(capsys.readouterr())

    return run


@pytest.mark.broad
def test_a_hang_fails_and_is_reported(run, tmp_path):
    code, text = run("-n 3 --device CPU --report bug.ipynb train.py skip -n 9 --strict")
    assert code == 1
    assert "given ['skip', '-n', '9', '--strict']" in text
    assert "Hang at collective 1" in text
    assert "train.py, line 12: dist.all_reduce(x)" in text
    assert not re.search(r"lab\.|%px|variables are kept|the cell", text), text
    assert "%pxrun" in (tmp_path / "bug.ipynb").read_text()
    code, text = run("--report bug.ipynb train.py")
    assert (code, "--overwrite" in text) == (2, True)


@pytest.mark.broad
def test_figures_are_printed_and_reported_without_a_finding(run, tmp_path):
    code, text = run("-n 2 --timeline --traffic --memory --report perf.ipynb train.py")
    assert code == 0
    for said in ("Timeline\n", "Total per rank", "on the wire in 1 call", "The peak is", "Wrote"):
        assert said in text
    assert (tmp_path / "perf.ipynb").read_text().count("application/vnd.plotly.v1+json") == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "expected", "words"),
    [
        ("train.py nan", 0, "--ignore nonfinite"),
        ("--strict train.py nan", 1, "NaN"),
        ("--strict --ignore nonfinite,leak --env A=1 --seed 3 train.py nan", 0, "given"),
        ("--no-stream -t 0 train.py", 1, "Hang at"),
        ("--strict --audit=x train.py --audit=y", 1, "given ['--audit=y']"),
        ("--timeout 1 train.py sleep", 1, "timeout of 1 s"),
    ],
)
def test_exit_codes(run, line, expected, words):
    code, text = run(f"-n 2 {line}")
    assert (code, words in text) == (expected, True), text


@pytest.mark.broad
@pytest.mark.parametrize(
    ("name", "expected", "words"),
    [
        pytest.param("mean", 0, "agree", marks=pytest.mark.slow),
        ("total", 1, "2 times"),
        ("absent", 3, "Not checked"),
    ],
)
def test_an_audits_outcome_is_the_exit_code(run, tmp_path, name, expected, words):
    with (tmp_path / "train.py").open("w") as file:
        file.write(TRAIN.replace("dist.destroy", "total, mean = x, x / dist.get_world_size()\n#"))
    code, text = run(f"-n 2 --compare {name} train.py")
    assert (code, words in text) == (expected, True), text


@pytest.mark.broad
def test_each_rank_has_a_hash_seed_of_its_own(run, tmp_path, default_hash_seeds):
    (tmp_path / "train.py").write_text("print('hash', hash('a'))")
    assert len(set(re.findall(r"hash (\S+)", run("-n 3 train.py")[1]))) == 3


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("absent.py", "There is no file absent.py"),
        ("train.py:worker", "has no `worker`"),
        ("train.py:worker(", "Write `rankbook run train.py"),
        ("--ignore hang train.py", "cannot be ignored"),
        ("-n 100000 train.py", "too many"),
    ],
)
def test_what_cannot_run(run, line, words):
    code, text = run(line)
    assert (code, words in text) == (2, True), text


@pytest.mark.broad
def test_advice_names_the_command_that_was_typed(run, tmp_path):
    code = "import torch\ndef worker(rank, size): 'init_process_group'\n"
    (tmp_path / "train.py").write_text(f"{code}torch.multiprocessing.spawn(worker, (2,), 2)")
    code, text = run("-n 1 train.py")
    assert (code, "rankbook run train.py:worker" in text) == (1, True), text


def test_run_script(labs, tmp_path):
    lab, path = labs(2), tmp_path / "my train.py"
    path.write_text(TRAIN)
    result = lab.run_script(path, "it's", 0.5, Path("a b"), "", timeline=True)
    assert result.stdout[1] == "given " + str(["it's", "0.5", "a b", ""]) + "\n"
    with pytest.raises(rankbook.CellError, match="Hang at"):
        lab.run_script(str(path), "skip")
    assert lab.run_script(path, "skip", check=False).findings[0].line == 12
    path.write_text("import sys\ndef worker(rank, size):\n    print(rank, size, sys.argv[1:])\n")
    assert lab.run_script(f"{path}:worker", "-x").stdout[1] == "1 2 ['-x']\n"
    assert lab.run_script(f"{path}:worker(rank, 'a:b')").stdout[0] == "0 a:b []\n"
    with pytest.raises(TypeError, match="by itself"):
        lab.run_script(path, ["--lr", "0.1"])


def shell(folder, command):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        command,
        shell=True,
        cwd=folder,
        env=os.environ | {"PATH": path},
        capture_output=True,
        check=False,
    )
    return done.returncode, (done.stdout + done.stderr).decode()


@pytest.mark.slow
@pytest.mark.parametrize("faulty", [False, True])
def test_the_manuals_fixture_and_ci_job(tmp_path, faulty):
    (tmp_path / "train.py").write_text(TRAIN.replace('"skip" in sys.argv', str(faulty)))
    (tmp_path / "test_train.py").write_text(re.search(r"```py\n(.*?)```", PAGE, re.DOTALL)[1])
    code, text = shell(tmp_path, "pytest -p no:cacheprovider")
    assert (code, "Hang at" in text) == (faulty, faulty), text
    job = re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1]
    code, text = shell(tmp_path, re.search(r"run: (rankbook .*)", job)[1])
    assert code == faulty, text
    assert (tmp_path / re.search(r"path: (\S+)", job)[1]).exists()
