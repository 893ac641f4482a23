"""Findings, and how their parts become text."""

import textwrap
from dataclasses import dataclass, field
from enum import StrEnum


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


@dataclass
class Finding:
    """Something wrong with a cell. `ranks` are the odd ones out, or all those involved."""

    kind: str
    ranks: tuple[int, ...]
    file: str
    line: int
    message: str
    # The op at which it showed, if any.
    _op: str = field(default="", repr=False)
    # For an error: the type of the exception, or INTERRUPTED or TIMED_OUT.
    _error: str = field(default="", repr=False)
    # For an exception, the first line of its text.
    _reason: str = field(default="", repr=False)
    # For an exception, the cell's own lines from which it came.
    _lines: tuple[int, ...] = field(default=(), repr=False)
    # The parts of a failure's message: its headline and the lines under that, less the advice on a
    # hang or mismatch, and what it says only to the notebook's user.
    _facts: tuple[str, ...] = field(default=(), repr=False)
    _hint: str = field(default="", repr=False)
    # Its lines on the state of the lab, which mean nothing once that is stopped.
    _closing: tuple[str, ...] = field(default=(), repr=False)

    def _bare(self) -> str:
        """Its message without what only a notebook's own lab needs to hear."""
        text = self.message
        for closing in filter(None, [self._hint, *self._closing]):
            text = text.replace(closing, "")
        return text

    def _close_with(self, lines: str) -> None:
        self.message += f"\n{lines}"
        self._closing += (f"\n{lines}",)


def wrapped(message: str) -> str:
    """Prose broken between words, which JupyterLab does not do. Indented lines are tables."""
    return "\n".join(
        line if line.startswith(" ") else textwrap.fill(line, 100, break_long_words=False)
        for line in message.splitlines()
    )
