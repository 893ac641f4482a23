"""Finds the address and the interface to use, without sending a packet anywhere."""

import socket
from pathlib import Path

import psutil

LOOPBACK = "127.0.0.1"


def _interfaces() -> dict[str, str]:
    """The name of the interface for each IPv4 address that is up."""
    up = {name for name, status in psutil.net_if_stats().items() if status.isup}
    return {
        entry.address: name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and name.partition(":")[0] in up
    }


def interface_of(address: str) -> str:
    return _interfaces().get(address, "lo")


def interface_towards(host: str) -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        # Connecting a datagram socket only consults the routing table.
        probe.connect((host, 9))
        return interface_of(probe.getsockname()[0])


def own_address(wanted: str | None) -> str:
    """From an address or an interface; by default the only one, or the default route's."""
    interfaces = _interfaces()
    if wanted:
        found = [a for a, name in interfaces.items() if wanted.strip() in (a, name)]
    else:
        found = [address for address in interfaces if not address.startswith("127.")]
        table = Path("/proc/net/route")
        routes = [line.split() for line in table.read_text().splitlines()] if table.exists() else []
        default = [route[0] for route in routes if route[1] == "00000000"]
        if len(found) > 1:
            found = [address for address in found if interfaces[address] in default[:1]]
    if not found:
        listed = ", ".join(f"{address} ({name})" for address, name in interfaces.items())
        problem = f"This machine has no {wanted!r}" if wanted else "No network is the obvious one"
        raise ValueError(f"{problem}. Pass address= with one of: {listed}.")
    return found[0]
