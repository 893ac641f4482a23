"""Running code, recording its calls, and moving values."""

import itertools
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import fails, passes, run

import rankbook
from rankbook._core.protocol import MAX_CHARACTERS
from rankbook._rank.watch.pending_call import MAX_CALLS


def test_output_is_in_rank_order_and_equal_output_is_given_once(labs, capsys):
    result = passes(
        labs(4),
        """
        import os
        for turn in (3, 2, 1, 0):
            if rank == turn:
                print("even" if rank % 2 == 0 else rank)
            dist.barrier()
        os.write(2, b"native\\n");
        """,
    )
    assert result.stdout == {0: "even\n", 1: "1\n", 2: "even\n", 3: "3\n"}
    printed = capsys.readouterr()
    assert printed.out == "[ranks 0, 2] even\n[rank 1] 1\n[rank 3] 3\n"
    assert printed.err == "[ranks 0–3] native\n"


def test_a_cell_may_have_magics_crlf_and_an_event_loop(labs):
    # On a busy machine, IPython's pexpect can lose the output of a command that ends at once.
    shell = "!echo shell; sleep 0.5"
    code = f"\r\n\r\nimport asyncio\r\nasyncio.run(asyncio.sleep(0))\r\n{shell}\r\n1 / 0\r\n"
    result = labs(2).run(code, on=1, check=False)
    assert list(result.stdout) == [1]
    assert result.stdout[1].strip() == "shell"
    assert result.findings[0].line == 6


def test_the_users_timers_keep_their_precision(labs):
    slack = Path("/proc/self/timerslack_ns")
    if not slack.exists():
        pytest.skip("Timer slack is Linux's.")
    assert labs(2)[f"__import__('pathlib').Path('{slack}').read_text()"] == 2 * [slack.read_text()]


def test_each_distinct_error_is_given_once_with_the_users_frames(labs):
    with pytest.raises(rankbook.CellError) as caught:
        labs(4).run("def f():\n    return torch.ones(2) @ torch.ones(3) if rank else {}[5]\nf()")
    findings = sorted(caught.value.result.findings, key=lambda finding: finding.ranks)
    assert [(f.kind, f.ranks, f.line) for f in findings] == [
        ("error", (0,), 2),
        ("error", (1, 2, 3), 2),
    ]
    assert "in f, line 2: return" in str(caught.value)
    assert ".py" not in str(caught.value)


@pytest.mark.parametrize(
    ("code", "line", "said"),
    [
        ("x = 1\ny = (", 2, "SyntaxError"),
        ("input('name? ')", 1, "no keyboard"),
        ("import sys\nsys.exit(0)", 2, "SystemExit"),
        ("raise KeyboardInterrupt", 1, "KeyboardInterrupt"),
        ("def f(): f()\nf()", 1, "RecursionError"),
        ("try: 1 / 0\nexcept Exception as e: raise ValueError('{s}') from e", 2, "after ZeroDiv"),
    ],
)
def test_errors(labs, code, line, said):
    finding = fails(labs(2), code, "error")
    assert (finding.ranks, finding.line) == ((0, 1), line)
    assert said in finding.message


def test_calls_are_recorded_with_global_ranks(labs):
    result = passes(
        labs(4),
        """
        upper = dist.new_group([2, 3])
        x = torch.full((2, 3), rank, dtype=torch.bfloat16)
        if rank >= 2:
            dist.reduce(x, dst=3, op=dist.ReduceOp.MAX, group=upper)
            dist.send(x, 3, group=upper) if rank == 2 else dist.recv(x, group=upper)
        dist.all_reduce(torch.ones(2, dtype=torch.complex64), async_op=True).wait()
        """,
        show=True,
    )
    made, reduce, recv, last = (call for call in result.calls if call.rank == 3)
    assert [call.seq for call in (made, reduce, recv, last)] == [1, 2, 3, 4]
    assert (made.op, made.members) == ("new_group", (2, 3))
    assert (reduce.op, reduce.root, reduce.reduce_op, reduce.line) == ("reduce", 3, "MAX", 4)
    assert (reduce.shape, reduce.dtype, reduce.nbytes) == ((2, 3), "bfloat16", 12)
    assert (recv.op, recv.peer, recv.group) == ("recv", 2, reduce.group)
    assert (last.group, last.shape, last.dtype) == ("default", (2,), "complex64")
    assert last.after[0].values.tolist() == [4, 4]
    assert reduce.start <= reduce.end <= recv.start <= recv.end


