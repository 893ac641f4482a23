"""Finds each rank's parameters and buffers among the reference's, by name and by value."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rankbook._features.audit.records import PARAMETER, Axes, LocalTensor, Log, indexer

Array = NDArray[Any]
Load = Callable[[str], Array]
# A rank, and the number of one of its local tensors.
Key = tuple[int, int]


class ShardSpot(NamedTuple):
    """Where a local tensor lies in one of the reference's tensors."""

    number: int
    axes: Axes
    # The reference has these very values there.
    by_value: bool = False


class Holder(NamedTuple):
    rank: int
    local_tensor: LocalTensor
    spot: ShardSpot


@dataclass
class Matching:
    # For each local tensor: the reference's process, the tensor there, and the view of it.
    spots: dict[Key, tuple[int, int, int]] = field(default_factory=dict)
    views: list[dict[int, dict[int, Axes]]] = field(default_factory=list)
    # For each process and tensor of the reference's: the ranks' parts of it.
    holders: dict[tuple[int, int], list[Holder]] = field(default_factory=dict)
    # What only the ranks have, what only the reference has, and what the ranks have in part.
    strays: list[tuple[int, LocalTensor]] = field(default_factory=list)
    extras: list[LocalTensor] = field(default_factory=list)
    holed: list[LocalTensor] = field(default_factory=list)
    # Every parameter was found by its values.
    certain: bool = True
    # Shards were laid side by side, though each may hold several matrices, as fused q, k and v do.
    fused: bool = False


