"""The four-figure memory log: write it on a rank, and read it back with no cluster."""

import os
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from rankbook._core.records import CellResult, Finding, MemorySample
from rankbook._core.refusals import plainly
from rankbook._core.text import plural
from rankbook._features.warnings.leak import find_leaks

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
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


class _Entry(NamedTuple):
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
    from rankbook._features.memory.on_rank import current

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
        from rankbook._features.memory.figure import memory_figure

        return memory_figure(CellResult(memory=self.memory, _device="log"), by_iteration=True)

    def __repr__(self) -> str:
        lines = plural(sum(map(len, self.memory.values())), "memory line")
        verdicts = [finding.message for finding in self.findings] or ["No steady growth found."]
        read = f"Read {lines} of {plural(len(self.memory), 'rank')}."
        return "\n".join([read, *self.notes, *verdicts])

    def _ipython_display_(self) -> None:
        self.figure._ipython_display_()
        print(self)


@plainly
def read_memory_log(log: str | os.PathLike[str], *, device_gib: float | None = None) -> MemoryLog:
    """Draw and diagnose a log, given as text or as a path.

    With `device_gib`, the size of one device, a leak's finding says when it would be full.
    """
    entries, unreadable = _entries(_text(log))
    if not entries:
        found = f" Line {unreadable[0]} starts like one but breaks off." if unreadable else ""
        raise ValueError(f"The log has no memory lines.{found} They look like this:\n{_EXAMPLE}")
    memory, notes = _by_rank(entries), []
    if unreadable:
        skipped = plural(len(unreadable), "unreadable memory line")
        notes.append(f"Skipped {skipped}, from line {unreadable[0]}.")
    if len(memory) > 1 and any(entry.rank is None for entry in entries):
        notes.append(
            "Lines that name no rank were dealt out to ranks in their order within an iteration."
        )
    used = max(samples[-1].reserved for samples in memory.values())
    findings = find_leaks(
        memory,
        capacity=None if device_gib is None else int(device_gib * 2**30) - used,
        largest={},
        cell="",
        exact=True,
        device="log",
    )
    return MemoryLog(memory, findings, notes)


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
    return path.read_text(encoding="utf-8-sig", errors="replace")


def _entries(text: str) -> tuple[list[_Entry], list[int]]:
    """The memory lines, and the numbers of those that cannot be read."""
    entries: list[_Entry] = []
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
            entries.append(_Entry(rank, latest[rank], (sizes[0], sizes[1], sizes[2], sizes[3])))
    return entries, unreadable


def _by_rank(entries: list[_Entry]) -> dict[int, list[MemorySample]]:
    named = {entry.rank for entry in entries} - {None}
    spare = [rank for rank in range(len(entries) + len(named)) if rank not in named]
    seen: Counter[int] = Counter()
    memory: dict[int, list[MemorySample]] = defaultdict(list)
    offsets: Counter[int] = Counter()
    for label, iteration, sizes in entries:
        rank = spare[seen[iteration]] if label is None else label
        if label is None:
            seen[iteration] += 1
        elif memory[rank] and iteration + offsets[rank] <= memory[rank][-1]._seq:
            # The count began again, as it does in a new epoch.
            offsets[rank] = memory[rank][-1]._seq + 1 - iteration
        at = iteration + offsets[rank]
        memory[rank].append(MemorySample(at, *sizes, _seq=at, _visit=at + 1, _op="log"))
    return {rank: sorted(memory[rank], key=lambda s: s._seq) for rank in sorted(memory)}
