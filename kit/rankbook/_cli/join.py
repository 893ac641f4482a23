"""`rankbook join`: relays between a lab's join server and a fork server on this machine."""

import contextlib
import os
import re
import time
from argparse import ArgumentParser, Namespace
from importlib.metadata import PackageNotFoundError
from typing import Any, NoReturn

import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from rankbook._cluster import join_server, requirements
from rankbook._cluster.forkserver import ForkServerClient
from rankbook._core import network


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("address", help="host:port, as the notebook printed it")
    parser.epilog = (
        f"The lab's key is read from {join_server.KEY_VARIABLE}, which ps does not show."
    )


def run(args: Namespace) -> int:
    host, port = _address(args.address)
    key = _key()
    try:
        about = join_server.about(network.interface_towards(host))
    except PackageNotFoundError as error:
        raise SystemExit(requirements.unmet() or str(error)) from None
    except OSError as error:
        raise SystemExit(f"There is no route to {host} from here: {error.strerror}.") from None

    with zmq.Context() as context, context.socket(zmq.DEALER) as lab:
        lab.curve_serverkey = z85.encode(key)
        lab.curve_publickey, lab.curve_secretkey = zmq.curve_keypair()
        join_server.keep_alive(lab, join_server.GRACE)
        lab.reconnect_ivl, lab.connect_timeout = -1, 10_000
        with lab.get_monitor_socket() as monitor, contextlib.suppress(KeyboardInterrupt):
            lab.connect(f"tcp://{host}:{port}")
            _await_handshake(monitor, args.address)
            lab.send_json({"hello": about})
            welcome = _next_message(lab, monitor)
            if welcome is None or "refused" in welcome:
                raise SystemExit(welcome["refused"] if welcome else "The lab has ended.")
            print(f"Joined as machine {welcome['number']}. {welcome['note']}".strip(), flush=True)
            _relay(lab, monitor, welcome)
            print("The lab has ended, or can no longer be reached.")
    return 0


def _address(text: str) -> tuple[str, int]:
    host, _, port = text.strip().removeprefix("tcp://").rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise SystemExit(f"{text!r} is not host:port. Copy the command from the notebook.")
    return host, int(port)


def _key() -> bytes:
    """Taken out of the environment, which the ranks inherit."""
    text = os.environ.pop(join_server.KEY_VARIABLE, "").strip()
    if not re.fullmatch(r"[0-9a-fA-F]{64}", text):
        raise SystemExit(
            f"Set {join_server.KEY_VARIABLE} to the 64 characters that the notebook printed."
        )
    return bytes.fromhex(text)


def _await_handshake(monitor: Any, address: str) -> None:
    connected, deadline = False, time.monotonic() + join_server.GRACE
    while monitor.poll(max(deadline - time.monotonic(), 0) * 1000):
        event = recv_monitor_message(monitor)["event"]
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            return
        connected = connected or event == zmq.EVENT_CONNECTED
        if event in (zmq.EVENT_DISCONNECTED, zmq.EVENT_CLOSED):
            break
    if connected:
        raise SystemExit(f"The lab at {address} refused the key. Each start has a new one.")
    raise SystemExit(f"No lab answers at {address}. Is it still waiting, and is the port open?")


def _next_message(lab: Any, monitor: Any, also: int | None = None) -> Any:
    """None once the lab is gone. With `also`, {} when that descriptor may have news."""
    while True:
        ready, _, _ = zmq.select([lab, monitor, *filter(None, [also])], [], [], 0.1)
        if lab in ready:
            return lab.recv_json()
        if monitor in ready and recv_monitor_message(monitor)["event"] == zmq.EVENT_DISCONNECTED:
            return None
        if also:
            return {}


def _relay(lab: Any, monitor: Any, welcome: dict[str, Any]) -> None:
    forkserver = ForkServerClient(
        welcome["preload"], welcome["env"], welcome["hash_seeds"], address=None
    )
    probed = False
    try:
        if problem := requirements.unmet():
            _give_up(lab, problem)
        while (command := _next_message(lab, monitor, forkserver.descriptor)) is not None:
            if command:
                forkserver.send(command)
            if not probed and (found := forkserver.published("probe")):
                probed = True
                lab.send_json({"probe": found})
            for event in forkserver.events():
                if event["name"].startswith("rank"):
                    lab.send_json(event, zmq.NOBLOCK)
                elif event.get("code"):
                    _give_up(lab, forkserver.log() or f"The {event['name']} process has ended.")
    except zmq.Again:  # The connection has just ended.
        pass
    finally:
        forkserver.stop()


def _give_up(lab: Any, reason: str) -> NoReturn:
    # Closing the socket then waits until the message is out.
    lab.linger = 5000
    lab.send_json({"failed": reason}, zmq.NOBLOCK)
    raise SystemExit(f"The ranks could not start here.\n{reason}")
