"""The one table of collectives: how each is called, and what it must produce."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

REDUCTIONS: dict[str, Callable[[Array], Any]] = {
    "SUM": lambda stack: stack.sum(0, dtype=stack.dtype),
    "AVG": lambda stack: stack.sum(0) / len(stack),
    "PRODUCT": lambda stack: stack.prod(0, dtype=stack.dtype),
    "MIN": lambda stack: stack.min(0),
    "MAX": lambda stack: stack.max(0),
    "BAND": np.bitwise_and.reduce,
    "BOR": np.bitwise_or.reduce,
    "BXOR": np.bitwise_xor.reduce,
}


class Given(NamedTuple):
    """What an op starts from: `xs[r]` is rank r's tensor."""

    xs: Sequence[Array]
    root: int = 0
    dim: int = 0
    reduce_op: str = "SUM"

    def reduced(self) -> Array:
        return np.asarray(REDUCTIONS[self.reduce_op](np.stack(self.xs)))

    def joined(self, parts: Sequence[Array]) -> Array:
        return np.concatenate(parts, self.dim)

    def part(self, x: Array, rank: int) -> Array:
        return np.split(x, len(self.xs), self.dim)[rank]


@dataclass(frozen=True)
class Op:
    """One row of the table. Its code starts from a tensor `x` and ends with the one in `result`."""

    name: str
    summary: str
    call: str
    # What a rank must end with; None where it is promised nothing.
    expected: Callable[[Given, int], Array | None]
    # nccl-tests' bus bandwidth over algorithm bandwidth, for p ranks.
    bus_factor: Callable[[int], float]
    prepare: str = ""
    finish: str = ""
    result: str = "y"
    # A call that does the same along dim 0 with no lists, where some backend lacks the other.
    single: str = ""
    # torch's name for the root's argument: "src" if only the root sends, "dst" if only it receives.
    root: str = ""
    reduces: bool = False
    # The input is split into one part for each rank.
    splits: bool = False
    # The output is made of one part from each rank.
    joins: bool = False
    has_data: bool = True
    takes_complex: bool = True
    min_ranks: int = 1

    @property
    def controls(self) -> set[str]:
        """The choices that change what this op does."""
        applies = {
            **dict.fromkeys(("shape", "dtype", "fill"), self.has_data),
            "reduce_op": self.reduces,
            "root": bool(self.root),
            "dim": self.splits or self.joins,
        }
        return {name for name, does in applies.items() if does}

    def along(self, dim: int) -> Op:
        """The form to run when the parts lie along `dim`, counted from 0."""
        if dim or not self.single:
            return self
        return replace(self, prepare="y = torch.empty_like(x)", call=self.single, finish="")

    def code(
        self,
        ranks: int,
        *,
        root: int = 0,
        dim: int = 0,
        reduce_op: str = "SUM",
        async_op: bool = False,
    ) -> str:
        call = _DIST_CALL.sub(_start_then_wait, self.call) if async_op else self.call
        template = "\n".join(filter(None, (self.prepare, call, self.finish)))
        return template.format(
            root=root, next=(root + 1) % ranks, dim=dim, op=f"dist.ReduceOp.{reduce_op}"
        )

    def origin(
        self, position: int, root: int, received: Sequence[int]
    ) -> tuple[Sequence[int], int]:
        """The members whose inputs made an output element, and its position in what each sent.

        Members count from 0 within the group, and positions count elements in row-major order.
        `received[m]` is the position in the output at which member m's part starts.
        """
        if self.joins:
            sender = bisect_right(received, position) - 1
            return [sender], position - received[sender]
        return (range(len(received)) if self.reduces else [root]), position


_DIST_CALL = re.compile(r"^( *)dist\.(\w+)\((.*)\)$", re.MULTILINE)


def _start_then_wait(match: re.Match[str]) -> str:
    indent, name, arguments = match.groups()
    if name in ("send", "recv"):
        name = f"i{name}"
    else:
        arguments += ", async_op=True" if arguments else "async_op=True"
    return f"{indent}work = dist.{name}({arguments})\n{indent}work.wait()"


_CHUNKS = "chunks = [c.contiguous() for c in x.chunk(world_size, dim={dim})]\n"
_PARTS = "parts = [torch.empty_like(x) for _ in range(world_size)]"

