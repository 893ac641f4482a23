"""Finds the ranks of a job on this machine, from any one of its processes or its launcher."""

import contextlib
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from rankbook._features.recording.live import spy


class Launcher(NamedTuple):
    """The variables that it gives a rank."""

    rank: str
    world_size: str
    # These are equal on all ranks of a job, and tell it from others.
    job: tuple[str, ...]


_MASTER = ("MASTER_ADDR", "MASTER_PORT")
_TORCHRUN = Launcher("RANK", "WORLD_SIZE", (*_MASTER, "TORCHELASTIC_RUN_ID"))
_LIGHTNING = Launcher("LOCAL_RANK", "WORLD_SIZE", _MASTER)
_OTHERS = (
    Launcher("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", ("PMIX_NAMESPACE",)),
    Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ("SLURM_JOB_ID", "SLURM_STEP_ID")),
    _LIGHTNING,
)
_GONE = psutil.NoSuchProcess, psutil.AccessDenied, OSError


@dataclass
class LiveJob:
    name: str
    world_size: int
    ranks: dict[int, psutil.Process]
    # The ranks that were started on this machine, and are no longer there.
    ended: tuple[int, ...] = ()


def find_job(pid: int) -> LiveJob:
    try:
        given = psutil.Process(pid)
        given.environ()
        family = [given, *given.children(recursive=True)]
    except psutil.AccessDenied:
        raise spy.forbidden(pid) from None
    except (psutil.NoSuchProcess, OverflowError, ValueError):
        raise ProcessLookupError(f"There is no process {pid} on this machine.") from None
    family += _started_by_srun(family)
    family = [process for process in family if _has_torch(process)]
    job = _by_variables(family, _TORCHRUN) or _by_stacks(family)
    for launcher in _OTHERS:
        job = job or _by_variables(family, launcher)
    if not job:
        raise ProcessLookupError(
            f"Process {pid} is no rank of a PyTorch job, and has started none on this machine. "
            "Give the pid of torchrun, of srun or of a rank, on a machine where ranks run."
        )
    return job


def _has_torch(process: psutil.Process) -> bool:
    with contextlib.suppress(*_GONE):
        if process.pid == os.getpid():
            return False
        if sys.platform == "linux":
            return b"libtorch_python" in Path(f"/proc/{process.pid}/maps").read_bytes()
        return "python" in process.name().lower()
    return False


def _variables(process: psutil.Process) -> dict[str, str]:
    """As they were when it started."""
    with contextlib.suppress(*_GONE):
        return process.environ()
    return {}


def _started_by_srun(family: list[psutil.Process]) -> list[psutil.Process]:
    """They are children of Slurm's daemon, and know the port on which their srun listens."""
    pids = set()
    for process in family:
        with contextlib.suppress(*_GONE):
            if process.name() == "srun":
                # srun has a child of its own name.
                pids |= {p.pid for p in (process, process.parent()) if p and p.name() == "srun"}
    sockets = psutil.net_connections("tcp") if pids else []
    ports = {str(s.laddr[1]) for s in sockets if s.pid in pids and s.laddr and not s.raddr}
    others = filter(_has_torch, psutil.process_iter()) if ports else ()
    return [other for other in others if _variables(other).get("SLURM_SRUN_COMM_PORT") in ports]


def _by_variables(family: list[psutil.Process], launcher: Launcher) -> LiveJob | None:
    jobs = _jobs(family, launcher)
    if len(jobs) > 1:
        pids = ", ".join(str(next(iter(job.ranks.values())).pid) for job in jobs.values())
        raise ValueError(f"That process has started {len(jobs)} jobs. Choose a pid of: {pids}.")
    if not jobs:
        return None
    ((name, job),) = jobs.items()
    if len(job.ranks) < job.world_size:
        job = _jobs(filter(_has_torch, psutil.process_iter()), launcher).get(name, job)
    env = _variables(first := next(iter(job.ranks.values())))
    if launcher is _LIGHTNING:
        # The script's first process starts the others, and sets its own variables only then.
        local = job.ranks | {0: first.parent() or first}
        start = _number(env, "NODE_RANK") * len(local)
        job.ranks = {start + rank: process for rank, process in local.items()}
    if launcher is _TORCHRUN and (local_size := _number(env, "LOCAL_WORLD_SIZE")):
        start = _number(env, "RANK") - _number(env, "LOCAL_RANK")
        if absent := {*range(start, start + local_size)} - {*job.ranks}:
            job.ranks = _starting(first, name) | job.ranks
            job.ended = tuple(sorted(absent - {*job.ranks}))
    return job


def _starting(rank: psutil.Process, name: str) -> dict[int, psutil.Process]:
    """What the same torchrun has started, whether or not that has come to import torch."""
    with contextlib.suppress(KeyError, *_GONE):
        for parent in rank.parents():
            if name not in _jobs([parent], _TORCHRUN):
                return _jobs(parent.children(recursive=True), _TORCHRUN)[name].ranks
    return {}


def _age(process: psutil.Process) -> tuple[float, int]:
    with contextlib.suppress(*_GONE):
        return process.create_time(), process.pid
    return 0, process.pid


def _number(env: dict[str, str], name: str) -> int:
    return int(text) if (text := env.get(name, "")).isdecimal() else 0


def _jobs(processes: Iterable[psutil.Process], launcher: Launcher) -> dict[str, LiveJob]:
    jobs: dict[str, LiveJob] = {}
    # A rank is older than its DataLoader's workers, which have the same variables.
    for process in sorted(processes, key=_age):
        env = _variables(process)
        rank, size = _number(env, launcher.rank), _number(env, launcher.world_size)
        if launcher.rank in env and rank < size:
            name = " ".join([str(size), *(env.get(each, "-") for each in launcher.job)])
            jobs.setdefault(name, LiveJob(name, size, {})).ranks.setdefault(rank, process)
    return jobs


def _by_stacks(family: list[psutil.Process]) -> LiveJob | None:
    """A rank that multiprocessing started has its number in the arguments of its function."""
    if not (parent := next(iter(family), None)):
        return None
    with contextlib.suppress(psutil.NoSuchProcess):
        while _worker_frames(parent) and (above := parent.parent()):
            parent = above
        children = filter(_has_torch, parent.children(recursive=True))
        ranks: dict[int, psutil.Process] = {}
        size = 0
        for child in sorted(children, key=_age):
            frames = _worker_frames(child)
            own = [frame.values for frame in frames if frame.user][:1]
            spawn = [f.values for f in frames if f.file.endswith("torch/multiprocessing/spawn.py")]
            values = {k: v for each in (*spawn, *own) for k, v in each.items() if v.isdecimal()}
            index = spawn[0].get("i", "") if spawn else ""
            if (rank := values.get("global_rank", values.get("rank", index))).isdecimal():
                ranks.setdefault(int(rank), child)
                size = max(size, int(rank) + 1, _number(values, "world_size"))
        if ranks:
            return LiveJob(f"{size} spawned", size, ranks)
    return None


def _worker_frames(process: psutil.Process) -> spy.Stack:
    """Those inside multiprocessing's `run`. A forked process also has its parent's."""
    for _ in range(3):
        with contextlib.suppress(spy.UnreadError):
            stack = spy.threads(process.pid)[0]
            runs = (
                index
                for index, frame in enumerate(stack)
                if frame.file.endswith("multiprocessing/process.py")
                and frame.function.endswith("bootstrap")
            )
            return stack[next(runs, len(stack)) :]
    return []
