"""A finding says at which statement the ranks took different paths, and with which values."""

import re

import pytest
from diverging import ALL, PRELUDE
from helpers import passes, run

pytestmark = [pytest.mark.broad, pytest.mark.usefixtures("impatient")]


def says(pattern, text):
    return re.search(pattern.replace(" ", r"\s+").replace("…", r"[\s\S]*"), text)


def first(lab, code, **options):
    passes(lab, PRELUDE)
    return run(lab, code, **options).findings[0]


@pytest.mark.parametrize("name", ALL)
def test_the_cause_is_named_within_a_screen(labs, name):
    program = ALL[name]
    message = first(labs(2), program.cell).message
    assert says(program.says, message), message
    assert not re.search(program.never, message), message
    assert len(message.splitlines()) <= 24


def test_a_longer_loop_is_named_when_its_rank_has_queued_calls_and_caught_up(labs, tmp_path):
    code = f"""
        gate = dist.FileStore({str(tmp_path / "gate")!r})
        state = dict(first=[torch.ones(2)] * (3 - rank), second=[torch.ones(3)] * (3 - rank))
        def order(name):
            if name == "second":
                gate.wait(["on"]) if rank else gate.set("on", "")
        for name, entries in state.items():
            for entry in entries:
                order(name)
                dist.all_reduce(entry)
                total = name == "second" and entry.sum().item()
        """
    message = first(labs(2, "queued"), code).message
    assert says("loop on line 7 three times, and rank 1 twice", message), message
    assert "Pad" not in message


def test_looking_for_the_cause_has_no_effect(labs):
    code = """
        import collections
        effects, counts, stream = [], collections.defaultdict(int), iter(range(9))
        class Loud:
            def __bool__(self): effects.append("bool"); return True
            def __len__(self): effects.append("len"); return 1
            def __eq__(self, other): effects.append("eq"); return True
            def __repr__(self): effects.append("repr"); return ""
            def __getattr__(self, name): effects.append(name); return 1
            def __getitem__(self, key): effects.append("item"); return 1
            def __iter__(self): effects.append("iter"); yield 1
            @property
            def ready(self): effects.append("ready"); return 1
        loud, state = Loud(), torch.get_rng_state()
        if rank == 0:
            for _ in loud:
                if loud and len(loud) and [loud] == [1] and loud.a and loud[0] and loud.ready:
                    if next(stream) + counts["a"] + x.add_(1) + torch.rand(1) and str(loud) == "":
                        effects.clear(); counts.clear(); x.zero_(); torch.set_rng_state(state)
                        dist.barrier()
        """
    lab = labs(2)
    assert "paths at line 14: if rank == 0:" in first(lab, code).message
    untouched = "effects, dict(counts), next(stream), x.item(), state.equal(torch.get_rng_state())"
    assert lab[untouched] == [([], {}, 1, 0, True), ([], {}, 0, 1, True)]
    passes(lab, "del loud")


def test_a_caught_exception_keeps_no_tensor_alive_and_the_function_can_be_sent(labs):
    code = """
        import weakref
        def retry():
            batch = torch.ones(3)
            alive = weakref.ref(batch)
            try:
                raise torch.OutOfMemoryError
            except torch.OutOfMemoryError:
                del batch
            return alive() is None
        def divide(n):
            try: return 1 / n
            except ZeroDivisionError: return None
        def add(t):
            try: raise ValueError
            except ValueError: return t + 1
        assert retry()
        assert torch.compile(add, backend="eager", fullgraph=True)(torch.ones(1)) == 2
        """
    lab = labs(2)
    passes(lab, code)
    assert lab["divide"][0](0) is None


HELPERS = """
import torch, torch.distributed as dist
def step(batch):
    try:
        value = torch.tensor(1 / batch)
    except ZeroDivisionError:
        return
    dist.all_reduce(value)
def log(value, verbose):
    if not verbose:
        return
    dist.all_reduce(torch.tensor(value))
"""
SCRIPT = """
import sys, torch.distributed as dist
import split_helpers
def main():
    dist.init_process_group("gloo")
    batches = [1, 2, 1 - dist.get_rank()]
    quiet = dist.get_rank() > 0
    for number, batch in enumerate(batches):
        if sys.argv[1] == "step":
            split_helpers.step(batch)
        else:
            split_helpers.log(batch, verbose=not quiet)
if __name__ == "__main__":
    main()
"""


@pytest.mark.parametrize(
    ("argument", "pattern"),
    [
        ("step", r"split_helpers.py, line 6: except …rank 1 caught Zero…3rd iteration…number = 2"),
        ("log", r"split_helpers.py, line 10: if not verbose: rank 0 verbose = True rank 1 verbose"),
    ],
)
def test_in_a_script_and_its_module(labs, tmp_path, argument, pattern):
    (tmp_path / "split_helpers.py").write_text(HELPERS)
    (tmp_path / "train.py").write_text(SCRIPT)
    result = labs(2).run_script(tmp_path / "train.py", argument, check=False, timeout=120)
    assert says(pattern, result.findings[0].message), result.findings[0].message


def test_the_line_and_the_tensors_do_not_depend_on_which_rank_comes_first(labs):
    code = """
        store = dist.distributed_c10d._get_default_store()
        a, b = torch.ones(1), torch.ones(2)
        if rank != {first}: store.wait(["first {first}"])
        if rank == 0: work = dist.all_reduce(a, async_op=True)
        if rank == 1: work = dist.all_reduce(b, async_op=True)
        store.set("first {first}", ""); work.wait()
        """
    one, other = (first(labs(2), code.format(first=rank)) for rank in (0, 1))
    assert one.line == other.line
    assert one._parts.lab == other._parts.lab
    assert "`a` may hold partial data on rank 0; `b` may" in one.message
