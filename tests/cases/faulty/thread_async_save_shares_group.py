# world_size: 2
# expect: hang or mismatch or hazard
# says: thread
# ranks: any
# cause: The thread of async_save and the main thread's barrier use the default group at once, in an order that differs between ranks.
# plain torch: hangs until the group timeout (a race; the sleep makes it likely).

import shutil
import tempfile
import time
import torch.distributed.checkpoint as dcp

folder = [tempfile.mkdtemp() if rank == 0 else None]
dist.broadcast_object_list(folder)
saving = None
state = {"w": torch.ones(64, 64)}
for step in range(3):
    pending = dcp.async_save(state, checkpoint_id=f"{folder[0]}/{step}", process_group=saving)  # here
    if rank == 0:
        time.sleep(0.3)  # rank 0 also writes the log
    dist.barrier()  # here
    pending.result()
dist.barrier()
if rank == 0:
    shutil.rmtree(folder[0])
