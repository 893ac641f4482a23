"""Findings for a cell that failed: the cause first, with its consequences folded into it."""

import re
import signal
from collections.abc import Collection, Mapping
from dataclasses import replace

from rankbook._core.findings import INTERRUPTED, QUIT, TIMED_OUT, Finding, Kind
from rankbook._core.protocol import Frame, Raised, State
from rankbook._core.records import Call
from rankbook._core.text import alike, call_label, plural, ranks_label
from rankbook._diagnose import deadlock, stalls
from rankbook._diagnose.hints import TIMEOUT, hints
from rankbook._diagnose.scene import Scene, agree, folded, innermost, step_remark

_ADDRESS = re.compile(r"0x[0-9a-f]{6,}")
_SIGNAL_HINTS = {
    "SIGKILL": "The system kills a process this way when memory runs out.",
    "SIGTERM": "A launcher, a scheduler or a person ends a process this way.",
    "SIGSEGV": "Native code touched memory that it does not own.",
    "SIGBUS": "This often means that shared memory (/dev/shm) or the disk is full.",
}


def diagnose(scene: Scene) -> tuple[list[Finding], list[Call]]:
    """The findings, and the calls at which the ranks part."""
    own = _causes(scene)
    abandoned = waiting_on(scene, {*scene.deaths, *scene.raised})
    effects = _left_waiting(scene, abandoned)
    if cut_off := sorted({*scene.raised} - {*own}):
        where = scene.line(innermost(scene.raised[cut_off[0]].frames))
        effects.append(f"  {ranks_label(cut_off)} then lost the connection, {where}".rstrip(", "))

    findings: list[Finding] = []
    for ranks in alike(
        {r: d.machine or (d.code, *d.stack) for r, d in scene.deaths.items()}
    ).values():
        findings.append(_crash(scene, ranks, [] if findings else effects))
    same = alike({r: (e.transport or _ADDRESS.sub("", e.text), *e.frames) for r, e in own.items()})
    for ranks in sorted(same.values(), key=lambda ranks: min(own[rank].time for rank in ranks)):
        findings.append(_error(scene, ranks, [] if findings else effects))
    marked, stall = list(scene.stuck.values()), None
    if held := next(filter(None, (scene.states[rank].held for rank in scene.stuck)), None):
        stall, marked = stalls.mismatch(scene, held)
    elif rest := {rank: call for rank, call in scene.stuck.items() if rank not in abandoned}:
        stall = stalls.hang(scene, rest)
    if stall:
        findings.append(_behind_clean_up(scene, stall, marked) or stall)
    return findings, marked


def _causes(scene: Scene) -> dict[int, Raised]:
    """The exceptions that do not just follow from a peer's death, error or timeout."""
    own = {rank: raised for rank, raised in scene.raised.items() if not raised.transport}
    if own or scene.deaths:
        return own
    timed_out = {rank: raised for rank, raised in scene.raised.items() if TIMEOUT in raised.text}
    return timed_out or dict(scene.raised)


def _behind_clean_up(scene: Scene, stall: Finding, calls: list[Call]) -> Finding | None:
    """An exception that sent some ranks into a `finally` or `except` with a call of its own."""
    raised = {call.rank: call._handling for call in calls if call._handling}
    if not raised or len(raised) == len(scene.sent_to) or not {*raised} <= {*stall.ranks}:
        return None
    effects = [
        "While it was being handled:",
        *(fact.replace("\n", "\n  ") for fact in stall._facts),
    ]
    return _error(replace(scene, raised=raised), sorted(raised), [f"  {line}" for line in effects])


def waiting_on(scene: Scene, causes: Collection[int]) -> dict[int, Call]:
    """The stuck ranks that wait for one of `causes`, directly or through each other."""
    found: dict[int, Call] = {}
    while more := {
        rank: call
        for rank, call in scene.stuck.items()
        if rank not in found and not scene.states[rank].held
        if deadlock.absent(call, scene.states, scene.deaths) & {*causes, *found}
    }:
        found |= more
    return found


def _left_waiting(scene: Scene, calls: Mapping[int, Call]) -> list[str]:
    rows, rest = folded(alike({r: (call_label(c), scene.site(c)) for r, c in calls.items()}))
    return [
        agree(f"  {ranks_label(ranks)} {{was}} left waiting in ", ranks)
        + f"{what}, {where}".replace("\n", "\n    ")
        for (what, where), ranks in rows.items()
    ] + rest


