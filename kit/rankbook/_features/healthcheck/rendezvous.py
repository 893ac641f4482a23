"""How the machines of `rankbook check` find each other, at the address in --dist-url."""

import errno
import json
import signal
import socket
import time
from collections import Counter
from typing import Any

import torch.distributed as dist

from rankbook._core.text import ranks_label
from rankbook._features.healthcheck.spec import CheckError, Spec, machines_label

# What a machine tells the others: its flags, host, interface, devices and versions.
MachineInfo = dict[str, Any]
STAGE = "machines"
_MUST_AGREE = {
    "machines": "--num-machines",
    "ranks": "--ranks (--num-gpus)",
    "backend": "--backend",
}


def resolve(spec: Spec) -> tuple[socket.AddressFamily, str]:
    try:
        found = socket.getaddrinfo(spec.host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        text = f"The name {spec.host!r} does not resolve ({error}). Use machine 0's IP address."
        raise CheckError(STAGE, text) from None
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return family, str(address[0])


def listen(spec: Spec, family: socket.AddressFamily) -> socket.socket:
    """If torch's store opened its own socket, it would listen on every interface."""
    try:
        return socket.create_server((spec.address, spec.port), family=family, backlog=1024)
    except OSError as error:
        texts = {
            errno.EADDRINUSE: f"Port {spec.port} of {spec.host} is in use. Choose another "
            "in --dist-url, and see that only one machine has --machine-rank 0.",
            errno.EADDRNOTAVAIL: f"{spec.host} is not an address of this machine. --dist-url "
            "must name the machine that has --machine-rank 0.",
        }
        other = f"Cannot listen at {spec.url}: {error.strerror}. Try a port above 1023."
        raise CheckError(STAGE, texts.get(error.errno or 0, other)) from None


def serve_store(listener: socket.socket) -> None:
    address, port, *_ = listener.getsockname()
    _server = dist.TCPStore(
        address, port, None, True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    while True:
        signal.pause()


def await_host(spec: Spec) -> None:
    deadline = time.monotonic() + spec.timeout
    while True:
        try:
            left = max(deadline - time.monotonic(), 0.1)
            return socket.create_connection((spec.address, spec.port), left).close()
        except OSError as error:
            if time.monotonic() > deadline:
                raise CheckError(
                    STAGE,
                    f"Machine 0 never arrived: nothing answered at {spec.url} within "
                    f"{spec.timeout:g} s ({error.strerror or error}).\nStart the check there "
                    "with --machine-rank 0, give more time with --timeout, or open that port.",
                ) from None
        time.sleep(0.1)


def arrive(store: dist.Store, info: MachineInfo) -> int:
    """Publish this machine's info. Returns its place in the order of arrival."""
    place = int(store.add("arrivals", 1))
    store.set(f"card/{place}", json.dumps(info))
    return place


def await_others(store: dist.Store, own: MachineInfo, spec: Spec) -> list[MachineInfo]:
    """The machines that arrived in time, in order."""
    infos, deadline = [own], time.monotonic() + spec.timeout
    while len(infos) < max(info["machines"] for info in infos) and time.monotonic() < deadline:
        if store.check([key := f"card/{len(infos)}"]):
            infos.append(json.loads(store.get(key)))
        else:
            time.sleep(0.02)
    return infos


def agree(infos: list[MachineInfo], spec: Spec) -> None:
    infos = sorted(infos, key=lambda info: info["machine"])
    for key, flag in _MUST_AGREE.items():
        if len({info[key] for info in infos}) > 1:
            said = ", ".join(f"machine {info['machine']} has {info[key]}" for info in infos)
            text = f"The machines disagree on {flag}: {said}.\nGive all of them the same."
            raise CheckError(STAGE, text)
    counts = Counter(info["machine"] for info in infos)
    if twice := [machine for machine, count in counts.items() if count > 1]:
        raise CheckError(
            STAGE,
            f"{counts[twice[0]]} machines have --machine-rank {twice[0]}.\n"
            f"Give each its own, from 0 to {spec.machines - 1}.",
        )
    if missing := set(range(spec.machines)) - set(counts):
        ranks = [rank for machine in sorted(missing) for rank in spec.ranks_on(machine)]
        text = (
            f"{machines_label(missing).capitalize()} ({ranks_label(ranks)}) never arrived at "
            f"{spec.url} within {spec.timeout:g} s.\nRun the same command there with "
            f"--machine-rank {min(missing)}, give more time with --timeout, or open that port."
        )
        if spec.address.startswith("127.") or spec.address == "::1":
            text += f"\n{spec.host} is a loopback address here: no other machine can reach it."
        raise CheckError(STAGE, text, ranks)


def differences(infos: list[MachineInfo]) -> list[str]:
    """Versions that are not the same on every machine."""
    notes = []
    for name in dict.fromkeys(name for info in infos for name in info["versions"]):
        found = {info["machine"]: info["versions"].get(name, "none") for info in infos}
        if len(set(found.values())) > 1:
            said = ", ".join(f"machine {machine} has {found[machine]}" for machine in sorted(found))
            notes.append(f"The versions of {name} differ: {said}.")
    return notes
