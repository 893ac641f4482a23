"""Follows data from where it first appears to where it enters a model or a loss.

A tensor's *sources* are the earliest tensors with the same rows that it was computed from. The
reference run is given the ranks' sources, so that its own code still derives everything else.
"""

import sys
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from rankbook._features.audit.config import RunConfig
from rankbook._features.audit.on_rank import reading
from rankbook._features.audit.on_rank.control import joining
from rankbook._features.audit.records import (
    DRAW,
    FACTORY,
    OTHER,
    DataSite,
    Datum,
    LoaderPass,
    Log,
    Stream,
)
from rankbook._rank import stacks
from rankbook._rank.compat import tensors

MAX_SOURCES = 16
_FACTORIES = {"arange", "zeros", "ones", "full", "eye", "empty", "linspace"}
_BUILDERS = {"stack", "vstack", "pad_sequence", "index_select", "embedding", "take"}
# These change the first dimension, and still go over the same rows.
_SAME_ROWS = {"transpose", "permute", "t", "movedim", "swapaxes", "unsqueeze", "nonzero"}
_SAME_ROWS |= {"sum", "mean", "std", "var", "max", "min", "amax", "amin", "norm", "bincount"}
_SAME_ROWS |= {"masked_select", "unique", "std_mean", "var_mean", "median", "any", "all"}
_SHAPE_ONLY = ("_like", "_as")


@dataclass(eq=False)
class Source:
    site: DataSite
    kind: str
    values: torch.Tensor
    loader: LoaderPass | None = None
    # Whether it has been used with gradients, and without.
    used: set[bool] = field(default_factory=set)


class Flow(NamedTuple):
    sources: tuple[Source, ...] = ()
    # A model or another rank had a part in it, so it is no data.
    computed: bool = False


_COMPUTED = Flow((), True)


