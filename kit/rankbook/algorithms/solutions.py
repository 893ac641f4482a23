"""One solution to each exercise of the course. In a notebook, read one with `solutions.ring??`.

Each needs only `torch` and `dist`, so that it runs as it stands when pasted into a `%%px` cell.
"""

import torch
import torch.distributed as dist


def average(x: torch.Tensor) -> torch.Tensor:
    dist.all_reduce(x)
    return x / dist.get_world_size()


def sum_by_parity(x: torch.Tensor) -> None:
    rank, world_size = dist.get_rank(), dist.get_world_size()
    # Every rank makes both groups, also the one that it is not in.
    groups = [dist.new_group(list(range(first, world_size, 2))) for first in (0, 1)[:world_size]]
    dist.all_reduce(x, group=groups[rank % 2])


def broadcast(x: torch.Tensor, src: int) -> None:
    if dist.get_rank() == src:
        for other in range(dist.get_world_size()):
            if other != src:
                dist.send(x, dst=other)
    else:
        dist.recv(x, src=src)


def all_reduce(x: torch.Tensor) -> None:
    chunks = list(x.chunk(dist.get_world_size()))
    mine = torch.empty_like(chunks[0])
    dist.reduce_scatter(mine, chunks)
    dist.all_gather(chunks, mine)


def shift(x: torch.Tensor) -> torch.Tensor:
    rank, world_size = dist.get_rank(), dist.get_world_size()
    if world_size == 1:
        return x
    received = torch.empty_like(x)
    send = dist.P2POp(dist.isend, x, (rank + 1) % world_size)
    recv = dist.P2POp(dist.irecv, received, (rank - 1) % world_size)
    # Both are started before either is waited for.
    for work in dist.batch_isend_irecv([send, recv]):
        work.wait()
    return received


def tree_broadcast(x: torch.Tensor) -> None:
    rank, world_size = dist.get_rank(), dist.get_world_size()
    informed = 1
    while informed < world_size:
        if rank < informed and rank + informed < world_size:
            dist.send(x, dst=rank + informed)
        elif informed <= rank < 2 * informed:
            dist.recv(x, src=rank - informed)
        informed *= 2


def ring(x: torch.Tensor) -> None:
    rank, p = dist.get_rank(), dist.get_world_size()
    chunks = x.tensor_split(p)
    for step in range(2 * (p - 1)):
        outgoing, mine = chunks[(rank - step) % p], chunks[(rank - step - 1) % p]
        incoming = torch.empty_like(mine)
        send = dist.P2POp(dist.isend, outgoing, (rank + 1) % p)
        recv = dist.P2POp(dist.irecv, incoming, (rank - 1) % p)
        for work in dist.batch_isend_irecv([send, recv]):
            work.wait()
        if step < p - 1:
            mine += incoming
        else:
            mine.copy_(incoming)


def sum_in_one_call(tensors: list[torch.Tensor]) -> None:
    bucket = torch.cat([tensor.flatten() for tensor in tensors])
    dist.all_reduce(bucket)
    for tensor, total in zip(tensors, bucket.split([t.numel() for t in tensors]), strict=True):
        tensor.copy_(total.view_as(tensor))


def ddp_step(model: torch.nn.Module, x: torch.Tensor, y: torch.Tensor) -> None:
    torch.nn.functional.mse_loss(model(x), y).backward()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.grad is not None:
                dist.all_reduce(weight.grad)
                weight.sub_(0.1 * weight.grad / dist.get_world_size())


def column_parallel_linear(x: torch.Tensor, shard: torch.Tensor) -> torch.Tensor:
    mine = x @ shard.T
    parts = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, mine)
    # The shard's rows are columns of the output.
    return torch.cat(parts, dim=-1)


def gradient_shard(grad: torch.Tensor) -> torch.Tensor:
    chunks = list(grad.chunk(dist.get_world_size()))
    mine = torch.empty_like(chunks[0])
    dist.reduce_scatter(mine, chunks)
    return mine / len(chunks)


def find_the_hang(losses: list[torch.Tensor]) -> float:
    # A rank with more batches made more calls. One call, after the loop, is the same for all.
    mine = torch.cat(losses)
    totals = torch.stack([mine.sum(), mine.new_tensor(len(mine))])
    dist.all_reduce(totals)
    return (totals[0] / totals[1]).item()


