"""Ranks stand in a circle, and at every step each passes one chunk to its right."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rankbook.algorithms._peers import Group, exchange, flattened, place


def ring_all_reduce(tensor: Tensor, *, group: Group = None) -> None:
    """Sum `tensor` over p ranks, in place, in 2(p − 1) steps that each move 1/p of it."""
    me, p = place("ring_all_reduce", group)
    with flattened(tensor) as flat:
        chunks = flat.tensor_split(p)
        _add_around(chunks, me, p, group)
        _copy_around(chunks, me, p, group)


def _add_around(chunks: Sequence[Tensor], me: int, p: int, group: Group) -> None:
    """Chunk r sets out from rank r + 1, and has met every rank when it arrives at rank r."""
    for step in range(1, p):
        outgoing, mine = chunks[(me - step) % p], chunks[(me - step - 1) % p]
        incoming = torch.empty_like(mine)
        exchange(outgoing, (me + 1) % p, incoming, (me - 1) % p, group)
        mine += incoming


def _copy_around(chunks: Sequence[Tensor], me: int, p: int, group: Group) -> None:
    """Chunk r sets out from rank r, and each rank passes on what it has just received."""
    for step in range(p - 1):
        outgoing, incoming = chunks[(me - step) % p], chunks[(me - step - 1) % p]
        exchange(outgoing, (me + 1) % p, incoming, (me - 1) % p, group)


def ring_reduce_scatter(tensor: Tensor, *, group: Group = None) -> Tensor:
    """Return, on the r-th of p ranks, `sum.tensor_split(p)[r]`. `tensor` is left as it is."""
    me, p = place("ring_reduce_scatter", group)
    total = torch.atleast_1d(tensor.detach()).clone(memory_format=torch.contiguous_format)
    chunks = torch.tensor_split(total, p)
    _add_around(chunks, me, p, group)
    return chunks[me]


def ring_all_gather(tensor: Tensor, *, group: Group = None) -> Tensor:
    """Return every rank's `tensor`, joined along dim 0 in rank order. Their shapes must agree."""
    me, p = place("ring_all_gather", group)
    mine: Tensor = torch.atleast_1d(tensor.detach())
    joined = mine.new_zeros(p * len(mine), *mine.shape[1:])
    chunks = joined.tensor_split(p)
    chunks[me].copy_(mine)
    _copy_around(chunks, me, p, group)
    return joined
