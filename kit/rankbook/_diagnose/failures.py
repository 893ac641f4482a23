"""Findings for a cell that failed: the cause first, together with its effects on other ranks."""

import re
import signal
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from rankbook._core.findings import (
    INTERRUPTED,
    QUIT,
    TIMED_OUT,
    Finding,
    Kind,
    Parts,
    Reader,
    indented,
)
from rankbook._core.paths import Route
from rankbook._core.protocol import Frame, Raised, State
from rankbook._core.records import Call
from rankbook._core.text import alike, call_label, plural, ranks_label
from rankbook._diagnose import deadlock, models, stalls
from rankbook._diagnose.hints import TIMEOUT, UNFINISHED, hints, tips
from rankbook._diagnose.paths import forks, leads, wording
from rankbook._diagnose.remedies import Advice
from rankbook._diagnose.scene import Activity, Scene, folded, innermost, step_remark

_ADDRESS = re.compile(r"0x[0-9a-f]{6,}")
# As gloo, NCCL and the system word it.
_CLOSED = re.compile(r"(?i)connection (closed|reset)|broken pipe|network error")
_NOBODY_DIED = (
    "No rank has died, so a connection between living ranks was closed. Either the network closed "
    "it, or a peer did, by destroying the group or by running into its own timeout."
)
_SIGNAL_HINTS = {
    "SIGKILL": "The system kills a process this way when memory runs out.",
    "SIGTERM": "A launcher, a scheduler or a person ends a process this way.",
    "SIGSEGV": "Native code accessed memory that it does not own.",
    "SIGBUS": "This often means that shared memory (/dev/shm) or the disk is full.",
}
_WITHOUT_A_CODE = {
    "vanished": "it vanished without a trace, as on SIGKILL or when memory runs out",
    "silent": "not proved, but it stopped writing while its peers waited",
}


def diagnose(scene: Scene) -> tuple[list[Finding], list[Call]]:
    """The findings, and the calls at which the ranks diverge."""
    own = _causes(scene)
    abandoned = waiting_on(scene, {*scene.deaths, *scene.raised})
    effects = _left_waiting(scene, abandoned)
    if disconnected := sorted({*scene.raised} - {*own}):
        where = scene.line(innermost(scene.raised[disconnected[0]].frames))
        effect = f"{ranks_label(disconnected)} then lost the connection"
        effects.append(", ".join(filter(None, [effect, where])))

    findings: list[Finding] = []
    for ranks in alike(
        {r: d.machine or (d.code, *d.stack) for r, d in scene.deaths.items()}
    ).values():
        findings.append(_crash(scene, ranks, [] if findings else effects))
    same = alike({r: (e.transport or _ADDRESS.sub("", e.text), *e.frames) for r, e in own.items()})
    for ranks in sorted(same.values(), key=lambda ranks: min(own[rank].time for rank in ranks)):
        findings.append(_error(scene, ranks, [] if findings else effects))
    if silent := _silent_failures(scene):
        findings.append(_failed_call(scene, silent))
    marked, stall = list(scene.stuck.values()), None
    held, waiting = stalled(scene)
    if held:
        stall, marked = stalls.mismatch(scene, held)
    elif waiting:
        stall = stalls.hang(scene, waiting)
    if stall:
        findings.append(_error_before_cleanup(scene, stall, marked) or stall)
    return findings, marked


def stalled(scene: Scene) -> tuple[Call | None, dict[int, Call]]:
    """The first call that is held back, and the ranks that wait for none that has failed."""
    silent = _silent_failures(scene)
    abandoned = {*waiting_on(scene, {*scene.deaths, *scene.raised, *silent}), *silent}
    held = filter(None, (scene.states[rank].held for rank in sorted(scene.stuck)))
    first = min(held, key=lambda call: call._sequence.number, default=None)
    return first, {rank: call for rank, call in scene.stuck.items() if rank not in abandoned}


def routes(scene: Scene) -> list[Route]:
    """The routes whose forks the ranks should read, for the finding to say why they disagree."""
    held, waiting = stalled(scene)
    if held:
        found = leads.of_mismatch(scene, stalls.arrived(scene.states, held))
    else:
        found = leads.of_hang(scene, waiting)
    return [*dict.fromkeys(lead.route for lead in found)]


