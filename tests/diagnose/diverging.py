"""Programs whose ranks take different paths, each with what its finding must and must not say.

They run on 2 ranks. In a pattern, a space stands for any white space, and `…` for any text.
"""

import textwrap
from typing import NamedTuple


class Program(NamedTuple):
    says: str
    code: str
    never: str = "^$"

    @property
    def cell(self):
        return textwrap.dedent(self.code).lstrip("\n")


PRELUDE = """
import contextlib, itertools, math, random, types
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
x = torch.ones(1)
"""
NO_SPLIT = "different paths|the loop on|different iterations|The calls follow"

CONDITIONS = {
    "attribute that only one rank advances": Program(
        r"took different paths at line 6: if bar.n > 0 and bar.n % 4 == 0: "
        r"rank 0 bar.n = 4 rank 1 bar.n = 0 …may have changed",
        """
        from tqdm import tqdm
        bar = tqdm(total=8, disable=rank != 0, file=__import__("io").StringIO())
        for step in range(8):
            dist.all_reduce(torch.ones(3))
            bar.update(1)
            if bar.n > 0 and bar.n % 4 == 0:
                dist.all_reduce(x)
        """,
        never="differ in shape|Pad",
    ),
    "rank 0 goes first, and returns before its barrier": Program(
        r"different paths at line 4: if cached: …`return`",
        """
        def load(cached):
            if rank != 0:
                dist.barrier()
            if cached:
                return
            if rank == 0:
                dist.barrier()
        load(cached=True)
        """,
        never="paths at line 2",
    ),
    "two barriers, neither of which is for the other rank": Program(
        r"different paths at line [13]: if rank == [02]:",
        """
        if rank == 0:
            dist.barrier()
        if rank == 2:
            dist.barrier()
        """,
    ),
    "method that has returned": Program(
        r"took different paths at line 7: if not self.is_main: …rank 1 …self.is_main = False, "
        r"which leads to `return`",
        """
        class Saver:
            def __init__(self, rank): self.rank = rank
            @property
            def is_main(self):
                return self.rank == 0
            def save(self, step):
                if not self.is_main:
                    return
                dist.barrier()
        saver = Saver(rank)
        for step in range(4):
            dist.all_reduce(x)
            if step % 2 == 1:
                saver.save(step)
        """,
        never="may have changed|line 13",
    ),
    "argument of a helper that has returned": Program(
        r"paths at line 2: if not boxes: rank 0 boxes = \[3\] rank 1 boxes = \[\]…"
        r"2nd iteration of the loop on line 6",
        """
        def count(boxes):
            if not boxes:
                return 0
            dist.all_reduce(torch.tensor(len(boxes)))
        images = [[[1], [3], [4]], [[2], [], [5]]][rank]
        for image in images:
            count(image)
        """,
    ),
    "continue on data": Program(
        r"took different paths at line 4: if torch.isnan\(batch\).any\(\):…3rd iteration",
        """
        model = DDP(nn.Linear(1, 1))
        batches = [x * (math.nan if (rank, n) == (1, 2) else n) for n in range(5)]
        for step, batch in enumerate(batches):
            if torch.isnan(batch).any():
                continue
            model(batch).sum().backward()
        """,
    ),
    "continue on a loss that is gone": Program(
        r"probably took different paths at line 5: if not torch.isfinite\(loss\):",
        """
        model = DDP(nn.Linear(1, 1))
        loader = DataLoader(torch.tensor([[1.0], [math.inf if rank else 2], [3]]))
        for step, batch in enumerate(loader):
            loss = model(batch).sum()
            if not torch.isfinite(loss):
                continue
            loss.backward()
            if step % 10 == 9:
                dist.all_reduce(x)
        """,
    ),
    "early stop on a local metric": Program(
        r"took different paths at line 7: if bad >= 2: rank 0 bad = 0 rank 1 bad = 2, which leads",
        """
        best, bad = 9, 0
        for epoch in range(6):
            dist.all_reduce(x)
            loss = max(5 - epoch, 4 * rank)
            bad = 0 if loss < best else bad + 1
            best = min(best, loss)
            if bad >= 2:
                break
        """,
    ),
    "break in a function that has returned": Program(
        r"different paths at line 6: if stopper.should_stop\(",
        """
        class Stopper:
            def should_stop(self, loss): self.last = loss; return loss < 1
        def fit(stopper):
            for epoch in range(6):
                dist.all_reduce(x)
                if stopper.should_stop(5 - epoch - 2 * rank):
                    break
        fit(Stopper())
        dist.barrier()
        """,
    ),
    "break out of a generator that makes calls": Program(
        r"different paths at line 7: if n > limit:",
        """
        def synchronized():
            for n in range(5):
                dist.all_reduce(x)
                yield n
        limit = 1 + rank
        for n in synchronized():
            if n > limit:
                break
        """,
    ),
    "gradients that are reduced on a condition": Program(
        r"different paths at line 3: context = ",
        """
        model = DDP(nn.Linear(1, 1))
        for tokens in [[3, 6], [6, 6]][rank]:
            context = model.no_sync if tokens < 6 else contextlib.nullcontext
            with context():
                model(x).sum().backward()
        """,
    ),
    "ternary": Program(
        r"took different paths at line 2: mean = .* rank 0 verbose = True rank 1 verbose = False "
        r"`verbose` comes from line 1",
        """
        verbose = rank == 0
        mean = dist.all_reduce(x) if verbose else None
        """,
    ),
    "short circuit": Program(
        r"took different paths at line 4: if local_done or agree\(\):",
        """
        def agree():
            dist.all_reduce(x)
        local_done = rank == 1
        if local_done or agree():
            pass
        """,
    ),
    "comprehension's condition": Program(
        r"different paths at line 3: …rank 0 p.grad = \[1.0\] rank 1 p.grad = None",
        """
        parts = [nn.Parameter(x.clone()) for _ in range(3)]
        sum(parts[: 3 - rank]).backward()
        [dist.all_reduce(p.grad) for p in parts if p.grad is not None]
        """,
    ),
    "match": Program(
        r"took different paths at line 2: match mode: rank 0 mode = 'eval' rank 1 mode = 'idle'",
        """
        mode = ["eval", "idle"][rank]
        match mode:
            case "eval":
                dist.barrier()
            case _:
                pass
        """,
    ),
    "decorator": Program(
        r"took different paths at line 3: if dist.get_rank\(\) == 0:",
        """
        def on_main(function):
            def wrapper(*args):
                if dist.get_rank() == 0:
                    return function(*args)
            return wrapper
        @on_main
        def log(value):
            dist.all_reduce(value)
        log(x)
        """,
    ),
    "context manager": Program(
        r"took different paths at line 3: if rank != 0:",
        """
        @contextlib.contextmanager
        def main_first():
            if rank != 0:
                dist.barrier()
            yield
        with main_first():
            pass
        """,
    ),
    "extra call that was matched with the next": Program(
        r"took different paths at line 5: if rank == 0 and step == 1:",
        """
        def mean(value):
            dist.all_reduce(value)
        for step in range(3):
            mean(x)
            if rank == 0 and step == 1:
                mean(x)
        mean(x)
        """,
    ),
    "earlier line that was matched with another": Program(
        r"took different paths at line 1: if rank == 0:",
        """
        if rank == 0:
            dist.barrier()
        dist.barrier()
        dist.all_reduce(x)
        """,
    ),
    "counter that only one rank has resumed": Program(
        r"loop on line 2 four times, and rank 0 twice…start = 2…start = 0",
        """
        start = 0 if rank else 2
        for epoch in range(start, 4):
            dist.all_reduce(x)
        """,
    ),
    "clock": Program(
        r"different paths at line 4: if now\(\) - last > 2:",
        """
        now, last = itertools.count(0, 1 + rank).__next__, 0
        for step in range(6):
            dist.all_reduce(x)
            if now() - last > 2:
                dist.barrier()
        """,
    ),
    "random layer drop": Program(
        r"different paths at line 5: if draws.random\(\) < 0.5:",
        """
        from torch.distributed.fsdp import fully_shard
        draws, layers = random.Random(rank), nn.ModuleList(nn.Linear(1, 1) for _ in range(4))
        def forward(hidden):
            for layer in layers:
                if draws.random() < 0.5:
                    continue
                hidden = layer(hidden)
        for layer in layers: fully_shard(layer)
        forward(x)
        """,
    ),
    "last batch of uneven loaders": Program(
        r"paths at line 3: if \(n \+ 1\) % 4 == 0 or n \+ 1 == len\(loader\):…len\(loader\) = 5",
        """
        loader = DataLoader(TensorDataset(torch.ones(5 + rank)))
        for n, batch in enumerate(loader):
            if (n + 1) % 4 == 0 or n + 1 == len(loader):
                dist.all_reduce(torch.ones(n))
        """,
    ),
    "skipped send": Program(
        r"different paths at line 4: if not len\(batch\):",
        """
        batches = [x, x[:0], x]
        def produce():
            for batch in batches:
                if not len(batch):
                    continue
                dist.send(batch, 1)
        def consume():
            for _ in range(3):
                dist.recv(x, 0)
        consume() if rank else produce()
        """,
    ),
    "secret": Program(
        r"token = a string of 9 characters",
        """
        token = None if rank else "hf_" + "abcdef"
        if token:
            dist.barrier()
        """,
        never="hf_abc",
    ),
}

