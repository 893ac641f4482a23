"""Records real jobs into the folder given, as those in stored/recording-1 were.

Run it with tests/ and tests/features/recording/ on PYTHONPATH.
Those files stand for what users hold, so they are never written again: a new format gets a folder.
"""

import json
import pickle
import socket
import sys
import tempfile
from pathlib import Path

from jobs import Job, script

import rankbook
from rankbook._features.recording.format import machine

HANG = """
import datetime
group = dist.new_group(timeout=datetime.timedelta(seconds=4))
dist.barrier(group)
model, kept = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4)), []
for step in range(20):
    model(torch.ones(2, 4)).sum().backward()
    kept.append(torch.ones(2**20))
try:
    if rank != 1:
        dist.all_reduce(torch.ones(4), group=group)
finally:
    native = torch._C._distributed_c10d
    open(f"trace_{rank}", "wb").write(native._dump_fr_trace())
    open(f"trace_{rank}.json", "wb").write(native._dump_fr_trace_json())
    dist.destroy_process_group()
time.sleep(600)
"""
CRASH = """
for step in range(4100):
    dist.all_reduce(torch.ones(4))
time.sleep(1)
if rank == 1:
    import ctypes; ctypes.string_at(0)
dist.barrier()
"""


def anonymous(text, folder):
    places = {folder: "/job", Path(rankbook.__file__).parent: "/env/site-packages/rankbook"}
    for place, instead in (places | {sys.prefix: "/env", sys.base_prefix: "/python"}).items():
        text = text.replace(str(place), instead)
    return text.replace(machine(), "stored").replace(f'"{socket.gethostname()}"', '"node"')


def write(target, name, code, ranks):
    with tempfile.TemporaryDirectory() as folder, Job(Path(folder), script(code), ranks) as job:
        job.wait()
        files = {f"{name}/{p.name.partition('.')[0]}.jsonl": p for p in job.logs.iterdir()}
        files |= {f"dumps{p.suffix or '.pickle'}/{p.name}": p for p in Path(folder).glob("trace*")}
        for own, path in files.items():
            (target / own).parent.mkdir(parents=True, exist_ok=True)
            if path.suffix:
                (target / own).write_text(anonymous(path.read_text(), folder))
            else:
                text = anonymous(json.dumps(pickle.loads(path.read_bytes())), folder)
                (target / own).write_bytes(pickle.dumps(json.loads(text), 2))


if __name__ == "__main__":
    write(Path(sys.argv[1]), "hang", HANG, 3)
    write(Path(sys.argv[1]), "crash", CRASH, 2)
