"""Random programs of collectives and messages, which are correct or have one planted fault."""

from typing import NamedTuple

# Each leaves its result in `out`. `x` has `n` elements for each of the `size` members.
STEPS = {
    "all_reduce": "out = x; w = dist.all_reduce(x, op=op, **how)",
    "broadcast": "out = x; w = dist.broadcast(x, root, **how)",
    "reduce": "out = x if rank == root else x[:0].clone(); w = dist.reduce(x, root, op, **how)",
    "all_gather": "out = x.new_zeros(size, len(x)); w = dist.all_gather(list(out), x, **how)",
    "gather": "out = x.new_zeros(size, len(x)); "
    "w = dist.gather(x, list(out) if rank == root else None, root, **how)",
    "scatter": "out = x.new_zeros(n); "
    "w = dist.scatter(out, list(x.chunk(size)) if rank == root else None, root, **how)",
    "reduce_scatter": "out = x.new_zeros(n); "
    "w = dist.reduce_scatter(out, list(x.chunk(size)), op, **how)",
    "all_to_all": "out = torch.zeros_like(x); w = dist.all_to_all_single(out, x, **how)",
    "barrier": "out = x; w = dist.barrier(**how)",
    "message": "out = x; w = None\n"
    "    if rank == members[0]: dist.send(x, members[1], how['group'], tag=tag)\n"
    "    if rank == members[1]: w = dist.irecv(x, members[0], how['group'], tag=tag)",
}
TYPES = ["float32", "int64", "float64"]
# What the odd rank does before one step, and the kinds of finding that are right for that.
FAULTS = {
    "skip": ("takes_part = False", {"hang", "mismatch"}),
    "shape": ("n += 1", {"mismatch"}),
    "dtype": ("dtype = torch.int32", {"mismatch"}),
    "raise": ("1 / 0", {"error"}),
    "kill": ("os.kill(os.getpid(), 9)", {"crash"}),
}


class Program(NamedTuple):
    code: str
    # The findings that would be right, which are none for a correct program.
    kinds: set[str]
    culprit: int | None = None


def program(draw, size, fault=None, naps=(0, 0, 0, 0.02, 0.3), suspects=None):
    """It leaves its results in `outs`, and its groups in `groups`."""
    odd = draw.choice(suspects or range(size))
    subgroups = [sorted(draw.sample(range(size), draw.randint(2, size - 1))) for _ in range(2)]
    groups = [list(range(size)), *subgroups]
    lines = [
        "import os, time; outs, works, groups = [], [], [None]",
        f"for members in {subgroups}: groups.append(dist.new_group(members))",
    ]
    count = draw.randint(4, 12)
    spoiled = draw.randrange(count) if fault else None
    for index in range(count):
        names, candidates = sorted(STEPS), range(len(groups))
        if index == spoiled:
            candidates = [which for which in candidates if odd in groups[which]]
        members = groups[which := draw.choice(candidates)]
        if index == spoiled and odd not in members[:2]:
            names.remove("message")
        if index == spoiled and fault in ("shape", "dtype"):
            names.remove("barrier")
        lines += [
            f"time.sleep({draw.choice(naps)} * (rank == {draw.randrange(size)}))",
            f"members, n, root = {members}, {draw.randint(1, 5)}, {draw.choice(members)}",
            f"op, dtype = dist.ReduceOp.{draw.choice(['SUM', 'MAX'])}, torch.{draw.choice(TYPES)}",
            f"how, tag = dict(group=groups[{which}], async_op={draw.random() < 0.4}), n",
            "size, takes_part = len(members), rank in members",
            f"if rank == {odd}: {FAULTS[fault][0]}" if index == spoiled else "",
            "if takes_part:",
            f"    x = (torch.arange(n * size) + 10 * rank + {index}).to(dtype)",
            f"    {STEPS[draw.choice(names)]}",
            "    outs.append(out); works.append(w)",
        ]
    code = "\n".join([*lines, "for w in filter(None, works): w.wait()"])
    return Program(code, FAULTS[fault][1], odd) if fault else Program(code, set())
