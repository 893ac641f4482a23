"""A recovery leaves models right: after it, the ranks compute what one process does."""

import itertools
import os
from pathlib import Path

import pytest
from helpers import passes, run

from rankbook._diagnose.replicas import RUN

pytestmark = pytest.mark.broad

POINTS = "before forward", "in forward", "before backward", "in backward"
POINTS += "before step", "after step"
DDP_KINDS = [
    *("ddp", "static graph", "unused parameters", "bucket views", "small buckets", "buffers"),
    *("no_sync", "all options", "builtin hook", "builtin fp16 hook", "python hook", "fp16 hook"),
    *("bf16 hook", "PowerSGD", "local SGD", "skip unused", "bucket list", "no broadcasts"),
    "delayed all_reduce",
]
SHARDED_KINDS = [
    *("fsdp1", "fsdp1 original parameters", "fsdp2", "fsdp2 accumulation", "tensor parallel"),
    *("gpipe", "1f1b", "interleaved", "ZeRO"),
]
# Only with a third rank can one peer get through a collective in which another is left waiting.
ON_THREE = {"ddp", "static graph", "1f1b"}
IMPORT = f"""
import os, runpy, signal, threading, time
if "trainers" not in globals():
    trainers = runpy.run_path({str(Path(__file__).with_name("trainers.py"))!r})
"""
FAIL = """
trainer = trainers["KINDS"][{kind!r}]()
for step in range(3):
    if step == {iteration} and rank in {ranks}:
        trainer.arm({point!r}, {fault})
    trainer.iterate(step)
"""


def prepared(lab):
    passes(lab, IMPORT)
    return lab


def failure(lab, code, **options):
    result = run(lab, code, **options)
    assert not result.ok
    return "\n".join(finding.message for finding in result.findings)


def follow(lab, message):
    """Run the code that the message gives, as it is copied from there."""
    lines = message.partition(RUN + "\n")[2].splitlines()
    if code := "\n".join(itertools.takewhile(lambda line: line.startswith(" "), lines)):
        result = lab.run(code, check=False, timeout=120)
        assert not result.findings, result.findings[0].message


def goes_on_as_one_process(lab, kind, message):
    steps = lab["trainer.steps"]
    torn = "the failure happened inside" in message
    assert ("a step apart" in message) == (len({*steps}) > 1 or torn), (steps, message)
    load = "load a checkpoint" in message
    assert not (load and kind in DDP_KINDS), message
    if load:
        assert "Load a checkpoint into the model" in failure(lab, "trainer.passes(0)")
    follow(lab, message)
    result = run(lab, f"error = trainer.error_after_three_more({max(steps)}, {load})")
    assert not result.findings, f"{message}\n\n{result.findings[0].message}"
    assert all(error < 1 for error in lab["error"]), (lab["error"], message)


def recovers(lab, kind, iteration, point, ranks):
    code = FAIL.format(kind=kind, iteration=iteration, point=point, ranks=ranks, fault="")
    message = failure(lab, code)
    assert "ZeroDivisionError" in message
    assert "our variables are kept" in message
    # A rank that fails after its backward pass can make up for the step. ZeRO's step makes calls.
    if point.endswith("step") and kind != "ZeRO":
        assert "load a checkpoint" not in message, message
    if point == "after step" and len(ranks) == lab.world_size:
        # The ranks are together, and have only the loop's last line left, as one process would.
        assert RUN not in message, message
        passes(lab, "trainer.optimizer.zero_grad()")
    goes_on_as_one_process(lab, kind, message)


@pytest.mark.slow
@pytest.mark.parametrize("iteration", range(3))
@pytest.mark.parametrize("kind", DDP_KINDS + SHARDED_KINDS)
def test_each_rank_fails_at_each_point(labs, subtests, kind, iteration):
    lab = prepared(labs(3 if kind in ON_THREE else 2))
    everyone = list(range(lab.world_size))
    # Where all ranks fail at once, no group is rebuilt.
    failing = [[rank] for rank in everyone] + [everyone] * (iteration == 1)
    for point, ranks in itertools.product(POINTS, failing):
        with subtests.test(point=point, ranks=ranks):
            recovers(lab, kind, iteration, point, ranks)


