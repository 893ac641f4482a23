"""A table in a shared file, for ranks on one machine: far quicker than asking the store."""

import fcntl
import hashlib
import mmap
import os
import threading
from pathlib import Path

import torch.distributed as dist

_SLOTS, _SLOT, _KEY, _PROBES = 1 << 16, 128, 16, 8


class Board:
    """`compare_set` as the store has it, for values of up to 112 bytes.

    A key keeps its slot for good. One that finds no room therefore never will, on any rank, and
    lives in the store.
    """

    def __init__(self, path: Path, store: dist.Store) -> None:
        self.store = store
        self.file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        os.ftruncate(self.file, _SLOTS * _SLOT)
        self.table = mmap.mmap(self.file, _SLOTS * _SLOT)
        # The file's lock keeps other processes out, and goes with a process that dies.
        self.lock = threading.Lock()

    def compare_set(self, key: str, expected: str, value: str) -> bytes:
        name, table = hashlib.blake2b(key.encode(), digest_size=_KEY).digest(), self.table
        first = name[0] << 8 | name[1]
        with self.lock:
            fcntl.lockf(self.file, fcntl.LOCK_EX)
            try:
                for probe in range(_PROBES):
                    start = (first + probe) % _SLOTS * _SLOT
                    entry = table[start : start + _SLOT]
                    if entry[:_KEY] != name and any(entry[:_KEY]):
                        continue
                    found = entry[_KEY:].rstrip(b"\0")
                    if not found or found == expected.encode():
                        found = value.encode()
                        table[start : start + _SLOT] = (name + found).ljust(_SLOT, b"\0")
                    return found
            finally:
                fcntl.lockf(self.file, fcntl.LOCK_UN)
        return self.store.compare_set(key, expected, value)
