"""Finds the address and the interface to use, without sending a packet anywhere."""

import socket
from pathlib import Path

import psutil

LOOPBACK = "127.0.0.1"


def interfaces(family: socket.AddressFamily = socket.AF_INET) -> dict[str, str]:
    """The name of the interface for each of this machine's addresses."""
    return {
        entry.address: name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == family
    }


def interface_of(address: str) -> str:
    return interfaces().get(address, "")


def interface_towards(host: str, family: socket.AddressFamily = socket.AF_INET) -> str:
    """Raises OSError if there is no route."""
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        # Connecting a datagram socket only consults the routing table.
        probe.connect((host, 9))
        return interfaces(family).get(probe.getsockname()[0], "")


def own_address(wanted: str | None) -> str:
    """From an address or an interface; by default the only one, or the default route's."""
    up = {name for name, status in psutil.net_if_stats().items() if status.isup}
    usable = {a: name for a, name in interfaces().items() if name.partition(":")[0] in up}
    if wanted:
        found = [address for address, name in usable.items() if wanted.strip() in (address, name)]
    else:
        found = [address for address in usable if not address.startswith("127.")]
        if len(found) > 1:
            found = [address for address in found if usable[address] == _default_interface()]
    if not found:
        listed = ", ".join(f"{address} ({name})" for address, name in usable.items())
        problem = (
            f"This machine has no {wanted!r}"
            if wanted
            else "This machine has no single default network"
        )
        raise ValueError(f"{problem}. Pass address= with one of: {listed}.")
    return found[0]


def _default_interface() -> str | None:
    table = Path("/proc/net/route")
    routes = map(str.split, table.read_text().splitlines() if table.exists() else [])
    return next((name for name, destination, *_ in routes if destination == "00000000"), None)
