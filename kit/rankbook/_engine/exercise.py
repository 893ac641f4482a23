"""The ranks' side of checking an exercise: build the inputs, and compare what comes back."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from rankbook import _wire
from rankbook._engine import exercise_course
from rankbook._engine.exercise_compare import compare, describe

_OF_THE_RANK = ("torch", "dist", "rank", "world_size", "local_rank", "device")


@dataclass
class _Trial:
    function: Callable[..., Any]
    inputs: list[Any]
    expected: list[Any]
    got: Any = None


_trials: list[_Trial] = []


def prepare(
    namespace: dict[str, Any], name: str, answer: str | _wire.Packed, rules: _wire.Packed | None
) -> dict[str, Any]:
    """Get ready to check `answer`, a name here or a pickle. Returns what the notebook must know."""
    names = {key: namespace[key] for key in _OF_THE_RANK if key in namespace}
    rank, size = dist.get_rank(), dist.get_world_size()
    if rules is None:
        exercise = exercise_course.EXERCISES[name]
    else:
        exercise = exercise_course.Exercise(**_wire.loads(rules, names))
    function = namespace.get(answer) if isinstance(answer, str) else _wire.loads(answer, names)
    facts: dict[str, Any] = {"task": exercise.task, "starter": exercise.starter}
    if not callable(function):
        return facts
    inputs = _inputs(exercise.inputs, size)
    expected = [exercise.expected(copy.deepcopy(given), rank) for given in inputs]
    device = names.get("device", "cpu")
    _trials[:] = [_Trial(function, [_moved(given[rank], device) for given in inputs], expected)]
    return facts | {
        "inputs": [describe(given[rank]) for given in inputs],
        "forbid": exercise.forbid,
        "max_bytes": [_limit(exercise.max_bytes, given) for given in inputs],
        "max_calls": [_limit(exercise.max_calls, given) for given in inputs],
    }


def catalogue(namespace: dict[str, Any]) -> list[str]:
    return list(exercise_course.EXERCISES)


def defines(namespace: dict[str, Any], name: str) -> bool:
    return callable(namespace.get(name))


def _inputs(make: Callable[[int, int], Any], size: int) -> list[list[Any]]:
    """Every rank's inputs, made here. Seeded by rank, so that all ranks make the same ones."""
    by_rank = []
    for rank in range(size):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(rank)
            made = make(rank, size)
            if not isinstance(made, list | Iterator):
                raise TypeError(
                    f"`inputs` must return a list with an item for each try, not a "
                    f"{type(made).__name__}. For one try, put it in a list."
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
    if isinstance(value, torch.Tensor | torch.nn.Module):
        # A copy even on the CPU: two tries may have been given the same tensor.
        return copy.deepcopy(value).to(device)
    return value


def _limit(limit: Any, given: list[Any]) -> float | None:
    value = limit(given) if callable(limit) else limit
    return None if value is None else float(value)


@contextlib.contextmanager
def attempt(number: int) -> Iterator[tuple[Callable[..., Any], tuple[Any, ...], list[Any]]]:
    """The function, its arguments, and a list to put its result in."""
    trial, results = _trials[0], list[Any]()
    given = trial.inputs[number]
    arguments = given if isinstance(given, tuple) else (given,)
    with torch.random.fork_rng(devices=[]):
        yield trial.function, arguments, results
    in_place = results[0] is None and arguments
    trial.got = arguments[0] if in_place else results[0]


def judge(namespace: dict[str, Any], number: int) -> tuple[str, str, str]:
    """What came back, what was expected, and how they differ, if they do."""
    trial = _trials[0]
    return compare(trial.got, trial.expected[number])


def forget(namespace: dict[str, Any]) -> None:
    _trials.clear()
