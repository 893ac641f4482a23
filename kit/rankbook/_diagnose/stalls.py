"""Findings for ranks that are stuck: a hang, or a mismatch that the guard is holding back."""

import itertools
from collections.abc import Mapping
from dataclasses import replace

from rankbook._core.records import BATCHED, Call, Finding, Kind
from rankbook._core.text import call_label, group_label, odd_ones, plural, ranks_label
from rankbook._diagnose import deadlock
from rankbook._diagnose.scene import Scene, agree, innermost, step_remark, table

_SAME_CALLS = "Every rank of a group must make the same calls in the same order."
_NEW_GROUP = "Every rank must call new_group for every group, in the same order, member or not."
_FIELDS = (
    ("op", "op", _SAME_CALLS),
    ("members", "group membership", _NEW_GROUP),
    ("dtype", "dtype", "Convert the tensors to one dtype first."),
    ("shape", "shape", "Pad the tensors to one shape, or exchange their sizes first."),
    ("root", "root", "Every rank must name the same root, by its global rank."),
    ("reduce_op", "reduce op", "Every rank must pass the same reduce op."),
)


def mismatch(scene: Scene, held: Call) -> tuple[Finding, list[Call]]:
    """The finding, and the calls that disagree."""
    calls = arrived(scene.states, held)
    odd = odd_ones({rank: call._signature for rank, call in calls.items()})
    if held.op in ("send", "recv"):
        differs = "dtype" if len({call.dtype for call in calls.values()}) > 1 else "size"
        advice = "A message needs a buffer of its own dtype and number of elements."
    elif len({call._signature for call in calls.values()}) == 1:
        pairs, differs = _split_disagreements(calls), "splits"
        odd = tuple(sorted({rank for pair in pairs for rank in pair} or calls))
        advice = next(iter(pairs.values()), "") + "The two numbers must be the same."
    else:
        differs, advice = next(
            (
                (words, advice)
                for name, words, advice in _FIELDS
                if len({getattr(call, name) for call in calls.values()}) > 1
            ),
            ("their tensors or their form", "Every rank must use the same function and shapes."),
        )
    advice = _on_behalf(list(calls.values())) or advice
    labels = {rank: call_label(call) for rank, call in calls.items()}
    if len({*labels.values()}) == 1:
        labels = {rank: call._signature.replace(" None", "") for rank, call in calls.items()}
    rows = {rank: (f"call{{s}} {labels[rank]}", scene.line(c)) for rank, c in calls.items()}
    rows |= {r: _doing(scene, r, held) for r in held._parties if r not in calls}
    lines = [f"Mismatch at {_position(scene, held)}: the calls differ in {differs}.", *table(rows)]
    lines += [*step_remark(call._step for call in calls.values()), advice]
    call = calls[held.rank if held.rank in odd else odd[0]]
    finding = Finding(Kind.MISMATCH, odd, call.file, call.line, "\n".join(lines), call.op)
    finding._advice = advice
    return finding, list(calls.values())


def arrived(states: deadlock.States, held: Call) -> dict[int, Call]:
    """Each rank's call in the slot of a held one."""
    found = {rank: state.found.get(held._slot) for rank, state in states.items()}
    return {rank: call for rank, call in found.items() if call} | {held.rank: held}


def _on_behalf(calls: list[Call]) -> str:
    """Advice for calls that a library made, whose tensors are not the user's to mend."""
    vias = [call._via for call in calls]
    if any(via.library == "join()" for via in vias):
        return "Under join(), a rank that has finished answers only DDP's own calls, not yours."
    if all(via.function.endswith("_list") for via in vias):
        return "Every rank must pass a list of the same length, and name the same root."
    if len({call.op for call in calls}) == 1 and all(via.library == "DDP" for via in vias):
        return "Every rank must wrap the same model, with the same options and hooks."
    return _SAME_CALLS if any(vias) else ""


def _split_disagreements(calls: Mapping[int, Call]) -> dict[tuple[int, int], str]:
    pairs = {}
    for sender, receiver in itertools.product(calls.values(), repeat=2):
        if sender._splits and receiver._splits:
            sent = sender._splits[0][sender.members.index(receiver.rank)]
            awaited = receiver._splits[1][sender.members.index(sender.rank)]
            if sent != awaited:
                pairs[sender.rank, receiver.rank] = (
                    f"Rank {sender.rank} sends {plural(sent, 'element')} to rank {receiver.rank}, "
                    f"which expects {awaited}. "
                )
    return pairs


def hang(scene: Scene, stuck: Mapping[int, Call]) -> Finding:
    needed: set[int] = set()
    for own in stuck.values():
        # Only its members wait in new_group, but every rank has to call it.
        everyone = tuple(scene.states) if own._slot.channel.group == "new group" else ()
        needed |= deadlock.absent(replace(own, _awaits=everyone), scene.states, scene.deaths)
    # A needed rank that is still on its way is shown, but is no part of the fault.
    involved = {*stuck, *(rank for rank in needed if rank not in scene.running)}
    idle = involved - {*stuck}
    # Beside a rank that has left, it does not matter how far each of the others has come.
    odd = odd_ones({r: r in stuck and (bool(idle) or stuck[r]._slot.channel) for r in involved})
    # The call to point at is the nearest to the cause: one that a finished rank left unanswered.
    call = min(
        stuck.values(),
        key=lambda c: (not deadlock.absent(c, scene.states) & idle, c.rank not in odd, c.rank),
    )
    rows = {rank: _doing(scene, rank, call) for rank in {*stuck, *needed}}
    lines = [f"Hang at {_position(scene, call)}.", *table(rows)]
    advice = _advice(scene, call, stuck, idle)
    lines += [*step_remark(c._step for c in stuck.values()), advice]
    return Finding(Kind.HANG, odd, call.file, call.line, "\n".join(lines), call.op, _advice=advice)


