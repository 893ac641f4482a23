"""Stand-ins for hardware that is absent. A lab's ranks get one through `preload`.

queued        NCCL's ways on the CPU: see backend.cpp, and device.h for its streams
rewritten     the same as torch 2.16 runs NCCL: one communicator a group, and always a work
unabortable   queued with no abort(), as XCCL is
direct        that again, with the methods that torch_npu calls on HCCL's backend itself
uncuttable    gloo whose closed sockets wake nobody, as on a Mac
"""

import contextlib
import dataclasses
import fcntl
import hashlib
import os
import shutil
import subprocess
import sysconfig
from importlib import metadata
from pathlib import Path
from unittest import mock

import pytest

from rankbook._core.devices import BACKENDS, DEVICE_TYPES

HERE = Path(__file__).parent
COMPILER = os.environ.get("CXX", "c++")
ROWS = {"queued": "nccl", "rewritten": "nccl", "unabortable": "xccl", "direct": "hccl"}
# Rank 0 has more calls open than a pool has streams, and they all wait for its message to rank 1.
OVERLAPPED = """
x, note = [torch.ones(1) for _ in range(40)], torch.zeros(1)
dist.all_reduce(note)  # A first call blocks the host.
if rank: dist.recv(note, 0); note.item()
works = [dist.all_reduce(t, async_op=True) for t in x]
if not rank: dist.send(note, 1)
for work in works: work.wait()
assert torch.cat(x).tolist() == [2] * 40
"""


def add_rows():
    """The kit knows a stand-in only by a copy of the real backend's row."""
    for name, real in ROWS.items():
        BACKENDS[name] = dataclasses.replace(BACKENDS[real], name=name)
    BACKENDS["rewritten"] = dataclasses.replace(
        BACKENDS["rewritten"], one_communicator=("Backend",)
    )
    DEVICE_TYPES["cpu"] = dataclasses.replace(
        DEVICE_TYPES["cpu"], backends=("gloo", *ROWS), graph="Graph"
    )


@contextlib.contextmanager
def rows():
    with mock.patch.dict(BACKENDS), mock.patch.dict(DEVICE_TYPES):
        add_rows()
        yield


def arguments(mode):
    """What `rankbook.start` needs for a mode, once the rows have been added."""
    if mode in ROWS:
        if not shutil.which(COMPILER):
            reason = f"the {mode} stand-in needs a C++ compiler, and there is no {COMPILER}"
            (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
        build()
        return {"device": "cpu", "backend": mode, "preload": ["stand_ins.queued"]}
    if mode == "uncuttable":
        return {"device": "cpu", "preload": ["stand_ins.uncuttable"]}
    return {"device": "cpu" if mode == "gloo" else None, "backend": mode, "preload": []}


def build():
    """The compiled module, which is kept until its source, torch or Python changes."""
    torch = metadata.distribution("torch")
    root = Path(torch.locate_file("torch"))
    sources = b"".join(path.read_bytes() for path in sorted(HERE.glob("*.[ch]*")))
    digest = hashlib.sha256(sources + f"{torch.version} {root}".encode()).hexdigest()[:16]
    module = HERE.parents[1] / "build" / f"queued-{digest}" / "queued_native.so"
    module.parent.mkdir(parents=True, exist_ok=True)
    with module.with_suffix(".lock").open("w") as lock:
        # Another test process may be compiling it.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if module.exists():
            return module
        draft = module.with_suffix(".draft")
        includes = root / "include", root / "include/torch/csrc/api/include"
        command = [COMPILER, "-std=c++20", "-shared", "-fPIC", "-w", HERE / "backend.cpp"]
        command += [f"-I{folder}" for folder in (*includes, sysconfig.get_path("include"))]
        command += [f"-L{root / 'lib'}", "-ltorch_python", "-ltorch_cpu", "-lc10", "-o", draft]
        subprocess.run(command, check=True)
        draft.rename(module)
    return module
