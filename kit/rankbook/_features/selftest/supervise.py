"""Keeps the time for the self-test's worker, so that a row which never ends stops no other."""

import json
import select
import subprocess

from rankbook._core.devices import DevicePlan
from rankbook._core.processes import ProcessTree
from rankbook._core.terminal import CannotRunError
from rankbook._core.wire import JsonLines
from rankbook._features.selftest.table import FAILED, Table
from rankbook._features.selftest.worker import NEW_CASE, SelftestJob

# In seconds: for a first import from a network file system, and for a lab to stop a cell that has
# timed out and to recover.
LOADING, MARGIN = 300.0, 30.0
_LOG_LINES = 20


def supervise(command: list[str], job: SelftestJob, table: Table) -> None:
    """Fills the table. `command` starts a worker, and a new one replaces any that is lost."""
    while left := table.left():
        arguments = [*command, json.dumps(job._replace(rows=left))]
        tree = ProcessTree(arguments, stdout=subprocess.PIPE)
        try:
            under_way, why = _follow(tree, job.timeout + MARGIN, table)
        finally:
            log = (tree.stop() or "").rpartition(NEW_CASE)[2].strip()
        text = "\n".join([why, *log.splitlines()[-_LOG_LINES:]])
        if under_way:
            table.note(*under_way, FAILED, text)
            table.end_row(under_way[0])
        elif table.left() == left:
            table.abandon(text)


def _follow(tree: ProcessTree, limit: float, table: Table) -> tuple[tuple[str, str] | None, str]:
    """Until the worker ends or is silent. Returns the check that it was in, and what happened."""
    events, lines, patience = tree.process.stdout, JsonLines(), LOADING
    under_way: tuple[str, str] | None = None
    assert events
    while select.select([events], [], [], patience)[0]:
        if not (data := events.read(1 << 16)):
            return under_way, "The lab's own process ended."
        for event in lines.feed(data):
            match event.pop("event"):
                case "refused":
                    raise CannotRunError(event["text"])
                case "software":
                    table.software(event["versions"])
                case "devices":
                    table.devices(DevicePlan(*event["plan"]), event["names"])
                case "begin":
                    under_way, patience = (event["row"], event["column"]), limit
                    table.begin(event["row"])
                case "end":
                    table.note(**event)
                case "row":
                    under_way = None
                    table.end_row(event["row"])
    return under_way, f"The lab gave no answer for {patience:g} s."
