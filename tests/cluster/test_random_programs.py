"""Random correct programs give no finding and the same values unwatched; one fault is caught."""

import random

import pytest
from helpers import assert_healthy, passes, run

SIZE = 3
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
    "    if rank == members[0]: dist.send(x, members[1], how['group'], tag=n)\n"
    "    if rank == members[1]: w = dist.irecv(x, members[0], how['group'], tag=n)",
}


def program(seed, faulty):
    draw = random.Random(seed)
    groups = [list(range(SIZE)), *(sorted(draw.sample(range(SIZE), 2)) for _ in range(2))]
    lines = [
        "import time; outs, works = [], []",
        f"groups = [None] + [dist.new_group(members) for members in {groups[1:]}]",
    ]
    count = draw.randint(4, 12)
    spoiled = draw.randrange(count)
    for index in range(count):
        name, which = draw.choice(sorted(STEPS)), draw.randrange(len(groups))
        members = groups[which]
        lines += [
            f"time.sleep({draw.choice([0, 0, 0, 0.02, 0.3])} * (rank == {draw.randrange(SIZE)}))",
            f"members, n, root = {members}, {draw.randint(1, 5)}, {draw.choice(members)}",
            f"op, dtype = dist.ReduceOp.{draw.choice(['SUM', 'MAX'])}, torch.{draw.choice(TYPES)}",
            f"how = dict(group=groups[{which}], async_op={draw.random() < 0.4})",
            "size, takes_part = len(members), rank in members",
        ]
        odd, fault = draw.choice(members[:2]), draw.choice(sorted(FAULTS))
        if faulty and index == spoiled:
            fault = "skip" if name == "barrier" and fault in ("shape", "dtype") else fault
            lines.append(f"if rank == {odd}: {FAULTS[fault]}")
        lines += [
            "if takes_part:",
            f"    x = (torch.arange(n * size) + 10 * rank + {index}).to(dtype)",
            f"    {STEPS[name]}",
            "    outs.append(out); works.append(w)",
        ]
    return "\n".join([*lines, "for w in filter(None, works): w.wait()"])


TYPES = ["float32", "int64", "float64"]
FAULTS = {
    "skip": "takes_part = False",
    "shape": "n += 1",
    "dtype": "dtype = torch.int32",
    "raise": "1 / 0",
}


@pytest.mark.parametrize("seed", range(15))
def test_a_correct_program_is_left_alone(labs, seed):
    values = []
    for lab in (labs(SIZE), labs(SIZE, watch=False)):
        passes(lab, program(seed, faulty=False))
        values.append(lab["[out.tolist() for out in outs]"])
    assert values[0] == values[1]


@pytest.mark.parametrize("seed", range(15))
def test_one_fault_is_caught(labs, seed):
    result = run(labs(SIZE), program(seed, faulty=True))
    assert not result.ok
    assert "timeout" not in result.findings[0].message
    assert_healthy(labs(SIZE))
