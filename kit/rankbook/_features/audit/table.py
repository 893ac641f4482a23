"""The result of an audit: what was checked, and how it came out."""

import textwrap
from dataclasses import dataclass, field

START, DATA, FORWARD, GRADIENTS = "starting weights", "data", "forward", "gradients"
CLIPPING, UPDATES, SCHEDULE = "clipping", "updates", "schedule"
METRICS, CHECKPOINTS = "metrics", "checkpoints"
# In the order of a program.
ROWS = START, DATA, FORWARD, GRADIENTS, CLIPPING, UPDATES, SCHEDULE, METRICS, CHECKPOINTS
MATCHES, DIFFERS, NOT_CHECKED = "matches", "differs", "not checked"
# What JupyterLab shows in a window of 900 px.
WIDTH = 88
_WHOLE_WORDS = {"break_on_hyphens": False, "break_long_words": False}


@dataclass
class AuditTable:
    rows: dict[str, tuple[str, str]] = field(default_factory=dict)

    def put(self, row: str, status: str, detail: str) -> None:
        """A difference stands, whatever else is found to match."""
        if self.status(row) != DIFFERS:
            self.rows[row] = status, detail

    def fill(self, reason: str, *rows: str) -> None:
        """Of these rows, or of all, those that are still open were not checked."""
        for row in rows or ROWS:
            self.rows.setdefault(row, (NOT_CHECKED, reason))

    def status(self, row: str) -> str:
        return self.rows.get(row, ("", ""))[0]

    def lines(self) -> list[str]:
        found = []
        for row in ROWS:
            status, detail = self.rows[row]
            head = f"  {row:<18}{status:<13}"
            indents = {"initial_indent": head, "subsequent_indent": " " * len(head)}
            found += textwrap.wrap(detail, WIDTH, **indents, **_WHOLE_WORDS)  # type: ignore[arg-type]
        return found
