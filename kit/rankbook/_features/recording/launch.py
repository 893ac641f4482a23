"""Starts a recording when the script imports torch, and not before.

A script may first set variables that torch reads as it is imported, such as OMP_NUM_THREADS.
"""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from rankbook._features.recording.start import record


class Deferred:
    def __init__(self, folder: str) -> None:
        # The script may change its directory.
        self.folder = Path(folder.strip()).expanduser().absolute()
        self.looking = self.begun = False
        if "torch" in sys.modules:
            self._begin()
        else:
            sys.meta_path.insert(0, self)

    def _begin(self) -> None:
        self.begun = True
        record(self.folder)

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != "torch" or self.looking or self.begun:
            return None
        self.looking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.looking = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def executing(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == "torch":
                    self._begin()

            vars(spec.loader)["exec_module"] = executing
        return spec

    def raised(self, error: BaseException) -> None:
        """A script that fails before it has imported torch still leaves its exception."""
        if isinstance(error, SystemExit) and not (error.code and self.begun):
            return
        if not self.begun:
            self._begin()
        from rankbook._features.recording import on_rank

        on_rank.raised(error)
