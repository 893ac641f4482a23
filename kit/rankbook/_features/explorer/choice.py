"""What the explorer's controls ask for, and the plain PyTorch code that does it."""

import math
import re
import textwrap
from collections.abc import Mapping
from typing import Any, NamedTuple

from rankbook._core.devices import BACKENDS
from rankbook._core.ops import OPS

INEXACT = ("float32", "float64", "float16", "bfloat16", "complex64")
DTYPES = (*INEXACT, "int64", "int32", "int8", "uint8", "bool")
FILLS = ("count", "rank", "ones", "random")
BUILT_IN = "built-in"
# By op. The function for a pair is `rankbook.algorithms.<algorithm>_<op>`.
ALGORITHMS = {
    "all_reduce": (BUILT_IN, "ring", "tree", "recursive_doubling", "halving_doubling"),
    "all_gather": (BUILT_IN, "ring"),
    "reduce_scatter": (BUILT_IN, "ring"),
}
_MAX_DIMS = 8
_MAX_ITERATIONS = 1000
# To check its result, every rank builds every rank's tensor: this bounds them all together.
_MAX_ELEMENTS = 2**24


class ChoiceError(ValueError):
    """A choice that cannot run. The message is one sentence for the user."""


class Choice(NamedTuple):
    op: str = "all_reduce"
    ranks: int = 4
    shape: tuple[int, ...] = (8,)
    dtype: str = "float32"
    reduce_op: str = "SUM"
    root: int = 0
    dim: int = 0
    fill: str = "count"
    async_op: bool = False
    iterations: int = 1
    algorithm: str = BUILT_IN

    def code(self) -> str:
        """The cell that runs it."""
        op = OPS[self.op].along(self.dim % max(len(self.shape), 1))
        code = op.code(
            self.ranks,
            root=self.root,
            dim=self.dim,
            reduce_op=self.reduce_op,
            async_op=self.async_op,
        )
        function = f"{self.algorithm}_{self.op}"
        if self.algorithm != BUILT_IN:
            code = f"{function}(x)" if op.result == "x" else f"y = {function}(x)"
        if op.has_data:
            code = f"x = {self.tensor_code()}\n{code}"
        if self.iterations > 1:
            code = f"for _ in range({self.iterations}):\n{textwrap.indent(code, '    ')}"
        if self.algorithm != BUILT_IN:
            code = f"from rankbook.algorithms import {function}\n\n{code}"
        return code

    def tensor_code(self) -> str:
        """An expression for a rank's tensor. It leaves the rank's own random state alone."""
        dtype, shape, n = f"torch.{self.dtype}", self.shape, math.prod(self.shape)
        if self.fill == "rank":
            return f"torch.full({shape}, rank, dtype={dtype}, device=device)"
        if self.fill == "ones":
            return f"torch.ones({shape}, dtype={dtype}, device=device)"
        if self.fill == "random":
            high = 2 if self.dtype == "bool" else 10
            draw = "randn(" if self.dtype in INEXACT else f"randint({high}, "
            seeded = "generator=torch.Generator().manual_seed(rank)"
            return f"torch.{draw}{shape}, dtype={dtype}, {seeded}).to(device)"
        count = f"torch.arange({n} * rank, {n} * (rank + 1)"
        if self.dtype == "bool":
            flat = f"({count}, device=device) % 3 == 0)"
        elif self.dtype == "complex64":
            flat = f"({count}, device=device) + 1j)"
        else:
            flat = f"{count}, dtype={dtype}, device=device)"
        return flat if len(shape) == 1 else f"{flat}.reshape({', '.join(map(str, shape)) or '()'})"

    def problem(self) -> str:
        """Why it cannot run, if it cannot."""
        if not 1 <= self.iterations <= _MAX_ITERATIONS:
            return f"Iterations run from 1 to {_MAX_ITERATIONS}, not {self.iterations}."
        return self._rank_problem() or self._shape_problem() or self._dtype_problem()

    def _rank_problem(self) -> str:
        op = OPS[self.op]
        if self.ranks < op.min_ranks:
            return f"{op.name} needs at least {op.min_ranks} ranks, but there is {self.ranks}."
        if self.algorithm.endswith("doubling") and self.ranks.bit_count() != 1:
            return f"{self.algorithm} needs a power of two of ranks, not {self.ranks}: try ring."
        if op.root and not 0 <= self.root < self.ranks:
            return f"There is no rank {self.root}: choose a root from 0 to {self.ranks - 1}."
        return ""

    def _shape_problem(self) -> str:
        op, shape, ranks = OPS[self.op], list(self.shape), self.ranks
        if op.has_data and (count := math.prod(shape)) > (most := _MAX_ELEMENTS // ranks**2):
            return f"{shape} has {count:,} elements; with {ranks} ranks, try at most {most:,}."
        if "dim" not in op.controls:
            return ""
        if not shape:
            return f"{op.name} works along a dim and a scalar has none: try shape {ranks}."
        if not -len(shape) <= self.dim < len(shape):
            dims = "0" if len(shape) == 1 else f"0 to {len(shape) - 1}"
            return f"Shape {shape} has no dim {self.dim}: try dim {dims}."
        if op.splits and (size := shape[self.dim]) % ranks:
            below = max(size - size % ranks, ranks)
            return (
                f"{op.name} splits dim {self.dim} among {ranks} ranks, but its size is {size}: "
                f"try {below} or {below + ranks}."
            )
        return ""

    def _dtype_problem(self) -> str:
        how, dtype = self.reduce_op, self.dtype
        if dtype == "complex64" and not OPS[self.op].takes_complex:
            return f"torch's {self.op} does not take complex tensors: try float32."
        if not OPS[self.op].reduces:
            return ""
        if how.startswith("B") and dtype in INEXACT:
            return f"{how} works on the bits of integers, not on {dtype}: try int32."
        if how == "AVG" and dtype not in INEXACT:
            return f"An average does not fit in {dtype}: try float32, or SUM."
        if dtype == "complex64" and how not in ("SUM", "AVG"):
            return f"torch has no {how} of complex tensors: try SUM or AVG."
        return ""


def algorithms(op: str) -> tuple[str, ...]:
    return ALGORITHMS.get(op, (BUILT_IN,))


def applying(op: str, algorithm: str) -> set[str]:
    """The controls that make a difference."""
    names = {"backend", "op", "ranks", "async_op", "iterations", *OPS[op].controls}
    if op in ALGORITHMS:
        names.add("algorithm")
    # The algorithms sum, work along dim 0, and return when they are done.
    return names if algorithm == BUILT_IN else names - {"reduce_op", "dim", "async_op"}


def choose(values: Mapping[str, Any]) -> Choice:
    """What the controls ask for. Raises `ChoiceError` if that cannot run."""
    names = applying(values["op"], values["algorithm"]) - {"backend"}
    fields = {name: values[name] for name in names}
    if "shape" in fields:
        fields["shape"] = parse_shape(fields["shape"])
    choice = Choice(**fields)
    backend = BACKENDS[values["backend"].backend]
    # The algorithms only send and receive.
    built_in = choice.algorithm == BUILT_IN
    lacking = built_in and backend.refusal(choice.op, choice.dtype, choice.reduce_op)
    if problem := lacking or choice.problem():
        raise ChoiceError(problem)
    return choice


def parse_shape(text: str) -> tuple[int, ...]:
    """Reads '8', '2,3', '2x3', '(2, 3)', '[2, 3]', 'torch.Size([2, 3])', and '()' for a scalar."""
    inner = text.strip().lower().removeprefix("torch.size")
    while inner[:1] + inner[-1:] in ("()", "[]"):
        inner = inner[1:-1].strip()
    sizes = re.split(r"\s*[,x×*]\s*|\s+", inner.removesuffix(",").strip()) if inner else []
    if not text.strip() or not all(re.fullmatch("[0-9]{1,18}", size) for size in sizes):
        raise ChoiceError(f"{text.strip()!r} is not a shape: try 8, 2x3 or (2, 3).")
    shape = tuple(map(int, sizes))
    if 0 in shape:
        raise ChoiceError(f"Shape {list(shape)} has no elements: make every size at least 1.")
    if len(shape) > _MAX_DIMS:
        raise ChoiceError(f"That shape has {len(shape)} dims: try at most {_MAX_DIMS}.")
    return shape