LOOPS = {
    "loader": Program(
        r"Rank 1 ran the loop on line 3 three times, and rank 0 twice…len\(loader\) = 2…"
        r"`loader` comes from line 2…model.join",
        """
        model = DDP(nn.Linear(1, 1))
        loader = DataLoader(torch.ones(4 + rank, 1), batch_size=2)
        for batch in loader:
            model(batch).sum().backward()
        """,
    ),
    "in a function, and on into the next epoch": Program(
        r"Rank 0 ran the loop on line 2 three times, and rank 1 twice",
        """
        def train(batches):
            for batch in batches:
                dist.all_reduce(batch)
        data = [x] * (3 - rank)
        for epoch in range(2):
            train(data)
            dist.all_reduce(torch.ones(2))
        """,
        never="differ in shape|Pad",
    ),
    "parts of a tensor": Program(
        r"three times, and rank 0 twice…len\(data.split\(2\)\) = 2",
        """
        data = torch.ones(4 + rank)
        for batch in data.split(2):
            dist.all_reduce(batch.sum())
        """,
    ),
    "generator": Program(
        r"Rank 1 ran the loop on line 3 four times, and rank 0 three times",
        """
        def stream():
            yield from [x] * (3 + rank)
        for batch in stream():
            dist.all_reduce(batch)
        """,
    ),
    "iterable dataset": Program(
        r"Rank 0 ran the loop on line 5 three times, and rank 1 twice",
        """
        class Shards(IterableDataset):
            def __iter__(self):
                yield from torch.ones(5, 1)[rank::2]
        model = DDP(nn.Linear(1, 1))
        for step, batch in enumerate(DataLoader(Shards())):
            model(batch).sum().backward()
        """,
    ),
    "comprehension in a method": Program(
        r"Rank 0 ran the loop on line 4 three times, and rank 1 twice…len\(entries\) = 3",
        """
        def gather(entry): dist.all_reduce(entry); return [entry]
        def compute(state):
            for name, entries in state.items():
                merged = [part for entry in entries for part in gather(entry)]
        compute({"boxes": [torch.ones(4)] * (3 - rank), "scores": [x] * (3 - rank)})
        """,
    ),
    "while": Program(
        r"Rank 1 ran the loop on line 2 three times, and rank 0 twice",
        """
        tokens = []
        while len(tokens) < 2 + rank:
            dist.all_reduce(x)
            tokens.append(1)
        """,
    ),
    "generation that ends at its own token": Program(
        r"different paths at line 6: if token == 0:",
        """
        def generate(prompt):
            token = prompt
            while True:
                dist.all_reduce(x)
                token -= 1
                if token == 0:
                    return
        generate(2 + rank)
        dist.barrier()
        """,
    ),
    "one line, different iterations": Program(
        r"come from different iterations…loop on line 3 twice, and rank 0 once…"
        r"rank 0 in its 2nd iteration, with width = 3 rank 1 in its 1st iteration, with width = 2",
        """
        chunks = 1 + rank
        for width in (2, 3):
            for _ in range(chunks):
                dist.all_reduce(torch.ones(width))
        """,
        never="shape|Pad",
    ),
    "one line, different iterations of a while loop": Program(
        r"come from different iterations…rank 0 in its 2nd iteration, with n = 1 rank 1 in its 1st",
        """
        n = 0
        while n < 2:
            for _ in (x for _ in range(1 + rank)):
                dist.all_reduce(torch.ones(1 + n))
            n += 1
        """,
        never="shape|Pad",
    ),
    "sends against receives": Program(
        r"Rank 0 runs the loop on line 2 three times, and rank 1 the loop on line 5 twice",
        """
        if rank == 0:
            for _ in range(3):
                dist.send(x, 1)
        else:
            for _ in range(2):
                dist.recv(x, 0)
        """,
    ),
}

