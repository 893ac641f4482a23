"""Exercises on the layouts of large models, and on keeping a long job's ranks together."""

import math
from typing import Any

import torch
from torch import Tensor

from rankbook._core.records import Call
from rankbook._features.exercises.on_rank.exercise import Exercise, all_but, count

Arguments = list[tuple[Any, ...]]
# Wide layers and few tokens, so that no answer can send a weight within its limit.
WIDTH = 32


def _weight(rows: int = WIDTH, columns: int = WIDTH) -> Tensor:
    return torch.randn(rows, columns) / math.sqrt(WIDTH)


def _mlps(rank: int, p: int) -> Arguments:
    sizes = (1, 16), (3, 24)
    return [(torch.randn(n, WIDTH), _weight(rows=h), _weight(columns=h)) for n, h in sizes]


def _whole_mlp(given: Arguments, rank: int) -> Tensor:
    xs, ups, downs = zip(*given, strict=True)
    return torch.relu(xs[rank] @ torch.cat(ups).T) @ torch.cat(downs, dim=1).T


def _stages(rank: int, p: int) -> Arguments:
    return [(_weight(), torch.randn(n, WIDTH) * (rank == 0)) for n in (1, 4)]


def _stage_gradient(given: Arguments, rank: int) -> Tensor:
    x, own = given[0][1], given[rank][0].requires_grad_()
    for weight, _ in given:
        x = torch.tanh(x @ weight)
    grad: Tensor = torch.autograd.grad(x.sum(), own)[0]
    return grad


def _routes(rank: int, p: int) -> Arguments:
    """Evenly, then at random, and then with one expert that every token wants."""
    choices = torch.arange(p).flip(0), torch.randint(p, (5 + rank,)), torch.full((3,), p - 1)
    return [(torch.randn(len(choice), WIDTH), choice, _weight()) for choice in choices]


def _experts_answers(given: Arguments, rank: int) -> Tensor:
    tokens, choice, _ = given[rank]
    return torch.stack([token @ given[n][2] for token, n in zip(tokens, choice, strict=True)])


def _once_each_way(given: Arguments) -> int:
    """With 8 bytes of bookkeeping for each token, and 16 for each rank."""
    asked = torch.cat([choice for _, choice, _ in given]).bincount(minlength=len(given))
    most = max(len(own[0]) + n for own, n in zip(given, asked.tolist(), strict=True))
    return int(most * (4 * WIDTH + 8) + 16 * len(given))


def _sequences(rank: int, p: int) -> Arguments:
    """The last has scores whose exponentials overflow. They are whole, and so exact."""
    q, k = (4 * torch.randint(-2, 3, (4, 8)).float() for _ in range(2))
    return [*(tuple(torch.randn(3, n, 8)) for n in (2, 5)), (q, k, torch.randn(4, 8))]


def _whole_attention(given: Arguments, rank: int) -> Tensor:
    queries, keys, values = zip(*given, strict=True)
    attended: Tensor = (queries[rank] @ torch.cat(keys).T).softmax(1) @ torch.cat(values)
    return attended


def _machines(rank: int, p: int) -> Arguments:
    sizes = [*(n for n in range(2, p) if p % n == 0), p]
    return [(count(3 * n, rank), n) for n in sizes] + [(torch.randn(50 * p), sizes[0])]


def _hybrid_shard(given: Arguments, rank: int) -> Tensor:
    mean, per_machine = torch.stack([grad for grad, _ in given]).mean(0), int(given[0][1])
    return mean.chunk(per_machine)[rank % per_machine]