def match_tensors(logs: list[Log], references: list[Log], load: Load) -> Matching:
    matching, views = Matching(), dict[tuple[int, int, bytes], int]()
    for process, reference in enumerate(references):
        block = [r for r in range(len(logs)) if r * len(references) // len(logs) == process]
        block = block or [process * len(logs) // len(references)]
        search = _Search(logs, reference.local_tensors, block, load)
        own: dict[int, dict[int, Axes]] = defaultdict(dict)
        for key, spot in search.spots.items():
            where = b"|".join(b"" if a is None else b"." + a.tobytes() for a in spot.axes)
            view = views.setdefault((process, spot.number, where.rstrip(b"|")), len(views))
            own[spot.number][view] = spot.axes
            matching.spots.setdefault(key, (process, spot.number, view))
        matching.views.append(dict(own))
        matching.holders |= {(process, n): found for n, found in search.holders().items()}
        matching.extras += [
            local_tensor
            for number, local_tensor in reference.local_tensors.items()
            if number not in own
        ]
        matching.holed += search.holed()
        matching.certain &= search.certain
        matching.fused |= any(a in (2 * b, 3 * b) for a in search.guesses for b in search.guesses)
    for rank, log in enumerate(logs):
        matching.strays += [
            (rank, p) for n, p in log.local_tensors.items() if (rank, n) not in matching.spots
        ]
    return matching


class _Search:
    """For one process of the reference. `block` are the ranks whose work it would take over."""

    def __init__(
        self, logs: list[Log], reference: dict[int, LocalTensor], block: list[int], load: Load
    ) -> None:
        self.reference, self.block, self.load = reference, block, load
        self.local_tensors = {
            (r, n): p for r, log in enumerate(logs) for n, p in log.local_tensors.items()
        }
        self.ranks = [list(log.local_tensors.values()) for log in logs]
        self.spots: dict[Key, ShardSpot] = {}
        # Experts that start equal are told apart by their gradients, which copies share.
        self.marks = {
            (rank, number): (
                each.digest,
                log.steps[each.step].gradients.get(number, np.empty(0)).tobytes(),
            )
            for rank, log in enumerate(logs)
            for number, each in log.local_tensors.items()
        }
        self.located: dict[tuple[str, int], Axes | None] = {}
        # The sizes of the shards whose order was guessed.
        self.guesses: set[int] = set()
        self._whole_models()
        # By name first, where values cannot tell which of several tensors or parts is meant.
        self._by_family(_masked_label, constants=False, only=self._is_ambiguous)
        self._by_values()
        telling = [
            key for key, p in self.local_tensors.items() if p.kind == PARAMETER and not p.constant
        ]
        self.certain = all(
            key in self.spots and self.spots[key].by_value for key in telling if key[0] in block
        )
        if not self.certain:
            # Rank 0 has the reference's seed, so a shard of its own making may look like a slice.
            holed = {local_tensor.number for local_tensor in self.holed()}
            self.spots = {key: s for key, s in self.spots.items() if s.number not in holed}
        for family in (_masked_label, _masked_name):
            self._by_family(family, constants=False)
        self._by_neighbours()
        for family in (_masked_label, _masked_name, _kind):
            self._by_family(family, constants=True)

    def _whole_models(self) -> None:
        def outline(local_tensors: list[LocalTensor]) -> list[object]:
            return [
                (local_tensor.kind, local_tensor.name, local_tensor.whole or local_tensor.shape)
                for local_tensor in local_tensors
            ]

        theirs = list(self.reference.values())
        for rank, local_tensors in enumerate(self.ranks):
            if outline(local_tensors) == outline(theirs):
                for local_tensor, other in zip(local_tensors, theirs, strict=True):
                    same = self._locate(local_tensor, other) is not None
                    self.spots[rank, local_tensor.number] = ShardSpot(
                        other.number, local_tensor.axes, same
                    )

    def _is_ambiguous(self, local_tensor: LocalTensor, other: LocalTensor) -> bool:
        if local_tensor.shape == other.shape:
            same = [each for each in self.reference.values() if each.digest == local_tensor.digest]
            return len(same) > 1
        alike = {
            each.digest
            for local_tensors in self.ranks
            for each in local_tensors
            if each.label == local_tensor.label
        }
        return (
            len(alike) == 1
            and not local_tensor.whole
            and self._locate(local_tensor, other) is not None
        )

    def _by_values(self) -> None:
        for (rank, number), local_tensor in self.local_tensors.items():
            if local_tensor.constant or (rank, number) in self.spots:
                continue
            taken = {spot.number for key, spot in self.spots.items() if key[0] == rank}

            def likelihood(
                other: LocalTensor,
                local_tensor: LocalTensor = local_tensor,
                taken: set[int] = taken,
            ) -> Any:
                traits = (
                    other.label != local_tensor.label,
                    other.optimized != local_tensor.optimized,
                )
                return *traits, other.number in taken, other.name != local_tensor.name

            for other in sorted(self.reference.values(), key=likelihood):
                if (
                    other.kind == local_tensor.kind
                    and (axes := self._locate(local_tensor, other)) is not None
                ):
                    self.spots[rank, number] = ShardSpot(other.number, axes, True)
                    break

    def _locate(self, local_tensor: LocalTensor, other: LocalTensor) -> Axes | None:
        if local_tensor.shape == other.shape and local_tensor.whole in (None, other.shape):
            return () if local_tensor.digest == other.digest else None
        if not _fits(local_tensor, other) or (
            other.constant != local_tensor.constant and not local_tensor.whole
        ):
            return None
        if local_tensor.whole:
            part = self.load(other.digest)[indexer(local_tensor.axes, other.shape)]
            return (
                local_tensor.axes if np.array_equal(part, self.load(local_tensor.digest)) else None
            )
        key = local_tensor.digest, other.number
        if key not in self.located:
            self.located[key] = locate(self.load(local_tensor.digest), self.load(other.digest))
        return self.located[key]

    def _by_family(
        self,
        family: Callable[[LocalTensor], object],
        constants: bool,
        only: Callable[[LocalTensor, LocalTensor], bool] = lambda *_: True,
    ) -> None:
        """A family is the same parameter of every layer or expert, which ranks may divide up."""
        targets: dict[Key, LocalTensor] = {}
        families = [_grouped(local_tensors, family) for local_tensors in self.ranks]
        for name, theirs in _grouped(self.reference.values(), family).items():
            own = [each[name] for each in families]
            starts = self._starts(own, len(theirs))
            named = {local_tensor.name: local_tensor for local_tensor in theirs}
            renumbered = len({tuple(each.name for each in held) for held in own if held}) < 2
            for rank, local_tensors in enumerate(own):
                found: list[LocalTensor | None] = []
                if len(local_tensors) == len(theirs):
                    found = [*theirs]
                elif len(named) == len(theirs) and not renumbered and family is not _kind:
                    found = [named.get(local_tensor.name) for local_tensor in local_tensors]
                elif rank in starts:
                    found = [*theirs[starts[rank] :]]
                pairs = [
                    (p, other) for p, other in zip(local_tensors, found, strict=False) if other
                ]
                for local_tensor, other in pairs if all(_fits(*pair) for pair in pairs) else ():
                    key, wanted = (rank, local_tensor.number), constants >= local_tensor.constant
                    if key not in self.spots and wanted and only(local_tensor, other):
                        targets[key] = other
        self._place(targets)

    def _starts(
        self, own: list[list[LocalTensor]], total: int, dim: int | None = None
    ) -> dict[int, int]:
        """Where each rank's shard begins, if the shards, less any copies, make up the total."""

        def size(local_tensors: list[LocalTensor]) -> int:
            return (
                len(local_tensors)
                if dim is None
                else sum(local_tensor.shape[dim] for local_tensor in local_tensors)
            )

        def identity(rank: int, level: int) -> object:
            marks = [self.marks[rank, local_tensor.number] for local_tensor in own[rank]]
            return [tuple(digest for digest, _ in marks), tuple(marks), rank][level]

        for level in range(3):
            starts, seen, end = {}, dict[object, int](), 0
            for rank in self.block:
                key = identity(rank, level)
                if key not in seen:
                    seen[key], end = end, end + size(own[rank])
                starts[rank] = seen[key]
            if end == total:
                return starts
        return {}

    def _by_neighbours(self) -> None:
        """A norm's weights are all ones, so it is placed by its distance from a matched matrix."""
        theirs, targets = list(self.reference.values()), dict[Key, LocalTensor]()
        order = {local_tensor.number: index for index, local_tensor in enumerate(theirs)}
        for rank, local_tensors in enumerate(self.ranks):
            for index, local_tensor in enumerate(local_tensors):
                if (rank, local_tensor.number) in self.spots or not local_tensor.constant:
                    continue
                for at, spot in self._neighbours(rank, index)[:2]:
                    guess = order[spot.number] + index - at
                    other = theirs[guess] if 0 <= guess < len(theirs) else None
                    if other and _fits(local_tensor, other) and _last(other) == _last(local_tensor):
                        targets[rank, local_tensor.number] = other
                        break
        self._place(targets)

    def _neighbours(self, rank: int, index: int) -> list[tuple[int, ShardSpot]]:
        local_tensors = self.ranks[rank]
        path = local_tensors[index].label.split(".")

        def nearness(at: int) -> tuple[int, int]:
            shared = [
                a == b for a, b in zip(path, local_tensors[at].label.split("."), strict=False)
            ]
            return -[*shared, False].index(False), abs(at - index)

        placed = [at for at, p in enumerate(local_tensors) if (rank, p.number) in self.spots]
        return [
            (at, self.spots[rank, local_tensors[at].number]) for at in sorted(placed, key=nearness)
        ]

    def _place(self, targets: dict[Key, LocalTensor]) -> None:
        for (rank, number), other in targets.items():
            local_tensor = self.local_tensors[rank, number]
            if local_tensor.whole or local_tensor.shape == other.shape:
                same = self._locate(local_tensor, other) is not None
                self.spots[rank, number] = ShardSpot(other.number, local_tensor.axes, same)
                continue
            dim, *more = [d for d, size in enumerate(other.shape) if size != local_tensor.shape[d]]
            axis = self._borrowed(rank, local_tensor, other, dim) if local_tensor.constant else None
            if axis is None:
                own: list[list[LocalTensor]] = [[] for _ in self.ranks]
                for key in (key for key, target in targets.items() if target is other):
                    own[key[0]].append(self.local_tensors[key])
                if (start := self._starts(own, other.shape[dim], dim).get(rank)) is not None:
                    axis = np.arange(start, start + local_tensor.shape[dim])
                    self.guesses |= set() if local_tensor.constant else {local_tensor.shape[dim]}
            if axis is not None and not more and rank in self.block:
                axes = tuple(axis if d == dim else None for d in range(len(other.shape)))
                self.spots[rank, number] = ShardSpot(other.number, axes)

    def _borrowed(
        self, rank: int, local_tensor: LocalTensor, other: LocalTensor, dim: int
    ) -> Array | None:
        """A bias is sharded as its weight is."""
        for _, spot in self._neighbours(rank, self.ranks[rank].index(local_tensor)):
            for axis, size in zip(spot.axes, self.reference[spot.number].shape, strict=False):
                if axis is not None and (len(axis), size) == (
                    local_tensor.shape[dim],
                    other.shape[dim],
                ):
                    return axis
        return None

    def holders(self) -> dict[int, list[Holder]]:
        holders = defaultdict(list)
        for key, spot in sorted(self.spots.items()):
            holders[spot.number].append(Holder(key[0], self.local_tensors[key], spot))
        return holders

    def holed(self) -> list[LocalTensor]:
        def covered(shape: tuple[int, ...], cuts: list[Axes]) -> bool:
            # FSDP1's shards are of the flattened tensor.
            sizes = shape if len(cuts[0]) == len(shape) else (math.prod(shape),)
            return not all(cuts) or all(
                any(axes[dim] is None for axes in cuts)
                or len(np.unique(np.concatenate([axes[dim] for axes in cuts]))) == size
                for dim, size in enumerate(sizes)
            )

        return [
            self.reference[number]
            for number, found in self.holders().items()
            if not covered(self.reference[number].shape, [each.spot.axes for each in found])
        ]


def locate(part: Array, whole: Array) -> Axes | None:
    """As one block, or as slices in any order along one dimension."""
    if not part.size:
        return None
    cut = [dim for dim, size in enumerate(whole.shape) if size != part.shape[dim]]
    # Along the other dimensions the part begins where the whole does, which is quick to check.
    edge = tuple(slice(None) if dim in cut else 0 for dim in range(whole.ndim))
    corners = np.argwhere(whole[edge] == part.flat[0])
    for corner in corners:
        ranges = {
            dim: np.arange(at, at + part.shape[dim]) for dim, at in zip(cut, corner, strict=True)
        }
        if all(axis[-1] < whole.shape[dim] for dim, axis in ranges.items()):
            axes = tuple(ranges.get(dim) for dim in range(whole.ndim))
            if np.array_equal(whole[indexer(axes, whole.shape)], part):
                return axes
    if len(cut) > 1 or not len(corners):
        return None
    slices = {each.tobytes(): at for at, each in enumerate(np.moveaxis(whole, cut[0], 0))}
    found = [slices.get(each.tobytes(), -1) for each in np.moveaxis(part, cut[0], 0)]
    if -1 in found or len(slices) < whole.shape[cut[0]]:
        return None
    return tuple(np.array(found) if dim == cut[0] else None for dim in range(whole.ndim))


def _fits(local_tensor: LocalTensor, other: LocalTensor) -> bool:
    if local_tensor.whole:
        return (local_tensor.kind, local_tensor.whole) == (other.kind, other.shape)
    if local_tensor.kind != other.kind or len(local_tensor.shape) != len(other.shape):
        return False
    return all(a <= b for a, b in zip(local_tensor.shape, other.shape, strict=True))


def _grouped(
    local_tensors: Iterable[LocalTensor], family: Callable[[LocalTensor], object]
) -> dict[object, list[LocalTensor]]:
    groups = defaultdict(list)
    for local_tensor in local_tensors:
        groups[family(local_tensor)].append(local_tensor)
    return groups


def _last(local_tensor: LocalTensor) -> str:
    return local_tensor.name.rpartition(".")[2]


def _masked_label(local_tensor: LocalTensor) -> object:
    return local_tensor.kind, re.sub(r"\b\d+\b", "*", local_tensor.label)


def _masked_name(local_tensor: LocalTensor) -> object:
    return local_tensor.kind, re.sub(r"\b\d+\b", "*", local_tensor.name)


def _kind(local_tensor: LocalTensor) -> object:
    return local_tensor.kind
