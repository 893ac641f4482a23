"""Compare a value across ranks, on the ranks.

Ranks first exchange a digest of each part. All then hold the same table, so they agree on which
tensors to broadcast, whatever is missing or misshapen on some of them.
"""

import ast
import hashlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from rankbook._core.text import alike, tensor_label
from rankbook._features.diff.on_rank.flatten import SHARDED, Leaf, Shard, Skipped, leaves
from rankbook._features.diff.records import (
    EXACT,
    STRETCHES,
    Gap,
    RankComparison,
    TensorDifference,
    Tolerance,
)
from rankbook._rank.exchange import exchange, share
from rankbook._rank.snapshots import dtype_name

CHUNK = 2**20


class _Item(NamedTuple):
    """What a rank tells the others of one part."""

    kind: str
    description: str
    digest: str = ""
    # For a shard, the ranks that hold the same one.
    copies: str = ""


_MISSING = _Item("missing", "missing")


def compare(
    namespace: dict[str, Any], expression: str, within: Tolerance = EXACT
) -> RankComparison:
    """Every rank must call this at once."""
    result = RankComparison(dist.get_rank())
    try:
        mine = leaves(_evaluate(expression, namespace))
        summary = {path: _summarise(leaf) for path, leaf in mine.items()}
    except Exception as error:
        result.error = f"{type(error).__name__}: {error}"
        mine, summary = {}, None
    tables = {rank: table for rank, table in enumerate(exchange(summary)) if table is not None}

    for path in dict.fromkeys(path for table in tables.values() for path in table):
        entries = {rank: _Item(*table.get(path, _MISSING)) for rank, table in tables.items()}
        if not all(entry.copies for entry in entries.values()):
            unlike = _Item("skipped", SHARDED.reason)
            entries = {rank: unlike if entry.copies else entry for rank, entry in entries.items()}
        if all(entry.kind == "skipped" for entry in entries.values()):
            result.skipped[path] = entries[min(entries)].description
            continue
        result.compared += 1
        result.shards += bool(entries[min(entries)].copies)
        leaf = mine.get(path)
        tensor = leaf.tensor if isinstance(leaf, Shard) else leaf
        own, differs = (
            TensorDifference(path, (), (), entries.get(result.rank, _MISSING).description),
            False,
        )
        for copies in alike({rank: entry.copies for rank, entry in entries.items()}).values():
            reference, gap = _majority({rank: entries[rank] for rank in copies}, tensor, within)
            differs |= reference != copies
            if result.rank in copies:
                own.reference, own.copies, own.gap = tuple(reference), tuple(copies), gap
        if differs:
            result.differences.append(own)
    return result


def _majority(
    entries: dict[int, _Item], leaf: Leaf | None, within: Tolerance
) -> tuple[list[int], Gap | None]:
    """The most ranks that agree with one of them, that one first, and this rank's gap to it."""
    best: list[int] = []
    best_gap, placed = None, set[int]()
    for equal in sorted(alike(entries).values(), key=len, reverse=True):
        if equal[0] in placed:
            continue
        close, gap = _close_to(equal, entries, leaf, within)
        if len(close) == len(entries):
            return sorted(close), None
        if len(close) > len(best):
            best, best_gap = close, gap
        placed.update(close)
        if not within or 2 * len(best) > len(entries):
            break
    return best, best_gap


def _close_to(
    equal: list[int], entries: dict[int, _Item], leaf: Leaf | None, within: Tolerance
) -> tuple[list[int], Gap | None]:
    usual = entries[equal[0]]
    others = [rank for rank in entries if rank not in equal and entries[rank].kind == usual.kind]
    if usual.kind == "float":
        value = float(usual.description)
        bound = within.atol + within.rtol * abs(value) if math.isfinite(value) else -1
        return equal + [
            r for r in others if abs(float(entries[r].description) - value) <= bound
        ], None
    others = [rank for rank in others if entries[rank].description == usual.description]
    if usual.kind != "tensor" or not others:
        return equal, None
    rank = dist.get_rank()
    tensor = leaf if isinstance(leaf, torch.Tensor) and rank in (equal[0], *others) else None
    gap = _measure(tensor, equal[0], rank in others, within)
    if not within:
        return equal, gap
    near = exchange(bool(gap and not gap.count))
    return equal + [other for other in others if near[other]], None if near[rank] else gap


