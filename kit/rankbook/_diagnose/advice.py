"""Chooses the advice on a hang or a mismatch that its evidence supports."""

import ast
from collections.abc import Collection, Mapping

from rankbook._core.records import BATCHED, Call
from rankbook._core.text import agree, listed, module_label, ranks_label
from rankbook._diagnose import deadlock
from rankbook._diagnose.paths import leads, program
from rankbook._diagnose.paths.changes import RANK
from rankbook._diagnose.paths.judging import Strength
from rankbook._diagnose.paths.splits import Split
from rankbook._diagnose.remedies import Advice
from rankbook._diagnose.scene import Scene
from rankbook._diagnose.schedule import is_message

_FIELDS = (
    ("op", "op", Advice.SAME_ORDER),
    ("members", "group membership", Advice.NEW_GROUP),
    ("dtype", "dtype", Advice.ONE_DTYPE),
    ("shape", "shape", Advice.PAD),
    ("root", "root", Advice.ONE_ROOT),
    ("reduce_op", "reduce op", Advice.ONE_REDUCE_OP),
)
_SIZES = {"DDP": Advice.SAME_DDP, "FSDP": Advice.SAME_FSDP, "DTensor": Advice.ONE_GLOBAL_TENSOR}


def on_split(split: Split) -> str:
    """Empty unless one statement was found."""
    if split.order:
        return Advice.FIXED_ORDER if split.order.same_items else Advice.SAME_KEYS
    if split.idle:
        return Advice.FIND_UNUSED
    if len(split.forks) != 1:
        return ""
    fork, lead = split.forks[0].fork, split.forks[0].lead
    call, op = lead.call, lead.site.op
    via = call._via if lead.site[:2] == (call.file, call.line) else None
    library = via.library if via and via.stage != "wrapping" else ""
    if is_message(call) or op == "new_group":
        return ""
    if split.forks[0].strength == Strength.BALANCED:
        return Advice.SAME_ORDER
    op = (via and via.function) or op
    caught = [each for rank in lead.others for each in split.forks[0].caught(rank)]
    if fork.kind == "try" and not any(each.text.startswith("StopIteration") for each in caught):
        return Advice.AFTER_CATCHING
    if fork.kind != "if":
        if split.forks[0].reading(lead.owners[0]).container in ("dict", "set"):
            return Advice.SAME_KEYS
        if library == "DDP":
            return Advice.JOIN
        return Advice.EQUAL_BATCHES if library else Advice.EQUAL_LOOPS.format(op=op)
    if not (fork.test and RANK.search(ast.unparse(fork.test))):
        return Advice.AGREE.format(op="backward pass" if via and via.backward else op)
    if via and via.stage == "forward":
        return Advice.UNWRAP
    passes = library == "DDP" or (library == "FSDP" and call.phase)
    return Advice.SAME_PASSES if passes else Advice.EVERY_RANK.format(op=op)


def on_fields(calls: Mapping[int, Call]) -> tuple[str, str]:
    """What the collectives differ in, and the advice if they are meant to match."""
    each = list(calls.values())
    vias = [call._via for call in each]
    if all(call._unit for call in each) and (found := _on_units(calls)):
        return found
    name, differs, advice = next(
        (row for row in _FIELDS if len({getattr(call, row[0]) for call in each}) > 1),
        ("", "their tensors or the function called", Advice.ONE_FUNCTION),
    )
    if any(via.library == "join()" for via in vias):
        advice = Advice.UNDER_JOIN
    elif name == "members":
        pass
    elif all(via.function.endswith("_list") for via in vias):
        advice = Advice.LIST_LENGTH
    elif len({*vias}) > 1:
        advice = Advice.SAME_ORDER
    elif name != "op" and vias[0].library in _SIZES:
        advice = _SIZES[vias[0].library]
    elif name == "shape" and each[0].reduce_op:
        advice = Advice.ONE_SHAPE
    elif name == "shape" and each[0].op in ("broadcast", "scatter"):
        advice = Advice.SEND_SHAPE
    return differs, advice


def _on_units(calls: Mapping[int, Call]) -> tuple[str, str] | None:
    if len({label for call in calls.values() if (label := module_label(call))}) > 1:
        return "module", Advice.SAME_MODULES
    idle = {rank: call._unit.idle for rank, call in calls.items() if call._unit}
    if len({call.op for call in calls.values()}) > 1 or len({*idle.values()}) == 1:
        return None
    everywhere = set.intersection(*map(set, idle.values()))
    lines = [
        f"On rank {rank}, there is no gradient for {listed([f'`{n}`' for n in own], 6)}."
        for rank, names in idle.items()
        if (own := [name for name in names if name not in everywhere])
    ]
    return "which parameters have a gradient", "\n".join([*lines[:4], Advice.SAME_PARAMETERS])


