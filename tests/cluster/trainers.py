"""One small network under each kind of parallelism, with a place to fail at each point of a step.

It runs on the ranks. The loop clears its gradients last, so that any which a failure leaves count.
"""

import contextlib
import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp, pipelining
from torch.distributed.algorithms.ddp_comm_hooks import (
    default_hooks,
    post_localSGD_hook,
    powerSGD_hook,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, distribute_tensor, parallel

RANK, SIZE = dist.get_rank(), dist.get_world_size()
MESH = init_device_mesh("cpu", (SIZE,))
WIDTH, ROWS = 6, 24
# The point at which this rank is to fail next, and how often it is first to pass there.
armed = {}


def divide(point):
    raise ZeroDivisionError(point)


# What it does there.
faults = [divide]


def reach(point):
    if point in armed:
        armed[point] -= 1
        if armed[point] < 0:
            armed.clear()
            faults[-1](point)


class Block(nn.Module):
    def __init__(self, fails):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.fails = fails

    def forward(self, x):
        hidden = self.up(x).tanh()
        if self.fails:
            reach("in forward")
            if hidden.requires_grad:
                hidden.register_hook(lambda _: reach("in backward"))
        return x + self.down(hidden) * getattr(self, "scale", 1)


def network(blocks=3, buffer=False, unused=False):
    torch.manual_seed(1)
    net = nn.Sequential(*(Block(fails=at == 1) for at in range(blocks)))
    if buffer:
        net[0].register_buffer("scale", torch.full((WIDTH,), 0.5))
    if unused:
        net[1].spare = nn.Linear(2, 2)
    return net


def batch(step):
    return torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(step))


def loss_of(output, _=None):
    return output.square().mean()


