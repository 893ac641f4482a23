"""Two hosts in network namespaces of their own, joined by hand and through a real sshd."""

import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from queue import Queue

import psutil
import pytest
from helpers import Kernel, alive, assert_healthy, eventually
from ipyparallel.cluster.launcher import SlurmEngineSetLauncher
from namespaces import FIRST, SECOND

import rankbook
from rankbook._cluster import join_server
from rankbook._cluster.settings import Settings

pytestmark = pytest.mark.broad

ALL_REDUCE = "%px x = torch.tensor(rank + 1); dist.all_reduce(x); x.item()"
# The second host's clock is an hour ahead.
SKEW = "import time\n_time = time.time\ntime.time = lambda: _time() + 3600\n"


@pytest.fixture
def kernel(hosts, tmp_path):
    kernel = Kernel(tmp_path, prefix=hosts[0])
    yield kernel
    kernel.close()


@pytest.fixture
def join(hosts, tmp_path):
    started = []
    (tmp_path / "skew").mkdir()
    (tmp_path / "skew" / "sitecustomize.py").write_text(SKEW)

    def run(key, address):
        env = os.environ | {join_server.KEY_VARIABLE: key, "PYTHONPATH": str(tmp_path / "skew")}
        command = [*hosts[1], sys.executable, "-m", "rankbook", "join", address]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        started.append(subprocess.Popen(command, env=env, text=True, **pipes))
        return started[-1]

    yield run
    for process in started:
        process.kill()
        process.wait()
        process.stdout.close()


def while_waiting(kernel, code, act):
    """Run a cell, and `act` with the key and the address once it prints the join command."""
    commands = Queue()

    def watch(text):
        if found := re.search(r"RANKBOOK_KEY=(\w+) rankbook join (\S+)", text):
            commands.put(found.groups())

    with ThreadPoolExecutor(1) as pool:
        acting = pool.submit(lambda: act(*commands.get(timeout=120)))
        text = kernel.ok(code, watch=watch)
    assert "RANKBOOK_KEY" not in text
    return text, acting.result()


def test_joining_hanging_and_vanishing(hosts, kernel, join, tmp_path):
    def first_with_a_wrong_key(key, address):
        assert address.startswith(FIRST)
        wrong = join(secrets.token_hex(32), address)
        refusal = wrong.communicate()[0], wrong.returncode
        return refusal, join(key, address)

    start = "import rankbook; lab = rankbook.start(4, machines=2, device='cpu')"
    _, ((refusal, code), guest) = while_waiting(kernel, start, first_with_a_wrong_key)
    assert (code, "refused the key" in refusal) == (1, True)
    assert kernel.ok("bool(lab.client.curve_serverkey), lab.client.ids") == "(True, [0, 1, 2, 3])\n"
    assert kernel.ok(ALL_REDUCE) == "[ranks 0–3] 10\n"
    assert kernel.ok("lab['local_rank']") == "[0, 1, 0, 1]\n"
    local = "%px y = torch.tensor(rank); dist.all_reduce(y, group=local_group); y.item()"
    assert kernel.ok(local) == "[ranks 0, 1] 1\n[ranks 2, 3] 5\n"
    ends = (
        "ends = [call.end for call in lab.run('dist.barrier()').calls]; max(ends) - min(ends) < 60"
    )
    assert kernel.ok(ends) == "True\n"

    assert "rank 3 " in kernel.error("%px if rank != 3: dist.barrier()")
    assert "Crash of rank 2: killed by SIGABRT" in kernel.error(
        "%px import os; rank == 2 and os.abort()"
    )
    assert kernel.ok(local) == "[ranks 0, 1] 1\n[ranks 2, 3] 5\n"
    kernel.ok("lab.report('bug.ipynb')")
    assert FIRST not in (tmp_path / "bug.ipynb").read_text()

    # A host that loses power closes no connection.
    theirs = psutil.Process(guest.pid).children(recursive=True)
    subprocess.run([*hosts[1], "ip", "link", "set", "wire", "down"], check=True)
    guest.send_signal(signal.SIGKILL)
    eventually(lambda: not alive(theirs))
    assert re.search("Crash of ranks 2, 3: the machine .* no longer", kernel.error(ALL_REDUCE))
    assert kernel.ok("%px -t 0 y.item()") == "[rank 0] 1\n"

    subprocess.run([*hosts[1], "ip", "link", "set", "wire", "up"], check=True)
    text, guest = while_waiting(kernel, ALL_REDUCE, join)
    assert text.endswith("[ranks 0–3] 10\n")
    theirs = psutil.Process(guest.pid).children(recursive=True)
    kernel.process.kill()
    assert "The lab has ended" in guest.communicate(timeout=60)[0]
    eventually(lambda: not alive(theirs))


