"""Everything that rankbook replaces in a rank's process, and why.

Two modules replace file functions, and list those themselves: `_confine/file_calls.py` for reports,
audits and confined runs, and `_features/recording/conceal.py` for `os` and `pathlib` in a recorded
job. In a confined run, `_confine/offline.py` and `_confine/ports.py` replace what opens sockets.
"""

import pkgutil
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

_DIST = "torch.distributed"
# By owner: the attributes, and the reason.
PATCHES = {
    f"{_DIST}.Work": (
        "wait get_future is_completed",
        "Shows what a thread waits for, and lets a stop end the wait.",
    ),
    "torch._C.Future": ("wait", "Its frame shows that a thread waits for a future."),
    f"{_DIST}.ProcessGroup": (
        "_get_backend shutdown abort split_group _start_coalescing _end_coalescing",
        "These pass no dispatcher.",
    ),
    f"{_DIST}.ProcessGroupGloo": (
        "__init__",
        "A stop can end the wait for a peer that has died, and rebuilt groups share an event loop.",
    ),
    f"{_DIST}.distributed_c10d": (
        "_new_process_group_helper rendezvous _process_group_name "
        "init_process_group destroy_process_group",
        "Groups are made through the lab's store, and rebuilt under their names. From the first "
        "%pxrun on, also with watch=False, a script adopts the lab's group.",
    ),
    _DIST: (
        "init_process_group destroy_process_group _register_builtin_comm_hook breakpoint",
        "A script adopts the lab's group. DDP's hooks in C++ cannot take rankbook's futures. A "
        "rank has no terminal.",
    ),
    "backend": ("allgather gather batch_isend_irecv", "torch_npu calls these on HCCL directly."),
    "graph": ("capture_begin capture_end", "No event may be queried during a capture."),
    "torch.nn.parallel.DistributedDataParallel": (
        "__init__",
        "Models are noted as they are made, to be repaired and compared later.",
    ),
    f"{_DIST}.Reducer": ("_rebuild_buckets", "A bucket's call names its parameters."),
    f"{_DIST}.device_mesh.DeviceMesh": ("__init__", "A call names its mesh dimension."),
    f"{_DIST}.P2POp": ("__init__", "A pipeline's message names its phase and microbatch."),
    "torch.autograd.function.BackwardCFunction": (
        "__init__",
        "A call in the backward of an autograd.Function names the module that applied it.",
    ),
    "torch.autograd": ("_engine_run_backward", "The timeline shows backward passes."),
    "torch.nn.Module": (
        "__call__ load_state_dict",
        "During --timeline and --audit: it shows forward passes. An audit also checks each load.",
    ),
    "torch.optim.Optimizer": ("state_dict load_state_dict", "During --audit: loads are checked."),
    "torch": ("set_rng_state", "During --audit: loads are checked."),
    "torch.optim.lr_scheduler.LRScheduler": ("__init__", "During --audit: its steps are counted."),
    f"{_DIST}.pipelining.stage._PipelineStageBase": (
        "forward_one_chunk backward_one_chunk backward_weight_one_chunk",
        "The timeline shows a pipeline's passes by microbatch.",
    ),
    "torch.utils.data.DataLoader": (
        "__iter__ __len__",
        "During --audit: the reference run is given the ranks' batches, joined.",
    ),
    "torch.utils.data.DistributedSampler": ("__iter__", "During --audit: epochs are counted."),
    f"{_DIST}.tensor.DTensor": ("from_local", "During --audit: replicas are compared."),
    "threading.Thread": ("start", "A library's thread is known by the line that started it."),
    "torch.amp.GradScaler": ("scale update", "A scaler expects overflow, which is no warning."),
    "torch.UntypedStorage": ("resize_", "During --memory: FSDP frees parameters this way."),
    "torch.utils.data._utils": (
        "MP_STATUS_CHECK_INTERVAL",
        "During a stop: a DataLoader would wait 5 s for each busy worker.",
    ),
    "torch.utils": ("swap_tensors", "During --memory: the tracker releases what is swapped."),
    "multiprocessing.process.BaseProcess": (
        "start",
        "During %pxrun: a script that starts ranks of its own is told what to do instead.",
    ),
    "importlib.machinery.SourceFileLoader": (
        "exec_module get_code",
        "During %pxrun: what a library sets up on import is told apart from the script's changes. "
        "Always: the `except` clauses of the user's modules note what they catch, and a bug "
        "report includes the modules that were imported.",
    ),
    "sys": (
        "argv breakpointhook exit",
        "A script has its own arguments, a rank has no terminal, and exit codes are recorded.",
    ),
    "pdb": ("set_trace post_mortem", "A rank has no terminal."),
    "warnings": ("formatwarning", "A px cell is named as the notebook shows it."),
    "builtins": (
        "input __rankbook_caught__",
        "A rank has no keyboard, and the user's `except` clauses note what they catch, and a bug "
        "report includes the modules that were imported.",
    ),
    "getpass": ("getpass", "A rank has no keyboard."),
    "os": ("_exit kill", "A rank that ends itself first writes down its stack."),
    "kernel": (
        "dispatch_control pre_handler_hook post_handler_hook",
        "rankbook's requests take a shorter path, and jobs of lab.client get their own output.",
    ),
}
_DEVICE = (
    "is_available device_count synchronize current_stream set_stream empty_cache memory_stats "
    "memory_allocated max_memory_allocated memory_reserved max_memory_reserved "
    "reset_peak_memory_stats reset_accumulated_memory_stats"
)
LEGACY_TENSORS = (
    "FloatTensor DoubleTensor HalfTensor BFloat16Tensor LongTensor IntTensor ByteTensor BoolTensor"
)
# In a plan, and during a script on a CPU lab: whatever names a GPU or needs one.
IMITATION_PATCHES = {
    "torch": "Generator Stream Event",
    "torch.Tensor": "to cuda xpu pin_memory record_stream",
    "torch.nn.Module": "to",
    "torch.UntypedStorage": "cuda",
    "torch.serialization": "default_restore_location",
    "torch.cuda": f"{_DEVICE} {LEGACY_TENSORS} init set_device current_device device stream Stream "
    "default_stream Event is_bf16_supported is_current_stream_capturing get_device_name "
    "get_device_capability get_device_properties mem_get_info memory_summary ipc_collect "
    "reset_max_memory_allocated set_per_process_memory_fraction get_rng_state set_rng_state",
    "torch.cuda.nccl": "version",
    "torch.cuda.nvtx": "range range_push range_pop mark",
    "torch.accelerator": f"{_DEVICE} set_device_index current_device_index set_device_idx "
    "current_device_idx device_index current_accelerator",
    _DIST: "new_group barrier is_nccl_available",
    f"{_DIST}.distributed_c10d": "new_group barrier",
    f"{_DIST}.fsdp.FullyShardedDataParallel": "__init__",
    f"{_DIST}.pipelining.PipelineStage": "__init__",
    "torch.autocast": "__init__",
    "torch.amp.GradScaler": "__init__",
    "torch.utils._device.DeviceContext": "__init__",
    "torch.utils.data.DataLoader": "__init__",
}
FOREACH = """_foreach_add _foreach_add_ _foreach_mul _foreach_mul_ _foreach_div _foreach_div_
    _foreach_sqrt _foreach_sqrt_ _foreach_lerp_ _foreach_addcmul_ _foreach_addcdiv_ _foreach_norm"""
