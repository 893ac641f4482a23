"""Notes which of the user's modules a rank imports and which files it opens, for a bug report.

The lines go straight into a file of the lab's, so that they outlive a crash, and a DataLoader's
workers can add theirs.
"""

import contextlib
import json
import os
import sys
import sysconfig
from importlib.machinery import SourceFileLoader
from typing import Any

from rankbook._confine import file_calls
from rankbook._confine.view import Use
from rankbook._core.protocol import READS, is_users
from rankbook._rank.compat.patches import patch

# About 50,000 files.
MAX_BYTES = 4 << 20
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/", f"{sysconfig.get_path('data')}/share/")


class ReadLog:
    def __init__(self, folder: str) -> None:
        self.folder, self.path = f"{folder}/", f"{folder}/{READS}"
        self.seen: set[tuple[str, str]] = set()
        self.full = False

    def install(self) -> None:
        for name, module in list(sys.modules.items()):
            if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str):
                self.imported(name, file, "preloaded")
        get_code = SourceFileLoader.get_code

        def noting(loader: SourceFileLoader, name: str) -> Any:
            self.imported(name, str(loader.path))
            return get_code(loader, name)

        patch("importlib.machinery.SourceFileLoader", "get_code", noting)
        file_calls.note_opened(self.opened)

    def imported(self, name: str, file: str, kind: str = "module") -> None:
        started_python = name in ("__main__", "__mp_main__", "sitecustomize", "usercustomize")
        if file.endswith(".py") and is_users(file) and not started_python:
            self._add(kind, file, name)

    def opened(self, path: str, use: Use) -> None:
        if self.full or path.startswith((*_SYSTEM, self.folder)) or not is_users(path):
            return
        # Unlike pathlib, os.path takes any string without raising.
        if use in (Use.READ, Use.UPDATE) and os.path.isfile(path):  # noqa: PTH113
            self._add("read", path)
        elif use is not Use.READ:
            self._add("written", path)

    def _add(self, kind: str, path: str, *name: str) -> None:
        if (kind, path) in self.seen:
            return
        self.seen.add((kind, path))
        # The folder may be full or gone. No descriptor is kept, which a program could close.
        with contextlib.suppress(OSError), file_calls.unheard():
            log = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            try:
                self.full = os.fstat(log).st_size > MAX_BYTES
                os.write(log, f"{json.dumps([kind, path, *name])}\n".encode())
            finally:
                os.close(log)
