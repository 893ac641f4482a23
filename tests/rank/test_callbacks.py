"""The callbacks that gloo's threads run at the end of an async call."""

from helpers import fails, passes

import rankbook
from rankbook._rank.watch.callbacks import EVERY, MAX_KEPT

CODE = f"""
import faulthandler, tempfile, time
def states():
    with tempfile.TemporaryFile("w+") as file:
        faulthandler.dump_traceback(file)
        file.seek(0)
        return file.read().count("hread 0x")
before = states()
for _ in range({MAX_KEPT} + 16):
    group = dist.new_group()
    for _ in range({EVERY} + 4):
        # The call is open until rank 1 comes, so its callback runs on a thread of gloo's.
        time.sleep(0.001 * rank)
        dist.barrier(group, async_op=True).wait()
    dist.destroy_process_group(group)
kept = states() - before
"""


LATE = """
import gc, time
from rankbook._rank.watch import callbacks
callbacks.keep_thread_state = lambda: time.sleep(0.3)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(100, 7, bias=False))
loss = model(torch.ones(100)).sum()
time.sleep(0.05 * rank)
loss.backward()
"""
BUCKETS = """
model = loss = None
time.sleep(0.6)
gc.collect()
buckets = sum(type(each) is torch.Tensor and each.numel() == 700 for each in gc.get_objects())
"""


def test_a_callback_that_comes_after_its_cell_lets_go_of_the_bucket():
    with rankbook.Lab(2, device="cpu") as lab:
        passes(lab, LATE)
        passes(lab, BUCKETS)
        assert lab["buckets"] == [0, 0]


def test_never_so_many_states_are_kept_that_a_crash_loses_its_line():
    with rankbook.Lab(2, device="cpu") as lab:
        passes(lab, CODE)
        assert MAX_KEPT // 2 <= lab["kept"][0] <= MAX_KEPT + 2
        code = "import ctypes\nif rank == 0: ctypes.string_at(0)"
        assert fails(lab, code, "crash").line == 2
