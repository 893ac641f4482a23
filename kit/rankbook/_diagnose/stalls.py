"""Findings for ranks that are stuck: a hang, or a mismatch that was kept from the backend."""

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping

from rankbook._core.findings import Finding, Kind, Parts, Reader, indented
from rankbook._core.records import Call
from rankbook._core.text import call_label, group_label, odd_ones, plural, ranks_label
from rankbook._diagnose import advice, deadlock, models, siblings
from rankbook._diagnose.paths import leads, splits, wording
from rankbook._diagnose.paths.splits import Split
from rankbook._diagnose.remedies import Advice
from rankbook._diagnose.scene import Activity, Scene, innermost, step_remark, table
from rankbook._diagnose.schedule import is_message

_NOBLOCK = "If a later cell is to make the matching call, run this one with --noblock."
# These differences, and this advice, hold wherever the calls come from.
_OF_OTHER_CALLS = ("op", "module", "group membership", "root", "reduce op")
_OF_ANY_CALLS = (Advice.UNDER_JOIN, Advice.NEW_GROUP, Advice.SAME_MODULES)


def mismatch(scene: Scene, held: Call) -> tuple[Finding, list[Call]]:
    """The finding, and the calls that disagree."""
    calls = dict(sorted(arrived(scene.states, held).items()))
    keys = {rank: (c._signature, c._unit and c._unit.name) for rank, c in calls.items()}
    odd, note = odd_ones(keys), ""
    threads = advice.on_threads(scene, list(calls.values()))
    split = Split() if threads else _search(splits.of_mismatch, scene, calls)
    if is_message(held):
        differs = "dtype" if len({call.dtype for call in calls.values()}) > 1 else "size"
        note, fix = models.on_stages(scene, calls) or ("", Advice.BUFFER)
    elif len({*keys.values()}) == 1:
        odd, differs, fix = _on_splits(calls)
    else:
        differs, fix = advice.on_fields(calls)
        if len(odd) == len(calls):
            odd = siblings.outliers(scene.states, calls) or odd
    how = f"the calls differ in {differs}"
    if differs == "splits" and len({call.splits or call._splits for call in calls.values()}) == 1:
        how = "a rank expects another amount than its peer sends"
    if not is_message(held) and (apart := _apart(scene, calls, split)):
        how = how if differs in _OF_OTHER_CALLS else apart
        if advice.are_alternatives(scene, calls.values()) and not split.iterations:
            split, fix = Split(), Advice.IF_MEANT.format(field=differs)
        elif fix not in _OF_ANY_CALLS:
            fix = advice.on_split(split) or Advice.SAME_ORDER
    elif split.unplaced and differs not in _OF_OTHER_CALLS:
        fix = Advice.IF_MEANT.format(field=differs)
    labels = {rank: call_label(call) for rank, call in calls.items()}
    if len({*labels.values()}) == 1 and not held._unit and len({*keys.values()}) > 1:
        labels = {rank: call._signature.replace(" None", "") for rank, call in calls.items()}
    rows = {rank: Activity("call", labels[rank], *scene.site(c)) for rank, c in calls.items()}
    rows |= {r: _doing(scene, r, held) for r in held._parties if r not in calls}
    notes = [note, *wording.describe(scene, split, [*calls])]
    parts = Parts(
        f"Mismatch at {position(scene, held)}: {how}.",
        table(rows),
        notes + step_remark(call._step for call in calls.values()),
        [threads or fix],
    )
    return at_call(Kind.MISMATCH, odd, calls[odd[0]], parts), list(calls.values())


def _search(
    find: Callable[[Scene, Mapping[int, Call]], Split], scene: Scene, calls: Mapping[int, Call]
) -> Split:
    """The ranks are still blocked, so no program's source may keep the finding from being made."""
    try:
        split = find(scene, calls)
        wording.describe(scene, split, [*calls])
    except Exception as error:
        return Split(problem=repr(error))
    return split


def _apart(scene: Scene, calls: Mapping[int, Call], split: Split) -> str:
    """How it shows that these are different calls, and not one call with different arguments."""
    stacks = {leads.route_to(scene, call) for call in calls.values()} - {()}
    lines = {tuple(frame for frame in stack if frame.user) for stack in stacks}
    if len({(call.file, call.line) for call in calls.values()}) > 1 or len(lines) > 1:
        return "the calls come from different lines"
    if split.order:
        return f"the calls {'are' if split.sure else 'may be'} for different items of a loop"
    if split.iterations:
        return "the calls come from different iterations"
    if split or len({(c.module, c.phase, c._via) for c in calls.values()}) > 1:
        return "the ranks have come to different calls"
    return ""


