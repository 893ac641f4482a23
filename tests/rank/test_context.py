"""Calls say where in the user's model they were made: module, phase, mesh dimension and thread."""

import pytest
from helpers import fails, passes

BLOCKS = """
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)
    def forward(self, x):
        return x + self.down(self.up(x).relu())

class Net(nn.Module):
    def __init__(self, make=Block):
        super().__init__()
        self.first = nn.Linear(8, 8)
        self.layers = nn.ModuleList(make() for _ in range(2))
    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = layer(x)
        return x

torch.manual_seed(0)
PLAN = {"up": ColwiseParallel(), "down": RowwiseParallel()}
"""
STEP = "model(torch.ones(2, 8)).sum().backward()"


def prepared(labs, ranks):
    lab = labs(ranks)
    passes(lab, BLOCKS)
    return lab


@pytest.fixture
def lab(labs):
    return prepared(labs, 2)


def places(result, rank=0):
    return [(c.op, c.module, c.phase, c.mesh_dim) for c in result.calls if c.rank == rank]


def test_a_plain_call_has_no_place(lab):
    (call, _) = passes(lab, "dist.barrier()").calls
    assert (call.module, call.phase, call.mesh_dim, call.splits) == (None,) * 4
    assert call.thread == "MainThread"


def test_fsdp2_with_tensor_parallelism(labs):
    lab = prepared(labs, 4)
    code = """
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        model = Net()
        for layer in model.layers:
            parallelize_module(layer, mesh["tp"], PLAN)
            fully_shard(layer, mesh=mesh["dp"])
        fully_shard(model, mesh=mesh["dp"])
        """
    passes(lab, code)
    seen = places(passes(lab, STEP))
    expected = [("all_gather", "", "forward", "dp"), ("reduce_scatter", "", "backward", "dp")]
    for layer in "layers.0", "layers.1":
        expected += [
            ("all_gather", layer, "forward", "dp"),
            ("all_reduce", f"{layer}.down", "forward", "tp"),
            ("all_gather", layer, "backward", "dp"),
            ("all_reduce", f"{layer}.up", "backward", "tp"),
            ("reduce_scatter", layer, "backward", "dp"),
        ]
    assert sorted(seen, key=str) == sorted(expected, key=str)
    code = "nn.utils.clip_grad_norm_(model.layers[0].up.parameters(), 1.0)"
    assert {phase for _, _, phase, _ in places(passes(lab, code))} == {"optimizer"}


def test_a_mesh_of_one_dimension_uses_the_default_group(lab):
    code = """
        mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
        model = parallelize_module(Block(), mesh, PLAN)
        """
    passes(lab, code)
    code = """
        model(torch.ones(2, 8)).sum().item()
        dist.all_reduce(torch.ones(1), group=mesh.get_group("tp"))
        dist.all_reduce(torch.ones(1))
        """
    assert places(passes(lab, code)) == [
        ("all_reduce", "down", "forward", "tp"),
        ("all_reduce", None, None, "tp"),
        ("all_reduce", None, None, None),
    ]


@pytest.mark.parametrize("hook", ["None", "default_hooks.fp16_compress_hook"])
def test_a_ddp_bucket_names_its_parameters(lab, hook):
    code = f"""
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
        model = nn.parallel.DistributedDataParallel(Net(), bucket_cap_mb=0.0005)
        if hook := {hook}: model.register_comm_hook(None, hook)
        {STEP}
        {STEP}
        """
    passes(lab, code)
    calls = [call for call in passes(lab, STEP).calls if call.rank == 0]
    names = lab["[name for name, _ in model.module.named_parameters()]"][0]
    assert sorted(name for call in calls for name in call.parameters) == sorted(names)
    assert {call.phase for call in calls} == {"backward"}
    assert calls[0].module == "layers.1.down"


def test_layers_written_by_hand(lab):
    code = """
        class Copy(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x): return x.clone()
            @staticmethod
            def backward(ctx, grad):
                dist.all_reduce(grad := grad.contiguous())
                return grad

        class Cut(Block):
            def forward(self, x):
                y = super().forward(Copy.apply(x))
                dist.all_reduce(y.detach().clone())
                return y

        class Averaging(torch.optim.SGD):
            def step(self): dist.barrier()

        model = Net(Cut)
        model.first.bias.register_post_accumulate_grad_hook(lambda p: dist.all_reduce(p.grad))
        model(torch.ones(2, 8)).sum().backward()
        Averaging(model.parameters()).step()
        """
    assert [place[1:3] for place in places(passes(lab, code))] == [
        ("layers.0", "forward"),
        ("layers.1", "forward"),
        ("layers.1", "backward"),
        ("layers.0", "backward"),
        ("first", "backward"),
        (None, "optimizer"),
    ]


def test_wrappers_leave_no_prefix(lab):
    code = """
        from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
        class Loud(nn.Linear):
            def forward(self, x):
                dist.barrier()
                return super().forward(x)
        model = nn.parallel.DistributedDataParallel(Net(lambda: checkpoint_wrapper(Loud(8, 8))))
        """
    passes(lab, code)
    barriers = [place[1:3] for place in places(passes(lab, STEP)) if place[0] == "barrier"]
    assert barriers == [
        ("layers.0", "forward"),
        ("layers.1", "forward"),
        ("layers.1", "backward"),
        ("layers.0", "backward"),
    ]


