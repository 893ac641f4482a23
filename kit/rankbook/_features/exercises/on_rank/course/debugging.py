"""Exercises on ranks that disagree or lag."""

import torch

from rankbook._features.exercises.on_rank.exercise import (
    Exercise,
    count,
)

EXERCISES = {
    "find_the_hang": Exercise(
        lambda rank, p: [
            *([count(1, rank + n) for n in range(k)] for k in (2, 1 + rank % 3)),
            list(torch.rand(4 - rank % 2, 1)),
        ],
        lambda lists, rank: torch.cat([loss for losses in lists for loss in losses]).mean().item(),
        in_place=False,
        returns=float,
        task="Each rank has a loss for each of its batches. Return the mean of all the ranks' "
        "losses, as a float. This version hangs on some inputs.",
        starter="def find_the_hang(losses):\n"
        "    total = 0.0\n"
        "    for loss in losses:\n"
        "        dist.all_reduce(loss)\n"
        "        total += loss.item()\n"
        "    return total / (len(losses) * world_size)",
    ),
    "gather_ragged": Exercise(
        lambda rank, p: [count(2, rank), count(rank + 1, rank), torch.randn(3 * (rank % 2))],
        lambda xs, rank: torch.cat(xs),
        in_place=False,
        task="Return all the ranks' x, joined in rank order. Their lengths may differ.",
        starter="def gather_ragged(x):\n"
        "    parts = [torch.empty_like(x) for _ in range(world_size)]\n"
        "    dist.all_gather(parts, x)\n"
        "    return torch.cat(parts)",
    ),
    "slowest_rank": Exercise(
        lambda rank, p: [torch.rand(1) + (rank == slow) for slow in (p - 1, 0, p // 2)],
        lambda seconds, rank: int(torch.cat(seconds).argmax()),
        in_place=False,
        returns=int,
        task="Each rank has its own step time in a tensor of one element. Return the number of the "
        "slowest rank, as an int, on every rank.",
        starter="def slowest_rank(seconds):\n    return rank",
    ),
}
