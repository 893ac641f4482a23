"""What a job's stacks show.

Stacks hold no counts of calls. A hang is therefore proved only if no rank could end it: at one
time, every rank slept in a call or had ended, and nothing was being sent.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from rankbook._core.findings import Finding, Kind, Parts, indented
from rankbook._core.protocol import Frame
from rankbook._core.text import agree, alike, line_label, odd_ones, plural, ranks_label
from rankbook._diagnose.scene import Activity, innermost, table
from rankbook._features.recording.live.snapshot import JobSnapshot, Motion, SampledRank
from rankbook._features.recording.verdict import RecordingVerdict

Ranks = Mapping[int, SampledRank]
# Of a core. An idle gloo takes a hundredth.
_QUIET = 0.04
_MOST_VALUES, _MOST_SIDES = 6, 4
# These differ between the ranks of any job.
_OWN = re.compile(r"(?i)(^|_)(rank|device|gpu|pid|seed|master|main)(_|\d|$)")
_RUNNING = Motion.MOVING, Motion.WAKING


def judge_snapshots(snapshots: Sequence[JobSnapshot]) -> RecordingVerdict:
    ranks = {rank.rank: rank for snapshot in snapshots for rank in snapshot.ranks}
    missing = [rank for rank in range(snapshots[0].world_size) if rank not in ranks]
    span = f"{min(snapshot.seconds for snapshot in snapshots):.1f} s"
    verdict = RecordingVerdict()
    rows, values = table(_activities(ranks)), _differing_values(ranks)
    waiting = [r for r, rank in ranks.items() if _waits(rank)]
    if all(rank.motion == Motion.MOVING for rank in ranks.values()):
        verdict.all_well = "No hang was seen: every rank that was read is running."
        verdict.notes = [*indented(rows), *_slow(ranks)]
    elif not waiting:
        headline = f"No rank stood still in a call for {span}, so a hang is not proved."
        verdict.doubts = ["\n".join([headline, *indented(rows), *values, *_slow(ranks)])]
    elif doubt := _doubt(ranks, waiting, missing, snapshots):
        headline = f"A hang is not proved. {plural(len(waiting), 'rank')} waited for all {span}"
        verdict.doubts = ["\n".join([f"{headline}, but {doubt}.", *indented(rows), *values])]
        verdict.doubts += ["If a later look shows the same lines and values, the job is stuck."]
    else:
        verdict.findings = [_hang(ranks, span, rows, values)]
    if missing:
        verdict.doubts.append(
            f"Not checked: {ranks_label(missing)}, of which no process was found. If the job has "
            "other machines, run `rankbook explain --pid PID --to FOLDER` on all at the same time, "
            "and then `rankbook explain FOLDER`."
        )
    return verdict


def _waits(rank: SampledRank) -> bool:
    if rank.call:
        return rank.motion in (Motion.ASLEEP, Motion.BUSY)
    return rank.motion == Motion.BUSY and "device" in rank.remark.split()


def _doubt(
    ranks: Ranks, waiting: list[int], missing: list[int], snapshots: Sequence[JobSnapshot]
) -> str:
    """Why the waits may yet end, if they may."""
    others = [r for r, rank in ranks.items() if r not in waiting and rank.motion != Motion.ENDED]
    if others:
        motions = {ranks[rank].motion for rank in others}
        if motions == {Motion.SUSPENDED}:
            return f"{ranks_label(others)} would go on after `kill -CONT`"
        why = "could not be read" if motions == {Motion.UNREAD} else "may only be slow"
        return f"{ranks_label(others)} {why}"
    if missing:
        return "the ranks that were not read may only be slow"
    if max(each.began for each in snapshots) > min(e.began + e.seconds for e in snapshots):
        return "the machines' snapshots were taken at different times"
    if any(ranks[rank].motion == Motion.BUSY or ranks[rank].cpu > _QUIET for rank in waiting):
        return "a device or a transfer may still be at work"
    if threaded := [rank for rank in waiting if ranks[rank].threads]:
        return f"another thread of {ranks_label(threaded)} may yet make the missing call"
    if _may_match(ranks):
        return "their calls may match, and wait only for the network"
    return ""


def _may_match(ranks: Ranks) -> bool:
    """Stacks do not show which group a call is on."""
    if len({(rank.call, *rank.arguments.items()) for rank in ranks.values()}) == 1:
        return next(iter(ranks.values())).call not in ("send", "recv")
    return any(
        peer.call == "recv"
        and peer.arguments.get("src", sender.rank) == sender.rank
        and peer.arguments.get("tag") == sender.arguments.get("tag")
        for sender in ranks.values()
        if sender.call == "send" and (peer := ranks.get(sender.arguments.get("dst", -1)))
    )


def _hang(ranks: Ranks, span: str, rows: list[str], values: list[str]) -> Finding:
    ended = [r for r, rank in ranks.items() if rank.motion == Motion.ENDED]
    odd = ended or odd_ones({r: (rank.call, *rank.stack) for r, rank in ranks.items()})
    frames = (innermost(ranks[rank].stack) for rank in (*odd, *ranks))
    file, line = next(filter(None, frames), Frame("", 0, "", True))[:2]
    advice = (
        "The ranks are in different calls. Look for a condition around one of them, or a loop "
        "whose length differs between the ranks."
    )
    if ended:
        advice = f"Look in the job's log for why {ranks_label(ended)} ended."
    elif {rank.call for rank in ranks.values()} <= {"send", "recv"}:
        advice = "No send meets its recv. Check their order, peers and tags."
    rest = "every other rank" if ended else "every rank"
    headline = f"Hang: {rest} waits in a call, and none has moved in {span}."
    return Finding._of(Kind.HANG, odd, file, line, Parts(headline, rows, values, [advice]))


def _activities(ranks: Ranks) -> dict[int, Activity]:
    stacks = {r: [frame for frame in rank.stack if frame.user] for r, rank in ranks.items()}
    levels = enumerate(zip(*filter(None, stacks.values()), strict=False))
    # The outermost frame at which the stacks differ.
    fork = next((depth for depth, frames in levels if len({*frames}) > 1), None)
    rows = {}
    for r, stack in stacks.items():
        callers = [] if fork is None else stack[:-1][fork : fork + 1]
        places = (line_label(frame.file, frame.line) for frame in (*stack[-1:], *callers))
        rows[r] = Activity(*_doing(ranks[r]), *places)
    return rows


def _doing(rank: SampledRank) -> tuple[str, str]:
    if rank.motion == Motion.ENDED:
        return "have", "ended"
    if rank.motion == Motion.UNREAD:
        return "were", f"not read: {rank.remark}"
    details = ", ".join(f"{name}={value}" for name, value in rank.arguments.items())
    inside = rank.call + f"({details})" * bool(details)
    if rank.call and _waits(rank):
        return "wait", f"in {inside}"
    for frame in rank.stack[-1:] if not inside else ():
        inside = "" if frame.user else f"{Path(frame.file).stem}.{frame.function}"
    how = {
        Motion.MOVING: "running, mostly",
        Motion.WAKING: "always seen",
        Motion.BUSY: "" if _waits(rank) else "computing",
        Motion.ASLEEP: "idle",
        Motion.SUSPENDED: "suspended",
    }[rank.motion]
    if not rank.stack:
        return "are", "past the script's end"
    where = f"in {inside}" if inside else "at" * (rank.motion in _RUNNING and not rank.remark)
    return "are", " ".join(filter(None, [how, where, rank.remark]))


def _differing_values(ranks: Ranks) -> list[str]:
    found = []
    for name in dict.fromkeys(name for rank in ranks.values() for name in rank.values):
        having = {r: rank.values[name] for r, rank in ranks.items() if name in rank.values}
        if len(sides := alike(having)) > 1 and not _OWN.search(name.partition(" ")[0]):
            found.append((name, sides))
    # A counter that sets few ranks apart says more than a loss, which is different on each.
    found.sort(key=lambda each: (any("." in value for value in each[1]), len(each[1])))
    lines = []
    for name, sides in found[:_MOST_VALUES]:
        parts = [f"{value} on {ranks_label(own)}" for value, own in sides.items()]
        more = ["…"] * (len(parts) > _MOST_SIDES)
        lines.append(f"{name}: {'; '.join([*parts[:_MOST_SIDES], *more])}")
    return ["These locals differ:", *indented(lines)] if lines else []


def _slow(ranks: Ranks) -> list[str]:
    running = {r: rank for r, rank in ranks.items() if rank.motion in _RUNNING}
    waiting = [r for r, rank in running.items() if rank.waiting >= 0.75]
    late = [r for r, rank in ranks.items() if rank.waiting <= 0.25 and rank.stack]
    if not (waiting and late):
        return []
    return [
        f"In most samples, {ranks_label(waiting)} {agree('were', waiting)} in a call and "
        f"{ranks_label(late)} {agree('were', late)} not, so the latter may be slow."
    ]
