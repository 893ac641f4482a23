"""gloo's threads keep their Python state, but never so many that a crash loses its line."""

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


def test_the_kept_states_are_bounded():
    with rankbook.Lab(2, device="cpu") as lab:
        passes(lab, CODE)
        assert MAX_KEPT // 2 <= lab["kept"][0] <= MAX_KEPT + 2
        code = "import ctypes\nif rank == 0: ctypes.string_at(0)"
        assert fails(lab, code, "crash").line == 2
