# world_size: 3
# expect: crash
# ranks: last
# cause: The last rank dies of a segmentation fault while decoding its shard, and the other ranks are waiting for it in an all_reduce.
# plain torch: the last rank dies without a message, and its peers get a connection error or hang until the group timeout.

import os
import signal

def decode(record):
    if not record:
        os.kill(os.getpid(), signal.SIGSEGV)  # here
    return torch.tensor(list(record), dtype=torch.float32, device=device)

records = [b"\x01\x02"] * (world_size - 1) + [b""]
total = decode(records[rank]).sum()  # here
dist.all_reduce(total)  # here