def _causes(scene: Scene) -> dict[int, Raised]:
    """The exceptions that do not just follow from a peer's death, error or timeout."""
    own = {rank: raised for rank, raised in scene.raised.items() if not raised.transport}
    if own or scene.deaths:
        return own
    timed_out = {rank: raised for rank, raised in scene.raised.items() if TIMEOUT in raised.text}
    return timed_out or dict(scene.raised)


def _silent_failures(scene: Scene) -> dict[int, tuple[Call, str]]:
    """The failed calls that hold a rank up, where no death or uncaught exception tells of them."""
    explained = {*scene.deaths, *scene.raised}
    explained |= {*waiting_on(scene, explained)}
    waits = [call._sequence for rank, call in scene.stuck.items() if rank not in explained]
    return {
        rank: (call, text)
        for rank, state in sorted(scene.states.items())
        for call, text in reversed(state.failed)
        if rank not in explained
        if any(c == call._sequence.channel and n >= call._sequence.number for c, n in waits)
    }


def _failed_call(scene: Scene, failed: Mapping[int, tuple[Call, str]]) -> Finding:
    call, text = next(iter(failed.values()))
    ranks = [rank for rank, (own, _) in failed.items() if own._sequence == call._sequence]
    waiting = waiting_on(scene, failed) | {r: c for r, c in scene.stuck.items() if r in failed}
    headline = f"Error on {ranks_label(ranks)}: {call_label(call)} failed. {text}"
    rows = [*filter(None, [scene.line(call)]), *_left_waiting(scene, dict(sorted(waiting.items())))]
    parts = Parts(headline, rows, [*_closed_connection(scene, text), *step_remark([call._step])])
    return _finding(Kind.ERROR, scene, ranks, Frame(call.file, call.line, "", True), parts)


def _closed_connection(scene: Scene, text: str) -> list[str]:
    """gloo's own text blames a crash. A recording may just lack the rank that crashed."""
    heard = all(rank in scene.states for rank in scene.sent_to if rank in scene.running)
    alive = heard and not (scene.deaths or scene.recorded)
    return [_NOBODY_DIED] if alive and _CLOSED.search(text) else []


def _error_before_cleanup(scene: Scene, stall: Finding, calls: list[Call]) -> Finding | None:
    """An exception that is still on its way out, through a block with a call of its own."""
    raised = {
        call.rank: call._handling
        for call in calls
        if call._handling and not forks.is_catching(leads.trail(scene, call.rank).stack)
    }
    if not raised or len(raised) == len(scene.sent_to) or not {*raised} <= {*stall.ranks}:
        return None
    later = stall._parts
    effects = ["While it was being handled:", later.headline, *indented(later.rows), *later.notes]
    return _error(replace(scene, raised=raised), sorted(raised), effects)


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
    rows, rest = folded(
        {
            rank: Activity("were", f"left waiting in {call_label(call)}", *scene.site(call))
            for rank, call in calls.items()
        }
    )
    lines = []
    for row, ranks in rows.items():
        lines.append(", ".join([f"{ranks_label(ranks)} {row.of(ranks)}", *row.where[:1]]))
        lines += indented(row.where[1:])
    return lines + rest


def _error(scene: Scene, ranks: list[int], effects: list[str]) -> Finding:
    raised = scene.raised[ranks[0]]
    first, *rows = models.shortened(raised)
    headline = f"Error on {ranks_label(ranks)}: {first}"
    if raised.kind == QUIT:
        headline, rows = f"Stopped, because you quit the debugger on {ranks_label(ranks)}.", []
    rows += scene.stack([frame for frame in raised.frames if frame.file != "bdb"])
    texts, cause = [raised.text], raised.cause
    while cause:
        texts.append(cause.text)
        rows += [f"after {cause.text}", *indented(scene.stack(cause.frames))]
        cause = cause.cause
    own_tips = tips(raised.text)
    if raised.name and raised.name in scene.notebook_names:
        tip = (
            f"`{raised.name}` exists in the notebook, but the ranks are separate processes.\n"
            f'Send it with lab["{raised.name}"] = {raised.name}, or import it in a %%px cell.'
        )
        own_tips.append((Reader.NOTEBOOK, tip))
    notes, advice = models.explain(raised.clue)
    if UNFINISHED in raised.text and (caught := wording.caught_by_some(scene, scene.sent_to)):
        notes, advice = notes + caught, [Advice.AFTER_CATCHING]
    if raised.transport:
        notes += _closed_connection(scene, raised.text)
    notes += step_remark([raised.step])
    own = (f.line for f in raised.frames if (f.file, f.function) == (scene.cell, "<module>"))
    return _finding(
        Kind.ERROR,
        scene,
        ranks,
        innermost(raised.frames),
        Parts(headline, rows + effects, notes, advice or hints(raised.text), own_tips),
        _error=raised.kind,
        _raised=tuple(texts),
        _lines=tuple(own),
    )


