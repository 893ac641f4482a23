"""A temporary folder that is removed however its process ends, also by SIGKILL."""

import tempfile
import weakref
from pathlib import Path

from rankbook._core.processes import Sweeper


class Scratch:
    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="rankbook-")).resolve()
        self._finalizer = weakref.finalize(self, Sweeper(self.path).finish)

    def remove(self) -> None:
        self._finalizer()
