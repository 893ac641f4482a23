"""Who is blamed and what is advised, for scenes that are written down. No rank runs."""

import linecache
import re
import signal
from dataclasses import replace

import pytest

from rankbook._core.findings import Reader
from rankbook._core.protocol import Death, Frame, Raised, State
from rankbook._core.records import BATCHED, Call, Channel, SequenceNumber, Via
from rankbook._core.text import odd_ones
from rankbook._diagnose.deadlock import blocked_in, questions
from rankbook._diagnose.failures import diagnose, halted, stacks
from rankbook._diagnose.paths import splits
from rankbook._diagnose.scene import Scene
from rankbook._diagnose.stalls import slow

CELL = "<px cell of a scene>"
ALL, PAIR = (0, 1, 2), (0, 1)
SAME_CALLS = "must make the same calls in the same order"
SKIPPED = "A collective needs every rank"
EACH_OTHER = "The ranks wait for each other"
NEW_GROUP = "must call new_group for every group"


def frame(line, function="<module>"):
    return Frame(CELL, line, function, user=True)


def call(op="all_reduce", group="default", members=ALL, channel=None, number=0, **fields):
    """`scene` gives it its rank and, unless it has one, the line 10 + rank."""
    fields = {"dtype": "float32", "shape": (4,)} | fields
    made = Call(-1, 1, op, group, members, file=CELL, **fields)
    made._sequence = SequenceNumber(channel or Channel(group), number)
    agreed = op, members, made.dtype, made.shape, made.root, made.reduce_op
    made._signature = made._signature or " ".join(map(str, agreed))
    return made


def send(src, dst, tag=0, group="default", **fields):
    return call("send", group, channel=Channel(group, src, dst, tag), peer=dst, **fields)


def recv(src, dst, tag=0, **fields):
    return call("recv", channel=Channel("default", src, dst, tag), peer=src, **fields)


def new_group(members, name="1", channel="new group"):
    return call("new_group", name, members, Channel(channel), dtype="")


def held(call):
    return State(job=1, held=call)


def raised(text="ValueError: bad", line=5, time=0.0, **fields):
    return Raised(text.partition(":")[0], text, [frame(line)], time, **fields)


DONE, BUSY = State(), State(job=1, active=True, stack=[frame(7)])
CUT_OFF = raised("RuntimeError: Connection closed by peer", 6, transport=True)
TIMED_OUT = raised("RuntimeError: Timed out waiting 10ms", transport=True)


def scene(*ranks, **fields):
    """A rank is the call that it is stuck in, its state, its exception or its death."""
    states = {}
    for rank, each in enumerate(ranks):
        if isinstance(each, Call):
            states[rank] = State(
                job=1, waits=[replace(each, rank=rank, line=each.line or 10 + rank)]
            )
        elif isinstance(each, State):
            own = each.held and replace(each.held, rank=rank, line=each.held.line or 10 + rank)
            states[rank] = replace(each, held=own)
        elif isinstance(each, Raised):
            states[rank] = State()
    channels, _ = questions(states)
    for state in states.values():
        state.found = {own._sequence: own for own in blocked_in(state)}
        reached = {channel: number + 1 for channel, number in state.found}
        state.counts = dict.fromkeys(channels, 0) | reached | state.counts
    known = {
        "sent_to": tuple(range(len(ranks))),
        "raised": {rank: each for rank, each in enumerate(ranks) if isinstance(each, Raised)},
        "deaths": {rank: each for rank, each in enumerate(ranks) if isinstance(each, Death)},
        "stuck": {rank: own for rank, state in states.items() for own in blocked_in(state)},
        "running": {rank for rank, state in states.items() if state.job},
    }
    return Scene(CELL, states=states, **known | fields)


def only(scene, kind):
    (finding,), _ = diagnose(scene)
    assert finding.kind == kind
    return finding


def cases(names, table):
    return pytest.mark.parametrize(names, table.values(), ids=table)


@pytest.mark.parametrize(
    ("keys", "odd"),
    [
        ("a", (0,)),
        ("ab", (0, 1)),
        ("aaa", (0, 1, 2)),
        ("aba", (1,)),
        ("abc", (0, 1, 2)),
        ("aabb", (0, 1, 2, 3)),
        ("aabc", (0, 1, 2, 3)),
        ("baaac", (0, 4)),
    ],
)
def test_the_odd_ones_are_those_outside_a_majority_or_else_all(keys, odd):
    assert odd_ones(dict(enumerate(keys))) == odd


