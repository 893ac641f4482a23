"""The ranks' side of checking an exercise: build the inputs, and keep what comes back."""

import contextlib
import copy
import functools
import pickle
import random
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import numpy as np
import torch
import torch.distributed as dist

from rankbook._core import wire
from rankbook._core.protocol import RANK_NAMES, Outcome
from rankbook._core.records import Call
from rankbook._features.exercises.on_rank.compare import (
    compare,
    describe,
    magnitude,
    plain,
    show_arguments,
)
from rankbook._features.exercises.on_rank.course import EXERCISES
from rankbook._features.exercises.on_rank.exercise import Exercise
from rankbook._features.exercises.on_rank.tampering import Tamperer
from rankbook._features.exercises.on_rank.tolerance import ErrorBound, each_halved
from rankbook._features.exercises.rules import FUNCTIONS, LIMITS, GroupOp, Rules
from rankbook._features.exercises.verdict import CaseSpec, RankResult
from rankbook._rank import stacks
from rankbook._rank.agent import Agent
from rankbook._rank.observer import Observer
from rankbook._rank.watch.pending_call import PendingCall
from rankbook._rank.watch.watcher import Watcher


class _Functions(Observer):
    """Notes what a call's record does not tell, such as isend from send."""

    def __init__(self) -> None:
        self.by_seq: dict[int, set[str]] = {}

    def issued(self, pending: PendingCall) -> None:
        codes = (frame.f_code for frame in stacks.walk(sys._getframe()))
        names = {code.co_name for code in codes if stacks.owner(code.co_filename) == "c10d"}
        # torch's send and recv call their async forms.
        names -= {"isend", "irecv"} if pending.awaited else set()
        self.by_seq[pending.call.seq] = names & FUNCTIONS


@dataclass
class _Try:
    watcher: Watcher
    exercise: Exercise
    function: Callable[..., Any]
    # Every rank's inputs, which no answer gets to see.
    given: list[Any]
    device: torch.device
    expected: Any = None
    arguments: tuple[Any, ...] = ()
    # What the first argument held as it was given, since an answer may put new tensors in a list.
    first: Any = None
    returned: Any = None
    # A copy of the result of the run that nothing tampered with.
    honest: Any = None
    functions: _Functions = field(default_factory=_Functions)

    @property
    def own(self) -> tuple[Any, ...]:
        item = self.given[dist.get_rank()]
        return item if isinstance(item, tuple) else (item,)

    def expect(self, given: list[Any]) -> Any:
        with _seeded(0):
            return self.exercise.expected(copy.deepcopy(given), dist.get_rank())

    def suppose(self, given: list[Any]) -> Any:
        """The result for inputs that the exercise never promised to take, or None."""
        try:
            return plain(self.expect(given))
        except Exception:
            return None

    @functools.cached_property
    def tolerance(self) -> ErrorBound:
        halved = each_halved(self.given, self.suppose)
        return ErrorBound(magnitude(self.given), halved, self.exercise.rtol, self.exercise.atol)

    def needs_others(self) -> bool:
        """Whether this rank would expect something else if all ranks had its own input."""
        alone = self.suppose([self.given[dist.get_rank()]] * len(self.given))
        return alone is not None and bool(compare(alone, self.expected, self.tolerance)[2])


_tries: list[_Try] = []


def catalogue(namespace: dict[str, Any]) -> dict[str, tuple[str, str]]:
    return {name: (exercise.task, exercise.starter) for name, exercise in EXERCISES.items()}


def defines(namespace: dict[str, Any], name: str) -> bool:
    return callable(namespace.get(name))


def load(agent: Agent, _: Outcome, modules: Collection[str]) -> None:
    """Bring up to date the modules that a pickled exercise or answer names."""
    with agent.interruptible():
        agent.modules.refresh(modules)


def make_inputs(namespace: dict[str, Any], which: str | wire.Packed) -> bytes:
    """Every rank's inputs, made once, since no seed reaches every source of random numbers."""
    made = _inputs(_exercise(which, _names(namespace)).inputs, dist.get_world_size())
    # Unlike `wire`, this keeps a tensor's strides.
    return bytes(cloudpickle.dumps(made))


def prepare(
    agent: Agent,
    _: Outcome,
    which: str | wire.Packed,
    answer: str | wire.Packed,
    made: bytes,
) -> list[CaseSpec]:
    """The exercise and the answer are each a name or a pickle."""
    names = _names(agent.namespace)
    # These come first, so that a class among them ends up with this rank's names.
    inputs = pickle.loads(made)
    exercise = _exercise(which, names)
    function = agent.namespace[answer] if isinstance(answer, str) else wire.loads(answer, names)
    plans = []
    _tries.clear()
    for given in inputs:
        this = _Try(agent.watcher, exercise, function, given, torch.device(agent.device))
        with agent.interruptible():
            this.expected = this.expect(given)
            needs_others = exercise.through_calls and this.needs_others()
        _tries.append(this)
        limits = {key: getattr(exercise, key) for key in LIMITS}
        limits = {key: limit(given) if callable(limit) else limit for key, limit in limits.items()}
        limits = {key: float(limit) for key, limit in limits.items() if limit is not None}
        rules = Rules(exercise.forbid, exercise.require, limits, bool(exercise.max_group_bytes))
        label, shown = ", ".join(map(describe, this.own)), show_arguments(this.own)
        plans.append(CaseSpec(label, shown, rules, this.expected is not None, needs_others))
    return plans


