# world_size: 2
# expect: ok

import shutil
import tempfile
import time
import torch.distributed.checkpoint as dcp

folder = [tempfile.mkdtemp() if rank == 0 else None]
dist.broadcast_object_list(folder)
saving = dist.new_group(backend="gloo")
state = {"w": torch.ones(64, 64)}
for step in range(3):
    pending = dcp.async_save(state, checkpoint_id=f"{folder[0]}/{step}", process_group=saving)
    if rank == 0:
        time.sleep(0.3)  # rank 0 also writes the log
    dist.barrier()
    pending.result()
dist.barrier()
if rank == 0:
    shutil.rmtree(folder[0])
