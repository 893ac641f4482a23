"""A confined process sees what a plain one does, and leaves the real files as they were."""

import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from helpers import eventually, files_in

from rankbook._confine import system
from rankbook._confine.sandbox import NoConfinementError, Sandbox

pytestmark = pytest.mark.broad

ENTER = "from rankbook._confine import sandbox; sandbox.enter()\n"
PROGRAM = """
import glob, json, os, shutil, sqlite3, sys, tempfile
from pathlib import Path
top = sys.argv[1]
def tree(): return sorted((f, sorted(d), sorted(n)) for f, d, n in os.walk(top))
def sql(p):
    with sqlite3.connect(p + ".db") as db:
        db.execute("create table if not exists t(x)"); db.execute("insert into t values (1)")
        return db.execute("select count(*) from t").fetchall()
def add(p, mode):
    with open(p, mode) as file: file.write("more")
def atomic(p):
    with tempfile.NamedTemporaryFile("w", dir=os.path.dirname(p), delete=False) as f: f.write("new")
    os.replace(f.name, p) if not os.path.isdir(p) else os.remove(f.name)
said = []
for line in json.load(sys.stdin):
    try: said.append(repr(eval(line)))
    except (OSError, sqlite3.Error) as error: said.append(type(error).__name__)
said += [repr(tree())] + [p.read_text() for p in sorted(Path(top).rglob("*.txt")) if p.is_file()]
print(json.dumps([text.replace(top, "") for text in said]))
"""
NAMES = ["a.txt", "new.txt", "sub", "sub/b.txt", "sub/deep", "sub/deep/c.txt", "made", "made/d.txt"]
NAMES += ["relative.txt", "absolute.txt", "linked/b.txt", "sub/../a.txt"]
CALLS = [
    *(f"add({{}}, {mode!r})" for mode in ("w", "a", "r+", "x")),
    *(f"os.{name}({{}})" for name in ("remove", "mkdir", "rmdir", "readlink")),
    *(f"os.path.{name}({{}})" for name in ("isfile", "isdir", "islink")),
    *(f"os.{name}({{}}, {{}})" for name in ("rename", "replace")),
    *("Path({}).read_text()", "Path({}).touch()", "sorted(os.listdir({}))", "os.truncate({}, 2)"),
    *("shutil.rmtree({})", "bool(shutil.copy2({}, {}))", "os.makedirs({}, exist_ok=True)"),
    *("sql({})", "atomic({})", "sorted(glob.glob({} + '/*'))", "tree()"),
]


def fill(top):
    (top / "sub/deep").mkdir(parents=True)
    for name in ("a.txt", "sub/b.txt", "sub/deep/c.txt"):
        (top / name).write_text(name)
    (top / "relative.txt").symlink_to("sub/b.txt")
    (top / "absolute.txt").symlink_to(top / "sub/deep/c.txt")
    (top / "linked").symlink_to("sub")
    return top


@pytest.fixture
def sandbox():
    made = Sandbox("a test")
    yield made
    made.remove()


def python(code, *arguments, sandbox=None, **options):
    env = sandbox.environment(os.environ) if sandbox else None
    command = [sys.executable, "-c", ENTER + code, *arguments]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("seed", range(8))
def test_random_file_calls_do_what_they_would_and_change_nothing(tmp_path, sandbox, seed):
    chance, lines = random.Random(seed), []
    for call in chance.choices(CALLS, k=60):
        # Half of the paths are relative to the working directory.
        paths = [
            chance.choice(["'./", "top + '/"]) + f"{name}'" for name in chance.sample(NAMES, 2)
        ]
        lines.append(call.format(*paths))
    plain, kept = fill(tmp_path / "plain"), fill(tmp_path / "kept")
    before, given = files_in(kept), json.dumps(lines)
    sandbox.reset()
    if seed % 2:
        sandbox.view.copy_ahead(str(kept))
    program = f"import os, sys; os.chdir(sys.argv[1])\n{PROGRAM}"
    expected = json.loads(python(program, plain, input=given))
    found = json.loads(python(program, kept, input=given, sandbox=sandbox))
    assert [*zip(lines, found, strict=False)] == [*zip(lines, expected, strict=False)]
    assert found == expected
    assert files_in(kept) == before


def test_a_reset_brings_back_what_another_view_shows(tmp_path, sandbox):
    top, source = fill(tmp_path / "top"), Sandbox("a test")
    source.view.copy_ahead(str(top))
    change = "echo 1 >> a.txt; rm -r sub linked; mkdir new linked; echo > sub; mkfifo new/pipe"
    show = "ls . linked/ sub; cat a.txt absolute.txt relative.txt"
    code = f"import os; os.chdir({str(top)!r}); os.system({show!r}); os.system({change!r})"
    seen = []
    for _ in range(2):
        sandbox.reset(source.view)
        seen.append(python(code, sandbox=sandbox))
    source.remove()
    assert seen == [subprocess.check_output(show, shell=True, cwd=top, text=True)] * 2


def test_the_system_refuses_what_is_not_redirected(tmp_path, sandbox):
    before = files_in(top := fill(tmp_path / "top"))
    commands = "echo >> a.txt; : > a.txt; truncate -s 0 a.txt; rm a.txt; mv sub moved; mkdir new; "
    commands += "chmod 0 a.txt; touch a.txt; echo > absolute.txt; ln a.txt $TMPDIR/hard; "
    commands += "echo >> $TMPDIR/hard; ln -s $PWD/a.txt $TMPDIR/soft; echo > $TMPDIR/soft"
    python(f"import os; os.system({commands!r})", sandbox=sandbox, cwd=top)
    assert files_in(top) == before