ORDERS = {
    "dict": Program(
        r"a dict whose keys are in another order on each rank, at line 3…name = 'a'…name = 'b'",
        """
        sizes = [("a", 1), ("b", 2)][:: 1 - 2 * rank]
        totals = {name: torch.ones(n) for name, n in sizes}
        for name, total in totals.items():
            dist.all_reduce(total)
        """,
        never="shape|Pad",
    ),
    "dict with other keys": Program(
        r"a dict whose keys differ, at line 2…gather all ranks' keys",
        """
        totals = {"loss": x, ["aux", "acc"][rank]: torch.ones(2 + rank)}
        for name in totals:
            dist.all_reduce(totals[name])
        """,
    ),
    "set of objects": Program(
        r"a set whose order can differ between the ranks, at line 4",
        """
        class Bucket:
            def __init__(self, size): self.size = size
            def __hash__(self): return self.size if rank else 4 - self.size
        for bucket in {Bucket(1), Bucket(2)}:
            dist.all_reduce(torch.ones(bucket.size))
        """,
        never="shape|Pad",
    ),
    "list in a directory's order": Program(
        r"a list whose order differs between the ranks, at line 2",
        """
        files = ["a.pt", "bb.pt"][:: 1 - 2 * rank]
        for file in files:
            dist.broadcast(torch.ones(len(file)), 0)
        """,
    ),
}

