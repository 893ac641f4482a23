"""The magics, in a real kernel."""

import re
import sys

import pytest
from helpers import Kernel, eventually

pytestmark = pytest.mark.broad

PLOTLY = "application/vnd.plotly.v1+json"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("notebook")


@pytest.fixture(scope="module")
def kernel(folder):
    kernel = Kernel(folder)
    assert "3 ranks ready" in kernel.ok("import rankbook; lab = rankbook.start(3, device='cpu')")
    assert any("Starting" in str(content) for content in kernel.seen)
    yield kernel
    kernel.close()


def test_line_and_cell_magics(kernel):
    assert kernel.ok("%px -t 1,2 print(f'{world_size}')") == "[ranks 1, 2] 3\n"
    assert kernel.ok("%%px -o result --local\nboth = 5\nboth").endswith("[ranks 0–2] 5\n")
    assert kernel.ok("both, result.ok") == "(5, True)\n"
    assert kernel.ok("%pxresult") == "[ranks 0–2] 5\n"
    assert "no flag --group-outputs" in kernel.error("%%px --group-outputs=engine\n1")
    assert "has ranks 0–2" in kernel.error("%%px -t 3\n1")


def test_a_cell_may_be_pasted_with_its_own_first_line(kernel):
    pasted = "%%px -t 1\n\n%%px -o pasted\nprint(rank)"
    assert kernel.ok(pasted) == "[rank 1] 1\n"
    assert kernel.ok("pasted.ok") == "True\n"


def test_stop_during_a_start_shows_no_traceback_and_keeps_the_lab(kernel, folder):
    (folder / "endless.py").write_text("import time; time.sleep(600)")
    # The kernel interrupts itself, as the stop button does, once the start has begun.
    kernel.ok(
        """
        import os, signal
        from unittest import mock
        def stop(self, stage): os.kill(os.getpid(), signal.SIGINT)
        pressed = mock.patch("rankbook._plot.display.Progress.__call__", stop)
        """
    )
    kernel.error("with pressed: rankbook.start(2, device='cpu', preload=['endless'])")
    assert [each["traceback"] for each in kernel.seen if "traceback" in each] == [
        ["KeyboardInterrupt"]
    ]
    assert kernel.ok("%px print(world_size)") == "[ranks 0–2] 3\n"


def test_autopx(kernel):
    kernel.ok("%autopx")
    assert kernel.ok("print(world_size)") == "[ranks 0–2] 3\n"
    kernel.ok("%autopx")
    assert kernel.ok("print('world_size' in globals())") == "False\n"


def test_output_streams_and_ends_in_rank_order(kernel, folder):
    def release(text):
        if "[rank 2] early" in text:
            (folder / "go").touch()

    text = kernel.ok(
        """
        %%px
        import os, time
        if rank == 2: print("early")
        while not os.path.exists("go"): time.sleep(0.02)
        if rank == 0: print("late")
        """,
        watch=release,
    )
    assert text == "[rank 0] late\n[rank 2] early\n"


def test_rich_output_and_progress_bars(kernel):
    text = kernel.ok(
        """
        %%px
        from IPython.display import HTML
        from tqdm.auto import tqdm
        from tqdm.notebook import trange
        for _ in tqdm(range(3), bar_format="{n}/{total}"): pass
        for _ in trange(2, bar_format="{n}/{total}"): pass
        display(HTML("<b>same</b>"))
        """
    )
    assert kernel.shown("text/html") == ["<b>same</b>"]
    assert "[ranks 0–2]\n3/3\n2/2\n" in text


def test_figures(kernel):
    kernel.ok("%%px --show --memory --timeline\nx = torch.ones(2) * rank\ndist.all_reduce(x)")
    assert len(kernel.shown(PLOTLY)) == 3
    for call in ("show()", "show('x')", "diff('x + rank')", "memory()", "timeline()"):
        kernel.ok(f"lab.{call}")
        assert len(kernel.shown(PLOTLY)) == 1, call


def test_memory_is_drawn_while_the_cell_runs(kernel, folder):
    def release(text):
        if "Figure" in text:
            (folder / "drawn").touch()

    code = "%%px --memory\nimport os, time\nwhile not os.path.exists('drawn'): time.sleep(0.02)"
    kernel.ok(code, watch=release)
    assert len(kernel.shown(PLOTLY)) == 1


def test_functions_classes_and_instances_can_be_pushed(kernel):
    kernel.ok(
        """
        import torch
        SCALE = 10
        def helper(x): return x * SCALE
        def total(x):
            x = torch.tensor(helper(x + rank))
            dist.all_reduce(x)
            return x.item()
        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.ones(1))
            def forward(self, x): return helper(self.weight * x)
        """
    )
    assert 'lab["total"] = total' in kernel.error("%px total(1)")
    kernel.ok("lab['total'], lab['Net'], lab['net'] = total, Net, Net()")
    code = "%px total(1), net(2).item(), Net()(3).item(), isinstance(net, Net)"
    assert kernel.ok(code) == "[ranks 0–2] (60, 20.0, 30.0, True)\n"
    assert "a notebook cell, line 12: def forward" in kernel.error("%px net(None)")


