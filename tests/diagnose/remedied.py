"""For each piece of advice, a program that gets it, and what following the advice changes there.

`«a¦b»` is `a` in the faulty program and `b` in the fixed one, whose asserts check its result.
They run on 2 ranks, after `PRELUDE`.
"""

import re
import textwrap
from typing import NamedTuple

from rankbook._diagnose.remedies import Advice

PRELUDE = """
import contextlib, datetime, tempfile, threading
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
torch.manual_seed(0)
x, peer = torch.ones(1), 1 - rank
mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
def total(value):
    dist.all_reduce(value := torch.as_tensor(value).clone())
    return value.tolist()
def same(*tensors):
    return all(total(t.detach()) == (2 * t).tolist() for t in tensors)
class Two(nn.Module):
    def __init__(self, forward, size=1):
        super().__init__()
        self.a, self.b, self.run = nn.Linear(size, size), nn.Linear(size, size), forward
    def forward(self, *args):
        return self.run(self, *args)
    def generate(self, t):
        return self.b(self.a(t))
"""
_STAGES = """
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
    layers = [nn.Linear(4, 8), nn.Linear(8, 2)]
    def pipeline(layer, **shapes):
        stage = PipelineStage(layer, rank, 2, device, **shapes)
        return ScheduleGPipe(stage, 2, loss_fn=lambda out, target: out.sum())
    def step(schedule, batch):
        out = schedule.step(target=batch) if rank else schedule.step(batch)
        assert rank == 0 or torch.allclose(out, layers[1](layers[0](batch)))
"""


class Remedied(NamedTuple):
    code: str
    # The lab's backend, and for each of the two programs, the ranks that it is sent to.
    mode: str = "gloo"
    on: tuple = (None, None)

    def version(self, fixed):
        code = textwrap.dedent(self.code).lstrip("\n")
        code = re.sub(r"«(.*?)¦(.*?)»", r"\2" if fixed else r"\1", code)
        return code if fixed else code.replace("assert ", "")


