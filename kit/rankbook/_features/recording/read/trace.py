"""What is known of one rank. Its calls are columns, since a job may have millions."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rankbook._core import totals
from rankbook._core.protocol import Frame, Raised
from rankbook._core.records import Call, Channel, MemorySample, SequenceNumber, call_values
from rankbook._features.recording.format import Status

Indices = NDArray[np.intp]
# These cannot end on one member before every other has begun.
_SYNCHRONIZING = frozenset({"all_reduce", "all_gather", "reduce_scatter", "barrier"})


class UnreadableError(ValueError):
    """Says why, for the user."""


class Rows(NamedTuple):
    """In the order of `seq`. `template` is an index, and `end` is NaN if a call never ended."""

    seq: NDArray[Any]
    template: NDArray[Any]
    number: NDArray[Any]
    step: NDArray[Any]
    status: NDArray[Any]
    start: NDArray[Any]
    # From when it held its thread up. Infinity if it never did.
    blocks: NDArray[Any]
    end: NDArray[Any]

    def only(self, kept: Any) -> "Rows":
        return Rows(*(column[kept] for column in self))


@dataclass
class Last:
    """The rank's last recorded state. Calls are given by their `seq`."""

    time: float = 0.0
    # For how many seconds it had stood still.
    still: float = 0.0
    step: int = 0
    waits: tuple[int, ...] = ()
    maybe: tuple[int, ...] = ()
    behind: tuple[int, ...] = ()
    stack: list[Frame] = field(default_factory=list)
    threads: list[Frame] = field(default_factory=list)
    parked: Frame | None = None
    may_wake: bool = False
    # It had begun to destroy its groups.
    left: bool = False
    raised: Raised | None = None
    # As in subprocess, negative for a signal. None if it was not seen to end.
    exit: int | None = None
    # The error of a call that a forked child made.
    child: str = ""
    # The recording ended through a fault of its own.
    abandoned: bool = False
    # None where that cannot be seen from this machine.
    alive: bool | None = None
    # It is alive, but has not written for a while.
    silent: bool = False
    # Its file ends in the middle of a line.
    cut: bool = False
    # Its process is dead, and its file is known to be whole.
    vanished: bool = False
    # It may have made calls that are not in its file.
    lacks_calls: bool = False
    # A SystemExit ended its script, with a code that was not seen.
    exit_unknown: bool = False
    # The signal that ended it after its script had finished.
    late_signal: int | None = None
    # It had destroyed its groups before any exception came.
    left_in_order: bool = False


@dataclass(eq=False)
class Trace:
    rank: int
    world_size: int
    # Calls with no numbers and no times.
    templates: list[Call]
    rows: Rows
    last: Last
    device: str = "cpu"
    host: str = ""
    memory: list[MemorySample] = field(default_factory=list)
    source: dict[tuple[str, int], str] = field(default_factory=dict)
    # Of the calls that are no longer on record: their number, sums, and count on each channel.
    dropped: int = 0
    earlier: totals.Totals = field(default_factory=dict)
    earlier_counts: dict[Channel, int] = field(default_factory=dict)
    all_counts: bool = True
    # False for a dump that leaves open whether the job had more ranks.
    size_known: bool = True

    def call(self, index: Any) -> Call:
        rows = self.rows
        call = Call(*call_values(self.templates[rows.template[index]]))
        call.seq, call._step = int(rows.seq[index]), int(rows.step[index])
        call._sequence = SequenceNumber(call._sequence.channel, int(rows.number[index]))
        call.start, call._blocks_from = float(rows.start[index]), float(rows.blocks[index])
        call.end = None if math.isnan(end := float(rows.end[index])) else end
        call.before, call.after = [], []
        return call

    def calls(self, indices: Any = slice(None)) -> list[Call]:
        return [self.call(index) for index in np.arange(len(self.rows.seq))[indices].tolist()]

    def numbered(self, seqs: tuple[int, ...]) -> list[Call]:
        return self.calls(np.isin(self.rows.seq, seqs)) if seqs else []

    def having(self, status: Status) -> Indices:
        return np.flatnonzero(self.rows.status == status)

    def column(self, values: list[Any], dtype: Any = np.int64) -> NDArray[Any]:
        """From a value for each template, one for each call."""
        column: NDArray[Any] = np.array(values, dtype)[self.rows.template]
        return column

    @cached_property
    def channels(self) -> dict[Channel, Indices]:
        numbers: dict[Channel, int] = {}
        column = self.column(
            [numbers.setdefault(f._sequence.channel, len(numbers)) for f in self.templates]
        )
        order = np.argsort(column, kind="stable")
        parts = np.split(order, np.searchsorted(column[order], np.arange(1, len(numbers))))
        return {channel: part for channel, part in zip(numbers, parts, strict=False) if len(part)}

    @cached_property
    def synchronizing(self) -> NDArray[np.bool_]:
        """The calls that have ended, and could not have without all their members."""
        able = [
            f.op in _SYNCHRONIZING and (f.op == "barrier" or f.nbytes > 0) for f in self.templates
        ]
        found: NDArray[np.bool_] = self.column(able, bool) & ~np.isnan(self.rows.end)
        return found

    def find(self, sequence: SequenceNumber) -> Call | None:
        if (indices := self.channels.get(sequence.channel)) is None:
            return None
        found = indices[self.rows.number[indices] == sequence.number]
        return self.call(found[-1]) if len(found) else None

    def counts(self) -> dict[Channel, int]:
        """How many calls the rank has made on each channel."""
        counts = dict(self.earlier_counts)
        for channel, indices in self.channels.items():
            made = int(self.rows.number[indices].max()) + 1
            counts[channel] = max(made, counts.get(channel, made))
        return counts

    def totals(self) -> totals.Totals:
        sums = {
            site: totals.Total(total.calls, total.nbytes, total.seconds, total.rows.copy())
            for site, total in self.earlier.items()
        }
        template, size = self.rows.template, len(self.templates)
        seconds = np.bincount(
            template, np.nan_to_num(self.rows.end - self.rows.start).clip(0), size
        )
        for like, calls, time in zip(
            self.templates, np.bincount(template, None, size), seconds, strict=True
        ):
            if calls:
                totals.add_alike(sums, like, int(calls), float(time))
        return sums

    def shift(self, seconds: float) -> None:
        """Put its times on another clock."""
        rows = self.rows
        self.rows = rows._replace(
            start=rows.start + seconds, blocks=rows.blocks + seconds, end=rows.end + seconds
        )
        timed = [*self.memory, self.last, self.last.raised, *(f._handling for f in self.templates)]
        for each in filter(None, timed):
            each.time += seconds