def test_a_hang_comes_with_a_grid_in_which_text_stays_text(kernel):
    text = kernel.error("%%px\ndist.barrier()\nif rank != 1: dist.barrier()  # <img src=x>")
    assert "Hang at collective 2 of the default group." in text
    assert text.endswith('lab.report("bug.ipynb")\n')
    (grid,) = kernel.shown("text/html")
    assert "no call" in grid
    assert "<img" not in grid


def test_a_slow_rank_is_named_and_can_be_interrupted(kernel):
    pressed = []

    def press(text):
        if "wait for rank 1" in text and "line 3: time.sleep(600)" in text and not pressed:
            pressed.append(kernel.manager.interrupt_kernel())

    code = "%%px\nimport time; kept = rank\ntime.sleep(600) if rank == 1 else dist.barrier()"
    assert "Interrupted." in kernel.error(code, watch=press)
    assert (
        kernel.ok("%px k = torch.tensor(kept); dist.all_reduce(k); k.item()") == "[ranks 0–2] 3\n"
    )


def test_a_noblock_cell_may_wait_for_a_later_one(kernel):
    kernel.ok("%%px --noblock -t 0 -o waiting\ninbox = torch.zeros(1); dist.recv(inbox, 1)")
    eventually(lambda: "rank 0: waits in recv(float32[1], src=1)" in kernel.ok("lab.stacks()"))
    # A cell that lasts for longer than it takes to prove a hang.
    kernel.ok("%px -t 2 import time; time.sleep(2)")
    assert "busy" in kernel.ok("lab")
    kernel.ok("%px -t 1 dist.send(torch.tensor([4.0]), 0)")
    assert kernel.ok("%px -t 0 inbox.item()") == "[rank 0] 4.0\n"
    assert kernel.ok("waiting.ok") == "True\n"


def test_a_noblock_hang_is_named_and_does_not_spoil_the_next_cell(kernel):
    hang = "%%px --noblock\nif rank: dist.all_reduce(torch.tensor([100.0]))"
    kernel.ok(hang)
    assert "Hang at" in kernel.error("%pxresult")
    kernel.ok(hang)
    text = kernel.ok("%px y = torch.tensor([1.0]); dist.all_reduce(y); y.item()")
    assert "An earlier --noblock cell failed" in text
    assert text.endswith("[ranks 0–2] 3.0\n")


def test_displaying_the_lab_lists_its_ranks(kernel):
    kernel.ok("%px pair = dist.new_group([0, 2])")
    _, header, first, second, _ = kernel.ok("lab").splitlines()
    assert header.split() == ["rank", "machine", "device", "pid", "state", "memory", "groups"]
    assert first.endswith("default, [0, 2]")
    assert second.endswith("default")


def test_completion_offers_the_ranks_names(kernel):
    kernel.ok("%px -t 2 lives_on_a_rank = torch.ones(1)")

    def completed(code):
        content = kernel.client.complete(code, reply=True, timeout=60)["content"]
        return [code[: content["cursor_start"]] + match for match in content["matches"]]

    assert completed("%%px\nx = lives_on") == ["%%px\nx = lives_on_a_rank"]
    assert "%px lives_on_a_rank.shape" in completed("%px lives_on_a_rank.sha")
    assert completed("x = lives_on") == []


def test_pxdebug_opens_where_a_rank_waited(kernel, folder):
    (folder / "job.py").write_text(
        "import torch.distributed as dist\n"
        "def main():\n"
        "    dist.init_process_group('gloo')\n"
        "    secret = 40 + dist.get_rank()\n"
        "    if secret > 40:\n"
        "        dist.barrier()\n"
        "main()\n"
    )
    assert "job.py, line 6" not in kernel.ok("1")
    assert "job.py, line 6: dist.barrier()" in kernel.error("%pxrun job.py")
    assert "NameError" in kernel.error("%px print(secrte)")
    assert "-> print(secrte)" in kernel.ok("%pxdebug --last", answers=["q"])
    text = kernel.ok("%pxdebug", answers=["p secret", "where", "q"])
    assert kernel.prompts == ["(rank 1) "] * 3
    assert "-> dist.barrier()\n41\n" in text
    assert "rankbook" not in text
    assert "42" in kernel.ok("%pxdebug 2", answers=["secret", "c"])
    assert "Rank 0 finished" in kernel.error("%pxdebug 0")
    assert kernel.ok("lab['secret']") == "[40, 41, 42]\n"
    kernel.ok("lab.release()")
    assert "NameError" in kernel.error("%px secret")