def test_a_pipeline_s_messages(lab):
    code = """
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
        model = Net()
        group = init_device_mesh("cpu", (2,), mesh_dim_names=("pp",)).get_group()
        stage = PipelineStage(model.layers[rank], rank, 2, device, group=group)
        schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
        def step():
            schedule.step(target=torch.ones(4, 8)) if rank else schedule.step(torch.ones(4, 8))
        step()
        """
    passes(lab, code)
    result = passes(lab, "step()")
    own = [(c.op, c.module, c.phase, c._microbatch) for c in result.calls if c.rank == 1]
    assert sorted(own) == [
        ("recv", "layers.1", "forward", 0),
        ("recv", "layers.1", "forward", 1),
        ("send", "layers.1", "backward", 0),
        ("send", "layers.1", "backward", 1),
    ]


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_code(lab, backend):
    code = f"""
        mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
        net = Net()
        for layer in net.layers: parallelize_module(layer, mesh, PLAN)
        model = torch.compile(net, backend={backend!r})
        """
    passes(lab, code)
    # inductor's backward graph does not say which forward nodes it is for.
    backward = ["", ""] if backend == "inductor" else ["layers.1.up", "layers.0.up"]
    for _ in range(2):
        assert places(passes(lab, STEP, timeout=600)) == [
            ("all_reduce", "layers.0.down", "forward", "tp"),
            ("all_reduce", "layers.1.down", "forward", "tp"),
            *(("all_reduce", module, "backward", "tp") for module in backward),
        ]


COMPILED = {
    "each block": "for layer in model.layers: layer.compile(backend=backend)\nstep = model",
    "a function": "step = torch.compile(lambda x: model(x), backend=backend)",
    "a Sequential": """
        model = nn.Sequential(OrderedDict(layers=nn.Sequential(*model.layers)))
        step = torch.compile(model, backend=backend)""",
}


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
@pytest.mark.parametrize("part", COMPILED)
def test_other_ways_to_compile(lab, part, backend):
    code = f"""
        from collections import OrderedDict
        torch.compiler.reset()
        mesh, model, backend = init_device_mesh("cpu", (2,)), Net(), {backend!r}
        for layer in model.layers: parallelize_module(layer, mesh, PLAN)
        """
    passes(lab, code)
    passes(lab, COMPILED[part])
    result = passes(lab, "step(torch.ones(2, 8)).sum().item()", timeout=600)
    assert [place[1] for place in places(result)] == ["layers.0.down", "layers.1.down"]


@pytest.mark.parametrize(
    ("fault", "kind"),
    [("if rank != 3: along('tp')", "hang"), ("along('tp', 2 if rank == 3 else 1)", "mismatch")],
)
def test_sibling_groups_tell_which_of_two_ranks_is_at_fault(labs, fault, kind):
    lab = prepared(labs, 4)
    code = """
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        def along(name, size=1): dist.all_reduce(torch.ones(size), group=mesh.get_group(name))
        """
    passes(lab, code)
    finding = fails(lab, f"along('tp')\n{fault}\nalong('dp')", kind)
    assert finding.ranks == (3,), finding.message
    assert "the tp group of ranks 2, 3" in finding.message


def test_splits_are_in_rows_and_a_thread_has_its_name(lab):
    code = """
        import threading
        sent, expected = [[1, 2], [3, 4]][rank], [[1, 3], [2, 4]][rank]
        arguments = torch.empty(sum(expected), 5), torch.ones(sum(sent), 5), expected, sent
        thread = threading.Thread(target=dist.all_to_all_single, args=arguments, name="router")
        thread.start()
        thread.join()
        """
    call = passes(lab, code).calls[0]
    assert (call.splits, call.thread, call.line) == (((1, 2), (1, 3)), "router", 5)


PARKED = {
    "event": "threading.Event().wait()",
    "lock": "taken.acquire()",
    "with": "with taken: pass",
    "queue": "queue.Queue().get()",
}
THREADS = "import queue, threading, time; taken = threading.Lock(); taken.acquire()\n"


@pytest.mark.parametrize("wait", PARKED.values(), ids=PARKED)
def test_a_rank_that_waits_for_nobody_is_part_of_a_hang(lab, wait):
    finding = fails(lab, f"{THREADS}if rank:\n    {wait}\ndist.barrier()", "hang", timeout=60)
    assert "waits for a lock, event or queue" in finding.message


@pytest.mark.parametrize(
    "wait",
    [
        "taken.acquire(timeout=2)",
        "threading.Timer(2, taken.release).start(); taken.acquire()",
        "import concurrent.futures as f; f.ThreadPoolExecutor().submit(time.sleep, 2).result()",
    ],
    ids=["timeout", "timer", "pool"],
)
def test_a_wait_that_will_end_is_no_hang(lab, wait):
    assert passes(lab, f"{THREADS}if rank:\n    {wait}\ndist.barrier()").ok
