"""Findings, and how their parts become text.

Code that needs to know something about a finding reads its fields, and never its `message`.
"""

import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, Self


class Kind(StrEnum):
    HANG = "hang"
    MISMATCH = "mismatch"
    ERROR = "error"
    CRASH = "crash"
    HAZARD = "hazard"
    DIVERGENCE = "divergence"
    NONFINITE = "nonfinite"
    LEAK = "leak"
    STRAGGLER = "straggler"
    PARITY = "parity"
    SUSPECT = "suspect"


INTERRUPTED, TIMED_OUT = "interrupted", "timed out"
# The exception with which `q` in a debugger ends a cell.
QUIT = "BdbQuit"
FAILURES = frozenset({Kind.HANG, Kind.MISMATCH, Kind.ERROR, Kind.CRASH})


class Reader(StrEnum):
    """Where a finding is read, which decides what its reader can do about it."""

    NOTEBOOK = "notebook"
    # `rankbook run`, whose lab has ended by then.
    SHELL = "shell"
    # `rankbook explain` or `read_recording`, for a job that had no lab.
    RECORDING = "recording"


@dataclass(frozen=True)
class Parts:
    """What a finding's message is made of, in order."""

    headline: str
    # The evidence, such as each rank's call or a stack. It is shown indented.
    rows: Sequence[str] = ()
    # Further facts, as sentences.
    notes: Sequence[str] = ()
    advice: Sequence[str] = ()
    # Advice that only one kind of reader can follow.
    tips: Sequence[tuple[Reader, str]] = ()
    # What became of the lab and its variables.
    lab: Sequence[str] = ()
    # Whether `lab.report` could write a bug report of it.
    reportable: bool = False

    def render(self, reader: Reader = Reader.NOTEBOOK) -> str:
        lines = [self.headline, *indented(self.rows), *self.notes, *self.advice]
        lines += [tip for whose, tip in self.tips if whose == reader]
        if reader == Reader.NOTEBOOK:
            lines += self.lab
            lines += ['To write a bug report: lab.report("bug.ipynb")'] * self.reportable
        return "\n".join(filter(None, lines))


@dataclass
class Finding:
    """A failure or a warning.

    Attributes:
        kind: Such as "hang", "mismatch" or "leak".
        ranks: The ranks that differ from the majority or, without one, all that are involved.
        file, line: Where it showed.
        message: The text for people, whose wording may change.
    """

    kind: str
    ranks: tuple[int, ...]
    file: str
    line: int
    message: str
    # The op at which it showed, if any.
    _op: str = field(default="", repr=False)
    # For an error: the type of the exception, or INTERRUPTED or TIMED_OUT.
    _error: str = field(default="", repr=False)
    # For an exception: its own text and then that of its causes, and the cell's lines in its stack.
    _raised: tuple[str, ...] = field(default=(), repr=False)
    _lines: tuple[int, ...] = field(default=(), repr=False)
    _parts: Parts = field(default=Parts(""), repr=False)

    @classmethod
    def _of(
        cls, kind: Kind, ranks: Iterable[int], file: str, line: int, parts: Parts, **facts: Any
    ) -> Self:
        return cls(kind, tuple(ranks), file, line, parts.render(), _parts=parts, **facts)

    def _revise(self, reader: Reader = Reader.NOTEBOOK, **changes: Any) -> None:
        """Replace some of its parts, and make the message again."""
        self._parts = replace(self._parts, **changes)
        self.message = self._parts.render(reader)


def indented(lines: Iterable[str]) -> list[str]:
    return [textwrap.indent(line, "  ") for line in lines]


def wrapped(message: str) -> str:
    """Breaks prose between words, which JupyterLab does not do. Indented lines stay whole."""
    return "\n".join(
        line if line.startswith(" ") else textwrap.fill(line, 100, break_long_words=False)
        for line in message.splitlines()
    )
