"""Compares the values that the user named with the reference's."""

import math
from collections.abc import Iterator

import numpy as np

from rankbook._features.audit.compare.matching import Array
from rankbook._features.audit.compare.measure import (
    MARGIN,
    Comparison,
    Part,
    TensorError,
    distance,
    noise_size,
)
from rankbook._features.audit.records import VALUE, Log, Sketch, Value, indexer


def value_rows(comparison: Comparison, entitled: set[int]) -> list[TensorError]:
    """`entitled` are ranks that may be alone in holding the result, such as a reduce's root."""
    rows = []
    for name, theirs in _first(comparison.references).items():
        held = {r: log.values[name] for r, log in enumerate(comparison.logs) if name in log.values}
        if not held:
            continue
        whole = _array(comparison, theirs)
        void = not whole.size or (whole.dtype.kind == "f" and np.isnan(whole).all())
        if void and _are_alike(comparison, held, whole):
            continue
        perturbed = [_first(run).get(name) for run in comparison.perturbed]
        others = [_flat(_array(comparison, each)) for each in perturbed if each]
        readings = []
        for parts in _readings(comparison, held, whole, entitled):
            row = TensorError(
                max(0, comparison.steps - 1),
                VALUE,
                name,
                [Part(rank, 0, 0, _flat(array), _flat(whole)) for rank, array in parts.items()],
                [np.tile(other, len(parts)) for other in others],
                whole.size,
            )
            eps = max(value.local_tensor.eps for value in held.values())
            rounded = max(comparison.noise, noise_size(eps) if eps > 1e-4 else 0) if eps else 0
            row.tolerance = MARGIN * max(row.noise, rounded)
            row.exact, row.is_text = not eps, all(v.text for v in [theirs, *held.values()])
            if row.is_text:
                row.tolerance = math.inf if row.noise and row.error else 0
            readings.append(row)
        rows.append(next((row for row in readings if not row.off), readings[0]))
    return rows


def _are_alike(comparison: Comparison, held: dict[int, Value], whole: Array) -> bool:
    """That both sides are empty, or nothing but NaN, does not show that they agree."""
    arrays = (_array(comparison, value) for value in held.values())
    return all(np.array_equal(array, whole, equal_nan=True) for array in arrays)


def _first(logs: list[Log]) -> dict[str, Value]:
    return {name: value for log in reversed(logs) for name, value in log.values.items()}


def _array(comparison: Comparison, value: Value) -> Array:
    if value.local_tensor.digest:
        return comparison.load(value.local_tensor.digest)
    return np.frombuffer(value.text.encode(), np.uint8)


def _flat(array: Array) -> Sketch:
    flat = np.asarray(array).reshape(-1)
    return np.concatenate([flat.real, flat.imag]) if flat.dtype.kind == "c" else flat.astype(float)


def _readings(
    comparison: Comparison, held: dict[int, Value], whole: Array, entitled: set[int]
) -> Iterator[dict[int, Array]]:
    """Ways in which the ranks' values may make up the reference's, the most likely first."""
    arrays = {rank: _array(comparison, value) for rank, value in held.items()}
    first = next(iter(held.values())).local_tensor
    if first.whole == whole.shape:
        # DTensor's shards, or its terms of a sum.
        placed, added = np.zeros(whole.shape, whole.dtype), np.zeros(whole.shape, whole.dtype)
        each = {}
        for rank, value in held.items():
            where = indexer(value.local_tensor.axes, whole.shape)
            each[rank] = np.array(whole)
            each[rank][where] = placed[where] = arrays[rank]
            added[where] += arrays[rank]
        yield each
        yield from (dict.fromkeys(held, total) for total in (added, added / len(held)))
        return
    distinct = list(
        {value.local_tensor.digest: arrays[rank] for rank, value in held.items()}.values()
    )
    joined = [each for parts in ([*arrays.values()], distinct) for each in _joined(parts, whole)]
    for array in sorted(joined, key=lambda array: distance(_flat(array), _flat(whole))):
        yield dict.fromkeys(held, array)
    yield arrays
    yield from ({rank: arrays[rank]} for rank in sorted(entitled & {*arrays}))


def _joined(parts: list[Array], whole: Array) -> Iterator[Array]:
    """Side by side, or dealt out in turn."""
    if len(parts) < 2 or any(part.ndim != whole.ndim for part in parts):
        return
    for dim, size in enumerate(whole.shape):
        rests = {(*a.shape[:dim], *a.shape[dim + 1 :]) for a in [*parts, whole]}
        if len(rests) == 1 and sum(part.shape[dim] for part in parts) == size:
            yield (stacked := np.concatenate(parts, dim))
            turns = np.concatenate([np.arange(part.shape[dim]) for part in parts])
            yield stacked.take(np.argsort(turns, kind="stable"), dim)
