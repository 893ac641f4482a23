"""Runs the code as one rank of a plan, in a process that ends with it."""

import contextlib
import faulthandler
import gc
import os
import sys
import warnings
from collections import Counter
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch

from rankbook._core.protocol import Frame
from rankbook._core.text import plural, remember_cell
from rankbook._features.plan.job import MAX_CALLS, MAX_PASSES, Failure, PlanJob, PlanOutcome
from rankbook._features.plan.on_rank import accelerator, surroundings, values
from rankbook._features.plan.on_rank.branches import Branches, package
from rankbook._features.plan.on_rank.calls import PlanRecorder
from rankbook._features.plan.on_rank.steady import SecondStep
from rankbook._features.plan.on_rank.work import WorkCounter
from rankbook._rank import errors, events, stacks
from rankbook._rank.compat.patches import patch
from rankbook._rank.compat.shape_only import storage
from rankbook._rank.compat.shape_only.mode import ShapeOnlyMode
from rankbook._rank.compat.shape_only.work import Work
from rankbook._rank.debug import main_module
from rankbook._rank.memory.tracker import Tracker

_ENDLESS = "the end of this loop"
_BALANCED = (
    "Routing by the data is planned as balanced: each expert gets an equal share of the tokens, "
    "and a mask selects half. Real data needs more on the busiest rank."
)
_ADVICE = {
    _ENDLESS: "For the plan, give the loop a fixed number of rounds.",
    surroundings.CHECKPOINT: (
        "For the plan, build the model from its config, and use random tensors of the right shape "
        "for data. Values change neither memory nor traffic."
    ),
}
_FIXED_SIZES = (
    "For the plan, use sizes that do not depend on the data, such as an even split of the tokens "
    "or a fixed capacity for each expert."
)


class PlanComplete(BaseException):
    """The loop has shown what it does."""