def _one_chunk_between_machines(given: Arguments, op: str, ranks: tuple[int, ...]) -> float | None:
    """Inside a machine only the reduce_scatter may take the whole gradient."""
    grad, per_machine = given[0]
    inside = len({rank // per_machine for rank in ranks}) == 1
    return None if inside and op == "reduce_scatter" else float(grad.nbytes / per_machine)


def _losses(rank: int, p: int) -> Arguments:
    """All sound; sound, though their sum is not; one spike, which a mean would hide; one NaN."""
    nans = [math.nan if rank == where else 1.0 for where in dict.fromkeys((p // 2, 0, p - 1))]
    losses = 1.0, 90.0, 101.0 if rank == p - 1 else 1.0, *nans
    return [(count(4, rank), loss) for loss in losses]


def _mean_unless_spike(given: Arguments, rank: int) -> Tensor:
    grads, losses = zip(*given, strict=True)
    return torch.stack(grads).mean(0) * all(loss <= 100 for loss in losses)


def _nan_in_max(given: Arguments, calls: list[Call]) -> str:
    if not any(math.isnan(loss) for _, loss in given):
        return ""
    if not any(call.reduce_op in ("MAX", "MIN") for call in calls):
        return "One loss is NaN here. Every comparison with NaN is false, also `loss > 100`."
    return (
        "One loss is NaN here, and every comparison with NaN is false. MAX and MIN compare, so "
        "they can drop a NaN, and isnan() on their result comes too late. Test the loss on each "
        "rank first, as in `not loss <= 100`, and reduce that flag."
    )


EXERCISES = {
    "sequence_parallel_mlp": Exercise(
        _mlps,
        _whole_mlp,
        forbid=all_but("all_gather", "reduce_scatter"),
        require=["all_gather", "reduce_scatter"],
        max_bytes=lambda given: (1 + len(given)) * given[0][0].nbytes,
        max_calls=2,
        in_place=False,
        task="Rank r has the r-th block of tokens as the rows of x, its rows of up, and its "
        "columns of down. Return relu(x @ up.T) @ down.T for the full weights, for this rank's "
        "tokens. Use one all_gather and one reduce_scatter, and send no weights.",
        starter="def sequence_parallel_mlp(x, up, down):\n    return torch.relu(x @ up.T) @ down.T",
    ),
    "stage_gradient": Exercise(
        _stages,
        _stage_gradient,
        forbid=all_but("send/recv"),
        max_bytes=lambda given: 2 * given[0][1].nbytes,
        max_calls=4,
        in_place=False,
        task="Rank r is stage r, and computes tanh(x @ weight). Only rank 0's x holds the batch, "
        "and the loss is the sum of the last stage's output. Return the gradient of this rank's "
        "weight. Use only send and recv, at most twice each, and send no weights.",
        starter="def stage_gradient(weight, x):\n"
        "    if rank > 0:\n"
        "        dist.recv(x, rank - 1)\n"
        "    y = torch.tanh(x @ weight.requires_grad_())\n"
        "    if rank < world_size - 1:\n"
        "        dist.send(y.detach(), rank + 1)\n"
        "    y.sum().backward()\n"
        "    return weight.grad",
    ),
    "ask_experts": Exercise(
        _routes,
        _experts_answers,
        forbid=all_but("all_to_all"),
        max_bytes=_once_each_way,
        in_place=False,
        task="Rank r holds expert r, the matrix `expert`, and choice[i] is the expert for row i of "
        "tokens. Return each token times its expert, in the tokens' order. Use only all_to_all. A "
        "token travels once each way, and the experts stay where they are.",
        starter="def ask_experts(tokens, choice, expert):\n    return tokens @ expert",
    ),
    "ring_attention": Exercise(
        _sequences,
        _whole_attention,
        forbid=all_but("send/recv"),
        max_bytes=lambda given: 2 * (len(given) - 1) * given[0][1].nbytes,
        max_peers=1,
        in_place=False,
        task="Rank r has the r-th block of a sequence's queries, keys and values. Return its rows "
        "of softmax(q @ k.T) @ v over the whole sequence, also where the scores are large. Use "
        "only send and recv, to one neighbour, and pass each block on at most world_size - 1 "
        "times.",
        starter="def ring_attention(q, k, v):\n    return (q @ k.T).softmax(1) @ v",
    ),
    "hybrid_gradient": Exercise(
        _machines,
        _hybrid_shard,
        forbid=all_but("reduce_scatter", "all_reduce"),
        require=["reduce_scatter"],
        max_bytes=lambda given: given[0][0].nbytes * (1 + 1 / given[0][1]),
        max_group_bytes=_one_chunk_between_machines,
        in_place=False,
        task="Each machine has per_machine consecutive ranks. Return, on a machine's i-th rank, "
        "chunk i of the mean gradient of all ranks. Use a reduce_scatter and an all_reduce, and "
        "send no more than the gradient and one chunk of it. Only a chunk may leave the machine.",
        starter="def hybrid_gradient(grad, per_machine):\n"
        "    return grad.chunk(per_machine)[rank % per_machine]",
    ),
    "skip_together": Exercise(
        _losses,
        _mean_unless_spike,
        hint=_nan_in_max,
        in_place=False,
        task="Return the ranks' mean gradient. If any rank's loss is above 100 or is NaN, return "
        "zeros on every rank instead.",
        starter="def skip_together(grad, loss):\n"
        "    if loss > 100:\n"
        "        return torch.zeros_like(grad)\n"
        "    dist.all_reduce(grad)\n"
        "    return grad / world_size",
    ),
}
