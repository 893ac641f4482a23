"""Compares a run with the report."""

import difflib
import os
import re
import textwrap

from rankbook._core.terminal import CannotRunError
from rankbook._core.text import columns
from rankbook._features.report.record import Record
from rankbook._features.report.replay.runner import ReplayRun
from rankbook._scrub.scrubber import Scrubber

MAX_DIFF_LINES = 20


def difference(record: Record, outcome: ReplayRun) -> str:
    """How a run differs from the report, or nothing if it reproduced."""
    if any(map(record.is_finding, outcome.symptoms)):
        return ""
    if outcome.timed_out:
        return "The run was stopped at its timeout. --timeout gives it longer."
    if new := [found for found in outcome.symptoms if not record.is_other(found)]:
        return f"There was another finding instead:\n{textwrap.indent(new[0].message, '  ')}"
    if record.finding:
        return "The program ran to its end without that finding."
    for rank in sorted({*record.printed, *outcome.printed}):
        texts = (printed.get(rank, "") for printed in (record.printed, outcome.printed))
        then, now = (_comparable(text, record) for text in texts)
        if lines := list(difflib.unified_diff(then, now, "report", "here", n=1, lineterm="")):
            return "\n  ".join([f"Rank {rank} printed something else:", *lines[:MAX_DIFF_LINES]])
    return ""


def _comparable(output: str, record: Record) -> list[str]:
    """Scrubbed alike, whichever release wrote the report, and without what differs by chance."""
    scrub = Scrubber([], {})
    for name in record.withheld:
        scrub.withhold(name, os.environ.get(name, ""))
    output = re.sub(r"(?<=SCRUBBED_)\d+", "…", scrub(output))
    return re.sub(r"\b0x[0-9a-f]{6,}", "0x…", output).splitlines()


def lacking(record: Record) -> list[str]:
    """What there is to say about the environment variables that the report withholds."""
    unset = [name for name in record.withheld if name not in os.environ]
    taken = [name for name in record.withheld if name in os.environ]
    opening = "The report lacks the values of these environment variables"
    sentences = {
        f"{opening}: {', '.join(unset)}. If the code needs one, set it in this shell.": unset,
        f"{opening}, so they are taken from this shell: {', '.join(taken)}.": taken,
    }
    return [sentence for sentence, names in sentences.items() if names]


def check_needs(record: Record, outcome: ReplayRun) -> None:
    """A run that lacked a module, a file or a variable says nothing about the bug."""
    unset = [name for name in record.withheld if name not in os.environ]
    for found in outcome.symptoms:
        if record.is_other(found):
            continue
        if name := next((name for name in unset if found.reason == f"KeyError: {name!r}"), ""):
            raise CannotRunError(
                f"The report cannot run here. It lacks the value of {name}, which the code reads.\n"
                "Set that variable in this shell."
            )
        if found.error in ("ModuleNotFoundError", "FileNotFoundError"):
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
