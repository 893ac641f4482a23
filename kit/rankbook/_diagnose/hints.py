"""One sentence on the usual cause of errors that are well known and obscure.

Each key is a part of an error's text, from torch's or NCCL's source.
"""

from rankbook._core.findings import Reader
from rankbook._diagnose.remedies import Advice

TIMEOUT = "Timed out waiting"
UNFINISHED = "Expected to have finished reduction"
_HINTS = {
    TIMEOUT: Advice.TIMEOUT,
    "initialize the default process group twice": Advice.INIT_ONCE,
    "is not part of group": Advice.GLOBAL_RANK,
    UNFINISHED: Advice.UNUSED,
    "Expected to mark a variable ready only once": Advice.REENTRANT,
    "Your training graph has changed": Advice.STATIC_GRAPH,
    "DDP expects same model across all ranks": Advice.MODEL_SIZE,
    "appears not to match sizes of the same param": Advice.MODEL_SIZE,
    "mixed torch.Tensor and DTensor": Advice.FROM_LOCAL,
    "does not have a sharding strategy registered": Advice.TO_LOCAL,
    "cross-mesh operation": Advice.ONE_MESH,
    "must have the same mesh": Advice.ONE_MESH,
    "Mesh should not be bigger than default world size": Advice.MESH_SIZE,
    "FSDP parameters should be materialized from meta": Advice.TO_EMPTY,
    "FSDP expects uniform original parameter dtype": Advice.OWN_SHARD,
    "data is not allocated yet": Advice.NO_DATA,
    "out of bounds for storage of size 0": Advice.NO_DATA,
    "Recomputed values for the following tensors": Advice.RECOMPUTED,
    "Missing key in checkpoint state_dict": Advice.STATE_DICT,
    "Split sizes doesn't match total dim 0 size": Advice.SPLITS_SUM,
    "does not divide equally across group size": Advice.EVEN_SPLITS,
    "No backend type associated with device type": Advice.TO_DEVICE,
    "Tensors must be contiguous": Advice.CONTIGUOUS,
    "Duplicate GPU detected": Advice.OWN_GPU,
    "Multiple Ranks are using the same GPU": Advice.OWN_GPU,
    "device-side assert triggered": Advice.INDEX,
    "invalid device ordinal": Advice.LOCAL_RANK,
    "Cannot re-initialize CUDA in forked": Advice.CPU_DATASET,
    "EADDRINUSE": Advice.PORT,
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
    found = dict.fromkeys(hint for part, hint in _HINTS.items() if part in text)
    if Advice.FROM_LOCAL in found and "_foreach" in text:
        return [Advice.FOREACH]
    return [*found]


def tips(text: str) -> list[tuple[Reader, str]]:
    return [tip for part, each in _TIPS.items() if part in text for tip in each]
