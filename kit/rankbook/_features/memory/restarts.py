"""Where a restarted job has begun to append to its memory log."""

from collections.abc import Container
from itertools import pairwise

from rankbook._core.records import MemorySample

_NOTICEABLE = 4 * 2**20


def runs(samples: list[MemorySample], recounted: Container[int]) -> list[list[MemorySample]]:
    """One rank's samples, by process. At those in `recounted`, the log's count began again."""
    found = [samples[:1]]
    for last, sample in pairwise(samples):
        if _is_restart(found[-1][0], last, sample, sample._seq in recounted):
            found.append([])
        found[-1].append(sample)
    return found


def _is_restart(first: MemorySample, last: MemorySample, new: MemorySample, recount: bool) -> bool:
    """`first` and `last` are of the run so far. The count also begins again in a new epoch."""
    kept = [
        getattr(new, name) - getattr(first, name) > gain / 2
        for name in ("allocated", "reserved")
        if (gain := getattr(last, name) - getattr(first, name)) >= _NOTICEABLE
    ]
    if kept and all(kept):
        return False
    if not recount:
        # A job may resume at the very next iteration. Only its peaks then give it away.
        return new.max_reserved < last.max_reserved and new.max_allocated <= last.max_allocated
    # A process that has only freed its memory remembers the peaks that it reached.
    peaks = [
        [getattr(sample, name) for sample in (first, last, new)]
        for name in ("max_allocated", "max_reserved")
    ]
    return any(c < b for _, b, c in peaks) or not any(a < b for a, b, _ in peaks)
