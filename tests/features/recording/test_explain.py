"""Reading and judging, on generated files."""

import gzip
import json
import os
import pickle
import subprocess
import sys

import generated
import nbformat
import pytest
from generated import BEGAN, FILE, dump, entry, template, write
from hypothesis import given, settings
from hypothesis import strategies as st

from rankbook import read_recording
from rankbook._cli import main
from rankbook._features.recording.format import machine


@pytest.fixture
def explain(capsys):
    def run(*arguments):
        code = main(["explain", *map(str, arguments)])
        return code, " ".join("".join(capsys.readouterr()).split())

    return run


def summary(recording):
    return [(f.kind, f.ranks, f.line) for f in recording.findings]


def test_a_healthy_job(tmp_path, explain):
    generated.recording(tmp_path, 4, 40)
    code, text = explain(tmp_path)
    assert (code, "every rank finished" in text) == (0, True)
    recording = read_recording(tmp_path)
    assert [(c.rank, c.seq) for c in recording.calls] == [
        (rank, seq) for rank in range(4) for seq in range(1, 41)
    ]
    rows = recording.traffic("mesh_dim").rows
    assert {(row["mesh_dim"], row["calls"], row["nbytes"]) for row in rows} == {
        ("tp", 20, 81920),
        (None, 20, 81920),
    }


@pytest.mark.parametrize("fault", ["skipping", "odd"])
@pytest.mark.parametrize("skew", [0, -3600])
def test_a_large_job_fits_one_screen(tmp_path, fault, skew):
    generated.recording(tmp_path, 200, 20, skew=skew, **{fault: 77})
    recording = read_recording(tmp_path)
    assert summary(recording) == [("hang" if fault == "skipping" else "mismatch", (77,), 12)]
    lines = repr(recording).splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 120
    assert "train.py, line 12: dist.all_reduce(grads)" in repr(recording)
    ticks = [text.strip() for text in recording.timeline().layout.yaxis.ticktext]
    assert (len(ticks), "rank 77" in ticks) == (16, True)
    assert "16 of the 200 ranks" in recording.memory().layout.title.text
    assert max(c.start for c in recording.calls) - min(c.start for c in recording.calls) < 1


def test_a_ring_of_different_waits_is_folded(tmp_path):
    for rank in range(300):
        peer = (rank + 1) % 300
        send = template(
            "send", "default", range(300), 11, channel=["default", rank, peer, 0], peer=peer
        )
        line = {"forms": {0: send}, "calls": [[1, 0, 0, 0, 0, 0, 0, 0]], "state": {"waits": [1]}}
        write(tmp_path, rank, 300, line | {"time": BEGAN + 9, "still": 8})
    recording = read_recording(tmp_path)
    assert summary(recording) == [("hang", tuple(range(300)), 11)]
    assert len(repr(recording).splitlines()) <= 30


def test_the_straggler_is_found_across_clocks(tmp_path, explain):
    generated.recording(tmp_path, 40, 100, slow=21, skew=50)
    assert [found[:2] for found in summary(read_recording(tmp_path))] == [("straggler", (21,))]
    assert explain(tmp_path)[0] == 0


def test_a_missing_rank_proves_nothing(tmp_path, explain):
    generated.recording(tmp_path, 4, 10, skipping=2)
    next(tmp_path.glob("rank-2*")).unlink()
    code, text = explain(tmp_path)
    assert code == 3
    assert "A hang is not proved" in text
    assert "no record of rank 2" in text


def test_a_hang_is_proved_without_a_rank_that_has_no_part_in_it(tmp_path):
    generated.recording(tmp_path, 4, 10, skipping=2)
    next(tmp_path.glob("rank-0*")).unlink()
    recording = read_recording(tmp_path)
    assert summary(recording) == [("hang", (2,), 12)]
    assert recording._as_json()["missing_ranks"] == [0]


def waiting(folder, rank, made, time, state):
    """Of `made` calls, one every 10 s, the last is open if the rank waits."""
    rows = [[n + 1, 0, n, 0, 1, n * 10**7, 0, 100] for n in range(made)]
    rows[-1][4] = int("waits" not in state)
    line = {"forms": {0: template("all_reduce", "default", range(2), 12)}, "calls": rows}
    write(folder, rank, 2, line | {"time": BEGAN + time, "still": 6, "state": state})


