"""Frees a rank that is blocked in gloo.

Signals, abort() and shutdown() do not: only an error on gloo's own sockets makes the call raise.
"""

import contextlib
import os
import socket
import stat
from collections.abc import Collection, Iterator

# A descriptor and its inode. The inode tells when the number has since been given to another file.
Socket = tuple[int, int]


def open_sockets() -> set[Socket]:
    found = set()
    for descriptor in map(int, os.listdir("/dev/fd")):  # noqa: PTH208
        try:
            status = os.fstat(descriptor)
        except OSError:
            continue
        if stat.S_ISSOCK(status.st_mode):
            found.add((descriptor, status.st_ino))
    return found


def _connections(sockets: Collection[Socket]) -> Iterator[socket.socket]:
    for descriptor, inode in sockets:
        # After a peer has disconnected, gloo closes descriptors under us.
        try:
            copy = os.dup(descriptor)
        except OSError:
            continue
        if os.fstat(copy).st_ino != inode:
            os.close(copy)
            continue
        with socket.socket(fileno=copy) as connection:
            yield connection


def disconnect(sockets: Collection[Socket], spare: Collection[int]) -> None:
    """Shut down TCP connections, except those to the ports in `spare`. gloo does the closing."""
    for connection in _connections(sockets):
        with contextlib.suppress(OSError):
            tcp = connection.family in (socket.AF_INET, socket.AF_INET6)
            if tcp and connection.getpeername()[1] not in spare:
                connection.shutdown(socket.SHUT_RDWR)
