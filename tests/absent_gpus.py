"""Start-up code that gives a process $GPUS imaginary GPUs, with its tensors on the CPU.

Its NCCL is gloo behind two of NCCL's demands: no two ranks may have both host and device in common
(`initTransportsRank` in NCCL's init.cc), and all must use the same network.
"""

ABSENT_GPUS = """
import os, types
import torch, torch.distributed as dist
import rankbook._features.healthcheck.on_rank

chosen, plain_module, plain_join = [], torch.get_device_module, dist.init_process_group
gpus = types.SimpleNamespace(
    is_available=lambda: True,
    device_count=lambda: int(os.environ["GPUS"]),
    set_device=lambda device: chosen.append(device.index),
    get_device_name=lambda device: f"GPU {device.index}",
    synchronize=lambda device: None,
)
torch.get_device_module = lambda kind=None: gpus if kind == "cuda" else plain_module(kind)
torch.accelerator.device_count = gpus.device_count
torch.accelerator.set_device_index = gpus.set_device
on_cpu = {"device": lambda name: torch.device(name.replace("cuda", "cpu"))}
rankbook._features.healthcheck.on_rank.torch = types.SimpleNamespace(**vars(torch) | on_cpu)

def join(backend, device_id=None, **options):
    plain_join("gloo", **options)
    seen = [None] * dist.get_world_size()
    dist.all_gather_object(seen, (os.getenv("NCCL_HOSTID"), chosen[-1], os.getenv("NCCL_NET")))
    assert len({(host, device) for host, device, _ in seen}) == len(seen), "Duplicate GPU detected"
    assert len({network for _, _, network in seen}) == 1, "The networks differ"

dist.init_process_group = join
dist.is_backend_available = ("gloo", "nccl").__contains__
"""