def _steps_before_crash(scene: Scene, ranks: list[int]) -> list[str]:
    """A dead rank's own count is from its last report. Its peers' counts are exact."""
    steps = [raised.step for raised in scene.raised.values() if raised.transport]
    steps += [call._step for call in waiting_on(scene, ranks).values()]
    if done := max(steps, default=0):
        return [f"Its peers had completed {plural(done, 'optimizer step')}."]
    done = max((scene.states[rank].step for rank in ranks if rank in scene.states), default=0)
    return [f"It happened after at least {plural(done, 'optimizer step')}."] if done else []


def _crash(scene: Scene, ranks: list[int], effects: list[str]) -> Finding:
    death, hint = scene.deaths[ranks[0]], ""
    if death.machine:
        how = f"the machine {death.machine} no longer answers"
    elif death.sign:
        how = _WITHOUT_A_CODE[death.sign]
    elif death.code < 0:
        names = {int(member): member.name for member in signal.Signals}
        name = names.get(-death.code, "a signal")
        how, hint = f"killed by {name} (signal {-death.code})", _SIGNAL_HINTS.get(name, "")
    else:
        how = f"exited with code {death.code}"
    last = [call for rank in ranks if rank in scene.states for call in scene.states[rank].recent]
    if death.code == -signal.SIGABRT and any(c.op == "recv" and c.peer is None for c in last):
        hint = "gloo aborts when an irecv from any source gets a message larger than its buffer."
    rows = []
    if death.stack:
        rows.append("last seen at" if death.stale else "the last line of Python was")
        rows += indented(scene.stack(death.stack))
    headline = f"Crash of {ranks_label(ranks)}: {how}."
    parts = Parts(headline, rows + effects, [*_steps_before_crash(scene, ranks), hint])
    return _finding(Kind.CRASH, scene, ranks, innermost(death.stack), parts)


def halted(scene: Scene, timeout: float | None) -> Finding:
    """The finding for a cell that the user, or their timeout, stopped."""
    ranks = [rank for rank in scene.sent_to if rank in scene.running] or list(scene.sent_to)
    # The ranks to look at are those that the others were waiting for.
    ranks = [r for r in ranks if not deadlock.blocked_in(scene.states.get(r, State()))] or ranks
    place = innermost(scene.states.get(ranks[0], State()).stack)
    reason = "Interrupted." if timeout is None else f"Stopped at the timeout of {timeout:g} s."
    parts = Parts(reason, stacks(scene, scene.sent_to))
    error = INTERRUPTED if timeout is None else TIMED_OUT
    return _finding(Kind.ERROR, scene, ranks, place, parts, _error=error)


def stacks(scene: Scene, ranks: Collection[int]) -> list[str]:
    """Every rank's stack, with equal ones merged."""

    def doing(rank: int) -> Activity:
        state = scene.states.get(rank)
        if rank in scene.deaths:
            return Activity("died")
        if rank in scene.raised:
            return Activity("raised", scene.raised[rank].text.splitlines()[0])
        if state is None:
            return Activity(
                "", "no answer: in native code that holds the GIL, or not being scheduled"
            )
        if rank not in scene.running:
            return Activity("", "idle")
        if calls := deadlock.unmet(state, scene.states) or state.waits:
            return Activity("wait", f"in {call_label(calls[0])}")
        if state.parked:
            return Activity("wait", "for a lock, event or queue")
        return Activity("", "running")

    def stack(rank: int) -> tuple[str, ...]:
        if rank in scene.deaths or rank in scene.raised or not (state := scene.states.get(rank)):
            return ()
        threads = [f"a thread is at {scene.line(frame)}" for frame in state.threads]
        return *scene.stack(state.stack), *threads

    lines = []
    for (row, frames), group in alike({rank: (doing(rank), stack(rank)) for rank in ranks}).items():
        lines += [f"{ranks_label(group)}: {row.of(group)}", *indented(frames)]
    return lines


def _finding(
    kind: Kind, scene: Scene, ranks: list[int], place: Frame | None, parts: Parts, **facts: Any
) -> Finding:
    file, line = (place.file, place.line) if place else (scene.cell, 0)
    return Finding._of(kind, ranks, file, line, parts, **facts)
