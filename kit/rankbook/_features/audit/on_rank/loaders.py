"""Follows DataLoaders and DistributedSamplers. The reference run gets the ranks' samples."""

import contextlib
import functools
import itertools
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from rankbook._features.audit.config import JoinedPass, RunConfig
from rankbook._features.audit.on_rank import reading
from rankbook._features.audit.on_rank.control import joining
from rankbook._features.audit.on_rank.flow import DataFlow
from rankbook._features.audit.on_rank.samples import Collate
from rankbook._features.audit.records import JOINED, LOADER, Batch, Epoch, LoaderPass, Log
from rankbook._rank import events, stacks
from rankbook._rank.compat import tensors

MAX_PASSES = 400
_RAN_OUT = "the ranks' batches could not be kept that far"


class Loaders:
    def __init__(
        self, log: Log, config: RunConfig | None, flow: DataFlow, weights: Callable[[], int]
    ) -> None:
        self.log, self.config, self.flow, self.weights = log, config, flow, weights
        self.following, self.fetching = True, False
        # The pass that gave the last batch, if no backward pass has come since.
        self.fresh: LoaderPass | None = None
        self.lengths: dict[int, int] = {}
        self.own_length = DataLoader.__len__
        self.folder = ""

    @contextlib.contextmanager
    def watching(self, parent: str) -> Iterator[None]:
        # The user's run goes on without the samples if there is no room for them.
        with contextlib.suppress(OSError):
            self.folder = tempfile.mkdtemp(dir=parent)
        with (
            events.loader_iter.subscribe(self._iterating),
            events.loader_len.subscribe(lambda args, _: functools.partial(self._length, args[0])),
            events.sampler_iter.subscribe(lambda args, _: functools.partial(self._epoch, args[0])),
        ):
            try:
                yield
            finally:
                self.stop()

    def stop(self) -> None:
        self.following = False
        shutil.rmtree(self.folder, ignore_errors=True)

    def _iterating(self, args: Any, _: Any) -> events.OnReturn | None:
        loader, full = args[0], len(self.log.rounds) == MAX_PASSES
        if self.fetching or full or not self.following or torch.utils.data.get_worker_info():
            return None
        function, self.fetching = loader.collate_fn, True
        collate = Collate(function, self.folder)
        if loader.batch_sampler is not None and self.folder:
            loader.collate_fn = collate

        def follow(inner: Any) -> Any:
            self.fetching, loader.collate_fn = False, function
            if inner is events.RAISED:
                return None
            size = None
            with contextlib.suppress(TypeError):
                size = self.own_length(loader)
            place, repeats = stacks.place(sys._getframe()), _may_repeat(loader)
            rows = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
            self.log.rounds.append(LoaderPass(place, size, rows, loader.num_workers, repeats))
            return _Batches(self, loader, inner, collate)

        return follow

    def _length(self, loader: Any, own: Any) -> int | None:
        # A schedule is made from this length before the first batch is joined.
        early = self.config.lengths if self.config and not self.log.updates else {}
        return self.lengths.get(id(loader)) or early.get(own)

    @contextlib.contextmanager
    def unobserved(self) -> Iterator[None]:
        before, self.fetching = self.fetching, True
        try:
            yield
        finally:
            self.fetching = before

    def _epoch(self, sampler: Any, indices: Iterator[int]) -> Iterator[int]:
        order = (id(sampler.dataset), sampler.seed, sampler.epoch) if sampler.shuffle else None
        sizes = len(sampler.dataset), sampler.total_size, len(self.log.updates)
        shard = sampler.rank, sampler.num_replicas
        place = stacks.place(sys._getframe())
        epoch = Epoch(place, order, sampler.epoch, *sizes, sampler.seed, shard)
        if len(self.log.epochs) < MAX_PASSES:
            self.log.epochs.append(epoch)
        yield from indices
        epoch.ended = True

    def used_for(self, use: str) -> None:
        """A forward pass shows what the newest epoch is for."""
        if self.log.epochs and not (epoch := self.log.epochs[-1]).use:
            epoch.use, epoch.order = use, epoch.order and (*epoch.order, self.weights())

    def trained(self) -> None:
        """A batch may reach the model in a way that cannot be followed, as through a tokenizer."""
        if self.fresh and not self.fresh.evaluated:
            self.fresh.trained = True
        self.fresh = None


class _Batches:
    """Stands in for a DataLoader's iterator."""

    def __init__(self, loaders: Loaders, loader: Any, inner: Any, collate: Collate) -> None:
        self._loaders, self._loader, self._inner, self._collate = loaders, loader, inner, collate
        self._pass, config = loaders.log.rounds[-1], loaders.config
        self._joint = config.joints.get(len(loaders.log.rounds) - 1) if config else None
        if self._joint and self._joint.length:
            loaders.lengths[id(loader)] = self._joint.length

    def __iter__(self) -> "_Batches":
        return self

    def __len__(self) -> int:
        return self._joint.length if self._joint and self._joint.length else len(self._inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_inner"), name)

    def __next__(self) -> Any:
        loaders = self._loaders
        if not loaders.following:
            return next(self._inner)
        with loaders.unobserved():
            try:
                batch = self._joined(self._joint) if self._joint else next(self._inner)
            except StopIteration:
                self._pass.ended = True
                raise
            self._note(batch)
        return batch

    def _note(self, batch: Any) -> None:
        loaders, own = self._loaders, self._pass
        loaders.fresh = own
        loaders.log.steps[-1].fetched += 1
        kept = None if self._joint else self._collate.take(batch, own.workers > 0)
        wanted = kept and (own.trained or not own.evaluated)
        digest = loaders.flow.keeper.data(kept.data) if kept and wanted else ""
        own.batches.append(Batch(digest, kept.checksums if kept else ()))
        for tensor in reading.tensors_in(batch, 4):
            loaders.flow.appear(tensor, LOADER, JOINED if self._joint else LOADER, own)

    def _joined(self, joint: JoinedPass) -> Any:
        log, config, count = self._loaders.log, self._loaders.config, len(self._pass.batches)
        assert config
        if count < len(joint.batches):
            return joining.collate(self._collate.function, joint.batches[count], config.folder, log)
        if not joint.ended:
            # A trainer may fetch one batch ahead, which it does not use in this step.
            log.uncontrolled.setdefault(len(log.steps), _RAN_OUT)
            return next(self._inner)
        own = self._pass
        if own.length is None and own.batch_size and not config.noise and not _counted(log):
            # Only a count shows how many samples an iterable dataset has for one process.
            limit = 4 * sum(map(len, joint.batches))
            own.own_samples = own.batch_size * sum(1 for _ in itertools.islice(self._inner, limit))
        raise StopIteration


tensors.hide_from_dynamo(_Batches.__next__)


def _counted(log: Log) -> bool:
    return any(each.own_samples is not None for each in log.rounds)


def _may_repeat(loader: Any) -> bool:
    """Libraries wrap samplers in one another."""
    inner = (getattr(loader, name, None) for name in ("batch_sampler", "sampler"))
    wrapped = (each for each in inner if each is not None and each is not loader)
    return getattr(loader, "replacement", False) is True or any(map(_may_repeat, wrapped))
