"""Sorts a cell's messages into steps, and finds the buffer that they work on."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from itertools import islice
from typing import NamedTuple

from rankbook._records import Call, Slot

# How many open calls of a rank are considered for one step.
_WINDOW = 256


class Message(NamedTuple):
    """In a cell that failed, one of the two calls may be missing."""

    calls: tuple[Call, ...]

    @property
    def src(self) -> int | None:
        return self.calls[0]._slot.channel.src

    @property
    def dst(self) -> int | None:
        return self.calls[0]._slot.channel.dst

    @property
    def nbytes(self) -> int:
        return min(call.nbytes for call in self.calls)

    @property
    def arrived(self) -> bool:
        return len(self.calls) == 2 and any(call.end is not None for call in self.calls)


def schedule(calls: list[Call]) -> list[list[Message]]:
    """The steps of the usual cost model, which depend on the program and not on its timing.

    In a step a rank sends one message at most, and receives one at most. A message takes the first
    step after all those that its sender or its receiver had waited for before making the call.
    """
    pending: dict[int, deque[Call]] = defaultdict(deque)
    partners: dict[Slot, list[Call]] = defaultdict(list)
    for call in calls:
        if call.op in ("send", "recv"):
            pending[call.rank].append(call)
            partners[call._slot].append(call)
    steps = []
    while ready := dict.fromkeys(call for own in pending.values() for call in _open(own)):
        waiting = [partners[call._slot] for call in sorted(ready, key=lambda call: call.seq)]
        # None is ready when sends were buffered: then their order is all there is to go by.
        possible = [pair for pair in waiting if all(call in ready for call in pair)] or waiting
        step, busy = [], set[tuple[int, str]]()
        for pair in possible:
            if busy.isdisjoint(ports := [(call.rank, call.op) for call in pair]):
                busy.update(ports)
                step.append(Message(tuple(pair)))
                for call in pair:
                    pending[call.rank].remove(call)
        steps.append(step)
    return steps


def _open(calls: deque[Call]) -> list[Call]:
    """The first of a rank's calls, up to where it had waited for one of them."""
    found, first_end = [], math.inf
    for call in islice(calls, _WINDOW):
        if call.start >= first_end:
            break
        found.append(call)
        first_end = min(first_end, call.end or math.inf)
    return found


def buffer_names(calls: list[Call]) -> list[str]:
    """The likeliest first: one that changes, then the largest, then the first to be named."""
    sizes: dict[str, int] = {}
    first: dict[tuple[int, str], str] = {}
    changed, carried = set(), set()
    for call in calls:
        for name, buffer in [*(call._buffers or {}).items(), *(call._buffers_later or {}).items()]:
            sizes[name] = max(sizes.get(name, 0), buffer.size)
            # As text, so that a NaN equals itself.
            if first.setdefault((call.rank, name), str(buffer.values)) != str(buffer.values):
                changed.add(name)
            if any(buffer.in_message):
                carried.add(name)
    return sorted(sizes, key=lambda n: (n not in changed, n not in changed | carried, -sizes[n]))


def formulas(p: int, n: int) -> list[tuple[str, str, str]]:
    """Name, steps, and bytes on the critical path, for an all_reduce of n bytes on p ranks."""
    levels = (p - 1).bit_length()
    log = "log₂p" if p.bit_count() == 1 else "⌈log₂p⌉"
    chunked = f"2n(p−1)/p = {2 * n * (p - 1) / p:,.0f}"
    rows = [
        ("ring", f"2(p−1) = {2 * (p - 1)}", chunked),
        ("binomial tree", f"2 {log} = {2 * levels}", f"2n {log} = {2 * n * levels:,}"),
        ("recursive doubling", f"log₂p = {levels}", f"n log₂p = {n * levels:,}"),
        ("halving and doubling", f"2 log₂p = {2 * levels}", chunked),
    ]
    return rows if p.bit_count() == 1 else rows[:2]
