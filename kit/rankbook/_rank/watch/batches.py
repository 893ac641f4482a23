"""Catches what reaches a queued backend without the dispatcher: batches and some direct calls."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from rankbook._rank.compat import world
from rankbook._rank.compat.patches import patch
from rankbook._rank.recovery.groups import Known
from rankbook._rank.watch.queued_calls import Deferred
from rankbook._rank.watch.recorder import batch_key

if TYPE_CHECKING:
    from rankbook._rank.watch.watcher import Watcher


def install(watcher: "Watcher") -> None:
    def start(group: dist.ProcessGroup, device: torch.device, plain: Callable[[], None]) -> None:
        known = watcher.watched(group)
        if known and (backend := known.backend(torch.device(device).type)) and backend.queued:
            watcher.batches[batch_key(group)] = []
        else:
            plain()

    def end(group: dist.ProcessGroup, start: Callable[[], None], plain: Callable[[], Any]) -> Any:
        def launch(batch: Sequence[Deferred]) -> Any:
            start()
            try:
                for deferred in batch:
                    watcher.forward(*deferred)
            except BaseException:
                # Those after it have taken their sequence numbers, and will never be made.
                watcher.broken = True
                plain()
                raise
            return plain()

        is_open = batch_key(group) in watcher.batches
        return watcher.on_stream.close_batch(group, launch) if is_open else plain()

    world.on_coalescing(start, end)


def watch_backend(watcher: "Watcher", known: Known) -> None:
    """Send the methods that the backend's own package calls directly through the dispatcher."""
    row = known.backend(watcher.groups.spec["device"])
    for backend in known.backends:
        for name in row.called_directly if row else ():
            plain = getattr(type(backend), name, None)
            if plain and plain.__module__ != __name__:
                patch("backend", name, _rerouted(watcher, name, plain), type(backend))


def _rerouted(watcher: "Watcher", name: str, plain: Callable[..., Any]) -> Callable[..., Any]:
    def method(backend: Any, *args: Any, **kwargs: Any) -> Any:
        owners = (g for g, known in list(watcher.groups.known.items()) if backend in known.backends)
        group: Any = next(owners, None)
        if not (known := watcher.watched(group)):
            return plain(backend, *args, **kwargs)
        if name != "batch_isend_irecv":
            return getattr(group, name)(*args, **kwargs)

        def launch(batch: Sequence[Deferred]) -> Any:
            rows = [
                (f"i{f.call.op}", [*f.inputs, *f.outputs][0], members.index(f.call.peer))
                for _, f, _ in batch
            ]
            return plain(backend, *map(list, zip(*rows, strict=True)))

        members: Sequence[int | None] = known.group.members
        watcher.batches[batch_key(group)] = []
        for op, tensor, peer in zip(*args, strict=True):
            getattr(group, op.removeprefix("i"))([tensor], peer, 0)
        return watcher.on_stream.close_batch(group, launch)

    return method