@pytest.mark.parametrize(
    ("kind", "iteration", "point", "ranks"),
    [
        ("ddp", 1, "before forward", [2]),
        ("ddp", 0, "before step", [0]),
        ("ddp", 1, "in backward", [0, 1, 2]),
        ("static graph", 0, "in backward", [1]),
        ("static graph", 2, "before forward", [2]),
        ("unused parameters", 1, "before backward", [1]),
        ("all options", 2, "before step", [1]),
        ("no_sync", 1, "in forward", [0]),
        ("builtin fp16 hook", 1, "in backward", [1]),
        ("PowerSGD", 2, "after step", [1]),
        ("ZeRO", 2, "before step", [1]),
        ("fsdp1", 1, "in backward", [1]),
        ("fsdp1 original parameters", 0, "in forward", [0]),
        ("fsdp2", 2, "before step", [1]),
        ("fsdp2 accumulation", 1, "in backward", [0, 1]),
        ("fsdp2 accumulation", 1, "before backward", [0, 1]),
        ("tensor parallel", 1, "before step", [0]),
        ("1f1b", 0, "in backward", [0]),
        ("interleaved", 1, "before backward", [1]),
    ],
)
def test_a_rank_fails(labs, kind, iteration, point, ranks):
    recovers(prepared(labs(3 if kind in ON_THREE else 2)), kind, iteration, point, ranks)


def press_stop():
    """The rank presses the button itself, and stays where it is until it is stopped."""
    return f"lambda _: (os.kill({os.getpid()}, signal.SIGINT), time.sleep(100))"


@pytest.mark.parametrize(
    ("kind", "point", "fault", "headline"),
    [
        ("ddp", "before forward", press_stop, "Interrupted"),
        ("fsdp2", "in backward", press_stop, "Interrupted"),
        ("static graph", "before step", lambda: "lambda _: threading.Event().wait()", "Hang"),
        ("fsdp1", "in forward", lambda: "lambda _: dist.recv(torch.ones(1), 0)", "Hang"),
    ],
)
def test_the_stop_button_and_hangs(labs, kind, point, fault, headline):
    lab = prepared(labs(3 if kind in ON_THREE else 2))
    last = [lab.world_size - 1]
    code = FAIL.format(kind=kind, iteration=1, point=point, ranks=last, fault=fault())
    message = failure(lab, code)
    assert headline in message
    goes_on_as_one_process(lab, kind, message)


def test_a_lab_that_does_not_watch_repairs_models_too(labs):
    lab = prepared(labs(2, watch=False))
    code = """
        trainer = trainers["KINDS"]["ddp"]()
        trainer.iterate(0)
        trainer.arm("in backward" if rank else "before backward")
        trainer.iterate(1)
        """
    goes_on_as_one_process(lab, "ddp", failure(lab, code))


def test_a_stop_lets_an_optimizer_finish_its_step(labs):
    lab = prepared(labs(2))
    code = f"""
        trainer = trainers["KINDS"]["tensor parallel"]()
        stopped = []
        def until_signalled(*_):
            if not stopped:
                handler = signal.getsignal(signal.SIGINT)
                signal.signal(signal.SIGINT, lambda *args: (handler(*args), stopped.append(1)))
                dist.barrier()
                if rank: os.kill({os.getpid()}, signal.SIGINT)
            while rank and not stopped: time.sleep(0.01)
            stopped.append(1)
        trainer.optimizer.register_step_pre_hook(until_signalled)
        for step in range(3): trainer.iterate(step)
        """
    message = failure(lab, code)
    assert lab["trainer.steps"] == [1, 1]
    goes_on_as_one_process(lab, "tensor parallel", message)


def test_models_that_lost_a_rank_raise_and_say_what_to_do(labs):
    lab = labs(2)
    kinds = "ddp", "fsdp1", "fsdp2", "tensor parallel", "gpipe"
    passes(prepared(lab), f"old = {{kind: trainers['KINDS'][kind]() for kind in {kinds}}}")
    passes(lab, "for each in old.values(): each.iterate(0)\nalone = torch.nn.Linear(2, 2)")
    message = failure(lab, "if rank: os._exit(1)")
    assert "A model that included rank 1 now raises when it is used." in message
    for kind in kinds:
        message = failure(lab, f"old[{kind!r}].iterate(1)", on=0)
        assert "has been replaced since (rank 1)" in message
        assert "again on all ranks" in message
    passes(lab, "alone(torch.ones(2)).sum().backward()", on=0)
    code = """
        module = trainers["network"]() if rank else old["ddp"].model.module
        trainer = trainers["DDP"](module)
        if not rank: trainer.plain = trainers["network"]()
        trainer.plain.load_state_dict(module.state_dict())
        trainer.plain_optimizer = trainers["optimizer_of"](trainer.plain)
        assert trainer.error_after_three_more(0, load=False) < 1
        old = None
        """
    passes(prepared(lab), code)