def skipped(via):
    return scene(call(_via=via), DONE, call(_via=via))


ON_A, ON_B = call(group="a"), call(group="b")
HANGS = {
    "one rank left": (scene(call(), DONE, call()), (1,), SKIPPED),
    "one rank stayed": (scene(DONE, DONE, call()), (2,), SKIPPED),
    "two ranks, so no majority": (scene(call(members=PAIR), DONE), PAIR, SKIPPED),
    "a slow rank is not blamed": (scene(call(), DONE, BUSY), PAIR, SKIPPED),
    "beside one that left, the others count as alike": (scene(ON_A, ON_B, DONE), (2,), SKIPPED),
    "one rank is on another group": (scene(ON_A, ON_B, ON_A), (1,), EACH_OTHER),
    "the others went on to a barrier": (
        scene(call(group="a", members=PAIR), call("barrier"), call("barrier")),
        (0,),
        "Rank 1 went on to the barrier without making the all_reduce. A collective needs",
    ),
    "one rank evaluates a sharded model before a barrier": (
        scene(call("all_gather", "a", _via=Via("FSDP")), call("barrier"), call("barrier")),
        (0,),
        "in evaluation too",
    ),
    "sent to too few": (
        scene(call(), DONE, DONE, sent_to=(0,)),
        (0,),
        "went only to rank 0 (-t), but the call also needs ranks 1, 2",
    ),
    "a member skipped new_group": (scene(*[new_group(ALL)] * 2, DONE), (2,), NEW_GROUP),
    "an outsider skipped new_group": (scene(*[new_group(PAIR)] * 2, DONE), (2,), NEW_GROUP),
    "a local group has two names": (
        scene(new_group(PAIR, "a", "new a"), new_group(PAIR, "b", "new b"), DONE),
        PAIR,
        "how many groups the rank is already in",
    ),
    "groups of a message differ": (
        scene(send(0, 1, group="a"), recv(0, 1)),
        PAIR,
        "must name the same group",
    ),
    "tags differ": (scene(send(0, 1, 3), recv(0, 1, 4)), PAIR, "send has tag 3 and the recv tag 4"),
    "tags differ, from any source": (
        scene(recv(None, 0, 4), send(1, 0, 3), DONE),
        PAIR,
        "send has tag 3 and the recv tag 4",
    ),
    "one side is in a batch": (scene(send(0, 1, BATCHED), recv(0, 1)), PAIR, "batch_isend_irecv"),
    "a later message is awaited first": (scene(send(0, 1, number=1), recv(0, 1)), PAIR, EACH_OTHER),
    "all send": (scene(send(0, 1), send(1, 2), send(2, 0)), ALL, "Each waits in send"),
    "all receive": (scene(recv(1, 0), recv(0, 1)), PAIR, "Each waits in recv"),
    "a message against a collective": (scene(send(0, 1), call(), call()), (0,), EACH_OTHER),
    "the receiver listens to another": (
        scene(send(0, 1), recv(2, 1), DONE),
        (2,),
        "Every send needs a recv",
    ),
    "no recv": (scene(send(0, 1), DONE), PAIR, "Every send needs a recv"),
    "DDP's backward": (skipped(Via("DDP", "gradient", backward=True)), (1,), "model.join()"),
    "DDP's wrapping": (skipped(Via("DDP", "wrapping")), (1,), SKIPPED),
    "FSDP": (skipped(Via("FSDP")), (1,), "in evaluation too"),
}


@cases(("scene", "odd", "advice"), HANGS)
def test_a_hang(scene, odd, advice):
    finding = only(scene, "hang")
    assert finding.ranks == odd
    assert advice in finding._parts.advice[0]


@pytest.mark.parametrize(
    ("scene", "line"),
    [
        (scene(recv(1, 0), recv(2, 1), DONE), 11),
        (scene(ON_A, ON_A, ON_B), 12),
        (scene(DONE, call(), call()), 11),
    ],
    ids=["left unanswered by a finished rank", "the odd one's", "the lowest rank's"],
)
def test_a_hang_points_at_the_call_nearest_to_its_cause(scene, line):
    finding = only(scene, "hang")
    assert (finding.file, finding.line) == (CELL, line)


