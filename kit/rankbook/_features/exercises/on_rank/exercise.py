"""What an exercise consists of, and the inputs that several of the course's share."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rankbook._core.ops import OPS
from rankbook._core.records import Call

Limit = float | Callable[[list[Any]], float] | None
# Of the inputs, an op, and the ranks of a group or the two of a message.
GroupLimit = Callable[[list[Any], str, tuple[int, ...]], float | None] | None


class Exercise(NamedTuple):
    """The fields up to `atol` are the arguments of `check_exercise`."""

    inputs: Callable[[int, int], Any]
    expected: Callable[[list[Any], int], Any]
    forbid: Sequence[str] = ()
    require: Sequence[str] = ()
    max_bytes: Limit = None
    max_calls: Limit = None
    max_steps: Limit = None
    max_peers: Limit = None
    max_group_bytes: GroupLimit = None
    in_place: bool | None = None
    through_calls: bool = True
    rtol: float | None = None
    atol: float | None = None
    # The fewest bytes, over all ranks, with which the task can be done.
    min_bytes: Limit = None
    # What to tell someone who has failed a test case with these inputs and calls.
    hint: Callable[[list[Any], list[Call]], str] | None = None
    # Where the task names a type of Python's, of which an equal number would not do.
    returns: type = object
    task: str = ""
    starter: str = ""


def all_but(*allowed: str) -> list[str]:
    return [name for name in OPS if name not in allowed]


def count(n: int, rank: int) -> Tensor:
    return torch.arange(n, dtype=torch.float32) + 10 * rank


def any_length(rank: int, p: int) -> list[Tensor]:
    return [count(4, rank), count(7, rank), count(1, rank), torch.randn(1000)]


def even_lengths(rank: int, p: int) -> list[Tensor]:
    return [count(p, rank), count(2 * p, rank), torch.randn(250 * p)]
