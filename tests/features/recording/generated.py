"""Jobs too large to run here, written as docs/recording-format.md and torch's source describe them.

In each step, every rank reduces within its group of up to 8, and then across all ranks. The rank
`skipping` finishes before the last call, in which the others then wait.
"""

import json
import pickle

BEGAN = 1_700_000_000.0
FILE = "/job/train.py"
LINES = {11: "dist.all_reduce(x, group=tp)", 12: "dist.all_reduce(grads)"}


def _group(rank, ranks):
    return range(rank // 8 * 8, min(rank // 8 * 8 + 8, ranks))


def template(op, group, members, line, shape=(1024,), channel=None, **more):
    return {
        "op": op,
        "group": group,
        "members": [[members[0], len(members), 1]],
        "channel": channel or [group, None, None, 0],
        "file": FILE,
        "line": line,
        "shape": list(shape),
        "dtype": "float32",
        "nbytes": 4 * shape[0],
        "signature": f"{op} of float32{list(shape)}",
    } | more


def write(folder, rank, ranks, line, **about):
    header = {"rankbook_recording": 1, "rank": rank, "world_size": ranks, "began": BEGAN}
    header |= {"script": "train.py", "torch": "2.13.0", "host": f"node-{rank // 8}.example.org"}
    header |= {"machine": f"m{rank // 8}", "pid": rank + 100, "born": BEGAN, "parent": 1}
    header |= {"job": "none -", "restart": "0", "run": "a1", "device": "cpu"} | about
    line = {"source": [[FILE, *each] for each in LINES.items()], "still": 0} | line
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"rank-{rank}.{header['run']}-{header['began']:.0f}.jsonl"
    path.write_text(f"{json.dumps(header)}\n{json.dumps(line)}\n")
    return path


def recording(folder, ranks, calls, skipping=None, slow=None, odd=None, skew=0.0, **about):
    """`slow` works longer than the others, `odd` has another shape in its last call, and each
    machine's clock is `skew` seconds ahead of the one before."""

    def rows(wait):
        return [
            [n + 1, n % 2, n // 2, n // 2, 1, 10_000 * (n + 1) - wait, 0, wait + 500]
            for n in range(calls)
        ]

    usual, late = rows(100 if slow is None else 8000), rows(0)
    for rank in range(ranks):
        group, everyone = _group(rank, ranks), range(ranks)
        templates = {
            0: template("all_reduce", str(1 + rank // 8), group, 11, mesh_dim="tp"),
            1: template("all_reduce", "default", everyone, 12),
            2: template("all_reduce", "default", everyone, 12, shape=(512,)),
        }
        own, state = list(late if rank == slow else usual), {"exit": 0}
        if rank == skipping:
            own.pop()
        elif skipping is not None or odd is not None:
            seq, _, number, step, _, start, *_ = own[-1]
            own[-1] = [seq, 1 + (rank == odd), number, step, 0, start, 0, 0]
            state = {"waits": [seq], "stack": [[FILE, 12, "<module>", True]]}
        size = 2**30
        memory = [
            [10_000 * n, size, size, size, size, n, n // 2 + 1, 1, "all_reduce", FILE, 12]
            for n in range(0, calls, max(calls // 200, 1) * 2)
        ]
        began = about.get("began", BEGAN) + skew * (rank // 8)
        line = {"time": began + calls / 100 + 9, "still": 8.0, "state": state}
        line |= {"forms": templates, "calls": own, "memory": memory}
        write(folder, rank, ranks, line, **about | {"began": began})


def entry(number, name, seq, state="completed", group=("0", "default_pg"), line=12, **more):
    """As `getCollectiveTrace` in torch's FlightRecorderDetail.hpp fills it in for NCCL."""
    created = int(BEGAN * 1e9) + 10_000_000 * number
    done = state == "completed"
    return {
        "frames": [
            {"name": "all_reduce", "filename": "/env/site-packages/torch/c10d.py", "line": 3000},
            {"name": "<module>", "filename": FILE, "line": line},
        ],
        "record_id": number,
        "pg_id": 0,
        "process_group": group,
        "thread_name": "python",
        "thread_id": "1",
        "collective_seq_id": seq,
        "p2p_seq_id": 0,
        "op_id": number + 1,
        "profiling_name": name,
        "time_created_ns": created,
        "input_sizes": [[1024]],
        "input_dtypes": ["Float"],
        "output_sizes": [[1024]],
        "output_dtypes": ["Float"],
        "state": state,
        "time_discovered_started_ns": created + 1000 if done else None,
        "time_discovered_completed_ns": created + 500_000 if done else None,
        "retired": done,
        "timeout_ms": 600_000,
        "is_p2p": False,
    } | more


def dump(entries, groups):
    config = {n: {"name": n, "desc": "", "ranks": str(list(own))} for n, own in groups.items()}
    return {"version": "2.10", "pg_config": config, "pg_status": {}, "entries": entries}


def dumps(folder, ranks, calls, skipping=None):
    folder.mkdir(parents=True, exist_ok=True)
    for first in range(0, ranks, 8):
        name = str(1 + first // 8)
        groups = ((name, "mesh_tp"), 11), (("0", "default_pg"), 12)
        entries = [
            entry(n, "nccl:all_reduce", n // 2 + 1, "completed", *groups[n % 2])
            for n in range(calls)
        ]
        if skipping is not None:
            entries[-1] = entry(calls - 1, "nccl:all_reduce", calls // 2, "started")
        config = {"0": range(ranks), name: _group(first, ranks)}
        usual = pickle.dumps(dump(entries, config), 2)
        for rank in config[name]:
            own = pickle.dumps(dump(entries[:-1], config), 2) if rank == skipping else usual
            (folder / f"nccl_trace_rank_{rank}").write_bytes(own)