def counted(now, at_start, **fields):
    default = Channel("default")
    return State(counts={default: now}, counts_at_start={default: at_start}, **fields)


def waiting_in(number, at_start):
    return counted(number + 1, at_start, job=1, waits=[replace(call(number=number), rank=0)])


WORDING = {
    "counted from the cell's start": (
        scene(waiting_in(7, 5), counted(7, 5), counted(6, 5)),
        ["at collective 3 of the default group", "after 2 collectives", "after 1 collective\n"],
    ),
    "from an earlier cell": (scene(waiting_in(0, 1), DONE, DONE), ["an earlier cell's collective"]),
    "a subgroup": (scene(call(group="a", members=PAIR), DONE), ["of the group of ranks 0, 1"]),
    "another group": (scene(call(), ON_A, DONE), ["all_reduce(float32[4]) on the group of"]),
    "a send": (scene(send(0, 1), DONE), ["from rank 0 to rank 1", "no matching recv"]),
    "any source": (scene(recv(None, 0), DONE, DONE), ["from any rank to", "no matching send"]),
    "new_group": (scene(new_group(PAIR), DONE), ["Hang at new_group.", "0 new_group calls"]),
    "a slow rank": (scene(call(), DONE, BUSY), ["was still running", "line 7"]),
    "not sent": (scene(call(), DONE, DONE, sent_to=(0,)), ["were not sent the cell"]),
    "in training": (scene(call(_step=3), DONE, DONE), ["after 3 optimizer steps"]),
    "a mismatch beside a dead rank": (scene(held(call()), call("barrier"), Death(1, [])), ["died"]),
    "a mismatch beside an error": (
        scene(held(call()), call("barrier"), raised()),
        ["raised an exception"],
    ),
    "a mismatch that only signatures show": (
        scene(call(_signature="coalesced None"), held(call(_signature="plain None")), DONE),
        ["calls coalesced  ", "calls plain  "],
    ),
}


@cases(("scene", "parts"), WORDING)
def test_where_a_stall_is_and_what_each_rank_does(scene, parts):
    message = diagnose(scene)[0][-1].message
    assert [part for part in parts if part not in message] == [], message


def one_differs(common=None, **fields):
    common = (common or {}) | {"line": 10}
    return scene(call(**common), held(call(**common | fields)), call(**common))


def exchange(*awaited):
    return call("all_to_all", _splits=((1, 1, 1), awaited), line=10)


MISMATCHES = {
    "op": (one_differs(op="broadcast", shape=(5,)), (1,), "op", SAME_CALLS),
    "members": (
        scene(new_group(PAIR), held(new_group((1, 2))), new_group(PAIR)),
        (1,),
        "group membership",
        NEW_GROUP,
    ),
    "dtype": (one_differs(dtype="int64", shape=(5,)), (1,), "dtype", "one dtype"),
    "shape": (one_differs(shape=(5,), root=1), (1,), "shape", "Pad the tensors"),
    "root": (one_differs({"root": 0}, root=1), (1,), "root", "the same root"),
    "reduce op": (one_differs(reduce_op="MAX"), (1,), "reduce op", "the same reduce op"),
    "form": (
        one_differs(_signature="list"),
        (1,),
        "their tensors or the function called",
        "same function",
    ),
    "the first to come is the odd one": (
        scene(*[held(call(line=10))] * 2, call(shape=(5,), line=10)),
        (2,),
        "shape",
        "Pad the tensors",
    ),
    "no majority yet": (
        scene(call(line=10), held(call(shape=(5,), line=10)), BUSY),
        PAIR,
        "shape",
        "Pad",
    ),
    "a message's size": (scene(send(0, 1), held(recv(0, 1, shape=(5,)))), PAIR, "size", "buffer"),
    "a message's dtype": (
        scene(held(send(0, 1, dtype="int64")), recv(0, 1)),
        PAIR,
        "dtype",
        "the message's dtype",
    ),
    "splits": (
        scene(exchange(1, 1, 1), exchange(1, 1, 1), held(exchange(2, 1, 1))),
        (0, 2),
        "splits",
        "Rank 0 sends 1 element to rank 2, which expects 2. The two numbers",
    ),
    "one rank's splits are all off": (
        scene(exchange(1, 1, 1), exchange(1, 1, 1), held(exchange(2, 2, 2))),
        (2,),
        "splits",
        "to rank 2, which expects 2.",
    ),
    "splits of a call that is no longer known": (
        scene(DONE, call("all_to_all", line=10), held(exchange(2, 1, 1))),
        (1, 2),
        "splits",
        "The two numbers must be the same.",
    ),
    "join": (one_differs({"_via": Via("join()")}, shape=(5,)), (1,), "shape", "Under join()"),
    "object lists": (
        one_differs({"_via": Via(function="broadcast_object_list")}, shape=(5,)),
        (1,),
        "shape",
        "a list of the same length",
    ),
    "two models": (one_differs({"_via": Via("DDP")}, shape=(5,)), (1,), "shape", "the same model"),
    "two of DDP's ops": (one_differs({"_via": Via("DDP")}, op="broadcast"), (1,), "op", SAME_CALLS),
    "a reduction's shape": (one_differs({"reduce_op": "SUM"}, shape=(5,)), (1,), "shape", "total"),
}


