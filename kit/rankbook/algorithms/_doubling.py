"""Ranks pair off anew at every step: a rank's partner differs from it in one bit."""

import torch
from torch import Tensor

from rankbook.algorithms._peers import Group, exchange, flattened, place


def recursive_doubling_all_reduce(tensor: Tensor, *, group: Group = None) -> None:
    """Sum `tensor` over p = 2ᵏ ranks, in place, in k steps that each move all of it."""
    partners = _partners("recursive_doubling_all_reduce", group)
    with flattened(tensor) as flat:
        for partner in partners:
            incoming = torch.empty_like(flat)
            exchange(flat, partner, incoming, partner, group)
            flat.add_(incoming)


def halving_doubling_all_reduce(tensor: Tensor, *, group: Group = None) -> None:
    """Sum `tensor` over p = 2ᵏ ranks, in place, in 2k steps whose messages halve, then double."""
    me, _ = place("halving_doubling_all_reduce", group)
    partners = _partners("halving_doubling_all_reduce", group)
    with flattened(tensor) as flat:
        kept, trades = flat, []
        for partner in reversed(partners):
            low, high = kept.tensor_split(2)
            kept, given = (low, high) if me < partner else (high, low)
            incoming = torch.empty_like(kept)
            exchange(given, partner, incoming, partner, group)
            kept += incoming
            trades.append((partner, kept, given))
        # Each rank now has 1/p of the total. The same trades, undone in turn, spread it.
        for partner, kept, given in reversed(trades):
            exchange(kept, partner, given, partner, group)


def _partners(name: str, group: Group) -> list[int]:
    """The ranks 1, 2, 4, … away from this one."""
    me, p = place(name, group)
    if p.bit_count() != 1:
        fewer = 2 ** (p.bit_length() - 1)
        raise ValueError(
            f"{name} needs a power of two of ranks, but the group has {p}. "
            f"Try {fewer} or {2 * fewer} ranks, or ring_all_reduce or tree_all_reduce."
        )
    return [me ^ 2**level for level in range(p.bit_length() - 1)]
