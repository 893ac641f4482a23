"""The rank's process groups: knowing them, cutting them, and building them again.

After a cut, the user's `ProcessGroup` objects stay registered as handles, so that their models
and meshes live on. Calls on a handle go to a fresh group behind it.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from rankbook._devices import BACKENDS, Backend
from rankbook._engine import sockets
from rankbook._engine.internals import world
from rankbook._protocol import Group
from rankbook._records import Channel


@dataclass(eq=False)
class Known:
    group: Group
    channel: Channel
    actual: dist.ProcessGroup | None
    backends: list[Any]
    sockets: set[sockets.Socket]

    def backend(self, device: str) -> Backend | None:
        """The backend that serves a device type, from 'gloo' or 'cpu:gloo,cuda:nccl'."""
        names = dist.BackendConfig(dist.Backend(self.group.backend)).get_device_backend_map()
        return BACKENDS.get(names.get(device, ""))


class Groups:
    def __init__(self, spec: dict[str, Any]) -> None:
        self.spec = spec
        self.store = self.connect_store()
        self.known: dict[dist.ProcessGroup, Known] = {}
        self.epoch = self.inits = 0
        self.rebuilding = False
        # ZeroMQ may have opened a connection to the controller while a group was being made.
        self.spare_ports = {spec["store"][1], *spec["controller_ports"]}

    def connect_store(self) -> dist.Store:
        return dist.TCPStore(*self.spec["store"])

    def watch(self, before: Callable[[Group, bool], None]) -> None:
        @contextlib.contextmanager
        def around(group: Group, local: bool) -> Iterator[list[dist.ProcessGroup]]:
            if not self.rebuilding:
                before(group, local)
            made: list[dist.ProcessGroup] = []
            existing = sockets.open_sockets()
            yield made
            for handle in made:
                new = sockets.open_sockets() - existing
                known = Known(group, Channel(group.name), handle, world.backends(handle), new)
                self.known.setdefault(handle, known)

        world.on_creation(around, self.fresh_store)
        world.forward_methods(self.actual)

    def fresh_store(self) -> dist.Store:
        """Keys that an earlier default group left must not be mistaken for this one's."""
        self.inits += 1
        return dist.PrefixStore(f"{self.epoch}.{self.inits}", self.store)

    def actual(self, handle: dist.ProcessGroup) -> dist.ProcessGroup:
        known = self.known.get(handle)
        return known.actual if known and known.actual else handle

    def describe(self) -> tuple[list[Group], int]:
        alive = [self.known[handle].group for handle in world.registered() if handle in self.known]
        return alive, world.group_count()

    def sweep(self) -> None:
        """Let go of the groups that the user destroyed. A default group will be wanted again."""
        alive = world.registered()
        for handle, known in list(self.known.items()):
            if handle not in alive and (alive or known.group.name != world.DEFAULT):
                del self.known[handle]
                known.actual = None

    def cut(self) -> None:
        for known in list(self.known.values()):
            backend = known.backend(self.spec["device"].partition(":")[0])
            if backend and backend.recovery == "abort" and known.actual:
                world.abort(known.actual)
            else:
                sockets.cut(known.sockets, self.spare_ports)

    def connect(self, epoch: int) -> None:
        self.epoch, self.inits = epoch, 0
        device = torch.device(self.spec["device"])
        with _dozing() if self.spec["backend"] == "gloo" else contextlib.nullcontext():
            dist.init_process_group(
                self.spec["backend"],
                store=self.fresh_store(),
                rank=self.spec["rank"],
                world_size=self.spec["world_size"],
                device_id=device if BACKENDS[self.spec["backend"]].queued else None,
            )

    def rebuild(self, epoch: int, subgroups: list[Group], count: int) -> None:
        self.cut()
        old, self.known = self.known, {}
        handles = {(known.group.name, known.group.members): h for h, known in old.items()}
        world.forget_all()
        self.rebuilding = True
        try:
            self.connect(epoch)
            for group in subgroups:
                world.new_group(group)
        finally:
            self.rebuilding = False
        swaps = {
            fresh: handles.get((known.group.name, known.group.members), fresh)
            for fresh, known in self.known.items()
        }
        self.known = {swaps[fresh]: known for fresh, known in self.known.items()}
        world.substitute(swaps, count)
        if old:
            world.clear_sharding_cache()
        for known in old.values():
            # The group goes first, so that `backends` holds the last references.
            known.actual = None


@contextlib.contextmanager
def _dozing() -> Iterator[None]:
    """On Linux, the timeouts of threads that the main one starts in here may come 50 ms late.

    gloo's event loop wakes every 10 ms with nothing to do, which is most of an idle lab's CPU
    time. Data still wakes it at once.
    """

    def allow(nanoseconds: int) -> None:
        with contextlib.suppress(OSError):
            Path("/proc/self/timerslack_ns").write_text(str(nanoseconds))

    allow(50_000_000)
    try:
        yield
    finally:
        allow(0)  # The thread's default.