@cases(("scene", "odd", "differs", "advice"), MISMATCHES)
def test_a_mismatch(scene, odd, differs, advice):
    finding = only(scene, "mismatch")
    lines = finding.message.splitlines()
    assert finding.ranks == odd
    assert lines[0].endswith(f"differ in {differs}.")
    assert advice in lines[-1]
    assert finding.line == scene.stuck[odd[0]].line
    assert {each.rank for each in diagnose(scene)[1]} == {*scene.stuck}


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("if rank == 0:\n    reduce(a)\nelse: reduce(b)", "give them the same shape"),
        ("if rank == 0:\n    reduce(a)\nreduce(b)", "different paths at line 9: if rank == 0:"),
        ("", SAME_CALLS),
    ],
)
def test_calls_on_different_lines_are_meant_for_each_other_only_in_branches(
    source, advice, monkeypatch
):
    lines = (8 * "\n" + source).splitlines(keepends=True)
    monkeypatch.setitem(linecache.cache, CELL, (0, None, lines, CELL))
    calls = call(members=PAIR), held(call(members=PAIR, shape=(5,)))
    message = only(scene(*calls), "mismatch").message
    assert advice in message
    assert "the calls come from different lines." in message


def test_a_call_of_ddps_and_one_of_the_users_are_not_compared_by_shape():
    message = only(one_differs(shape=(5,), _via=Via("DDP")), "mismatch").message
    assert "shape" not in message
    assert SAME_CALLS in message


def killed(number, line=5, **fields):
    return Death(-number, [frame(line)], **fields)


