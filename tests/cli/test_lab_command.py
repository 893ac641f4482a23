import json
import os
import subprocess
import sys
import time
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest

from rankbook._cli import main

LESSONS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))


def test_copies_what_is_missing_and_keeps_edits(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["lab", "--copy-only"]) == 0
    copied = {file.name for file in (tmp_path / "rankbook-lessons").iterdir()}
    assert copied >= {"README.md", *(lesson.name for lesson in LESSONS)}
    edited, deleted, *_ = (tmp_path / "rankbook-lessons" / lesson.name for lesson in LESSONS)
    edited.write_text("my notes")
    deleted.unlink()
    capsys.readouterr()
    assert main(["lab", "--copy-only"]) == 0
    assert edited.read_text() == "my notes"
    assert deleted.read_bytes() == LESSONS[1].read_bytes()
    assert "Copied 1 file" in capsys.readouterr().out


def test_a_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "taken").touch()
    with pytest.raises(SystemExit, match=r"Cannot copy the lessons to .*taken: File exists"):
        main(["lab", str(tmp_path / "taken")])


@pytest.mark.slow
@pytest.mark.broad
def test_serves_the_first_lesson_with_this_python(tmp_path):
    other = tmp_path / "data" / "kernels" / "python3"
    other.mkdir(parents=True)
    spec = {"argv": ["another-python"], "display_name": "Another", "language": "python"}
    (other / "kernel.json").write_text(json.dumps(spec))
    env = os.environ | {
        "JUPYTER_CONFIG_DIR": str(tmp_path / "config"),
        "JUPYTER_DATA_DIR": str(tmp_path / "data"),
        "JUPYTER_RUNTIME_DIR": str(tmp_path),
        "JUPYTER_PREFER_ENV_PATH": "0",
    }
    command = [sys.executable, "-m", "rankbook", "lab", "my course", "--no-browser", "--port=0"]
    log = tmp_path / "log"
    with log.open("w") as stream:
        server = subprocess.Popen(command, cwd=tmp_path, env=env, stdout=stream, stderr=stream)
    try:
        # The server logs its address a moment before it listens there.
        sockets = psutil.Process(server.pid).net_connections
        while "is running at" not in log.read_text() or "LISTEN" not in [
            s.status for s in sockets()
        ]:
            assert server.poll() is None, log.read_text()
            time.sleep(0.1)
        info = json.loads((tmp_path / f"jpserver-{server.pid}.json").read_text())

        def get(path):
            return build_opener(ProxyHandler({})).open(f"{info['url']}{path}?token={info['token']}")

        assert f"/lab/tree/{LESSONS[0].name}" in get("").url
        assert json.load(get(f"api/contents/{LESSONS[0].name}"))["type"] == "notebook"
        kernel = json.load(get("api/kernelspecs"))["kernelspecs"]["python3"]
        assert kernel["spec"]["display_name"] != "Another"
    finally:
        server.terminate()
        server.wait()