EXCEPTIONS = {
    "halfway through backward": Program(
        r"^Error on rank 1…rank 1 caught OutOfMemoryError…2nd iteration…must still make the calls",
        """
        model = DDP(nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)))
        def run_out(*_):
            if (rank, step) == (1, 1): raise torch.OutOfMemoryError("out of memory")
        model.module[0].weight.register_hook(run_out)
        for step in range(3):
            try:
                model(x).sum().backward()
            except torch.OutOfMemoryError:
                continue
        """,
        never="find_unused",
    ),
    "with a call in the handler": Program(
        r"^Mismatch…paths at line 5: except ZeroDivisionError: rank 1 caught ZeroDivisionError: "
        r"division by zero raised at line 3…2nd iteration of the loop on line 1, with step = 1",
        """
        for step in range(3):
            try:
                1 / (step - rank - 4 * (1 - rank))
                dist.all_reduce(x)
            except ZeroDivisionError:
                dist.barrier()
        """,
    ),
    "in a helper that returns None": Program(
        r"paths at line 8: if batch is None:…rank 1 caught KeyError: b…2nd iteration",
        """
        def load(name):
            try:
                return {"a": x, "b" * (1 - rank): x}[name]
            except KeyError:
                return None
        for name in "ab":
            batch = load(name)
            if batch is None:
                continue
            dist.all_reduce(batch)
        """,
    ),
    "end of an iterator": Program(
        r"paths at line 5: except StopIteration: rank 0 caught StopIteration",
        """
        batches = iter([x] * (1 + rank))
        while True:
            try:
                batch = next(batches)
            except StopIteration:
                break
            dist.all_reduce(batch)
        """,
    ),
    "suppressed": Program(
        r"paths at line 1: with contextlib.suppress.* rank 1 caught IndexError",
        """
        with contextlib.suppress(IndexError):
            dist.all_reduce([x][rank])
        """,
    ),
    "raised again": Program(
        r"^Error on rank 1: IndexError",
        """
        try:
            dist.all_reduce([x][rank])
        except IndexError:
            dist.barrier()
            raise
        """,
    ),
}

