"""Compares the ranks' gradients and updates with the reference's, within its own rounding."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rankbook._features.audit.matching import Load, Matching
from rankbook._features.audit.records import GRADIENT, LocalTensor, Log, Sketch, StepLog, length

# The tolerance is this many times what the noise did.
MARGIN = 4
# Fewer elements than this say little about their own error, or about a factor.
FEW = 16
# A tolerance at which a comparison says nothing.
BLIND = 0.5


def noise_size(eps: float) -> float:
    """A 16-bit result is rounded once, but a wider one at every term of its sum."""
    eps = eps or 2.0**-23
    return eps if eps > 1e-4 else 8 * eps


@dataclass
class Comparison:
    logs: list[Log]
    references: list[Log]
    matching: Matching
    load: Load
    noise: float
    # The reference's runs with noise.
    perturbed: list[list[Log]] = field(default_factory=list)

    @property
    def steps(self) -> int:
        return min(len(log.steps) for log in [*self.logs, *self.references])


class Part(NamedTuple):
    """One rank's shard of a tensor, and the reference's. Copies have the same view."""

    rank: int
    number: int
    view: int
    ours: Sketch
    theirs: Sketch


@dataclass
class TensorError:
    """One tensor at one step. Errors are relative to the length of the reference's."""

    step: int
    kind: str
    label: str
    parts: list[Part]
    perturbed: list[Sketch]
    size: int
    # The reference's process and tensor.
    key: tuple[int, int] = (0, 0)
    tolerance: float = 0.0
    # How far rounding may move the factor, which is less far.
    scale_tolerance: float = math.inf
    floor: float = 0.0
    # For a named value: it is no float, and its elements are the bytes of a text.
    exact: bool = False
    is_text: bool = False

    def __post_init__(self) -> None:
        self.ours = np.concatenate([part.ours for part in self.parts])
        self.theirs = np.concatenate([part.theirs for part in self.parts])
        self.length = length(np.nan_to_num(self.theirs)) or length(np.nan_to_num(self.ours))
        self.error = distance(self.ours, self.theirs) / (self.length or 1)
        gaps = [distance(other, self.theirs) for other in self.perturbed]
        self.noise = max(gaps, default=0) / (self.length or 1)

    @property
    def off(self) -> bool:
        if self.error > self.tolerance:
            return True
        found = factor(self.ours, self.theirs) if self.size >= FEW else None
        return found is not None and abs(found - 1) > self.scale_tolerance

    @property
    def ranks(self) -> tuple[int, ...]:
        """Those that contribute to the error."""
        gaps = [(distance(part.ours, part.theirs), part.rank) for part in self.parts]
        worst = max(gaps)[0]
        # Whole numbers have no tolerance, and then any gap counts.
        least = min(self.tolerance * self.length or 1e-300, worst) / math.sqrt(len(gaps))
        return tuple(sorted({rank for gap, rank in gaps if gap >= least}))


def distance(ours: Sketch, theirs: Sketch) -> float:
    if ours.shape != theirs.shape:
        return math.inf
    same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
    gap = length(ours[~same] - theirs[~same])
    return math.inf if math.isnan(gap) else gap


def factor(ours: Sketch, theirs: Sketch, slack: float = 0.0) -> float | None:
    """If `ours` is a multiple of `theirs`, up to `slack` or to a small part of their difference."""
    if ours.shape != theirs.shape or not 0 < length(theirs) < math.inf:
        return None
    found = _projection(ours, theirs)
    rest = length(ours - found * theirs)
    return found if rest <= max(length(ours - theirs) / 20, slack * length(ours)) else None


def _projection(ours: Sketch, theirs: Sketch) -> float:
    return float(ours @ theirs / (theirs @ theirs))