def optimizer_of(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


class Trainer:
    tolerance, microbatches = 1e-5, 1

    def __init__(self, net):
        armed.clear()
        del faults[1:]
        self.plain = copy.deepcopy(net)
        self.model = self.wrap(net)
        self.optimizer, self.plain_optimizer = self.optimize(), optimizer_of(self.plain)
        self.optimizer.register_step_post_hook(self._count)
        self.steps = self.plain_steps = 0

    def optimize(self):
        return optimizer_of(self.model)

    def _count(self, *_):
        self.steps += 1

    def rows(self, step):
        return batch(step).chunk(SIZE)[RANK]

    def without_sync(self):
        return self.model.no_sync()

    def passes(self, step):
        *early, last = self.rows(step).chunk(self.microbatches)
        for rows in early:
            with self.without_sync():
                (loss_of(self.model(rows)) / self.microbatches).backward()
        loss = loss_of(self.model(last)) / self.microbatches
        reach("before backward")
        loss.backward()

    def arm(self, point, fault=divide):
        armed.update(self.visits(point))
        faults.append(fault)

    def visits(self, point):
        return {point: self.microbatches - 1 if point.startswith("in ") else 0}

    def iterate(self, step):
        reach("before forward")
        self.passes(step)
        reach("before step")
        self.optimizer.step()
        reach("after step")
        self.optimizer.zero_grad()

    def train_plain(self, steps):
        for step in range(self.plain_steps, steps):
            loss_of(self.plain(batch(step))).backward()
            self.plain_optimizer.step()
            self.plain_optimizer.zero_grad()
        self.plain_steps = steps

    def whole(self):
        state = self.model.state_dict()
        return {
            name.removeprefix("module."): each.full_tensor() if isinstance(each, DTensor) else each
            for name, each in state.items()
        }

    def load_checkpoint(self):
        """The single process's parameters, and no momentum on either side."""
        saved, state = self.plain.state_dict(), self.model.state_dict()
        for name, own in state.items():
            state[name] = saved[name.removeprefix("module.")].clone()
            if isinstance(own, DTensor):
                state[name] = distribute_tensor(state[name], own.device_mesh, own.placements)
        self.model.load_state_dict(state)
        self.optimizer.state.clear()
        self.plain_optimizer.state.clear()

    def error_after_three_more(self, done, load):
        # A stage may have been stopped before it came to its own failure.
        armed.clear()
        self.train_plain(done)
        if load:
            self.load_checkpoint()
        for step in range(done, done + 3):
            self.iterate(step)
        self.train_plain(done + 3)
        expected = self.plain.state_dict()
        errors = [(own - expected[name]).abs().max() for name, own in self.whole().items()]
        return torch.stack(errors).max().item() / self.tolerance


class DDP(Trainer):
    def __init__(self, net=None, hook=None, tolerance=1e-5, microbatches=1, **options):
        self.options, self.tolerance, self.microbatches = options, tolerance, microbatches
        super().__init__(net or network())
        if hook:
            hook(self.model)

    def wrap(self, net):
        return nn.parallel.DistributedDataParallel(net, **self.options)


class Delayed(DDP):
    def wrap(self, net):
        return nn.parallel.DistributedDataParallel(
            net,
            delay_all_reduce_named_params=list(net[2].named_parameters("2")),
            param_to_hook_all_reduce=net[0].up.weight,
        )

    def passes(self, step):
        super().passes(step)
        # torch never waits for the delayed all_reduce, and gloo's barrier does.
        dist.barrier()


class ZeRO(DDP):
    def optimize(self):
        parameters = self.model.parameters()
        return ZeroRedundancyOptimizer(parameters, torch.optim.SGD, lr=0.05, momentum=0.9)

    def load_checkpoint(self):
        super().load_checkpoint()
        self.optimizer.optim.state.clear()


class FSDP1(Trainer):
    def __init__(self, microbatches=1, **options):
        self.options, self.microbatches = options, microbatches
        super().__init__(network())

    def wrap(self, net):
        return fsdp.FullyShardedDataParallel(
            net,
            auto_wrap_policy=fsdp.wrap.CustomPolicy(lambda module: module in list(net)[1:]),
            device_id=torch.device("cpu"),
            **self.options,
        )

    def whole(self):
        with self.model.summon_full_params(self.model):
            return {name: each.clone() for name, each in self.model.named_parameters()}

    def load_checkpoint(self):
        with self.model.summon_full_params(self.model), torch.no_grad():
            for name, each in self.model.named_parameters():
                each.copy_(self.plain.get_parameter(name))
        self.optimizer.state.clear()
        self.plain_optimizer.state.clear()


class FSDP2(Trainer):
    def __init__(self, microbatches=1, **options):
        self.options, self.microbatches = options, microbatches
        super().__init__(network())

    def wrap(self, net):
        for module in (*net[1:], net):
            fsdp.fully_shard(module, mesh=MESH, **self.options)
        return net

    @contextlib.contextmanager
    def without_sync(self):
        self.model.set_requires_gradient_sync(False)
        try:
            yield
        finally:
            self.model.set_requires_gradient_sync(True)


class TensorParallel(Trainer):
    def wrap(self, net):
        plan = {"*.up": parallel.ColwiseParallel(), "*.down": parallel.RowwiseParallel()}
        return parallel.parallelize_module(net, MESH, plan)

    def rows(self, step):
        return batch(step)


class Pipeline(Trainer):
    microbatches = 4

    def __init__(self, kind, each=1):
        self.kind, self.each = kind, each
        super().__init__(network(SIZE * each))

    def wrap(self, net):
        own = nn.ModuleDict({str(at): net[at] for at in range(RANK, len(net), SIZE)})
        stages = []
        for at, block in own.items():
            block.fails = True
            stages.append(pipelining.PipelineStage(block, int(at), len(net), torch.device("cpu")))
        given = stages if self.each > 1 else stages[0]
        self.schedule = self.kind(given, self.microbatches, loss_fn=loss_of)
        return own

    def visits(self, point):
        """A schedule has no point between its passes, so that one is a later microbatch."""
        return {"in forward": 2} if point == "before backward" else {point: 0}

    def passes(self, step):
        losses = []
        if RANK == 0:
            self.schedule.step(batch(step))
        elif RANK == SIZE - 1:
            self.schedule.step(target=batch(step), losses=losses)
            assert len(losses) == self.microbatches
        else:
            self.schedule.step()


def python_hook(hook, state=lambda: None):
    # torch refuses its bf16 hook by name on any backend but NCCL.
    def renamed(state, bucket):
        return hook(state, bucket)

    return lambda model: model.register_comm_hook(state(), renamed)


def builtin_hook(name):
    return lambda model: model._register_builtin_comm_hook(getattr(dist.BuiltinCommHookType, name))


def power_sgd():
    """At full rank it loses nothing, so that one process can be compared with it."""
    return powerSGD_hook.PowerSGDState(
        None, matrix_approximation_rank=WIDTH, start_powerSGD_iter=2, min_compression_rate=0
    )


def local_sgd():
    """The ranks reduce their gradients for as long as a test goes on."""
    return post_localSGD_hook.PostLocalSGDState(None, None, start_localSGD_iter=100)


SMALL = 200 / 2**20
# In torch 2.13, DDP's `mixed_precision` needs an accelerator, the quantization hooks raise on gloo,
# and `batched_powerSGD_hook` raises once it compresses.
KINDS = {
    "ddp": DDP,
    "static graph": lambda: DDP(network(unused=True), static_graph=True),
    "unused parameters": lambda: DDP(network(unused=True), find_unused_parameters=True),
    "bucket views": lambda: DDP(gradient_as_bucket_view=True),
    "small buckets": lambda: DDP(bucket_cap_mb=SMALL),
    "buffers": lambda: DDP(network(buffer=True)),
    "no_sync": lambda: DDP(microbatches=2),
    "all options": lambda: DDP(
        network(buffer=True), static_graph=True, gradient_as_bucket_view=True, bucket_cap_mb=SMALL
    ),
    "skip unused": lambda: DDP(
        network(unused=True), find_unused_parameters=True, skip_all_reduce_unused_params=True
    ),
    "bucket list": lambda: DDP(bucket_cap_mb_list=[SMALL, 3 * SMALL], batched_grad_copy=True),
    "no broadcasts": lambda: DDP(
        network(buffer=True), forward_sync_buffers=False, init_sync=False, device_mesh=MESH
    ),
    "delayed all_reduce": Delayed,
    "ZeRO": ZeRO,
    "builtin hook": lambda: DDP(hook=builtin_hook("ALLREDUCE")),
    "builtin fp16 hook": lambda: DDP(hook=builtin_hook("FP16_COMPRESS"), tolerance=5e-4),
    "python hook": lambda: DDP(hook=python_hook(default_hooks.allreduce_hook)),
    "fp16 hook": lambda: DDP(hook=python_hook(default_hooks.fp16_compress_hook), tolerance=5e-4),
    "bf16 hook": lambda: DDP(hook=python_hook(default_hooks.bf16_compress_hook), tolerance=3e-3),
    "PowerSGD": lambda: DDP(
        hook=python_hook(powerSGD_hook.powerSGD_hook, power_sgd), tolerance=1e-4
    ),
    "local SGD": lambda: DDP(hook=python_hook(post_localSGD_hook.post_localSGD_hook, local_sgd)),
    "fsdp1": FSDP1,
    "fsdp1 original parameters": lambda: FSDP1(
        2, use_orig_params=True, sharding_strategy=fsdp.ShardingStrategy.SHARD_GRAD_OP
    ),
    "fsdp2": FSDP2,
    "fsdp2 accumulation": lambda: FSDP2(2, reshard_after_forward=False),
    "tensor parallel": lambda: TensorParallel(network()),
    "gpipe": lambda: Pipeline(pipelining.ScheduleGPipe),
    "1f1b": lambda: Pipeline(pipelining.Schedule1F1B),
    "interleaved": lambda: Pipeline(pipelining.ScheduleInterleaved1F1B, each=2),
}