# Each has a fault, and beside it something that differs between the ranks and is not to blame.
INNOCENT = {
    "ragged tensors after rank 0 has logged": Program(
        "differ in shape…Pad",
        """
        for step, rows in enumerate([2, 2, 2 + rank]):
            if rank == 0:
                note = step
            if rows > 9:
                continue
            dist.all_gather([torch.ones(rows)] * 2, torch.ones(rows))
        """,
        never=NO_SPLIT,
    ),
    "ragged tensors in loops of different length": Program(
        "differ in shape",
        """
        for rows in [2, 2 + rank, 5][: 2 + rank]:
            dist.all_gather([torch.ones(rows) for _ in "ab"], torch.ones(rows))
        """,
        never=NO_SPLIT,
    ),
    "ragged tensors in a set whose order is the same": Program(
        "differ in shape",
        "for n in {1, 2}: dist.all_reduce(torch.ones(n + rank))",
        never=NO_SPLIT,
    ),
    "ragged tensors from each rank's own files": Program(
        "differ in shape",
        "for file in [['a', 'b'], ['cc', 'd']][rank]: dist.all_reduce(torch.ones(len(file)))",
        never=NO_SPLIT,
    ),
    "a rank that runs ahead with async calls": Program(
        "differ in shape",
        "works = [dist.all_reduce(torch.ones(1 + rank), async_op=True) for n in range(3)]",
        never=NO_SPLIT,
    ),
    "branches that are meant to match": Program(
        "come from different lines…give them the same dtype",
        """
        if rank == 0:
            dist.broadcast(x, 0)
        else:
            dist.broadcast(x.int(), 0)
        """,
        never="differ in dtype",
    ),
    "main process first, before a skipped call": Program(
        r"different paths at line 8: if random.Random",
        """
        def wait():
            dist.barrier()
        if rank != 0:
            wait()
        if rank == 0:
            wait()
        for _ in "a":
            if random.Random(rank).random() < 0.5:
                wait()
        """,
        never="rank != 0|rank == 0",
    ),
    "an exception that both caught": Program(
        r"loop on line 1 twice, and rank 0 once",
        """
        for step in range(1 + rank):
            try:
                1 / step
            except ZeroDivisionError:
                pass
            dist.all_reduce(x)
        """,
        never="caught",
    ),
    "a counter, outside the condition at fault": Program(
        r"took different paths at line 6: if rank == 0:",
        """
        step = 0
        while step < 6:
            dist.all_reduce(x)
            step += 1
            if step % 2 == 0:
                if rank == 0:
                    dist.barrier()
        """,
    ),
    "a condition around both calls": Program(
        r"took different paths at line 2: if rank == 0:",
        """
        if world_size > 1:
            if rank == 0:
                dist.all_reduce(x)
            dist.all_reduce(torch.ones(2))
        """,
        never="meant to match",
    ),
    "other callers of the helper": Program(
        r"different paths at line 10: if draws.random",
        """
        class Log:
            def save(self, group=None, shared=True):
                if shared:
                    dist.barrier(group)
        log, draws = Log(), random.Random(rank)
        if rank == 1:
            log.save(shared=False)
        if rank == 1:
            torch.save(x, __import__("io").BytesIO())
        if draws.random() < 0.5:
            log.save()
        if rank == 1:
            log.save()
        """,
        never="rank == ",
    ),
    "the helper, on a group of its own": Program(
        r"different paths at line 6: if draws.random",
        """
        def wait(group=None):
            dist.barrier(group)
        alone, draws = dist.new_group([1]), random.Random(rank)
        if rank == 1:
            wait(alone)
        if draws.random() < 0.5:
            wait()
        """,
    ),
    "a flag that has changed after the loop": Program(
        r"Rank 1 ran the loop on line 6 twice, and rank 0 once",
        """
        class Norm(nn.Module):
            def forward(self):
                if self.training:
                    dist.all_reduce(x)
        norm = Norm()
        for _ in range(1 + rank):
            norm()
        norm.eval()
        """,
        never="training",
    ),
    "both send first, after a condition": Program(
        "Each waits in send",
        """
        for step in range(2):
            if random.random() > 2:
                continue
            dist.send(x, 1 - rank)
        """,
        never=NO_SPLIT,
    ),
    "roles around messages": Program(
        "tags differ",
        """
        for step in range(2):
            if rank == 0:
                dist.send(x, 1, tag=step)
            else:
                dist.recv(x, 0)
        """,
        never=NO_SPLIT,
    ),
    "uneven inputs under join": Program(
        r"took different paths at line 5: if rank:",
        """
        model = DDP(nn.Linear(1, 1))
        with model.join():
            for _ in range(1 + rank):
                model(x).sum().backward()
        if rank:
            dist.barrier()
        """,
    ),
    "a condition that the other rank has yet to reach": Program(
        r"differ in op",
        """
        [dist.barrier, lambda: None][rank]()
        if random.Random(0).random() < 2:
            dist.all_reduce(x)
        """,
        never=NO_SPLIT,
    ),
    "equal splits of rows that differ": Program(
        "differ in shape…other dims",
        "dist.all_to_all_single(torch.ones(2, 1 + rank), torch.ones(2, 1 + rank), [1, 1], [1, 1])",
        never="differ in splits",
    ),
    "equal splits that do not fit each other": Program(
        "expects another amount…sends 3 elements to rank 1, which expects 1",
        "dist.all_to_all_single(torch.ones(4), torch.ones(4), [1, 3], [1, 3])",
        never="differ in splits",
    ),
}
ALL = CONDITIONS | LOOPS | ORDERS | EXCEPTIONS | INNOCENT