def training_rows(comparison: Comparison) -> list[TensorError]:
    """By step: the gradients in the order of the backward pass, then the changes."""
    rows: list[TensorError] = []
    worst: dict[object, tuple[float, float]] = defaultdict(lambda: (0.0, 0.0))
    for step in range(comparison.steps):
        gradients = _rows(comparison, step, "gradients")[::-1]
        changes = _rows(comparison, step, "changes")
        for group in (gradients, changes):
            _set_tolerances([row for row in group if row.length], comparison.noise, worst)
        # Adam makes a full step of a gradient that is only rounding, as a key's bias has.
        blind = {row.key for row in gradients if row.length and row.tolerance > BLIND}
        rows += [row for row in gradients if row.length]
        rows += [row for row in changes if row.length and row.key not in blind]
    return rows


def _rows(comparison: Comparison, number: int, table: str) -> list[TensorError]:
    parts: dict[tuple[int, int], list[Part]] = defaultdict(list)
    steps = [log.steps[number] for log in comparison.logs]
    for (rank, local_tensor), (process, tensor, view) in comparison.matching.spots.items():
        ours = (
            _gradient(steps, rank, local_tensor)
            if table == "gradients"
            else steps[rank].changes.get(local_tensor)
        )
        theirs = getattr(comparison.references[process].steps[number], table).get(view)
        if ours is not None and theirs is not None and ours.size:
            parts[process, tensor].append(Part(rank, local_tensor, view, ours, theirs))
    rows = []
    for (process, tensor), own in sorted(parts.items()):
        whole: LocalTensor | None = comparison.references[process].local_tensors.get(tensor)
        if whole is None:
            continue
        perturbed = []
        for run in comparison.perturbed:
            found = [getattr(step, table) for step in run[process].steps[number : number + 1]]
            if found and all(part.view in found[0] for part in own):
                perturbed.append(np.concatenate([found[0][part.view] for part in own]))
        label = _label(
            whole, [comparison.logs[part.rank].local_tensors[part.number] for part in own]
        )
        kind = GRADIENT if table == "gradients" else whole.kind
        row = TensorError(
            number, kind, label, own, perturbed, math.prod(whole.shape), (process, tensor)
        )
        if table == "changes":
            # The change is a difference of two rounded values.
            lengths = comparison.references[process].steps[number].lengths
            row.floor = 2 * whole.eps * math.hypot(*(lengths[part.view] for part in own))
        if comparison.perturbed and not perturbed:
            row.noise = math.inf
        rows.append(row)
    return rows


def _label(whole: LocalTensor, local_tensors: list[LocalTensor]) -> str:
    """The reference's name tells the stages' layers apart, unless its code is different."""
    same_code = whole.label.partition(".")[0] == local_tensors[0].label.partition(".")[0]
    return whole.label if same_code else local_tensors[0].label


def _gradient(steps: list[StepLog], rank: int, local_tensor: int) -> Sketch | None:
    if local_tensor not in steps[rank].partial:
        return steps[rank].gradients.get(local_tensor)
    ranks, weight = steps[rank].partial[local_tensor]
    found = [
        steps[peer].gradients[local_tensor]
        for peer in ranks
        if local_tensor in steps[peer].gradients
    ]
    whole = len(found) == len(ranks) and len({each.shape for each in found}) == 1
    return weight * np.sum(found, axis=0) if whole else None


def _set_tolerances(
    rows: list[TensorError], noise: float, worst: dict[object, tuple[float, float]]
) -> None:
    """One run is a small sample, so each tensor also goes by its own past and by the others."""
    if not rows:
        return
    usual = max(noise, statistics.median_low(row.noise for row in rows))
    element = statistics.median(row.length / math.sqrt(row.size) for row in rows)
    for row in rows:
        moved = [abs(_projection(s, row.theirs) - 1) for s in row.perturbed if row.theirs.any()]
        past, past_scale = worst[row.kind, row.key]
        now = max(past, row.noise), max([past_scale, *moved])
        worst[row.kind, row.key] = now
        typical = element * math.sqrt(row.size)
        tiny = row.size < FEW or row.length < MARGIN * noise * typical
        others = usual * (max(1, typical / row.length) if tiny else 1)
        row.tolerance = MARGIN * max(now[0], others) + row.floor / row.length
        row.scale_tolerance = (
            MARGIN * max(now[1], noise, row.tolerance / 50) + row.floor / row.length
        )
