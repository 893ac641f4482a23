"""The four-figure memory log: write it on a rank, and read it back with no cluster."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from rankbook._core.findings import Finding
from rankbook._core.records import CellResult, MemorySample
from rankbook._core.refusals import plainly
from rankbook._core.text import plural, ranks_label
from rankbook._diagnose.leaks import find_leaks
from rankbook._features.memory.restarts import NOTICEABLE, look_like_epochs, peaks_fall, runs

if TYPE_CHECKING:
    from rankbook._plot.theme import Figure

_FIGURES = ("allocated", "max allocated", "reserved", "max reserved")
_EXAMPLE = (
    "memory (MiB) | allocated: 2048.0 | max allocated: 3072.0 | reserved: 5120.0 "
    "| max reserved: 5120.0"
)
_NUMBER = r"(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d*)?(?:e[-+]?\d{1,2})?(?![,.]?\d)"
# Ranks that share a terminal print into each other's lines, so a line may hold several entries.
_ENTRY = re.compile(
    r"(?<![a-z/_])(?:iter(?:ation)?\s*[:=]?|after(?= \d+ iterations))\s*"
    r"(?P<iteration>\d{1,3}(?:,\d{3})+|\d+)(?!\.?\d|\s*ms)"
    r"|memory\s*\((?P<unit>[kmg])i?b\)(?:"
    + "".join(rf"\s*\|\s*{name.replace(' ', r'[ _]+')}\s*:\s*({_NUMBER})" for name in _FIGURES)
    + ")?",
    re.IGNORECASE,
)
# In order of trust: a bare number in brackets may be something else.
_PREFIXES = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(?<![a-z_])rank[\s:=_]*(\d+)",
        r"\[(?:default|stdout:|stderr:|\d+,)?(\d{1,4})\]",  # torchrun, ipyparallel, mpirun
        r"^\s*(\d+):\s",  # srun --label
    )
]
_HEADING = re.compile(r"\W*(?:rank |stdout:)(\d+)\W*", re.IGNORECASE)
_NOT_TEXT = "is not UTF-8 text. Unpack it if it is compressed, or else convert it"
# With fewer lines than this, or fewer iterations, a rank's growth cannot be judged.
_LEAST_LINES, _LEAST_ITERATIONS = 8, 16
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


class _MemoryLine(NamedTuple):
    """A memory line. `rank` is None if it names none."""

    rank: int | None
    iteration: int
    sizes: tuple[int, int, int, int]


def log_memory(iteration: int | None = None, *, unit: str = "MiB") -> None:
    """Print this rank's allocated and reserved memory and their peaks, in "MiB" or "GiB"."""
    units = {"mib": ("MiB", 2**20), "gib": ("GiB", 2**30)}
    if str(unit).lower() not in units:
        raise ValueError(f'unit must be "MiB" or "GiB", not {unit!r}.')
    unit, size = units[unit.lower()]
    # Reading a log needs no torch.
    from rankbook._rank.memory.sampler import current

    sample = current()
    figures = [
        f"{name}: {round(getattr(sample, name.replace(' ', '_')) / size, 6)}" for name in _FIGURES
    ]
    heading = "" if iteration is None else f"iter:  {iteration}\n"
    print(heading + " | ".join([f"memory ({unit})", *figures]))


@dataclass(eq=False, repr=False)
class MemoryLog:
    """A log's `memory` and `findings`. A sample's `time` is its iteration.

    `notes` says what was skipped or assumed in reading it.
    """

    memory: dict[int, list[MemorySample]]
    findings: list[Finding]
    notes: list[str]

    @property
    def figure(self) -> "Figure":
        # Ranks import this module for `log_memory`, and need no plotly.
        """The curves by iteration."""
        from rankbook._views.memory.figure import memory_figure

        return memory_figure(CellResult(memory=self.memory, _device="log"), by_iteration=True)

    def __repr__(self) -> str:
        lines = plural(sum(map(len, self.memory.values())), "memory line")
        verdicts = [finding.message for finding in self.findings] or self._no_leak()
        read = f"Read {lines} of {plural(len(self.memory), 'rank')}."
        return "\n".join([read, *self.notes, *verdicts])

    def _no_leak(self) -> list[str]:
        short = [
            rank
            for rank, own in self.memory.items()
            if len(own) < _LEAST_LINES or own[-1].time - own[0].time + 1 < _LEAST_ITERATIONS
        ]
        unchecked = f"Not checked for leaks: the log of {ranks_label(short)} is too short."
        well = ["No steady growth found."] if len(short) < len(self.memory) else []
        return [*well, unchecked] if short else well

    def _ipython_display_(self) -> None:
        self.figure._ipython_display_()
        print(self)