def at_call(kind: Kind, ranks: Iterable[int], call: Call, parts: Parts) -> Finding:
    return Finding._of(kind, ranks, call.file, call.line, parts, _op=call.op)


def arrived(states: deadlock.States, held: Call) -> dict[int, Call]:
    """Each rank's call with the same sequence number as a held one."""
    found = {rank: state.found.get(held._sequence) for rank, state in states.items()}
    return {rank: call for rank, call in found.items() if call} | {held.rank: held}


def split_disagreements(calls: Mapping[int, Call]) -> dict[tuple[int, int], str]:
    pairs = {}
    places = {rank: call.members.index(rank) for rank, call in calls.items() if call._splits}
    for sender, receiver in itertools.product(calls.values(), repeat=2):
        if not (sender._splits and receiver._splits):
            continue
        to, source = places[receiver.rank], places[sender.rank]
        sent, awaited, unit = sender._splits[0][to], receiver._splits[1][source], "element"
        if sent == awaited:
            continue
        if sender.splits and receiver.splits and sender.shape[1:] == receiver.shape[1:]:
            rows = sender.splits[0][to], receiver.splits[1][source]
            if sender.shape[1:] and rows[0] != rows[1]:
                (sent, awaited), unit = rows, "row"
        pairs[sender.rank, receiver.rank] = (
            f"Rank {sender.rank} sends {plural(sent, unit)} to rank {receiver.rank}, "
            f"which expects {awaited}. "
        )
    return pairs


def _on_splits(calls: Mapping[int, Call]) -> tuple[tuple[int, ...], str, str]:
    """For calls that agree in their signature: the odd ranks, the difference and the advice."""
    rows = {rank: call.shape[1:] for rank, call in calls.items() if call.splits}
    if len({*rows.values()}) > 1:
        return odd_ones(rows), "shape", Advice.ROW_SHAPE
    pairs = split_disagreements(calls)
    odd = _odd_splits(calls, pairs)
    first = next((text for pair, text in pairs.items() if {*pair} & {*odd}), "")
    return odd, "splits", f"{first}{Advice.SPLITS}"


def _odd_splits(calls: Mapping[int, Call], pairs: Collection[tuple[int, int]]) -> tuple[int, ...]:
    """The rank that is involved in every disagreement, if there is just one."""
    involved = {rank for pair in pairs for rank in pair} or {*calls}
    common = involved.intersection(*pairs)
    return tuple(sorted(common if len(common) == 1 else involved))


def hang(scene: Scene, stuck: Mapping[int, Call]) -> Finding:
    needed: set[int] = set()
    for own in stuck.values():
        needed |= deadlock.needed(own, scene.states, scene.deaths)
    # A needed rank that is still running is shown, but is not at fault.
    involved = {*stuck, *(rank for rank in needed if not _may_still_arrive(scene, rank))}
    idle = involved - {*stuck}
    # Once a rank has finished, it does not matter how far each of the others has come.
    odd = odd_ones({r: r in stuck and (bool(idle) or stuck[r]._sequence.channel) for r in involved})
    for send in (call for call in stuck.values() if call.op == "send"):
        other = stuck.get(send.peer or 0)
        if other and other.op == "recv" and other.peer is None:
            # A message was waiting, so the ranks that sent none are not at fault.
            odd, idle = tuple(sorted({send.rank, other.rank})), set()
    # The call to point at is the nearest to the cause: one that a finished rank left unanswered.
    call = min(
        stuck.values(),
        key=lambda c: (not deadlock.absent(c, scene.states) & idle, c.rank not in odd, c.rank),
    )
    remarks = []
    if missed := siblings.first_missed(scene.states, stuck):
        absent = deadlock.absent(missed[0], scene.states) & involved
        if absent:
            call, odd, idle = missed[0], tuple(sorted(absent)), absent
            others = ranks_label(other.rank for other in missed[1]).capitalize()
            remarks = [
                f"{others} made this call along {call.mesh_dim}, but {ranks_label(odd)} did not."
            ]
    elif not idle and (passed := _passed_by(scene.states, stuck)):
        call, odd, makers = passed
        remarks = [
            f"{ranks_label(makers).capitalize()} made this {call.op} before going on, "
            f"but {ranks_label(odd)} did not."
        ]
    split = _search(splits.of_hang, scene, stuck)
    if (split.sure or len(split.forks) == 1) and split.forks and is_message(call):
        # The message is only what the rank that skipped a call went on to.
        call = split.forks[0].lead.call
    rows = {rank: _doing(scene, rank, call) for rank in {*stuck, *needed}}
    remarks += wording.describe(scene, split, sorted(involved))
    parts = Parts(
        f"Hang at {position(scene, call)}.",
        table(rows),
        [*remarks, *step_remark(c._step for c in stuck.values())],
        [advice.on_hang(scene, call, stuck, idle, split)],
        [(Reader.NOTEBOOK, _NOBLOCK)] if idle - {*scene.sent_to} else [],
    )
    return at_call(Kind.HANG, odd, call, parts)