def _error(scene: Scene, ranks: list[int], effects: list[str]) -> Finding:
    raised = scene.raised[ranks[0]]
    first, *rest = raised.text.splitlines()
    lines = [f"Error on {ranks_label(ranks)}: {first}", *(f"  {line}" for line in rest)]
    if raised.kind == QUIT:
        lines = [f"Stopped, because you quit the debugger on {ranks_label(ranks)}."]
    lines += [f"  {line}" for line in scene.stack([f for f in raised.frames if f.file != "bdb"])]
    cause = raised.cause
    while cause:
        lines.append(f"  after {cause.text}")
        lines += [f"    {line}" for line in scene.stack(cause.frames)]
        cause = cause.cause
    lines += [*effects, *step_remark([raised.step])]
    lines += hints(raised.text, in_lab=not scene.recorded)
    if raised.name and raised.name in scene.notebook_names:
        lines.append(
            f"`{raised.name}` exists in the notebook, but the ranks are processes of their own.\n"
            f'Send it with lab["{raised.name}"] = {raised.name}, or import it in a %%px cell.'
        )
    finding = _finding(Kind.ERROR, scene, ranks, innermost(raised.frames), lines)
    own = (f.line for f in raised.frames if (f.file, f.function) == (scene.cell, "<module>"))
    return replace(finding, _error=raised.kind, _reason=first, _lines=tuple(own))


def _steps_before_crash(scene: Scene, ranks: list[int]) -> list[str]:
    """A dead rank's own count is from when it was last heard of. Its peers' counts are exact."""
    steps = [raised.step for raised in scene.raised.values() if raised.transport]
    steps += [call._step for call in waiting_on(scene, ranks).values()]
    if done := max(steps, default=0):
        return [f"Its peers got as far as optimizer step {done}, counting from 0."]
    done = max((scene.states[rank].step for rank in ranks if rank in scene.states), default=0)
    return [f"It came after at least {plural(done, 'optimizer step')}."] if done else []


def _crash(scene: Scene, ranks: list[int], effects: list[str]) -> Finding:
    death, hint = scene.deaths[ranks[0]], None
    if death.machine:
        how = f"the machine {death.machine} no longer answers"
    elif death.how:
        how = death.how
    elif death.code < 0:
        names = {int(member): member.name for member in signal.Signals}
        name = names.get(-death.code, "a signal")
        how, hint = f"killed by {name} (signal {-death.code})", _SIGNAL_HINTS.get(name)
    else:
        how = f"exited with code {death.code}"
    last = [call for rank in ranks if rank in scene.states for call in scene.states[rank].recent]
    if death.code == -signal.SIGABRT and any(c.op == "recv" and c.peer is None for c in last):
        hint = "gloo aborts when an irecv from any source gets a message larger than its buffer."
    lines = [f"Crash of {ranks_label(ranks)}: {how}."]
    if death.stack:
        lines.append("  last seen at" if death.stale else "  the last line of Python was")
        lines += [f"    {line}" for line in scene.stack(death.stack)]
    lines += effects
    lines += _steps_before_crash(scene, ranks)
    return _finding(
        Kind.CRASH, scene, ranks, innermost(death.stack), [*lines, *filter(None, [hint])]
    )


def halted(scene: Scene, timeout: float | None) -> Finding:
    """The finding for a cell that the user, or their timeout, stopped."""
    ranks = [rank for rank in scene.sent_to if rank in scene.running] or list(scene.sent_to)
    # The ranks to look at are those that the others were waiting for.
    ranks = [r for r in ranks if not deadlock.blocked_in(scene.states.get(r, State()))] or ranks
    place = innermost(scene.states.get(ranks[0], State()).stack)
    reason = "Interrupted." if timeout is None else f"Stopped at the timeout of {timeout:g} s."
    finding = _finding(Kind.ERROR, scene, ranks, place, [reason, *stacks(scene, scene.sent_to)])
    return replace(finding, _error=INTERRUPTED if timeout is None else TIMED_OUT)


def stacks(scene: Scene, ranks: Collection[int]) -> list[str]:
    """Every rank's stack, equal ones merged."""

    def whereabouts(rank: int) -> tuple[str, ...]:
        state = scene.states.get(rank)
        if rank in scene.deaths:
            return ("died",)
        if rank in scene.raised:
            return (f"raised {scene.raised[rank].text.splitlines()[0]}",)
        if state is None:
            return ("no answer: in native code that holds the GIL, or not being scheduled",)
        calls = deadlock.unmet(state, scene.states) or state.waits
        what = f"wait{{s}} in {call_label(calls[0])}" if calls else "running"
        what = "wait{s} for a lock, event or queue" if state.parked and not calls else what
        threads = [f"a thread is at {scene.line(frame)}" for frame in state.threads]
        return (what if rank in scene.running else "idle", *scene.stack(state.stack), *threads)

    lines = []
    for (what, *stack), group in alike({rank: whereabouts(rank) for rank in ranks}).items():
        lines += [f"  {ranks_label(group)}: {agree(what, group)}", *(f"    {s}" for s in stack)]
    return lines


def _finding(
    kind: Kind, scene: Scene, ranks: list[int], place: Frame | None, lines: list[str]
) -> Finding:
    file, line = (place.file, place.line) if place else (scene.cell, 0)
    return Finding(kind, tuple(ranks), file, line, "\n".join(lines), _facts=tuple(lines))