def _evaluate(expression: str, namespace: dict[str, Any]) -> Any:
    tree = ast.parse(expression.strip(), "<lab.diff>", "eval")
    value = eval(compile(tree, "<lab.diff>", "eval"), namespace)
    # `model.parameters()` is ours to use up; an iterator in one of the user's variables is not.
    if isinstance(value, Iterator) and isinstance(tree.body, ast.Call | ast.GeneratorExp):
        items = [item for _, item in zip(range(100_000), value, strict=False)]
        pairs = all(type(item) is tuple and len(item) == 2 for item in items)
        return dict(items) if pairs and all(type(key) is str for key, _ in items) else items
    return value


def _summarise(leaf: Leaf) -> _Item:
    if isinstance(leaf, Skipped):
        return _Item("skipped", leaf.reason)
    if isinstance(leaf, Shard):
        return _summarise(leaf.tensor)._replace(copies=str(leaf.copies))
    if isinstance(leaf, float):
        return _Item("float", repr(leaf + 0))
    digest = hashlib.sha1(usedforsecurity=False)
    if isinstance(leaf, str):
        digest.update(leaf.encode(errors="backslashreplace"))
        return _Item("plain", leaf[:200], digest.hexdigest())
    for chunk in _chunks(leaf):
        digest.update(chunk.data)
    return _Item("tensor", tensor_label(dtype_name(leaf), leaf.shape), digest.hexdigest())


def _chunks(tensor: torch.Tensor) -> Iterator[NDArray[Any]]:
    """Flat pieces in row-major order, in which equal values have equal bytes (NaN, -0.0)."""
    if tensor.numel() > CHUNK:
        rows = CHUNK // (tensor.numel() // len(tensor))
        for part in tensor.split(rows) if rows else tensor.unbind():
            yield from _chunks(part)
    elif tensor.numel():
        if tensor.is_floating_point() and tensor.element_size() < 4:
            tensor = tensor.float()
        # `numpy` alone would wait for a device with the GIL held.
        array = np.ascontiguousarray(tensor.cpu().numpy(force=True)).reshape(-1)
        if array.dtype.kind in "fc":
            with np.errstate(invalid="ignore"):
                array = array + 0
            array[np.isnan(array)] = np.nan
        yield array


def _measure(
    tensor: torch.Tensor | None, source: int, differs: bool, within: Tolerance
) -> Gap | None:
    """Every rank receives the chunks of `source`, needed or not, up to an empty one."""
    chunks = _chunks(tensor) if tensor is not None else iter(())
    if tensor is None or not differs:
        sends = dist.get_rank() == source
        while True:
            chunk = next(chunks, None) if sends else None
            if not len(share(b"" if chunk is None else chunk.view(np.uint8).data, source)):
                return None
    gap = Gap(tuple(tensor.shape), profile=[0.0] * min(tensor.numel(), STRETCHES))
    offset = 0
    for chunk in chunks:
        _widen(gap, chunk, share(b"", source).view(chunk.dtype), offset, within)
        offset += len(chunk)
    share(b"", source)
    return gap


def _widen(
    gap: Gap, mine: NDArray[Any], theirs: NDArray[Any], offset: int, within: Tolerance
) -> None:
    where = np.flatnonzero((mine != theirs) & ((mine == mine) | (theirs == theirs)))
    if not len(where):
        return
    a, b = mine[where], theirs[where]
    with np.errstate(all="ignore"):
        if a.dtype.kind in "fc":
            distance = np.abs(a.astype(np.result_type(a, np.float64)) - b)
            distance[np.isnan(distance)] = np.inf
        else:
            # Floats cannot tell large integers apart, and a signed difference may overflow.
            high, low = np.maximum(a, b).astype(np.uint64), np.minimum(a, b).astype(np.uint64)
            distance = (high - low).astype(np.float64)
        if within:
            bound = within.atol + within.rtol * np.abs(b.astype(np.result_type(b, np.float64)))
            far = (distance > bound) | np.isinf(distance) | (a.dtype.kind == "b")
            where, a, b, distance = where[far], a[far], b[far], distance[far]
    if not len(where):
        return
    gap.count += len(where)
    worst = int(distance.argmax())
    if distance[worst] > gap.largest:
        gap.largest = float(distance[worst])
        gap.index = tuple(map(int, np.unravel_index(offset + where[worst], gap.shape)))
        gap.values = (str(a[worst]), str(b[worst]))
    profile = np.array(gap.profile)
    np.maximum.at(profile, (offset + where) * len(profile) // math.prod(gap.shape), distance)
    gap.profile = profile.tolist()
