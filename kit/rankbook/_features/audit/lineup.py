"""Finds each rank's parameters and buffers among the twin's: by first values, else by names."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rankbook._features.audit.records import PARAMETER, Axes, Log, Piece, StartValues, indexer

Array = NDArray[Any]
Load = Callable[[str], Array]
# A rank, and the number of one of its pieces.
Key = tuple[int, int]


class Spot(NamedTuple):
    """Where a piece lies in one of the twin's tensors."""

    number: int
    axes: Axes
    # The twin has these very values there.
    by_value: bool = False


@dataclass
class Lineup:
    # For each piece: the twin's process, the tensor there, and the view of it.
    spots: dict[Key, tuple[int, int, int]] = field(default_factory=dict)
    views: list[dict[int, dict[int, Axes]]] = field(default_factory=list)
    given: list[dict[int, StartValues]] = field(default_factory=list)
    # What only the ranks have, what only the twin has, and that of which the ranks lack a part.
    strays: list[tuple[int, Piece]] = field(default_factory=list)
    extras: list[Piece] = field(default_factory=list)
    holed: list[Piece] = field(default_factory=list)
    # Every parameter was found by its values.
    certain: bool = True
    # Shards were laid side by side, though each may hold several matrices, as fused q, k and v do.
    fused: bool = False


