"""Compares a run with the report."""

import difflib
import re
import textwrap

from rankbook._core.terminal import CannotRunError
from rankbook._core.text import columns
from rankbook._features.report.record import Record
from rankbook._features.report.replay.runner import Run

MAX_DIFF_LINES = 20


def difference(record: Record, outcome: Run) -> str:
    """How a run differs from the report, or nothing if it reproduced."""
    if any(map(record.is_finding, outcome.symptoms)):
        return ""
    if outcome.timed_out:
        return "The run was stopped at its timeout. --timeout gives it longer."
    if new := [found for found in outcome.symptoms if not record.is_other(found)]:
        return f"Another finding came instead:\n{textwrap.indent(new[0].message, '  ')}"
    if record.finding:
        return "The program ran to its end without that finding."
    for rank in sorted({*record.printed, *outcome.printed}):
        texts = (printed.get(rank, "") for printed in (record.printed, outcome.printed))
        then, now = (re.sub(r"\b0x[0-9a-f]{6,}", "0x…", text).splitlines() for text in texts)
        if lines := list(difflib.unified_diff(then, now, "report", "here", n=1, lineterm="")):
            return "\n  ".join([f"Rank {rank} printed something else:", *lines[:MAX_DIFF_LINES]])
    return ""


def check_needs(record: Record, outcome: Run) -> None:
    """A run that lacked a module or a file says nothing about the bug."""
    for found in outcome.symptoms:
        if found.error in ("ModuleNotFoundError", "FileNotFoundError") and not record.is_other(
            found
        ):
            raise CannotRunError(
                f"The report cannot run here. {found.headline}\n"
                "Install what it needs, or put it beside the report."
            )


def environment_table(then: dict[str, str], now: dict[str, str]) -> str:
    names = [name for name in then | now if then.get(name) != now.get(name)]
    if not names:
        return "The environment is the same as the report's."
    rows = [(name, then.get(name, "–"), now.get(name, "–")) for name in names]
    return columns([("Environment", "report", "here"), *rows])