def _names(namespace: dict[str, Any]) -> dict[str, Any]:
    return {key: namespace[key] for key in RANK_NAMES if key in namespace}


def _exercise(which: str | wire.Packed, names: dict[str, Any]) -> Exercise:
    return EXERCISES[which] if isinstance(which, str) else Exercise(**wire.loads(which, names))


@contextlib.contextmanager
def _seeded(seed: int | None) -> Iterator[None]:
    """The global generators of torch, NumPy and Python, which are put back afterwards."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            if seed is not None:
                torch.default_generator.manual_seed(seed)
                np.random.seed(seed)
                random.seed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _device_generator_kept(device: torch.device) -> contextlib.AbstractContextManager[None]:
    if device.type == "cpu":
        return contextlib.nullcontext()
    return torch.random.fork_rng(devices=[device], device_type=device.type)


def _inputs(make: Callable[[int, int], Any], size: int) -> list[list[Any]]:
    """For each test case, every rank's input. Seeded by rank, so every check has the same."""
    by_rank = []
    for rank in range(size):
        with _seeded(rank):
            made = make(rank, size)
            if not isinstance(made, list | range | Iterator):
                raise TypeError(
                    f"`inputs` must return a list with an item for each test case, not a "
                    f"{type(made).__name__}. For one test case, put it in a list."
                )
            by_rank.append(list(made))
    counts = [len(made) for made in by_rank]
    if len(set(counts)) > 1 or not counts[0]:
        raise ValueError(
            f"`inputs` must give every rank the same number of items, at least one, not {counts}."
        )
    return [list(given) for given in zip(*by_rank, strict=True)]


def _moved(value: Any, device: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_moved(item, device) for item in value)
    if isinstance(value, dict):
        return {key: _moved(item, device) for key, item in value.items()}
    if isinstance(value, torch.Tensor | torch.nn.Module):
        # A copy even on the CPU: two test cases may have been given the same tensor.
        return copy.deepcopy(value).to(device)
    return value.copy() if isinstance(value, np.ndarray) else value


def _holders(value: Any) -> Any:
    """The same tensors, in lists and dicts that the answer cannot reach."""
    if type(value) in (list, dict):
        items = dict(enumerate(value)) if isinstance(value, list) else value
        if any(isinstance(item, torch.Tensor | list | dict) for item in items.values()):
            held = {key: _holders(item) for key, item in items.items()}
            return list(held.values()) if isinstance(value, list) else held
    return value


def attempt(number: int, tamper: tuple[str, int | None] | None = None) -> None:
    this = _tries[number]
    this.arguments = _moved(copy.deepcopy(this.own), this.device)
    this.first = _holders(this.arguments[0]) if this.arguments else None
    watcher, observer = this.watcher, Tamperer(*tamper) if tamper else this.functions
    watcher.observers += [observer]
    try:
        with _seeded(None), _device_generator_kept(this.device):
            this.returned = this.function(*this.arguments)
    finally:
        watcher.observers = [each for each in watcher.observers if each is not observer]


def judge(namespace: dict[str, Any], number: int) -> tuple[RankResult, dict[int, set[str]]]:
    """This rank's row, less what it was given, and the functions behind its calls."""
    this = _tries[number]
    got, remark = _result(this)
    row = RankResult("", *compare(got, this.expected, this.tolerance))
    if not (row.difference or isinstance(got, kind := this.exercise.returns)):
        row = row._replace(difference=f"type {type(got).__name__}, not {kind.__name__}")
    if not row.difference and this.expected is not None:
        this.honest = copy.deepcopy(plain(got))
    return row._replace(remark=remark if row.difference else ""), this.functions.by_seq


def changed(namespace: dict[str, Any], number: int) -> bool:
    """Whether tampering has changed this rank's result."""
    this = _tries[number]
    return bool(compare(_result(this)[0], this.honest, ErrorBound(rtol=1e-6))[2])


def group_limits(
    namespace: dict[str, Any], number: int, used: list[GroupOp]
) -> dict[GroupOp, float]:
    this = _tries[number]
    assert this.exercise.max_group_bytes
    limits = {each: this.exercise.max_group_bytes(this.given, *each) for each in used}
    return {each: float(limit) for each, limit in limits.items() if limit is not None}


def hint(namespace: dict[str, Any], number: int, calls: list[Call]) -> str:
    this = _tries[number]
    return this.exercise.hint(this.given, calls) if this.exercise.hint else ""


def _result(this: _Try) -> tuple[Any, str]:
    """What is compared, and how to say so if it is wrong."""
    in_place, first = this.exercise.in_place, this.arguments[0] if this.arguments else None

    def right(value: Any) -> bool:
        return not compare(value, this.expected, this.tolerance)[2]

    if in_place:
        remark = "The task says in place, so “got” is what the first argument holds afterwards."
        if right(this.returned) or right(first):
            remark += " The result is right, but in a new tensor: use `copy_` or `+=`."
        return this.first, remark
    if this.returned is None and in_place is None and this.arguments:
        return first, "The function returned None, so “got” is its first argument."
    if this.returned is None:
        return None, "The function returned None, and the task asks for a result."
    remark = "“got” is the function's return value."
    if in_place is None and right(first):
        remark += " Its first argument is right, and is compared if you return nothing."
    elif type(this.returned) is int and isinstance(this.expected, torch.Tensor):
        remark += " `dist.recv` fills its tensor, and returns the sender's rank."
    return this.returned, remark


def forget(namespace: dict[str, Any]) -> None:
    _tries.clear()