def line_up(logs: list[Log], twins: list[Log], load: Load) -> Lineup:
    lineup, views = Lineup(), dict[tuple[int, int, bytes], int]()
    for process, twin in enumerate(twins):
        block = [r for r in range(len(logs)) if r * len(twins) // len(logs) == process]
        search = _Search(logs, twin.pieces, block, load)
        own: dict[int, dict[int, Axes]] = defaultdict(dict)
        for key, spot in search.spots.items():
            where = b"|".join(b"" if a is None else b"." + a.tobytes() for a in spot.axes)
            view = views.setdefault((process, spot.number, where.rstrip(b"|")), len(views))
            own[spot.number][view] = spot.axes
            lineup.spots.setdefault(key, (process, spot.number, view))
        lineup.views.append(dict(own))
        lineup.given.append(search.given())
        lineup.extras += [piece for number, piece in twin.pieces.items() if number not in own]
        lineup.holed += search.holed()
        lineup.certain &= search.certain
        lineup.fused |= any(a in (2 * b, 3 * b) for a in search.guesses for b in search.guesses)
    for rank, log in enumerate(logs):
        lineup.strays += [(rank, p) for n, p in log.pieces.items() if (rank, n) not in lineup.spots]
    return lineup


class _Search:
    """For one process of the twin. `block` are the ranks whose work it would take over."""

    def __init__(
        self, logs: list[Log], twin: dict[int, Piece], block: list[int], load: Load
    ) -> None:
        self.twin, self.block, self.load = twin, block, load
        self.pieces = {(r, n): p for r, log in enumerate(logs) for n, p in log.pieces.items()}
        self.ranks = [list(log.pieces.values()) for log in logs]
        self.spots: dict[Key, Spot] = {}
        self.located: dict[tuple[str, int], Axes | None] = {}
        # The sizes of the shards whose order was guessed.
        self.guesses: set[int] = set()
        self._whole_models()
        self._by_values()
        telling = [key for key, p in self.pieces.items() if p.kind == PARAMETER and not p.constant]
        self.certain = all(
            key in self.spots and self.spots[key].by_value for key in telling if key[0] in block
        )
        if not self.certain:
            # Rank 0 has the twin's seed, so a shard of its own making may look like a slice.
            holed = {piece.number for piece in self.holed()}
            self.spots = {key: s for key, s in self.spots.items() if s.number not in holed}
        for family in (_masked_label, _masked_name):
            self._by_family(family, constants=False)
        self._by_neighbours()
        for family in (_masked_label, _masked_name, _kind):
            self._by_family(family, constants=True)

    def _whole_models(self) -> None:
        def outline(pieces: list[Piece]) -> list[object]:
            return [(piece.kind, piece.name, piece.whole or piece.shape) for piece in pieces]

        theirs = list(self.twin.values())
        for rank, pieces in enumerate(self.ranks):
            if outline(pieces) == outline(theirs):
                for piece, other in zip(pieces, theirs, strict=True):
                    same = self._locate(piece, other) is not None
                    self.spots[rank, piece.number] = Spot(other.number, piece.axes, same)

    def _by_values(self) -> None:
        for (rank, number), piece in self.pieces.items():
            if piece.constant or (rank, number) in self.spots:
                continue
            taken = {spot.number for key, spot in self.spots.items() if key[0] == rank}

            def likelihood(other: Piece, piece: Piece = piece, taken: set[int] = taken) -> Any:
                traits = other.label != piece.label, other.optimized != piece.optimized
                return *traits, other.number in taken, other.name != piece.name

            for other in sorted(self.twin.values(), key=likelihood):
                if other.kind == piece.kind and (axes := self._locate(piece, other)) is not None:
                    self.spots[rank, number] = Spot(other.number, axes, True)
                    break

    def _locate(self, piece: Piece, other: Piece) -> Axes | None:
        if piece.shape == other.shape and piece.whole in (None, other.shape):
            return () if piece.digest == other.digest else None
        if not _fits(piece, other) or (other.constant != piece.constant and not piece.whole):
            return None
        if piece.whole:
            part = self.load(other.digest)[indexer(piece.axes, other.shape)]
            return piece.axes if np.array_equal(part, self.load(piece.digest)) else None
        key = piece.digest, other.number
        if key not in self.located:
            self.located[key] = locate(self.load(piece.digest), self.load(other.digest))
        return self.located[key]

    def _by_family(self, family: Callable[[Piece], object], constants: bool) -> None:
        """A family is the same parameter of every layer or expert, which ranks may share out."""
        targets: dict[Key, Piece] = {}
        for name in dict.fromkeys(map(family, self.twin.values())):
            theirs = [piece for piece in self.twin.values() if family(piece) == name]
            own = [[piece for piece in pieces if family(piece) == name] for pieces in self.ranks]
            starts = self._starts(own, len(theirs))
            named = {piece.name: piece for piece in theirs}
            renumbered = (
                len({tuple(piece.name for piece in pieces) for pieces in own if pieces}) < 2
            )
            for rank, pieces in enumerate(own):
                found: list[Piece | None] = []
                if len(pieces) == len(theirs):
                    found = [*theirs]
                elif len(named) == len(theirs) and not renumbered and family is not _kind:
                    found = [named.get(piece.name) for piece in pieces]
                elif rank in starts:
                    found = [*theirs[starts[rank] :]]
                pairs = [(p, other) for p, other in zip(pieces, found, strict=False) if other]
                for piece, other in pairs if all(_fits(*pair) for pair in pairs) else ():
                    if (rank, piece.number) not in self.spots and constants >= piece.constant:
                        targets[rank, piece.number] = other
        self._place(targets)

    def _starts(self, own: list[list[Piece]], total: int, dim: int | None = None) -> dict[int, int]:
        """Where each rank's share begins, if the shares, less any copies, make up the total."""

        def size(pieces: list[Piece]) -> int:
            return len(pieces) if dim is None else sum(piece.shape[dim] for piece in pieces)

        for distinct in (True, False):
            starts, seen, end = {}, dict[object, int](), 0
            for rank in self.block:
                key = tuple(piece.digest for piece in own[rank]) if distinct else rank
                if key not in seen:
                    seen[key], end = end, end + size(own[rank])
                starts[rank] = seen[key]
            if end == total:
                return starts
        return {}

    def _by_neighbours(self) -> None:
        """A norm's ones say nothing, but it lies as far from the nearest matrix as in the twin."""
        theirs, targets = list(self.twin.values()), dict[Key, Piece]()
        order = {piece.number: index for index, piece in enumerate(theirs)}
        for rank, pieces in enumerate(self.ranks):
            for index, piece in enumerate(pieces):
                if (rank, piece.number) in self.spots or not piece.constant:
                    continue
                for at, spot in self._neighbours(rank, index)[:2]:
                    guess = order[spot.number] + index - at
                    other = theirs[guess] if 0 <= guess < len(theirs) else None
                    if other and _fits(piece, other) and _last(other) == _last(piece):
                        targets[rank, piece.number] = other
                        break
        self._place(targets)

    def _neighbours(self, rank: int, index: int) -> list[tuple[int, Spot]]:
        pieces = self.ranks[rank]
        path = pieces[index].label.split(".")

        def nearness(at: int) -> tuple[int, int]:
            shared = [a == b for a, b in zip(path, pieces[at].label.split("."), strict=False)]
            return -[*shared, False].index(False), abs(at - index)

        placed = [at for at, p in enumerate(pieces) if (rank, p.number) in self.spots]
        return [(at, self.spots[rank, pieces[at].number]) for at in sorted(placed, key=nearness)]

    def _place(self, targets: dict[Key, Piece]) -> None:
        for (rank, number), other in targets.items():
            piece = self.pieces[rank, number]
            if piece.whole or piece.shape == other.shape:
                same = self._locate(piece, other) is not None
                self.spots[rank, number] = Spot(other.number, piece.axes, same)
                continue
            dim, *more = [d for d, size in enumerate(other.shape) if size != piece.shape[d]]
            axis = self._borrowed(rank, piece, other, dim) if piece.constant else None
            if axis is None:
                own: list[list[Piece]] = [[] for _ in self.ranks]
                for key in (key for key, target in targets.items() if target is other):
                    own[key[0]].append(self.pieces[key])
                if (start := self._starts(own, other.shape[dim], dim).get(rank)) is not None:
                    axis = np.arange(start, start + piece.shape[dim])
                    self.guesses |= set() if piece.constant else {piece.shape[dim]}
            if axis is not None and not more and rank in self.block:
                axes = tuple(axis if d == dim else None for d in range(len(other.shape)))
                self.spots[rank, number] = Spot(other.number, axes)

    def _borrowed(self, rank: int, piece: Piece, other: Piece, dim: int) -> Array | None:
        """A bias is cut as its weight is."""
        for _, spot in self._neighbours(rank, self.ranks[rank].index(piece)):
            for axis, size in zip(spot.axes, self.twin[spot.number].shape, strict=False):
                if axis is not None and (len(axis), size) == (piece.shape[dim], other.shape[dim]):
                    return axis
        return None

    def _holders(self) -> dict[int, list[tuple[Piece, Spot]]]:
        holders = defaultdict(list)
        for key, spot in sorted(self.spots.items()):
            holders[spot.number].append((self.pieces[key], spot))
        return holders

    def holed(self) -> list[Piece]:
        def covered(number: int, parts: list[tuple[Piece, Spot]]) -> bool:
            cuts = [spot.axes for _, spot in parts]
            return not all(cuts) or all(
                any(axes[dim] is None for axes in cuts)
                or len(np.unique(np.concatenate([axes[dim] for axes in cuts]))) == size
                for dim, size in enumerate(self.twin[number].shape)
            )

        return [self.twin[n] for n, parts in self._holders().items() if not covered(n, parts)]

    def given(self) -> dict[int, StartValues]:
        """Where copies differ, the lowest rank's is written last."""
        found = {}
        for number, holders in self._holders().items():
            parts: dict[tuple[str, str], tuple[Axes, str]] = {}
            state: dict[str, Any] = {}
            for piece, spot in reversed(holders):
                where = repr([None if a is None else a.tobytes() for a in spot.axes])
                parts["", where] = spot.axes, piece.digest
                for key, value in piece.state.items():
                    if isinstance(value, str):
                        parts[key, where] = spot.axes, value
                    else:
                        state[key] = value
            for (key, _), part in parts.items():
                state.setdefault(key, []).append(part)
            values = state.pop("")
            # A buffer may rightly hold something of its rank's, such as an offset.
            own = self.twin[number].kind != PARAMETER and len({p.digest for p, _ in holders}) > 1
            needed = not own and not all(spot.by_value for _, spot in holders)
            if needed or state:
                found[number] = StartValues(values if needed else [], state)
        return found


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


def _fits(piece: Piece, other: Piece) -> bool:
    if piece.kind != other.kind or len(piece.shape) != len(other.shape):
        return False
    if piece.whole:
        return piece.whole == other.shape
    return all(a <= b for a, b in zip(piece.shape, other.shape, strict=True))


def _last(piece: Piece) -> str:
    return piece.name.rpartition(".")[2]


def _masked_label(piece: Piece) -> object:
    return piece.kind, re.sub(r"\b\d+\b", "*", piece.label)


def _masked_name(piece: Piece) -> object:
    return piece.kind, re.sub(r"\b\d+\b", "*", piece.name)


def _kind(piece: Piece) -> object:
    return piece.kind
