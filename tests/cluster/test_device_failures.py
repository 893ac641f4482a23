"""What goes wrong on a GPU, as the stand-ins imitate it."""

import os
import subprocess
import sys

import pytest
import stand_ins
from helpers import assert_healthy, fails, passes, run

from rankbook._rank.launch import startup

pytestmark = pytest.mark.broad

BAD_INDEX = "torch.nn.Embedding(10, 4)(torch.tensor([1, 10 if rank else 2]))"
# Each with the line at which the error surfaces, or 0 if it does so at none.
ASSERTS = {
    "behind a queued call": (
        f"""
        torch.cpu.occupy(1.0 * rank)
        total = {BAD_INDEX}.detach().sum()
        dist.all_reduce(total); seen = total.item()
        """,
        3,
    ),
    "caught": (
        f"""
        try: {BAD_INDEX}.tolist()
        except RuntimeError: pass
        """,
        0,
    ),
}
REFUSED = {
    "a short list": "dist.gather(x, None if rank else [x.clone()], 0, group)",
    "a wrong shape": "dist.scatter(x, None if rank else [x.clone(), torch.ones(4)], 0, group)",
    "nearly channels last": (
        "x = torch.ones(1, 1, 2, 2).permute(0, 3, 2, 1) if rank == 0 else x.view(1, 2, 2, 1); "
        "dist.gather(x, None if rank else [x.clone(), x.clone()], 0, group)"
    ),
    "a transposed tensor": "dist.all_to_all_single(x.clone(), x if rank else x.T, group=group)",
}


@pytest.fixture
def lab(labs):
    with stand_ins.rows():
        yield labs(2, "queued")


@pytest.mark.parametrize("name", ASSERTS)
def test_a_device_side_assert_costs_only_its_own_rank(lab, name):
    code, line = ASSERTS[name]
    passes(lab, "kept = torch.tensor(7); globals().pop('seen', None)")
    result = run(lab, code, show=True, memory=True, timeout=30)
    (finding,) = result.findings
    assert (finding.kind, finding.ranks, finding.line) == ("error", (1,), line), finding.message
    for words in ("device-side assert", "index is out of range", "Rank 1 was replaced"):
        assert words in finding.message
    assert "Traceback" not in str(result._outputs)
    assert lab["int(globals().get('kept', 0)), 'seen' in globals()"] == [(7, False), (0, False)]
    assert_healthy(lab)


@pytest.mark.parametrize("seconds", [0, 1.5], ids=["during the stop", "during the rebuild"])
def test_an_assert_that_an_abort_lets_run_costs_only_its_own_rank(lab, seconds):
    passes(lab, "kept = 7")
    code = f"""
        if rank:
            dist.all_reduce(torch.ones(1))
            torch.cpu.occupy({seconds}); {BAD_INDEX}
            dist.all_reduce(torch.ones(1))
        """
    result = run(lab, code, timeout=30)
    assert result.findings[0].kind == "hang"
    assert "Rank 1 was replaced" in result.findings[-1].message
    assert lab["globals().get('kept')"] == [7, None]
    assert_healthy(lab)


def test_a_device_error_that_does_not_last_costs_nothing(lab):
    code = "raise torch.AcceleratorError('CUDA error: invalid device ordinal')"
    assert "replaced" not in fails(lab, code, "error").message


@pytest.mark.parametrize(
    ("call", "named"),
    [
        ("loss.backward(); seen = model.module.weight.grad.tolist()", "the gradients"),
        ("dist.recv(x, 1); seen = x.tolist()", "`x`"),
    ],
    ids=["ddp", "recv"],
)
def test_a_call_whose_peer_died_is_not_taken_for_finished(lab, call, named):
    setup = """
        import os, time
        x = torch.ones(1); globals().pop("seen", None)
        dist.send(x, 0) if rank else dist.recv(x, 1)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        loss = model(torch.ones(2)).sum()
        """
    passes(lab, setup)
    result = run(lab, f"if rank: os._exit(1)\n{call}", timeout=15)
    assert [finding.kind for finding in result.findings] == ["crash"]
    assert f"{named} may hold partial data on rank 0" in result.findings[0].message
    assert lab["'seen' in globals()"] == [False, False]
    passes(lab, "model = loss = None")


