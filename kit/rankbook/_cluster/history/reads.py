"""The modules that the ranks on this machine have imported, and the files that they have read."""

import contextlib
import json
import os
import sys
import weakref
from pathlib import Path

from rankbook._core.protocol import READS

# Of a text file that a report includes unasked, and of all those whose text is kept at a failure.
MAX_TEXT, MAX_TEXTS = 64 << 10, 1 << 20


class Reads:
    def __init__(self, folder: Path | None) -> None:
        # With the name under which each was imported.
        self.modules: dict[Path, str] = {}
        # Those that were there before the program wrote to them, in order.
        self.files: dict[Path, None] = {}
        self.written: set[Path] = set()
        self._preloaded: dict[Path, str] = {}
        self._log: int | None = None
        self._rest = b""
        with contextlib.suppress(OSError):
            if folder:
                # It stays open, since a report may be written after the lab's folder has gone.
                self._log = os.open(folder / READS, os.O_RDONLY | os.O_CREAT, 0o600)
                weakref.finalize(self, os.close, self._log)
        # What came before is from earlier ranks, apart from the modules that were preloaded.
        self.update()
        self.modules, self.files, self.written = dict(self._preloaded), {}, set()

    def update(self) -> None:
        while self._log is not None and (data := os.read(self._log, 1 << 20)):
            *lines, self._rest = (self._rest + data).split(b"\n")
            for line in lines:
                with contextlib.suppress(ValueError):  # A full disk may have cut it short.
                    self._add(*json.loads(line))

    def _add(self, kind: str, typed: str, name: str = "") -> None:
        path = Path(os.path.normpath(typed))
        if kind == "module":
            self.modules[path] = name
        elif kind == "preloaded":
            self._preloaded[path] = name
        elif kind == "written":
            self.written.add(path)
        elif path not in self.written:
            self.files[path] = None

    def small_texts(self, before: float) -> dict[Path, str]:
        """The text of the small files that have not changed since `before`."""
        texts, room = {}, MAX_TEXTS
        for path in [*self.files][:1000]:
            with contextlib.suppress(OSError):
                status = path.stat()
                small = status.st_size <= min(MAX_TEXT, room) and status.st_mtime <= before
                if small and (text := as_text(path.read_bytes())) is not None:
                    texts[path.resolve()], room = sys.intern(text), room - status.st_size
        return texts


def as_text(data: bytes) -> str | None:
    with contextlib.suppress(UnicodeDecodeError):
        return None if b"\0" in data else data.decode()
    return None