# In a plan's processes alone, which hold no values and have no device.
PLAN_PATCHES = {
    "torch.Tensor": "tolist numpy __repr__",
    "optimizers": "_get_foreach_kernels_supported_devices",
    f"{_DIST}.tensor._collective_utils": "shard_dim_alltoall",
    f"{_DIST}.tensor.placement_types": "shard_dim_alltoall",
    "torch.optim.Optimizer": "zero_grad",
    "torch.nn.Module": "zero_grad",
    "torch.UntypedStorage": "nbytes size",
    "torch": f"load save compile {FOREACH}",
    "torch.export": "export",
    _DIST: "get_backend",
    f"{_DIST}.checkpoint": "load save async_save",
    "safetensors": "safe_open",
    "safetensors.torch": "safe_open save_file",
    "torch.multiprocessing": "spawn",
}


def patch(owner: str, name: str, value: Any, on: object = None) -> None:
    """For good. `on` is the owner itself, where its entry is no importable name."""
    setattr(resolve(owner, name, on), name, value)


def patched(owner: str, name: str, value: Any) -> AbstractContextManager[object]:
    return mock.patch.object(resolve(owner, name), name, value)


def resolve(owner: str, name: str, on: object = None) -> object:
    others = (table.get(owner, "") for table in (PLAN_PATCHES, IMITATION_PATCHES))
    if name not in " ".join([PATCHES.get(owner, [""])[0], *others]).split():
        raise LookupError(f"{owner}.{name} is not in the list of patches.")
    if on is not None:
        return on
    package, _, inside = owner.partition(".")
    # After a colon come attributes, which nothing tries to import.
    return pkgutil.resolve_name(f"{package}:{inside}" if package == "torch" else owner)