def _position(scene: Scene, call: Call) -> str:
    channel, number = call._slot
    if call.op in ("send", "recv"):
        source = "any rank" if channel.src is None else f"rank {channel.src}"
        return f"a message from {source} to rank {channel.dst}"
    if call.op in ("new_group", "split_group", "init_process_group"):
        return call.op
    number -= scene.states[call.rank].counts_at_start.get(channel, 0)
    if number < 0:
        return f"an earlier cell's collective on {group_label(call)}"
    return f"collective {number + 1} of {group_label(call)}"


def _doing(scene: Scene, rank: int, awaited: Call) -> tuple[str, str]:
    """A row of the table: what a rank does instead of its part in `awaited`."""
    state = scene.states.get(rank)
    if call := scene.stuck.get(rank):
        elsewhere = f" on {group_label(call)}" * (call.group != awaited.group)
        return f"wait{{s}} in {call_label(call)}{elsewhere}", scene.line(call)
    if rank in scene.deaths:
        return "died", ""
    if rank in scene.raised:
        return "raised an exception", scene.line(innermost(scene.raised[rank].frames))
    if rank in scene.running or state is None:
        return "{was} still on the way", scene.line(innermost(state.stack) if state else None)
    if rank not in scene.sent_to:
        return "{was} not sent the cell", ""
    channel = awaited._slot.channel
    if awaited.op in ("send", "recv"):
        return (
            f"finished the cell with no matching {'recv' if awaited.op == 'send' else 'send'}",
            "",
        )
    made = state.counts.get(channel, 0) - state.counts_at_start.get(channel, 0)
    noun = "collective" if channel.group == awaited.group else f"{awaited.op} call"
    return f"finished the cell after {plural(made, noun)}", ""


def _advice(scene: Scene, call: Call, stuck: Mapping[int, Call], idle: set[int]) -> str:
    calls = list(stuck.values())
    if unsent := sorted(idle - {*scene.sent_to}):
        return agree(
            f"The cell went only to {ranks_label(scene.sent_to)} (-t), but the call also needs "
            f"{ranks_label(unsent)}. Send it to them too, or use --noblock.",
            unsent,
        )
    if any(
        c.op == "new_group" and c.members == call.members and c.group != call.group for c in calls
    ):
        return (
            "torch names such a group after how many groups the rank is already in, and these "
            "ranks are in different numbers. Have every rank make it, in the ordinary way."
        )
    if any(call.op == "new_group" for call in calls):
        return _NEW_GROUP
    messages = {c.op: c for c in calls if c.op in ("send", "recv")}
    for send in (c for c in calls if c.op == "send"):
        other = stuck.get(send.peer or 0)
        if other and other.op == "recv" and other.peer in (send.rank, None):
            return _why_apart(send, other)
    if messages and not idle and all(c.op == call.op for c in calls):
        return (
            f"Each waits in {call.op} for a peer that has made no matching call. If the peers are "
            "right, let one side go the other way round, or wait only once all calls are made."
        )
    if not idle:
        return "The ranks wait for each other. Make these calls in the same order on every rank."
    if call.op in messages:
        return "Every send needs a recv with the same peer, group and tag."
    if call._via.library == "DDP" and call._via.stage != "wrapping":
        return (
            "Every rank must run as many forward and backward passes as the others. For uneven "
            "inputs use `with model.join():`, and to evaluate on one rank call `model.module(x)`."
        )
    if call._via.library == "FSDP":
        return "Every rank must run the same forward and backward passes, in evaluation too."
    return _SAME_CALLS


def _why_apart(send: Call, recv: Call) -> str:
    if recv.group != send.group:
        return "A send and its recv must name the same group."
    tags = send._slot.channel.tag, recv._slot.channel.tag
    if tags[0] == tags[1]:
        return "The ranks wait for each other. Make these calls in the same order on every rank."
    if BATCHED in tags:
        return "On this backend, a message in batch_isend_irecv meets only another in a batch."
    return f"The tags never meet: the send has tag {tags[0]} and the recv tag {tags[1]}."


def slow(scene: Scene, now: float, after: float) -> list[str]:
    """Who has waited for more than `after` seconds, and where the ranks they wait for are."""
    rows = {}
    late: set[int] = set()
    for rank, state in scene.states.items():
        for call in deadlock.unmet(state, scene.states)[:1]:
            missing = deadlock.absent(call, scene.states)
            if now - call.start > after and missing:
                what = f"wait{{s}} for {ranks_label(missing)} in {call_label(call)}"
                rows[rank] = what, scene.line(call)
                late |= missing
    for rank in late - {*rows}:
        state = scene.states[rank]
        if state.job is None and state.threads:
            rows[rank] = "{is} done but for a thread at", scene.line(state.threads[0])
        elif rank in scene.running:
            rows[rank] = "{is} still at", scene.line(innermost(state.stack))
    return table(rows) if rows else []
