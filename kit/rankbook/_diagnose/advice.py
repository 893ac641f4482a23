"""What to do about a hang or a mismatch."""

import ast
import contextlib
import linecache
from collections.abc import Collection, Mapping, Sequence

from rankbook._core.records import BATCHED, Call
from rankbook._core.text import agree, listed, module_label, ranks_label
from rankbook._diagnose import deadlock
from rankbook._diagnose.scene import Scene

SAME_ORDER = "Every rank of a group must make the same calls in the same order."
_EACH_OTHER = "The ranks wait for each other. Make these calls in the same order on every rank."
_NEW_GROUP = "Every rank must call new_group for every group, in the same order, member or not."
_ONE_MORE = (
    "Some ranks made a call that the others skipped. Look for a condition around it, or a loop "
    "whose length differs between the ranks."
)
_GRAPH = (
    "A backward pass makes this call only if the loss depends on the collective's result. Keep "
    "that result connected to the loss on every rank, even when it is empty."
)
_SAME_FUNCTION = "Every rank must call the same function, with the same shapes."
_FIELDS = (
    ("op", "op", SAME_ORDER),
    ("members", "group membership", _NEW_GROUP),
    ("dtype", "dtype", "Convert the tensors to one dtype first."),
    ("shape", "shape", "Pad the tensors to one shape, or exchange their sizes first."),
    ("root", "root", "Every rank must name the same root, by its global rank."),
    ("reduce_op", "reduce op", "Every rank must pass the same reduce op."),
)
_SIZES = {
    "DDP": "Every rank must wrap the same model, with the same options and hooks.",
    "FSDP": "Every rank must shard the same model, with the same precision policy.",
    "DTensor": (
        "The ranks' local tensors are not shards of one global tensor. Give all ranks of a group "
        "inputs of the same shape. If the shards are uneven, pass `shape` and `stride` to "
        "DTensor.from_local."
    ),
}


def on_mismatch(calls: Mapping[int, Call]) -> tuple[str, str]:
    """What the collectives differ in, and the advice."""
    each = list(calls.values())
    vias = [call._via for call in each]
    if all(call._unit for call in each) and (found := _on_units(calls)):
        return found
    name, differs, advice = next(
        (row for row in _FIELDS if len({getattr(call, row[0]) for call in each}) > 1),
        ("", "their tensors or the function called", _SAME_FUNCTION),
    )
    if any(via.library == "join()" for via in vias):
        advice = "Under join(), a rank that has finished matches only DDP's own calls, not yours."
    elif name == "members":
        pass
    elif all(via.function.endswith("_list") for via in vias):
        advice = "Every rank must pass a list of the same length, and name the same root."
    elif len({(c.file, c.line, c.module, c.phase, c._via) for c in each}) > 1 and (
        not _in_branches(each)
    ):
        advice = _ONE_MORE
    elif len({*vias}) > 1:
        advice = SAME_ORDER
    elif name != "op":
        advice = _SIZES.get(vias[0].library, advice)
    return differs, advice


def _on_units(calls: Mapping[int, Call]) -> tuple[str, str] | None:
    if len({label for call in calls.values() if (label := module_label(call))}) > 1:
        return "module", (
            "FSDP would mix the shards of different modules. Every rank must run the same sharded "
            "modules in the same order, even if it does not use their output."
        )
    idle = {rank: call._unit.idle for rank, call in calls.items() if call._unit}
    if len({call.op for call in calls.values()}) > 1 or len({*idle.values()}) == 1:
        return None
    everywhere = set.intersection(*map(set, idle.values()))
    lines = [
        f"On rank {rank}, there is no gradient for {listed([f'`{n}`' for n in own], 6)}."
        for rank, names in idle.items()
        if (own := [name for name in names if name not in everywhere])
    ]
    advice = "Use the same parameters on every rank, for instance by running them on empty input."
    return "which parameters have a gradient", "\n".join([*lines[:4], advice])


def _in_branches(calls: Sequence[Call]) -> bool:
    """Whether the calls may be in different branches, and so be meant to match each other."""
    lines = {call.line for call in calls}
    if len({call.file for call in calls}) > 1 or len(lines) == 1:
        return False
    if not (source := "".join(linecache.getlines(calls[0].file))):
        return True

    def reaches(body: list[ast.stmt]) -> bool:
        return any(s.lineno <= line <= (s.end_lineno or 0) for s in body for line in lines)

    with contextlib.suppress(SyntaxError, ValueError):
        tree = ast.parse(source)
        tests = [node for node in ast.walk(tree) if isinstance(node, ast.If)]
        apart = [node for node in tests if reaches(node.body)]
        return any(reaches(node.orelse) for node in apart) or (
            len(apart) > 1 and all("rank" in ast.unparse(node.test) for node in apart)
        )
    return False