@pytest.mark.slow
def test_ranks_that_cannot_reach_the_notebook_exit(hosts, kernel, join):
    start = "import rankbook; lab = rankbook.start(2, machines=2, address='wire')"
    _, guest = while_waiting(kernel, start, join)
    theirs = psutil.Process(guest.pid).children(recursive=True)
    subprocess.run([*hosts[0], "ip", "link", "set", "wire", "down"], check=True)
    try:
        guest.wait(3 * join_server.GRACE)
    finally:
        subprocess.run([*hosts[0], "ip", "link", "set", "wire", "up"], check=True)
    eventually(lambda: not alive(theirs))


@pytest.fixture
def ssh_options(hosts, tmp_path):
    sshd = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
    if sshd is None:
        pytest.skip("there is no sshd")
    key = tmp_path / "key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    os.makedirs("/run/sshd", exist_ok=True)  # noqa: PTH103
    settings = f"ListenAddress={SECOND} AuthorizedKeysFile={key}.pub StrictModes=no PidFile=none"
    options = [f"-o{setting}" for setting in settings.split()]
    command = [*hosts[1], sshd, "-De", "-f", os.devnull, "-h", key, *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert "listening" in server.stderr.readline()
        yield ["-i", str(key), "-oStrictHostKeyChecking=no", f"-oUserKnownHostsFile={os.devnull}"]
        server.terminate()


@pytest.mark.slow
def test_an_ssh_launcher(kernel, ssh_options, tmp_path):
    kernel.ok(
        f"""
        import rankbook
        from ipyparallel.cluster.launcher import SSHEngineSetLauncher
        launcher = SSHEngineSetLauncher(
            engines={{"{SECOND}": 1}},
            ssh_args={ssh_options},
            remote_python="{sys.executable}",
            remote_profile_dir="{tmp_path}/profile",
        )
        lab = rankbook.start(2, machines=2, launcher=launcher, device="cpu")
        """
    )
    assert kernel.ok(ALL_REDUCE) == "[ranks 0, 1] 3\n"
    assert "Hang at" in kernel.error("%px if rank: dist.barrier()")
    remote = psutil.Process(int(kernel.ok("lab['__import__(\"os\").getpid()'][1]")))
    assert remote not in kernel.process.children(recursive=True)
    kernel.ok("lab.stop()")
    eventually(lambda: not alive([remote]))


@pytest.mark.parametrize(
    ("part", "answer"), [("torch", "number"), ("rankbook", "refused"), ("Python", "refused")]
)
def test_differing_versions_are_named(part, answer, monkeypatch):
    entrance = join_server.JoinServer(
        "127.0.0.1", Settings(2, None, None, 0, {}, True, (), (), machines=2)
    )
    sent = []
    monkeypatch.setattr(entrance, "_send", lambda _, message: sent.append(message))
    theirs = join_server.about("lo")
    theirs["versions"][part] = "0.0"
    entrance._admit(join_server.Guest(b"", theirs))
    entrance.close()
    assert answer in sent[0]
    assert f"has {part} 0.0" in entrance.notes[0]
    assert f"has {part} 0.0" in str(sent[0])


def test_a_slurm_launcher_with_stand_in_commands(tmp_path, monkeypatch):
    commands = {
        "sbatch": f'sh "$1" > {tmp_path}/out 2>&1 &\necho "Submitted batch job 7"',
        "srun": 'exec "$@"',
        "scancel": f'echo "$1" > {tmp_path}/cancelled',
    }
    for name, body in commands.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o700)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    # Its constructor makes a folder for logs in the working directory.
    monkeypatch.chdir(tmp_path)
    launcher = SlurmEngineSetLauncher(work_dir=str(tmp_path))
    with rankbook.Lab(2, machines=2, address="127.0.0.1", launcher=launcher, device="cpu") as lab:
        assert_healthy(lab)
    assert (tmp_path / "cancelled").read_text() == "7\n"
    eventually(lambda: "The lab has ended" in (tmp_path / "out").read_text())
