"""torch's registry of process groups."""

import importlib
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any
from unittest import mock

import torch.distributed as dist

from rankbook._protocol import Group

_c10d: Any = dist.distributed_c10d
_BY_GROUP = ("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "pg_to_tag")
DEFAULT = "default"


def registered() -> list[dist.ProcessGroup]:
    return list(_c10d._world.pg_names)


def group_count() -> int:
    return int(_c10d._world.group_count)


def on_creation(
    around: Callable[[Group, bool], AbstractContextManager[list[dist.ProcessGroup]]],
    store: Callable[[], dist.Store],
) -> None:
    """Wrap the making of every group, by whatever public function and however it was imported.

    `around` gets the group and whether only its members take part. The list that it yields
    receives the new group. `store` replaces the rendezvous of `init_process_group`.
    """
    make = _c10d._new_process_group_helper
    signature = inspect.signature(make)

    def helper(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        name, ranks = given["group_name"], given["global_ranks_in_group"]
        timeout = given.get("timeout")
        group = Group(
            name if dist.is_initialized() else DEFAULT,
            tuple(ranks or range(given["group_size"])),
            str(given["backend"]),
            timeout.total_seconds() if timeout else None,
            given.get("group_desc") or "undefined",
        )
        # Only use_local_synchronization gives a group a hash for its name.
        with around(group, not name.isdigit()) as made:
            result = make(*args, **kwargs)
            if isinstance(result[0], dist.ProcessGroup):
                made.append(result[0])
        return result

    def rendezvous(url: str, rank: int, size: int, **_: Any) -> Iterator[Any]:
        rank = int(os.environ["RANK"]) if rank < 0 else rank
        yield store(), rank, int(os.environ["WORLD_SIZE"]) if size < 0 else size

    _c10d._new_process_group_helper, _c10d.rendezvous = helper, rendezvous


def forward_methods(actual: Callable[[dist.ProcessGroup], dist.ProcessGroup]) -> None:
    """Send the methods that bypass the dispatcher to the group that stands behind a handle."""

    def forwarded(method: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self, *args, **kwargs: method(actual(self), *args, **kwargs)

    for name in ("_start_coalescing", "_end_coalescing", "_get_backend", "split_group"):
        if method := getattr(dist.ProcessGroup, name, None):
            setattr(dist.ProcessGroup, name, forwarded(method))


def forget_all() -> None:
    """What `destroy_process_group` does, less the shutdown that would hang on a pending call."""
    _c10d._update_default_pg(None)
    for table in (*_BY_GROUP, "tags_to_pg", "pg_coalesce_state"):
        getattr(_c10d._world, table).clear()
    _c10d._unregister_all_process_groups()
    _c10d._world.group_count = 0


def new_group(group: Group) -> Any:
    """`dist.new_group`, under the name that the group had."""
    with mock.patch.object(_c10d, "_process_group_name", return_value=group.name):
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
    world.group_count = count


def backends(group: dist.ProcessGroup) -> list[Any]:
    """Python references to a group's backends.

    A gloo backend must lose its last reference in Python, which releases the GIL for the
    destructor: that joins threads which may be waiting for the GIL.
    """
    return [group._get_backend(device) for device in group._device_types]


def abort(group: dist.ProcessGroup) -> None:
    group.abort()


def clear_sharding_cache() -> None:
    """A replaced rank has an empty cache, and a miss can make collectives that a hit does not."""
    if "torch.distributed.tensor" in sys.modules:
        debug = vars(importlib.import_module("torch.distributed.tensor.debug"))
        # One function in torch 2.13, and one for each of two caches before.
        for name, clear in debug.items():
            if name.startswith("_clear_") and name.endswith("sharding_prop_cache"):
                clear()
