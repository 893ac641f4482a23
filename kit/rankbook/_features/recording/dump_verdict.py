"""What flight-recorder dumps show.

A dump does not say what a rank was doing between calls, nor when it was taken. A rank that has not
made a call may therefore just be slow, and a hang is never proved.
"""

from collections.abc import Mapping

import numpy as np

from rankbook._core.findings import Finding, Kind, Parts, indented
from rankbook._core.records import Call
from rankbook._core.text import call_label, group_label, ranks_label
from rankbook._diagnose import deadlock, stalls
from rankbook._diagnose.scene import Activity, Scene, table
from rankbook._features.recording.format import Status
from rankbook._features.recording.mismatches import first_mismatch
from rankbook._features.recording.read.trace import Trace
from rankbook._features.recording.states import states_of
from rankbook._features.recording.verdict import RecordingVerdict


def judge_dumps(traces: Mapping[int, Trace]) -> RecordingVerdict:
    held = first_mismatch(traces)
    states = states_of(traces, held)
    size = max(trace.world_size for trace in traces.values())
    scene = Scene("", tuple(range(size)), states, running=traces, recorded=True)
    waits = {rank: call for rank, trace in traces.items() if (call := _unanswered(trace, states))}
    verdict = RecordingVerdict()
    verdict.endings = {
        rank: "waiting" if rank in waits else "" if rank in traces else "no record"
        for rank in scene.sent_to
    }
    if held:
        finding, verdict.marked = stalls.mismatch(scene, held)
        verdict.findings.append(finding)
    if waits and not any(call.end is None for call in verdict.marked):
        finding, marked = _hang(scene, waits)
        verdict.findings.append(finding)
        verdict.unproved.append(finding)
        verdict.marked = verdict.marked or marked
    if not verdict.findings:
        verdict.doubts = _unended(traces, scene) or _unseen(traces, states)
        verdict.all_well = (
            f"No failure shows in the dumps of {ranks_label(traces)}: their calls agree, and none "
            "waits for a peer.\n"
            "Not checked: exceptions, crashes and whatever came after the dumps were written."
        )
        if not all(trace.size_known for trace in traces.values()):
            verdict.notes.append(
                f"Not checked: whether the job had a rank above {max(traces)}, which left no dump. "
                "These dumps do not give its size."
            )
    return verdict


def _unanswered(trace: Trace, states: deadlock.States) -> Call | None:
    """The rank's first call that some peer has not made."""
    unended = trace.calls(trace.having(Status.OPEN))
    if not unended and trace.templates and trace.templates[trace.rows.template[-1]].device == "cpu":
        # gloo retires a call that has timed out. A backward pass may have made several by then.
        backward = trace.column([template._via.backward for template in trace.templates], bool)
        others = np.flatnonzero(~backward)
        first = len(backward) - 1 if not backward[-1] else others[-1] + 1 if len(others) else 0
        last = trace.calls(slice(max(first - 1, len(backward) - 64, 0), None))
        unended = last[1:] if len(last) > 1 else last
        if len(last) > 1 and deadlock.absent(last[0], states):
            return None  # It has gone on past such a call, so a peer's dump is just older.
    return next((call for call in unended if deadlock.absent(call, states)), None)


def _hang(scene: Scene, waits: Mapping[int, Call]) -> tuple[Finding, list[Call]]:
    missing = {rank: deadlock.absent(call, scene.states) for rank, call in waits.items()}
    # The call to point at is the nearest to the cause: one that needs a rank that is in none.
    call = min(waits.values(), key=lambda call: (missing[call.rank] <= waits.keys(), call.start))
    absent = missing[call.rank] - waits.keys() or missing[call.rank]
    rows = {}
    for rank, own in waits.items():
        elsewhere = f" on {group_label(own)}" * (own.group != call.group)
        rows[rank] = Activity("wait", f"in {call_label(own)}{elsewhere}", scene.line(own))
    for rank in set().union(*missing.values()) - waits.keys():
        rows[rank] = Activity("made", "no call")
        for last in scene.states[rank].recent[-1:]:
            rows[rank] = Activity("last made", call_label(last), scene.line(last))
    advice = (
        f"{ranks_label(absent).capitalize()} never made this call. A dump cannot show whether a "
        "rank skipped it, died or was only slow, so read the log of "
        f"{ranks_label(sorted(absent)[:1])} first."
    )
    headline = f"Hang at {stalls.position(scene, call)} (not proved)."
    parts = Parts(headline, table(rows), advice=[advice])
    return stalls.at_call(Kind.HANG, sorted(absent), call, parts), list(waits.values())


def _unended(traces: Mapping[int, Trace], scene: Scene) -> list[str]:
    rows = {
        rank: Activity("were", f"in {call_label(call)} on {group_label(call)}", scene.line(call))
        for rank, trace in traces.items()
        for call in trace.calls(trace.having(Status.OPEN)[:20])[::-1]
        if not _is_about_to_end(call, traces)
    }
    headline = "A hang is not proved: these calls had not ended, but no dump shows a rank missing."
    return ["\n".join([headline, *indented(table(rows))])] if rows else []


def _is_about_to_end(call: Call, traces: Mapping[int, Trace]) -> bool:
    """gloo marks a call as ended only after the script has gone on from it."""
    if call.device != "cpu":
        return False
    copies = [
        traces[rank].find(call._sequence) if rank in traces else None for rank in call.members
    ]
    return all(copies) and any(copy and copy.end for copy in copies)


def _unseen(traces: Mapping[int, Trace], states: deadlock.States) -> list[str]:
    """Why dumps in which every call has ended may yet be those of a failed job."""
    newest = [
        call
        for trace in traces.values()
        for call in trace.calls([indices[-1] for indices in trace.channels.values()])
        if call.peer is None
    ]
    doubts = []
    if empty := [rank for rank, trace in traces.items() if not len(trace.rows.seq)]:
        doubts.append(
            f"The dump of {ranks_label(empty)} has no calls. The flight recorder may have been "
            "off. Check TORCH_FR_BUFFER_SIZE."
        )
    if behind := set().union(*(deadlock.absent(call, states) for call in newest)) - {*empty}:
        doubts.append(
            f"The dump of {ranks_label(behind)} lacks calls that the others made. It may only "
            "have been written earlier."
        )
    if len(traces) == 1 and not traces[min(traces)].size_known:
        doubts.append("There is only one dump, and it does not say how many ranks the job had.")
    if first := next((c for c in newest if c.group != "default" and _may_lack(c, newest)), None):
        doubts.append(
            f"{group_label(first).capitalize()} made only one call, and gloo does not list its "
            "members. That call may have timed out because a rank was missing."
        )
    return doubts


def _may_lack(call: Call, newest: list[Call]) -> bool:
    """Whether it is a gloo group's first call, and some rank is in no group beside that one."""
    if call.device != "cpu" or call._sequence.number:
        return False
    own = {*call.members}
    beside = (c.members for c in newest if c.group != "default" and own.isdisjoint(c.members))
    return not own.union(*beside) >= {c.rank for c in newest}
