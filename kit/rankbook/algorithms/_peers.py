"""What the algorithms share: a rank's place in its group, one exchange, and a flat buffer."""

import contextlib
from collections.abc import Iterator

import torch.distributed as dist
from torch import Tensor

Group = dist.ProcessGroup | None


def place(name: str, group: Group) -> tuple[int, int]:
    """This rank's number within the group, and the group's size."""
    if dist.get_rank(group) < 0:
        raise ValueError(
            f"Rank {dist.get_rank()} called {name} on a group that it is not in. "
            "Call it on the group's members only."
        )
    return dist.get_rank(group), dist.get_world_size(group)


def exchange(outgoing: Tensor, dst: int, incoming: Tensor, src: int, group: Group) -> None:
    """Send and receive at once: if every rank sent first, each would wait for the next."""
    send = dist.P2POp(dist.isend, outgoing, group=group, group_peer=dst)
    recv = dist.P2POp(dist.irecv, incoming, group=group, group_peer=src)
    for work in dist.batch_isend_irecv([send, recv]):
        work.wait()


@contextlib.contextmanager
def flattened(tensor: Tensor) -> Iterator[Tensor]:
    """The tensor's elements in one contiguous row, which is what a message can carry."""
    flat = tensor.detach().contiguous().view(-1)
    yield flat
    if not tensor.is_contiguous():
        tensor.detach().copy_(flat.view_as(tensor))
