"""What this machine, or the container around it, has room for."""

import contextlib
import operator
import os
from pathlib import Path
from typing import Any

import psutil

from rankbook._core.text import bytes_label

MAX_RANKS = 128
_MIB = 2**20
# Measured with a CPU build of torch, and rounded up. Forked ranks share most of their pages
# with one of two fork servers.
_SHARED, _FORKED, _SPAWNED = 600 * _MIB, 64 * _MIB, 256 * _MIB


def _cgroup(*names: str) -> list[int]:
    """The numbers in the first of these control files that exists; none for 'max'."""
    for name in names:
        with contextlib.suppress(OSError):
            words = Path("/sys/fs/cgroup", name).read_text().split()
            return [int(word) for word in words] if all(map(str.isdigit, words)) else []
    return []


def cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quota = _cgroup("cpu.max")
    return min(count or 1, max(quota[0] // quota[1], 1)) if quota else count or 1


def free_memory() -> int:
    limits = _cgroup("memory.max", "memory/memory.limit_in_bytes")
    own = psutil.Process().memory_info().rss
    return int(min(psutil.virtual_memory().available, *(limit - own for limit in limits), 2**62))


def check_ranks(ranks: Any, fork: bool, machines: int = 1, free: int | None = None) -> int:
    """`free` is the memory that there was before the lab started."""
    try:
        count = int(ranks) if isinstance(ranks, str) else operator.index(ranks)
    except (TypeError, ValueError):
        count = 0
    free = free_memory() if free is None else free
    most = min(max((free - _SHARED) // (_FORKED if fork else _SPAWNED), 0), MAX_RANKS)
    if count < 1 or isinstance(ranks, bool):
        raise ValueError(f"ranks must be a whole number from 1 to {most} here, not {ranks!r}.")
    if count % machines:
        raise ValueError(f"{count} ranks cannot be divided evenly among {machines} machines.")
    if count > most * machines:
        why = "that is rankbook's limit" if most == MAX_RANKS else f"{bytes_label(free)} is free"
        raise ValueError(
            f"{count} ranks are too many. This machine can run up to {most}: {why}. To estimate "
            f"traffic and memory on that many ranks, use rankbook.plan(code, ranks={count})."
        )
    return count
