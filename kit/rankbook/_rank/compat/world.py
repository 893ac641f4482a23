"""torch's registry of process groups."""

import contextlib
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from rankbook._core.protocol import Group
from rankbook._rank.compat.patches import patch, patched

_c10d: Any = dist.distributed_c10d
_C10D, _GROUP = "torch.distributed.distributed_c10d", "torch.distributed.ProcessGroup"
_BY_GROUP = ("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "pg_to_tag")
_PAST_THE_DISPATCHER = (
    *("_start_coalescing", "_end_coalescing", "_get_backend", "split_group", "shutdown", "abort"),
)
DEFAULT = "default"
Around = Callable[[Group, bool, Any], AbstractContextManager[list[dist.ProcessGroup]]]


def registered() -> list[dist.ProcessGroup]:
    return list(_c10d._world.pg_names)


def group_count() -> int:
    return int(_c10d._world.group_count)


def on_creation(around: Around, store: Callable[[], dist.Store]) -> None:
    """Wrap the making of every group, by whatever public function and however it was imported.

    `around` gets the group, whether the other ranks have no part in it, and the group that it is
    split from, if any. The list that it yields receives the new group. `store` replaces the
    rendezvous of `init_process_group`.
    """
    make = _c10d._new_process_group_helper
    signature = inspect.signature(make)

    def helper(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        group, local = _made_by(given)
        with around(group, local, None) as made:
            result = make(*args, **kwargs)
            if isinstance(result[0], dist.ProcessGroup):
                made.append(result[0])
                _list_members(result[0], group)
                if group.name == DEFAULT and not given.get("device_id"):
                    # The rewritten NCCL backend binds it unasked, and later groups would be split.
                    result[0].bound_device_id = None
        return result

    def rendezvous(url: str, rank: int, size: int, **_: Any) -> Iterator[Any]:
        rank = int(os.environ["RANK"]) if rank < 0 else rank
        yield store(), rank, int(os.environ["WORLD_SIZE"]) if size < 0 else size

    patch(_C10D, "_new_process_group_helper", helper)
    patch(_C10D, "rendezvous", rendezvous)
    _on_split(around)


def overhear_creation(around: Around, joined: Callable[[int, int, dist.Store], None]) -> None:
    """As `on_creation`, but changing nothing. `joined` gets the rank, the size and the store."""
    make = _c10d._new_process_group_helper
    signature = inspect.signature(make)

    def helper(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        # MPI learns its rank only from the group.
        if given["group_size"] < 1:
            return make(*args, **kwargs)
        if not dist.is_initialized():
            joined(given["group_rank"], given["group_size"], given["store"])
        with around(*_made_by(given), None):
            return make(*args, **kwargs)

    patch(_C10D, "_new_process_group_helper", helper)
    _on_split(around)


def on_destruction(leave: Callable[[], None]) -> None:
    """Call `leave` when `destroy_process_group` has begun to shut every group down."""
    group_class: Any = dist.ProcessGroup
    plain = group_class.shutdown

    def shutdown(group: Any) -> Any:
        caller = sys._getframe(1)
        if caller.f_globals is vars(_c10d) and caller.f_locals.get("pg") is dist.group.WORLD:
            leave()
        return plain(group)

    patch(_GROUP, "shutdown", shutdown)


def default_store() -> dist.Store:
    store: dist.Store = _c10d._world.pg_map[dist.group.WORLD][1]
    return store


def _made_by(given: dict[str, Any]) -> tuple[Group, bool]:
    """From the arguments of torch's helper: the group, and whether only its members make it."""
    name, ranks, timeout = given["group_name"], given["global_ranks_in_group"], given.get("timeout")
    group = Group(
        name if dist.is_initialized() else DEFAULT,
        tuple(ranks or range(given["group_size"])),
        str(given["backend"]),
        timeout.total_seconds() if timeout else None,
        given.get("group_desc") or "undefined",
    )
    # Only use_local_synchronization gives a group a hash for its name.
    return group, not name.isdigit()


def _on_split(around: Around) -> None:
    group_class: Any = dist.ProcessGroup
    split = group_class.split_group

    def split_group(parent: Any, ranks: list[int], **options: Any) -> Any:
        members, timeout = dist.get_process_group_ranks(parent), options.get("timeout")
        group = Group(
            options.get("group_name") or "",
            tuple(members[rank] for rank in ranks),
            str(dist.get_backend(parent)),
            timeout.total_seconds() if timeout else None,
            options.get("group_desc") or "undefined",
        )
        with around(group, True, parent) as made:
            result = split(parent, ranks, **options)
            if result is not None and dist.get_rank() in group.members:
                made.append(result)
        return result

    patch(_GROUP, "split_group", split_group)


def _list_members(handle: dist.ProcessGroup, group: Group) -> None:
    """A backend takes an empty list for every rank only in a process's first group. Splitting a
    later default group reads past the end of that list."""
    for backend in backends(handle) if group.name == DEFAULT else ():
        # A backend need not have options.
        with contextlib.suppress(AttributeError, RuntimeError):
            backend.options.global_ranks_in_group = list(group.members)


def on_coalescing(start: Callable[..., None], end: Callable[..., Any]) -> None:
    """`start` gets the group, the device and torch's own start. `end` gets the group, that start,
    and torch's own end."""
    group_class: Any = dist.ProcessGroup
    plain_start, plain_end = group_class._start_coalescing, group_class._end_coalescing

    def starting(group: Any, device: Any) -> None:
        start(group, device, partial(plain_start, group, device))

    def ending(group: Any, device: Any) -> Any:
        return end(group, partial(plain_start, group, device), partial(plain_end, group, device))

    patch(_GROUP, "_start_coalescing", starting)
    patch(_GROUP, "_end_coalescing", ending)


def first_call(group: dist.ProcessGroup, tensor: torch.Tensor) -> Any:
    """An async all_reduce that no hook sees. Its work keeps the tensor alive."""
    backend: Any = group._get_backend(tensor.device)
    return backend.allreduce([tensor])


def forward_methods(actual: Callable[[dist.ProcessGroup], dist.ProcessGroup]) -> None:
    """Send the methods that bypass the dispatcher to the group that stands behind a handle."""

    def forwarded(method: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self, *args, **kwargs: method(actual(self), *args, **kwargs)

    for name in _PAST_THE_DISPATCHER:
        if method := getattr(dist.ProcessGroup, name, None):
            patch(_GROUP, name, forwarded(method))


def forget_all() -> None:
    """What `destroy_process_group` does, less the shutdown that would hang on a pending call."""
    _c10d._update_default_pg(None)
    for table in (*_BY_GROUP, "tags_to_pg", "pg_coalesce_state"):
        getattr(_c10d._world, table).clear()
    _c10d._unregister_all_process_groups()
    _c10d._world.group_count = 0


def new_group(group: Group) -> Any:
    """`dist.new_group`, under the name that the group had."""
    with patched(_C10D, "_process_group_name", lambda *_, **__: group.name):
        return _c10d.new_group(
            list(group.members),
            None if group.timeout is None else timedelta(seconds=group.timeout),
            group.backend,
            group_desc=group.description,
            **({} if list(group.members) == sorted(group.members) else {"sort_ranks": False}),
        )


def substitute(handles: dict[dist.ProcessGroup, dist.ProcessGroup], count: int) -> None:
    """Register the user's old group objects in place of the fresh ones that are its keys."""
    world = _c10d._world
    for name in _BY_GROUP:
        table = getattr(world, name)
        entries = {handles.get(group, group): value for group, value in table.items()}
        table.clear()
        table.update(entries)
    for groups in world.tags_to_pg.values():
        groups[:] = [handles.get(group, group) for group in groups]
    _c10d._update_default_pg(handles.get(world.default_pg, world.default_pg))
    _c10d._unregister_all_process_groups()
    for group, name in world.pg_names.items():
        _c10d._register_process_group(name, group)
        # The fresh groups are bound to no device, and a mesh must not try to split them.
        group.bound_device_id = None
    world.group_count = count


def backends(group: dist.ProcessGroup) -> list[Any]:
    """Python references to a group's backends.

    A gloo backend must lose its last reference in Python, which releases the GIL for the
    destructor: that joins threads which may be waiting for the GIL.
    """
    return [group._get_backend(device) for device in group._device_types]


def clear_sharding_cache() -> None:
    """A replaced rank has an empty cache, and a miss can make collectives that a hit does not."""
    if "torch.distributed.tensor" in sys.modules:
        debug = vars(importlib.import_module("torch.distributed.tensor.debug"))
        # One function in torch 2.13, and one for each of two caches before.
        for name, clear in debug.items():
            if name.startswith("_clear_") and name.endswith("sharding_prop_cache"):
                clear()
