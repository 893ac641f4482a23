"""The callbacks that gloo's threads run at the end of an async call."""

import pytest
from helpers import fails, passes

import rankbook
from rankbook._rank.watch.callbacks import EVERY, MAX_KEPT

CODE = f"""
import faulthandler, tempfile
def states():
    with tempfile.TemporaryFile("w+") as file:
        faulthandler.dump_traceback(file)
        file.seek(0)
        return file.read().count("hread 0x")
before = states()
for _ in range({MAX_KEPT} + 16):
    group = dist.new_group()
    for _ in range({EVERY} + 4):
        # Rank 0's call is open until rank 1 arrives, so its callback runs on a thread of gloo's.
        work = None if rank else dist.barrier(group, async_op=True)
        dist.barrier()
        (work or dist.barrier(group, async_op=True)).wait()
    dist.destroy_process_group(group)
kept = states() - before
"""


LATE = """
import gc, queue
from unittest import mock
from rankbook._rank.watch.host_calls import HostCalls
def buckets():
    gc.collect()
    return sum(type(each) is torch.Tensor and each.numel() == 700 for each in gc.get_objects())
before, callbacks = buckets(), queue.SimpleQueue()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(100, 7, bias=False))
with mock.patch.object(HostCalls, "_on_done", lambda *args: callbacks.put(args)):
    model(torch.ones(100)).sum().backward()
"""
BUCKETS = """
model = None
HostCalls._on_done(*callbacks.get())
# gloo's thread lets go of the call a moment after its callback.
from rankbook._rank.clock import holds_within
assert holds_within(30, lambda: buckets() <= before)
"""


def test_a_callback_that_comes_after_its_cell_lets_go_of_the_bucket(labs):
    passes(labs(2), LATE)
    passes(labs(2), BUCKETS)


@pytest.mark.slow
@pytest.mark.broad
def test_never_so_many_states_are_kept_that_a_crash_loses_its_line():
    with rankbook.Lab(2, device="cpu") as lab:
        passes(lab, CODE)
        assert MAX_KEPT // 2 <= lab["kept"][0] <= MAX_KEPT + 2
        code = "import ctypes\nif rank == 0: ctypes.string_at(0)"
        assert fails(lab, code, "crash").line == 2
