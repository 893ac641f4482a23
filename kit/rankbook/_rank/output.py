"""Collects what a rank prints and displays.

Descriptors 1 and 2 go to files. That catches native code and child processes too, keeps what a
rank wrote before it crashed, and cannot block the way a full pipe does when its reader needs the
GIL.
"""

import codecs
import ctypes
import fcntl
import io
import json
import os
import re
import sys
import threading
import types
from typing import Any

import tqdm
from IPython.core import page
from jupyter_client.jsonutil import json_default

from rankbook._core.protocol import MAX_CHARACTERS, Output, Transcript
from rankbook._rank.compat import kernel as compat
from rankbook._rank.launch.crash_log import OutputFiles

_libc = ctypes.CDLL(None)
_WIDGET = "application/vnd.jupyter.widget-view+json"
# These follow from how rankbook makes its groups. Older torch prints the first for every new group,
# and NCCL's backend the second at a rank's first message, since no group is bound to a device.
_NOISE = re.compile(
    rb"\[Gloo\] Rank \d+ is connected to \d+ peer ranks\. .*\n"
    rb"|(?:\[rank\d+\]:)?\[W[^]\n]*\] Warning: An unbatched P2P op .* In lazy initialization .*\n"
)


class _File:
    def __init__(self, file: int, descriptor: int) -> None:
        self.file = file
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
        os.dup2(file, descriptor)
        self.offset = 0
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        raw = io.FileIO(descriptor, "w", closefd=False)
        self.stream = io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)

    def read(self) -> tuple[int, str]:
        """The bytes skipped, and the new text."""
        if (size := os.fstat(self.file).st_size) == self.offset:
            return 0, ""
        start = max(self.offset, size - MAX_CHARACTERS)
        data = os.pread(self.file, max(size - start, 0), start)
        skipped, self.offset = start - self.offset, size
        if size > 16 * MAX_CHARACTERS:
            skipped += os.fstat(self.file).st_size - size
            os.ftruncate(self.file, 0)
            self.offset = 0
        return skipped, self.decoder.decode(_NOISE.sub(b"", data))


class Capture:
    def __init__(self, files: OutputFiles) -> None:
        self.files = {"stdout": _File(files.stdout, 1), "stderr": _File(files.stderr, 2)}
        self.mark = files.mark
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
        # `name??` would go to a pager, which only a reply to the notebook's own kernel opens.
        kernel.shell.set_hook("show_in_pager", page.as_hook(page.display_page))
        # Widgets cannot reach the notebook from a rank, so progress bars are text. tqdm.auto
        # takes this key to mean that widgets work.
        kernel.shell.config.pop("IPKernelApp", None)
        bars = sys.modules["tqdm.notebook"] = types.ModuleType("tqdm.notebook")
        vars(bars).update(tqdm=tqdm.tqdm, tqdm_notebook=tqdm.tqdm, trange=tqdm.trange)

    def _displayed(self, message: dict[str, Any]) -> dict[str, Any] | None:
        if not self.ours:
            return message
        kind = {"display_data": "display", "update_display_data": "update"}
        # As in a notebook, what is no JSON is converted, or else refused at the user's line.
        content = json.loads(json.dumps(message["content"], default=json_default))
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
            for name, file in self.files.items():
                self.mark(name, file.offset)
        return taken.items()
