"""Plain torch code that makes a report's script fail on a hazard, a leak or an audit's difference.

Each text defines one function. The script calls it before the cell at issue, and calls what it
returns after that cell. The cells share the script's globals, so the functions keep out of those.
"""

HAZARD = '''\
def _check_buffers(op):
    """Fail where the buffers of this op are misused, whether or not that does harm in this run."""
    import collections, functools, inspect, torch, torch.distributed as dist
    open_calls, dropped, made = [], [], collections.Counter()
    looks = """__get__ __len__ __hash__ data_ptr dim element_size is_contiguous is_floating_point
        is_complex ndimension nelement numel record_stream size storage_offset stride
        untyped_storage new_empty new_full new_ones new_zeros new_tensor""".split()

    def tensors(value):
        if isinstance(value, (list, tuple)):
            return [tensor for each in value for tensor in tensors(each)]
        plain = type(value) in (torch.Tensor, torch.nn.Parameter)
        return [value] if plain and value.layout == torch.strided and value.numel() else []

    def overlap(a, b):
        ends = [t.data_ptr() + (t.nbytes if t.is_contiguous() else 1) for t in (a, b)]
        return a.data_ptr() < ends[1] and b.data_ptr() < ends[0]

    def layout(tensor):
        """The order of its dimensions in memory, or None if it has gaps."""
        tensor = tensor.detach().squeeze()
        order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
        if tensor.permute(order).is_contiguous():
            return "contiguous" if tensor.is_contiguous() else f"permuted as {order}"

    class Handle:
        def __init__(self, name, work, inputs, outputs):
            self.name, self.work = name, work
            self.call = (name, work, [(t, t.detach().clone()) for t in inputs], outputs)
            open_calls.append(self.call)

        def __getattr__(self, name):  # `wait`, or another way to learn that the call has ended.
            if any(call is self.call for call in open_calls):
                open_calls[:] = [call for call in open_calls if call is not self.call]
                check_inputs(self.call)
            return getattr(self.work, name)

        def __del__(self):
            if op in ("send", "recv") and any(call is self.call for call in open_calls):
                dropped.append(self.name)

    def check_inputs(call):
        for now, before in call[2]:
            same = ((now == before) | (before != before)).all()
            assert same, f"hazard: the input of {call[0]} was changed before wait()"

    class Uses(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            given = tensors([args, [*(kwargs or {}).values()]]) if open_calls else []
            busy = [(c[0], t) for c in open_calls for t in given for o in c[3] if overlap(t, o)]
            result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
            writes = name.endswith("_") and (name[0] != "_" or name.startswith(("__i", "_foreach")))
            for call, tensor in busy if name not in looks and not name.endswith("_like") else []:
                view = any(r.untyped_storage() is tensor.untyped_storage() for r in tensors(result))
                assert view and not writes, f"hazard: the result of {call} is used before wait()"
            return result

    def check_layouts(name, given, inputs, outputs):
        raw = inputs + outputs if op in ("broadcast", "reduce", "all_reduce", "scatter") else []
        if name in ("reduce_scatter", "all_to_all_single"):
            raw = outputs + [tensor for tensor in inputs if layout(tensor)]
        group = given.get("group") or dist.group.WORLD
        if not raw or not raw[0].is_cpu or not isinstance(group, dist.ProcessGroup):
            return
        found = {layout(tensor) for tensor in raw}
        wrong = f"hazard: gloo ignores strides, and {name} has"
        assert None not in found and len(found) == 1, f"{wrong} {[t.stride() for t in raw]}"
        made[key := f"layout in {dist.get_process_group_ranks(group)}"] += 1
        first = _store.compare_set(f"{key}/{made[key]}", "", mine := found.pop()).decode()
        assert first == mine, f"{wrong} a tensor that is {mine} here, and {first} on another rank"

    def checked(name, function):
        @functools.wraps(function)
        def call(*args, **kwargs):
            given = inspect.signature(function).bind(*args, **kwargs).arguments
            first, *rest = [tensors(value) for value in given.values()]
            inputs, outputs = sum(rest, []), first
            inner = dist.get_rank(given.get("group"))
            root = given.get("src") == RANK or given.get("group_src") == inner
            if op in ("send", "gather") or (op == "broadcast" and root):
                inputs, outputs = outputs, inputs
            shared = any(overlap(a, b) for at, a in enumerate(outputs) for b in outputs[:at])
            assert not shared, f"hazard: the outputs of {name} share memory"
            check_layouts(name, given, inputs, outputs)
            work = function(*args, **kwargs)
            if not isinstance(work, dist.Work):
                return work
            inputs = [t for t in inputs if not any(overlap(t, output) for output in outputs)]
            return Handle(name, work, inputs, outputs)

        return call

    for name in (op, f"i{op}", *(f"{op}_{end}" for end in ("single", "tensor", "into_tensor"))):
        if hasattr(dist, name) and name not in ("send", "recv"):
            setattr(dist, name, checked(name, getattr(dist, name)))
            if name == f"i{op}":  # P2POp takes only the function that this module has.
                setattr(dist.distributed_c10d, name, getattr(dist, name))
    Uses().__enter__()

    def finish():
        assert not dropped, f"hazard: the handle of {dropped[0]} was dropped without wait()"

    return finish'''

