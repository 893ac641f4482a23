"""Keeps the samples that go into a `collate_fn`, also in a DataLoader's worker process."""

import contextlib
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torch.utils.data import default_collate, get_worker_info

from rankbook._features.audit.on_rank import reading
from rankbook._rank.compat import tensors


class Kept(NamedTuple):
    # The samples, pickled with the batch that they made, and a checksum of each.
    data: bytes
    checksums: tuple[int, ...]


class Collate:
    """Stands in for a loader's function while an iterator is made. The batch is not touched.

    A worker leaves the samples in a file that is named by the batch's checksum. It stops doing so
    when the folder is gone, since it may outlive the audit.
    """

    def __init__(self, function: Callable[[Any], Any], folder: str) -> None:
        self.function, self.folder = function, folder
        self.last: Kept | None = None

    def __call__(self, samples: Any) -> Any:
        self.last, before = None, None
        if isinstance(samples, list) and Path(self.folder).is_dir():
            # A sample may hold anything, such as an open file, and the function may change it.
            with contextlib.suppress(Exception), tensors.no_functions():
                before = reading.pickled(samples), tuple(map(reading.checksum, samples))
        batch = self.function(samples)
        if before:
            with contextlib.suppress(Exception), tensors.no_functions():
                self._keep(*before, batch)
        return batch

    def _keep(self, samples: bytes, checksums: tuple[int, ...], batch: Any) -> None:
        own = None if self.function is default_collate else batch
        kept = Kept(reading.pickled((reading.Pickled(samples), own)), checksums)
        if get_worker_info() is None:
            self.last = kept
            return
        draft = Path(self.folder, f"draft-{os.getpid()}")
        draft.write_bytes(pickle.dumps(kept))
        draft.replace(Path(self.folder, str(reading.checksum(batch))))

    def take(self, batch: Any, from_worker: bool) -> Kept | None:
        if not from_worker:
            return self.last
        with contextlib.suppress(Exception), tensors.no_functions():
            file = Path(self.folder, str(reading.checksum(batch)))
            kept: Kept = pickle.loads(file.read_bytes())
            return kept
        return None
