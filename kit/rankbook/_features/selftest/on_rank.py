"""What the self-test asks torch. It runs in the worker, so that it needs no lab that starts."""

import platform
from importlib.metadata import version

import torch

from rankbook._core.devices import DevicePlan, versions
from rankbook._rank.launch.services import look_at_machine
from rankbook._version import __version__

__all__ = ["device_names", "look_at_machine", "software"]


def software() -> dict[str, str]:
    found = {"rankbook": __version__, "Python": platform.python_version()}
    found |= versions(torch)
    return found | {name: version(name) for name in ("ipyparallel", "ipykernel")}


def device_names(plan: DevicePlan) -> dict[str, str]:
    if plan.device == "cpu":
        return {}
    module = torch.get_device_module(plan.device)
    return {device: module.get_device_name(device) for device in plan.devices}