class Rank:
    def __init__(self, job: PlanJob, rank: int, server: Connection) -> None:
        self.job, self.rank, self.server = job, rank, server
        self.outcome = PlanOutcome()
        self.recorder = PlanRecorder(rank, job.on, server, self.before_call, self.unanswered)
        self.branches = Branches(lambda: self.needs_values(_ENDLESS))
        self.work = WorkCounter(lambda: self.recorder.step)
        self.steps: Counter[int] = Counter()
        self.passes = 0
        # ZeRO's step has another optimizer's inside it, and goes on after that.
        self.outermost: object = None
        # What the code had done when the plan stopped it, if it did.
        self.stopped_after = ""

    def run(self) -> NoReturn:
        names = self.prepare()
        mode, tracker = ShapeOnlyMode(self), Tracker(names["device"])
        second = SecondStep(tracker.ledger)
        count = min(self.job.per_machine, self.job.world_size)
        imitated = accelerator.imitated(names["local_rank"], count, self.job.capacity)
        with imitated, mode, tracker.tracking():
            try:
                with self.branches.followed(), second.watching():
                    execute(self.job, names)
            except PlanComplete:
                pass
            except BaseException as error:
                if not (self.stopped_after or (isinstance(error, SystemExit) and not error.code)):
                    self.fail(error)
        self.outcome.breakdown = tracker.breakdown()
        calls, self.outcome.steps = list(self.recorder.calls), self.recorder.step
        self.outcome.work = self.work.last_step()
        if self.recorder.step == 1:
            self.outcome.steady = second.peak(self.outcome.breakdown)
        if self.stopped_after:
            self.note(f"The plan stopped the code after {self.stopped_after}.")
            # A pipeline's stage has by then asked for the next step's input.
            calls = [call for call in calls if call._step < self.job.steps or not call.phase]
        self.outcome.calls = calls
        self.finish()

    def prepare(self) -> dict[str, Any]:
        os.chdir(self.job.folder)
        sys.path[:] = [entry or self.job.folder for entry in self.job.path]
        warnings.filterwarnings("ignore", "DTensor .* may not have complete support")
        surroundings.Hooks.stop, surroundings.Hooks.note = self.needs_values, self.note
        names = surroundings.enter(self.job, self.rank)
        self.recorder.install()
        storage.watch_sizes()
        values.install(self.read)
        events.before_step.subscribe(self.before_step)
        events.after_step.subscribe(self.after_step)
        events.backward.subscribe(lambda *_: self.after_backward)
        self.work.install()
        return names

    def stop_after(self, after: str) -> NoReturn:
        self.stopped_after = self.stopped_after or after
        raise PlanComplete

    def before_step(self, optimizer: object, *_: Any) -> None:
        self.outermost = self.outermost or optimizer
        if self.steps[id(optimizer)] >= self.job.steps:
            self.stop_after(plural(self.job.steps, "optimizer step"))

    def after_step(self, optimizer: object, *_: Any) -> None:
        """What follows the last step still runs, unless it trains on."""
        if optimizer is not self.outermost:
            return
        self.outermost = None
        self.steps[id(optimizer)] += 1
        if self.steps[id(optimizer)] > self.recorder.step:
            self.recorder.step += 1
            self.branches.next_step()
            if self.recorder.step == self.job.steps:
                events.module_call.subscribe(self.before_forward)

    def before_forward(self, args: Any, _: Any) -> None:
        if args[0].training and torch.is_grad_enabled():
            self.stop_after(plural(self.job.steps, "optimizer step"))

    def before_call(self) -> None:
        if self.stopped_after or len(self.recorder.calls) >= MAX_CALLS:
            self.stop_after(plural(MAX_CALLS, "call"))

    def after_backward(self, result: object) -> None:
        if result is not events.RAISED:
            self.passes += 1
            if self.passes == MAX_PASSES * self.job.steps and not _has_optimizer():
                self.stop_after(f"{self.passes} backward passes with no optimizer")

    def note(self, text: str) -> None:
        self.outcome.notes += [text] * (text not in self.outcome.notes)

    def read(self, value: object) -> None:
        self.note("Numbers that the code read from tensors, such as the loss, are placeholders.")
        self.branches.read(value)

    def routed(self) -> None:
        self.note(_BALANCED)

    def worked(self, done: Work) -> None:
        self.work.add(done)

    def needs_values(self, what: str) -> NoReturn:
        """It ends the process, since an exception could be caught and the code go on wrongly."""
        text = f"{what} needs real values, and a plan has only shapes."
        if what == surroundings.CHECKPOINT:
            text = "it reads a checkpoint, and a plan holds no real values."
        self.finish(Failure("", text, _here(), _ADVICE.get(what, _FIXED_SIZES)))

    def unanswered(self, sender: int) -> NoReturn:
        if sender < 0:
            self.finish(Failure("", "it waits for an object from any rank.", _here(), "Give src=."))
        text = f"it waits for an object that rank {sender} never sends."
        self.finish(Failure("", text, _here(), "A real run would hang here.", follows=True))

    def fail(self, error: BaseException) -> NoReturn:
        raised = errors.explain(error)
        if cause := error.__cause__:
            raised.text += f"\nafter {errors.explain(cause).text}"
        advice = ""
        if raised.name:
            advice = (
                "A plan runs in a process of its own, so its code must define all that it uses."
            )
        self.finish(Failure(raised.kind, raised.text, raised.frames, advice))

    def finish(self, failure: Failure | None = None) -> NoReturn:
        sys.settrace(None)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        self.outcome.failure, self.outcome.branches = failure, self.branches.found()
        self.server.send(self.outcome)
        os._exit(0)


def _here() -> list[Frame]:
    """The user's frames, and then the library's function that wanted the value, if one did."""
    frames = [each for each in stacks.describe(sys._getframe()) if each.user]
    callers = stacks.walk(sys._getframe())
    frame = next((f for f in callers if package(f) not in ("rankbook", "torch")), None)
    if frame and stacks.owner(frame.f_code.co_filename) == "library":
        code = frame.f_code
        frames.append(Frame(code.co_filename, frame.f_lineno, code.co_qualname, False))
    return frames


def _has_optimizer() -> bool:
    return any(issubclass(type(each), torch.optim.Optimizer) for each in gc.get_objects())


def execute(job: PlanJob, names: dict[str, Any]) -> None:
    cell, call = job.cell, job.cell.script.call if job.cell.script else ""
    module = sys.modules["__main__"] = main_module.create(cell.file, cell.script)
    vars(module).update(names)
    remember_cell(cell.file, cell.code, None)
    patch("sys", "argv", main_module.enter(module, cell.file, cell.script) if cell.script else [""])
    main_module.import_package(module)
    exec(compile(cell.code, cell.file, "exec", dont_inherit=True), vars(module))
    if call:
        numbers = {name: names[name] for name in ("rank", "local_rank", "world_size")}
        eval(call, vars(module) | numbers)


def main(job: PlanJob, rank: int, server: Connection, output: Connection, forked: bool) -> None:
    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    # Lines then keep their order with those of stderr, and outlive a crash.
    sys.stdout = open(1, "w", buffering=1, errors="replace", closefd=False)  # noqa: SIM115
    faulthandler.enable(all_threads=False)
    if not forked:
        surroundings.install()
    Rank(job, rank, server).run()
