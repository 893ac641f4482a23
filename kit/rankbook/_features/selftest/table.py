"""The self-test's output: Markdown that is printed as it comes, and can be pasted into an issue."""

import platform
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from rankbook._core.devices import DevicePlan
from rankbook._core.terminal import say
from rankbook._core.text import plural
from rankbook._features.selftest.rows import COLUMNS, ROWS
from rankbook._scrub.scrubber import Scrubber

PASSED, FAILED, NOT_CHECKED = "ok", "FAILED", "not checked"
_HEADINGS = ("check", *COLUMNS, "seconds")
_WIDTHS = (max(map(len, ROWS)), *[len(NOT_CHECKED)] * len(COLUMNS), len("seconds"))
_MAX_LINES = 40
# The folders of an absolute path.
_FOLDERS = re.compile(r"(?<![\w./…])(?:/[^\s/\"':]+)+(?=/)")


class Table:
    def __init__(self) -> None:
        self._plan: DevicePlan | None = None
        self._has_versions = False
        self._outcomes: dict[str, dict[str, str]] = {row: {} for row in ROWS}
        self._began: dict[str, float] = {}
        self._ended: list[str] = []
        self._notes: list[str] = []
        # The text of each failure, by its place in the table.
        self._failures: dict[str, str] = {}

    def left(self) -> list[str]:
        return [row for row in ROWS if row not in self._ended]

    def software(self, versions: dict[str, str]) -> None:
        if not self._has_versions:
            self._has_versions = True
            say(", ".join(f"{name} {version}" for name, version in versions.items()))

    def devices(self, plan: DevicePlan, names: dict[str, str]) -> None:
        if self._plan:
            return
        self._plan = plan
        where = "; ".join(
            f"{', '.join(device for device in names if names[device] == name)} ({name})"
            for name in dict.fromkeys(names.values())
        )
        system = f"{platform.system()} {platform.machine()}"
        say(f"{system}, {plural(len(plan.devices), 'rank')} on {where or 'cpu'}, {plan.backend}")
        if plan.shared:
            self._notes.append("Ranks shared a device, so no link between devices was checked.")
        if plan.device == "cpu":
            self._notes.append("No accelerator was checked.")

    def begin(self, row: str) -> None:
        self._began.setdefault(row, time.monotonic())

    def note(self, row: str, column: str, outcome: str, text: str) -> None:
        self._outcomes[row][column] = outcome
        if outcome == FAILED:
            self._failures[f"{row}, {column}"] = text
        elif text:
            self._notes.append(f"{row}: {text}")

    def end_row(self, row: str) -> None:
        if not self._ended:
            say(f"\n{_line(_HEADINGS)}\n{_line(['-' * width for width in _WIDTHS])}")
        self._ended.append(row)
        seconds = f"{time.monotonic() - self._began[row]:.1f}" if row in self._began else ""
        say(_line([row, *(self._outcomes[row].get(c, NOT_CHECKED) for c in COLUMNS), seconds]))

    def abandon(self, text: str) -> None:
        """No lab starts, so the remaining rows cannot be checked."""
        self._failures["starting a lab"] = text
        self._notes.append("No lab started. `rankbook check` tests the machine without one.")
        for row in self.left():
            self.end_row(row)

    def conclude(self) -> bool:
        """Print the failures and the verdict. True if nothing failed."""
        for place, text in self._failures.items():
            lines = _public(text).splitlines()
            if len(lines) > _MAX_LINES:
                lines[_MAX_LINES // 2 : -_MAX_LINES // 2] = ["…"]
            say("\n".join(["", f"{FAILED}: {place}", "", *(f"    {line}" for line in lines)]))
        if self._notes:
            say("\n".join(["", *(f"- {note}" for note in self._notes)]))
        rows = [{*outcomes.values()} for outcomes in self._outcomes.values()]
        passed, failed = rows.count({PASSED}), sum(FAILED in row for row in rows)
        counts = f"{passed} ok, {failed} failed, {len(rows) - passed - failed} {NOT_CHECKED}"
        verdict = "Failed" if failed else "Failed to start" if self._failures else "Passed"
        say(f"\n{verdict}: {counts}.")
        return not self._failures


def _line(cells: Sequence[str]) -> str:
    padded = (cell.ljust(width) for cell, width in zip(cells, _WIDTHS, strict=True))
    return f"| {' | '.join(padded)} |"


def _public(text: str) -> str:
    """A traceback keeps only the part of each path that is the same on every machine."""
    places = {*sys.path, sys.prefix, str(Path(__file__).parents[3]), str(Path.home())}
    for place in sorted(places, key=len, reverse=True):
        if place.count("/") > 1:
            text = text.replace(f"{place}/", "…/")
    return Scrubber([], {})(_FOLDERS.sub("…", text))
