"""Reads another process's stacks with py-spy."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from typing import NamedTuple

from rankbook._features.recording.format import Json
from rankbook._features.recording.read.journals import is_program

_TIMEOUT = 30


class SpiedFrame(NamedTuple):
    file: str
    line: int
    function: str
    # Each local as py-spy prints it. It reads no globals.
    values: dict[str, str]

    @property
    def user(self) -> bool:
        return self.file.endswith(".py") and is_program(self.file)


Stack = list[SpiedFrame]


class UnreadError(Exception):
    """The process has ended, or has changed while it was being read."""


def threads(pid: int, *, native: bool = False) -> list[Stack]:
    """The main thread's stack and then the others', each with its outermost frame first.

    The process runs on meanwhile, unless `native` frames are asked for.
    """
    how = ["--native"] if native else ["--nonblocking", "--locals"]
    command = [_program(), "dump", "--json", "--full-filenames", *how, "--pid", str(pid)]
    try:
        done = subprocess.run(command, capture_output=True, timeout=_TIMEOUT, check=False)
    except subprocess.TimeoutExpired:
        raise UnreadError(f"py-spy did not answer within {_TIMEOUT} s") from None
    if done.returncode:
        said = done.stderr.decode(errors="replace")
        if any(text in said.lower() for text in ("permission", "not permitted", "requires root")):
            raise forbidden(pid)
        raise UnreadError(said.strip().partition("\n")[0].removeprefix("Error: "))
    found = json.loads(done.stdout)
    found.sort(key=lambda t: (t["os_thread_id"] != pid, t["thread_name"] != "MainThread"))
    return [[_frame(frame) for frame in reversed(thread["frames"])] for thread in found] or [[]]


def _frame(frame: Json) -> SpiedFrame:
    values = {each["name"]: each["repr"] or "" for each in frame["locals"] or ()}
    return SpiedFrame(frame["filename"], frame["line"], frame["name"], values)


def forbidden(pid: int) -> PermissionError:
    command = shlex.join(["sudo", sys.executable, "-m", "rankbook", "explain", "--pid", str(pid)])
    return PermissionError(
        f"The system does not let rankbook read process {pid}: run `{command}`, and in a container "
        "also start that with --cap-add SYS_PTRACE."
    )


def _program() -> str:
    folders = [sysconfig.get_path("scripts"), sysconfig.get_path("scripts", "posix_user")]
    if found := shutil.which("py-spy", path=os.pathsep.join([*folders, *os.get_exec_path()])):
        return found
    raise FileNotFoundError(f"py-spy is missing. Run `{sys.executable} -m pip install py-spy`.")