class DataFlow:
    def __init__(self, log: Log, config: RunConfig | None, keeper: reading.Keeper) -> None:
        self.log, self.config, self.keeper = log, config, keeper
        self.flows: Any = WeakIdKeyDictionary()
        self.received: Any = WeakIdKeyDictionary()
        self.appeared: Counter[tuple[object, str]] = Counter()

    def appear(self, tensor: torch.Tensor, name: str, kind: str, loader: Any = None) -> Flow:
        if not (_is_plain(tensor) and tensor.dim()):
            return Flow()
        place = stacks.place(sys._getframe())
        site = DataSite(place, name, self.appeared[place, name])
        self.appeared[place, name] += 1
        if self.config and (replacement := self.config.sources.get(site)):
            joining.replace(tensor, replacement, self.config.folder)
        flow = self.flows[tensor] = Flow((Source(site, kind, tensor.detach(), loader),))
        return flow

    def of(self, tensor: torch.Tensor) -> Flow:
        """A tensor that no operator was seen to make appears now."""
        if reading.is_dtensor(tensor) and not tensor.requires_grad:
            return self.flows.get(tensors.local_part(tensor)) or Flow()
        if not _is_plain(tensor):
            return _COMPUTED
        if self.received and tensor.untyped_storage() in self.received:
            return _COMPUTED
        return self.flows.get(tensor) or self.appear(tensor, "", OTHER)

    def receive(self, given: list[torch.Tensor], found: list[torch.Tensor]) -> None:
        """A call fills these from other ranks' tensors."""
        own = [self.flows[t].sources for t in given if t in self.flows]
        kept = [s for sources in own for s in sources if not any(_is(s, t) for t in found)]
        for tensor in filter(_is_plain, found):
            self.flows[tensor] = Flow(tuple(kept), True)
            if not kept:
                self.received[tensor.untyped_storage()] = True

    def follow(self, name: str, given: list[torch.Tensor], made: list[torch.Tensor]) -> None:
        """An operator has run outside the model."""
        if name.endswith(_SHAPE_ONLY) or name.startswith("new_"):
            given = given[:1] if name.endswith("_as") else []
            name = name if given else "empty"
        flows = [self.of(tensor) for tensor in given]
        sources = tuple(dict.fromkeys(s for flow in flows for s in flow.sources))
        computed = any(flow.computed for flow in flows)
        for tensor in filter(_is_plain, made):
            if computed:
                self.flows[tensor] = Flow(sources[:MAX_SOURCES], True)
            elif any(tensor is each for each in given) and len(given) == 1:
                continue
            elif _derives(name, tensor, given, sources):
                self.flows[tensor] = Flow(sources[:MAX_SOURCES])
            else:
                self.appear(tensor, name, FACTORY if name in _FACTORIES else OTHER)

    def returned(self, given: list[torch.Tensor], made: list[torch.Tensor]) -> None:
        """A model has made these. Without gradients, they may yet feed one that is trained."""
        flows = (self.flows.get(tensor, _COMPUTED) for tensor in given if _is_plain(tensor))
        sources = tuple(dict.fromkeys(s for flow in flows for s in flow.sources))
        for tensor in filter(_is_plain, made):
            if not any(tensor is each for each in given):
                self.flows[tensor] = Flow(sources[:MAX_SOURCES], True)

    def drawn(self, name: str, tensor: Any) -> None:
        if isinstance(tensor, torch.Tensor):
            self.appear(tensor, name, DRAW)

    def use(self, name: str, given: list[torch.Tensor], training: bool) -> list[torch.Tensor]:
        """These are about to enter a model or a loss. Returns those that are data."""
        line, data = stacks.place(sys._getframe())[1], []
        # Evaluation data is given to the reference only for a program that trains nothing.
        keep = training or not self.log.updates
        for position, tensor in enumerate(given):
            flow, stream = self.of(tensor), Stream(training, line, name, position, -1)
            for number, source in enumerate(flow.sources):
                if source.loader:
                    source.loader.trained |= training
                    source.loader.evaluated |= not training
                if keep and training not in source.used:
                    source.used.add(training)
                    self._note(stream._replace(source=number), source)
            if not flow.computed and tensor.dim():
                data.append(tensor)
                if keep and _is_plain(tensor):
                    self._argument(stream, tensor)
        return data

    def _argument(self, stream: Stream, tensor: torch.Tensor) -> None:
        earlier = len(self.log.steps[-1].data.get(stream, ()))
        key = len(self.log.steps) - 1, stream
        if self.config and (found := self.config.arguments.get(key, [])[earlier:]):
            joining.replace(tensor, found[0], self.config.folder)
        self._note(stream, Source(DataSite(("", 0), "", 0), OTHER, tensor))

    def _note(self, stream: Stream, source: Source) -> None:
        values = source.values
        digest = self.keeper.tensor(values, stream.training)
        datum = Datum(source.site, source.kind, tuple(values.shape), str(values.dtype), digest)
        self.log.steps[-1].data.setdefault(stream, []).append(datum)


def _is_plain(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) is torch.Tensor
        and tensors.is_leaf(tensor)
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and tensors.has_storage(tensor)
    )


def _is(source: Source, tensor: torch.Tensor) -> bool:
    return tensors.storage_address(source.values) == tensors.storage_address(tensor)


def _derives(
    name: str, made: torch.Tensor, given: list[torch.Tensor], sources: tuple[Source, ...]
) -> bool:
    """Whether it follows from all rows of its sources, and is no selection or new batch."""
    if not made.dim():
        return True
    rows = {len(source.values) for source in sources}
    indices = given[1:] if name == "__getitem__" else []
    if len(rows) != 1 or name in _BUILDERS or any(t.dtype != torch.bool for t in indices):
        return False
    if name in _SAME_ROWS or indices:
        return True
    own = len(given[0]) if given[0].dim() else 0
    if name in ("__getitem__", "unbind", "select") and made.dim() < given[0].dim():
        # Either one column of every row, or one row. A column is not contiguous.
        return len(made) == own and not made.is_contiguous()
    return len(made) == own or (len(made) > own and len(made) % (rows.pop() or 1) == 0)