ADAM = """
torch.manual_seed(0)
def build(wrap):
    torch.manual_seed(0)
    model = wrap(torch.nn.Linear(3, 2))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
def train(model, optimizer, scheduler, rows, steps, stop=lambda step, point: None):
    for step in steps:
        optimizer.zero_grad()
        model(rows + step).square().mean().backward()
        if by_hand and model is not plain[0]:
            for parameter in model.parameters():
                dist.all_reduce(parameter.grad.div_(world_size))
        stop(step, "optimizer")
        optimizer.step()
        stop(step, "scheduler")
        scheduler.step()
x = torch.randn(world_size, 4, 3)
plain = build(lambda module: module)
model, optimizer, scheduler = build(
    (lambda module: module) if by_hand else torch.nn.parallel.DistributedDataParallel
)
"""


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize(("step", "point"), [(0, "optimizer"), (1, "scheduler")])
def test_the_advice_covers_the_optimizer_and_its_scheduler(labs, by_hand, step, point):
    lab = labs(2)
    passes(lab, f"by_hand = {by_hand}\n{ADAM}")
    stop = f"lambda *at: 1 / (rank or at != {(step, point)})"
    message = failure(lab, f"train(model, optimizer, scheduler, x[rank], range(2), {stop})")
    assert f"a step apart: `{point}` made" in message
    follow(lab, message)
    code = f"""
        train(model, optimizer, scheduler, x[rank], range({step} + 1, 5))
        train(*plain, x, range(5))
        torch.testing.assert_close([*model.parameters()], [*plain[0].parameters()])
        """
    passes(lab, code)


TRAIN = "train(model, optimizer, scheduler, x[rank], range({}))\n"
TOGETHER = {
    "a mistake after the loop": TRAIN.format(2) + "assert rank",
    "a hang after the loop": TRAIN.format(2) + "if rank: dist.barrier()",
    "uneven inputs": "with model.join(): " + TRAIN.format("2 + rank") + "1 / 0",
    "each rank trains its own": "train(*plain, x[rank], range(2 + 3 * rank))\n1 / 0",
    "each trains its own, one step more": "train(*plain, x[rank], range(2 + rank))\n1 / 0",
    "gradients of an earlier cell": "if rank: dist.barrier()",
}


@pytest.mark.parametrize("case", TOGETHER)
def test_no_advice_where_nothing_is_apart(labs, case):
    lab = labs(2)
    passes(lab, f"by_hand = False\n{ADAM}\nmodel(x[rank]).sum().backward()")
    after = failure(lab, TOGETHER[case]).partition("variables are kept.")[2]
    assert after == '\nTo write a bug report: lab.report("bug.ipynb")'


def test_ranks_that_stop_in_different_frames_agree_on_names(labs):
    lab = prepared(labs(2))
    code = """
        def update(own_optimizer):
            assert rank == 0
            own_optimizer.step()
        trainer = trainers["KINDS"]["fsdp2"]()
        trainer.passes(0)
        update(trainer.optimizer)
        """
    goes_on_as_one_process(lab, "fsdp2", failure(lab, code))


def test_an_optimizer_that_no_variable_holds(labs):
    lab = prepared(labs(2))
    code = """
        trainer = trainers["KINDS"]["fsdp2"]()
        step = torch.optim.SGD(trainer.model.parameters()).step
        del trainer.optimizer
        trainer.passes(0)
        assert rank == 0
        step()
        """
    message = failure(lab, code)
    assert "the optimizer of `trainer.model` made 1 step on rank 0 and 0 steps on rank 1" in message
    assert "load a checkpoint" in message


def test_an_optimizer_behind_a_wrapper(labs):
    """Accelerate's wrapper is an `Optimizer` that only passes calls on, and schedulers hold it."""
    lab = labs(2)
    code = """
        class Wrapper(torch.optim.Optimizer):
            def __init__(self, inner): self.inner = inner
            param_groups = property(lambda self: self.inner.param_groups)
            def step(self): self.inner.step()
            def zero_grad(self): self.inner.zero_grad()
        optimizer = Wrapper(optimizer)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        """
    passes(lab, f"by_hand = False\n{ADAM}")
    passes(lab, code)
    stop = "lambda *at: 1 / (rank or at != (1, 'optimizer'))"
    message = failure(lab, f"train(model, optimizer, scheduler, x[rank], range(2), {stop})")
    assert "for _part in [model, optimizer.inner, scheduler]:" in message
    follow(lab, message)
    code = """
        train(*plain, x, range(4))
        torch.testing.assert_close([*model.parameters()], [*plain[0].parameters()])
        assert "_part" not in globals()
        """
    passes(lab, TRAIN.format("2, 4"))
    passes(lab, code)


