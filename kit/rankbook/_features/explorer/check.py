"""Compares the explorer's result with the op table's, on the ranks, where it is whole."""

import contextlib
import json
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from rankbook._core.ops import OPS, Array, Given
from rankbook._features.explorer.choice import INEXACT, Choice
from rankbook._rank import clock


class Check(NamedTuple):
    """One rank's time and memory as it left the code that is shown, and its counts of elements."""

    time: float
    sample: dict[str, Any]
    compared: int = 0
    wrong: int = 0
    overflowed: int = 0


def check_code(choice: Choice) -> str:
    """Code to follow the choice's own. It prints a line that `read_check` takes."""
    op = OPS[choice.op]
    return (
        f"from {__name__} import Choice, print_check\n"
        f"print_check({choice!r}, rank, device, {op.result if op.has_data else None})"
    )


def read_check(stdout: str) -> Check:
    # The transport may log to the same stream.
    line = next(line for line in stdout.splitlines() if line.startswith("check ["))
    return Check(*json.loads(line.removeprefix("check ")))


def print_check(choice: Choice, rank: int, device: Any, result: Any) -> None:
    from rankbook._rank.memory.sampler import current

    left, sample = clock.now(), {}
    # Not every torch lets rankbook count a CPU's tensors.
    with contextlib.suppress(RuntimeError):
        sample = asdict(current())
    counts = compare(choice, rank, device, result) if OPS[choice.op].has_data else ()
    print("\ncheck", json.dumps([left, sample, *counts]))


def compare(choice: Choice, rank: int, device: Any, result: Any) -> tuple[int, int, int]:
    """The elements compared, those that are wrong, and those that overflowed."""
    import torch

    def array(tensor: torch.Tensor) -> Array:
        half = tensor.dtype in (torch.float16, torch.bfloat16)
        return (tensor.float() if half else tensor).cpu().numpy()

    op, make = OPS[choice.op], choice.tensor_code()
    xs = [
        array(eval(make, {"torch": torch, "rank": r, "device": device}))
        for r in range(choice.ranks)
    ]
    with np.errstate(all="ignore"):
        given = Given(xs, choice.root, choice.dim, choice.reduce_op)
        expected = op.expected(given, rank)
        if expected is None:
            return 0, 0, 0
        if result is None or tuple(result.shape) != expected.shape:
            return expected.size, expected.size, 0
        actual = array(result)
        wrong = actual != expected
        overflowed = np.zeros_like(wrong)
        if op.reduces and choice.dtype in INEXACT and choice.reduce_op not in ("MIN", "MAX"):
            # A backend may combine the ranks in any order, and rounds or overflows on the way.
            how = "PRODUCT" if choice.reduce_op == "PRODUCT" else "SUM"
            sizes = [np.maximum(abs(x), 1) for x in xs]
            bound = op.expected(given._replace(xs=sizes, reduce_op=how), rank)
            assert bound is not None
            limits = torch.finfo(result.dtype)
            slack = bound * limits.eps * choice.ranks
            overflowed = ~np.isfinite(actual) & (bound + slack >= limits.max)
            wrong = ~(abs(actual - expected) <= slack) & ~overflowed
        elif op.reduces and "int" in choice.dtype and choice.reduce_op in ("SUM", "PRODUCT"):
            # NumPy wraps round just as torch does.
            exact = op.expected(given._replace(xs=[x.astype(float) for x in xs]), rank)
            assert exact is not None
            ends = np.iinfo(expected.dtype)
            overflowed = ((exact < ends.min) | (exact >= ends.max + 1)) & ~wrong
    return expected.size, int(wrong.sum()), int(overflowed.sum())
