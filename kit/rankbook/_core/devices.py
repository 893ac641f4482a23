"""The one table of device types and backends, and the choice among them."""

import contextlib
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Literal, NamedTuple


@dataclass(frozen=True)
class Backend:
    name: str
    # How calls under way are ended: by shutting the group's sockets, by abort(), or not at all.
    # On a backend of the last kind, a blocking call enters only once its peers have arrived.
    recovery: Literal["disconnect", "abort", "restart"]
    # A call returns once it is queued on a stream, before it has run.
    queued: bool = True
    tags: bool = False
    # A pair's messages outside a batch have a communicator of their own, except in these classes
    # of the backend, and in a group that is bound to a device.
    one_communicator: tuple[str, ...] = ()
    # Methods of the backend that its own package calls, past torch's dispatcher.
    called_directly: tuple[str, ...] = ()
    shares_devices: bool = False
    # A backend that refuses two ranks of a host on one device lets them share if each claims a
    # host of its own in this variable. The settings keep their traffic on plain sockets.
    host_variable: str = ""
    sharing: dict[str, str] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    # Names the network interface to use.
    interface_variable: str = ""
    # Settings that turn on its own log, and those to try when it cannot communicate.
    verbose: dict[str, str] = field(default_factory=dict)
    workarounds: tuple[dict[str, str], ...] = ()
    # For each op that reduces, the reduce ops and the dtypes that it does not take.
    lacks: dict[str, tuple[str, ...]] = field(default_factory=dict)

    def refusal(self, op: str, dtype: str, reduce_op: str = "SUM") -> str:
        """Why it cannot make this call, if it cannot."""
        lacks = self.lacks.get(op, ())
        if reduce_op in lacks:
            return f"{self.name} has no {reduce_op}: try SUM, or gloo on the CPU."
        if dtype in lacks:
            return f"{self.name} has no {op} of {dtype}: try float32, or gloo on the CPU."
        return ""

    def own_host(self, rank: int) -> dict[str, str]:
        """What lets this rank share a device. `rank` counts across all machines."""
        return {self.host_variable: f"rank{rank}"} if self.host_variable else {}


@dataclass(frozen=True)
class DeviceType:
    name: str
    # The first is the default.
    backends: tuple[str, ...]
    visibility_variable: str = ""
    # The package that adds this device type to torch.
    package: str = ""
    # Where torch keeps each library's version, and commands that print how devices are linked.
    versions: dict[str, str] = field(default_factory=dict)
    topology: tuple[str, ...] = ()
    # The class, in the device's module, that captures a graph.
    graph: str = ""
    # If it is set, some builds read this one in place of `visibility_variable`.
    other_visibility_variable: str = ""

    def showing(self, indices: Sequence[int], env: Mapping[str, str]) -> dict[str, str]:
        """The settings that leave only these visible, of the devices that `env` shows."""
        settings = {self.visibility_variable: ",".join(map(str, indices))}
        for variable in {self.visibility_variable, self.other_visibility_variable} & {*env}:
            names = env[variable].split(",")
            settings[variable] = ",".join(name for i, name in enumerate(names) if i in indices)
        return settings