def test_modes_and_the_profiler_still_see_a_blocking_all_reduce(labs):
    lab = labs(2)
    result = passes(
        lab,
        """
        from rankbook._rank.compat.modes import ResultMode
        x, seen = torch.ones(4), []
        returned = dist.all_reduce(x)
        with ResultMode(lambda *each: seen.append(each)):
            dist.all_reduce(x)
        with torch.autograd.profiler.profile() as profile:
            dist.all_reduce(x)
        dist.group.WORLD.allreduce([x]).wait()
        """,
    )
    assert [(call.op, call.line) for call in result.calls if call.rank == 0] == [
        ("all_reduce", line) for line in (3, 5, 7, 8)
    ]
    assert lab["returned, x.tolist(), len(seen)"] == [(None, [16] * 4, 1)] * 2
    assert "c10d::allreduce_" in lab["[event.name for event in profile.function_events]"][0]


def test_a_call_that_ddp_waited_for_ends_before_the_next_starts(labs):
    code = """
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    for _ in range(20):
        model(torch.ones(4)).sum().backward()
    """
    calls = [call for call in passes(labs(2), code).calls if call.rank == 1][-18:]
    assert all(first.end <= second.start for first, second in itertools.pairwise(calls))


def test_a_large_tensor_is_cut_on_the_rank(labs):
    code = "big = torch.arange(2.0**20).view(1024, 1024); dist.all_reduce(big)"
    snapshot = passes(labs(2), code, show=True).calls[0].after[0]
    rows, columns = snapshot.values.shape
    assert (snapshot.truncated, snapshot.shape) == (True, (1024, 1024))
    assert np.array_equal(snapshot.values, 2 * np.arange(2**20).reshape(1024, -1)[:rows, :columns])


@pytest.mark.broad
def test_calls_and_text_are_bounded_and_the_newest_kept(labs, capsys):
    result = passes(
        labs(1),
        f"""
        x = torch.zeros(1)
        for i in range({MAX_CALLS + 500}):
            dist.all_reduce(x)
            print(f"{{i:<300}}")
        """,
    )
    assert (len(result.calls), result.dropped) == (MAX_CALLS, 500)
    assert result.calls[-1].seq == MAX_CALLS + 500
    assert len(result.stdout[0]) <= MAX_CHARACTERS
    assert result.stdout[0].split()[-1] == str(MAX_CALLS + 499)
    assert "left out" in capsys.readouterr().out


@pytest.mark.parametrize(
    "tensor",
    [
        torch.tensor(3),
        torch.empty(0, 2),
        torch.arange(6.0).view(2, 3).t(),
        torch.tensor([1.5], dtype=torch.bfloat16),
        torch.tensor([True, False]),
        torch.tensor([1 + 2j]).conj(),
        torch.nn.Parameter(torch.ones(2)),
    ],
    ids=repr,
)
def test_tensors_travel_unchanged(labs, tensor):
    lab = labs(2)
    lab["sent"] = {"nested": [tensor]}
    for value in lab["sent"]:
        back = value["nested"][0]
        assert (type(back), back.dtype) == (type(tensor), tensor.dtype)
        assert back.requires_grad == tensor.requires_grad
        assert torch.equal(back, tensor)


def test_wrong_pulls_and_pushes_say_why(labs):
    lab = labs(2)
    passes(lab, "only_here = 1", on=0)
    with pytest.raises(KeyError, match="not defined on rank 1"):
        lab["only_here"]
    with pytest.raises(ValueError, match="name of a variable"):
        lab["a b"] = 1
    with pytest.raises(TypeError, match="cannot be sent"):
        lab["numbers"] = (n for n in range(3))
    with pytest.raises(TypeError, match="as a string"):
        lab.show(torch.ones(1))
    with pytest.raises(rankbook.CellError, match="holds a module"):
        lab.show("torch")


def test_ranks_follow_the_notebooks_directory(labs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    passes(labs(2), "open(f'{rank}.txt', 'w').close()")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0.txt", "1.txt"]


def test_output_before_a_crash_is_kept_once(labs, tmp_path):
    lab, seen = labs(2), tmp_path / "seen"
    code = f"""
        import os, time
        print('early')
        while not os.path.exists({str(seen)!r}): time.sleep(0.01)
        print('late')
        if rank: os.abort()
        """
    receive = lab._session.cluster.receive

    def receiving(timeout):
        replies = receive(timeout)
        if any(reply.rank == 1 and getattr(reply.value, "outputs", None) for reply in replies):
            seen.touch()
        return replies

    with mock.patch.object(lab._session.cluster, "receive", receiving):
        result = run(lab, code)
    assert result.stdout[1] == "early\nlate\n"
    assert "SIGABRT" in result.findings[0].message