def are_alternatives(scene: Scene, calls: Collection[Call]) -> bool:
    """Whether calls on different lines are in branches for different ranks, and so may be meant
    to match each other."""
    stacks = {
        tuple(frame[:2] for frame in leads.route_to(scene, call)) or ((call.file, call.line),)
        for call in calls
    }
    places = next((each for level in zip(*stacks, strict=False) if len(each := {*level}) > 1), None)
    if not places or len({file for file, _ in places}) > 1 or len({c.op for c in calls}) > 1:
        return False

    def reaches(body: list[ast.stmt]) -> bool:
        """Whether it has some of the calls, and not all."""
        return len({any(program.spans(each, line) for each in body) for _, line in places}) > 1

    tests = [node for node in program.read(min(places)[0]).parents if isinstance(node, ast.If)]
    apart = [node for node in tests if reaches(node.body) and RANK.search(ast.unparse(node.test))]
    return len(apart) > 1 or any(reaches(node.orelse) for node in apart)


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
            headline = "Two threads share the group, so the order of its calls can vary:"
            return "\n".join([headline, *places, Advice.OWN_GROUP])
    return ""


def on_hang(
    scene: Scene, call: Call, stuck: Mapping[int, Call], left: set[int], split: Split
) -> str:
    """`left` are the ranks that will never reach the call."""
    calls = list(stuck.values())
    if unsent := sorted(left - {*scene.sent_to}):
        return (
            f"The {scene.noun} went only to {ranks_label(scene.sent_to)} (-t), but the call also "
            f"needs {ranks_label(unsent)}. {Advice.SEND_THE_CELL}"
        )
    if parked := sorted(rank for rank in left if scene.states[rank].parked):
        return f"No thread of {ranks_label(parked)} is running, so none can end that wait."
    if any(
        c.op == "new_group" and c.members == call.members and c.group != call.group for c in calls
    ):
        return Advice.LOCAL_GROUP
    if any(call.op == "new_group" for call in calls):
        return Advice.NEW_GROUP
    if advice := on_split(split) or _on_messages(call, stuck, left) or on_threads(scene, calls):
        return advice
    return _on_skipped(scene, call, left) if left else _on_each_other(scene, stuck)


def _on_each_other(scene: Scene, stuck: Mapping[int, Call]) -> str:
    """Ranks in a barrier have most often passed a block that only the others entered."""
    ahead = {rank for rank, call in stuck.items() if call.op == "barrier"}
    for call in stuck.values():
        absent = deadlock.absent(call, scene.states)
        if call.op not in ("barrier", "send", "recv") and absent and absent <= ahead:
            fix: str = Advice.SKIPPED
            if call._via.library in ("DDP", "FSDP"):
                fix = _on_skipped(scene, call, absent)
            who = ranks_label(absent).capitalize()
            return f"{who} went on to the barrier without making the {call.op}. {fix}"
    return Advice.EACH_OTHER


def _on_skipped(scene: Scene, call: Call, left: set[int]) -> str:
    if call._via.library == "DDP" and call._via.stage != "wrapping":
        return Advice.JOIN if call._via.backward else f"{Advice.JOIN} {Advice.UNWRAP}"
    if call._via.library == "FSDP":
        return Advice.SAME_PASSES
    if call.phase == "backward":
        return Advice.GRAPH
    who = ranks_label(left).capitalize()
    earlier = (c for rank in left for c in scene.states[rank].recent)
    if any((c.file, c.line) == (call.file, call.line) for c in earlier):
        return f"{who} made this call fewer times. {Advice.SKIPPED}"
    return f"{who} never {agree('make', left)} this call. {Advice.SKIPPED}"


def _on_messages(call: Call, stuck: Mapping[int, Call], left: set[int]) -> str:
    for send in (c for c in stuck.values() if c.op == "send"):
        other = stuck.get(send.peer or 0)
        if other and other.op == "recv" and other.peer in (send.rank, None):
            return _why_unmatched(send, other)
    if call.op not in ("send", "recv"):
        return ""
    if left:
        return Advice.MATCHING_RECV
    if all(other.op == call.op for other in stuck.values()):
        return Advice.SWAP.format(op=call.op)
    return ""


def _why_unmatched(send: Call, recv: Call) -> str:
    if recv.group != send.group:
        return Advice.MESSAGE_GROUP
    tags = send._sequence.channel.tag, recv._sequence.channel.tag
    if tags[0] == tags[1]:
        return Advice.EACH_OTHER
    if BATCHED in tags:
        return Advice.BATCHED
    return Advice.TAGS.format(sent=tags[0], awaited=tags[1])
