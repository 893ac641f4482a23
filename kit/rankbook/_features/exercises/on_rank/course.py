"""The course's exercises. Each has a function of its name in `rankbook.algorithms.solutions`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rankbook._core.ops import OPS

Limit = float | Callable[[list[Any]], float] | None


class Exercise(NamedTuple):
    inputs: Callable[[int, int], Any]
    expected: Callable[[list[Any], int], Any]
    forbid: Sequence[str] = ()
    max_bytes: Limit = None
    max_calls: Limit = None
    task: str = ""
    starter: str = ""


def _all_but(*allowed: str) -> list[str]:
    return [name for name in OPS if name not in allowed]


def _count(n: int, rank: int) -> Tensor:
    return torch.arange(n, dtype=torch.float32) + 10 * rank


def _any_length(rank: int, p: int) -> list[Tensor]:
    return [_count(4, rank), _count(7, rank), _count(1, rank), torch.randn(1000)]


def _even_lengths(rank: int, p: int) -> list[Tensor]:
    return [_count(p, rank), _count(2 * p, rank), torch.randn(250 * p)]


def _any_root(rank: int, p: int) -> list[tuple[Tensor, int]]:
    return [(_count(4, rank), 0), (_count(3, rank), p - 1), (torch.randn(20, 50), p // 2)]


def _models(rank: int, p: int) -> list[tuple[nn.Module, Tensor, Tensor]]:
    batches = [(torch.randn(4, n), torch.randn(4, 1)) for n in (2, 3)]
    torch.default_generator.manual_seed(0)
    models = [nn.Linear(2, 1), nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))]
    return [(model, *batch) for model, batch in zip(models, batches, strict=True)]


def _one_process_step(given: list[Any], rank: int) -> list[Tensor]:
    models, xs, ys = zip(*given, strict=True)
    nn.functional.mse_loss(models[0](torch.cat(xs)), torch.cat(ys)).backward()
    return [(weight - 0.1 * weight.grad).detach() for weight in models[0].parameters()]


def _layers(rank: int, p: int) -> list[tuple[Tensor, Tensor]]:
    sizes = [(1, 2, 1), (3, 4, 2), (16, 32, 8)]
    shards = [torch.randint(-3, 4, (outputs, inputs)).float() for _, inputs, outputs in sizes]
    xs = [_count(batch * inputs, 0).view(batch, inputs) % 5 + 1 for batch, inputs, _ in sizes]
    return list(zip(xs, shards, strict=True))


EXERCISES = {
    "average": Exercise(
        _any_length,
        lambda xs, rank: sum(xs) / len(xs),
        task="Return the mean of all the ranks' x, on every rank.",
        starter="def average(x):\n    return x",
    ),
    "sum_by_parity": Exercise(
        lambda rank, p: _any_length(rank, p)[:2],
        lambda xs, rank: sum(xs[rank % 2 :: 2]),
        forbid=_all_but("all_reduce", "barrier"),
        task="With two groups, sum x in place among the even ranks and among the odd ranks.",
        starter="def sum_by_parity(x):\n    dist.all_reduce(x)",
    ),
    "broadcast": Exercise(
        _any_root,
        lambda given, rank: given[given[0][1]][0],
        forbid=_all_but("send/recv"),
        task="Give every rank the x of rank src, in place, with send and recv alone.",
        starter="def broadcast(x, src):\n    ...",
    ),
    "all_reduce": Exercise(
        _even_lengths,
        lambda xs, rank: sum(xs),
        forbid=_all_but("reduce_scatter", "all_gather"),
        max_bytes=lambda xs: xs[0].nbytes + xs[0].nbytes // len(xs),
        task="Sum x over the ranks, in place, with one reduce_scatter and one all_gather. "
        "Its length is a multiple of world_size.",
        starter="def all_reduce(x):\n    ...",
    ),
    "shift": Exercise(
        _any_length,
        lambda xs, rank: xs[rank - 1],
        forbid=_all_but("send/recv"),
        task="Send x to the next rank, the last to the first, and return what the previous sent.",
        starter="def shift(x):\n"
        "    received = torch.empty_like(x)\n"
        "    dist.send(x, dst=(rank + 1) % world_size)\n"
        "    dist.recv(received, src=(rank - 1) % world_size)\n"
        "    return received",
    ),
    "tree_broadcast": Exercise(
        _any_length,
        lambda xs, rank: xs[0],
        forbid=_all_but("send/recv"),
        max_bytes=lambda xs: xs[0].nbytes * (len(xs) - 1).bit_length(),
        task="Give every rank the x of rank 0, in place, with send and recv alone. "
        "No rank may send it more than ⌈log₂p⌉ times.",
        starter="def tree_broadcast(x):\n"
        "    if rank == 0:\n"
        "        for other in range(1, world_size):\n"
        "            dist.send(x, dst=other)\n"
        "    else:\n"
        "        dist.recv(x, src=0)",
    ),
    "ring": Exercise(
        lambda rank, p: [*_even_lengths(rank, p), _count(2 * p + 1, rank)],
        lambda xs, rank: sum(xs),
        forbid=_all_but("send/recv"),
        max_bytes=lambda xs: 2 * (len(xs) - 1) * math.ceil(len(xs[0]) / len(xs)) * xs[0].itemsize,
        task="Sum x over the p ranks, in place, with send and recv alone. "
        "No rank may send more than 2(p − 1) chunks of 1/p of it.",
        starter="def ring(x):\n    chunks = x.tensor_split(world_size)\n    ...",
    ),
    "sum_in_one_call": Exercise(
        lambda rank, p: [
            [_count(2, rank), _count(1, rank)],
            [torch.randn(n, 3) for n in (1, 4, 2)],
        ],
        lambda lists, rank: [sum(tensors) for tensors in zip(*lists, strict=True)],
        max_calls=1,
        task="Sum each of the tensors over the ranks, in place, with one collective for all.",
        starter="def sum_in_one_call(tensors):\n"
        "    for tensor in tensors:\n"
        "        dist.all_reduce(tensor)",
    ),
    "ddp_step": Exercise(
        _models,
        _one_process_step,
        forbid=_all_but("all_reduce"),
        task="Each rank has the same model and a batch of its own. Take the step that one process "
        "would take on all the batches together.",
        starter="def ddp_step(model, x, y):\n"
        "    torch.nn.functional.mse_loss(model(x), y).backward()\n"
        "    with torch.no_grad():\n"
        "        for weight in model.parameters():\n"
        "            weight -= 0.1 * weight.grad",
    ),
    "column_parallel_linear": Exercise(
        _layers,
        lambda given, rank: given[0][0] @ torch.cat([shard for _, shard in given]).T,
        max_bytes=lambda given: len(given[0][0]) * len(given[0][1]) * given[0][0].itemsize,
        task="Every rank has the same x, and rank r has the r-th block of rows of a weight. Return "
        "x @ weight.T on every rank. Send outputs, not weights.",
        starter="def column_parallel_linear(x, shard):\n    return x @ shard.T",
    ),
    "gradient_shard": Exercise(
        _even_lengths,
        lambda xs, rank: torch.stack(xs).mean(0).chunk(len(xs))[rank],
        forbid=_all_but("reduce_scatter"),
        task="Return, on rank r, chunk r of the ranks' mean gradient, without any rank holding "
        "the whole mean.",
        starter="def gradient_shard(grad):\n"
        "    dist.all_reduce(grad)\n"
        "    return grad.chunk(world_size)[rank] / world_size",
    ),
    "find_the_hang": Exercise(
        lambda rank, p: [[_count(1, rank + n) for n in range(k)] for k in (2, 1 + rank % 3)],
        lambda lists, rank: torch.cat([loss for losses in lists for loss in losses]).mean().item(),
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
        lambda rank, p: [_count(2, rank), _count(rank + 1, rank), _count(3 * (rank % 2), rank)],
        lambda xs, rank: torch.cat(xs),
        task="Return all the ranks' x, joined in rank order. Their lengths may differ.",
        starter="def gather_ragged(x):\n"
        "    parts = [torch.empty_like(x) for _ in range(world_size)]\n"
        "    dist.all_gather(parts, x)\n"
        "    return torch.cat(parts)",
    ),
    "slowest_rank": Exercise(
        lambda rank, p: [torch.rand(1) + (rank == slow) for slow in (p - 1, 0, p // 2)],
        lambda seconds, rank: int(torch.cat(seconds).argmax()),
        task="Each rank has its own step time in a tensor of one element. Return the number of the "
        "slowest rank, as an int, on every rank.",
        starter="def slowest_rank(seconds):\n    return rank",
    ),
}
