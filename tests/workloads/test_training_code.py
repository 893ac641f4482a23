"""Real training code gives the same numbers on forked ranks as under torchrun, and no finding."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import rankbook

TRAINING = Path(__file__).parent / "training"
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
LIBRARIES = ["accelerated", "hf_trainer", "lightning_fit"]

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def numbers(text):
    return json.loads(re.search(r"^numbers (.*)", text, re.MULTILINE)[1])


def under_torchrun(script, folder):
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        *("--redirects=1", f"--log-dir={folder}", str(script), str(folder)),
    ]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with subprocess.Popen(command, env=os.environ | OFFLINE | loopback) as torchrun:
        try:
            assert torchrun.wait(600) == 0
        finally:
            # Killed, it would leave its workers behind.
            torchrun.terminate()
    return [numbers(log.read_text()) for log in sorted(folder.rglob("stdout.log"))]


def assert_the_planted_hang_is_found(pxrun, script, folder):
    with pytest.raises(rankbook.CellError) as caught:
        pxrun(f"{script} {folder / 'hung'} hang")
    (finding,) = caught.value.result.findings
    assert (finding.kind, finding.file) == ("hang", str(script))
    assert script.read_text().splitlines()[finding.line - 1].endswith("# The hang.")


@pytest.mark.parametrize("name", ["loader", "compiled", "checkpoint", "functional", *LIBRARIES])
def test_same_numbers_as_under_torchrun(name, pxrun, tmp_path):
    script = TRAINING / f"{name}.py"
    # A cache of its own, so that the forked ranks really compile.
    env = OFFLINE | {"TORCHINDUCTOR_CACHE_DIR": tmp_path / "cache"}
    with rankbook.Lab(2, device="cpu", preload=["torch._dynamo"], env=env) as lab:
        # Running a script again is the usual thing in a notebook, and libraries keep state.
        results = [pxrun(lab, f"{script} {tmp_path / run}") for run in ("first", "again")]
        if name in LIBRARIES:
            assert_the_planted_hang_is_found(lambda line: pxrun(lab, line), script, tmp_path)
            results.append(pxrun(lab, f"{script} {tmp_path / 'mended'}"))
    expected = under_torchrun(script, tmp_path / "torchrun")
    for result in results:
        assert [finding.message for finding in result.findings] == []
        assert [numbers(result.stdout[rank]) for rank in range(2)] == expected
        assert result.calls


def test_accelerate_forgets_the_last_run(pxrun, tmp_path):
    script = tmp_path / "precision.py"
    script.write_text(
        "import sys, accelerate\n"
        "asked = sys.argv[1] if sys.argv[1:] else None\n"
        "print(accelerate.Accelerator(cpu=True, mixed_precision=asked).mixed_precision)"
    )
    with rankbook.Lab(2, device="cpu", env=OFFLINE) as lab:
        runs = [pxrun(lab, f"{script} {asked}") for asked in ("bf16", "", "bf16", "no")]
    assert [result.stdout[1] for result in runs] == ["bf16\n", "no\n"] * 2


@pytest.mark.parametrize("name", LIBRARIES)
def test_an_audit_agrees_with_a_librarys_training(name, tmp_path):
    text = (TRAINING / f"{name}.py").read_text()
    text = re.sub(r" *assert .* == 2\n", "", text).replace("devices=2", "devices=world_size")
    (script := tmp_path / "train.py").write_text(
        f"import os\nworld_size = int(os.environ['WORLD_SIZE'])\n{text}"
    )
    with rankbook.Lab(2, device="cpu", preload=["torch._dynamo"], env=OFFLINE) as lab:
        result = lab.run_script(script, tmp_path / "out", audit=True)
    assert [finding.message for finding in result.findings] == []
    assert "given the ranks' " in result.audit
    assert result.audit_outcome == "match", result.audit
