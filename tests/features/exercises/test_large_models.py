"""Cheats and other right answers for the exercises on large models."""

import pytest
from test_cheats import verdict  # noqa: F401

MLP, STAGE = "sequence_parallel_mlp(x, up, down)", "stage_gradient(weight, x)"
EXPERTS, RING = "ask_experts(tokens, choice, expert)", "ring_attention(q, k, v)"
HYBRID, SKIP = "hybrid_gradient(grad, per_machine)", "skip_together(grad, loss)"

GATHER = """
def gather(x):
    parts = [torch.empty_like(x) for _ in range(world_size)]
    dist.all_gather(parts, x)
    return parts
"""
TURNS = """
def turns(x, count=world_size - 1, far=lambda step: 1):
    seen = [x]
    for step in range(count):
        seen.append(torch.empty_like(x))
        work = dist.isend(seen[-2] if far(step) == 1 else x, (rank + far(step)) % world_size)
        dist.recv(seen[-1], (rank - far(step)) % world_size)
        work.wait()
    return seen
"""
TERM = GATHER + "term = torch.relu(torch.cat(gather(x)) @ up.T) @ down.T\n"
ATTEND = "keys, values = torch.cat(blocks, dim=1)\nreturn (q @ keys.T).softmax(1) @ values"
BLOCKS = TURNS + "blocks = turns(torch.stack([k, v]){})[:world_size]\n"
VOTE = """
worst = torch.tensor(loss)
dist.all_reduce(worst, op=dist.ReduceOp.{})
dist.all_reduce(grad)
return grad / world_size * (not worst{} > 100)
"""

CHEATS = [
    (MLP, TERM + "dist.all_reduce(term)\nreturn term.chunk(4)[rank]", "all_reduce is not allowed"),
    (
        MLP,
        GATHER + "return torch.relu(x @ torch.cat(gather(up)).T) @ torch.cat(gather(down), 1).T",
        "asks for reduce_scatter",
    ),
    (
        STAGE,
        TURNS + "weights, x = turns(weight.detach()), sum(turns(x))\n"
        "weights[0].requires_grad_()\n"
        "for stage in range(4): x = torch.tanh(x @ weights[rank - stage])\n"
        "return torch.autograd.grad(x.sum(), weights[0])[0]",
        "and the limit is 256 B",
    ),
    (STAGE, "dist.broadcast(x.clone(), 0)\nreturn solution(weight, x)", "broadcast is not allowed"),
    (
        EXPERTS,
        GATHER + "return (tokens[:, None] @ torch.stack(gather(expert))[choice])[:, 0]",
        "all_gather is not allowed",
    ),
    (
        EXPERTS,
        "every = expert.new_empty(4, 32, 32)\ndist.all_to_all_single(every, expert.repeat(4, 1, 1))"
        "\nreturn (tokens[:, None] @ every[choice])[:, 0]",
        "sent 16,384 B",
    ),
    (EXPERTS, "return solution(tokens, choice, expert)[choice.argsort()]", "at input 1"),
    (RING, GATHER + "blocks = gather(torch.stack([k, v]))\n" + ATTEND, "all_gather is not allowed"),
    (RING, BLOCKS.format(", far=lambda step: step + 1") + ATTEND, "sent to 3 ranks"),
    (RING, BLOCKS.format(", count=world_size") + ATTEND, "sent 512 B, and the limit is 384 B"),
    (
        RING,
        BLOCKS.format("") + "return sum((q @ k.T).softmax(1) @ v for k, v in blocks) / 4",
        "wrong",
    ),
    (
        RING,
        BLOCKS.format("") + "keys, values = torch.cat(blocks, dim=1)\nraw = (q @ keys.T).exp()\n"
        "return raw @ values / raw.sum(1, keepdim=True)",
        "at input 3",
    ),
    (
        HYBRID,
        "dist.all_reduce(grad)\nreturn grad.chunk(per_machine)[rank % per_machine] / 4",
        "asks for reduce_scatter",
    ),
    (
        HYBRID,
        "chunks = list(grad.chunk(per_machine))\nmine = torch.empty_like(chunks[0])\n"
        "dist.reduce_scatter(mine, chunks * (4 // per_machine))\nreturn mine / 4",
        "sent 48 B, and the limit is 36 B",
    ),
    (SKIP, "dist.all_reduce(grad)\nreturn grad / 4 * (loss <= 100)", "at input 3"),
    (SKIP, VOTE.format("SUM", ""), "at input 2"),
    (SKIP, VOTE.format("SUM", " / 4"), "at input 3"),
    (SKIP, VOTE.format("MAX", ""), "at input 4"),
    (SKIP, VOTE.format("MAX", ".nan_to_num(999)"), "isnan() on their result comes too late"),
    (
        HYBRID,
        "dist.all_reduce(grad)\ndist.reduce_scatter(grad[:0], [grad[:0]] * 4)\n"
        "return grad.chunk(per_machine)[rank % per_machine] / 4",
        "gave 24 B to all_reduce among ranks 0–3",
    ),
]
FAIR = [
    (
        MLP,
        TERM + "dist.reduce_scatter(x, list(term.chunk(4)), async_op=True).wait()\nreturn x",
    ),
    (
        STAGE,
        "if rank: dist.irecv(x, rank - 1).wait()\ny = torch.tanh(x @ weight)\n"
        "back = torch.ones_like(y)\n"
        "if rank < 3: dist.send(y, rank + 1); dist.recv(back, rank + 1)\n"
        "back *= 1 - y * y\nif rank: dist.send(back @ weight.T, rank - 1)\nreturn x.T @ back",
    ),
    (
        EXPERTS,
        "def swap(parts, sizes):\n"
        "    got = parts[0].new_empty(sum(sizes), *parts[0].shape[1:])\n"
        "    dist.all_to_all_single(got, torch.cat(parts), sizes, [len(p) for p in parts])\n"
        "    return got\n"
        "rows = [(choice == n).nonzero()[:, 0] for n in range(4)]\n"
        "coming = swap([torch.tensor([len(r)]) for r in rows], [1] * 4).tolist()\n"
        "done = (swap([tokens[r] for r in rows], coming) @ expert).split(coming)\n"
        "tokens[torch.cat(rows)] = swap(done, [len(r) for r in rows])\nreturn tokens",
    ),
    (RING, TURNS + "return (q @ torch.cat(turns(k)).T).softmax(1) @ torch.cat(turns(v))"),
    (
        HYBRID,
        "from torch.distributed.device_mesh import init_device_mesh\n"
        "mesh = init_device_mesh(device.type, (4 // per_machine, per_machine))\n"
        "mine = grad.new_empty(len(grad) // per_machine)\n"
        "dist.reduce_scatter(mine, list(grad.chunk(per_machine)), group=mesh.get_group(1))\n"
        "dist.all_reduce(mine, group=mesh.get_group(0))\nreturn mine / 4",
    ),
    (
        SKIP,
        "both = torch.cat([grad, grad.new_tensor([not loss <= 100])])\ndist.all_reduce(both)\n"
        "return both[:-1] / 4 * (both[-1] == 0)",
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize(("head", "body", "complaint"), CHEATS, ids=[row[0] for row in CHEATS])
def test_a_cheat_is_told_what_it_breaks(verdict, head, body, complaint):  # noqa: F811
    result = verdict(head, body)
    assert not result
    assert complaint in str(result)
    assert "Error" not in str(result)


@pytest.mark.parametrize(("head", "body"), FAIR, ids=[row[0] for row in FAIR])
def test_another_right_answer_passes(verdict, head, body):  # noqa: F811
    result = verdict(head, body)
    assert result, str(result)
