"""The TCP ports that a confined run may connect to, and how its own servers come to use those.

Landlock's rules go by port and never change, so a port that had a server when the run began stays
refused after that server has ended. The system may then give it to a server of the run's.
"""

import contextlib
import os
import socket
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil

from rankbook._confine import imports

# Where scripts serve a store of their own: torch's default and the next few, and its tutorials'.
_STORE_PORTS = (*range(29400, 29600), 12355)
# Lists the refused ports that the system may give out.
_REFUSED = "RANKBOOK_SANDBOX_PORTS"
# Each port that is held takes a file descriptor.
_MAX_HELD = 256
_DIST = "torch.distributed"
_bind = socket.socket.bind


def claim() -> set[int]:
    """Those on which the run may come to listen, as no server has them. The rest are noted."""
    setting = Path("/proc/sys/net/ipv4/ip_local_port_range")
    if not setting.exists():
        return set()
    first, last = map(int, setting.read_text().split())
    servers = (c for c in psutil.net_connections("tcp") if c.status == psutil.CONN_LISTEN)
    taken = {server.laddr.port for server in servers if server.laddr}
    os.environ[_REFUSED] = " ".join(str(port) for port in taken if first <= port <= last)
    return {*range(first, last + 1), *_STORE_PORTS} - taken


def avoid_refused() -> None:
    """From now on, a socket of Python's, gloo's or a store's that asks for any port gets none."""

    def bind(self: socket.socket, address: Any) -> None:
        any_port = self.family in (socket.AF_INET, socket.AF_INET6) and address[1:2] == (0,)
        with _holding() if any_port else contextlib.nullcontext():
            _bind(self, address)

    socket.socket.bind = bind  # type: ignore[method-assign,assignment]
    if _DIST in sys.modules:
        _wrap_constructors(sys.modules[_DIST])
    else:
        sys.meta_path.insert(0, _TorchFinder())


@contextlib.contextmanager
def _holding() -> Iterator[None]:
    """Binds the refused ports that are free, so that a server can still take its own back."""
    held: list[socket.socket] = []
    try:
        for port in map(int, os.environ.get(_REFUSED, "").split()):
            if len(held) < _MAX_HELD:
                held.append(holder := socket.socket())
                holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                try:
                    _bind(holder, ("127.0.0.1", port))
                except OSError:  # Its server is still there.
                    held.pop().close()
        yield
    finally:
        for holder in held:
            holder.close()


def _wrap_constructors(dist: ModuleType) -> None:
    for name in ("ProcessGroupGloo", "TCPStore"):
        if kind := getattr(dist, name, None):
            kind.__init__ = _holding()(kind.__init__)


class _TorchFinder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return imports.find_spec(name, path, _wrap_constructors) if name == _DIST else None
