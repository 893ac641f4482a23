"""Adds up blocks of memory by kind, and remembers how the sums moved.

A block's kind is often learnt late: a tensor is made first, and only then becomes a parameter or a
gradient. The ledger then corrects the moments since the block was filled.
"""

from __future__ import annotations

import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import count, takewhile

from rankbook._core.records import MEMORY_KINDS, Breakdown, Moment

# Those kept of the step with the peak, of the newest step, and of all others together.
MOMENTS = 500


@dataclass(slots=True, eq=False)
class MemoryBlock:
    kind: str = "other"
    # The model, and the module's name in it.
    module: tuple[str, str] | None = None
    # For gradients or an optimizer's state: the bytes that belong to each parameter.
    shares: dict[MemoryBlock, int] = field(default_factory=dict)
    description: str = ""
    place: tuple[str, int] = ("", 0)
    nbytes: int = 0
    # The first moment at which it had this size.
    since: int = 0

    def homes(self, nbytes: int) -> Counter[tuple[str, str] | None]:
        """Its bytes by module. One bucket may hold the gradients of many parameters."""
        homes: Counter[tuple[str, str] | None] = Counter()
        for parameter, share in self.shares.items():
            homes[parameter.module] += min(share, nbytes - homes.total())
        homes[self.module] += nbytes - homes.total()
        return +homes


class MemoryLedger:
    """Any thread may free a tensor, and the collector may do so in the middle of a method."""

    def __init__(self, now: Callable[[], float]) -> None:
        self.now, self.lock = now, threading.RLock()
        self.sizes = [0] * len(MEMORY_KINDS)
        self.live: set[MemoryBlock] = set()
        self.moments: list[Moment] = []
        self.top: Moment | None = None
        # The size at the peak of each block that has changed since.
        self.at_peak: dict[MemoryBlock, int] = {}
        self.numbers = count()
        self.step, self.stepped = 0, False
        self.phase: str | None = None

    @property
    def allocated(self) -> int:
        return sum(self.sizes)

    @property
    def peak(self) -> int:
        return self.top.allocated if self.top else self.allocated

    def begin(self) -> None:
        """What has been counted so far was there all along."""
        with self.lock:
            self._note(("", 0))

    def enter(self, phase: str | None) -> None:
        """A step lasts until the first forward pass after an optimizer's."""
        if phase == "forward" and self.stepped:
            self.step, self.stepped = self.step + 1, False
        self.phase = phase

    def resize(self, block: MemoryBlock, nbytes: int, place: tuple[str, int] = ("", 0)) -> None:
        with self.lock:
            if nbytes == block.nbytes:
                return
            if block.nbytes and self.top and block.since <= self.top.number:
                self.at_peak[block] = block.nbytes
            self.sizes[MEMORY_KINDS.index(block.kind)] += nbytes - block.nbytes
            block.nbytes = nbytes
            (self.live.add if nbytes else self.live.discard)(block)
            if self.top:
                block.since = self._note(place).number

    def relabel(self, block: MemoryBlock, kind: str) -> None:
        with self.lock:
            old, new = MEMORY_KINDS.index(block.kind), MEMORY_KINDS.index(kind)
            held = takewhile(lambda moment: moment.number >= block.since, reversed(self.moments))
            wrong = [self.sizes, *(moment.sizes for moment in held)]
            block.kind = kind
            for sizes in wrong:
                sizes[old] -= block.nbytes
                sizes[new] += block.nbytes

    def breakdown(self) -> Breakdown:
        with self.lock:
            assert self.top
            held = {b: b.nbytes for b in list(self.live) if b.since <= self.top.number}
            held |= self.at_peak
            self._thin()
            moments = [replace(moment, sizes=moment.sizes.copy()) for moment in self.moments]
        homes = [(b.kind, *part) for b, size in held.items() for part in b.homes(size).items()]
        several = len({home[0] for _, home, _ in homes if home}) > 1
        modules: dict[str, Counter[str]] = defaultdict(Counter)
        for kind, home, nbytes in homes:
            model, name = home or ("", "")
            modules[f"{model}.{name}" if several and name else name or model][kind] += nbytes
        top = next(moment for moment in moments if moment.number == self.top.number)
        top.sizes = [sum(own[kind] for own in modules.values()) for kind in MEMORY_KINDS]
        return Breakdown(moments, top, {name: dict(own) for name, own in modules.items()})

    def _note(self, place: tuple[str, int]) -> Moment:
        if len(self.moments) >= 6 * MOMENTS:
            self._thin()
        moment = Moment(0, self.now(), [], self.step, self.phase, *place)
        moment.sizes += self.sizes
        moment.number = next(self.numbers)
        self.moments.append(moment)
        if self.top is None or moment.allocated > self.top.allocated:
            self.top = moment
            self.at_peak.clear()
        return moment

    def _thin(self) -> None:
        assert self.top
        parts: dict[int | None, list[Moment]] = defaultdict(list)
        for moment in self.moments:
            parts[moment.step if moment.step in (self.top.step, self.step) else None].append(moment)
        kept = [moment for part in parts.values() for moment in thinned(part, MOMENTS)]
        self.moments = sorted(kept, key=lambda moment: moment.number)


def thinned(moments: list[Moment], most: int) -> list[Moment]:
    """The first, and of each stretch the highest, the lowest and the last."""
    if len(moments) <= most:
        return moments
    first, span = moments[0].number, moments[-1].number - moments[0].number + 1
    stretches: dict[int, list[Moment]] = defaultdict(list)
    for moment in moments:
        stretches[(moment.number - first) * ((most - 1) // 3) // span].append(moment)
    kept = {first}
    for stretch in stretches.values():
        ends = [end(stretch, key=lambda moment: moment.allocated) for end in (min, max)]
        kept.update(moment.number for moment in (*ends, stretch[-1]))
    return [moment for moment in moments if moment.number in kept]