# Only a GPU or NCCL gives these findings, so nothing here can follow the advice.
NEEDS_A_GPU = {Advice.TO_DEVICE, Advice.OWN_GPU, Advice.LOCAL_RANK, Advice.CPU_DATASET}
NEEDS_A_GPU |= {Advice.EVEN_SPLITS, Advice.ALLOCATOR}
_PROGRAMS = {
    Advice.EVERY_RANK: """
        «¦mean = total(x)[0] / 2»
        if rank == 0:
            assert «total(x)[0] / 2¦mean» == 1
        """,
    Advice.UNWRAP: """
        model = DDP(nn.BatchNorm1d(1)).eval()
        if rank == 0:
            assert model«¦.module»(x[None]).round().item() == 1
        """,
    Advice.AGREE: """
        for epoch in range(5):
            done = total(x)[0] + epoch > 3 + rank
            if «done¦total(int(done))»:
                break
        assert epoch == 2
        """,
    Advice.EQUAL_LOOPS: """
        seen = 0
        for n in range(2 + rank):
            seen += «total(n)¦n»
        assert «seen¦total(seen)» == 4
        """,
    Advice.JOIN: """
        model = DDP(nn.Linear(1, 1))
        with «contextlib.nullcontext()¦model.join()»:
            for batch in [x] * (1 + rank):
                model(batch).sum().backward()
        assert same(model.module.weight)
        """,
    Advice.EQUAL_BATCHES: """
        model, batches = fully_shard(nn.Linear(1, 2)), [x] * (1 + rank)
        for batch in «batches¦(batches * 2)[:2]»:
            model(batch).sum().backward()
        assert model.bias.grad.full_tensor().tolist() == [2, 2]
        """,
    Advice.AFTER_CATCHING: """
        seen = []
        for n in range(2):
            try:
                value = 1 // (n + peer)
            except ZeroDivisionError:
                «continue¦value = 0»
            seen.append(total(value))
        assert seen == [1, 1]
        """,
    Advice.FIND_UNUSED: """
        net = Two(lambda self, t: self.b(self.a(t)) if rank else self.a(t))
        model = DDP(net«¦, find_unused_parameters=True»)
        model(x).sum().backward()
        assert net.b.bias.grad == 0.5
        """,
    Advice.FIXED_ORDER: """
        sums = dict([("a", x), ("b", torch.ones(2))][:: peer - rank])
        for name in «sums¦sorted(sums)»:
            assert total(sums[name]) == [2] * len(sums[name])
        """,
    Advice.SAME_KEYS: """
        counts, keys = dict.fromkeys(["a", "ab"][rank], 1), [None, None]
        «¦dist.all_gather_object(keys, [*counts])»
        sums = {key: total(counts.get(key, 0)) for key in «counts¦sorted({*keys[0], *keys[1]})»}
        assert sums == {"a": 2, "b": 1}
        """,
    Advice.SAME_ORDER: """
        calls = [lambda: dist.broadcast(x, 0), lambda: dist.all_reduce(x)]
        calls[«rank¦0»](); calls[«peer¦1»]()
        assert x == 2
        """,
    Advice.EACH_OTHER: """
        groups = [dist.new_group(), dist.new_group()]
        dist.all_reduce(x, group=groups[«rank¦0»]); dist.all_reduce(x, group=groups[«peer¦1»])
        assert x == 4
        """,
    Advice.SKIPPED: """
        hooks = [lambda: dist.all_reduce(x), «lambda: None¦lambda: dist.all_reduce(x)»]
        hooks[rank]()
        assert x == 2
        """,
    Advice.NEW_GROUP: """
        own = «dist.new_group([rank])¦[dist.new_group([r]) for r in range(2)][rank]»
        dist.all_reduce(x, group=own)
        assert x == 1
        """,
    Advice.LOCAL_GROUP: """
        alone = dist.new_group([0])
        both = dist.new_group([0, 1]«, use_local_synchronization=True¦»)
        dist.all_reduce(x, group=both)
        assert x == 2
        """,
    Advice.SEND_THE_CELL: Remedied("assert total(x) == [2]", on=(0, None)),
    Advice.GRAPH: """
        from torch.distributed.nn.functional import all_reduce
        w = nn.Parameter(x.clone())
        summed = all_reduce(w * 1)
        [summed, w«¦ + 0 * summed»][rank].sum().backward()
        assert w.grad == 1 + rank
        """,
    Advice.SAME_PASSES: """
        model = fully_shard(nn.Linear(1, 2))
        if «rank == 0¦True»:
            out = model(x)
        «¦assert same(out)»
        """,
    Advice.OWN_GROUP: """
        group, made, done = «None¦dist.new_group()», threading.Event(), threading.Event()
        def background():
            dist.broadcast(torch.ones(2), 0, group, async_op=True); made.set(); done.wait(5)
        thread = threading.Thread(target=background, daemon=True)
        try:
            if rank: thread.start(); made.wait()
            work = dist.all_reduce(x, async_op=True)
            if not rank: thread.start(); made.wait()
            work.wait()
        finally:
            done.set()
        assert x == 2
        """,
    Advice.MATCHING_RECV: """
        if rank == 0: dist.send(x + 1, 1)
        «¦if rank == 1: dist.recv(x, 0)»
        «¦assert x == 1 + rank»
        """,
    Advice.SWAP: """
        calls = [lambda: dist.send(torch.ones(1) * rank, peer), lambda: dist.recv(x, peer)]
        calls[«0¦rank»](); calls[«1¦peer»]()
        assert x == peer
        """,
    Advice.MESSAGE_GROUP: """
        group = dist.new_group()
        dist.recv(x, 0«¦, group») if rank else dist.send(x + 1, 1, group)
        assert x == 1 + rank
        """,
    Advice.TAGS: """
        dist.recv(x, 0, tag=«1¦2») if rank else dist.send(x + 1, 1, tag=2)
        assert x == 1 + rank
        """,
    Advice.BATCHED: Remedied(
        """
        def batched(*args): dist.batch_isend_irecv([dist.P2POp(*args)])[0].wait()
        «dist.recv(¦batched(dist.irecv, »x, 0) if rank else batched(dist.isend, x + 1, 1)
        assert x.item() == 1 + rank
        """,
        "queued",
    ),
    Advice.ONE_DTYPE: "assert total([x, x.int()][rank]«¦.float()») == [2]",
    Advice.PAD: """
        own = torch.ones(1 + rank)
        «¦own = nn.functional.pad(own, (0, 2 - len(own)))»
        dist.all_gather(parts := [own.clone(), own.clone()], own)
        assert torch.cat(parts).tolist() == [1, 0, 1, 1]
        """,
    Advice.SEND_SHAPE: """
        size = torch.tensor(1 + 2 * peer)
        «¦dist.broadcast(size, 0)»
        dist.broadcast(data := torch.full((size,), peer), 0)
        assert data.tolist() == [1, 1, 1]
        """,
    Advice.ONE_SHAPE: "assert total(torch.ones(2 + rank)«¦.sum()») == 5",
    Advice.IF_MEANT: """
        if rank == 0:
            dist.broadcast(x + 1, 0)
        else:
            dist.broadcast(x := torch.zeros(1«, dtype=torch.long¦»), 0)
        assert x == 1 + rank
        """,
    Advice.ONE_ROOT: "dist.broadcast(x := x * rank, «rank¦1»); assert x == 1",
    Advice.ONE_REDUCE_OP: """
        dist.all_reduce(x, [dist.ReduceOp.SUM, dist.ReduceOp.MAX][«rank¦0»])
        assert x == 2
        """,
    Advice.ONE_FUNCTION: """
        dist.all_reduce(x := [x, x«.to_sparse()¦»][rank])
        assert x == 2
        """,
    Advice.LIST_LENGTH: """
        dist.broadcast_object_list(names := [["a", "b"], [None]«¦ * 2»][rank])
        assert names == ["a", "b"]
        """,
    Advice.BUFFER: """
        dist.recv(x := torch.zeros(«1¦2»), 0) if rank else dist.send(x := torch.ones(2), 1)
        assert x.tolist() == [1, 1]
        """,
    Advice.SPLITS: """
        sent, awaited = [1, 2], «[1, 2]¦[1 + rank] * 2»
        dist.all_to_all_single(got := torch.zeros(sum(awaited)), torch.ones(3), awaited, sent)
        assert got.all()
        """,
    Advice.ROW_SHAPE: """
        rows = torch.full((2, «1 + rank¦2»), rank)
        dist.all_to_all_single(got := rows.clone(), rows, [1, 1], [1, 1])
        assert got.tolist() == [[0, 0], [1, 1]]
        """,
    Advice.UNDER_JOIN: """
        model, steps = DDP(nn.Linear(1, 1)), 0
        with model.join():
            for _ in range(1 + rank):
                model(x).sum().backward()
                steps += «total(1)¦1»
        assert total(steps) == 3
        """,
    Advice.SAME_DDP: """
        model = DDP(nn.Linear(1, 1))
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
        «if rank: ¦»model.register_comm_hook(None, fp16_compress_hook)
        model(x * rank).sum().backward()
        assert model.module.weight.grad == 0.5
        """,
    Advice.SAME_FSDP: """
        policy = MixedPrecisionPolicy([torch.float64, torch.float32][«rank¦0»])
        assert same(fully_shard(nn.Linear(1, 2), mp_policy=policy)(x))
        """,
    Advice.ONE_GLOBAL_TENSOR: """
        own = torch.ones(2 - rank)
        whole = DTensor.from_local(own, mesh, [Shard(0)]«¦, shape=(3,), stride=(1,)»).full_tensor()
        assert whole.tolist() == [1, 1, 1]
        """,
    Advice.SAME_MODULES: """
        model = Two(lambda self, t: «[self.a, self.b][rank](t)¦[self.a(t), self.b(t)][rank]», 2)
        wanted = [model.a, model.b][rank](torch.ones(2))
        for part in (model.a, model.b, model): fully_shard(part)
        assert torch.allclose(model(torch.ones(2)), wanted)
        """,
    Advice.SAME_PARAMETERS: """
        def forward(self, t):
            return self.a(t).sum() + (self.b(t).sum() if rank else «0¦self.b(t[:0]).sum()»)
        model = fully_shard(Two(forward, 2))
        model(torch.ones(1, 2)).backward()
        assert model.b.bias.grad.full_tensor().tolist() == [0.5, 0.5]
        """,
    Advice.OWN_OUTPUTS: """
        parts = «[torch.empty(1)] * 2¦[torch.empty(1) for _ in range(2)]»
        dist.all_gather(parts, x * rank)
        «¦assert torch.cat(parts).tolist() == [0, 1]»
        """,
    Advice.COPY_BACK: """
        grid = torch.full((2, 2), float(rank))
        dist.broadcast(column := grid[:, 0]«¦.contiguous()», 1)
        «¦grid[:, 0] = column; assert grid.tolist() == [[1, rank]] * 2»
        """,
    Advice.ONE_LAYOUT: """
        grid = torch.tensor([[0.0, 1], [0, 0]])
        dist.all_reduce(grid := [grid, grid.T][rank]«¦.contiguous()»)
        «¦assert grid.tolist() == [[0, 1], [1, 0]]»
        """,
    Advice.WAIT: """
        work = dist.all_reduce(x, async_op=True)
        «x.item(); work.wait()¦work.wait(); assert x == 2»
        """,
    Advice.WAIT_OR_CLONE: """
        work = dist.irecv(x, 0) if rank else dist.isend(x«¦.clone()», 1)
        if rank == 0: x += 1
        work.wait()
        «¦assert x == 1 + peer»
        """,
    Advice.KEEP_HANDLE: """
        dist.recv(x, 0) if rank else dist.isend(x + 1, 1)«¦.wait()»;
        assert x == 1 + rank
        """,
    Advice.NONFINITE: """
        losses = torch.ones(rank)
        mean = total(losses.«mean()¦sum()») / total(len(losses))
        «¦assert mean == 1»
        """,
    Advice.WIDER: """
        summed = total(torch.tensor(4e4).half()«¦.float()»)
        «¦assert summed == 8e4»
        """,
    Advice.MESH_REPLICAS: """
        model = nn.Sequential(nn.LayerNorm(2), nn.Linear(2, 2), nn.Linear(2, 2))
        parallelize_module(model, mesh, {"1": ColwiseParallel(), "2": RowwiseParallel()})
        opt = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
        model(torch.tensor([[0.5, «rank¦1»]])).square().sum().backward()
        opt.step()
        «¦assert same(model[0].weight)»
        """,
    Advice.DDP_REPLICAS: """
        model = DDP(nn.Linear(1, 1))
        model«.module¦»(x * rank).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        «¦assert same(model.module.weight)»
        """,
    Advice.DETACH: """
        w, running = nn.Parameter(torch.ones(1 << 18)), 0
        for step in range(40):
            running = running + (w * 1).square().mean()«¦.item()»
            dist.all_reduce(x)
        assert running == 40
        """,
    Advice.REGISTER_METHOD: """
        wanted = (model := Two(None, 2)).generate(torch.ones(2))
        fully_shard(model)
        «¦register_fsdp_forward_method(model, "generate")»
        assert torch.allclose(model.generate(torch.ones(2)), wanted)
        """,
    Advice.CALL_MODULE: """
        wanted = (model := Two(Two.generate, 2))(torch.ones(2))
        fully_shard(model)
        assert torch.allclose(model«.forward¦»(torch.ones(2)), wanted)
        """,
    Advice.INSIDE_FORWARD: """
        wanted = torch.ones(2) @ (model := Two(None, 2)).b.weight
        fully_shard(model)
        «¦model.unshard()»
        assert torch.allclose(torch.ones(2) @ model.b.weight, wanted)
        «¦model.reshard()»
        """,
    Advice.SHARD_ALIKE: """
        wanted = 2 * (model := nn.Linear(2, 2)).weight.detach()
        «¦fully_shard(model)»
        average = {"weight": model.weight.detach().clone()}
        «fully_shard(model)¦»
        with torch.no_grad(): average["weight"].add_(model.weight)
        assert average["weight"].full_tensor().equal(wanted)
        """,
    Advice.LOCAL_SIZE: """
        def forward(self, t):
            return self.b(self.a(t).view(3, self.heads, 2).softmax(-1).flatten(1))
        model = Two(forward, 8); model.heads = 4
        wanted = model(batch := torch.rand(3, 8))
        parallelize_module(model, mesh, {"a": ColwiseParallel(), "b": RowwiseParallel()})
        «¦model.heads //= 2»
        assert torch.allclose(model(batch), wanted, atol=1e-6)
        """,
    Advice.COLUMNS_THEN_ROWS: """
        wanted = (model := Two(Two.generate, 4))(batch := torch.rand(3, 4))
        parallelize_module(model, mesh, {"a": ColwiseParallel(«¦output_layouts=Replicate()»)})
        assert torch.allclose(model(batch), wanted, atol=1e-6)
        """,
    Advice.WHOLE_INPUT: """
        wanted = (model := Two(Two.generate, 4))(batch := torch.rand(3, 4))
        parallelize_module(model, mesh, {"b": RowwiseParallel(«¦input_layouts=Replicate()»)})
        assert torch.allclose(model(batch), wanted, atol=1e-6)
        """,
    Advice.STAGE_ORDER: _STAGES + "    step(pipeline(layers[«0¦rank»]), torch.ones(4, 4))",
    Advice.STAGE_SHAPES: _STAGES
    + """
    schedule = pipeline(layers[rank])
    for batch in torch.ones(6, 4).split(4)«¦[:-1]»:
        step(schedule, batch)
    """,
    Advice.TIMEOUT: """
        group = dist.new_group(timeout=datetime.timedelta(seconds=«0.3¦60»))
        if rank: threading.Event().wait(1)
        dist.all_reduce(x, group=group)
        assert x == 2
        """,
    Advice.INIT_ONCE: """
        «¦if not dist.is_initialized(): »dist.init_process_group("gloo")
        assert total(1) == 2
        """,
    Advice.GLOBAL_RANK: """
        own = [dist.new_group([r]) for r in range(2)][rank]
        dist.broadcast(x, «0¦rank», own)
        assert x == 1
        """,
    Advice.UNUSED: """
        net = Two(lambda self, t: self.a(t))
        «¦net.b.requires_grad_(False)»
        # The error is raised anew, as a trainer may do, so that only its text is left.
        model, problem = DDP(net), None
        try:
            for _ in range(2): model(x).sum().backward()
        except RuntimeError as error:
            problem = str(error)
        if problem: raise RuntimeError(problem)
        assert same(net.a.weight.grad)
        """,
    Advice.REENTRANT: """
        def forward(self, t):
            t = self.b(t)
            for _ in range(2): t = checkpoint(self.a, t, use_reentrant=«True¦False»)
            return t
        model = DDP(Two(forward))
        model(x.clone().requires_grad_() * rank).sum().backward()
        assert same(model.module.a.weight.grad)
        """,
    Advice.STATIC_GRAPH: """
        net = Two(lambda self, t, n: [self.a, self.b][n // 2](t))
        model = DDP(net, «static_graph¦find_unused_parameters»=True)
        for n in range(4): model(x, n).sum().backward()
        assert net.b.bias.grad == 2
        """,
    Advice.MODEL_SIZE: """
        size = «1 + rank¦total(1 + rank)»
        assert same(DDP(nn.Linear(1, size)).module.weight)
        """,
    Advice.FROM_LOCAL: """
        mask = torch.ones(2)
        «¦mask = DTensor.from_local(mask, mesh, [Replicate()])»
        assert (distribute_tensor(torch.ones(2), mesh) + mask).full_tensor().tolist() == [2, 2]
        """,
    Advice.FOREACH: """
        parts = [distribute_tensor(torch.ones(2), mesh, [Shard(0)]), torch.ones(2)]
        parts = [*map(nn.Parameter, parts)]
        for part in parts: part.sum().backward()
        torch.optim.Adam(parts, lr=1, foreach=«True¦False»).step()
        assert parts[0].full_tensor().sum() == parts[1].sum() < 1e-3
        """,
    Advice.TO_LOCAL: """
        if not hasattr(torch.ops.remedied, "twice"):
            twice = torch.library.Library("remedied", "DEF")
            twice.define("twice(Tensor t) -> Tensor")
            twice.impl("twice", lambda t: 2 * t, "CompositeExplicitAutograd")
        assert torch.ops.remedied.twice(distribute_tensor(x, mesh)«¦.full_tensor()») == 2
        """,
    Advice.ONE_MESH: """
        meshes = [mesh, init_device_mesh("cpu", (2,), mesh_dim_names=("dp",))]
        parts = [nn.Parameter(distribute_tensor(x.clone(), each)) for each in meshes]
        for part in parts: part.sum().backward()
        for group in «[parts]¦[parts[:1], parts[1:]]»:
            assert nn.utils.clip_grad_norm_(group, 1, foreach=False).full_tensor() == 1
        """,
    Advice.MESH_SIZE: 'assert init_device_mesh("cpu", (2, «2¦1»)).size() == 2',
    Advice.TO_EMPTY: """
        model = fully_shard(nn.Linear(1, 2, device="meta"))
        «¦model.to_empty(device="cpu"); [nn.init.ones_(p) for p in model.parameters()]»
        assert model(x).tolist() == [2, 2]
        """,
    Advice.OWN_SHARD: """
        model = Two(lambda self, t: self.b(self.a(t).double()), 2); model.b.double()
        «¦fully_shard(model.b)»
        assert same(fully_shard(model)(torch.ones(2)))
        """,
    Advice.NO_DATA: """
        model = Two(lambda self, t: self.a.weight[0]«¦.clone()», 2)
        fully_shard(model, reshard_after_forward=True)
        with torch.no_grad():
            row = model(x)
        assert same(row.view(2, 1).mm(x[None]))
        """,
    Advice.RECOMPUTED: """
        cache, w = [], nn.Parameter(x.clone())
        def block(t):
            «cache.append(t)¦»
            return torch.cat([*cache, t]).square()
        checkpoint(block, w, use_reentrant=False).sum().backward()
        assert w.grad == 2
        """,
    Advice.STATE_DICT: """
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import get_model_state_dict
        dist.broadcast_object_list(folder := [rank or tempfile.mkdtemp(dir=SCRATCH)])
        saved, fresh = DDP(nn.Linear(1, 1)), nn.Linear(1, 1)
        dcp.save(«saved.state_dict()¦get_model_state_dict(saved)», checkpoint_id=folder[0])
        dcp.load(«fresh.state_dict()¦get_model_state_dict(fresh)», checkpoint_id=folder[0])
        assert fresh.weight == saved.module.weight
        """,
    Advice.SPLITS_SUM: """
        rows, splits = torch.full((2, 3), rank), [«3, 3¦1, 1»]
        dist.all_to_all_single(got := rows.clone(), rows, splits, splits)
        assert got[:, 0].tolist() == [0, 1]
        """,
    Advice.PORT: """
        first = dist.TCPStore("127.0.0.1", 0, is_master=True)
        second = dist.TCPStore("127.0.0.1", «first.port¦0», is_master=True)
        assert second.add("n", 1) == 1
        """,
    Advice.CONTIGUOUS: Remedied(
        """
        dist.all_reduce(column := torch.ones(2, 2)[:, 0]«¦.contiguous()»)
        assert column.tolist() == [2, 2]
        """,
        "queued",
    ),
    Advice.INDEX: Remedied(
        "assert len(nn.Embedding(«4¦5», 1)(torch.tensor([4 * rank])).tolist()) == 1", "queued"
    ),
}
PROGRAMS = {
    advice: Remedied(program) if isinstance(program, str) else program
    for advice, program in _PROGRAMS.items()
}
