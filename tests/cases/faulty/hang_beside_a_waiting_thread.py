# world_size: 2
# expect: hang
# ranks: any
# cause: Rank 1 has one batch more. Each rank also has a prefetch thread, which waits on a full queue that only its own rank could empty.
# plain torch: hangs until the group timeout.

import itertools
import queue
import threading

ready = queue.Queue(2)

def prefetch():
    for n in itertools.count():
        ready.put(torch.full((4,), float(n)))

threading.Thread(target=prefetch, daemon=True).start()
for step in range(4 + rank):
    dist.all_reduce(ready.get())  # here