CLEANING_UP = call("barrier", _handling=raised())
FAILURES = {
    "nothing": (scene(DONE, DONE), [], []),
    "equal errors": (scene(raised(), DONE, raised()), [("error", (0, 2))], ["ranks 0, 2: Value"]),
    "errors that differ in an address": (
        scene(raised("KeyError: 0x7f0000aa"), raised("KeyError: 0x7f0000bb")),
        [("error", PAIR)],
        [],
    ),
    "errors on two lines, the earlier first": (
        scene(raised(line=5, time=2.0), raised(line=6, time=1.0)),
        [("error", (1,)), ("error", (0,))],
        ["line 6"],
    ),
    "an error leaves peers waiting": (
        scene(call(), raised(step=2), DONE),
        [("error", (1,))],
        ["rank 0 was left waiting in all_reduce(float32[4]), line 10", "after 2 optimizer steps"],
    ),
    "and their peers": (
        scene(recv(1, 0), recv(2, 1), raised()),
        [("error", (2,))],
        ["rank 0 was left waiting", "rank 1 was left waiting"],
    ),
    "an error beside a hang of others": (
        scene(recv(1, 0), recv(0, 1), raised()),
        [("error", (2,)), ("hang", PAIR)],
        [],
    ),
    "an error cuts a peer off": (
        scene(CUT_OFF, raised()),
        [("error", (1,))],
        ["rank 0 then lost the connection, line 6"],
    ),
    "a death cuts a peer off": (scene(TIMED_OUT, Death(3, [])), [("crash", (1,))], ["then lost"]),
    "a timeout cuts a peer off": (scene(CUT_OFF, TIMED_OUT), [("error", (1,))], ["own timeout"]),
    "all are cut off": (
        scene(CUT_OFF, replace(CUT_OFF, text="RuntimeError: reset")),
        [("error", PAIR)],
        [],
    ),
    "a chain of causes": (
        scene(raised("A: one\ntwo", cause=raised("B", 3, cause=raised("C", 2)))),
        [("error", (0,))],
        ["A: one\n  two\n  line 5\n  after B\n    line 3\n  after C\n    line 2"],
    ),
    "an error behind a clean-up that hangs": (
        scene(DONE, CLEANING_UP, DONE),
        [("error", (1,))],
        ["ValueError: bad", "While it was being handled:\n  Hang at"],
    ),
    "an error behind a clean-up that disagrees": (
        scene(call(), held(CLEANING_UP), call()),
        [("error", (1,))],
        ["While it was being handled:\n  Mismatch at"],
    ),
    "all are cleaning up": (
        scene(CLEANING_UP, held(call(_handling=raised()))),
        [("mismatch", PAIR)],
        [],
    ),
    "the majority is cleaning up": (scene(CLEANING_UP, DONE, CLEANING_UP), [("hang", (1,))], []),
    "a crash comes before an error": (
        scene(raised(), Death(3, []), call()),
        [("crash", (1,)), ("error", (0,))],
        ["exited with code 3", "rank 2 was left waiting"],
    ),
    "equal and unequal deaths": (
        scene(killed(9), killed(9, line=6), killed(9)),
        [("crash", (0, 2)), ("crash", (1,))],
        ["killed by SIGKILL (signal 9)", "the last line of Python was\n    line 5"],
    ),
    "a lost machine": (
        scene(DONE, killed(9, machine="far", stale=True), killed(9, 6, machine="far")),
        [("crash", (1, 2))],
        ["the machine far no longer answers", "last seen at"],
    ),
    "a crash whose peers know the step": (
        scene(call(members=PAIR, _step=7), State(step=5), deaths={1: killed(9)}),
        [("crash", (1,))],
        ["Its peers had completed 7 optimizer steps."],
    ),
    "a crash that only the dead rank's last report dates": (
        scene(DONE, State(step=5), deaths={1: killed(9)}),
        [("crash", (1,))],
        ["after at least 5 optimizer steps."],
    ),
    "a signal with no name": (scene(killed(200)), [("crash", (0,))], ["a signal (signal 200)"]),
}


@cases(("scene", "expected", "parts"), FAILURES)
def test_the_cause_comes_first_and_takes_in_its_consequences(scene, expected, parts):
    findings, _ = diagnose(scene)
    assert [(finding.kind, finding.ranks) for finding in findings] == expected
    assert [part for part in parts if part not in findings[0].message] == []
    assert not any("left waiting" in finding.message for finding in findings[1:])


def aborted_after(last):
    return scene(State(recent=[last]), deaths={0: killed(signal.SIGABRT)})


MISSING = raised("NameError: name 'x' is not defined", name="x")
HINTS = {
    "a plain error": (scene(raised()), None),
    "a second init": (
        scene(raised("initialize the default process group twice!")),
        "already made that group",
    ),
    "no group": (scene(raised("Default process group has not been initialized")), "destroys every"),
    "an unused parameter": (scene(raised("Expected to have finished reduction")), "no gradient"),
    "a group's own rank": (scene(raised("Global rank 0 is not part of group")), "are global ranks"),
    "a name of the notebook": (scene(MISSING, notebook_names={"x"}), 'lab["x"] = x'),
    "a name of nobody's": (scene(MISSING, notebook_names={"y"}), None),
    "SIGKILL": (scene(killed(signal.SIGKILL)), "memory runs out"),
    "SIGSEGV": (scene(killed(signal.SIGSEGV)), "Native code"),
    "SIGBUS": (scene(killed(signal.SIGBUS)), "shared memory"),
    "SIGTERM": (scene(killed(signal.SIGTERM)), "A launcher"),
    "SIGHUP": (scene(killed(signal.SIGHUP)), None),
    "an abort after any source": (aborted_after(recv(None, 0)), "larger than its buffer"),
    "another abort": (aborted_after(recv(1, 0)), None),
}


@cases(("scene", "hint"), HINTS)
def test_a_hint_follows_the_stack_only_where_it_applies(scene, hint):
    (finding,), _ = diagnose(scene)
    last = finding.message.splitlines()[-1]
    assert hint in last if hint else last.strip() == "line 5"
    assert finding.line == 5


