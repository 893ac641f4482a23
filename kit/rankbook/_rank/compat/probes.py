"""The private names that each feature needs, and what goes without them."""

import importlib
from functools import cache
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch

from rankbook._rank.compat import functions


class Need(NamedTuple):
    # What `start` says if a name is missing. Nothing, where only speed is lost, or where the code
    # that uses the name says so itself.
    without: str
    # Dotted names, or 'file:word' for a name on an instance or in a module that is slow to import.
    # The file is a pattern inside torch, or else inside the package before an '@'. Of several
    # words with '|' between them, one is enough.
    names: str


_C, _C10D, _GROUP = (
    "torch._C",
    "torch.distributed.distributed_c10d",
    "torch.distributed.ProcessGroup",
)
_GLOO = "torch.distributed.ProcessGroupGloo"
_DDP, _REDUCER = "torch.nn.parallel.DistributedDataParallel", "torch.distributed.Reducer"
_STAGE = "distributed/pipelining/stage.py"
_FSDP_GROUP = "distributed/fsdp/_fully_shard/_fsdp_param_group.py"


def _in_file(file: str, *words: str) -> str:
    return " ".join(f"{file}:{word}" for word in " ".join(words).split())


NEEDS = {
    "watch": Need(
        "The watcher is off: this torch lacks the hooks it needs. Cells run, but calls are not "
        "recorded and hangs are not diagnosed.",
        f"""{_C}._dispatch_keyset_full_after {_C}._jit_get_custom_class_schemas
        {_C}._distributed_c10d._create_work_from_future torch.utils._pytree.tree_leaves
        torch.ops.c10d.barrier.default._handle.redispatch_boxed
        torch.ops.c10d.barrier.default._schema
        torch.ops._c10d_functional.wait_tensor torch.Tensor._version
        torch.ScriptObject._get_method
        torch.distributed.Work.unbox torch.distributed.Work._source_rank
        {_GROUP}.unbox {_GROUP}._get_backend {_GROUP}._device_types {_GROUP}.split_group
        {_GROUP}._start_coalescing {_GROUP}._end_coalescing
        {_C10D}._new_process_group_helper {_C10D}._process_group_name {_C10D}._world
        {_C10D}._register_process_group {_C10D}._unregister_all_process_groups
        {_C10D}._update_default_pg {_GLOO}._Options._devices
        {_GLOO}._Options._threads {_GLOO}._Options._timeout""",
    ),
    # The watcher and --memory need these too.
    "tensors": Need(
        "The watcher, --memory and figures of tensors are off: this torch lacks their hooks.",
        f"""{_C}._DisableTorchDispatch {_C}.DisableTorchFunction {_C}.DisableTorchFunctionSubclass
        {_C}._has_storage {_C}._dispatch_keys {_C}._set_grad_enabled torch.Tensor._base""",
    ),
    "memory": Need(
        "--memory cannot count tensors: this torch lacks the hooks it needs.",
        """torch.utils._python_dispatch.TorchDispatchMode torch.Tensor._use_count
        torch.autograd.Variable._execution_engine.queue_callback""",
    ),
    "backward passes": Need(
        "A leak is not found in a loop whose only calls are made during backward: this torch does "
        "not number its backward passes.",
        f"{_C}._current_graph_task_id",
    ),
    "modules": Need(
        "Calls do not name their module: this torch calls modules in another way.",
        "torch.nn.Module._wrapped_call_impl torch.autograd.graph._engine_run_backward",
    ),
    "wrapped modules": Need(
        "Module names may include wrappers: this torch keeps wrapped modules under other names.",
        """_dynamo/eval_frame.py:_orig_mod distributed/fsdp/_common_utils.py:_fsdp_wrapped_module
        distributed/algorithms/_checkpoint/checkpoint_wrapper.py:_checkpoint_wrapped_module""",
    ),
    "optimizer phase": Need(
        "Some calls in an optimizer step name no phase: this torch runs steps in another way.",
        f"{_in_file('nn/utils/clip_grad.py', *functions.CLIPPING)} "
        + _in_file("optim/optimizer.py", functions.WRAPPER),
    ),
    "FSDP2 units": Need(
        "FSDP2's calls do not name their module: this torch makes them in another way.",
        _in_file(_FSDP_GROUP, "FSDPParamGroup", "fsdp_params_with_grad", *functions.FSDP_METHODS),
    ),
    "microbatches": Need(
        "A pipeline's calls do not name their microbatch: this torch makes them in another way.",
        _in_file(_STAGE, *functions.STAGE_METHODS, "fwd_chunk_id", "bwd_chunk_id"),
    ),
    # Older releases have no such vote.
    "stages' vote": Need("", f"distributed/pipelining/s*.py:{'|'.join(functions.STAGE_VOTE)}"),
    "passes": Need(
        "The timeline shows no backward passes: this torch starts them in another way.",
        "torch.autograd._engine_run_backward",
    ),
    "stages": Need(
        "The timeline and the audit may misread a pipeline: this torch runs stages in another way.",
        _in_file(
            _STAGE,
            "_PipelineStageBase forward_one_chunk backward_one_chunk",
            "backward_weight_one_chunk",
            functions.SHAPE_INFERENCE,
        ),
    ),
    "parts of torch": Need(
        "Some calls may not name the library that made them: this torch has other files.",
        " ".join(f"{start}*:" for start in functions.PARTS)
        + f" distributed/distributed_c10d.py:{functions.OF_OBJECTS} _inductor:",
    ),
    "mesh dimensions": Need(
        "Some calls do not name their mesh dimension: this torch keeps a mesh's groups elsewhere.",
        "distributed/device_mesh.py:_dim_group_names",
    ),
    "DTensor": Need(
        "--memory and figures may misread a DTensor: this torch keeps its shard in another way.",
        f"""distributed/tensor/_api.py:_local_tensor
        distributed/tensor/_sharding_prop.py:{functions.SHAPE_TRIAL}""",
    ),
    "FSDP2 buffers": Need(
        "--memory counts FSDP2's buffers as activations: this torch makes them elsewhere.",
        f"{functions.FSDP_BUFFERS}:",
    ),
    # A model that cannot be reset after a failure says so when it is used.
    "FSDP2 repair": Need(
        "",
        _in_file(
            "distributed/fsdp/_fully_shard/*.py",
            """_get_fsdp_state _is_root _state_ctx _comm_ctx _training_state _device_handle
            _fsdp_param_group _unsharded_param _all_gather_result _all_reduce_state _module_info
            _partial_reduce_output _post_forward_indices _modules_to_run_forward""",
        ),
    ),
    "FSDP1 repair": Need(
        "",
        _in_file(
            "distributed/fsdp/*.py",
            """_is_root _all_handles _all_fsdp_states _exec_order_data _training_state _params
            _inter_node_pg _saved_grad_shard _prefetched _post_forward_index _post_backward_called
            _post_backward_callback_queued _post_backward_hook_state _ran_pre_backward_hook
            _needs_pre_backward_unshard _needs_pre_forward_unshard _use_orig_params
            _use_sharded_grad_views _uses_param_mixed_precision
            _free_low_precision_sharded_param""",
        ),
    ),
    "FSDP1 shards": Need(
        "An audit cannot read an FSDP1 model: this torch keeps its shards in another way.",
        _in_file(
            "distributed/fsdp/*.py",
            "_handle _params _param_infos _shapes _shard_param_infos _local_shard",
        ),
    ),
    "function modes": Need("", "torch.overrides._get_current_function_mode"),
    "pipeline repair": Need(
        "",
        _in_file(
            "distributed/pipelining/schedules.py",
            "_PipelineSchedule _stage _stages _internal_losses _initialized",
        ),
    ),
    "DDP's state": Need(
        "A DDP model may not be repaired after a failure: this torch keeps its state elsewhere.",
        _in_file(
            "nn/parallel/distributed.py",
            """_comm_hooks _join_config _has_rebuilt_buckets _delay_all_reduce_params
            _static_graph_delay_allreduce_enqueued""",
        ),
    ),
    "module state": Need(
        "Models may not be found or copied: this torch keeps a module's state elsewhere.",
        """nn/modules/module.py:_modules nn/modules/module.py:_hooks nn/modules/module.py:_metadata
        distributed/_composable_state.py:_module_state_mapping
        distributed/_composable/contract.py:__composable_api""",
    ),
    "compiled graphs": Need(
        "Calls in compiled code may not name their line: this torch compiles in another way.",
        "_dynamo/*.py:__compiled_fn _dynamo/eval_frame.py:OptimizedModule",
    ),
    "single tensors": Need(
        "all_gather and reduce_scatter of one tensor are not watched: this torch renamed them.",
        "torch.ops.c10d._allgather_base_ torch.ops.c10d._reduce_scatter_base_",
    ),
    "gamma": Need("", "torch._standard_gamma"),
    "gradients' modules": Need(
        "Some calls during backward name no module: this torch does not tell which node it runs.",
        f"{_C}._current_autograd_node",
    ),
    "buckets": Need(
        "DDP's calls do not name their parameters: this torch does not show its buckets.",
        """torch.distributed.Reducer._rebuild_buckets torch.utils._python_dispatch.TorchDispatchMode
        torch.distributed.Reducer._get_zeros_like_grad_buckets""",
    ),
    "DDP repair": Need(
        "A DDP model must be wrapped again after a failure: this torch cannot reset one.",
        f"""{_DDP}._ddp_init_helper {_DDP}._build_params_for_reducer {_DDP}._remove_autograd_hooks
        {_DDP}._build_debug_param_to_name_mapping {_DDP}._get_ddp_logging_data
        {_DDP}._register_builtin_comm_hook {_REDUCER}._set_static_graph
        {_REDUCER}._set_mixed_precision_param_dtype
        torch.autograd._get_sequence_nr torch.autograd.graph.Node._sequence_nr""",
    ),
    "DDP's own hooks": Need("", "torch.distributed._register_builtin_comm_hook"),
    "DataLoader": Need("", "torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL"),
    "compile": Need(
        "torch.compile may trace the watcher: this torch cannot be told to skip it.",
        f"""{_C}._dynamo.eval_frame.set_code_exec_strategy {_C}._dynamo.eval_frame._FrameAction
        {_C}._dynamo.eval_frame._FrameExecStrategy""",
    ),
    "compile's tables": Need("", "_dynamo/trace_rules.py:clear_lru_cache"),
    "print options": Need("", "torch._tensor_str.PRINT_OPTS"),
    "imitation": Need(
        "Scripts for GPUs do not run on the CPU: this torch keeps its modes in another way.",
        f"""{_C}._len_torch_function_stack {_C}._pop_torch_function_stack
        {_C}._push_on_torch_function_stack torch._GLOBAL_DEVICE_CONTEXT
        utils/_device.py:DeviceContext""",
    ),
    # A plan says so itself when it cannot be made.
    "plan": Need(
        "",
        f"""{_C}._get_dispatch_mode {_C}._TorchDispatchModeKey.FAKE
        {_C}._dispatch_has_kernel_for_dispatch_key
        {_C}._dispatch_has_computed_kernel_for_dispatch_key torch.ops._dtensor.shard_dim_alltoall
        torch.ops.aten._scaled_dot_product_flash_attention
        torch.ops.aten._scaled_dot_product_efficient_attention
        torch.ops.aten._scaled_dot_product_cudnn_attention
        torch.ops.aten._scaled_dot_product_attention_math torch.ops.aten.sum.default._overloadname
        optim/optimizer.py:_get_foreach_kernels_supported_devices
        distributed/tensor/_collective_utils.py:shard_dim_alltoall
        torch.ops.aten._local_scalar_dense.default._op_dk torch.ops.aten._unsafe_view
        torch.ops.aten._to_copy
        testing/_internal/distributed/fake_pg.py:""",
    ),
    "displays": Need(
        "What the ranks display is not shown: this ipykernel lacks the hook for it.",
        "kernel.shell.display_pub.register_hook",
    ),
    "client output": Need(
        "Jobs of lab.client do not get their output back: this ipykernel lacks the hooks for it.",
        "kernel.pre_handler_hook kernel.post_handler_hook kernel.get_parent kernel.iopub_socket",
    ),
    "quick control": Need("", "kernel.dispatch_control kernel.control_stream"),
    "unmonitored control": Need(
        "",
        "zmq@devices/proxydevice.py:_mon_connects ipyparallel@controller/app.py:ControlScheduler",
    ),
}
# Where the names begin. The kernel is added once it exists.
roots = SimpleNamespace(torch=torch)


@cache
def supports(feature: str) -> bool:
    if not all(map(_exists, NEEDS[feature].names.split())):
        return False
    if feature in ("watch", "memory") and not supports("tensors"):
        return False
    return feature != "watch" or _reduce_ops_have_names()


def _exists(name: str) -> bool:
    file, _, word = name.rpartition(":")
    package, _, file = file.rpartition("@")
    try:
        if file:
            folder = Path(importlib.import_module(package or "torch").__path__[0])
            sources = (each.read_bytes() if word else b"" for each in folder.glob(file))
            return any(one.encode() in source for source in sources for one in word.split("|"))
        attrgetter(name)(roots)
    except (AttributeError, OSError):
        return False
    return True


def remarks(skip: str) -> list[str]:
    """One sentence for each feature that is off."""
    missing = [name for name, need in NEEDS.items() if need.without and not supports(name)]
    said = {skip, "watch", "memory"} if "tensors" in missing else {skip}
    return [NEEDS[name].without for name in missing if name not in said]


def _reduce_ops_have_names() -> bool:
    schemas = torch._C._jit_get_custom_class_schemas()  # type: ignore[attr-defined]
    return any(schema.name == "op" and "c10d.ReduceOp" in str(schema) for schema in schemas)
