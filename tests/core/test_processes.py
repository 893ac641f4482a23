"""A tree of processes ends whole, and its folder goes, however its owner ends."""

import os
import subprocess

import psutil
import pytest
from helpers import alive, eventually

from rankbook._core.processes import python_command

OWNER = """\
import os, pathlib, subprocess
from rankbook._core.processes import ProcessTree
shell = "trap '' TERM; echo said >&2; sleep 600 & echo $$ $!; wait"
folder = pathlib.Path(sys.argv[1])
tree = ProcessTree(["/bin/sh", "-c", shell], grace=0.1, folder=folder, stdout=subprocess.PIPE)
pids = tree.process.stdout.readline().decode()
if os.fork() == 0:
    tree.stop()
    print(pids, end="", flush=True)
    sys.stdin.read()
    os._exit(0)
os.read(int(sys.argv[2]), 1)
print(tree.stop(), end="")
"""


@pytest.mark.parametrize("killed", [False, True])
def test_nothing_is_left_even_while_a_fork_of_the_owner_lives(tmp_path, killed):
    (folder := tmp_path / "a folder").mkdir()
    go, send_go = os.pipe()
    command = [*python_command(f"exec({OWNER!r})"), folder, str(go)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, pass_fds=[go], **pipes) as owner:
        tree = [psutil.Process(int(pid)) for pid in owner.stdout.readline().split()]
        assert (len(alive(tree)), folder.exists()) == (2, True)
        if killed:
            owner.kill()
            owner.wait()
        os.close(send_go)
        os.close(go)
        eventually(lambda: not alive(tree) and not folder.exists())
        assert owner.communicate()[0] == ("" if killed else "said\n")
