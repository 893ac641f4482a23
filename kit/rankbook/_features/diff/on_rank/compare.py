"""Compare a value across ranks, on the ranks.

Ranks first exchange a digest of each part. All then hold the same table, so they agree on which
tensors to broadcast, whatever is missing or misshapen on some of them.
"""

import ast
import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from rankbook._core.text import tensor_label
from rankbook._features.diff.on_rank.flatten import Leaf, Skipped, leaves
from rankbook._features.diff.records import STRETCHES, Comparison, Difference, Gap
from rankbook._rank.snapshots import dtype_name

CHUNK = 2**20
_MISSING = ("missing", "missing", "")


def compare(namespace: dict[str, Any], expression: str) -> Comparison:
    """Every rank must call this at once."""
    result = Comparison(dist.get_rank())
    try:
        mine = leaves(_evaluate(expression, namespace))
        summary = {path: _summarise(leaf) for path, leaf in mine.items()}
    except Exception as error:
        result.error = f"{type(error).__name__}: {error}"
        mine, summary = {}, None
    tables = {rank: table for rank, table in enumerate(_exchange(summary)) if table is not None}

    for path in dict.fromkeys(path for table in tables.values() for path in table):
        entries = {rank: tuple(table.get(path, _MISSING)) for rank, table in tables.items()}
        if all(kind == "skipped" for kind, _, _ in entries.values()):
            result.skipped[path] = entries[min(entries)][1]
            continue
        result.compared += 1
        versions: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for rank, entry in entries.items():
            versions[entry].append(rank)
        if len(versions) == 1:
            continue
        reference = max(versions.values(), key=len)
        usual, own = entries[reference[0]], entries.get(result.rank, _MISSING)
        difference = Difference(path, tuple(reference), own[1])
        alike = [rank for rank, entry in entries.items() if entry[:2] == usual[:2]]
        if usual[0] == "tensor" and len(alike) > len(reference):
            leaf = mine[path] if result.rank in alike else None
            tensor = leaf if isinstance(leaf, torch.Tensor) else None
            difference.gap = _measure(tensor, reference[0], own != usual)
        result.differences.append(difference)
    return result


def _evaluate(expression: str, namespace: dict[str, Any]) -> Any:
    tree = ast.parse(expression.strip(), "<lab.diff>", "eval")
    value = eval(compile(tree, "<lab.diff>", "eval"), namespace)
    # `model.parameters()` is ours to use up; an iterator in one of the user's variables is not.
    if isinstance(value, Iterator) and isinstance(tree.body, ast.Call | ast.GeneratorExp):
        items = [item for _, item in zip(range(100_000), value, strict=False)]
        pairs = all(type(item) is tuple and len(item) == 2 for item in items)
        return dict(items) if pairs and all(type(key) is str for key, _ in items) else items
    return value


def _summarise(leaf: Leaf) -> tuple[str, str, str]:
    """Its kind, a description and a digest."""
    if isinstance(leaf, Skipped):
        return "skipped", leaf.reason, ""
    digest = hashlib.sha1(usedforsecurity=False)
    if isinstance(leaf, str):
        digest.update(leaf.encode(errors="backslashreplace"))
        return "plain", leaf[:200], digest.hexdigest()
    for chunk in _chunks(leaf):
        digest.update(chunk.data)
    label = tensor_label(dtype_name(leaf), leaf.shape)
    return "tensor", label, digest.hexdigest()


def _chunks(tensor: torch.Tensor) -> Iterator[NDArray[Any]]:
    """Flat pieces in row-major order, in which equal values have equal bytes (NaN, -0.0)."""
    if tensor.numel() > CHUNK:
        rows = CHUNK // (tensor.numel() // len(tensor))
        for part in tensor.split(rows) if rows else tensor.unbind():
            yield from _chunks(part)
    elif tensor.numel():
        if tensor.is_floating_point() and tensor.element_size() < 4:
            tensor = tensor.float()
        array = np.ascontiguousarray(tensor.numpy(force=True)).reshape(-1)
        if array.dtype.kind in "fc":
            with np.errstate(invalid="ignore"):
                array = array + 0
            array[np.isnan(array)] = np.nan
        yield array


def _share(data: bytes | memoryview, source: int) -> NDArray[np.uint8]:
    """The bytes that `source` passes; what the other ranks pass is ignored."""
    device = "cpu" if "gloo" in dist.get_backend() else torch.accelerator.current_accelerator()
    size = torch.tensor([len(data)], device=device)
    dist.broadcast(size, source)
    buffer = np.empty(int(size), np.uint8)
    if dist.get_rank() == source:
        buffer[:] = np.frombuffer(data, np.uint8)
    tensor = torch.from_numpy(buffer).to(device)
    if len(buffer):
        dist.broadcast(tensor, source)
    return tensor.cpu().numpy()


def _exchange(value: Any) -> list[Any]:
    """As JSON, because the group's sockets are not authenticated and so must carry no pickle."""
    data = json.dumps(value).encode()
    return [json.loads(_share(data, rank).tobytes()) for rank in range(dist.get_world_size())]


def _measure(tensor: torch.Tensor | None, source: int, differs: bool) -> Gap | None:
    """Every rank receives the chunks of `source`, needed or not, up to an empty one."""
    chunks = _chunks(tensor) if tensor is not None else iter(())
    if tensor is None or not differs:
        sends = dist.get_rank() == source
        while True:
            chunk = next(chunks, None) if sends else None
            if not len(_share(b"" if chunk is None else chunk.view(np.uint8).data, source)):
                return None
    gap = Gap(tuple(tensor.shape), profile=[0.0] * min(tensor.numel(), STRETCHES))
    offset = 0
    for chunk in chunks:
        _widen(gap, chunk, _share(b"", source).view(chunk.dtype), offset)
        offset += len(chunk)
    _share(b"", source)
    return gap


def _widen(gap: Gap, mine: NDArray[Any], theirs: NDArray[Any], offset: int) -> None:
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
    gap.count += len(where)
    worst = int(distance.argmax())
    if distance[worst] > gap.largest:
        gap.largest = float(distance[worst])
        gap.index = tuple(map(int, np.unravel_index(offset + where[worst], gap.shape)))
        gap.values = (str(a[worst]), str(b[worst]))
    profile = np.array(gap.profile)
    np.maximum.at(profile, (offset + where) * len(profile) // math.prod(gap.shape), distance)
    gap.profile = profile.tolist()
