"""The making of gloo's backends, which by itself would wait half an hour for a dead peer."""

import contextlib
import socket
import struct
import sys
import threading
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist

from rankbook._rank.compat.patches import patch

Until = Callable[[Callable[[], bool]], object]
# Seconds that a backend which has been given up may take to fail by itself.
_PATIENCE = 0.3
_ARGUMENTS = "store", "rank", "size", "timeout"


class _InterruptibleStore(dist.Store):
    """The part of a store that gloo uses as it connects. Its waits end when `until` raises."""

    def __init__(self, store: dist.Store, until: Until, published: list[bytes]) -> None:
        super().__init__()
        self.store, self.until, self.published = store, until, published

    def set(self, key: str, value: Any) -> None:
        self.published.append(value)
        self.store.set(key, value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self.store.get(key)

    def wait(self, keys: list[str], *_: Any) -> None:
        self.until(partial(self.store.check, keys))


def _connect_as_peers(published: bytes) -> None:
    """Connect to a backend in the place of each of its peers, and hang up, so that it fails.

    `published` is a `Rank` of gloo's tcp/context.cc: a host name and a sockaddr, each after its
    length, and then the number with which each peer is to introduce itself.
    """
    (name,) = struct.unpack_from("N", published)
    length, family = struct.unpack_from("NH", published[8 + name :])
    address, numbers = published[16 + name :][:length], published[16 + name + length :]
    host = socket.inet_ntop(family, address[4:8] if family == socket.AF_INET else address[8:24])
    for start in range(0, len(numbers), 8):
        with socket.create_connection((host, int.from_bytes(address[2:4])), 1) as connection:
            connection.sendall(numbers[start : start + 8])


def on_connect(connect: Callable[[Callable[..., None], Callable[..., None]], None]) -> None:
    """`connect` must call one of the two functions that it gets.

    The first makes the backend as was asked. The second takes the way to wait for a peer's address,
    and a list of devices: event loops, which the backend uses or else adds its own to. `connect`
    may call that on another thread, and raise to give the backend up.
    """
    gloo: Any = dist.ProcessGroupGloo
    construct = gloo.__init__

    def init(backend: Any, *args: Any, **kwargs: Any) -> None:
        published: list[bytes] = []
        over = threading.Event()
        given = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
        # torch 2.14 and later always pass it, and off is its default.
        if not given.get("enable_reconfigure"):
            given.pop("enable_reconfigure", None)

        def ours(until: Until, devices: list[Any]) -> None:
            store, rank, size, timeout = (given[name] for name in _ARGUMENTS)
            store = _InterruptibleStore(store, until, published)
            try:
                if devices:
                    options = gloo._Options()
                    options._devices, options._threads, options._timeout = devices, 1, timeout
                    construct(backend, store, rank, size, options)
                else:
                    construct(backend, store, rank, size, timeout)
                    devices.extend(backend.options._devices)
            finally:
                over.set()

        plain = partial(construct, backend, *args, **kwargs)
        # A backend of somebody else's may make one of gloo's in another way.
        usual = len(args) <= len(_ARGUMENTS) and given.keys() == {*_ARGUMENTS}
        try:
            connect(plain, ours) if usual and isinstance(given["timeout"], timedelta) else plain()
        except BaseException:
            # A peer may have died between telling its address and connecting. On a Mac, gloo has
            # another transport.
            if published and sys.platform == "linux" and not over.wait(_PATIENCE):
                with contextlib.suppress(OSError, ValueError, struct.error):
                    _connect_as_peers(published[-1])
                over.wait(_PATIENCE)
            raise

    patch("torch.distributed.ProcessGroupGloo", "__init__", init)