def test_a_model_that_cannot_be_checked_raises(labs):
    lab = labs(2)
    code = """
        class Opaque(torch.optim.lr_scheduler.ExponentialLR):
            def __getattribute__(self, name):
                if name == "last_epoch" and "closed" in vars(self): raise OSError("closed")
                return super().__getattribute__(name)
        scheduler = Opaque(optimizer, 0.5)
        if rank: scheduler.closed = True
        model(x[rank]).sum().backward()
        assert rank
        """
    passes(lab, f"by_hand = False\n{ADAM}")
    assert "The models on rank 1 were not checked (OSError: closed)" in failure(lab, code)
    passes(lab, "del scheduler")
    assert "could not be checked after an earlier failure" in failure(lab, "model(x[rank])")


def test_replicas_that_were_updated_by_hand(labs):
    lab = labs(2)
    passes(lab, f"by_hand = False\n{ADAM}\ndel optimizer, scheduler")
    code = """
        model(x[rank]).sum().backward()
        assert rank == 0
        for parameter in model.parameters(): parameter.data -= parameter.grad
        """
    message = failure(lab, code)
    assert "The replicas of `model` differ between rank 0 and rank 1." in message
    follow(lab, message)
    first, second = lab["model.module.weight.tolist()"]
    assert first == second != lab["plain[0].weight.tolist()"][0]


@pytest.mark.parametrize("kind", ["unused parameters", "fsdp1", "fsdp2"])
def test_a_forward_pass_from_before_the_failure(labs, kind):
    lab = prepared(labs(2))
    forward = "loss = trainers['loss_of'](trainer.model(trainer.rows({})))\n"
    finish = "loss.backward(); trainer.optimizer.step(); trainer.optimizer.zero_grad()\n"
    passes(lab, f"trainer = trainers['KINDS'][{kind!r}]()\n" + forward.format(0))
    failure(lab, "if rank: dist.barrier()")
    passes(lab, finish + "assert trainer.error_after_three_more(1, load=False) < 1")
    failure(lab, forward.format(4) + "if rank: trainer.model(torch.ones(1, 1))")
    # FSDP2 keeps all that the backward pass needs in the graph.
    if kind != "fsdp2":
        assert "Run the forward pass again." in failure(lab, finish)
        passes(lab, forward.format(4))
    passes(lab, finish + "assert trainer.error_after_three_more(5, load=False) < 1")


def test_shards_that_cannot_be_evened_out_raise_until_they_are_loaded(labs):
    lab = prepared(labs(2))
    code = """
        trainer = trainers["KINDS"]["tensor parallel"]()
        if rank: handle = trainer.model[0].up.weight.register_hook(lambda _: 1 / 0)
        trainer.iterate(0)
        """
    message = failure(lab, code)
    assert "The model raises until you load a checkpoint" in message
    passes(lab, "if rank: handle.remove()")
    goes_on_as_one_process(lab, "tensor parallel", message)


def test_a_model_that_steps_during_backward_raises_until_it_is_wrapped_again(labs):
    lab = prepared(labs(2))
    code = """
        trainer = trainers["DDP"](bucket_cap_mb=trainers["SMALL"])
        model = trainer.model
        model._register_fused_optim(torch.optim.SGD, 0.1)
        for step in range(3):
            if step == 2 and rank: trainer.arm("in backward")
            trainer.passes(step)
        """
    assert "may have made a part of a step" in failure(lab, code)
    assert "Build it again on all ranks." in failure(lab, "trainer.passes(3)")
    code = """
        trainer.model = trainer.wrap(model.module)
        trainer.passes(3)
        """
    passes(lab, code)


def test_a_device_that_stepped_past_an_aborted_call_is_not_copied_from(labs):
    lab = labs(2, "queued")
    passes(lab, "by_hand = False\n" + ADAM.replace("torch.optim.Adam(", "torch.optim.SGD("))
    passes(lab, TRAIN.format(2))
    message = failure(lab, "assert rank == 0\n" + TRAIN.format("2, 3"))
    assert "copies the state of rank 1" in message
    follow(lab, message)
    code = """
        train(*plain, x, range(4))
        torch.testing.assert_close([*model.parameters()], [*plain[0].parameters()])
        """
    passes(lab, TRAIN.format("2, 4"))
    passes(lab, code)
