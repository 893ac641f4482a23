"""Traces each element that a call put out back to the inputs that made it."""

from __future__ import annotations

import math
from bisect import bisect_right
from itertools import accumulate
from typing import Any

import numpy as np

from rankbook._core.ops import Op
from rankbook._core.records import Call, Snapshot
from rankbook._core.text import ranks_label
from rankbook._plot.captions import escape
from rankbook._plot.layout import Index
from rankbook._plot.numbers import full_number
from rankbook._plot.sheet import COMBINED, UNKNOWN
from rankbook._plot.theme import rank_colour

_SIGNS = {"SUM": " + ", "PRODUCT": " × ", "BAND": " &amp; ", "BOR": " | ", "BXOR": " ^ "}
_TERMS_PER_LINE = 8


class Buffers:
    """One rank's inputs or outputs, seen as a single run of elements.

    With `dim`, a list of equal parts is shown as the one tensor that joining them would make.
    """

    def __init__(self, parts: list[Snapshot], dim: int | None = None) -> None:
        self.parts = self.shown = parts
        self.starts = [0, *accumulate(math.prod(part.shape) for part in parts)]
        self._dim = None
        if dim is not None and len(parts) > 1 and not any(part.truncated for part in parts):
            values = np.concatenate([part.values for part in parts], dim)
            self.shown = [Snapshot(values, values.shape, parts[0].dtype, truncated=False)]
            self._dim = dim

    def position(self, k: int, index: Index) -> int:
        """Where element `index` of `shown[k]` is in the run."""
        inner = list(index)
        if self._dim is not None:
            k, inner[self._dim] = divmod(index[self._dim], self.parts[0].shape[self._dim])
        offset = 0
        for i, size in zip(inner, self.parts[k].shape, strict=True):
            offset = offset * size + i
        return self.starts[k] + offset

    def locate(self, position: int) -> tuple[int, Index]:
        k = bisect_right(self.starts, position) - 1
        offset, index = position - self.starts[k], list(self.parts[k].shape)
        for axis in reversed(range(len(index))):
            offset, index[axis] = divmod(offset, index[axis])
        if self._dim is None:
            return k, tuple(index)
        index[self._dim] += k * self.parts[0].shape[self._dim]
        return 0, tuple(index)

    def name(self, k: int, index: Index) -> str:
        """'[1, 2]', or '[3][1, 2]' in a list."""
        return (f"[{k}]" if len(self.shown) > 1 else "") + (str(list(index)) if index else "")

    def value(self, k: int, index: Index) -> Any:
        """None if the element lies outside the corner that was recorded."""
        try:
            return self.shown[k].values[index]
        except IndexError:
            return None

    def shares(self, members: int, splits: tuple[int, ...] | None) -> list[int]:
        """Where each member's part starts."""
        if splits:
            return [0, *accumulate(splits[:-1])]
        if len(self.parts) == members:
            return self.starts[:-1]
        return [member * self.starts[-1] // members for member in range(members)]


class Origins:
    """Colours and explains one rank's outputs. `inputs` are those of the ranks it heard from."""

    def __init__(
        self, op: Op | None, call: Call, outputs: Buffers, inputs: dict[int, tuple[Call, Buffers]]
    ) -> None:
        self._op, self._call, self._outputs, self._inputs = op, call, outputs, inputs
        size = len(call.members)
        self._received = outputs.shares(size, call._splits and call._splits[1])
        self._sent_from = {
            rank: buffers.shares(size, sender._splits and sender._splits[0])[
                call.members.index(call.rank)
            ]
            for rank, (sender, buffers) in inputs.items()
            if op and op.splits
        }
        # A coalesced gather or scatter is several independent ones, tensor k with tensor k.
        self._coalesced = bool(
            op and op.splits != op.joins and len(call.before) == len(call.after) > 1
        )

    def describe(self, k: int, index: Index) -> tuple[str, str]:
        value = self._outputs.value(k, index)
        head = f"output{self._outputs.name(k, index)} = {full_number(value)}"
        if self._op is None or (self._call.op == "recv" and self._call.peer is None):
            return UNKNOWN, head
        ranks, names, terms = zip(*self._sources(self._op, k, index), strict=True)
        where = f"input{names[0]} of " if len(set(names)) == 1 and names[0] is not None else ""
        if not self._op.reduces:
            if terms[0] is not None and not _same(terms[0], value):
                return UNKNOWN, f"{head}<br>not what rank {ranks[0]} sent for this place"
            return rank_colour(ranks[0]), f"{head}<br>from {where}rank {ranks[0]}"

        how = self._call.reduce_op or ""
        hover = f"{head}<br>{escape(how) or 'made'} of {where}{ranks_label(ranks)}"
        if all(term is not None for term in terms):
            # In rank order, which a group's members need not be.
            ordered = sorted(zip(ranks, terms, strict=True))
            sign, texts = _SIGNS.get(how, ", "), [full_number(term) for _, term in ordered]
            lines = [texts[n : n + _TERMS_PER_LINE] for n in range(0, len(texts), _TERMS_PER_LINE)]
            hover += "<br>" + f"{sign}<br>".join(sign.join(line) for line in lines)
            if how in ("MIN", "MAX"):
                ranks = tuple(rank for rank, term in ordered if _same(term, value))
        return rank_colour(ranks[0]) if len(ranks) == 1 else COMBINED, hover

    def _sources(self, op: Op, k: int, index: Index) -> list[tuple[int, str | None, Any]]:
        """The rank, name and value of each input; None for what was not recorded."""
        call, size = self._call, len(self._call.members)
        position, received = self._outputs.position(k, index), self._received
        if self._coalesced:
            start, end = self._outputs.starts[k : k + 2]
            received = [start + member * (end - start) // size for member in range(size)]
        root = call.peer if call.op == "recv" else call.root
        members, offset = op.origin(
            position, 0 if root is None else call.members.index(root), received
        )
        sources: list[tuple[int, str | None, Any]] = []
        for rank in (call.members[member] for member in members):
            buffers = self._inputs[rank][1] if rank in self._inputs else Buffers([])
            at = offset + self._sent_from.get(rank, 0)
            if self._coalesced and k < len(buffers.parts):
                at = buffers.starts[k] + offset
                if op.splits:
                    at += call.members.index(call.rank) * (end - start) - start
            if at < buffers.starts[-1]:
                place = buffers.locate(at)
                sources.append((rank, buffers.name(*place), buffers.value(*place)))
            else:
                sources.append((rank, None, None))
        return sources


def _same(a: Any, b: Any) -> bool:
    return bool(a == b or (a != a and b != b))
