"""A plan's imitation of GPUs, which can measure nothing and makes its batches itself."""

import contextlib
from collections.abc import Iterator

from rankbook._rank.imitation import Imitation
from rankbook._rank.imitation.answers import Gauges

# A batch is made in the plan's own process, where it takes no memory.
_NO_WORKERS = {
    "num_workers": 0,
    "timeout": 0,
    "persistent_workers": False,
    **dict.fromkeys(("prefetch_factor", "multiprocessing_context")),
}


class _Planned(Gauges):
    name = "planned device"

    def __init__(self, capacity: int | None) -> None:
        self.capacity = capacity or 80 * 2**30

    def total(self) -> float:
        return self.capacity


@contextlib.contextmanager
def imitated(local_rank: int, per_machine: int, capacity: int | None) -> Iterator[None]:
    imitation = Imitation(local_rank, per_machine, expected=True, readings=_Planned(capacity))
    with imitation.installed():
        scaler, loader = "torch.amp.GradScaler", "torch.utils.data.DataLoader"
        imitation.rewrite(scaler, "__init__", lambda given: given.update(enabled=False))
        imitation.rewrite(loader, "__init__", lambda given: given.update(_NO_WORKERS))
        yield
