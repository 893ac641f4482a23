"""The insides of DataLoader."""

from contextlib import AbstractContextManager, nullcontext

from rankbook._rank.compat.patches import patched
from rankbook._rank.compat.probes import supports


def short_worker_timeout() -> AbstractContextManager[object]:
    """In here, an iterator that is released ends its busy workers and does not give each 5 s."""
    if not supports("DataLoader"):
        return nullcontext()
    return patched("torch.utils.data._utils", "MP_STATUS_CHECK_INTERVAL", 0.05)
