# world_size: 2
# expect: ok

import itertools
import queue
import threading

ready = queue.Queue(2)

def prefetch():
    for n in itertools.count():
        ready.put(torch.full((4,), float(n)))

threading.Thread(target=prefetch, daemon=True).start()
for step in range(4):
    dist.all_reduce(ready.get())