LEAK = '''\
def _check_growth(op, on_cpu):
    """Fail if memory rises all through a loop over this op or over backward, and is kept."""
    import collections, ctypes, functools, inspect, resource, sys, torch, torch.distributed as dist
    loops, heap = collections.defaultdict(list), getattr(ctypes.CDLL(None), "mallinfo2", None)

    class Heap(ctypes.Structure):
        _fields_ = [("sizes", ctypes.c_size_t * 10)]

    def read():
        if not on_cpu:
            module = torch.get_device_module()
            return module.memory_allocated(), module.memory_reserved(), -module.mem_get_info()[0]
        if heap:  # The bytes that glibc has mapped or handed out.
            heap.restype = Heap
            sizes = heap().sizes
            return (sizes[4] + sizes[7],)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return (peak * (1 if sys.platform == "darwin" else 1024),)

    def sampled(function):
        @functools.wraps(function)
        def call(*args, **kwargs):
            loops[function.__name__, inspect.currentframe().f_back.f_lineno].append(read())
            return function(*args, **kwargs)

        return call

    torch.autograd.backward = sampled(torch.autograd.backward)
    for name in dir(dist):
        if op and name.startswith(op) and inspect.isfunction(getattr(dist, name)):
            setattr(dist, name, sampled(getattr(dist, name)))

    def finish():
        long = {name: samples for name, samples in loops.items() if len(samples) >= 8}
        if not long:
            print(f"rank {RANK}: not checked for a leak, since no loop was seen")
        for (name, _), samples in long.items():
            for levels, end in zip(zip(*samples), read()):
                # The lowest level in each fifth of the loop, after a warm-up.
                edges = [len(levels) * (5 + 4 * part) // 25 for part in range(6)]
                floors = [min(levels[start:stop]) for start, stop in zip(edges, edges[1:])]
                gain = floors[-1] - floors[0]
                steady = all(b - a >= gain / 12 for a, b in zip(floors, floors[1:]))
                assert not (steady and gain >= 2.5 * 2**20 and end - floors[0] >= gain / 2), (
                    f"leak: memory grew by {gain / 2**20:.1f} MiB, steadily over "
                    f"{edges[4] - edges[0]} calls of {name}, and is still held"
                )

    return finish'''

# It goes before the first group is made.
REFERENCE = """\
# At its end, this script runs itself again as the reference, with a store of its own.
_script, _results = os.path.abspath(__file__), os.environ.get("REFERENCE_FOLDER")
if _results:
    import functools
    _store = dist.PrefixStore("reference", _store)
    _join = dict(store=_store, rank=rank, world_size=world_size)
    dist.init_process_group = functools.partial(dist.init_process_group, **_join)"""

