"""Keeps a confined run from logging to tracking services, or changing anything else on a server."""

import contextlib
import errno
import ipaddress
import os
import socket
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
