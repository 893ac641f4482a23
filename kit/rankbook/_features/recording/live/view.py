"""`rankbook.explain`: what a job that is running now waits for."""

from __future__ import annotations

import math
import operator
from pathlib import Path

from rankbook._core.refusals import plainly
from rankbook._features.recording.folder import locate
from rankbook._features.recording.live.ranks import find_job
from rankbook._features.recording.live.sampling import take_snapshot
from rankbook._features.recording.read.runs import sampled_run
from rankbook._features.recording.view import Place, Recording

SECONDS = 3.0


@plainly
def explain(pid: int, *, seconds: float = SECONDS, to: Place | None = None) -> Recording:
    """Explain a job that is running on this machine and was not recorded, from its stacks.

    Args:
        pid: That of torchrun, of srun, or of any rank. The job runs on, unchanged.
        seconds: How long to watch it, to tell a stuck rank from a slow one.
        to: A folder to also write a snapshot into. `read_recording` joins those of all machines.
    """
    try:
        number = int(pid) if isinstance(pid, str) else operator.index(pid)
    except (TypeError, ValueError):
        raise ValueError(
            f"pid takes a process's id, not {pid!r}. For a folder, use rankbook.read_recording."
        ) from None
    if not 0 < seconds < math.inf:
        raise ValueError(f"seconds must be a positive number, not {seconds!r}.")
    snapshot = take_snapshot(find_job(number), seconds)
    path = Path() if to is None else snapshot.write(locate(str(to)))
    return Recording([sampled_run(path, snapshot)], 1)