def test_watching_takes_no_stream_of_the_programs(lab):
    passes(lab, stand_ins.OVERLAPPED, timeout=15)


@pytest.mark.parametrize("name", REFUSED)
def test_a_first_call_that_one_rank_refuses_costs_the_peer_nothing(lab, name):
    code = f"group, x = dist.new_group(), torch.ones(2, 2)\n{REFUSED[name]}"
    finding = fails(lab, code, "error", timeout=30)
    assert (finding.ranks, finding.line) == ((0,), 2)
    assert "variables are kept" in finding.message
    passes(lab, "dist.destroy_process_group(group)")


def test_a_first_gather_takes_channels_last(lab):
    code = """
        group, x = dist.new_group(), torch.ones(2, 3, 2, 2).to(memory_format=torch.channels_last)
        dist.gather(x, None if rank else [x.clone(), x.clone()], 0, group)
        torch.cpu.synchronize(); dist.destroy_process_group(group)
        """
    passes(lab, code)


def test_a_call_that_outlasts_its_timeout_does_not_hold_up_the_next(lab):
    code = """
        import datetime
        group, x = dist.new_group(timeout=datetime.timedelta(seconds=0.2)), torch.ones(1)
        torch.cpu.occupy(0.5)
        for _ in range(2): dist.all_reduce(x, group=group); x.item()
        dist.destroy_process_group(group)
        """
    passes(lab, code, timeout=15)


def test_calls_on_another_thread_stay_on_the_ranks_device(lab):
    code = """
        import threading
        from stand_ins.queued import strays
        def reduce():
            dist.all_reduce(x, async_op=True).wait()
            if rank: dist.all_reduce(x)
        x = torch.ones(1)
        thread = threading.Thread(target=reduce); thread.start(); thread.join()
        """
    assert fails(lab, code, "hang", timeout=30).line == 5
    assert lab["sorted(strays)"] == [[], []]


@pytest.mark.parametrize("options", ["", ", async_op=True).wait("], ids=["blocking", "async"])
def test_a_hang_is_found_while_a_query_of_the_device_would_block(lab, options):
    code = f"""
        kept, x = rank, torch.ones(1)
        dist.all_reduce(x)
        if rank:
            dist.all_reduce(x{options})
            torch.cpu.load_kernel()
        """
    assert fails(lab, code, "hang", timeout=30).line == 4
    assert lab["kept, sorted(__import__('stand_ins').queued.strays)"] == [(0, []), (1, [])]
    assert_healthy(lab)


def test_a_slow_device_whose_queries_would_block_is_no_hang(lab):
    code = """
        x = torch.ones(1)
        dist.all_reduce(x)
        if rank:
            torch.cpu.occupy(2.0)
            dist.all_reduce(x)
            torch.cpu.load_kernel()
        else:
            dist.all_reduce(x)
        dist.all_reduce(x); total = x.item()
        """
    passes(lab, code, timeout=30)
    assert lab["total"] == [8, 8]


def test_the_warning_about_lazy_initialization_is_left_out(lab):
    warning = (
        "[rank1]:[W1031 19:20:01.000 ProcessGroupNCCL.cpp:4115] Warning: An unbatched P2P op "
        "(send/recv) was called on this ProcessGroup with size 2.  In lazy initialization mode, "
        "this will result in a new 2-rank NCCL communicator to be created. (function operator())"
    )
    assert passes(lab, f"print({warning!r}, 'mine', sep='\\n')").stdout[1] == "mine\n"


def test_a_preloaded_module_asks_for_gpus_without_starting_cuda(tmp_path, monkeypatch):
    name = "PYTORCH_NVML_BASED_CUDA_CHECK"
    (tmp_path / "asks_for_gpus.py").write_text(f"import os; seen = os.getenv({name!r})")
    monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(sys, "path", [*sys.path])
    startup.preload({"path": [str(tmp_path)], "preload": ["asks_for_gpus"]})
    assert (sys.modules.pop("asks_for_gpus").seen, os.getenv(name)) == ("1", None)


def test_windows_is_pointed_to_wsl():
    code = "import sys; sys.platform = 'win32'; import rankbook"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert "wsl --install" in done.stderr.splitlines()[-1]
