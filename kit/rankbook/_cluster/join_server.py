"""Where other machines join a lab: an encrypted socket that relays to their fork servers.

As in ipyparallel, CurveZMQ's public key is the secret: no handshake succeeds without it.
ZeroMQ's own thread keeps up the heartbeats, so they go on while the notebook is busy or idle.
"""

import contextlib
import importlib.metadata
import json
import platform
import shlex
import socket
import sys
import time
from dataclasses import dataclass
from typing import Any

import zmq
from zmq.utils import z85

from rankbook._cluster import limits
from rankbook._cluster.forkserver import hash_seeds
from rankbook._cluster.settings import Settings
from rankbook._core.devices import Machine
from rankbook._core.text import plural
from rankbook._version import __version__

KEY_VARIABLE = "RANKBOOK_KEY"
# Seconds of silence after which the notebook gives up on a machine, and a machine on the notebook.
VANISHED, GRACE = 5, 30
# Seconds within which a launcher's machines must connect, and those of a job in a batch queue.
LAUNCH_TIMEOUT, QUEUE_TIMEOUT = 120.0, 3600.0


def about(interface: str) -> dict[str, Any]:
    """What a machine says of itself."""
    versions = {"rankbook": __version__, "torch": importlib.metadata.version("torch")}
    versions["Python"] = ".".join(platform.python_version_tuple()[:2])
    name = socket.gethostname()
    return {"name": name, "cores": limits.cores(), "interface": interface, "versions": versions}


def keep_alive(connection: "zmq.Socket[bytes]", patience: int) -> None:
    connection.heartbeat_ivl, connection.heartbeat_timeout = 1000, 1000 * patience
    connection.linger = 0


@dataclass
class Guest:
    identity: bytes
    about: dict[str, Any]
    # Known once its fork server has loaded torch.
    machine: Machine | None = None


class JoinServer:
    def __init__(self, address: str, settings: Settings) -> None:
        self.settings = settings
        self.context = zmq.Context()
        self.socket = self.context.socket(zmq.ROUTER)
        public, self.socket.curve_secretkey = zmq.curve_keypair()
        self.socket.curve_server = self.socket.router_mandatory = True
        keep_alive(self.socket, VANISHED)
        self.address = f"{address}:{self.socket.bind_to_random_port(f'tcp://{address}')}"
        self.key = z85.decode(public).hex()
        # By machine number; the notebook's own is 0.
        self.guests: dict[int, Guest] = {}
        self.notes: list[str] = []
        self._checked = self._launched = 0.0

    @property
    def command(self) -> str:
        return f"{KEY_VARIABLE}={self.key} rankbook join {self.address}"

    def vacant(self) -> list[int]:
        ready = {number for number, guest in self.guests.items() if guest.machine}
        return [number for number in range(1, self.settings.machines) if number not in ready]

    def send(self, number: int, message: dict[str, Any]) -> bool:
        guest = self.guests.get(number)
        return guest is not None and self._send(guest.identity, message)

    def _send(self, identity: bytes, message: dict[str, Any]) -> bool:
        try:
            self.socket.send_multipart([identity, json.dumps(message).encode()], zmq.NOBLOCK)
        except zmq.ZMQError:
            return False
        return True

    def events(self) -> list[dict[str, Any]]:
        """The other fork servers' events, and {'vanished': number, 'name': ...} for a lost one."""
        events: list[dict[str, Any]] = []
        lost, newcomers = [], []
        if time.monotonic() > self._checked + 0.25:
            self._checked = time.monotonic()
            lost = [number for number in self.guests if not self.send(number, {})]
        # What a guest said before it left may be the reason why.
        while self.socket.poll(0):
            identity, data = self.socket.recv_multipart()
            message = json.loads(data)
            guest = next((g for g in self.guests.values() if g.identity == identity), None)
            if "hello" in message:
                newcomers.append(Guest(identity, message["hello"]))
            elif guest and "probe" in message:
                guest.machine = Machine(*message["probe"])
            elif guest and "failed" in message:
                self.notes.append(f"{guest.about['name']} could not start: {message['failed']}")
            elif guest:
                events.append(message)
        events += [{"vanished": n, "name": self.guests.pop(n).about["name"]} for n in lost]
        for newcomer in newcomers:
            self._admit(newcomer)
        return events

    def _admit(self, guest: Guest) -> None:
        ours, theirs, name = about("")["versions"], guest.about["versions"], guest.about["name"]
        differing = [part for part in ours if theirs.get(part) != ours[part]]
        note = " ".join(
            f"{name} has {part} {theirs.get(part)}, and the notebook {ours[part]}."
            for part in differing
        )
        self.notes += filter(None, [note])
        free = [n for n in range(1, self.settings.machines) if n not in self.guests]
        if {*differing} - {"torch"}:
            self._send(guest.identity, {"refused": f"{note} rankbook and Python must be the same."})
        elif not free:
            self._send(guest.identity, {"refused": "The lab has all its machines."})
        else:
            self.guests[free[0]] = guest
            welcome = {"preload": self.settings.preload, "env": self.settings.env, "note": note}
            own = {"number": free[0], "hash_seeds": hash_seeds(self.settings)[:2]}
            self._send(guest.identity, welcome | own)

    def launch(self, launcher: Any, folder: str) -> None:
        """Have an ipyparallel engine launcher run `rankbook join` once for each other machine."""
        if hasattr(launcher, "engines"):
            launcher.remote_profile_dir = launcher.remote_profile_dir or ".ipython/profile_rankbook"
            # The launcher would copy the lab's connection files over, and leave them there.
            launcher.engines = {
                host: (given if isinstance(given, dict) else {}) | {"to_send": []}
                for host, given in launcher.engines.items()
            }
        python = getattr(launcher, "remote_python", sys.executable)
        launcher.profile_dir = launcher.profile_dir or folder
        launcher.engine_cmd = [*shlex.split(python), "-m", "rankbook", "join", self.address]
        launcher.environment = launcher.environment | {KEY_VARIABLE: self.key}
        launcher.start(self.settings.machines - 1)
        self._launched = time.monotonic()

    def overdue(self) -> str:
        """What to say once the launcher has had its time, and some machine has not connected."""
        patience = QUEUE_TIMEOUT if hasattr(self.settings.launcher, "job_id") else LAUNCH_TIMEOUT
        missing = self.settings.machines - 1 - len(self.guests)
        if not (self._launched and missing) or time.monotonic() < self._launched + patience:
            return ""
        headline = (
            f"{plural(missing, 'machine')} did not connect to {self.address} within "
            f"{patience:.0f} s. The launcher's log may say why. To wait for longer, leave out "
            "launcher= and run `rankbook join` yourself."
        )
        return "\n".join([headline, *self.notes])

    def close(self) -> None:
        """The guests exit when the connection ends. A batch job may still be in its queue."""
        if not self.context.closed and hasattr(self.settings.launcher, "job_id"):
            with contextlib.suppress(Exception):
                self.settings.launcher.stop()
        self.context.destroy(0)