_BITWISE = ("BAND", "BOR", "BXOR")
_REDUCING = ("reduce", "all_reduce", "reduce_scatter")
BACKENDS = {
    backend.name: backend
    for backend in (
        Backend(
            "gloo",
            "disconnect",
            queued=False,
            tags=True,
            shares_devices=True,
            interface_variable="GLOO_SOCKET_IFNAME",
            verbose={"GLOO_LOG_LEVEL": "INFO"},
        ),
        Backend(
            "nccl",
            "abort",
            # What torch runs as "nccl" in 2.16.
            one_communicator=("ProcessGroupNCCL2",),
            env={
                # Otherwise torch's watchdog answers a timeout by killing the rank, and its monitor
                # does the same some minutes after an error, on replacements too.
                "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
                "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
                "TORCH_NCCL_ENABLE_MONITORING": "0",
                # Otherwise it kills the rank after a device-side assert, before that is reported.
                "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
                # Otherwise it holds up new calls for a minute, for each that failed or timed out.
                "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
                # Connects rings and trees with the communicator. Otherwise that blocks the host in
                # whichever call is the first of a size to use one, which rankbook cannot foresee.
                "NCCL_RUNTIME_CONNECT": "0",
            },
            interface_variable="NCCL_SOCKET_IFNAME",
            verbose={"NCCL_DEBUG": "INFO"},
            workarounds=({"NCCL_P2P_DISABLE": "1"},),
            host_variable="NCCL_HOSTID",
            sharing={
                "NCCL_NET": "Socket",
                "NCCL_IB_DISABLE": "1",
                "NCCL_P2P_DISABLE": "1",
                "NCCL_SHM_DISABLE": "1",
            },
            lacks=dict.fromkeys(_REDUCING, _BITWISE),
        ),
        Backend(
            "xccl",
            "restart",
            verbose={"CCL_LOG_LEVEL": "info"},
            lacks=dict.fromkeys(_REDUCING, _BITWISE),
        ),
        Backend(
            "hccl",
            "restart",
            # Otherwise torch_npu's watchdog answers a timeout by killing the rank.
            env={"TORCH_HCCL_ASYNC_ERROR_HANDLING": "0"},
            # By torch_npu's own gather and batch_isend_irecv.
            called_directly=("allgather", "gather", "batch_isend_irecv"),
            interface_variable="HCCL_SOCKET_IFNAME",
            verbose={"ASCEND_GLOBAL_LOG_LEVEL": "1", "ASCEND_SLOG_PRINT_TO_STDOUT": "1"},
            # torch_npu widens bytes to int32 for the other two ops only.
            lacks=dict.fromkeys(_REDUCING, (*_BITWISE, "float64"))
            | {"reduce_scatter": (*_BITWISE, "float64", "uint8", "bool")},
        ),
    )
}
DEVICE_TYPES = {
    device.name: device
    for device in (
        DeviceType("cpu", ("gloo",)),
        # ROCm builds of torch answer to these same names.
        DeviceType(
            "cuda",
            ("nccl", "gloo"),
            "CUDA_VISIBLE_DEVICES",
            versions={
                "CUDA": "version.cuda",
                "ROCm": "version.hip",
                "cuDNN": "backends.cudnn.version",
                "NCCL": "cuda.nccl.version",
            },
            topology=("nvidia-smi topo -m", "rocm-smi --showtopo"),
            graph="CUDAGraph",
            other_visibility_variable="HIP_VISIBLE_DEVICES",
        ),
        DeviceType(
            "xpu",
            ("xccl",),
            "ZE_AFFINITY_MASK",
            versions={"XPU": "version.xpu"},
            topology=("xpu-smi topology -m",),
            graph="XPUGraph",
        ),
        DeviceType(
            "npu", ("hccl",), "ASCEND_RT_VISIBLE_DEVICES", package="torch_npu", graph="NPUGraph"
        ),
    )
}
DEFAULT_CPU_RANKS = 4
SHARED_NOTE = "Ranks share a device, so timings mean nothing."


class Machine(NamedTuple):
    """What torch finds here: the count of each accelerator type, and the backends built in."""

    accelerators: dict[str, int]
    backends: Sequence[str]


class Option(NamedTuple):
    device: str
    backend: str
    # Why it cannot run here, or None if it can.
    reason: str | None


class DevicePlan(NamedTuple):
    device: str
    backend: str
    # One torch device string per rank.
    devices: tuple[str, ...]
    note: str = ""
    # Some ranks are on the same accelerator.
    shared: bool = False

    @property
    def indices(self) -> list[int]:
        """Of the accelerators that are used, in ascending order."""
        return sorted({int(name.partition(":")[2]) for name in self.devices if ":" in name})

    @property
    def on_ranks(self) -> tuple[str, ...]:
        """`devices` as the ranks name them. They count those that are used from 0."""
        names = {f"{self.device}:{i}": f"{self.device}:{n}" for n, i in enumerate(self.indices)}
        return tuple(names.get(name, name) for name in self.devices)


