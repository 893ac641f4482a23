"""Where a restarted job has begun to append to its memory log."""

from collections.abc import Mapping
from itertools import pairwise

from rankbook._core.records import MemorySample

NOTICEABLE = 4 * 2**20


def runs(
    samples: list[MemorySample], recounts: Mapping[int, int], epochs: bool
) -> list[list[MemorySample]]:
    """One rank's samples, by process. `recounts` has where the log's count went back, and to what.

    `epochs` decides where the memory does not.
    """
    found = [samples[:1]]
    for last, sample in pairwise(samples):
        if _is_restart(found[-1][0], last, sample, sample._seq in recounts, epochs):
            found.append([])
        found[-1].append(sample)
    return found


def peaks_fall(last: MemorySample, new: MemorySample) -> bool:
    return new.max_allocated < last.max_allocated or new.max_reserved < last.max_reserved


def look_like_epochs(samples: list[MemorySample], recounts: Mapping[int, int]) -> bool:
    """The count always goes back to its start, and gets about equally far at least twice."""
    first = samples[0]._seq
    if not recounts or max(recounts.values()) > first:
        return False
    stops = [*recounts, samples[-1]._seq + 1]
    starts = {first: first, **recounts}.items()
    *reached, last = (count + stop - at for (at, count), stop in zip(starts, stops, strict=True))
    # The log may end in the middle of an epoch.
    if last >= 0.9 * min(reached):
        reached.append(last)
    return len(reached) > 1 and min(reached) >= 0.9 * max(reached)


def _is_restart(
    first: MemorySample, last: MemorySample, new: MemorySample, recount: bool, epochs: bool
) -> bool:
    """`first` and `last` are of the run so far. The count also begins again in a new epoch."""
    kept = [
        getattr(new, name) - getattr(first, name) > gain / 2
        for name in ("allocated", "reserved")
        if (gain := getattr(last, name) - getattr(first, name)) >= NOTICEABLE
    ]
    if kept and all(kept):
        return False
    if not recount:
        # A job may resume at the very next iteration. Only its peaks then show it.
        return new.max_reserved < last.max_reserved and new.max_allocated <= last.max_allocated
    # A process that has only freed its memory remembers the peaks that it reached. If they have not
    # moved since its start, a new process would reach the same ones, and only the counts can tell.
    rose = last.max_allocated > first.max_allocated or last.max_reserved > first.max_reserved
    return peaks_fall(last, new) or not (rose or epochs)