def _passed_by(
    states: deadlock.States, stuck: Mapping[int, Call]
) -> tuple[Call, tuple[int, ...], list[int]] | None:
    """The one awaited call that some ranks made and others skipped, before both got stuck together.

    That happens where a call returns without waiting for peers, as a gather does on all ranks but
    its root.
    """
    found = []
    for call in {call._sequence: call for call in reversed([*stuck.values()])}.values():
        absent = deadlock.absent(call, states)
        there = {stuck[rank]._sequence for rank in absent if rank in stuck}
        others = [
            rank
            for rank in call._parties
            if rank in stuck and stuck[rank]._sequence in there
            if (made := states[rank].found.get(call._sequence)) and made.seq < stuck[rank].seq
        ]
        if others and absent <= {*stuck}:
            found.append((call, tuple(sorted(absent)), others))
    return found[0] if len(found) == 1 else None


def _may_still_arrive(scene: Scene, rank: int) -> bool:
    state = scene.states.get(rank)
    return rank in scene.running and not (state and state.parked and not state.active)


def position(scene: Scene, call: Call) -> str:
    channel, number = call._sequence
    if call.op in ("send", "recv"):
        source = "any rank" if channel.src is None else f"rank {channel.src}"
        return f"a message from {source} to rank {channel.dst}"
    if call.op in ("new_group", "split_group", "init_process_group"):
        return call.op
    number -= scene.states[call.rank].counts_at_start.get(channel, 0)
    if number < 0:
        return f"an earlier cell's collective on {group_label(call)}"
    return f"collective {number + 1} of {group_label(call)}"


def _doing(scene: Scene, rank: int, awaited: Call) -> Activity:
    """What a rank does instead of its part in `awaited`."""
    state = scene.states.get(rank)
    if call := scene.stuck.get(rank):
        group = f"its {call.mesh_dim} group" if call.mesh_dim else group_label(call)
        elsewhere = f" on {group}" * (call.group != awaited.group)
        return Activity("wait", f"in {call_label(call)}{elsewhere}", *scene.site(call))
    if rank in scene.deaths:
        return Activity("died")
    if rank in scene.raised:
        return Activity("raised", "an exception", scene.line(innermost(scene.raised[rank].frames)))
    if state and state.parked and not state.active:
        return Activity("wait", "for a lock, event or queue", scene.line(state.parked))
    if state is None and scene.recorded:
        return Activity("left", "no record")
    if rank in scene.running or state is None:
        place = scene.line(innermost(state.stack) if state else None)
        return Activity("were", "still running", place)
    if rank not in scene.sent_to:
        return Activity("were", f"not sent the {scene.noun}")
    if awaited.op in ("send", "recv"):
        other = "recv" if awaited.op == "send" else "send"
        return Activity("finished", f"the {scene.noun} with no matching {other}")
    channel = awaited._sequence.channel
    made = state.counts.get(channel, 0) - state.counts_at_start.get(channel, 0)
    calls = "collective" if channel.group == awaited.group else f"{awaited.op} call"
    return Activity("finished", f"the {scene.noun} after {plural(made, calls)}")


def slow(scene: Scene, now: float, after: float) -> list[str]:
    """Who has waited for more than `after` seconds, and where the ranks they wait for are."""
    rows = {}
    late: set[int] = set()
    for rank, state in scene.states.items():
        for call in deadlock.unmet(state, scene.states)[:1]:
            missing = deadlock.absent(call, scene.states)
            if now - call.start > after and missing:
                what = f"for {ranks_label(missing)} in {call_label(call)}"
                rows[rank] = Activity("wait", what, scene.line(call))
                late |= missing
    for rank in late - {*rows}:
        state = scene.states[rank]
        if state.job is None and state.threads:
            rows[rank] = Activity(
                "are", "done, except for a thread at", scene.line(state.threads[0])
            )
        elif rank in scene.running:
            rows[rank] = Activity("are", "still at", scene.line(innermost(state.stack)))
    return indented(table(rows)) if rows else []