@plainly
def read_memory_log(log: str | os.PathLike[str], *, device_gib: float | None = None) -> MemoryLog:
    """Draw and diagnose a log, given as text or as a path.

    With `device_gib`, the size of one device, a leak's finding says when it would be full.
    """
    text = _text(log)
    entries, unreadable = _entries(text)
    if not entries and "\0" in text:
        raise ValueError(f"The log {_NOT_TEXT}.")
    if not entries:
        found = f" Line {unreadable[0]} starts like one but breaks off." if unreadable else ""
        raise ValueError(f"The log has no memory lines.{found} They look like this:\n{_EXAMPLE}")
    memory, recounted = _by_rank(entries)
    notes = []
    if unreadable:
        skipped = plural(len(unreadable), "unreadable memory line")
        notes.append(f"Skipped {skipped}, from line {unreadable[0]}.")
    if len(memory) > 1 and any(entry.rank is None for entry in entries):
        notes.append(
            "Lines that name no rank were assigned to ranks in their order within an iteration."
        )
    judged = {
        rank: _leaking_run(own, recounted[rank], look_like_epochs(own, recounted[rank])) or own
        for rank, own in memory.items()
    }
    if part := next((own for rank, own in judged.items() if len(own) < len(memory[rank])), None):
        notes.append(
            "The job seems to have restarted, so each run was judged by itself. The leak is in the "
            f"run that is drawn from iteration {part[0]._seq:,} to {part[-1]._seq:,}."
        )
        if not any(peaks_fall(*pair) for own in memory.values() for pair in pairwise(own)):
            notes.append(
                "Only the iteration count shows that restart. If a new epoch began there, the "
                "memory was freed and there is no leak."
            )
    elif not _leaks(memory) and any(_leaking_run(memory[r], recounted[r], False) for r in memory):
        notes.append(
            "Memory rises, and is freed each time the iteration count starts again. That was taken "
            "for the epochs of one process. If each is another process, the rise is a leak."
        )
    elif not _leaks(memory) and any(
        _leaking_run(own, *_peak_resets(own)) for own in memory.values()
    ):
        notes.append(
            "Memory rises, and then falls together with its peak. If the job was restarted there, "
            "the rise is a leak. If it freed the memory and reset its peak statistics, it is not."
        )
    used = max(samples[-1].reserved for samples in judged.values())
    capacity = None if device_gib is None else int(device_gib * 2**30) - used
    return MemoryLog(memory, _leaks(judged, capacity), notes)


def _leaks(memory: dict[int, list[MemorySample]], capacity: int | None = None) -> list[Finding]:
    return find_leaks(memory, capacity=capacity, largest={}, cell="", exact=True, device="log")


def _peak_resets(samples: list[MemorySample]) -> tuple[dict[int, int], bool]:
    """As if the count had gone back wherever a peak fell."""
    return {new._seq: 0 for last, new in pairwise(samples) if peaks_fall(last, new)}, False


def _leaking_run(
    samples: list[MemorySample], recounted: dict[int, int], epochs: bool
) -> list[MemorySample] | None:
    """The newest, if there are several."""
    found = runs(samples, recounted, epochs)
    return next((run for run in reversed(found) if _leaks({0: run})), None)


def _text(log: str | os.PathLike[str]) -> str:
    if isinstance(log, str) and ("\n" in log or "|" in log or not log.strip()):
        return log
    path = Path(log).expanduser()
    # Path.exists raises on a pasted line that is too long to be a file's name.
    if not os.access(path, os.F_OK):
        raise FileNotFoundError(
            f"{str(log)!r} is not a file, and as text it has no memory lines. "
            f"They look like this:\n{_EXAMPLE}"
        )
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} {_NOT_TEXT}: {error}.") from None


