"""The process that owns the self-test's lab. It tells the command what it begins and ends."""

import json
import os
import resource
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from rankbook._core.devices import DevicePlan, TooFewDevicesError
from rankbook._features.selftest import rows
from rankbook._features.selftest.judge import CaseError, Runs, run_case
from rankbook._features.selftest.table import FAILED, NOT_CHECKED, PASSED

# In the log, what comes before this line is about earlier cases.
NEW_CASE = "rankbook selftest: next case"


class SelftestJob(NamedTuple):
    ranks: int | None
    backend: str | None
    device: str | None
    timeout: float
    rows: list[str]


class Restarts(Runs, Protocol):
    def restart(self) -> None: ...

    def stop(self) -> None: ...


def work(job: SelftestJob, start: Callable[..., Restarts]) -> None:
    """`start` makes a lab. An exception here is in the log before the events end."""
    events = os.dup(1)
    # What the cells and the backend print must not end up among the events.
    os.dup2(2, 1)

    def tell(event: str, **fields: Any) -> None:
        os.write(events, json.dumps({"event": event, **fields}).encode() + b"\n")

    # A rank dies on purpose, and its core dump could take gigabytes.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if not (plan := _plan(job, tell)):
        return
    lab = start(len(plan.devices), backend=plan.backend, device=plan.devices, seed=0)
    try:
        sound = True
        for row in job.rows:
            if not sound:
                lab.restart()
            sound = _run_row(row, lab, plan, job.timeout, tell)
    finally:
        lab.stop()


def _plan(job: SelftestJob, tell: Callable[..., None]) -> DevicePlan | None:
    from rankbook._features.selftest import on_rank

    tell("software", versions=on_rank.software())
    machine = on_rank.look_at_machine()
    try:
        plan = rows.choose(job.ranks, job.backend, job.device, machine)
    except TooFewDevicesError as error:
        tell("refused", text=f"{error.problem} Try fewer --ranks, or --device cpu.")
    except ValueError as error:
        tell("refused", text=str(error))
    else:
        tell("devices", plan=plan, names=on_rank.device_names(plan))
        return plan
    return None


def _run_row(
    row: str, lab: Runs, plan: DevicePlan, timeout: float, tell: Callable[..., None]
) -> bool:
    """False if a check failed, which may have left the ranks in any state."""
    passed = True
    for column, cases, note in rows.checks(row, plan):
        outcome, text = PASSED if cases else NOT_CHECKED, note
        try:
            for case in cases:
                print(NEW_CASE, flush=True)
                tell("begin", row=row, column=column)
                run_case(case, lab, timeout)
        except Exception as error:
            outcome, passed = FAILED, False
            text = str(error) if isinstance(error, CaseError) else traceback.format_exc()
        tell("end", row=row, column=column, outcome=outcome, text=text)
    tell("row", row=row)
    return passed
