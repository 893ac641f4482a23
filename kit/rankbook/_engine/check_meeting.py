"""How the machines of `rankbook check` find each other, at the address in --dist-url."""

import contextlib
import errno
import json
import signal
import socket
import time
from collections import Counter
from typing import Any

import psutil
import torch.distributed as dist

from rankbook._engine.check_steps import CheckError
from rankbook._text import ranks_label

Spec = dict[str, Any]
STAGE = "machines"
_MUST_AGREE = {"machines": "--num-machines", "ranks": "--num-gpus", "backend": "--backend"}


def machines_label(machines: list[int]) -> str:
    return ranks_label(machines).replace("rank", "machine")


def resolve(spec: Spec) -> tuple[socket.AddressFamily, str]:
    try:
        found = socket.getaddrinfo(spec["host"], None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        text = f"The name {spec['host']!r} does not resolve ({error}). Use machine 0's IP address."
        raise CheckError(STAGE, text) from None
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return family, str(address[0])


def interface(family: socket.AddressFamily, address: str) -> str:
    """The network interface that leads to `address`. Connecting a UDP socket sends nothing."""
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as route:
        route.connect((address, 9))
        for name, addresses in psutil.net_if_addrs().items():
            if route.getsockname()[0] in (each.address for each in addresses):
                return name
    return ""


def listen(spec: Spec, family: socket.AddressFamily) -> socket.socket:
    """Left to bind for itself, torch's store would listen on every interface."""
    try:
        return socket.create_server((spec["address"], spec["port"]), family=family, backlog=1024)
    except OSError as error:
        texts = {
            errno.EADDRINUSE: f"Port {spec['port']} of {spec['host']} is in use. Choose another "
            "in --dist-url, and see that only one machine has --machine-rank 0.",
            errno.EADDRNOTAVAIL: f"{spec['host']} is not an address of this machine. --dist-url "
            "must name the machine that has --machine-rank 0.",
        }
        other = f"Cannot listen at {spec['url']}: {error.strerror}. Try a port above 1023."
        raise CheckError(STAGE, texts.get(error.errno or 0, other)) from None


def host(listener: socket.socket) -> None:
    address, port, *_ = listener.getsockname()
    _server = dist.TCPStore(
        address, port, None, True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    while True:
        signal.pause()


def await_host(spec: Spec) -> None:
    deadline = time.monotonic() + spec["timeout"]
    while True:
        try:
            left = max(deadline - time.monotonic(), 0.1)
            return socket.create_connection((spec["address"], spec["port"]), left).close()
        except OSError as error:
            if time.monotonic() > deadline:
                raise CheckError(
                    STAGE,
                    f"Machine 0 never arrived: nothing answered at {spec['url']} within "
                    f"{spec['timeout']:g} s ({error.strerror or error}).\nStart the check there "
                    "with --machine-rank 0, give more time with --timeout, or open that port.",
                ) from None
        time.sleep(0.1)


def arrive(store: dist.Store, card: Spec) -> int:
    """Leave this machine's card. Returns its place in the order of arrival."""
    place = int(store.add("arrivals", 1))
    store.set(f"card/{place}", json.dumps(card))
    return place


def await_others(store: dist.Store, own: Spec, spec: Spec) -> list[Spec]:
    """The cards of those that came in time, in the order of their arrival."""
    cards, deadline = [own], time.monotonic() + spec["timeout"]
    while len(cards) < max(card["machines"] for card in cards) and time.monotonic() < deadline:
        if store.check([key := f"card/{len(cards)}"]):
            cards.append(json.loads(store.get(key)))
        else:
            time.sleep(0.02)
    return cards


def agree(cards: list[Spec], spec: Spec) -> None:
    cards = sorted(cards, key=lambda card: card["machine"])
    for key, flag in _MUST_AGREE.items():
        if len({card[key] for card in cards}) > 1:
            said = ", ".join(f"machine {card['machine']} has {card[key]}" for card in cards)
            text = f"The machines disagree on {flag}: {said}.\nGive every machine the same {flag}."
            raise CheckError(STAGE, text)
    counts = Counter(card["machine"] for card in cards)
    if twice := [machine for machine, count in counts.items() if count > 1]:
        raise CheckError(
            STAGE,
            f"{counts[twice[0]]} machines have --machine-rank {twice[0]}.\n"
            f"Give each its own, from 0 to {spec['machines'] - 1}.",
        )
    if missing := [machine for machine in range(spec["machines"]) if machine not in counts]:
        ranks = [m * spec["ranks"] + local for m in missing for local in range(spec["ranks"])]
        text = (
            f"{machines_label(missing).capitalize()} ({ranks_label(ranks)}) never arrived at "
            f"{spec['url']} within {spec['timeout']:g} s.\nRun the same command there with "
            f"--machine-rank {missing[0]}, give more time with --timeout, or open that port."
        )
        if spec["address"].startswith("127.") or spec["address"] == "::1":
            text += f"\n{spec['host']} is a loopback address here: no other machine can reach it."
        raise CheckError(STAGE, text, ranks)


def differences(cards: list[Spec]) -> list[str]:
    """Versions that are not the same on every machine."""
    notes = []
    for name in dict.fromkeys(name for card in cards for name in card["versions"]):
        found = {card["machine"]: card["versions"].get(name, "none") for card in cards}
        if len(set(found.values())) > 1:
            said = ", ".join(f"machine {machine} has {found[machine]}" for machine in sorted(found))
            notes.append(f"The versions of {name} differ: {said}.")
    return notes