def test_breakpoints_take_turns_and_waiting_peers_are_no_hang(kernel):
    code = """
        %%px
        import time
        z = torch.tensor(rank)
        if rank: breakpoint()
        dist.all_reduce(z)
        z.item()
        """
    text = kernel.ok(code, answers=["time.sleep(2)", "z += 10", "c", "z += 100", "c"])
    assert len(set(kernel.prompts[:3])) == len(set(kernel.prompts[3:])) == 1
    assert set(kernel.prompts) == {"(rank 1) ", "(rank 2) "}
    assert text.endswith("[ranks 0–2] 113\n")
    assert "no input box" in kernel.ok(code)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("missing.py", "no file missing.py"),
        ("broken.py", "broken.py, line 2"),
        ("fine.py:wroker", "Its functions: worker"),
        ("", "Name a script"),
    ],
)
def test_a_script_that_cannot_run_gets_one_message(kernel, folder, line, said):
    (folder / "broken.py").write_text("x = 1\ndef (")
    (folder / "fine.py").write_text("def worker(rank, size): pass")
    assert kernel.error(f"%pxrun {line}").count(said) == 1


def test_places_are_worded_as_the_screen_shows_them(kernel):
    kernel.ok("%%px\n\n\n\ndef sync():\n    dist.barrier()")
    number = int(kernel.ok("len(In) - 2"))
    text = kernel.error("%%px -o failed\nx = 1\nif rank: sync()")
    assert f"cell [{number}], line 6: dist.barrier()" in text
    assert "called from line 3: if rank: sync()" in text
    assert kernel.ok("failed.findings[0].line") == "5\n"
    listing = kernel.ok("%pxdebug", answers=["list", "q"])
    assert f"> cell [{number}], line 6, in sync()" in listing
    assert re.search(r"6 +->\s+dist.barrier", listing)
    assert "], line 2: UserWarning: hm" in kernel.ok("%%px\nimport warnings; warnings.warn('hm')")
    assert "line 3: 1 / 0" in kernel.error("a = 1\n%px 1\n%px 1 / 0")
    assert "line 2: 1 / 0" in kernel.error("lab.run('''\n1 / 0''')")


def test_an_error_after_the_work_went_on_is_what_pxdebug_opens(kernel):
    kernel.error("%px rank and dist.barrier()")
    kernel.ok("%px dist.barrier()")
    kernel.error("%px [].pop()")
    assert "-> [].pop()" in kernel.ok("%pxdebug", answers=["q"])


def test_dist_breakpoint_and_interact(kernel):
    code = """
        %%px
        def f(step):
            dist.breakpoint(rank=1, skip=1)
        for step in range(2): f(10 * step)
        """
    typed = [
        "up",
        "interact",
        "if step:",
        "  print(step + 1)",
        "",
        "1 / 0",
        "exit()",
        "p step",
        "c",
    ]
    text = kernel.ok(code, answers=typed)
    assert "11\nZeroDivisionError: division by zero\n10\n" in text
    assert kernel.prompts[1:4] == ["(rank 1) ", "(rank 1) >>> ", "(rank 1) ... "]


def test_stepping_ends_with_the_cell(kernel):
    text = kernel.ok("%%px -t 0\nbreakpoint()\ny = 1\ny + 1", answers=["where", *"nnnnn"])
    # From Python 3.13 on, the first stop is on the line of breakpoint() itself.
    assert len(kernel.prompts) == 4 + (sys.version_info >= (3, 13))
    assert ".py" not in text
    assert text.endswith("[rank 0] 2\n")


def test_quitting_is_no_bug_and_goes_for_every_rank(kernel):
    text = kernel.error("%%px\nif rank: breakpoint()\ndist.barrier()", answers=["q"])
    assert "you quit the debugger on ranks 1, 2" in text
    assert not re.search("report|Bdb|bdb|Error", text)


def test_a_mismatch_typed_at_the_prompt(kernel):
    code = "%%px\nif rank == 2: breakpoint()\ndist.all_reduce(torch.ones(2))"
    text = kernel.error(code, answers=["dist.all_reduce(torch.ones(3))"])
    assert "Mismatch at collective 1" in text
    assert "typed at the prompt" in text
    assert not re.search("do_dist|called from", text)


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        ("lab.show('nowhere')", "KeyError"),
        ("lab.memory()", "RuntimeError"),
        ("rankbook.start(500)", "ValueError"),
        ("lab.run(3)", "TypeError"),
        ("lab.memory('x')", "ValueError"),
        ("rankbook.start(2, backend='hccl')", "ValueError"),
        ("rankbook.read_memory_log('nowhere')", "FileNotFoundError"),
    ],
)
def test_a_refusal_is_one_sentence_and_keeps_its_type(kernel, code, kind):
    text = kernel.error(code)
    assert text.startswith(f"{kind}: ")
    assert ".py" not in text
    assert kernel.outputs[-1]["ename"] == kind


def test_a_fresh_run_is_on_restarted_ranks(kernel, folder):
    (folder / "once.py").write_text("import json\nprint(hasattr(json, 'mark'))\njson.mark = 1")
    assert kernel.ok("%pxrun once.py") == "[ranks 0–2] False\n"
    assert "no file" in kernel.error("%pxrun --fresh missing.py")
    assert "Only %pxrun" in kernel.error("%px --fresh 1")
    assert kernel.ok("%pxrun once.py") == "[ranks 0–2] True\n"
    assert kernel.ok("%pxrun --fresh once.py") == "[ranks 0–2] False\n"
