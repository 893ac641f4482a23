"""Exercises on data parallelism and sharding."""

from typing import Any

import torch
from torch import Tensor, nn

from rankbook._features.exercises.on_rank.exercise import (
    Exercise,
    all_but,
    count,
    even_lengths,
)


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
    xs = [count(batch * inputs, 0).view(batch, inputs) % 5 + 1 for batch, inputs, _ in sizes]
    return list(zip(xs, shards, strict=True))


EXERCISES = {
    "ddp_step": Exercise(
        _models,
        _one_process_step,
        forbid=all_but("all_reduce"),
        in_place=True,
        task="Each rank has the same model and a batch of its own. Take the step that one process "
        "would take on all the batches together, with no collective but all_reduce.",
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
        in_place=False,
        task="Every rank has the same x, and rank r has the r-th block of rows of a weight. Return "
        "x @ weight.T on every rank. A rank sends its own output once, and no weights.",
        starter="def column_parallel_linear(x, shard):\n    return x @ shard.T",
    ),
    "gradient_shard": Exercise(
        even_lengths,
        lambda xs, rank: torch.stack(xs).mean(0).chunk(len(xs))[rank],
        forbid=all_but("reduce_scatter"),
        max_bytes=lambda xs: xs[0].nbytes,
        in_place=False,
        task="Return, on rank r, chunk r of the ranks' mean gradient. No rank may hold the whole "
        "mean, so use one reduce_scatter and nothing else.",
        starter="def gradient_shard(grad):\n"
        "    dist.all_reduce(grad)\n"
        "    return grad.chunk(world_size)[rank] / world_size",
    ),
}
