"""Programs that fail, each with the finding that it must give: those of cases/, and short ones."""

import textwrap
from pathlib import Path

from rankbook._features.selftest.case import FOLDER, Case

OWN = Path(__file__).with_name("cases")
# Its calls are identical on every rank, down to the line.
INVISIBLE = "faulty/order_metric_dict_keys"


def name(path):
    return f"{path.parent.name}/{path.stem}"


def paths(*parts, folder=OWN):
    """The tests' own cases come with those that the package has for `rankbook selftest`."""
    folders = [OWN, FOLDER] if folder.resolve() == OWN.resolve() else [folder]
    found = (path for each in folders for part in parts for path in each.glob(f"{part}/*.py"))
    return sorted((path for path in found if name(path) != INVISIBLE), key=name)


def short(kind, ranks, says, code, **rest):
    return Case(textwrap.dedent(code).lstrip("\n"), (kind,), ranks, says, **rest)


def mismatch(ranks, differs, call):
    code = f"x = torch.ones(1); parts = [torch.ones(1) for _ in range(3)]\n{call}  # here"
    return short("mismatch", ranks, f"differ in {differs}", code)


# Those that fail on CPU ranks with gloo.
CASES = {
    path.stem: case
    for path in paths("faulty")
    if (case := Case.read(path)).fails and not case.obstacle("cpu", "gloo")
}
SHORT = {
    "cycle_across_groups": short(
        "hang",
        (0, 1, 2),
        "wait for each other",
        """
        pairs = [dist.new_group([r, (r + 1) % 3]) for r in range(3)]
        dist.barrier(pairs[rank])
        dist.barrier(pairs[rank - 1])
        """,
    ),
    "recv_against_a_collective": short(
        "hang",
        (2,),
        r"recv\(float32\[1\], src=0\)",
        "dist.recv(torch.ones(1), 0) if rank == 2 else dist.barrier()",
    ),
    "recv_from_any_source": short("hang", (0,), "src=any", "if not rank: dist.recv(torch.ones(1))"),
    "member_skips_new_group": short("hang", (0,), "new_group", "if rank: dist.new_group([0, 1])"),
    "outsider_skips_new_group": short(
        "hang", (2,), "member or not", "if rank < 2: dist.new_group([0, 1])"
    ),
    "ranks_got_unequally_far": short(
        "hang",
        (2,),
        "broadcast",
        "for _ in range(2 * (rank < 2)): dist.broadcast(torch.ones(1), 0)",
    ),
    "ring_of_sends": short(
        "hang",
        (0, 1, 2),
        # The line that all rows share is given once.
        r"(  rank \d   waits in send\(.*\)\n){3}  all at line 1: dist.send.*\n.*swap send and recv",
        "dist.send(torch.ones(1), (rank + 1) % 3)",
    ),
    "monitored_barrier": short("hang", (1,), "barrier", "if rank != 1: dist.monitored_barrier()"),
    "sent_to_some_ranks": short(
        "hang", (2,), r"went only to ranks 0, 1 \(-t\)", "dist.barrier()", on=(0, 1)
    ),
    "roots_differ": mismatch((2,), "root", "dist.broadcast(x, src=int(rank == 2))"),
    "shapes_differ": mismatch(
        (1,), "shape", "dist.gather(torch.ones(1 + (rank == 1)), None if rank else parts, dst=0)"
    ),
    "dtypes_differ": mismatch(
        (2,), "dtype", "dist.scatter(x.int() if rank == 2 else x, None if rank else parts)"
    ),
    "sizes_of_a_message_differ": mismatch(
        (0, 1),
        "size",
        "dist.send(x, 1) if rank == 0 else rank == 1 and dist.recv(torch.ones(5), 0)",
    ),
    "splits_differ": mismatch(
        (0, 2),
        "splits",
        "n = 2 - bool(rank); dist.all_to_all_single(x.repeat(3), x.repeat(2 + n), None, [1, 1, n])",
    ),
    "async_ops_differ": mismatch(
        (0,), "op", "dist.all_reduce(x, async_op=True) if rank else dist.barrier(async_op=True)"
    ),
    "sparse_against_dense": short(
        "mismatch",
        (1,),
        r"sparse float32\[3\]",
        "x = torch.ones(3); dist.all_reduce(x.to_sparse() if rank == 1 else x)",
    ),
    "odd_rank_calls_first": short(
        "mismatch",
        (0,),
        "differ in shape",
        """
        if rank: dist.recv(torch.ones(1), 0)
        work = dist.all_reduce(torch.ones(1 + (rank == 0)), async_op=True)  # here
        if rank == 0: [dist.send(torch.ones(1), peer) for peer in (1, 2)]
        work.wait()
        """,
    ),
    "error_behind_a_finally": short(
        "error",
        (1,),
        "ZeroDivisionError",
        """
        try:
            dist.all_reduce(torch.ones(1) * (1 / (rank - 1)))  # here
        finally:
            dist.barrier()
        """,
    ),
}
ALL = CASES | SHORT
