"""Follows DataLoaders and DistributedSamplers. The reference gets the ranks' batches, joined."""

import contextlib
import copy
import functools
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from rankbook._core import wire
from rankbook._features.audit.on_rank import reading
from rankbook._features.audit.records import Epoch, JoinedPass, LoaderPass, Log, RunConfig
from rankbook._rank import events, stacks
from rankbook._rank.compat import tensors

# Of one rank's batches, in bytes, and of the passes that are remembered.
MAX_KEPT, MAX_PASSES = 1 << 28, 200


class Loaders:
    def __init__(self, log: Log, config: RunConfig | None, weights: Callable[[], int]) -> None:
        self.log, self.config, self.weights = log, config, weights
        self.recording, self.fetching = True, False
        self.kept = self.updates = 0
        # The rounds that gave a batch since the last backward pass.
        self.fresh: list[LoaderPass] = []
        self.lengths: dict[int, int] = {}
        self.own_length = DataLoader.__len__

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with (
            events.loader_iter.subscribe(self._iterating),
            events.loader_len.subscribe(lambda args, _: functools.partial(self._length, args[0])),
            events.sampler_iter.subscribe(lambda args, _: functools.partial(self._epoch, args[0])),
        ):
            try:
                yield
            finally:
                self.recording = False

    def _iterating(self, args: Any, _: Any) -> events.OnReturn:
        before, self.fetching, loader = self.fetching, True, args[0]

        def follow(inner: Any) -> Any:
            self.fetching = before
            full = len(self.log.rounds) == MAX_PASSES
            if inner is events.RAISED or full or torch.utils.data.get_worker_info():
                return None
            size = None
            with contextlib.suppress(TypeError):
                size = self.own_length(loader)
            self.log.rounds.append(LoaderPass(stacks.place(sys._getframe()), size))
            return _Batches(self, loader, inner, len(self.log.rounds) - 1)

        return follow

    def _length(self, loader: Any, own: Any) -> int | None:
        # A schedule is made from this length before the first batch is joined.
        early = self.config.lengths if self.config and not self.updates else {}
        return self.lengths.get(id(loader)) or early.get(own)

    @contextlib.contextmanager
    def _fetching(self) -> Iterator[None]:
        before, self.fetching = self.fetching, True
        try:
            yield
        finally:
            self.fetching = before

    def _epoch(self, sampler: Any, indices: Iterator[int]) -> Iterator[int]:
        order = (id(sampler.dataset), sampler.seed, sampler.epoch) if sampler.shuffle else None
        place, samples = stacks.place(sys._getframe()), len(sampler.dataset)
        epoch = Epoch(place, order, sampler.epoch, samples, sampler.total_size, self.updates)
        if len(self.log.epochs) < MAX_PASSES:
            self.log.epochs.append(epoch)
        yield from indices
        epoch.ended = True

    def used_for(self, use: str) -> None:
        """A forward pass shows what the newest epoch is for."""
        if self.log.epochs and not (epoch := self.log.epochs[-1]).use:
            epoch.use, epoch.order = use, epoch.order and (*epoch.order, self.weights())

    def trained(self) -> None:
        for each in self.fresh[-1:]:
            each.trained = True
        self.fresh.clear()

    def keep(self, fetched: LoaderPass, batch: Any) -> None:
        self.fresh = [fetched]
        self.log.steps[-1].fetched += 1
        if self.config is None and self.kept < MAX_KEPT:
            # A batch may hold anything, such as an open file.
            with contextlib.suppress(Exception), tensors.plain_functions():
                data = pickle.dumps(wire.dumps(batch), 5)
                self.kept += len(data)
                fetched.batches.append(reading.keep(data))


class _Batches:
    """Stands in for a DataLoader's iterator."""

    def __init__(self, loaders: Loaders, loader: Any, inner: Any, number: int) -> None:
        self._loaders, self._loader, self._inner = loaders, loader, inner
        self._round, self._count = loaders.log.rounds[number], 0
        self._joint: JoinedPass | None = (
            loaders.config.joints.get(number) if loaders.config else None
        )
        self._joining = False

    def __iter__(self) -> "_Batches":
        return self

    def __len__(self) -> int:
        return len(self._inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_inner"), name)

    def __next__(self) -> Any:
        loaders = self._loaders
        try:
            with loaders._fetching():
                batch = self._next()
        except StopIteration:
            self._round.ended = loaders.recording
            raise
        self._count += 1
        if loaders.recording:
            with loaders._fetching():
                loaders.keep(self._round, batch)
        return batch

    def _next(self) -> Any:
        joint, loaders = self._joint, self._loaders
        if not joint or (self._count and not self._joining):
            return next(self._inner)
        if self._count >= len(joint.batches):
            if joint.ended:
                raise StopIteration
            if loaders.recording:
                loaders.log.starved = loaders.log.starved or len(loaders.log.steps)
            return next(self._inner)
        assert loaders.config
        files = [Path(loaders.config.folder, digest) for digest in joint.batches[self._count]]
        parts = [wire.loads(pickle.loads(file.read_bytes())) for file in files]
        if self._joining:
            # It goes on in step, for what comes after the recorded batches.
            for _ in parts:
                next(self._inner, None)
            try:
                return _join(parts, self._loader.batch_size)
            except ValueError:
                loaders.log.starved = loaders.log.starved or len(loaders.log.steps)
                return parts[0]
        own = next(self._inner)
        with contextlib.suppress(ValueError):
            if _size(joined := _join(parts, self._loader.batch_size)) > _size(own):
                self._joining = loaders.log.joined = True
                loaders.lengths[id(self._loader)] = joint.length or 0
                return joined
        return own


tensors.hide_from_dynamo(_Batches.__next__)


def _join(parts: list[Any], batch_size: int | None) -> Any:
    """Raises ValueError for batches that do not fit together, as when padded to other lengths."""
    first = parts[0]
    if isinstance(first, torch.Tensor):
        # A collate function may put time first.
        dims = [dim for dim, size in enumerate(first.shape) if size == batch_size]
        dims = dims or [0] * (first.dim() > 0 and len(first) <= (batch_size or len(first)))
        if (
            not dims
            or len({(p.dim(), p.shape[: dims[0]], p.shape[dims[0] + 1 :]) for p in parts}) > 1
        ):
            raise ValueError
        return torch.cat(parts, 0 if len(first) < (batch_size or 0) else dims[0])
    if isinstance(first, Mapping) and all(part.keys() == first.keys() for part in parts):
        joined: Any = copy.copy(first)
        joined.update({key: _join([part[key] for part in parts], batch_size) for key in first})
        return joined
    if not isinstance(first, list | tuple):
        if first is None:
            return None
        raise ValueError
    if all(isinstance(item, str | int | float) for item in first):
        return type(first)(item for part in parts for item in part)
    items = [_join(list(column), batch_size) for column in zip(*parts, strict=True)]
    return getattr(first, "_make", type(first))(items)


def _size(batch: Any) -> int:
    if isinstance(batch, torch.Tensor):
        return batch.numel()
    items = batch.values() if isinstance(batch, Mapping) else batch
    return sum(map(_size, items)) if isinstance(batch, Mapping | list | tuple) else 1
