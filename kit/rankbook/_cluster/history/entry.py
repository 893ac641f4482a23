"""One cell or push of the history, with its outcome."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rankbook._core.findings import FAILURES
from rankbook._core.options import PLAIN, CellOptions
from rankbook._core.protocol import Cell, Script

# A symptom's `error` when the cell was interrupted or ran into its timeout.
STOPPED = "stopped"


class Symptom(NamedTuple):
    """A finding, in terms that hold on another machine and after lines have moved."""

    kind: str
    op: str
    source: str
    # For an error, the type of the exception.
    error: str
    message: str
    # A report stores neither the message's headline nor the first line of an exception's text.
    headline: str = ""
    reason: str = ""
    # Nor, for a mismatch, the op and source of every call that has a part in it.
    sides: tuple[tuple[str, str], ...] = ()

    def is_like(self, reported: "Symptom") -> bool:
        """Which of its calls a mismatch is named after can depend on the rank that came first."""
        same_calls = self.kind == reported.kind and (reported.op, reported.source) in self.sides
        return same_calls or self.key == reported.key

    @property
    def key(self) -> tuple[str, ...]:
        """Equal for the same finding. Where a running cell gets stopped is a matter of chance."""
        return self.kind, self.op, self.error, "" if self.error == STOPPED else self.source

    @property
    def fails(self) -> bool:
        return self.kind in FAILURES

    def __str__(self) -> str:
        details = {"({})": self.error, "in {}": self.op, "at `{}`": self.source}
        return " ".join([self.kind, *(form.format(it) for form, it in details.items() if it)])


@dataclass(eq=False)
class Entry:
    """A cell, a script or a push, with its outcome. A push is the cell that does the same."""

    code: str
    # What messages call a cell, or a script's file name, or the variable that was pushed.
    name: str = ""
    ranks: tuple[int, ...] = ()
    script: Script | None = None
    # False if it was still running when the next one was sent.
    block: bool = True
    options: CellOptions = PLAIN
    timeout: float | None = None
    stdout: dict[int, str] = field(default_factory=dict)
    stderr: dict[int, str] = field(default_factory=dict)
    displays: list[dict[str, Any]] = field(default_factory=list)
    # It displayed a value, which a script has to print.
    echoes: bool = False
    symptoms: list[Symptom] = field(default_factory=list)
    # Its own lines that a failure names.
    marked: tuple[int, ...] = ()
    # A failure left ranks waiting, stopped or dead, which a plain script does not get past.
    fatal: bool = False
    # Some rank made a call in it.
    called: bool = False
    # It did not fail, and every rank of the lab completed a call in it.
    all_communicated: bool = False
    # When it was sent, as a Unix time.
    began: float = 0.0
    # Seconds until its last call began, and the longest that a completed call took.
    seconds: float = 0.0
    wait: float = 0.0
    # How long it ran, and its file, which for a cell is a name in angle brackets.
    elapsed: float = 0.0
    file: str = ""
    # The notebook's working directory at that time.
    directory: str = ""
    # The summary of its audit, and the audit's reference script.
    audit: str = ""
    reference: Cell | None = None
    # For a push, what could not be included.
    missing: str = ""

    @property
    def failure(self) -> Symptom | None:
        return next((symptom for symptom in self.symptoms if symptom.fails), None)

    def some_of(self, size: int) -> list[int]:
        """Its ranks, unless it went to all."""
        return list(self.ranks) if len(self.ranks) < size else []