@pytest.mark.parametrize(
    ("made", "heard", "expected"),
    [
        pytest.param(9, 100, [], id="slow"),
        pytest.param(9, 81, [("crash", (1,), 12)], id="fell silent"),
        pytest.param(3, 21, [], id="copied earlier"),
    ],
)
def test_a_rank_on_another_machine_that_is_awaited(tmp_path, made, heard, expected):
    waiting(tmp_path, 0, 10, 100, {"waits": [10]})
    waiting(tmp_path, 1, made, heard, {})
    recording = read_recording(tmp_path)
    assert summary(recording) == expected
    assert "not proved" in repr(recording)


def test_runs_are_told_apart(tmp_path, explain):
    generated.recording(tmp_path / "a", 16, 10, skipping=3, run="first", skew=-900)
    generated.recording(tmp_path / "b", 16, 10, run="second", began=BEGAN + 60, skew=-900)
    assert explain(tmp_path)[0] == 0
    assert "Run 2 of 2" in explain(tmp_path)[1]
    assert explain(tmp_path, "--run", 1)[0] == 1
    assert summary(read_recording(tmp_path, run=-2)) == [("hang", (3,), 12)]
    # The second machine's older files must not stand in for its newer ones.
    for rank in range(8, 16):
        next((tmp_path / "b").glob(f"rank-{rank}.*")).unlink()
    assert read_recording(tmp_path)._as_json()["missing_ranks"] == list(range(8, 16))
    code, text = explain(tmp_path, "--run", 3)
    assert (code, "no run 3" in text) == (2, True)


def test_json(tmp_path, capsys):
    generated.recording(tmp_path, 4, 10, skipping=2)
    assert main(["explain", str(tmp_path), "--json"]) == 1
    (finding,) = json.loads(capsys.readouterr().out)["findings"]
    assert finding.pop("message").startswith("Hang at collective 5 of the default group.")
    assert finding == {"kind": "hang", "ranks": [2], "file": FILE, "line": 12, "proved": True}


def test_a_shared_notebook_is_scrubbed(tmp_path, explain, monkeypatch):
    monkeypatch.setattr("rankbook._features.recording.share.add_pictures", lambda _: None)
    secret = "hf_" + "aB3" * 10
    text = f"OSError: node-0.example.org refused {secret} from 10.1.2.3:80 <b>"
    frames = [["/home/ada/train.py", 3, "<module>", True]]
    raised = {"type": "OSError", "text": text, "frames": frames, "time": BEGAN, "transport": False}
    waiting(tmp_path / "logs", 0, 2, 20, {"raised": raised})
    waiting(tmp_path / "logs", 1, 3, 20, {"waits": [3]})
    assert explain(tmp_path / "logs", "-o", tmp_path / "bug")[0] == 1
    written = (tmp_path / "bug.ipynb").read_text()
    book = nbformat.reads(written, 4)
    nbformat.validate(book)
    assert "Error on rank 0" in written
    assert [word for word in (secret, "ada/", "node-0", "10.1.2.3") if word in written] == []
    assert written.count("application/vnd.plotly.v1+json") == 3
    code, text = explain(tmp_path / "logs", "-o", tmp_path / "bug.ipynb")
    assert (code, "already exists" in text) == (2, True)


def test_a_recording_cannot_have_a_file_quoted(tmp_path):
    (tmp_path / "private.txt").write_text("the private line\n")
    frames = [[str(tmp_path / "private.txt"), 1, "<module>", True]]
    raised = {"type": "E", "text": "E", "frames": frames, "time": BEGAN, "transport": False}
    waiting(tmp_path, 0, 2, 20, {"raised": raised})
    assert "the private line" not in repr(read_recording(tmp_path))


def test_unreadable_input(tmp_path, explain):
    assert explain(tmp_path / "nowhere") == (2, f"There is no folder or file {tmp_path}/nowhere.")
    assert "has no recording" in explain(tmp_path)[1]
    write(tmp_path, 0, 1, {"time": BEGAN}, rankbook_recording=2)
    code, text = explain(tmp_path)
    assert (code, "has format 2" in text) == (2, True)


