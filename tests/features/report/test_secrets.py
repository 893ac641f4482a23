"""Which environment variables a report includes. Every secret here is made up."""

import base64
import os
from pathlib import Path

import pytest

import rankbook
from rankbook._cli import main
from rankbook._features.report import environment
from rankbook._features.report.replay.program import read
from rankbook._scrub import variables

MARK = "plum"
SECRETS = {
    "DB_PASSWORD": MARK,
    "ADMIN_PASSWORD": f"${MARK}X7",
    "STORE_SECRET_KEY": f"/{MARK}X7",
    "SMTP_PASS": f"a'{MARK}\"<b>\\",
    "CHAT_WEBHOOK_URL": f"https://chat.example.com/in/{MARK}",
    "NCCL_AUTH_TOKEN": f"{MARK}stone",
    "UNASSUMING": f"{MARK}cake",
    "TWO_LINES": f"first-{MARK}\nsecond-{MARK}",
    "DOOR_PIN": "48151",
}
HARMLESS = {"NCCL_DEBUG": "WARN", "USE_FLASH": "true", "STEPS": "12", "LR": "3e-4"}
PIXEL = "iVBORw0KGgo="


@pytest.fixture(scope="module")
def running():
    env = SECRETS | HARMLESS | {"DATASET": "tiny-stories"}
    with rankbook.Lab(2, device="cpu", env=env) as lab:
        yield lab


@pytest.fixture
def lab(running, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    running.restart()
    return running


def written(stem="bug"):
    files = list(Path().glob(f"{stem}.*"))
    assert len(files) == 3
    return "".join(file.read_text() for file in files)


@pytest.mark.parametrize(
    ("name", "value", "included"),
    [
        ("PYTHONHASHSEED", "random", True),
        ("PYTHONHASHSEED", "4294967295", True),
        ("NCCL_SOCKET_IFNAME", "eth0", True),
        ("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True", True),
        ("CUDA_VISIBLE_DEVICES", "0,1", True),
        ("TOKENIZERS_PARALLELISM", "False", True),
        ("MAX_TOKENS", "4096", True),
        ("TORCH_HUB_TOKEN", MARK, False),
        ("TORCH_MIRROR", f"https://example.com/{MARK}", False),
        ("DB_PASSWORD", "1234", False),
        ("ACCOUNT", "123456789", False),
        ("ANYTHING", MARK, False),
    ],
)
def test_what_counts_as_harmless(name, value, included):
    assert variables.is_harmless(name, value) == included


def test_no_secret_reaches_a_file_however_the_code_prints_it(lab):
    lab.run(f"""
import json, os, urllib.parse
from IPython.display import display
db_password: str = "{MARK}X7X7"
secret = "+{MARK}X7X7"
auth = ("me", "{MARK}X8X8")
url = "https://files.example.com/data?sv=1&sig={MARK}X9X9"
values = [os.environ[name] for name in {list(SECRETS)}]
print(*values, values, json.dumps(values), *map(urllib.parse.quote, values))
display({{"image/png": "{PIXEL}"}}, raw=True)
""")
    lab.run("assert rank == 0, values", check=False)

    summary = lab.report()

    for text in (MARK, "48151", "tiny-stories"):
        assert text not in written() + summary
    program = read(Path("bug.ipynb"))
    assert program.start["env"] == HARMLESS
    assert program.record.withheld == (*SECRETS, "DATASET")
    assert all("UNASSUMING" in file.read_text() for file in Path().glob("bug.*"))
    assert f'"image/png": "{PIXEL}' not in Path("bug.ipynb").read_text()
    assert "Pictures that the code displayed are left out" in summary


def test_a_scripts_arguments(lab):
    Path("train.py").write_text("import sys\nprint(sys.argv[2], sys.argv[4])\n")
    lab.run_script("train.py", "--password", MARK, "--api-key", f"two {MARK}s", "--lr", "0.125")
    lab.report()
    assert MARK not in written()
    assert "--lr 0.125" in written()


@pytest.mark.broad
def test_an_inherited_variable_that_the_code_prints(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("UNASSUMING", f"{MARK}cake")
    monkeypatch.setenv("HUB_TOKEN", token := base64.b32encode(MARK.encode() * 3).decode())
    with rankbook.Lab(1, device="cpu") as lab:
        lab.run("import os\nprint(*os.environ['UNASSUMING'].split(), os.getenv('HUB_' + 'TOKEN'))")
        lab.report()
    assert MARK not in written()
    assert token not in written()


def test_a_value_on_request(lab):
    lab.run("import os\nprint(os.environ['DATASET'])")
    with pytest.raises(ValueError, match="DATA_SET is not among them"):
        lab.report(env=["DATA_SET"])
    lab.report(env="DATASET")
    program = read(Path("bug.ipynb"))
    assert program.start["env"] == HARMLESS | {"DATASET": "tiny-stories"}
    assert program.record.printed["0"] == "tiny-stories\n"
    assert MARK not in written()


@pytest.mark.slow
@pytest.mark.broad
def test_a_replay_says_what_it_lacks_and_takes_it_from_the_shell(lab, monkeypatch, capsys):
    lab.run("import os\nname = os.environ['DATASET']\nprint(name, len(name))")
    lab.report()

    assert main(["replay", "bug.ipynb", "--yes"]) == 2
    said = capsys.readouterr()
    assert "lacks the values of these environment variables: DB_PASSWORD, " in said.out
    assert "It lacks the value of DATASET" in said.err

    monkeypatch.setenv("DATASET", "tiny-stories")
    assert main(["replay", "bug.ipynb", "--yes"]) == 0
    said = capsys.readouterr().out
    assert "taken from this shell: DATASET." in said
    assert "the scrubbed text, which was not checked" in said


@pytest.mark.slow
def test_run_and_shrink_include_only_what_was_asked_for(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text("import os\nx = 1\nraise OSError(os.environ['DATASET'][:4])\n")
    given = ["--env", "DATASET=tiny-stories", "--env", f"UNASSUMING={MARK}"]
    report = ["--report", "bug.ipynb", "--report-env", "DATASET"]
    assert main(["run", "-n", "1", "--device", "cpu", *given, *report, "train.py"]) == 1
    monkeypatch.setenv("UNASSUMING", MARK)
    assert main(["shrink", "bug.ipynb", "--yes", "-o", "small.ipynb"]) == 0
    for stem in ("bug", "small"):
        program = read(Path(f"{stem}.ipynb"))
        assert program.start["env"]["DATASET"] == "tiny-stories"
        assert program.record.withheld == ("UNASSUMING",)
        assert MARK not in written(stem)


def test_a_sandboxs_folders_are_no_facts_about_the_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", "/opt/torch")
    monkeypatch.setenv("RANKBOOK_SANDBOX", str(tmp_path))
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "extensions"))
    facts = environment.look("cpu", thorough=False).facts
    assert facts["TORCH_HOME"] == "/opt/torch"
    assert "TORCH_EXTENSIONS_DIR" not in facts
    assert environment.set_by_sandbox(os.environ) == {"RANKBOOK_SANDBOX", "TORCH_EXTENSIONS_DIR"}
