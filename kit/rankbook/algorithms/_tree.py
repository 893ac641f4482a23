"""The binomial tree: partial sums flow up to the first rank, and the total flows back down."""

import torch
import torch.distributed as dist
from torch import Tensor

from rankbook.algorithms._peers import Group, flattened, place


def tree_all_reduce(tensor: Tensor, *, group: Group = None) -> None:
    """Sum `tensor` over p ranks, in place, in 2⌈log₂p⌉ steps at most that each move all of it."""
    me, p = place("tree_all_reduce", group)
    distances = [2**level for level in range((p - 1).bit_length())]
    # Clearing a rank's lowest set bit gives its parent: 7 → 6 → 4 → 0.
    parent = me & (me - 1)
    children = [me + d for d in distances if me % (2 * d) == 0 and me + d < p]
    with flattened(tensor) as flat:
        for child in children:
            incoming = torch.empty_like(flat)
            dist.recv(incoming, group=group, group_src=child)
            flat.add_(incoming)
        if me != 0:
            dist.send(flat, group=group, group_dst=parent)
            dist.recv(flat, group=group, group_src=parent)
        # The farthest child first: it has the most ranks below it still to tell.
        for child in reversed(children):
            dist.send(flat, group=group, group_dst=child)