def test_a_file_may_be_cut_anywhere(tmp_path):
    generated.recording(tmp_path, 4, 4, skipping=2)
    path = next(tmp_path.glob("rank-0*"))
    whole = path.read_bytes() + b'{"time":1700000099.0,"still":9.0}\n'
    for size in [*range(0, len(whole), 37), *range(len(whole) - 36, len(whole))]:
        path.write_bytes(whole[:size])
        assert summary(read_recording(tmp_path)) == [("hang", (2,), 12)]
    path.write_bytes(whole.replace(b"\n", b"\r\n"))
    assert read_recording(tmp_path)._as_json()["missing_ranks"] == []


def spoil(value, choices, junk):
    if not (choices and isinstance(value, dict | list | tuple) and value):
        return junk
    value = dict(value) if isinstance(value, dict) else list(value)
    key = [*(value if isinstance(value, dict) else range(len(value)))][choices[0] % len(value)]
    value[key] = spoil(value[key], choices[1:], junk)
    return value


@settings(max_examples=60)
@given(
    st.lists(st.integers(0, 30), min_size=1, max_size=5),
    st.sampled_from([None, -1, 0, 7, 2**70, 1e300, "", "x", [], [[]], {}, {"a": 1}]),
    st.booleans(),
)
def test_a_damaged_field_never_ends_in_a_traceback(tmp_path_factory, choices, junk, recorded):
    folder = tmp_path_factory.mktemp("damaged")
    (generated.recording if recorded else generated.dumps)(folder, 3, 4, skipping=2)
    path = min(folder.iterdir())
    if recorded:
        lines = spoil([*map(json.loads, path.read_text().splitlines())], choices, junk)
        path.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    else:
        path.write_bytes(pickle.dumps(spoil(pickle.loads(path.read_bytes()), choices, junk)))
    assert main(["explain", str(folder)]) in (0, 1, 2, 3)


def save(folder, ranks, as_json=False):
    for rank, entries in enumerate(ranks):
        data = dump(entries, {"0": range(len(ranks))})
        written = json.dumps(data).encode() if as_json else pickle.dumps(data)
        (folder / f"trace_{rank}{'.json' * as_json}").write_bytes(written)


DONE = entry(0, "nccl:all_reduce", 1)
OPEN = entry(1, "nccl:all_reduce", 2, "started")
UNEVEN = [entry(0, "nccl:_broadcast_oop", 1, "scheduled", line=11)] * 2
UNEVEN += [entry(0, "nccl:ALLGATHER_coalesced", 1, line=11)]


def message(number, name, state):
    return entry(number, f"nccl:{name}", 1, state, line=11, p2p_seq_id=1, is_p2p=True)


def batch(state, *names):
    """A batch's own entries have no events. The one after them tells its progress."""
    own = [message(1 + n, name, "scheduled") for n, name in enumerate(names)]
    return [DONE, *own, message(9, "coalesced", state)]


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        pytest.param([[DONE]] * 3, [], id="healthy"),
        pytest.param([[DONE, OPEN]] * 3, [], id="all in the call"),
        pytest.param([[DONE, entry(1, "nccl:all_reduce", 2)], [DONE]], [], id="dumped later"),
        pytest.param([[DONE, OPEN], [DONE], [DONE, OPEN]], [("hang", (1,), 12)], id="skipped"),
        pytest.param([[OPEN | {"collective_seq_id": 1}], []], [("hang", (1,), 12)], id="no call"),
        pytest.param(
            [[DONE, OPEN | {"retired": True}], [DONE]], [("hang", (1,), 12)], id="timed out"
        ),
        pytest.param(
            [[OPEN], [OPEN], [entry(1, "nccl:broadcast", 2, "scheduled", line=11)]],
            [("mismatch", (2,), 11)],
            id="op",
        ),
        pytest.param(
            [[OPEN], [OPEN | {"input_sizes": [[8]]}], [OPEN]], [("mismatch", (1,), 12)], id="size"
        ),
        pytest.param(
            [[entry(0, "nccl:all_to_all", 1, input_sizes=[[n]])] for n in (1, 2)], [], id="uneven"
        ),
        pytest.param(
            [[DONE, message(1, "recv 0<-1", "started")], [DONE]], [("hang", (1,), 11)], id="recv"
        ),
        pytest.param(
            [[entry(0, "nccl:scatter", 1, output_sizes=own)] for own in ([[1024]] * 2, [[0]])],
            [],
            id="scatter",
        ),
        pytest.param([[*UNEVEN, OPEN], UNEVEN], [("hang", (1,), 12)], id="after an uneven call"),
        pytest.param([batch("completed", "send 0->1"), [DONE]], [], id="batch"),
        pytest.param(
            [batch("started", "send 0->1", "recv 0<-1"), batch("started", "recv 1<-0")],
            [("hang", (1,), 11)],
            id="stuck batch",
        ),
    ],
)
def test_nccl_dumps(tmp_path, ranks, expected, as_json):
    save(tmp_path, ranks, as_json)
    recording = read_recording(tmp_path)
    assert summary(recording) == expected
    assert all("not proved" in f.message for f in recording.findings if f.kind == "hang")
    assert "Timeline" in recording.timeline().layout.title.text


