"""The rank's process groups: tracking, aborting and rebuilding them.

After an abort, the user's `ProcessGroup` objects stay registered as handles, so that their models
and meshes live on. Calls on a handle go to a fresh group behind it.
"""

import contextlib
import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from rankbook._core.devices import BACKENDS, Backend
from rankbook._core.protocol import DeviceStuckError, Group, RankSpec, Registry
from rankbook._core.records import Channel
from rankbook._rank.compat import dispatcher, gloo, tensors, world
from rankbook._rank.recovery import descriptors, sockets
from rankbook._rank.recovery.waits import Waits
from rankbook._rank.watch.device_clock import idle_stream

# Seconds that the aborts of a rank's groups may take.
ABORT_TIMEOUT = 60.0
# Seconds to wait for an aborted group to give back its descriptors.
FREEING_TIMEOUT = 0.5
# A rank's further gloo groups share an event loop. Each loop wakes 100 times a second when idle.
OWN_LOOPS = 16
# Of the default group on a queued backend, whose own ten minutes can pass at a breakpoint.
QUEUED_TIMEOUT = timedelta(days=1)

Meeting = Callable[[Group, bool, Group | None], AbstractContextManager[None]]


@dataclass(eq=False)
class Known:
    group: Group
    channel: Channel
    actual: dist.ProcessGroup | None
    backends: list[Any]
    # Groups that were rebuilt together share one set.
    sockets: "set[sockets.Socket]" = field(default_factory=set)
    # The works that may occupy the backend's threads.
    busy: dict[dist.Work | None, None] = field(default_factory=dict)
    # The connections that have been used, and a lock that is held while one is being made.
    connected: set[Hashable] = field(default_factory=set)
    entered: threading.Lock = field(default_factory=threading.Lock)
    aborting: threading.Thread | None = None
    # Messages outside a batch go through a communicator of their pair's.
    pairs_apart: bool = False
    # Once it is abandoned. The user may hold it as a handle, and `backends` has to outlast that.
    remains: "weakref.ref[dist.ProcessGroup] | None" = None
    # The recorder's cache for this group.
    templates: dict[object, Any] = field(default_factory=dict)

    def backend(self, device: str) -> Backend | None:
        return _backend(self.group.backend, device)


@cache
def _backend(config: str, device: str) -> Backend | None:
    """The backend that serves a device, from 'gloo' or 'cpu:gloo,cuda:nccl'."""
    names = dist.BackendConfig(dist.Backend(config)).get_device_backend_map()
    return BACKENDS.get(names.get(device.partition(":")[0], ""))


def _release(known: Known) -> None:
    """It may never return. This frame shows that its thread is rankbook's, and will wake nobody."""
    known.backends.clear()


