"""A job does under `rankbook record` what it does without."""

import py_compile
import stat
import subprocess
import sys

import pytest
from jobs import Job, script

from rankbook import read_recording

pytestmark = pytest.mark.broad
ABOUT_ITSELF = """
import atexit, sys
import secrets
def plain(value):
    return value if isinstance(value, str | dict | None) else type(value)
print({name: plain(value) for name, value in sorted(globals().items()) if name[:2] == "__"})
print(sys.argv, sys.orig_argv[1:], sys.path, secrets.__file__)
atexit.register(lambda: print(sys.modules["__main__"].plain.__name__))
"""


def both(folder, *words, options=()):
    def run(*before):
        command = [sys.executable, *options, *before, *words]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        return done.returncode, done.stdout, done.stderr

    return run("-m", "rankbook", "record", "--to", "logs"), run()


@pytest.mark.parametrize(
    "words",
    [
        "app/train.py -- --to x -m --",
        "./app/../app/train.py -h",
        "link.py",
        "app/train.pyc",
        "app --help",
        "-m app.train -- 1",
        "-m app",
        "-P app/train.py",
        "-P app",
    ],
)
def test_what_a_script_sees_of_itself(tmp_path, words):
    (app := tmp_path / "app").mkdir()
    for name in ("train.py", "__main__.py"):
        (app / name).write_text(ABOUT_ITSELF)
    (app / "secrets.py").touch()
    (tmp_path / "link.py").symlink_to(app / "train.py")
    py_compile.compile(app / "train.py", app / "train.pyc")
    recorded, plain = both(
        tmp_path, *words.removeprefix("-P").split(), options=["-P"] * ("-P" in words)
    )
    assert recorded == plain
    assert plain[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "code", ["raise SystemExit(3)", "raise OSError(5, 'disk')", "raise KeyboardInterrupt", "def"]
)
def test_how_a_script_ends(tmp_path, code):
    (tmp_path / "train.py").write_text(f"{code}\n")
    recorded, plain = both(tmp_path, "train.py")
    assert recorded == plain
    assert plain[0]


# A process of its own looks, since the job itself is not shown its recording.
ON_DISK = """
import pathlib, shutil, subprocess
def on_disk():
    while subprocess.run("ls out/logs/rank-0* out/logs/rank-1*", shell=True, capture_output=True).returncode:
        time.sleep(0.05)
    dist.barrier()
"""  # noqa: E501


@pytest.mark.parametrize(
    "code",
    [
        "os.makedirs('out/logs')",
        "os.mkdir('out'); pathlib.Path('out/logs').mkdir()",
        "assert not (os.path.exists('out') or pathlib.Path('out/logs').is_dir())",
        "os.makedirs('out/logs', exist_ok=True); assert os.listdir('out/logs') == []",
        "os.makedirs('out/logs'); shutil.rmtree('out'); os.makedirs('out/logs')",
        "os.makedirs('out/logs'); os.rename('out', 'old')",
        "os.mkdir('new'); os.symlink('new', 'out')",
        "os.system('rm -r out')",
    ],
)
def test_a_job_may_make_check_and_delete_the_folder(tmp_path, code):
    text = f"{ON_DISK}on_disk()\nif rank == 0:\n    {code}\ndist.barrier()\non_disk()\n"
    with Job(tmp_path, script(text), to="out/logs") as job:
        assert (job.wait(), job.printed()) == (0, "")
    recording = read_recording(job.logs)
    assert (recording.outcome, len(recording.calls)) == ("ok", 8), recording


def test_a_folder_that_is_deleted_last_of_all_is_written_again(tmp_path):
    text = f"{ON_DISK}on_disk()\nif rank == 0:\n    os.system('rm -r out')\ndist.barrier()\n"
    with Job(tmp_path, script(text), to="out/logs") as job:
        assert job.wait() == 0, job.printed()
    assert read_recording(job.logs).ok


def test_a_second_mkdir_fails_as_it_would(tmp_path):
    with Job(tmp_path, script("os.mkdir('logs')\nos.mkdir('logs')"), 1) as job:
        assert job.wait() == 1
    (finding,) = read_recording(job.logs).findings
    assert (finding.line, "FileExistsError" in finding.message) == (3, True)


@pytest.mark.parametrize("made", [False, True])
def test_only_the_owner_can_read_a_recording(tmp_path, made):
    code = f"os.umask(0o022); os.mkdir('other'); dist.barrier(); {made} and os.makedirs('logs')"
    with Job(tmp_path, script(code), 1) as job:
        assert job.wait() == 0, job.printed()
    assert [stat.S_IMODE(path.stat().st_mode) for path in job.logs.iterdir()] == [0o600]
    assert job.logs.stat().st_mode & 0o777 == (0o755 if made else 0o700)
