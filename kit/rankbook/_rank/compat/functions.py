"""torch's files and functions that rankbook recognizes on a stack. `probes.py` has each."""

import torch

# These call a module, and enter autograd's engine.
MODULE_CALL, BACKWARD = "_wrapped_call_impl", "_engine_run_backward"
CLIPPING = ("clip_grad_norm_", "_get_total_norm")
# torch's decorators give their inner function this name. In OPTIMIZER_FILE, it wraps `step`.
WRAPPER = "wrapper"
OPTIMIZER_FILE = str(torch.optim.Optimizer.step.__code__.co_filename)
# The methods of FSDP2's parameter group that make its calls.
FSDP_METHODS = ("unshard", "post_backward")
# The methods of a pipeline's stage that make its messages: the phase, and the argument that holds
# the microbatch.
STAGE_METHODS = {
    f"get_{short}_{op}_ops": (phase, f"{short}_chunk_id")
    for short, phase in (("fwd", "forward"), ("bwd", "backward"))
    for op in ("send", "recv")
}
# In these, a pipeline's stages agree on whether to tell each other their shapes.
# torch 2.13 has the first two, and 2.16 the last.
STAGE_VOTE = (
    *("_warmup_forward_vote", "_warmup_backward_result"),
    "_initialize_pipeline_distributed_state",
)
# In functions with this in their name, a stage runs its module on made-up inputs to learn shapes.
SHAPE_INFERENCE = "_inference"
# The collectives that take Python objects have this in their name.
OF_OBJECTS = "_object"
# The package of inductor's idle threads.
INDUCTOR = "torch._inductor"
# The file in which FSDP2 makes the buffers of its calls.
FSDP_BUFFERS = "distributed/fsdp/_fully_shard/_fsdp_collectives.py"
# How the methods begin in which DTensor tries an operator on fake tensors of the whole shape.
SHAPE_TRIAL = "_propagate_tensor_meta"
# The parts of torch, by how their files' paths begin. The first match wins.
PARTS = {
    "distributed/distributed_c10d.py": "c10d",
    "distributed/c10d_logger.py": "plumbing",
    "overrides.py": "plumbing",
    "_ops.py": "plumbing",
    "distributed/fsdp/": "FSDP",
    "distributed/tensor/": "DTensor",
    "distributed/checkpoint/": "checkpoint",
    "distributed/device_mesh.py": "DeviceMesh",
    "distributed/_functional_collectives": "functional",
    "distributed/algorithms/ddp_comm_hooks/": "DDP gradient",
    "distributed/algorithms/join.py": "join()",
    "distributed/optim/zero_": "ZeroRedundancyOptimizer",
    "distributed/": "distributed",
    "futures/": "distributed",
    "nn/parallel/distributed.py": "DDP",
    "nn/modules/module.py": "module",
    "autograd/function.py": "distributed",
    "autograd/": "autograd",
}