def on_threads(scene: Scene, calls: Collection[Call]) -> str:
    """Empty, unless two running threads of a rank have made calls on the group of `calls`."""
    channels = {call._sequence.channel for call in calls if call.op not in ("send", "recv")}
    for channel in channels:
        made = [c for state in scene.states.values() for c in state.sharing.get(channel, ())]
        made += [call for call in calls if call._sequence.channel == channel]
        by_thread = {call.thread: call for call in made}
        ranks = [rank for rank, _ in {(call.rank, call.thread) for call in made}]
        if len(ranks) > len({*ranks}):
            places = [
                "  " + ", ".join(filter(None, [name, scene.line(call)]))
                for name, call in sorted(by_thread.items())[:4]
            ]
            advice = (
                "Give the other thread a group of its own from dist.new_group(), or let it finish "
                "first."
            )
            headline = "Two threads share the group, so the order of its calls can vary:"
            return "\n".join([headline, *places, advice])
    return ""


def on_hang(scene: Scene, call: Call, stuck: Mapping[int, Call], left: set[int]) -> str:
    """`left` are the ranks that will never reach the call."""
    calls = list(stuck.values())
    if unsent := sorted(left - {*scene.sent_to}):
        return (
            f"The {scene.noun} went only to {ranks_label(scene.sent_to)} (-t), but the call also "
            f"needs {ranks_label(unsent)}. Run it there too."
        )
    if parked := sorted(rank for rank in left if scene.states[rank].parked):
        return f"No thread of {ranks_label(parked)} is running, so none can end that wait."
    if any(
        c.op == "new_group" and c.members == call.members and c.group != call.group for c in calls
    ):
        return (
            "With use_local_synchronization, a group's name depends on how many groups the rank is "
            "already in, and that differs between these ranks. Call new_group on every rank, "
            "without that option."
        )
    if any(call.op == "new_group" for call in calls):
        return _NEW_GROUP
    if advice := _on_messages(call, stuck, left) or on_threads(scene, calls):
        return advice
    return _on_skipped(scene, call, left) if left else _on_each_other(scene, stuck)


def _on_each_other(scene: Scene, stuck: Mapping[int, Call]) -> str:
    """Ranks in a barrier have most often passed a block that only the others entered."""
    ahead = {rank for rank, call in stuck.items() if call.op == "barrier"}
    for call in stuck.values():
        absent = deadlock.absent(call, scene.states)
        if call.op not in ("barrier", "send", "recv") and absent and absent <= ahead:
            fix = "Move it out of any condition that differs between the ranks."
            if call._via.library in ("DDP", "FSDP"):
                fix = _on_skipped(scene, call, absent)
            who = ranks_label(absent).capitalize()
            return f"{who} went on to the barrier without making the {call.op}. {fix}"
    return _EACH_OTHER


def _on_skipped(scene: Scene, call: Call, left: set[int]) -> str:
    if call._via.library == "DDP" and call._via.stage != "wrapping":
        return (
            "Every rank must run as many forward and backward passes as the others. For uneven "
            "inputs use `with model.join():`, and to evaluate on one rank call `model.module(x)`."
        )
    if call._via.library == "FSDP":
        return "Every rank must run the same forward and backward passes, in evaluation too."
    if call.phase == "backward":
        return _GRAPH
    who = ranks_label(left).capitalize()
    earlier = (c for rank in left for c in scene.states[rank].recent)
    if any((c.file, c.line) == (call.file, call.line) for c in earlier):
        return f"{who} made this call fewer times. Give every rank the same number of iterations."
    return (
        f"{who} never {agree('make', left)} this call, and a collective needs every rank of its "
        "group. Move it out of any condition that differs between the ranks."
    )


def _on_messages(call: Call, stuck: Mapping[int, Call], left: set[int]) -> str:
    for send in (c for c in stuck.values() if c.op == "send"):
        other = stuck.get(send.peer or 0)
        if other and other.op == "recv" and other.peer in (send.rank, None):
            return _why_unmatched(send, other)
    if call.op not in ("send", "recv"):
        return ""
    if left:
        return "Every send needs a recv with the same peer, group and tag."
    if all(other.op == call.op for other in stuck.values()):
        return (
            f"Each waits in {call.op} for a peer that has made no matching call. Check the peers. "
            "Then swap send and recv on one side, or post all calls with batch_isend_irecv."
        )
    return ""


def _why_unmatched(send: Call, recv: Call) -> str:
    if recv.group != send.group:
        return "A send and its recv must name the same group."
    tags = send._sequence.channel.tag, recv._sequence.channel.tag
    if tags[0] == tags[1]:
        return _EACH_OTHER
    if BATCHED in tags:
        return "On this backend, a message in batch_isend_irecv matches only another in a batch."
    return f"The tags differ: the send has tag {tags[0]} and the recv tag {tags[1]}."
