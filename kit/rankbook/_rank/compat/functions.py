"""The functions of torch's that rankbook recognizes on a stack. `probes.py` checks each name."""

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
STAGE_VOTE = ("_warmup_forward_vote", "_warmup_backward_result")