class Groups:
    _before: Registry | None

    def __init__(self, spec: RankSpec) -> None:
        self.spec = spec
        self.store = self.connect_store()
        self.known: dict[dist.ProcessGroup, Known] = {}
        # Aborted groups. Destroying one would wait for the calls that it is still stuck in.
        self.abandoned: list[Known] = []
        self.epoch = self.inits = 0
        self.rebuilding = False
        # Until a rebuild succeeds: what the rank had before it, and the user's objects for that.
        self.unbuilt, self._before = True, None
        self._handles: dict[tuple[str, tuple[int, ...]], dist.ProcessGroup] = {}
        # The thread that is making a group whose members have all arrived.
        self._maker: int | None = None
        # The event loops that gloo's subgroups share, if they were rebuilt or are many.
        self._loops: list[Any] = []
        # A thread that was left waiting for a dead peer may be holding the store's connection.
        self._store_held = False
        ports = [*spec["connection"].values(), *spec["connection"]["broadcast"]]
        # ZeroMQ may have opened a connection to the controller while a group was being made.
        self.spare_ports = {spec["store"][1], *(port for port in ports if isinstance(port, int))}

    def connect_store(self) -> dist.Store:
        return dist.TCPStore(*self.spec["store"])

    def watch(self, meeting: Meeting, on_made: Callable[[Known], None], waits: Waits) -> None:
        self.waits = waits

        @contextlib.contextmanager
        def around(group: Group, local: bool, parent: Any) -> Iterator[list[dist.ProcessGroup]]:
            made: list[dist.ProcessGroup] = []
            split_from = self.known[parent].group if parent in self.known else None
            with contextlib.ExitStack() as stack:
                if not self.rebuilding:
                    stack.enter_context(meeting(group, local, split_from))
                    stack.enter_context(self._noting_sockets())
                self._maker = threading.get_ident()
                try:
                    with _local_rank(torch.device(self.spec["device"]).index):
                        yield made
                finally:
                    self._maker = None
                for handle in made:
                    known = Known(group, Channel(group.name), handle, world.backends(handle))
                    self._make_communicator(known, handle)
                    self.known.setdefault(handle, known)
                    on_made(known)

        def connect_gloo(plain: Callable[[], None], ours: Callable[..., None]) -> None:
            if self._maker == threading.get_ident():
                shares = len(self.known) >= (1 if self.rebuilding else OWN_LOOPS)
                # Nothing wakes a thread that is connecting to a dead peer, so another does that.
                connect = partial(ours, waits.until, self._loops if shares else [])
                waits.on_spare_thread(connect, new=True)
            else:
                plain()

        world.forward_methods(self.actual)
        world.on_creation(around, self.fresh_store)
        gloo.on_connect(connect_gloo)

    @contextlib.contextmanager
    def _noting_sockets(self) -> Iterator[None]:
        """The sockets that are opened in here belong to the groups that are made in here."""
        existing, earlier = sockets.open_sockets(), {*self.known}
        try:
            yield
        finally:
            new = sockets.open_sockets() - existing
            for handle in self.known.keys() - earlier:
                self.known[handle].sockets = new

    def _make_communicator(self, known: Known, handle: dist.ProcessGroup) -> None:
        """A queued backend would make it in the first call, and block there for the peers."""
        backend, device = known.backend(self.spec["device"]), torch.device(self.spec["device"])

        def first_call() -> None:
            module = torch.get_device_module(device.type)
            module.set_device(device)
            with tensors.unobserved(), module.stream(idle_stream(module, device)):
                known.backends.append(world.first_call(handle, torch.zeros(1, device=device)))

        if backend and backend.queued and len(known.group.members) > 1:
            kinds = {type(each).__name__ for each in known.backends}
            known.pairs_apart = not (handle.bound_device_id or kinds & {*backend.one_communicator})
            try:
                self.waits.on_spare_thread(first_call, new=True)
            except BaseException:
                self._store_held = True
                raise

    def fresh_store(self) -> dist.Store:
        """Keys that an earlier default group left must not be mistaken for this one's."""
        self.inits += 1
        return dist.PrefixStore(f"{self.epoch}.{self.inits}", self.store)

    def actual(self, handle: dist.ProcessGroup) -> dist.ProcessGroup:
        known = self.known.get(handle)
        return known.actual if known and known.actual else handle

    def describe(self) -> Registry | None:
        """None on a new rank, which has yet to be told of the others' groups."""
        if self.unbuilt:
            return self._before
        alive = [self.known[handle].group for handle in world.registered() if handle in self.known]
        return Registry(alive, world.group_count())

    def sweep(self) -> None:
        """Release the groups that the user destroyed. A default group will be wanted again."""
        alive = {*world.registered()}
        for handle, known in list(self.known.items()):
            if handle not in alive and (alive or known.group.name != world.DEFAULT):
                self.abandoned.append(self.known.pop(handle))
        for known in list(self.abandoned):
            busy = [w for w in list(known.busy) if w and not dispatcher.plain_completed(w)]
            if known.actual and not any(map(dispatcher.future_of, busy)):
                known.remains, known.actual = weakref.ref(known.actual), None
            if known.remains and known.remains() is None:
                self.abandoned.remove(known)
                # A backend's end waits for its threads. One may still be stuck in a reduce_scatter,
                # which is several calls, of which a wait shows only the first to fail.
                freeing = threading.Thread(target=_release, args=(known,), daemon=True)
                freeing.start()
                freeing.join(0 if busy else FREEING_TIMEOUT)

    def abort(self) -> None:
        """End the calls that are under way, as far as each backend allows."""
        connections: dict[int, set[sockets.Socket]] = {}
        for known in list(self.known.values()):
            backend = known.backend(self.spec["device"])
            if backend is None or backend.recovery == "disconnect":
                connections[id(known.sockets)] = known.sockets
            elif backend.recovery == "abort" and not known.aborting:
                # All at once: one abort waits for the kernels of the others, and for other ranks.
                known.aborting = threading.Thread(target=_abort, args=(known,), daemon=True)
                known.aborting.start()
        sockets.disconnect(set().union(*connections.values()), self.spare_ports)

    def connect(self, epoch: int) -> None:
        self.epoch, self.inits = epoch, 0
        slack = _timer_slack() if self.spec["backend"] == "gloo" else contextlib.nullcontext()
        with slack, _local_rank(torch.device(self.spec["device"]).index):
            # With a `device_id`, every rank would have a native part in each later new_group.
            dist.init_process_group(
                self.spec["backend"],
                store=self.fresh_store(),
                rank=self.spec["rank"],
                world_size=self.spec["world_size"],
                timeout=QUEUED_TIMEOUT if BACKENDS[self.spec["backend"]].queued else None,
            )

    def rebuild(self, epoch: int, subgroups: list[Group], count: int) -> None:
        """If it fails or is stopped, the rank has no groups, and it can be tried again."""
        replacing = bool(self.known or self._handles)
        if not self.unbuilt:
            self._before, self.unbuilt = self.describe(), True
            self._handles = {(k.group.name, k.group.members): h for h, k in self.known.items()}
        self._abandon()
        self._await_aborts()
        self.sweep()
        self.rebuilding = True
        try:
            with descriptors.raised_limit():
                self._build(epoch, subgroups)
        except BaseException:
            self._abandon()
            raise
        finally:
            self.rebuilding, self._loops = False, []
        swaps = {
            fresh: self._handles.get((known.group.name, known.group.members), fresh)
            for fresh, known in self.known.items()
        }
        self.known = {swaps[fresh]: known for fresh, known in self.known.items()}
        world.substitute(swaps, count)
        self.unbuilt, self._handles = False, {}
        if replacing:
            world.clear_sharding_cache()
        self.sweep()

    def _abandon(self) -> None:
        self.abort()
        self.abandoned += self.known.values()
        self.known, self._loops = {}, []
        world.forget_all()

    def _await_aborts(self) -> None:
        deadline = time.monotonic() + ABORT_TIMEOUT
        for thread in filter(None, (known.aborting for known in self.abandoned)):
            thread.join(max(deadline - time.monotonic(), 0))
            if thread.is_alive():
                raise DeviceStuckError("abort() did not return")

    def _build(self, epoch: int, subgroups: list[Group]) -> None:
        if self._store_held:
            self.store, self._store_held = self.connect_store(), False
        # A store barrier comes first, so that a rank that dies early leaves no thread connecting.
        key = f"ready/{epoch}"
        self.store.add(key, 1)
        self.waits.until(lambda: self.store.add(key, 0) >= self.spec["world_size"])
        with self._noting_sockets():
            self.connect(epoch)
        # Listing the sockets for each group would take longer than making the group.
        for _, alike in itertools.groupby(subgroups, lambda group: group.backend):
            with self._noting_sockets():
                for group in alike:
                    world.new_group(group)


def _abort(known: Known) -> None:
    # NCCL forbids an abort while another thread is connecting.
    with known.entered, contextlib.suppress(RuntimeError):
        if known.actual:
            known.actual.abort()


def _local_rank(index: int | None) -> AbstractContextManager[object]:
    """torch's rewritten NCCL backend takes LOCAL_RANK for a group's device, not the current one."""
    if index is None:
        return contextlib.nullcontext()
    return mock.patch.dict(os.environ, LOCAL_RANK=str(index))


@contextlib.contextmanager
def _timer_slack() -> Iterator[None]:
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
