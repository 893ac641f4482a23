"""Makes callbacks on a backend's own threads cheap.

Python builds a state for such a thread at every callback and drops it afterwards, which maps and
unmaps memory and takes half as long as a small call. Keeping the state saves that time.
"""

import ctypes
import itertools
import threading

# A kept state outlives its thread, and the stacks that a crash prints end at 100 of them.
MAX_KEPT = 48
# One in this many callbacks that find no state keeps its own, so that busy threads get them.
EVERY = 16
_own = threading.local()
_without = itertools.count(1)


def keep_thread_state() -> None:
    if not hasattr(_own, "kept"):
        kept, rest = divmod(next(_without), EVERY)
        if not rest and kept <= MAX_KEPT:
            _own.kept = True
            # The state goes when the last of these is released, and this one never is.
            ctypes.pythonapi.PyGILState_Ensure()
