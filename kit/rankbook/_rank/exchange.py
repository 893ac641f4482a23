"""How ranks tell each other things in a job of rankbook's, in which all of them take part."""

import json
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray


def share(data: bytes | memoryview, source: int) -> NDArray[np.uint8]:
    """The bytes that `source` passes; what the other ranks pass is ignored."""
    device = torch.device("cpu")
    if "gloo" not in dist.get_backend():
        # A build for an accelerator names it even on a machine that has none.
        device = torch.accelerator.current_accelerator(check_available=True) or device
    size = torch.tensor([len(data)], device=device)
    dist.broadcast(size, source)
    buffer = np.empty(int(size), np.uint8)
    if dist.get_rank() == source:
        buffer[:] = np.frombuffer(data, np.uint8)
    tensor = torch.from_numpy(buffer).to(device)
    if len(buffer):
        dist.broadcast(tensor, source)
    return tensor.cpu().numpy()


def exchange(value: Any) -> list[Any]:
    """As JSON, because the group's sockets are not authenticated and so must carry no pickle."""
    data = json.dumps(value).encode()
    return [json.loads(share(data, rank).tobytes()) for rank in range(dist.get_world_size())]
