"""What failed in a recorded job.

A launcher ends every rank once one has gone, and a timeout ends a hang, so most of the errors and
deaths on record only follow from something else. The proof of a hang uses only counts of calls,
so it holds although the ranks were seen at different times.
"""

import signal
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from rankbook._core.findings import Finding, Kind, indented
from rankbook._core.protocol import Death, Frame, Raised
from rankbook._core.records import Call
from rankbook._core.text import alike, call_label, duration_label, plural, ranks_label
from rankbook._diagnose import deadlock, failures, stalls
from rankbook._diagnose.hints import TIMEOUT
from rankbook._diagnose.scene import Activity, Scene, innermost, table
from rankbook._features.recording import gaps
from rankbook._features.recording.mismatches import first_mismatch
from rankbook._features.recording.read.trace import Trace
from rankbook._features.recording.states import has_finished, is_disconnected, states_of, trails_of

# A rank's last line may be this many seconds older than its death.
_LAG = 1.0
# A file that ends this long before the others is that of a rank that has stopped writing.
_SILENCE = 5.0
_GLOO_ABORTS = (
    "gloo aborts a rank that gets more data than it expects, so the calls at this line may "
    "differ in shape or splits. That is not proved. `rankbook run` checks each call before gloo "
    "sees it."
)


@dataclass
class RecordingVerdict:
    findings: list[Finding] = field(default_factory=list)
    # The calls at which the ranks diverge.
    marked: list[Call] = field(default_factory=list)
    endings: dict[int, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # The findings that the records suggest, but do not prove.
    unproved: list[Finding] = field(default_factory=list)
    # With no finding: why that does not mean that all is well, and what to say if it does.
    doubts: list[str] = field(default_factory=list)
    all_well: str = ""


def judge(traces: Mapping[int, Trace]) -> RecordingVerdict:
    held = first_mismatch(traces)
    states = states_of(traces, held)
    raised = {rank: error for rank, trace in traces.items() if (error := _raised(trace))}
    deaths = _deaths(traces, raised)
    finished = {rank for rank, trace in traces.items() if has_finished(trace)}
    if any(c.op == "init_process_group" for s in states.values() for c in deadlock.blocked_in(s)):
        # A rank that has destroyed its groups may be on its way to the new one.
        finished = {rank for rank in finished if traces[rank].last.exit == 0}
    running = {*traces} - finished
    size = max(trace.world_size for trace in traces.values())
    script = next((t.last.stack[0].file for t in traces.values() if t.last.stack), "")
    scene = Scene(script, tuple(range(size)), states, running=running, recorded=True)

    still = finished | {r for r, t in traces.items() if _stood_still(t, scene) and not t.last.child}
    stuck = deadlock.stuck(states, still, ())
    scene.trails = trails_of(traces, states, held)
    verdict = RecordingVerdict(endings=_endings(traces, scene, raised, deaths, stuck))
    if held:
        finding, verdict.marked = stalls.mismatch(replace(scene, stuck=stuck), held)
        verdict.findings.append(finding)
    # gloo fails, aborts or hangs on calls that disagree, but sometimes it just carries on.
    explained = bool(held) and any(call.end is None for call in verdict.marked)
    if stuck and not explained:
        found, marked = failures.diagnose(replace(scene, stuck=stuck))
        verdict.findings, verdict.marked = verdict.findings + found, verdict.marked or marked
    if stuck or explained or (held and _has_aborted(deaths)):
        raised = {r: e for r, e in raised.items() if _is_own(e) and r not in stuck}
        own = {r: d for r, d in deaths.items() if _is_fatal(d) and r not in stuck}
        woken = {r for r, t in traces.items() if t.last.raised and not _is_own(t.last.raised)}
        if (waited := max((traces[rank].last.still for rank in stuck), default=0)) >= 1:
            verdict.notes.append(f"The ranks had waited for up to {duration_label(waited)}.")
        verdict.notes += _afterwards(traces, ({*deaths} - {*own}) | woken, deaths)
        deaths = own
    else:
        raised, deaths = _first(traces, raised, deaths, verdict)
        from_outside = not any(map(_is_own, raised.values()))
        from_outside &= all(death.code in (0, -signal.SIGTERM) for death in deaths.values())
        timed_out = any(TIMEOUT in error.text for error in raised.values())
        unknown = [rank for rank in range(size) if rank not in traces or traces[rank].last.cut]
        if (raised or deaths) and from_outside and unknown:
            where = f"{ranks_label(unknown)}, whose record is incomplete"
            verdict.notes[:0] = [f"The cause may be on {where}."]
        elif (raised or deaths) and from_outside and not timed_out:
            verdict.notes[:0] = _waits(traces, scene, finished)
    if raised or deaths:
        _add_failures(verdict, replace(scene, raised=raised, deaths=deaths), traces, {*stuck})
    if not verdict.findings:
        verdict.doubts = _waits(traces, scene, finished)
        verdict.doubts += gaps.in_endings(traces) + gaps.in_calls(traces, states)
        verdict.all_well = "No failure so far. The job is still running."
        if all(trace.last.exit == 0 for trace in traces.values()):
            verdict.all_well = "No failure: every rank finished."
        if dropped := max(trace.dropped for trace in traces.values()):
            earlier = plural(dropped, "earlier call")
            verdict.notes.append(f"Not checked for mismatches: up to {earlier} on each rank.")
    return verdict


def _raised(trace: Trace) -> Raised | None:
    last = trace.last
    # The stack that gives its line is written a moment later.
    if last.child and (last.stack or not last.alive) and not has_finished(trace):
        frames = [frame for frame in last.stack if frame.user]
        return Raised("RuntimeError", last.child, frames, last.time - last.still, last.step)
    return last.raised


def _stood_still(trace: Trace, scene: Scene) -> bool:
    state, last = scene.states[trace.rank], trace.last
    if is_disconnected(trace):
        return bool(state.maybe)
    blocked = deadlock.blocked_in(state) or state.parked
    return bool(blocked) and last.still >= deadlock.patience(state) and not last.abandoned


def _is_own(raised: Raised) -> bool:
    return not raised.transport and raised.kind != "KeyboardInterrupt"


def _is_fatal(death: Death) -> bool:
    """A watchdog or gloo aborts a rank because of another's fault, and a launcher kills it."""
    return death.code not in (0, -signal.SIGABRT, -signal.SIGTERM)


def _has_aborted(deaths: Mapping[int, Death]) -> bool:
    return any(death.code == -signal.SIGABRT for death in deaths.values())


def _deaths(traces: Mapping[int, Trace], raised: Mapping[int, Raised]) -> dict[int, Death]:
    deaths = {}
    lost = [e.time for e in raised.values() if e.transport and TIMEOUT not in e.text]
    waited = max((t.last.time for t in traces.values() if t.last.waits or t.last.maybe), default=0)
    met = _last_alive(traces) if any(t.last.exit is None for t in traces.values()) else {}
    for rank, trace in traces.items():
        last = trace.last
        stack = [frame for frame in last.stack if frame.user]
        if last.late_signal not in (None, signal.SIGTERM) and rank not in raised:
            deaths[rank] = Death(-(last.late_signal or 0), stack)
        if rank in raised or last.exit == 0 or last.abandoned or (last.alive and not last.exit):
            continue
        if last.exit:
            deaths[rank] = Death(last.exit, stack)
            continue
        if last.cut:
            continue
        stack = stack or [
            Frame(c.file, c.line, "<module>", True) for c in trace.calls(slice(-1, None))
        ]
        death = Death(0, [frame for frame in stack if frame.line], stale=True, sign="vanished")
        # A copy of a living rank's file also ends early, but then its peers have gone on.
        outlived = any(met.get(channel, 0) > last.time + 2 * _LAG for channel in trace.channels)
        if not last.vanished or (outlived and last.lacks_calls):
            disconnected = bool(lost) and last.time <= min(lost) + _LAG
            if last.left or outlived or not (disconnected or waited > last.time + _SILENCE):
                continue
            if not disconnected:
                death = death._replace(sign="silent")
        deaths[rank] = death
    return deaths


def _last_alive(traces: Mapping[int, Trace]) -> dict[object, float]:
    """For each channel, when all its members were last known to be alive."""
    met: dict[object, float] = {}
    for trace in traces.values():
        for channel, indices in trace.channels.items():
            starts = trace.rows.start[indices[trace.synchronizing[indices]]]
            met[channel] = max(met.get(channel, 0), float(np.max(starts, initial=0)))
    return met


def _first(
    traces: Mapping[int, Trace],
    raised: dict[int, Raised],
    deaths: dict[int, Death],
    verdict: RecordingVerdict,
) -> tuple[dict[int, Raised], dict[int, Death]]:
    """The exceptions and deaths that belong in a finding. The rest get a note."""
    times = {rank: traces[rank].last.time for rank in deaths}
    own = {rank: error for rank, error in raised.items() if _is_own(error)}
    interrupted = {r: e for r, e in raised.items() if not (e.transport or r in own)}
    disconnected = {rank: error for rank, error in raised.items() if error.transport}
    timed_out = [e.time for e in disconnected.values() if TIMEOUT in e.text or "Store" in e.kind]
    sudden = {rank: death for rank, death in deaths.items() if death.code != -signal.SIGTERM}
    moments = [*(e.time for e in own.values()), *timed_out, *(times[rank] for rank in sudden)]
    if not moments:
        if interrupted:
            moments, own = [-np.inf], interrupted
        elif any(error.time < min(times.values(), default=0) for error in disconnected.values()):
            # The ranks that the launcher ended were still writing after this error.
            moments = [-np.inf]
        else:
            moments, sudden = [min(times.values(), default=0)], deaths
    first = {r: death for r, death in sudden.items() if times[r] <= min(moments) + _LAG}
    verdict.notes += _afterwards(traces, {*deaths} - {*first}, deaths)
    return own | disconnected, first


def _afterwards(
    traces: Mapping[int, Trace], ranks: set[int], deaths: Mapping[int, Death]
) -> list[str]:
    def fate(rank: int) -> str:
        if raised := traces[rank].last.raised:
            if not raised.transport:
                return "got SIGINT"
            return "timed out" if TIMEOUT in raised.text else "lost the connection"
        words = {-signal.SIGTERM: "got SIGTERM", -signal.SIGABRT: "aborted", 0: "vanished"}
        return words.get(deaths[rank].code, "died")

    fates = alike({rank: fate(rank) for rank in ranks})
    parts = [f"{ranks_label(own)} {what}" for what, own in fates.items()]
    return [f"Afterwards, {'; '.join(parts)}."] if parts else []


def _add_failures(
    verdict: RecordingVerdict, scene: Scene, traces: Mapping[int, Trace], explained: set[int]
) -> None:
    gone = {*scene.raised, *scene.deaths}
    waiting = {
        rank: calls[0]
        for rank, state in scene.states.items()
        if rank not in gone and rank not in explained
        if (calls := deadlock.unmet(state, scene.states))
    }
    # With no counts for the dead, anyone would seem to wait for them.
    left = failures.waiting_on(replace(scene, stuck=waiting, deaths={}), gone)
    found, marked = failures.diagnose(replace(scene, stuck=left))
    found.sort(key=lambda finding: min(_when(scene, traces, rank) for rank in finding.ranks))
    for finding in found:
        rank, parts = finding.ranks[0], finding._parts
        if finding.kind == Kind.CRASH and _gloo_may_have_aborted(scene, rank):
            finding._revise(advice=[*parts.advice, _GLOO_ABORTS])
        elif finding._raised and TIMEOUT in finding._raised[0]:
            finding._revise(rows=[*parts.rows, *_latecomers(scene, finding.ranks)])
        if rank in scene.deaths and scene.deaths[rank].sign == "silent":
            verdict.unproved.append(finding)
    verdict.findings += found
    failed = [call for rank in scene.raised for call in scene.states[rank].maybe[:1]]
    verdict.marked = verdict.marked or marked + failed


def _latecomers(scene: Scene, timed_out: tuple[int, ...]) -> list[str]:
    """The ranks that never reached a call that timed out, and where they were last seen."""
    calls = [call for rank in timed_out for call in scene.states[rank].maybe[:1]]
    late = set().union(*(deadlock.absent(call, scene.states) for call in calls))
    places = {r: scene.line(innermost(scene.states[r].stack)) for r in late & scene.states.keys()}
    rows = {
        rank: Activity("were", "last seen at", place) if place else Activity("had", "not arrived")
        for rank, place in places.items()
    }
    return table(rows) if rows else []


def _gloo_may_have_aborted(scene: Scene, rank: int) -> bool:
    """It does so within the call, which is then seldom on disk. Its peers' calls are."""
    death = scene.deaths[rank]
    lines = {
        (c.file, c.line) for s in scene.states.values() for c in s.recent[-1:] if not c._queued
    }
    return death.code == -signal.SIGABRT and any(frame[:2] in lines for frame in death.stack[-1:])


def _when(scene: Scene, traces: Mapping[int, Trace], rank: int) -> float:
    """A rank that died did so some time after its last line."""
    return scene.raised[rank].time if rank in scene.raised else traces[rank].last.time


def _endings(
    traces: Mapping[int, Trace],
    scene: Scene,
    raised: Mapping[int, Raised],
    deaths: Mapping[int, Death],
    stuck: Mapping[int, Call],
) -> dict[int, str]:
    def ending(rank: int) -> str:
        if rank not in traces:
            return "no record"
        if rank in stuck:
            return "stuck"
        if rank in raised:
            return "disconnected" if raised[rank].transport else "raised"
        if rank in deaths:
            return "terminated" if deaths[rank].code == -signal.SIGTERM else "died"
        if rank not in scene.running:
            return "finished"
        if traces[rank].last.cut:
            return "no record"
        return "waiting" if deadlock.blocked_in(scene.states[rank]) else "running"

    return {rank: ending(rank) for rank in scene.sent_to}


def _waits(traces: Mapping[int, Trace], scene: Scene, finished: set[int]) -> list[str]:
    """Who waits for whom, where that proves no hang."""
    going = [trace for rank, trace in traces.items() if rank not in finished]
    waits = {
        trace.rank: calls[0]
        for trace in going
        if _stood_still(trace, scene) and trace.last.still >= 1
        if (calls := deadlock.unmet(scene.states[trace.rank], scene.states))
        or (calls := deadlock.blocked_in(scene.states[trace.rank]))
    }
    if not waits:
        return []
    late = set().union(*(deadlock.absent(call, scene.states) for call in waits.values()))
    rows = {r: Activity("wait", f"in {call_label(c)}", scene.line(c)) for r, c in waits.items()}
    for rank in late - {*rows}:
        place = scene.line(innermost(scene.states[rank].stack))
        rows[rank] = Activity("are", "still at" if place else "still running", place)
        if traces[rank].last.cut:
            rows[rank] = Activity("were", "last seen at" if place else "not seen again", place)
    longest = duration_label(max(traces[rank].last.still for rank in waits))
    why = "the ranks that they wait for may only be slow"
    if not late:
        why = "every rank that has a file has made the call too"
    headline = f"A hang is not proved. {plural(len(waits), 'rank')} had waited for up to {longest}"
    running = ["The job is still running."] * any(trace.last.alive for trace in going)
    return ["\n".join([f"{headline}, but {why}.", *indented(table(rows)), *running])]
