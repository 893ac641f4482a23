"""One sentence on the usual cause of errors that are well known and obscure.

Each key is a piece of an error's text, from torch's or NCCL's source.
"""

TIMEOUT = "Timed out waiting"
_OTHER_MODELS = (
    "Usually the model's size depends on the rank or on its data, such as a vocabulary that each "
    "rank builds from its own share."
)
_NO_DATA = (
    "Usually a parameter is used outside its FSDP module's forward, where it holds no data; call "
    "the module itself, or use register_fsdp_forward_method."
)
_SPLITS = "The splits count rows of dim 0, and must add up to the length of their own tensor."
_HINTS = {
    TIMEOUT: "The program's own timeout ran out while a peer was still on its way.",
    "initialize the default process group twice": (
        "The default group already exists: rankbook.start() made it. Leave the call out, or put "
        "it under `if not dist.is_initialized():`."
    ),
    "Default process group has not been initialized": (
        "destroy_process_group() with no argument destroys every group, and a process that a rank "
        "starts has none. The next cell has a default group again."
    ),
    "is not part of group": "`src` and `dst` are global ranks, even on a subgroup.",
    "Expected to have finished reduction": (
        "Usually a parameter got no gradient in the step before, because a branch skipped it or "
        "the loss left its output out; freeze it, or pass find_unused_parameters=True."
    ),
    "Expected to mark a variable ready only once": (
        "Usually a layer runs twice under reentrant checkpointing, or is also used outside DDP's "
        "forward; pass use_reentrant=False, and use parameters only inside forward."
    ),
    "Your training graph has changed": (
        "static_graph=True needs the same parameters in every step; leave it out if a branch "
        "depends on the data."
    ),
    "modified by an inplace operation": (
        "Beside an in-place op or an early optimizer step, a usual cause is two forward passes of "
        "a DDP model with BatchNorm before one backward, which broadcast_buffers=False mends."
    ),
    "DDP expects same model across all ranks": _OTHER_MODELS,
    "appears not to match sizes of the same param": _OTHER_MODELS,
    "mixed torch.Tensor and DTensor": (
        "Usually a tensor made in forward, or a parameter that was left out of the plan, meets a "
        "sharded one; wrap it with DTensor.from_local, or give an optimizer foreach=False."
    ),
    "does not have a sharding strategy registered": (
        "DTensor does not know this operator; run it on `to_local()` or `full_tensor()`."
    ),
    "cross-mesh operation": (
        "Usually an optimizer or gradient clipping takes parameters of two meshes at once; give "
        "it those of one mesh at a time."
    ),
    "must have the same mesh": (
        "Usually clip_grad_norm_ is given parameters of two meshes; take each mesh's norm apart."
    ),
    "Mesh should not be bigger than default world size": (
        "The mesh's sizes must multiply to the number of ranks that rankbook.start() was given."
    ),
    "FSDP parameters should be materialized from meta": (
        "Usually `to_empty()` was called before fully_shard, or on only a part of the model."
    ),
    "FSDP expects uniform original parameter dtype": (
        "Usually a few layers, such as adapters or norms, were kept in float32; give them a "
        "fully_shard call of their own."
    ),
    "data is not allocated yet": _NO_DATA,
    "out of bounds for storage of size 0": _NO_DATA,
    "Recomputed values for the following tensors": (
        "Usually the checkpointed code takes another path the second time, through routing, a "
        "cache or state that its first run changed."
    ),
    "Missing key in checkpoint state_dict": (
        "Usually the model was saved under other wrappers, such as DDP's `module.`; take both "
        "dicts from torch.distributed.checkpoint.state_dict.get_model_state_dict."
    ),
    "Split sizes doesn't match total dim 0 size": _SPLITS,
    "does not divide equally across group size": (
        "Without splits, all_to_all_single cuts dim 0 into equal parts, one for each rank."
    ),
    "No backend type associated with device type": (
        "The tensor is on a device that the group does not serve, usually the CPU under NCCL; "
        "move it with `.to(device)`."
    ),
    "Tensors must be contiguous": "Usually it is a slice or a transpose; pass `t.contiguous()`.",
    "Duplicate GPU detected": (
        "Two ranks use one GPU, usually through `.cuda(0)` or a checkpoint loaded without "
        "map_location; use `device`."
    ),
    "invalid device ordinal": (
        "Usually the global rank was taken for the number of a GPU; use `device` or `local_rank`."
    ),
    "Cannot re-initialize CUDA in forked": (
        "Usually a Dataset makes tensors on the GPU inside a DataLoader worker; move each batch "
        "there in the loop instead."
    ),
    "EADDRINUSE": "An earlier job, or a store that an earlier cell made, still holds that port.",
}


def hints(text: str, in_lab: bool = True) -> list[str]:
    found = dict.fromkeys(hint for piece, hint in _HINTS.items() if piece in text)
    return [hint for hint in found if in_lab or not ("rankbook" in hint or " cell" in hint)]
