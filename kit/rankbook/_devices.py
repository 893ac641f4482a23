"""The one table of device types and backends, and the choice among them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple


@dataclass(frozen=True)
class Backend:
    name: str
    # How a blocked rank is freed: by shutting its sockets, by abort(), or not at all.
    recovery: Literal["cut", "abort", "restart"]
    # A call returns once it is queued on a stream, before it has run.
    queued: bool = True
    tags: bool = False
    shares_devices: bool = False
    env: dict[str, str] = field(default_factory=dict)
    # Names the network interface to use.
    interface_variable: str = ""


@dataclass(frozen=True)
class DeviceType:
    name: str
    # The first is the default.
    backends: tuple[str, ...]
    visibility_variable: str = ""
    # The package that adds this device type to torch.
    package: str = ""


BACKENDS = {
    backend.name: backend
    for backend in (
        Backend(
            "gloo",
            "cut",
            queued=False,
            tags=True,
            shares_devices=True,
            interface_variable="GLOO_SOCKET_IFNAME",
        ),
        Backend(
            "nccl",
            "abort",
            # Otherwise NCCL's watchdog answers a timeout by killing the rank.
            env={"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"},
            interface_variable="NCCL_SOCKET_IFNAME",
        ),
    )
}
DEVICE_TYPES = {
    device.name: device
    for device in (
        DeviceType("cpu", ("gloo",)),
        DeviceType("cuda", ("nccl", "gloo"), "CUDA_VISIBLE_DEVICES"),
    )
}
DEFAULT_CPU_RANKS = 4


class Machine(NamedTuple):
    """What torch finds here: the count of each accelerator type, and the backends built in."""

    accelerators: dict[str, int]
    backends: Sequence[str]


class Option(NamedTuple):
    device: str
    backend: str
    # Why it cannot run here, or None if it can.
    reason: str | None


class Plan(NamedTuple):
    device: str
    backend: str
    # One torch device string per rank.
    devices: tuple[str, ...]
    note: str = ""


def options(machine: Machine) -> list[Option]:
    """Every pair of device type and backend in the table."""
    return [
        Option(device.name, backend, _obstacle(device, backend, machine))
        for device in DEVICE_TYPES.values()
        for backend in device.backends
    ]


def _obstacle(device: DeviceType, backend: str, machine: Machine) -> str | None:
    reasons = []
    if device.name != "cpu" and not machine.accelerators.get(device.name):
        reasons.append(f"torch sees no {device.name} device")
    if backend not in machine.backends:
        reasons.append(f"this torch was built without {backend}")
    return " and ".join(reasons) or None


def choose(ranks: int | None, backend: str | None, device: str | None, machine: Machine) -> Plan:
    """Fill in what the user left open, or say what is available and why the rest is not."""
    backend = None if backend is None else str(backend).strip().lower()
    device = None if device is None else str(device).strip().lower()
    table = options(machine)
    usable = [
        option
        for option in table
        if backend in (None, option.backend) and device in (None, option.device)
        if option.reason is None
    ]
    if not usable:
        raise ValueError(_refusal(backend, device, table))

    note = ""
    chosen = next((option for option in usable if option.device != "cpu"), usable[0])
    count = machine.accelerators.get(chosen.device, 0)
    if device is None and usable[0].device == "cpu" and count < (ranks or 2):
        if count:
            note = f"Using the CPU: {ranks or DEFAULT_CPU_RANKS} ranks need as many "
            note += f"{chosen.device} devices, and there {'is' if count == 1 else 'are'} {count}."
        chosen = usable[0]
    if chosen.device == "cpu":
        return Plan("cpu", chosen.backend, ("cpu",) * (ranks or DEFAULT_CPU_RANKS), note)

    ranks = ranks or count
    if ranks > count and not BACKENDS[chosen.backend].shares_devices:
        sharing = [b for b in DEVICE_TYPES[chosen.device].backends if BACKENDS[b].shares_devices]
        way = f'device="{chosen.device}", backend="{sharing[0]}"' if sharing else 'device="cpu"'
        raise ValueError(
            f"{chosen.backend} needs a device per rank: you asked for {ranks} ranks and torch "
            f"sees {count} of type {chosen.device}. Try start({count}) or start({ranks}, {way})."
        )
    devices = tuple(f"{chosen.device}:{rank % count}" for rank in range(ranks))
    return Plan(chosen.device, chosen.backend, devices)


def _refusal(backend: str | None, device: str | None, table: list[Option]) -> str:
    if backend is not None and backend not in BACKENDS:
        problem = f"There is no backend {backend!r}."
    elif device is not None and device not in DEVICE_TYPES:
        problem = f"There is no device type {device!r} with collectives."
    else:
        asked = " on ".join(filter(None, (backend, device))) or "torch.distributed"
        problem = f"{asked} cannot run here."
    rows = [
        f'  device="{option.device}", backend="{option.backend}": {option.reason or "available"}'
        for option in table
    ]
    return "\n".join([problem, *rows])
