"""A rank's crash log: the files that it writes, and that its fork server reads if it dies.

They have no names and, on Linux, take no disk, so a temporary folder that is full or has been
deleted does a rank no harm.
"""

import os
import struct
import tempfile
from typing import NamedTuple

# How many bytes of a stream the notebook has been sent.
BOOKMARK = struct.Struct("q")
STREAMS = ("stdout", "stderr")
_NOTES_START = len(STREAMS) * BOOKMARK.size


def nameless_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("rankbook")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class OutputFiles(NamedTuple):
    stdout: int
    stderr: int
    # A bookmark for each stream, and then the stack that the rank dumps as it dies.
    notes: int

    @classmethod
    def new(cls) -> "OutputFiles":
        files = cls(nameless_file(), nameless_file(), nameless_file())
        os.write(files.notes, bytes(_NOTES_START))
        return files

    def mark(self, stream: str, sent: int) -> None:
        os.pwrite(self.notes, BOOKMARK.pack(sent), STREAMS.index(stream) * BOOKMARK.size)

    def read(self) -> dict[str, str]:
        """The stack, and the end of what the notebook has not been sent of each stream."""
        marks = BOOKMARK.iter_unpack(os.pread(self.notes, _NOTES_START, 0))
        starts = [*(sent for (sent,) in marks), _NOTES_START]
        return dict(zip((*STREAMS, "stack"), map(_tail, self, starts), strict=True))

    def close(self) -> None:
        for descriptor in self:
            os.close(descriptor)


def _tail(descriptor: int, start: int, most: int = 50_000) -> str:
    start = max(os.fstat(descriptor).st_size - most, start)
    return os.pread(descriptor, most, start).decode(errors="replace")
