"""Makes a batch of the reference run's from those of the ranks."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from rankbook._features.audit.config import Portion, Replacement
from rankbook._features.audit.on_rank import reading
from rankbook._features.audit.records import Log
from rankbook._rank.compat import tensors

_RANDOM_COLLATE = "its collate_fn is random, and the ranks' batches could not be concatenated"


def replace(tensor: torch.Tensor, replacement: Replacement, folder: str) -> None:
    """Give it the ranks' values, if they fit."""
    with tensors.unobserved():
        parts = [
            reading.load(folder, each.digest).tensor_split(each.pieces)[each.piece]
            for each in replacement.portions
        ]
        for values in _arrangements(parts, tensor.shape):
            if values.shape == tensor.shape or (replacement.grows and values.dim() == tensor.dim()):
                tensor.data = values.to(tensor.device, tensor.dtype, copy=True)
                return


def _arrangements(parts: list[torch.Tensor], shape: torch.Size) -> Iterator[torch.Tensor]:
    for dim in range(parts[0].dim()):
        if len({(part.shape[:dim], part.shape[dim + 1 :]) for part in parts}) == 1:
            yield torch.cat(parts, dim)
    if all(torch.equal(part, parts[0]) for part in parts):
        yield parts[0]
    elif (padded := _overlay(parts[0].new_zeros(shape), parts, left=False)) is not None:
        yield padded


def _overlay(whole: torch.Tensor, parts: list[torch.Tensor], left: bool) -> torch.Tensor | None:
    """A copy with the parts' rows written over it, which keeps its padding on that side."""
    fit = (p.dim() == whole.dim() and all(map(int.__le__, p.shape, whole.shape)) for p in parts)
    if not (whole.dim() and all(fit)) or sum(map(len, parts)) != len(whole):
        return None
    whole, start = whole.clone(), 0
    for part in parts:
        ends = (slice(-size, None) if left else slice(size) for size in part.shape[1:])
        whole[(slice(start, start + len(part)), *ends)] = part
        start += len(part)
    return whole


def collate(function: Callable[[Any], Any], portions: list[Portion], folder: str, log: Log) -> Any:
    """The program's own `collate_fn` makes one batch of the ranks' samples."""
    samples, theirs, is_random = [], [], False
    for each in portions:
        own, batch = reading.load(folder, each.digest)
        bounds = (len(own) * piece // each.pieces for piece in (each.piece, each.piece + 1))
        samples += own[slice(*bounds)]
        if batch is not None:
            theirs.append(batch)
            again = function(reading.load(folder, each.digest)[0])
            is_random |= reading.checksum(again) != reading.checksum(batch)
    joined = function(samples)
    shapes = ([t.shape[1:] for t in reading.tensors_in(each, 4)] for each in [joined, *theirs])
    log.ragged |= len({tuple(each) for each in shapes}) > 1
    if not is_random:
        return joined
    try:
        return _with_their_draws(joined, theirs, len(samples), _pads_left(joined, theirs))
    except ValueError:
        log.uncontrolled.setdefault(len(log.steps) - 1, _RANDOM_COLLATE)
        return joined


def _pads_left(joined: Any, theirs: list[Any]) -> bool:
    """What the ranks' batches leave uncovered on the side of the padding is all one value."""
    distinct = {False: 0, True: 0}
    for whole, *parts in zip(
        *(reading.tensors_in(each, 4) for each in [joined, *theirs]), strict=True
    ):
        for left in distinct:
            marks = [torch.ones(part.shape, dtype=torch.bool) for part in parts]
            if (
                covered := _overlay(torch.zeros(whole.shape, dtype=torch.bool), marks, left)
            ) is not None:
                distinct[left] += len(whole.cpu()[~covered].unique())
    return distinct[True] < distinct[False]


def _with_their_draws(joined: Any, theirs: list[Any], rows: int, left: bool) -> Any:
    """The batch keeps the reference's padding, and takes the rest from the ranks' batches."""
    if isinstance(joined, torch.Tensor):
        if (found := _overlay(joined, theirs, left)) is None or len(joined) != rows:
            raise ValueError
        return found
    if isinstance(joined, Mapping):
        copied: Any = copy.copy(joined)
        for key, value in joined.items():
            copied[key] = _with_their_draws(value, [each[key] for each in theirs], rows, left)
        return copied
    if isinstance(joined, list | tuple) and reading.tensors_in(joined):
        items = [_with_their_draws(a, b, rows, left) for a, *b in zip(joined, *theirs, strict=True)]
        return getattr(joined, "_make", type(joined))(items)
    if isinstance(joined, list | tuple | str | None) or all(each == joined for each in theirs):
        return joined
    raise ValueError
