"""Collects what a rank prints and displays.

Descriptors 1 and 2 go to files. That catches native code and child processes too, keeps what a
rank wrote before it crashed, and cannot block the way a full pipe does when its reader needs the
GIL.
"""

import codecs
import ctypes
import io
import os
import re
import sys
import threading
import types
from pathlib import Path
from typing import Any

import tqdm

from rankbook._core.protocol import MAX_CHARACTERS, Output, Transcript
from rankbook._rank.compat import kernel as compat

_libc = ctypes.CDLL(None)
_WIDGET = "application/vnd.jupyter.widget-view+json"
# Older torch prints this for every new group, also for those that the kit makes.
_GLOO_BANNER = re.compile(rb"\[Gloo\] Rank \d+ is connected to \d+ peer ranks\. .*\n")


class _File:
    def __init__(self, path: Path, descriptor: int) -> None:
        self.file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        os.dup2(self.file, descriptor)
        self.offset = 0
        # Tells the notebook, after a crash, how much of the file it has already been sent.
        self.bookmark = os.open(f"{path}-read", os.O_WRONLY | os.O_CREAT, 0o600)
        self.marked = 0
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        raw = io.FileIO(descriptor, "w", closefd=False)
        self.stream = io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)

    def read(self) -> tuple[int, str]:
        """The bytes skipped, and the new text."""
        size = os.fstat(self.file).st_size
        start = max(self.offset, size - MAX_CHARACTERS)
        data = os.pread(self.file, max(size - start, 0), start)
        skipped, self.offset = start - self.offset, size
        if size > 16 * MAX_CHARACTERS:
            skipped += os.fstat(self.file).st_size - size
            os.ftruncate(self.file, 0)
            self.offset = 0
        return skipped, self.decoder.decode(_GLOO_BANNER.sub(b"", data))

    def mark(self) -> None:
        if self.marked != self.offset:
            self.marked = self.offset
            os.pwrite(self.bookmark, b"%20d" % self.offset, 0)


class Capture:
    def __init__(self, files: Path) -> None:
        self.files = {
            "stdout": _File(files.with_suffix(".stdout"), 1),
            "stderr": _File(files.with_suffix(".stderr"), 2),
        }
        self.transcript = Transcript()
        self.lock = threading.Lock()
        self.ours = True
        self.use_files()

    def use_files(self) -> None:
        sys.stdout, sys.stderr = (file.stream for file in self.files.values())
        self.ours = True

    def attach(self, kernel: Any) -> None:
        """Take over the kernel's displays, except while it serves `lab.client`."""
        compat.attach(kernel, self._displayed, lambda: setattr(self, "ours", False), self.use_files)
        # Widgets cannot reach the notebook from a rank, so progress bars are text. tqdm.auto
        # takes this key to mean that widgets work.
        kernel.shell.config.pop("IPKernelApp", None)
        bars = sys.modules["tqdm.notebook"] = types.ModuleType("tqdm.notebook")
        vars(bars).update(tqdm=tqdm.tqdm, tqdm_notebook=tqdm.tqdm, trange=tqdm.trange)

    def _displayed(self, message: dict[str, Any]) -> dict[str, Any] | None:
        if not self.ours:
            return message
        kind = {"display_data": "display", "update_display_data": "update"}
        content = message["content"]
        content.get("data", {}).pop(_WIDGET, None)
        self.collect((kind.get(message["msg_type"], "clear"), content))
        return None

    def collect(self, *extra: Output) -> None:
        _libc.fflush(None)
        with self.lock:
            for name, file in self.files.items():
                skipped, text = file.read()
                self.transcript.add("skipped", skipped)
                if text:
                    self.transcript.add(name, text)
            for output in extra:
                self.transcript.add(*output)

    def take(self) -> list[Output]:
        self.collect()
        with self.lock:
            taken, self.transcript = self.transcript, Transcript()
            for file in self.files.values():
                file.mark()
        return taken.items()