@pytest.mark.parametrize("skipping", [None, 1])
def test_gloo_lists_no_members_of_a_subgroup(tmp_path, skipping):
    for rank in range(4):
        retired = skipping is None or rank > 1
        group = str(1 + rank // 2), "undefined"
        own = [entry(0, "gloo:all_reduce", 1, "scheduled", group, retired=retired)]
        data = dump([] if rank == skipping else own, {"": []})
        (tmp_path / f"trace_{rank}").write_bytes(pickle.dumps(data))
    assert summary(read_recording(tmp_path)) == [("hang", (1,), 12)] * bool(skipping)


@pytest.mark.parametrize(("ranks", "expected"), [([0, 1], 0), ([0], 3), ([0, 2], 3)])
def test_gloo_does_not_give_the_size_of_the_job(tmp_path, explain, ranks, expected):
    for rank in ranks:
        data = dump([entry(0, "gloo:all_reduce", 1, "scheduled", retired=True)], {"": []})
        (tmp_path / f"trace_{rank}").write_bytes(pickle.dumps(data))
    code, text = explain(tmp_path)
    assert (code, f"whether the job had a rank above {ranks[-1]}" in text) == (expected, True)


@pytest.mark.parametrize(("retired", "outcome"), [(True, "ok"), (False, "incomplete")])
def test_gloo_marks_a_call_as_ended_a_moment_late(tmp_path, retired, outcome):
    save(
        tmp_path,
        [[entry(0, "gloo:all_reduce", 1, "scheduled", retired=r)] for r in (False, retired)],
    )
    assert read_recording(tmp_path).outcome == outcome


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_a_pickle_that_asks_for_a_function_is_refused(tmp_path, explain, protocol):
    class Touching:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    save(tmp_path, [[DONE], [DONE]])
    (tmp_path / "trace_1").write_bytes(pickle.dumps(dump([Touching()], {}), protocol))
    code, text = explain(tmp_path)
    assert (code, "is refused" in text) == (2, True)
    assert not (tmp_path / "made").exists()


def test_other_files_beside_dumps_are_passed_over(tmp_path):
    generated.dumps(tmp_path, 3, 4, skipping=1)
    (tmp_path / "log_0").write_text("creating the model\n")
    assert summary(read_recording(tmp_path)) == [("hang", (1,), 12)]


def test_explaining_needs_no_torch(tmp_path):
    generated.recording(tmp_path, 2, 4, skipping=1)
    code = (
        "import sys, rankbook; print(rankbook.read_recording(sys.argv[1]), 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path]).endswith(b"False\n")


def test_ranks_are_chosen_as_in_a_lab(tmp_path):
    generated.recording(tmp_path / "logs", 4, 10)
    recording = read_recording(tmp_path / "logs")
    recording.timeline("1, 3", trace=tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    ranks = [event["args"]["rank"] for event in events if event.get("cat") == "collective"]
    assert sorted(ranks) == [1] * 10 + [3] * 10
    assert recording.traffic(rank="2").layout.title.text == "Traffic of rank 2"
    with pytest.raises(ValueError, match="records of ranks 0–3, not of '2-4'"):
        recording.memory("2-4")


def test_a_lone_dump_does_not_vouch_for_the_others(tmp_path):
    generated.dumps(tmp_path, 4, 10)
    for file in sorted(tmp_path.iterdir())[:3]:
        file.unlink()
    recording = read_recording(tmp_path)
    assert (recording.outcome, "No failure" in repr(recording)) == ("incomplete", False)
    assert "no record of ranks 0–2" in repr(recording)


def test_a_finished_job_without_one_ranks_file_is_not_called_well(tmp_path, explain):
    generated.recording(tmp_path, 4, 10)
    next(tmp_path.glob("rank-2*")).unlink()
    code, text = explain(tmp_path)
    assert (code, "No failure" in text, "no record of rank 2" in text) == (3, False, True)
    assert '"ok": false, "outcome": "incomplete"' in explain(tmp_path, "--json")[1]


def test_ranks_that_were_all_killed_on_another_machine(tmp_path, explain):
    for rank in range(2):
        waiting(tmp_path, rank, 5, 41, {})
    code, text = explain(tmp_path)
    assert (code, "No failure" in text, "how ranks 0, 1 ended" in text) == (3, False, True)
    notes = [note.text for note in read_recording(tmp_path).traffic().layout.annotations]
    assert "The last calls of rank 0 may be missing" in notes[-1]


@pytest.mark.parametrize("kept", [0, 10, 100, 600, -30])
def test_a_file_that_was_cut_short_is_no_crash(tmp_path, explain, kept):
    # On the machine where it ran, a rank's process can be seen to be gone.
    generated.recording(tmp_path, 2, 10, machine=machine(), pid=2**22 + 1)
    path = next(tmp_path.glob("rank-1*"))
    header, line = map(json.loads, path.read_text().splitlines())
    lines = header | {"pid": 2**22 + 2}, line | {"state": {}}, line
    path.write_text("".join(f"{json.dumps(line)}\n" for line in lines)[:kept])
    code, text = explain(tmp_path)
    assert (code, "cut short" in text, "Crash" in text) == (3, True, False), text


@pytest.mark.parametrize("pack", [gzip.compress, lambda data: data.decode().encode("utf-16")])
@pytest.mark.parametrize("name", ["{}", "{}.gz", "all{}.bin"])
def test_a_recording_that_is_not_text(tmp_path, explain, pack, name):
    generated.recording(tmp_path, 2, 4)
    for path in [*tmp_path.iterdir()]:
        data = pack(path.read_bytes())
        path.unlink()
        path.with_name(name.format(path.name)).write_bytes(data)
    code, text = explain(tmp_path)
    assert (code, "not UTF-8 text" in text, "no recording" in text) == (2, True, False)


def test_names_stay_text_in_every_figure(tmp_path):
    name = "<a href='x'>$n$"
    about = dict.fromkeys(("mesh_dim", "module", "dtype", "device", "file", "model"), name)
    line = {"forms": {0: template("all_reduce", name, range(1), 12, **about)}, "time": BEGAN + 1}
    line |= {"calls": [[1, 0, 0, 0, 1, 0, 0, 500]], "source": [[name, 12, name]]}
    write(tmp_path, 0, 1, line | {"memory": [[0, 9, 9, 9, 9, 1, 1, 1, name, name, 12]]})
    recording = read_recording(tmp_path)
    for figure in (recording.timeline(), recording.traffic(), recording.memory()):
        text = json.dumps(json.loads(figure.to_json()))
        assert ("&lt;a href" in text, "<a href" in text, "$n$" in text) == (True, False, False)


def test_the_timeline_names_no_straggler_from_start_up(tmp_path):
    templates = {
        0: template("init_process_group", "default", range(2), 11, channel=["init", None, None, 0])
    }
    templates[1] = template("all_reduce", "default", range(2), 12)
    for rank in range(2):
        late = 3_000_000 * rank
        rows = [[1, 0, 0, 0, 1, late, 0, 3_000_100 - late], [2, 1, 0, 0, 1, 3_000_200, 0, 100]]
        write(tmp_path, rank, 2, {"forms": templates, "calls": rows, "time": BEGAN + 4})
    assert "No single rank" in read_recording(tmp_path).timeline().layout.annotations[0].text