_TABLE = (
    Op(
        "broadcast",
        "Every rank gets the root's tensor.",
        call="dist.broadcast(x, src={root})",
        result="x",
        expected=lambda g, rank: g.xs[g.root],
        bus_factor=lambda p: 1,
        root="src",
    ),
    Op(
        "reduce",
        "The root gets all the tensors, combined element by element.",
        call="dist.reduce(x, dst={root}, op={op})",
        result="x",
        expected=lambda g, rank: g.reduced() if rank == g.root else None,
        bus_factor=lambda p: 1,
        root="dst",
        reduces=True,
    ),
    Op(
        "all_reduce",
        "Every rank gets all the tensors, combined element by element.",
        call="dist.all_reduce(x, op={op})",
        result="x",
        expected=lambda g, rank: g.reduced(),
        bus_factor=lambda p: 2 * (p - 1) / p,
        reduces=True,
    ),
    Op(
        "gather",
        "The root gets all the tensors, in rank order.",
        prepare=_PARTS + " if rank == {root} else None",
        call="dist.gather(x, parts, dst={root})",
        finish="y = torch.cat(parts, dim={dim}) if rank == {root} else None",
        expected=lambda g, rank: g.joined(g.xs) if rank == g.root else None,
        bus_factor=lambda p: (p - 1) / p,
        root="dst",
        joins=True,
        takes_complex=False,
    ),
    Op(
        "all_gather",
        "Every rank gets all the tensors, in rank order.",
        prepare=_PARTS,
        call="dist.all_gather(parts, x)",
        finish="y = torch.cat(parts, dim={dim})",
        expected=lambda g, rank: g.joined(g.xs),
        bus_factor=lambda p: (p - 1) / p,
        joins=True,
    ),
    Op(
        "scatter",
        "Rank r gets part r of the root's tensor.",
        prepare=_CHUNKS + "y = torch.empty_like(chunks[rank])",
        call="dist.scatter(y, chunks if rank == {root} else None, src={root})",
        expected=lambda g, rank: g.part(g.xs[g.root], rank),
        bus_factor=lambda p: (p - 1) / p,
        root="src",
        splits=True,
    ),
    Op(
        "reduce_scatter",
        "The tensors are combined element by element, and rank r gets part r.",
        prepare=_CHUNKS + "y = torch.empty_like(chunks[rank])",
        call="dist.reduce_scatter(y, chunks, op={op})",
        expected=lambda g, rank: g.part(g.reduced(), rank),
        bus_factor=lambda p: (p - 1) / p,
        reduces=True,
        splits=True,
    ),
    Op(
        "all_to_all",
        "Rank r gets part r of every tensor, in rank order.",
        prepare=_CHUNKS + "parts = [torch.empty_like(c) for c in chunks]",
        call="dist.all_to_all(parts, chunks)",
        # torch 2.10's gloo has only this one.
        single="dist.all_to_all_single(y, x)",
        finish="y = torch.cat(parts, dim={dim})",
        expected=lambda g, rank: g.joined([g.part(x, rank) for x in g.xs]),
        bus_factor=lambda p: (p - 1) / p,
        splits=True,
        joins=True,
    ),
    Op(
        "send/recv",
        "The root sends its tensor to the next rank. The others take no part.",
        prepare="y = torch.empty_like(x) if rank == {next} else None",
        call="if rank == {root}:\n    dist.send(x, dst={next})\n"
        "elif rank == {next}:\n    dist.recv(y, src={root})",
        expected=lambda g, rank: g.xs[g.root] if rank == (g.root + 1) % len(g.xs) else None,
        bus_factor=lambda p: 1,
        root="src",
        min_ranks=2,
    ),
    Op(
        "barrier",
        "No rank goes on until all have arrived. No data moves.",
        call="dist.barrier()",
        expected=lambda g, rank: None,
        bus_factor=lambda p: 0,
        has_data=False,
    ),
)

OPS = {op.name: op for op in _TABLE}


def bus_factor(op: str, ranks: int) -> float:
    """For the op of a recorded call, which may also be "send" or "recv"."""
    return OPS[op].bus_factor(ranks) if op in OPS else 1


def find_op(name: str) -> Op:
    """The row for a name as people type it: 'all_reduce', 'AllReduce', 'all-reduce', 'send'."""

    def letters(text: str) -> str:
        return re.sub("[^a-z0-9]", "", text.lower())

    for op in OPS.values():
        if letters(str(name)) in map(letters, (op.name, *op.name.split("/"))):
            return op
    raise ValueError(f"There is no op called {name!r}. Choose from {', '.join(OPS)}.")
