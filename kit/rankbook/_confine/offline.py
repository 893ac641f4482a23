"""Keeps a confined run from logging to tracking services, or changing anything else on a server."""

import contextlib
import errno
import ipaddress
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

REFUSAL = (
    "An audit's reference run, a plan or a replay has no network, so that it logs to no tracking "
    "service. Download what it needs beforehand, or set RANKBOOK_NETWORK=1"
)
# With these, a script that logs goes on without a connection, where it would otherwise fail.
TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "COMET_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1",
    "NEPTUNE_MODE": "debug",
    "SWANLAB_MODE": "disabled",
    "MLFLOW_TRACKING_URI": "",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
}
# Models and data sets come from the cache at once, and not after several tries.
CACHE_ONLY = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
# Where scripts serve a store of their own: torch's default and the next few, and its tutorials'.
_STORE_PORTS = (*range(29400, 29600), 12355)
# Lists the refused ports that the system may give out once their servers have ended.
_REFUSED_PORTS = "RANKBOOK_SANDBOX_PORTS"
# Each port that is held takes a file descriptor.
_MAX_HELD = 256


def claim_ports() -> set[int]:
    """Those on which the run may come to listen, as no server has them. The rest are noted."""
    setting = Path("/proc/sys/net/ipv4/ip_local_port_range")
    if not setting.exists():
        return set()
    first, last = map(int, setting.read_text().split())
    servers = (c for c in psutil.net_connections("tcp") if c.status == psutil.CONN_LISTEN)
    taken = {server.laddr.port for server in servers if server.laddr}
    os.environ[_REFUSED_PORTS] = " ".join(str(port) for port in taken if first <= port <= last)
    return {*range(first, last + 1), *_STORE_PORTS} - taken


@contextlib.contextmanager
def reachable_ports_only() -> Iterator[None]:
    """Meanwhile, a socket that asks for any port gets none that the sandbox refuses.

    A port stays refused after its server has ended. Such ports are bound here, in a way that still
    lets a server take its own back.
    """
    held: list[socket.socket] = []
    try:
        for port in map(int, os.environ.get(_REFUSED_PORTS, "").split()):
            if len(held) < _MAX_HELD:
                held.append(holder := socket.socket())
                holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                try:
                    holder.bind(("127.0.0.1", port))
                except OSError:  # Its server is still there.
                    held.pop().close()
        yield
    finally:
        for holder in held:
            holder.close()


def refuse_connections() -> None:
    """The system's rule goes by port alone, needs Linux 6.7, and gives no reason."""
    connect = socket.socket.connect

    def checked(self: socket.socket, address: Any) -> None:
        internet = self.family in (socket.AF_INET, socket.AF_INET6)
        if internet and self.type == socket.SOCK_STREAM and not _is_own(*address[:2]):
            raise PermissionError(errno.EACCES, REFUSAL)
        connect(self, address)

    socket.socket.connect = checked  # type: ignore[method-assign,assignment]


def _is_own(host: str, port: int) -> bool:
    with contextlib.suppress(ValueError):
        if not ipaddress.ip_address(host).is_loopback:
            return False
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            ours = os.getsid(pid) == os.getsid(0)
            for each in psutil.Process(pid).net_connections("tcp") if ours else ():
                if each.status == psutil.CONN_LISTEN and each.laddr[1] == port:
                    return True
    return False
