"""A table in a shared file, for ranks on one machine: far quicker than asking the store."""

import fcntl
import hashlib
import mmap
import os
import struct
import threading
from functools import lru_cache
from pathlib import Path

import torch.distributed as dist

from rankbook._core.protocol import BOARD_BYTES

_CELL, _KEY = 128, 16
_CELLS = BOARD_BYTES // _CELL
_ENTRY = struct.Struct(f"{_KEY}s{_CELL - _KEY}p")
_PROBES = tuple(4099 * step for step in range(8))


@lru_cache(maxsize=4096)
def _digest(row: str) -> int:
    return int.from_bytes(hashlib.blake2b(row.encode(), digest_size=_KEY - 1).digest())


class SharedTable:
    """`compare_set` as the store has it, for keys 'row/number' and values of up to 111 bytes.

    A row's keys lie side by side, since the first touch of a page costs more than a call does. A
    key never gives up its cell. One that finds no room therefore finds none on any rank, and is
    kept in the store.
    """

    def __init__(self, path: Path, store: dist.Store) -> None:
        self.store = store
        self.file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        os.ftruncate(self.file, _CELLS * _CELL)
        self.table = mmap.mmap(self.file, _CELLS * _CELL)
        # The file's lock keeps other processes out, and goes with a process that dies.
        self.lock = threading.Lock()

    def compare_set(self, key: str, expected: str, value: str) -> bytes:
        row, _, number = key.rpartition("/")
        home = _digest(row) + int(number)
        name, table, wanted = home.to_bytes(_KEY), self.table, value.encode()
        # All but the first member of a call find what they would write, and need no lock.
        if _ENTRY.unpack_from(table, home % _CELLS * _CELL) == (name, wanted):
            return wanted
        with self.lock:
            fcntl.lockf(self.file, fcntl.LOCK_EX)
            try:
                for probe in _PROBES:
                    start = (home + probe) % _CELLS * _CELL
                    owner, found = _ENTRY.unpack_from(table, start)
                    if found and owner != name:
                        continue
                    if not found or found == expected.encode():
                        found = wanted
                        _ENTRY.pack_into(table, start, name, found)
                    return bytes(found)
            finally:
                fcntl.lockf(self.file, fcntl.LOCK_UN)
        return self.store.compare_set(key, expected, value)
