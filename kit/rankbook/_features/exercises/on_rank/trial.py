"""The ranks' side of checking an exercise: build the inputs, and keep what comes back."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from rankbook._core import wire
from rankbook._core.protocol import RANK_NAMES
from rankbook._features.exercises.on_rank.compare import compare, describe, show_arguments
from rankbook._features.exercises.on_rank.course import EXERCISES, Exercise, Limit


@dataclass
class _Try:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    expected: Any
    returned: Any = None


_tries: list[_Try] = []


def catalogue(namespace: dict[str, Any]) -> dict[str, tuple[str, str]]:
    return {name: (exercise.task, exercise.starter) for name, exercise in EXERCISES.items()}


def defines(namespace: dict[str, Any], name: str) -> bool:
    return callable(namespace.get(name))


def prepare(
    namespace: dict[str, Any], which: str | wire.Packed, answer: str | wire.Packed
) -> list[dict[str, Any]]:
    """Each argument is a name or a pickle. Returns each try's input, as text, and its rules."""
    names = {key: namespace[key] for key in RANK_NAMES if key in namespace}
    exercise = EXERCISES[which] if isinstance(which, str) else Exercise(**wire.loads(which, names))
    function = namespace[answer] if isinstance(answer, str) else wire.loads(answer, names)
    rank, plans = dist.get_rank(), []
    _tries.clear()
    for given in _inputs(exercise.inputs, dist.get_world_size()):
        arguments = given[rank] if isinstance(given[rank], tuple) else (given[rank],)
        expected = exercise.expected(copy.deepcopy(given), rank)
        _tries.append(_Try(function, _moved(arguments, names.get("device", "cpu")), expected))
        limits = _limit(exercise.max_bytes, given), _limit(exercise.max_calls, given)
        plans.append(
            {
                "label": ", ".join(map(describe, arguments)),
                "given": show_arguments(arguments),
                "rules": (exercise.forbid, *limits),
            }
        )
    return plans


def _inputs(make: Callable[[int, int], Any], size: int) -> list[list[Any]]:
    """Every rank's inputs, made here. Seeded by rank, so that all ranks make the same ones."""
    by_rank = []
    for rank in range(size):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(rank)
            made = make(rank, size)
            if not isinstance(made, list | range | Iterator):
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
    if isinstance(value, dict):
        return {key: _moved(item, device) for key, item in value.items()}
    if isinstance(value, torch.Tensor | torch.nn.Module):
        # A copy even on the CPU: two tries may have been given the same tensor.
        return copy.deepcopy(value).to(device)
    return value


def _limit(limit: Limit, given: list[Any]) -> float | None:
    value = limit(given) if callable(limit) else limit
    return None if value is None else float(value)


@contextlib.contextmanager
def attempt(number: int) -> Iterator[tuple[Callable[..., Any], tuple[Any, ...], list[Any]]]:
    """The function, its arguments, and a list to put its result in."""
    this, results = _tries[number], list[Any]()
    with torch.random.fork_rng(devices=[]):
        yield this.function, this.arguments, results
    this.returned = results[0]


def judge(namespace: dict[str, Any], number: int) -> tuple[str, str, str, bool]:
    """What `compare` says, and whether the first argument stood in for a result."""
    this = _tries[number]
    in_place = this.returned is None and bool(this.arguments)
    return *compare(this.arguments[0] if in_place else this.returned, this.expected), in_place


def forget(namespace: dict[str, Any]) -> None:
    _tries.clear()