def test_a_shell_can_write_in_the_working_directory(tmp_path, sandbox):
    before = files_in(top := fill(tmp_path / "top"))
    sandbox.view.copy_ahead(str(top))
    shell = "echo 1 >> sub/deep/c.txt && mkdir out && cat absolute.txt > out/x"
    shell += " && cat out/x ../top/a.txt"
    code = f"import os; os.chdir({str(top)!r}); assert not os.system({shell!r})"
    assert python(code, sandbox=sandbox) == "sub/deep/c.txt1\na.txt"
    assert files_in(top) == before


def test_no_server_is_reached_unless_the_user_allows_it(sandbox, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        connect = f"import socket; socket.create_connection({server.getsockname()})"
        code = f"""
import subprocess, sys, pytest
with pytest.raises(PermissionError, match="RANKBOOK_NETWORK"): exec({connect!r})
if {system._landlock_version() >= 4}: assert subprocess.call([sys.executable, "-c", {connect!r}])
with socket.create_server(("127.0.0.1", 0)) as own: socket.create_connection(own.getsockname())"""
        python(code, sandbox=sandbox)
        with pytest.raises(BlockingIOError):
            server.accept()
        monkeypatch.setenv("RANKBOOK_NETWORK", " Yes")
        code = f"{connect}; import os; print(os.environ['WANDB_MODE'])"
        assert python(code, sandbox=sandbox) == "disabled\n"
        server.accept()[0].close()


def with_few_ports(code):
    """Runs it in a network namespace where its `servers` have most of the ports to be had."""
    if system._landlock_version() < 4 or not shutil.which("ip"):
        pytest.skip("needs Linux 6.7 and iproute2")
    if subprocess.run(["unshare", "-rn", "true"], check=False).returncode:
        pytest.skip("needs a network namespace")
    code = f"servers = [socket.create_server(('127.0.0.1', 0)) for _ in range(150)]{code}"
    code = f"import socket\n{code}"
    ports = "ip link set lo up && echo 40000 40799 > /proc/sys/net/ipv4/ip_local_port_range"
    command = ["unshare", "-rn", "sh", "-c", f'{ports} && exec "$@"', "sh", sys.executable, "-c"]
    done = subprocess.run([*command, code], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_run_does_not_listen_on_a_refused_port_whose_server_has_ended(sandbox):
    code = f"""
import os; os.environ.update({sandbox.environment({})!r})
{ENTER}
import torch.distributed as dist
for server in servers: server.close()
for _ in range(20):
    with socket.create_server(("127.0.0.1", 0)) as own:
        socket.create_connection(own.getsockname()).close()
    store = dist.TCPStore("127.0.0.1", 0, None, True, wait_for_workers=False)
    socket.create_connection(("127.0.0.1", store.port)).close()
    del store
print("connected")"""
    assert with_few_ports(code) == "connected\n"


@pytest.mark.parametrize("watch", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_ranks_do_not_listen_on_a_refused_port_whose_server_has_ended(sandbox, watch):
    code = f"""
import rankbook
with rankbook.Lab(2, device="cpu", watch={watch}, env={sandbox.environment({})!r}) as lab:
    for server in servers: server.close()
    print("groups:", lab.run("for _ in range(8): dist.barrier(dist.new_group())", timeout=60).ok)
    lab.restart()
    print("restarted:", lab.run("dist.barrier()").ok)"""
    assert "groups: True\nrestarted: True" in with_few_ports(code)


@pytest.mark.slow
def test_a_report_is_verified_though_servers_end_as_its_script_starts():
    script = """
import os, signal, torch.distributed as dist
os.kill(int(os.environ["OWNER"]), signal.SIGUSR1)
dist.init_process_group("gloo")
for _ in range(8): dist.barrier(dist.new_group())
dist.destroy_process_group()"""
    code = f"""
import os, signal
from rankbook._features.report.verify import verify
os.environ["OWNER"] = str(os.getpid())
signal.signal(signal.SIGUSR1, lambda *_: [server.close() for server in servers])
print(*verify({script!r}, "bug.py", 2, 100))"""
    assert with_few_ports(code).startswith("exited with code 0")


@pytest.mark.skipif(system._landlock_version() < 9, reason="needs Linux 7.1")
def test_no_server_is_reached_through_a_socket_file(tmp_path, sandbox, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.create_server("db", family=socket.AF_UNIX):
        code = "import socket; print(socket.socket(socket.AF_UNIX).connect_ex('db'))"
        assert [python(code), python(code, sandbox=sandbox)] == ["0\n", "13\n"]


def test_without_confinement_it_takes_one_variable(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "available", lambda: False)
    with pytest.raises(NoConfinementError, match=r"could overwrite .* RANKBOOK_UNCONFINED=1"):
        Sandbox("a test")
    monkeypatch.setenv("RANKBOOK_UNCONFINED", "1")
    python(f"open({str(tmp_path / 'x')!r}, 'w').close()", sandbox=Sandbox("a test"))
    assert not (tmp_path / "x").exists()


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGKILL])
def test_the_folder_is_removed_when_its_owner_is_killed(sent):
    code = """
import os, time
from rankbook._confine.sandbox import Sandbox
sandbox = Sandbox("a test")
if not os.fork(): time.sleep(600)
print(sandbox.folder, flush=True); time.sleep(600)"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) as owner:
        folder = Path(owner.stdout.readline().strip())
        child = max(psutil.Process(owner.pid).children(), key=lambda each: "python" in each.name())
        assert folder.is_dir()
        owner.send_signal(sent)
    try:
        eventually(lambda: not folder.exists())
    finally:
        child.kill()
        shutil.rmtree(folder, ignore_errors=True)