class TooFewDevicesError(ValueError):
    def __init__(self, chosen: Option, ranks: int, count: int) -> None:
        super().__init__(chosen, ranks, count)
        self.problem = (
            f"{chosen.backend} needs a device per rank: you asked for {ranks} ranks on {count} of "
            f"type {chosen.device}."
        )

    def __str__(self) -> str:
        chosen, ranks, count = self.args
        ways = [
            f'start({ranks}, device="{chosen.device}", backend="{name}")'
            for name in DEVICE_TYPES[chosen.device].backends
            if BACKENDS[name].shares_devices or BACKENDS[name].host_variable
        ]
        other = f'start({ranks}, device="cpu")'
        if ways:
            other = f"let the ranks share with {' or '.join(ways)}"
        return f"{self.problem} Try start({count}), or {other}."


def versions(torch: Any) -> dict[str, str]:
    """Of torch, and of those libraries beneath it that this build has."""
    found = {"torch": str(torch.__version__)}
    for device in DEVICE_TYPES.values():
        if device.package in sys.modules:
            found[device.package] = str(getattr(sys.modules[device.package], "__version__", "?"))
        for name, path in device.versions.items():
            with contextlib.suppress(AttributeError, RuntimeError):
                value = attrgetter(path)(torch)
                if value := value() if callable(value) else value:
                    found[name] = ".".join(map(str, value if isinstance(value, tuple) else [value]))
    return found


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
        hidden = os.environ.get(device.visibility_variable)
        cause = "" if hidden is None else f" (with {device.visibility_variable}={hidden!r})"
        reasons.append(f"torch sees no {device.name} device{cause}")
    if backend not in machine.backends:
        lacking = f"{backend} needs {device.package}" if device.package else ""
        reasons.append(lacking or f"this torch was built without {backend}")
    return " and ".join(reasons) or None


def choose(
    ranks: int | None, backend: str | None, device: str | None, machine: Machine
) -> DevicePlan:
    """Fill in what the user left open, or say what is available and why the rest is not.

    `device` is a type, or particular devices such as "cuda:2,cuda:3".
    """
    backend = None if backend is None else str(backend).strip().lower()
    device, picked = _particular(device, machine)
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
        return DevicePlan(
            "cpu", chosen.backend, ("cpu",) * (ranks or len(picked) or DEFAULT_CPU_RANKS), note
        )

    indices = picked or list(range(count))
    ranks, count = ranks or len(indices), len(set(indices))
    devices = tuple(f"{chosen.device}:{indices[rank % len(indices)]}" for rank in range(ranks))
    shared, row = len(set(devices)) < ranks, BACKENDS[chosen.backend]
    # Sharing through sockets is slow, so it takes a named backend or a device named twice.
    wanted = backend is not None or count < len(indices)
    if shared and not (row.shares_devices or (row.host_variable and wanted)):
        raise TooFewDevicesError(chosen, ranks, count)
    return DevicePlan(chosen.device, chosen.backend, devices, SHARED_NOTE if shared else "", shared)


def _particular(device: str | None, machine: Machine) -> tuple[str | None, list[int]]:
    """The device type, and the indices that were picked. Bare numbers mean the accelerator's."""
    if device is None:
        return None, []
    present = next((name for name, count in machine.accelerators.items() if count), "cuda")
    names = device.lower().replace(" ", "").strip(",").split(",")
    parts = [(f"{present}:{name}" if name.isdigit() else name).partition(":") for name in names]
    kind, indices = parts[0][0], [index for _, _, index in parts]
    if indices == [""]:
        return kind, []
    if kind == "cpu" and all(other == kind for other, _, _ in parts):
        return kind, [0] * len(parts)
    count = machine.accelerators.get(kind, 0)
    if any(other != kind for other, _, _ in parts) or not all(map(str.isdigit, indices)):
        raise ValueError(
            f"Devices must all have one type and an index, as in cuda:0,cuda:1. Got {device}."
        )
    if count and max(map(int, indices)) >= count:
        raise ValueError(
            f"torch sees only {kind}:0 to {kind}:{count - 1}, so it cannot use {device}."
        )
    return kind, [int(index) for index in indices]


def _refusal(backend: str | None, device: str | None, table: list[Option]) -> str:
    if backend is not None and backend not in BACKENDS:
        problem = f"There is no backend {backend!r}."
        if backend == "fake":
            problem = "A lab's ranks are real. For a dry run on fake ones, use rankbook.plan."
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
