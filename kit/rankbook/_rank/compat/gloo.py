"""The making of gloo's backends, which by itself would wait half an hour for a dead peer."""

from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist

from rankbook._rank.compat.patches import patch

Until = Callable[[Callable[[], bool]], object]


class _Impatient(dist.Store):
    """The part of a store that gloo uses as it connects. Its waits end when `until` raises."""

    def __init__(self, store: dist.Store, until: Until) -> None:
        super().__init__()
        self.store, self.until = store, until

    def set(self, key: str, value: Any) -> None:
        self.store.set(key, value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self.store.get(key)

    def wait(self, keys: list[str], *_: Any) -> None:
        self.until(partial(self.store.check, keys))


def on_connect(connect: Callable[[Callable[..., None], Callable[..., None]], None]) -> None:
    """`connect` must call one of the two functions that it gets.

    The first makes the backend as was asked. The second takes the way to wait for a peer's address,
    and a list of devices: event loops, which the backend uses or else adds its own to.
    """
    gloo: Any = dist.ProcessGroupGloo
    construct = gloo.__init__

    def init(backend: Any, *args: Any, **kwargs: Any) -> None:
        def ours(until: Until, devices: list[Any]) -> None:
            store, rank, size, timeout = *args, *kwargs.values()
            store = _Impatient(store, until)
            if devices:
                options = gloo._Options()
                options._devices, options._threads, options._timeout = devices, 1, timeout
                construct(backend, store, rank, size, options)
            else:
                construct(backend, store, rank, size, timeout)
                devices.extend(backend.options._devices)

        plain = partial(construct, backend, *args, **kwargs)
        # A backend of somebody else's may make one of gloo's in another way.
        last = [*args, *kwargs.values()][3:]
        connect(plain, ours) if last and isinstance(last[0], timedelta) else plain()

    patch("torch.distributed.ProcessGroupGloo", "__init__", init)