@pytest.mark.parametrize(
    ("scene", "ranks", "line"),
    [
        (scene(call(), BUSY, DONE), (1,), 7),
        (scene(call(), DONE, call()), (0, 2), 0),
        (scene(DONE, DONE), PAIR, 0),
    ],
    ids=["those waited for", "else those that wait", "else all"],
)
def test_whom_a_stopped_cell_points_at(scene, ranks, line):
    finding = halted(scene, None)
    assert (finding.kind, finding.ranks, finding.line) == ("error", ranks, line)
    assert finding.message.startswith("Interrupted.\n")


def test_the_text_of_an_exception_is_never_reworded():
    text = "KeyError: {s} {is} the cell %pxrun "
    assert stacks(scene(raised(text)), [0]) == [f"rank 0: raised {text}"]
    assert text in only(scene(raised(text)), "error")._parts.render(Reader.SHELL)


@pytest.mark.parametrize("reader", [Reader.SHELL, Reader.RECORDING])
@pytest.mark.parametrize(
    "scene",
    [
        scene(MISSING, notebook_names={"x"}, script=True),
        scene(raised("Default process group has not been initialized"), script=True),
        scene(raised("initialize the default process group twice!"), script=True),
        scene(call(), DONE, DONE, sent_to=(0,), script=True),
    ],
)
def test_only_a_notebook_is_told_what_to_do_in_a_notebook(scene, reader):
    (finding,), _ = diagnose(scene)
    finding._revise(lab=["Your variables are kept."], reportable=True)
    for_a_notebook = r"cell|lab\b|rankbook\.|%px|--noblock|variables"
    assert len(re.findall(for_a_notebook, finding.message)) > 2
    assert not re.search(for_a_notebook, finding._parts.render(reader))


def test_equal_stacks_are_merged():
    threaded = State(threads=[frame(3)])
    everything = scene(call(), BUSY, call(), Death(1, []), raised("A: one\ntwo"), threaded, None)
    assert stacks(everything, range(7)) == [
        "ranks 0, 2: wait in all_reduce(float32[4])",
        "rank 1: running",
        "  line 7",
        "rank 3: died",
        "rank 4: raised A: one",
        "rank 5: idle",
        "  a thread is at line 3",
        "rank 6: no answer: in native code that holds the GIL, or not being scheduled",
    ]


WAITS = "rank 0 waits for rank 1 in all_reduce(float32[4]) line 10"


@pytest.mark.parametrize(
    ("peer", "now", "rows"),
    [
        (BUSY, 4, []),
        (BUSY, 6, [WAITS, "rank 1 is still at line 7"]),
        (State(threads=[frame(3)]), 6, [WAITS, "rank 1 is done, except for a thread at line 3"]),
        (DONE, 6, [WAITS]),
        (call(members=PAIR), 6, []),
    ],
)
def test_a_long_wait_says_where_the_late_ranks_are(peer, now, rows):
    lines = slow(scene(call(members=PAIR), peer), now, after=5)
    assert [" ".join(line.split()) for line in lines] == rows


def test_dumps_of_specs_are_cut_to_a_line():
    spec = (
        "DTensorSpec(mesh=DeviceMesh('cpu', [0, 1], mesh_dim_names=('tp',)), "
        "placements=(Shard(dim=1),), tensor_meta=TensorMeta(shape=torch.Size([6, 32]), "
        "stride=(32, 1), dtype=torch.float32))"
    )
    text = f"RuntimeError: bad sizes\nfailed for aten.mm({spec}, {spec}, {spec})\n{spec}\n{spec}"
    dump, place = only(scene(raised(text)), "error")._parts.rows
    assert dump.startswith("failed for aten.mm(DTensorSpec(placements=(Shard(dim=1),)")
    assert "[6, 32]" in dump
    assert len(dump) < 210
    assert place == "line 5"


def test_a_fault_in_the_search_for_the_cause_still_gives_the_finding(monkeypatch):
    monkeypatch.setattr(splits, "of_hang", lambda *_: 1 / 0)
    message = only(scene(call(), DONE, DONE), "hang").message
    assert "could not compare the ranks' paths: ZeroDivisionError" in message
