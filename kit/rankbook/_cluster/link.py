"""Signed messages to and from the engines, through the controller's control queue.

`ipyparallel.Client` would do, but it has no public way to send a message of our own, and it
makes every start wait for a heartbeat.
"""

import hmac
import json
from typing import Any

import zmq
from jupyter_client.session import Session

from rankbook._core import wire
from rankbook._core.protocol import REQUEST


class ControlLink:
    def __init__(self, connection: dict[str, Any], also_wake_on: int) -> None:
        self.session = Session(
            key=connection["key"].encode(),
            signature_scheme=connection["signature_scheme"],
            packer=connection["pack"],
            unpacker=connection["unpack"],
        )
        self.context = zmq.Context()
        self.control, self.hub = (self.context.socket(zmq.DEALER) for _ in range(2))
        for socket, port in ((self.control, "control"), (self.hub, "registration")):
            socket.set_hwm(0)
            socket.linger = 0
            if connection["curve_serverkey"]:
                socket.curve_serverkey = connection["curve_serverkey"].encode()
                socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
            socket.connect(f"{connection['interface']}:{connection[port]}")
        self.poller = zmq.Poller()
        self.poller.register(self.control, zmq.POLLIN)
        self.poller.register(also_wake_on, zmq.POLLIN)

    def send(self, engines: list[str], name: str, args: tuple[Any, ...], token: int) -> None:
        data = wire.frames((name, args))
        for engine in engines:
            content = {"engine": engine, "name": name, "token": token}
            message = wire.message(REQUEST, content, data)
            self.session.send_raw(self.control, message, copy=False, ident=engine.encode())

    def receive(self, timeout: float) -> list[tuple[dict[str, Any], Any]]:
        """Each reply, with the content of its request."""
        ready = dict(self.poller.poll(max(round(timeout * 1000), 0)))
        replies = []
        while ready.pop(self.control, 0) or int(self.control.EVENTS) & zmq.POLLIN:
            received = self.control.recv_multipart(copy=False)
            try:
                frames: Any = self.session.feed_identities(received, copy=False)[1]
                signature, *signed = (frame.bytes for frame in frames[:5])
            except ValueError:  # No message of Jupyter's.
                continue
            if hmac.compare_digest(signature, self.session.sign(signed)):
                data = [frame.buffer for frame in frames[5:]]
                replies.append((json.loads(signed[3]), wire.unframe(data)))
        return replies

    def unregister(self, engine_id: int) -> None:
        """Free a dead engine's id, so that its replacement's id is its rank too."""
        self.session.send(self.hub, "unregistration_request", {"id": engine_id})

    def close(self) -> None:
        self.context.destroy(0)
