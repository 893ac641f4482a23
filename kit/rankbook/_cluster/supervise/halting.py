"""Ends a failed cell on every rank."""

import time
from collections.abc import Callable

from rankbook._cluster.supervise import inquiry, recovery
from rankbook._cluster.supervise.ledger import TaskLedger
from rankbook._cluster.supervise.repair import repair_models
from rankbook._cluster.supervise.task import Task
from rankbook._core.findings import Finding, Kind, Parts
from rankbook._core.text import agree, file_label, ranks_label
from rankbook._diagnose import deadlock, failures
from rankbook._diagnose.scene import Scene

# Seconds that a rank may take to stop, when it is blocked in a call or nobody can interrupt.
GRACE = 5.0
# Seconds for the messages that are on their way to arrive. gloo loses track of one that is
# half sent at an abort, and its group then keeps its threads and sockets until its timeout.
SETTLING = 0.04

# Called with the task and some lines on its state, whenever those may have changed.
Listener = Callable[[Task, list[str]], None]


def fail(
    ledger: TaskLedger,
    culprits: list[Task],
    scene: Scene,
    *extra: Finding,
    remark: str = "",
    listen: Listener | None = None,
    grace: float | None = None,
) -> None:
    """Name the cause, stop every task, and give the ranks a working group again."""
    inquiry.add_paths(ledger.cluster, scene)
    findings, marked = failures.diagnose(scene)
    findings += extra
    blocked = {rank for rank, state in scene.states.items() if deadlock.blocked_in(state)}
    marked = marked or [c for rank in blocked for c in deadlock.blocked_in(scene.states[rank])]
    abandoned = _stop(ledger, culprits[0], findings, blocked, listen, grace)
    unusable = ledger.device_errors()
    ledger.cluster.kill(unusable)
    gone, deaths = {*ledger.deaths, *abandoned, *unusable}, dict(ledger.deaths)
    outcomes = [outcome for task in ledger.tasks for outcome in task.outcomes.values()]
    remarks, jobs = [remark], [task.job.id for task in ledger.tasks]
    if abandoned:
        remarks.append(f"{ranks_label(abandoned).capitalize()} did not stop in time.")
    if unusable:
        remarks.append("After such an error, a process cannot use its device again.")
    if unseen := {rank: error for rank, error in unusable.items() if rank not in scene.raised}:
        findings += failures.diagnose(Scene(scene.cell, scene.sent_to, raised=unseen))[0]
    if (
        gone
        or blocked
        or ledger.aborting
        or any(o.broken or o.unfinished or (o.stopped and o.calls) for o in outcomes)
    ):
        partial = {rank: ledger.partial.get(rank, []) for rank in blocked}
        partial |= {rank: names for rank, names in ledger.partial.items() if names}
        if culprits[0].cell.scratch:
            # Its buffers are rankbook's own, and are gone.
            partial = {rank: [] for rank in partial}
        suspects = {
            rank: [name for name in outcome.suspects if name not in partial.get(rank, ())]
            for task in ledger.tasks
            for rank, outcome in task.outcomes.items()
            if outcome.suspects is not None
        }
        summary, more = recovery.recover(ledger.cluster, gone, partial, suspects, jobs)
        remarks.append(summary)
        deaths |= more
    else:
        ledger.cluster.send(ledger.cluster.ranks, "resume")
        trained = any(outcome.trained for outcome in outcomes)
        advice = repair_models(ledger.cluster, jobs) if trained else []
        remarks.append("\n".join(["Your variables are kept.", *advice]))
    if late := {rank: death for rank, death in deaths.items() if rank not in scene.deaths}:
        findings += failures.diagnose(Scene(scene.cell, scene.sent_to, deaths=late))[0]
        scene.deaths = deaths
    if findings:
        findings[-1]._revise(lab=[" ".join(filter(None, remarks))])
    for task in [*culprits, *(other for other in ledger.tasks if other not in culprits)]:
        own = findings
        if task not in culprits:
            own = _also_stopped(task, culprits[0], findings, remarks)
        ledger.complete(task, own, scene, marked if task in culprits else [])
    ledger.deaths, ledger.partial, ledger.poll_errors = {}, {}, {}
    ledger.poller.restart()


def _stop(
    ledger: TaskLedger,
    task: Task,
    findings: list[Finding],
    blocked: set[int],
    listen: Listener | None,
    grace: float | None,
) -> set[int]:
    """Stop every job. Returns the ranks that had to be killed for that."""
    ledger.partial, ledger.aborting = {}, bool(blocked)
    ledger.stop_token = next(ledger.cluster.tokens)
    ledger.cluster.send(ledger.cluster.ranks, "prepare_abort")
    began, sent = time.monotonic(), 0.0
    while {*ledger.cluster.engines} - {*ledger.partial} and time.monotonic() < began + 0.5:
        ledger.receive(0.05)
    time.sleep(SETTLING)
    freeing = GRACE if ledger.cluster.watching else 0.5
    while running := ledger.running(ledger.tasks):
        # The others' aborts may wait for such a rank, whose own may never return.
        ledger.cluster.kill(ledger.device_errors())
        now = time.monotonic()
        if now > sent + 0.1:
            sent = now
            ledger.cluster.send(
                ledger.cluster.ranks, "stop", ledger.aborting, token=ledger.stop_token
            )
        ledger.receive(0.05)
        waited = now - began
        # Even after a second interrupt, the ranks that can stop get a moment to.
        overdue = waited > (1.5 if ledger.interrupts else grace or float("inf"))
        if overdue or (running <= blocked and waited > freeing):
            running = ledger.running(ledger.tasks)
            ledger.cluster.kill(running)
            return running
        if listen and waited > 1:
            who = f"{ranks_label(running).capitalize()} {agree('are', running)}"
            lines = [finding.message for finding in findings[:1]]
            hint = "Interrupt again to replace it now, without its variables."
            listen(task, [*lines, f"{who} in native code and will stop when it returns.", hint])
    return set()


def _also_stopped(
    task: Task, culprit: Task, causes: list[Finding], remarks: list[str]
) -> list[Finding]:
    """The findings of a task that was under way or queued when another one failed."""
    outcomes = task.outcomes.values()
    if len(outcomes) == len(task.ranks) and not any(o.stopped or o.raised for o in outcomes):
        return []
    other = file_label(culprit.cell.file) or "another job"
    text = f"This cell did not run to its end: the ranks were stopped because of {other}."
    parts = Parts(text, lab=[] if causes else [" ".join(filter(None, remarks))])
    return [*causes, Finding._of(Kind.ERROR, task.ranks, task.cell.file, 0, parts)]