def gather_ragged(x: torch.Tensor) -> torch.Tensor:
    lengths = [0] * dist.get_world_size()
    dist.all_gather_object(lengths, len(x))
    padded = torch.nn.functional.pad(x, (0, max(lengths) - len(x)))
    parts = [torch.empty_like(padded) for _ in lengths]
    dist.all_gather(parts, padded)
    return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)])


def slowest_rank(seconds: torch.Tensor) -> int:
    parts = [torch.empty_like(seconds) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, seconds)
    return int(torch.cat(parts).argmax())


def sequence_parallel_mlp(x: torch.Tensor, up: torch.Tensor, down: torch.Tensor) -> torch.Tensor:
    blocks = [torch.empty_like(x) for _ in range(dist.get_world_size())]
    dist.all_gather(blocks, x)
    # This rank's hidden units give one term of the result, for the tokens of all ranks.
    term = torch.relu(torch.cat(blocks) @ up.T) @ down.T
    mine = torch.empty_like(x)
    dist.reduce_scatter(mine, list(term.chunk(len(blocks))))
    return mine


def stage_gradient(weight: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    rank, last = dist.get_rank(), dist.get_world_size() - 1
    if rank > 0:
        dist.recv(x, src=rank - 1)
    y = torch.tanh(x.requires_grad_() @ weight.requires_grad_())
    # The gradient of a sum is all ones. Any earlier stage is told its own by the next.
    y_grad = torch.ones_like(y)
    if rank < last:
        dist.send(y.detach(), dst=rank + 1)
        dist.recv(y_grad, src=rank + 1)
    x_grad, weight_grad = torch.autograd.grad(y, (x, weight), y_grad)
    if rank > 0:
        dist.send(x_grad, dst=rank - 1)
    return weight_grad


def ask_experts(tokens: torch.Tensor, choice: torch.Tensor, expert: torch.Tensor) -> torch.Tensor:
    order, asked = choice.argsort(), choice.bincount(minlength=dist.get_world_size())
    given = torch.empty_like(asked)
    dist.all_to_all_single(given, asked)
    coming, going = given.tolist(), asked.tolist()
    arrived, answers = tokens.new_empty(sum(coming), len(expert)), torch.empty_like(tokens)
    dist.all_to_all_single(arrived, tokens[order], coming, going)
    dist.all_to_all_single(answers, arrived @ expert, going, coming)
    # The answers come back sorted by expert.
    return answers[order.argsort()]


def ring_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    rank, p = dist.get_rank(), dist.get_world_size()
    block, outputs, weights = torch.stack([k, v]), [], []
    for step in range(p):
        if step > 0:
            outgoing, block = block, torch.empty_like(block)
            send = dist.P2POp(dist.isend, outgoing, (rank + 1) % p)
            recv = dist.P2POp(dist.irecv, block, (rank - 1) % p)
            for work in dist.batch_isend_irecv([send, recv]):
                work.wait()
        scores = q @ block[0].T
        outputs.append(scores.softmax(1) @ block[1])
        weights.append(scores.logsumexp(1, keepdim=True))
    # A block counts by its share of the sum of all exponentials.
    return (torch.stack(weights).softmax(0) * torch.stack(outputs)).sum(0)


def hybrid_gradient(grad: torch.Tensor, per_machine: int) -> torch.Tensor:
    rank, world_size = dist.get_rank(), dist.get_world_size()
    grid = torch.arange(world_size).view(-1, per_machine)
    machines = [dist.new_group(row.tolist()) for row in grid]
    counterparts = [dist.new_group(column.tolist()) for column in grid.T]
    chunks = list(grad.chunk(per_machine))
    mine = torch.empty_like(chunks[0])
    dist.reduce_scatter(mine, chunks, group=machines[rank // per_machine])
    # Only this chunk crosses the slow links.
    dist.all_reduce(mine, group=counterparts[rank % per_machine])
    return mine / world_size


def skip_together(grad: torch.Tensor, loss: float) -> torch.Tensor:
    # Every comparison with NaN is false, so ask whether the loss is sound.
    sound = grad.new_tensor(loss <= 100)
    dist.all_reduce(sound, op=dist.ReduceOp.MIN)
    if not sound:
        return torch.zeros_like(grad)
    dist.all_reduce(grad)
    return grad / dist.get_world_size()
