"""One sentence on the usual cause of errors that are well known and obscure.

Each key is a part of an error's text, from torch's or NCCL's source.
"""

from rankbook._core.findings import Reader

TIMEOUT = "Timed out waiting"
_OTHER_MODELS = (
    "Usually the model's size depends on the rank or on its data, such as a vocabulary that each "
    "rank builds from its own data."
)
_NO_DATA = (
    "Usually a parameter is used outside its FSDP module's forward, where it holds no data. Call "
    "the module itself, or use register_fsdp_forward_method."
)
_SPLITS = "The splits count rows of dim 0, and must add up to the length of their own tensor."
_ONE_GPU = (
    "Two ranks use one GPU, usually through `.cuda(0)` or a checkpoint loaded without "
    "map_location. Use the rank's own device."
)
_HINTS = {
    TIMEOUT: "The program's own timeout ran out before a peer reached the call.",
    "initialize the default process group twice": (
        "The default group already exists. Leave the call out, or put it under "
        "`if not dist.is_initialized():`."
    ),
    "is not part of group": "`src` and `dst` are global ranks, even on a subgroup.",
    "Expected to have finished reduction": (
        "Usually a parameter got no gradient in the step before, because a branch skipped it or "
        "the loss does not use its output. Freeze it, or pass find_unused_parameters=True."
    ),
    "Expected to mark a variable ready only once": (
        "Usually a layer runs twice under reentrant checkpointing, or is also used outside DDP's "
        "forward. Pass use_reentrant=False, and use parameters only inside forward."
    ),
    "Your training graph has changed": (
        "static_graph=True needs the same parameters in every step. Leave it out if a branch "
        "depends on the data."
    ),
    "modified by an inplace operation": (
        "Look for an in-place op, or an optimizer step before backward. If a DDP model with "
        "BatchNorm runs forward twice before one backward, pass broadcast_buffers=False."
    ),
    "DDP expects same model across all ranks": _OTHER_MODELS,
    "appears not to match sizes of the same param": _OTHER_MODELS,
    "mixed torch.Tensor and DTensor": (
        "Usually the plain tensor was made in forward, or is a parameter that was not "
        "parallelized. Wrap it with DTensor.from_local. In an optimizer, pass foreach=False."
    ),
    "does not have a sharding strategy registered": (
        "DTensor does not support this operator. Run it on `to_local()` or `full_tensor()`."
    ),
    "cross-mesh operation": (
        "Usually an optimizer or gradient clipping takes parameters of two meshes at once. Give "
        "it those of one mesh at a time."
    ),
    "must have the same mesh": (
        "Usually clip_grad_norm_ is given parameters of two meshes. Compute the norm separately "
        "for each mesh."
    ),
    "Mesh should not be bigger than default world size": (
        "The mesh's sizes must multiply to the number of ranks."
    ),
    "FSDP parameters should be materialized from meta": (
        "Usually `to_empty()` was called before fully_shard, or on only a part of the model."
    ),
    "FSDP expects uniform original parameter dtype": (
        "Usually a few layers, such as adapters or norms, were kept in float32. Give them a "
        "fully_shard call of their own."
    ),
    "data is not allocated yet": _NO_DATA,
    "out of bounds for storage of size 0": _NO_DATA,
    "Recomputed values for the following tensors": (
        "Usually the checkpointed code takes another path the second time, through routing, a "
        "cache or state that its first run changed."
    ),
    "Missing key in checkpoint state_dict": (
        "Usually the model was saved under other wrappers, such as DDP's `module.`. Take both "
        "dicts from torch.distributed.checkpoint.state_dict.get_model_state_dict."
    ),
    "Split sizes doesn't match total dim 0 size": _SPLITS,
    "does not divide equally across group size": (
        "Without splits, all_to_all_single divides dim 0 into equal parts, one for each rank."
    ),
    "No backend type associated with device type": (
        "The tensor is on a device that the group does not support, usually the CPU under NCCL. "
        "Move it with `.to(device)`."
    ),
    "Tensors must be contiguous": "Usually it is a slice or a transpose. Pass `t.contiguous()`.",
    "Duplicate GPU detected": _ONE_GPU,
    "Multiple Ranks are using the same GPU": _ONE_GPU,
    "device-side assert triggered": (
        "Usually an index is out of range, such as a token beyond an embedding's size or a label "
        "beyond the number of classes. A GPU reports that late, so the cause may be on an earlier "
        "line or in an earlier cell. On the CPU, the same code raises at the line itself."
    ),
    "invalid device ordinal": (
        "Usually the global rank was used as the index of a GPU. Use the local rank."
    ),
    "Cannot re-initialize CUDA in forked": (
        "Usually a Dataset makes tensors on the GPU inside a DataLoader worker. Move each batch "
        "there in the loop instead."
    ),
    "EADDRINUSE": "An earlier job, or a TCPStore that is still open, holds that port.",
}
_NO_GROUP = (
    "destroy_process_group() with no argument destroys every group, and a process that a rank "
    "starts has none."
)
# These hold only in a lab.
_TIPS = {
    "initialize the default process group twice": [
        (Reader.NOTEBOOK, "rankbook.start() has already made that group.")
    ],
    "Default process group has not been initialized": [
        (Reader.NOTEBOOK, f"{_NO_GROUP} The next cell has a default group again."),
        (Reader.SHELL, _NO_GROUP),
    ],
}


def hints(text: str) -> list[str]:
    return list(dict.fromkeys(hint for part, hint in _HINTS.items() if part in text))


def tips(text: str) -> list[tuple[Reader, str]]:
    return [tip for part, each in _TIPS.items() if part in text for tip in each]
