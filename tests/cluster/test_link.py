"""The notebook takes only replies that carry the lab's signature."""

import os

import pytest
import zmq
from jupyter_client.session import Session

from rankbook._cluster.link import ControlLink
from rankbook._core import wire
from rankbook._core.protocol import REPLY, REQUEST


@pytest.fixture
def ends():
    with zmq.Context() as context, context.socket(zmq.ROUTER) as engine:
        port = engine.bind_to_random_port("tcp://127.0.0.1")
        connection = {"key": "right", "signature_scheme": "hmac-sha256", "curve_serverkey": ""}
        connection |= {"pack": "json", "unpack": "json", "interface": "tcp://127.0.0.1"}
        pipe = os.pipe()
        link = ControlLink(connection | {"control": port, "registration": port}, pipe[0])
        yield link, engine
        link.close()
        for end in pipe:
            os.close(end)


def test_a_request_is_a_message_of_jupyters_and_only_a_signed_reply_counts(ends):
    link, engine = ends
    link.send(["rank0"], "poll", (1, 2), 7)
    right, wrong = Session(key=b"right"), Session(key=b"wrong")
    ident, request = right.recv(engine, mode=0)
    assert (request["msg_type"], request["content"]["token"]) == (REQUEST, 7)
    assert wire.unframe(request["buffers"]) == ("poll", (1, 2))
    engine.send_multipart([*ident, b"no message"])
    engine.send_multipart([*ident, b"<IDS|MSG>"])
    for session, value in ((wrong, "forged"), (right, "true")):
        session.send_raw(engine, wire.message(REPLY, {"token": 7}, wire.frames(value)), ident=ident)
    while not (replies := link.receive(1)):
        pass
    assert replies == [({"token": 7}, "true")]
