"""Sorts a cell's calls into steps."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from rankbook._core.records import Call, Channel, SequenceNumber

# How many open calls of a rank are considered for one step.
_WINDOW = 256


class Message(NamedTuple):
    """In a cell that failed, one of the two calls may be missing."""

    calls: tuple[Call, ...]

    @property
    def src(self) -> int | None:
        return self.calls[0]._sequence.channel.src

    @property
    def dst(self) -> int | None:
        return self.calls[0]._sequence.channel.dst

    @property
    def nbytes(self) -> int:
        return min(call.nbytes for call in self.calls)

    @property
    def arrived(self) -> bool:
        """A send alone may end, where it is buffered."""
        ended = {call.op for call in self.calls if call.end is not None}
        return "recv" in ended or (len(self.calls) == 2 and bool(ended))

    @property
    def sent(self) -> bool:
        return self.arrived or any(call.op == "send" for call in self.calls)


def is_message(call: Call) -> bool:
    return call.op in ("send", "recv")


def schedule(calls: list[Call]) -> list[list[Message]]:
    """The steps of the usual cost model, for the messages among `calls`."""
    return [[Message(tuple(pair)) for pair in step] for step in rounds(filter(is_message, calls))]


def rounds(calls: Iterable[Call]) -> list[list[list[Call]]]:
    """Steps, which depend on the program and not on its timing, of the calls that belong together.

    In a step a rank sends one message at most and receives one at most, or joins one collective.
    Each takes the first step after all that its ranks had waited for before making the call.
    """
    pending: dict[int, deque[Call]] = defaultdict(deque)
    partners: dict[SequenceNumber, list[Call]] = defaultdict(list)
    for call in calls:
        pending[call.rank].append(call)
        partners[call._sequence].append(call)
    steps = []
    while ready := dict.fromkeys(call for own in pending.values() for call in _open(own)):
        sequences = dict.fromkeys(
            call._sequence for call in sorted(ready, key=lambda call: call.seq)
        )
        waiting = [partners[sequence] for sequence in sequences]
        # None is ready when sends were buffered: then their order is all there is to go by.
        possible = [
            matched for matched in waiting if all(call in ready for call in matched)
        ] or waiting
        step, busy = [], set[tuple[int, str]]()
        for matched in possible:
            if busy.isdisjoint(ports := [(c.rank, port) for c in matched for port in _ports(c)]):
                busy.update(ports)
                step.append(matched)
                for call in matched:
                    pending[call.rank].remove(call)
        steps.append(step)
    return steps


def _ports(call: Call) -> tuple[str, ...]:
    return (call.op,) if is_message(call) else ("send", "recv")


def _open(calls: deque[Call]) -> list[Call]:
    """A rank's next call on each channel, up to a collective or to where it had waited."""
    found: dict[Channel, Call] = {}
    first_end = math.inf
    for call in islice(calls, _WINDOW):
        if call.start >= first_end:
            break
        found.setdefault(call._sequence.channel, call)
        if not is_message(call):
            break
        first_end = min(first_end, call.end or math.inf)
    return list(found.values())