PARITY = '''\
def _check_parity(against, limit, expressions):
    """Fail at the first gradient, update or value that differs from a run on `against` ranks."""
    import os, subprocess, sys, tempfile, torch
    from collections.abc import Mapping
    from torch.optim.optimizer import register_optimizer_step_post_hook as after_step
    from torch.optim.optimizer import register_optimizer_step_pre_hook as before_step
    from torch.utils.data import DataLoader
    own = {"start": {}, "steps": [], "rates": [], "passes": [], "values": {}, "tolerance": 0.005}
    size, names, before, fed = int(os.environ["WORLD_SIZE"]), {}, {}, []

    def load(folder, ranks):
        """What was on a rank's GPU goes to this process's."""
        restore = torch.serialization.default_restore_location
        here = lambda storage, place: restore(storage, place.partition(":")[0])
        return [torch.load(f"{folder}/{rank}", here, weights_only=False) for rank in ranks]

    logs = load(_results, range(int(os.environ["REFERENCE_OF"]))) if _results else []

    def tree_map(function, first, *others):
        if isinstance(first, Mapping):
            return {k: tree_map(function, first[k], *(o[k] for o in others)) for k in first}
        if isinstance(first, (list, tuple)):
            return [tree_map(function, *parts) for parts in zip(first, *others)]
        return function(first, *others)

    def tree_leaves(value):
        tree_map((leaves := []).append, value)
        return leaves

    def some(tensor):
        """At most 8,191 elements of the whole tensor."""
        whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        flat = whole.detach().flatten()
        return flat[:: len(flat) // 4096 | 1].to("cpu", torch.float64, copy=True)

    def ran(module, _, output):
        if getattr(output, "dtype", None) in (torch.half, torch.bfloat16):
            own["tolerance"] = 0.1

    def stepping(optimizer, *_):
        number = len(own["rates"])
        own["rates"].append([float(group["lr"]) for group in optimizer.param_groups])
        if fed and number < len(logs[0]["rates"]):
            for group, rate in zip(optimizer.param_groups, logs[0]["rates"][number]):
                group["lr"] = rate
        for group in optimizer.param_groups if len(own["steps"]) < limit else []:
            for p in group["params"]:
                name = names.setdefault(p, f"parameter {len(names)} of shape {list(p.shape)}")
                before[p] = some(p), None if p.grad is None else some(p.grad)
                own["start"].setdefault(name, before[p][0])

    def stepped(optimizer, *_):
        for group, rate in zip(optimizer.param_groups, own["rates"][-1]) if fed else []:
            group["lr"] = rate
        if before:
            own["steps"].append({names[p]: (g, some(p) - old) for p, (old, g) in before.items()})
            before.clear()
        if _results and not expressions and len(own["steps"]) == limit:
            finish()

    def rows(batch):
        return next((len(t) for t in tree_leaves(batch) if torch.is_tensor(t) and t.dim()), 0)

    def joined(batches):
        """The global batch. Ranks that share a batch count once."""
        plain = lambda leaf: leaf.tolist() if torch.is_tensor(leaf) else leaf
        unique = {repr(tree_map(plain, batch)): batch for batch in batches}
        join = lambda *parts: torch.cat(parts) if rows(parts[:1]) else parts[0]
        return tree_map(join, *unique.values())

    def batches(loader, iterate=DataLoader.__iter__):
        """The reference gets the ranks' batches and learning rates if its own batch is smaller."""
        number, source = len(own["passes"]), iterate(loader)
        own["passes"].append(kept := [])
        theirs = [log["passes"][number] for log in logs if number < len(log["passes"])]
        if theirs and all(theirs) and loader.batch_size:
            if rows(joined([each[0] for each in theirs])) > loader.batch_size:
                fed.append(source := map(joined, zip(*theirs)))
        for batch in source:
            if not _results and (expressions or len(own["steps"]) <= limit):
                kept.append(batch)
            yield batch

    def length(loader, count=DataLoader.__len__):
        """A schedule may be made from it, so the reference takes the ranks' where it is fed."""
        number, key = count(loader), (len(loader.dataset), loader.batch_size)
        own.setdefault("lengths", {})[key] = number
        return logs[0].get("lengths", {}).get(key, number) if logs else number

    def compare(what, mine, theirs, tolerance, floor=0.0):
        error = (mine - theirs).norm() / max(theirs.norm(), floor, 1e-30)
        assert not error > tolerance and mine.isnan().equal(theirs.isnan()), (
            f"parity: {what} is {error:.1%} off the reference run on {against} rank(s), and "
            f"{mine.norm() / theirs.norm():.4g} times its size. The tolerance is {tolerance:.1%}."
        )

    def find_shard(log, name, reference):
        """Add a small shard's elements to the reference, if their first values identify them."""
        start, key = reference["start"], (id(log), name)
        values, order = torch.cat([*start.values()]).sort()
        low, high = (torch.searchsorted(values, log["start"][name], right=r) for r in (False, True))
        if (known := high - low == 1).double().mean() < 0.8:
            return None
        for theirs, mine in zip(reference["steps"], log["steps"]):
            parts = [theirs.get(each, [None]) for each in start]
            if name in mine and all(part[0] is not None for part in parts):
                theirs[key] = [torch.cat(each)[order[low[known]]] for each in zip(*parts)]
                mine[name] = [each if each is None else each[known] for each in mine[name]]
        return key

    def judge(logs, reference):
        """Returns how many tensors were compared."""
        count, start, pairs = 0, reference["start"], []
        same = lambda a, b: a.shape == b.shape and a.allclose(b)
        alike = lambda log: log["start"].keys() == start.keys()
        if alike(logs[0]) and not all(same(logs[0]["start"][n], start[n]) for n in start):
            print("The reference run starts from other weights.")
            return 0
        for log in logs:  # A pipeline's stage has some of the parameters, known by their values.
            found = {n: [m for m in start if same(t, start[m])] for n, t in log["start"].items()}
            unique = {name: each[0] for name, each in found.items() if len(each) == 1}
            for name in found.keys() - unique.keys() if start and not alike(log) else []:
                unique[name] = find_shard(log, name, reference)
            pairs.append({name: name for name in start} if alike(log) else unique)
        tolerance = max(log["tolerance"] for log in logs)
        for step, theirs in enumerate(reference["steps"]):
            gradients = [gradient for gradient, _ in theirs.values() if gradient is not None]
            scale = torch.cat(gradients).square().mean().sqrt() if gradients else 0
            for part, what in enumerate(("gradient", "update")):
                for rank, log in enumerate(logs):
                    for name, mine in log["steps"][step].items() if log["steps"][step:] else []:
                        if (other := theirs.get(pairs[rank].get(name))) and other[0] is not None:
                            a = torch.zeros_like(other[0]) if mine[part] is None else mine[part]
                            # Adam turns a gradient that is only rounding error into a full update.
                            clear = ~(other[0].abs() < tolerance * scale * part)
                            where = f"at step {step + 1} on rank {rank}, the {what} of {name}"
                            floor = 0 if part else tolerance * scale * len(a) ** 0.5
                            compare(where, a[clear], other[part][clear], tolerance, floor)
                            count += 1
        steps = min(len(logs[0]["steps"]), len(reference["steps"]))
        if steps and reference["fed"]:  # The learning rate may be scaled, but by one factor.
            rates = [[each[0] for each in log["rates"][:steps]] for log in (logs[0], reference)]
            shapes = [torch.tensor(each) / (max(each) or 1) for each in rates]
            compare("the learning rate's schedule", *shapes, tolerance)
        for name, theirs in reference["values"].items():
            for rank, log in enumerate(logs):
                if name in log["values"] and log["values"][name].shape == theirs.shape:
                    compare(f"on rank {rank}, {name}", log["values"][name], theirs, tolerance)
                    count += 1
        return count

    def finish():
        for expression in expressions:
            try:
                value = eval(expression, globals())
            except NameError:  # Only some ranks may have it.
                continue
            value = value.state_dict() if isinstance(value, torch.nn.Module) else value
            numbers = [v for v in tree_leaves(value) if isinstance(v, (torch.Tensor, int, float))]
            if numbers:
                own["values"][expression] = torch.cat([some(torch.as_tensor(v)) for v in numbers])
        if _results:
            torch.save(own | {"fed": bool(fed)}, f"{_results}/reference {RANK}")
            _store_barrier("reference")
            os._exit(0)
        with tempfile.TemporaryDirectory() as folder:
            if RANK == 0:
                _store.set("results", folder)
            torch.save(own, f"{_store.get('results').decode()}/{RANK}")
            _store_barrier("results")
            if RANK:
                return
            env = dict(os.environ, REFERENCE_FOLDER=folder, REFERENCE_OF=str(size))
            env |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(against))
            env["TORCHELASTIC_USE_AGENT_STORE"] = "True"
            options = dict(cwd=os.path.dirname(_script), stdout=subprocess.DEVNULL)
            envs = [dict(env, RANK=str(n), LOCAL_RANK=str(n)) for n in range(against)]
            runs = [subprocess.Popen([sys.executable, _script], env=e, **options) for e in envs]
            if any([run.wait() for run in runs]):
                print("Not checked, since the reference run failed.")
            elif count := judge(load(folder, range(size)), *load(folder, ["reference 0"])):
                print(f"No difference from the reference run in {count} comparisons.")
            else:
                print("Not checked, since nothing could be matched with the reference run.")

    torch.nn.modules.module.register_module_forward_hook(ran)
    before_step(stepping)
    after_step(stepped)
    DataLoader.__iter__, DataLoader.__len__ = batches, length
    return finish'''