def _entries(text: str) -> tuple[list[_MemoryLine], list[int]]:
    """The memory lines, and the numbers of those that cannot be read."""
    entries: list[_MemoryLine] = []
    unreadable = []
    announced: dict[int | None, list[int]] = defaultdict(list)
    latest: dict[int | None, int] = {}
    section: int | None = None
    for number, line in enumerate(_COLOUR.sub("", text).replace("\xa0", " ").splitlines(), 1):
        if heading := _HEADING.fullmatch(line):
            section = int(heading[1])
        rank, position = section, 0
        for entry in _ENTRY.finditer(line):
            prefix, position = line[position : entry.start()], entry.end()
            named = (int(match[1]) for form in _PREFIXES if (match := form.search(prefix)))
            rank = next(named, rank)
            if entry["iteration"]:
                announced[rank].append(int(entry["iteration"].replace(",", "")))
                continue
            size = 1024 ** ("kmg".index(entry["unit"].lower()) + 1)
            sizes = [round(float(x.replace(",", "")) * size) for x in entry.groups()[2:] if x]
            # A log that was cut off may end in the middle of its last number.
            if not sizes or sizes[3] < sizes[2]:
                unreadable.append(number)
                continue
            latest[rank] = announced[rank].pop() if announced[rank] else latest.get(rank, -1) + 1
            entries.append(
                _MemoryLine(rank, latest[rank], (sizes[0], sizes[1], sizes[2], sizes[3]))
            )
    return entries, unreadable


def _by_rank(
    entries: list[_MemoryLine],
) -> tuple[dict[int, list[MemorySample]], dict[int, dict[int, int]]]:
    """Each rank's samples, numbered on where its count went back, and the logged counts there."""
    memory: dict[int, list[MemorySample]] = defaultdict(list)
    recounted: dict[int, dict[int, int]] = defaultdict(dict)
    offsets: Counter[int] = Counter()
    for rank, (_, iteration, sizes) in zip(_ranks(entries), entries, strict=True):
        if memory[rank] and iteration + offsets[rank] <= memory[rank][-1]._seq:
            offsets[rank] = memory[rank][-1]._seq + 1 - iteration
            recounted[rank][iteration + offsets[rank]] = iteration
        at = iteration + offsets[rank]
        memory[rank].append(MemorySample(at, *sizes, _seq=at, _visit=at + 1, _op="log"))
    return dict(sorted(memory.items())), recounted


def _has_epochs(entries: list[_MemoryLine]) -> bool:
    """As opposed to one rank's lines after another's: memory is freed, and no peak falls."""
    leaders = [next(lines) for _, lines in groupby(entries, lambda entry: entry.iteration)]
    turns = [(last, new) for last, new in pairwise(leaders) if new.iteration < last.iteration]
    return bool(turns) and all(
        new.iteration <= leaders[0].iteration
        and max(last.sizes[at] - new.sizes[at] for at in (0, 2)) >= NOTICEABLE
        and not peaks_fall(MemorySample(0, *last.sizes), MemorySample(0, *new.sizes))
        for last, new in turns
    )


def _ranks(entries: list[_MemoryLine]) -> Iterator[int]:
    """Lines that name no rank are assigned to ranks in their order within an iteration."""
    named = {entry.rank for entry in entries} - {None}
    spare = [rank for rank in range(len(entries) + len(named)) if rank not in named]
    lines = Counter(entry.iteration for entry in entries if entry.rank is None)
    # Only a restart gives some iterations more lines than others, apart from the very last.
    uneven = len({lines[iteration] for iteration in sorted(lines)[:-2]}) > 1
    repeats = uneven or _has_epochs([entry for entry in entries if entry.rank is None])
    seen: Counter[int] = Counter()
    previous = ranks = 0
    for label, iteration, _ in entries:
        if label is not None:
            yield label
            continue
        if repeats and iteration < previous and seen[iteration] == ranks and len(seen) > 2:
            seen.clear()
        yield spare[seen[iteration]]
        seen[iteration] += 1
        previous, ranks = iteration, max(ranks, seen[iteration])
