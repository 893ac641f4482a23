"""Exercises on collectives, and on the algorithms behind them."""

import math

import torch
from torch import Tensor

from rankbook._core.records import Call
from rankbook._features.exercises.on_rank.exercise import (
    Exercise,
    all_but,
    any_length,
    count,
    even_lengths,
)


def _any_root(rank: int, p: int) -> list[tuple[Tensor, int]]:
    return [(count(4, rank), 0), (count(3, rank), p - 1), (torch.randn(20, 50), p // 2)]


def _all_sending(xs: list[Tensor], calls: list[Call]) -> str:
    """The finding offers two fixes for this hang, and one of them doubles the steps."""
    if len({call.rank for call in calls if call.end is None}) < len(xs):
        return ""
    return (
        "Swapping send and recv on some ranks would end a hang, but takes twice the steps that "
        "this exercise allows. Start each send with isend, then call recv, and then wait()."
    )


EXERCISES = {
    "average": Exercise(
        any_length,
        lambda xs, rank: sum(xs) / len(xs),
        in_place=False,
        task="Return the mean of all the ranks' x, on every rank.",
        starter="def average(x):\n    return x",
    ),
    "sum_by_parity": Exercise(
        lambda rank, p: any_length(rank, p)[::3],
        lambda xs, rank: sum(xs[rank % 2 :: 2]),
        forbid=all_but("all_reduce", "barrier"),
        max_bytes=lambda xs: xs[0].nbytes,
        max_group_bytes=lambda xs, op, ranks: 0 if len({r % 2 for r in ranks}) > 1 else None,
        in_place=True,
        task="With two groups, sum x in place among the even ranks and among the odd ranks. "
        "Each rank makes one all_reduce, of x alone.",
        starter="def sum_by_parity(x):\n    dist.all_reduce(x)",
    ),
    "broadcast": Exercise(
        _any_root,
        lambda given, rank: given[given[0][1]][0],
        forbid=all_but("send/recv"),
        in_place=True,
        task="Give every rank the x of rank src, in place, with send and recv alone.",
        starter="def broadcast(x, src):\n    ...",
    ),
    "all_reduce": Exercise(
        even_lengths,
        lambda xs, rank: sum(xs),
        forbid=all_but("reduce_scatter", "all_gather"),
        require=["reduce_scatter", "all_gather"],
        max_bytes=lambda xs: xs[0].nbytes + xs[0].nbytes // len(xs),
        max_group_bytes=lambda xs, op, ranks: (
            xs[0].nbytes / len(xs) if op == "all_gather" else None
        ),
        max_calls=2,
        in_place=True,
        task="Sum x over the ranks, in place, with one reduce_scatter and one all_gather. "
        "Its length is a multiple of world_size.",
        starter="def all_reduce(x):\n    ...",
    ),
    "shift": Exercise(
        any_length,
        lambda xs, rank: xs[rank - 1],
        forbid=all_but("send/recv"),
        max_peers=1,
        in_place=False,
        task="Send x to the next rank, the last to the first, and return what the previous sent. "
        "Use send and recv alone, or their async forms.",
        starter="def shift(x):\n"
        "    received = torch.empty_like(x)\n"
        "    dist.send(x, dst=(rank + 1) % world_size)\n"
        "    dist.recv(received, src=(rank - 1) % world_size)\n"
        "    return received",
    ),
    "tree_broadcast": Exercise(
        any_length,
        lambda xs, rank: xs[0],
        forbid=all_but("send/recv"),
        max_steps=lambda xs: (len(xs) - 1).bit_length(),
        in_place=True,
        task="Give every rank the x of rank 0, in place, with send and recv alone, in ⌈log₂p⌉ "
        "steps. In a step, a rank sends one message at most.",
        starter="def tree_broadcast(x):\n"
        "    if rank == 0:\n"
        "        for other in range(1, world_size):\n"
        "            dist.send(x, dst=other)\n"
        "    else:\n"
        "        dist.recv(x, src=0)",
    ),
    "ring": Exercise(
        lambda rank, p: [*even_lengths(rank, p), count(2 * p + 1, rank)],
        lambda xs, rank: sum(xs),
        forbid=all_but("send/recv"),
        max_bytes=lambda xs: 2 * (len(xs) - 1) * math.ceil(len(xs[0]) / len(xs)) * xs[0].itemsize,
        max_steps=lambda xs: 2 * (len(xs) - 1),
        max_peers=1,
        min_bytes=lambda xs: 2 * (len(xs) - 1) * xs[0].nbytes,
        hint=_all_sending,
        in_place=True,
        task="Sum x over the p ranks, in place, with send and recv alone. In each of 2(p − 1) "
        "steps, a rank sends a chunk of 1/p of it, always to the same neighbour.",
        starter="def ring(x):\n    chunks = x.tensor_split(world_size)\n    ...",
    ),
    "sum_in_one_call": Exercise(
        lambda rank, p: [
            [count(2, rank), count(1, rank)],
            [torch.randn(n, 3) for n in (1, 4, 2)],
        ],
        lambda lists, rank: [sum(tensors) for tensors in zip(*lists, strict=True)],
        max_calls=1,
        in_place=True,
        task="Sum each of the tensors over the ranks, in place, with one collective for all.",
        starter="def sum_in_one_call(tensors):\n"
        "    for tensor in tensors:\n"
        "        dist.all_reduce(tensor)",
    ),
}
