"""Describes the machine and the ranks that a report was made on."""

import contextlib
import functools
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping
from importlib.metadata import version
from typing import TYPE_CHECKING, NamedTuple

from rankbook._core.devices import DEVICE_TYPES, DevicePlan, versions
from rankbook._core.remote import RemoteModule
from rankbook._core.text import alike, ranks_label
from rankbook._scrub import variables
from rankbook._version import __version__

if TYPE_CHECKING:
    from rankbook._cluster.session import Session
    from rankbook._features.report import on_rank
else:
    on_rank = RemoteModule("rankbook._features.report.on_rank")

TOPOLOGY = [command for device in DEVICE_TYPES.values() for command in device.topology]
_VARIABLE = re.compile(r"([NH]?CCL|TORCH|GLOO|PYTORCH)_|OMP_NUM_THREADS|ZE_AFF|\w+_VISIBLE_DEVICES")


class Place(NamedTuple):
    """What one rank sees of its machine."""

    host: str
    device: str
    facts: dict[str, str]
    path: list[str]
    details: str
    # All its environment variables, for the scrubber alone.
    env: dict[str, str]


def look(device: str, thorough: bool) -> Place:
    """Runs on a rank or, when there is none left, in the notebook."""
    import torch

    facts = {
        "rankbook": __version__,
        "torch": str(torch.__version__),
        "numpy": version("numpy"),
        "Python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
    }
    facts |= versions(torch)
    if device != "cpu":
        # After an error on the device, its runtime may refuse even this.
        with contextlib.suppress(RuntimeError):
            facts["accelerator"] = torch.get_device_module(device).get_device_name(device)
    env = dict(os.environ)
    for name in sorted(filter(_VARIABLE.match, env.keys() - set_by_sandbox(env))):
        facts[name] = env[name] if variables.is_harmless(name, env[name]) else "<withheld>"
    text = _details() if thorough else ""
    return Place(platform.node(), device, facts, list(sys.path), text, env)


def set_by_sandbox(env: Mapping[str, str]) -> set[str]:
    """The variables that point into the scratch folder of a replay. They are rankbook's own."""
    folder = env.get("RANKBOOK_SANDBOX")
    return {name for name, value in env.items() if folder and value.startswith(folder)}


@functools.cache
def _details() -> str:
    from torch.utils.collect_env import get_pretty_env_info

    sections = [get_pretty_env_info().strip()]
    for command in TOPOLOGY:
        if shutil.which(command.split()[0]):
            with contextlib.suppress(OSError, subprocess.SubprocessError):
                text = subprocess.check_output(shlex.split(command), text=True, timeout=30)
                sections.append(f"Topology ({command}):\n" + re.sub(r"\x1b\[\d*m", "", text))
    return "\n\n".join(sections).rstrip()


def gather(session: "Session", thorough: bool) -> list[Place]:
    """What every rank sees."""
    plan = session.cluster.plan
    try:
        return session.call(on_rank.place, plan.on_ranks, thorough)
    except RuntimeError:
        here = look("cpu", thorough)
        return [here._replace(device=device) for device in plan.devices]


def facts(places: list[Place], plan: DevicePlan) -> dict[str, str]:
    found = {"ranks": str(len(places)), "device": plan.device, "backend": plan.backend}
    for name in dict.fromkeys(name for place in places for name in place.facts):
        values = alike({rank: place.facts.get(name, "unset") for rank, place in enumerate(places)})
        parts = [f"{value} on {ranks_label(ranks)}" for value, ranks in values.items()]
        found[name] = "; ".join(parts if len(parts) > 1 else values)
    return found


def details(places: list[Place], plan: DevicePlan) -> str:
    """`collect_env`, and before it what that leaves out."""
    hosts = list(dict.fromkeys(place.host for place in places))
    rows = alike({r: (hosts.index(place.host), place.device) for r, place in enumerate(places)})
    lines = [
        f"{ranks_label(ranks)}: machine {n + 1}, {device}" for (n, device), ranks in rows.items()
    ]
    lines += [f"{name}: {value}" for name, value in facts(places, plan).items()]
    return "\n".join([*lines, "", places[0].details])
